//! Helpers for mutexes and for work that must not run on the async worker threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::runtime::Handle;

use crate::model::{Context, Result};

/// Locks `mutex`, even if a thread panicked while holding it.
pub fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on the blocking pool, to keep disk I/O and parsing off the threads that serve requests. `work`
/// finishes even if the returned future is dropped.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The task was cancelled, so the runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Runs `work` on a thread of its own, because the futures of commands are not `Send`. A panic in `work`
/// becomes an error, so that it cannot end a reconcile loop.
pub async fn run_on_dedicated_thread<T: Send + 'static>(
    work: impl AsyncFnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(move || Handle::current().block_on(work()))
        .await
        .or_internal_error("a command panicked")?
}
