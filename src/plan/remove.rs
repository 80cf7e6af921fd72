//! The planners of `remove` and `reset`. An unreachable machine is treated as unknown, never as powered off.

use std::collections::BTreeSet;

use super::{
    action::{Action, ServerStops},
    builder::PlanBuilder,
    deploy,
    desired::DesiredState,
    drain,
    graph::Plan,
    node::PartScope,
    quorum, revocation,
    rows::UNLISTED_ROW,
    safety_check::SafetyCheck,
    skew,
};
use crate::{
    inventory::Cluster,
    model::{Edge, Error, NodeName, Observed, Result, Role, RowKey, TaskId, find_closest_match},
    preflight::{PreflightReport, check_membership},
    resource::{Server, TrackedMembership},
    state::{Facts, Machine, Member},
};

/// Plans the removal of `targets`. `listed` is the cluster as the inventory lists it, and `desired.cluster`
/// is the same cluster without `targets`.
pub fn plan_remove(
    inventory_cluster: &Cluster,
    desired: &DesiredState,
    facts: &Facts,
    targets: &BTreeSet<NodeName>,
) -> Result<Plan> {
    check_membership(inventory_cluster, facts)?;
    check_server_roles_remain(desired.cluster)?;
    facts.require_api("no node can be removed")?;
    let members =
        facts.etcd.members.require("etcd's member list cannot be read, so no node can be removed")?;
    targets.iter().try_for_each(|name| check_target(inventory_cluster, facts, members, name))?;
    let remaining_facts = Facts {
        added_revocations: facts.collect_revocations()?,
        ..exclude_targets(inventory_cluster, facts, members, targets)
    };
    let preflight = PreflightReport::evaluate(desired.cluster, &remaining_facts);
    preflight.blocking_error.clone().map_or(Ok(()), Err)?;
    if facts.list_serving_nodes(Server::Api).all(|name| targets.contains(name)) {
        return Err(Error::new(
            "no master that would remain has a working API server",
            "repair one with `kprov deploy` first",
        ));
    }
    let targets = order_targets(inventory_cluster, facts, members, targets)?;

    // The API servers must stop using an etcd member before the member is removed.
    let memberships: &[_] = if targets.iter().any(|target| target.is_etcd_member) {
        skew::require_no_pending_upgrade(desired, &remaining_facts)?;
        &[TrackedMembership::Nodes, TrackedMembership::Revocations, TrackedMembership::EtcdMembers]
    } else {
        &[TrackedMembership::Nodes, TrackedMembership::Revocations]
    };
    let no_nodes = BTreeSet::new();
    let (mut builder, _) = deploy::create_deploy_builder(
        &DesiredState { only: Some(&no_nodes), ..*desired },
        &remaining_facts,
        &preflight,
        PartScope::MembershipDependents { memberships, include_pending: false },
    )?;
    let update_tasks = builder.filter_tasks(|_| true);
    builder.warnings.extend(
        preflight
            .failed_nodes
            .keys()
            .map(|name| format!("{name} cannot be updated; run `kprov deploy` once it is available")),
    );

    if let Err(error) = revocation::require_enforcement(desired.cluster, &remaining_facts) {
        builder.warnings.push(format!("the certificates of a removed node stay valid: {}", error.reason));
    }

    let (mut drain_tasks, mut removal_tasks) = (Vec::new(), Vec::new());
    for target in &targets {
        drain_tasks.extend(add_drain_tasks(
            &mut builder,
            inventory_cluster,
            facts,
            target,
            desired.drain_options,
        )?);
        removal_tasks.extend(add_removal_tasks(&mut builder, inventory_cluster, facts, target));
    }
    for task in update_tasks {
        builder.add_dependencies(drain_tasks.last().copied(), task, Edge::Requires);
        let must_succeed = match &builder.dag[task].action {
            Action::Converge(converge) => {
                let policy = &converge.part.policy;
                policy.safety_check.is_some() || policy.follows == Some(TrackedMembership::Revocations)
            }
            action => matches!(action, Action::Etcd(_)),
        };
        builder.add_dependencies(
            [task],
            removal_tasks[0],
            if must_succeed { Edge::Requires } else { Edge::After },
        );
    }
    builder.chain_tasks(&[drain_tasks, removal_tasks].concat());
    builder.build()
}

/// A node to remove.
struct Target<'a> {
    name: &'a NodeName,
    /// The recorded address or, without a record, the inventory's.
    address: Option<std::net::Ipv4Addr>,
    rows: Vec<RowKey>,
    is_etcd_member: bool,
}

fn check_server_roles_remain(remaining: &Cluster) -> Result<()> {
    for role in [Role::Etcd, Role::Master] {
        if remaining.nodes_with_role(role).next().is_none() {
            let fix = format!(
                "add another {role} node and run `kprov deploy` first, or run `kprov reset` to delete the cluster"
            );
            return Err(Error::new(format!("the removal would leave the cluster with no {role} node"), fix));
        }
    }
    Ok(())
}

/// Returns `facts` without the machines, etcd members and Nodes of `targets`.
fn exclude_targets(
    inventory_cluster: &Cluster,
    facts: &Facts,
    members: &[Member],
    targets: &BTreeSet<NodeName>,
) -> Facts {
    let mut facts = facts.clone();
    facts.machines.retain(|name, _| !targets.contains(name));
    facts.network_probes.clear();
    let find_member =
        |name| quorum::find_member(members, name, inventory_cluster.nodes.get(name).map(|node| node.address));
    let removed: Vec<_> = targets.iter().filter_map(find_member).collect();
    let remaining = members.iter().filter(|member| !removed.contains(member));
    facts.etcd.members = Observed::Known(remaining.cloned().collect());
    facts.api.iter_mut().for_each(|api| api.nodes.retain(|name, _| !targets.contains(name)));
    facts
}

/// Returns the targets in removal order. Fails if etcd would lose its quorum at any step.
fn order_targets<'a>(
    inventory_cluster: &Cluster,
    facts: &Facts,
    members: &[Member],
    names: &'a BTreeSet<NodeName>,
) -> Result<Vec<Target<'a>>> {
    let create_target = |name: &'a NodeName| {
        let node = inventory_cluster.nodes.get(name);
        let record = facts.machine(name).and_then(|machine| machine.record.as_ref());
        Target {
            name,
            address: record.map(|record| record.registration.address).or(node.map(|node| node.address)),
            rows: node.map_or(vec![RowKey::for_node(UNLISTED_ROW, name)], |node| node.all_rows()),
            is_etcd_member: false,
        }
    };
    let mut targets: Vec<_> = names.iter().map(create_target).collect();
    // Remove members that are down first, because that can only help the quorum.
    targets.sort_by_key(|target| {
        quorum::find_member(members, target.name, target.address)
            .is_some_and(|member| member.health.is_serving())
    });
    let mut members = members.to_vec();
    for target in &mut targets {
        let Some(member) = quorum::find_member(&members, target.name, target.address).cloned() else {
            continue;
        };
        quorum::check_member_removal(&members, &member)?;
        members.retain(|other| *other != member);
        target.is_etcd_member = true;
    }
    Ok(targets)
}

/// Adds the rollout gate and the drain of a Ready `target`. For any other, only warns of stranded volumes.
fn add_drain_tasks(
    builder: &mut PlanBuilder,
    inventory_cluster: &Cluster,
    facts: &Facts,
    target: &Target,
    drain_options: super::drain::DrainOptions,
) -> Result<Vec<TaskId>> {
    let Target { name, rows, .. } = target;
    let mut tasks = Vec::new();
    if !facts.is_node_ready(name) {
        let losses = drain::check_local_volumes(facts, name, drain_options)?;
        builder.warnings.extend(losses.iter().map(|loss| format!("{name}: this will {loss}")));
        return Ok(tasks);
    }
    if let Some(script) = inventory_cluster.gate_script() {
        tasks.push(builder.add_task(
            format!("{name}/gate"),
            rows.clone(),
            Action::RunRolloutGate { script: script.clone() },
        ));
    }
    let action = Action::Drain(drain::plan_removal_drain(facts, name, drain_options)?);
    tasks.push(builder.add_disruptive_task(format!("{name}/drain"), rows.clone(), action));
    Ok(tasks)
}

/// Adds the tasks that mark `target` as removed, remove its etcd member, wipe it and delete its Node, in
/// order.
fn add_removal_tasks(
    builder: &mut PlanBuilder,
    inventory_cluster: &Cluster,
    facts: &Facts,
    target: &Target,
) -> Vec<TaskId> {
    let name = target.name;
    let mut actions = vec![("retire", Action::MarkRemoved { node: name.clone(), removed: true })];
    if target.is_etcd_member {
        actions.push(("leave-etcd", Action::LeaveEtcd { node: name.clone(), address: target.address }));
    }
    if let Some(machine) = facts.machine(name) {
        let servers = ServerStops::new(machine.list_servers(), choose_wipe_check);
        actions.extend(
            create_wipe_action(name, machine, Some(inventory_cluster.backup.directory()), servers)
                .map(|action| ("wipe", action)),
        );
    } else {
        builder.warnings.push(format!(
            "{name} cannot be reached, so it keeps its keys and data; wipe its disks before it runs again"
        ));
    }
    if facts.live_node(name).is_some() {
        actions.push(("delete", Action::DeleteNode { node: name.clone() }));
    }
    actions
        .into_iter()
        .map(|(task_name, action)| {
            builder.add_disruptive_task(format!("{name}/{task_name}"), target.rows.clone(), action)
        })
        .collect()
}

/// Fails if node `name` is unknown, is in maintenance, or is still active in the cluster but cannot be wiped.
fn check_target(
    inventory_cluster: &Cluster,
    facts: &Facts,
    members: &[Member],
    name: &NodeName,
) -> Result<()> {
    let member =
        quorum::find_member(members, name, inventory_cluster.nodes.get(name).map(|node| node.address));
    if !inventory_cluster.nodes.contains_key(name) && member.is_none() && facts.live_node(name).is_none() {
        let fix = find_closest_match(name.as_str(), inventory_cluster.nodes.keys().map(NodeName::as_str))
            .map_or("`kprov status` lists the nodes".into(), |suggestion| {
                format!("did you mean {suggestion}?")
            });
        return Err(Error::new(format!("neither the inventory nor the cluster has a node {name}"), fix));
    }
    if inventory_cluster.nodes.get(name).is_some_and(|node| node.maintenance) {
        return Err(Error::new(
            format!("{name} is in maintenance"),
            "delete the node's `maintenance` key first",
        ));
    }
    if facts.machine(name).is_some_and(|machine| machine.record.is_some()) {
        return facts.require_joined_machine(name).map(drop);
    }
    let fix = match facts.machines.get(name) {
        None => "list it in the inventory again, so that it can be wiped, or power it off",
        Some(Ok(_)) => "the machine at its address has no node record; check the address",
        Some(Err(error)) => &error.fix,
    };
    if facts.is_node_ready(name) || member.is_some_and(|member| member.health.is_serving()) {
        return Err(Error::new(
            format!("{name} is still serving in the cluster, and kprov cannot connect to it"),
            format!("{fix}; if the machine has just failed, retry in a minute"),
        ));
    }
    Ok(())
}

/// Before a wipe, an etcd member must have left the cluster, and an API server needs another ready replica.
fn choose_wipe_check(server: Server) -> SafetyCheck {
    if server == Server::Etcd { SafetyCheck::NotEtcdMember } else { SafetyCheck::Redundancy(server) }
}

/// Returns `None` if `machine` belongs to no cluster. The action also deletes `backup_directory`, if given.
fn create_wipe_action(
    name: &NodeName,
    machine: &Machine,
    backup_directory: Option<&str>,
    servers: ServerStops,
) -> Option<Action> {
    let directories = machine
        .record
        .as_ref()
        .map(|record| record.registration.data_directories.clone())
        .unwrap_or_default();
    machine.cluster_id().map(|_| Action::Wipe {
        node: name.clone(),
        data_directories: directories,
        servers,
        backup_directory: backup_directory.filter(|_| machine.latest_backup_time.is_some()).map(Into::into),
    })
}

/// Plans a wipe of every reachable node that is not in maintenance. Backups are kept.
pub fn plan_reset(cluster: &Cluster, facts: &Facts) -> Result<Plan> {
    check_membership(cluster, facts)?;
    let mut builder = PlanBuilder::new(cluster, facts);
    for (name, machine) in facts.reachable_machines() {
        let node = &cluster.nodes[name];
        if node.maintenance {
            builder.warnings.push(format!("{name} is in maintenance, so it is skipped"));
        } else if let Some(action) =
            create_wipe_action(name, machine, None, ServerStops::unavoidable(machine.list_servers()))
        {
            builder.add_disruptive_task(format!("{name}/wipe"), node.all_rows(), action);
            builder.warnings.extend(machine.latest_backup_time.map(|_| {
                format!(
                    "{name} keeps its backups in {}; they hold the cluster's keys",
                    cluster.backup.directory()
                )
            }));
        }
    }
    let unlisted_nodes: Vec<_> = facts
        .api
        .iter()
        .flat_map(|api| api.nodes.keys())
        .filter(|name| !cluster.nodes.contains_key(*name))
        .collect();
    builder.warnings.extend((!unlisted_nodes.is_empty()).then(|| {
        format!("not in the inventory, and so not wiped: {}", NodeName::format_list(unlisted_nodes))
    }));
    builder.build()
}
