//! Snapshots of the kprov binary's output.

use std::{fs, path::Path};

use crate::{
    fixtures::EXAMPLE_INVENTORY,
    subprocess::{build_kprov_command, run_command},
};

/// Runs `commands` in `home`, and returns each command line with its output and exit status.
pub fn record_transcript(home: &Path, commands: &[&str]) -> String {
    let record_command = |line: &&str| {
        let result =
            run_command(build_kprov_command(home).args(line.split_whitespace()).env("COLUMNS", "100"));
        format!("$ kprov {line}\n{}(exit {})\n\n", result.combined_output(), result.status)
    };
    commands.iter().map(record_command).collect()
}

#[test]
fn help_init_and_usage_errors_match_the_snapshot() {
    let home = tempfile::tempdir().unwrap();
    let commands = [
        "--help",
        "init",
        "init",
        "validate inventory.toml",
        "validate missing.toml",
        "deploi",
        "result",
        "runs --json",
    ];
    insta::assert_snapshot!(record_transcript(home.path(), &commands));
}

#[test]
fn all_inventory_errors_are_reported_together() {
    let home = tempfile::tempdir().unwrap();
    let typos = [
        ("vip =", "vipp ="),
        ("\"ingress\"", "\"ingres\""),
        ("\"192.0.2.22\"", "\"w2.example.com\""),
        ("10.96.0.0", "10.96.0.1"),
    ];
    fs::write(
        home.path().join("typos.toml"),
        typos.iter().fold(EXAMPLE_INVENTORY.to_owned(), |text, (original, replacement)| {
            text.replace(original, replacement)
        }),
    )
    .unwrap();
    fs::write(home.path().join("future.toml"), EXAMPLE_INVENTORY.replace("1.37.4", "1.44.0")).unwrap();
    fs::write(home.path().join("even.toml"), EXAMPLE_INVENTORY.replace("count = 3", "count = 2")).unwrap();
    fs::write(home.path().join("large.toml"), "#".repeat(9 << 20)).unwrap();
    let commands = [
        "deploy typos.toml",
        "validate future.toml --json",
        "validate even.toml",
        "validate large.toml",
        "deploy even.toml --only w3",
    ];
    insta::assert_snapshot!(record_transcript(home.path(), &commands));
}

#[test]
fn commands_report_unreachable_nodes() {
    let home = tempfile::tempdir().unwrap();
    // Nothing listens on port 1.
    let build_node_entry = |name, last_octet, roles| {
        format!(
            "[[nodes]]\nname = '{name}'\naddress = '192.0.2.{last_octet}'\nroles = [{roles}]\nssh.host = '127.0.0.1'\n"
        )
    };
    let nodes = [
        build_node_entry("w10", 30, "'worker'"),
        build_node_entry("w2", 22, "'worker'"),
        build_node_entry("m1", 11, "'master', 'etcd'"),
    ]
    .concat();
    let header = "[cluster]\nname = 'off'\nkubernetes = '1.37.4'\n[ssh]\nport = 1\nuser = 'root'\nconfig = '/dev/null'\n";
    fs::write(home.path().join("off.toml"), header.to_owned() + &nodes).unwrap();
    let filters = vec![
        (r"\d{8}-\d{6}-[0-9a-f]{4}", "[RUN]"),
        (r"(?m) +\d+\.\d(s| s|  |$)", " [TIME]$1"),
        (r"(?m)^(  .(started|seconds).:) .*", "$1 [TIME]"),
    ];
    insta::with_settings!({ filters => filters }, {
        insta::assert_snapshot!(record_transcript(home.path(), &["deploy off.toml", "result --json", "runs", "check off.toml", "status off.toml", "kubectl off.toml -n default get pods -v 2", "plan absent.toml"]));
    });
}
