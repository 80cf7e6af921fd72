//! Selects and parses the files under `group_vars` and `host_vars`, as Ansible does.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    path::{Path, PathBuf},
    rc::Rc,
};

use serde_json::Value;

use super::inventory::{Variable, Variables};
use crate::{
    import::{draft::InventoryDraft, yaml},
    model::{Context, Error, Result},
};

pub const VAULT_PREFIX: &str = "$ANSIBLE_VAULT";
/// The suffixes that Ansible tries after the name of a host or group. It uses only the first that exists.
const SUFFIXES: [&str; 4] = ["", ".yml", ".yaml", ".json"];

/// Returns the merged variables of each of `names` that has files under `directory`. Lists the other files there as
/// omitted. The keys of `files` are relative to the inventory's directory.
pub fn load_variables<'a>(
    files: &BTreeMap<PathBuf, Vec<u8>>,
    directory: &str,
    names: impl IntoIterator<Item = &'a str>,
    draft: &mut InventoryDraft,
) -> Result<BTreeMap<&'a str, Variables>> {
    let list_files = |prefix: PathBuf| {
        let following = files.range::<Path, _>((Bound::Included(prefix.as_path()), Bound::Unbounded));
        following.map(|(path, _)| path).take_while(|path| path.starts_with(&prefix)).collect::<Vec<_>>()
    };
    let mut unread_paths: BTreeSet<_> = list_files(directory.into()).into_iter().collect();
    let mut variables: BTreeMap<_, Variables> = BTreeMap::new();
    for name in names {
        let mut candidates =
            SUFFIXES.iter().map(|suffix| list_files(format!("{directory}/{name}{suffix}").into()));
        let paths = candidates.find(|paths| !paths.is_empty()).unwrap_or_default();
        for path in paths.into_iter().filter(|path| is_variable_file(path)) {
            unread_paths.remove(path);
            variables.entry(name).or_default().extend(parse_file(path, &files[path], draft)?);
        }
    }
    for path in unread_paths {
        let name = path.strip_prefix(directory).unwrap_or(path);
        draft.add_omitted(directory, name.to_string_lossy(), "a file that Ansible reads for no host");
    }
    Ok(variables)
}

/// Whether Ansible reads `path`, given that its second component matches a host or group.
fn is_variable_file(path: &Path) -> bool {
    let nested: Vec<_> = path.iter().skip(2).map(Path::new).collect();
    let Some((file, directories)) = nested.split_last() else { return true };
    nested.iter().all(|name| !name.to_string_lossy().ends_with('~'))
        && directories.iter().all(|name| name.extension().is_none())
        && file
            .extension()
            .is_none_or(|extension| SUFFIXES.contains(&format!(".{}", extension.display()).as_str()))
}

fn parse_file(path: &Path, bytes: &[u8], draft: &mut InventoryDraft) -> Result<Variables> {
    let source: Rc<str> = path.to_string_lossy().into();
    let text = str::from_utf8(bytes).or_error(format!("{source} is not UTF-8 text"), "save it as UTF-8")?;
    if text.starts_with(VAULT_PREFIX) {
        draft.add_omitted(&*source, "every variable", "encrypted with Ansible Vault");
        return Ok(Variables::new());
    }
    let mut documents = yaml::parse_documents(&source, text)?;
    match documents.pop() {
        None => Ok(Variables::new()),
        Some(Value::Object(entries)) if documents.is_empty() => {
            Ok(entries.into_iter().map(|(name, value)| (name, Variable::new(value, &source))).collect())
        }
        Some(_) => Err(Error::new(
            format!("{source} is not one YAML document with a mapping of variables"),
            "write each variable as `name: value`",
        )),
    }
}
