//! The events of a run. A journal stores one per line as JSON, so their serialised names must not change.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{ClusterName, Error, NodeName, RowKey};

/// The version of the journal format.
pub const JOURNAL_FORMAT: u32 = 1;

/// One line of a journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JournalEntry {
    /// The sequence number, which starts at 1 and has no gaps.
    pub seq: u64,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Started {
        format: u32,
        run: String,
        cluster: ClusterName,
        command: String,
        #[serde(rename = "process")]
        pid: u32,
        rows: Vec<RowKey>,
    },
    /// Describes a step that precedes planning, when the run has no tasks yet.
    Phase {
        text: String,
    },
    Warning {
        text: String,
    },
    /// `node` is excluded from the run because of `error`.
    NodeFailed {
        node: NodeName,
        error: Error,
    },
    /// The plan is ready. Later events refer to a task by its index in `tasks`.
    Planned {
        tasks: Vec<TaskInfo>,
        /// The rows that have no task and whose state was not checked.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        skipped: Vec<RowKey>,
    },
    TaskStarted {
        task: usize,
    },
    /// Replaces the progress message of a task.
    #[serde(rename = "task_doing")]
    TaskProgress {
        task: usize,
        text: String,
        /// Set in the periodic heartbeat of a long-running task.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        waited_seconds: Option<u64>,
    },
    /// Appends `text` to the log of a task.
    #[serde(rename = "task_said")]
    TaskOutput {
        task: usize,
        text: String,
    },
    TaskEnded {
        task: usize,
        outcome: Outcome,
    },
    /// The run has ended. `error` is set if something other than a task ended it.
    Finished {
        error: Option<Error>,
        interrupted: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskInfo {
    pub id: String,
    pub title: String,
    pub rows: Vec<RowKey>,
    /// The indices of the tasks that must finish before this one starts.
    #[serde(rename = "after")]
    pub dependencies: Vec<usize>,
}

/// How a task ended. In `Aborted`, `cause` is the index of the task whose failure kept it from running.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Outcome {
    Successful {
        changed: bool,
    },
    Failed {
        error: Error,
        /// Whether the task changed something before it failed.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        changed: bool,
    },
    Aborted {
        cause: usize,
    },
}
