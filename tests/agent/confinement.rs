//! An inventory uploaded over HTTP can access nothing on the agent's host except its cluster's directory.

use std::{fs, os::unix::fs::symlink};

use crate::{agent_process::AgentProcess, build_unreachable_inventory, write_file_atomically};

const PUT_INVENTORY: &str = "PUT /v1/clusters/off/inventory";

#[test]
fn paths_outside_the_cluster_directory_are_rejected() {
    let home = tempfile::tempdir().unwrap();
    let (agent, outside) = (AgentProcess::start(home.path()), home.path().join("outside"));
    write_file_atomically(home.path(), "outside/file", "private words");
    write_file_atomically(home.path(), "clusters/off/holder/plain.yaml", "");
    symlink(&outside, agent.clusters_directory.join("off/link")).unwrap();
    symlink(outside.join("file"), agent.clusters_directory.join("off/holder/link.yaml")).unwrap();
    symlink(outside.join("new"), agent.clusters_directory.join("off/dangling")).unwrap();
    let path_settings = [
        "key = PATH",
        "known_hosts = PATH",
        "password = { file = PATH }",
        "[groups.unused.ssh]\nsudo_password = { file = PATH }",
        "[artifacts]\nbundle = PATH",
        "[artifacts]\nca = PATH",
        "[rollout]\ngate = PATH",
        "[kubelet]\nfiles = { '/etc/note' = PATH }",
        "[registries.'example.com']\nca = PATH",
        "[registries.'example.com']\nusername = 'me'\npassword = { file = PATH }",
        "[[addons]]\nname = 'a'\nmanifests = [PATH]",
        "[[addons]]\nname = 'a'\nchart = PATH",
        "[[addons]]\nname = 'a'\nchart = 'oci://example.com/a'\nversion = '1'\nvalues = [{}, PATH]",
        "[[addons]]\nname = 'a'\nchart = 'oci://example.com/a'\nversion = '1'\nsecret_values.a = { file = PATH }",
        "[[addons]]\nname = 'a'\nchart = 'oci://example.com/a'\nversion = '1'\nvalues = PATH",
    ];
    let absolute = outside.join("file");
    let paths = [
        absolute.to_str().unwrap(),
        "../../outside/file",
        "../.agent/token",
        "~/outside/file",
        "link/file",
        "dangling",
    ];
    let assert_rejected = |text: String| {
        assert!(
            !agent
                .send_request(PUT_INVENTORY, &text)
                .assert_status(422)
                .assert_contains("is outside the cluster's directory")
                .body
                .contains("private words")
        )
    };
    for path in paths.map(|path| format!("'{path}'")) {
        path_settings.iter().for_each(|setting| {
            assert_rejected(build_unreachable_inventory("off") + &setting.replace("PATH", &path))
        });
        assert_rejected(
            build_unreachable_inventory("off")
                .replace("[cluster]", &format!("[cluster]\nroles_dir = {path}")),
        );
    }
    assert_rejected(build_unreachable_inventory("off") + "[[addons]]\nname = 'a'\nmanifests = ['holder']");
    assert_rejected(build_unreachable_inventory("off") + "[artifacts]\nbundle = 'holder'");
    write_file_atomically(home.path(), "outside/kustomization.yaml", "resources: [file]");
    for kustomization in [
        "resources: [../../../outside]",
        "Resources: [../link]",
        "patches: [{path: ../holder/link.yaml}]",
        "secretGenerator: [{name: a, files: [key=../../.agent/token]}]",
        "transformers: ['{kind: PatchTransformer, path: ../link/file}']",
    ] {
        write_file_atomically(home.path(), "clusters/off/overlay/kustomization.yaml", kustomization);
        assert_rejected(
            build_unreachable_inventory("off") + "[[addons]]\nname = 'a'\nmanifests = ['overlay']",
        );
    }
    assert!(!agent.clusters_directory.join("off/inventory.toml").exists());
    for name in ["..", "..%2Finventory.toml", ".hidden"] {
        agent.send_request(&format!("PUT /v1/clusters/off/files/{name}"), "text").assert_status(400);
    }
    agent
        .send_request("PUT /v1/clusters/..%2Foutside/inventory", &build_unreachable_inventory("off"))
        .assert_status(400);
}

#[test]
fn the_environment_and_host_ssh_configuration_are_not_used() {
    let home = tempfile::tempdir().unwrap();
    // This `ssh` wrapper records the configuration that OpenSSH resolves for each connection.
    let ssh_wrapper = format!("#!/bin/sh\n/usr/bin/ssh \"$@\" | tee -a {}/settings\n", home.path().display());
    write_file_atomically(home.path(), "bin/ssh", &ssh_wrapper);
    crate::subprocess::run_command(
        std::process::Command::new("chmod").arg("+x").arg(home.path().join("bin/ssh")),
    )
    .assert_success();
    let path = format!("{}/bin:/usr/bin:/bin", home.path().display());
    let agent =
        AgentProcess::start_with(home.path(), |agent| _ = agent.env("PATH", path).env("WORDS", "private"));
    agent
        .send_request(PUT_INVENTORY, &(build_unreachable_inventory("off") + "password = { env = 'WORDS' }"))
        .assert_status(422)
        .assert_contains("environment");
    let addon = "[[addons]]\nname = 'a'\nchart = 'oci://example.com/a'\nversion = '1'\nsecret_values.a = { env = 'WORDS' }";
    agent
        .send_request(PUT_INVENTORY, &(build_unreachable_inventory("off") + addon))
        .assert_status(422)
        .assert_contains("environment");
    agent.send_request("PUT /v1/clusters/off/files/config", "ProxyCommand false").assert_status(204);
    agent
        .send_request(PUT_INVENTORY, &(build_unreachable_inventory("off") + "config = 'files/config'"))
        .assert_status(422)
        .assert_contains("ssh.config");

    for (jump, reason) in [("-oProxyCommand=false", "cannot be an SSH host"), ("127.0.0.1:1", "jump host")] {
        agent
            .send_request(PUT_INVENTORY, &format!("{}jump = '{jump}'", build_unreachable_inventory("off")))
            .assert_status(200);
        agent.send_request("POST /v1/clusters/off/connect", "").assert_status(200).assert_contains(reason);
    }
    let settings = fs::read_to_string(home.path().join("settings")).unwrap();
    assert!(settings.contains("identityagent none") && settings.contains("identityfile none"), "{settings}");
    assert!(!settings.contains(".ssh/") && !settings.contains("/etc/ssh"), "{settings}");
}

#[test]
fn confinement_applies_after_a_restart_and_to_new_symlinks() {
    let home = tempfile::tempdir().unwrap();
    let text = build_unreachable_inventory("off") + "password = { file = 'files/password' }\n";
    let agent = AgentProcess::start(home.path());
    agent.send_request("PUT /v1/clusters/off/files/password", "words").assert_status(204);
    agent.send_request(PUT_INVENTORY, &text).assert_status(200);
    drop(agent);
    write_file_atomically(home.path(), "clusters/off/inventory.toml", &(text + "config = '/dev/null'\n"));
    let agent = AgentProcess::start(home.path());
    agent.send_request("GET /v1/clusters/off", "").assert_contains("cannot have `ssh.config`");
    agent.send_request("POST /v1/clusters/off/connect", "").assert_status(200);

    write_file_atomically(home.path(), "outside", "private words");
    fs::remove_file(agent.clusters_directory.join("off/files/password")).unwrap();
    symlink(home.path().join("outside"), agent.clusters_directory.join("off/files/password")).unwrap();
    agent
        .send_request("POST /v1/clusters/off/connect", "")
        .assert_status(424)
        .assert_contains("is outside the cluster's directory");

    // Only deleting the `confined` marker on the host ends the confinement. The agent then rejects file
    // uploads.
    fs::remove_file(agent.clusters_directory.join(".agent/clusters/off/confined")).unwrap();
    agent.send_request("POST /v1/clusters/off/connect", "").assert_status(200);
    agent.send_request("PUT /v1/clusters/off/files/config", "text").assert_status(409);
}
