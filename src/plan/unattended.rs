//! Reduces a deploy plan to the tasks that may run without an operator's approval.

use petgraph::{Incoming, algo::toposort, visit::EdgeRef};

use super::{
    action::Action,
    diff::{Activation, Diff},
    graph::Plan,
};
use crate::{
    inventory::Cluster,
    model::{Edge, Role, Task},
};

impl Plan {
    /// Returns the plan without its disruptive tasks and their dependents. Keeps certificate renewals if the
    /// cluster has enough replicas to stay available during a restart.
    pub fn to_unattended(&self, cluster: &Cluster) -> Self {
        let dag = &self.dag;
        let is_deferred = self.find_deferred_tasks(cluster);
        let deferred = || dag.node_indices().filter(|id| is_deferred[id.index()]).map(|id| &dag[id]);
        let disruptive_ids: Vec<_> =
            deferred().filter(|task| task.is_disruptive).take(10).map(|task| task.id.as_str()).collect();
        let warning = (!disruptive_ids.is_empty())
            .then(|| format!("skipped until approved, with their dependents: {}", disruptive_ids.join(", ")));
        Self {
            checked_rows: self.checked_rows.clone(),
            deferred_rows: deferred().flat_map(|task| task.rows.clone()).collect(),
            dag: dag.filter_map(
                |id, task| (!is_deferred[id.index()]).then(|| task.clone()),
                |_, edge| Some(*edge),
            ),
            warnings: self.warnings.iter().cloned().chain(warning).collect(),
        }
    }

    /// Returns, by task index, whether each task must wait for an approval.
    fn find_deferred_tasks(&self, cluster: &Cluster) -> Vec<bool> {
        let dag = &self.dag;
        let count_nodes = |role| cluster.nodes_with_role(role).filter(|node| !node.maintenance).count();
        let has_redundancy = count_nodes(Role::Etcd) >= 3 && count_nodes(Role::Master) >= 2;
        // An upgrade defers every task: even starting a stopped server would run the new version before the
        // backup.
        let is_upgrade = dag.node_weights().any(|task| matches!(task.action, Action::Backup { .. }));
        let needs_approval =
            |task: &Task<Action>| task.is_disruptive && !is_unattended_renewal(task, has_redundancy);
        // Object changes that are unknown at planning time may belong to a change that needs approval.
        let any_needs_approval = dag.node_weights().any(needs_approval);
        let may_need_approval = |task: &Task<Action>| {
            any_needs_approval
                && task.action.planned_changes().is_some_and(|planned_changes| planned_changes.is_unknown)
        };
        let mut is_deferred = vec![false; dag.node_count()];
        for id in toposort(dag, None).unwrap_or_default() {
            let task = &dag[id];
            let list_dependencies = |kind| {
                let edges = dag.edges_directed(id, Incoming).filter(move |edge| *edge.weight() == kind);
                edges.map(|edge| edge.source())
            };
            let is_blocked = list_dependencies(Edge::Requires).any(|dependency| {
                is_deferred[dependency.index()] && !can_skip_dependency(task, &dag[dependency])
            });
            let all_alternatives_deferred =
                list_dependencies(Edge::AnyOf).map(|dependency| is_deferred[dependency.index()]).min()
                    == Some(true);
            is_deferred[id.index()] = is_upgrade
                || needs_approval(task)
                || may_need_approval(task)
                || is_blocked
                || all_alternatives_deferred;
        }
        for gate in dag.node_indices().filter(|id| matches!(dag[*id].action, Action::RunRolloutGate { .. })) {
            is_deferred[gate.index()] |= dag.neighbors(gate).all(|dependent| is_deferred[dependent.index()]);
        }
        is_deferred
    }
}

/// Whether `task` may run although `dependency` is deferred. Creating a missing object or starting a stopped,
/// unchanged unit does not have to wait for the restart of a running service.
fn can_skip_dependency(task: &Task<Action>, dependency: &Task<Action>) -> bool {
    match &task.action {
        Action::Apply(apply) => {
            apply.planned_changes.only_creates() && dependency.rows.iter().all(|row| row.node.is_some())
        }
        Action::Converge(converge) => {
            let Diff { changes, activation, .. } = &converge.diff;
            let is_unchanged = changes.is_empty()
                && !converge.diff.is_stale
                && converge.previous_generation.is_none()
                && converge.join_mode.is_none();
            is_unchanged
                && *activation == Activation::Start
                && dependency.is_disruptive
                && matches!(dependency.action, Action::Converge(_))
        }
        _ => false,
    }
}

/// Whether `task` only renews certificates and may run without approval. Expired certificates are renewed
/// even without redundancy, because the API is already down.
fn is_unattended_renewal(task: &Task<Action>, has_redundancy: bool) -> bool {
    let Action::Converge(converge) = &task.action else { return false };
    let diff = &converge.diff;
    (has_redundancy || converge.replaces_expired_certificates)
        && !diff.is_pending
        && !diff.changes.is_empty()
        && diff.changes.iter().all(|change| change.is_renewal)
        && diff.removed_paths.is_empty()
        && !diff.replaces_binary()
}
