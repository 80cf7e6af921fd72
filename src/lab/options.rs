//! The parameters of `lab up`.

use std::path::PathBuf;

use super::{Driver, OsAssignment};

#[derive(Clone, Debug)]
pub struct LabOptions {
    pub driver: Driver,
    /// A cloud image for the `vm` driver, instead of Debian's.
    pub image: Option<PathBuf>,
    /// The operating systems of container machines. Empty keeps the lab's, or Debian 12 for a new lab.
    pub os: Vec<OsAssignment>,
    /// The directory under which each lab's directory is created.
    pub state_dir: PathBuf,
    /// The directory under which machine images are cached.
    pub cache_dir: PathBuf,
}

/// Receives one-line progress messages.
pub type ProgressCallback<'a> = &'a (dyn Fn(&str) + Sync);
