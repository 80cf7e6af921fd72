//! One row of a run's results: a role on a node, or a cluster-wide item.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::model::{Error, RowKey};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Pending,
    Running,
    Successful,
    Failed,
    Aborted,
}

impl Status {
    pub fn is_finished(self) -> bool {
        self > Self::Running
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct Row {
    #[serde(flatten)]
    pub key: RowKey,
    pub status: Status,
    /// Whether a successful row was not checked, or some of its work waits for an approval.
    pub skipped: bool,
    pub changed: bool,
    pub seconds: f64,
    pub error: Option<Error>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logs: Option<Vec<String>>,
    /// The indices of this row's tasks in `Report::tasks`.
    #[serde(skip)]
    pub task_indices: Vec<usize>,
    /// How many of this row's tasks have ended.
    #[serde(skip)]
    pub ended_task_count: usize,
    #[serde(skip)]
    pub(super) started: Option<Timestamp>,
    /// The error that keeps one of this row's tasks from running. It is reported only after the row's other
    /// tasks have ended, because a failure of one of them takes precedence.
    #[serde(skip)]
    pub(super) blocking_error: Option<Error>,
}

impl Row {
    /// Adds the task at `index` to this row. A row that an earlier phase completed becomes pending again.
    pub(super) fn add_task(&mut self, index: usize) {
        self.task_indices.push(index);
        if self.status == Status::Successful {
            (self.status, self.skipped) = (Status::Pending, false);
        }
    }
    pub(super) fn new(key: &RowKey) -> Self {
        let (key, status) = (key.clone(), Status::Pending);
        Self {
            key,
            status,
            skipped: false,
            changed: false,
            seconds: 0.0,
            error: None,
            logs: None,
            task_indices: Vec::new(),
            ended_task_count: 0,
            started: None,
            blocking_error: None,
        }
    }

    /// The status for display: `skipped` for a finished row that was skipped, otherwise `status`.
    pub fn status_label(&self) -> String {
        if self.skipped && self.status.is_finished() { "skipped".into() } else { self.status.to_string() }
    }

    /// Sets the final status, unless the row already has one.
    pub(super) fn finish(&mut self, status: Status, error: Option<&Error>) {
        if !self.status.is_finished() {
            (self.status, self.error) = (status, error.cloned());
            self.skipped &= status == Status::Successful;
        }
    }
}
