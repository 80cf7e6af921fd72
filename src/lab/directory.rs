//! The layout of a lab's directory. The directory's name is the lab's id, which also tags its processes.

use std::{
    fs::{DirBuilder, File},
    io::{ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::model::{Context, Digest, NodeName, Result};

const ID_PREFIX: &str = "kprov-lab-";

#[derive(Clone, Debug)]
pub(super) struct LabDirectory {
    path: PathBuf,
    id: String,
}

impl LabDirectory {
    /// Derives the directory of a new lab from the paths `lab_inventory` and `state_dir`.
    pub fn for_inventory(lab_inventory: &Path, state_dir: &Path) -> Result<Self> {
        let labs_directory = std::path::absolute(state_dir)?.join("labs");
        let mut inventory = std::path::absolute(lab_inventory)?;
        if let Some((parent, name)) = inventory.parent().zip(inventory.file_name()) {
            inventory = parent.canonicalize().unwrap_or_else(|_| parent.into()).join(name);
        }
        let key = format!("{}\0{}", labs_directory.display(), inventory.display());
        let id = format!("{ID_PREFIX}{}", Digest::compute(key).to_short_hex());
        Ok(Self { path: labs_directory.join(&id), id })
    }

    /// Returns `None` unless `path` is absolute and named like a lab, because `down` deletes this directory.
    pub fn from_path(path: PathBuf) -> Option<Self> {
        let id = path.file_name()?.to_str()?.to_owned();
        let digits = id.strip_prefix(ID_PREFIX)?;
        let is_lab_path =
            path.is_absolute() && digits.len() == 12 && digits.bytes().all(|b| b.is_ascii_hexdigit());
        is_lab_path.then_some(Self { path, id })
    }

    /// Returns whether `name`, such as a cgroup's, belongs to any lab.
    pub fn has_lab_prefix(name: &str) -> bool {
        name.starts_with(ID_PREFIX)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub fn machine_path(&self, node: &NodeName) -> PathBuf {
        self.join("machines").join(node.as_str())
    }

    /// The machine's disk, which `wipe` deletes: a directory for a container, or a qcow2 file for a VM.
    pub fn disk_path(&self, node: &NodeName) -> PathBuf {
        self.machine_path(node).join("disk")
    }

    pub fn console_log_path(&self, node: &NodeName) -> PathBuf {
        self.machine_path(node).join("console.log")
    }

    /// A marker file that exists from `stop` until `start`, so that `up` leaves the machine off.
    pub fn power_off_marker_path(&self, node: &NodeName) -> PathBuf {
        self.machine_path(node).join("switched-off")
    }

    /// Creates the directory with mode 0700, because it holds keys and root filesystems with setuid binaries.
    pub fn create(&self) -> Result<()> {
        create_private_directory(&self.path)
    }

    /// Locks the directory against other commands that change this lab, blocking until it is free. Returns
    /// `None` if the directory does not exist.
    pub fn lock(&self) -> Result<Option<File>> {
        let directory = match fs_err::File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened?.into_parts().0,
        };
        directory.lock()?;
        Ok(Some(directory))
    }
}

pub(super) fn create_private_directory(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .or_error(format!("cannot create {}", path.display()), "check that this user may write there")
}

/// Atomically replaces the file at `path`, with mode 0600.
pub(super) fn write_atomically(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(contents.as_ref())?;
        file.persist(path).map(drop).map_err(|error| error.error)
    };
    write().or_error(
        format!("cannot write {}", path.display()),
        "check that its directory exists and is writable, and that the disk has free space",
    )
}

/// Removes the file or directory tree at `path`, if it exists.
pub(super) fn remove_if_exists(path: &Path) -> Result<()> {
    match if path.is_dir() { fs_err::remove_dir_all(path) } else { fs_err::remove_file(path) } {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_path_accepts_only_lab_directory_names() {
        let directory = LabDirectory::for_inventory(Path::new("lab.toml"), Path::new("/state")).unwrap();
        assert!(LabDirectory::from_path(directory.path().into()).is_some());
        for path in
            ["/", "/home/ops", "/state/kprov-lab-", "kprov-lab-0123456789ab", "/kprov-lab-0123456789ab/.."]
        {
            assert!(LabDirectory::from_path(path.into()).is_none(), "{path}");
        }
    }
}
