//! Evaluates the health of a cluster from its observed state.

pub mod cluster;
mod etcd;
mod keys;
mod node;
mod row;

pub use etcd::{EtcdReport, MemberReport};
pub use row::HealthState;
