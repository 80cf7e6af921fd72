//! Compacts and defragments etcd, and clears its alarms.

use std::time::Duration;

use super::{
    executor::Executor,
    wait::{LONG_TIMEOUT, SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    client::etcd::EtcdChange,
    engine::TaskLog,
    inventory::Node,
    model::{Error, ErrorKind, Result, Role},
    plan::EtcdAction,
    resource::Server,
    state::{EtcdState, Member, MemberStatus},
};

/// How long to retry reclaiming space. A restored member compacts in the background, so the first attempt may
/// free nothing.
const RECLAIM_TIMEOUT: Duration = Duration::from_secs(10);

/// Which etcd alarms to disarm.
#[derive(Clone, Copy, PartialEq)]
enum AlarmScope {
    NoSpace,
    All,
}

impl Executor<'_> {
    /// Runs an etcd maintenance `action`, and returns whether anything changed.
    pub(super) async fn maintain_etcd(&self, action: &EtcdAction, log: TaskLog<'_>) -> Result<bool> {
        match action {
            EtcdAction::Compact => self.compact_etcd().await?,
            EtcdAction::Defragment { node, servers } => {
                let _guard = self.check_safe_to_stop(node, &servers.checks, None).await?;
                self.defragment_member(&self.cluster.nodes[node], log).await?;
            }
            EtcdAction::Disarm { all: true } => return self.disarm_alarms(AlarmScope::All, log).await,
            EtcdAction::Disarm { all: false } => return self.disarm_alarms(AlarmScope::NoSpace, log).await,
            EtcdAction::ClearRestoredAlarms => return self.clear_restored_alarms(log).await,
            EtcdAction::RemoveMember(id) => {
                self.remove_member(|members| members.iter().find(|member: &&Member| member.id == *id), log)
                    .await?
            }
        }
        Ok(true)
    }

    async fn read_etcd_state(&self) -> Result<EtcdState> {
        let attempt = async || {
            let state = self.clients.get_etcd_state().await;
            state.alarms.require("etcd's alarms cannot be read").map_err(Error::into_transient)?;
            if state.statuses.is_empty() {
                return Err(Error::new("no etcd member reports its status", "run `kprov status`")
                    .with_kind(ErrorKind::EtcdUnavailable)
                    .into_transient());
            }
            Ok(state)
        };
        retry_until_timeout(SHORT_TIMEOUT / 3, attempt).await
    }

    async fn compact_etcd(&self) -> Result<()> {
        let revision = self.read_etcd_state().await?.statuses.values().map(|status| status.revision).min();
        self.clients.etcd.apply_change(EtcdChange::Compact(revision.unwrap_or_default())).await
    }

    /// Defragments the member on `node`, and waits until it serves requests again.
    async fn defragment_member(&self, node: &Node, log: TaskLog<'_>) -> Result<()> {
        let member = &self.clients.etcd.members[&node.address];
        let old_size = member.get_status().await?.size_bytes;
        member.defragment().await?;
        let get_new_status = async || match self.clients.get_server_health(Server::Etcd, node).await {
            health if health.is_serving() => member.get_status().await,
            health => {
                let reason = format!("after its defragmentation, etcd on {} {health}", node.name);
                Err(Error::new(reason, "run `journalctl -u etcd` there")
                    .with_kind(ErrorKind::Unhealthy)
                    .into_transient())
            }
        };
        let new_size = retry_until_timeout(LONG_TIMEOUT, get_new_status).await?.size_bytes;
        log.log_output(&format!(
            "{}: the database went from {} to {} MiB",
            node.name,
            old_size >> 20,
            new_size >> 20
        ));
        Ok(())
    }

    /// Disarms the alarms in `scope`, and returns whether there were any. Fails if a database still fills its quota.
    async fn disarm_alarms(&self, scope: AlarmScope, log: TaskLog<'_>) -> Result<bool> {
        let includes_all_alarms = scope == AlarmScope::All;
        let state = self.read_etcd_state().await?;
        if let Some(MemberStatus { size_bytes, quota_bytes, .. }) = state
            .statuses
            .values()
            .find(|status| status.is_full() && (includes_all_alarms || state.has_no_space_alarm()))
        {
            let reason = format!(
                "etcd's NOSPACE alarm cannot be cleared: its database takes {} MiB of a {} MiB quota",
                size_bytes >> 20,
                quota_bytes >> 20
            );
            let fix = "raise `etcd.args.quota-backend-bytes` and deploy, or free space with `kprov etcd INVENTORY defrag`";
            return Err(Error::new(reason, fix).with_kind(ErrorKind::EtcdAlarm));
        }
        let alarms: Vec<_> = state
            .alarms
            .as_known()
            .into_iter()
            .flatten()
            .filter(|alarm| includes_all_alarms || alarm.is_no_space())
            .collect();
        for alarm in &alarms {
            self.clients.etcd.apply_change(EtcdChange::Disarm((*alarm).clone())).await?;
            log.log_output(&format!("disarmed {} of the member {}", alarm.name, alarm.member));
        }
        Ok(!alarms.is_empty())
    }

    /// Compacts, defragments and disarms if the restored data has an alarm or fills the quota, and returns whether
    /// it did. The API servers have not started yet, so defragmentation needs no safety check.
    async fn clear_restored_alarms(&self, log: TaskLog<'_>) -> Result<bool> {
        let state = self.read_etcd_state().await?;
        if state.alarms.as_known().is_some_and(Vec::is_empty)
            && !state.statuses.values().any(MemberStatus::is_full)
        {
            return Ok(false);
        }
        let attempt = async || {
            self.compact_etcd().await?;
            for node in self.cluster.nodes_with_role(Role::Etcd) {
                self.defragment_member(node, log).await?;
            }
            self.disarm_alarms(AlarmScope::All, log).await.map_err(Error::into_transient)
        };
        retry_until_timeout(RECLAIM_TIMEOUT, attempt).await.map(|_| true)
    }
}
