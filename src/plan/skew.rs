//! The upgrade paths and version skew policies of Kubernetes and etcd.

use std::collections::BTreeSet;

use super::desired::DesiredState;
use crate::{
    inventory::Cluster,
    model::{Error, NodeName, Result, Role, Version},
    preflight::{CheckStatus, PreflightReport},
    state::Facts,
};

const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const KUBELET: &str = "kubelet";
/// The number of minor versions by which a kubelet may be older than the API servers.
const MAX_KUBELET_SKEW: u32 = 3;

/// Fails if moving from the `running` versions to `target` downgrades or skips a minor version.
pub fn check_kubernetes_upgrade_path(running: &BTreeSet<Version>, target: Version) -> Result<()> {
    let (Some(oldest), Some(newest)) = (running.first(), running.last()) else { return Ok(()) };
    if target.minor < newest.minor {
        let fix = format!(
            "set cluster.kubernetes = \"{newest}\"; only `kprov restore` from an older backup goes back"
        );
        return Err(Error::new(format!("Kubernetes cannot be downgraded from {newest} to {target}"), fix));
    }
    if target.minor > oldest.minor + 1 {
        let path = (oldest.minor + 1..target.minor)
            .map(|minor| format!("1.{minor}"))
            .collect::<Vec<_>>()
            .join(", then ");
        return Err(Error::new(
            format!("Kubernetes cannot skip a minor, from {oldest} to {target}"),
            format!("deploy {path}, then {target}"),
        ));
    }
    Ok(())
}

/// Fails if moving from the `running` versions to `target` downgrades a minor version or skips a required
/// version.
pub fn check_etcd_upgrade_path(running: &BTreeSet<Version>, target: Version) -> Result<()> {
    let (Some(&oldest), Some(newest)) = (running.first(), running.last()) else { return Ok(()) };
    let format_setting = |version| format!("artifacts.components.etcd.version = \"{version}\"");
    if target.minor < newest.minor {
        return Err(Error::new(
            format!("etcd cannot be downgraded from {newest} to {target}"),
            format!("set {}", format_setting(*newest)),
        ));
    }
    // An upgrade from each minor version must start at a patch release that prepares the data for the next
    // minor.
    let get_min_upgrade_version = |minor| {
        Version::new(
            3,
            minor,
            match minor {
                5 => 32,
                6 => 11,
                _ => 0,
            },
        )
    };
    let steps: Vec<_> =
        (oldest.minor..target.minor).map(get_min_upgrade_version).filter(|step| *step > oldest).collect();
    let Some(first) = steps.first() else { return Ok(()) };
    let path = steps.iter().map(Version::to_string).collect::<Vec<_>>().join(", then ");
    Err(Error::new(
        format!("etcd cannot go straight from {oldest} to {target}"),
        format!("deploy {path}, then {target}; start with {}", format_setting(*first)),
    ))
}

fn get_desired_version(desired: &DesiredState, component: &str) -> Option<Version> {
    desired.release.iter().find(|artifact| artifact.name == component)?.version
}

/// Returns each node whose version of `component` differs from the desired version, with its version.
fn list_version_mismatches<'a>(
    desired: &DesiredState,
    facts: &'a Facts,
    component: &'a str,
) -> impl Iterator<Item = (&'a NodeName, Version)> + use<'a> {
    let target = get_desired_version(desired, component);
    facts.reachable_machines().filter_map(move |(name, machine)| {
        Some((name, machine.get_component_version(component).filter(|version| Some(*version) != target)?))
    })
}

/// Whether the deploy changes the version of an etcd member or an API server.
pub(super) fn changes_server_versions(desired: &DesiredState, facts: &Facts) -> bool {
    facts.restored_backup.is_none()
        && [ETCD, API_SERVER]
            .into_iter()
            .any(|component| list_version_mismatches(desired, facts, component).next().is_some())
}

/// Whether an earlier run has moved some API servers or etcd members to the desired version, but not all.
pub(super) fn is_upgrade_in_progress(desired: &DesiredState, facts: &Facts) -> bool {
    [ETCD, API_SERVER].into_iter().any(|component| {
        let versions = facts.list_versions(component);
        versions.len() > 1
            && get_desired_version(desired, component).is_some_and(|version| versions.contains(&version))
    })
}

/// Fails if the deploy would violate an upgrade path or a version skew policy.
pub(super) fn check_version_skew(
    desired: &DesiredState,
    facts: &Facts,
    preflight: &PreflightReport,
) -> Result<()> {
    check_kubernetes_upgrade_path(&facts.list_versions(API_SERVER), desired.cluster.kubernetes)?;
    get_desired_version(desired, ETCD)
        .map_or(Ok(()), |target| check_etcd_upgrade_path(&facts.list_versions(ETCD), target))?;
    check_kubelet_versions(desired, facts)?;
    check_all_servers_selected(desired, facts, preflight)?;
    check_cgroup_support(desired, facts, preflight)
}

/// Fails if a kubelet would be too old, or an unreachable master runs an older minor version.
fn check_kubelet_versions(desired: &DesiredState, facts: &Facts) -> Result<()> {
    let (cluster, target) = (desired.cluster, desired.cluster.kubernetes);
    let reported = facts
        .api
        .iter()
        .flat_map(|api| &api.nodes)
        .filter_map(|(name, live)| Some((name, live.kubelet_version()?)));
    for (name, version) in list_version_mismatches(desired, facts, KUBELET).chain(reported) {
        if version.minor + MAX_KUBELET_SKEW < target.minor {
            return Err(Error::new(
                format!("the kubelet of {name} is {version}, too old for Kubernetes {target}"),
                format!("first deploy the running version to {name}, or remove it"),
            ));
        }
        // An unreachable master may run an older version than the reachable masters.
        if version.minor < target.minor
            && cluster.nodes.get(name).is_some_and(|node| node.has_role(Role::Master))
            && facts.machine(name).is_none()
        {
            return Err(create_skipped_node_error(name, target));
        }
    }
    Ok(())
}

/// Fails if a minor upgrade of etcd or the API servers would skip a node of that role.
fn check_all_servers_selected(
    desired: &DesiredState,
    facts: &Facts,
    preflight: &PreflightReport,
) -> Result<()> {
    let (cluster, target) = (desired.cluster, desired.cluster.kubernetes);
    let is_selected = |name: &NodeName| {
        preflight.usable_nodes.contains_key(name) && desired.only.is_none_or(|only| only.contains(name))
    };
    for (component, role) in [(ETCD, Role::Etcd), (API_SERVER, Role::Master)] {
        let minor = get_desired_version(desired, component).map(|version| version.minor);
        if list_version_mismatches(desired, facts, component).any(|(_, version)| Some(version.minor) != minor)
            && let Some(node) = cluster.nodes_with_role(role).find(|node| !is_selected(&node.name))
        {
            return Err(create_skipped_node_error(&node.name, target));
        }
    }
    Ok(())
}

/// Fails an upgrade if a joined node fails the `cgroups` preflight check, and so could not be upgraded.
fn check_cgroup_support(desired: &DesiredState, facts: &Facts, preflight: &PreflightReport) -> Result<()> {
    let cgroup_failure = preflight
        .results
        .iter()
        .find(|result| result.check == "cgroups" && result.status == CheckStatus::Failure);
    if let Some(result) = cgroup_failure
        .filter(|result| changes_server_versions(desired, facts) && facts.live_node(&result.node).is_some())
    {
        return Err(Error::new(
            format!("{} cannot be upgraded: {}", result.node, result.message),
            &result.fix,
        ));
    }
    Ok(())
}

fn create_skipped_node_error(node: &NodeName, target: Version) -> Error {
    Error::new(
        format!("the upgrade to {target} needs every master and etcd node, and would leave out {node}"),
        format!(
            "repair {node} and include it in the deploy, run `kprov remove` on it, or revert `cluster.kubernetes`"
        ),
    )
}

/// Fails if a server's version differs from the inventory's, because only a plain `deploy` may upgrade.
pub(super) fn require_no_pending_upgrade(desired: &DesiredState, facts: &Facts) -> Result<()> {
    match [API_SERVER, ETCD]
        .into_iter()
        .find_map(|component| Some((component, list_version_mismatches(desired, facts, component).next()?)))
    {
        None => Ok(()),
        Some((component, (name, version))) => Err(Error::new(
            format!("{name} runs {component} {version}, and the inventory asks for another version"),
            "run `kprov deploy` first, or revert the inventory to the running version",
        )),
    }
}

/// Warns about each API that clients still use and that the desired Kubernetes version no longer serves.
pub(super) fn list_removed_api_warnings(cluster: &Cluster, facts: &Facts) -> Vec<String> {
    let release = format!("1.{}", cluster.kubernetes.minor);
    let used = facts.deprecated_apis.get(&release).into_iter().flatten();
    used.map(|api| format!("clients still ask for {api}, which Kubernetes {release} no longer serves; move them to the newer version first")).collect()
}
