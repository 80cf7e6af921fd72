//! A `kprov agent` subprocess, and an HTTP client for it that uses curl.

#![allow(dead_code, reason = "each test binary uses a subset")]

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::Value;

use crate::subprocess::{CommandResult, build_kprov_command, retry_until_success, run_with_stdin};

/// A running agent. Dropping it sends SIGKILL, which simulates a crash.
pub struct AgentProcess {
    pub process: Child,
    /// The agent's `--dir`, which contains one subdirectory for each cluster.
    pub clusters_directory: PathBuf,
    pub url: String,
    /// The full-access bearer token.
    pub token: String,
    /// The read-only bearer token.
    pub read_token: String,
}

/// An HTTP response from the agent.
pub struct Response {
    pub status: u16,
    /// The `ETag` header, or an empty string if there is none.
    pub etag: String,
    pub body: String,
}

impl AgentProcess {
    /// Starts an agent that manages the clusters in `home/clusters` and polls each of them every second.
    pub fn start(home: &Path) -> Self {
        Self::start_with(home, |_| ())
    }

    /// Like `start`, but `configure` can first modify the command.
    pub fn start_with(home: &Path, configure: impl FnOnce(&mut Command)) -> Self {
        let mut command = build_kprov_command(home);
        configure(command.args("agent --dir clusters --listen 127.0.0.1:0 --interval 1 --json".split(' ')));
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        // Once it is listening, the agent prints one JSON line with its URL and token files.
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let startup_info: Value = serde_json::from_str(&line).unwrap();
        let [token, read_token] = ["token_file", "read_token_file"]
            .map(|file| fs::read_to_string(startup_info[file].as_str().unwrap()).unwrap().trim().to_owned());
        Self {
            process,
            clusters_directory: home.join("clusters"),
            url: startup_info["url"].as_str().unwrap().into(),
            token,
            read_token,
        }
    }

    /// Returns a curl command for `path`. An empty `token` omits the `Authorization` header.
    pub fn build_curl_command(&self, path: &str, token: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["-sSgN", "--noproxy", "*", "--path-as-is", &format!("{}{path}", self.url)]);
        if !token.is_empty() {
            curl.args(["-H", &format!("Authorization: Bearer {token}")]);
        }
        curl
    }

    /// Sends `request`, a method and a path such as `GET /v1/runs`, with `token` as the bearer token.
    #[track_caller]
    pub fn send_request_with_token(
        &self,
        token: &str,
        request: &str,
        headers: &[&str],
        body: &str,
    ) -> Response {
        let (method, path) = request.split_once(' ').unwrap();
        let mut curl = self.build_curl_command(path, token);
        // curl writes the status code and `ETag` to stderr, so that stdout contains only the body.
        curl.args(["-X", method, "-w", "%{stderr}%{http_code} %header{etag}"]);
        curl.args(headers.iter().flat_map(|header| ["-H", header]));
        curl.args(["--data-binary", "@-"].iter().filter(|_| !body.is_empty()));
        let result = run_with_stdin(&mut curl, body).assert_success();
        let (status, etag) = result.stderr.split_once(' ').unwrap();
        Response { status: status.parse().unwrap(), etag: etag.into(), body: result.stdout }
    }

    /// Sends `request` with the full-access token.
    #[track_caller]
    pub fn send_request(&self, request: &str, body: &str) -> Response {
        self.send_request_with_token(&self.token, request, &[], body)
    }

    /// Sends `GET path`, asserts status 200 and returns the JSON body.
    #[track_caller]
    pub fn get_json(&self, path: &str) -> Value {
        self.send_request(&format!("GET {path}"), "").assert_status(200).json()
    }

    /// Starts a deploy of `cluster`, and returns the new run's ID.
    #[track_caller]
    pub fn start_deploy(&self, cluster: &str, body: &str) -> String {
        self.send_request(&format!("POST /v1/clusters/{cluster}/deploy"), body).assert_status(202).json()["run"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Polls `path` until the response has status 200 and its JSON body satisfies `condition`. Returns that
    /// body.
    #[track_caller]
    pub fn poll_until(&self, path: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let poll = || {
            let response = self.send_request(&format!("GET {path}"), "");
            let is_satisfied = response.status == 200 && condition(&response.json());
            // `retry_until_success` retries until the exit status is 0, so map the condition to one.
            CommandResult { status: (!is_satisfied).into(), stdout: response.body, stderr: String::new() }
        };
        retry_until_success(poll).json()
    }

    /// Waits until the run has finished, and returns its result.
    #[track_caller]
    pub fn wait_for_run(&self, run_id: &str) -> Value {
        self.poll_until(&format!("/v1/runs/{run_id}"), |result| result["status"] != "running")
    }
}

impl Drop for AgentProcess {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

impl Response {
    #[track_caller]
    pub fn assert_status(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.body);
        self
    }

    #[track_caller]
    pub fn assert_contains(self, text: &str) -> Self {
        assert!(self.body.contains(text), "{text:?} is not in:\n{}", self.body);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}:\n{}", self.body))
    }
}
