//! The preflight failures that `kprov check` reports on misconfigured blank machines.

use crate::{
    lab::{CURRENT_VERSION, Lab, VIP, format_cluster_tables, format_node_table},
    subprocess::CommandResult,
};

crate::scenario![
    check_and_plan_do_not_modify_the_machines,
    all_failures_on_all_nodes_are_reported_in_one_run,
    missing_utilities_and_restricted_mounts_are_reported,
    a_port_blocked_in_one_direction_is_reported,
    a_path_that_drops_large_packets_is_reported,
    a_machine_listed_twice_is_rejected,
];

fn create_lab() -> Lab {
    let nodes = [
        format_node_table("m1", "etcd master"),
        format_node_table("m2", "etcd master"),
        format_node_table("m3", "etcd master"),
        format_node_table("w1", "worker"),
        format_node_table("w2", "worker"),
    ];
    Lab::with_inventory(&format!(
        "{}[api]\nvip = '{VIP}'\n{}",
        format_cluster_tables(CURRENT_VERSION),
        nodes.concat()
    ))
}

/// Returns "node check" for each failed check in the JSON `output`, and asserts that each has a hint.
fn list_failed_checks(output: &CommandResult) -> Vec<String> {
    let findings = output.json()["findings"].as_array().unwrap().clone();
    let failed = findings.iter().filter(|finding| finding["verdict"] == "failure");
    failed
        .inspect(|finding| assert_ne!(finding["fix"], ""))
        .map(|finding| {
            format!("{} {}", finding["node"].as_str().unwrap(), finding["check"].as_str().unwrap())
        })
        .collect()
}

fn check_and_plan_do_not_modify_the_machines(lab: &Lab) {
    let before = lab.map_nodes(Lab::snapshot_files);
    lab.run_kprov("check lab.toml -v")
        .assert_success()
        .assert_contains("a synced write in /var/lib/etcd takes")
        .assert_contains("14 of 14 ports");
    lab.run_kprov("plan lab.toml --exit-code")
        .assert_exit_status(3)
        .assert_contains("w1, w2\n")
        .assert_contains("start kubelet.service")
        .assert_contains("disrupt nothing");
    lab.run_kprov("plan lab.toml --graph dot")
        .assert_success()
        .assert_contains("digraph")
        .assert_contains("m1/master-init");
    lab.run_kprov("deploy lab.toml --dry-run").assert_success().assert_contains("m2, m3\n");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before);
    lab.run_shell("m1", "ss -Hltun").assert_success().assert_not_contains("192.0.2.11");
}

fn all_failures_on_all_nodes_are_reported_in_one_run(lab: &Lab) {
    let docker_unit = "[Service]\nExecStart=/bin/sleep 9999\n";
    lab.upload_file("w1", "/etc/systemd/system/docker.service", docker_unit);
    lab.run_shell("w1", "systemctl start docker; ip route add 10.244.7.0/24 dev eth0").assert_success();
    // The machines share the host's clock, so simulate clock skew with a wrapper around `date`.
    lab.upload_file("w2", "/usr/local/bin/date", "#!/bin/sh\nexec /bin/date -d '10 minutes' \"$@\"\n");
    lab.run_shell(
        "w2",
        &format!(
            "ip address add {VIP}/24 dev eth0; ip route add 198.19.255.1 dev eth0; ip route del default"
        ),
    )
    .assert_success();
    lab.run_shell("m2", "systemd-run -q systemd-socket-activate -l 6443 sleep 9999; mkdir /var/lib/etcd; mount -t tmpfs -o size=9m small /var/lib/etcd").assert_success();
    lab.run_shell("m3", "ip address del 192.0.2.13/24 dev eth0; ip address add 192.0.2.113/24 dev eth0")
        .assert_success();

    let before = lab.map_nodes(Lab::snapshot_files);
    let output = lab
        .run_kprov("check lab.toml --json")
        .assert_exit_status(1)
        .assert_contains("docker.service")
        .assert_contains("ahead of")
        .assert_contains("6443");
    assert_eq!(
        list_failed_checks(&output),
        ["m2 disk", "m2 ports", "m3 login", "w1 tenants", "w1 routes", "w2 clock", "w2 routes"]
    );
    lab.run_kprov("deploy lab.toml").assert_exit_status(1).assert_contains("cannot use m2, m3");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before);
    lab.run_shell("w1", "systemctl is-active docker").assert_success();

    lab.control_machines("wipe", "m2 m3 w1");
    assert_eq!(
        list_failed_checks(
            &lab.run_kprov("check lab.toml --json").assert_exit_status(1).assert_contains("is taken")
        )[..3],
        ["m1 vip", "m2 vip", "m3 vip"]
    );
    lab.control_machines("wipe", "w2");
}

fn missing_utilities_and_restricted_mounts_are_reported(lab: &Lab) {
    lab.run_shell("m2", "mount -t tmpfs -o noexec hardened /opt; mount --bind -o ro /usr/local /usr/local")
        .assert_success();
    lab.run_shell("m3", "rm /usr/bin/od /usr/bin/uniq").assert_success();
    lab.run_shell("w1", "rm /usr/bin/nproc").assert_success();
    let output = lab
        .run_kprov("check lab.toml --json")
        .assert_exit_status(1)
        .assert_contains("/opt is mounted noexec, and binaries run from /opt/kprov/bin")
        .assert_contains("/usr/local is mounted read-only, and kprov writes to /usr/local/bin")
        .assert_contains("the node lacks these utilities: od, uniq")
        .assert_contains("the node lacks these utilities: nproc");
    assert_eq!(list_failed_checks(&output), ["m2 mounts", "m2 mounts", "m3 utilities", "w1 login"]);
    lab.control_machines("wipe", "m2 m3 w1");
}

fn a_port_blocked_in_one_direction_is_reported(lab: &Lab) {
    lab.run_shell("m3", "nft 'add table ip mine; add chain ip mine in { type filter hook input priority 0; }; add rule ip mine in ip saddr 192.0.2.11 tcp dport 2380 drop'").assert_success();
    lab.run_shell("w1", "nft 'add table ip mine; add chain ip mine in { type filter hook input priority 0; policy drop; }; add rule ip mine in tcp dport 22 accept; add rule ip mine in ct state established accept'").assert_success();
    let output = lab
        .run_kprov("check lab.toml --json")
        .assert_exit_status(1)
        .assert_contains("m1 cannot reach TCP port 2380 of m3")
        .assert_not_contains("m3 cannot reach TCP port 2380");
    output
        .assert_contains("m2 cannot reach TCP port 10250 of w1")
        .assert_contains("w2 cannot reach UDP port 4789 of w1")
        .assert_not_contains("w1 cannot reach");
    ["m3", "w1"]
        .iter()
        .for_each(|node| drop(lab.run_shell(node, "nft delete table ip mine").assert_success()));
}

fn a_path_that_drops_large_packets_is_reported(lab: &Lab) {
    lab.run_shell("w2", "nft 'add table ip mine; add chain ip mine in { type filter hook input priority 0; }; add rule ip mine in ip protocol udp meta length > 1400 drop'").assert_success();
    lab.run_kprov("check lab.toml")
        .assert_exit_status(1)
        .assert_contains("full-size packets from m1 do not reach w2")
        .assert_contains("lower network.mtu");
    lab.append_to_inventory("\n[network]\nmtu = 1350\n");
    lab.run_kprov("check lab.toml").assert_success();
}

fn a_machine_listed_twice_is_rejected(lab: &Lab) {
    let mut inventory: toml::Table = lab.read_file("lab.toml").parse().unwrap();
    inventory["nodes"][4]["ssh"] = inventory["nodes"][3]["ssh"].clone();
    lab.write_file("twice.toml", &inventory.to_string());
    lab.run_kprov("check twice.toml")
        .assert_exit_status(1)
        .assert_contains("this machine also has w1's address");
}
