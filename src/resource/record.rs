//! The records that kprov stores on nodes. They are the only source of truth, so every format must stay readable.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    inventory::{Cluster, Network, Node, Plugin},
    model::{Artifact, ClusterName, Context, Digest, Error, ErrorKind, NodeName, Result, Role},
};

/// The format of every record except the cluster record.
const FORMAT_VERSION: u32 = 1;
pub const STATE_DIRECTORY: &str = "/var/lib/kprov";
/// The cluster record, stored on masters: the cluster's identity and every key.
pub const CLUSTER_PATH: &str = "/var/lib/kprov/cluster.json";
/// The [`NodeRecord`], stored on every node.
pub const NODE_PATH: &str = "/var/lib/kprov/node.json";

/// The [`RevocationList`](crate::pki::RevocationList), stored on masters. A part writes it.
pub const REVOCATIONS_PATH: &str = "/etc/kprov/revocations.json";

/// Exists from the start of a restore until the restored data is installed.
pub const RESTORING_PATH: &str = "/var/lib/kprov/restoring";

/// `PART.json` in this directory is the part's last committed [`PartRecord`].
pub const PARTS_PREFIX: &str = "/var/lib/kprov/parts/";
/// `PART.sh` undoes an uncommitted change, and `PART.json` is the record that it was activated with.
pub const PENDING_PREFIX: &str = "/var/lib/kprov/pending/";

pub fn get_part_path(part: &str) -> String {
    format!("{PARTS_PREFIX}{part}.json")
}

pub fn get_pending_path(part: &str) -> String {
    format!("{PENDING_PREFIX}{part}.json")
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

/// Serialises `record` as one line of JSON that starts with the format version.
pub fn encode(record: &impl Serialize) -> Result<String> {
    encode_with_format(record, FORMAT_VERSION)
}

pub fn encode_with_format(record: &impl Serialize, format: u32) -> Result<String> {
    Ok(serde_json::to_string(&Versioned { format, record }).or_internal_error("cannot write a record")?
        + "\n")
}

pub fn create_damaged_error(path: &str) -> Error {
    Error::new(format!("{path} is damaged"), "run `kprov deploy`, which rebuilds it")
        .with_kind(ErrorKind::DamagedRecord)
}

/// Parses a record. `path` is used only in error messages.
pub fn decode<T: DeserializeOwned>(path: &str, text: &str) -> Result<T> {
    decode_with_max_format(path, text, FORMAT_VERSION)
}

pub fn decode_with_max_format<T: DeserializeOwned>(path: &str, text: &str, max_format: u32) -> Result<T> {
    // Discard serde's message: it may quote the record, which can contain a private key.
    let to_damaged_error = |_| create_damaged_error(path);
    let Versioned::<serde_json::Value> { format, record } =
        serde_json::from_str(text).map_err(to_damaged_error)?;
    if format > max_format {
        return Err(Error::new(format!("a newer kprov wrote {path} (format {format})"), "upgrade kprov")
            .with_kind(ErrorKind::NewerFormat));
    }
    serde_json::from_value(record).map_err(to_damaged_error)
}

/// Like [`decode`], but returns `None` if `text` is absent or damaged. A newer format is still an error.
pub fn decode_if_intact<T: DeserializeOwned>(path: &str, text: Option<&String>) -> Result<Option<T>> {
    match text.map(|text| decode(path, text)).transpose() {
        Err(error) if error.kind == ErrorKind::DamagedRecord => Ok(None),
        result => result,
    }
}

/// A cluster's id, name and immutable settings. Written once, at bootstrap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterIdentity {
    pub id: String,
    pub name: ClusterName,
    #[serde(rename = "fixed")]
    pub immutable_settings: ImmutableSettings,
    /// The etcd members at bootstrap.
    #[serde(rename = "founders")]
    pub initial_members: BTreeMap<NodeName, Ipv4Addr>,
}

/// The settings that cannot change on a live cluster, under their inventory keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImmutableSettings {
    pub plugin: Plugin,
    pub pods: Ipv4Net,
    pub services: Ipv4Net,
    pub node_prefix: u8,
    pub dns_domain: String,
    pub pods6: Option<Ipv6Net>,
    pub services6: Option<Ipv6Net>,
    pub replace_kube_proxy: bool,
}

impl ClusterIdentity {
    pub fn new(id: String, cluster: &Cluster) -> Self {
        let initial_members =
            cluster.nodes_with_role(Role::Etcd).map(|node| (node.name.clone(), node.address)).collect();
        Self {
            id,
            name: cluster.name.clone(),
            immutable_settings: ImmutableSettings::from_cluster(cluster),
            initial_members,
        }
    }
}

impl ImmutableSettings {
    pub fn from_cluster(cluster: &Cluster) -> Self {
        let network = &cluster.network;
        let Network { plugin, pods, services, node_prefix, pods6, services6, replace_kube_proxy, .. } =
            *network;
        Self {
            plugin,
            pods,
            services,
            node_prefix,
            dns_domain: network.dns_domain.clone(),
            pods6,
            services6,
            replace_kube_proxy,
        }
    }
}

/// The cluster that a machine belongs to, and its registration in that cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub cluster_id: String,
    pub cluster: ClusterName,
    #[serde(flatten)]
    pub registration: NodeRegistration,
}

/// The name, address, roles and other values with which a node joined its cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRegistration {
    pub name: NodeName,
    pub address: Ipv4Addr,
    /// Every role that the node has ever had, because a deploy never removes one.
    pub roles: BTreeSet<Role>,
    /// The node's pod subnet. `None` if the node runs no pods.
    pub subnet: Option<Ipv4Net>,
    /// The smallest MTU seen among the cluster's links, kept for when that node is unreachable.
    pub link_mtu: u16,
    /// Data directories, by the inventory key that sets them.
    #[serde(rename = "folders")]
    pub data_directories: BTreeMap<String, String>,
}

impl NodeRegistration {
    pub fn list_data_directories(node: &Node) -> BTreeMap<String, String> {
        let directories = [
            ("etcd.data_dir", node.etcd_dir(), node.has_role(Role::Etcd)),
            ("kubelet.data_dir", node.kubelet_dir(), node.runs_pods()),
            ("containerd.config.root", node.containerd_dir(), node.runs_pods()),
        ];
        directories
            .into_iter()
            .filter(|(_, _, is_used)| *is_used)
            .map(|(key, path, _)| (key.into(), path.into()))
            .collect()
    }
}

/// A part's fingerprint: its inputs when it last started and passed its health check.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartRecord {
    pub files: BTreeMap<String, Digest>,
    /// The target of each binary's symlink, by the symlink's path.
    pub links: BTreeMap<String, String>,
    pub artifacts: BTreeSet<Artifact>,
    pub service: Option<String>,
}

impl PartRecord {
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.files.keys().chain(self.links.keys())
    }
}
