//! The download, upload and relay state that the tasks of one run share.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use tokio::sync::{OnceCell, Semaphore};

use super::{sources::SourceTable, sync::lock_ignoring_poison};
use crate::{
    artifact::LocalFile,
    model::{Artifact, NodeName, Result},
    plan::{Action, Plan},
    remote::Relay,
};

/// Few uploads share a slow link, so that the most urgent artifacts arrive first. The second upload keeps the
/// link busy while the first one starts or ends.
const MAX_SLOW_LINK_UPLOADS: usize = 2;

/// The state of this computer's network link to the nodes, which all uploads share.
pub struct Uplink {
    /// Measured before the first upload.
    pub(super) is_slow: OnceCell<bool>,
    pub(super) slow_link_permits: Semaphore,
}

impl Default for Uplink {
    fn default() -> Self {
        Self { is_slow: OnceCell::new(), slow_link_permits: Semaphore::new(MAX_SLOW_LINK_UPLOADS) }
    }
}

/// The result of starting one node's relay, which concurrent tasks await together.
type SharedRelay = Arc<OnceCell<Result<Box<dyn Relay>>>>;

/// The nodes that can pass artifacts on, and their relays.
#[derive(Default)]
pub struct Relays {
    pub(super) sources: SourceTable,
    /// A relay starts at its first transfer.
    pub(super) running: Mutex<BTreeMap<NodeName, SharedRelay>>,
    /// The number of `StageArtifact` tasks that have not ended.
    pending_task_count: AtomicUsize,
}

impl Relays {
    /// Starts with the sources that the tasks of `plan` list.
    pub(super) fn new(plan: &Plan) -> Self {
        let mut relays = Self::default();
        for task in plan.dag().node_weights() {
            if let Action::StageArtifact { artifact, sources, .. } = &task.action {
                sources.iter().for_each(|source| relays.sources.add_holder(artifact, source));
                *relays.pending_task_count.get_mut() += 1;
            }
        }
        relays
    }

    /// Records the end of a task that ran `action`. Stops the relays after the last `StageArtifact` task.
    pub(super) fn finish_task(&self, action: &Action) {
        if matches!(action, Action::StageArtifact { .. })
            && self.pending_task_count.fetch_sub(1, Ordering::Relaxed) == 1
        {
            lock_ignoring_poison(&self.running).clear();
        }
    }
}

/// The result of one download, which concurrent tasks await together.
pub(super) type SharedDownload = Arc<OnceCell<Result<Vec<LocalFile>>>>;

/// The state of this run's downloads to the local cache.
#[derive(Default)]
pub struct Downloads {
    /// Concurrent pushes of an artifact share one result, so a failing server is not retried once per node.
    pub(super) in_progress: Mutex<BTreeMap<Artifact, SharedDownload>>,
    /// The registries that this computer could not connect to.
    pub(super) unreachable_registries: Mutex<BTreeSet<String>>,
    /// The images that `stage_artifact` left for the node to pull once containerd runs.
    pub(super) deferred_images: Mutex<BTreeSet<(NodeName, Artifact)>>,
}
