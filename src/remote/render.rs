//! Renders a batch of operations as one shell script.

use super::{
    files, get_applied_marker_path,
    operation::{Operation, Rollback, WipeScope},
    receive,
};
use crate::{
    model::{Artifact, Component},
    resource::{
        BACKUP_SCRIPT, IMAGE_ARCHIVE_FILE, STAGING_DIRECTORY, Server, VERIFIED_MTIME, adoption::Predecessor,
        get_staging_directory, record,
    },
    ssh::Script,
};

/// Returns the functions of `node.sh` and `change.sh`, followed by the commands for `operations`.
pub fn render_script(operations: &[Operation]) -> Script {
    let mut script = Script::default();
    script.append_line(include_str!("node.sh")).append_line(include_str!("change.sh"));
    if !matches!(operations, [Operation::SendDatagram(_)]) {
        script.append_line("create_state_directories");
    }
    operations.iter().for_each(|operation| _ = append_operation(&mut script, operation));
    script
}

fn append_operation<'a>(script: &'a mut Script, operation: &Operation) -> &'a mut Script {
    match operation {
        Operation::Lock(name) => script.append_command("acquire_lock", [name]),
        Operation::RequireClusterId(id) => script.append_command("require_cluster_id", [id]),
        Operation::MarkRestoringIfNoRecord => {
            script.append_line(&format!("[ -e {} ] || touch {}", record::NODE_PATH, record::RESTORING_PATH))
        }
        Operation::WriteRecord { path, text } => append_record_write(script, path, text.expose()),
        Operation::UpdateLines { path, added, deleted } => script
            .set_variable("ADDED_LINES", &added.join("\n"))
            .set_variable("DELETED_LINES", &deleted.join("\n"))
            .append_command("update_lines", [path]),
        Operation::Remove(paths) => script.append_command("rm -rf", paths),
        Operation::MarkApplied { name, run_id } => {
            script.append_file_write(&get_applied_marker_path(name), run_id.as_bytes())
        }

        Operation::InstallPackages(packages) => {
            script.append_command("install_packages", packages.iter().map(|package| &package.name))
        }
        Operation::LoadModule(module) => {
            script.append_command("load_module", [&module.name, &module.creates])
        }
        Operation::SetSysctl { key, value } => {
            script.append_file_write(&format!("/proc/sys/{}", key.replace('.', "/")), value.as_bytes())
        }
        Operation::CreateDirectory { path, mode } => {
            script.append_command(&format!("install -d -o root -g root -m {mode:o}"), [path])
        }
        Operation::ClaimPaths(paths) => script.append_command("claim_paths", paths),
        Operation::ReleasePaths(paths) => script.append_command("release_paths", paths),
        Operation::BackUpFiles { run_id, paths } => {
            script.append_command("back_up_files", [run_id].into_iter().chain(paths))
        }
        Operation::WriteFiles(batch) => files::append_batch(script, batch),
        Operation::ImportImages(images) => script
            .set_variable(
                "IMAGES",
                &images.iter().filter_map(|image| image.image.as_deref()).collect::<Vec<_>>().join(" "),
            )
            .append_command(
                "import_images",
                images.iter().map(|image| format!("{}/{IMAGE_ARCHIVE_FILE}", get_staging_directory(image))),
            ),
        Operation::RunGuardedCommand(command) => {
            script.append_command("run_guarded_command", [&command.because, &command.run, &command.unless])
        }

        Operation::EnableUnit { unit, unit_files: Some(files) } => {
            script.append_command("enable_unit_with_lazy_reload", [unit].into_iter().chain(files))
        }
        Operation::EnableUnit { unit, unit_files: None } => {
            script.append_command("systemctl -q enable", [unit])
        }
        Operation::DisableUnit(unit) => script.append_command("disable_unit", [unit]),
        Operation::ReloadSystemd => script.append_line("systemctl daemon-reload"),
        Operation::StartUnit(unit) => script.append_command("control_unit start", [unit]),
        Operation::RestartUnit { unit, checkpoints } => {
            if !checkpoints.is_empty() {
                script.append_command("systemctl stop", [unit]).append_command("rm -f", checkpoints);
            }
            script.append_command("control_unit restart", [unit])
        }
        Operation::Reload(command) => script.append_command("sh -ec", [command]),

        Operation::BeginChange(rollback) => append_begin_change(script, rollback),
        Operation::RollBack(part) => script.append_command("roll_back_change", [part]),
        Operation::RequireNotRolledBack(part) => script.append_command("require_not_rolled_back", [part]),
        Operation::EndChange(part) => script.append_command("end_change", [part]),
        Operation::SaveGeneration { part, paths } => {
            script.append_command("save_generation", [part].into_iter().chain(paths))
        }
        Operation::RemoveGeneration(part) => {
            script.append_command("rm -rf", [format!("{}/good/{part}", record::STATE_DIRECTORY)])
        }
        Operation::PruneStaged { component, retained } => {
            let prefix = format!("{STAGING_DIRECTORY}/{component}");
            script.append_command(
                "prune_staged_versions",
                [prefix].into_iter().chain(retained.iter().map(get_staging_directory)),
            )
        }

        Operation::TakeOverPaths(paths) => {
            load_adoption_functions(script).append_command("take_over_paths", paths)
        }
        Operation::RetirePredecessor { unit, predecessor } => match predecessor {
            Predecessor::StaticPod { manifest, port } => load_adoption_functions(script)
                .append_command("retire_static_pod", [unit, manifest, &port.to_string()]),
            Predecessor::Unit { drop_in_masks } => load_adoption_functions(script)
                .append_command("retire_unit", [unit].into_iter().chain(drop_in_masks)),
            Predecessor::DaemonSetPod => script,
        },
        Operation::ReleaseNode { timers } => {
            load_adoption_functions(script).append_command("release_node", timers)
        }

        Operation::Download { artifact, url } => append_download(script, artifact, url),
        Operation::PullImage { artifact, mirrors_only } => {
            let image = artifact.image.clone().unwrap_or_default();
            script.append_command(
                "pull_image",
                [
                    image,
                    artifact.digest.to_string(),
                    get_staging_directory(artifact),
                    mirrors_only.to_string(),
                ],
            )
        }
        Operation::ReceiveFiles { artifact, files, source } => receive::append_receive(
            script,
            &get_staging_directory(artifact),
            files,
            source,
            receive::STALL_INTERVAL,
        ),
        Operation::DiscardInput { timeout } => script
            .append_line(&format!("timeout {} dd of=/dev/null bs=64K status=none", timeout.as_secs_f64())),

        Operation::RunCommand(command) => script
            .append_line("export_proxy_settings")
            .append_line("export DEBIAN_FRONTEND=noninteractive")
            .append_line(command),
        // Not in /tmp or /run, which may be mounted noexec.
        Operation::RunGate(gate) => script
            .append_line("umask 077")
            .append_file_write("/opt/kprov/gate", gate)
            .append_line("run_gate /opt/kprov/gate"),
        Operation::StoreBackup { is_pinned, environment } => {
            let variables = environment.iter().map(|(name, value)| format!("{name}={value}"));
            let command = [BACKUP_SCRIPT, if *is_pinned { "pin" } else { "keep" }].map(String::from);
            script.append_command("env", variables.chain(command))
        }
        Operation::Reboot { units } => script.append_command("stop_and_reboot", units),
        Operation::SendDatagram(address) => {
            script.append_command("bash -c 'echo >\"/dev/udp/$0/9\"'", [address.to_string()])
        }

        Operation::ResolveName(name) => script.append_command("timeout 2 getent -s dns ahostsv4", [name]),

        Operation::UnpackSnapshot { etcd, data_directory, name, peer_url, members, token, revision_bump } => {
            let etcdutl = format!("{}/etcdutl", get_staging_directory(etcd));
            let arguments = [&etcdutl, name, peer_url, members, &revision_bump.to_string()];
            load_restore_functions(script, data_directory, token).append_command("unpack_snapshot", arguments)
        }
        Operation::HaltForRestore { units } => {
            skip_server_shutdown(script);
            load_restore_functions(script, "", "").append_command("halt_for_restore", units)
        }
        Operation::SwapRestoredData { data_directory, run_id } => {
            load_restore_functions(script, data_directory.as_deref().unwrap_or_default(), run_id)
                .append_line("swap_restored_data")
        }
        Operation::Wipe { directories, backup_directory, scope } => {
            if *scope == WipeScope::Cluster {
                skip_server_shutdown(script);
            }
            let keys = [
                ("ETCD_DIR", "etcd.data_dir"),
                ("KUBELET_DIR", "kubelet.data_dir"),
                ("CONTAINERD_DIR", "containerd.config.root"),
            ];
            for (variable, key) in keys {
                script.set_variable(variable, directories.get(key).map_or("", String::as_str));
            }
            script
                .set_variable("BACKUP_DIR", backup_directory.as_deref().unwrap_or_default())
                .append_line(include_str!("wipe.sh"))
        }
    }
}

fn append_record_write<'a>(script: &'a mut Script, path: &str, text: &str) -> &'a mut Script {
    script.append_line("umask 077").append_file_write(&format!("{path}.new"), text.as_bytes());
    script.append_line("umask 022").append_command("commit_record", [path])
}

/// Appends the commands for [`Operation::BeginChange`]. The rollback script is self-contained, because the
/// watchdog runs it without kprov.
fn append_begin_change<'a>(script: &'a mut Script, rollback: &Rollback) -> &'a mut Script {
    let Rollback { part, restored_paths, added_paths, deactivation, activation, unit, deadline } = rollback;
    let generation_arguments = || [part].into_iter().chain(restored_paths);
    let mut rollback_script = render_script(&[]);
    let deadline = deadline.map_or(0, |deadline| deadline.as_secs()).to_string();
    rollback_script.append_command(
        "[ \"${1-}\" != watch ] || wait_until_abandoned",
        [part, unit.as_deref().unwrap_or_default(), &deadline],
    );
    deactivation.iter().for_each(|operation| _ = append_operation(&mut rollback_script, operation));
    rollback_script
        .append_command("restore_generation", generation_arguments())
        .append_command("release_paths", added_paths)
        .append_line("systemctl daemon-reload");
    activation.iter().for_each(|operation| _ = append_operation(&mut rollback_script, operation));
    rollback_script.append_command("mark_rolled_back", [part]);

    script.append_command("prepare_change", generation_arguments());
    append_record_write(script, &format!("{}{part}.sh", record::PENDING_PREFIX), rollback_script.text());
    script.append_command("start_watchdog", [part])
}

fn append_download<'a>(script: &'a mut Script, artifact: &Artifact, url: &url::Url) -> &'a mut Script {
    let binaries = Component::from_name(&artifact.name).map_or(&[][..], |component| component.binaries);
    let arguments =
        [get_staging_directory(artifact), artifact.digest.to_string(), VERIFIED_MTIME.to_string()];
    script.set_variable("URL", &serde_json::json!(url).to_string());
    script.append_command(
        "download_binaries",
        arguments.iter().map(String::as_str).chain(binaries.iter().copied()),
    )
}

/// Makes `stop_units` kill the API server and etcd. Their graceful shutdown hands clients and leadership over
/// to other nodes, and only waits for its timeouts when the whole cluster stops.
fn skip_server_shutdown(script: &mut Script) {
    script.set_variable("KILLED_UNITS", &Server::ALL.map(Server::unit).join(" "));
}

fn load_adoption_functions(script: &mut Script) -> &mut Script {
    script.append_line(include_str!("adoption.sh"))
}

fn load_restore_functions<'a>(script: &'a mut Script, data_directory: &str, run_id: &str) -> &'a mut Script {
    script
        .set_variable("DATA_DIR", data_directory)
        .set_variable("RUN_ID", run_id)
        .append_line(include_str!("restore.sh"))
}
