//! Kubernetes objects: their identity, health and differences. No I/O.

mod condition;
mod controller_fields;
pub mod disruption_budget;
pub mod field_path;
pub mod field_record;
pub mod kind;
pub mod manifest;
pub mod metadata;
pub mod node;
pub mod node_spec;
mod normalize;
pub mod object;
mod obsolete_fields;
pub mod order;
pub mod persistent_volume;
pub mod pod;
pub mod rejection;
pub mod removed_nodes;
pub mod selector;
pub mod set;
pub mod set_diff;
pub mod token_secret;
pub mod update;
pub mod view;
pub mod workload;
