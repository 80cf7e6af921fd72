//! Collects the files and URLs that a kustomization refers to, so that Kustomize needs no other input.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use serde_json::Value;

use super::{
    file_access::{FileAccess, MAX_TOTAL_MIB},
    values::check_url,
};
use crate::model::Digest;

const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const MAX_FILE_COUNT: usize = 10_000;
/// The fields whose strings name a file or another kustomization.
const SOURCE_FIELDS: [&str; 6] =
    ["resources", "bases", "components", "crds", "configurations", "patchesstrategicmerge"];
/// The fields whose strings name, or are, the configuration of a built-in plugin.
const PLUGIN_FIELDS: [&str; 3] = ["generators", "transformers", "validators"];
/// The fields whose tables have [`FILE_FIELDS`].
const TABLE_FIELDS: [&str; 6] =
    ["patches", "patchesjson6902", "replacements", "openapi", "configmapgenerator", "secretgenerator"];
const FILE_FIELDS: [&str; 5] = ["path", "paths", "files", "envs", "env"];

/// A kustomization with all of its inputs. Paths are absolute, and have no `..`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kustomization {
    pub directory: PathBuf,
    /// In these copies, each URL is replaced by the name of a file in `urls`.
    pub files: BTreeMap<PathBuf, Arc<[u8]>>,
    pub urls: BTreeMap<PathBuf, String>,
}

pub fn is_kustomization_file(path: &Path) -> bool {
    FILE_NAMES.iter().any(|name| path.ends_with(name))
}

/// Reads the kustomization in `directory`, or returns `None` if there is none.
pub(super) fn read_kustomization(
    directory: &Path,
    file_access: &FileAccess,
) -> Result<Option<Kustomization>, String> {
    let directory = normalize_path(directory)?;
    let mut reader = Reader {
        file_access,
        total_bytes: 0,
        result: Kustomization { directory: directory.clone(), ..Default::default() },
    };
    Ok(reader.read_directory(&directory)?.then_some(reader.result))
}

/// Resolves `..` lexically, as Kustomize will in its copy of the files.
fn normalize_path(path: &Path) -> Result<PathBuf, String> {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir if !normalized.pop() => {
                return Err(format!("{} is above the root directory; correct the path", path.display()));
            }
            Component::ParentDir | Component::CurDir => {}
            other => normalized.push(other),
        }
    }
    Ok(normalized)
}

struct Reader<'a> {
    file_access: &'a FileAccess<'a>,
    total_bytes: usize,
    result: Kustomization,
}

impl Reader<'_> {
    /// Reads the kustomization file in `directory` and what it refers to. Returns whether there is one.
    fn read_directory(&mut self, directory: &Path) -> Result<bool, String> {
        let paths = FILE_NAMES.map(|name| directory.join(name));
        if paths.iter().any(|path| self.result.files.contains_key(path)) {
            return Ok(true);
        }
        let file = paths.into_iter().find_map(|path| Some(((self.file_access.read)(&path).ok()?, path)));
        let Some((bytes, path)) = file else { return Ok(false) };
        self.add_file(&path, &bytes)?;
        let mut document = parse_documents(&path, &bytes)?.into_iter().next().unwrap_or_default();
        self.read_references(directory, &mut document, &path)?;
        // Kustomize gets the parsed document, so that it cannot find a reference that this parser did not.
        self.result.files.insert(path, document.to_string().into_bytes().into());
        Ok(true)
    }

    /// Reads what `table` refers to. It is a kustomization, one of its entries or a plugin's configuration, and
    /// comes from the file `origin`.
    fn read_references(&mut self, directory: &Path, table: &mut Value, origin: &Path) -> Result<(), String> {
        for (key, value) in table.as_object_mut().into_iter().flatten() {
            // Kustomize matches keys regardless of case.
            let field = key.to_uppercase().to_lowercase();
            let is_in = |fields: &[&str]| fields.contains(&field.as_str());
            let entries = match value {
                Value::Array(entries) => entries.as_mut_slice(),
                entry => std::slice::from_mut(entry),
            };
            for entry in entries {
                match entry {
                    Value::Object(_) if is_in(&TABLE_FIELDS) => {
                        self.read_references(directory, entry, origin)?
                    }
                    Value::String(text) if text.contains('\n') || text.starts_with('{') => {
                        if is_in(&PLUGIN_FIELDS) {
                            *text = self.read_plugin_references(directory, text.as_bytes(), origin)?;
                        } else if is_in(&SOURCE_FIELDS[..3]) {
                            return Err(format!(
                                "an entry of `{key}` in {} is not a path; correct it",
                                origin.display()
                            ));
                        }
                    }
                    Value::String(source)
                        if is_in(&SOURCE_FIELDS) || is_in(&PLUGIN_FIELDS) || is_in(&FILE_FIELDS) =>
                    {
                        self.read_source(directory, &field, source)
                            .map_err(|message| format!("{}: {message}", origin.display()))?;
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Reads what the plugin configurations in `bytes` refer to, and returns them with their URLs replaced.
    fn read_plugin_references(
        &mut self,
        directory: &Path,
        bytes: &[u8],
        origin: &Path,
    ) -> Result<String, String> {
        let mut documents = Vec::new();
        for mut document in parse_documents(origin, bytes)? {
            self.read_references(directory, &mut document, origin)?;
            documents.push(format!("---\n{document}\n"));
        }
        Ok(documents.concat())
    }

    /// Reads the file or directory that `source`, an entry of `field`, names. Replaces a URL with a file name.
    fn read_source(&mut self, directory: &Path, field: &str, source: &mut String) -> Result<(), String> {
        // A generator's file may be written `KEY=PATH`.
        let name_index = source.find('=').filter(|_| field == "files").map_or(0, |index| index + 1);
        let name = source[name_index..].to_owned();
        if name.contains("://") || name.starts_with("git@") || name.starts_with("github.com/") {
            let file_name = format!("remote-{}.yaml", Digest::compute(&name).to_short_hex());
            check_remote_file(&name)?;
            self.result.urls.insert(directory.join(&file_name), name);
            source.replace_range(name_index.., &file_name);
            return Ok(());
        }
        if Path::new(&name).is_absolute() {
            return Err(format!("{name} is an absolute path; make it relative to the kustomization"));
        }
        let path = normalize_path(&directory.join(name))?;
        if self.result.files.contains_key(&path) || self.read_directory(&path)? {
            return Ok(());
        }
        let bytes =
            (self.file_access.read)(&path).map_err(|error| format!("{}; {}", error.reason, error.fix))?;
        self.add_file(&path, &bytes)?;
        if PLUGIN_FIELDS.contains(&field) {
            let text = self.read_plugin_references(directory, &bytes, &path)?;
            self.result.files.insert(path, text.into_bytes().into());
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, bytes: &[u8]) -> Result<(), String> {
        self.total_bytes += bytes.len();
        if self.result.files.len() >= MAX_FILE_COUNT || self.total_bytes > MAX_TOTAL_MIB << 20 {
            return Err(format!(
                "this kustomization refers to more than {MAX_FILE_COUNT} files or {MAX_TOTAL_MIB} MiB; split it into several add-ons"
            ));
        }
        self.result.files.insert(path.into(), bytes.into());
        Ok(())
    }
}

/// Accepts the URL of a single file, which can be pinned and bundled, unlike a Git repository.
fn check_remote_file(url: &str) -> Result<(), String> {
    let path = url.split(['?', '#']).next().unwrap_or_default();
    if [".yaml", ".yml", ".json"].iter().any(|extension| path.ends_with(extension)) && url.starts_with("http")
    {
        return check_url(url);
    }
    Err("a Git repository cannot be pinned or bundled; copy it here with `kustomize localize`, or refer to the URL of a YAML file".into())
}

fn parse_documents(path: &Path, bytes: &[u8]) -> Result<Vec<Value>, String> {
    // Errors omit the source snippet, because the line may belong to a Secret's generator.
    serde_saphyr::from_slice_multiple_with_options(bytes, serde_saphyr::options! { with_snippet: false })
        .map_err(|error| format!("{} is not valid YAML: {error}; correct the syntax", path.display()))
}
