//! Steps that test the relays between nodes. They need a deployed cluster whose only nodes with pods are m1 and w1.
//!
//! To inject a fault, a step makes w1 stage the CNI plugins again. They have no service, so nothing restarts.

use std::process::Child;

use crate::{
    lab::{Lab, format_node_table},
    subprocess::{CommandResult, retry_until_success, wait_for_exit, wait_until},
};

const DEPLOY_COMMAND: &str = "deploy lab.toml -v";
/// Changes to the staging directory of the CNI plugins, of which `portmap` is sent last.
const ENTER_CNI_DIRECTORY: &str = "cd /opt/kprov/bin/cni_*";
/// Prints the ID of the relay's process that sends `portmap`. Each earlier file has a short-lived process of its own.
const FIND_PORTMAP_SENDER: &str = "pgrep -f '^openssl enc .*/portmap$'";

/// Returns the id of each task in the last run's log that has a line starting with `prefix`.
fn list_tasks_with_output(lab: &Lab, prefix: &str) -> Vec<String> {
    let log = lab.run_kprov("logs").assert_success().stdout;
    let line_starts = log.lines().filter_map(|line| Some(line.split_once(&format!(": {prefix}"))?.0));
    line_starts.map(|start| start.rsplit(' ').next().unwrap().into()).collect()
}

/// Prints the relay's listening socket, its processes and its grant directory on `node`.
fn list_relay_resources(lab: &Lab, node: &str) -> String {
    let script = "ss -Hltn sport = 6446; pgrep -af 'kprov-rela[y]|RELAY_KE[Y]' || true; find /run -maxdepth 1 -name 'kprov-rela[y]*'";
    lab.run_shell(node, script).assert_success().stdout
}

fn wait_until_no_relay_runs(lab: &Lab) {
    wait_until("no node has a relay", || lab.map_nodes(list_relay_resources).concat().is_empty());
}

/// Replaces m1's `portmap` with the file that `create_script` creates, and keeps its modification time. The
/// deploy's final check starts a pod on m1, which needs a working `portmap`.
fn replace_source_file(lab: &Lab, create_script: &str) {
    let script =
        format!("{ENTER_CNI_DIRECTORY}; mv portmap /srv; {create_script}; touch -hr /srv/portmap portmap");
    lab.run_shell("m1", &script).assert_success();
}

fn restore_source_file(lab: &Lab) {
    lab.run_shell("m1", &format!("{ENTER_CNI_DIRECTORY}; mv /srv/portmap .")).assert_success();
}

fn start_restaging(lab: &Lab) -> Child {
    lab.run_shell("w1", &format!("{ENTER_CNI_DIRECTORY}; rm portmap")).assert_success();
    lab.spawn_kprov(DEPLOY_COMMAND)
}

/// Starts a deploy, and returns once m1's relay is blocked in the middle of a transfer to w1.
fn start_blocked_transfer(lab: &Lab) -> Child {
    replace_source_file(lab, "mkfifo portmap");
    let deploy = start_restaging(lab);
    retry_until_success(|| lab.run_shell("m1", FIND_PORTMAP_SENDER));
    lab.run_shell("w1", "ls /opt/kprov/bin/cni_*/.part.*/file").assert_success();
    deploy
}

/// Asserts that `deploy` succeeds with an upload after a failed relay, and that w1 has m1's original plugins.
#[track_caller]
fn assert_fallback(lab: &Lab, deploy: Child) -> CommandResult {
    let result = wait_for_exit(deploy).assert_success().assert_contains("w1/upload-cni: cannot copy cni");
    assert_eq!(list_tasks_with_output(lab, "uploaded "), ["w1/upload-cni"]);
    let expected_digest = crate::lab::find_artifact("cni")["files"][3]["sha256"].clone();
    lab.run_shell("w1", "sha256sum /opt/cni/bin/portmap")
        .assert_success()
        .assert_contains(expected_digest.as_str().unwrap());
    result
}

/// Must directly follow the cluster's first deploy.
pub fn the_first_deploy_uploaded_each_artifact_once(lab: &Lab) {
    let uploads = list_tasks_with_output(lab, "uploaded ");
    let mut uploaded: Vec<_> = uploads.iter().map(|task| task.split_once("/upload-").unwrap().1).collect();
    let mut expected: Vec<_> = kprov::model::COMPONENTS
        .iter()
        .map(|component| component.name)
        .filter(|name| *name != "traefik" && crate::lab::find_optional_artifact(name).is_some())
        .collect();
    uploaded.sort();
    expected.sort();
    assert_eq!(uploaded, expected, "{}", lab.run_kprov("logs").stdout);
    wait_until_no_relay_runs(lab);
}

pub fn wrong_bytes_from_a_relay_are_rejected(lab: &Lab) {
    // Overwrite a padding byte of the ELF header, which leaves the binary working.
    replace_source_file(lab, "cp /srv/portmap .; printf x | dd of=portmap bs=1 seek=15 conv=notrunc");
    assert_fallback(lab, start_restaging(lab)).assert_contains("portmap arrived with the wrong digest");
    restore_source_file(lab);
}

pub fn a_firewalled_relay_falls_back_to_a_compressed_upload_on_a_slow_link(lab: &Lab) {
    let rules = [("m1", "tcp dport 6446 drop"), ("w1", "tcp dport 22 limit rate over 4 mbytes/second drop")];
    for (node, rule) in rules {
        let table =
            format!("table ip faults {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}");
        lab.run_shell(node, &format!("nft '{table}'")).assert_success();
    }
    assert_fallback(lab, start_restaging(lab))
        .assert_contains("cannot connect to 192.0.2.11:6446")
        .assert_contains("uploading the compressed copy")
        .assert_not_contains("uncompressed");
    for (node, _) in rules {
        lab.run_shell(node, "nft delete table ip faults").assert_success();
    }
}

pub fn a_relay_that_dies_mid_transfer_falls_back_to_an_upload(lab: &Lab) {
    let deploy = start_blocked_transfer(lab);
    let kill_script = format!("kill -s KILL -- -$(ps -o pgid= -p $({FIND_PORTMAP_SENDER}) | tr -d ' ')");
    lab.run_shell("m1", &kill_script).assert_success();
    restore_source_file(lab);
    assert_fallback(lab, deploy);
}

pub fn a_killed_deploy_leaves_no_relay(lab: &Lab) {
    let mut deploy = start_blocked_transfer(lab);
    assert!(list_relay_resources(lab, "m1").contains("192.0.2.11:6446"));
    deploy.kill().unwrap();
    deploy.wait().unwrap();
    wait_until_no_relay_runs(lab);
    wait_until("w1 has deleted the partial file", || {
        lab.run_shell("w1", "find /opt/kprov/bin -name '.part.*'").assert_success().stdout.is_empty()
    });
    restore_source_file(lab);
}

pub fn a_join_uploads_nothing(lab: &Lab) {
    lab.append_to_inventory(&format_node_table("w2", "worker"));
    lab.deploy();
    assert_eq!(list_tasks_with_output(lab, "uploaded "), [""; 0]);
    let copies = list_tasks_with_output(lab, "copied from ");
    for task in ["w1/upload-cni", "w2/upload-kubelet", "w2/upload-coredns"] {
        assert!(copies.contains(&task.into()), "{task} is not in {copies:?}");
    }
    lab.assert_ready("m1 w1 w2");
}
