//! One time limit for all the waits of an object set, and the display of what they wait for.

use std::{cell::RefCell, time::Duration};

use tokio::time::Instant;

use super::{executor::Executor, sync::lock_ignoring_poison, wait::retry_until_timeout};
use crate::{
    engine::{self, TaskLog},
    model::{AddonName, Error, ErrorKind, Result},
};

/// The minimum time between two progress messages.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// How long a request that is in progress at the deadline may take to return its own, more specific error.
const GRACE_PERIOD: Duration = Duration::from_secs(7);

pub(super) struct Deadline<'a> {
    pub(super) log: TaskLog<'a>,
    end_time: Instant,
    /// When progress was last shown, and its text.
    progress: RefCell<(Instant, String)>,
}

impl<'a> Deadline<'a> {
    pub(super) fn new(timeout: Duration, log: TaskLog<'a>) -> Self {
        let now = Instant::now();
        Self { log, end_time: now + timeout, progress: RefCell::new((now, String::new())) }
    }

    pub(super) fn remaining(&self) -> Duration {
        self.end_time.saturating_duration_since(Instant::now())
    }

    /// Retries `attempt` on transient errors until the deadline.
    pub(super) async fn retry<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.retry_for(Duration::MAX, attempt).await
    }

    /// Like [`Self::retry`], but for at most `limit`.
    pub(super) async fn retry_for<T>(
        &self,
        limit: Duration,
        attempt: impl AsyncFn() -> Result<T>,
    ) -> Result<T> {
        let attempt = async || attempt().await.inspect_err(|error| self.report_wait(&error.reason));
        retry_until_timeout(limit.min(self.remaining()), attempt).await
    }

    /// Shows `reason` as what the task is waiting for.
    pub(super) fn report_wait(&self, reason: &str) {
        engine::set_wait_reason(reason.into());
        let (shown_at, text) = &mut *self.progress.borrow_mut();
        if shown_at.elapsed() >= PROGRESS_INTERVAL && text != reason {
            (*shown_at, *text) = (Instant::now(), reason.into());
            self.log.set_progress(reason.into());
        }
    }
}

impl Executor<'_> {
    /// Runs `work` within what the earlier tasks of the add-on `name` have left of its `timeout`.
    pub(super) async fn run_within_addon_timeout<T>(
        &self,
        name: &AddonName,
        timeout: Duration,
        log: TaskLog<'_>,
        work: impl AsyncFnOnce(&Deadline) -> Result<T>,
    ) -> Result<T> {
        let time_spent = lock_ignoring_poison(&self.addon_time_spent).get(name).copied().unwrap_or_default();
        let (start_time, deadline) = (Instant::now(), Deadline::new(timeout.saturating_sub(time_spent), log));
        let result = tokio::time::timeout(deadline.remaining() + GRACE_PERIOD, work(&deadline)).await;
        lock_ignoring_poison(&self.addon_time_spent).insert(name.clone(), time_spent + start_time.elapsed());
        result.unwrap_or_else(|_| {
            let reason = format!("{name} did not finish within its timeout of {} s", timeout.as_secs());
            let error = Error::new(reason, "raise the add-on's `timeout`, and run the command again");
            Err(error.with_kind(ErrorKind::Timeout).with_detail(deadline.progress.borrow().1.clone()))
        })
    }
}
