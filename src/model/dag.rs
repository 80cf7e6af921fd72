//! The task graph that the planner builds and the engine runs.

use std::{fmt, time::Duration};

use petgraph::graph::{DiGraph, NodeIndex};
use serde::{Deserialize, Serialize};

use super::NodeName;

/// A task graph. Each edge points from a dependency to the task that waits for it.
pub type Dag<Action> = DiGraph<Task<Action>, Edge>;
pub type TaskId = NodeIndex;

/// The condition that a dependency must meet before its dependent task starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    /// The dependency must succeed.
    Requires,
    /// The dependency must finish, successfully or not.
    After,
    /// At least one of the task's `AnyOf` dependencies must succeed.
    AnyOf,
}

/// A resource that only a limited number of tasks may use at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    /// Uploads from this computer, which share its uplink.
    Upload,
    /// Transfers of an artifact to a node, from a server, another node or this computer.
    Download,
}

/// Among ready tasks, those of a higher priority start first. A task's dependencies inherit its priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    #[default]
    Normal,
    High,
}

/// One action, with the metadata that the engine needs to schedule and report it.
#[derive(Clone, Debug)]
pub struct Task<Action> {
    /// Unique and readable, such as `m1/kubelet`.
    pub id: String,
    /// The rows of the results that this task counts towards.
    pub rows: Vec<RowKey>,
    /// The text that the progress display shows while the task runs.
    pub title: String,
    pub action: Action,
    /// Whether the task interrupts a running service or workload.
    pub is_disruptive: bool,
    /// Whether a cancelled run may abort the task before it finishes.
    pub is_interruptible: bool,
    /// The pool in which the task occupies a slot while it runs.
    pub pool: Option<Pool>,
    pub priority: Priority,
    /// Within a priority, the ready task with the longest critical path starts first.
    pub estimated_duration: Duration,
    /// The engine fails the task after this long, retries included.
    pub timeout: Duration,
}

/// One row of the results: a role on a node, or a piece of cluster-wide work.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
pub struct RowKey {
    pub role: String,
    pub node: Option<NodeName>,
}

impl RowKey {
    pub fn for_node(role: impl ToString, node: &NodeName) -> Self {
        Self { role: role.to_string(), node: Some(node.clone()) }
    }

    pub fn for_cluster(name: &str) -> Self {
        Self { role: name.into(), node: None }
    }
}

impl fmt::Display for RowKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.node {
            Some(node) => write!(f, "{} {node}", self.role),
            None => f.write_str(&self.role),
        }
    }
}
