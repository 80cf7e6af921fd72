//! The OCI configuration of a machine: privileged enough for Kubernetes, without access to the host's
//! hardware.

use serde_json::{Value, json};

use super::disk;
use crate::{
    lab::Lab,
    model::{Error, NodeName, Result},
};

/// All capabilities in the kernel's order, so that a name's index is its bit number.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO \
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE \
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON \
    BPF CHECKPOINT_RESTORE";

/// Capabilities that affect the whole host, regardless of namespaces.
const DROPPED_CAPABILITIES: [&str; 9] = [
    "SYS_TIME",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYSLOG",
    "MAC_ADMIN",
    "AUDIT_CONTROL",
    "AUDIT_READ",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
];
const DENIED_SYSCALLS: [&str; 4] = ["swapon", "swapoff", "kexec_load", "kexec_file_load"];

pub(super) fn build_spec(lab: &Lab, node: &NodeName, id: &str) -> Result<Value> {
    let capabilities = list_capabilities(&fs_err::read_to_string("/proc/self/status")?)
        .ok_or_else(|| Error::internal("/proc/self/status lists no capabilities"))?;
    let mount = |path, kind, options: &str| {
        let options: Vec<_> = options.split(',').collect();
        json!({ "destination": path, "type": kind, "source": kind, "options": options })
    };
    let namespaces = ["pid", "ipc", "uts", "mount", "cgroup", "network"].map(|kind| json!({ "type": kind }));
    Ok(json!({
        "ociVersion": "1.0.2",
        "hostname": node,
        "root": { "path": "root" },
        "process": {
            "user": { "uid": 0, "gid": 0 },
            "cwd": "/",
            "args": ["/bin/sh", "-c", include_str!("boot.sh")],
            "env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "container=kprov-lab"],
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
        },
        "mounts": [
            mount("/proc", "proc", "nosuid,noexec,nodev"),
            mount("/dev", "tmpfs", "nosuid,mode=755,size=64m"),
            mount("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            mount("/dev/shm", "tmpfs", "nosuid,nodev,mode=1777"),
            mount("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
            mount("/run", "tmpfs", "nosuid,nodev,mode=755"),
            mount("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
            mount("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,rw"),
            // A bind mount, because containerd's overlay mounts cannot use the root overlay as their upper
            // layer.
            {
                "destination": lab.get_machine(node)?.containerd_dir,
                "type": "bind",
                "source": disk::containerd_path(&lab.directory, node),
                "options": ["bind"],
            },
        ],
        "linux": {
            "namespaces": namespaces,
            // A relative path, so that the machine inherits the cgroup limits of the process that starts it.
            "cgroupsPath": id,
            // The kubelet must open `/dev/kmsg`. Provide a null device instead of the host's kernel log.
            "devices": [{ "path": "/dev/kmsg", "type": "c", "major": 1, "minor": 3, "fileMode": 0o644 }],
            // A denylist, because privileged pods cannot start under an allowlist.
            "resources": { "devices": [
                { "allow": true, "access": "rwm" },
                { "allow": false, "type": "b", "access": "rw" },
            ] },
            "readonlyPaths": ["/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/proc/acpi"],
            "maskedPaths": ["/proc/kcore", "/proc/kmsg", "/sys/firmware"],
            "seccomp": {
                "defaultAction": "SCMP_ACT_ALLOW",
                "syscalls": [{ "names": DENIED_SYSCALLS, "action": "SCMP_ACT_ERRNO" }],
            },
        },
    }))
}

/// Returns the bounding set in `process_status`, minus `DROPPED_CAPABILITIES`. runc fails if the
/// configuration asks for a capability outside that set.
fn list_capabilities(process_status: &str) -> Option<Vec<String>> {
    let bounding = process_status.lines().find_map(|line| line.strip_prefix("CapBnd:"))?;
    let bounding_set = u64::from_str_radix(bounding.trim(), 16).ok()?;
    let granted = CAPABILITIES
        .split_whitespace()
        .enumerate()
        .filter(|(bit, name)| bounding_set & (1 << bit) != 0 && !DROPPED_CAPABILITIES.contains(name));
    Some(granted.map(|(_, name)| format!("CAP_{name}")).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn capabilities_exclude_dropped_and_unavailable_ones() {
        let granted = super::list_capabilities("Name:\tkprov\nCapBnd:\t000001fffeffffff\n").unwrap();
        let has = |name: &str| granted.iter().any(|granted| granted == name);
        assert!(has("CAP_SYS_ADMIN") && has("CAP_SYS_NICE") && has("CAP_CHECKPOINT_RESTORE"));
        assert!(!has("CAP_SYS_TIME") && !has("CAP_SYS_RESOURCE"));
    }
}
