//! Tests that need no machines.

mod addons;
mod cli;
mod docs;
#[path = "../support/fixtures.rs"]
mod fixtures;
mod formats;
mod hosts;
mod import;
mod import_draft;
mod inventory;
mod json_output;
mod layers;
mod output_files;
mod own_ca;
mod pod_networks;
mod roles;
mod safety;
mod scheduler;
#[path = "../support/subprocess.rs"]
mod subprocess;
mod templates;
mod unattended;

use proptest::test_runner::{Config, RngSeed};

fn build_proptest_config(case_count: u32) -> Config {
    Config {
        cases: case_count,
        rng_seed: RngSeed::Fixed(2027),
        failure_persistence: None,
        ..Config::default()
    }
}
