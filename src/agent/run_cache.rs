//! A cache of run results for HTTP clients. Results are read from the journals, so no client shares a lock or
//! a queue with a run.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::watch;

use super::concurrency::lock_ignoring_poison;
use crate::{
    model::{ClusterName, Result},
    report::Logs,
    report::{Report, Summary},
    store::journal::{self, Reader},
};

/// How often a live journal is read and its result serialised, regardless of the number of clients.
const JOURNAL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How many finished runs stay in memory.
const MAX_CACHED_FINISHED_RUNS: usize = 16;

#[derive(Default)]
pub struct RunCache {
    /// Runs by id, most recently opened first.
    cached_runs: Mutex<VecDeque<(String, Arc<TailedRun>)>>,
    /// Held while a journal is first read, so that concurrent requests read it only once.
    open_mutex: Mutex<()>,
    /// What listing has read from each journal, by run id.
    list_entries: Mutex<HashMap<String, ListEntry>>,
}

struct ListEntry {
    cluster: Option<ClusterName>,
    /// Set once the run has finished, after which its summary cannot change.
    final_summary: Option<Summary>,
}

/// A run whose journal is tailed until the run finishes.
#[derive(Default)]
pub struct TailedRun {
    history: RwLock<RunHistory>,
    pub latest: watch::Sender<ResultSnapshot>,
}

/// Everything that has been read from a run's journal.
#[derive(Default)]
pub struct RunHistory {
    pub report: Report,
    /// Each event's sequence number and JSON.
    pub events: Vec<(u64, String)>,
}

/// The latest result of a run, shared by all clients.
#[derive(Clone, Default)]
pub struct ResultSnapshot {
    pub seq: u64,
    pub is_finished: bool,
    /// The result as JSON, without logs.
    pub document: Bytes,
}

impl RunCache {
    pub fn get_cached(&self, run_id: &str) -> Option<Arc<TailedRun>> {
        lock_ignoring_poison(&self.cached_runs)
            .iter()
            .find(|(id, _)| id == run_id)
            .map(|(_, tailed_run)| tailed_run.clone())
    }

    /// Returns the run `run_id`. If it is not cached, reads its journal, and tails it on a new thread until
    /// the run finishes. Blocks on disk I/O.
    pub fn tail_run(&self, run_id: &str) -> Result<Arc<TailedRun>> {
        let _open_guard = lock_ignoring_poison(&self.open_mutex);
        if let Some(tailed_run) = self.get_cached(run_id) {
            return Ok(tailed_run);
        }
        let (mut reader, tailed_run) = (Reader::open(run_id)?, Arc::<TailedRun>::default());
        tailed_run.read_new_entries(&mut reader)?;
        if !tailed_run.is_finished() {
            let tailed_run = tailed_run.clone();
            std::thread::Builder::new().spawn(move || tailed_run.tail_until_finished(reader))?;
        }
        let mut cached_runs = lock_ignoring_poison(&self.cached_runs);
        cached_runs.push_front((run_id.into(), tailed_run.clone()));
        let mut finished_count = 0;
        cached_runs.retain(|(_, tailed_run)| {
            !tailed_run.is_finished() || {
                finished_count += 1;
                finished_count <= MAX_CACHED_FINISHED_RUNS
            }
        });
        Ok(tailed_run)
    }

    /// Lists up to `limit` runs of the clusters that `includes_cluster` accepts, newest first. Blocks on disk
    /// I/O.
    pub fn list_runs(
        &self,
        includes_cluster: impl Fn(&ClusterName) -> bool,
        limit: usize,
    ) -> Result<Vec<Summary>> {
        let (mut list_entries, run_ids) =
            (lock_ignoring_poison(&self.list_entries), journal::list_run_ids()?);
        list_entries.retain(|run_id, _| run_ids.binary_search(run_id).is_ok());
        let summaries = run_ids.iter().rev().filter_map(|run_id| {
            let entry = list_entries.entry(run_id.clone()).or_insert_with(|| ListEntry {
                cluster: journal::read_header(run_id).map(|head| head.cluster),
                final_summary: None,
            });
            entry.cluster.as_ref().filter(|cluster| includes_cluster(cluster))?;
            let summary = entry
                .final_summary
                .clone()
                .or_else(|| Some(self.tail_run(run_id).ok()?.history().report.to_summary()));
            entry.final_summary = summary.clone().filter(|summary| summary.status.is_finished());
            summary
        });
        Ok(summaries.take(limit).collect())
    }
}

impl TailedRun {
    pub fn history(&self) -> RwLockReadGuard<'_, RunHistory> {
        self.history.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_finished(&self) -> bool {
        self.latest.borrow().is_finished
    }

    fn tail_until_finished(&self, mut reader: Reader) {
        while !self.is_finished() {
            std::thread::sleep(JOURNAL_POLL_INTERVAL);
            if let Err(error) = self.read_new_entries(&mut reader) {
                tracing::warn!("{error}");
                self.latest.send_modify(|latest| latest.is_finished = true);
            }
        }
    }

    fn read_new_entries(&self, reader: &mut Reader) -> Result<()> {
        let entries = reader.read_new_entries()?;
        if entries.is_empty() && reader.is_alive() {
            return Ok(());
        }
        let mut history = self.history.write().unwrap_or_else(PoisonError::into_inner);
        for entry in &entries {
            history.report.apply(entry);
            history.events.push((entry.seq, serde_json::to_string(entry).unwrap_or_default()));
        }
        drop(history);
        let report = &self.history().report;
        let document = serde_json::to_vec(&report.to_document(Logs::Omit)).unwrap_or_default().into();
        // An empty journal gets here only if its writer has exited, so no events will follow.
        let is_finished = report.status.is_finished() || report.seq == 0;
        self.latest.send_replace(ResultSnapshot { seq: report.seq, is_finished, document });
        Ok(())
    }
}
