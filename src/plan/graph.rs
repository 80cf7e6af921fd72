//! A validated graph of tasks.

use std::collections::HashSet;

use petgraph::algo::toposort;

use super::{action::Action, stops};
use crate::model::{Dag, Error, Result, RowKey, Task, TaskId};

/// A validated DAG of tasks: it has no cycle, and every stop has a safety check.
pub struct Plan {
    pub(super) dag: Dag<Action>,
    pub warnings: Vec<String>,
    /// The rows whose state the planner has compared with the desired one.
    pub(super) checked_rows: HashSet<RowKey>,
    /// The rows with a task that an unattended run omits because the task needs approval.
    pub(super) deferred_rows: HashSet<RowKey>,
}

impl Plan {
    pub(super) fn new(
        dag: Dag<Action>,
        warnings: Vec<String>,
        checked_rows: HashSet<RowKey>,
    ) -> Result<Self> {
        toposort(&dag, None).map_err(|cycle| {
            Error::new(
                format!("the task `{}` is part of a dependency cycle", dag[cycle.node_id()].id),
                "change `before` or `after` in the `role.toml` of your custom roles",
            )
        })?;
        dag.node_weights().try_for_each(stops::validate_task)?;
        Ok(Self { dag, warnings, checked_rows, deferred_rows: HashSet::new() })
    }

    /// Returns the `rows` to report as skipped: a row with a deferred task, or one that has no task and was
    /// not compared with the desired state.
    pub fn list_skipped_rows<'a>(&self, rows: impl Iterator<Item = &'a RowKey>) -> Vec<RowKey> {
        let rows_with_tasks: HashSet<_> = self.dag.node_weights().flat_map(|task| &task.rows).collect();
        let is_covered = |row: &RowKey| rows_with_tasks.contains(row) || self.checked_rows.contains(row);
        rows.filter(|row| self.deferred_rows.contains(row) || !is_covered(row)).cloned().collect()
    }

    pub fn dag(&self) -> &Dag<Action> {
        &self.dag
    }

    /// Returns the tasks in topological order, sorted by their depth in the DAG.
    pub fn list_tasks_in_order(&self) -> Vec<&Task<Action>> {
        let mut depths = vec![0; self.dag.node_count()];
        for task in toposort(&self.dag, None).unwrap_or_default() {
            self.dag.neighbors(task).for_each(|dependent| {
                depths[dependent.index()] = depths[dependent.index()].max(depths[task.index()] + 1)
            });
        }
        let mut order: Vec<TaskId> = self.dag.node_indices().collect();
        order.sort_by_key(|task| depths[task.index()]);
        order.into_iter().map(|task| &self.dag[task]).collect()
    }

    pub fn list_disruptive_tasks(&self) -> Vec<&Task<Action>> {
        self.list_tasks_in_order().into_iter().filter(|task| task.is_disruptive).collect()
    }

    /// Whether a master gets a copy of the cluster's keys.
    pub fn adds_master(&self) -> bool {
        self.dag
            .node_weights()
            .any(|task| matches!(task.action, Action::WriteNodeRecord { with_keys: true, .. }))
    }

    /// Whether the plan drains or deletes a Node, in which case the planner needs [`Facts::workloads`].
    pub fn needs_workloads(&self) -> bool {
        self.dag
            .node_weights()
            .any(|task| matches!(task.action, Action::Drain(_) | Action::DeleteNode { .. }))
    }
}
