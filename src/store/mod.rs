//! Files on the operator's computer. The state and cache directories can be deleted safely.

pub mod backup;
pub mod import;
pub mod inventory;
pub mod journal;
mod output;

use std::{
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use etcetera::{BaseStrategy, base_strategy::Xdg};

pub use self::output::{OutputFile, check_path_is_new, create_private, resolve_regular_file};
use crate::model::{Context, Result};

fn get_xdg_directories() -> Result<Xdg> {
    Xdg::new().or_error("cannot determine the home directory", "set `HOME`")
}

pub fn get_cache_dir() -> Result<PathBuf> {
    match std::env::var_os("KPROV_CACHE_DIR") {
        Some(directory) => Ok(std::path::absolute(directory)?),
        None => Ok(get_xdg_directories()?.cache_dir().join("kprov")),
    }
}

pub fn get_state_dir() -> Result<PathBuf> {
    let xdg = get_xdg_directories()?;
    Ok(xdg.state_dir().unwrap_or_else(|| xdg.data_dir()).join("kprov"))
}

pub fn create_private_dir(directory: &Path) -> Result<()> {
    let created = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory);
    created
        .or_error(format!("cannot create {}", directory.display()), "make it writable, or set XDG_STATE_HOME")
}

/// Creates a temporary directory inside `parent`, which is created with mode 0700 if missing.
pub fn create_temp_dir(parent: &Path) -> Result<tempfile::TempDir> {
    create_private_dir(parent)?;
    Ok(tempfile::Builder::new().prefix("").tempdir_in(parent)?)
}

/// Writes `contents` to a private temporary file beside `path`, and creates its directory if needed.
fn stage_private(path: &Path, contents: impl AsRef<[u8]>) -> Result<tempfile::NamedTempFile> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    create_private_dir(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(contents.as_ref())?;
    Ok(file)
}

/// Atomically replaces `path` with a file that only the current user can read.
pub fn write_private(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    stage_private(path, contents)?
        .persist(path)
        .or_error(format!("cannot write {}", path.display()), "choose a path that this user may write")?;
    Ok(())
}
