//! Starting, polling and cancelling runs, over HTTP and from the command line.

use std::{fs, process::Stdio};

use serde_json::Value;

use crate::{
    agent_process::AgentProcess,
    build_unreachable_inventory, create_unresponsive_cluster,
    subprocess::{build_kprov_command, run_command, send_sigint, wait_for_exit},
    write_file_atomically,
};

#[test]
fn repeated_deploy_requests_share_one_run() {
    let home = tempfile::tempdir().unwrap();
    let _listeners = [
        create_unresponsive_cluster(home.path(), "a", ""),
        create_unresponsive_cluster(home.path(), "b", ""),
    ];
    let agent = AgentProcess::start(home.path());
    let request_deploy = |agent: &AgentProcess, body| {
        agent.send_request_with_token(
            &agent.token,
            "POST /v1/clusters/a/deploy",
            &["Idempotency-Key: 1"],
            body,
        )
    };
    let responses = std::thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| request_deploy(&agent, ""))).map(|handle| handle.join().unwrap())
    });
    assert_eq!(responses.iter().filter(|response| response.status == 202).count(), 1);
    assert!(responses.iter().all(|response| response.body == responses[0].body));
    let run_id = responses[0].json()["run"].as_str().unwrap().to_owned();
    agent.send_request("POST /v1/clusters/a/deploy", "").assert_status(200).assert_contains(&run_id);
    agent
        .send_request("POST /v1/clusters/a/deploy", r#"{"only": ["w1"]}"#)
        .assert_status(409)
        .assert_contains(&run_id);
    agent.send_request("POST /v1/clusters/a/deploy", r#"{"only": ["w9"]}"#).assert_status(400);
    agent.send_request("POST /v1/clusters/a/check", "").assert_status(409);

    // `kprov cancel` stops the given run of the agent, and leaves its other runs running.
    let other_run_id = agent.start_deploy("b", "");
    run_command(build_kprov_command(home.path()).args(["cancel", &run_id]))
        .assert_success()
        .assert_contains("aborted");
    assert_eq!(agent.get_json(&format!("/v1/runs/{other_run_id}"))["status"], "running");

    let mut agent = agent;
    send_sigint(&agent.process);
    assert!(agent.process.wait().unwrap().success());
    let agent = AgentProcess::start(home.path());
    assert_eq!(agent.wait_for_run(&other_run_id)["error"]["reason"], "the run was interrupted");
    request_deploy(&agent, "").assert_status(200).assert_contains(&run_id);
    request_deploy(&agent, r#"{"only": ["w1"]}"#).assert_status(409).assert_contains("Idempotency-Key");
}

#[test]
fn polling_supports_etags_and_event_streams_resume() {
    let home = tempfile::tempdir().unwrap();
    let _listener = create_unresponsive_cluster(home.path(), "slow", "");
    let agent = AgentProcess::start(home.path());
    let path = format!("/v1/runs/{}", agent.start_deploy("slow", ""));
    agent.poll_until(&path, |result| result["seq"] == 2);
    let etag_header = format!("If-None-Match: {}", agent.send_request(&format!("GET {path}"), "").etag);
    let poll = |query| {
        agent.send_request_with_token(&agent.read_token, &format!("GET {path}{query}"), &[&etag_header], "")
    };
    poll("").assert_status(304);
    poll("?after=2&wait=1").assert_status(304);

    let stream = |last_event_id: u64| {
        let mut curl = agent.build_curl_command(&format!("{path}/events"), &agent.read_token);
        curl.args(["-H", &format!("Last-Event-ID: {last_event_id}")]).stdout(Stdio::piped()).spawn().unwrap()
    };
    let live_stream = stream(0);
    let long_poll = std::thread::scope(|scope| {
        let long_poll = scope.spawn(|| poll("?after=2&wait=60"));
        agent.send_request(&format!("POST {path}/cancel"), "").assert_status(202);
        long_poll.join().unwrap()
    });
    assert_eq!(
        long_poll.assert_status(200).json(),
        run_command(build_kprov_command(home.path()).args(["result", "--json"])).json()
    );
    let with_logs = run_command(build_kprov_command(home.path()).args(["result", "--json", "--logs"])).json();
    assert_eq!(agent.get_json(&format!("{path}?logs=true")), with_logs);
    let read_event_ids = |stream| {
        wait_for_exit(stream)
            .assert_success()
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix("id:"))
            .collect::<String>()
    };
    assert_eq!(
        [read_event_ids(live_stream), read_event_ids(stream(2)), read_event_ids(stream(3))],
        [" 1 2 3", " 3", ""]
    );
    agent.send_request(&format!("GET {path}/log?node=w9"), "").assert_status(404);
}

#[test]
fn a_detached_run_has_no_terminal_and_can_be_cancelled() {
    let home = tempfile::tempdir().unwrap();
    let _listener = create_unresponsive_cluster(home.path(), "slow", "");
    let run_kprov = |line: &str| run_command(build_kprov_command(home.path()).args(line.split(' ')));
    run_kprov("deploy clusters/slow/inventory.toml --detach --only w9")
        .assert_exit_status(2)
        .assert_contains("w9");
    let run_id =
        run_kprov("deploy clusters/slow/inventory.toml --detach").assert_success().stdout.trim().to_owned();
    run_kprov(&format!("result {run_id}")).assert_exit_status(4);
    let journal =
        fs::read_to_string(home.path().join(format!(".local/state/kprov/runs/{run_id}.jsonl"))).unwrap();
    let pid = serde_json::from_str::<Value>(journal.lines().next().unwrap()).unwrap()["process"].to_string();
    let session_id = run_command(std::process::Command::new("ps").args(["-o", "sid=", "-p", &pid]))
        .assert_success()
        .stdout;
    assert_eq!(session_id.trim(), pid);

    assert_eq!(run_kprov(&format!("cancel {run_id} --json")).assert_success().json()["status"], "aborted");
    run_kprov(&format!("result {run_id} --wait")).assert_exit_status(1).assert_contains("interrupted");
    run_kprov(&format!("cancel {run_id}")).assert_success();
    run_kprov("cancel ../nothing").assert_exit_status(1).assert_contains("there is no run");
}

#[test]
fn a_busy_cluster_prunes_only_its_own_journals() {
    let home = tempfile::tempdir().unwrap();
    let runs_directory = home.path().join(".local/state/kprov/runs");
    for number in 0..210 {
        let header_line =
            format!("{{\"cluster\":\"{}\",\"process\":1}}\n", if number == 0 { "quiet" } else { "off" });
        write_file_atomically(
            home.path(),
            &format!(".local/state/kprov/runs/2020-{number:04}.jsonl"),
            &header_line,
        );
    }
    write_file_atomically(
        home.path(),
        "off.toml",
        &(build_unreachable_inventory("off") + "config = '/dev/null'\n"),
    );
    run_command(build_kprov_command(home.path()).args(["deploy", "off.toml"])).assert_exit_status(1);
    assert_eq!(fs::read_dir(&runs_directory).unwrap().count(), 201);
    assert!(
        runs_directory.join("2020-0000.jsonl").exists() && !runs_directory.join("2020-0010.jsonl").exists()
    );
}
