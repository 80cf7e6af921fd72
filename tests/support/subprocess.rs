//! Runs kprov or any other command as a subprocess, and asserts on its exit status and output.

#![allow(dead_code, reason = "each test binary uses a subset")]

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    time::{Duration, Instant},
};

use serde_json::Value;

/// Returns the path of the kprov binary under test: `KPROV_PROGRAM` if it is set, or else this build's.
pub fn get_kprov_path() -> PathBuf {
    std::env::var_os("KPROV_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_kprov").into()).into()
}

/// Returns a kprov command with `home` as its home and working directory. Tests share only the cache directory,
/// which holds the machine images.
pub fn build_kprov_command(home: &Path) -> Command {
    let mut command = Command::new(get_kprov_path());
    let cache: PathBuf = kprov::store::get_cache_dir().unwrap();
    command.current_dir(home).env("HOME", home).env("KPROV_CACHE_DIR", cache).stdin(Stdio::null());
    for name in ["XDG_STATE_HOME", "XDG_CACHE_HOME", "SSH_AUTH_SOCK", "CLICOLOR_FORCE", "KUBECONFIG"] {
        command.env_remove(name);
    }
    command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1");
    command
}

/// The exit status and output of a finished command.
pub struct CommandResult {
    /// -1 if a signal terminated the process.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for CommandResult {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
        Self { status: output.status.code().unwrap_or(-1), stdout, stderr }
    }
}

pub fn run_command(command: &mut Command) -> CommandResult {
    command.output().unwrap().into()
}

pub fn run_with_stdin(command: &mut Command, input: &str) -> CommandResult {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    wait_for_exit(child)
}

impl CommandResult {
    pub fn combined_output(&self) -> String {
        format!("{}{}", self.stderr, self.stdout)
    }

    #[track_caller]
    pub fn assert_exit_status(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}", self.combined_output());
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit_status(0)
    }

    /// Asserts that stderr or stdout contains `text`.
    #[track_caller]
    pub fn assert_contains(self, text: &str) -> Self {
        assert!(self.combined_output().contains(text), "{text:?} is not in:\n{}", self.combined_output());
        self
    }

    /// Asserts that neither stderr nor stdout contains `text`.
    #[track_caller]
    pub fn assert_not_contains(self, text: &str) -> Self {
        assert!(!self.combined_output().contains(text), "{text:?} is in:\n{}", self.combined_output());
        self
    }

    /// Parses stdout as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}", self.combined_output()))
    }
}

/// Repeats `attempt` until its exit status is 0, and returns that result. Panics after 480 seconds; this
/// timeout only keeps a broken test from hanging.
#[track_caller]
pub fn retry_until_success(mut attempt: impl FnMut() -> CommandResult) -> CommandResult {
    let start_time = Instant::now();
    loop {
        let result = attempt();
        if result.status == 0 || start_time.elapsed() > Duration::from_secs(480) {
            return result.assert_success();
        }
        std::thread::sleep(Duration::from_millis(400));
    }
}

/// Polls until `condition` returns true. On timeout, panics with a message that contains `description`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    retry_until_success(|| CommandResult {
        status: (!condition()).into(),
        stdout: format!("timed out waiting until {description}"),
        stderr: String::new(),
    });
}

/// Sends SIGINT to `child`, as Ctrl-C does.
pub fn send_sigint(child: &std::process::Child) {
    run_command(Command::new("kill").args(["-INT", &child.id().to_string()])).assert_success();
}

pub fn wait_for_exit(child: std::process::Child) -> CommandResult {
    child.wait_with_output().unwrap().into()
}
