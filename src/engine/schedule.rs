//! Decides which task starts next and which tasks a failure aborts. Uses no clock and no I/O.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::Duration,
};

use petgraph::{Direction, algo::toposort, visit::EdgeRef};
use tokio::sync::SemaphorePermit;

use super::pools::Pools;
use crate::model::{Dag, Edge, Pool, Priority, TaskId};

/// The order in which ready tasks start, greatest first: priority, critical path, then order of creation.
type Rank = (Priority, Duration, Reverse<TaskId>);

#[derive(Clone, Default)]
struct TaskState {
    /// The number of unfinished `Requires` and `After` dependencies.
    pending_all_count: usize,
    /// The number of unfinished `AnyOf` dependencies; zero once one of them has succeeded.
    pending_any_count: usize,
    /// Whether the task has been queued, started or aborted.
    was_queued_or_aborted: bool,
    /// The highest priority among this task and those that depend on it.
    priority: Priority,
    /// The estimated duration of the longest path that starts at this task.
    critical_path: Duration,
}

/// Selects ready tasks within the concurrency limits, in the order of their [`Rank`].
pub struct Scheduler<'a, A> {
    dag: &'a Dag<A>,
    pools: &'a Pools,
    states: Vec<TaskState>,
    ready_queues: BTreeMap<Option<Pool>, BinaryHeap<Rank>>,
    /// Each running task, with the slot that it occupies in its pool.
    running_tasks: BTreeMap<TaskId, Option<SemaphorePermit<'a>>>,
}

impl<'a, A> Scheduler<'a, A> {
    /// Ranks the tasks of `dag`, and queues those without dependencies. Tasks on a cycle never start.
    pub fn new(dag: &'a Dag<A>, pools: &'a Pools) -> Self {
        let mut states = vec![TaskState::default(); dag.node_count()];
        for edge in dag.edge_references() {
            let dependent = &mut states[edge.target().index()];
            *(if *edge.weight() == Edge::AnyOf {
                &mut dependent.pending_any_count
            } else {
                &mut dependent.pending_all_count
            }) += 1;
        }
        for task in toposort(dag, None).unwrap_or_default().into_iter().rev() {
            let dependents = || dag.neighbors(task).map(|dependent| &states[dependent.index()]);
            let priority = dependents().map(|state| state.priority).fold(dag[task].priority, Ord::max);
            let remaining_path = dependents().map(|state| state.critical_path).max().unwrap_or_default();
            let state = &mut states[task.index()];
            (state.priority, state.critical_path) = (priority, dag[task].estimated_duration + remaining_path);
        }
        let mut scheduler =
            Self { dag, pools, states, ready_queues: BTreeMap::new(), running_tasks: BTreeMap::new() };
        dag.node_indices().for_each(|task| scheduler.enqueue_if_ready(task));
        scheduler
    }

    /// Marks the highest-priority ready task as running. Returns `None` if the limits allow no ready task to start.
    pub fn start_next(&mut self) -> Option<TaskId> {
        let pools = self.pools;
        if self.running_tasks.len() >= pools.max_tasks {
            return None;
        }
        let candidates = self.ready_queues.iter_mut().filter_map(|(pool, queue)| {
            let rank = *queue.peek()?;
            let slot = pool.map(|pool| pools.get_semaphore(pool).try_acquire()).transpose().ok()?;
            Some((rank, queue, slot))
        });
        let ((_, _, Reverse(task)), queue, slot) = candidates.max_by_key(|(rank, ..)| *rank)?;
        queue.pop();
        self.running_tasks.insert(task, slot);
        Some(task)
    }

    /// Records the result of `task`, and returns the tasks that its failure aborts, directly or transitively.
    pub fn finish_task(&mut self, task: TaskId, succeeded: bool) -> Vec<TaskId> {
        self.running_tasks.remove(&task);
        let mut aborted = Vec::new();
        let mut finished_tasks = vec![(task, succeeded)];
        while let Some((task, succeeded)) = finished_tasks.pop() {
            for edge in self.dag.edges_directed(task, Direction::Outgoing) {
                let dependent = &mut self.states[edge.target().index()];
                let should_abort = match edge.weight() {
                    Edge::AnyOf if dependent.pending_any_count == 0 => false,
                    Edge::AnyOf => {
                        dependent.pending_any_count =
                            if succeeded { 0 } else { dependent.pending_any_count - 1 };
                        !succeeded && dependent.pending_any_count == 0
                    }
                    kind => {
                        dependent.pending_all_count -= 1;
                        !succeeded && *kind == Edge::Requires
                    }
                };
                if should_abort && !std::mem::replace(&mut dependent.was_queued_or_aborted, true) {
                    aborted.push(edge.target());
                    finished_tasks.push((edge.target(), false));
                }
                self.enqueue_if_ready(edge.target());
            }
        }
        aborted
    }

    /// Frees the pool slot of a cancelled task, which has no result.
    pub fn abandon_task(&mut self, task: TaskId) {
        self.running_tasks.remove(&task);
    }

    /// Queues `task` if its dependencies are met and it has not been queued or aborted yet.
    fn enqueue_if_ready(&mut self, task: TaskId) {
        let state = &mut self.states[task.index()];
        if state.pending_all_count == 0
            && state.pending_any_count == 0
            && !std::mem::replace(&mut state.was_queued_or_aborted, true)
        {
            let queue = self.ready_queues.entry(self.dag[task].pool).or_default();
            queue.push((state.priority, state.critical_path, Reverse(task)));
        }
    }
}
