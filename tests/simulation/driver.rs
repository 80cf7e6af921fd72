//! Runs kprov's commands against the simulated world, and checks their reports with the oracle.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use kprov::{
    commands::SecretPrompter,
    commands::{Operator, Session, adopt, deploy, etcd, inspect, reboot, remove, restore, rotate},
    health::{HealthState, cluster::ClusterHealth},
    model::{Error, ErrorKind, Secret},
    plan::{RotationRequest, SavedPlan},
    report::{Event, JournalEntry, Outcome, Report, Status},
    state::MemberId,
};
use sha2::{Digest as _, Sha256};

use crate::{
    faults::ScheduledFault,
    inventory::{InventorySpec, RELEASES},
    node::SimulatedNode,
    oracle::RunRecord,
    world::{SharedWorld, seconds},
};

/// The longest time that a run may go without emitting an event.
const MAX_EVENT_GAP: Duration = seconds(30);

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Deploy,
    /// A non-interactive deploy without `--yes`.
    DeployUnconfirmed,
    /// An unattended deploy, as the agent runs it.
    DeployUnattended,
    Renew,
    Remove(String),
    Reboot(BTreeSet<String>),
    Restore(PathBuf),
    Rotate(RotationRequest),
    Defragment,
    RemoveMember(MemberId),
    Adopt,
    UndoAdoption,
}

struct SimulatedOperator {
    world: SharedWorld,
    auto_confirm: bool,
    /// The report built from the run's events, and the time of the last event.
    report: Mutex<(Report, Duration)>,
}

impl SecretPrompter for SimulatedOperator {
    fn prompt_secret(&self, _: &str) -> Option<Secret> {
        None
    }
}

impl Operator for SimulatedOperator {
    fn confirm(&self, _: &str, items: &[String]) -> Option<bool> {
        let (mut world, task_ids) = (
            self.world.lock_without_advancing(),
            items.iter().map(|item| item.split(':').next().unwrap().to_owned()),
        );
        world.log(format!("asked to confirm {}", task_ids.clone().collect::<Vec<_>>().join(" ")));
        if !self.auto_confirm {
            return None;
        }
        world.run.confirmed_task_ids.extend(task_ids);
        Some(true)
    }

    fn on_event(&self, entry: &JournalEntry) {
        let (mut world, (report, last_event_time)) = (self.world.lock(), &mut *self.report.lock().unwrap());
        if report.seq > 0 && world.now > *last_event_time + MAX_EVENT_GAP {
            world.report_violation(format!("the run emitted no event for more than {MAX_EVENT_GAP:?}"));
        }
        *last_event_time = world.now;
        report.apply(entry);
        match &entry.event {
            Event::TaskEnded { task, outcome: Outcome::Failed { error, .. } } => {
                world.log(format!("{} failed: {}", report.tasks[*task].info.id, error.reason));
            }
            Event::NodeFailed { node, error } => world.log(format!("{node} is excluded: {}", error.reason)),
            _ => {}
        }
    }
}

pub struct Driver {
    pub world: SharedWorld,
    pub spec: InventorySpec,
    /// The nodes that were passed to `remove` and have not rejoined.
    pub removed_nodes: BTreeSet<String>,
}

/// Runs `scenario` on a new world and returns whether it passed. Prints `label` and the trace if the scenario
/// panics or violates an invariant.
pub fn run_simulation(label: &str, scenario: impl AsyncFnOnce(&mut Driver)) -> bool {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let world = runtime.block_on(async { SharedWorld::new() });
    let mut driver =
        Driver { world: world.clone(), spec: InventorySpec::default(), removed_nodes: BTreeSet::new() };
    let outcome = catch_unwind(AssertUnwindSafe(|| runtime.block_on(scenario(&mut driver))));
    std::fs::remove_dir_all(kprov::store::get_state_dir().unwrap()).ok();
    let world = world.lock_without_advancing();
    let has_passed = outcome.is_ok() && world.violations.is_empty();
    if !has_passed || std::env::var_os("KPROV_SIMULATION_SEED").is_some() {
        let summary =
            world.violations.first().map_or(if has_passed { "passed" } else { "panicked" }, String::as_str);
        println!("\n{}\n==== {label}: {summary}", world.trace.join("\n"));
    }
    has_passed
}

impl Driver {
    pub fn open_session(&self, spec: &InventorySpec, auto_confirm: bool) -> Session {
        let operator =
            Arc::new(SimulatedOperator { world: self.world.clone(), auto_confirm, report: Mutex::default() });
        let create_node = |node: &kprov::inventory::Node| {
            self.world.lock().get_or_create_machine(node.name.as_str());
            Arc::new(SimulatedNode { name: node.name.to_string(), world: self.world.clone() }) as _
        };
        Session::with_transport(
            spec.parse(),
            Path::new("/site/inventory.toml"),
            operator,
            BTreeMap::new(),
            create_node,
        )
        .unwrap()
    }

    /// Runs `command` with the current inventory and no new fault.
    pub async fn run(&mut self, command: Command) -> Report {
        self.run_with_faults(&self.spec.clone(), command, Vec::new()).await.expect("no kill was scheduled")
    }

    /// Runs `command` with the inventory `spec` and injects `faults`. Returns `None` if the run was killed.
    pub async fn run_with_faults(
        &mut self,
        spec: &InventorySpec,
        command: Command,
        faults: Vec<ScheduledFault>,
    ) -> Option<Report> {
        if let Command::Remove(name) = &command {
            self.removed_nodes.insert(name.clone());
        }
        let (state_changed, start_time) = {
            let mut world = self.world.lock();
            let nodes: Vec<_> = spec.nodes.iter().map(|(name, roles)| format!("{name}[{roles}]")).collect();
            world.log(format!(
                "---- {command:?} {} {} batch {} {:?}",
                RELEASES[spec.release].0,
                nodes.join(" "),
                spec.batch_size,
                spec.flags
            ));
            (world.faults.scheduled, world.faults.is_killed) = (faults, false);
            world.run = RunRecord {
                start_time: world.now,
                batch_size: spec.batch_size,
                is_restore: matches!(command, Command::Restore(_)),
                is_rotation: matches!(command, Command::Rotate(_)),
                removed_nodes: self.removed_nodes.clone(),
                ..RunRecord::default()
            };
            (world.state_changed.clone(), world.now)
        };
        let session = self
            .open_session(spec, !matches!(command, Command::DeployUnconfirmed | Command::DeployUnattended));
        let wait_for_kill = async {
            while !self.world.lock().faults.is_killed {
                state_changed.notified().await;
            }
        };
        let report = tokio::select! {
            biased;
            () = wait_for_kill => None,
            report = Box::pin(dispatch_command(&session, &command)) => Some(report.unwrap()),
        };
        let mut world = self.world.lock();
        (world.faults.scheduled, world.faults.is_killed) = (Vec::new(), false);
        if let Some(name) = world.relays.keys().next().cloned() {
            world.report_violation(format!("the relay on {name} outlives the run"));
        }
        let Some(report) = report else {
            world.log("killed");
            return None;
        };
        world.log(format!("{} {}", report.status, report.error.as_ref().map_or("", |error| &error.reason)));
        if let Some(error) = report.error.as_ref().filter(|error| {
            error.kind == ErrorKind::Internal || error.reason.contains("is part of a dependency cycle")
        }) {
            world.report_violation(format!("internal error or dependency cycle: {error}"));
        }
        // Verify reported success only for commands that converge whole nodes, and only without a recent
        // fault, which may have occurred after kprov's last health check.
        let is_deploy = !matches!(
            command,
            Command::Remove(_)
                | Command::Reboot(_)
                | Command::Defragment
                | Command::RemoveMember(_)
                | Command::UndoAdoption
        );
        if is_deploy
            && report.status == Status::Successful
            && world.faults.last_disruption_time.is_none_or(|time| time + seconds(45) < start_time)
        {
            let rows = report.rows.iter().filter(|row| !row.skipped);
            rows.for_each(|row| world.check_reported_status(&row.key, "successful"));
        }
        Some(report)
    }

    pub async fn get_plan(&self) -> Result<SavedPlan, Error> {
        Ok(deploy::preview_plan(&self.open_session(&self.spec, false), &Default::default()).await?.1)
    }

    pub async fn get_status(&self) -> ClusterHealth {
        let health = inspect::get_status(&self.open_session(&self.spec, false)).await.unwrap();
        let mut world = self.world.lock();
        world.log(format!("---- status: {}", if health.healthy { "healthy" } else { "not healthy" }));
        for row in health.items.iter().filter(|row| row.state == HealthState::Healthy) {
            world.check_reported_status(&row.key, "healthy");
        }
        health
    }

    /// Ends every outage, and waits for services to start and Node statuses to update.
    pub async fn end_outages(&self) {
        let names: Vec<_> = self.world.lock().machines.keys().cloned().collect();
        names.iter().for_each(|name| self.world.lock().end_outage(name));
        tokio::time::sleep(seconds(70)).await;
    }

    /// Runs `command` and reports a violation if it fails. Returns whether it succeeded.
    pub async fn expect_success(&mut self, command: Command) -> bool {
        let error = self.run(command.clone()).await.error;
        if let Some(error) = &error {
            self.world
                .lock()
                .report_violation(format!("without faults, {command:?} fails: {error}; {}", error.fix));
        }
        error.is_none()
    }

    /// Reports a violation unless a deploy succeeds, the next plan is empty and the status is healthy.
    pub async fn expect_convergence(&mut self) {
        if !self.expect_success(Command::Deploy).await {
            return;
        }
        let changes = self.get_plan().await.map(|saved_plan| {
            let steps = saved_plan.tasks.into_iter().filter(|step| !step.changes.is_empty());
            steps.map(|step| format!("{}: {:?}", step.id, step.changes)).collect::<Vec<_>>()
        });
        if !changes.as_ref().is_ok_and(Vec::is_empty) {
            self.world.lock().report_violation(format!("the plan after a deploy is not empty: {changes:?}"));
        }
        let health = self.get_status().await;
        if let Some(row) =
            health.items.iter().chain(&health.cluster_items).find(|row| row.state != HealthState::Healthy)
        {
            self.world
                .lock()
                .report_violation(format!("after a deploy, {} is not healthy: {:?}", row.key, row.notes));
        }
    }

    /// Writes a backup archive of the current state and returns its path. The archive's `etcd.db` holds an
    /// index into `World::snapshots`, followed by its SHA-256 digest.
    pub fn save_backup(&self) -> PathBuf {
        let mut world = self.world.lock();
        let master = world.list_serving_masters()[0].to_owned();
        let cluster = world.etcd_clusters[world.find_backing_etcd_cluster(&master).unwrap()].clone();
        let index = [u8::try_from(world.snapshots.len()).unwrap()];
        world.snapshots.push(cluster);
        let manifest = format!(
            "{{\"format\":1,\"created\":\"2027-01-01T00:00:00Z\",\"kubernetes\":\"{}\"}}",
            RELEASES[self.spec.release].0
        );
        let machine = &world.machines[&master];
        let path = kprov::store::get_cache_dir().unwrap().join(format!("backup-{}.tar.gz", index[0]));
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(
            std::fs::File::create(&path).unwrap(),
            Default::default(),
        ));
        for (name, bytes) in [
            ("backup.json", manifest.as_bytes()),
            ("cluster.json", machine.read_file("/var/lib/kprov/cluster.json").as_bytes()),
            ("peers", machine.read_file("/etc/kprov/peers").as_bytes()),
            ("etcd.db", &[&index[..], &Sha256::digest(index)].concat()),
        ] {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, name, bytes).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap();
        path
    }
}

async fn dispatch_command(session: &Session, command: &Command) -> Result<Report, Error> {
    let parse_name = |name: &String| name.parse().unwrap();
    match command {
        Command::Deploy | Command::DeployUnconfirmed | Command::DeployUnattended | Command::Renew => {
            let options = deploy::Options {
                unattended: *command == Command::DeployUnattended,
                renew_certificates: *command == Command::Renew,
                ..Default::default()
            };
            Ok(deploy::deploy(session, &options).await?.report)
        }
        Command::Remove(name) => {
            remove::remove_nodes(session, &[parse_name(name)].into(), Default::default()).await
        }
        Command::Reboot(names) => {
            reboot::reboot_nodes(session, &names.iter().map(parse_name).collect(), None, Default::default())
                .await
        }
        Command::Restore(archive) => {
            Ok(restore::restore_cluster(session, archive, &[], Default::default()).await?.report)
        }
        Command::Rotate(request) => {
            Ok(rotate::rotate_keys(session, *request, Default::default()).await?.report)
        }
        Command::Adopt => Ok(adopt::adopt_cluster(session, adopt::Direction::Adopt).await?.report),
        Command::UndoAdoption => Ok(adopt::adopt_cluster(session, adopt::Direction::Undo).await?.report),
        Command::Defragment => etcd::defragment(session).await,
        Command::RemoveMember(id) => etcd::remove_member(session, *id).await,
    }
}
