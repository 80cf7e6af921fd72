//! The planner of `credentials revoke`, which changes only the masters' authorization files.

use super::{
    action::{Action, Condition},
    builder::PlanBuilder,
    graph::Plan,
    node::{NodePlanner, NodeTasks, PartScope},
};
use crate::{
    inventory::Cluster,
    model::{Edge, Error, ErrorKind, Result, Role, RowKey},
    pki::{CertificateInfo, Revocation, RevocationTarget, Usage},
    preflight::check_membership,
    resource::{Server, TrackedMembership},
    role,
    state::{Facts, ServiceHealth},
};

const DEPLOY_FIX: &str = "run `kprov deploy` first";

/// Plans writing the revocations of `facts`, which include `revocation`, to each reachable master, and a check
/// that each running API server then denies its target.
pub fn plan_revocation(cluster: &Cluster, facts: &Facts, revocation: &Revocation) -> Result<Plan> {
    check_membership(cluster, facts)?;
    require_enforcement(cluster, facts)?;
    require_unused(cluster, facts, revocation)?;
    let mut builder = PlanBuilder::new(cluster, facts);
    if let Some((name, _)) =
        builder.control_plane.masters.iter().find(|(name, _)| !cluster.nodes.contains_key(name))
    {
        let reason =
            format!("the master {name} is not in the inventory, so it would accept {}", revocation.target);
        return Err(Error::new(
            reason,
            format!("add {name} to the inventory, or remove it with `kprov remove`"),
        ));
    }
    let revocations = facts.collect_revocations()?;
    for (node, parts) in role::render_revocation_parts(cluster, &revocations)? {
        let name = &node.name;
        let Ok(machine) = facts.require_joined_machine(name) else {
            builder.warnings.push(format!("{name} accepts {} until a deploy reaches it", revocation.target));
            continue;
        };
        let mut planner = NodePlanner {
            builder: &mut builder,
            node,
            machine,
            renew_certificates: false,
            is_initial_master: false,
            removals_unknown: false,
            tasks: NodeTasks::default(),
        };
        let scope = PartScope::MembershipDependents {
            memberships: &[TrackedMembership::Revocations],
            include_pending: false,
        };
        planner.add_parts(parts, scope);
        let write_tasks = planner.tasks.filter_part_tasks(|_| true);
        let row = RowKey::for_node(Role::Master, name);
        builder.checked_rows.insert(row.clone());
        if facts.service_health(name, Server::Api.unit()) != ServiceHealth::Down {
            let condition = Condition::Revoked {
                node: name.clone(),
                target: revocation.target.clone(),
                subject: revocations.create_sample_subject(revocation),
            };
            let wait_task = builder.add_task(format!("{name}/revoked"), vec![row], Action::Await(condition));
            builder.add_dependencies(write_tasks, wait_task, Edge::Requires);
        }
    }
    builder.build()
}

/// Fails unless the API server of every reachable master is set up to enforce revocations.
pub(super) fn require_enforcement(cluster: &Cluster, facts: &Facts) -> Result<()> {
    for node in cluster.nodes_with_role(Role::Master) {
        let name = &node.name;
        if let Some(flag) = node.settings("apiserver").and_then(role::find_authorization_override) {
            let reason = format!(
                "`apiserver.args.{flag}` replaces the authorizer that enforces revocations on {name}"
            );
            return Err(Error::new(reason, format!("delete `{flag}` from the inventory, and {DEPLOY_FIX}")));
        }
        if facts.require_joined_machine(name).is_ok_and(|machine| machine.find_revocations_part().is_none()) {
            return Err(Error::new(format!("{name} is not set up to enforce revocations yet"), DEPLOY_FIX));
        }
    }
    Ok(())
}

/// Fails if `revocation` denies, or may deny, a certificate that a node still uses: one that does not name its
/// node yet, or a component's whose user name a kubeconfig shares.
fn require_unused(cluster: &Cluster, facts: &Facts, revocation: &Revocation) -> Result<()> {
    let is_denied = |issued: &CertificateInfo| {
        facts.keys.list_trusted_cluster_cas().any(|ca| ca.key_id == issued.issuer_key_id)
            && issued.usages.contains(&Usage::Client)
            && revocation.denies(&issued.user, &issued.groups)
    };
    for node in cluster.nodes.values().filter(|node| node.runs_pods() && !node.maintenance) {
        let name = &node.name;
        let Some(machine) = facts.machine(name) else {
            if revocation.target == RevocationTarget::Unrecorded && !facts.is_node_removed(name) {
                let reason = format!(
                    "{name} cannot be reached, and its kube-proxy may have an unrecorded certificate"
                );
                return Err(Error::new(reason, "repair the node, or set `maintenance = true` on it")
                    .with_kind(ErrorKind::StateUnknown));
            }
            continue;
        };
        if let Some((path, _)) = machine.list_certificates().find(|(_, issued)| is_denied(issued)) {
            let fix = format!("{DEPLOY_FIX}, or revoke each kubeconfig by its id");
            return Err(Error::new(format!("this would also revoke {path} on {name}"), fix));
        }
    }
    Ok(())
}
