//! Replaces each file of a batch atomically, so that a crash leaves either its old or its new contents.

use std::collections::BTreeMap;

use super::operation::FileBatch;
use crate::ssh::Script;

/// Appends commands that write each file to a temporary directory beside it, sync it and rename it into place.
pub(super) fn append_batch<'a>(script: &'a mut Script, batch: &FileBatch) -> &'a mut Script {
    let part_name = &batch.part;
    let paths: Vec<_> =
        batch.files.iter().map(|(path, ..)| path).chain(batch.links.iter().map(|(path, _)| path)).collect();
    if paths.is_empty() {
        return script;
    }
    let mut temp_paths_by_directory: BTreeMap<_, Vec<_>> = BTreeMap::new();
    // The directory is hidden, so that a process watching its parent never reads a partly written file.
    let get_temp_directory = |directory: &str| format!("{directory}/.kprov-{part_name}");
    let get_temp_path =
        |path: &str| format!("{}/{}", get_temp_directory(split_path(path).0), split_path(path).1);
    paths.iter().for_each(|path| {
        temp_paths_by_directory.entry(split_path(path).0).or_default().push(get_temp_path(path))
    });
    let temp_directories: Vec<_> =
        temp_paths_by_directory.keys().map(|directory| get_temp_directory(directory)).collect();
    script.append_command("recreate_private_directories", &temp_directories);
    let mut temp_paths_by_mode: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (path, mode, bytes) in &batch.files {
        script.append_file_write(&get_temp_path(path), bytes);
        temp_paths_by_mode.entry(*mode).or_default().push(get_temp_path(path));
    }
    // Use chmod, because a default ACL overrides the umask. Until then, the temporary directory's mode 700
    // protects the files.
    for (mode, temp_paths) in &temp_paths_by_mode {
        script.append_command(&format!("chmod {mode:o}"), temp_paths);
    }
    for (path, target) in &batch.links {
        script.append_command("ln -s", [target, &get_temp_path(path)]);
    }
    if !temp_paths_by_mode.is_empty() {
        script.append_command("sync -d", temp_paths_by_mode.values().flatten());
    }
    for (directory, temp_paths) in &temp_paths_by_directory {
        script.append_command(
            "mv -f -t",
            [*directory].into_iter().chain(temp_paths.iter().map(String::as_str)),
        );
    }
    script
        .append_command("rmdir", &temp_directories)
        .append_command("restore_selinux_labels", &paths)
        .append_command("sync -d", temp_paths_by_directory.keys())
}

/// Splits `path` into its parent directory and file name.
fn split_path(path: &str) -> (&str, &str) {
    path.rsplit_once('/')
        .map_or(("/", path), |(directory, name)| (if directory.is_empty() { "/" } else { directory }, name))
}
