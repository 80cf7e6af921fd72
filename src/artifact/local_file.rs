//! An artifact's file in the cache or in a bundle, and its integrity checks.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use sha2::Sha256;

use super::checksum::hash_file;
use crate::model::Digest;

/// A binary or an image archive, ready to upload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalFile {
    /// The binary's name, or `image.tar`.
    pub name: String,
    /// Not stored in indexes, so that a bundle or a cache can be moved.
    #[serde(skip)]
    pub path: PathBuf,
    pub sha256: Digest,
    pub size: u64,
}

impl LocalFile {
    /// Hashes the file `name` in `dir`.
    pub(super) fn from_disk(dir: &Path, name: &str) -> io::Result<Self> {
        let path = dir.join(name);
        let (sha256, size) = (hash_file::<Sha256>(&path)?.into(), fs_err::metadata(&path)?.len());
        Ok(Self { name: name.into(), path, sha256, size })
    }

    /// Whether the file exists and has the recorded size. Detects truncation without hashing.
    pub(super) fn has_expected_size(&self) -> bool {
        self.path.metadata().is_ok_and(|metadata| metadata.len() == self.size)
    }

    pub(super) fn has_expected_digest(&self) -> bool {
        hash_file::<Sha256>(&self.path).is_ok_and(|hasher| Digest::from(hasher) == self.sha256)
    }
}

/// Returns a reader over the contents of `files`, in order.
pub fn concatenate_files(files: &[LocalFile]) -> io::Result<Box<dyn Read + Send>> {
    files.iter().try_fold(Box::new(io::empty()) as Box<dyn Read + Send>, |reader, file| {
        Ok(Box::new(reader.chain(fs_err::File::open(&file.path)?)) as _)
    })
}
