//! Tracks the tasks that have yet to start an etcd member or an API server.

use std::{collections::BTreeMap, sync::Mutex};

use tokio::time::Instant;

use super::sync::lock_ignoring_poison;
use crate::{
    model::{Error, NodeName, Task},
    plan::{Action, Condition, Plan},
    resource::Server,
};

/// The state with which `Executor::fail_on_outage` distinguishes an outage from a planned start.
pub(super) struct OutageMonitor {
    /// For each server on each node, the number of unfinished tasks that may start it.
    pub(super) unfinished_task_counts: Mutex<BTreeMap<(Server, NodeName), usize>>,
    /// The last poll for each dependency, which all waiting tasks share.
    pub(super) last_polls: tokio::sync::Mutex<BTreeMap<Server, (Instant, Option<Error>)>>,
}

/// Returns the server that `task` starts or waits for, with its node.
pub(super) fn find_started_server(task: &Task<Action>) -> Option<(Server, NodeName)> {
    match &task.action {
        Action::Converge(action) => Some((action.part.policy.safety_check?, action.node.clone())),
        Action::Await(Condition::Healthy { node, server, .. }) => Some(((*server)?, node.clone())),
        _ => None,
    }
}

impl OutageMonitor {
    pub fn new(plan: &Plan) -> Self {
        let mut unfinished_task_counts = BTreeMap::new();
        for server in plan.dag().node_weights().filter_map(find_started_server) {
            *unfinished_task_counts.entry(server).or_default() += 1;
        }
        Self { unfinished_task_counts: unfinished_task_counts.into(), last_polls: Default::default() }
    }

    pub fn finish_task(&self, task: &Task<Action>) {
        if let Some(server) = find_started_server(task) {
            lock_ignoring_poison(&self.unfinished_task_counts).entry(server).and_modify(|count| *count -= 1);
        }
    }

    /// Whether an unfinished task may still start `server` on `node`.
    pub(super) fn is_starting(&self, server: Server, node: &NodeName) -> bool {
        lock_ignoring_poison(&self.unfinished_task_counts)
            .get(&(server, node.clone()))
            .is_some_and(|count| *count > 0)
    }
}
