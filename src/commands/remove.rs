//! `remove` and `reset`: the only commands that take a node out of the cluster.

use std::collections::BTreeSet;

use super::{
    credentials::create_revocation,
    phases::{Phase, RunSpec, run_phases, run_single_phase},
    preview::plan_with_extra_facts,
    run::{Approval, LockRequirement, Run},
    session::{Session, require_clients},
};
use crate::{
    model::{AddonName, NodeName, Result, RowKey},
    observe::Observation,
    pki::RevocationTarget,
    plan::{self, DrainOptions, UNLISTED_ROW},
    report::Report,
};

/// Drains `targets`, removes them from etcd and the API, and wipes them.
pub async fn remove_nodes(
    session: &Session,
    targets: &BTreeSet<NodeName>,
    drain_options: DrainOptions,
) -> Result<Report> {
    let inventory_cluster = session.cluster();
    let plan_phase = async |run: &Run, Observation { mut facts, hosts, clients }| {
        let clients = require_clients(clients, inventory_cluster, &facts)?;
        let mut cluster = inventory_cluster.clone();
        cluster.nodes.retain(|name, _| !targets.contains(name) && !facts.is_node_removed(name));
        facts.machines.retain(|name, _| cluster.nodes.contains_key(name) || targets.contains(name));
        for name in targets {
            facts
                .added_revocations
                .revocations
                .insert(create_revocation(RevocationTarget::Node(name.clone()))?);
        }
        let architectures =
            facts.reachable_machines().filter_map(|(_, machine)| machine.system.arch.parse().ok()).collect();
        let (artifact_store, _) = run
            .run_cancellable_with_progress(session.resolve_artifacts_and_addons(
                architectures,
                &facts.list_installed_artifacts(),
                &BTreeSet::new(),
            ))
            .await?;
        let desired = session.build_desired_state(&cluster, &artifact_store, drain_options);
        let sources = session.build_fact_sources(&hosts, Some(&clients), Some(&artifact_store));
        let plan = plan_with_extra_facts(&mut facts, sources, |facts| {
            plan::plan_remove(inventory_cluster, &desired, facts, targets)
        })
        .await?;
        Ok(Phase {
            artifact_store: Some(artifact_store),
            ..Phase::new(plan, inventory_cluster, hosts, Some(clients))
        })
    };
    let unlisted_rows = targets
        .iter()
        .filter(|name| !inventory_cluster.nodes.contains_key(*name))
        .map(|name| RowKey { role: UNLISTED_ROW.into(), node: Some(name.clone()) });
    let rows = plan::list_rows(inventory_cluster, []).into_iter().chain(unlisted_rows).collect();
    let spec = RunSpec { command: "remove", rows, lock_requirement: LockRequirement::Majority };
    Ok(run_phases(session, spec, plan_phase).await?.0)
}

/// Uninstalls an add-on. Objects that hold data are kept unless `confirmed_deletions` lists them.
pub async fn remove_addon(
    session: &Session,
    name: &AddonName,
    confirmed_deletions: &BTreeSet<String>,
) -> Result<Report> {
    let planner = |facts: &_| plan::plan_addon_removal(session.cluster(), facts, name, confirmed_deletions);
    run_single_phase(session, "remove", vec![RowKey::for_cluster(name.as_str())], planner).await
}

/// Wipes the cluster from every reachable node. Does not prompt: the caller must have checked `--confirm`.
pub async fn reset_cluster(session: &Session) -> Result<Report> {
    let cluster = session.cluster();
    let plan_phase = async |run: &Run, Observation { facts, hosts, .. }| {
        let unreachable =
            facts.machines.iter().filter_map(|(name, machine)| Some((name, machine.as_ref().err()?)));
        run.mark_nodes_failed(unreachable.filter(|(name, _)| !cluster.nodes[*name].maintenance));
        let plan = plan::plan_reset(cluster, &facts)?;
        Ok(Phase { approval: Approval::Granted, ..Phase::new(plan, cluster, hosts, None) })
    };
    let rows = plan::list_rows(cluster, []);
    let spec = RunSpec { command: "reset", rows, lock_requirement: LockRequirement::BestEffort };
    Ok(run_phases(session, spec, plan_phase).await?.0)
}
