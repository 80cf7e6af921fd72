//! The observed state of services, and of etcd's members.

use std::{collections::BTreeMap, fmt, net::Ipv4Addr, str::FromStr};

use crate::model::Observed;

/// The health of one systemd service on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServiceHealth {
    Healthy,
    /// The unit runs and has a measured fault. `is_serving` is true if it still handles requests.
    Degraded {
        reason: String,
        is_serving: bool,
    },
    /// systemd on the node reports that the unit is not running.
    Down,
    /// The node or the health endpoint did not answer, for this reason.
    Unknown(String),
}

impl ServiceHealth {
    pub fn is_serving(&self) -> bool {
        matches!(self, Self::Healthy | Self::Degraded { is_serving: true, .. })
    }

    pub fn may_be_serving(&self) -> bool {
        self.is_serving() || matches!(self, Self::Unknown(_))
    }
}

impl fmt::Display for ServiceHealth {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Healthy => f.write_str("is healthy"),
            Self::Degraded { reason, .. } => write!(f, "is degraded: {reason}"),
            Self::Down => f.write_str("is not running"),
            Self::Unknown(reason) => write!(f, "does not answer: {reason}"),
        }
    }
}

/// An etcd member id, formatted in hexadecimal as in etcdctl.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberId(pub u64);

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl FromStr for MemberId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        u64::from_str_radix(text, 16)
            .map(Self)
            .map_err(|_| format!("{text:?} is not a member id; `kprov etcd INVENTORY status` lists them"))
    }
}

crate::model::impl_string_serde!(MemberId);

/// An etcd member as the cluster itself lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: MemberId,
    /// Empty until a member that was added has started.
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub has_started: bool,
    pub is_learner: bool,
    pub health: ServiceHealth,
}

impl Member {
    /// The member's name or, if it has never started, its id.
    pub fn display_name(&self) -> String {
        if self.name.is_empty() { self.id.to_string() } else { self.name.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alarm {
    pub member: MemberId,
    /// `NOSPACE` or `CORRUPT`.
    pub name: String,
}

impl Alarm {
    pub fn is_no_space(&self) -> bool {
        self.name == "NOSPACE"
    }
}

/// What one member reports about itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemberStatus {
    pub is_leader: bool,
    pub revision: u64,
    pub size_bytes: u64,
    pub in_use_bytes: u64,
    pub quota_bytes: u64,
}

impl MemberStatus {
    /// Whether the database is so close to its quota that the next writes would raise NOSPACE.
    pub fn is_full(&self) -> bool {
        self.size_bytes >= self.quota_bytes / 10 * 9
    }

    /// Whether the database has passed 80% of its quota, and defragmentation would free 10% of the quota.
    pub fn needs_defragmentation(&self) -> bool {
        let tenth = self.quota_bytes / 10;
        self.size_bytes >= 8 * tenth && self.size_bytes.saturating_sub(self.in_use_bytes) >= tenth
    }
}

#[derive(Clone, Debug, Default)]
pub struct EtcdState {
    pub members: Observed<Vec<Member>>,
    pub alarms: Observed<Vec<Alarm>>,
    /// The status of each member that responded.
    pub statuses: BTreeMap<MemberId, MemberStatus>,
}

impl EtcdState {
    pub fn has_no_space_alarm(&self) -> bool {
        self.alarms.as_known().is_some_and(|alarms| alarms.iter().any(Alarm::is_no_space))
    }
}
