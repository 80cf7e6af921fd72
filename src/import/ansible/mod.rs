//! Converts a Kubespray inventory: Ansible's hosts file, with its `group_vars` and `host_vars`.

mod cluster_settings;
mod convert;
mod host_pattern;
mod ini_format;
mod inventory;
mod node_settings;
mod scope;
mod variable_files;
mod yaml_format;

pub use convert::{ImportedInventory, InventoryFiles, convert};
pub use inventory::GroupMembers;
