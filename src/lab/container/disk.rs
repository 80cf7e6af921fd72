//! Creates a machine's writable overlay layer over the shared image, with its initial files.

use std::{
    fs::Permissions,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    lab::{
        Lab,
        directory::{self, LabDirectory},
        keys::{self, KeyPair},
    },
    model::{NodeName, Result},
};

/// Units that would modify the host's kernel or wait for hardware, and timers that only waste CPU.
/// systemd-sysctl is not masked: it can write only the machine's own settings, which must be reapplied at
/// boot.
const MASKED_UNITS: [&str; 17] = [
    "systemd-udevd.service",
    "systemd-udev-trigger.service",
    "systemd-binfmt.service",
    "proc-sys-fs-binfmt_misc.automount",
    "systemd-modules-load.service",
    "systemd-pstore.service",
    "sys-kernel-config.mount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "sys-fs-fuse-connections.mount",
    "dev-hugepages.mount",
    "getty.target",
    "fstrim.timer",
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    // Each of these uses an inotify instance, whose limit all machines share.
    "systemd-ask-password-console.path",
    "systemd-ask-password-wall.path",
];

pub(super) fn containerd_path(directory: &LabDirectory, node: &NodeName) -> PathBuf {
    directory.disk_path(node).join("containerd")
}

/// Creates the mount point, image symlink and disk that `create.sh` expects in the machine's directory.
pub(super) fn prepare_disk(lab: &Lab, node: &NodeName) -> Result<()> {
    let (machine, disk) = (lab.directory.machine_path(node), lab.directory.disk_path(node));
    fs_err::create_dir_all(machine.join("root"))?;
    if !machine.join("image").is_symlink() {
        fs_err::os::unix::fs::symlink(
            lab.state.machine_image(lab.get_machine(node)?),
            machine.join("image"),
        )?;
    }
    if !disk.exists() {
        let staging_path = machine.join("disk.new");
        directory::remove_if_exists(&staging_path)?;
        for subdirectory in ["upper", "work", "containerd"] {
            create_directories(&staging_path.join(subdirectory))?;
        }
        write_machine_files(&staging_path.join("upper"), lab, node)?;
        fs_err::rename(staging_path, disk)?;
    }
    Ok(())
}

/// Writes the machine's hostname, machine id, SSH keys and systemd overrides under `root`.
fn write_machine_files(root: &Path, lab: &Lab, node: &NodeName) -> Result<()> {
    let write = |path: &str, mode, contents: &str| -> Result<()> {
        let path = root.join(path);
        create_directories(path.parent().unwrap_or(root))?;
        fs_err::write(&path, contents)?;
        Ok(fs_err::set_permissions(&path, Permissions::from_mode(mode))?)
    };
    let host_key = KeyPair::ensure_host_key(&lab.directory, node)?;
    write("etc/hostname", 0o644, &format!("{node}\n"))?;
    write("etc/hosts", 0o644, &format!("127.0.0.1 localhost\n127.0.1.1 {node}\n::1 localhost\n"))?;
    write(
        "etc/resolv.conf",
        0o644,
        &format!("nameserver {}\noptions timeout:1\n", lab.state.network.gateway),
    )?;
    write("etc/machine-id", 0o444, &format!("{}\n", hex::encode(keys::random_bytes::<16>()?)))?;
    write("etc/ssh/ssh_host_ed25519_key", 0o600, &host_key.private)?;
    write("etc/ssh/ssh_host_ed25519_key.pub", 0o644, &format!("{}\n", host_key.public))?;
    write("etc/ssh/sshd_config.d/lab.conf", 0o644, "HostKey /etc/ssh/ssh_host_ed25519_key\n")?;
    write(
        "root/.ssh/authorized_keys",
        0o600,
        &format!("{}\n", KeyPair::ensure_client_key(&lab.directory)?.public),
    )?;
    fs_err::set_permissions(root.join("root"), Permissions::from_mode(0o700))?;
    // journald would busy-loop on the null device that replaces `/dev/kmsg`.
    write("etc/systemd/journald.conf.d/lab.conf", 0o644, "[Journal]\nReadKMsg=no\nAudit=\n")?;

    let unit_directory = root.join("etc/systemd/system");
    create_directories(&unit_directory)?;
    for unit in MASKED_UNITS {
        fs_err::os::unix::fs::symlink("/dev/null", unit_directory.join(unit))?;
    }
    Ok(())
}

/// Creates `path` and its parents with mode 0755 regardless of the umask, because the modes of directories in
/// the upper layer override those in the image.
fn create_directories(path: &Path) -> Result<()> {
    if let Some(parent) = path.parent().filter(|_| !path.exists()) {
        create_directories(parent)?;
        fs_err::create_dir(path)?;
        fs_err::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
