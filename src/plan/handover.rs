//! Orders the handovers of an adoption: one component on one node at a time.

use std::collections::{BTreeMap, HashSet};

use petgraph::visit::{Dfs, Walker};

use super::{
    action::Action,
    addons,
    adoption_step::AdoptionStep,
    builder::PlanBuilder,
    node_tasks::TasksByNode,
    part::Sequencing,
    rollout::{RolloutStep, chain_batches, group_into_batches},
};
use crate::{
    k8s::{kind::Scopes, set::ObjectSet},
    model::{Edge, NodeName, Role, RowKey, TaskId},
    resource::{Capability, Policy, Server, adoption::Predecessor},
    role::ACCESS_SET,
};

/// The stages of an adoption, in order. An undo runs them in reverse.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// First, because kprov's API server rejects the self-signed certificates of kubeadm's kubelets.
    Kubelet,
    /// Before etcd, because kubeadm's API server may use only the member on its own node.
    ApiServer,
    Controller,
    Etcd,
    Proxy,
}

impl Stage {
    pub fn from_policy(policy: &Policy) -> Self {
        match policy.safety_check {
            Some(Server::Api) => Self::ApiServer,
            Some(Server::Etcd) => Self::Etcd,
            None if policy.control_plane => Self::Controller,
            None if policy.needs_api && policy.provides != Some(Capability::Kubelet) => Self::Proxy,
            None => Self::Kubelet,
        }
    }

    /// Chains `steps` after `previous_tasks`, and returns the final tasks. Only workers share a batch, and
    /// `rollout.gate` runs before each batch of kubelets.
    pub fn chain_steps(
        self,
        builder: &mut PlanBuilder,
        steps: Vec<RolloutStep>,
        previous_tasks: Vec<TaskId>,
    ) -> Vec<TaskId> {
        let batches = group_into_batches(builder, steps);
        let Some(first_batch) = batches.first() else { return previous_tasks };
        for task in first_batch.iter().flat_map(|step| &step.entry_tasks) {
            builder.add_dependencies(previous_tasks.iter().copied(), *task, Edge::Requires);
        }
        let is_gated = self == Self::Kubelet && builder.facts.is_adopting();
        chain_batches(builder, &batches, if is_gated { 0 } else { batches.len() })
    }
}

/// Adds the cluster-wide tasks of an adoption, and orders all tasks: the records, everything that stops nothing, a
/// backup, and then each [`Stage`]. `access_set` is `None` in a plan that only finishes interrupted handovers.
pub(super) fn order_handovers(builder: &mut PlanBuilder, nodes: &TasksByNode, access_set: Option<ObjectSet>) {
    order_records(builder);
    let steps_by_stage = list_steps(builder, nodes);
    let mut previous_tasks = list_preparations(builder, &steps_by_stage);
    let append_task = |builder: &mut PlanBuilder, previous_tasks: &mut Vec<TaskId>, id: &str, action| {
        let task = builder.add_task(id.into(), vec![RowKey::for_cluster(ACCESS_SET)], action);
        builder.add_dependencies(std::mem::replace(previous_tasks, vec![task]), task, Edge::Requires);
    };
    if !has_converted_part(builder) {
        let masters = builder.cluster.nodes_with_role(Role::Master).map(|node| node.name.clone()).collect();
        append_task(
            builder,
            &mut previous_tasks,
            "backup",
            Action::Adoption(AdoptionStep::Backup { masters }),
        );
        for task in builder.filter_tasks(|action| matches!(action, Action::Register { .. })) {
            builder.add_dependencies(previous_tasks.iter().copied(), task, Edge::Requires);
        }
    }
    let is_complete_plan = access_set.is_some();
    // kprov's API server needs its role binding to reach the kubelets.
    let live_objects = builder.facts.api.as_ref().map_or(&[][..], |api| &api.objects);
    if let Some(mut set) = access_set {
        set.is_adopted = true;
        if let Some(apply) = addons::plan_apply(builder, set, live_objects, None, Scopes::new()) {
            append_task(builder, &mut previous_tasks, ACCESS_SET, Action::Apply(apply.into()));
        }
    }
    for (stage, steps) in steps_by_stage {
        if stage == Stage::Proxy && is_complete_plan {
            let nodes = list_daemon_set_nodes(builder, &steps);
            append_task(
                builder,
                &mut previous_tasks,
                "restrict-proxy",
                Action::Adoption(AdoptionStep::RestrictProxy { nodes }),
            );
        }
        previous_tasks = stage.chain_steps(builder, steps, previous_tasks);
    }
}

/// Stores the cluster's keys on one master before any other record names the cluster.
fn order_records(builder: &mut PlanBuilder) {
    let master_tasks =
        builder.filter_tasks(|action| matches!(action, Action::WriteNodeRecord { with_keys: true, .. }));
    builder.chain_tasks(&master_tasks);
    for task in
        builder.filter_tasks(|action| matches!(action, Action::WriteNodeRecord { with_keys: false, .. }))
    {
        builder.add_dependencies(master_tasks.last().copied(), task, Edge::Requires);
    }
}

/// Returns a step for each task that stops something. A node's deferred changes share one step with their commit.
fn list_steps<'a>(builder: &PlanBuilder<'a>, nodes: &TasksByNode) -> BTreeMap<Stage, Vec<RolloutStep<'a>>> {
    let mut steps_by_stage: BTreeMap<_, Vec<RolloutStep>> = BTreeMap::new();
    for (name, tasks) in nodes {
        for part in tasks.parts.iter().filter(|part| part.sequencing != Sequencing::Unordered) {
            let stage = Stage::from_policy(&part.policy);
            let steps = steps_by_stage.entry(stage).or_default();
            match steps.last_mut().filter(|step| stage == Stage::Kubelet && step.node.name == **name) {
                Some(step) => {
                    step.entry_tasks.push(part.id);
                    step.exit_tasks.push(part.id);
                }
                None => steps.push(RolloutStep {
                    node: &builder.cluster.nodes[*name],
                    entry_tasks: vec![part.id],
                    exit_tasks: tasks
                        .commit_task
                        .filter(|_| stage == Stage::Kubelet)
                        .into_iter()
                        .chain([part.id])
                        .collect(),
                    has_unverified_change: part.is_pending,
                }),
            }
        }
    }
    steps_by_stage
}

/// Returns the tasks that neither change a Node nor depend on a step.
fn list_preparations(
    builder: &PlanBuilder,
    steps_by_stage: &BTreeMap<Stage, Vec<RolloutStep>>,
) -> Vec<TaskId> {
    let mut search = Dfs::empty(&builder.dag);
    search.stack = builder.filter_tasks(|action| matches!(action, Action::Register { .. }));
    search.stack.extend(steps_by_stage.values().flatten().flat_map(|step| &step.entry_tasks));
    let later_tasks: HashSet<_> = search.iter(&builder.dag).collect();
    builder.dag.node_indices().filter(|task| !later_tasks.contains(task)).collect()
}

/// Whether an earlier run has begun to hand a component over, and has therefore taken the backup.
fn has_converted_part(builder: &PlanBuilder) -> bool {
    builder.facts.reachable_machines().any(|(_, machine)| {
        let mut parts = machine.adoption.iter().flat_map(|adoption| adoption.predecessors.keys());
        parts.any(|part| machine.parts.contains_key(part) || machine.pending_parts.contains_key(part))
    })
}

fn list_daemon_set_nodes(builder: &PlanBuilder, steps: &[RolloutStep]) -> Vec<NodeName> {
    let changes =
        steps.iter().flat_map(|step| &step.entry_tasks).filter_map(|task| builder.get_converge(*task));
    changes
        .filter(|converge| converge.predecessor == Some(Predecessor::DaemonSetPod))
        .map(|converge| converge.node.clone())
        .collect()
}
