//! `import ansible` and `import k0sctl`: an inventory from another tool's files. Neither uses the network.

use std::{collections::BTreeMap, path::Path};

use super::session::validate_offline;
use crate::{
    import::{InventoryDraft, ansible, k0sctl},
    inventory::{Problem, Severity},
    model::{Error, Result},
    store::{
        self,
        inventory::{MAX_FILE_MIB, Source},
    },
};

pub fn read_ansible(path: &Path) -> Result<ansible::ImportedInventory> {
    ansible::convert(&store::import::read_ansible_inventory(path)?)
}

/// The result has no groups, because k0sctl has none.
pub fn read_k0sctl(path: &Path) -> Result<ansible::ImportedInventory> {
    let (draft, hosts) = k0sctl::convert(&path.to_string_lossy(), &store::inventory::read_text(path)?)?;
    Ok(ansible::ImportedInventory { draft, hosts, groups: BTreeMap::new() })
}

/// Writes `draft` to `path`, which must not exist. Returns the file with the problems that `kprov validate` reports.
pub fn write_inventory(draft: &InventoryDraft, path: &Path) -> Result<(Source, Vec<Problem>)> {
    store::check_path_is_new(path)?;
    let source = Source::new(path, draft.render())?;
    if source.text.len() as u64 > MAX_FILE_MIB << 20 {
        return Err(Error::new(
            format!("{} would be larger than the limit of {MAX_FILE_MIB} MiB", path.display()),
            "remove the settings that many nodes share from the source, and set them under `[groups]` afterwards",
        ));
    }
    store::create_private(path, &source.text)?;
    let problems = match source.parse() {
        Ok(mut inventory) => {
            if let Err(error) = validate_offline(&inventory.cluster) {
                let (severity, reason, fix) = (Severity::Error, error.to_string(), error.fix);
                inventory.warnings.push(Problem { severity, line: 1, column: 1, reason, fix, span: None });
            }
            inventory.warnings
        }
        Err(problems) => problems,
    };
    Ok((source, problems))
}
