//! The interface to a node ([`NodeApi`] and [`Operation`]), and its implementation as shell scripts over SSH.

mod command;
mod files;
mod installation;
mod operation;
mod probe;
mod receive;
mod relay;
mod render;
mod sections;
mod ssh_node;
mod system;
mod units;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

pub use command::{CommandEnd, RemoteCommand};
use futures::future::BoxFuture;
pub use operation::{FileBatch, FileSource, Operation, Rollback, UploadedFile, WipeScope};
pub use probe::ProbeTarget;
pub use relay::{RELAY_PORT, Relay, RelayTicket};
pub use render::render_script;
pub use ssh_node::SshNode;

use crate::{
    client::{
        etcd::EtcdApi,
        https::{HttpResponse, TlsConfig},
        kubernetes::KubeApi,
    },
    model::{Endpoint, NodeName, Result},
    resource::Blob,
    ssh::{Host, Input, Output},
    state::{Machine, UnitProcess, UnitState},
};

/// The connection to each node, by name.
pub type Hosts = BTreeMap<NodeName, Arc<dyn NodeApi>>;

/// The file that holds the kernel's boot ID, which changes at every boot.
pub const BOOT_ID_PATH: &str = "/proc/sys/kernel/random/boot_id";

/// The path of the file that holds the ID of the last run that reached [`Operation::MarkApplied`] for `name`.
/// A reboot deletes the file.
pub fn get_applied_marker_path(name: &str) -> String {
    format!("/run/kprov/{name}.applied")
}

/// The result of [`NodeApi::acquire_lock`].
pub enum LockAttempt {
    /// The future sends heartbeats, and ends if the lock is lost. Dropping it releases the lock.
    Acquired(BoxFuture<'static, ()>),
    /// The description of the run that holds the lock.
    HeldBy(String),
}

/// Which lines of a unit's systemd journal to read.
#[derive(Clone, Copy)]
pub enum JournalFilter<'a> {
    /// The unit's last lines, across restarts.
    Tail,
    /// The lines of the running process that contain this text.
    Containing(&'a str),
}

/// One node. An error is transient exactly when the connection failed, so the call's effect is unknown.
pub trait NodeApi: Send + Sync {
    /// Reads the node's state in one round trip. Records are returned undecoded, in `Machine::file_contents`.
    fn probe<'a>(&'a self, target: ProbeTarget<'a>) -> BoxFuture<'a, Result<Machine>>;

    /// Runs `operations` in order in one round trip, up to the first that fails, and returns their output.
    /// An error's reason is "cannot `description`", unless the operation has its own reason.
    fn apply<'a>(
        &'a self,
        operations: &'a [Operation],
        input: Input,
        description: &'a str,
    ) -> BoxFuture<'a, Result<String>>;

    /// The first MiB of a text file, or `None` if there is no such file.
    fn read_file<'a>(&'a self, path: &'a str) -> BoxFuture<'a, Result<Option<String>>>;

    /// Reads those of `paths` that are regular files, and all files under each path that ends in a slash.
    fn read_files<'a>(&'a self, paths: &'a [String]) -> BoxFuture<'a, Result<BTreeMap<String, Blob>>>;

    /// Lists the symlinks to directories under those of `paths` that are directories.
    fn list_directory_links<'a>(&'a self, paths: &'a [String]) -> BoxFuture<'a, Result<Vec<String>>>;

    /// Describes the main process of `unit`, or returns `None` if it has none. Runs its binary with the arguments
    /// `query`, if there are any.
    fn inspect_unit<'a>(
        &'a self,
        unit: &'a str,
        query: &'a [&str],
    ) -> BoxFuture<'a, Result<Option<UnitProcess>>>;

    fn get_unit_state<'a>(&'a self, unit: &'a str) -> BoxFuture<'a, Result<UnitState>>;

    fn read_journal<'a>(&'a self, unit: &'a str, filter: JournalFilter<'a>) -> BoxFuture<'a, Result<String>>;

    /// Whether one of the node's interfaces has `address`.
    fn has_address(&self, address: Ipv4Addr) -> BoxFuture<'_, Result<bool>>;

    /// Sends a GET request from the node.
    fn send_get<'a>(
        &'a self,
        endpoint: Endpoint,
        path: &'a str,
        tls: Option<TlsConfig>,
    ) -> BoxFuture<'a, Result<HttpResponse>>;

    /// Runs a shell script in a pod of `kube-system`, through this master's kubectl.
    fn exec_in_pod<'a>(&'a self, pod: &'a str, script: &'a str) -> BoxFuture<'a, Result<Output>>;

    /// Acquires the node lock, waiting up to `timeout` for another holder to release it. `holder` describes
    /// this run to competing runs.
    fn acquire_lock<'a>(&'a self, holder: &'a str, timeout: Duration) -> BoxFuture<'a, Result<LockAttempt>>;

    /// Starts a relay that listens on `address`, from which other nodes can copy this node's staged files.
    fn start_relay(&self, address: SocketAddrV4) -> BoxFuture<'_, Result<Box<dyn Relay>>>;

    /// Returns a client for the API server on this node.
    fn connect_kube(&self, tls: TlsConfig) -> Arc<dyn KubeApi>;

    /// Returns a client for the etcd member on this node or, tunnelled through this node, the member at `peer`.
    fn connect_etcd(&self, peer: Option<Ipv4Addr>, tls: TlsConfig) -> Arc<dyn EtcdApi>;

    /// The underlying SSH connection, for commands whose streams pass through kprov: kubectl, etcdctl, helm,
    /// backups, diagnostics and the preflight listeners.
    fn shell(&self) -> Arc<dyn Host>;
}
