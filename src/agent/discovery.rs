//! Finds the cluster directories under the agent's `--dir`, and starts a reconcile loop for each.

use std::sync::Arc;

use super::{
    cluster::ManagedCluster, concurrency::lock_ignoring_poison, directory::ClusterDirectory, reconcile,
    service::Agent,
};
use crate::model::ClusterName;

impl Agent {
    /// Registers each subdirectory that has a valid cluster name, and reloads the inventories that changed.
    pub(super) fn scan_clusters(self: &Arc<Self>) {
        for entry in std::fs::read_dir(&self.dir).into_iter().flatten().flatten() {
            let file_name = entry.file_name().to_string_lossy().into_owned();
            if let Some(name) =
                file_name.parse::<ClusterName>().ok().filter(|name| name.as_str() == file_name)
                && entry.path().is_dir()
            {
                self.register_cluster(&name);
            }
        }
        self.list_clusters().iter().for_each(|cluster| cluster.reload_if_changed());
    }

    /// Returns the cluster `name`, and starts its reconcile loop if it is new. A cluster stays registered
    /// after its inventory is deleted, so that it never has two loops or two concurrent runs.
    pub(super) fn register_cluster(self: &Arc<Self>, name: &ClusterName) -> Arc<ManagedCluster> {
        let start_reconciling = || {
            let cluster = Arc::new(ManagedCluster::new(
                ClusterDirectory::new(&self.dir, name),
                self.status_events.clone(),
            ));
            tokio::spawn(reconcile::run_reconcile_loop(self.clone(), cluster.clone()));
            cluster
        };
        lock_ignoring_poison(&self.clusters).entry(name.clone()).or_insert_with(start_reconciling).clone()
    }
}
