//! etcd's members, sizes and alarms, as `status` and `etcd status` show them.

use serde::Serialize;

use crate::state::{EtcdState, Member, MemberId, ServiceHealth};

#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
pub struct EtcdReport {
    pub members: Vec<MemberReport>,
    /// The active alarms, such as `NOSPACE`. Null if the alarms could not be read.
    pub alarms: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
pub struct MemberReport {
    pub id: MemberId,
    /// Empty for a member that has never started.
    pub name: String,
    pub address: Option<std::net::Ipv4Addr>,
    pub state: MemberState,
    pub is_leader: bool,
    pub is_learner: bool,
    pub size_bytes: Option<u64>,
    /// The database size that would remain after a defragmentation.
    pub in_use_bytes: Option<u64>,
    pub quota_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    Healthy,
    Degraded,
    Down,
    Unknown,
    /// The member was added, but has never started.
    Unstarted,
}

impl EtcdReport {
    pub fn new(etcd: &EtcdState) -> Self {
        let mut alarms: Option<Vec<_>> =
            etcd.alarms.as_known().map(|alarms| alarms.iter().map(|alarm| alarm.name.clone()).collect());
        if let Some(alarms) = &mut alarms {
            alarms.sort();
            alarms.dedup();
        }
        let has_alarm = alarms.as_ref().is_some_and(|alarms| !alarms.is_empty());
        let report_member = |member: &Member| {
            let status = etcd.statuses.get(&member.id);
            MemberReport {
                id: member.id,
                name: member.name.clone(),
                address: member.address,
                state: match member.health {
                    _ if !member.has_started => MemberState::Unstarted,
                    ServiceHealth::Healthy if !has_alarm => MemberState::Healthy,
                    ServiceHealth::Healthy | ServiceHealth::Degraded { .. } => MemberState::Degraded,
                    ServiceHealth::Down => MemberState::Down,
                    ServiceHealth::Unknown(_) => MemberState::Unknown,
                },
                is_leader: status.is_some_and(|status| status.is_leader),
                is_learner: member.is_learner,
                size_bytes: status.map(|status| status.size_bytes),
                in_use_bytes: status.map(|status| status.in_use_bytes),
                quota_bytes: status.map(|status| status.quota_bytes).filter(|quota| *quota != u64::MAX),
            }
        };
        let mut members: Vec<_> = etcd.members.as_known().into_iter().flatten().map(report_member).collect();
        members.sort_by_key(|member| member.address);
        Self { members, alarms }
    }

    pub fn is_healthy(&self) -> bool {
        self.alarms.as_ref().is_some_and(Vec::is_empty)
            && self.members.iter().all(|member| member.state == MemberState::Healthy && !member.is_learner)
    }
}
