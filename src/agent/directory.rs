//! A cluster's directory, and the agent's private files for that cluster, which its inventory cannot reach.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};

use super::confinement::{Confinement, to_inventory_problem};
use crate::{
    commands,
    commands::Source,
    inventory::{Inventory, Problem},
    model::{ClusterName, Context, Digest, Error, Result},
    store,
};

/// The agent's own directory, next to the cluster directories. It is not a valid cluster name, so a confined
/// inventory cannot refer to files in it.
pub const PRIVATE_DIR: &str = ".agent";

/// The paths of one cluster's files.
pub struct ClusterDirectory {
    pub name: ClusterName,
    path: PathBuf,
    private_dir: PathBuf,
}

/// An inventory's text, kept together with its confinement flag so that it is never parsed with more trust
/// than it was received with.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct InventoryText {
    pub text: String,
    pub confined: bool,
}

/// A parsed and validated inventory.
pub struct LoadedInventory {
    pub source: InventoryText,
    pub inventory: Inventory,
    /// A short digest of the inventory's text and of every file that is copied to the cluster.
    pub revision: String,
}

impl ClusterDirectory {
    pub fn new(dir: &Path, name: &ClusterName) -> Self {
        Self { name: name.clone(), path: dir.join(name.as_str()), private_dir: dir.join(PRIVATE_DIR) }
    }

    pub fn inventory_path(&self) -> PathBuf {
        self.path.join("inventory.toml")
    }

    fn private_path(&self, file_name: &str) -> PathBuf {
        self.private_dir.join("clusters").join(self.name.as_str()).join(file_name)
    }

    pub fn confinement(&self) -> Confinement<'_> {
        Confinement { cluster_dir: &self.path, private_dir: &self.private_dir }
    }

    /// Whether the `confined` marker file exists. The first upload over HTTP creates the marker, and only an
    /// operator on this host removes it. An I/O error counts as confined.
    pub fn is_confined(&self) -> bool {
        self.private_path("confined").try_exists().unwrap_or(true)
    }

    /// Writes and syncs the `confined` marker, which must be durable before any uploaded file is written.
    fn mark_confined(&self) -> Result<()> {
        store::write_private(&self.private_path("confined"), "")?;
        Ok(fs_err::File::open(self.private_path(""))?.sync_all()?)
    }

    /// Reads the inventory file. Returns `None` if it does not exist.
    pub fn read_inventory(&self) -> Option<Result<InventoryText>> {
        self.inventory_path().try_exists().unwrap_or(true).then(|| {
            // Read the text before the marker: an upload writes them in the opposite order.
            let text = store::inventory::read_text(&self.inventory_path())?;
            Ok(InventoryText { text, confined: self.is_confined() })
        })
    }

    /// Parses and validates `source`, and checks that its `cluster.name` matches this directory.
    pub fn load_inventory(&self, source: InventoryText) -> Result<LoadedInventory, Vec<Problem>> {
        let to_problems = |error| vec![to_inventory_problem(error)];
        let inventory = if source.confined {
            self.confinement().parse_inventory(&source.text)?
        } else {
            Source::new(&self.inventory_path(), source.text.clone()).map_err(to_problems)?.parse()?
        };
        let (inventory_name, name) = (&inventory.cluster.name, &self.name);
        if inventory_name != name {
            return Err(to_problems(Error::new(
                format!("`cluster.name` is `{inventory_name}`, but the directory or URL is for `{name}`"),
                "use the same name in `cluster.name` and in the directory or URL",
            )));
        }
        commands::validate_offline(&inventory.cluster).map_err(to_problems)?;
        let mut hasher = Sha256::new_with_prefix(&source.text);
        inventory.cluster.files.values().for_each(|bytes| hasher.update(Sha256::digest(bytes)));
        Ok(LoadedInventory { source, inventory, revision: Digest::from(hasher).to_short_hex() })
    }

    /// Confines the cluster, then stores an inventory that was uploaded over HTTP.
    pub fn store_uploaded_inventory(&self, text: &str) -> Result<()> {
        self.mark_confined()?;
        store::write_private(&self.inventory_path(), text)
    }

    /// Confines the cluster, then stores an uploaded file as `files/{name}`.
    pub fn store_uploaded_file(&self, name: &str, contents: &[u8]) -> Result<()> {
        let path = self.path.join("files").join(name);
        self.confinement().check_path(&path)?;
        self.mark_confined()?;
        store::write_private(&path, contents)
    }

    pub fn load_state<T: DeserializeOwned + Default>(&self) -> T {
        load_state(&self.private_path("state.json"))
    }

    pub fn save_state(&self, state: &impl Serialize) {
        save_state(&self.private_path("state.json"), state);
    }
}

/// Reads saved state from `path`, or returns the default if the file is missing or corrupt. Losing the state
/// only causes repeated work and duplicate events.
pub fn load_state<T: DeserializeOwned + Default>(path: &Path) -> T {
    std::fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
}

/// Saves `value` to `path`. An error is only logged, because a full disk must not stop drift repair.
pub fn save_state(path: &Path, value: &impl Serialize) {
    let bytes = serde_json::to_vec(value).or_internal_error("cannot serialise the agent's state");
    if let Err(error) = bytes.and_then(|bytes| store::write_private(path, bytes)) {
        tracing::warn!("cannot save {}: {error}", path.display());
    }
}
