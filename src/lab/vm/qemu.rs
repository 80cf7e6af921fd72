//! Builds and runs QEMU commands.

use std::path::Path;

use serde::Deserialize;

use crate::{
    lab::{
        daemon::{Daemon, DaemonProcess},
        network,
        tool::{self, Tool},
    },
    model::{Context, Error, Result},
};

const IS_ARM: bool = cfg!(target_arch = "aarch64");

pub(super) const QEMU_SYSTEM: Tool = if IS_ARM {
    Tool("qemu-system-aarch64", "qemu-system-arm qemu-efi-aarch64")
} else {
    Tool("qemu-system-x86_64", "qemu-system-x86")
};
pub(super) const QEMU_IMG: Tool = Tool("qemu-img", "qemu-utils");
pub(super) const START_HINT: &str =
    "check that QEMU is version 7.2 or newer, and that this computer has enough free memory";
pub(super) const ACCELERATOR: &str = if cfg!(target_os = "macos") { "hvf" } else { "kvm" };

/// The minimum virtual size of a disk. Disks are sparse, so only written blocks use space.
const MIN_DISK_BYTES: u64 = 20 << 30;

pub(super) struct Guest<'a> {
    /// The directory with `disk`, `seed` and `console.log`. It is relative to the lab's directory, whose path
    /// may contain commas, which QEMU would parse as option separators.
    pub directory: &'a str,
    pub accelerated: bool,
    pub is_master: bool,
    pub memory_mib: u64,
    pub netdev: &'a str,
    pub mac: [u8; 6],
}

impl Guest<'_> {
    pub fn start(&self, daemon: &Daemon) -> Result<DaemonProcess> {
        let Self { directory, memory_mib, netdev, .. } = self;
        let core_count = std::thread::available_parallelism().map_or(1, usize::from);
        // Emulated CPUs compete for a small host's cores, so a guest that needs less leaves more to the masters.
        let min_cpu_count = if self.accelerated || self.is_master { core_count.min(2) } else { 1 };
        let cpu_count = (core_count / 2).clamp(min_cpu_count, 4);
        let mac = network::format_mac(self.mac);
        let (accel, cpu) = match (self.accelerated, IS_ARM) {
            (true, _) => (ACCELERATOR, "host"),
            (false, true) => ("tcg,thread=multi", "cortex-a72"),
            // x86-64-v2, which some distributions need. Emulated vector extensions are slower than none.
            // `qemu64` reports AMD, so Linux skips page table isolation, which flushes the TLB at each system call.
            (false, false) => ("tcg,thread=multi", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+pclmulqdq"),
        };
        let mut qemu = QEMU_SYSTEM.command()?;
        qemu.args(["-nodefaults", "-no-user-config", "-display", "none", "-accel", accel, "-cpu", cpu]);
        if IS_ARM {
            qemu.args(["-machine", "virt,gic-version=max", "-bios", find_arm_firmware()]);
        } else {
            // GRUB in stock images needs a display device, even when headless.
            qemu.args(["-machine", "q35", "-vga", "std"]);
        }
        let options = [
            ("-smp", cpu_count.to_string()),
            ("-m", memory_mib.to_string()),
            ("-serial", format!("file:{directory}/console.log")),
            // `cache=unsafe` is enough: writes reach the host's page cache, which survives a killed QEMU.
            (
                "-drive",
                format!("if=none,id=root,format=qcow2,cache=unsafe,discard=unmap,file={directory}/disk"),
            ),
            ("-device", "virtio-blk-pci,drive=root,bootindex=0".into()),
            // vvfat presents the directory as a FAT disk, so no tool is needed to build an ISO.
            (
                "-blockdev",
                format!("driver=vvfat,node-name=seed,read-only=on,label=CIDATA,dir={directory}/seed"),
            ),
            ("-device", "virtio-blk-pci,drive=seed".into()),
            ("-netdev", format!("{netdev},id=net")),
            ("-device", format!("virtio-net-pci,netdev=net,mac={mac},romfile=")),
            ("-device", "virtio-rng-pci".into()),
            ("-name", format!("guest={}", daemon.tag())),
        ];
        for (option, value) in options {
            qemu.arg(option).arg(value);
        }
        daemon.spawn(&mut qemu)
    }
}

/// Returns the UEFI firmware at Debian's or Fedora's path, or else the copy bundled with QEMU.
fn find_arm_firmware() -> &'static str {
    ["/usr/share/qemu-efi-aarch64/QEMU_EFI.fd", "/usr/share/edk2/aarch64/QEMU_EFI.fd"]
        .into_iter()
        .find(|path| Path::new(path).exists())
        .unwrap_or("edk2-aarch64-code.fd")
}

/// Creates a qcow2 overlay at `disk`, with `image` as its backing file.
pub(super) fn create_disk(image: &Path, disk: &Path) -> Result<()> {
    #[derive(Deserialize)]
    #[serde(rename_all = "kebab-case")]
    struct ImageInfo {
        format: String,
        virtual_size: u64,
    }

    let reason = format!("cannot use {} as a disk image", image.display());
    let fix = "pass `--image` a bootable qcow2 or raw cloud image, and check that the disk has free space";
    let info =
        tool::run_command(QEMU_IMG.command()?.args(["info", "--output=json"]).arg(image), &reason, fix)?;
    let ImageInfo { format, virtual_size } = serde_json::from_str(&info).or_error(&reason, fix)?;
    // QEMU treats any unrecognised file as a raw disk, and would then never finish booting.
    if format == "raw" && !has_boot_sector(image) {
        return Err(Error::new(reason, fix).with_detail("it has no partition table"));
    }
    let staging_path = disk.with_extension("new");
    let mut create = QEMU_IMG.command()?;
    create.args(["create", "-f", "qcow2", "-F", &format, "-b"]).args([image, &staging_path]);
    tool::run_command(create.arg(virtual_size.max(MIN_DISK_BYTES).to_string()), &reason, fix)?;
    Ok(fs_err::rename(staging_path, disk)?)
}

fn has_boot_sector(image: &Path) -> bool {
    use std::os::unix::fs::FileExt;

    let mut signature = [0; 2];
    let result = std::fs::File::open(image).and_then(|file| file.read_exact_at(&mut signature, 510));
    result.is_ok() && signature == [0x55, 0xaa]
}
