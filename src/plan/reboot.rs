//! The planner of `reboot`: drains, reboots and uncordons the nodes in rollout batches.

use std::collections::BTreeSet;

use super::{
    action::{Action, Condition, ServerStops, StatusFreshness},
    builder::PlanBuilder,
    drain::DrainOptions,
    graph::Plan,
    quorum::{self, StopDecision},
    rollout::{self, RolloutStep},
    safety_check::SafetyCheck,
};
use crate::{
    inventory::{Cluster, Node, Plugin},
    model::{Error, ErrorKind, NodeName, Result, TaskId},
    resource::Server,
    role,
    state::{Facts, ProbeSpec},
};

/// Fails during planning if the executor's safety check would refuse to stop `server` after the drain.
fn check_redundancy(server: Server, cluster: &Cluster, facts: &Facts, node: &Node) -> Result<()> {
    let get_health = |node: &Node| facts.service_health(&node.name, server.unit());
    let decision = match (server, facts.etcd.members.as_known()) {
        (Server::Etcd, Some(members)) => quorum::decide_member_stop(members, node.address),
        _ => {
            let others = cluster.nodes_with_role(server.role()).filter(|other| other.name != node.name);
            let others: Vec<_> = others.map(|other| (other.name.to_string(), get_health(other))).collect();
            quorum::decide_stop(server, &get_health(node), &others)
        }
    };
    let StopDecision::Unsafe(reason) = decision else { return Ok(()) };
    let error = Error::new(
        format!("{} cannot be rebooted: {reason}", node.name),
        "first repair the nodes that are down: power them on and run `kprov deploy`",
    );
    Err(error.with_kind(ErrorKind::UnsafeToStop))
}

/// Plans a rolling reboot of `targets`. `command` runs on each node before its reboot.
pub fn plan_reboot(
    cluster: &Cluster,
    facts: &Facts,
    targets: &BTreeSet<NodeName>,
    command: Option<&str>,
    drain_options: DrainOptions,
) -> Result<Plan> {
    if let Some((name, part)) = facts
        .reachable_machines()
        .find_map(|(name, machine)| Some((name, machine.pending_parts.keys().next()?)))
    {
        let reason = format!("an interrupted run left an uncommitted change to {part} on {name}");
        return Err(Error::new(
            reason,
            "run `kprov deploy` first, which commits the change or rolls it back",
        )
        .with_kind(ErrorKind::UnsafeToStop));
    }
    let mut builder = PlanBuilder::new(cluster, facts);
    let mut steps = Vec::new();
    for (node, probe_spec) in cluster
        .nodes
        .values()
        .zip(role::build_probe_specs(cluster)?)
        .filter(|(node, _)| targets.contains(&node.name))
    {
        if node.maintenance {
            builder.warnings.push(format!("{} is in maintenance, so it is skipped", node.name));
            continue;
        }
        let tasks = add_reboot_tasks(&mut builder, node, probe_spec, command)?;
        builder.chain_tasks(&tasks);
        let step = RolloutStep {
            node,
            entry_tasks: tasks[..1].into(),
            exit_tasks: tasks[tasks.len() - 1..].into(),
            has_unverified_change: false,
        };
        steps.push(rollout::add_drain_and_uncordon(&mut builder, step, Some(drain_options))?);
    }

    if !builder.api_dependent_tasks.is_empty() {
        facts.require_api("no node can be drained")?;
    }
    let batches = rollout::group_into_batches(&builder, steps);
    rollout::chain_batches(&mut builder, &batches, 0);
    builder.build()
}

/// Adds the tasks that run `command`, reboot `node` and wait for its services. Returns them in order.
fn add_reboot_tasks(
    builder: &mut PlanBuilder,
    node: &Node,
    probe_spec: ProbeSpec,
    command: Option<&str>,
) -> Result<Vec<TaskId>> {
    let (cluster, facts, name) = (builder.cluster, builder.facts, &node.name);
    let machine = facts.require_joined_machine(name)?;
    let servers =
        ServerStops::new(machine.list_servers(), |server| builder.choose_safety_check(server, name));
    for check in &servers.checks {
        if let SafetyCheck::Redundancy(server) = check {
            check_redundancy(*server, cluster, facts, node)?;
        }
    }
    let mut tasks = Vec::new();
    if let Some(command) = command {
        let action =
            Action::RunCommand { node: name.clone(), command: command.into(), servers: servers.clone() };
        tasks.push(builder.add_disruptive_task(format!("{name}/run"), node.all_rows(), action));
    }
    let (boot_id, units) = (&machine.system.boot_id, probe_spec.list_control_plane_units());
    let action = Action::Reboot { node: name.clone(), boot_id: boot_id.clone(), units, servers };
    tasks.push(builder.add_disruptive_task(format!("{name}/reboot"), node.all_rows(), action));

    let mut add_wait = |task_name: &str, condition| {
        tasks.push(builder.add_task(
            format!("{name}/{task_name}"),
            node.all_rows(),
            Action::Await(condition),
        ));
    };
    // Wait for the roles' services first, because node services such as the kubelet depend on them.
    let (node_services, role_services): (Vec<_>, Vec<_>) = probe_spec
        .services
        .into_iter()
        .filter(|service| !service.readiness_probes.is_empty() && machine.is_unit_running(&service.unit))
        .partition(|service| service.role.is_none());
    for service in role_services.into_iter().chain(node_services) {
        let task_name = service.unit.replace(".service", "");
        let condition = Condition::Healthy {
            node: name.clone(),
            unit: service.unit,
            readiness_probes: service.readiness_probes,
            server: service.policy.safety_check,
            must_stabilize: false,
        };
        add_wait(&task_name, condition);
    }
    if facts.live_node(name).is_some() {
        let require_ready = cluster.network.plugin != Plugin::None || facts.is_node_ready(name);
        let freshness = StatusFreshness::BootIdOtherThan(boot_id.clone());
        add_wait("ready", Condition::NodeReported { node: name.clone(), require_ready, freshness });
    }
    Ok(tasks)
}
