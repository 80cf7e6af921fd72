//! Kills machines through their cgroups, which contain every process and remain even if runc's state is lost.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    lab::{directory::LabDirectory, tool},
    model::{Error, Result},
};

/// Kills every process in the lab cgroups whose name satisfies `matches_name`, and removes those cgroups.
pub(super) fn destroy_cgroups(matches_name: impl Fn(&str) -> bool) -> Result<()> {
    let mut remaining = Vec::new();
    // Search the whole hierarchy, because a machine's cgroup is nested under that of the process that started
    // it.
    find_lab_cgroups(Path::new("/sys/fs/cgroup"), &matches_name, &mut remaining);
    let are_removed = tool::wait_until(Duration::from_secs(60), || {
        let groups: Vec<_> = remaining.iter().flat_map(|root| list_post_order(root)).collect();
        groups.iter().rev().for_each(|group| kill_processes(group));
        for group in &groups {
            // Fails while the cgroup's processes are still exiting; the next attempt retries.
            let _ = fs::remove_dir(group);
        }
        remaining.retain(|root| root.exists());
        Ok(remaining.is_empty())
    })?;
    if !are_removed {
        let paths: Vec<_> = remaining.iter().map(|path| path.display().to_string()).collect();
        let reason = "a lab machine's processes did not exit after SIGKILL";
        return Err(Error::new(reason, "run the command again as root").with_detail(paths.join("\n")));
    }
    Ok(())
}

fn find_lab_cgroups(parent: &Path, matches_name: &impl Fn(&str) -> bool, matches: &mut Vec<PathBuf>) {
    for group in list_children(parent) {
        match group
            .file_name()
            .and_then(|name| name.to_str())
            .filter(|name| LabDirectory::has_lab_prefix(name))
        {
            Some(name) if matches_name(name) => matches.push(group),
            Some(_) => {}
            None => find_lab_cgroups(&group, matches_name, matches),
        }
    }
}

fn list_children(group: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .collect()
}

/// Returns `group` and its descendants, children before parents.
fn list_post_order(group: &Path) -> Vec<PathBuf> {
    list_children(group).iter().flat_map(|child| list_post_order(child)).chain([group.to_owned()]).collect()
}

fn kill_processes(group: &Path) {
    let pids = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
    for pid in pids.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        // The process may have exited already.
        let _ = kill_process(pid, Signal::KILL);
    }
    // Under cgroup v1 a frozen process does not die until it is thawed.
    let freezer = group.join("freezer.state");
    if freezer.exists() {
        let _ = fs::write(freezer, "THAWED");
    }
}
