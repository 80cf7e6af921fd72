//! Every command prints one JSON document under `--json`, with the fields that its schema declares.

use std::{collections::BTreeSet, fs, path::Path};

use clap::CommandFactory;
use kprov::cli::Cli;
use serde_json::Value;

use crate::subprocess::{CommandResult, build_kprov_command, run_command};

/// Nothing listens on port 1.
pub const UNREACHABLE_INVENTORY: &str = "cluster = { name = 'off', kubernetes = '1.37.4' }\n\
    ssh = { host = '127.0.0.1', port = 1, user = 'root', config = '/dev/null' }\n\
    nodes = [{ name = 'm1', address = '192.0.2.1', roles = ['etcd', 'master', 'worker'] }]";

/// A valid command line for each command that reads the file `INPUT`.
const COMMANDS_WITH_INPUT: [&str; 29] = [
    "validate INPUT",
    "check INPUT",
    "plan INPUT",
    "deploy INPUT",
    "deploy INPUT --detach",
    "deploy INPUT --dry-run=container",
    "status INPUT",
    "verify INPUT",
    "etcd INPUT status",
    "etcdctl INPUT -- version",
    "certs INPUT",
    "exec INPUT -- true",
    "reboot INPUT",
    "remove INPUT w1",
    "reset INPUT --confirm off",
    "backup INPUT -o new",
    "restore INPUT old --confirm off",
    "diagnose INPUT -o new",
    "kubeconfig INPUT",
    "credentials INPUT list",
    "credentials INPUT revoke alice",
    "rotate INPUT all",
    "kubectl INPUT -- version",
    "bundle INPUT -o new",
    "lab up INPUT -o new",
    "etcd INPUT defrag",
    "adopt INPUT",
    "adopt INPUT --undo",
    "import cluster INPUT -o new",
];

pub fn run_kprov(home: &Path, command_line: &str) -> CommandResult {
    run_command(build_kprov_command(home).args(command_line.split_whitespace()))
}

/// Runs `command_line` with `--json`, and compares its fields with the published schema `name`.
#[track_caller]
fn assert_document(home: &Path, command_line: &str, name: &str, exit_status: i32) -> Value {
    let schemas: Value =
        serde_json::from_str(include_str!("../../docs/reference/output.schema.json")).unwrap();
    let schema = &schemas["$defs"][name];
    let document = run_kprov(home, &format!("--json {command_line}")).assert_exit_status(exit_status).json();
    for field in schema["required"].as_array().unwrap() {
        assert!(document.get(field.as_str().unwrap()).is_some(), "`{command_line}` lacks {field}");
    }
    for field in document.as_object().unwrap().keys() {
        assert!(
            schema["properties"].get(field).is_some(),
            "`{command_line}` has the undeclared field {field}"
        );
    }
    let has_failed = exit_status != 0;
    assert_eq!(document["status"], if has_failed { "failed" } else { "successful" }, "{command_line}");
    for field in ["code", "reason", "fix"] {
        let is_set = document["error"][field].as_str().is_some_and(|text| !text.is_empty());
        assert_eq!(is_set, has_failed, "`{command_line}`: {document}");
    }
    document
}

#[test]
fn usage_errors_are_documents() {
    let home = tempfile::tempdir().unwrap();
    for command in Cli::command().get_subcommands() {
        let document =
            assert_document(home.path(), &format!("{} --no-such-flag", command.get_name()), "error", 2);
        assert_eq!(document["error"]["code"], "invalid_input");
    }
    for (command_line, expected_reason) in [
        ("", "requires a subcommand"),
        ("lab", "subcommand"),
        ("deploi", "unrecognized subcommand 'deploi'"),
        ("deploy", "not provided: <INVENTORY>"),
        ("ssh inventory.toml m1", "cannot print JSON"),
        ("lab exec lab.toml m1 -- true", "cannot print JSON"),
    ] {
        let document = assert_document(home.path(), command_line, "error", 2);
        assert!(document["error"]["reason"].as_str().unwrap().contains(expected_reason), "{document}");
    }
    assert_eq!(run_kprov(home.path(), "exec -- echo --json").assert_exit_status(2).stdout, "");
}

#[test]
fn missing_and_invalid_inventories_are_documents() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("invalid.toml"), UNREACHABLE_INVENTORY.replace("port", "prot")).unwrap();
    for command_line in COMMANDS_WITH_INPUT {
        assert_document(home.path(), &command_line.replace("INPUT", "missing.toml"), "error", 2);
        let document =
            assert_document(home.path(), &command_line.replace("INPUT", "invalid.toml"), "error", 2);
        assert_eq!(document["error"]["code"], "invalid_inventory");
        assert!(document["valid"] == false && document["problems"][0]["line"] == 2, "{document}");
    }
    let tested: BTreeSet<_> = COMMANDS_WITH_INPUT.iter().filter_map(|line| line.split(' ').next()).collect();
    for command in Cli::command().get_subcommands().filter(|command| command.get_name() != "ssh") {
        let reads_inventory = command.get_arguments().any(|argument| argument.get_id() == "inventory");
        assert!(!reads_inventory || tested.contains(command.get_name()), "{command} is not tested");
    }
}

#[test]
fn results_have_the_fields_of_their_schema() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("off.toml"), UNREACHABLE_INVENTORY).unwrap();
    fs::write(home.path().join("hosts.ini"), "[etcd]\n192.0.2.1").unwrap();
    for (command_line, name, exit_status) in [
        ("init", "files", 0),
        ("init", "error", 1),
        ("man pages", "files", 0),
        ("completions bash", "completions", 0),
        ("import ansible hosts.ini -o imported.toml", "import", 0),
        ("import k0sctl missing.yaml -o other.toml", "error", 2),
        ("validate off.toml", "validate", 0),
        ("result", "error", 1),
        ("check off.toml", "check", 1),
        ("status off.toml", "status", 1),
        ("certs off.toml", "certs", 1),
        ("deploy off.toml", "run", 1),
        ("exec off.toml -- true", "exec", 1),
        ("result --logs", "run", 1),
        ("runs", "runs", 0),
        ("logs", "logs", 0),
        ("diagnose off.toml -o report.tar.gz", "diagnose", 0),
        ("lab status missing.toml", "error", 1),
        ("lab down missing.toml", "empty", 0),
    ] {
        assert_document(home.path(), command_line, name, exit_status);
    }
}
