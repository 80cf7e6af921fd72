//! The container driver's implementation of [`Backend`].

use std::{io::IsTerminal, process::Command, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    cgroup, disk, image,
    runc::{build_runc_command, container_id, inspect_container},
    spec, switch,
    tools::{HOST_REQUIREMENTS_HINT, IP, NSENTER, RUNC, UNSHARE},
};
use crate::{
    lab::{
        Lab, LabOptions, Os, ProgressCallback,
        backend::Backend,
        daemon::{Daemon, Job},
        directory::{self, LabDirectory},
        forward,
        state::BaseImage,
        tool,
    },
    model::{Context, Error, NodeName, Result},
};

pub(in crate::lab) struct ContainerBackend;

impl Backend for ContainerBackend {
    fn prepare_image(
        &self,
        _: &LabDirectory,
        options: &LabOptions,
        os: Os,
        progress: ProgressCallback,
        cancel: &CancellationToken,
    ) -> Result<BaseImage> {
        if options.image.is_some() {
            return Err(Error::new(
                "`--image` applies only to the vm driver",
                "add `--driver vm`, or omit `--image`",
            ));
        }
        if !cfg!(target_os = "linux") || !rustix::process::geteuid().is_root() {
            return Err(Error::new(
                "container machines need root on Linux",
                "run the command with sudo, or use the vm driver, which needs no root",
            ));
        }
        tool::require_tools(&[RUNC, IP, UNSHARE, NSENTER])?;
        Ok(BaseImage {
            image: image::ensure_image(os, &options.cache_dir, progress, cancel)?,
            accelerated: false,
        })
    }

    fn start_network(&self, lab: &Lab) -> Result<()> {
        let Lab { directory, state } = lab;
        let switch_pid = match switch::find_switch_pid(directory) {
            Ok(pid) => pid,
            Err(_) => {
                // Any forwarder or machine that still runs is attached to the old, unreachable namespace.
                forward::forwarder_daemon(directory).kill()?;
                state.machines.keys().try_for_each(|node| self.power_off(directory, node))?;
                switch::create_namespace(directory)?
            }
        };
        switch::configure_bridge(switch_pid, state)?;
        let restarter = Daemon::new(directory, "reviver");
        if restarter.find_pid().is_none() {
            restarter.spawn_job(Job::RestartMachines, None)?;
        }
        Ok(())
    }

    fn boot(&self, lab: &Lab, node: &NodeName) -> Result<()> {
        let Lab { directory, .. } = lab;
        let (bundle, id) = (directory.machine_path(node), container_id(directory, node));
        disk::prepare_disk(lab, node)?;
        let spec = spec::build_spec(lab, node, &id)?;
        fs_err::write(bundle.join("config.json"), format!("{spec:#}"))?;

        let reason = format!("cannot start the container of {node}");
        let mut create = UNSHARE.command()?;
        create.args(["--mount", "--propagation=private", "sh", "-c", include_str!("create.sh"), "sh"]);
        create.arg(RUNC.require_path()?).arg("--root").arg(directory.join("runc")).args(["create", &id]);
        // Log to a file: the container inherits these streams, so a pipe would never reach EOF.
        let status =
            tool::redirect_to_log(create.current_dir(&bundle), &directory.console_log_path(node))?.status();
        let created = status
            .or_error(&reason, HOST_REQUIREMENTS_HINT)?
            .success()
            .then(|| inspect_container(directory, node))
            .flatten();
        let container = created.ok_or_else(|| {
            Error::new(&reason, HOST_REQUIREMENTS_HINT)
                .with_detail(tool::read_log_tail(&directory.console_log_path(node)))
        })?;
        switch::attach_machine(lab, node, container.pid)?;
        tool::run_command(
            build_runc_command(directory)?.args(["start", &id]),
            &reason,
            HOST_REQUIREMENTS_HINT,
        )
        .map(drop)
    }

    fn is_running(&self, directory: &LabDirectory, node: &NodeName) -> bool {
        inspect_container(directory, node).is_some_and(|container| container.status == "running")
    }

    fn power_off(&self, directory: &LabDirectory, node: &NodeName) -> Result<()> {
        let id = container_id(directory, node);
        switch::detach_machine(directory, node);
        cgroup::destroy_cgroups(|name| name == id)?;
        directory::remove_if_exists(&directory.join("runc").join(&id))
    }

    fn build_exec_command(&self, lab: &Lab, node: &NodeName, command: &[String]) -> Result<Command> {
        let mut exec = build_runc_command(&lab.directory)?;
        exec.arg("exec");
        if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
            exec.args(["--tty", "--env=TERM=xterm"]);
        }
        // With `env`, a missing binary exits with status 127, as it does in a shell.
        exec.arg(container_id(&lab.directory, node)).args(["env", "--"]).args(command);
        Ok(exec)
    }

    fn boot_timeout(&self) -> Duration {
        Duration::from_secs(180)
    }
}

/// Kills all of the lab's containers. The kernel frees their namespaces and mounts with their last process.
pub(in crate::lab) fn remove_machines(directory: &LabDirectory) -> Result<()> {
    cgroup::destroy_cgroups(|name| name.starts_with(directory.id()))
}
