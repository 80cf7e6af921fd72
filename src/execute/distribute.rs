//! Copies an artifact to a node from another node's relay, and falls back to an upload.

use std::net::SocketAddrV4;

use tokio::time::Instant;

use super::{
    executor::Executor,
    sources::RelayFailure,
    sync::lock_ignoring_poison,
    upload::{build_receive_operation, format_throughput, report_progress, sum_sizes},
};
use crate::{
    artifact::LocalFile,
    engine::{TaskLog, set_wait_reason},
    model::{Artifact, Error, ErrorKind, NodeName, Result},
    remote::{FileSource, RELAY_PORT, RelayTicket},
    resource::get_staging_directory,
    ssh::Input,
};

/// The number of failed relayed transfers after which a task uploads its artifact.
const MAX_RELAY_ATTEMPTS: usize = 3;

impl Executor<'_> {
    /// Puts the `files` of `artifact` in the staging directory of `node`. Uploads them only if no other node
    /// has them or is receiving them, or if the relays fail.
    pub(super) async fn distribute_files(
        &self,
        node: &NodeName,
        artifact: &Artifact,
        files: &[LocalFile],
        log: TaskLog<'_>,
    ) -> Result<()> {
        let (sources, mut failure_count) = (&self.relays.sources, 0);
        loop {
            set_wait_reason(format!("waiting for a node that can relay {artifact}"));
            let reservation = if failure_count < MAX_RELAY_ATTEMPTS {
                sources.reserve_transfer(node, artifact).await
            } else {
                sources.reserve_upload(node, artifact)
            };
            let Some(source) = &reservation.source else {
                self.upload_files(node, artifact, files, log).await?;
                reservation.record_success();
                return Ok(());
            };
            let Err((failure, error)) = self.relay_files(source, node, artifact, files, log).await? else {
                reservation.record_success();
                return Ok(());
            };
            log.log_output(&format!("cannot copy {artifact} from {source}: {error}"));
            failure_count += usize::from(failure != RelayFailure::MissingCopy);
            reservation.record_failure(failure);
        }
    }

    /// Copies `files` from `source` to `node`. The outer error fails the task; after the inner error, another
    /// source may succeed.
    async fn relay_files(
        &self,
        source: &NodeName,
        node: &NodeName,
        artifact: &Artifact,
        files: &[LocalFile],
        log: TaskLog<'_>,
    ) -> Result<Result<(), (RelayFailure, Error)>> {
        report_progress(log, format!("copying {artifact} from {source}"));
        let address = SocketAddrV4::new(self.cluster.nodes[source].address, RELAY_PORT);
        let (ticket, directory) = (RelayTicket::generate()?, get_staging_directory(artifact));
        let paths: Vec<_> = files.iter().map(|file| format!("{directory}/{}", file.name)).collect();
        let relay = lock_ignoring_poison(&self.relays.running).entry(source.clone()).or_default().clone();
        let grant_result = match relay.get_or_init(|| self.hosts[source].start_relay(address)).await {
            Ok(relay) => relay.grant(&ticket, &paths).await,
            Err(error) => Err(error.clone()),
        };
        match grant_result {
            Ok(true) => {}
            Ok(false) => {
                let error = Error::new(format!("{directory} was deleted"), "deploy again");
                return Ok(Err((RelayFailure::MissingCopy, error)));
            }
            Err(error) => return Ok(Err((RelayFailure::NotListening, error))),
        }

        let start_time = Instant::now();
        let receive = build_receive_operation(artifact, files, FileSource::Relay { address, ticket });
        let Err(error) = self.hosts[node].apply(&[receive], Input::None, &format!("store {artifact}")).await
        else {
            log.log_output(&format!(
                "copied from {source}: {}",
                format_throughput(sum_sizes(files), start_time)
            ));
            return Ok(Ok(()));
        };
        let failure = match error.kind {
            _ if error.is_transient => return Err(error),
            ErrorKind::DigestMismatch => RelayFailure::CorruptCopy,
            ErrorKind::Unreachable => RelayFailure::Unreachable,
            _ => RelayFailure::ReceiverError,
        };
        Ok(Err((failure, error)))
    }
}
