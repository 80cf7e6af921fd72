//! End-to-end tests on real sshd, systemd, etcd and Kubernetes.
//!
//! A scenario's steps run in order on one lab. Each step depends on the state that the previous one left, so
//! selecting a step also runs the steps before it. Run one scenario with `cargo test --test cluster
//! SCENARIO::`. If `KPROV_KEEP_FAILED` is set, the lab of a failed step is left running.

mod addon_engine;
mod addons;
mod adoption;
mod adoption_kubespray;
mod adoption_undo;
mod agent;
#[path = "../support/agent_process.rs"]
mod agent_process;
#[path = "../support/browser.rs"]
mod browser;
mod clients;
mod crashes;
mod credentials;
mod degraded;
mod disaster;
mod firewalls;
mod high_availability;
mod hosts;
mod ingress_vip;
mod kubeadm;
mod lab;
mod machines;
mod membership;
mod operations;
mod policies;
mod preflight;
mod relay;
mod releases;
mod rolling;
mod rotation;
mod samples;
mod separate_etcd;
mod services;
mod single_node;
#[path = "../support/subprocess.rs"]
mod subprocess;
mod tutorial;
#[path = "../support/upstream.rs"]
mod upstream;

use std::{
    collections::VecDeque,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc::{Sender, channel},
    },
    thread,
    time::Instant,
};

use lab::Lab;
use libtest_mimic::{Arguments, Failed, Trial};

type Step = fn(&Lab);

/// A sequence of tests that share one lab.
pub struct Scenario {
    module_path: &'static str,
    create_lab: fn() -> Lab,
    /// The name and function of each step, in execution order.
    steps: &'static [(&'static str, Step)],
}

/// Defines the module's `SCENARIO` from its `create_lab` function and the listed step functions.
#[macro_export]
macro_rules! scenario {
    ($($step:path),* $(,)?) => {
        pub const SCENARIO: $crate::Scenario = $crate::Scenario {
            module_path: module_path!(),
            create_lab,
            steps: &[$((stringify!($step), $step)),*],
        };
    };
}

/// Scenarios that run several API servers, or that depend on timing. They run first, longest first, and two at a time.
/// Even such a cluster that is idle uses up to half a core, so a third would overload a slow two-core host.
const SCENARIOS: &[Scenario] = &[
    high_availability::SCENARIO,
    adoption::SCENARIO,
    degraded::SCENARIO,
    rotation::SCENARIO,
    membership::SCENARIO,
    disaster::SCENARIO,
    crashes::SCENARIO,
];

/// Scenarios with at most one API server. They mostly wait for Kubernetes' timers, so three run at a time once all of
/// [`SCENARIOS`] have finished. Short ones come last, so that all runner threads stay busy until the end.
const SMALL_SCENARIOS: &[Scenario] = &[
    hosts::SCENARIO,
    adoption_kubespray::SCENARIO,
    adoption_undo::SCENARIO,
    operations::SCENARIO,
    addons::SCENARIO,
    addon_engine::SCENARIO,
    samples::SCENARIO,
    firewalls::SCENARIO,
    releases::SCENARIO,
    agent::SCENARIO,
    separate_etcd::SCENARIO,
    single_node::SCENARIO,
    tutorial::SCENARIO,
    preflight::SCENARIO,
    machines::SCENARIO,
];

/// The number of runner threads while one of [`SCENARIOS`] is unfinished. One more starts after that.
const INITIAL_RUNNER_COUNT: usize = 2;

/// A step to run, with its name and the channel that reports its success to its `Trial`.
type QueuedStep = (&'static str, Step, Sender<Result<(), Failed>>);
type ScenarioQueue = Mutex<VecDeque<(&'static Scenario, Vec<QueuedStep>)>>;

impl Scenario {
    fn name(&self) -> &'static str {
        self.module_path.trim_start_matches("cluster::")
    }

    fn is_ignored(&self) -> bool {
        self.name() == "firewalls" || self.name() == "samples" && samples::get_samples_directory().is_none()
    }
}

/// Adds one `Trial` per step to `trials`, which waits for that step's result. Returns the steps to run: all
/// up to the last one that `arguments` selects.
fn register_steps(scenario: &Scenario, arguments: &Arguments, trials: &mut Vec<Trial>) -> Vec<QueuedStep> {
    let mut steps = Vec::new();
    let mut required_count = 0;
    for (step_name, step) in scenario.steps {
        let (sender, receiver) = channel();
        let wait_for_result = move || {
            receiver
                .recv()
                .unwrap_or(Err("this step or an earlier one of its scenario panicked; see above".into()))
        };
        let trial = Trial::test(format!("{}::{step_name}", scenario.name()), wait_for_result)
            .with_ignored_flag(scenario.is_ignored());
        if !arguments.list && !arguments.is_ignored(&trial) {
            steps.push((*step_name, *step, sender));
            if !arguments.is_filtered_out(&trial) {
                required_count = steps.len();
            }
        }
        trials.push(trial);
    }
    steps.truncate(required_count);
    steps
}

/// Runs `operation`, and prints its duration.
fn run_timed<T>(label: &str, operation: impl FnOnce() -> T) -> T {
    let start_time = Instant::now();
    let result = operation();
    println!("  {label} took {:.1} s", start_time.elapsed().as_secs_f64());
    result
}

/// Runs `steps` on a new lab. A panic drops the remaining senders, which fails the current step and all later
/// ones.
fn run_scenario(scenario: &Scenario, steps: Vec<QueuedStep>) {
    let lab = run_timed(&format!("{}::create_lab", scenario.name()), scenario.create_lab);
    for (step_name, step, sender) in steps {
        run_timed(&format!("{}::{step_name}", scenario.name()), || step(&lab));
        sender.send(Ok(())).ok();
    }
}

/// Runs scenarios from `queue`, one at a time, until it is empty.
fn drain_queue(queue: &ScenarioQueue) {
    let take_next_scenario = || queue.lock().unwrap().pop_front();
    while let Some((scenario, steps)) = take_next_scenario() {
        // A separate thread contains a panic, and puts the scenario's name in the panic message.
        thread::Builder::new()
            .name(scenario.name().into())
            .spawn(move || run_timed(scenario.name(), || run_scenario(scenario, steps)))
            .unwrap()
            .join()
            .ok();
    }
}

fn main() -> std::process::ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let mut trials = Vec::new();
    let [queue, small_queue]: [ScenarioQueue; 2] = [SCENARIOS, SMALL_SCENARIOS].map(|scenarios| {
        let entries =
            scenarios.iter().map(|scenario| (scenario, register_steps(scenario, &arguments, &mut trials)));
        Mutex::new(entries.filter(|(_, steps)| !steps.is_empty()).collect())
    });
    let busy_runner_count = AtomicUsize::new(INITIAL_RUNNER_COUNT);
    thread::scope(|scope| {
        for _ in 0..INITIAL_RUNNER_COUNT {
            scope.spawn(|| {
                drain_queue(&queue);
                if busy_runner_count.fetch_sub(1, Ordering::Relaxed) == 1 {
                    scope.spawn(|| drain_queue(&small_queue));
                }
                drain_queue(&small_queue);
            });
        }
        libtest_mimic::run(&arguments, trials).exit_code()
    })
}
