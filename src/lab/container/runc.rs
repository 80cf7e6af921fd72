//! Builds runc commands for a lab, and queries the state of its containers.

use std::process::Command;

use serde::Deserialize;

use super::tools::RUNC;
use crate::{
    lab::{directory::LabDirectory, tool},
    model::{NodeName, Result},
};

/// Returns the machine's runc container id, which is also the name of its cgroups.
pub(super) fn container_id(directory: &LabDirectory, node: &NodeName) -> String {
    format!("{}-{node}", directory.id())
}

pub(super) fn build_runc_command(directory: &LabDirectory) -> Result<Command> {
    let mut runc = RUNC.command()?;
    runc.arg("--root").arg(directory.join("runc"));
    Ok(runc)
}

/// The fields of `runc state` that the lab uses.
#[derive(Deserialize)]
pub(super) struct ContainerState {
    pub pid: u32,
    pub status: String,
}

/// Returns `None` if the container does not exist or runc fails.
pub(super) fn inspect_container(directory: &LabDirectory, node: &NodeName) -> Option<ContainerState> {
    let state = tool::run_command(
        build_runc_command(directory).ok()?.args(["state", &container_id(directory, node)]),
        "",
        "",
    );
    serde_json::from_str(&state.ok()?).ok()
}
