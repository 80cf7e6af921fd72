//! Emits periodic progress reports, so that no task is silent for more than 30 s.

use std::{cell::RefCell, time::Duration};

use tokio::time::{Instant, interval_at};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

tokio::task_local! {
    /// Why the current task's last attempt failed.
    static WAIT_REASON: RefCell<Option<String>>;
}

/// Calls `report` with the elapsed seconds at each interval, until `future` ends.
pub async fn with_heartbeat<T>(future: impl Future<Output = T>, report: impl Fn(u64)) -> T {
    let (start_time, mut future) = (Instant::now(), std::pin::pin!(future));
    let mut ticks = interval_at(start_time + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
    loop {
        tokio::select! {
            biased;
            output = &mut future => return output,
            _ = ticks.tick() => report(start_time.elapsed().as_secs()),
        }
    }
}

/// Sets the wait reason that the current task's next heartbeat reports. Does nothing outside a task.
pub fn set_wait_reason(reason: String) {
    WAIT_REASON.try_with(|current| current.replace(Some(reason))).ok();
}

/// [`with_heartbeat`], where `report` is also given the latest wait reason.
pub(super) async fn with_wait_reason<T>(
    future: impl Future<Output = T>,
    report: impl Fn(u64, Option<String>),
) -> T {
    let report = |seconds| report(seconds, WAIT_REASON.with(RefCell::take));
    WAIT_REASON.scope(RefCell::default(), with_heartbeat(future, report)).await
}
