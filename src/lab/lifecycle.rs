//! Operations on an existing lab: opening and removing it, and powering its machines on and off.

use std::{
    io::{ErrorKind, Read},
    net::{Ipv4Addr, TcpStream},
    path::Path,
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use super::{
    Driver, Lab,
    backend::Backend,
    container, daemon,
    directory::{self, LabDirectory},
    forward, keys, rewrite,
    state::LabState,
    tool::{self, interrupted_error},
    vm,
};
use crate::model::{Error, NodeName, Result};

impl Lab {
    /// Opens the lab that `lab_inventory` was written for.
    pub fn open(lab_inventory: &Path) -> Result<Self> {
        let text = fs_err::read_to_string(lab_inventory)?;
        let directory =
            rewrite::parse_lab_marker(&text).ok_or_else(|| rewrite::not_a_lab_error(lab_inventory))?;
        let state = LabState::load(&directory)?.ok_or_else(|| {
            Error::new(
                format!("the lab of {} is down", lab_inventory.display()),
                format!("start it with `kprov lab up INVENTORY -o {}`", lab_inventory.display()),
            )
        })?;
        Ok(Self { directory, state })
    }

    /// Runs `command` as root with this process's standard streams, and returns its exit status.
    pub fn exec(&self, node: &NodeName, command: &[String]) -> Result<u8> {
        self.require_running(node)?;
        tool::run_interactive(&mut self.backend().build_exec_command(self, node, command)?)
    }

    /// Runs `ssh` to the machine, with `command` or else an interactive shell, and returns its exit status.
    pub fn run_ssh(&self, node: &NodeName, command: &[String]) -> Result<u8> {
        self.require_running(node)?;
        tool::run_interactive(keys::build_ssh_command(self, node, &[])?.args(command))
    }

    /// Powers the machine off without a shutdown.
    pub fn stop(&self, node: &NodeName) -> Result<()> {
        self.get_machine(node)?;
        let _lock = self.directory.lock()?;
        fs_err::write(self.directory.power_off_marker_path(node), "")?;
        self.backend().power_off(&self.directory, node)
    }

    /// Powers the machine on, and waits for its sshd.
    pub fn start(&self, node: &NodeName) -> Result<()> {
        self.get_machine(node)?;
        let lock = self.directory.lock()?;
        self.backend().start_network(self)?;
        if forward::ensure_forwarder(self)? != self.state.ports {
            return Err(Error::new(
                "another process has bound a port that this lab was using",
                "run `kprov lab up` again, which writes new ports into the lab's inventory",
            ));
        }
        directory::remove_if_exists(&self.directory.power_off_marker_path(node))?;
        self.backend().power_on(self, node)?;
        drop(lock);
        wait_for_sshd(self, node, &CancellationToken::new())
    }

    /// Restarts the machine with a blank disk and the same host key.
    pub fn wipe(&self, node: &NodeName) -> Result<()> {
        self.stop(node)?;
        directory::remove_if_exists(&self.directory.disk_path(node))?;
        self.start(node)
    }

    /// Removes the lab's machines, daemons and directory. Keeps the lab's inventory file.
    pub fn down(&self) -> Result<()> {
        let _lock = self.directory.lock()?;
        remove_lab(&self.directory)
    }

    pub(super) fn backend(&self) -> &'static dyn Backend {
        self.state.driver.backend()
    }

    fn require_running(&self, node: &NodeName) -> Result<()> {
        self.get_machine(node)?;
        if self.backend().is_running(&self.directory, node) {
            return Ok(());
        }
        Err(Error::new(format!("{node} is powered off"), "power it on with `kprov lab start`"))
    }
}

/// Like [`Lab::down`], but also works if the lab is partly created or already removed, or if `lab_inventory`
/// is missing.
pub fn down(lab_inventory: &Path, state_dir: &Path) -> Result<()> {
    let directory = rewrite::find_lab_directory(lab_inventory, state_dir)?;
    let _lock = directory.lock()?;
    remove_lab(&directory)
}

/// Removes a lab's machines, daemons and directory. Finds them by the lab's id, because the state file may be
/// stale after a crash.
pub(super) fn remove_lab(directory: &LabDirectory) -> Result<()> {
    container::remove_machines(directory)?;
    daemon::kill_all(directory)?;
    directory::remove_if_exists(directory.path())
}

impl Driver {
    pub(super) fn backend(self) -> &'static dyn Backend {
        match self {
            Self::Container => &container::ContainerBackend,
            Self::Vm => &vm::VmBackend,
        }
    }
}

/// Waits until the machine's sshd responds and its boot has finished.
pub(super) fn wait_for_sshd(lab: &Lab, node: &NodeName, cancel: &CancellationToken) -> Result<()> {
    let port = lab.state.get_port(&forward::ssh_route_name(node))?;
    let console_log = lab.directory.console_log_path(node);
    let boot_error = |reason: String| {
        Error::new(reason, "check the console output above, and that this computer has enough free memory")
            .with_detail(tool::read_log_tail(&console_log))
    };
    let timeout = lab.backend().boot_timeout();
    let is_ready = tool::wait_until(timeout, || {
        if cancel.is_cancelled() {
            Err(interrupted_error())
        } else if receives_ssh_banner(port, cancel) {
            Ok(true)
        } else if lab.backend().is_running(&lab.directory, node) {
            Ok(false)
        } else {
            Err(boot_error(format!("{node} stopped while it was booting")))
        }
    })?;
    if !is_ready {
        return Err(boot_error(format!("sshd on {node} did not answer within {} s", timeout.as_secs())));
    }
    lab.backend().wait_for_boot(lab, node, cancel)
}

/// Returns whether sshd sends its banner on `port`. A successful connect proves nothing, because the
/// forwarder accepts every connection.
fn receives_ssh_banner(port: u16, cancel: &CancellationToken) -> bool {
    let Ok(mut stream) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { return false };
    let received = tool::poll(Duration::from_secs(30), || {
        stream.set_read_timeout(Some(Duration::from_millis(250)))?;
        Ok(match stream.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !cancel.is_cancelled() => None,
            result => Some(result.is_ok_and(|length| length > 0)),
        })
    });
    received == Ok(Some(true))
}
