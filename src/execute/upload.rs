//! Uploads an artifact from this computer to a node. On a slow link, uploads the cached compressed copy.

use std::{
    io::{self, Read},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::executor::Executor;
use crate::{
    artifact::{LocalFile, concatenate_files},
    engine::{TaskLog, set_wait_reason},
    model::{Artifact, ErrorKind, NodeName, Pool, Result},
    remote::{FileSource, Operation, UploadedFile},
    ssh::Input,
};

/// The link is slow if a node does not receive `PROBE_BYTES` within `PROBE_TIMEOUT`, which is 134 Mbit/s. On a
/// faster link, compression can take more time than it saves.
const PROBE_BYTES: u64 = 8 << 20;
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

impl Executor<'_> {
    /// Uploads the `files` of `artifact` to `node`.
    pub(super) async fn upload_files(
        &self,
        node: &NodeName,
        artifact: &Artifact,
        files: &[LocalFile],
        log: TaskLog<'_>,
    ) -> Result<()> {
        set_wait_reason(format!("waiting to upload {artifact}"));
        let send = async |source: FileSource, stream: &[LocalFile]| {
            self.send_stream(node, artifact, build_receive_operation(artifact, files, source), stream, log)
                .await
        };
        let is_slow = *self.uplink.is_slow.get_or_try_init(|| self.probe_uplink(node)).await?;
        let _slot = log.acquire_slot(Pool::Upload).await;
        if !is_slow {
            return send(FileSource::Stdin, files).await;
        }
        let artifact_store = self.require_artifact_store()?;
        let compressed = artifact_store.get_or_compress(files).await.unwrap_or_else(|error| {
            log.log_output(&format!("cannot compress {artifact}: {error}"));
            None
        });
        let _permit = self.uplink.slow_link_permits.acquire().await;
        if let Some(compressed) = compressed {
            log.log_output("the link is slow; uploading the compressed copy");
            match send(FileSource::GzipStdin, &[compressed]).await {
                Err(error) if matches!(error.kind, ErrorKind::MissingCommand | ErrorKind::DigestMismatch) => {
                    log.log_output(&format!("{error}; uploading {artifact} uncompressed"));
                    artifact_store.evict_compressed_if_corrupt(files).await?;
                }
                result => return result,
            }
        }
        send(FileSource::Stdin, files).await
    }

    /// Returns whether the link to `node` is slow. The node measures the time, which excludes the login.
    async fn probe_uplink(&self, node: &NodeName) -> Result<bool> {
        let input = Input::Reader(Box::new(io::repeat(0).take(PROBE_BYTES)));
        let operations = [Operation::DiscardInput { timeout: PROBE_TIMEOUT }];
        match self.hosts[node].apply(&operations, input, "measure the link").await {
            Err(error) if error.is_transient => Err(error),
            result => Ok(result.is_err()),
        }
    }

    /// Runs `receive` with the files of `stream` as its input, and reports the progress. They are sent as one
    /// stream, because each channel with a full buffer is expensive for sshd.
    async fn send_stream(
        &self,
        node: &NodeName,
        artifact: &Artifact,
        receive: Operation,
        stream: &[LocalFile],
        log: TaskLog<'_>,
    ) -> Result<()> {
        let (total_bytes, sent_bytes, start_time) = (sum_sizes(stream), Arc::default(), Instant::now());
        let reader =
            CountingReader { inner: concatenate_files(stream)?, byte_count: Arc::clone(&sent_bytes) };
        let (operations, description) = ([receive], format!("store {artifact}"));
        let mut upload = self.hosts[node].apply(&operations, Input::Reader(Box::new(reader)), &description);
        loop {
            tokio::select! {
                biased;
                result = &mut upload => break result.map(drop)?,
                () = sleep(PROGRESS_INTERVAL) => {}
            }
            let sent_bytes = sent_bytes.load(Ordering::Relaxed);
            let percent = 100 * sent_bytes / total_bytes.max(1);
            report_progress(
                log,
                format!("uploading {artifact}: {percent}%, {}", format_throughput(sent_bytes, start_time)),
            );
        }
        log.log_output(&format!("uploaded {}", format_throughput(total_bytes, start_time)));
        Ok(())
    }
}

/// Shows `text` in the live display, and in the task's next heartbeat.
pub(super) fn report_progress(log: TaskLog<'_>, text: String) {
    set_wait_reason(text.clone());
    log.set_progress(text);
}

pub(super) fn build_receive_operation(
    artifact: &Artifact,
    files: &[LocalFile],
    source: FileSource,
) -> Operation {
    let files = files.iter().map(|file| UploadedFile {
        name: file.name.clone(),
        size: file.size,
        digest: file.sha256,
    });
    Operation::ReceiveFiles { artifact: artifact.clone(), files: files.collect(), source }
}

pub(super) fn sum_sizes(files: &[LocalFile]) -> u64 {
    files.iter().map(|file| file.size).sum()
}

/// Formats `byte_count` and its average rate since `start_time`, such as `21.5 MiB at 5.9 MiB/s`.
pub(super) fn format_throughput(byte_count: u64, start_time: Instant) -> String {
    let mebibytes = byte_count as f64 / f64::from(1 << 20);
    format!("{mebibytes:.1} MiB at {:.1} MiB/s", mebibytes / start_time.elapsed().as_secs_f64().max(0.001))
}

/// Adds the number of bytes read from `inner` to `byte_count`.
struct CountingReader<R> {
    inner: R,
    byte_count: Arc<AtomicU64>,
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.byte_count.fetch_add(length as u64, Ordering::Relaxed);
        Ok(length)
    }
}
