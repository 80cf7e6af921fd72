//! Adds and removes etcd members. A node starts as an initial member of a new cluster, or joins as a learner
//! that is promoted to a voter once it has caught up.

use std::net::Ipv4Addr;

use super::{
    executor::Executor,
    wait::{LONG_TIMEOUT, SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    client::etcd::{EtcdChange, format_peer_url},
    engine::TaskLog,
    inventory::Node,
    model::{Error, NodeName, Result, Secret},
    plan::{
        Converge, EtcdJoinMode,
        quorum::{self, JoinStep},
    },
    remote::Operation,
    resource::record,
    state::Member,
};

/// The environment file with the `ETCD_INITIAL_CLUSTER*` variables for a member's first start.
const JOIN_ENV_PATH: &str = "/var/lib/kprov/etcd-join.env";

impl Executor<'_> {
    /// Returns the operations that the member needs before its first start.
    pub(super) async fn prepare_member(
        &self,
        action: &Converge,
        join_mode: EtcdJoinMode,
        log: TaskLog<'_>,
    ) -> Result<Vec<Operation>> {
        let (identity, node) = (&self.clients.identity, &self.cluster.nodes[&action.node]);
        let (cluster_state, members): (_, Vec<_>) = match join_mode {
            EtcdJoinMode::ResumeJoin => return Ok(Vec::new()),
            EtcdJoinMode::InitialMember => (
                "new",
                identity
                    .initial_members
                    .iter()
                    .map(|(name, address)| {
                        let name = self
                            .cluster
                            .nodes
                            .get(name)
                            .map_or_else(|| name.to_string(), Node::etcd_member_name);
                        format!("{name}={}", format_peer_url(*address))
                    })
                    .collect(),
            ),
            EtcdJoinMode::JoinAsLearner => (
                "existing",
                retry_until_timeout(SHORT_TIMEOUT, async || self.add_learner(node, log).await).await?,
            ),
        };
        let members = members.join(",");
        let settings = format!(
            "ETCD_INITIAL_CLUSTER={members}\nETCD_INITIAL_CLUSTER_STATE={cluster_state}\nETCD_INITIAL_CLUSTER_TOKEN={}\n",
            identity.id
        );
        Ok(vec![
            Operation::WriteRecord { path: JOIN_ENV_PATH.into(), text: Secret::new(settings) },
            // A part record from a previous membership would keep the member from starting without data.
            Operation::Remove(vec![record::get_part_path(&action.part.name)]),
        ])
    }

    /// Adds `node` as a learner, first removing a stale member for it. Returns the `NAME=PEER_URL` entries for
    /// `ETCD_INITIAL_CLUSTER`.
    async fn add_learner(&self, node: &Node, log: TaskLog<'_>) -> Result<Vec<String>> {
        let etcd = &self.clients.etcd;
        loop {
            let members = self.clients.list_members().await?;
            match quorum::decide_join_step(&members, &node.name, node.address)? {
                JoinStep::RemoveStaleMember(id) => {
                    etcd.apply_change(EtcdChange::Remove(id)).await?;
                    log.log_output("removed the member whose data is gone");
                }
                JoinStep::AddLearner => {
                    etcd.apply_change(EtcdChange::AddLearner(node.address)).await?;
                    log.log_output("added as a learner");
                }
                JoinStep::Start => {
                    let format_entry = |member: &Member| {
                        let address = member.address?;
                        // A joining member checks only its own name, so the others get placeholders.
                        let name = if address == node.address {
                            node.etcd_member_name()
                        } else {
                            format!("member{}", member.id)
                        };
                        Some(format!("{name}={}", format_peer_url(address)))
                    };
                    return Ok(members.iter().filter_map(format_entry).collect());
                }
            }
        }
    }

    /// Promotes the learner on `node` to a voter, retrying until it has caught up. Does nothing for a voter.
    pub(super) async fn promote_learner(&self, node: &Node, log: TaskLog<'_>) -> Result<()> {
        let etcd = &self.clients.etcd;
        let attempt = async || match etcd
            .list_members()
            .await?
            .iter()
            .find(|member| member.address == Some(node.address))
        {
            Some(learner) if learner.is_learner => etcd
                .apply_change(EtcdChange::Promote(learner.id))
                .await
                .map(|()| log.log_output("promoted the learner to a voter")),
            Some(_) => Ok(()),
            None => Err(Error::new(
                format!("{} has etcd data, but is not a member", node.name),
                format!(
                    "stop etcd there, move {}/member away, and deploy again to join as a new member",
                    node.etcd_dir()
                ),
            )),
        };
        retry_until_timeout(LONG_TIMEOUT, attempt).await
    }

    pub(super) async fn leave_etcd(
        &self,
        node: &NodeName,
        address: Option<Ipv4Addr>,
        log: TaskLog<'_>,
    ) -> Result<()> {
        self.remove_member(|members| quorum::find_member(members, node, address), log).await
    }

    /// Removes the member that `select` finds in the live list, if the remaining members keep quorum.
    pub(super) async fn remove_member(
        &self,
        select: impl Fn(&[Member]) -> Option<&Member>,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let etcd = &self.clients.etcd;
        let attempt = async || {
            let _guard = self.stop_mutex.lock().await;
            let members = self.clients.list_members().await?;
            let Some(member) = select(&members) else { return Ok(()) };
            quorum::check_member_removal(&members, member).map_err(Error::into_transient)?;
            let next_leader = members
                .iter()
                .find(|other| other.health.is_serving() && !other.is_learner && other.id != member.id);
            if let Some(next_leader) =
                next_leader.filter(|_| member.health.is_serving() && !member.is_learner)
            {
                // Ignore errors: without the transfer, an election picks a new leader a second later.
                etcd.apply_change(EtcdChange::TransferLeadership(next_leader.id)).await.ok();
            }
            etcd.apply_change(EtcdChange::Remove(member.id)).await?;
            log.log_output(&format!("removed the member {}", member.id));
            Ok(())
        };
        retry_until_timeout(SHORT_TIMEOUT / 3, attempt).await
    }
}
