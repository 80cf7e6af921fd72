//! The record of what kprov took over on a node of a kubeadm cluster, from which the node can be given back.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::Version;

/// The [`NodeAdoption`], stored on every adopted node.
pub const ADOPTION_PATH: &str = "/var/lib/kprov/adoption.json";

pub const MANIFEST_DIRECTORY: &str = "/etc/kubernetes/manifests";

/// The parts that kubeadm runs as static pods, each with a port that the pod holds while it runs.
pub const STATIC_PODS: [(&str, u16); 4] =
    [("etcd", 2380), ("kube-apiserver", 6443), ("kube-controller-manager", 10257), ("kube-scheduler", 10259)];

/// The name of kubeadm's DaemonSet in `kube-system`, and the `k8s-app` label of its pods.
pub const PROXY_DAEMON_SET: &str = "kube-proxy";

pub fn get_manifest_path(part: &str) -> String {
    format!("{MANIFEST_DIRECTORY}/{part}.yaml")
}

/// The unit of a part that has a [`Predecessor`].
pub fn get_unit_name(part: &str) -> String {
    format!("{part}.service")
}

/// How a part's component ran before kprov took it over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Predecessor {
    StaticPod {
        manifest: String,
        port: u16,
    },
    /// A unit with the same name as kprov's.
    Unit {
        /// The paths under `/etc` that mask the drop-ins which would replace kprov's command line.
        drop_in_masks: BTreeSet<String>,
    },
    /// A pod of [`PROXY_DAEMON_SET`].
    DaemonSetPod,
}

impl Predecessor {
    /// The paths that retiring the predecessor deletes or overwrites.
    pub fn list_paths(&self) -> Vec<String> {
        match self {
            Self::StaticPod { manifest, .. } => vec![manifest.clone()],
            Self::Unit { drop_in_masks } => drop_in_masks.iter().cloned().collect(),
            Self::DaemonSetPod => Vec::new(),
        }
    }
}

impl std::fmt::Display for Predecessor {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::StaticPod { manifest, .. } => write!(f, "the static pod {manifest}"),
            Self::Unit { .. } => f.write_str("the original unit"),
            Self::DaemonSetPod => write!(f, "the node's pod of the DaemonSet {PROXY_DAEMON_SET}"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeAdoption {
    /// By the name of the part that replaces each.
    pub predecessors: BTreeMap<String, Predecessor>,
    /// The version of each part's component before the adoption.
    pub versions: BTreeMap<String, Version>,
    /// The existing files that now belong to the cluster. An undo restores them, and a wipe deletes them.
    pub taken_over_paths: BTreeSet<String>,
    /// The timers that would renew certificates with kubeadm.
    pub disabled_timers: Vec<String>,
    /// The settings that the node ran with, under their inventory keys. A file's value is its digest.
    pub settings: Value,
    /// When the first certificate of a predecessor expires.
    pub certificates_expire: Option<Timestamp>,
}
