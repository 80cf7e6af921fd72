//! The lock file next to the inventory, which pins artifact versions and digests. It holds no secrets, so it
//! can be committed.

use std::{collections::BTreeMap, io, path::Path};

use serde::{Deserialize, Serialize};

use super::disk::write_text_atomically;
use crate::model::{Artifact, Context, Digest, Error, Result, Version};

const FORMAT: u32 = 1;
const PREAMBLE: &str =
    "# Written by kprov to pin this cluster's programs and images. Keep it with the inventory.\n\n";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LockFile {
    format: u32,
    pub kubernetes: Version,
    #[serde(default)]
    pub artifacts: Vec<Pin>,
    /// The digests of add-ons' manifests and charts, by source.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub documents: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pin {
    #[serde(flatten)]
    pub artifact: Artifact,
    /// The `url` or `image` override from the inventory, recorded to detect when it changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

impl LockFile {
    pub fn new(kubernetes: Version, mut artifacts: Vec<Pin>) -> Self {
        artifacts.sort();
        Self { format: FORMAT, kubernetes, artifacts, documents: BTreeMap::new() }
    }

    /// Returns `None` if `path` does not exist.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        /// Parsed first, because another format version may have different fields.
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }

        let text = match fs_err::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let reason = format!("the lock file {} is damaged", path.display());
        let fix = "restore it, or delete it; a live cluster's versions are then read from its nodes";
        let Header { format } = toml::from_str(&text).or_error(&reason, fix)?;
        if format != FORMAT {
            return Err(Error::new(
                format!(
                    "the lock file {} has format {format}, and this kprov reads {FORMAT}",
                    path.display()
                ),
                "use the newer kprov that wrote it",
            ));
        }
        toml::from_str(&text).map(Some).or_error(reason, fix)
    }

    /// Writes the lock file to `path`, unless that file already has the same contents.
    pub fn write(&self, path: &Path) -> Result<()> {
        if Self::read(path)?.as_ref() == Some(self) {
            return Ok(());
        }
        let text = toml::to_string(self).or_internal_error("cannot serialise the lock file")?;
        write_text_atomically(path, &format!("{PREAMBLE}{text}"))
    }
}
