//! The effect of each node operation on a simulated machine.

use kprov::{
    model::{Error, Result},
    remote::{FileBatch, Operation, Rollback, get_applied_marker_path},
    resource::{adoption::ADOPTION_PATH, record},
};

use crate::{
    etcd::EtcdData,
    faults::CallKind,
    world::{File, Machine, Outage, PendingChange, World, seconds},
};

fn get_rollback_marker_path(part: &str) -> String {
    format!("/run/kprov/{part}.rolled-back")
}

impl Machine {
    fn save_generation(&mut self, part: &str, paths: &[String]) {
        let files = paths.iter().filter_map(|path| Some((path.clone(), self.files.get(path)?.clone())));
        self.generations.insert(part.into(), files.collect());
    }

    fn write_batch(&mut self, batch: &FileBatch) {
        for (path, mode, bytes) in &batch.files {
            self.files.insert(path.clone(), File::new(str::from_utf8(bytes).unwrap(), *mode));
        }
        for (path, target) in &batch.links {
            self.files
                .insert(path.clone(), File { link_target: Some(target.clone()), ..File::new("", 0o777) });
        }
    }

    pub fn claim_paths(&mut self, paths: &[String]) {
        for path in paths {
            self.claims.entry(path.clone()).or_insert_with(|| self.files.get(path).cloned());
        }
    }

    fn release_paths(&mut self, paths: &[String]) {
        for (path, original) in paths.iter().filter_map(|path| self.claims.remove_entry(path)) {
            self.files.remove(&path);
            self.files.extend(original.map(|file| (path, file)));
        }
    }

    fn release_node(&mut self, timers: &[String]) {
        self.release_paths(&self.claims.keys().cloned().collect::<Vec<_>>());
        self.files.retain(|path, _| !path.starts_with("/var/lib/kprov/") && !path.starts_with("/opt/kprov/"));
        self.units.retain(|unit, _| !unit.starts_with("kprov-"));
        timers.iter().for_each(|timer| self.units.entry(timer.clone()).or_default().is_enabled = true);
        (self.pending_changes, self.generations) = Default::default();
    }

    fn end_change(&mut self, part: &str) {
        self.pending_changes.remove(part);
        self.files.remove(&record::get_pending_path(part));
    }
}

impl World {
    /// Applies `operation` on the node `name`. Returns its call kind if a fault can be injected after it.
    pub fn apply_operation(
        &mut self,
        name: &str,
        operation: &Operation,
        input: &[u8],
    ) -> Result<Option<CallKind>> {
        self.check_operation(name, operation);
        let (now, is_uplink_slow) = (self.now, self.faults.is_uplink_slow);
        let machine = self.get_or_create_machine(name);
        match operation {
            Operation::MarkRestoringIfNoRecord if !machine.files.contains_key(record::NODE_PATH) => {
                machine.write_file(record::RESTORING_PATH, "")
            }
            Operation::WriteRecord { path, text } => {
                machine.write_file(path, text.expose());
                return Ok(Some(CallKind::Step));
            }
            Operation::ClaimPaths(paths) | Operation::TakeOverPaths(paths) => machine.claim_paths(paths),
            Operation::ReleasePaths(paths) => {
                machine.release_paths(paths);
                self.start_static_pods(name);
                return Ok(self.machines[name].files.contains_key(ADOPTION_PATH).then_some(CallKind::Step));
            }
            Operation::RetirePredecessor { unit, predecessor } => {
                self.retire_predecessor(name, unit, predecessor);
                return Ok(Some(CallKind::Step));
            }
            Operation::ReleaseNode { timers } => machine.release_node(timers),
            Operation::Remove(paths) => {
                for path in paths {
                    let directory = format!("{path}/");
                    machine.files.retain(|other, _| other != path && !other.starts_with(&directory));
                }
            }
            Operation::MarkApplied { name, run_id: run } => {
                machine.write_file(&get_applied_marker_path(name), run)
            }
            Operation::InstallPackages(packages) => {
                machine.satisfied_commands.extend(packages.iter().map(|package| package.command.clone()))
            }
            Operation::LoadModule(module) => machine.write_file(&module.creates, ""),
            Operation::SetSysctl { key, value } => _ = machine.sysctls.insert(key.clone(), value.clone()),
            Operation::CreateDirectory { path, mode } => {
                _ = machine.files.insert(format!("{path}/"), File::new("", *mode))
            }
            Operation::WriteFiles(batch) => {
                machine.write_batch(batch);
                return Ok(Some(CallKind::Step));
            }
            Operation::ImportImages(images) => {
                machine.images.extend(images.iter().filter_map(|artifact| artifact.image.clone()))
            }
            Operation::RunGuardedCommand(command) => {
                _ = machine.satisfied_commands.insert(command.unless.clone())
            }
            Operation::EnableUnit { unit, .. } => {
                machine.units.entry(unit.clone()).or_default().is_enabled = true
            }
            Operation::DisableUnit(unit) if machine.runs_static_pod(unit) => {}
            Operation::DisableUnit(unit) => {
                machine.units.remove(unit);
                return Ok(machine.files.contains_key(ADOPTION_PATH).then_some(CallKind::Step));
            }
            Operation::StartUnit(unit) if machine.get_process(unit).is_some() => {}
            Operation::StartUnit(unit) | Operation::RestartUnit { unit, .. } => {
                let was_running = machine.get_process(unit).is_some();
                self.log(format!("{name}: {} {unit}", if was_running { "restart" } else { "start" }));
                self.check_no_predecessor(name, unit);
                self.start_unit(name, unit);
                return Ok(Some(if was_running { CallKind::Restart } else { CallKind::Step }));
            }
            Operation::BeginChange(rollback) => {
                let Rollback { part, restored_paths, .. } = rollback;
                if !machine.generations.contains_key(part) {
                    machine.save_generation(part, restored_paths);
                }
                machine.end_change(part);
                machine.files.remove(&get_rollback_marker_path(part));
                machine.pending_changes.insert(
                    part.clone(),
                    PendingChange { rollback: rollback.clone(), watchdog_started_at: Some(now) },
                );
                return Ok(Some(CallKind::Step));
            }
            Operation::RollBack(part) => self.roll_back(name, part),
            Operation::RequireNotRolledBack(part)
                if machine.files.contains_key(&get_rollback_marker_path(part)) =>
            {
                return Err(Error::new(format!("the node rolled {part} back"), "deploy again"));
            }
            Operation::EndChange(part) => machine.end_change(part),
            Operation::SaveGeneration { part, paths } => machine.save_generation(part, paths),
            Operation::RemoveGeneration(part) => _ = machine.generations.remove(part),
            Operation::ReceiveFiles { artifact, files, source } => {
                self.receive_files(name, artifact, files, source, input)?
            }
            Operation::DiscardInput { .. } if is_uplink_slow => {
                return Err(Error::new("the input did not end in time", "use a faster link"));
            }
            Operation::StoreBackup { is_pinned, .. } => self.store_backup(name, *is_pinned)?,
            Operation::Reboot { .. } => self.begin_outage(name, Outage::PowerLoss, seconds(15)),
            Operation::UnpackSnapshot { token, members, .. } => {
                let snapshot = self.snapshots[usize::from(input[0])].clone();
                let index = self.find_or_create_cluster(token, members, snapshot);
                let cluster = &self.etcd_clusters[index];
                let id = cluster.members.iter().find(|member| member.node == name).unwrap().id;
                let data = EtcdData { cluster: index, id, size_bytes: cluster.get_in_use_bytes() };
                self.get_or_create_machine(name).unpacked_etcd_data = Some(data);
            }
            Operation::HaltForRestore { units } => {
                machine.write_file(record::RESTORING_PATH, "");
                machine.pending_changes.values_mut().for_each(|change| change.watchdog_started_at = None);
                machine
                    .units
                    .iter_mut()
                    .filter(|(unit, _)| units.contains(unit))
                    .for_each(|(_, unit)| unit.stop());
            }
            Operation::SwapRestoredData { .. } => {
                machine.etcd_data = machine.unpacked_etcd_data.take().or(machine.etcd_data);
                machine.files.remove(record::RESTORING_PATH);
            }
            Operation::Wipe { .. } => self.reinstall(name),
            // The other operations do not affect the simulated state.
            _ => {}
        }
        Ok(None)
    }

    pub fn reinstall(&mut self, name: &str) {
        self.log(format!("{name}: wiped"));
        let machine = self.get_or_create_machine(name);
        let node_status = std::mem::take(&mut machine.node_status);
        *machine =
            Machine { boot_count: machine.boot_count, mtu: machine.mtu, node_status, ..Machine::default() };
    }

    pub fn roll_back(&mut self, name: &str, part: &str) {
        let machine = self.get_or_create_machine(name);
        let Some(rollback) = machine.pending_changes.get(part).map(|change| change.rollback.clone()) else {
            return;
        };
        self.run.is_rolling_back = true;
        rollback.deactivation.iter().for_each(|operation| _ = self.apply_operation(name, operation, &[]));
        let machine = self.get_or_create_machine(name);
        machine.claim_paths(&rollback.restored_paths);
        // Like `restore_generation` on a node, skip what is not saved: an interrupted commit may have deleted it.
        let restored = machine
            .generations
            .get(part)
            .into_iter()
            .flatten()
            .filter(|(path, _)| rollback.restored_paths.contains(path));
        machine.files.extend(restored.map(|(path, file)| (path.clone(), file.clone())));
        machine.release_paths(&rollback.added_paths);
        machine.write_file(&get_rollback_marker_path(part), "");
        machine.end_change(part);
        self.log(format!("{name}: roll back {part}"));
        rollback.activation.iter().for_each(|operation| _ = self.apply_operation(name, operation, &[]));
        self.start_static_pods(name);
        self.run.is_rolling_back = false;
    }

    /// Records a backup. A snapshot needs one running member, but no quorum.
    fn store_backup(&mut self, name: &str, is_pinned: bool) -> Result<()> {
        if !self.machines.keys().any(|member| self.is_working(member, crate::services::ETCD)) {
            return Err(Error::new("no etcd member is running", "start an etcd member"));
        }
        self.log(format!("{name}: backup"));
        self.run.is_backup_pinned = Some(is_pinned);
        Ok(())
    }
}
