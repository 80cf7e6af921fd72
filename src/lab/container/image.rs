//! The root filesystem of each operating system, built once and cached by its mmdebstrap arguments.

use std::{
    fs::TryLockError,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use super::tools::UNSHARE;
use crate::{
    lab::{
        Os, ProgressCallback, directory,
        tool::{self, Tool, interrupted_error},
    },
    model::{Digest, Error, Result},
};

const MMDEBSTRAP: Tool = Tool("mmdebstrap", "mmdebstrap debian-archive-keyring");

const COMMON_ARGUMENTS: [&str; 7] = [
    "--mode=root",
    "--variant=apt",
    "--include=systemd,systemd-sysv,dbus,openssh-server,sudo,iproute2,nftables,iptables,keepalived,curl,openssl,\
     ca-certificates,kmod,netbase,procps,util-linux",
    "--dpkgopt=path-exclude=/usr/share/man/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    r#"--customize-hook=rm -f "$1"/etc/ssh/ssh_host_* "$1"/etc/resolv.conf "$1"/etc/hostname "$1"/var/lib/dbus/machine-id"#,
    r#"--customize-hook=chroot "$1" systemctl disable keepalived.service"#,
];
const BUILD_TIMEOUT: Duration = Duration::from_secs(3600);

fn build_arguments(os: Os) -> Vec<&'static str> {
    let os_arguments: &[&str] = match os {
        Os::Debian12 => &["bookworm"],
        Os::Debian13 => &["trixie"],
        // Keep the sudo package for its sudoers and PAM files, which sudo-rs does not ship.
        Os::DebianUnstableUutils => &[
            "--include=passwd,rust-coreutils,sudo-rs",
            concat!("--setup-hook=", include_str!("configure-apt.sh")),
            concat!("--customize-hook=", include_str!("use-uutils.sh")),
            "unstable",
        ],
    };
    [&COMMON_ARGUMENTS, os_arguments].concat()
}

/// Returns the path of the root filesystem for `os`, and builds it unless it is cached.
pub(in crate::lab) fn ensure_image(
    os: Os,
    cache_dir: &Path,
    progress: ProgressCallback,
    cancel: &CancellationToken,
) -> Result<PathBuf> {
    let arguments = build_arguments(os);
    let images_directory = std::path::absolute(cache_dir)?.join("lab-trees");
    let rootfs = images_directory.join(format!(
        "{}-{}",
        std::env::consts::ARCH,
        Digest::compute(arguments.join("\n")).to_short_hex()
    ));
    if rootfs.exists() {
        return Ok(rootfs);
    }
    let mmdebstrap = MMDEBSTRAP.require_path()?;
    progress(&format!("building the {os} image; this happens once and takes about a minute"));
    directory::create_private_directory(&images_directory)?;
    let build_error = |detail| {
        Error::new(
            format!("cannot build the {os} image"),
            "check that this computer reaches Debian's packages",
        )
        .with_detail(detail)
    };
    let check_cancelled = || if cancel.is_cancelled() { Err(interrupted_error()) } else { Ok(()) };

    let lock = fs_err::File::create(images_directory.join("lock"))?.into_parts().0;
    let is_locked = tool::wait_until(BUILD_TIMEOUT, || match lock.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => check_cancelled().map(|()| false),
        Err(TryLockError::Error(error)) => Err(error.into()),
    })?;
    if !is_locked {
        return Err(build_error("another kprov process has held the build lock for an hour".into()));
    }
    if rootfs.exists() {
        return Ok(rootfs);
    }

    let (staging_path, log) = (images_directory.join("draft"), images_directory.join("build.log"));
    directory::remove_if_exists(&staging_path)?;
    // Use new mount and PID namespaces, so that one kill ends the whole build and removes its mounts.
    let mut build = UNSHARE.command()?;
    build.args(["--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]).arg(mmdebstrap);
    // The build inherits the lock as its stdin, so that it keeps exclusive use of `staging_path` even if
    // kprov is killed.
    let mut build = tool::redirect_to_log(build.args(arguments).arg(&staging_path), &log)?
        .stdin(lock.try_clone()?)
        .spawn()?;
    let wait_result = tool::poll(BUILD_TIMEOUT, || check_cancelled().and_then(|()| Ok(build.try_wait()?)));
    if matches!(wait_result, Ok(Some(status)) if status.success()) {
        fs_err::rename(&staging_path, &rootfs)?;
        return Ok(rootfs);
    }
    build.kill()?;
    build.wait()?;
    // Retry the removal, because the build's last processes may still be writing.
    tool::wait_until(Duration::from_secs(10), || Ok(directory::remove_if_exists(&staging_path).is_ok()))?;
    wait_result.and(Err(build_error(tool::read_log_tail(&log))))
}
