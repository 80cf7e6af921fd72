//! Reads the files of other tools, for `kprov import`.

use std::{collections::BTreeMap, path::Path};

use super::inventory::{list_files, read_bounded, read_text};
use crate::{
    import::ansible::InventoryFiles,
    model::{Error, Result},
};

const MAX_TOTAL_MIB: usize = 64;

/// Reads the hosts file at `path`, and every file under the `group_vars` and `host_vars` beside it.
pub fn read_ansible_inventory(path: &Path) -> Result<InventoryFiles> {
    if path.is_dir() {
        return Err(Error::new(
            format!("{} is a directory", path.display()),
            "pass the hosts file in it, such as `inventory.ini` or `hosts.yaml`",
        ));
    }
    let text = read_text(path)?;
    let directory = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    let (mut variable_files, mut total_bytes) = (BTreeMap::new(), 0);
    for name in ["group_vars", "host_vars"] {
        let files = list_files(&directory.join(name)).transpose()?.unwrap_or_default();
        for file in files.iter().filter(|file| file.is_file()) {
            let bytes = read_bounded(file)?;
            total_bytes += bytes.len();
            if total_bytes > MAX_TOTAL_MIB << 20 {
                return Err(Error::new(
                    format!("the variable files in {} exceed {MAX_TOTAL_MIB} MiB", directory.display()),
                    "move other files out of `group_vars` and `host_vars`",
                ));
            }
            variable_files.insert(file.strip_prefix(&directory).unwrap_or(file).to_owned(), bytes);
        }
    }
    Ok(InventoryFiles { path: path.into(), text, directory, variable_files })
}
