//! The operations that the container and VM drivers each implement.

use std::{collections::BTreeMap, process::Command, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    Lab, LabOptions, Os, ProgressCallback,
    directory::LabDirectory,
    state::{BaseImage, Machine},
};
use crate::model::{NodeName, Result};

/// The driver-specific operations on a lab's machines.
pub(super) trait Backend: Sync {
    /// Assigns memory to new machines. Fails if the host lacks the memory or disk space for them.
    fn allocate_resources(&self, _: &LabDirectory, _: &mut BTreeMap<NodeName, Machine>) -> Result<()> {
        Ok(())
    }
    /// Checks that the host can run a lab, and builds the machines' image unless it is cached.
    fn prepare_image(
        &self,
        directory: &LabDirectory,
        options: &LabOptions,
        os: Os,
        progress: ProgressCallback,
        cancel: &CancellationToken,
    ) -> Result<BaseImage>;
    /// Starts the driver's missing network components and daemons, other than the port forwarder.
    fn start_network(&self, _: &Lab) -> Result<()> {
        Ok(())
    }
    /// Boots a stopped machine, with a blank disk if it has none.
    fn boot(&self, lab: &Lab, node: &NodeName) -> Result<()>;
    /// Waits for the boot steps that finish after sshd has started.
    fn wait_for_boot(&self, _: &Lab, _: &NodeName, _: &CancellationToken) -> Result<()> {
        Ok(())
    }
    fn is_running(&self, directory: &LabDirectory, node: &NodeName) -> bool;
    /// Kills the machine without a shutdown. Succeeds if the machine is already stopped.
    fn power_off(&self, directory: &LabDirectory, node: &NodeName) -> Result<()>;
    /// Builds a host command that runs `command` on the machine as root.
    fn build_exec_command(&self, lab: &Lab, node: &NodeName, command: &[String]) -> Result<Command>;
    fn boot_timeout(&self) -> Duration;
    /// Boots the machine unless it is running.
    fn power_on(&self, lab: &Lab, node: &NodeName) -> Result<()> {
        if self.is_running(&lab.directory, node) {
            return Ok(());
        }
        // A crashed machine leaves state behind, such as cgroups, that would make `boot` fail.
        self.power_off(&lab.directory, node)?;
        self.boot(lab, node)
    }
}
