//! The state of the simulated machines, and the simulated clock.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use kprov::{model::Digest, remote::Rollback};
use tokio::{sync::Notify, time::Instant};

use crate::{
    etcd::{EtcdCluster, EtcdData},
    faults::Faults,
    kube::NodeStatus,
    oracle::RunRecord,
    relay::Grants,
    services::Unit,
};

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[derive(Clone)]
pub struct File {
    pub text: Arc<str>,
    pub digest: Digest,
    pub mode: u32,
    pub link_target: Option<String>,
}

impl File {
    pub fn new(text: &str, mode: u32) -> Self {
        Self { text: text.into(), digest: Digest::compute(text), mode, link_target: None }
    }
}

#[derive(Clone)]
pub struct PendingChange {
    pub rollback: Rollback,
    /// The start time of the rollback watchdog. `None` once a reboot or a restore has stopped the watchdog.
    pub watchdog_started_at: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    PowerLoss,
    /// The machine is disconnected from kprov and from all other machines.
    Partition,
    /// The machine is disconnected from kprov only.
    SshPartition,
}

#[derive(Clone, Default)]
pub struct Machine {
    pub boot_count: u32,
    /// The current outage and its end time.
    pub outage: Option<(Outage, Duration)>,
    pub files: BTreeMap<String, File>,
    /// What each claimed path held before kprov wrote it.
    pub claims: BTreeMap<String, Option<File>>,
    /// The files that a rollback restores, by part name and path.
    pub generations: BTreeMap<String, BTreeMap<String, File>>,
    pub pending_changes: BTreeMap<String, PendingChange>,
    pub units: BTreeMap<String, Unit>,
    /// Every (unit, binary version) pair that has been started.
    pub started_versions: BTreeSet<(String, String)>,
    /// The commands of installed packages, and the `unless` checks that pass.
    pub satisfied_commands: BTreeSet<String>,
    pub images: BTreeSet<String>,
    pub sysctls: BTreeMap<String, String>,
    pub etcd_data: Option<EtcdData>,
    pub unpacked_etcd_data: Option<EtcdData>,
    pub node_status: NodeStatus,
    pub mtu: u16,
}

impl Machine {
    pub fn read_file(&self, path: &str) -> &str {
        self.files.get(path).map_or("", |file| &file.text)
    }

    pub fn write_file(&mut self, path: &str, text: &str) {
        self.files.insert(path.into(), File::new(text, 0o600));
    }

    /// Whether the machine can reach other machines.
    pub fn has_network(&self) -> bool {
        matches!(self.outage, None | Some((Outage::SshPartition, _)))
    }
}

#[derive(Clone, Default)]
pub struct World {
    pub now: Duration,
    pub machines: BTreeMap<String, Machine>,
    pub etcd_clusters: Vec<EtcdCluster>,
    /// The state of the etcd cluster at each backup.
    pub snapshots: Vec<EtcdCluster>,
    pub next_member_id: u64,
    /// The running relays, by node name.
    pub relays: BTreeMap<String, Grants>,
    /// Whether the cluster has pods and Secrets that depend on its keys.
    pub has_key_users: bool,
    pub pod_start_count: usize,
    pub faults: Faults,
    pub run: RunRecord,
    pub trace: Vec<String>,
    pub violations: Vec<String>,
    /// Notified when the run is killed or an outage begins.
    pub state_changed: Arc<Notify>,
}

pub const VIP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 10);
pub const INGRESS_VIP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 9);

/// Masters are at .11 and up, workers at .21, and etcd nodes at .31.
pub fn get_node_address(name: &str) -> Ipv4Addr {
    let tens_digit = "mwe".find(&name[..1]).unwrap() as u8 + 1;
    Ipv4Addr::new(192, 0, 2, 10 * tens_digit + name[1..].parse::<u8>().unwrap())
}

pub fn get_node_name(address: Ipv4Addr) -> String {
    let last_octet = usize::from(address.octets()[3]);
    format!("{}{}", &"mwe"[last_octet / 10 - 1..][..1], last_octet % 10)
}

impl World {
    pub fn log(&mut self, text: impl std::fmt::Display) {
        self.trace.push(format!("{:8.1}s {text}", self.now.as_secs_f64()));
    }

    pub fn format_time(&self) -> String {
        jiff::Timestamp::from_second(self.now.as_secs() as i64).unwrap().to_string()
    }

    pub fn get_or_create_machine(&mut self, name: &str) -> &mut Machine {
        self.machines.entry(name.into()).or_insert_with(|| Machine { mtu: 1500, ..Machine::default() })
    }

    pub fn begin_outage(&mut self, name: &str, outage: Outage, duration: Duration) {
        if self.get_or_create_machine(name).outage.is_some() {
            return;
        }
        self.log(format!("{name}: {outage:?} for {} s", duration.as_secs()));
        self.get_or_create_machine(name).outage = Some((outage, self.now + duration));
        if outage == Outage::PowerLoss {
            self.relays.remove(name);
            let machine = self.get_or_create_machine(name);
            machine.boot_count += 1;
            machine.units.values_mut().for_each(Unit::stop);
            machine.files.retain(|path, _| !path.starts_with("/run/"));
            machine.pending_changes.values_mut().for_each(|change| change.watchdog_started_at = None);
        }
        self.state_changed.notify_waiters();
    }

    pub fn end_outage(&mut self, name: &str) {
        let Some((outage, _)) = self.get_or_create_machine(name).outage.take() else { return };
        self.log(format!("{name}: {outage:?} ends"));
        if outage == Outage::PowerLoss {
            let enabled = self.machines[name].units.iter().filter(|(_, unit)| unit.is_enabled);
            for unit in enabled.map(|(unit, _)| unit.clone()).collect::<Vec<_>>() {
                self.start_unit(name, &unit);
            }
            self.start_static_pods(name);
        }
    }

    /// Processes timed events (crashes, restarts, watchdogs, ends of outages) in order, up to `target_time`.
    fn advance_to(&mut self, target_time: Duration) {
        loop {
            let events = self
                .machines
                .iter()
                .filter_map(|(name, machine)| Some((machine.find_next_event_time()?, name)));
            let Some((time, name)) = events.min().filter(|(time, _)| *time <= target_time) else { break };
            let name = name.clone();
            self.now = self.now.max(time);
            if self.machines[&name].outage.is_some_and(|(_, end)| end <= self.now) {
                self.end_outage(&name);
            }
            self.handle_unit_events(&name);
        }
        self.now = target_time;
    }
}

#[derive(Clone)]
pub struct SharedWorld {
    world: Arc<Mutex<World>>,
    epoch: Instant,
}

impl SharedWorld {
    pub fn new() -> Self {
        Self { world: Arc::default(), epoch: Instant::now() }
    }

    /// Locks the world and advances it to the current simulated time.
    pub fn lock(&self) -> MutexGuard<'_, World> {
        let mut world = self.lock_without_advancing();
        let now = self.epoch.elapsed();
        if now > world.now {
            world.advance_to(now);
        }
        world
    }

    /// Locks the world without reading the clock. Use this outside the runtime, where the clock is real.
    pub fn lock_without_advancing(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
