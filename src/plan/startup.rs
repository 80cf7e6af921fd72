//! Orders the tasks of a new cluster, so that its first API server, which nearly everything waits for, starts early.

use std::collections::BTreeSet;

use petgraph::Incoming;

use super::{
    action::Action,
    builder::PlanBuilder,
    node_tasks::{TasksByNode, list_server_tasks},
};
use crate::{
    model::{Edge, TaskId},
    resource::Server,
};

/// Makes the other API servers wait for the first one, and the other transfers for its transfer. A failure blocks
/// neither.
pub(super) fn prioritize_first_api_server(builder: &mut PlanBuilder, nodes: &TasksByNode) {
    let [first_task, other_tasks @ ..] = &list_server_tasks(nodes, Server::Api)[..] else { return };
    // API servers that start together all try to create the same built-in objects, and retry after each conflict.
    other_tasks.iter().for_each(|task| builder.add_dependencies([*first_task], *task, Edge::After));

    let first_transfers = list_required_transfers(builder, &[*first_task]);
    let etcd_transfers = list_required_transfers(builder, &list_server_tasks(nodes, Server::Etcd));
    for task in nodes.values().flat_map(|tasks| tasks.uploads.values()) {
        if !first_transfers.contains(task) && !etcd_transfers.contains(task) {
            builder.add_dependencies(first_transfers.iter().copied(), *task, Edge::After);
        }
    }
}

/// Returns the `StageArtifact` tasks that `tasks` depend on directly.
fn list_required_transfers(builder: &PlanBuilder, tasks: &[TaskId]) -> BTreeSet<TaskId> {
    let dependencies = tasks.iter().flat_map(|task| builder.dag.neighbors_directed(*task, Incoming));
    dependencies.filter(|task| matches!(builder.dag[*task].action, Action::StageArtifact { .. })).collect()
}
