//! Derives from a live kubeadm cluster the inventory that matches it, and finds what kprov cannot take over.

mod capacity;
mod component;
mod config;
mod derive;
mod findings;
mod flag_rules;
mod keys;
mod network;
mod node;
mod paths;
mod render;
mod required_settings;
mod settings;

pub use component::INSPECTED_UNITS;
pub use derive::{ImportedCluster, check_distribution, import_cluster};
pub use keys::collect_keys;
pub use node::detect_roles;
pub use paths::{RENEWAL_TIMER, list_referenced_paths, list_standard_paths};
pub use render::build_draft;
pub use required_settings::check_required_settings;
