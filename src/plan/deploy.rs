//! The planner of `deploy`: builds the DAG from the desired and observed state, and orders tasks across
//! nodes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    action::{Action, EtcdJoinMode},
    addons,
    builder::PlanBuilder,
    cluster_tasks::{self, BuiltinSets},
    desired::DesiredState,
    etcd_maintenance,
    graph::Plan,
    handover,
    node::{NodePlanner, NodeTasks, PartScope},
    node_tasks::{TasksByNode, list_server_tasks},
    policies::{self, NETWORK_SET},
    quorum,
    resolvers::Resolvers,
    rollout, skew, startup, subnets, transfers,
};
use crate::{
    inventory::{Cluster, Vip},
    k8s::removed_nodes::REMOVED_NODES_CONFIG_MAP,
    model::{Edge, Error, ErrorKind, NodeName, Result, Role, RowKey, TaskId},
    pki::CaChain,
    preflight::PreflightReport,
    resource::{
        Content, File, Resource, Server, TrackedMembership,
        record::{self, NodeRegistration},
    },
    role::{ACCESS_SET, ClusterRenderContext, DeclaredPart, NodeRenderContext, Renderer},
    state::Facts,
};

/// Plans the tasks that converge the cluster from `facts` to `desired`.
pub fn plan_deploy(desired: &DesiredState, facts: &Facts, preflight: &PreflightReport) -> Result<Plan> {
    skew::check_version_skew(desired, facts, preflight)
        .map_err(|error| error.with_default_kind(ErrorKind::VersionSkew))?;
    if desired.renew_certificates {
        skew::require_no_pending_upgrade(desired, facts)?;
    }
    let memberships = &[TrackedMembership::Nodes, TrackedMembership::Revocations];
    let unselected_scope = PartScope::MembershipDependents { memberships, include_pending: true };
    let (mut builder, _) = create_deploy_builder(desired, facts, preflight, unselected_scope)?;

    repair_removed_nodes_policy(&mut builder);
    builder.warnings.extend(list_unlisted_warnings(&builder));
    builder
        .warnings
        .extend(desired.cluster.list_vips().filter_map(|vip| find_vip_conflict_warning(vip, facts)));
    builder.warnings.extend(list_unassigned_role_warnings(desired.cluster, facts));
    builder.warnings.extend(skew::list_removed_api_warnings(desired.cluster, facts));
    builder.warnings.extend(list_key_warnings(desired.cluster, facts)?);
    let plan = builder.build()?;
    // A rebuilt cluster record copies the immutable network settings from the inventory. Only a plan without
    // disruptions shows that those settings match the running cluster.
    if facts.rebuilt_identity.is_some() && !plan.list_disruptive_tasks().is_empty() {
        let reason = format!(
            "no master has an intact {}, and it is rebuilt only by a deploy that restarts nothing",
            record::CLUSTER_PATH
        );
        let fix = "deploy the inventory as it was last deployed, then deploy the change";
        return Err(Error::new(reason, fix).with_kind(ErrorKind::DamagedRecord));
    }
    Ok(plan)
}

/// The cluster-wide inputs for planning each node's tasks.
struct DeployContext<'a> {
    render_context: &'a ClusterRenderContext<'a>,
    renderer: &'a Renderer<'a>,
    resolvers: &'a Resolvers,
    /// The master that creates the cluster's identity. `None` if the identity exists.
    initial_master: Option<&'a NodeName>,
    unselected_scope: PartScope<'a>,
}

/// Returns a builder with all tasks of a deploy, which `remove` and `restore` extend. For nodes outside
/// `desired.only`, plans only the parts in `unselected_scope`.
pub(super) fn create_deploy_builder<'a>(
    desired: &DesiredState<'a>,
    facts: &'a Facts,
    preflight: &PreflightReport,
    unselected_scope: PartScope,
) -> Result<(PlanBuilder<'a>, TasksByNode<'a>)> {
    let cluster = desired.cluster;
    let peers = subnets::assign_subnets(cluster, facts, preflight)?;
    let covers_all_nodes =
        desired.only.is_none() && peers.keys().all(|name| preflight.usable_nodes.contains_key(name));
    let resolvers = Resolvers::choose(cluster, facts, preflight, covers_all_nodes);
    let mut builder = PlanBuilder::new(cluster, facts);
    let control_plane = &builder.control_plane.clone();
    let render_context = ClusterRenderContext {
        release: desired.release,
        control_plane,
        secrets: desired.secrets,
        peers: &peers,
        link_mtu: find_link_mtu(cluster, facts, preflight, covers_all_nodes),
        has_resolvers: resolvers.has_upstream,
        resolver_revision: resolvers.revision.clone(),
        revocations: &facts.collect_revocations()?,
    };
    let renderer = Renderer::new(cluster, &render_context)?;
    let initial_master = cluster
        .nodes_with_role(Role::Master)
        .next()
        .filter(|_| facts.identity().is_none())
        .map(|node| &node.name);
    let context = DeployContext {
        render_context: &render_context,
        renderer: &renderer,
        resolvers: &resolvers,
        initial_master,
        unselected_scope,
    };

    let (nodes, state_hasher) = add_node_tasks(&mut builder, desired, preflight, &context)?;
    transfers::assign_sources(&mut builder, &nodes, desired.release);
    if facts.is_adopting() {
        let access_set = renderer.render_object_sets(true)?.into_iter().find(|set| set.name == ACCESS_SET);
        handover::order_handovers(&mut builder, &nodes, access_set.filter(|_| desired.only.is_none()));
        return Ok((builder, nodes));
    }
    order_bootstrap(&mut builder, &nodes, initial_master);
    order_etcd(&mut builder, &nodes);
    if !facts.is_bootstrapped() {
        startup::prioritize_first_api_server(&mut builder, &nodes);
    }
    let final_rollout_tasks = rollout::order_rollout(&mut builder, &nodes, desired)?;
    if desired.only.is_none_or(|only| !only.is_empty()) {
        let mut sets = BuiltinSets { desired: renderer.render_object_sets(true)?, unproven_network: None };
        if policies::needs_proof(&builder) {
            sets.unproven_network =
                renderer.render_object_sets(false)?.into_iter().find(|set| set.name == NETWORK_SET);
        }
        let retained_keys = addons::collect_desired_keys(&sets.desired, desired.addons)?;
        let has_kubelet = !facts.list_versions("kubelet").is_empty();
        for set in sets.desired.iter_mut().chain(&mut sets.unproven_network) {
            set.retained_keys = retained_keys.clone();
            (set.skips_initial_objects, set.is_adopted) = (has_kubelet, facts.keys.adoption.is_some());
        }
        let set_tasks = cluster_tasks::add_cluster_tasks(
            &mut builder,
            &nodes,
            sets,
            state_hasher,
            &render_context,
            initial_master,
            &final_rollout_tasks,
        );
        addons::add_addon_tasks(
            &mut builder,
            &nodes,
            desired,
            &set_tasks,
            &retained_keys,
            &final_rollout_tasks,
        )?;
    }
    let api_server_tasks = list_server_tasks(&nodes, Server::Api);
    let etcd_tasks = list_server_tasks(&nodes, Server::Etcd);
    if desired.only.is_none() && facts.restored_backup.is_none() {
        etcd_maintenance::add_due_defragmentation(&mut builder, &etcd_tasks);
    }
    etcd_maintenance::add_alarm_recovery(&mut builder, &etcd_tasks, &api_server_tasks);
    if facts.api.is_none() {
        order_api_dependents(&mut builder, &api_server_tasks);
    }
    Ok((builder, nodes))
}

/// Adds the tasks of each node that passed preflight, and hashes the nodes' desired state.
fn add_node_tasks<'a>(
    builder: &mut PlanBuilder<'a>,
    desired: &DesiredState,
    preflight: &PreflightReport,
    context: &DeployContext,
) -> Result<(TasksByNode<'a>, cluster_tasks::StateHasher)> {
    let (cluster, facts) = (builder.cluster, builder.facts);
    // While the API is down, the list of removed nodes is unreadable, so a blank machine may be a removed
    // node.
    let removals_unknown =
        facts.api.is_none() && facts.restored_backup.is_none() && !facts.list_versions("kubelet").is_empty();
    let mut nodes = BTreeMap::new();
    let mut state_hasher = cluster_tasks::StateHasher::default();
    for (name, &arch) in &preflight.usable_nodes {
        let node = &cluster.nodes[name];
        let Some(machine) = facts.machine(name) else { continue };
        let interface =
            machine.system.find_interface_address(node.address).map_or("", |link| &link.interface);
        let is_adopted = machine.adoption.is_some();
        let keeps_containerd = is_adopted
            && cluster.adoption.keep_containerd
            && machine.get_component_version("containerd").is_none();
        let resolver = &context.resolvers.get(name);
        let parts = context.renderer.render_parts(
            node,
            NodeRenderContext { arch, interface, resolver, is_adopted, keeps_containerd },
        )?;
        check_path_conflicts(name, &parts)?;
        state_hasher.hash_parts(&parts);
        let is_selected = desired
            .only
            .is_none_or(|only| only.contains(name) || node.is_master_or_etcd() && !facts.is_bootstrapped());
        builder.checked_rows.extend(if is_selected { node.all_rows() } else { Vec::new() });
        let mut planner = NodePlanner {
            builder,
            node,
            machine,
            renew_certificates: desired.renew_certificates && is_selected,
            is_initial_master: context.initial_master == Some(name),
            removals_unknown,
            tasks: NodeTasks::default(),
        };
        if is_selected {
            planner.add_record_task(NodeRegistration {
                name: name.clone(),
                address: node.address,
                roles: node.roles.clone(),
                subnet: context.render_context.peers.get(name).map(|peer| peer.subnet),
                link_mtu: context.render_context.link_mtu,
                data_directories: NodeRegistration::list_data_directories(node),
            });
            planner.add_take_over_task();
        }
        planner.add_parts(parts, if is_selected { PartScope::All } else { context.unselected_scope });
        if let Some(spec) = context.renderer.build_node_spec(node)?.filter(|_| is_selected) {
            planner.add_node_object_tasks(spec);
        }
        nodes.insert(&node.name, planner.tasks);
    }
    Ok((nodes, state_hasher))
}

/// Makes each task that needs the API wait until one of `api_server_tasks` has succeeded.
fn order_api_dependents(builder: &mut PlanBuilder, api_server_tasks: &[TaskId]) {
    for task in std::mem::take(&mut builder.api_dependent_tasks) {
        // All `AnyOf` edges of a task form one group. An existing group waits for any Ready node, which
        // implies that the API is up.
        if !builder.dag.edges_directed(task, petgraph::Incoming).any(|edge| *edge.weight() == Edge::AnyOf) {
            builder.add_dependencies(api_server_tasks.iter().copied(), task, Edge::AnyOf);
        }
    }
}

/// Returns the smallest MTU of the nodes' links. Unless the run covers all nodes, includes the recorded MTU,
/// which accounts for the other nodes' links.
fn find_link_mtu(
    cluster: &Cluster,
    facts: &Facts,
    preflight: &PreflightReport,
    covers_all_nodes: bool,
) -> u16 {
    let usable_nodes = || {
        preflight.usable_nodes.keys().filter_map(|name| Some((&cluster.nodes[name], facts.machine(name)?)))
    };
    let links = usable_nodes()
        .filter(|(node, _)| node.runs_pods())
        .filter_map(|(node, machine)| machine.system.find_interface_address(node.address));
    let recorded_mtus = usable_nodes()
        .filter(|_| !covers_all_nodes)
        .filter_map(|(_, machine)| Some(machine.record.as_ref()?.registration.link_mtu));
    links.map(|link| link.mtu).chain(recorded_mtus).min().unwrap_or(1500)
}

/// Recreates the admission policy that rejects removed nodes, if its binding is missing. Marking any one node
/// as removed again writes the policy for all of them.
fn repair_removed_nodes_policy(builder: &mut PlanBuilder) {
    let facts = builder.facts;
    let is_rejoining = |name: &NodeName| facts.machine(name).is_some_and(|machine| machine.record.is_none());
    let removed = facts.list_removed_nodes().into_iter().find(|name| !is_rejoining(name));
    if let Some(node) = removed.filter(|_| {
        facts.find_live_object("ValidatingAdmissionPolicyBinding", REMOVED_NODES_CONFIG_MAP).is_none()
    }) {
        builder.add_task(
            format!("{node}/retire"),
            vec![RowKey::for_cluster("access")],
            Action::MarkRemoved { node, removed: true },
        );
    }
}

/// Orders a bootstrap: the initial master commits the cluster's identity first, and every master has a copy
/// before any initial etcd member starts.
fn order_bootstrap(builder: &mut PlanBuilder, nodes: &TasksByNode, initial_master: Option<&NodeName>) {
    let init_task = initial_master.and_then(|initial_master| nodes.get(initial_master)?.record_task);
    for record_task in nodes
        .values()
        .filter_map(|tasks| tasks.record_task)
        .filter(|record_task| Some(*record_task) != init_task)
    {
        builder.add_dependencies(init_task, record_task, Edge::Requires);
    }
    let master_record_tasks: Vec<_> = builder
        .cluster
        .nodes_with_role(Role::Master)
        .filter_map(|node| nodes.get(&node.name)?.record_task)
        .collect();
    for etcd_task in list_server_tasks(nodes, Server::Etcd) {
        if builder.get_join_mode(etcd_task) == Some(EtcdJoinMode::InitialMember) {
            builder.add_dependencies(master_record_tasks.iter().copied(), etcd_task, Edge::Requires);
        }
    }
}

/// Orders etcd's joins and repairs, and makes the API servers wait for etcd.
fn order_etcd(builder: &mut PlanBuilder, nodes: &TasksByNode) {
    let etcd_tasks = list_server_tasks(nodes, Server::Etcd);
    let first_join = order_etcd_joins(builder, &etcd_tasks);
    let has_quorum = builder.facts.list_serving_nodes(Server::Etcd).next().is_some();
    if let Some(first_join) = first_join.filter(|_| !has_quorum) {
        let is_repair = |task: &&TaskId| {
            builder.get_converge(**task).is_some_and(|converge| converge.join_mode.is_none())
        };
        let repairs: Vec<_> = etcd_tasks.iter().filter(is_repair).copied().collect();
        builder.add_dependencies(repairs, first_join, Edge::After);
    }
    // An API server needs only a quorum to start, not every member.
    let edge = if has_quorum { Edge::After } else { Edge::AnyOf };
    for api_server_task in list_server_tasks(nodes, Server::Api) {
        builder.add_dependencies(etcd_tasks.iter().copied(), api_server_task, edge);
    }
}

/// Chains the `etcd_tasks` that add a member or promote a learner. Returns the first task of the chain.
fn order_etcd_joins(builder: &mut PlanBuilder, etcd_tasks: &[TaskId]) -> Option<TaskId> {
    let (cluster, facts) = (builder.cluster, builder.facts);
    let mut joins: Vec<_> = (etcd_tasks.iter())
        .filter_map(|task| {
            let converge = builder.get_converge(*task)?;
            let node = &cluster.nodes[&converge.node];
            let member = facts
                .etcd
                .members
                .as_known()
                .and_then(|members| quorum::find_member(members, &node.name, Some(node.address)));
            let is_learner = member.is_some_and(|member| member.is_learner);
            (converge.join_mode == Some(EtcdJoinMode::JoinAsLearner)
                || is_learner && !builder.dag[*task].is_disruptive)
                .then_some((*task, node, member))
        })
        .collect();
    // etcd allows one learner at a time, so an unfinished join goes first.
    joins.sort_by_key(|(.., member)| member.is_none_or(|member| !member.is_learner));
    let first_join = joins.first()?.0;
    builder.chain_tasks(&joins.iter().map(|(task, ..)| *task).collect::<Vec<_>>());
    // etcd rejects a new member while a member is down, so remove every member that lost its data first.
    for (task, node, member) in joins.iter().skip(1) {
        let is_down = member.is_some_and(|member| member.has_started && !member.health.is_serving());
        if is_down && builder.get_join_mode(*task) == Some(EtcdJoinMode::JoinAsLearner) {
            let action = Action::LeaveEtcd { node: node.name.clone(), address: Some(node.address) };
            let rows = vec![RowKey::for_node(Role::Etcd, &node.name)];
            let leave_task = builder.add_task(format!("{}/leave-etcd", node.name), rows, action);
            builder.add_dependencies([leave_task], first_join, Edge::Requires);
        }
    }
    Some(first_join)
}

/// Warns about nodes and add-ons that the inventory no longer lists. A deploy never removes them.
fn list_unlisted_warnings(builder: &PlanBuilder) -> Vec<String> {
    let (cluster, facts) = (builder.cluster, builder.facts);
    let etcd_nodes = builder.control_plane.etcd.iter().map(|(name, _)| name);
    let live_nodes: BTreeSet<_> =
        facts.api.iter().flat_map(|api| api.nodes.keys()).chain(etcd_nodes).collect();
    let node_warnings =
        live_nodes.into_iter().filter(|name| !cluster.nodes.contains_key(*name)).map(|name| {
            format!(
                "{name} is in the cluster but not in the inventory; it is left running until `kprov remove`"
            )
        });
    let live_addons = facts.api.iter().flat_map(|api| api.addons.keys());
    let unlisted_addons = live_addons.filter(|name| cluster.addons.iter().all(|entry| entry.name != **name));
    let addon_warnings = unlisted_addons.map(|name| {
        format!(
            "the add-on {name} is not in the inventory; it is left running until `kprov remove --addon {name}`"
        )
    });
    node_warnings.chain(addon_warnings).collect()
}

/// Warns about an unfinished rotation, and about a `pki.ca` that only a rotation can install.
fn list_key_warnings(cluster: &Cluster, facts: &Facts) -> Result<Vec<String>> {
    let rotation_warning = facts.keys.get_unfinished_rotation().map(|rotation| {
        let command = rotation.format_resume_command();
        format!(
            "a key rotation is in its {} phase, which a deploy does not leave; run `{command}`",
            rotation.phase
        )
    });
    let is_unused = |chain: &CaChain| {
        facts.identity().is_some()
            && facts.keys.list_trusted_cluster_cas().all(|ca| ca.key_id != chain.info.key_id)
    };
    let ca_warning = CaChain::from_cluster(cluster)?
        .filter(is_unused)
        .map(|_| "`pki.ca` is not the cluster's CA; run `kprov rotate INVENTORY ca` to change to it".into());
    Ok(rotation_warning.into_iter().chain(ca_warning).collect())
}

fn find_vip_conflict_warning(vip: Vip, facts: &Facts) -> Option<String> {
    let holders = facts.list_vip_holders(vip.address);
    (holders.len() > 1)
        .then(|| format!("{} all hold the VIP; run `kprov verify`", NodeName::format_list(holders)))
}

/// Warns about etcd, master and custom roles that a node has but the inventory no longer assigns. A deploy
/// never removes a role.
fn list_unassigned_role_warnings(cluster: &Cluster, facts: &Facts) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, machine) in facts.reachable_machines() {
        let node = &cluster.nodes[name];
        let installed_custom_roles: BTreeSet<_> =
            machine.parts.keys().filter_map(|part| Some(part.split_once('.')?.0)).collect();
        let custom_roles =
            installed_custom_roles.into_iter().filter(|role| !node.custom_roles.contains(*role));
        let recorded_roles = machine.record.iter().flat_map(|record| &record.registration.roles);
        let server_roles =
            recorded_roles.filter(|role| !node.has_role(**role) && matches!(role, Role::Etcd | Role::Master));
        warnings.extend(server_roles.map(|role| role.as_str()).chain(custom_roles).map(|role| {
            format!("{name} has the role {role}, which the inventory no longer gives it; it is left running")
        }));
    }
    warnings
}

/// Fails if two of `parts` manage the same path, unless both declare a file with identical contents.
pub(super) fn check_path_conflicts(node: &NodeName, parts: &[DeclaredPart]) -> Result<()> {
    let mut owners = HashMap::new();
    for part in parts.iter().map(|declared| &declared.part) {
        for resource in &part.resources {
            let contents = match resource {
                Resource::File(File { content: Content::Key(key), .. }) => Some(key.path()),
                Resource::File(File { content: Content::Inline(blob), .. }) => {
                    Some(blob.digest.to_short_hex())
                }
                _ => None,
            };
            for path in resource.list_paths() {
                if let Some((other_part, other_contents)) =
                    owners.insert(path.clone(), (&part.name, contents.clone()))
                    && (contents.is_none() || other_contents != contents)
                {
                    let reason =
                        format!("on {node}, both `{other_part}` and `{}` would write `{path}`", part.name);
                    return Err(Error::new(reason, "give your file another path in the inventory's `files`"));
                }
            }
        }
    }
    Ok(())
}
