//! The actions that only an adoption and its undo have, with their plan lines.

use super::safety_check::{SafetyCheck, Stop};
use crate::{
    model::NodeName,
    resource::{
        ReadinessProbe, Server,
        adoption::{NodeAdoption, PROXY_DAEMON_SET, Predecessor},
    },
};

#[derive(Clone, Debug)]
pub enum AdoptionStep {
    /// Saves the node's files, disables its timers and stores `record`.
    TakeOverNode {
        node: NodeName,
        record: Box<NodeAdoption>,
    },
    /// Stores a pinned backup on the first of `masters` that succeeds, before any server is kprov's.
    Backup {
        masters: Vec<NodeName>,
    },
    /// Limits kube-proxy's DaemonSet to the nodes with a label, and gives that label to `nodes`.
    RestrictProxy {
        nodes: Vec<NodeName>,
    },
    /// Lets kube-proxy's DaemonSet run on every node again.
    ReleaseProxy {
        nodes: Vec<NodeName>,
    },
    HandBack(Box<HandBack>),
    /// Waits until a component that is kubeadm's is healthy.
    AwaitPredecessor(ComponentOnNode),
    /// Deletes kprov's role bindings and records from the API.
    DeleteObjects,
    ReleaseNode {
        node: NodeName,
        timers: Vec<String>,
    },
}

#[derive(Clone, Debug)]
pub struct ComponentOnNode {
    pub node: NodeName,
    pub part: String,
    pub predecessor: Predecessor,
    pub server: Option<Server>,
}

/// Stops kprov's service of a part, and starts its predecessor.
#[derive(Clone, Debug)]
pub struct HandBack {
    pub component: ComponentOnNode,
    /// The paths that no other part uses, and those of the predecessor.
    pub released_paths: Vec<String>,
    /// The paths of the part's committed generation, to which a failure returns. `None` if it has none.
    pub committed_paths: Option<Vec<String>>,
    pub safety_check: SafetyCheck,
    /// The probes of kprov's service.
    pub readiness_probes: Vec<ReadinessProbe>,
}

impl AdoptionStep {
    pub(super) fn describe_changes(&self) -> Vec<String> {
        let line = match self {
            Self::TakeOverNode { record, .. } => {
                let paths = record.taken_over_paths.iter().map(|path| format!("save and take over {path}"));
                return paths
                    .chain(record.disabled_timers.iter().map(|timer| format!("disable {timer}")))
                    .collect();
            }
            Self::AwaitPredecessor(_) => return Vec::new(),
            Self::Backup { .. } => "create a backup on a master".into(),
            Self::RestrictProxy { .. } => {
                format!("update the DaemonSet {PROXY_DAEMON_SET}, so that nodes can leave it")
            }
            Self::ReleaseProxy { .. } => format!(
                "update the DaemonSet {PROXY_DAEMON_SET} to run on every node, which restarts its pods"
            ),
            Self::HandBack(hand_back) => {
                let ComponentOnNode { part, predecessor, .. } = &hand_back.component;
                format!("stop kprov's {part}, and start {predecessor}")
            }
            Self::DeleteObjects => "delete kprov's role bindings and records".into(),
            Self::ReleaseNode { .. } => {
                "delete what kprov installed on the node, and restore the files that it replaced".into()
            }
        };
        vec![line]
    }

    pub(super) fn format_title(&self) -> String {
        match self {
            Self::TakeOverNode { .. } => "saving the original files".into(),
            Self::Backup { .. } => "taking a backup".into(),
            Self::RestrictProxy { .. } | Self::ReleaseProxy { .. } => {
                "updating kube-proxy's DaemonSet".into()
            }
            Self::HandBack(hand_back) => format!("giving back {}", hand_back.component.part),
            Self::AwaitPredecessor(component) => format!("waiting for {}", component.part),
            Self::DeleteObjects => "deleting objects".into(),
            Self::ReleaseNode { .. } => "restoring the original files".into(),
        }
    }

    pub(super) fn declare_stops(&self) -> (Vec<Stop>, Vec<SafetyCheck>) {
        match self {
            Self::HandBack(hand_back) => (
                vec![hand_back.component.server.map_or(Stop::Service, Stop::Server)],
                vec![hand_back.safety_check],
            ),
            Self::ReleaseProxy { .. } => (vec![Stop::Pods], vec![SafetyCheck::Unavoidable(Stop::Pods)]),
            Self::ReleaseNode { .. } => (vec![Stop::Service], vec![SafetyCheck::Unavoidable(Stop::Service)]),
            Self::TakeOverNode { .. }
            | Self::Backup { .. }
            | Self::RestrictProxy { .. }
            | Self::AwaitPredecessor(_)
            | Self::DeleteObjects => Default::default(),
        }
    }
}
