//! The safety checks that must pass before an action stops something.

use serde::Serialize;

use crate::resource::Server;

/// What a task takes out of service. The serialised form is part of the plan id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Server(Server),
    /// A systemd unit other than etcd and the API server.
    Service,
    Pods,
}

/// What the executor verifies against live state just before a stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SafetyCheck {
    /// The other etcd members hold the quorum, or another API server is ready.
    Redundancy(Server),
    /// The unit is still not running, as it was when the plan was made.
    StillDown,
    /// The node has left etcd's member list.
    NotEtcdMember,
    /// The previous generation is saved on the node.
    PreviousGeneration,
    /// The eviction API enforces disruption budgets.
    DisruptionBudgets,
    /// No order of steps avoids this stop, and the operator has confirmed it.
    Unavoidable(Stop),
}

impl SafetyCheck {
    pub(super) fn covers(self, stop: Stop) -> bool {
        match self {
            Self::Redundancy(server) => stop == Stop::Server(server),
            Self::StillDown => stop != Stop::Pods,
            Self::NotEtcdMember => stop == Stop::Server(Server::Etcd),
            Self::PreviousGeneration => stop == Stop::Service,
            Self::DisruptionBudgets => stop == Stop::Pods,
            Self::Unavoidable(confirmed) => stop == confirmed,
        }
    }
}
