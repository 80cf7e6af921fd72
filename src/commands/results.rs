//! `result`, `runs`, `logs` and `cancel`: read a run's journal, during the run or after it.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::{
    model::{ClusterName, Result},
    report::{JournalEntry, Report},
    store::journal::{self, Reader},
};

/// Reads the report of `run_id`, or of the latest run of `cluster`. If `follow` is set, waits until the run
/// ends and passes new entries to `follow` while it is in progress.
pub async fn read_report(
    run_id: Option<&str>,
    cluster: Option<&ClusterName>,
    follow: Option<&dyn Fn(&JournalEntry)>,
) -> Result<Report> {
    let mut reader = run_id.map_or_else(|| Reader::open_latest(cluster), Reader::open)?;
    let mut report = Report::default();
    loop {
        let entries = reader.read_new_entries()?;
        entries.iter().for_each(|entry| report.apply(entry));
        let Some(on_event) = follow.filter(|_| !report.status.is_finished()) else { return Ok(report) };
        entries.iter().for_each(on_event);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// Returns each run's report without rows and tasks, newest first. An unreadable journal fails only its own
/// element.
pub async fn list_reports() -> Result<Vec<Result<Report>>> {
    let mut reports = Vec::new();
    for run_id in journal::list_run_ids()?.iter().rev() {
        reports.push(read_report(Some(run_id), None, None).await.map(|report| Report {
            rows: Vec::new(),
            tasks: Vec::new(),
            ..report
        }));
    }
    Ok(reports)
}

/// Requests cancellation through a marker file, because a signal would stop every run of an agent process.
pub fn request_cancellation(run_id: &str) -> Result<()> {
    if Reader::open(run_id)?.is_alive() { journal::request_cancellation(run_id) } else { Ok(()) }
}

/// Polls for the marker file that `request_cancellation` writes, then cancels `cancel_token`.
pub(super) async fn watch_for_cancellation(run_id: String, cancel_token: CancellationToken) {
    while !journal::is_cancellation_requested(&run_id) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    cancel_token.cancel();
}
