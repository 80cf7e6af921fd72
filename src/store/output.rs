//! Files that commands write at a path that the user names. None replaces a file of another kind.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
};

use crate::model::{Context, Error, Result};

/// A larger file is not read to find its kind, and is never replaced.
const MAX_REPLACED_BYTES: u64 = 1 << 30;

/// A checked output path.
pub struct OutputFile<'a> {
    path: &'a Path,
    description: &'a str,
    is_replaceable: fn(&str) -> bool,
}

impl<'a> OutputFile<'a> {
    /// Fails if `path` exists, unless it is a regular file that is empty or whose text `is_replaceable` accepts.
    /// `description` names such a file in the error.
    pub fn new(path: &'a Path, description: &'a str, is_replaceable: fn(&str) -> bool) -> Result<Self> {
        let file = Self { path, description, is_replaceable };
        file.find_replaced_file()?;
        Ok(file)
    }

    /// Writes the file atomically, with mode 0600. Checks the path again, because it may have changed since.
    pub fn write(&self, contents: impl AsRef<[u8]>) -> Result<()> {
        match self.find_replaced_file()? {
            Some(target) => super::write_private(&target, contents),
            None => create_private(self.path, contents),
        }
    }

    fn find_replaced_file(&self) -> Result<Option<PathBuf>> {
        let Some(target) = resolve_regular_file(self.path)? else { return Ok(None) };
        if fs_err::metadata(&target)?.len() <= MAX_REPLACED_BYTES
            && std::fs::read_to_string(&target)
                .is_ok_and(|text| text.is_empty() || (self.is_replaceable)(&text))
        {
            return Ok(Some(target));
        }
        let reason = format!("{} exists, and is not {}", self.path.display(), self.description);
        Err(Error::new(reason, "pass a different output path"))
    }
}

/// Returns the regular file that `path` is or links to, or `None` if `path` does not exist. Fails for anything
/// else: `/dev/null`, for one, reads as an empty file, and an atomic write by root would replace the device.
pub fn resolve_regular_file(path: &Path) -> Result<Option<PathBuf>> {
    match fs_err::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
        Ok(_) if path.is_file() => Ok(Some(fs_err::canonicalize(path)?)),
        Ok(_) => Err(Error::new(
            format!("{} exists, and is not a regular file", path.display()),
            "pass a different output path",
        )),
    }
}

/// Fails if `path` exists, even as a dangling symlink. Lets a command fail before its work, not in [`create_private`].
pub fn check_path_is_new(path: &Path) -> Result<()> {
    if path.symlink_metadata().is_ok() {
        return Err(Error::new(
            format!("{} exists", path.display()),
            "pass a new path to `--output`; this command never overwrites a file",
        ));
    }
    Ok(())
}

/// Atomically creates `path` with mode 0600. Fails if it exists.
pub fn create_private(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let persisted = super::stage_private(path, contents)?.persist_noclobber(path);
    persisted
        .map(drop)
        .or_error(format!("cannot create {}", path.display()), "pass a path that does not exist yet")
}
