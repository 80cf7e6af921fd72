//! The file system access that parsing needs, which the caller provides.

use std::path::{Path, PathBuf};

use crate::model::Result;

/// The size limit for the files that an inventory references, and for the inputs of each kustomization.
pub(super) const MAX_TOTAL_MIB: usize = 256;

/// The file system access that [`parse`](super::parse) uses for the paths in an inventory.
pub struct FileAccess<'a> {
    /// The directory against which relative paths are resolved.
    pub base_directory: &'a Path,
    /// The directory that a leading `~` expands to.
    pub home: &'a Path,
    pub read: &'a dyn Fn(&Path) -> Result<Vec<u8>>,
    /// Lists a directory's non-hidden files recursively. Returns `None` if the path is not a directory.
    pub list: &'a dyn Fn(&Path) -> Option<Result<Vec<PathBuf>>>,
}

impl FileAccess<'_> {
    pub(super) fn resolve_path(&self, path: &Path) -> PathBuf {
        path.strip_prefix("~").map_or_else(|_| self.base_directory.join(path), |rest| self.home.join(rest))
    }
}
