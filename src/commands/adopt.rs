//! `adopt`: takes a running kubeadm cluster over in place, or gives it back. The cluster record holds the phase, so
//! any run can continue from it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    deploy::{self, DeployOutcome},
    import_cluster::{derive_settings, observe_all_nodes, observe_with_imported_keys},
    kubeconfig::KubeconfigUpdate,
    phases::{ADOPT_COMMAND, Phase, RunSpec, run_phases},
    run::{LockRequirement, Run},
    session::{Session, require_clients},
};
use crate::{
    import::cluster,
    keyring::ClusterRecord,
    model::{AdoptionPhase, Error, ErrorKind, Result},
    observe::{Observation, installation},
    plan::{self, SavedPlan},
    preflight::{self, PreflightReport},
    role::ACCESS_SET,
    state::{Facts, RETURNED_STATIC_POD},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Adopt,
    Undo,
}

/// Starts or continues an adoption or its undo.
pub async fn adopt_cluster(session: &Session, direction: Direction) -> Result<DeployOutcome> {
    let cluster = session.cluster();
    let (command, rows) = match direction {
        Direction::Adopt => (ADOPT_COMMAND.into(), plan::list_deploy_rows(cluster)),
        Direction::Undo => (format!("{ADOPT_COMMAND} --undo"), plan::list_rows(cluster, [ACCESS_SET])),
    };
    let plan_next_phase = async |run: &Run, observation| {
        run.set_phase("planning");
        Ok(run.run_cancellable_with_progress(plan_phase(session, observation, direction)).await?.0)
    };
    let spec = RunSpec { command: &command, rows, lock_requirement: LockRequirement::Majority };
    run_phases(session, spec, plan_next_phase).await.map(DeployOutcome::new)
}

/// Computes the plan that `adopt_cluster` would begin with. Takes no lock and writes nothing to any node.
pub async fn preview_adoption(session: &Session, direction: Direction) -> Result<SavedPlan> {
    let (Phase { plan, .. }, facts) = plan_phase(session, session.observe().await?, direction).await?;
    Ok(plan.to_saved_plan(session.cluster(), &facts, &BTreeMap::new()))
}

async fn plan_phase(
    session: &Session,
    observation: Observation,
    direction: Direction,
) -> Result<(Phase<'_>, Facts)> {
    let (cluster, facts) = (session.cluster(), &observation.facts);
    plan::require_all_reachable(facts)?;
    preflight::check_membership(cluster, facts)?;
    let has_foreign_component = facts.reachable_machines().any(|(_, machine)| machine.has_predecessor());
    let create_conflict = |reason: &str, fix| Err(Error::new(reason, fix).with_kind(ErrorKind::Conflict));
    match (direction, facts.keys.adoption) {
        (_, None) if observation.clients.is_some() => {
            create_conflict("this cluster has no record of an adoption", "run `kprov deploy`")
        }
        (Direction::Undo, None) => create_conflict(
            "kprov does not manage this cluster, so there is nothing to undo",
            "check the inventory's addresses",
        ),
        (Direction::Undo, Some(_)) => {
            plan::check_adoptable_inventory(cluster)?;
            let Observation { facts, hosts, clients } =
                enter_phase(session, observation, AdoptionPhase::Undoing).await?;
            Ok((Phase::new(plan::plan_undo(cluster, &facts)?, cluster, hosts, clients), facts))
        }
        (Direction::Adopt, Some(AdoptionPhase::Undoing)) if !facts.has_all_adoption_records() => {
            create_conflict(
                "an undo has already restored some nodes",
                "finish it with `kprov adopt INVENTORY --undo`, then adopt the cluster again",
            )
        }
        (Direction::Adopt, Some(AdoptionPhase::Complete)) if !has_foreign_component => {
            plan_final_deploy(session, observation).await
        }
        (Direction::Adopt, Some(_))
            if facts.has_all_adoption_records()
                && !has_foreign_component
                && !plan::has_pending_handover(facts) =>
        {
            plan_final_deploy(session, enter_phase(session, observation, AdoptionPhase::Complete).await?)
                .await
        }
        (Direction::Adopt, _) => plan_handovers(session, observation).await,
    }
}

/// Returns `observation` as it is with the cluster record in `phase`. The record takes effect when a plan stores it.
async fn enter_phase(
    session: &Session,
    observation: Observation,
    phase: AdoptionPhase,
) -> Result<Observation> {
    if observation.facts.keys.adoption == Some(phase) {
        return Ok(observation);
    }
    let clients = require_clients(observation.clients, session.cluster(), &observation.facts)?;
    let record = ClusterRecord::enter_adoption_phase(&clients.record, phase)?;
    observe_all_nodes(session, session.cluster(), record).await
}

/// Plans the handover of each component that is still kubeadm's.
async fn plan_handovers(session: &Session, observation: Observation) -> Result<(Phase<'_>, Facts)> {
    let cluster = session.cluster();
    plan::check_adoptable_inventory(cluster)?;
    let (Observation { facts, hosts, clients }, mut warnings) =
        if observation.facts.has_all_adoption_records() {
            (enter_phase(session, observation, AdoptionPhase::Converting).await?, Vec::new())
        } else {
            inspect_cluster(session, observation).await?
        };
    cluster::check_required_settings(cluster, &facts)?;
    let preflight = evaluate_preflight(session, &facts)?;
    let (artifact_store, _) = session
        .resolve_artifacts_and_addons(
            preflight.list_architectures(),
            &facts.list_installed_artifacts(),
            &BTreeSet::new(),
        )
        .await?;
    let mut plan = plan::plan_adoption(
        &session.build_desired_state(cluster, &artifact_store, Default::default()),
        &facts,
        &preflight,
    )?;
    warnings.extend(preflight.list_warnings());
    plan.warnings.extend(warnings);
    let phase = Phase {
        artifact_store: Some(artifact_store),
        updates_lock_file: true,
        has_next_phase: true,
        ..Phase::new(plan, cluster, hosts, clients)
    };
    Ok((phase, facts))
}

/// Reads the cluster as kubeadm left it, and gives each machine the record of what it runs. Returns the notes on
/// what changes or stays. No handover begins before every node has stored its record.
async fn inspect_cluster(session: &Session, observation: Observation) -> Result<(Observation, Vec<String>)> {
    let cluster = session.cluster();
    cluster::check_distribution(&observation.facts)?;
    if observation.facts.keys.adoption.is_some_and(|phase| phase != AdoptionPhase::Converting) {
        let fix = "move kubeadm's manifests out of /etc/kubernetes/manifests, then run `kprov deploy`";
        return Err(Error::new(RETURNED_STATIC_POD, fix).with_kind(ErrorKind::Conflict));
    }
    let installations = installation::read_installations(&observation.hosts).await?;
    let mut observation = match observation.clients {
        Some(_) => observation,
        None => observe_with_imported_keys(session, cluster, &installations).await?,
    };
    let imported = derive_settings(cluster, &observation, &installations).await?;
    imported.findings.require_no_blocker()?;
    let notes = imported.findings.format_notes().collect();
    for (name, node) in imported.nodes {
        if let Some(Ok(machine)) = observation.facts.machines.get_mut(&name) {
            machine.adoption.get_or_insert(node.adoption);
        }
    }
    Ok((observation, notes))
}

/// Plans the deploy that stores the completed record and tests the cluster from inside pods.
async fn plan_final_deploy(session: &Session, observation: Observation) -> Result<(Phase<'_>, Facts)> {
    let (cluster, Observation { mut facts, hosts, clients }) = (session.cluster(), observation);
    let preflight = evaluate_preflight(session, &facts)?;
    let (plan, artifact_store) = deploy::build_plan(
        session,
        cluster,
        &Default::default(),
        &mut facts,
        &preflight,
        &hosts,
        clients.as_ref(),
    )
    .await?;
    if !plan.list_disruptive_tasks().is_empty() || !facts.has_all_adoption_records() {
        let fix = "run `kprov deploy` to apply it, or adopt with the inventory as it was";
        return Err(Error::new(
            "every component is kprov's already, and the inventory has changed since",
            fix,
        )
        .with_kind(ErrorKind::Conflict));
    }
    let kubeconfig_update =
        Some(KubeconfigUpdate { revocations: facts.collect_revocations()?, records_to_merge: None });
    Ok((
        Phase {
            artifact_store: Some(artifact_store),
            kubeconfig_update,
            ..Phase::new(plan, cluster, hosts, clients)
        },
        facts,
    ))
}

/// Fails unless every node passes the preflight checks.
fn evaluate_preflight(session: &Session, facts: &Facts) -> Result<PreflightReport> {
    let preflight = PreflightReport::evaluate(session.cluster(), facts);
    let node_error = preflight
        .failed_nodes
        .first_key_value()
        .map(|(name, error)| Error { reason: format!("{name}: {}", error.reason), ..error.clone() });
    node_error.or(preflight.blocking_error.clone()).map_or(Ok(preflight), Err)
}
