//! Imports point down the layers and form no cycle, pure modules have no effects, and only the CLI prints.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use petgraph::{algo::tarjan_scc, graph::DiGraph};
use syn::{Item, UseTree, visit::Visit};

/// From the bottom up. A module may import those before it.
const LAYERS: &str = "model inventory pki k8s resource state role preflight plan health import report engine \
    keyring store ssh client remote artifact lab observe execute commands agent cli";
const PURE_MODULES: &str = "model inventory pki k8s resource state role preflight plan health import";

type Segments = Vec<String>;

/// A source file without its unit tests.
#[derive(Default)]
struct SourceFile {
    text: String,
    /// The path of each `use`, by the name that it binds.
    imports: BTreeMap<String, Segments>,
    glob_imports: Vec<Segments>,
    /// The paths that occur in code, and those of private `use` items. A re-export is no dependency.
    used_paths: BTreeSet<Segments>,
}

impl SourceFile {
    fn parse(source: &str) -> Self {
        let text = source.split("#[cfg(test)]").next().unwrap();
        let mut file = Self { text: text.into(), ..Self::default() };
        file.visit_file(&syn::parse_file(text).unwrap());
        file
    }

    fn add_imports(&mut self, prefix: &[String], tree: &UseTree, visibility: &syn::Visibility) {
        let append = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        let (path, alias) = match tree {
            UseTree::Path(path) => return self.add_imports(&append(&path.ident), &path.tree, visibility),
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_imports(prefix, tree, visibility));
            }
            UseTree::Glob(_) => return self.glob_imports.push(prefix.to_vec()),
            UseTree::Name(name) if name.ident == "self" => (prefix.to_vec(), None),
            UseTree::Name(name) => (append(&name.ident), None),
            UseTree::Rename(rename) => (append(&rename.ident), Some(rename.rename.to_string())),
        };
        if matches!(visibility, syn::Visibility::Inherited) {
            self.used_paths.insert(path.clone());
        }
        self.imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path);
    }
}

impl Visit<'_> for SourceFile {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Use(import) => self.add_imports(&[], &import.tree, &import.vis),
            other => syn::visit::visit_item(self, other),
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.used_paths.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }
}

/// The files of a crate, by module path.
#[derive(Default)]
struct SourceTree(BTreeMap<Segments, SourceFile>);

impl SourceTree {
    fn load() -> Self {
        let mut tree = Self::default();
        tree.add_directory(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
        tree
    }

    fn add_directory(&mut self, directory: &Path, module: &[String]) {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let child = [module, &[name.into()]].concat();
            if path.is_dir() {
                self.add_directory(&path, &child);
            } else if path.extension().is_some_and(|extension| extension == "rs") && name != "main" {
                let module = if ["lib", "mod"].contains(&name) { module.to_vec() } else { child };
                self.0.insert(module, SourceFile::parse(&fs::read_to_string(path).unwrap()));
            }
        }
    }

    /// Returns the module that defines what `path` names in `module`, following re-exports. Returns `None` for
    /// another crate's item, and for a path that ends at a module.
    fn find_definition(&self, module: &[String], path: &[String]) -> Option<Segments> {
        let (first, rest) = path.split_first()?;
        let (file, child) = (&self.0[module], [module, std::slice::from_ref(first)].concat());
        match first.as_str() {
            "crate" => self.find_definition(&[], rest),
            "self" => self.find_definition(module, rest),
            "super" => self.find_definition(&module[..module.len() - 1], rest),
            _ if self.0.contains_key(&child) => self.find_definition(&child, rest),
            _ => match file.imports.get(first) {
                Some(import) if import[0] == *first => None,
                Some(import) => self.find_definition(module, &[import, rest].concat()),
                None => {
                    let mut sources = file.glob_imports.iter().map(|glob| [module, glob].concat());
                    let mentions_item = |source: &Segments| {
                        self.0.get(source).is_some_and(|file| file.text.contains(first.as_str()))
                    };
                    Some(sources.find(mentions_item).unwrap_or_else(|| module.to_vec()))
                }
            },
        }
    }

    /// Returns each pair of an importing and an imported module.
    fn list_dependencies(&self) -> BTreeSet<(Segments, Segments)> {
        let pairs = self.0.iter().flat_map(|(module, file)| {
            file.used_paths
                .iter()
                .filter_map(|path| Some((module.clone(), self.find_definition(module, path)?)))
        });
        pairs.filter(|(importer, imported)| importer != imported).collect()
    }

    fn list_cycles(&self) -> Vec<BTreeSet<String>> {
        let mut graph = DiGraph::<_, ()>::new();
        let indices: BTreeMap<_, _> =
            self.0.keys().map(|module| (module, graph.add_node(module.join("::")))).collect();
        graph.extend_with_edges(
            self.list_dependencies().iter().map(|(from, to)| (indices[from], indices[to])),
        );
        let cycles = tarjan_scc(&graph).into_iter().filter(|cycle| cycle.len() > 1);
        cycles.map(|cycle| cycle.into_iter().map(|index| graph[index].clone()).collect()).collect()
    }
}

fn list_allowed_imports(importer: &str) -> Vec<&'static str> {
    let lower_layers = LAYERS.split_whitespace().take_while(|name| *name != importer);
    match importer {
        "report" | "engine" => vec!["model", "report"],
        "cli" | "agent" => {
            PURE_MODULES.split(' ').chain(["report", "store", "lab", "commands", "agent"]).collect()
        }
        // The lab returns an ordinary inventory, so neither may depend on it.
        "observe" | "execute" => lower_layers.filter(|name| *name != "lab").collect(),
        _ => lower_layers.collect(),
    }
}

#[test]
fn every_module_is_in_a_layer_and_imports_point_down() {
    let tree = SourceTree::load();
    for name in tree.0.keys().filter_map(|module| module.first()) {
        assert!(LAYERS.split_whitespace().any(|layer| layer == name), "{name} is in no layer");
    }
    for (importer, imported) in tree.list_dependencies() {
        let is_allowed =
            importer[0] == imported[0] || list_allowed_imports(&importer[0]).contains(&&*imported[0]);
        // `commands` re-exports the trait through which a front end answers SSH prompts.
        let is_reexported = ["cli", "agent"].contains(&&*importer[0]) && imported == ["ssh", "prompts"];
        assert!(is_allowed || is_reexported, "{} imports {}", importer.join("::"), imported.join("::"));
    }
}

#[test]
fn imports_form_no_cycle() {
    assert_eq!(SourceTree::load().list_cycles(), []);
}

#[test]
fn a_cycle_through_a_reexport_is_found() {
    let files = [
        ("", "mod top;"),
        ("top", "mod a; mod b; pub use a::A;"),
        ("top a", "pub struct A(super::b::B);"),
        ("top b", "use crate::top::{self, A}; pub struct B(Box<A>);"),
    ];
    let parse = |(module, source): (&str, &str)| {
        (module.split_whitespace().map(String::from).collect(), SourceFile::parse(source))
    };
    let cycles = SourceTree(files.map(parse).into()).list_cycles();
    assert_eq!(cycles, [BTreeSet::from(["top::a".into(), "top::b".into()])]);
}

#[test]
fn pure_modules_have_no_effects_and_only_the_cli_prints() {
    for (module, file) in &SourceTree::load().0 {
        let (layer, name) = (module.first().map_or("", String::as_str), module.join("::"));
        if PURE_MODULES.split(' ').any(|pure| pure == layer) {
            for effect in ["tokio", "std::fs", "fs_err::", "std::env", "::now()", "process::"] {
                assert!(!file.text.contains(effect), "{name} uses {effect}");
            }
        }
        assert!(layer == "cli" || !file.text.contains("println!"), "{name} prints");
    }
}
