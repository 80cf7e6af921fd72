//! Fault injection at a chosen remote call of a run.

use std::{collections::BTreeMap, time::Duration};

use kprov::model::{Error, ErrorKind};

use crate::{
    relay::RelayFault,
    world::{Outage, World},
};

/// The kinds of remote call on which a fault can be scheduled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallKind {
    EtcdHealth,
    ApiHealth,
    MemberList,
    Read,
    /// A mutating request, or the start of a script.
    Write,
    /// Just after an operation of a script has written files or started a unit.
    Step,
    /// Just after an operation has restarted a running unit.
    Restart,
    Reboot,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// kprov's process is killed.
    Kill,
    /// This many consecutive calls of the same kind fail before they have any effect.
    DroppedRequests(u32),
    /// The call takes effect, and then its connection is lost.
    LostReply,
    /// The call, or the rest of its script, fails with an error that no retry cures.
    Failure,
    /// An outage of the given duration on the named node, or on the called node if the name is `None`.
    Outage(Outage, Option<String>, Duration),
    EtcdAlarm,
}

#[derive(Clone, Debug)]
pub struct ScheduledFault {
    pub call: CallKind,
    /// The number of calls of this kind to skip before the fault is injected.
    pub skip_count: u32,
    pub fault: Fault,
}

#[derive(Clone, Default)]
pub struct Faults {
    pub scheduled: Vec<ScheduledFault>,
    pub is_killed: bool,
    pub is_uplink_slow: bool,
    /// The permanent fault of each node's relay.
    pub relay_faults: BTreeMap<String, RelayFault>,
    /// Makes the next write of a Service time out, and leaves its cluster IP allocated for this long.
    pub next_address_leak: Option<Duration>,
    pub address_leaked_until: Duration,
    /// Writes of admission policies time out until this time.
    pub api_overloaded_until: Duration,
    /// The time of the last injected outage or etcd alarm.
    pub last_disruption_time: Option<Duration>,
}

#[derive(PartialEq)]
pub enum Delivery {
    Delivered,
    RequestLost,
    ReplyLost,
    Rejected,
}

pub fn create_script_error(node: &str) -> Error {
    Error::new(format!("a command failed on {node}"), "correct the cause")
}

pub fn create_connection_error(node: &str) -> Error {
    Error::new(format!("the connection to {node} failed"), "try again")
        .with_kind(ErrorKind::Unreachable)
        .into_transient()
}

impl World {
    /// Counts a call to `node`, and injects the faults that are due.
    pub fn inject_faults(&mut self, call: CallKind, node: &str) -> Delivery {
        let mut delivery = Delivery::Delivered;
        for mut scheduled in std::mem::take(&mut self.faults.scheduled) {
            if scheduled.call != call || scheduled.skip_count > 0 {
                scheduled.skip_count -= u32::from(scheduled.call == call);
                self.faults.scheduled.push(scheduled);
                continue;
            }
            self.log(format!("FAULT at a {call:?} call to {node}: {:?}", scheduled.fault));
            match scheduled.fault {
                Fault::Kill => {
                    self.faults.is_killed = true;
                    self.state_changed.notify_waiters();
                }
                Fault::DroppedRequests(count) => {
                    delivery = Delivery::RequestLost;
                    if count > 1 {
                        let fault = Fault::DroppedRequests(count - 1);
                        self.faults.scheduled.push(ScheduledFault { fault, ..scheduled });
                    }
                }
                Fault::LostReply => delivery = Delivery::ReplyLost,
                Fault::Failure => delivery = Delivery::Rejected,
                Fault::Outage(outage, target, duration) => {
                    self.begin_outage(target.as_deref().unwrap_or(node), outage, duration);
                    self.faults.last_disruption_time = Some(self.now);
                }
                Fault::EtcdAlarm => {
                    self.fill_etcd(100);
                    self.faults.last_disruption_time = Some(self.now);
                }
            }
        }
        if self.faults.is_killed || self.get_or_create_machine(node).outage.is_some() {
            Delivery::RequestLost
        } else {
            delivery
        }
    }
}
