//! A deadline that can be paused, such as while the user answers a prompt.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

/// Holds the expiry time, or `None` while paused.
pub(super) struct Deadline(watch::Sender<Option<Instant>>);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(watch::Sender::new(Some(Instant::now() + timeout)))
    }

    /// Awaits `future`. Returns `None` if the deadline expires first.
    pub async fn run_until_expired<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            output = future => Some(output),
            () = self.wait_for_expiry() => None,
        }
    }

    /// Awaits `future` without counting its duration against the deadline.
    pub async fn pause_during<T>(&self, future: impl Future<Output = T>) -> T {
        let remaining =
            self.0.send_replace(None).map(|expiry| expiry.saturating_duration_since(Instant::now()));
        let output = future.await;
        self.0.send_replace(remaining.map(|remaining| Instant::now() + remaining));
        output
    }

    async fn wait_for_expiry(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let expiry = *changes.borrow_and_update();
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = sleep_until(expiry.unwrap_or_else(Instant::now)), if expiry.is_some() => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn paused_time_does_not_count() {
        for (after_pause, expected) in [(3, Some(())), (5, None)] {
            let deadline = Deadline::after(Duration::from_secs(10));
            let work = async {
                sleep(Duration::from_secs(6)).await;
                deadline.pause_during(sleep(Duration::from_secs(600))).await;
                sleep(Duration::from_secs(after_pause)).await;
            };
            assert_eq!(deadline.run_until_expired(work).await, expected);
        }
    }
}
