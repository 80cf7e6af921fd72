//! Real ufw and firewalld. The host's apt downloads the packages, so this scenario runs only with `--ignored`.

use std::process::Command;

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
    subprocess::run_command,
};

crate::scenario![
    blocked_ports_are_reported_and_opened_on_request,
    reset_removes_only_the_rules_that_kprov_added
];

/// Each node, with the command that lists its firewall rules.
const LIST_RULES_COMMANDS: [(&str, &str); 2] = [
    ("m1", "ufw show added"),
    ("w1", "firewall-cmd --list-all-zones; firewall-cmd --permanent --list-all-zones"),
];

fn create_lab() -> Lab {
    let lab = Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + &format_node_table("m1", "etcd master")
            + &format_node_table("w1", "worker")),
    );
    for (node, package) in [("m1", "ufw"), ("w1", "firewalld")] {
        lab.write_file("status", &lab.run_shell(node, "cat /var/lib/dpkg/status").assert_success().stdout);
        let script = format!(
            "mkdir -p {node}/partial; apt-get -qq install --download-only --no-install-recommends -o Dir::State::status=$PWD/status -o Dir::Cache::archives=$PWD/{node} {package}
            tar -c -C {node} . | \"$0\" lab exec lab.toml {node} -- sh -ec 'cd /srv; tar -x; DEBIAN_FRONTEND=noninteractive apt-get -qq install ./*.deb'"
        );
        run_command(
            Command::new("sh")
                .args(["-ec", &script])
                .arg(crate::subprocess::get_kprov_path())
                .current_dir(lab.home()),
        )
        .assert_success();
    }
    lab.run_shell(
        "m1",
        "ufw logging off; ufw allow 22/tcp; ufw allow 6443/tcp comment mine; ufw --force enable",
    )
    .assert_success();
    lab.run_shell("w1", "systemctl start firewalld; firewall-cmd --state").assert_success();
    lab
}

fn blocked_ports_are_reported_and_opened_on_request(lab: &Lab) {
    lab.write_file(
        "before",
        &LIST_RULES_COMMANDS
            .map(|(node, list_command)| lab.run_shell(node, list_command).assert_success().stdout)
            .concat(),
    );
    lab.run_kprov("check lab.toml")
        .assert_exit_status(1)
        .assert_contains("UDP port 4789 of m1")
        .assert_contains("allow it in ufw on m1")
        .assert_contains("allow it in firewalld on w1");
    lab.append_to_inventory("[network]\nopen_firewall = true\n");
    lab.deploy();
    lab.run_shell("m1", "ufw status verbose")
        .assert_success()
        .assert_contains("deny (incoming)")
        .assert_contains("# mine");
}

fn reset_removes_only_the_rules_that_kprov_added(lab: &Lab) {
    lab.run_kprov("reset lab.toml --confirm test-lab").assert_success();
    assert_eq!(
        LIST_RULES_COMMANDS
            .map(|(node, list_command)| lab.run_shell(node, list_command).assert_success().stdout)
            .concat(),
        lab.read_file("before")
    );
}
