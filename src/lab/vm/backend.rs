//! The VM driver's implementation of [`Backend`].

use std::{collections::BTreeMap, io::IsTerminal, process::Command, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    image,
    qemu::{self, Guest},
    resources, seed,
    switch::socket_path,
};
use crate::{
    lab::{
        Lab, LabOptions, Os, ProgressCallback,
        backend::Backend,
        daemon::Daemon,
        directory::{self, LabDirectory},
        keys, network,
        state::{BaseImage, Machine},
        tool::{self, interrupted_error},
    },
    model::{Context, Error, NodeName, Result, Role},
};

pub(in crate::lab) struct VmBackend;

impl Backend for VmBackend {
    fn allocate_resources(
        &self,
        directory: &LabDirectory,
        machines: &mut BTreeMap<NodeName, Machine>,
    ) -> Result<()> {
        resources::allocate_resources(directory, machines)
    }

    fn prepare_image(
        &self,
        directory: &LabDirectory,
        options: &LabOptions,
        _: Os,
        progress: ProgressCallback,
        cancel: &CancellationToken,
    ) -> Result<BaseImage> {
        tool::require_tools(&[qemu::QEMU_SYSTEM, qemu::QEMU_IMG, keys::SSH])?;
        image::ImageBuilder { directory, options, progress, cancel }.prepare_base_image()
    }

    fn boot(&self, lab: &Lab, node: &NodeName) -> Result<()> {
        let Lab { directory, state } = lab;
        let machine = lab.get_machine(node)?;
        seed::write_machine_seed(lab, node, &directory.machine_path(node).join("seed"))?;
        if !directory.disk_path(node).exists() {
            qemu::create_disk(&state.base.image, &directory.disk_path(node))?;
        }
        let socket = socket_path(node);
        directory::remove_if_exists(&directory.join(&socket))?;
        let guest = Guest {
            directory: &format!("machines/{node}"),
            accelerated: state.base.accelerated,
            is_master: machine.roles.contains(&Role::Master),
            memory_mib: machine.memory_mib,
            netdev: &format!("stream,server=on,addr.type=unix,addr.path={socket}"),
            mac: network::derive_mac(machine.address),
        };
        let error = Error::new(format!("QEMU did not start {node}"), qemu::START_HINT);
        guest
            .start(&qemu_daemon(directory, node))?
            .wait_until_ready(error, || directory.join(&socket).exists().then_some(()))
    }

    fn wait_for_boot(&self, lab: &Lab, node: &NodeName, cancel: &CancellationToken) -> Result<()> {
        // Sync, or a power-off could lose the SSH keys that cloud-init wrote.
        const CHECK_CLOUD_INIT: &str = "test -e /run/cloud-init/result.json && sync";
        let error = || {
            let fix = "use an image whose cloud-init reads a NoCloud seed, such as Debian's";
            Error::new(format!("cloud-init did not finish on {node}"), fix)
        };
        let mut last_error = error();
        let is_finished = tool::wait_until(self.boot_timeout() / 2, || {
            if cancel.is_cancelled() {
                return Err(interrupted_error());
            }
            let mut ssh =
                keys::build_ssh_command(lab, node, &["-oConnectTimeout=30", "-oServerAliveInterval=10"])?;
            let Err(ssh_error) = tool::run_command(ssh.arg(CHECK_CLOUD_INIT), "", "") else {
                return Ok(true);
            };
            last_error = error().with_detail(ssh_error.detail);
            // SSH logins are expensive under emulation, and frequent ones would slow down the boot.
            std::thread::sleep(Duration::from_secs(2));
            Ok(false)
        })?;
        if is_finished { Ok(()) } else { Err(last_error) }
    }

    fn is_running(&self, directory: &LabDirectory, node: &NodeName) -> bool {
        qemu_daemon(directory, node).find_pid().is_some()
    }

    fn power_off(&self, directory: &LabDirectory, node: &NodeName) -> Result<()> {
        qemu_daemon(directory, node).kill()
    }

    /// Uses SSH, with each argument quoted, because stock images have no guest agent.
    fn build_exec_command(&self, lab: &Lab, node: &NodeName, command: &[String]) -> Result<Command> {
        let command_line = shlex::try_join(command.iter().map(String::as_str)).or_error(
            "the command cannot be sent to the machine",
            "remove the NUL bytes from its arguments",
        )?;
        let is_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let mut ssh = keys::build_ssh_command(lab, node, &[if is_terminal { "-t" } else { "-T" }])?;
        ssh.arg(format!("cd / && exec env -- {command_line}"));
        Ok(ssh)
    }

    fn boot_timeout(&self) -> Duration {
        Duration::from_secs(30 * 60)
    }
}

fn qemu_daemon<'a>(directory: &'a LabDirectory, node: &NodeName) -> Daemon<'a> {
    Daemon::new(directory, format!("vm-{node}"))
}
