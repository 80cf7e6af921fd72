//! The retry loop. Each caller supplies its own policy.

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Calls `attempt` until `get_delay` returns `None`, and returns the last result. `get_delay` receives each
/// result and the time since the first attempt began, and returns the delay before the next attempt.
pub async fn retry<F: Future>(
    mut attempt: impl FnMut() -> F,
    mut get_delay: impl FnMut(&F::Output, Duration) -> Option<Duration>,
) -> F::Output {
    let start_time = Instant::now();
    loop {
        let delay = {
            let result = attempt().await;
            let Some(delay) = get_delay(&result, start_time.elapsed()) else { return result };
            delay
        };
        sleep(delay).await;
    }
}
