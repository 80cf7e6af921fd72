//! Background processes that outlive `lab up`. Each has a tag in its last argument and is found by that tag
//! alone, because a pid file can be missing after a crash or name an unrelated process after a reboot.

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use clap::ValueEnum;
use rustix::process::{Pid, Signal, kill_process};

use super::{directory::LabDirectory, tool};
use crate::model::{Context, Error, Result};

/// A background job that a lab runs as `kprov lab serve JOB`.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Job {
    /// Keeps the network namespace that the process was started in alive.
    #[value(name = "hold")]
    HoldNamespace,
    /// Forwards the lab's loopback ports.
    #[value(name = "forward")]
    ForwardPorts,
    /// Restarts container machines that exited.
    #[value(name = "revive")]
    RestartMachines,
}

/// A named daemon of one lab, which may or may not be running.
pub(super) struct Daemon<'a> {
    directory: &'a LabDirectory,
    name: String,
}

impl<'a> Daemon<'a> {
    pub fn new(directory: &'a LabDirectory, name: impl Into<String>) -> Self {
        Self { directory, name: name.into() }
    }

    pub fn tag(&self) -> String {
        format!("{}-{}", self.directory.id(), self.name)
    }

    pub fn log_path(&self) -> PathBuf {
        self.directory.join(format!("{}.log", self.name))
    }

    pub fn find_pid(&self) -> Option<Pid> {
        let tag = self.tag();
        find_tagged_processes(|candidate| candidate == tag).into_iter().min_by_key(|pid| pid.as_raw_nonzero())
    }

    /// Spawns `kprov lab serve` for `job`, as the trailing arguments of `wrapper` if one is given.
    pub fn spawn_job(&self, job: Job, wrapper: Option<Command>) -> Result<DaemonProcess> {
        let kprov = std::env::current_exe()?;
        let mut command = match wrapper {
            Some(mut wrapper) => {
                wrapper.arg(kprov);
                wrapper
            }
            None => Command::new(kprov),
        };
        let value =
            job.to_possible_value().ok_or_else(|| Error::internal(format!("job {job:?} has no name")))?;
        command.args(["lab", "serve", value.get_name()]);
        self.spawn(command.arg(self.directory.path()).arg(format!("--tag={}", self.tag())))
    }

    /// Spawns `command`, whose last argument must end in `=` and [`Self::tag`].
    pub fn spawn(&self, command: &mut Command) -> Result<DaemonProcess> {
        let mut child = tool::redirect_to_log(command, &self.log_path())?
            .current_dir(self.directory.path())
            .spawn()
            .or_error(
                format!("cannot start the lab's {}", self.name),
                "check that this user may start more processes",
            )?;
        let pid = Pid::from_child(&child);
        Ok(DaemonProcess {
            pid,
            log_path: self.log_path(),
            reaper: std::thread::spawn(move || drop(child.wait())),
        })
    }

    pub fn kill(&self) -> Result<()> {
        let tag = self.tag();
        kill(self.directory.path(), |candidate| candidate == tag)
    }
}

/// A daemon that was just started.
pub(super) struct DaemonProcess {
    pub pid: Pid,
    log_path: PathBuf,
    reaper: std::thread::JoinHandle<()>,
}

impl DaemonProcess {
    pub fn has_exited(&self) -> bool {
        self.reaper.is_finished()
    }

    /// Polls `check` until it returns a value. If the daemon exits or 60 s pass first, returns `error` with
    /// the end of the daemon's log as its detail.
    pub fn wait_until_ready<T>(&self, error: Error, mut check: impl FnMut() -> Option<T>) -> Result<T> {
        let outcome = tool::poll(Duration::from_secs(60), || {
            Ok(if self.has_exited() { Some(None) } else { check().map(Some) })
        })?;
        outcome.flatten().ok_or_else(|| error.with_detail(tool::read_log_tail(&self.log_path)))
    }
}

pub(super) fn kill_all(directory: &LabDirectory) -> Result<()> {
    kill(directory.path(), |tag| tag.starts_with(directory.id()))
}

/// Kills every process whose tag satisfies `matches_tag`, and waits for them to exit.
fn kill(lab_path: &Path, matches_tag: impl Fn(&str) -> bool) -> Result<()> {
    let mut killed = Vec::new();
    let have_exited = tool::wait_until(Duration::from_secs(60), || {
        for pid in find_tagged_processes(&matches_tag) {
            // The process may have exited already. One that survives is reported after the timeout.
            let _ = kill_process(pid, Signal::KILL);
            killed.push(pid);
        }
        killed.retain(|pid| !is_terminated(*pid));
        Ok(killed.is_empty())
    })?;
    if !have_exited {
        return Err(Error::new(
            format!("a process of the lab in {} did not exit after SIGKILL", lab_path.display()),
            "run the command again as the user who started the lab",
        ));
    }
    Ok(())
}

fn find_tagged_processes(matches_tag: impl Fn(&str) -> bool) -> Vec<Pid> {
    let has_matching_tag = |line: &str| line.rsplit_once('=').is_some_and(|(_, tag)| matches_tag(tag));
    list_processes().into_iter().filter(|(_, line)| has_matching_tag(line)).map(|(pid, _)| pid).collect()
}

/// Returns the pid and command line of every process.
fn list_processes() -> Vec<(Pid, String)> {
    if cfg!(target_os = "linux") { list_processes_from_procfs() } else { list_processes_with_ps() }
}

fn list_processes_from_procfs() -> Vec<(Pid, String)> {
    let parse_process = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let line = std::fs::read(entry.path().join("cmdline")).ok()?;
        Some((pid, String::from_utf8_lossy(&line).trim_end_matches('\0').to_owned()))
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(parse_process).collect()
}

fn list_processes_with_ps() -> Vec<(Pid, String)> {
    let listing = Command::new("ps").args(["-A", "-ww", "-o", "pid=", "-o", "args="]).output();
    let parse_process = |row: &str| {
        let (pid, line) = row.trim().split_once(' ')?;
        Some((Pid::from_raw(pid.parse().ok()?)?, line.to_owned()))
    };
    String::from_utf8_lossy(&listing.map(|ps| ps.stdout).unwrap_or_default())
        .lines()
        .filter_map(parse_process)
        .collect()
}

/// Returns whether `pid` is gone, or is a zombie with no other thread. An exiting process loses its command
/// line before it releases its ports and files, so a missing tag is not enough.
fn is_terminated(pid: Pid) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap_or_default();
    let thread_count =
        std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).map_or(0, Iterator::count);
    let is_zombie = stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('Z'));
    rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH)
        || (is_zombie && thread_count <= 1)
}
