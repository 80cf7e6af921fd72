//! Generates a cluster, a sequence of commands and their faults from a seed.

use std::collections::HashMap;

use fastrand::Rng;
use kprov::model::ErrorKind;

use crate::{
    driver::{Command, Driver},
    faults::{CallKind, Fault, ScheduledFault},
    inventory::{COMPONENT_KEYS, InventorySpec},
    services::{CRASH_FLAG, HANG_FLAG},
    world::{Outage, World, seconds},
};

const TOPOLOGIES: [&str; 7] = [
    "m1:etcd,master,worker",
    "m1:etcd,master w1:worker,ingress w2:worker,site",
    "m1:etcd,master m2:etcd,master,worker m3:etcd,master",
    "m1:etcd,master m2:etcd,master m3:etcd,master w1:worker,site",
    "e1:etcd m1:etcd,master m2:etcd,master w1:worker",
    "e1:etcd e2:etcd e3:etcd m1:master m2:master,worker",
    "m1:etcd,master w1:worker,site w2:worker,site w3:worker",
];

/// The world after a fault-free first deploy, keyed by (topology, `has_vip`). Cached because key generation
/// is slow.
pub type ClusterCache = HashMap<(&'static str, bool), World>;

struct ScenarioGenerator<'a> {
    driver: &'a mut Driver,
    rng: Rng,
    /// The node of a `remove` that has not succeeded yet.
    unfinished_removal: Option<String>,
    /// Whether the last deploy of the whole inventory succeeded, with no fault injected since.
    is_converged: bool,
}

pub async fn run_scenario(driver: &mut Driver, seed: u64, clusters: &mut ClusterCache) {
    let mut rng = Rng::with_seed(seed);
    let (topology, has_vip) = (rng.choice(TOPOLOGIES).unwrap(), rng.bool());
    driver.spec = InventorySpec { batch_size: rng.usize(1..=2), has_vip, ..InventorySpec::new(topology) };
    let mut generator = ScenarioGenerator { driver, rng, unfinished_removal: None, is_converged: false };
    if generator.rng.u8(..8) == 0 {
        generator.run_with_random_faults(Command::Deploy).await;
        generator.recover_cluster().await;
    } else if let Some(world) = clusters.get(&(topology, has_vip)) {
        tokio::time::sleep(world.now).await;
        *generator.driver.world.lock() = world.clone();
        generator.is_converged = true;
    } else {
        generator.recover_cluster().await;
        clusters.insert((topology, has_vip), generator.driver.world.lock().clone());
    }
    for _ in 0..generator.rng.usize(2..=4) {
        if !generator.driver.world.lock().violations.is_empty() {
            return;
        }
        generator.run_random_step().await;
        tokio::time::sleep(seconds(generator.rng.choice([1, 5, 60]).unwrap())).await;
    }
    generator.driver.get_status().await;
    generator.clear_faults().await;
    generator.driver.expect_convergence().await;
}

impl ScenarioGenerator<'_> {
    fn choose_node(&mut self) -> String {
        self.rng.choice(self.driver.spec.nodes.keys()).unwrap().clone()
    }

    fn generate_fault(&mut self) -> ScheduledFault {
        let call_kinds = [
            (CallKind::Write, 30),
            (CallKind::Step, 20),
            (CallKind::Step, 150),
            (CallKind::Restart, 1),
            (CallKind::Restart, 4),
            (CallKind::Read, 120),
        ];
        let (mut call, mut max_skip_count) = self.rng.choice(call_kinds).unwrap();
        let outage = self
            .rng
            .choice([Outage::PowerLoss, Outage::PowerLoss, Outage::Partition, Outage::SshPartition])
            .unwrap();
        let duration = seconds(self.rng.choice([3, 20, 100, 100_000]).unwrap());
        let fault = match self.rng.u8(..12) {
            0..3 => Fault::Kill,
            3..5 => Fault::LostReply,
            5..8 => {
                let probes = [
                    (CallKind::EtcdHealth, 1),
                    (CallKind::EtcdHealth, 20),
                    (CallKind::ApiHealth, 1),
                    (CallKind::ApiHealth, 12),
                    (CallKind::MemberList, 1),
                    (CallKind::Reboot, 2),
                    (call, max_skip_count),
                ];
                (call, max_skip_count) = self.rng.choice(probes).unwrap();
                Fault::DroppedRequests(self.rng.choice([1, 3, 15]).unwrap())
            }
            8..10 => Fault::Outage(outage, Some(self.choose_node()), duration),
            10 => Fault::Outage(outage, None, duration),
            _ => Fault::EtcdAlarm,
        };
        ScheduledFault { call, skip_count: self.rng.u32(..max_skip_count), fault }
    }

    /// Returns whether the command succeeded.
    async fn run_with_random_faults(&mut self, command: Command) -> bool {
        let faults = (0..self.rng.usize(..=2)).map(|_| self.generate_fault()).collect();
        self.run_with_scheduled_faults(command, faults).await
    }

    async fn run_with_fault(&mut self, command: Command, call: CallKind, fault: Fault) -> bool {
        self.run_with_scheduled_faults(command, vec![ScheduledFault { call, skip_count: 0, fault }]).await
    }

    async fn run_with_scheduled_faults(&mut self, command: Command, faults: Vec<ScheduledFault>) -> bool {
        let report = self.driver.run_with_faults(&self.driver.spec.clone(), command, faults).await;
        self.is_converged = false;
        report.is_some_and(|report| report.error.is_none())
    }

    /// Runs a random kind of deploy. If that fails, retries immediately with probability 1/2.
    async fn deploy_with_faults(&mut self) {
        let commands = [
            Command::Deploy,
            Command::Deploy,
            Command::Deploy,
            Command::Deploy,
            Command::DeployUnconfirmed,
            Command::DeployUnattended,
        ];
        let command = self.rng.choice(commands).unwrap();
        if !self.run_with_random_faults(command).await && self.rng.bool() {
            self.run_with_random_faults(Command::Deploy).await;
        }
    }

    async fn run_random_step(&mut self) {
        match self.rng.u8(..17) {
            0..5 => {
                let flag = self.rng.choice([CRASH_FLAG, CRASH_FLAG, HANG_FLAG, "sim-a", "sim-b"]).unwrap();
                let components = if self.rng.bool() { &COMPONENT_KEYS[..2] } else { &COMPONENT_KEYS };
                self.driver.spec.flags.retain(|_, flag| ![CRASH_FLAG, HANG_FLAG].contains(&flag.as_str()));
                self.driver.spec.flags.insert(self.rng.choice(components).unwrap(), flag.into());
                if self.rng.u8(..3) == 0 {
                    self.run_with_fault(Command::Deploy, CallKind::Restart, Fault::Kill).await;
                }
                self.deploy_with_faults().await;
            }
            5..7 => self.add_nodes().await,
            7 if self.unfinished_removal.is_none() => {
                self.driver.spec.release = 1;
                self.deploy_with_faults().await;
            }
            8..10 => self.remove_node().await,
            10 => {
                let nodes = [self.choose_node(), self.choose_node()];
                self.run_with_random_faults(Command::Reboot(nodes.into())).await;
            }
            11 => _ = self.run_with_random_faults(Command::Renew).await,
            12 => self.restore_backup().await,
            13 => self.deploy_stale_inventory().await,
            14 => {
                self.driver.world.lock().fill_etcd(self.rng.choice([85, 100]).unwrap());
                let command = self.rng.choice([Command::Defragment, Command::DeployUnattended]).unwrap();
                self.run_with_random_faults(command).await;
            }
            _ => self.inject_node_fault().await,
        }
    }

    async fn add_nodes(&mut self) {
        let (prefix, roles, count) =
            self.rng.choice([("w", "worker", 1), ("m", "etcd master", 2), ("m", "master", 1)]).unwrap();
        for _ in 0..count {
            let world = self.driver.world.lock();
            let is_unused = |name: &String| {
                !world.machines.contains_key(name) && !self.driver.spec.nodes.contains_key(name)
            };
            let name = (1..6).map(|number| format!("{prefix}{number}")).find(is_unused);
            self.driver.spec.nodes.extend(name.map(|name| (name, roles.into())));
        }
        self.deploy_with_faults().await;
    }

    async fn remove_node(&mut self) {
        self.recover_cluster().await;
        let (name, mut remaining_spec) = (self.choose_node(), self.driver.spec.clone());
        remaining_spec.nodes.remove(&name);
        if ["etcd", "master"].iter().any(|role| remaining_spec.count_nodes_with_role(role) == 0) {
            return;
        }
        if self.rng.u8(..3) == 0 {
            self.driver.world.lock().begin_outage(&name, Outage::PowerLoss, seconds(100_000));
            tokio::time::sleep(seconds(60)).await;
        }
        let command = Command::Remove(name.clone());
        let is_removed = match self.rng.u8(..5) {
            0 => self.run_with_fault(command, CallKind::MemberList, Fault::DroppedRequests(3)).await,
            _ => self.run_with_random_faults(command).await,
        };
        if is_removed {
            self.driver.spec = remaining_spec;
        } else {
            self.unfinished_removal = Some(name);
        }
    }

    async fn restore_backup(&mut self) {
        self.recover_cluster().await;
        if !self.is_converged {
            return;
        }
        if self.rng.u8(..3) == 0 {
            self.driver.world.lock().fill_etcd(100);
        }
        let command = Command::Restore(self.driver.save_backup());
        for _ in 0..self.rng.u8(..3) {
            let name = self.choose_node();
            self.driver.world.lock().reinstall(&name);
        }
        if !self.run_with_random_faults(command.clone()).await {
            self.driver.end_outages().await;
            self.driver.expect_success(command).await;
        }
    }

    async fn deploy_stale_inventory(&mut self) {
        let mut stale_spec = self.driver.spec.clone();
        stale_spec.nodes.retain(|_, _| self.rng.bool());
        // An inventory of only blank machines describes a new cluster.
        let has_cluster_record = |name: &String| {
            self.driver
                .world
                .lock()
                .get_or_create_machine(name)
                .files
                .contains_key("/var/lib/kprov/cluster.json")
        };
        if stale_spec.count_nodes_with_role("etcd") > 0 && stale_spec.nodes.keys().any(has_cluster_record) {
            let faults = (0..self.rng.usize(..=1)).map(|_| self.generate_fault()).collect();
            self.driver.run_with_faults(&stale_spec, Command::Deploy, faults).await;
            self.is_converged = false;
        }
    }

    /// Truncates a record, stops a unit or, if the cluster has enough replicas, reinstalls the machine.
    async fn inject_node_fault(&mut self) {
        self.recover_cluster().await;
        let name = self.choose_node();
        let is_reinstalled = self.rng.u8(..3) == 0
            && self.driver.spec.count_nodes_with_role("master") >= 2
            && self.driver.spec.count_nodes_with_role("etcd") >= 3;
        {
            let mut world = self.driver.world.lock();
            let machine = world.get_or_create_machine(&name);
            let records: Vec<_> = machine
                .files
                .keys()
                .filter(|path| path.starts_with("/var/lib/kprov/") && path.ends_with(".json"))
                .cloned()
                .collect();
            let (record, unit) = (self.rng.choice(records), self.rng.choice(machine.units.keys()).cloned());
            match (record, unit) {
                _ if is_reinstalled => world.reinstall(&name),
                (Some(record), _) if self.rng.bool() => {
                    machine.write_file(&record, "{\"form");
                    world.log(format!("{name}: {record} is truncated"));
                }
                (_, Some(unit)) => {
                    machine.units.get_mut(&unit).unwrap().stop();
                    world.log(format!("{name}: {unit} is stopped manually"));
                }
                _ => {}
            }
        }
        self.is_converged = false;
        // A single master's cluster record can be rebuilt only from an unchanged inventory, so recover now.
        if self.driver.spec.count_nodes_with_role("master") == 1 && name.starts_with('m') {
            self.recover_cluster().await;
        }
    }

    async fn recover_cluster(&mut self) {
        if !self.is_converged && self.driver.world.lock().violations.is_empty() {
            self.clear_faults().await;
            self.is_converged = self.driver.expect_success(Command::Deploy).await;
        }
    }

    /// Ends the outages, reverts faulty flags, and follows kprov's hints. An unfinished removal must succeed.
    async fn clear_faults(&mut self) {
        self.driver.end_outages().await;
        self.driver.spec.flags.retain(|_, flag| ![CRASH_FLAG, HANG_FLAG].contains(&flag.as_str()));
        if self.driver.world.lock().etcd_clusters.iter().any(|cluster| cluster.has_alarm) {
            self.driver.spec.quota_mib *= 2;
        }
        if self.driver.spec.release > 0
            && self.driver.get_plan().await.is_err_and(|error| error.kind == ErrorKind::EtcdUnavailable)
        {
            let previous_spec = InventorySpec { release: 0, ..self.driver.spec.clone() };
            self.driver.run_with_faults(&previous_spec, Command::Deploy, Vec::new()).await;
        }
        if let Some(name) = self.unfinished_removal.take() {
            // This deploy fails for a node that is already marked as removed, but still repairs the others.
            self.driver.run(Command::Deploy).await;
            if self.driver.expect_success(Command::Remove(name.clone())).await {
                self.driver.spec.nodes.remove(&name);
            }
        }
    }
}
