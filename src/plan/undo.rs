//! The planner of `adopt --undo`, which gives each component back to kubeadm and then removes kprov.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use super::{
    action::Action,
    adoption_step::{AdoptionStep, ComponentOnNode, HandBack},
    builder::PlanBuilder,
    graph::Plan,
    handover::Stage,
    rollout::RolloutStep,
    safety_check::SafetyCheck,
};
use crate::{
    inventory::{Cluster, Node},
    model::{Edge, Error, ErrorKind, NodeName, Result, Role, RowKey, TaskId},
    pki::RotationScope,
    resource::{Part, Resource, adoption::Predecessor},
    role::{self, ACCESS_SET, DeclaredPart},
    state::{Facts, Machine},
};

/// Plans the undo. `facts.keys` is that of the cluster record in its undo phase.
pub fn plan_undo(cluster: &Cluster, facts: &Facts) -> Result<Plan> {
    check_reversible(cluster, facts)?;
    let mut builder = PlanBuilder::new(cluster, facts);
    if !facts.collect_revocations()?.revocations.is_empty() {
        builder.warnings.push("kubeadm's API servers accept the certificates that kprov has revoked".into());
    }
    let mut previous_tasks = add_record_tasks(&mut builder);
    // A node lacks its record only before the first handover, or after the last component has gone back.
    if facts.has_all_adoption_records() {
        previous_tasks = add_hand_backs(&mut builder, previous_tasks)?;
        previous_tasks = add_cluster_cleanup(&mut builder, previous_tasks);
    }
    add_node_releases(&mut builder, previous_tasks);
    builder.build()
}

/// Fails if kubeadm's saved files no longer describe the cluster.
fn check_reversible(cluster: &Cluster, facts: &Facts) -> Result<()> {
    let mut obstacles = facts.reachable_machines().filter_map(|(name, machine)| {
        Some(format!("{name} {}", find_node_obstacle(&cluster.nodes[name], machine, facts)?))
    });
    let mut live_nodes = facts.api.iter().flat_map(|api| api.nodes.keys());
    let obstacle = (facts.keys.latest_rotation.map(|_| "its keys have been rotated".into()))
        .or_else(|| obstacles.next())
        .or_else(|| {
            Some(format!(
                "{} is not in the inventory",
                live_nodes.find(|name| !cluster.nodes.contains_key(*name))?
            ))
        });
    let Some(obstacle) = obstacle else { return Ok(()) };
    let fix = "list every node, and run `kprov remove` on any that joined after the adoption; an upgrade or a rotation is final";
    Err(Error::new(format!("the cluster cannot go back to kubeadm: {obstacle}"), fix)
        .with_kind(ErrorKind::Conflict))
}

fn find_node_obstacle(node: &Node, machine: &Machine, facts: &Facts) -> Option<String> {
    let services = || {
        let records = machine
            .parts
            .iter()
            .chain(machine.pending_parts.iter().filter_map(|(name, record)| Some((name, record.as_ref()?))));
        records.filter(|(_, record)| record.service.as_ref().is_some_and(|unit| unit.ends_with(".service")))
    };
    let Some(adoption) = &machine.adoption else {
        return services().next().map(|_| "joined after the adoption".into());
    };
    for (part, record) in services() {
        if !adoption.predecessors.contains_key(part) {
            return Some(format!("runs kprov's {part}, which replaced no component of kubeadm's"));
        }
        let version = record
            .artifacts
            .iter()
            .find(|artifact| artifact.name == *part)
            .and_then(|artifact| artifact.version);
        if version.as_ref() != adoption.versions.get(part) {
            return Some(format!("runs another version of {part} than before the adoption"));
        }
    }
    let has_own_encryption =
        role::find_key_override(node, RotationScope::Encryption).filter(|_| node.has_role(Role::Master));
    let has_original_file = |(table, flag): (&str, &str)| {
        let (original, paths) =
            (&adoption.settings[table], node.settings(table).map(|settings| settings.args[flag].values()));
        let is_unchanged = |path: &String| {
            let digest = machine.files.get(path).and_then(|file| file.digest);
            digest.is_none_or(|digest| original["files"][path] == json!(digest))
        };
        original["args"][flag] == json!(paths) && paths.iter().flatten().all(is_unchanged)
    };
    if !has_own_encryption.is_none_or(has_original_file) {
        return Some(
            "has another encryption configuration, so kubeadm's API server may not read the Secrets".into(),
        );
    }
    let expiry_time = adoption
        .certificates_expire
        .filter(|time| *time < facts.now + jiff::SignedDuration::from_hours(24))?;
    Some(format!("has a certificate of kubeadm's that is valid only until {}", expiry_time.strftime("%F")))
}

/// Stores the undo phase on each master, so that no other command runs until the undo or an adoption ends.
fn add_record_tasks(builder: &mut PlanBuilder) -> Vec<TaskId> {
    let facts = builder.facts;
    let mut tasks = Vec::new();
    for node in builder.cluster.nodes_with_role(Role::Master) {
        let machine =
            facts.machine(&node.name).filter(|machine| machine.record_generation < facts.keys.generation);
        if let Some(record) = machine.and_then(|machine| machine.record.as_ref()) {
            let action =
                Action::WriteNodeRecord { registration: record.registration.clone(), with_keys: true };
            tasks.push(builder.add_task(format!("{}/keys", node.name), node.all_rows(), action));
        }
    }
    tasks
}

/// Adds a task for each component. Interrupted changes go first, then the waits for components that are kubeadm's
/// already, and then the stages of the adoption in reverse.
fn add_hand_backs(builder: &mut PlanBuilder, mut previous_tasks: Vec<TaskId>) -> Result<Vec<TaskId>> {
    let (cluster, facts) = (builder.cluster, builder.facts);
    let (mut waits, mut steps_by_stage) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (node, parts) in role::render_placeholder_parts(cluster)? {
        let Some((machine, adoption)) =
            facts.machine(&node.name).and_then(|machine| Some((machine, machine.adoption.as_ref()?)))
        else {
            continue;
        };
        for part in parts.iter().map(|declared| &declared.part) {
            let Some(predecessor) = adoption.predecessors.get(&part.name).cloned() else { continue };
            let component = ComponentOnNode {
                node: node.name.clone(),
                part: part.name.clone(),
                predecessor,
                server: part.policy.safety_check,
            };
            let (id, is_pending) =
                (format!("{}/{}", node.name, part.name), machine.pending_parts.contains_key(&part.name));
            if !is_pending && !machine.parts.contains_key(&part.name) {
                waits.push(builder.add_task(
                    id,
                    node.all_rows(),
                    Action::Adoption(AdoptionStep::AwaitPredecessor(component)),
                ));
                continue;
            }
            let action = Action::Adoption(AdoptionStep::HandBack(
                plan_hand_back(builder, component, part, machine, &parts).into(),
            ));
            let tasks = vec![builder.add_disruptive_task(id, node.all_rows(), action)];
            let step = RolloutStep {
                node,
                entry_tasks: tasks.clone(),
                exit_tasks: tasks,
                has_unverified_change: is_pending,
            };
            steps_by_stage.entry((is_pending, Stage::from_policy(&part.policy))).or_default().push(step);
        }
    }
    let mut waits = Some(waits).filter(|waits| !waits.is_empty());
    let mut append_waits = |builder: &mut PlanBuilder, previous_tasks: Vec<TaskId>| {
        let Some(waits) = waits.take() else { return previous_tasks };
        waits
            .iter()
            .for_each(|task| builder.add_dependencies(previous_tasks.iter().copied(), *task, Edge::Requires));
        waits
    };
    for ((is_pending, stage), steps) in steps_by_stage.into_iter().rev() {
        if !is_pending {
            previous_tasks = append_waits(builder, previous_tasks);
        }
        previous_tasks = stage.chain_steps(builder, steps, previous_tasks);
    }
    Ok(append_waits(builder, previous_tasks))
}

fn plan_hand_back(
    builder: &mut PlanBuilder,
    component: ComponentOnNode,
    part: &Part,
    machine: &Machine,
    parts: &[DeclaredPart],
) -> HandBack {
    let mut is_exclusive = HashMap::new();
    for declared in parts {
        for path in declared.part.resources.iter().flat_map(Resource::list_paths) {
            *is_exclusive.entry(path).or_insert(true) &= declared.part.name == component.part;
        }
    }
    let committed_paths: Option<Vec<_>> =
        machine.parts.get(&component.part).map(|record| record.paths().cloned().collect());
    for path in committed_paths.iter().flatten() {
        is_exclusive.entry(path.clone()).or_insert(true);
    }
    let mut released_paths: Vec<_> =
        is_exclusive.into_iter().filter(|(_, is_exclusive)| *is_exclusive).map(|(path, _)| path).collect();
    released_paths.sort();
    // The kubelet starts a static pod as soon as its manifest is back, so that goes last.
    released_paths.extend(component.predecessor.list_paths());
    let safety_check = match component.server {
        Some(server) => builder.choose_safety_check(server, &component.node),
        None => SafetyCheck::PreviousGeneration,
    };
    HandBack {
        component,
        released_paths,
        committed_paths,
        safety_check,
        readiness_probes: part.readiness_probes.clone(),
    }
}

fn add_cluster_cleanup(builder: &mut PlanBuilder, previous_tasks: Vec<TaskId>) -> Vec<TaskId> {
    let has_proxy = |machine: &Machine| {
        machine
            .adoption
            .iter()
            .flat_map(|adoption| adoption.predecessors.values())
            .any(|predecessor| *predecessor == Predecessor::DaemonSetPod)
    };
    let nodes: Vec<NodeName> = builder
        .facts
        .reachable_machines()
        .filter(|(_, machine)| has_proxy(machine))
        .map(|(name, _)| name.clone())
        .collect();
    let rows = vec![RowKey::for_cluster(ACCESS_SET)];
    let mut tasks = Vec::new();
    if !nodes.is_empty() {
        tasks.push(builder.add_disruptive_task(
            "release-proxy".into(),
            rows.clone(),
            Action::Adoption(AdoptionStep::ReleaseProxy { nodes }),
        ));
    }
    tasks.push(builder.add_task(
        "delete-objects".into(),
        rows,
        Action::Adoption(AdoptionStep::DeleteObjects),
    ));
    builder.add_dependencies(previous_tasks, tasks[0], Edge::Requires);
    builder.chain_tasks(&tasks);
    tasks.split_off(tasks.len() - 1)
}

/// Releases the masters last and one at a time, so that an interrupted undo finds the cluster record on one.
fn add_node_releases(builder: &mut PlanBuilder, previous_tasks: Vec<TaskId>) {
    let (cluster, facts) = (builder.cluster, builder.facts);
    let (mut master_tasks, mut other_tasks) = (Vec::new(), Vec::new());
    for (name, machine) in facts.reachable_machines() {
        let node = &cluster.nodes[name];
        builder.checked_rows.extend(node.all_rows());
        if machine.cluster_id().is_none() {
            continue;
        }
        let timers = machine.adoption.iter().flat_map(|adoption| adoption.disabled_timers.clone()).collect();
        let action = Action::Adoption(AdoptionStep::ReleaseNode { node: name.clone(), timers });
        let task = builder.add_disruptive_task(format!("{name}/release"), node.all_rows(), action);
        builder.add_dependencies(previous_tasks.iter().copied(), task, Edge::Requires);
        if machine.identity.is_some() {
            master_tasks.push(task)
        } else {
            other_tasks.push(task)
        }
        if machine.latest_backup_time.is_some() {
            builder.warnings.push(format!(
                "{name} keeps its backups in {}; they hold the cluster's keys",
                cluster.backup.directory()
            ));
        }
    }
    if let Some(first_master_task) = master_tasks.first() {
        builder.add_dependencies(other_tasks, *first_master_task, Edge::Requires);
    }
    builder.chain_tasks(&master_tasks);
}
