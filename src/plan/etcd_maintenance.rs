//! The planners of `kprov etcd`, and the etcd maintenance that a deploy does.

use super::{
    action::{Action, EtcdAction, EtcdJoinMode, ServerStops},
    builder::PlanBuilder,
    graph::Plan,
    quorum,
    safety_check::SafetyCheck,
};
use crate::{
    inventory::{Cluster, Node},
    model::{Edge, Error, ErrorKind, Result, Role, RowKey, TaskId},
    preflight::check_membership,
    resource::Server,
    state::{Facts, MemberId, MemberStatus},
};

/// The result row of etcd tasks that belong to no single member.
pub const ETCD_ROW: &str = "etcd";

/// Returns the inventory's serving members with their status, the leader last.
fn list_members<'a>(builder: &PlanBuilder<'a>) -> Vec<(&'a Node, MemberStatus)> {
    let etcd = &builder.facts.etcd;
    let find_status = |node: &'a Node| {
        let member = quorum::find_member(etcd.members.as_known()?, &node.name, Some(node.address))?;
        Some((node, *etcd.statuses.get(&member.id)?))
    };
    let mut members: Vec<_> = builder
        .cluster
        .nodes_with_role(Role::Etcd)
        .filter(|node| !node.maintenance && builder.facts.machine(&node.name).is_some())
        .filter_map(find_status)
        .collect();
    members.sort_by_key(|(_, status)| status.is_leader);
    members
}

/// Adds a task that defragments the member on `node`. It is disruptive only if the pause causes an outage.
fn add_defragmentation(builder: &mut PlanBuilder, node: &Node) -> TaskId {
    let servers =
        ServerStops::new(vec![Server::Etcd], |server| builder.choose_safety_check(server, &node.name));
    let is_disruptive = servers.checks != [SafetyCheck::Redundancy(Server::Etcd)];
    let action = Action::Etcd(EtcdAction::Defragment { node: node.name.clone(), servers });
    builder.insert_task(
        format!("{}/defragment", node.name),
        vec![RowKey::for_node(Role::Etcd, &node.name)],
        action,
        is_disruptive,
    )
}

/// Defragments the members that are close to their quota, after `etcd_tasks`. Does nothing unless etcd
/// has at least three members and all that are not rejoining are serving voters.
pub(super) fn add_due_defragmentation(builder: &mut PlanBuilder, etcd_tasks: &[TaskId]) {
    let members = builder.facts.etcd.members.as_known().map_or(&[][..], Vec::as_slice);
    let joining_addresses: Vec<_> = (etcd_tasks.iter().filter_map(|task| builder.get_converge(*task)))
        .filter(|converge| converge.join_mode == Some(EtcdJoinMode::JoinAsLearner))
        .map(|converge| builder.cluster.nodes[&converge.node].address)
        .collect();
    let others: Vec<_> = members
        .iter()
        .filter(|member| member.address.is_none_or(|address| !joining_addresses.contains(&address)))
        .collect();
    if others.len() + joining_addresses.len() < 3
        || others.iter().any(|member| member.is_learner || !member.health.is_serving())
    {
        return;
    }
    let due = list_members(builder).into_iter().filter(|(_, status)| status.needs_defragmentation());
    let tasks: Vec<_> = due.map(|(node, _)| add_defragmentation(builder, node)).collect();
    if let Some(first) = tasks.first() {
        builder.add_dependencies(etcd_tasks.iter().copied(), *first, Edge::Requires);
    }
    builder.chain_tasks(&tasks);
}

/// After `etcd_tasks`, which may raise the quota, clears the alarm that would reject the API's writes.
pub(super) fn add_alarm_recovery(
    builder: &mut PlanBuilder,
    etcd_tasks: &[TaskId],
    api_server_tasks: &[TaskId],
) {
    let facts = builder.facts;
    let (action, server_edge) = match facts.restored_backup {
        Some(_) => (EtcdAction::ClearRestoredAlarms, Edge::Requires),
        None => (EtcdAction::Disarm { all: false }, Edge::After),
    };
    let needs_recovery = facts.restored_backup.is_some() || facts.etcd.has_no_space_alarm();
    // The alarms of an etcd that is down can be read only once this run has started it.
    let may_have_alarm = facts.is_bootstrapped()
        && facts.list_serving_nodes(Server::Etcd).next().is_none()
        && etcd_tasks.iter().any(|task| builder.get_converge(*task).is_some());
    if !needs_recovery && !may_have_alarm {
        return;
    }
    let rows = builder
        .cluster
        .nodes_with_role(Role::Etcd)
        .map(|node| RowKey::for_node(Role::Etcd, &node.name))
        .collect();
    let dependencies =
        [etcd_tasks, &builder.filter_tasks(|action| matches!(action, Action::Etcd(_)))].concat();
    let task = builder.add_task("etcd-alarms".into(), rows, Action::Etcd(action));
    builder.add_dependencies(dependencies, task, if needs_recovery { Edge::Requires } else { Edge::AnyOf });
    api_server_tasks.iter().for_each(|dependent| builder.add_dependencies([task], *dependent, server_edge));
    builder.api_dependent_tasks.clone().into_iter().for_each(|dependent| {
        builder.add_dependencies([task], dependent, if needs_recovery { Edge::Requires } else { Edge::After })
    });
}

/// Adds a task for `action` in [`ETCD_ROW`]. Removing a member needs confirmation. So does clearing an alarm
/// other than NOSPACE, which lets a corrupt member serve.
fn add_cluster_task(builder: &mut PlanBuilder, id: &str, action: EtcdAction) -> TaskId {
    let is_disruptive = matches!(action, EtcdAction::RemoveMember(_) | EtcdAction::Disarm { all: true });
    builder.insert_task(id.into(), vec![RowKey::for_cluster(ETCD_ROW)], Action::Etcd(action), is_disruptive)
}

/// Fails if the machines belong to another cluster, or etcd's members or alarms are unreadable.
fn create_builder<'a>(cluster: &'a Cluster, facts: &'a Facts) -> Result<PlanBuilder<'a>> {
    check_membership(cluster, facts)?;
    facts.etcd.members.require("etcd's member list cannot be read")?;
    facts.etcd.alarms.require("etcd's alarms cannot be read")?;
    Ok(PlanBuilder::new(cluster, facts))
}

/// Defragments one member at a time. Under a NOSPACE alarm, also compacts first and disarms last.
pub fn plan_defragmentation(cluster: &Cluster, facts: &Facts) -> Result<Plan> {
    let mut builder = create_builder(cluster, facts)?;
    let (members, has_alarm) = (list_members(&builder), facts.etcd.has_no_space_alarm());
    for node in cluster
        .nodes_with_role(Role::Etcd)
        .filter(|node| members.iter().all(|(member, _)| member.name != node.name))
    {
        builder
            .warnings
            .push(format!("{} is in maintenance or does not answer, so it is not defragmented", node.name));
    }
    let mut tasks: Vec<_> = has_alarm
        .then(|| add_cluster_task(&mut builder, "compact", EtcdAction::Compact))
        .into_iter()
        .collect();
    tasks.extend(members.into_iter().map(|(node, _)| add_defragmentation(&mut builder, node)));
    tasks.extend(
        has_alarm.then(|| add_cluster_task(&mut builder, "disarm", EtcdAction::Disarm { all: false })),
    );
    builder.chain_tasks(&tasks);
    builder.checked_rows.insert(RowKey::for_cluster(ETCD_ROW));
    builder.build()
}

/// Clears etcd's active alarms.
pub fn plan_disarm(cluster: &Cluster, facts: &Facts) -> Result<Plan> {
    let mut builder = create_builder(cluster, facts)?;
    let alarms = facts.etcd.alarms.as_known().map_or(&[][..], Vec::as_slice);
    if !alarms.is_empty() {
        let all = alarms.iter().any(|alarm| !alarm.is_no_space());
        add_cluster_task(&mut builder, "disarm", EtcdAction::Disarm { all });
    }
    builder.checked_rows.insert(RowKey::for_cluster(ETCD_ROW));
    builder.build()
}

/// Removes by `id` a member that `kprov remove` cannot name, such as the learner of an unfinished join.
pub fn plan_member_removal(cluster: &Cluster, facts: &Facts, id: MemberId) -> Result<Plan> {
    let mut builder = create_builder(cluster, facts)?;
    let members = facts.etcd.members.as_known().map_or(&[][..], Vec::as_slice);
    let member = members.iter().find(|member| member.id == id).ok_or_else(|| {
        Error::new(format!("etcd has no member {id}"), "`kprov etcd INVENTORY status` lists the ids")
            .with_kind(ErrorKind::NotFound)
    })?;
    if member.health.is_serving() && !member.is_learner {
        let fix = format!("run `kprov remove INVENTORY {}`, which also updates the API servers", member.name);
        return Err(Error::new(format!("the member {id} ({}) is serving", member.name), fix)
            .with_kind(ErrorKind::UnsafeToStop));
    }
    quorum::check_member_removal(members, member)?;
    add_cluster_task(&mut builder, "remove-member", EtcdAction::RemoveMember(id));
    builder.build()
}
