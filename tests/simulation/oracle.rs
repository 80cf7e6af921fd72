//! The invariants, checked against the simulated world alone. Nothing here uses kprov's planner.

use std::{collections::BTreeSet, time::Duration};

use kprov::{model::RowKey, remote::Operation};

use crate::{
    node::APP_UNIT,
    relay::Transfer,
    services::{API_SERVER, Behavior, CONTAINERD, ETCD, KUBE_PROXY, KUBELET},
    world::{World, seconds},
};

/// The time between a safety check and the stop that it allows. kprov cannot detect a fault in this window.
const RACE_WINDOW: Duration = seconds(2);

/// The oracle's state for the current run.
#[derive(Clone, Default)]
pub struct RunRecord {
    pub start_time: Duration,
    pub batch_size: usize,
    /// The ids of the tasks that the operator has confirmed.
    pub confirmed_task_ids: BTreeSet<String>,
    /// Whether the command is a restore, which is confirmed by the cluster name instead of per task.
    pub is_restore: bool,
    /// Whether the command is a rotation, whose one confirmation covers its later phases.
    pub is_rotation: bool,

    pub removed_nodes: BTreeSet<String>,
    pub probed_nodes: BTreeSet<String>,
    pub is_rolling_back: bool,
    /// Whether the run's backup is pinned. `None` if the run has created no backup.
    pub is_backup_pinned: Option<bool>,
    /// The nodes on which the run has restarted a working service with a faulty flag.
    pub broken_nodes: BTreeSet<String>,
    pub transfers: Vec<Transfer>,
    /// The highest number of transfers that one relay has had in progress.
    pub max_open_grants: usize,
}

fn get_part_name(unit: &str) -> &str {
    match unit {
        "kprov-vip.service" => "vip",
        "kprov-ingress-vip.service" => "ingress-vip",
        APP_UNIT => "site.app",
        _ => unit.trim_end_matches(".service"),
    }
}

fn get_record_path(unit: &str) -> String {
    format!("/var/lib/kprov/parts/{}.json", get_part_name(unit))
}

impl World {
    pub fn report_violation(&mut self, text: String) {
        self.log(format!("VIOLATION: {text}"));
        self.violations.push(text);
    }

    /// Checks the invariants for `operation`, before it takes effect on the node `name`.
    pub fn check_operation(&mut self, name: &str, operation: &Operation) {
        match operation {
            Operation::DisableUnit(unit) if self.machines[name].runs_static_pod(unit) => {}
            Operation::RestartUnit { unit, .. } | Operation::DisableUnit(unit) => {
                self.check_confirmed(name, unit, get_part_name(unit));
                self.check_server_stop(name, unit);
                self.check_bad_setting_spread(name, unit);
                self.check_backup_precedes_upgrade(name, unit);
            }
            Operation::Reboot { .. } | Operation::Wipe { .. } => {
                let task = if matches!(operation, Operation::Wipe { .. }) { "wipe" } else { "reboot" };
                for unit in [ETCD, API_SERVER, KUBELET] {
                    self.check_confirmed(name, unit, task);
                    self.check_server_stop(name, unit);
                }
                if task == "wipe" && self.find_member(name).is_some_and(|(_, member)| !member.is_learner) {
                    self.report_violation(format!("{name} is wiped while it is an etcd voter"));
                }
            }
            Operation::WriteFiles(batch) => {
                if let Some((.., bytes)) = batch.files.iter().find(|(path, ..)| path.ends_with("haproxy.cfg"))
                {
                    self.check_balancer(name, str::from_utf8(bytes).unwrap());
                }
            }
            Operation::EndChange(part) => {
                let machine = &self.machines[name];
                let unit = machine.pending_changes.get(part).and_then(|change| change.rollback.unit.as_ref());
                if unit.is_some_and(|unit| machine.has_faulty_flag(unit)) {
                    self.report_violation(format!("a faulty flag of {part} is committed on {name}"));
                }
            }
            _ => {}
        }
    }

    /// Reports a violation if a running `unit` is stopped without a confirmation of `task`. A unit that this
    /// run started for the first time is exempt, because nothing uses it yet. A drain's confirmation covers the move of
    /// the ingress's VIP.
    pub fn check_confirmed(&mut self, name: &str, unit: &str, task: &str) {
        let machine = &self.machines[name];
        let Some(process) = machine.get_process(unit).filter(|process| process.behavior != Behavior::Crashes)
        else {
            return;
        };
        let is_empty_member = unit == ETCD && machine.etcd_data.is_none();
        let is_first_start =
            process.started_at >= self.run.start_time && !machine.files.contains_key(&get_record_path(unit));
        let is_confirmed = self.run.is_restore
            || self.run.is_rotation && !self.run.confirmed_task_ids.is_empty()
            || self.run.confirmed_task_ids.contains(&format!("{name}/{task}"));
        let is_confirmed = is_confirmed
            || unit == crate::services::INGRESS_VIP_UNIT
                && self.run.confirmed_task_ids.contains(&format!("{name}/drain"));
        let has_just_booted = self.now < process.started_at + RACE_WINDOW;
        if !(is_confirmed || is_first_start || is_empty_member || has_just_booted || self.run.is_rolling_back)
        {
            self.report_violation(format!("{unit} on {name} is stopped without a confirmation"));
        }
    }

    /// Whether an outage is allowed: during a restore, or within [`RACE_WINDOW`] of an injected fault.
    fn is_outage_exempt(&self) -> bool {
        self.run.is_restore
            || self.faults.last_disruption_time.is_some_and(|time| self.now < time + RACE_WINDOW)
    }

    /// Reports a violation if stopping `unit` loses the etcd quorum or the last API server. The outage is
    /// allowed only if the cluster has too few replicas, and the run is confirmed or rolling back.
    pub fn check_server_stop(&mut self, name: &str, unit: &str) {
        let may_be_unavoidable = !self.run.confirmed_task_ids.is_empty() || self.run.is_rolling_back;
        if self.is_outage_exempt() {
            return;
        }
        if let Some((cluster, _)) = self.find_member(name).filter(|_| unit == ETCD) {
            let is_small = self.etcd_clusters[cluster].list_voters().count() < 3;
            if self.has_quorum(cluster, None)
                && !self.has_quorum(cluster, Some(name))
                && !(is_small && may_be_unavoidable)
            {
                self.report_violation(format!("stopping etcd on {name} loses the quorum"));
            }
        }
        if unit == API_SERVER
            && self.list_serving_masters() == [name]
            && !(self.list_joined_masters().len().max(self.count_kubeadm_masters()) < 2 && may_be_unavoidable)
        {
            self.report_violation(format!("the last API server, on {name}, is stopped"));
        }
    }

    pub fn check_quorum_remains(&mut self, cluster: usize, change: &str) {
        if !self.has_quorum(cluster, None) && !self.is_outage_exempt() {
            self.report_violation(format!("{change} loses the quorum"));
        }
    }

    /// Counts the masters that kubeadm installed, whoever runs them now.
    fn count_kubeadm_masters(&self) -> usize {
        let manifest = kprov::resource::adoption::get_manifest_path("kube-apiserver");
        self.machines
            .values()
            .filter(|machine| machine.files.contains_key(&manifest) || machine.claims.contains_key(&manifest))
            .count()
    }

    /// The masters that have a committed API server and a registered kubelet, and were not passed to `remove`.
    fn list_joined_masters(&self) -> Vec<&String> {
        let is_joined = |name: &&String| {
            [API_SERVER, KUBELET]
                .iter()
                .all(|unit| self.machines[*name].files.contains_key(&get_record_path(unit)))
        };
        self.machines
            .keys()
            .filter(is_joined)
            .filter(|name| !self.run.removed_nodes.contains(*name))
            .collect()
    }

    fn check_balancer(&mut self, name: &str, configuration: &str) {
        let old_configuration = self.machines[name].read_file("/etc/kprov/balancer/haproxy.cfg");
        let is_dropped = |master: &&String| {
            old_configuration.contains(&format!("server {master} "))
                && !configuration.contains(&format!("server {master} "))
        };
        if let Some(master) =
            self.list_joined_masters().into_iter().find(is_dropped).filter(|_| !self.run.is_restore)
        {
            self.report_violation(format!("the balancer of {name} drops {master}, which was not removed"));
        }
    }

    /// Reports a violation if a faulty flag reaches more than one batch. Counts the nodes that this run broke,
    /// and the probed nodes that have an uncommitted faulty flag from an earlier run.
    fn check_bad_setting_spread(&mut self, name: &str, unit: &str) {
        let machine = &self.machines[name];
        if !machine.has_faulty_flag(unit)
            || machine.get_process(unit).is_none_or(|process| process.behavior != Behavior::Works)
        {
            return;
        }
        self.run.broken_nodes.insert(name.into());
        let is_pending = |other: &&String| {
            let machine = &self.machines[*other];
            machine.has_faulty_flag(unit)
                && machine.pending_changes.contains_key(get_part_name(unit))
                && !self.run.removed_nodes.contains(*other)
        };
        let affected_nodes: BTreeSet<_> =
            self.run.probed_nodes.iter().filter(is_pending).chain(&self.run.broken_nodes).cloned().collect();
        let limit =
            if affected_nodes.iter().all(|node| node.starts_with('w')) { self.run.batch_size } else { 1 };
        if affected_nodes.len() > limit {
            self.report_violation(format!(
                "a faulty flag of {unit} reaches {affected_nodes:?}, more than one batch"
            ));
        }
    }

    fn check_backup_precedes_upgrade(&mut self, name: &str, unit: &str) {
        let machine = &self.machines[name];
        let record = machine.read_file(&get_record_path(unit));
        let is_upgrade = record.ends_with("}\n")
            && !machine.read_version(unit).is_empty()
            && !record.contains(&format!("\"version\":\"{}\"", machine.read_version(unit)))
            && !machine.started_versions.contains(&(unit.into(), machine.read_version(unit).into()));
        if [ETCD, API_SERVER].contains(&unit)
            && is_upgrade
            && self.run.is_backup_pinned.is_none()
            && !self.run.is_rolling_back
            && !self.run.is_restore
        {
            self.report_violation(format!("{unit} on {name} is upgraded before a backup"));
        }
    }

    /// Reports a violation if the role of `row` does not work. kprov reported the row as `reported_status`.
    pub fn check_reported_status(&mut self, row: &RowKey, reported_status: &str) {
        let Some(name) = row.node.as_ref().map(|node| node.as_str()) else { return };
        let is_node_working =
            || [CONTAINERD, KUBELET, KUBE_PROXY].iter().all(|unit| self.is_working(name, unit));
        let is_role_working = match row.role.as_str() {
            "etcd" => {
                self.is_etcd_serving(name)
                    && self
                        .find_member(name)
                        .is_some_and(|(cluster, _)| !self.etcd_clusters[cluster].has_alarm)
            }
            "master" => self.find_backing_etcd_cluster(name).is_some() && is_node_working(),
            "worker" | "ingress" => {
                is_node_working() && self.can_reach_api(name, &self.list_serving_masters())
            }
            "site" => {
                self.machines[name].read_unit_file(APP_UNIT).is_empty() || self.is_working(name, APP_UNIT)
            }
            _ => true,
        };
        if !is_role_working {
            self.report_violation(format!("{row} is reported as {reported_status}, but does not work"));
        }
    }
}
