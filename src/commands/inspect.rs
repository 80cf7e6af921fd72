//! `check`, `status` and `certs`, which make no lasting change to any node, and the preflight probes that
//! `deploy` and `restore` also run.

use super::session::Session;
use crate::{
    health::cluster::{self, ClusterHealth},
    model::{NodeName, Result},
    observe::{self, Observation},
    preflight::{self, PreflightReport, network},
    remote::Hosts,
    ssh::Input,
    state::Facts,
};

/// Runs all preflight checks on all nodes.
pub async fn run_preflight(session: &Session) -> Result<PreflightReport> {
    let Observation { mut facts, hosts, .. } = session.observe().await?;
    run_preflight_probes(session, &mut facts, &hosts, ProbeScope::AllNodes).await;
    Ok(PreflightReport::evaluate(session.cluster(), &facts))
}

/// Which nodes the network and disk probes cover.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ProbeScope {
    AllNodes,
    /// Only the disks and network paths that involve a new node.
    NewNodes,
}

/// Runs the network and disk probes and stores their results in `facts`. Does nothing if a machine belongs
/// to another cluster.
pub(super) async fn run_preflight_probes(
    session: &Session,
    facts: &mut Facts,
    hosts: &Hosts,
    scope: ProbeScope,
) {
    if preflight::check_membership(session.cluster(), facts).is_ok() {
        facts.network_probes = network::plan_probes(session.cluster(), facts, scope == ProbeScope::AllNodes);
        observe::probe_network_and_disk(&mut facts.network_probes, hosts).await;
    }
}

/// Observes the nodes. Fails if a machine belongs to another cluster.
pub async fn gather_facts(session: &Session) -> Result<Facts> {
    let facts = session.observe().await?.facts;
    preflight::check_membership(session.cluster(), &facts).map(|()| facts)
}

/// Observes the cluster, tests the overlay network and evaluates the cluster's health.
pub async fn get_status(session: &Session) -> Result<ClusterHealth> {
    let (cluster, Observation { mut facts, hosts, .. }) = (session.cluster(), session.observe().await?);
    preflight::check_membership(cluster, &facts)?;
    facts.overlay_faults = observe::find_overlay_faults(cluster, &facts, &hosts).await;
    cluster::evaluate_health(cluster, &facts)
}

/// Tests that a command can run as root on each node, and returns each node's result.
pub async fn test_connections(session: &Session) -> Vec<(NodeName, Result<()>)> {
    let attempts = session.hosts.iter().map(|(name, host)| async {
        (name.clone(), host.shell().capture("true", Input::None).await.map(drop))
    });
    futures::future::join_all(attempts).await
}
