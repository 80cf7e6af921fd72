//! The JSON representations of a report. Users' scripts depend on their keys.

use std::collections::HashSet;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;

use super::{
    event::Outcome,
    results::{Report, TaskReport},
    row::{Row, Status},
};
use crate::model::{ClusterName, Error, RowKey};

/// A run's results, as `--json` prints them.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Results")]
pub struct ResultDocument<'a> {
    run: &'a str,
    cluster: &'a Option<ClusterName>,
    status: Status,
    /// The sequence number of the last event that these results include.
    seq: u64,
    #[schemars(with = "String", extend("format" = "date-time"))]
    started: Timestamp,
    seconds: f64,
    error: &'a Option<Error>,
    warnings: &'a [String],
    /// One row for each role of each node, always in the same order.
    items: Vec<Row>,
    cluster_items: Vec<Row>,
}

/// A run's entry in a list of runs.
#[derive(Clone, Serialize, JsonSchema)]
pub struct Summary {
    pub run: String,
    pub cluster: Option<ClusterName>,
    pub command: String,
    pub status: Status,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started: Timestamp,
    pub seconds: f64,
}

/// A run's results with its task timings, for the web page.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "View")]
pub struct RunView<'a> {
    #[serde(flatten)]
    results: ResultDocument<'a>,
    command: &'a str,
    phase: &'a str,
    /// The tasks that have started.
    tasks: Vec<Span<'a>>,
}

/// A task's status and timing. `start` and `end` are seconds since the start of the run.
#[derive(Serialize, JsonSchema)]
struct Span<'a> {
    id: &'a str,
    #[serde(rename = "doing")]
    progress: &'a str,
    row: Option<&'a RowKey>,
    status: Status,
    start: f64,
    end: f64,
    /// Whether the task is on the run's critical path.
    critical: bool,
}

/// Whether each row of a document contains the output of its tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Logs {
    Include,
    Omit,
}

impl Report {
    pub fn to_document(&self, logs: Logs) -> ResultDocument<'_> {
        let rows = self.rows.iter().map(|row| Row {
            logs: (logs == Logs::Include).then(|| self.format_task_log(row.task_indices.iter().copied())),
            ..row.clone()
        });
        let (items, cluster_items) = rows.partition(|row| row.key.node.is_some());
        let Self { run, cluster, status, seq, started, error, warnings, .. } = self;
        let (status, seq, started, seconds) = (*status, *seq, *started, self.seconds());
        ResultDocument { run, cluster, status, seq, started, seconds, error, warnings, items, cluster_items }
    }

    pub fn to_summary(&self) -> Summary {
        let (run, cluster, command) = (self.run.clone(), self.cluster.clone(), self.command.clone());
        Summary { run, cluster, command, status: self.status, started: self.started, seconds: self.seconds() }
    }

    pub fn to_view(&self, logs: Logs) -> RunView<'_> {
        let critical: HashSet<_> =
            self.critical_path().into_iter().map(|task| task.info.id.as_str()).collect();
        let tasks = self.tasks.iter().filter_map(|task| self.build_span(task, &critical)).collect();
        RunView { results: self.to_document(logs), command: &self.command, phase: &self.phase, tasks }
    }

    /// Returns `None` if `task` has not started.
    fn build_span<'a>(&self, task: &'a TaskReport, critical: &HashSet<&str>) -> Option<Span<'a>> {
        let seconds =
            |timestamp: Timestamp| timestamp.duration_since(self.started).as_millis().max(0) as f64 / 1000.0;
        Some(Span {
            id: &task.info.id,
            progress: &task.progress,
            row: task.info.rows.first(),
            status: match task.outcome {
                Some(Outcome::Successful { .. }) => Status::Successful,
                Some(Outcome::Failed { .. }) => Status::Failed,
                None if !self.status.is_finished() => Status::Running,
                _ => Status::Aborted,
            },
            start: seconds(task.started?),
            end: seconds(task.ended.unwrap_or(self.updated)),
            critical: critical.contains(task.info.id.as_str()),
        })
    }
}
