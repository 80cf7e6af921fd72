//! The planners' input: what the cluster should become.

use std::collections::{BTreeMap, BTreeSet};

use super::drain::DrainOptions;
use crate::{
    inventory::{Cluster, SecretRef},
    model::{NodeName, Release, Secret},
    resource::addon::Addon,
};

/// The state that a deploy converges to, and the options of the run.
#[derive(Clone, Copy)]
pub struct DesiredState<'a> {
    pub cluster: &'a Cluster,
    pub release: &'a Release,
    pub secrets: &'a BTreeMap<SecretRef, Secret>,
    /// The nodes selected with `--only`. `None` selects all nodes.
    pub only: Option<&'a BTreeSet<NodeName>>,
    pub addons: &'a [Addon],
    /// Whether to reissue the certificates of the selected nodes, even if they are not due.
    pub renew_certificates: bool,
    pub drain_options: DrainOptions,
}
