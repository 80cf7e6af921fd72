//! `rotate`: replaces keys in phases. The cluster record holds the phase, so any run can continue from it.

use std::{borrow::Cow, collections::BTreeSet};

use super::{
    deploy::{DeployOutcome, exclude_removed_nodes},
    kubeconfig::KubeconfigUpdate,
    kubeconfig_records::read_records,
    own_ca::choose_new_ca,
    phases::{Phase, RunSpec, run_phases},
    run::{Approval, LockRequirement, Run},
    session::{Session, require_clients},
};
use crate::{
    inventory::Cluster,
    keyring::{ClusterRecord, NewCa},
    model::{Result, Role, Secret},
    observe::{ClusterClients, Observation, on_demand},
    pki::{Ca, RotationPhase},
    plan::{self, DrainOptions, KeyUsers, RotationGoal, RotationRequest, Transition},
    remote::Hosts,
    state::Facts,
};

/// Starts, continues or aborts a rotation.
pub async fn rotate_keys(
    session: &Session,
    request: RotationRequest,
    drain_options: DrainOptions,
) -> Result<DeployOutcome> {
    let mut is_first_phase = true;
    let plan_phase = async |run: &Run, Observation { mut facts, hosts, clients }| {
        let is_first_phase = std::mem::take(&mut is_first_phase);
        let clients = require_clients(clients, session.cluster(), &facts)?;
        let preflight = run.run_preflight(&facts)?;
        let cluster = exclude_removed_nodes(session.cluster(), &facts);
        let transition = plan::choose_transition(&cluster, &facts, &preflight, request, is_first_phase)?;

        let (artifact_store, _) = run
            .run_cancellable_with_progress(session.resolve_artifacts_and_addons(
                preflight.list_architectures(),
                &facts.list_installed_artifacts(),
                &BTreeSet::new(),
            ))
            .await?;
        let desired = session.build_desired_state(&cluster, &artifact_store, drain_options);
        plan::check_transition(&desired, &facts, &preflight, transition)?;
        let record = apply_transition(run, &cluster, &facts, &clients, transition)?;
        let next_clients = ClusterClients::open(record, &cluster, &hosts)?;
        facts.keys = next_clients.keyring.to_public_keys()?;

        let mut later_disruptions = Vec::new();
        if is_first_phase && request.goal != RotationGoal::Abort {
            let users =
                run.run_cancellable_with_progress(list_key_users(&cluster, &facts, &hosts, &clients)).await?;
            users.list_warnings(&facts)?.into_iter().for_each(|warning| run.warn(warning));
            later_disruptions = users.list_disruptions(&facts, request.goal, drain_options)?;
        }
        let rotation = facts.keys.get_unfinished_rotation();
        run.set_phase(
            &rotation.map_or("finishing".into(), |rotation| format!("the {} phase", rotation.phase)),
        );
        let plan = plan::plan_rotation_phase(&desired, &facts, &preflight, transition)?;
        let paused_rotation = rotation.filter(|rotation| {
            request.goal == RotationGoal::Pause && rotation.phase == RotationPhase::Switch
        });
        if let Some(rotation) = paused_rotation {
            run.warn(format!("the old keys stay valid until you run `{}`", rotation.format_resume_command()));
        }
        Ok(Phase {
            approval: if is_first_phase { Approval::Required } else { Approval::Granted },
            later_disruptions,
            cluster: Cow::Owned(cluster),
            artifact_store: Some(artifact_store),
            kubeconfig_update: Some(KubeconfigUpdate {
                revocations: facts.collect_revocations()?,
                records_to_merge: None,
            }),
            has_next_phase: rotation.is_some() && paused_rotation.is_none(),
            ..Phase::new(plan, session.cluster(), hosts, Some(next_clients))
        })
    };
    let command = match request.goal {
        RotationGoal::Complete => "rotate",
        RotationGoal::Pause => "rotate --pause",
        RotationGoal::Abort => "rotate --abort",
    };
    let rows = plan::list_deploy_rows(session.cluster());
    run_phases(session, RunSpec { command, rows, lock_requirement: LockRequirement::Majority }, plan_phase)
        .await
        .map(DeployOutcome::new)
}

/// Returns the cluster record after `transition`. It takes effect when the plan stores it on a master.
fn apply_transition(
    run: &Run,
    cluster: &Cluster,
    facts: &Facts,
    clients: &ClusterClients,
    transition: Transition,
) -> Result<Secret> {
    let mut keys = clients.keyring.clone();
    match transition {
        Transition::Resume => return Ok(clients.record.clone()),
        Transition::Begin(scope) => {
            let new_ca = choose_new_ca(cluster, &facts.keys, scope)?;
            if scope.includes(Ca::Cluster) && matches!(new_ca, NewCa::Unchanged) {
                run.warn("the cluster CA is not replaced, because `pki.ca` names it".into());
            }
            keys.begin_rotation(scope, new_ca)?;
        }
        Transition::Advance => keys.advance_rotation()?,
        Transition::Abort => keys.abort_rotation()?,
    }
    ClusterRecord { identity: clients.identity.clone(), keys }.encode()
}

async fn list_key_users(
    cluster: &Cluster,
    facts: &Facts,
    hosts: &Hosts,
    clients: &ClusterClients,
) -> Result<KeyUsers> {
    let masters: Vec<_> = cluster
        .nodes_with_role(Role::Master)
        .map(|node| (node.name.clone(), hosts[&node.name].clone()))
        .collect();
    let (kubeconfigs, token_secrets, workloads) = tokio::try_join!(
        read_records(&masters, &facts.keys),
        on_demand::list_token_secrets(&clients.kube),
        on_demand::list_workloads(&clients.kube),
    )?;
    let token_secrets = token_secrets.iter().map(|secret| secret.metadata.format_namespaced_name()).collect();
    Ok(KeyUsers { kubeconfigs, token_secrets, workloads })
}
