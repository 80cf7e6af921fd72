//! Helpers for blocking disk work and atomic writes.

use std::{io::Write, path::Path};

use crate::model::{Context, Result};

/// Runs `work` on the blocking pool, to keep hashing and unpacking off the threads that drive connections.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .or_internal_error("a blocking artifact task panicked or was cancelled")?
}

/// Atomically replaces `path` with what `write_contents` writes, so that no reader sees a partial file.
pub fn write_atomically(
    path: &Path,
    write_contents: impl FnOnce(&mut fs_err::File) -> std::io::Result<()>,
) -> Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    let mut temporary = tempfile::Builder::new()
        .prefix(".kprov-")
        .make_in(dir, |path| fs_err::OpenOptions::new().write(true).create_new(true).open(path))?;
    write_contents(temporary.as_file_mut())?;
    temporary.as_file().sync_all()?;
    fs_err::rename(temporary.path(), path)?;
    Ok(())
}

pub fn write_text_atomically(path: &Path, text: &str) -> Result<()> {
    write_atomically(path, |file| file.write_all(text.as_bytes()))
}
