//! Converts other tools' descriptions of a cluster into a commented inventory.

pub mod ansible;
pub mod cluster;
mod draft;
pub mod k0sctl;
mod nodes;
mod ssh_options;
mod values;
mod yaml;

pub use draft::{InventoryDraft, OmittedSetting, set_table_value};
