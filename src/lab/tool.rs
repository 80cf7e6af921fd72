//! Finds and runs host binaries, and polls for conditions.

use std::{
    ffi::OsStr,
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use crate::model::{Context, Error, Result, take_last_lines};

/// The name of a binary, and the Debian packages that provide it.
#[derive(Clone, Copy)]
pub(super) struct Tool(pub &'static str, pub &'static str);

impl Tool {
    /// Searches `PATH`, then the sbin directories, which a non-root user's `PATH` omits.
    fn find_path(self) -> Option<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let directories = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
        directories.map(|directory| directory.join(self.0)).find(|binary| binary.is_file())
    }

    pub fn require_path(self) -> Result<PathBuf> {
        self.find_path().ok_or_else(|| missing_tools_error(&[self]))
    }

    pub fn command(self) -> Result<Command> {
        self.require_path().map(Command::new)
    }
}

/// Fails with one error that lists every missing binary.
pub(super) fn require_tools(tools: &[Tool]) -> Result<()> {
    let missing: Vec<_> = tools.iter().copied().filter(|tool| tool.find_path().is_none()).collect();
    if missing.is_empty() { Ok(()) } else { Err(missing_tools_error(&missing)) }
}

fn missing_tools_error(tools: &[Tool]) -> Error {
    let (binaries, mut packages): (Vec<_>, Vec<_>) = tools.iter().map(|tool| (tool.0, tool.1)).unzip();
    packages.dedup();
    Error::new(
        format!("the lab needs {}, which this computer lacks", binaries.join(", ")),
        format!("on Debian or Ubuntu, run `sudo apt-get install {}`", packages.join(" ")),
    )
}

/// Runs `command` and returns its stdout. The command has its own process group, so that Ctrl-C cannot
/// interrupt a cleanup.
pub(super) fn run_command(command: &mut Command, reason: &str, fix: &str) -> Result<String> {
    let output = command.stdin(Stdio::null()).process_group(0).output().or_error(reason, fix)?;
    if !output.status.success() {
        return Err(
            Error::new(reason, fix).with_detail(take_last_lines(&String::from_utf8_lossy(&output.stderr)))
        );
    }
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

/// Runs `command` with this process's standard streams, and returns its exit status as a shell would.
pub(super) fn run_interactive(command: &mut Command) -> Result<u8> {
    let reason = format!("cannot run {}", OsStr::display(command.get_program()));
    let status = command.status().or_error(reason, "check that it is installed and may be run")?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}

/// Redirects the output of `command` to a new file at `log`, and detaches the command from the terminal.
pub(super) fn redirect_to_log<'a>(command: &'a mut Command, log: &Path) -> Result<&'a mut Command> {
    let file = fs_err::File::create(log)?.into_parts().0;
    Ok(command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0))
}

pub(super) fn read_log_tail(log: &Path) -> String {
    take_last_lines(&String::from_utf8_lossy(&fs_err::read(log).unwrap_or_default()))
}

/// Calls `attempt` at growing intervals until it returns a value. Returns `None` if `timeout` expires first.
pub(super) fn poll<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let started = Instant::now();
    loop {
        let outcome = attempt()?;
        if outcome.is_some() || started.elapsed() > timeout {
            return Ok(outcome);
        }
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)),
        );
    }
}

/// Calls `condition` until it returns `true`. Returns `false` if `timeout` expires first.
pub(super) fn wait_until(timeout: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let outcome = poll(timeout, || Ok(if condition()? { Some(()) } else { None }))?;
    Ok(outcome.is_some())
}

/// The error that a wait returns when `lab up` is cancelled.
pub(super) fn interrupted_error() -> Error {
    Error::new("interrupted while starting the lab", "run the command again")
}
