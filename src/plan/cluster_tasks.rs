//! Plans the cluster-wide tasks: applying the built-in objects, waiting for their rollouts, and the final
//! check.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use sha2::{Digest as _, Sha256};

use super::{
    action::{Action, Check, Condition, WorkloadTarget},
    addons,
    builder::PlanBuilder,
    node::NodeTasks,
    node_tasks::{TasksByNode, list_providers},
    policies::{self, ADMISSION_TASK, NETWORK_SET},
};
use crate::{
    inventory::{Plugin, RoleName},
    k8s::{
        kind::Scopes,
        set::ObjectSet,
        workload::{RequiredReplicas, check_rollout},
    },
    model::{Digest, Edge, NodeName, Role, RowKey, TaskId},
    resource::{Capability, Content, File, Resource},
    role::{ClusterRenderContext, DeclaredPart, pod_mtu},
};

/// The ConfigMap in `kube-system` that holds the digest of the desired state that last passed the check.
pub const CHECK_CONFIG_MAP: &str = "kprov-checked";

/// Allows time for packet filter rules and routes to converge after a change.
const TEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(90);

/// Hashes the desired state, so that a deploy can skip the final check if that state has already passed it.
#[derive(Default)]
pub(super) struct StateHasher(Sha256);

impl StateHasher {
    /// Hashes the non-secret files and the artifacts of `parts`. Ignores custom roles.
    pub fn hash_parts(&mut self, parts: &[DeclaredPart]) {
        for resource in parts
            .iter()
            .filter(|declared| !matches!(declared.role, Some(RoleName::Custom(_))))
            .flat_map(|declared| &declared.part.resources)
        {
            match resource {
                Resource::File(File { content: Content::Inline(blob), .. }) if !blob.is_secret => {
                    self.0.update(blob.digest.to_short_hex())
                }
                other => self.0.update(
                    other.artifact().map(|artifact| artifact.digest.to_short_hex()).unwrap_or_default(),
                ),
            }
        }
    }
}

/// The built-in object sets.
pub(super) struct BuiltinSets {
    pub desired: Vec<ObjectSet>,
    /// Replaces the network's set until the check has proven the policy engine.
    pub unproven_network: Option<ObjectSet>,
}

/// Adds the tasks for the built-in object `sets` and the final check. Updates of existing objects wait for
/// `final_rollout_tasks`. Returns the apply task of each set that has one, by set name, and [`ADMISSION_TASK`].
pub(super) fn add_cluster_tasks(
    builder: &mut PlanBuilder,
    nodes: &TasksByNode,
    mut sets: BuiltinSets,
    mut state_hasher: StateHasher,
    render_context: &ClusterRenderContext,
    initial_master: Option<&NodeName>,
    final_rollout_tasks: &[TaskId],
) -> BTreeMap<String, TaskId> {
    let first_task_index = builder.dag.node_count();
    let node_tasks: Vec<_> = builder.dag.node_indices().collect();
    let mut apply_tasks = BTreeMap::new();
    let mut proven_network = None;
    for mut set in sets.desired {
        state_hasher.0.update(json!(set.objects).to_string());
        if let Some(unproven_network) = sets.unproven_network.take_if(|_| set.name == NETWORK_SET) {
            proven_network = Some(std::mem::replace(&mut set, unproven_network));
        }
        let name = set.name.clone();
        builder.checked_rows.insert(RowKey::for_cluster(&name));
        apply_tasks.extend(
            add_apply_task(builder, nodes, set, initial_master, final_rollout_tasks).map(|task| (name, task)),
        );
    }
    let facts = builder.facts;
    let mut pod_nodes =
        nodes.keys().map(|name| &builder.cluster.nodes[*name]).filter(|node| node.runs_pods());
    let has_network = builder.cluster.network.plugin != Plugin::None
        || pod_nodes.all(|node| facts.is_node_ready(&node.name));
    if has_network {
        add_rollout_waits(builder, nodes, &apply_tasks);
        let state_digest = Digest::from(state_hasher.0);
        if proven_network.is_some() || needs_check(builder, state_digest) {
            let check = add_check(builder, nodes, render_context, state_digest);
            builder.add_dependencies(node_tasks, check, Edge::After);
            builder.add_dependencies(apply_tasks.values().copied(), check, Edge::Requires);
            let admission_task = proven_network.map(|set| policies::add_admission_tasks(builder, set, check));
            apply_tasks.extend(admission_task.map(|task| (ADMISSION_TASK.into(), task)));
        }
    }
    builder.api_dependent_tasks.extend((first_task_index..builder.dag.node_count()).map(TaskId::new));
    apply_tasks
}

/// Whether the plan changes a built-in role or a cluster-wide row, or `state_digest` has not passed the
/// check.
fn needs_check(builder: &PlanBuilder, state_digest: Digest) -> bool {
    let is_builtin = |row: &RowKey| row.node.is_none() || row.role.parse::<Role>().is_ok();
    let has_changes = builder
        .dag
        .node_weights()
        .any(|task| task.rows.iter().any(is_builtin) && !task.action.describe_changes().is_empty());
    let record = builder.facts.find_live_object("ConfigMap", CHECK_CONFIG_MAP);
    has_changes || record.is_none_or(|record| record["data"]["state"] != state_digest.to_string())
}

fn add_check(
    builder: &mut PlanBuilder,
    nodes: &TasksByNode,
    render_context: &ClusterRenderContext,
    state_digest: Digest,
) -> TaskId {
    let busybox = render_context.release.iter().find(|artifact| artifact.name == "busybox");
    let check = Check {
        nodes: select_check_nodes(builder, nodes),
        state_digest: Some(state_digest),
        mtu: pod_mtu(builder.cluster, render_context.link_mtu),
        image: busybox.and_then(|artifact| artifact.image.clone()).unwrap_or_default(),
        tests_policies: builder.cluster.network.installs_policy_engine(),
        timeout: TEST_TIMEOUT,
    };
    builder.add_task("check".into(), vec![RowKey::for_cluster("check")], Action::Check(check))
}

/// Adds the task that applies `set`. Returns `None` if the set is up to date.
fn add_apply_task(
    builder: &mut PlanBuilder,
    nodes: &TasksByNode,
    set: ObjectSet,
    initial_master: Option<&NodeName>,
    final_rollout_tasks: &[TaskId],
) -> Option<TaskId> {
    let live = builder.facts.api.as_ref().map_or(&[][..], |api| &api.objects);
    let (name, apply) = (set.name.clone(), addons::plan_apply(builder, set, live, None, Scopes::new())?);
    let (is_disruptive, has_updates) =
        (apply.planned_changes.disruptions().next().is_some(), !apply.planned_changes.diff.update.is_empty());
    let mut rows = vec![RowKey::for_cluster(&name)];
    rows.extend(
        initial_master
            .filter(|_| name == "access")
            .map(|initial_master| RowKey::for_node(Role::Master, initial_master)),
    );
    let adds_policy_engine = name == NETWORK_SET && policies::needs_proof(builder);
    let task = builder.insert_task(name, rows, Action::Apply(apply.into()), is_disruptive);
    if has_updates {
        builder.add_dependencies(final_rollout_tasks.iter().copied(), task, Edge::Requires);
    }
    if has_updates || adds_policy_engine {
        builder.add_dependencies(
            [Capability::Images, Capability::IngressImage, Capability::Resolver]
                .into_iter()
                .flat_map(|capability| list_providers(nodes, capability)),
            task,
            Edge::After,
        );
    }
    Some(task)
}

/// Adds waits for CoreDNS and Traefik, unless they are unchanged and fully rolled out.
fn add_rollout_waits(builder: &mut PlanBuilder, nodes: &TasksByNode, apply_tasks: &BTreeMap<String, TaskId>) {
    let is_rolled_out = |builder: &PlanBuilder, set: &str, kind, name, required| {
        !apply_tasks.contains_key(set)
            && builder
                .facts
                .find_live_object(kind, name)
                .is_some_and(|object| check_rollout(object, required).is_ok())
    };
    if builder.cluster.dns.external_address.is_none()
        && !is_rolled_out(builder, "dns", "Deployment", "coredns", RequiredReplicas::AtLeastOne)
    {
        let task = builder.add_task(
            "dns/ready".into(),
            vec![RowKey::for_cluster("dns")],
            Action::Await(Condition::WorkloadReady(WorkloadTarget::CoreDns)),
        );
        builder.add_dependencies(apply_tasks.get("dns").copied(), task, Edge::Requires);
        if builder.facts.api.iter().flat_map(|api| api.nodes.values()).all(|node| !node.is_ready()) {
            builder.add_dependencies(nodes.values().filter_map(|tasks| tasks.ready_task), task, Edge::AnyOf);
        }
    }
    let is_ingress_rolled_out =
        is_rolled_out(builder, "ingress", "DaemonSet", "traefik", RequiredReplicas::All);
    for node in builder.cluster.nodes_with_role(Role::Ingress) {
        let Some(tasks) = nodes.get(&node.name) else { continue };
        let node_dependencies: Vec<_> =
            tasks.ready_task.into_iter().chain(tasks.find_provider(Capability::IngressImage)).collect();
        let is_in_cluster = builder.facts.live_node(&node.name).is_some();
        if !node_dependencies.is_empty() || is_in_cluster && !is_ingress_rolled_out {
            let target = WorkloadTarget::Traefik { node: node.name.clone() };
            let action = Action::Await(Condition::WorkloadReady(target));
            let rows = vec![RowKey::for_node(Role::Ingress, &node.name)];
            let task = builder.add_task(format!("{}/ingress", node.name), rows, action);
            builder.add_dependencies(
                node_dependencies.into_iter().chain(apply_tasks.get("ingress").copied()),
                task,
                Edge::Requires,
            );
        }
    }
}

/// Selects the nodes for the final check: each node whose readiness the plan waits for, plus the first
/// `MIN_NODE_COUNT` joined nodes as traffic peers. The first proof of a policy engine needs every node.
fn select_check_nodes(builder: &PlanBuilder, nodes: &TasksByNode) -> BTreeSet<NodeName> {
    const MIN_NODE_COUNT: usize = 5;
    let has_joined = |name: &NodeName, tasks: &NodeTasks| {
        tasks.ready_task.is_some() || builder.facts.live_node(name).is_some()
    };
    let candidates = || nodes.iter().filter(|(name, tasks)| has_joined(name, tasks));
    let changed_nodes = candidates().filter(|(_, tasks)| tasks.ready_task.is_some());
    let peer_count = if policies::needs_proof(builder) { nodes.len() } else { MIN_NODE_COUNT };
    changed_nodes.chain(candidates().take(peer_count)).map(|(name, _)| (*name).clone()).collect()
}
