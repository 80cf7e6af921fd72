//! systemd's units, and how each service behaves given the files that it started with.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    inventory::RELEASES,
    kubeadm::PACKAGED_UNIT,
    world::{File, Machine, World, get_node_address, seconds},
};

pub const ETCD: &str = "etcd.service";
pub const API_SERVER: &str = "kube-apiserver.service";
pub const CONTAINERD: &str = "containerd.service";
pub const INGRESS_VIP_UNIT: &str = "kprov-ingress-vip.service";
pub const KUBELET: &str = "kubelet.service";
pub const KUBE_PROXY: &str = "kube-proxy.service";

/// A flag that makes a service exit immediately.
pub const CRASH_FLAG: &str = "sim-crash";
/// A flag with which a service runs and passes a liveness probe, but processes no work.
pub const HANG_FLAG: &str = "sim-hang";

const TIME_TO_CRASH: Duration = Duration::from_millis(200);
const RESTART_DELAY: Duration = seconds(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behavior {
    Works,
    Crashes,
    Hangs,
}

#[derive(Clone)]
pub struct Process {
    pub started_at: Duration,
    pub behavior: Behavior,
    pub unit_text: String,
    /// The version of the binary. Empty if kprov did not install the binary.
    pub version: String,
    /// The files under `/etc/kubernetes` when the process started.
    pub kubernetes_files: Arc<BTreeMap<String, File>>,
}

#[derive(Clone, Default)]
pub struct Unit {
    pub is_enabled: bool,
    pub restart_count: u32,
    pub process: Option<Process>,
    pub restarts_at: Option<Duration>,
}

impl Unit {
    pub fn stop(&mut self) {
        *self = Self { is_enabled: self.is_enabled, ..Self::default() };
    }

    fn find_next_event_time(&self) -> Option<Duration> {
        let crashing = self.process.as_ref().filter(|process| process.behavior == Behavior::Crashes);
        crashing.map(|process| process.started_at + TIME_TO_CRASH).or(self.restarts_at)
    }
}

impl Machine {
    pub fn find_next_event_time(&self) -> Option<Duration> {
        let deadlines = self
            .pending_changes
            .values()
            .filter_map(|change| Some(change.watchdog_started_at? + change.rollback.deadline?));
        self.units
            .values()
            .filter_map(Unit::find_next_event_time)
            .chain(deadlines)
            .chain(self.outage.map(|(_, end)| end))
            .min()
    }

    pub fn get_process(&self, unit: &str) -> Option<&Process> {
        self.units.get(unit)?.process.as_ref()
    }

    pub fn read_unit_file(&self, unit: &str) -> &str {
        self.read_file(&format!("/etc/systemd/system/{unit}"))
    }

    /// The version that the unit's binary links to. A staged file holds its version.
    pub fn read_version(&self, unit: &str) -> &str {
        let link = self.files.get(&format!("/usr/local/bin/{}", unit.trim_end_matches(".service")));
        link.and_then(|link| link.link_target.as_ref()).map_or("", |target| self.read_file(target))
    }

    pub fn has_faulty_flag(&self, unit: &str) -> bool {
        [CRASH_FLAG, HANG_FLAG].iter().any(|flag| self.read_unit_file(unit).contains(flag))
    }
}

impl World {
    /// Starts or restarts `unit`, like `systemctl restart`.
    pub fn start_unit(&mut self, name: &str, unit: &str) {
        self.get_or_create_machine(name).units.entry(unit.into()).or_default().stop();
        self.spawn_process(name, unit);
    }

    fn spawn_process(&mut self, name: &str, unit: &str) {
        let machine = &self.machines[name];
        let (unit_text, version) = (
            machine.read_manifest(unit).unwrap_or(machine.read_unit_file(unit)).to_owned(),
            machine.read_version(unit).to_owned(),
        );
        let version = if unit_text == PACKAGED_UNIT { RELEASES[0].0.into() } else { version };
        let behavior = if unit_text.is_empty() || unit_text.contains(CRASH_FLAG) {
            Behavior::Crashes
        } else if unit_text.contains(HANG_FLAG) {
            Behavior::Hangs
        } else if unit == ETCD && !self.join_etcd(name) {
            Behavior::Crashes
        } else {
            Behavior::Works
        };
        self.get_or_create_machine(name).started_versions.insert((unit.into(), version.clone()));
        let files = self.machines[name].files.iter().filter(|(path, _)| path.starts_with("/etc/kubernetes/"));
        let kubernetes_files = Arc::new(files.map(|(path, file)| (path.clone(), file.clone())).collect());
        let process = Process { started_at: self.now, behavior, unit_text, version, kubernetes_files };
        let unit = self.get_or_create_machine(name).units.get_mut(unit).unwrap();
        (unit.process, unit.restarts_at) = (Some(process), None);
        self.check_keys();
    }

    pub fn handle_unit_events(&mut self, name: &str) {
        let now = self.now;
        let due_units = self.machines[name]
            .units
            .iter()
            .filter(|(_, unit)| unit.find_next_event_time().is_some_and(|time| time <= now));
        for unit_name in due_units.map(|(unit, _)| unit.clone()).collect::<Vec<_>>() {
            let unit = self.get_or_create_machine(name).units.get_mut(&unit_name).unwrap();
            if unit.process.take().is_some() {
                (unit.restarts_at, unit.restart_count) = (Some(now + RESTART_DELAY), unit.restart_count + 1);
            } else {
                self.spawn_process(name, &unit_name);
            }
        }
        self.run_watchdogs(name);
    }

    fn run_watchdogs(&mut self, name: &str) {
        let machine = &self.machines[name];
        let expired_changes = machine.pending_changes.iter().filter(|(_, change)| {
            let Some(elapsed) = change.watchdog_started_at.map(|start_time| self.now - start_time) else {
                return false;
            };
            let unit = change.rollback.unit.as_ref().and_then(|unit| machine.units.get(unit));
            let is_crashing = unit.is_some_and(|unit| unit.restarts_at.is_some() && unit.restart_count >= 3);
            is_crashing && elapsed >= seconds(30)
                || change.rollback.deadline.is_some_and(|deadline| elapsed >= deadline)
        });
        for part in expired_changes.map(|(part, _)| part.clone()).collect::<Vec<_>>() {
            self.log(format!("{name}: the watchdog rolls back {part}"));
            self.roll_back(name, &part);
        }
    }

    /// Whether the unit has a process that has finished starting, even if that process hangs.
    pub fn is_alive(&self, name: &str, unit: &str) -> bool {
        let startup_time = Duration::from_millis(match unit {
            API_SERVER => 3000,
            // The unit has `Type=notify`, so `systemctl start` returns only once containerd is ready.
            CONTAINERD => 0,
            _ => 700,
        });
        let process = self.machines.get(name).and_then(|machine| machine.get_process(unit));
        process.is_some_and(|process| {
            process.behavior != Behavior::Crashes && self.now >= process.started_at + startup_time
        })
    }

    pub fn is_working(&self, name: &str, unit: &str) -> bool {
        self.is_alive(name, unit)
            && self.machines[name]
                .get_process(unit)
                .is_some_and(|process| process.behavior == Behavior::Works)
    }

    /// The index of the etcd cluster that the API server on `name` uses. `None` if it is not serving.
    pub fn find_backing_etcd_cluster(&self, name: &str) -> Option<usize> {
        let process =
            self.machines.get(name)?.get_process(API_SERVER).filter(|_| self.is_working(name, API_SERVER))?;
        let is_reachable = |member: &str| {
            member == name || self.machines[name].has_network() && self.machines[member].has_network()
        };
        let mut members = self
            .machines
            .iter()
            .filter(|(member, machine)| machine.etcd_data.is_some() && is_reachable(member));
        let (_, machine) = members.find(|(member, _)| {
            self.is_etcd_serving(member)
                && process.unit_text.contains(&format!("{}:2379", get_node_address(member)))
        })?;
        Some(machine.etcd_data?.cluster)
    }

    pub fn list_serving_masters(&self) -> Vec<&str> {
        let masters = self.machines.iter().filter(|(name, machine)| {
            machine.has_network() && self.find_backing_etcd_cluster(name).is_some()
        });
        masters.map(|(name, _)| name.as_str()).collect()
    }

    /// Whether the node's load balancer forwards to one of `serving_masters`.
    pub fn can_reach_api(&self, name: &str, serving_masters: &[&str]) -> bool {
        let machine = &self.machines[name];
        let balancer = machine.read_file("/etc/kprov/balancer/haproxy.cfg");
        let uses_own_balancer =
            machine.get_process(KUBELET).is_some_and(|process| process.unit_text == PACKAGED_UNIT);
        machine.has_network()
            && serving_masters
                .iter()
                .any(|master| uses_own_balancer || balancer.contains(&format!("server {master} ")))
    }

    /// keepalived does not preempt, so the holder is the node whose instance has run longest.
    pub fn find_ingress_vip_holder(&self) -> Option<&str> {
        let candidates = self.machines.iter().filter(|(name, _)| self.is_working(name, INGRESS_VIP_UNIT));
        let holder =
            candidates.min_by_key(|(_, machine)| machine.get_process(INGRESS_VIP_UNIT).unwrap().started_at);
        holder.map(|(name, _)| name.as_str())
    }

    pub fn list_held_vips(&self, name: &str) -> Vec<std::net::Ipv4Addr> {
        let holders = [
            (crate::world::VIP, self.find_vip_holder()),
            (crate::world::INGRESS_VIP, self.find_ingress_vip_holder()),
        ];
        holders.into_iter().filter(|(_, holder)| *holder == Some(name)).map(|(address, _)| address).collect()
    }

    pub fn find_vip_holder(&self) -> Option<&str> {
        let is_removed = |name: &str| {
            let objects = &self.etcd_clusters[self.find_backing_etcd_cluster(name).unwrap()].objects;
            let record = objects.get(&("ConfigMap".into(), "kprov-removed".into()));
            record.is_some_and(|record| record["data"][name].is_string())
        };
        let mut masters = self.list_serving_masters().into_iter();
        masters.find(|name| self.is_working(name, "kprov-vip.service") && !is_removed(name))
    }
}
