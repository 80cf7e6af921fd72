//! Runs the pre-reboot command, reboots a node, and waits until it is reachable again.

use std::time::Duration;

use super::{executor::Executor, wait::retry_until_timeout};
use crate::{
    engine::TaskLog,
    model::{Error, ErrorKind, NodeName, Result},
    plan::ServerStops,
    remote::{BOOT_ID_PATH, Operation},
};

/// Physical servers can spend many minutes in firmware initialisation.
const BOOT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The name of the lock and the applied marker for the reboot request.
const MARKER_NAME: &str = "reboot";

impl Executor<'_> {
    /// Runs the user's pre-reboot `command` on `node`, once the safety checks pass.
    pub(super) async fn run_pre_reboot_command(
        &self,
        node: &NodeName,
        command: &str,
        servers: &ServerStops,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let _guard = self.check_safe_to_stop(node, &servers.checks, None).await?;
        // Never retry: after a lost connection, it is unknown how much of the command ran.
        self.run_operations(node, &[Operation::RunCommand(command.into())], "run the `--run` command", log)
            .await
            .map_err(Error::into_permanent)
    }

    /// Reboots `node` unless its boot ID already differs from `boot_id`, then acquires its node lock again.
    pub(super) async fn reboot_node(
        &self,
        node: &NodeName,
        boot_id: &str,
        units: &[String],
        servers: &ServerStops,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let has_rebooted = async || {
            Ok::<_, Error>(
                self.hosts[node].read_file(BOOT_ID_PATH).await?.unwrap_or_default().trim() != boot_id,
            )
        };
        let unreachable_error = || {
            let fix = "check its console, then run `kprov deploy`; it stays cordoned until a deploy finds it healthy";
            Error::new(format!("{node} has not come back from its reboot"), fix)
                .with_kind(ErrorKind::Unreachable)
                .into_transient()
        };
        if !has_rebooted().await? {
            self.request_reboot(node, units, servers, log).await?;
        }
        let attempt = async || {
            // While the node shuts down or boots, even authentication may fail, so every error is transient.
            let to_unreachable_error = |cause: Error| unreachable_error().with_detail(cause.to_string());
            if has_rebooted().await.map_err(to_unreachable_error)? {
                return Ok(());
            }
            // A reboot also deletes the marker, so read the boot ID again after finding no marker.
            if !self.was_applied(node, MARKER_NAME).await.map_err(to_unreachable_error)?
                && !has_rebooted().await.map_err(to_unreachable_error)?
            {
                log.log_output("the request to reboot was lost; sending it again");
                self.request_reboot(node, units, servers, log).await?;
            }
            Err(unreachable_error())
        };
        self.fail_on_cancellation(retry_until_timeout(BOOT_TIMEOUT, attempt)).await?;
        self.lock.reacquire_node_lock(node).await
    }

    /// Sends the reboot command. A lost connection counts as success, because the node may go down before it replies.
    async fn request_reboot(
        &self,
        node: &NodeName,
        units: &[String],
        servers: &ServerStops,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let _guard = self.check_safe_to_stop(node, &servers.checks, None).await?;
        self.lock.release_node_lock(node);
        let operations = [
            Operation::Lock(MARKER_NAME.into()),
            Operation::Reboot { units: units.to_vec() },
            Operation::MarkApplied { name: MARKER_NAME.into(), run_id: self.run_id.into() },
        ];
        self.run_operations(node, &operations, "reboot", log)
            .await
            .or_else(|error| if error.is_transient { Ok(()) } else { Err(error) })
    }
}
