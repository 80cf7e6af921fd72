//! `reboot`: drain, run a command, reboot and wait, batch by batch.

use std::collections::BTreeSet;

use super::{
    phases::{Phase, RunSpec, run_phases},
    preview::plan_with_extra_facts,
    run::{LockRequirement, Run},
    session::{Session, require_clients},
};
use crate::{
    model::{NodeName, Result},
    observe::Observation,
    plan::{self, DrainOptions},
    preflight,
    report::Report,
};

/// Reboots `targets`. If `command` is set, it runs on each node between the drain and the reboot.
pub async fn reboot_nodes(
    session: &Session,
    targets: &BTreeSet<NodeName>,
    command: Option<&str>,
    drain_options: DrainOptions,
) -> Result<Report> {
    let cluster = session.cluster();
    let plan_phase = async |_: &Run, Observation { mut facts, hosts, clients }| {
        preflight::check_membership(cluster, &facts)?;
        let clients = require_clients(clients, cluster, &facts)?;
        let sources = session.build_fact_sources(&hosts, Some(&clients), None);
        let plan = plan_with_extra_facts(&mut facts, sources, |facts| {
            plan::plan_reboot(cluster, facts, targets, command, drain_options)
        })
        .await?;
        Ok(Phase::new(plan, cluster, hosts, Some(clients)))
    };
    let mut rows = plan::list_rows(cluster, []);
    rows.retain(|row| row.node.as_ref().is_some_and(|node| targets.contains(node)));
    let spec = RunSpec { command: "reboot", rows, lock_requirement: LockRequirement::Majority };
    Ok(run_phases(session, spec, plan_phase).await?.0)
}
