//! Executes the actions of a plan. No other module changes a node.

mod charts;
mod check;
mod converge;
mod deadline;
mod deletion;
mod distribute;
mod drain;
mod executor;
mod kubelet;
mod lock;
mod maintenance;
mod membership;
mod object_rollback;
mod object_writer;
mod objects;
mod operations;
mod outage;
mod outage_monitor;
mod pod_restart;
mod reboot;
mod restore;
mod rotation;
mod safety;
mod sources;
mod stage;
mod sync;
mod transfer;
mod upload;
mod wait;
mod wipe;
mod workload;

pub use executor::{EtcdSnapshot, ExecutionContext, Executor};
pub use lock::ClusterLock;
pub use wipe::WipeRunner;
