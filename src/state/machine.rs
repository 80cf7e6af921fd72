//! The observed state of one machine, and the specification of the probe that collects it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use ipnet::Ipv4Net;
use jiff::{SignedDuration, Timestamp};

use super::resolver::ResolverFile;
use crate::{
    inventory::RoleName,
    model::{Digest, Role, Version},
    pki::{CertificateInfo, kubeconfig},
    resource::{
        Command, Content, File, Part, Policy, ReadinessProbe, Resource, Server, VERIFIED_MTIME,
        adoption::NodeAdoption,
        record::{ClusterIdentity, NodeRecord, PartRecord},
    },
};

/// The result of probing one machine.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub system: System,
    pub record: Option<NodeRecord>,
    /// Present if the machine stores the cluster's keys.
    pub identity: Option<ClusterIdentity>,
    /// The generation of the machine's copy of the cluster record.
    pub record_generation: u64,
    /// The last committed record of each part, by part name.
    pub parts: BTreeMap<String, PartRecord>,
    /// The parts with a change that was neither committed nor rolled back. The value is the record that
    /// the part was activated with, or `None` if the change stopped before activation.
    pub pending_parts: BTreeMap<String, Option<PartRecord>>,
    /// The paths of records that exist and cannot be parsed.
    pub damaged_records: BTreeSet<String>,
    /// Whether `record` was reconstructed from other state, because the machine has no readable copy.
    pub is_record_rebuilt: bool,
    /// The state of each probed path and staged binary that exists.
    pub files: BTreeMap<String, FileState>,
    /// The public contents of certificates, kubeconfigs and the list of peers.
    pub file_contents: BTreeMap<String, String>,
    pub units: BTreeMap<String, UnitState>,
    pub sysctls: BTreeMap<String, String>,
    /// The probed commands that are installed.
    pub installed_commands: BTreeSet<String>,
    pub images: BTreeSet<String>,
    /// The `unless` scripts that succeeded.
    pub passed_guards: BTreeSet<String>,
    pub has_etcd_data: bool,
    /// Whether a restore started on this machine and has not yet installed the restored data.
    pub is_restoring: bool,
    pub latest_backup_time: Option<Timestamp>,
    /// Present if the machine was a node of a kubeadm cluster.
    pub adoption: Option<NodeAdoption>,
}

#[derive(Clone, Debug, Default)]
pub struct FileState {
    pub mode: u32,
    pub owned_by_root: bool,
    /// The modification time, in seconds since the Unix epoch.
    pub mtime: i64,
    pub digest: Option<Digest>,
    pub link_target: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct UnitState {
    pub active_state: ActiveState,
    pub enabled: bool,
    /// Automatic restarts since the last manual start.
    pub restart_count: u32,
    /// The time since the unit last started.
    pub uptime: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ActiveState {
    #[default]
    Inactive,
    /// Starting, active, reloading or stopping.
    Running,
    /// The process has exited, and systemd is about to start it again.
    AutoRestarting,
    Failed,
}

impl UnitState {
    pub fn is_running(&self) -> bool {
        self.active_state == ActiveState::Running
    }

    /// Whether the unit has restarted at least three times, and is restarting or started in the last minute.
    pub fn is_crash_looping(&self) -> bool {
        let has_just_started = self.uptime.is_some_and(|uptime| uptime < Duration::from_secs(60));
        self.restart_count >= 3
            && (self.active_state == ActiveState::AutoRestarting || self.is_running() && has_just_started)
    }
}

/// A machine's hardware, operating system and network configuration.
#[derive(Clone, Debug, Default)]
pub struct System {
    pub arch: String,
    pub kernel: String,
    pub machine_id: String,
    pub boot_id: String,
    /// `ufw` or `firewalld`, if either is active.
    pub firewall: Option<String>,
    pub has_systemd: bool,
    pub has_dnf: bool,
    pub cgroup_v2: bool,
    pub cpu_count: u64,
    pub memory_mib: u64,
    /// Free disk space, by data directory.
    pub free_mib: BTreeMap<String, u64>,
    /// The machine's time minus the time on the host that runs kprov.
    pub clock_offset: SignedDuration,
    pub addresses: Vec<InterfaceAddress>,
    pub addresses6: Vec<std::net::Ipv6Addr>,
    /// The destination and interface of each route; the default route is `0.0.0.0/0`.
    pub routes: Vec<(Ipv4Net, String)>,
    /// How many IPv4 routes to other nodes' pods the built-in network has installed.
    pub pod_route_count: usize,
    pub listening_ports: BTreeSet<u16>,
    /// The parsed `resolv.conf` files, by path.
    pub resolvers: BTreeMap<String, ResolverFile>,
    /// The mount that holds each directory that a deploy writes to.
    pub mounts: BTreeMap<String, Mount>,
    pub missing_utilities: Vec<String>,
    /// Required kernel modules that are neither loaded, built in nor installed.
    pub missing_modules: Vec<String>,
    /// Probed only if kprov installs a policy engine.
    pub lacks_nftables_queue: bool,
    /// Units and paths that indicate a container runtime, Kubernetes or etcd, whether or not kprov installed it.
    pub installation_markers: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Mount {
    pub point: String,
    pub is_read_only: bool,
    pub is_noexec: bool,
}

#[derive(Clone, Debug)]
pub struct InterfaceAddress {
    pub net: Ipv4Net,
    pub interface: String,
    pub mtu: u16,
}

impl Machine {
    pub fn is_unit_running(&self, unit: &str) -> bool {
        self.units.get(unit).is_some_and(UnitState::is_running)
    }

    /// Whether a staged file is unmodified since its digest was verified.
    pub fn is_staged_file_verified(&self, staged_path: &str) -> bool {
        self.files.get(staged_path).is_some_and(|file| file.mtime == VERIFIED_MTIME)
    }

    /// The version of `component` that last started and passed its health check.
    pub fn get_component_version(&self, component: &str) -> Option<Version> {
        let services = self.parts.values().filter(|record| record.service.is_some());
        services.flat_map(|record| &record.artifacts).find(|artifact| artifact.name == component)?.version
    }

    /// Whether the machine has yet to join with `role` or, if `role` is `None`, as a node that runs pods.
    pub fn is_new_to(&self, role: Option<Role>) -> bool {
        let registration = self.record.as_ref().map(|record| &record.registration);
        registration.is_none_or(|registration| {
            role.map_or(registration.subnet.is_none(), |role| !registration.roles.contains(&role))
        })
    }

    /// The servers of the roles that the machine has joined with, whatever the inventory says now.
    pub fn list_servers(&self) -> Vec<Server> {
        Server::ALL.into_iter().filter(|server| !self.is_new_to(Some(server.role()))).collect()
    }

    /// Each certificate that kprov installed on the machine, with its path.
    pub fn list_certificates(&self) -> impl Iterator<Item = (&String, CertificateInfo)> {
        self.file_contents.iter().filter_map(|(path, text)| {
            Some((
                path,
                CertificateInfo::parse(text.as_bytes())
                    .or_else(|| Some(kubeconfig::parse(text)?.certificate))?,
            ))
        })
    }

    pub fn cluster_id(&self) -> Option<&str> {
        let recorded_id = self.record.as_ref().map(|record| record.cluster_id.as_str());
        recorded_id.or(self.identity.as_ref().map(|identity| identity.id.as_str()))
    }
}

impl System {
    pub fn find_interface_address(&self, address: Ipv4Addr) -> Option<&InterfaceAddress> {
        self.addresses.iter().find(|candidate| candidate.net.addr() == address)
    }
}

/// The state that a probe must collect to diff a set of parts.
#[derive(Debug, Default)]
pub struct ProbeSpec {
    /// Paths whose metadata is read.
    pub paths: BTreeSet<String>,
    /// Files whose digest is computed.
    pub hashed_files: BTreeSet<String>,
    /// Files whose contents are read.
    pub read_files: BTreeSet<String>,
    pub units: BTreeSet<String>,
    /// The declaring role and the desired value of each sysctl, by key.
    pub sysctls: BTreeMap<String, (Option<RoleName>, String)>,
    pub commands: BTreeSet<String>,
    pub packages: BTreeSet<String>,
    /// Each kernel module, with the path that exists once it is loaded.
    pub modules: BTreeMap<String, String>,
    /// Each guarded command by its `unless` script, with its role.
    pub guards: BTreeMap<String, (Option<RoleName>, Command)>,
    /// The parts' services, in order of declaration.
    pub services: Vec<ProbedService>,
}

#[derive(Debug)]
pub struct ProbedService {
    /// `None` for the parts of `roles/machine` and `roles/node`.
    pub role: Option<RoleName>,
    pub unit: String,
    pub readiness_probes: Vec<ReadinessProbe>,
    pub policy: Policy,
}

impl ProbeSpec {
    /// The control plane's units in stop order: the VIP fails over first, and the API server closes its client
    /// connections before etcd stops.
    pub fn list_control_plane_units(&self) -> Vec<String> {
        self.services
            .iter()
            .rev()
            .filter(|service| service.policy.control_plane)
            .map(|service| service.unit.clone())
            .collect()
    }

    /// Adds the resources and the service of `part`, which belongs to `role`.
    pub fn add_part(&mut self, role: Option<RoleName>, part: &Part) {
        self.services.extend(part.service.clone().map(|unit| ProbedService {
            role: role.clone(),
            unit,
            readiness_probes: part.readiness_probes.clone(),
            policy: part.policy.clone(),
        }));
        self.units.extend(part.service.clone());
        for resource in &part.resources {
            self.paths.extend(resource.list_paths());
            match resource {
                Resource::Package(package) => {
                    self.commands.insert(package.command.clone());
                    self.packages.insert(package.name.clone());
                }
                Resource::Module(module) => {
                    self.paths.insert(module.creates.clone());
                    self.modules.insert(module.name.clone(), module.creates.clone());
                }
                Resource::Sysctl { key, value } => {
                    self.sysctls.extend([(key.clone(), (role.clone(), value.clone()))])
                }
                Resource::Directory { path, .. } => self.paths.extend([format!("{path}/")]),
                Resource::File(File { path, content, .. }) => {
                    self.hashed_files.insert(path.clone());
                    let is_public_text = matches!(content, Content::Inline(blob) if !blob.is_secret);
                    if is_public_text && !part.policy.checkpoints.is_empty() {
                        self.read_files.insert(path.clone());
                    }
                }
                Resource::Certificate(_) => {
                    self.hashed_files.extend(resource.list_paths());
                    self.read_files.extend(resource.list_paths().into_iter().take(1));
                }
                Resource::Command(command) => {
                    self.guards.extend([(command.unless.clone(), (role.clone(), command.clone()))])
                }
                Resource::Binary { .. } | Resource::Image(_) => {}
            }
        }
    }
}
