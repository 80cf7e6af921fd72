//! Decides from the preflight checks which nodes a run may change, and whether it may run or bootstrap at all.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    checks,
    result::{CheckResult, CheckStatus},
};
use crate::{
    inventory::Cluster,
    model::{Arch, Error, ErrorKind, NodeName, Result, Role},
    resource::record::{ClusterIdentity, ImmutableSettings},
    state::Facts,
};

/// The results of all preflight checks, and their effect on a run.
pub struct PreflightReport {
    pub results: Vec<CheckResult>,
    /// The nodes that are excluded from the run, each with its error.
    pub failed_nodes: BTreeMap<NodeName, Error>,
    /// The architecture of each node that is reachable, passed its checks and is not in maintenance.
    pub usable_nodes: BTreeMap<NodeName, Arch>,
    /// An error that prevents changes on every node.
    pub blocking_error: Option<Error>,
}

impl PreflightReport {
    /// Runs every preflight check against `facts`, and classifies the nodes.
    pub fn evaluate(cluster: &Cluster, facts: &Facts) -> Self {
        let results = checks::run_checks(cluster, facts);
        let mut failures: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for result in results.iter().filter(|result| result.status == CheckStatus::Failure) {
            failures.entry(result.node.clone()).or_default().push(result);
        }
        let failed_nodes: BTreeMap<_, _> = (failures.into_iter())
            .map(|(node, results)| {
                let probe_error =
                    facts.machines.get(&node).and_then(|machine| machine.as_ref().err().cloned());
                let other_failures =
                    results[1..].iter().map(|result| format!("also: {}; {}", result.message, result.fix));
                let error = Error::new(&results[0].message, &results[0].fix)
                    .with_kind(ErrorKind::PreflightFailed)
                    .with_detail(other_failures.collect::<Vec<_>>().join("\n"));
                (
                    node,
                    probe_error
                        .map_or(error, |probe_error| Error { fix: results[0].fix.clone(), ..probe_error }),
                )
            })
            .collect();
        let usable_nodes = (facts
            .reachable_machines()
            .filter(|(name, _)| !failed_nodes.contains_key(*name) && !cluster.nodes[*name].maintenance))
        .filter_map(|(name, machine)| Some((name.clone(), machine.system.arch.parse().ok()?)))
        .collect();
        let blocking_error = check_cluster_state(cluster, facts, &failed_nodes)
            .err()
            .map(|error| error.with_default_kind(ErrorKind::PreflightFailed));
        Self { results, failed_nodes, usable_nodes, blocking_error }
    }

    /// Formats one line for each distinct warning, with the nodes that it applies to.
    pub fn list_warnings(&self) -> Vec<String> {
        let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for result in self.results.iter().filter(|result| result.status == CheckStatus::Warning) {
            nodes.entry((&result.message, &result.fix)).or_default().push(&result.node);
        }
        nodes
            .into_iter()
            .map(|((message, fix), nodes)| format!("{}: {message}; {fix}", NodeName::format_list(nodes)))
            .collect()
    }

    pub fn list_architectures(&self) -> BTreeSet<Arch> {
        self.usable_nodes.values().copied().collect()
    }
}

/// Fails if a machine belongs to a cluster with another name, or if the machines have different cluster ids.
pub fn check_membership(cluster: &Cluster, facts: &Facts) -> Result<()> {
    let mut by_id: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, machine) in facts.reachable_machines() {
        let recorded_cluster = machine.record.as_ref().map(|record| (&record.cluster_id, &record.cluster));
        for (id, cluster_name) in recorded_cluster
            .into_iter()
            .chain(machine.identity.as_ref().map(|identity| (&identity.id, &identity.name)))
        {
            if *cluster_name != cluster.name {
                return Err(Error::new(
                    format!(
                        "{name} belongs to the cluster {cluster_name}, and this inventory is for {}",
                        cluster.name
                    ),
                    format!(
                        "check {name}'s address; a cluster's name cannot change, and a machine must be reset before it joins another"
                    ),
                ).with_kind(ErrorKind::ClusterMismatch));
            }
            by_id.entry(id).or_default().push(name);
        }
    }
    if by_id.len() > 1 {
        let groups = by_id.iter().map(|(id, names)| {
            format!("{id}: {}", NodeName::format_list(names.iter().copied().collect::<BTreeSet<_>>()))
        });
        return Err(Error::new(
            format!("these machines belong to {} different clusters named {}", by_id.len(), cluster.name),
            "check the addresses; reset or reinstall the machines that are not this cluster's",
        )
        .with_kind(ErrorKind::ClusterMismatch)
        .with_detail(groups.collect::<Vec<_>>().join("\n")));
    }
    Ok(())
}

/// Fails if the cluster can be neither bootstrapped nor updated safely, for example because its keys or data are lost.
fn check_cluster_state(
    cluster: &Cluster,
    facts: &Facts,
    failed_nodes: &BTreeMap<NodeName, Error>,
) -> Result<()> {
    check_membership(cluster, facts)?;
    let failed_masters_and_etcd: Vec<_> =
        failed_nodes.iter().filter(|(name, _)| cluster.nodes[*name].is_master_or_etcd()).collect();
    let registered_nodes: Vec<_> = facts
        .reachable_machines()
        .filter(|(_, machine)| machine.cluster_id().is_some())
        .map(|(name, _)| name)
        .collect();
    let has_unreachable_node =
        |role| cluster.nodes_with_role(role).any(|node| facts.machine(&node.name).is_none());
    if facts.identity().is_none() && !registered_nodes.is_empty() {
        let (cause, fix) = if has_unreachable_node(Role::Master) {
            ("no master that answers has its keys", "start or reconnect a master that has the keys")
        } else {
            ("no master has its keys any more", RESTORE_HINT)
        };
        return Err(Error::new(
            format!(
                "the cluster {} is installed on {}, but {cause}",
                cluster.name,
                NodeName::format_list(registered_nodes)
            ),
            fix,
        ));
    }
    if let Some((_, first_error)) = failed_masters_and_etcd.first().filter(|_| !facts.is_bootstrapped()) {
        let names = NodeName::format_list(failed_masters_and_etcd.iter().map(|(name, _)| *name));
        return Err(Error::new(
            format!("a new cluster needs every master and etcd node, and cannot use {names}"),
            &first_error.fix,
        ));
    }
    if let Some(node) = cluster
        .nodes
        .values()
        .find(|node| node.is_master_or_etcd() && node.maintenance)
        .filter(|_| !facts.is_bootstrapped())
    {
        return Err(Error::new(
            format!("a new cluster needs every master and etcd node, and {} is in maintenance", node.name),
            "remove the node's `maintenance` key",
        ));
    }
    if let Some((name, _)) = facts.reachable_machines().find(|(_, machine)| machine.is_restoring) {
        return Err(Error::new(
            format!("a restore was interrupted on {name}"),
            "run the same `kprov restore` again",
        ));
    }
    let has_data = cluster
        .nodes_with_role(Role::Etcd)
        .any(|node| facts.machine(&node.name).is_some_and(|machine| machine.has_etcd_data));
    if facts.is_bootstrapped()
        && facts.restored_backup.is_none()
        && !has_data
        && !has_unreachable_node(Role::Etcd)
    {
        return Err(Error::new(
            format!("the cluster {} has run before, but no etcd node has its data", cluster.name),
            format!("if a disk is not mounted, mount it; otherwise {RESTORE_HINT}"),
        ));
    }
    facts.identity().map_or(Ok(()), |identity| check_immutable_settings(cluster, identity))
}

const RESTORE_HINT: &str =
    "restore the cluster from a backup with `kprov restore`, or start over with `kprov reset`";

/// Fails if the inventory changes a network setting that was fixed at bootstrap.
pub fn check_immutable_settings(cluster: &Cluster, identity: &ClusterIdentity) -> Result<()> {
    let [live, desired] = [&identity.immutable_settings, &ImmutableSettings::from_cluster(cluster)]
        .map(|settings| serde_json::json!(settings));
    match live.as_object().into_iter().flatten().find(|(key, value)| desired[key] != **value) {
        Some((key, value)) if key.ends_with('6') => Err(Error::new(
            format!(
                "the IPv6 subnet in network.{} cannot change on a live cluster: it is {value}",
                key.trim_end_matches('6')
            ),
            "restore the previous value, or build a new cluster",
        )),
        Some((key, value)) => Err(Error::new(
            format!(
                "network.{key} cannot change on a live cluster: it is {value}, and the inventory says {}",
                desired[key]
            ),
            format!("set network.{key} = {value}, or build a new cluster"),
        )),
        None => Ok(()),
    }
}
