//! The observed state of machines, etcd and the Kubernetes API.

mod adoption;
mod facts;
mod installation;
mod machine;
mod network_probe;
mod pod_resolver;
pub mod resolver;
mod revocations;
mod server;

pub use adoption::RETURNED_STATIC_POD;
pub use facts::{ApiFacts, BackupMetadata, Facts};
pub use installation::{Installation, Installations, InstalledObjects, UnitProcess};
pub use machine::{ActiveState, FileState, InterfaceAddress, Machine, Mount, ProbeSpec, System, UnitState};
pub use network_probe::{NetworkProbe, PathProbe, Port, Reachability};
pub use pod_resolver::{
    RELAY_ADDRESS, create_generated_resolver, find_node_resolver, list_reachable_servers,
};
pub use server::{Alarm, EtcdState, Member, MemberId, MemberStatus, ServiceHealth};
