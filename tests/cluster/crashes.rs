//! Deploys that are interrupted at seeded random points. `KPROV_KILL_POINTS` sets the number of kill points
//! (default 1).

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    process::Child,
};

use proptest::{
    prelude::*,
    strategy::ValueTree,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
    subprocess::{retry_until_success, wait_for_exit},
};

crate::scenario![
    a_rerun_completes_a_killed_deploy,
    a_deploy_that_loses_its_connections_fails,
    a_rerun_completes_that_deploy_after_a_master_loses_power,
];

const NODES: &str = "e1 m1 m2";

fn create_lab() -> Lab {
    Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + &format_node_table("e1", "etcd")
            + &format_node_table("m1", "etcd master")
            + &format_node_table("m2", "etcd master worker")),
    )
}

/// Splits the deploy into `count` equal intervals and picks one kill point in each. A kill point is a number of
/// completed tasks and a further delay in milliseconds.
fn generate_kill_points(lab: &Lab, count: usize, seed: u64) -> Vec<(usize, u64)> {
    lab.control_machines("wipe", NODES);
    let task_count =
        lab.run_kprov("plan lab.toml --json").assert_success().json()["tasks"].as_array().unwrap().len();
    // The last three tasks can all finish before a signal arrives.
    let task_count = task_count - 3;
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    let mut generate_point = |index| {
        (index * task_count / count..=(index + 1) * task_count / count, 0..150_u64)
            .new_tree(&mut runner)
            .unwrap()
            .current()
    };
    (0..count).map(&mut generate_point).collect()
}

/// Starts a deploy, and returns once `is_last` accepts the index and text of a progress line. The second value keeps
/// the stderr pipe open; the pipe's buffer is large enough for the remaining output.
fn deploy_until_line(lab: &Lab, is_last: impl FnMut(&(usize, String)) -> bool) -> (Child, impl Sized) {
    let mut deploy = lab.spawn_kprov("deploy lab.toml");
    let mut lines = BufReader::new(deploy.stderr.take().unwrap()).lines();
    let is_progress_line = |line: &String| line.ends_with(": done") || line.ends_with("planning");
    let (_, last_line) =
        lines.by_ref().map(Result::unwrap).filter(is_progress_line).enumerate().find(is_last).unwrap();
    println!("  after {}", last_line.trim());
    (deploy, lines)
}

/// Starts a deploy on wiped machines, and returns at the given kill point.
fn deploy_until(lab: &Lab, (task_count, delay_ms): (usize, u64)) -> (Child, impl Sized) {
    lab.control_machines("wipe", NODES);
    let deploy = deploy_until_line(lab, move |(index, _)| *index == task_count);
    std::thread::sleep(std::time::Duration::from_millis(delay_ms));
    deploy
}

/// Deploys again, and asserts that the cluster is healthy and that its nodes have the same CAs and keys.
fn assert_consistent_after_rerun(lab: &Lab) {
    lab.deploy();
    lab.assert_ready("m1 m2");
    retry_until_success(|| lab.run_kprov("status lab.toml"));
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
    let ca_certificates = lab.map_nodes(|lab, node| {
        lab.run_shell(node, "cat /etc/kubernetes/pki/etcd/ca.crt").assert_success().stdout
    });
    assert_eq!(BTreeSet::from_iter(ca_certificates).len(), 1);
    let hash_keys = |node| {
        lab.run_shell(node, "cd /etc/kubernetes/pki; sha256sum ca.* sa.* encryption.yaml")
            .assert_success()
            .stdout
    };
    assert_eq!(hash_keys("m1"), hash_keys("m2"));
}

fn a_rerun_completes_a_killed_deploy(lab: &Lab) {
    let kill_points = match std::env::var("KPROV_KILL_POINTS") {
        Ok(count) => generate_kill_points(lab, count.parse().unwrap(), 4),
        // The next step interrupts the first half of a deploy.
        Err(_) => generate_kill_points(lab, 2, 4).split_off(1),
    };
    for kill_point in kill_points {
        let (mut deploy, _pipe) = deploy_until(lab, kill_point);
        deploy.kill().unwrap();
        deploy.wait().unwrap();
        let result = lab
            .run_kprov("result --json")
            .assert_exit_status(1)
            .assert_not_contains("\"running\"")
            .assert_not_contains("\"pending\"");
        assert_eq!(result.json()["status"], "aborted");
        assert_consistent_after_rerun(lab);
    }
}

fn a_deploy_that_loses_its_connections_fails(lab: &Lab) {
    let (deploy, _pipe) = deploy_until(lab, generate_kill_points(lab, 2, 5)[0]);
    lab.map_nodes(|lab, node| lab.run_shell(node, "pkill -KILL -f '^sshd(-session)?: root'").stdout);
    wait_for_exit(deploy).assert_exit_status(1).assert_contains("the lock was lost");
}

/// Resumes the previous step's deploy. The run still holds a majority of the node locks after the power loss, so it
/// reconnects and continues.
fn a_rerun_completes_that_deploy_after_a_master_loses_power(lab: &Lab) {
    let (deploy, _pipe) = deploy_until_line(lab, |(_, line)| line.ends_with("m1/kubelet: done"));
    lab.control_machines("stop", "m2");
    lab.control_machines("start", "m2");
    wait_for_exit(deploy);
    assert_consistent_after_rerun(lab);
}
