//! The planner of `restore`: replaces the etcd data on all members or on none, and then deploys.

use super::{
    action::{Action, RestoreStep, ServerStops},
    adoption_step::AdoptionStep,
    deploy,
    desired::DesiredState,
    graph::Plan,
    node::PartScope,
    node_tasks::list_server_tasks,
    part::Sequencing,
    rotation,
};
use crate::{
    inventory::Cluster,
    model::{Edge, Error, NodeName, Result, Role, RowKey},
    pki::PublicKeys,
    preflight::PreflightReport,
    resource::Server,
    role,
    state::{BackupMetadata, Facts},
};

/// Fails if the name, Kubernetes minor version or immutable settings of `backup` differ from those of
/// `cluster`. Needs no facts from any machine.
pub fn check_backup(cluster: &Cluster, backup: &BackupMetadata) -> Result<()> {
    if backup.identity.name != cluster.name {
        let reason = format!(
            "this is a backup of {}, and the inventory is for {}",
            backup.identity.name, cluster.name
        );
        return Err(Error::new(reason, "pass a backup of this cluster, or correct `cluster.name`"));
    }
    if backup.kubernetes.minor != cluster.kubernetes.minor {
        let reason = format!(
            "this backup is of Kubernetes {}, and the inventory says {}",
            backup.kubernetes, cluster.kubernetes
        );
        return Err(Error::new(
            reason,
            format!("restore with cluster.kubernetes = \"{}\", and upgrade afterwards", backup.kubernetes),
        ));
    }
    crate::preflight::check_immutable_settings(cluster, &backup.identity)
}

/// Returns the facts that will hold once the control plane has stopped and `backup` has been applied.
pub fn predict_restored_facts(
    cluster: &Cluster,
    facts: &Facts,
    backup: BackupMetadata,
    keys: PublicKeys,
) -> Result<Facts> {
    if let Some((name, _)) = facts
        .reachable_machines()
        .find(|(_, machine)| machine.cluster_id().is_some_and(|id| id != backup.identity.id))
    {
        let fix = "pass a backup of the cluster on these machines, or run `kprov reset` on them first";
        return Err(Error::new(
            format!("{name} belongs to another cluster than the one in this backup"),
            fix,
        ));
    }
    let mut machines = facts.machines.clone();
    for (node, probe_spec) in cluster
        .nodes
        .values()
        .zip(role::build_probe_specs(cluster)?)
        .filter(|(node, _)| node.is_master_or_etcd())
    {
        let Some(Ok(machine)) = machines.get_mut(&node.name) else { continue };
        machine.is_restoring = false;
        probe_spec.list_control_plane_units().iter().for_each(|unit| _ = machine.units.remove(unit));
    }
    let mut restored =
        Facts { now: facts.now, machines, keys, restored_backup: Some(backup), ..Facts::default() };
    restored.insert_rebuilt_records(super::records::rebuild_node_records(cluster, &restored));
    Ok(restored)
}

/// Plans a deploy that first replaces etcd's data. `facts` is the result of [`predict_restored_facts`].
pub fn plan_restore(desired: &DesiredState, facts: &Facts, preflight: &PreflightReport) -> Result<Plan> {
    let server_nodes: Vec<_> =
        desired.cluster.nodes.values().filter(|node| node.is_master_or_etcd()).collect();
    let unusable_nodes: Vec<_> = server_nodes
        .iter()
        .map(|node| &node.name)
        .filter(|name| !preflight.usable_nodes.contains_key(*name))
        .collect();
    if !unusable_nodes.is_empty() {
        let reason = format!(
            "a restore needs every master and etcd node, and cannot use {}",
            NodeName::format_list(unusable_nodes)
        );
        return Err(Error::new(
            reason,
            "run `kprov check` and repair the node; if it is permanently lost, keep it powered off and delete it from `[[nodes]]`",
        ));
    }
    let (mut builder, nodes) = deploy::create_deploy_builder(desired, facts, preflight, PartScope::All)?;
    let (mut preparation_tasks, mut stop_tasks, mut swap_tasks) = (Vec::new(), Vec::new(), Vec::new());
    for (node, probe_spec) in desired
        .cluster
        .nodes
        .values()
        .zip(role::build_probe_specs(desired.cluster)?)
        .filter(|(node, _)| node.is_master_or_etcd())
    {
        let (name, tasks) = (&node.name, &nodes[&node.name]);
        let create_action = |step| Action::Restore { node: name.clone(), step };
        let servers = ServerStops::unavoidable(
            Server::ALL.into_iter().filter(|server| node.has_role(server.role())).collect(),
        );
        let stop_action = create_action(RestoreStep::StopControlPlane {
            units: probe_spec.list_control_plane_units(),
            servers,
        });
        stop_tasks.push(builder.add_disruptive_task(format!("{name}/halt"), node.all_rows(), stop_action));
        let swap_action = create_action(RestoreStep::SwapData);
        swap_tasks.push(builder.add_disruptive_task(format!("{name}/swap"), node.all_rows(), swap_action));
        preparation_tasks.extend(tasks.record_task.iter().chain(tasks.uploads.values()));
        if node.has_role(Role::Etcd) {
            let etcd = desired.release.get(Server::Etcd.component(), preflight.usable_nodes[name])?;
            let action = create_action(RestoreStep::Unpack(etcd.clone()));
            let unpack = builder.add_task(format!("{name}/unpack"), node.all_rows(), action);
            builder.add_dependencies(
                tasks.record_task.into_iter().chain(tasks.uploads.get(etcd).copied()),
                unpack,
                Edge::Requires,
            );
            preparation_tasks.push(unpack);
        }
    }
    let servers =
        nodes.values().flat_map(|tasks| tasks.filter_part_tasks(|part| part.policy.control_plane)).collect();
    for (dependencies, dependents) in
        [(&preparation_tasks, &stop_tasks), (&stop_tasks, &swap_tasks), (&swap_tasks, &servers)]
    {
        dependents
            .iter()
            .for_each(|task| builder.add_dependencies(dependencies.iter().copied(), *task, Edge::Requires));
    }
    // Restart no running service until the data is swapped, so that a failed restore interrupts nothing else.
    let restarts = nodes
        .values()
        .flat_map(|tasks| tasks.filter_part_tasks(|part| part.sequencing == Sequencing::Rolling));
    restarts.for_each(|task| builder.add_dependencies(swap_tasks.iter().copied(), task, Edge::Requires));
    // In the backup that an adoption begins with, kubeadm's DaemonSet still runs on every node.
    if facts.keys.adoption.is_some() && !desired.cluster.network.replace_kube_proxy {
        let action = Action::Adoption(AdoptionStep::RestrictProxy { nodes: Vec::new() });
        let task =
            builder.add_task("restrict-proxy".into(), vec![RowKey::for_cluster(role::ACCESS_SET)], action);
        builder.add_dependencies(list_server_tasks(&nodes, Server::Api), task, Edge::AnyOf);
    }
    if facts.restored_backup.as_ref().is_some_and(|backup| backup.has_rotated_credentials) {
        rotation::add_restored_credential_updates(&mut builder, &nodes);
    }
    builder.build()
}
