//! `etcd` and `etcdctl`: the state and the maintenance of etcd.

use super::{inspect, kubectl::Streams, phases::run_single_phase, session::Session};
use crate::{
    health::EtcdReport,
    model::{Error, ErrorKind, Result, Role, RowKey},
    plan::{self, ETCD_ROW},
    report::Report,
    resource::Server,
    ssh::Script,
    state::MemberId,
};

/// Points etcdctl at the etcd CA and the health check client certificate, which every member has.
const ETCDCTL_ENVIRONMENT: &str = "ETCDCTL_CACERT=/etc/kubernetes/pki/etcd/ca.crt \
    ETCDCTL_CERT=/etc/kubernetes/pki/etcd/healthcheck-client.crt ETCDCTL_KEY=/etc/kubernetes/pki/etcd/healthcheck-client.key";

pub async fn get_status(session: &Session) -> Result<EtcdReport> {
    let facts = inspect::gather_facts(session).await?;
    facts.etcd.members.require("etcd's member list cannot be read")?;
    Ok(EtcdReport::new(&facts.etcd))
}

pub async fn defragment(session: &Session) -> Result<Report> {
    let cluster = session.cluster();
    let members = cluster.nodes_with_role(Role::Etcd).map(|node| RowKey::for_node(Role::Etcd, &node.name));
    let rows = members.chain([RowKey::for_cluster(ETCD_ROW)]).collect();
    run_single_phase(session, "defrag", rows, |facts| plan::plan_defragmentation(cluster, facts)).await
}

pub async fn disarm_alarms(session: &Session) -> Result<Report> {
    run_single_phase(session, "disarm", vec![RowKey::for_cluster(ETCD_ROW)], |facts| {
        plan::plan_disarm(session.cluster(), facts)
    })
    .await
}

pub async fn remove_member(session: &Session, id: MemberId) -> Result<Report> {
    let planner = |facts: &_| plan::plan_member_removal(session.cluster(), facts, id);
    run_single_phase(session, "remove-member", vec![RowKey::for_cluster(ETCD_ROW)], planner).await
}

/// Runs etcdctl on a member, preferring a serving one, and returns its exit status.
pub async fn run_etcdctl(session: &Session, arguments: &[String], streams: Streams<'_>) -> Result<u32> {
    let facts = session.observe_role(Role::Etcd).await?.0.facts;
    let members = facts.machines.keys().filter(|name| {
        facts.require_joined_machine(name).is_ok_and(|machine| machine.list_servers().contains(&Server::Etcd))
    });
    let name = members
        .min_by_key(|name| !facts.service_health(name, Server::Etcd.unit()).is_serving())
        .ok_or_else(|| {
            Error::new("no etcd node can be reached", "run `kprov check` to see why")
                .with_kind(ErrorKind::Unreachable)
        })?;
    let mut script = Script::default();
    script.append_command(&format!("{ETCDCTL_ENVIRONMENT} exec etcdctl"), arguments);
    streams.attach(&*session.hosts[name], &script).await
}
