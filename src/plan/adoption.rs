//! The planner of `adopt`: a deploy in which each component replaces the one that kubeadm runs.

use std::collections::BTreeSet;

use super::{deploy::create_deploy_builder, desired::DesiredState, graph::Plan, node::PartScope};
use crate::{
    inventory::Cluster,
    model::{Error, ErrorKind, Result, Role},
    preflight::PreflightReport,
    resource::Server,
    state::{Facts, ServiceHealth},
};

/// Whether an earlier run left a handover uncommitted. The next plan then only finishes it, because the cluster may
/// be unhealthy until then.
pub fn has_pending_handover(facts: &Facts) -> bool {
    facts.reachable_machines().any(|(_, machine)| !machine.pending_parts.is_empty())
}

pub fn plan_adoption(desired: &DesiredState, facts: &Facts, preflight: &PreflightReport) -> Result<Plan> {
    let no_nodes = BTreeSet::new();
    let only = has_pending_handover(facts).then_some(&no_nodes);
    if only.is_none() {
        let problems = list_health_problems(desired.cluster, facts);
        if !problems.is_empty() {
            let error = Error::new(
                "the cluster is not healthy, so no component was handed over",
                "repair these problems, then run the command again",
            );
            return Err(error.with_kind(ErrorKind::Unhealthy).with_detail(problems.join("\n")));
        }
    }
    let pending_scope = PartScope::MembershipDependents { memberships: &[], include_pending: true };
    create_deploy_builder(&DesiredState { only, ..*desired }, facts, preflight, pending_scope)?.0.build()
}

/// Lists what is not fully healthy among the API servers, etcd's members and the Nodes.
pub fn list_health_problems(cluster: &Cluster, facts: &Facts) -> Vec<String> {
    let mut problems = Vec::new();
    for server in Server::ALL {
        for node in cluster.nodes_with_role(server.role()) {
            let health = facts.service_health(&node.name, server.unit());
            if health != ServiceHealth::Healthy {
                problems.push(format!("{} on {} {health}", server.component(), node.name));
            }
        }
    }
    match facts.etcd.members.as_known() {
        None => problems.push("etcd's member list cannot be read".into()),
        Some(members) => {
            let unfit_members =
                members.iter().filter(|member| member.is_learner || !member.health.is_serving());
            problems.extend(
                unfit_members.map(|member| {
                    format!("the etcd member {} is not a healthy voter", member.display_name())
                }),
            );
        }
    }
    match &facts.api {
        None => problems.push("no API server responds".into()),
        Some(api) => problems.extend(api.nodes.iter().filter_map(|(name, node)| {
            Some(format!("the Node {name} is not Ready: {}", node.check_ready().err()?))
        })),
    }
    problems
}

pub fn require_all_reachable(facts: &Facts) -> Result<()> {
    let Some((name, Err(error))) = facts.machines.iter().find(|(_, machine)| machine.is_err()) else {
        return Ok(());
    };
    Err(Error {
        reason: format!("this needs every node, and cannot use {name}: {}", error.reason),
        ..error.clone()
    })
}

/// Fails if the inventory has something that kubeadm's cluster would lack. An adoption and its undo change only who
/// runs each component.
pub fn check_adoptable_inventory(cluster: &Cluster) -> Result<()> {
    let is_version_overridden = cluster.artifacts.components.iter().any(|(name, source)| {
        name.starts_with("kube") && source.version.is_some_and(|version| version != cluster.kubernetes)
    });
    let additions = [
        (cluster.nodes.values().any(|node| node.maintenance), "a node in maintenance"),
        (cluster.nodes_with_role(Role::Ingress).next().is_some(), "the role `ingress`"),
        (!cluster.custom_roles().is_empty(), "a custom role"),
        (cluster.api.vip.is_some(), "`api.vip`"),
        (!cluster.registries.is_empty(), "`[registries]`"),
        (is_version_overridden, "another version of a Kubernetes component"),
    ];
    let Some((_, addition)) = additions.into_iter().find(|(is_present, _)| *is_present) else {
        return Ok(());
    };
    Err(Error::new(
        format!("the inventory has {addition}, which a kubeadm cluster has no counterpart for"),
        "delete it from the inventory; a deploy can add it after the adoption",
    )
    .with_kind(ErrorKind::InvalidInventory))
}
