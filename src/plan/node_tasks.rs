//! Queries over the tasks that were planned for each node.

use std::collections::BTreeMap;

use super::node::NodeTasks;
use crate::{
    model::{NodeName, TaskId},
    resource::{Capability, Server},
};

pub(super) type TasksByNode<'a> = BTreeMap<&'a NodeName, NodeTasks>;

/// Returns the task of the part that runs `server`, for each node that has such a task.
pub(super) fn list_server_tasks(nodes: &TasksByNode, server: Server) -> Vec<TaskId> {
    nodes
        .values()
        .flat_map(|tasks| tasks.filter_part_tasks(|part| part.policy.safety_check == Some(server)))
        .collect()
}

/// Returns the task of the part that provides `capability`, for each node that has such a task.
pub(super) fn list_providers(nodes: &TasksByNode, capability: Capability) -> Vec<TaskId> {
    nodes.values().filter_map(|tasks| tasks.find_provider(capability)).collect()
}
