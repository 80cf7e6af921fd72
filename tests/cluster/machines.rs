//! The lab's container machines: networking, isolation from the host, power cycles and cleanup.

use std::{fs, process::Command};

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
    subprocess::{retry_until_success, run_command, wait_until},
};

crate::scenario![
    machines_have_inventory_addresses_and_no_external_route,
    a_machine_cannot_change_host_kernel_settings,
    a_power_cycle_keeps_the_disk_and_a_wipe_keeps_the_host_key,
    lab_down_cleans_up_after_a_crash,
];

fn create_lab() -> Lab {
    Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + &format_node_table("m1", "etcd master")
            + &format_node_table("w1", "worker")),
    )
}

fn machines_have_inventory_addresses_and_no_external_route(lab: &Lab) {
    lab.run_shell("m1", "ip -4 address show eth0").assert_success().assert_contains("192.0.2.11/24");
    lab.run_shell("m1", "bash -c 'head -1 </dev/tcp/192.0.2.21/22'")
        .assert_success()
        .assert_contains("SSH-2.0");
    lab.run_shell("m1", "bash -c ': </dev/tcp/203.0.113.1/22'")
        .assert_exit_status(1)
        .assert_contains("unreachable");
    assert!(
        !run_command(Command::new("ip").args(["route", "show", "table", "all"]))
            .assert_success()
            .stdout
            .contains("192.0.2.11")
    );
    lab.run_kprov("lab ssh lab.toml w1 -- hostname").assert_success().assert_contains("w1");
    lab.run_kprov("lab exec lab.toml w9 -- true").assert_exit_status(1).assert_contains("no machine w9");
}

fn a_machine_cannot_change_host_kernel_settings(lab: &Lab) {
    lab.run_shell(
        "m1",
        "test ! -w /proc/sys/vm/swappiness; test \"$(stat -f -c %T /proc/sys/kernel/panic)\" != proc",
    )
    .assert_success();
    lab.run_shell("m1", "test \"$(wc -l </proc/swaps)\" = 1; ! setpriv -d | grep -q sys_time")
        .assert_success();
}

fn a_power_cycle_keeps_the_disk_and_a_wipe_keeps_the_host_key(lab: &Lab) {
    lab.run_shell("w1", "touch /srv/kept; ip route add 198.51.100.0/24 dev eth0").assert_success();
    lab.control_machines("stop", "w1");
    assert_eq!(lab.list_running_nodes(), ["m1"]);
    lab.control_machines("start", "w1");
    lab.run_shell("w1", "ls /srv; ip route")
        .assert_success()
        .assert_contains("kept")
        .assert_not_contains("198.51.100");
    let boot_id =
        lab.run_shell("w1", "cat /proc/sys/kernel/random/boot_id; systemctl --no-block reboot").stdout;
    retry_until_success(|| {
        lab.run_shell("w1", &format!("! grep {} /proc/sys/kernel/random/boot_id", boot_id.trim()))
    });
    lab.control_machines("wipe", "w1");
    lab.run_kprov("lab ssh lab.toml w1 -- ls /srv").assert_success().assert_not_contains("kept");
}

fn lab_down_cleans_up_after_a_crash(lab: &Lab) {
    let directory = lab.get_status()["folder"].as_str().unwrap().to_owned();
    let lab_id = directory.rsplit('/').next().unwrap();
    assert_ne!(list_host_resources(lab_id), "");
    run_command(Command::new("pkill").args(["-KILL", "-f", &format!("lab serve.*{lab_id}")]))
        .assert_success();
    fs::remove_file(format!("{directory}/state.json")).unwrap();
    lab.run_kprov("lab down lab.toml").assert_success();
    wait_until("the host has reaped the lab's processes", || list_host_resources(lab_id).is_empty());
    assert!(!fs::exists(&directory).unwrap());
}

/// Lists the host's processes, mounts and cgroups that contain `lab_id`, one per line.
pub fn list_host_resources(lab_id: &str) -> String {
    let script = "ps -eo args; cat /proc/[0-9]*/cgroup /proc/mounts; find /sys/fs/cgroup -type d";
    let output = run_command(Command::new("sh").args(["-c", script])).stdout;
    output.split_inclusive('\n').filter(|line| line.contains(lab_id)).collect()
}
