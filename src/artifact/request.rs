//! The inputs for resolving and fetching a cluster's artifacts.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use crate::{
    inventory::{Cluster, SecretRef},
    model::{Arch, Artifact, Secret},
};

/// Describes the artifacts that a cluster needs, and where they are cached and pinned.
pub struct ArtifactRequest<'a> {
    pub cluster: &'a Cluster,
    pub arches: BTreeSet<Arch>,
    /// The artifacts that the nodes' records list as installed.
    pub installed: &'a [Artifact],
    /// The registries' passwords.
    pub secrets: &'a BTreeMap<SecretRef, Secret>,
    pub cache_dir: &'a Path,
    pub lock_file: &'a Path,
}
