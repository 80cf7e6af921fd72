//! The commands. Each one loads the inventory, observes the cluster, plans, confirms and executes. None
//! prints.

pub mod adopt;
pub mod backup;
pub mod bundle;
pub mod credentials;
pub mod deploy;
pub mod diagnose;
pub mod dry_run;
pub mod etcd;
pub mod exec;
pub mod import;
pub mod import_cluster;
pub mod inspect;
pub mod kubeconfig;
mod kubeconfig_records;
pub mod kubectl;
mod kustomize;
pub mod login;
mod own_ca;
pub mod phases;
mod preview;
pub mod reboot;
pub use run::{Approval, LockRequirement, Run};
pub mod remove;
pub mod restore;
pub mod results;
pub mod rotate;
mod run;
mod select;
mod session;
pub mod verify;
pub(crate) mod webhook;

pub use select::select_nodes;
pub use session::{Operator, Session, validate_offline};

pub use crate::{ssh::SecretPrompter, store::inventory::Source};
