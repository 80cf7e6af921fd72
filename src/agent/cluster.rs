//! A cluster that the agent manages: keeps its state in sync with its directory, and publishes each change.

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

use super::{
    concurrency::lock_ignoring_poison,
    confinement::to_inventory_problem,
    directory::{ClusterDirectory, InventoryText, LoadedInventory},
    state::ManagedClusterState,
    status::ClusterStatus,
    status_events::StatusEventLog,
};
use crate::{inventory::Problem, model::Result};

pub struct ManagedCluster {
    pub directory: ClusterDirectory,
    state: Mutex<ManagedClusterState>,
    status_events: Arc<StatusEventLog>,
    /// The last result of [`ClusterDirectory::read_inventory`], or `None` before the first read. The mutex
    /// also serialises access to the directory.
    last_read: Mutex<Option<Option<Result<InventoryText>>>>,
    /// Held while a run starts, and throughout a preflight check, whose network probes bind ports that a run
    /// needs.
    pub run_mutex: Arc<tokio::sync::Mutex<()>>,
    /// Wakes the cluster's reconcile loop.
    pub reconcile_signal: Notify,
}

impl ManagedCluster {
    pub fn new(directory: ClusterDirectory, status_events: Arc<StatusEventLog>) -> Self {
        let state = Mutex::new(ManagedClusterState {
            saved: directory.load_state(),
            ..ManagedClusterState::default()
        });
        Self {
            directory,
            state,
            status_events,
            last_read: Mutex::default(),
            run_mutex: Arc::default(),
            reconcile_signal: Notify::new(),
        }
    }

    /// Locks the state for reading. Use [`Self::update_state`] to change it.
    pub fn lock_state(&self) -> MutexGuard<'_, ManagedClusterState> {
        lock_ignoring_poison(&self.state)
    }

    pub fn status(&self) -> ClusterStatus {
        self.lock_state().compute_status(&self.directory.name)
    }

    /// Applies `change`, then saves the state and publishes the status if either changed.
    pub fn update_state<T>(&self, change: impl FnOnce(&mut ManagedClusterState) -> T) -> T {
        let mut state = self.lock_state();
        let previous = state.saved.clone();
        let value = change(&mut state);
        if state.saved != previous {
            self.directory.save_state(&state.saved);
        }
        self.status_events.publish(&state.compute_status(&self.directory.name));
        value
    }

    /// Reloads the inventory if its text or confinement changed. This check is cheap because it does not read
    /// the files that the inventory refers to.
    pub fn reload_if_changed(&self) {
        if self
            .last_read
            .try_lock()
            .is_ok_and(|last_read| *last_read != Some(self.directory.read_inventory()))
        {
            self.reload_inventory();
        }
    }

    /// Reloads the inventory and its files, and returns the active inventory.
    pub fn reload_inventory(&self) -> Option<Arc<LoadedInventory>> {
        self.edit_directory(|_| ());
        self.lock_state().active_inventory.clone()
    }

    /// Runs `change` with exclusive access to the cluster's directory, then reloads the inventory. If the new
    /// inventory is invalid, the last valid one stays active.
    pub fn edit_directory<T>(&self, change: impl FnOnce(&ClusterDirectory) -> T) -> T {
        let mut last_read = lock_ignoring_poison(&self.last_read);
        let value = change(&self.directory);
        let loaded = last_read.insert(self.directory.read_inventory()).clone().map(|source| {
            source
                .map_err(|error| vec![to_inventory_problem(error)])
                .and_then(|source| self.directory.load_inventory(source))
        });
        match loaded {
            None => self.update_state(ManagedClusterState::stop_managing),
            Some(Ok(loaded)) => self.apply_load_result(Some(loaded), Vec::new()),
            Some(Err(problems)) => {
                let state = self.lock_state();
                let last_valid = state
                    .active_inventory
                    .is_none()
                    .then(|| state.saved.last_valid_inventory.clone())
                    .flatten();
                drop(state);
                self.apply_load_result(
                    last_valid.and_then(|source| self.directory.load_inventory(source).ok()),
                    problems,
                );
            }
        }
        value
    }

    /// Sets `problems`, and activates `inventory` if there is one.
    fn apply_load_result(&self, inventory: Option<LoadedInventory>, problems: Vec<Problem>) {
        self.update_state(|state| {
            state.problems = problems;
            if inventory.is_some_and(|inventory| state.activate_inventory(inventory)) {
                self.reconcile_signal.notify_one();
            }
        });
    }
}
