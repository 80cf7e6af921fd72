//! Builds the template variables `cluster` and `node`.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use ipnet::{IpNet, Ipv4Net};
use minijinja::{Value, value::Serde};
use serde_json::json;

use super::names::GATEWAY_API;
use crate::{
    inventory::{Cluster, DEFAULT_REGISTRY, Network, Node, Plugin, Registry, Routing, SecretRef, Settings},
    model::{Arch, Endpoint, HELM, NodeName, Release, Result, Role, Secret},
    pki::{RevocationList, RevocationTarget, format_node_group},
    resource::record,
    state::resolver::PodResolver,
};

/// The cluster-wide rendering inputs that the planner computes.
pub struct ClusterRenderContext<'a> {
    pub release: &'a Release,
    pub secrets: &'a BTreeMap<SecretRef, Secret>,
    /// Every node with a pod subnet, in the inventory or not.
    pub peers: &'a BTreeMap<NodeName, Peer>,
    pub control_plane: &'a ControlPlane,
    /// The MTU of the network between nodes, before tunnel overhead.
    pub link_mtu: u16,
    /// Whether CoreDNS has upstream name servers to forward queries to.
    pub has_resolvers: bool,
    /// Changes when CoreDNS must restart to get its node's name servers.
    pub resolver_revision: Option<String>,
    pub revocations: &'a RevocationList,
}

/// The name and address of every master, etcd member and ingress node, in the inventory or not.
#[derive(Clone, Debug, Default)]
pub struct ControlPlane {
    pub masters: Vec<(NodeName, Ipv4Addr)>,
    pub etcd: Vec<(NodeName, Ipv4Addr)>,
    pub ingress: Vec<(NodeName, Ipv4Addr)>,
}

impl ControlPlane {
    pub fn from_inventory(cluster: &Cluster) -> Self {
        let list_servers =
            |role| cluster.nodes_with_role(role).map(|node| (node.name.clone(), node.address)).collect();
        Self {
            masters: list_servers(Role::Master),
            etcd: list_servers(Role::Etcd),
            ingress: list_servers(Role::Ingress),
        }
    }

    /// The nodes that may hold the VIP of `role`.
    pub fn list_vip_candidates(&self, role: Role) -> &[(NodeName, Ipv4Addr)] {
        if role == Role::Ingress { &self.ingress } else { &self.masters }
    }
}

/// A node's addresses and pod subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub address: Ipv4Addr,
    pub address6: Option<Ipv6Addr>,
    pub subnet: Ipv4Net,
}

/// The rendering inputs that come from probing one node.
#[derive(Clone, Copy, Debug)]
pub struct NodeRenderContext<'a> {
    pub arch: Arch,
    pub interface: &'a str,
    pub resolver: &'a PodResolver,
    /// Whether the node was part of a kubeadm cluster, and therefore has its user's CNI plugins.
    pub is_adopted: bool,
    /// Whether the node runs a containerd that kprov leaves as it is.
    pub keeps_containerd: bool,
}

const CIPHERS: [&str; 3] = ["AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305_SHA256"];

/// The largest pod MTU that `link_mtu` allows after the tunnel overhead.
pub fn max_pod_mtu(cluster: &Cluster, link_mtu: u16) -> u16 {
    let network = &cluster.network;
    link_mtu.saturating_sub(match network.routing {
        // Only Calico encapsulates IPv6 in IPv6, whose header is 20 bytes longer.
        Routing::Vxlan if network.plugin == Plugin::Calico && network.pods6.is_some() => 70,
        Routing::Vxlan => 50,
        Routing::Ipip => 20,
        Routing::Direct => 0,
    })
}

/// `network.mtu` if it is set, or else the largest pod MTU that `link_mtu` allows.
pub fn pod_mtu(cluster: &Cluster, link_mtu: u16) -> u16 {
    cluster.network.mtu.unwrap_or(max_pod_mtu(cluster, link_mtu))
}

pub(super) fn build_cluster_variables(
    cluster: &Cluster,
    cluster_context: &ClusterRenderContext,
) -> Result<Value> {
    let network = &cluster.network;
    let ControlPlane { masters, etcd, .. } = cluster_context.control_plane;
    let endpoints = [cluster.external_endpoint(), cluster.api.kubeconfig_endpoint.clone()];
    let external_names = endpoints
        .into_iter()
        .flatten()
        .map(|endpoint| endpoint.host)
        .chain(cluster.api.sans.clone())
        .collect::<Vec<_>>();
    let peers = cluster_context
        .peers
        .iter()
        .map(|(name, peer)| json!({ "name": name, "address": peer.address, "subnet": peer.subnet, "address6": peer.address6, "subnet6": network.subnet6(peer.subnet) }));
    let images = cluster_context
        .release
        .iter()
        .filter_map(|artifact| Some((&artifact.name, artifact.image.as_ref()?)));
    let listed_images = cluster_context
        .release
        .iter()
        .filter(|artifact| artifact.version.is_none())
        .map(|artifact| &artifact.name);
    let local_hosts = ["localhost", "127.0.0.0/8", ".svc"].map(String::from);
    let cluster_destinations = [
        format!(".{}", network.dns_domain),
        format_dual_stack(network.pods, network.pods6),
        format_dual_stack(network.services, network.services6),
    ];
    let inventory_addresses = cluster.nodes.values().map(|node| (node.address, node.address6));
    let addresses = inventory_addresses
        .chain(cluster_context.peers.values().map(|peer| (peer.address, peer.address6)))
        .chain(etcd.iter().map(|(_, address)| (*address, None)))
        .flat_map(|(address, address6)| [Some(IpAddr::from(address)), address6.map(IpAddr::from)])
        .flatten();
    let ciphers = ["ECDSA", "RSA"]
        .iter()
        .flat_map(|key| CIPHERS.map(|cipher| format!("TLS_ECDHE_{key}_WITH_{cipher}")));
    let registries = cluster
        .registries
        .iter()
        .map(|(host, registry)| build_registry_variables(cluster, cluster_context, host, registry));
    let revocations = json!({
        "list": record::encode(cluster_context.revocations)?.trim_end(),
        "expressions": cluster_context.revocations.to_cel_expressions(),
    });
    let backup = json!({
        "seconds": cluster.backup.interval().map(|interval| interval.as_secs()),
        "keep": cluster.backup.keep.map_or(7, u16::from),
        "folder": cluster.backup.directory(),
        "command": cluster.backup.command,
    });
    let proxy = &cluster.proxy;
    let mut variables = json!({
        "name": cluster.name,
        "minor": cluster.kubernetes.minor,
        "masters": servers_to_json(masters),
        "etcd": servers_to_json(etcd),
        "peers": peers.collect::<Vec<_>>(),
        "kubelet_node_count": cluster.nodes.values().filter(|node| node.runs_pods()).count()
            + cluster_context.peers.keys().filter(|name| !cluster.nodes.contains_key(*name)).count(),
        "vip": cluster.api.vip,
        "vips": build_vip_variables(cluster, cluster_context.control_plane),
        "omitted_binaries": cluster_context.release.omitted_binaries,
        "external_names": external_names,
        "ciphers": ciphers.collect::<Vec<_>>(),
        "has_charts": cluster.artifacts.components.contains_key(HELM.name),
        "gateway_api": cluster.has_addon(GATEWAY_API),
        "mtu": pod_mtu(cluster, cluster_context.link_mtu),
        "has_resolvers": cluster_context.has_resolvers,
        "resolver_revision": cluster_context.resolver_revision,
        "images": images.collect::<BTreeMap<_, _>>(),
        "listed_images": listed_images.collect::<BTreeSet<_>>(),
        "registries": registries.collect::<Vec<_>>(),
        "revocations": revocations,
        "has_coredns": cluster.dns.external_address.is_none(),
        "dns_service": cluster.dns.external_address.unwrap_or(network.dns_service()),
        "exposes_metrics": cluster.monitoring.expose_metrics,
        "node_ranges": IpNet::aggregate(&addresses.map(IpNet::from).collect::<Vec<_>>()),
        "backup": backup,
        "http_proxy": proxy.http,
        "https_proxy": proxy.https.as_ref().or(proxy.http.as_ref()),
        "no_proxy": ([&local_hosts[..], &cluster_destinations, &proxy.no_proxy].concat().join(",")),
    });
    for (name, value) in build_network_variables(network).as_object().into_iter().flatten() {
        variables[name] = value.clone();
    }
    Ok(Value::from(Serde(variables)))
}

fn build_network_variables(network: &Network) -> serde_json::Value {
    json!({
        "builtin_network": network.plugin == Plugin::Builtin,
        "rejects_policies": network.rejects_policies(),
        "installs_policy_engine": network.installs_policy_engine(),
        "plugin": network.plugin,
        "routing": network.routing,
        "pods": network.pods,
        "services": network.services,
        "pods6": network.pods6,
        "all_pods": format_dual_stack(network.pods, network.pods6),
        "all_services": format_dual_stack(network.services, network.services6),
        "kube_proxy": !network.replace_kube_proxy,
        "node_ports": network.node_ports,
        "max_pods": ((1_u64 << (32 - network.node_prefix)) - 3).min(110),
        "api_service": network.api_service(),

        "dns_domain": network.dns_domain,
        "opens_firewall": network.open_firewall,
    })
}

fn servers_to_json(servers: &[(NodeName, Ipv4Addr)]) -> Vec<serde_json::Value> {
    servers.iter().map(|(name, address)| json!({ "name": name, "address": address })).collect()
}

/// Returns a list of at most one VIP for each of the roles `master` and `ingress`.
fn build_vip_variables(cluster: &Cluster, control_plane: &ControlPlane) -> serde_json::Value {
    let (mut variables, mut previous_router_id) = (json!({ "master": [], "ingress": [] }), None);
    for vip in cluster.list_vips() {
        // Two VIPs on one node need different ids.
        let router_id = vip.address.octets()[3].max(1);
        let router_id = if previous_router_id == Some(router_id) { router_id % 255 + 1 } else { router_id };
        previous_router_id = Some(router_id);
        variables[vip.role.as_str()] = json!([{
            "address": vip.address,
            "service": if vip.role == Role::Master { "api" } else { "ingress" },
            "unit": vip.unit(),
            "config_path": vip.config_path,
            "router_id": router_id,
            "candidates": servers_to_json(control_plane.list_vip_candidates(vip.role)),
        }]);
    }
    variables
}

/// Formats `v4` or `v4,v6`, as the dual-stack flags of Kubernetes expect.
fn format_dual_stack(v4: impl ToString, v6: Option<impl ToString>) -> String {
    match v6 {
        Some(v6) => format!("{},{}", v4.to_string(), v6.to_string()),
        None => v4.to_string(),
    }
}

fn build_registry_variables(
    cluster: &Cluster,
    cluster_context: &ClusterRenderContext,
    host: &str,
    registry: &Registry,
) -> serde_json::Value {
    let encode_credentials = |registry: &Registry| {
        let password = cluster_context.secrets.get(registry.password.as_ref()?)?;
        Some(BASE64_STANDARD.encode(format!("{}:{}", registry.username.as_ref()?, password.expose())))
    };
    let is_default = host == DEFAULT_REGISTRY;
    // The name of the registry's directory in containerd's configuration.
    let host = if is_default { "_default" } else { host };
    let mirrors = registry.mirrors.iter().map(|url| {
        let mirror_host = url.split('/').nth(2).unwrap_or_default();
        let mirror_registry = cluster.registries.get(mirror_host);
        let ca_host = mirror_registry
            .filter(|mirror_registry| mirror_registry.ca.is_some())
            .map(|_| mirror_host)
            .or(registry.ca.as_ref().map(|_| host));
        json!({ "url": url, "credentials": mirror_registry.and_then(encode_credentials), "ca_host": ca_host })
    });
    let server = if host == "docker.io" { "registry-1.docker.io" } else { host };
    json!({
        "host": host,
        "server": (!is_default).then(|| format!("{}://{server}", registry.scheme())),
        "mirrors": mirrors.collect::<Vec<_>>(),
        "credentials": encode_credentials(registry),
        "ca": registry.ca.as_ref().and_then(|path| cluster.files.get(path)).map(|pem| String::from_utf8_lossy(pem)),
    })
}

/// Whether kprov must add a default CPU reservation. With the static CPU manager policy, the kubelet does not
/// start unless some CPU is reserved.
fn needs_cpu_reservation(kubelet: &Settings) -> bool {
    let is_static = kubelet.config.get("cpuManagerPolicy") == Some(&json!("static"))
        || kubelet.args.get("cpu-manager-policy").is_some_and(|flag| flag.values() == ["static"]);
    let reserves_cpu = |key| kubelet.config.get(key).is_some_and(|reserved| !reserved["cpu"].is_null());
    is_static
        && !reserves_cpu("kubeReserved")
        && !reserves_cpu("systemReserved")
        && !kubelet.config.contains_key("reservedSystemCPUs")
        && !["kube-reserved", "system-reserved", "reserved-cpus"]
            .iter()
            .any(|flag| kubelet.args.contains_key(*flag))
}

pub(super) fn build_node_variables(
    cluster: &Cluster,
    node: &Node,
    node_context: NodeRenderContext,
    cluster_context: &ClusterRenderContext,
) -> Result<Value> {
    let tolerates_swap =
        node.settings("kubelet").is_some_and(|kubelet| match kubelet.args.get("fail-swap-on") {
            Some(flag) => flag.values().last().is_some_and(|value| value.eq_ignore_ascii_case("false")),
            None => kubelet.config.get("failSwapOn") == Some(&json!(false)),
        });
    let etcd = node
        .has_role(Role::Etcd)
        .then(|| cluster_context.release.get("etcd", node_context.arch))
        .transpose()?;
    let revocation_target = RevocationTarget::Node(node.name.clone());
    Ok(Value::from(Serde(json!({
        "name": node.name,
        "address": node.address,
        "api": Endpoint::new(node.address, Endpoint::API_PORT),
        "address6": node.address6,
        "all_addresses": format_dual_stack(node.address, node.address6),
        "subnet6": cluster_context.peers.get(&node.name).and_then(|peer| cluster.network.subnet6(peer.subnet)),
        "roles": node.all_rows().into_iter().map(|row| row.role).collect::<Vec<_>>(),
        "groups": node.groups,
        "labels": node.labels,
        "certificate_group": format_node_group(&node.name),
        "exemption_groups": cluster_context.revocations.list_exemption_groups(&revocation_target).collect::<Vec<_>>(),
        "interface": node_context.interface,
        "resolver": node_context.resolver,
        "subnet": cluster_context.peers.get(&node.name).map(|peer| peer.subnet),
        "etcd_minor": etcd.and_then(|artifact| artifact.version).map(|version| version.minor),
        "etcd_dir": node.etcd_dir(),
        "kubelet_dir": node.kubelet_dir(),
        "containerd_dir": node.containerd_dir(),
        "tolerates_swap": tolerates_swap,
        "is_adopted": node_context.is_adopted,
        "keeps_containerd": node_context.keeps_containerd,
        "proxy_mode": node.settings("kube_proxy").and_then(|settings| settings.config.get("mode")),
        "needs_cpu_reservation": node.settings("kubelet").is_some_and(needs_cpu_reservation),
    }))))
}
