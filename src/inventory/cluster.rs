//! The resolved inventory: defaults applied, settings layers merged, and nodes sorted by name.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
    sync::Arc,
};

use ipnet::{Ipv4Net, Ipv6Net};
use jiff::SignedDuration;

use super::{
    AddonEntry, Api, Artifacts, Backup, CONFIGURABLE_COMPONENTS, Dns, Ingress, Monitoring, Pki, Plugin,
    Policies, Proxy, Registry, Rollout, Routing, Settings, Ssh,
    values::{PortRange, Taint},
};
use crate::model::{
    COMPONENTS, ClusterName, Component, Endpoint, NodeName, ON_DEMAND_COMPONENTS, Role, RowKey, Version,
};

/// The desired cluster, as resolved from a valid inventory.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub name: ClusterName,
    pub kubernetes: Version,
    pub certificate_lifetime: SignedDuration,
    pub api: Api,
    pub network: Network,
    pub pki: Pki,
    pub dns: Dns,
    pub ingress: Ingress,
    pub monitoring: Monitoring,
    pub artifacts: Artifacts,
    pub registries: BTreeMap<String, Registry>,
    pub proxy: Proxy,
    pub rollout: Rollout,
    pub backup: Backup,
    pub adoption: super::Adoption,
    pub nodes: BTreeMap<NodeName, Node>,
    /// Includes the add-on that installs the network plugin, if the plugin needs one.
    pub addons: Vec<AddonEntry>,
    /// The kustomizations among the add-ons' `manifests`, by their path there.
    pub kustomizations: BTreeMap<PathBuf, super::Kustomization>,
    pub roles_dir: PathBuf,
    /// The contents of every local file that the inventory references, directly or through a directory.
    pub files: BTreeMap<PathBuf, Arc<[u8]>>,
}

/// The `[network]` table with its defaults applied. Fields that end in `6` are the IPv6 subnets.
#[derive(Clone, Debug)]
pub struct Network {
    pub plugin: Plugin,
    pub routing: Routing,
    pub pods: Ipv4Net,
    pub services: Ipv4Net,
    pub pods6: Option<Ipv6Net>,
    pub services6: Option<Ipv6Net>,
    pub replace_kube_proxy: bool,
    pub node_prefix: u8,
    pub mtu: Option<u16>,
    pub node_ports: PortRange,
    pub dns_domain: String,
    pub policies: Policies,
    pub open_firewall: bool,
}

/// One node, with the settings of the cluster, its groups and its own entry merged.
#[derive(Clone, Debug)]
pub struct Node {
    pub name: NodeName,
    pub address: Ipv4Addr,
    /// `None` unless the cluster is dual-stack.
    pub address6: Option<Ipv6Addr>,
    pub roles: BTreeSet<Role>,
    pub custom_roles: BTreeSet<String>,
    pub groups: Vec<String>,
    pub ssh: Ssh,
    pub maintenance: bool,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// The merged settings of each component, in the order of [`CONFIGURABLE_COMPONENTS`].
    pub(super) settings: Arc<[Settings; 7]>,
}

impl Cluster {
    pub fn nodes_with_role(&self, role: Role) -> impl Iterator<Item = &Node> {
        self.nodes.values().filter(move |node| node.has_role(role))
    }

    pub fn has_addon(&self, name: &str) -> bool {
        self.addons.iter().any(|addon| addon.name.as_str() == name)
    }

    /// The contents of the `rollout.gate` script.
    pub fn gate_script(&self) -> Option<&Arc<[u8]>> {
        self.files.get(self.rollout.gate.as_ref()?)
    }

    pub fn custom_roles(&self) -> BTreeSet<&str> {
        self.nodes.values().flat_map(|node| &node.custom_roles).map(String::as_str).collect()
    }

    /// The file at `path` or, if `path` is a directory, all files under it.
    pub fn files_at<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Arc<[u8]>)> {
        self.files.range(path.to_owned()..).take_while(move |(file, _)| file.starts_with(path))
    }

    /// The API endpoint for clients outside the cluster: `api.vip` or `api.endpoint`, if either is set.
    pub fn external_endpoint(&self) -> Option<Endpoint> {
        self.api.vip.map(|vip| Endpoint::new(vip, Endpoint::API_PORT)).or_else(|| self.api.endpoint.clone())
    }
}

impl Artifacts {
    /// The components to download. An on-demand component is included only if it has an entry in `components`.
    pub fn required_components(&self) -> impl Iterator<Item = &'static Component> {
        COMPONENTS.iter().chain(
            ON_DEMAND_COMPONENTS.iter().filter(|component| self.components.contains_key(component.name)),
        )
    }
}

impl Rollout {
    /// The maximum number of workers that are disrupted concurrently.
    pub fn batch_size(&self) -> usize {
        self.batch.map_or(1, |size| size.get().into())
    }

    /// `rollout.timeout` or its default: the time limit for a drain or the gate script.
    pub fn effective_timeout(&self) -> std::time::Duration {
        self.timeout.map_or(SignedDuration::from_mins(10), |timeout| timeout.0).unsigned_abs()
    }
}

impl Backup {
    pub fn directory(&self) -> &str {
        self.directory.as_ref().map_or("/var/backups/kprov", super::values::NodePath::as_str)
    }

    /// The interval between scheduled backups, or `None` if they are disabled.
    pub fn interval(&self) -> Option<SignedDuration> {
        (self.scheduled != Some(false)).then(|| self.every.unwrap_or(super::values::Lifetime::days(1)).0)
    }
}

impl Network {
    /// Whether an admission policy rejects NetworkPolicies, because the pod network would ignore them.
    pub fn rejects_policies(&self) -> bool {
        self.policies == Policies::Reject
    }

    /// Whether kprov runs kube-network-policies, because the pod network has no policy engine of its own.
    pub fn installs_policy_engine(&self) -> bool {
        self.plugin == Plugin::Builtin && self.policies == Policies::Enforce
    }
    /// The UDP port of the VXLAN tunnel between nodes, or `None` if the pod network does not use one.
    pub fn tunnel_port(&self) -> Option<u16> {
        let port = if self.plugin == Plugin::Cilium { 8472 } else { 4789 };
        (self.plugin != Plugin::None && self.routing == Routing::Vxlan).then_some(port)
    }

    /// The TCP ports that the network plugin's components use between nodes.
    pub fn plugin_ports(&self) -> &'static [u16] {
        match (self.plugin, self.routing) {
            (Plugin::Calico, Routing::Vxlan) => &[5473],
            (Plugin::Calico, _) => &[179, 5473],
            (Plugin::Cilium, _) => &[4240],
            _ => &[],
        }
    }

    /// The smallest valid pod MTU: the minimum of IPv6 in a dual-stack cluster, or else that of IPv4.
    pub fn min_mtu(&self) -> u16 {
        if self.pods6.is_some() { 1280 } else { 576 }
    }

    /// The prefix length of each node's IPv6 subnet: 64, or longer if `pods6` would otherwise hold fewer
    /// node subnets than `pods`.
    pub fn node_prefix6(&self) -> u8 {
        let bits = self.node_prefix.saturating_sub(self.pods.prefix_len());
        self.pods6.map_or(64, |pods| (pods.prefix_len() + bits).max(64))
    }

    /// The IPv6 subnet of the node whose IPv4 subnet is `subnet`. It has the same index in `pods6` as `subnet`
    /// has in `pods`, so it needs no separate allocation.
    pub fn subnet6(&self, subnet: Ipv4Net) -> Option<Ipv6Net> {
        let index =
            subnet.network().to_bits().checked_sub(self.pods.network().to_bits())? >> (32 - self.node_prefix);
        let start = self.pods6?.network().to_bits() + (u128::from(index) << (128 - self.node_prefix6()));
        Ipv6Net::new(start.into(), self.node_prefix6()).ok()
    }

    /// The address of the `kubernetes` Service.
    pub fn api_service(&self) -> Ipv4Addr {
        self.service_address(1)
    }

    /// The address of the `kube-dns` Service.
    pub fn dns_service(&self) -> Ipv4Addr {
        self.service_address(10)
    }

    fn service_address(&self, offset: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.services.network().to_bits() + offset)
    }
}

impl Node {
    pub fn has_role(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }

    /// The node's result rows: one for each built-in or custom role.
    pub fn all_rows(&self) -> Vec<RowKey> {
        self.rows(|_| true)
            .into_iter()
            .chain(self.custom_roles.iter().map(|role| RowKey::for_node(role, &self.name)))
            .collect()
    }

    /// The node's result rows for the built-in roles that `include` accepts.
    pub fn rows(&self, include: impl Fn(Role) -> bool) -> Vec<RowKey> {
        self.roles
            .iter()
            .filter(|role| include(**role))
            .map(|role| RowKey::for_node(*role, &self.name))
            .collect()
    }

    /// Whether the node has a kubelet. A machine with only the etcd role has none.
    pub fn runs_pods(&self) -> bool {
        self.roles.iter().any(|role| *role != Role::Etcd)
    }

    /// Whether the node stores the cluster's keys or etcd data.
    pub fn is_master_or_etcd(&self) -> bool {
        self.has_role(Role::Etcd) || self.has_role(Role::Master)
    }

    /// The merged settings under one of the [`CONFIGURABLE_COMPONENTS`] keys.
    pub fn settings(&self, key: &str) -> Option<&Settings> {
        CONFIGURABLE_COMPONENTS.iter().position(|known| *known == key).map(|index| &self.settings[index])
    }

    pub fn etcd_member_name(&self) -> String {
        let flag = self.settings("etcd").and_then(|settings| settings.args.get("name"));
        flag.map_or_else(|| self.name.to_string(), |flag| flag.values().concat())
    }

    pub fn etcd_dir(&self) -> &str {
        self.data_dir("etcd").unwrap_or("/var/lib/etcd")
    }

    pub fn kubelet_dir(&self) -> &str {
        self.data_dir("kubelet").unwrap_or("/var/lib/kubelet")
    }

    pub fn containerd_dir(&self) -> &str {
        let root = self.settings("containerd").and_then(|settings| settings.config.get("root")?.as_str());
        root.unwrap_or("/var/lib/containerd")
    }

    fn data_dir(&self, key: &str) -> Option<&str> {
        Some(self.settings(key)?.data_dir.as_ref()?.as_str())
    }
}
