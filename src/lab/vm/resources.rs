//! Divides the host's memory among new VMs, and fails before any starts if memory or disk space is
//! insufficient.

use std::collections::BTreeMap;

use crate::{
    lab::{directory::LabDirectory, state::Machine, tool},
    model::{Context, Error, NodeName, Result, Role},
};

/// Memory reserved for the host and for QEMU itself.
const RESERVED_MEMORY_MIB: u64 = 1024;
/// The disk space that a deploy uses on one machine, plus a margin.
const DISK_PER_MACHINE_MIB: u64 = 2560;

/// Assigns memory to the machines whose `memory_mib` is zero.
pub(super) fn allocate_resources(
    directory: &LabDirectory,
    machines: &mut BTreeMap<NodeName, Machine>,
) -> Result<()> {
    let disk = rustix::fs::statvfs(directory.path()).map_err(std::io::Error::from)?;
    let new_machines = machines.values_mut().filter(|machine| machine.memory_mib == 0).collect();
    divide_memory(new_machines, get_available_memory_mib()?, (disk.f_bavail * disk.f_frsize) >> 20)
}

/// Assigns each machine between one and two times its minimum memory, in proportion to that minimum.
fn divide_memory(machines: Vec<&mut Machine>, memory_mib: u64, disk_mib: u64) -> Result<()> {
    let min_memory_mib = |machine: &Machine| if machine.roles.contains(&Role::Master) { 2048 } else { 1024 };
    let required_mib: u64 = machines.iter().map(|machine| min_memory_mib(machine)).sum();
    let usable_mib = memory_mib.saturating_sub(RESERVED_MEMORY_MIB);
    let machine_count = machines.len() as u64;
    for (resource, required_mib, available_mib) in
        [("memory", required_mib, usable_mib), ("disk space", machine_count * DISK_PER_MACHINE_MIB, disk_mib)]
    {
        if required_mib > available_mib {
            return Err(Error::new(
                format!(
                    "{machine_count} new VM(s) need {required_mib} MiB of {resource}, but only {available_mib} MiB are available"
                ),
                format!(
                    "free some {resource}, use an inventory with fewer nodes, or use the container driver"
                ),
            ));
        }
    }
    for machine in machines {
        let allocated_mib =
            (min_memory_mib(machine) * usable_mib / required_mib).min(min_memory_mib(machine) * 2);
        machine.memory_mib = allocated_mib - allocated_mib % 128;
    }
    Ok(())
}

fn get_available_memory_mib() -> Result<u64> {
    if cfg!(target_os = "linux") { read_linux_memory_mib() } else { estimate_macos_memory_mib() }
}

fn read_linux_memory_mib() -> Result<u64> {
    let meminfo = fs_err::read_to_string("/proc/meminfo")?;
    let kib = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")).unwrap_or_default();
    let kib: u64 =
        kib.trim_end_matches("kB").trim().parse().or_internal_error("cannot read the free memory")?;
    Ok(kib >> 10)
}

/// Returns half of the total memory, because macOS keeps little memory free and reclaims it on demand.
fn estimate_macos_memory_mib() -> Result<u64> {
    let mut sysctl = std::process::Command::new("sysctl");
    let reason = "cannot read the size of this computer's memory";
    let bytes = tool::run_command(sysctl.args(["-n", "hw.memsize"]), reason, "use Linux or macOS")?;
    Ok((bytes.trim().parse::<u64>().or_internal_error(reason)? >> 20) / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocate_master_and_worker(memory_mib: u64, disk_mib: u64) -> Result<[u64; 2]> {
        let mut machines = [Role::Master, Role::Worker].map(|role| Machine {
            address6: None,
            is_listed: true,
            address: [192, 0, 2, 1].into(),
            roles: [role].into(),
            containerd_dir: String::new(),
            memory_mib: 0,
            os_override: None,
        });
        divide_memory(machines.iter_mut().collect(), memory_mib, disk_mib)?;
        Ok(machines.map(|machine| machine.memory_mib))
    }

    #[test]
    fn memory_scales_with_the_host_up_to_twice_the_minimum() {
        assert_eq!(allocate_master_and_worker(4096, 10_000).unwrap(), [2048, 1024]);
        assert_eq!(allocate_master_and_worker(5700, 10_000).unwrap(), [3072, 1536]);
        assert_eq!(allocate_master_and_worker(64_000, 10_000).unwrap(), [4096, 2048]);
    }

    #[test]
    fn insufficient_memory_or_disk_is_an_error() {
        assert!(allocate_master_and_worker(4000, 10_000).unwrap_err().reason.contains("3072 MiB of memory"));
        assert!(
            allocate_master_and_worker(64_000, 5000).unwrap_err().reason.contains("5120 MiB of disk space")
        );
    }
}
