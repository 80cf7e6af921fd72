//! Resolves a `Document` into a `Cluster`: expands node ranges, applies defaults and merges settings layers.

use std::{collections::BTreeMap, net::Ipv4Addr, path::PathBuf, sync::Arc};

use ipnet::Ipv4Net;
use serde_json::{Map, Value};

use super::{
    AddonEntry, Document, NodeEntry, Plugin, Policies, Settings, Ssh,
    cluster::{Cluster, Network, Node},
    document::MAX_NODES,
    problem::{ProblemCollector, SourceLocation},
    values::{Address, Lifetime, PortRange, RoleName},
};
use crate::model::{HELM, POLICY_ENGINE};

/// Replaces each entry that has `count` with one entry per node. Returns each resulting entry's location.
pub(super) fn expand_ranges(document: &mut Document, problems: &mut ProblemCollector) -> Vec<SourceLocation> {
    let mut node_locations = Vec::new();
    for (index, entry) in std::mem::take(&mut document.nodes).into_iter().enumerate() {
        let location = SourceLocation::from_key_path("nodes").join(index);
        let entries = if node_locations.len() + entry.count.unwrap_or(1) as usize > MAX_NODES {
            Err(format!("a cluster can have at most {MAX_NODES} nodes; split it into several clusters"))
        } else {
            expand_range(entry)
        };
        for entry in problems.check(&location.join("count"), entries).unwrap_or_default() {
            document.nodes.push(entry);
            node_locations.push(location.clone());
        }
    }
    node_locations
}

fn expand_range(mut entry: NodeEntry) -> Result<Vec<NodeEntry>, String> {
    let Some(count) = entry.count.take() else { return Ok(vec![entry]) };
    let name = entry.name.to_string();
    let name_prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let width = name.len() - name_prefix.len();
    let first_number: u32 = name[name_prefix.len()..].parse().map_err(|_| {
        format!("`count` requires a name that ends in a number; write name = \"{name_prefix}1\"")
    })?;
    if count == 0 {
        return Err("a range needs at least one node; increase `count` or remove the entry".into());
    }
    if entry.ssh.host.is_some() && count > 1 {
        return Err(
            "the nodes of a range cannot share one ssh.host; remove it, or list them one by one".into()
        );
    }
    (0..count)
        .map(|offset| {
            let address = Ipv4Addr::from_bits(entry.address.0.to_bits().saturating_add(offset));
            Ok(NodeEntry {
                name: format!("{name_prefix}{:0width$}", u64::from(first_number) + u64::from(offset))
                    .parse()?,
                address: address.to_string().parse::<Address>()?,
                address6: entry
                    .address6
                    .map(|address| address.to_bits().saturating_add(offset.into()).into()),
                ..entry.clone()
            })
        })
        .collect()
}

pub(super) fn resolve_cluster(document: &Document, files: BTreeMap<PathBuf, Arc<[u8]>>) -> Cluster {
    let network = &document.network;
    let default_subnet = |second_octet| Ipv4Net::new_assert(Ipv4Addr::new(10, second_octet, 0, 0), 16);
    let cluster_settings = Arc::new(merge_settings(&[document.settings()]));
    let plugin_addon_name = network
        .plugin
        .addon_name()
        .filter(|name| document.addons.iter().all(|entry| entry.name.as_str() != *name));
    let addons: Vec<_> = plugin_addon_name
        .and_then(|name| name.parse().ok())
        .map(AddonEntry::from_name)
        .into_iter()
        .chain(document.addons.clone())
        .collect();
    let mut artifacts = document.artifacts.clone();
    if addons.iter().any(|entry| entry.chart.is_some()) || network.plugin == Plugin::Cilium {
        artifacts.components.entry(HELM.name.into()).or_default();
    }
    let policies = network.policies.unwrap_or(match network.plugin {
        Plugin::Calico | Plugin::Cilium => Policies::Enforce,
        Plugin::Builtin if !network.accept_unenforced_policies => Policies::Reject,
        Plugin::Builtin | Plugin::None => Policies::Ignore,
    });
    let mut cluster = Cluster {
        addons,
        kustomizations: BTreeMap::new(),
        roles_dir: document.cluster.roles_dir.clone().unwrap_or_default(),
        name: document.cluster.name.clone(),
        kubernetes: document.cluster.kubernetes,
        certificate_lifetime: document.cluster.certificate_lifetime.unwrap_or(Lifetime::days(3 * 365)).0,
        api: document.api.clone(),
        pki: document.pki.clone(),
        dns: document.dns.clone(),
        monitoring: document.monitoring.clone(),
        ingress: document.ingress.clone(),
        network: Network {
            plugin: network.plugin,
            routing: network.routing,
            pods: network.pods.map_or(default_subnet(244), |subnet| subnet.0),
            services: network.services.map_or(default_subnet(96), |subnet| subnet.0),
            pods6: network.pods.and_then(|subnets| subnets.1),
            services6: network.services.and_then(|subnets| subnets.1),
            replace_kube_proxy: network.replace_kube_proxy,
            node_prefix: network.node_prefix.unwrap_or(24),
            mtu: network.mtu,
            node_ports: network.node_ports.unwrap_or(PortRange { first: 30000, last: 32767 }),
            dns_domain: network.dns_domain.as_ref().map_or("cluster.local".into(), ToString::to_string),
            policies,
            open_firewall: network.open_firewall,
        },
        artifacts,
        registries: document.registries.clone(),
        proxy: document.proxy.clone(),
        rollout: document.rollout.clone(),
        backup: document.backup.clone(),
        adoption: document.adoption.clone(),
        nodes: document
            .nodes
            .iter()
            .map(|entry| (entry.name.clone(), resolve_node(document, entry, &cluster_settings)))
            .collect(),
        files,
    };
    if cluster.network.installs_policy_engine() {
        cluster.artifacts.components.entry(POLICY_ENGINE.name.into()).or_default();
    }
    cluster
}

/// Merges the cluster's, groups' and node's layers. A node with no overrides shares `cluster_settings`.
fn resolve_node(document: &Document, entry: &NodeEntry, cluster_settings: &Arc<[Settings; 7]>) -> Node {
    let groups: Vec<_> = entry.groups.iter().filter_map(|name| document.groups.get(name)).collect();
    let mut layers: Vec<_> = groups.iter().map(|group| group.settings()).chain([entry.settings()]).collect();
    let has_overrides = layers.iter().flatten().any(|settings| **settings != Settings::default());
    layers.insert(0, document.settings());
    let taints = groups.iter().flat_map(|group| &group.taints).chain(&entry.taints);
    Node {
        name: entry.name.clone(),
        address: entry.address.0,
        address6: entry.address6.filter(|_| document.network.pods.is_some_and(|pods| pods.1.is_some())),
        roles: entry
            .roles
            .iter()
            .filter_map(|role| if let RoleName::Builtin(role) = role { Some(*role) } else { None })
            .collect(),
        custom_roles: entry
            .roles
            .iter()
            .filter(|role| matches!(role, RoleName::Custom(_)))
            .map(ToString::to_string)
            .collect(),
        groups: entry.groups.clone(),
        maintenance: entry.maintenance || groups.iter().any(|group| group.maintenance),
        ssh: groups.iter().map(|group| &group.ssh).chain([&entry.ssh]).fold(document.ssh.clone(), merge_ssh),
        labels: groups.iter().flat_map(|group| group.labels.clone()).chain(entry.labels.clone()).collect(),
        annotations: (groups.iter().flat_map(|group| group.annotations.clone()))
            .chain(entry.annotations.clone())
            .collect(),
        taints: (taints.map(|taint| ((&taint.key, taint.effect), taint.clone())).collect::<BTreeMap<_, _>>())
            .into_values()
            .collect(),
        settings: if has_overrides { Arc::new(merge_settings(&layers)) } else { cluster_settings.clone() },
    }
}

fn merge_ssh(base: Ssh, overrides: &Ssh) -> Ssh {
    let overrides = overrides.clone();
    Ssh {
        host: overrides.host.or(base.host),
        port: overrides.port.or(base.port),
        user: overrides.user.or(base.user),
        key: overrides.key.or(base.key),
        passphrase: overrides.passphrase.or(base.passphrase),
        password: overrides.password.or(base.password),
        sudo_password: overrides.sudo_password.or(base.sudo_password),
        jump: overrides.jump.or(base.jump),
        known_hosts: overrides.known_hosts.or(base.known_hosts),
        config: overrides.config.or(base.config),
    }
}

fn merge_settings(layers: &[[&Settings; 7]]) -> [Settings; 7] {
    std::array::from_fn(|component_index| {
        let mut merged = Settings::default();
        for layer in layers.iter().map(|layer| layer[component_index]) {
            merged.args.extend(
                layer.args.iter().map(|(name, flag)| (normalize_flag_name(name).into(), flag.clone())),
            );
            merged.env.extend(layer.env.clone());
            merged.files.extend(layer.files.clone());
            merge_tables(&mut merged.config, &layer.config);
            merged.data_dir = layer.data_dir.clone().or(merged.data_dir);
        }
        merged
    })
}

/// Strips whitespace and leading dashes, so that `--v` and `v` are the same flag.
pub fn normalize_flag_name(raw_name: &str) -> &str {
    raw_name.trim().trim_start_matches('-')
}

/// Merges `overrides` into `base`: tables are merged recursively, and any other value is replaced.
pub fn merge_tables(base: &mut Map<String, Value>, overrides: &Map<String, Value>) {
    for (key, value) in overrides {
        match (base.get_mut(key), value) {
            (Some(Value::Object(base)), Value::Object(overrides)) => merge_tables(base, overrides),
            _ => drop(base.insert(key.clone(), value.clone())),
        }
    }
}
