//! The state that the agent's HTTP handlers and reconcile loops share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    cluster::ManagedCluster,
    concurrency::lock_ignoring_poison,
    confinement,
    directory::PRIVATE_DIR,
    run_cache::RunCache,
    status_events::StatusEventLog,
    tokens::{self, Tokens},
};
use crate::{
    model::{ClusterName, Context, Result},
    store,
};

/// The limit on polls, plans and checks across all clusters. Each connects to every node of its cluster.
const MAX_CONCURRENT_SESSIONS: usize = 16;

/// The agent's configuration, its registered clusters and their runs.
pub struct Agent {
    pub(super) dir: PathBuf,
    pub(super) poll_interval: Duration,
    pub(super) shutdown: CancellationToken,
    pub(super) tokens: Tokens,
    pub(super) status_events: Arc<StatusEventLog>,
    pub(super) run_cache: RunCache,
    pub(super) clusters: Mutex<BTreeMap<ClusterName, Arc<ManagedCluster>>>,
    pub(super) session_permits: Arc<Semaphore>,
    /// The deploys in progress, which shutdown waits for.
    pub(super) deploy_tasks: TaskTracker,
    _lock_file: std::fs::File,
}

impl Agent {
    /// Creates `dir` if needed, locks it against other agents, and loads or generates the tokens. Clusters
    /// are polled every `poll_interval` until `shutdown` is cancelled.
    pub fn open(dir: &Path, poll_interval: Duration, shutdown: CancellationToken) -> Result<Arc<Self>> {
        store::create_private_dir(&dir.join(PRIVATE_DIR))?;
        let dir = fs_err::canonicalize(dir)?;
        let private_dir = dir.join(PRIVATE_DIR);
        let lock_file = fs_err::File::create(private_dir.join("lock"))?.into_file();
        lock_file.try_lock().or_error(
            format!("another agent is using {}", dir.display()),
            "stop it, or pass a different `--dir`",
        )?;
        confinement::write_ssh_config(&private_dir)?;
        Ok(Arc::new(Self {
            tokens: Tokens::open(&private_dir)?,
            status_events: Arc::new(StatusEventLog::open(private_dir.join("events.json"))),
            run_cache: RunCache::default(),
            clusters: Mutex::default(),
            session_permits: Semaphore::new(MAX_CONCURRENT_SESSIONS).into(),
            deploy_tasks: TaskTracker::new(),
            _lock_file: lock_file,
            dir,
            poll_interval,
            shutdown,
        }))
    }

    /// The paths of the full-access token and of the read-only token, in that order.
    pub fn token_files(&self) -> [PathBuf; 2] {
        tokens::get_token_paths(&self.dir.join(PRIVATE_DIR))
    }

    pub(super) fn find_cluster(&self, name: &ClusterName) -> Option<Arc<ManagedCluster>> {
        lock_ignoring_poison(&self.clusters).get(name).cloned()
    }

    pub(super) fn list_clusters(&self) -> Vec<Arc<ManagedCluster>> {
        lock_ignoring_poison(&self.clusters).values().cloned().collect()
    }
}
