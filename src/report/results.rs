//! Folds a run's events into a [`Report`].

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::Timestamp;

use super::{
    event::{Event, JournalEntry, Outcome, TaskInfo},
    row::{Row, Status},
};
use crate::model::{ClusterName, Error, ErrorKind, NodeName, RowKey};

/// The state of one task.
#[derive(Clone, Debug)]
pub struct TaskReport {
    pub info: TaskInfo,
    /// The latest progress message, initially the task's title.
    pub progress: String,
    pub started: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub outcome: Option<Outcome>,
    pub output: Vec<(Timestamp, String)>,
    /// The indices of this task's rows in `Report::rows`.
    row_indices: Vec<usize>,
}

/// The state of a run after the events that have been applied so far.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub run: String,
    pub cluster: Option<ClusterName>,
    pub command: String,
    pub pid: u32,
    pub status: Status,
    /// The sequence number of the last applied event.
    pub seq: u64,
    pub started: Timestamp,
    pub updated: Timestamp,
    pub phase: String,
    pub error: Option<Error>,
    /// Whether `error` came from the run itself, rather than from the first failed row.
    pub has_run_error: bool,
    pub warnings: Vec<String>,
    pub rows: Vec<Row>,
    pub tasks: Vec<TaskReport>,
    pub(crate) row_index_by_key: HashMap<RowKey, usize>,
    pub(crate) row_indices_by_node: HashMap<NodeName, Vec<usize>>,
}

impl Report {
    /// Updates the report with the next journal entry.
    pub fn apply(&mut self, entry: &JournalEntry) {
        let timestamp = entry.timestamp;
        (self.seq, self.updated) = (entry.seq, timestamp);
        match &entry.event {
            Event::Started { run, cluster, command, pid, rows, .. } => {
                (self.run, self.cluster, self.command, self.pid) =
                    (run.clone(), Some(cluster.clone()), command.clone(), *pid);
                (self.status, self.started) = (Status::Running, timestamp);
                self.rows = rows.iter().map(Row::new).collect();
                self.row_index_by_key = rows.iter().cloned().zip(0..).collect();
                for (index, node) in
                    rows.iter().enumerate().filter_map(|(index, row)| Some((index, row.node.clone()?)))
                {
                    self.row_indices_by_node.entry(node).or_default().push(index);
                }
            }
            Event::Phase { text } => self.phase = text.clone(),
            Event::Warning { text } => self.warnings.push(text.clone()),
            Event::NodeFailed { node, error } => self.fail_node(node, error),
            Event::Planned { tasks, skipped } => self.add_planned_tasks(tasks, skipped),
            Event::TaskStarted { task } => {
                self.update_task(*task, timestamp, |task| task.started = Some(timestamp))
            }
            Event::TaskProgress { task, text, .. } => {
                self.update_task(*task, timestamp, |task| task.progress = text.clone())
            }
            Event::TaskOutput { task, text } => {
                self.update_task(*task, timestamp, |task| task.output.push((timestamp, text.clone())))
            }
            Event::TaskEnded { task, outcome } => self.end_task(*task, outcome, timestamp),
            Event::Finished { error, interrupted } => {
                self.finish_run(error.clone());
                if *interrupted {
                    self.status = Status::Aborted;
                }
            }
        }
    }

    fn fail_node(&mut self, node: &NodeName, error: &Error) {
        self.error
            .get_or_insert_with(|| Error { reason: format!("{node}: {}", error.reason), ..error.clone() });
        for &row in self.row_indices_by_node.get(node).into_iter().flatten() {
            self.rows[row].finish(Status::Failed, Some(error));
        }
    }

    fn add_planned_tasks(&mut self, tasks: &[TaskInfo], skipped: &[RowKey]) {
        self.phase.clear();
        // An earlier phase may have skipped a row that this one checks.
        let skipped_keys: HashSet<_> = skipped.iter().collect();
        self.rows.iter_mut().for_each(|row| row.skipped &= skipped_keys.contains(&row.key));
        for &index in skipped.iter().filter_map(|key| self.row_index_by_key.get(key)) {
            self.rows[index].skipped |= !self.rows[index].status.is_finished();
        }
        // A run of several phases plans more than once, and numbers its tasks consecutively.
        for (index, info) in (self.tasks.len()..).zip(tasks) {
            let row_indices: Vec<_> =
                info.rows.iter().filter_map(|key| self.row_index_by_key.get(key).copied()).collect();
            row_indices.iter().for_each(|&row| self.rows[row].add_task(index));
            let progress = info.title.clone();
            self.tasks.push(TaskReport {
                info: info.clone(),
                progress,
                started: None,
                ended: None,
                outcome: None,
                output: Vec::new(),
                row_indices,
            });
        }
        self.rows
            .iter_mut()
            .filter(|row| row.task_indices.is_empty())
            .for_each(|row| row.finish(Status::Successful, None));
    }

    /// Applies `change` to a task and, if the task has started, marks its unfinished rows as running.
    fn update_task(&mut self, task: usize, timestamp: Timestamp, change: impl FnOnce(&mut TaskReport)) {
        let Some(task) = self.tasks.get_mut(task) else { return };
        change(task);
        for &row in task.row_indices.iter().filter(|_| task.started.is_some()) {
            let row = &mut self.rows[row];
            if !row.status.is_finished() {
                row.status = Status::Running;
                row.seconds = compute_elapsed_seconds(*row.started.get_or_insert(timestamp), timestamp);
            }
        }
    }

    fn end_task(&mut self, task: usize, outcome: &Outcome, timestamp: Timestamp) {
        self.update_task(task, timestamp, |task| {
            (task.ended, task.outcome) = (Some(timestamp), Some(outcome.clone()))
        });
        let Some(task) = self.tasks.get(task) else { return };
        let error_with_task_id = |task: &TaskReport| match &task.outcome {
            Some(Outcome::Failed { error, .. }) => {
                Some(Error { reason: format!("{}: {}", task.info.id, error.reason), ..error.clone() })
            }
            _ => None,
        };
        self.error = self.error.take().or_else(|| error_with_task_id(task));
        for &row in &task.row_indices {
            let row = &mut self.rows[row];
            row.ended_task_count += 1;
            match outcome {
                Outcome::Successful { changed } => row.changed |= changed,
                Outcome::Failed { error, changed } => {
                    row.changed |= changed;
                    row.finish(Status::Failed, Some(error));
                }
                Outcome::Aborted { cause } => {
                    row.blocking_error = row.blocking_error.take().or_else(|| {
                        self.tasks.get(*cause).and_then(error_with_task_id).as_ref().map(build_aborted_error)
                    });
                }
            }
            if row.ended_task_count == row.task_indices.len() {
                let blocking_error = row.blocking_error.clone();
                row.finish(
                    if blocking_error.is_some() { Status::Aborted } else { Status::Successful },
                    blocking_error.as_ref(),
                );
            }
        }
    }

    /// Sets the run's final status, and aborts the rows that have not finished.
    fn finish_run(&mut self, error: Option<Error>) {
        self.phase.clear();
        self.has_run_error = error.is_some();
        self.error = error.or(self.error.take());
        self.status = if self.error.is_some() { Status::Failed } else { Status::Successful };
        let cause = self.error.as_ref().map(build_aborted_error);
        for row in &mut self.rows {
            let blocking_error = row.blocking_error.clone();
            row.finish(Status::Aborted, blocking_error.as_ref().or(cause.as_ref()));
        }
    }

    /// The progress message of the running task of `row` that started last.
    pub fn get_progress(&self, row: &Row) -> Option<&str> {
        let running = row
            .task_indices
            .iter()
            .map(|&task| &self.tasks[task])
            .filter(|task| task.started.is_some() && task.ended.is_none());
        running.max_by_key(|task| task.started).map(|task| task.progress.as_str())
    }

    /// The title, output and outcome of each of the tasks at `task_indices`, as lines in time order.
    pub fn format_task_log(&self, task_indices: impl IntoIterator<Item = usize>) -> Vec<String> {
        let mut lines = Vec::new();
        for task in task_indices.into_iter().map(|task| &self.tasks[task]) {
            let outcome_message = match &task.outcome {
                Some(Outcome::Successful { .. }) => Some("done".into()),
                Some(Outcome::Failed { error, .. }) => Some(format!("failed: {error}")),
                _ => None,
            };
            let messages = task
                .started
                .map(|timestamp| (timestamp, task.info.title.clone()))
                .into_iter()
                .chain(task.output.clone())
                .chain(task.ended.zip(outcome_message));
            for (timestamp, text) in messages {
                lines.extend(text.lines().map(|line| {
                    (
                        timestamp,
                        format!(
                            "{:7.1}s {}: {line}",
                            compute_elapsed_seconds(self.started, timestamp),
                            task.info.id
                        ),
                    )
                }));
            }
        }
        lines.sort_by_key(|(timestamp, _)| *timestamp);
        lines.into_iter().map(|(_, line)| line).collect()
    }

    /// The log of the rows that match `role` and `node`, or `None` if no row matches.
    pub fn format_row_log(&self, role: Option<&str>, node: Option<&NodeName>) -> Option<Vec<String>> {
        let matches = |row: &&Row| {
            (node.is_none() || row.key.node.as_ref() == node) && role.is_none_or(|role| role == row.key.role)
        };
        let mut rows = self.rows.iter().filter(matches).peekable();
        rows.peek()?;
        Some(
            self.format_task_log(
                rows.flat_map(|row| row.task_indices.iter().copied()).collect::<BTreeSet<_>>(),
            ),
        )
    }

    /// The chain of dependent tasks that determined the run's duration, merged with the chain that led to its
    /// first failure, in the order in which they started.
    pub fn critical_path(&self) -> Vec<&TaskReport> {
        let started_tasks = || self.tasks.iter().enumerate().filter(|(_, task)| task.started.is_some());
        let last_task = started_tasks().max_by_key(|(_, task)| task.ended.unwrap_or(self.updated));
        let first_failure = started_tasks()
            .filter(|(_, task)| matches!(task.outcome, Some(Outcome::Failed { .. })))
            .min_by_key(|(_, task)| task.ended);
        let list_chain = |(index, _)| {
            std::iter::successors(Some(index), |&index| self.find_last_dependency(index))
                .take(self.tasks.len())
        };
        let indices: BTreeSet<_> = last_task.into_iter().chain(first_failure).flat_map(list_chain).collect();
        let mut path: Vec<_> = indices.into_iter().map(|index| &self.tasks[index]).collect();
        path.sort_by_key(|task| (task.started, task.ended));
        path
    }

    /// The index of the dependency that ended last before the task at `index` started. An aborted dependency
    /// never ran, so the task whose failure aborted it takes its position.
    fn find_last_dependency(&self, index: usize) -> Option<usize> {
        let task = &self.tasks[index];
        let end_times = task.info.dependencies.iter().filter_map(|&dependency| {
            let index = match self.tasks.get(dependency)?.outcome {
                Some(Outcome::Aborted { cause }) => cause,
                _ => dependency,
            };
            Some((self.tasks.get(index)?.ended?, index))
        });
        end_times.filter(|(ended, _)| Some(*ended) <= task.started).max().map(|(_, index)| index)
    }

    pub fn seconds(&self) -> f64 {
        compute_elapsed_seconds(self.started, self.updated)
    }
}

/// The error of a row that was aborted because of `cause`.
pub fn build_aborted_error(cause: &Error) -> Error {
    Error::new(format!("stopped by: {}", cause.reason), &cause.fix).with_kind(ErrorKind::DependencyFailed)
}

/// The seconds from `from` to `to`, rounded to one decimal and never negative.
pub fn compute_elapsed_seconds(from: Timestamp, to: Timestamp) -> f64 {
    (to.duration_since(from).as_secs_f64().max(0.0) * 10.0).round() / 10.0
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::Report;

    /// Returns the ids on the critical path. Each of `tasks` is a one-letter id and its dependencies. `events`
    /// has one event per second: a task index, and its outcome or null for its start.
    fn compute_critical_path(tasks: &[(&str, &[usize])], events: &[(usize, Value)]) -> String {
        let tasks: Vec<_> = tasks
            .iter()
            .map(|(id, after)| json!({ "id": id, "title": "", "rows": [], "after": after }))
            .collect();
        let task_events = events.iter().map(|(task, outcome)| {
            let event = if outcome.is_null() { "task_started" } else { "task_ended" };
            json!({ "event": event, "task": task, "outcome": outcome })
        });
        let mut report = Report::default();
        for (mut entry, seq) in
            [json!({ "event": "planned", "tasks": tasks })].into_iter().chain(task_events).zip(1..)
        {
            (entry["seq"], entry["at"]) = (json!(seq), json!(jiff::Timestamp::from_second(seq).unwrap()));
            report.apply(&serde_json::from_value(entry).unwrap());
        }
        report.critical_path().iter().map(|task| task.info.id.as_str()).collect()
    }

    #[test]
    fn the_critical_path_includes_failed_and_unfinished_tasks() {
        let start = |task| (task, Value::Null);
        let succeed = |task| (task, json!({ "status": "successful", "changed": false }));
        let fail =
            |task| (task, json!({ "status": "failed", "error": { "reason": "", "detail": "", "fix": "" } }));
        let abort = |task, cause: usize| (task, json!({ "status": "aborted", "cause": cause }));
        let tasks: &[(&str, &[usize])] = &[("a", &[]), ("b", &[0]), ("c", &[1]), ("d", &[2]), ("e", &[])];
        let unfinished = [start(0), succeed(0), start(1)];
        let failed = [&unfinished[..], &[fail(1), abort(2, 1)]].concat();
        for (events, later_events, expected) in [
            (&unfinished[..], vec![], "ab"),
            (&failed, vec![], "ab"),
            (&failed, vec![start(3), succeed(3)], "abd"),
            (&failed, vec![start(4), succeed(4)], "abe"),
        ] {
            assert_eq!(compute_critical_path(tasks, &[events, &later_events].concat()), expected);
        }
    }
}
