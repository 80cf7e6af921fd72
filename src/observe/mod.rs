//! Gathers facts from the nodes, etcd and the Kubernetes API, without changing them.

mod clients;
mod cluster;
pub mod installation;
mod network_probe;
pub mod objects;
pub mod on_demand;
mod overlay;
pub mod preview;
mod records;
mod services;

pub use clients::ClusterClients;
pub use cluster::{Observation, observe_cluster, observe_with_record, retry_initial_connection};
pub use network_probe::probe_network_and_disk;
pub use overlay::find_overlay_faults;
