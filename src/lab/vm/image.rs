//! Prepares the VMs' base image, and probes for hardware acceleration.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use tokio_util::sync::CancellationToken;

use super::{
    qemu::{self, Guest},
    seed,
};
use crate::{
    artifact,
    lab::{
        LabOptions, ProgressCallback,
        daemon::Daemon,
        directory::{self, LabDirectory},
        state::BaseImage,
        tool::{self, interrupted_error},
    },
    model::{Context, Digest, Error, Result},
};

const DEBIAN_URL: &str = "https://cloud.debian.org/images/cloud/trixie/latest";
const DEBIAN_FILE: &str = if cfg!(target_arch = "aarch64") {
    "debian-13-genericcloud-arm64.qcow2"
} else {
    "debian-13-genericcloud-amd64.qcow2"
};

const PREPARE_SCRIPT: &str = include_str!("prepare.sh");
const PREPARED_MARKER: &str = "kprov: image prepared";
const PREPARE_TIMEOUT: Duration = Duration::from_secs(3600);

/// With working acceleration, the kernel prints to the console within a few seconds.
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the result of a failed probe is cached.
const PROBE_CACHE_TTL: Duration = Duration::from_secs(24 * 3600);

/// The name of the scratch VM's daemon and directory.
const SCRATCH_VM_NAME: &str = "scratch";

/// A temporary VM that probes acceleration or prepares an image, before the lab's machines start.
struct ScratchVm<'a> {
    image: &'a Path,
    accelerated: bool,
    /// The value of QEMU's `-netdev` option.
    netdev: &'a str,
}

pub(super) struct ImageBuilder<'a> {
    pub directory: &'a LabDirectory,
    pub options: &'a LabOptions,
    pub progress: ProgressCallback<'a>,
    pub cancel: &'a CancellationToken,
}

impl ImageBuilder<'_> {
    pub fn prepare_base_image(&self) -> Result<BaseImage> {
        let base = match &self.options.image {
            Some(image) => {
                let image = fs_err::canonicalize(image)?;
                BaseImage { accelerated: self.can_accelerate(&image)?, image }
            }
            None => self.ensure_debian_image()?,
        };
        if !base.accelerated {
            (self.progress)("no working hardware acceleration, so the VMs are emulated and slow");
        }
        Ok(base)
    }

    fn ensure_cache_directory(&self) -> Result<PathBuf> {
        let images = std::path::absolute(&self.options.cache_dir)?.join("lab-images");
        fs_err::create_dir_all(&images)?;
        Ok(images)
    }

    /// Returns the cached Debian image, after downloading it and installing packages if necessary.
    fn ensure_debian_image(&self) -> Result<BaseImage> {
        let image = self
            .ensure_cache_directory()?
            .join(format!("{}-{DEBIAN_FILE}", Digest::compute(PREPARE_SCRIPT).to_short_hex()));
        if image.exists() {
            return Ok(BaseImage { accelerated: self.can_accelerate(&image)?, image });
        }
        let stock_image = self.download_stock_image()?;
        let base = BaseImage { accelerated: self.can_accelerate(&stock_image)?, image };
        self.install_packages(&stock_image, &base)?;
        Ok(base)
    }

    fn download_stock_image(&self) -> Result<PathBuf> {
        (self.progress)("downloading Debian's cloud image; this happens once");
        let tenths_shown = AtomicU64::new(0);
        let report_progress = |downloaded_bytes: u64, total: Option<u64>| {
            let tenths = total.and_then(|total| (downloaded_bytes * 10).checked_div(total)).unwrap_or(0);
            if tenths_shown.fetch_max(tenths, Ordering::Relaxed) < tenths {
                (self.progress)(&format!("downloaded {}%", tenths * 10));
            }
        };
        let fetch = async {
            let checksum =
                artifact::fetch_published_checksum(&format!("{DEBIAN_URL}/SHA512SUMS"), DEBIAN_FILE).await?;
            artifact::download(
                &format!("{DEBIAN_URL}/{DEBIAN_FILE}"),
                &checksum,
                &self.options.cache_dir,
                &report_progress,
            )
            .await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let file = runtime.block_on(self.cancel.run_until_cancelled(fetch)).ok_or_else(interrupted_error)?;
        let fix = "check the network and HTTPS_PROXY, or pass your own cloud image with `--image`";
        Ok(fs_err::canonicalize(file.map_err(|error| Error { fix: fix.into(), ..error })?)?)
    }

    /// Boots `stock_image` to run `prepare.sh`, and saves the resulting disk as `target.image`.
    fn install_packages(&self, stock_image: &Path, target: &BaseImage) -> Result<()> {
        (self.progress)("adding packages to the image; this happens once");
        let scratch_directory = self.directory.join(SCRATCH_VM_NAME);
        let reason = "cannot add packages to Debian's cloud image";
        let vm = ScratchVm { image: stock_image, accelerated: target.accelerated, netdev: "user" };
        let console = self.run_scratch_vm(vm, PREPARE_TIMEOUT, |_| false)?;
        if !console.contains(PREPARED_MARKER) {
            let fix = "check that this computer reaches Debian's packages without a proxy, \
                       or pass `--image` a cloud image that has nftables and keepalived";
            return Err(Error::new(reason, fix).with_detail(crate::model::take_last_lines(&console)));
        }
        let fix = "free disk space in the cache directory (XDG_CACHE_HOME)";
        let staging_file =
            tempfile::NamedTempFile::new_in(self.ensure_cache_directory()?).or_error(reason, fix)?;
        let mut flatten = qemu::QEMU_IMG.command()?;
        flatten
            .args(["convert", "-f", "qcow2", "-O", "qcow2"])
            .arg(scratch_directory.join("disk"))
            .arg(staging_file.path());
        tool::run_command(&mut flatten, reason, fix)?;
        // Never overwrite an image that another lab created meanwhile: that lab's disks use it as their
        // backing file.
        match staging_file.persist_noclobber(&target.image) {
            Err(persist_error) if persist_error.error.kind() != ErrorKind::AlreadyExists => {
                Err(persist_error.error.into())
            }
            _ => directory::remove_if_exists(&scratch_directory),
        }
    }

    /// Returns whether `image` boots with hardware acceleration. On some nested hosts `/dev/kvm` exists but
    /// runs nothing, so only console output from the guest counts.
    fn can_accelerate(&self, image: &Path) -> Result<bool> {
        let open_kvm = || std::fs::File::options().read(true).write(true).open("/dev/kvm");
        if cfg!(target_os = "linux") && open_kvm().is_err() {
            return Ok(false);
        }
        let key = Digest::compute(image.as_os_str().as_encoded_bytes()).to_short_hex();
        let failure_marker = self.ensure_cache_directory()?.join(format!("{key}.unaccelerated"));
        let failed_at = failure_marker.metadata().and_then(|marker| marker.modified());
        if failed_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < PROBE_CACHE_TTL)) {
            return Ok(false);
        }
        (self.progress)(&format!("testing whether {} works here", qemu::ACCELERATOR));
        let has_booted =
            |console: &str| ["Run /init", "systemd", "Cloud-init"].iter().any(|word| console.contains(word));
        let vm = ScratchVm { image, accelerated: true, netdev: "hubport,hubid=0" };
        let is_accelerated = has_booted(&self.run_scratch_vm(vm, PROBE_TIMEOUT, has_booted)?);
        directory::remove_if_exists(&self.directory.join(SCRATCH_VM_NAME))?;
        if !is_accelerated {
            fs_err::write(failure_marker, "")?;
        }
        Ok(is_accelerated)
    }

    /// Runs `vm` until it powers off, `is_done` accepts its console output, or `timeout` expires. Returns the
    /// console output and QEMU's log.
    fn run_scratch_vm(
        &self,
        vm: ScratchVm,
        timeout: Duration,
        is_done: impl Fn(&str) -> bool,
    ) -> Result<String> {
        let ScratchVm { image, accelerated, netdev } = vm;
        let (daemon, scratch_directory) =
            (Daemon::new(self.directory, SCRATCH_VM_NAME), self.directory.join(SCRATCH_VM_NAME));
        daemon.kill()?;
        directory::remove_if_exists(&scratch_directory)?;
        seed::write_preparation_seed(&scratch_directory.join("seed"), PREPARE_SCRIPT)?;
        qemu::create_disk(image, &scratch_directory.join("disk"))?;
        let guest = Guest {
            directory: SCRATCH_VM_NAME,
            accelerated,
            is_master: false,
            memory_mib: 1024,
            netdev,
            mac: [2, 0, 0, 0, 0, 1],
        };
        let process = guest.start(&daemon)?;
        let read = |path: PathBuf| String::from_utf8_lossy_owned(fs_err::read(path).unwrap_or_default());
        let console = || read(scratch_directory.join("console.log"));
        let wait_result = tool::wait_until(timeout, || {
            if self.cancel.is_cancelled() {
                return Err(interrupted_error());
            }
            Ok(process.has_exited() || is_done(&console()))
        });
        daemon.kill()?;
        wait_result.map(|_| console() + &read(daemon.log_path()))
    }
}
