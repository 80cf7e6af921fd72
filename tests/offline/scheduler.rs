//! A property test of the scheduler with random graphs, limits, failures and completion orders.

use std::time::Duration;

use kprov::{
    engine::{ConcurrencyLimits, Pools, Scheduler},
    model::{Dag, Edge, Pool, Priority, Task, TaskId},
};
use petgraph::{Incoming, visit::EdgeRef};
use proptest::{prelude::*, sample::Index};

#[derive(Clone, Copy, Debug, PartialEq)]
enum TaskState {
    Waiting,
    Running,
    Succeeded,
    Failed,
    Aborted,
}
use TaskState::*;

/// Generates task graphs. Each task's `action` is `true` if the task succeeds.
fn generate_dags() -> impl Strategy<Value = Dag<bool>> {
    let edge = (
        any::<Index>(),
        prop::sample::select(&[Edge::Requires, Edge::Requires, Edge::After, Edge::AnyOf][..]),
    );
    let pool = prop::sample::select(&[None, Some(Pool::Upload), Some(Pool::Download)][..]);
    let priority = prop::sample::select(&[Priority::Normal, Priority::High][..]);
    let task = (prop::bool::weighted(0.85), pool, priority, 0..5_u64, prop::collection::vec(edge, 0..4));
    prop::collection::vec(task, 1..40).prop_map(|tasks| {
        let mut dag = Dag::new();
        for (index, (action, pool, priority, seconds, edges)) in tasks.into_iter().enumerate() {
            let task = dag.add_node(Task { action, pool, priority, ..create_task(seconds) });
            for (dependency, edge) in edges.into_iter().filter(|_| index > 0) {
                dag.add_edge(TaskId::new(dependency.index(index)), task, edge);
            }
        }
        dag
    })
}

fn create_task(estimated_seconds: u64) -> Task<bool> {
    Task {
        id: String::new(),
        rows: Vec::new(),
        title: String::new(),
        action: true,
        is_disruptive: false,
        is_interruptible: true,
        pool: None,
        priority: Priority::Normal,
        estimated_duration: Duration::from_secs(estimated_seconds),
        timeout: Duration::MAX,
    }
}

fn list_dependency_states(dag: &Dag<bool>, states: &[TaskState], task: TaskId, kind: Edge) -> Vec<TaskState> {
    dag.edges_directed(task, Incoming)
        .filter(|edge| *edge.weight() == kind)
        .map(|edge| states[edge.source().index()])
        .collect()
}

fn can_start(dag: &Dag<bool>, states: &[TaskState], task: TaskId) -> bool {
    let [required, after, any_of] = [Edge::Requires, Edge::After, Edge::AnyOf]
        .map(|kind| list_dependency_states(dag, states, task, kind));
    required.iter().all(|state| *state == Succeeded)
        && after.iter().all(|state| !matches!(state, Waiting | Running))
        && (any_of.is_empty() || any_of.contains(&Succeeded))
}

/// Whether a failed or aborted dependency prevents `task` from ever starting.
fn must_abort(dag: &Dag<bool>, states: &[TaskState], task: TaskId) -> bool {
    let is_unsuccessful = |state: &TaskState| matches!(state, Failed | Aborted);
    let [required, any_of] =
        [Edge::Requires, Edge::AnyOf].map(|kind| list_dependency_states(dag, states, task, kind));
    required.iter().any(is_unsuccessful) || !any_of.is_empty() && any_of.iter().all(is_unsuccessful)
}

#[test]
fn priority_is_inherited_and_precedes_the_critical_path() {
    let mut dag = Dag::new();
    let [short, long, dependency] = [1, 100, 0].map(|seconds| dag.add_node(create_task(seconds)));
    let urgent = dag.add_node(Task { priority: Priority::High, ..create_task(0) });
    dag.add_edge(dependency, urgent, Edge::Requires);
    let pools = Pools::new(ConcurrencyLimits::default());
    let mut scheduler = Scheduler::new(&dag, &pools);
    let order = std::iter::from_fn(|| {
        scheduler.start_next().inspect(|task| drop(scheduler.finish_task(*task, true)))
    });
    assert_eq!(order.collect::<Vec<_>>(), [dependency, urgent, long, short]);
}

proptest! {
    #![proptest_config(crate::build_proptest_config(500))]

    #[test]
    fn ordering_limits_failure_propagation_and_termination_hold(dag in generate_dags(), tasks in 1..8_usize, pool_size in 1..4_usize, finish_order in any::<[Index; 40]>()) {
        let pools = Pools::new(ConcurrencyLimits { max_tasks: tasks, max_uploads: pool_size, max_downloads: pool_size });
        let mut scheduler = Scheduler::new(&dag, &pools);
        let (mut states, mut running) = (vec![Waiting; dag.node_count()], Vec::new());
        for choice in finish_order {
            while let Some(task) = scheduler.start_next() {
                prop_assert!(states[task.index()] == Waiting && can_start(&dag, &states, task), "{task:?} started out of order");
                states[task.index()] = Running;
                running.push(task);
            }
            let count_running = |pool| running.iter().filter(|task| dag[**task].pool == Some(pool)).count();
            prop_assert!(running.len() <= tasks && count_running(Pool::Upload).max(count_running(Pool::Download)) <= pool_size);
            for task in dag.node_indices().filter(|task| states[task.index()] == Waiting && can_start(&dag, &states, *task)) {
                prop_assert!(running.len() == tasks || dag[task].pool.map(count_running) == Some(pool_size), "{task:?} is ready and within the limits, but was not started");
            }
            if running.is_empty() {
                break;
            }
            let task = running.swap_remove(choice.index(running.len()));
            states[task.index()] = if dag[task].action { Succeeded } else { Failed };
            scheduler.finish_task(task, dag[task].action).into_iter().for_each(|aborted| states[aborted.index()] = Aborted);
            for task in dag.node_indices() {
                prop_assert_eq!(states[task.index()] == Aborted, must_abort(&dag, &states, task), "{:?}", task);
            }
        }
        prop_assert!(!states.contains(&Waiting) && !states.contains(&Running), "{states:?}");
    }
}
