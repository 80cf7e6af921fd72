//! Checks that each machine meets the requirements of its roles. One pass reports every problem on every node.

use std::{collections::HashMap, net::Ipv4Addr};

use super::result::{CheckResult, CheckStatus};
use crate::{
    inventory::{Cluster, Node, Plugin, Routing, Vip},
    k8s::node::NodeView,
    model::{Arch, NodeName, Role},
    resource::record::NodeRegistration,
    state::{Facts, InterfaceAddress, Machine, System},
};

/// Runs every preflight check and returns the results, sorted by node.
pub(super) fn run_checks(cluster: &Cluster, facts: &Facts) -> Vec<CheckResult> {
    let by_address: HashMap<_, _> = cluster.nodes.values().map(|node| (node.address, &node.name)).collect();
    let mut by_machine_id = HashMap::new();
    let mut results = Vec::new();
    for node in cluster.nodes.values() {
        let is_removed = facts.is_node_removed(&node.name);
        let mut add_result = |check, status, message: &str, fix: &str| {
            results.push(CheckResult::new(&node.name, check, status, message.into(), fix.into()))
        };
        let machine = match facts.machines.get(&node.name) {
            _ if node.maintenance => {
                add_result(
                    "maintenance",
                    CheckStatus::Warning,
                    "the node is in maintenance, so kprov skips it",
                    "remove the node's `maintenance` key once the maintenance is over",
                );
                continue;
            }
            Some(Ok(machine)) if is_removed && machine.record.is_some() => {
                add_result(
                    "identity",
                    CheckStatus::Failure,
                    "the node was removed from the cluster, but has not been wiped",
                    "run `kprov remove` for the node again",
                );
                continue;
            }
            Some(Ok(machine)) => machine,
            Some(Err(error)) => {
                add_result(
                    "login",
                    CheckStatus::Failure,
                    &error.to_string(),
                    if is_removed {
                        "the node was removed from the cluster; delete its entry from the inventory"
                    } else {
                        &error.fix
                    },
                );
                continue;
            }
            None => continue,
        };
        let mut checker = PreflightChecker {
            cluster,
            node,
            machine,
            system: &machine.system,
            is_adopting: facts.is_adopting(),
            results: &mut results,
        };
        checker.add_result("login", CheckStatus::Pass, "logged in with root privileges".into(), "");
        checker.check_identity(facts);
        checker.check_duplicates(
            &by_address,
            by_machine_id.entry(&machine.system.machine_id).or_insert(&node.name),
        );
        checker.check_system();
        if node.runs_pods() {
            checker.check_kernel();
        }
        checker.check_prerequisites();
        checker.check_capacity();
        if !facts.is_adopting() {
            checker.check_existing_installation();
        }
        checker.check_ports();
        checker.check_network();
    }
    results.extend(super::network::evaluate_probes(cluster, facts));
    results.sort_by(|a, b| a.node.cmp(&b.node));
    results
}

/// Runs the preflight checks of one node and appends their results to `results`.
pub(super) struct PreflightChecker<'a> {
    pub cluster: &'a Cluster,
    pub node: &'a Node,
    machine: &'a Machine,
    pub system: &'a System,
    /// Whether the machine already runs its roles, as a node of a kubeadm cluster.
    is_adopting: bool,
    results: &'a mut Vec<CheckResult>,
}

fn fail_if(condition: bool) -> CheckStatus {
    if condition { CheckStatus::Failure } else { CheckStatus::Pass }
}

fn warn_if(condition: bool) -> CheckStatus {
    if condition { CheckStatus::Warning } else { CheckStatus::Pass }
}

impl PreflightChecker<'_> {
    pub fn add_result(
        &mut self,
        check: &'static str,
        status: CheckStatus,
        message: String,
        fix: impl Into<String>,
    ) {
        self.results.push(CheckResult::new(&self.node.name, check, status, message, fix.into()));
    }

    /// An unmet requirement fails a new node. It only warns on a node that has joined, so that a deploy can still
    /// repair that node.
    pub fn get_unmet_requirement_status(&self) -> CheckStatus {
        if self.machine.record.is_some() { CheckStatus::Warning } else { CheckStatus::Failure }
    }

    fn fail_or_warn_if(&self, is_unmet: bool) -> CheckStatus {
        if is_unmet { self.get_unmet_requirement_status() } else { CheckStatus::Pass }
    }

    fn is_new_to(&self, role: Role) -> bool {
        !self.is_adopting && self.node.has_role(role) && self.machine.is_new_to(Some(role))
    }

    fn is_new_to_pods(&self) -> bool {
        !self.is_adopting && self.node.runs_pods() && self.machine.is_new_to(None)
    }

    /// Checks the inventory's name, address and data directories against the node record or the live Node.
    fn check_identity(&mut self, facts: &Facts) {
        let (name, address) = (&self.node.name, self.node.address);
        if let Some(registration) = self.machine.record.as_ref().map(|record| &record.registration) {
            if (&registration.name, registration.address) != (name, address) {
                let message = format!(
                    "this machine joined as {} at {}, not as {name} at {address}",
                    registration.name, registration.address
                );
                self.add_result("identity", CheckStatus::Failure, message, "a node's name and address cannot change: restore both in the inventory, or remove the node and add it again");
            }
            for (key, desired) in NodeRegistration::list_data_directories(self.node) {
                if let Some(live) = registration.data_directories.get(&key).filter(|live| **live != desired) {
                    let message = format!(
                        "{key} cannot change on a live node: it is {live}, and the inventory says {desired}"
                    );
                    self.add_result(
                        "identity",
                        CheckStatus::Failure,
                        message,
                        format!("set {key} = \"{live}\", or remove the node and add it again"),
                    );
                }
            }
        } else if let Some(other) =
            facts.live_node(name).filter(|live| live.is_ready()).and_then(NodeView::internal_address)
            && other != address
        {
            let message = format!(
                "a Ready node named {name} is at {other}, but the machine at {address} has not joined the cluster"
            );
            self.add_result(
                "identity",
                CheckStatus::Failure,
                message,
                "check the address, or give this machine another name",
            );
        }
    }

    /// Checks that no other inventory entry is the same machine. `first_with_id` is the first node that has this
    /// machine id.
    fn check_duplicates(&mut self, by_address: &HashMap<Ipv4Addr, &NodeName>, first_with_id: &NodeName) {
        let name = &self.node.name;
        let duplicate = self
            .system
            .addresses
            .iter()
            .filter_map(|local| by_address.get(&local.net.addr()))
            .find(|other| **other != name);
        if let Some(duplicate) = duplicate {
            self.add_result(
                "duplicate",
                CheckStatus::Failure,
                format!("this machine also has {duplicate}'s address"),
                "list each machine once, with all its roles, and check `ssh.host`",
            );
        } else if first_with_id != name {
            let message = format!("this machine has the same machine id as {first_with_id}");
            self.add_result(
                "duplicate",
                CheckStatus::Warning,
                message,
                "on a clone, empty /etc/machine-id and reboot",
            );
        }
    }

    /// Checks the architecture, systemd and the clock.
    fn check_system(&mut self) {
        let system = self.system;
        self.add_result(
            "architecture",
            fail_if(system.arch.parse::<Arch>().is_err()),
            format!("the architecture is {}", system.arch),
            "use an amd64 or arm64 machine",
        );
        let message = if system.has_systemd { "systemd is running" } else { "systemd is not running" };
        self.add_result(
            "systemd",
            fail_if(!system.has_systemd),
            message.into(),
            "use a distribution that boots with systemd",
        );
        let offset_seconds = system.clock_offset.as_secs();
        let status = self.fail_or_warn_if(offset_seconds.abs() > 120).max(warn_if(offset_seconds.abs() > 5));
        let message = format!(
            "the node's clock is {} s {} this computer's",
            offset_seconds.abs(),
            if offset_seconds < 0 { "behind" } else { "ahead of" }
        );
        self.add_result(
            "clock",
            status,
            message,
            "run `timedatectl set-ntp true` on the node and on this computer",
        );
    }

    /// Checks the kernel version and the cgroup version.
    fn check_kernel(&mut self) {
        let system = self.system;
        let kernel_version: Vec<u32> =
            system.kernel.split(['.', '-']).map_while(|part| part.parse().ok()).take(2).collect();
        let fix = "kube-proxy's nftables mode needs Linux 5.13 or later; upgrade the kernel";
        self.add_result(
            "kernel",
            fail_if(kernel_version < vec![5, 13]),
            format!("the kernel is {}", system.kernel),
            fix,
        );
        let allows_v1 = self
            .node
            .settings("kubelet")
            .is_some_and(|kubelet| kubelet.config.get("failCgroupV1") == Some(&false.into()));
        let status = match (system.cgroup_v2 || allows_v1, self.cluster.kubernetes.minor) {
            (true, _) => CheckStatus::Pass,
            (false, ..35) => CheckStatus::Warning,
            (false, _) => CheckStatus::Failure,
        };
        let message = format!("the node uses cgroup v{}", if system.cgroup_v2 { 2 } else { 1 });
        self.add_result(
            "cgroups",
            status,
            message,
            "from Kubernetes 1.35 the kubelet needs v2; boot with `systemd.unified_cgroup_hierarchy=1`",
        );
    }

    /// Checks memory, CPU count and free disk space.
    fn check_capacity(&mut self) {
        let system = self.system;
        let (minimum_mib, recommended_mib) =
            if self.node.has_role(Role::Master) { (900, 1700) } else { (400, 900) };
        let status = self
            .fail_or_warn_if(system.memory_mib < minimum_mib)
            .max(warn_if(system.memory_mib < recommended_mib));
        self.add_result(
            "memory",
            status,
            format!("the node has {} MiB of memory", system.memory_mib),
            format!("add memory: the node's roles require {minimum_mib} MiB, and {recommended_mib} MiB is recommended"),
        );
        let status = warn_if(self.node.has_role(Role::Master) && system.cpu_count < 2);
        self.add_result(
            "cpu",
            status,
            format!("the node has {} CPU", system.cpu_count),
            "give a master at least 2 CPUs",
        );
        for (directory, &free_mib) in &system.free_mib {
            let minimum_mib =
                if self.node.runs_pods() && directory != self.node.etcd_dir() { 1200 } else { 400 };
            self.add_result(
                "disk",
                self.fail_or_warn_if(free_mib < minimum_mib),
                format!("{directory} has {free_mib} MiB free"),
                format!("free disk space until at least {minimum_mib} MiB is available"),
            );
        }
    }

    /// Fails if another container runtime, Kubernetes or etcd is installed, which a deploy never adopts or removes.
    fn check_existing_installation(&mut self) {
        let (new_to_pods, new_to_etcd) = (self.is_new_to_pods(), self.is_new_to(Role::Etcd));
        let is_registered = self.machine.cluster_id().is_some();
        let mut markers: Vec<_> = (self.system.installation_markers.iter().map(String::as_str))
            .filter(|marker| match *marker {
                "etcd.service" => new_to_etcd,
                unit if unit.ends_with(".service") => new_to_pods,
                _ => !is_registered,
            })
            .collect();
        if new_to_etcd && self.machine.has_etcd_data && self.machine.parts.is_empty() {
            markers.push(self.node.etcd_dir());
        }
        let message = match markers.as_slice() {
            [] => "no other container runtime or cluster is installed".into(),
            markers => format!("another runtime or cluster is installed here: {}", markers.join(", ")),
        };
        let fix = if markers.iter().any(|marker| marker.starts_with("/etc/kubernetes/")) {
            "to take a running kubeadm or Kubespray cluster over, run `kprov import cluster` and then `kprov adopt`; otherwise uninstall that software, or use another machine"
        } else {
            "kprov never removes what it did not install: uninstall that software, or use another machine"
        };
        self.add_result("tenants", fail_if(!markers.is_empty()), message, fix);
    }

    /// Checks that the TCP ports of the node's new roles are free.
    fn check_ports(&mut self) {
        let ports = [
            (self.is_new_to(Role::Etcd), &[2379, 2380, 2381][..]),
            (self.is_new_to(Role::Master), &[6443, 10257, 10259]),
            (self.node.runs_pods() && self.machine.is_new_to(None), &[6444, 6445]),
            (self.is_new_to_pods(), &[10248, 10249, 10250, 10256]),
            (self.is_new_to(Role::Ingress), &[80, 443]),
        ];
        let required_ports = ports.into_iter().filter(|(is_new, _)| *is_new).flat_map(|(_, ports)| ports);
        let used_ports: Vec<_> = required_ports
            .filter(|port| self.system.listening_ports.contains(port))
            .map(u16::to_string)
            .collect();
        let message = if used_ports.is_empty() {
            "the required ports are free".into()
        } else {
            format!("another process already listens on port {}", used_ports.join(", "))
        };
        self.add_result(
            "ports",
            fail_if(!used_ports.is_empty()),
            message,
            "find the process with `ss -ltnp` and stop it",
        );
    }

    /// Checks the node's addresses, the VIP's subnet, the MTU and the routes.
    fn check_network(&mut self) {
        let (address, network) = (self.node.address, &self.cluster.network);
        let Some(link) = self.system.find_interface_address(address) else {
            let local: Vec<_> = self
                .system
                .addresses
                .iter()
                .map(|local| local.net.addr())
                .filter(|local| !local.is_loopback())
                .map(|local| local.to_string())
                .collect();
            let message =
                format!("the machine does not have the address {address}; it has {}", local.join(", "));
            return self.add_result(
                "address",
                CheckStatus::Failure,
                message,
                "set `address` to one of the machine's addresses; put an address behind NAT in `ssh.host`",
            );
        };
        self.add_result("address", CheckStatus::Pass, format!("{address} is on {}", link.interface), "");
        let node = self.node;
        for Vip { address: vip, key_path, holder_noun, .. } in
            self.cluster.list_vips().filter(|vip| node.has_role(vip.role))
        {
            let message =
                format!("the VIP is {vip}, and this {holder_noun}'s subnet is {}", link.net.trunc());
            self.add_result(
                "vip",
                warn_if(!link.net.contains(&vip)),
                message,
                format!("set `{key_path}` to an address in the {holder_noun}s' subnet; a VIP normally works only there"),
            );
        }
        if !self.node.runs_pods() {
            return;
        }
        if let Some(address) = self.node.address6.filter(|address| !self.system.addresses6.contains(address))
        {
            self.add_result(
                "address",
                CheckStatus::Failure,
                format!("the machine does not have the address {address}"),
                "set `address6` to one of the machine's IPv6 addresses",
            );
        }
        let max_pod_mtu = crate::role::max_pod_mtu(self.cluster, link.mtu);
        let message =
            format!("{} has an MTU of {}, which leaves pods {max_pod_mtu}", link.interface, link.mtu);
        self.add_result(
            "mtu",
            self.fail_or_warn_if(network.mtu.unwrap_or(network.min_mtu()) > max_pod_mtu),
            message,
            format!("set network.mtu to {max_pod_mtu} or less"),
        );
        self.check_routes(link);
    }

    /// Checks the routes that pods and Services need. `link` is the interface address that the node uses.
    fn check_routes(&mut self, link: &InterfaceAddress) {
        let network = &self.cluster.network;
        let has_service_route =
            self.system.routes.iter().any(|(destination, _)| destination.contains(&network.services));
        if !has_service_route {
            let message = format!("no route covers the Service subnet {}", network.services);
            self.add_result(
                "routes",
                self.get_unmet_requirement_status(),
                message,
                "add a default route; its gateway need not be reachable",
            );
        }
        let is_new = self.is_new_to_pods();
        for (key, subnet) in
            [("pods", network.pods), ("services", network.services)].into_iter().filter(|_| is_new)
        {
            // A wider route, such as 10.0.0.0/8 via a gateway, is allowed: the cluster shadows only part of it.
            let on_link = self
                .system
                .addresses
                .iter()
                .filter(|local| local.net.contains(&subnet))
                .map(|local| (local.net.trunc(), local.interface.clone()));
            if let Some((destination, interface)) = self
                .system
                .routes
                .iter()
                .filter(|(destination, _)| subnet.contains(destination))
                .cloned()
                .chain(on_link)
                .next()
            {
                let message = format!("{destination} on {interface} overlaps the {key} subnet {subnet}");
                self.add_result(
                    "routes",
                    CheckStatus::Failure,
                    message,
                    format!("set network.{key} to a range that you do not use"),
                );
            }
        }
        if network.plugin != Plugin::None
            && network.routing == Routing::Direct
            && let Some(off_link_peer) =
                self.cluster.nodes.values().find(|peer| peer.runs_pods() && !link.net.contains(&peer.address))
        {
            let message =
                format!("{} is outside this machine's subnet {}", off_link_peer.name, link.net.trunc());
            self.add_result(
                "routes",
                CheckStatus::Failure,
                message,
                "direct routes need one shared link; set network.routing = \"vxlan\"",
            );
        }
    }
}
