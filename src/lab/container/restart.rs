//! Restarts containers that exited. A container exits when its systemd reboots, so this makes `reboot` work.

use std::{collections::BTreeMap, path::Path, time::Duration};

use super::{backend::ContainerBackend, runc::inspect_container};
use crate::{
    lab::{Lab, backend::Backend, directory::LabDirectory, state::LabState},
    model::Result,
};

/// Restarts every stopped machine that is not marked as powered off, until the lab is removed.
pub(in crate::lab) fn run_restart_loop(directory: &LabDirectory) -> Result<()> {
    // `runc state` is slow, so cache the pid of each machine's init process.
    let mut pids = BTreeMap::new();
    loop {
        std::thread::sleep(Duration::from_millis(500));
        pids.retain(|_, pid| Path::new(&format!("/proc/{pid}/ns/net")).exists());
        let _lock = directory.lock()?;
        let Some(state) = LabState::load(directory)? else { return Ok(()) };
        let lab = Lab { directory: directory.clone(), state };
        let needs_restart =
            |node: &&_| !pids.contains_key(*node) && !directory.power_off_marker_path(node).exists();
        let exited_nodes: Vec<_> = lab.state.machines.keys().filter(needs_restart).collect();
        for node in exited_nodes {
            ContainerBackend.power_on(&lab, node)?;
            pids.extend(inspect_container(directory, node).map(|container| (node.clone(), container.pid)));
        }
    }
}
