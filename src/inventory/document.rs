//! The inventory file's structure. The doc comments generate the JSON schema and `docs/reference/inventory.md`.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
    num::NonZeroU16,
    path::PathBuf,
    time::Duration,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    chart_values::{SecretValues, Values},
    registries::Registry,
    service_tables::{Dns, Ingress, KeyPairFiles, Monitoring, Pki},
    table::{is_default, optional_table},
    values::{Address, Flag, Lifetime, NodePath, PortRange, RoleName, SecretRef, Subnets, Taint, Timeout},
};
use crate::model::{AddonName, ClusterName, Digest, Endpoint, HostName, NodeName, Version};

/// A kprov inventory.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Document {
    pub cluster: ClusterTable,
    #[serde(default, skip_serializing_if = "is_default")]
    pub api: Api,
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: NetworkTable,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pki: Pki,
    #[serde(default, skip_serializing_if = "is_default")]
    pub dns: Dns,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ingress: Ingress,
    #[serde(default, skip_serializing_if = "is_default")]
    pub monitoring: Monitoring,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ssh: Ssh,
    #[serde(default, skip_serializing_if = "is_default")]
    pub artifacts: Artifacts,
    /// Container registries by host, such as `docker.io`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub registries: BTreeMap<String, Registry>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub proxy: Proxy,
    #[serde(default, skip_serializing_if = "is_default")]
    pub etcd: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub apiserver: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub controller_manager: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub scheduler: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kubelet: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kube_proxy: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub containerd: Settings,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rollout: Rollout,
    #[serde(default, skip_serializing_if = "is_default")]
    pub backup: Backup,
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Agent,
    #[serde(default, skip_serializing_if = "is_default")]
    pub adoption: Adoption,
    /// Shared node settings, by group name. A later entry in a node's `groups` overrides an earlier one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: BTreeMap<String, Group>,
    /// The add-ons to install: manifests, charts or catalogue entries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub addons: Vec<AddonEntry>,
    /// The cluster's nodes, in any order.
    pub nodes: Vec<NodeEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct ClusterTable {
    /// The cluster's name. It cannot change later.
    pub name: ClusterName,
    /// The Kubernetes release, such as `1.37.4`.
    pub kubernetes: Version,
    /// The validity period of certificates, such as `365d`. Default: three years.
    #[serde(default, skip_serializing_if = "is_default")]
    pub certificate_lifetime: Option<Lifetime>,
    /// The directory that contains custom roles. Default: `roles`, next to the inventory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub roles_dir: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct AddonEntry {
    /// The add-on's name, which is also a chart's release name. Without `manifests` or `chart`, it selects a catalogue entry.
    pub name: AddonName,
    /// YAML or JSON manifests: files, directories or URLs. A directory with a kustomization file is built with Kustomize.
    #[serde(default, skip_serializing_if = "is_default")]
    pub manifests: Vec<PathBuf>,
    /// A Helm chart: its name in `repository`, an `oci://` reference, or a local directory or archive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub chart: Option<PathBuf>,
    /// The URL of the chart's repository.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repository: Option<String>,
    /// The exact version of the chart or catalogue entry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub version: Option<String>,
    /// The chart's values: a table, a YAML file, or a list of those, merged in order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub values: Option<Values>,
    /// Values that come from secrets, by their path, such as `database.password`. They override `values`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secret_values: SecretValues,
    /// The namespace of the release, and of objects that do not specify one. Default: `default`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub namespace: Option<AddonName>,
    /// Add-ons that must be ready before this one is installed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Vec<AddonName>,
    /// The time limit for the add-on to be applied and become ready. Default: `5m`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout: Option<Timeout>,
    /// For `metallb`: the subnets or address ranges to assign to LoadBalancer Services.
    #[serde(default, skip_serializing_if = "is_default")]
    pub addresses: Vec<String>,
}

/// Returns a `manifests` or `chart` value as a URL, or `None` if it has no scheme.
pub fn as_url(source: &std::path::Path) -> Option<&str> {
    source.to_str().filter(|text| text.contains("://"))
}

impl AddonEntry {
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Self::DEFAULT_TIMEOUT, |timeout| timeout.0.unsigned_abs())
    }
    /// Creates an entry that sets only `name`.
    pub fn from_name(name: AddonName) -> Self {
        let (manifests, after, addresses) = Default::default();
        Self {
            name,
            manifests,
            chart: None,
            repository: None,
            version: None,
            values: None,
            secret_values: SecretValues::default(),
            namespace: None,
            after,
            timeout: None,
            addresses,
        }
    }

    /// The `manifests`, `chart` and `values` entries that are local paths.
    pub(super) fn local_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let values = self.values.iter_mut().flat_map(Values::list_files_mut);
        let chart = self.chart.as_mut().filter(|_| self.repository.is_none());
        self.manifests.iter_mut().chain(chart).filter(|path| as_url(path).is_none()).chain(values)
    }
}

optional_table! {
    /// How clients outside the cluster reach the API. With neither `vip` nor `endpoint` they use a master.
    Api {
        /// A virtual IP: an unused address in the masters' subnet, which keepalived assigns to a healthy master.
        vip: Option<Ipv4Addr>,
        /// An external load balancer in front of port 6443 of the masters, as `host:port`.
        endpoint: Option<Endpoint>,
        /// Additional DNS names and IP addresses for the API server's certificate.
        sans: Vec<HostName>,
        /// The API endpoint to write to your kubeconfig, if you reach the API through a tunnel or NAT.
        kubeconfig_endpoint: Option<Endpoint>,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Plugin {
    #[default]
    Builtin,
    Calico,
    Cilium,
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Routing {
    #[default]
    Vxlan,
    Direct,
    Ipip,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Policies {
    Reject,
    Ignore,
    Enforce,
}

optional_table! {
    NetworkTable {
        /// The pod network: `builtin` (default), `calico`, `cilium`, or `none` to install your own.
        plugin: Plugin,
        /// The routing of pod traffic between nodes: `vxlan` (default), `direct` if all nodes share a layer 2 network, or `ipip` with Calico.
        routing: Routing,
        /// The pod subnet or, for dual stack, a list of an IPv4 and an IPv6 subnet. Default: `10.244.0.0/16`.
        pods: Option<Subnets>,
        /// The Service subnet, in the same format as `pods`. Default: `10.96.0.0/16`.
        services: Option<Subnets>,
        /// The prefix length of each node's subnet within `pods`. Default: 24.
        node_prefix: Option<u8>,
        /// The pods' MTU. Default: the smallest MTU among the nodes, minus the tunnel overhead (50 bytes for VXLAN).
        mtu: Option<u16>,
        /// The port range of NodePort Services. Default: `30000-32767`.
        node_ports: Option<PortRange>,
        /// The cluster's DNS domain. Default: `cluster.local`.
        dns_domain: Option<HostName>,
        /// Run no kube-proxy, because Cilium or your own pod network replaces it. It cannot change later.
        replace_kube_proxy: bool,
        /// What the built-in network does with NetworkPolicy objects: `reject` (default), `ignore` or `enforce`. It can change later.
        policies: Option<Policies>,
        /// The same as `policies = "ignore"`.
        accept_unenforced_policies: bool,
        /// Add ufw or firewalld rules that allow the cluster's nodes, its pods and API clients. Default: only report blocked ports.
        open_firewall: bool,
    }
}

optional_table! {
    /// SSH connection settings. Unset keys come from OpenSSH's configuration.
    Ssh {
        /// The name or alias to connect to. Default: the node's address.
        host: Option<String>,
        /// The SSH port.
        port: Option<u16>,
        /// The SSH user: root, or a user who may use sudo.
        user: Option<String>,
        /// The path of a private key.
        key: Option<PathBuf>,
        /// The passphrase of an encrypted key. Default: prompt once.
        passphrase: Option<SecretRef>,
        /// The SSH password, if the node accepts no key. Default: prompt once.
        password: Option<SecretRef>,
        /// The password for sudo. Default: prompt once, if sudo requires a password.
        sudo_password: Option<SecretRef>,
        /// Jump hosts, written as for `ssh -J`.
        jump: Option<String>,
        /// A known hosts file to use instead of OpenSSH's.
        known_hosts: Option<PathBuf>,
        /// An OpenSSH configuration file to use instead of the user and system files.
        config: Option<PathBuf>,
    }
}

optional_table! {
    /// The sources of binaries and container images.
    Artifacts {
        /// A directory created by `kprov bundle`. Default: download the official releases.
        bundle: Option<PathBuf>,
        /// Replacements for download URL prefixes, such as `"https://dl.k8s.io" = "https://mirror.example.com/k8s"`.
        mirrors: BTreeMap<String, String>,
        /// A PEM file of additional CAs to trust when downloading.
        ca: Option<PathBuf>,
        /// Additional images to preload on every node that runs pods.
        images: Vec<String>,
        /// Also preload the images of add-on manifests, Calico and Cilium. Bundles and labs always do.
        addon_images: bool,
        /// Version and source overrides, by component name.
        components: BTreeMap<String, ComponentSource>,
    }
}

optional_table! {
    ComponentSource {
        /// The component's version. Default: the version that kprov selects for `cluster.kubernetes`.
        version: Option<Version>,
        /// The download URL of a binary. `{version}` and `{arch}` are substituted.
        url: Option<String>,
        /// The digest of the file at `url`, by architecture. Default: the checksum published beside it.
        sha256: BTreeMap<String, Digest>,
        /// The full reference of an image.
        image: Option<String>,
    }
}

optional_table! {
    /// The proxy through which nodes pull images and packages.
    Proxy {
        /// The proxy's URL for plain HTTP.
        http: Option<String>,
        /// The proxy's URL for HTTPS. Default: `http`.
        https: Option<String>,
        /// Hosts, domains and subnets that bypass the proxy, in addition to the cluster's own.
        no_proxy: Vec<String>,
    }
}

optional_table! {
    /// Settings for rolling upgrades, restarts and reboots.
    Rollout {
        /// The maximum number of workers, all in one zone, that are disrupted concurrently. Default: 1.
        batch: Option<NonZeroU16>,
        /// A local script that must succeed on a master before each batch. It is retried until `timeout`.
        gate: Option<PathBuf>,
        /// The time limit for a drain or the `gate` script, such as `30m`. Default: `10m`.
        timeout: Option<Lifetime>,
    }
}

optional_table! {
    /// The automatic backups on each master.
    Backup {
        /// Whether backups run on a schedule. Default: true.
        scheduled: Option<bool>,
        /// The interval between backups, such as `6h`. Default: `1d`.
        every: Option<Lifetime>,
        /// The number of backups that each master retains. Default: 7.
        keep: Option<NonZeroU16>,
        /// The backup directory on each master. Default: `/var/backups/kprov`.
        #[serde(rename = "folder")]
        directory: Option<NodePath>,
        /// A shell command that copies each backup off the node. `"$1"` is the path of the archive, which contains the cluster's keys.
        command: Option<String>,
    }
}

optional_table! {
    /// The settings of nodes that `kprov adopt` took over. They have no effect on other nodes.
    Adoption {
        /// Leave the containerd that a node already had. Without this key a deploy drains the node and replaces it.
        keep_containerd: bool,
    }
}

optional_table! {
    /// The changes that `kprov agent` applies automatically. Other commands ignore this table.
    Agent {
        /// Deploy the inventory when it changes, and repair drift. Default: only monitor the cluster.
        converge: bool,
        /// Also apply disruptive changes. Default: disruptive changes wait for approval.
        disrupt: bool,
    }
}

optional_table! {
    /// Overrides of one component's defaults. Node settings override group settings, which override cluster settings.
    Settings {
        /// Flags by name. A list repeats the flag.
        args: BTreeMap<String, Flag>,
        /// Environment variables by name. Every user of the node can read them.
        env: BTreeMap<String, Flag>,
/// Files to install, as `"path on the node" = "local path"`. A change restarts the component.
        files: BTreeMap<NodePath, PathBuf>,
        /// Merged into the configuration file (kubelet, kube_proxy, containerd and scheduler only).
        config: Map<String, Value>,
        /// The data directory (etcd and kubelet only; containerd's is `config.root`). It cannot change later.
        data_dir: Option<NodePath>,
    }
}

/// Defines a table with the given fields, followed by the keys that both groups and nodes accept.
macro_rules! settings_layer {
    ($(#[$attribute:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, expecting = "a table")]
        pub struct $name {
            $($fields)*
            #[serde(default, skip_serializing_if = "is_default")]
            pub ssh: Ssh,
            /// Skip the node: kprov changes nothing on it, and it may be powered off.
            #[serde(default, skip_serializing_if = "is_default")]
            pub maintenance: bool,
            /// Labels of the Node.
            #[serde(default, skip_serializing_if = "is_default")]
            pub labels: BTreeMap<String, String>,
            /// Annotations of the Node.
            #[serde(default, skip_serializing_if = "is_default")]
            pub annotations: BTreeMap<String, String>,
            /// Taints of the Node, as `key=value:Effect` or `key:Effect`.
            #[serde(default, skip_serializing_if = "is_default")]
            pub taints: Vec<Taint>,
            #[serde(default, skip_serializing_if = "is_default")]
            pub etcd: Settings,
            #[serde(default, skip_serializing_if = "is_default")]
            pub apiserver: Settings,
            #[serde(default, skip_serializing_if = "is_default")]
            pub controller_manager: Settings,
            #[serde(default, skip_serializing_if = "is_default")]
            pub scheduler: Settings,
            #[serde(default, skip_serializing_if = "is_default")]
            pub kubelet: Settings,
            #[serde(default, skip_serializing_if = "is_default")]
            pub kube_proxy: Settings,
            #[serde(default, skip_serializing_if = "is_default")]
            pub containerd: Settings,
        }
    };
}

settings_layer! { Group {} }

settings_layer! {
    NodeEntry {
        /// The node's name in the cluster, independent of the machine's hostname.
        pub name: NodeName,
        /// The IPv4 address of the machine's network interface, used for cluster traffic. It cannot change later.
        pub address: Address,
        /// The IPv6 address of the machine's network interface. Required in a dual-stack cluster.
        #[serde(default, skip_serializing_if = "is_default")]
        pub address6: Option<Ipv6Addr>,
        /// Any of `etcd`, `master`, `worker` and `ingress`, and custom roles.
        pub roles: Vec<RoleName>,
        /// Expands this entry to that many nodes, incrementing `address` and the number at the end of `name`.
        #[serde(default, skip_serializing_if = "is_default")]
        pub count: Option<u32>,
        /// The groups whose settings apply to the node.
        #[serde(default, skip_serializing_if = "is_default")]
        pub groups: Vec<String>,
    }
}

/// The inventory keys of the components that accept [`Settings`], in the order that `settings()` returns them.
pub const CONFIGURABLE_COMPONENTS: [&str; 7] =
    ["etcd", "apiserver", "controller_manager", "scheduler", "kubelet", "kube_proxy", "containerd"];

/// Implements `settings()` and `local_paths()` for tables that have `ssh` and each [`CONFIGURABLE_COMPONENTS`] key.
macro_rules! impl_settings_accessors {
    ($($type:ty),*) => {$(
        impl $type {
            pub(super) fn settings(&self) -> [&Settings; 7] {
                let Self { etcd, apiserver, controller_manager, scheduler, kubelet, kube_proxy, containerd, .. } = self;
                [etcd, apiserver, controller_manager, scheduler, kubelet, kube_proxy, containerd]
            }

            fn local_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
                let Self { ssh, etcd, apiserver, controller_manager, scheduler, kubelet, kube_proxy, containerd, .. } = self;
                let settings = [etcd, apiserver, controller_manager, scheduler, kubelet, kube_proxy, containerd];
                settings.into_iter().flat_map(|settings| settings.files.values_mut()).chain(ssh.local_paths())
            }
        }
    )*};
}

impl_settings_accessors!(Document, Group, NodeEntry);

impl Ssh {
    fn local_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let secrets = [&mut self.passphrase, &mut self.password, &mut self.sudo_password];
        let files = [&mut self.key, &mut self.known_hosts, &mut self.config];
        files.into_iter().flatten().chain(secrets.into_iter().flatten().filter_map(SecretRef::file_mut))
    }
}

impl Document {
    /// Calls `visit` for every path that refers to the local file system rather than a node's.
    pub fn for_each_local_path(&mut self, mut visit: impl FnMut(&mut PathBuf)) {
        self.local_paths().for_each(&mut visit);
        self.groups.values_mut().flat_map(Group::local_paths).for_each(&mut visit);
        self.nodes.iter_mut().flat_map(NodeEntry::local_paths).for_each(&mut visit);
        self.artifacts
            .bundle
            .iter_mut()
            .chain(&mut self.artifacts.ca)
            .chain(&mut self.rollout.gate)
            .for_each(&mut visit);
        self.addons
            .iter_mut()
            .flat_map(AddonEntry::local_paths)
            .chain(&mut self.cluster.roles_dir)
            .for_each(&mut visit);
        let addon_secrets = self.addons.iter_mut().flat_map(|entry| entry.secret_values.0.values_mut());
        addon_secrets.filter_map(SecretRef::file_mut).for_each(&mut visit);
        for KeyPairFiles { certificate, key } in
            self.pki.ca.iter_mut().chain(&mut self.ingress.default_certificate)
        {
            [certificate].into_iter().chain(key.file_mut()).for_each(&mut visit);
        }
        for registry in self.registries.values_mut() {
            let password = registry.password.as_mut().and_then(SecretRef::file_mut);
            registry.ca.iter_mut().chain(password).for_each(&mut visit);
        }
    }
}

pub const MAX_NODES: usize = 10_000;
/// The prefix length of the smallest pod subnet that a node can have.
pub const MAX_NODE_PREFIX: u8 = 28;
