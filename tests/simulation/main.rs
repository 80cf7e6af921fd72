//! Runs the production commands against an in-memory cluster on a paused clock, with seeded faults.
//!
//! `KPROV_SIMULATION_SEEDS=N` sets how many seeds run. `KPROV_SIMULATION_SEED=N` runs that one and prints its trace.

mod adoption;
mod driver;
mod etcd;
mod faults;
mod generator;
mod inventory;
mod keys;
mod kube;
mod kubeadm;
mod node;
mod operations;
mod oracle;
mod regressions;
mod relay;
mod rotation;
mod services;
mod transfers;
mod world;

use std::{
    env,
    process::{Command, ExitCode},
};

use libtest_mimic::{Arguments, Failed, Trial};

const DEFAULT_SEED_COUNT: u64 = 200;
const SHARD_COUNT: u64 = 2;
/// The environment variable that holds the name of the test that a child process runs.
const CHILD_TEST_VARIABLE: &str = "KPROV_SIMULATION_TEST";

/// A fixed scenario's name, and the function that runs it and returns whether it passed.
type Test = (&'static str, fn() -> bool);

/// Defines the module's `TESTS` from the listed scenario functions.
#[macro_export]
macro_rules! list_tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] =
            &[$((stringify!($test), || $crate::driver::run_simulation(stringify!($test), $test))),*];
    };
}

fn list_fixed_tests() -> impl Iterator<Item = &'static Test> {
    regressions::TESTS.iter().chain(transfers::TESTS).chain(rotation::TESTS).chain(adoption::TESTS)
}

fn read_env_number(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

/// Runs the test `name` in a child process, which has its own state and cache directories.
fn run_child(name: &str) -> Result<(), Failed> {
    let home = tempfile::tempdir()?;
    let mut command = Command::new(env::current_exe()?);
    command
        .env(CHILD_TEST_VARIABLE, name)
        .env("XDG_STATE_HOME", home.path())
        .env("KPROV_CACHE_DIR", home.path());
    if command.status()?.success() { Ok(()) } else { Err("see the trace above".into()) }
}

/// Runs the seeds whose remainder modulo [`SHARD_COUNT`] is `shard`.
fn run_shard(shard: u64) -> ExitCode {
    let seeds = match read_env_number("KPROV_SIMULATION_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..read_env_number("KPROV_SIMULATION_SEEDS").unwrap_or(DEFAULT_SEED_COUNT),
    };
    let mut clusters = generator::ClusterCache::new();
    let mut run_seed = |seed: &u64| {
        let label = format!("KPROV_SIMULATION_SEED={seed} cargo test --test simulation seeds");
        driver::run_simulation(&label, async |driver| {
            generator::run_scenario(driver, *seed, &mut clusters).await
        })
    };
    let failed_seeds: Vec<_> =
        seeds.filter(|seed| seed % SHARD_COUNT == shard).filter(|seed| !run_seed(seed)).collect();
    if failed_seeds.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("failed seeds: {failed_seeds:?}");
    ExitCode::FAILURE
}

fn main() -> ExitCode {
    if let Ok(name) = env::var(CHILD_TEST_VARIABLE) {
        return match list_fixed_tests().find(|(test_name, _)| *test_name == name) {
            Some((_, test)) if test() => ExitCode::SUCCESS,
            Some(_) => ExitCode::FAILURE,
            None => run_shard(name.trim_start_matches("seeds_").parse().unwrap()),
        };
    }
    let shards = (0..SHARD_COUNT).map(|shard| format!("seeds_{shard}"));
    let names = shards.chain(list_fixed_tests().map(|(name, _)| name.to_string()));
    let trials = names.map(|name| Trial::test(name.clone(), move || run_child(&name)));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
