//! The limits on concurrent tasks, in total and for each resource pool.

use tokio::sync::Semaphore;

use crate::model::Pool;

#[derive(Clone, Copy, Debug)]
pub struct ConcurrencyLimits {
    pub max_tasks: usize,
    pub max_uploads: usize,
    pub max_downloads: usize,
}

impl Default for ConcurrencyLimits {
    fn default() -> Self {
        Self { max_tasks: 256, max_uploads: 8, max_downloads: 64 }
    }
}

/// The semaphores of one run's resource pools, shared by the scheduler and the running tasks.
pub struct Pools {
    pub(super) max_tasks: usize,
    uploads: Semaphore,
    downloads: Semaphore,
}

impl Pools {
    pub fn new(limits: ConcurrencyLimits) -> Self {
        Self {
            max_tasks: limits.max_tasks,
            uploads: Semaphore::new(limits.max_uploads),
            downloads: Semaphore::new(limits.max_downloads),
        }
    }

    pub(super) fn get_semaphore(&self, pool: Pool) -> &Semaphore {
        match pool {
            Pool::Upload => &self.uploads,
            Pool::Download => &self.downloads,
        }
    }
}
