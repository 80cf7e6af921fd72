//! Downloads one file from a web server or a registry, with resumption, a size limit and checksum
//! verification.

use std::{
    io::{self, SeekFrom},
    path::PathBuf,
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream::BoxStream};
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};

use super::{checksum::Checksum, disk::run_blocking};
use crate::model::{Error, Result};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout for each read. A whole download has no deadline, because links can be slow.
pub const READ_TIMEOUT: Duration = Duration::from_secs(60);
/// The deadline for a checksum file or a manifest.
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(120);
pub const USER_AGENT: &str = concat!("kprov/", env!("CARGO_PKG_VERSION"));
/// The maximum number of concurrent artifact lookups or downloads.
pub const MAX_CONCURRENCY: usize = 8;

/// Receives the number of bytes downloaded so far and, if known, the total.
pub type ProgressCallback<'a> = &'a (dyn Fn(u64, Option<u64>) + Send + Sync);

/// The response body of a request for a file from some offset.
pub struct Body {
    /// The file offset of the first chunk. Zero if the server ignored the requested offset.
    pub start_offset: u64,
    pub length: Option<u64>,
    pub chunks: BoxStream<'static, io::Result<Bytes>>,
}

/// The download of one file to `path`.
pub struct Transfer<'a> {
    /// Names the source in messages, so it must hold no credentials.
    pub source: String,
    pub checksum: Checksum,
    pub max_size: u64,
    pub path: PathBuf,
    /// The hint for a checksum mismatch.
    pub mismatch_fix: &'a str,
    pub progress: ProgressCallback<'a>,
}

impl Transfer<'_> {
    /// Downloads or resumes the file at `path`, and verifies it. `open` requests the file from a given
    /// offset.
    pub async fn run<F: Future<Output = Result<Body>>>(&self, open: impl Fn(u64) -> F) -> Result<()> {
        let existing_size = self.path.metadata().map_or(0, |metadata| metadata.len());
        if existing_size > 0 {
            if self.compute_checksum().await? == self.checksum {
                (self.progress)(existing_size, Some(existing_size));
                return Ok(());
            }
            self.download_from_offset(existing_size, &open).await?;
            if self.compute_checksum().await? == self.checksum {
                return Ok(());
            }
            // The partial file from an earlier run may be corrupt, so restart from offset 0.
        }
        self.download_from_offset(0, &open).await?;
        let actual = self.compute_checksum().await?;
        if actual == self.checksum {
            return Ok(());
        }
        fs_err::remove_file(&self.path)?;
        Err(Error::new(format!("{} does not match its checksum", self.source), self.mismatch_fix)
            .with_detail(format!("expected {}, got {actual}", self.checksum)))
    }

    async fn compute_checksum(&self) -> Result<Checksum> {
        let (checksum, path) = (self.checksum, self.path.clone());
        run_blocking(move || Ok(checksum.compute_for_file(&path)?)).await
    }

    /// Downloads from `offset`, and reconnects as long as each connection makes progress.
    async fn download_from_offset<F>(&self, mut offset: u64, open: &impl Fn(u64) -> F) -> Result<()>
    where
        F: Future<Output = Result<Body>>,
    {
        loop {
            let (file_size, connection_error) = self.write_body(open(offset).await?).await?;
            match connection_error {
                None => return Ok(()),
                Some(_) if file_size > offset => offset = file_size,
                Some(error) => {
                    let reason =
                        format!("the download of {} was cut off after {file_size} bytes", self.source);
                    let fix = "check the connection and run the command again; the download will resume";
                    return Err(Error::new(reason, fix).with_cause(&error).into_transient());
                }
            }
        }
    }

    /// Returns the file's new length, and the connection's error if it broke.
    async fn write_body(&self, mut body: Body) -> Result<(u64, Option<io::Error>)> {
        let total = body.length.map(|length| body.start_offset.saturating_add(length));
        self.check_size(total.unwrap_or(0))?;
        let mut file = fs_err::tokio::OpenOptions::new().write(true).create(true).open(&self.path).await?;
        file.set_len(body.start_offset).await?;
        file.seek(SeekFrom::Start(body.start_offset)).await?;
        let mut file = BufWriter::with_capacity(1 << 18, file);
        let mut file_size = body.start_offset;
        (self.progress)(file_size, total);
        let connection_error = loop {
            match body.chunks.next().await {
                None => break None,
                // All bytes have arrived, so ignore the error and let the checksum decide.
                Some(Err(_)) if Some(file_size) == total => break None,
                Some(Err(error)) => break Some(error),
                Some(Ok(chunk)) => {
                    file_size += chunk.len() as u64;
                    self.check_size(file_size)?;
                    file.write_all(&chunk).await?;
                    (self.progress)(file_size, total);
                }
            }
        };
        file.flush().await?;
        Ok((file_size, connection_error))
    }

    fn check_size(&self, size: u64) -> Result<()> {
        if size <= self.max_size {
            return Ok(());
        }
        Err(Error::new(
            format!("{} is larger than the {} bytes allowed for it", self.source, self.max_size),
            "check that the server or mirror holds the right file",
        ))
    }
}

/// Reads a response body of at most 64 MiB into memory. `source` names it in errors.
pub async fn read_to_memory(mut body: Body, source: &str) -> Result<Vec<u8>> {
    const MAX_SIZE: usize = 64 << 20;
    let mut bytes = Vec::new();
    while let Some(chunk) = body.chunks.next().await {
        bytes.extend(chunk.map_err(|error| {
            let fix = "check the connection and run the command again";
            Error::new(format!("the download of {source} was cut off"), fix)
                .with_cause(&error)
                .into_transient()
        })?);
        if bytes.len() > MAX_SIZE {
            let fix = "check that the server or mirror holds the right file";
            return Err(Error::new(
                format!("{source} is larger than the {MAX_SIZE} bytes allowed for it"),
                fix,
            ));
        }
    }
    Ok(bytes)
}
