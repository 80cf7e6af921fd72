//! The planner of one phase of `rotate`: a deploy with that phase's keys, and the steps that let the next one begin.

use super::{
    action::{Action, Condition, RotationStep},
    builder::PlanBuilder,
    deploy::create_deploy_builder,
    desired::DesiredState,
    graph::Plan,
    node::PartScope,
    node_tasks::TasksByNode,
    pod_restart::RestartPolicy,
    rotation_checks::Transition,
};
use crate::{
    model::{Edge, Result, Role, RowKey, TaskId},
    pki::{Ca, Rotation, RotationPhase, RotationScope},
    preflight::PreflightReport,
    state::Facts,
};

/// Plans the phase that `facts.keys` is in after `transition`.
pub fn plan_rotation_phase(
    desired: &DesiredState,
    facts: &Facts,
    preflight: &PreflightReport,
    transition: Transition,
) -> Result<Plan> {
    let (mut builder, _) = create_deploy_builder(desired, facts, preflight, PartScope::All)?;
    let deploy_tasks = builder.filter_tasks(|_| true);
    // No node uses a generation before every master has it, so the loss of a master cannot undo a phase.
    let record_tasks =
        builder.filter_tasks(|action| matches!(action, Action::WriteNodeRecord { with_keys: true, .. }));
    for task in builder.filter_tasks(|action| matches!(action, Action::Converge(_))) {
        builder.add_dependencies(record_tasks.iter().copied(), task, Edge::Requires);
    }
    let rotation = facts.keys.latest_rotation;
    let first_task = match transition {
        Transition::Begin(_) => Some(add_backup(&mut builder)),
        // A master that was lost since may have had the switch phase, and a deploy may have rolled that out.
        Transition::Abort
            if rotation.is_some_and(|rotation| rotation.scope.includes(RotationScope::Encryption)) =>
        {
            Some(add_step(&mut builder, RotationStep::ReencryptSecrets))
        }
        _ => None,
    };
    record_tasks.iter().for_each(|task| builder.add_dependencies(first_task, *task, Edge::Requires));

    let final_tasks = match rotation {
        Some(Rotation { phase: RotationPhase::Complete, .. }) => vec![add_backup(&mut builder)],
        Some(rotation) => {
            let policy = RestartPolicy::from(desired.drain_options);
            let steps = list_final_steps(facts, rotation, policy);
            steps.into_iter().map(|step| add_step(&mut builder, step)).collect()
        }
        None => Vec::new(),
    };
    if let Some(first_final_task) = final_tasks.first() {
        builder.add_dependencies(deploy_tasks, *first_final_task, Edge::Requires);
    }
    builder.chain_tasks(&final_tasks);
    builder.build()
}

/// The steps that follow the rollout of the phase of `rotation`, in order.
fn list_final_steps(facts: &Facts, rotation: Rotation, policy: RestartPolicy) -> Vec<RotationStep> {
    let Rotation { scope, phase, .. } = rotation;
    let is_switch = phase == RotationPhase::Switch;
    let deletes_ca = matches!(phase, RotationPhase::Retire | RotationPhase::Abort)
        && (scope.includes(Ca::Cluster) || scope.includes(Ca::FrontProxy));
    let steps = [
        (RotationStep::ReencryptSecrets, is_switch && scope.includes(RotationScope::Encryption)),
        (RotationStep::RefreshTokenSecrets, is_switch && scope.includes(RotationScope::ServiceAccount)),
        (RotationStep::RestartPods(policy), facts.keys.restarts_pods_in(phase)),
        (RotationStep::PruneTrustedCas, deletes_ca),
    ];
    steps.into_iter().filter(|(_, is_needed)| *is_needed).map(|(step, _)| step).collect()
}

/// Adds the steps that bring a restored snapshot up to date with the keys of a later rotation. The waits for
/// workloads follow them, because a pod may have started with the snapshot's CA bundle.
pub(super) fn add_restored_credential_updates(builder: &mut PlanBuilder, nodes: &TasksByNode) {
    let workload_tasks = builder.filter_tasks(|action| {
        matches!(action, Action::Check(_) | Action::Await(Condition::WorkloadReady(_)))
    });
    let steps = [
        RotationStep::PruneTrustedCas,
        RotationStep::RefreshTokenSecrets,
        RotationStep::RestartPods(RestartPolicy::SkipUnreplaceable),
    ];
    let tasks = steps.map(|step| add_step(builder, step));
    builder.chain_tasks(&tasks);
    for node_tasks in nodes.values() {
        let control_plane_tasks = node_tasks.filter_part_tasks(|part| part.policy.control_plane);
        builder.add_dependencies(control_plane_tasks, tasks[0], Edge::Requires);
        builder.add_dependencies(node_tasks.ready_task, tasks[0], Edge::After);
    }
    workload_tasks.into_iter().for_each(|task| builder.add_dependencies([tasks[2]], task, Edge::After));
}

fn add_step(builder: &mut PlanBuilder, step: RotationStep) -> TaskId {
    let (id, is_disruptive) = match step {
        RotationStep::RefreshTokenSecrets => ("refresh-tokens", true),
        RotationStep::RestartPods(_) => ("restart-pods", true),
        RotationStep::ReencryptSecrets => ("encrypt-secrets", false),
        RotationStep::PruneTrustedCas => ("prune-cas", false),
    };
    builder.insert_task(id.into(), vec![RowKey::for_cluster("access")], Action::Rotation(step), is_disruptive)
}

fn add_backup(builder: &mut PlanBuilder) -> TaskId {
    let masters = builder.cluster.nodes_with_role(Role::Master).map(|node| node.name.clone()).collect();
    let action = Action::Backup { masters, is_pinned: false };
    builder.add_task("backup".into(), vec![RowKey::for_cluster("access")], action)
}
