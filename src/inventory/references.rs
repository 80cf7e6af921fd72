//! Validates add-ons and custom roles, and reads the local files that the inventory references.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
};

use super::{
    AddonEntry, Document, Plugin, as_url,
    file_access::{FileAccess, MAX_TOTAL_MIB},
    kustomization::{Kustomization, is_kustomization_file, read_kustomization},
    problem::{ProblemCollector, SourceLocation},
    rules::format_unknown_name,
    values::{RoleName, check_url},
};
use crate::model::{Error, Role};

/// The add-ons defined in `roles/catalogue`, which need no `manifests` or `chart` in the inventory.
pub const CATALOGUE: [&str; 5] = ["gateway-api", "local-path", "metallb", "metrics-server", "traefik-crds"];
/// The names of the built-in cluster-wide result rows, which an add-on cannot use.
const RESERVED_ADDON_NAMES: [&str; 5] = ["access", "network", "dns", "ingress", "check"];

/// A local path, and the inventory key that references it.
pub(super) struct PathReference {
    pub location: SourceLocation,
    pub path: PathBuf,
    pub allows_directory: bool,
}

/// Reads each referenced file, and every file in each referenced directory. Errors go to `problems`.
pub(super) fn read_files(
    references: impl Iterator<Item = PathReference>,
    file_access: &FileAccess,
    problems: &mut ProblemCollector,
) -> BTreeMap<PathBuf, Arc<[u8]>> {
    let format_error = |error: Error| format!("{}; {}", error.reason, error.fix);
    let (mut files, mut total_bytes) = (BTreeMap::<_, Arc<[u8]>>::new(), 0);
    for PathReference { location, path, allows_directory } in references {
        let paths = allows_directory.then(|| (file_access.list)(&path)).flatten().unwrap_or(Ok(vec![path]));
        for path in problems.check(&location, paths.map_err(format_error)).unwrap_or_default() {
            if total_bytes > MAX_TOTAL_MIB << 20 {
                problems.add_error(&location, format!("the files that the inventory references exceed {MAX_TOTAL_MIB} MiB in total; check that this path is the right directory"));
                return files;
            }
            files.entry(path).or_insert_with_key(|path| {
                let bytes = problems
                    .check(&location, (file_access.read)(path).map_err(format_error))
                    .unwrap_or_default();
                total_bytes += bytes.len();
                bytes.into()
            });
        }
    }
    files
}

/// Returns the directories of the custom roles, or `None` if any of them has no `role.toml`.
pub(super) fn check_custom_roles(
    document: &Document,
    node_locations: &[SourceLocation],
    file_access: &FileAccess,
    problems: &mut ProblemCollector,
) -> Option<Vec<PathReference>> {
    let Some(roles_directory) = &document.cluster.roles_dir else { return Some(Vec::new()) };
    let mut seen = BTreeMap::new();
    for (entry, location) in document.nodes.iter().zip(node_locations) {
        for (index, role) in entry.roles.iter().enumerate() {
            let RoleName::Custom(name) = role else { continue };
            seen.entry(name).or_insert_with(|| {
                let (location, path) = (location.join("roles").join(index), roles_directory.join(name));
                if (file_access.read)(&path.join("role.toml")).is_err() {
                    let fix = format!("use etcd, master, worker or ingress, or write roles/{name}/role.toml");
                    problems.add_error(
                        &location,
                        format_unknown_name("role", name, &Role::ALL.map(Role::as_str), &fix),
                    );
                    return None;
                }
                Some(PathReference { location, path, allows_directory: true })
            });
        }
    }
    seen.into_values().collect()
}

/// Reads the kustomizations among the add-ons' `manifests`, by their path there.
pub(super) fn read_kustomizations(
    document: &Document,
    file_access: &FileAccess,
    problems: &mut ProblemCollector,
) -> BTreeMap<PathBuf, Kustomization> {
    let mut kustomizations = BTreeMap::new();
    for (index, entry) in document.addons.iter().enumerate() {
        for (source_index, path) in
            entry.manifests.iter().enumerate().filter(|(_, path)| as_url(path).is_none())
        {
            let location =
                SourceLocation::from_key_path("addons").join(index).join("manifests").join(source_index);
            let directory = path.parent().filter(|_| is_kustomization_file(path)).unwrap_or(path);
            // An invalid kustomization is recorded too, so that its directory is not also read as manifests.
            let kustomization = problems.check(&location, read_kustomization(directory, file_access));
            kustomizations.extend(
                kustomization.unwrap_or(Some(Kustomization::default())).map(|found| (path.clone(), found)),
            );
        }
    }
    kustomizations
}

/// Validates the `[[addons]]` entries, and returns the local files and directories that they reference, apart
/// from `kustomizations`.
pub(super) fn check_addons(
    document: &Document,
    kustomizations: &BTreeMap<PathBuf, Kustomization>,
    problems: &mut ProblemCollector,
) -> Vec<PathReference> {
    let plugin = document.network.plugin.addon_name();
    let names: Vec<_> = document.addons.iter().map(|entry| entry.name.as_str()).chain(plugin).collect();
    let mut references = Vec::new();
    for (index, entry) in document.addons.iter().enumerate() {
        let (location, name) = (SourceLocation::from_key_path("addons").join(index), entry.name.as_str());
        if names[..index].contains(&name) || RESERVED_ADDON_NAMES.contains(&name) || name.len() > 40 {
            problems.add_error(&location.join("name"), format!("the add-on name `{name}` is already used or too long; set `name` to a unique name of up to 40 characters"));
        }
        if let Err((key, message)) = check_source(entry, plugin) {
            problems.add_error(&location.join(key), message);
        }
        for (dependency_index, dependency) in
            entry.after.iter().enumerate().filter(|(_, dependency)| !names.contains(&dependency.as_str()))
        {
            problems.add_error(
                &location.join("after").join(dependency_index),
                format_unknown_name("add-on", dependency.as_str(), &names, "list it under [[addons]]"),
            );
        }
        if is_in_dependency_cycle(entry, &document.addons) {
            problems.add_error(
                &location.join("after"),
                format!(
                    "the add-on `{name}` is in a dependency cycle; remove one `after` entry from the cycle"
                ),
            );
        }
        entry
            .values
            .iter()
            .for_each(|values| values.check_secret_references(&location.join("values"), problems));
        references.extend(
            entry.clone().local_paths().filter(|path| !kustomizations.contains_key(*path)).map(|path| {
                PathReference { location: location.join("name"), path: path.clone(), allows_directory: true }
            }),
        );
    }
    references
}

/// Checks that the keys of `entry` describe one valid source. `Err` holds the invalid key and the message.
fn check_source(entry: &AddonEntry, plugin: Option<&str>) -> Result<(), (&'static str, String)> {
    let name = entry.name.as_str();
    let (has_manifests, has_chart) = (!entry.manifests.is_empty(), entry.chart.is_some());
    let is_known = CATALOGUE.contains(&name) || plugin == Some(name);
    let chart_url = entry.chart.as_deref().and_then(as_url);
    let is_remote = entry.repository.is_some() || chart_url.is_some();
    let is_exact = |version: &str| version.chars().all(|c| c.is_ascii_alphanumeric() || ".-+".contains(c));
    let reject = |key, message: &str| Err((key, message.to_owned()));
    if has_manifests && has_chart {
        return reject(
            "chart",
            "an add-on cannot have both `manifests` and `chart`; split it into two add-ons",
        );
    }
    if !has_manifests && !has_chart && !is_known {
        return reject(
            "name",
            &format_unknown_name("catalogue entry", name, &CATALOGUE, "give it `manifests` or a `chart`"),
        );
    }
    if !has_chart && entry.repository.is_some() {
        return reject("repository", "a repository needs a chart; add its name as `chart`");
    }
    let takes_values = has_chart || name == "cilium" && !has_manifests;
    for (key, is_set) in
        [("values", entry.values.is_some()), ("secret_values", !entry.secret_values.0.is_empty())]
    {
        if is_set && !takes_values {
            return reject(key, &format!("only a chart takes values; remove `{key}`"));
        }
    }
    if chart_url.is_some_and(|url| !url.starts_with("oci://")) {
        return reject(
            "chart",
            "this URL is not an oci:// reference; give the URL as `repository`, and the name as `chart`",
        );
    }
    if is_remote && entry.version.is_none() {
        return reject("chart", "this remote chart is not pinned to a version; add an exact `version`");
    }
    if !is_remote && !is_known && entry.version.is_some() {
        return reject(
            "version",
            "`version` applies only to remote charts and catalogue entries; remove `version`",
        );
    }
    if entry.version.as_deref().is_some_and(|version| !is_exact(version)) {
        return reject("version", "this is not an exact version; write it like \"1.2.3\"");
    }
    if name != "metallb" && !entry.addresses.is_empty() {
        return reject("addresses", "only metallb takes addresses; remove `addresses`");
    }
    if name == "metallb" && entry.addresses.is_empty() && !has_manifests && !has_chart {
        return reject("name", "MetalLB needs a pool; add addresses = [\"192.0.2.100-192.0.2.120\"]");
    }
    if let Some(url) = &entry.repository {
        check_url(url).map_err(|message| ("repository", message))?;
    }
    for url in entry.manifests.iter().filter_map(|source| as_url(source)) {
        check_url(url).map_err(|message| ("manifests", message))?;
    }
    Ok(())
}

fn is_in_dependency_cycle(entry: &AddonEntry, addons: &[AddonEntry]) -> bool {
    let mut seen = BTreeSet::new();
    let mut queue: Vec<_> = entry.after.iter().collect();
    while let Some(name) = queue.pop() {
        if seen.insert(name) {
            queue.extend(addons.iter().filter(|other| other.name == *name).flat_map(|other| &other.after));
        }
    }
    seen.contains(&entry.name)
}

impl Plugin {
    /// The name of the add-on that installs this plugin, if it needs one.
    pub fn addon_name(self) -> Option<&'static str> {
        match self {
            Self::Calico => Some("calico"),
            Self::Cilium => Some("cilium"),
            Self::Builtin | Self::None => None,
        }
    }
}
