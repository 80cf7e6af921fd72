//! What another tool has installed on a machine and in the cluster, as `import cluster` and `adopt` read it.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{k8s::pod::PodView, model::NodeName, resource::Blob};

/// The main process of a running unit. It omits `Debug`, because flags and variables may hold credentials.
#[derive(Clone, Default)]
pub struct UnitProcess {
    /// The command line, starting with the binary.
    pub arguments: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub is_root: bool,
    pub drop_in_paths: Vec<String>,
    /// What the process's binary printed for the arguments that the caller passed.
    pub query_output: String,
}

#[derive(Clone, Default)]
pub struct Installation {
    /// By unit name, without `.service`.
    pub processes: BTreeMap<String, UnitProcess>,
    /// By path on the machine.
    pub files: BTreeMap<String, Blob>,
    /// The symlinks to directories inside the cluster's own directories.
    pub directory_links: Vec<String>,
    pub enabled_timers: Vec<String>,
}

pub type Installations = BTreeMap<NodeName, Installation>;

/// The objects that hold a kubeadm cluster's settings, and its pods.
#[derive(Clone, Default)]
pub struct InstalledObjects {
    pub kubeadm_config: Option<Value>,
    pub proxy_daemon_set: Option<Value>,
    pub proxy_config: Option<Value>,
    /// The Services with the label `k8s-app=kube-dns`.
    pub dns_services: Vec<Value>,
    /// The pods of all namespaces.
    pub pods: Vec<PodView>,
}
