//! Validation across keys: unique nodes, required roles, subnet sizes and overlaps, and download sources.

use std::collections::HashMap;

use super::{
    Document, MAX_NODE_PREFIX, Plugin, Policies, Routing,
    cluster::{Cluster, Network},
    problem::{ProblemCollector, SourceLocation},
    registries::check_registries,
    values::{RoleName, check_label_key, check_label_value, check_url},
};
use crate::model::{COMPONENTS, Component, Endpoint, HostName, Role, Version, find_closest_match};

/// The supported minor versions of Kubernetes 1.x.
pub const SUPPORTED_MINORS: std::ops::RangeInclusive<u32> = 33..=38;

/// Formats the error for an unknown `name`. The fix is the closest of `candidates`, or else `fallback_fix`.
pub(super) fn format_unknown_name(kind: &str, name: &str, candidates: &[&str], fallback_fix: &str) -> String {
    match find_closest_match(name, candidates.iter().copied()) {
        Some(suggestion) => format!("there is no {kind} {name:?}; did you mean \"{suggestion}\"?"),
        None => format!("there is no {kind} {name:?}; {fallback_fix}"),
    }
}

/// Checks that node names and addresses are unique, and validates groups, labels, annotations and `ssh.host`.
pub(super) fn check_nodes(
    document: &Document,
    node_locations: &[SourceLocation],
    problems: &mut ProblemCollector,
) {
    let groups: Vec<_> = document.groups.keys().map(String::as_str).collect();
    let (mut names, mut addresses) = (HashMap::new(), HashMap::new());
    for (entry, location) in document.nodes.iter().zip(node_locations) {
        if names.insert(&entry.name, ()).is_some() {
            problems.add_error(
                &location.join("name"),
                format!("two nodes are named {}; give each its own name", entry.name),
            );
        }
        if let Some(other) = addresses.insert(entry.address.0, &entry.name) {
            let message = format!(
                "{other} has the address {} too; list each machine once, with all its roles",
                entry.address
            );
            problems.add_error(&location.join("address"), message);
        }
        for (index, group) in
            entry.groups.iter().enumerate().filter(|(_, name)| !document.groups.contains_key(*name))
        {
            problems.add_error(
                &location.join("groups").join(index),
                format_unknown_name("group", group, &groups, "define it under [groups]"),
            );
        }
    }
    let group_metadata = document.groups.iter().map(|(name, group)| {
        (SourceLocation::from_key_path("groups").join(name), &group.labels, &group.annotations)
    });
    let node_metadata = document
        .nodes
        .iter()
        .zip(node_locations)
        .map(|(entry, location)| (location.clone(), &entry.labels, &entry.annotations));
    for (location, labels, annotations) in group_metadata.chain(node_metadata) {
        for (key, value) in labels {
            problems.check(
                &location.join("labels").join(key),
                check_label_key(key).and(check_label_value(value)),
            );
        }
        for key in annotations.keys() {
            problems.check(&location.join("annotations").join(key), check_label_key(key));
        }
    }
    if document.ssh.host.is_some() && document.nodes.len() > 1 {
        problems.add_error(
            &SourceLocation::from_key_path("ssh.host"),
            "every node would log in to this one machine; set ssh.host on each node",
        );
    }
}

/// Requires a role on each node, and an etcd and a master node. Warns of an even member count or no worker.
pub(super) fn check_roles(
    document: &Document,
    cluster: &Cluster,
    node_locations: &[SourceLocation],
    problems: &mut ProblemCollector,
) {
    for (_, location) in document.nodes.iter().zip(node_locations).filter(|(entry, _)| entry.roles.is_empty())
    {
        problems.add_error(
            &location.join("roles"),
            "this node has no role; list any of \"etcd\", \"master\", \"worker\", \"ingress\"",
        );
    }
    let locate_last_node_with = |role| {
        let index = document.nodes.iter().rposition(|entry| entry.roles.contains(&RoleName::Builtin(role)));
        node_locations
            .get(index.unwrap_or(0))
            .map_or(SourceLocation::from_key_path("nodes"), |location| location.join("roles"))
    };
    for role in [Role::Etcd, Role::Master] {
        if cluster.nodes_with_role(role).next().is_none() {
            let message = format!(
                "no node has the role \"{role}\"; give it to one node, or to three to survive a failure"
            );
            problems.add_error(&locate_last_node_with(Role::Master), message);
        }
    }
    let mut member_names = std::collections::HashSet::new();
    for node in cluster.nodes_with_role(Role::Etcd) {
        let name = node.etcd_member_name();
        if name.is_empty() || name.contains([',', '=', ' ']) || !member_names.insert(name) {
            let message = format!(
                "the etcd member name of {} is not unique, or is not one word; set etcd.args.name on each node, or on none",
                node.name
            );
            problems.add_error(&locate_last_node_with(Role::Etcd), message);
        }
    }
    let member_count = cluster.nodes_with_role(Role::Etcd).count();
    if member_count > 0 && member_count.is_multiple_of(2) {
        let message = format!(
            "{member_count} etcd members tolerate no more failures than {}; use an odd number",
            member_count - 1
        );
        problems.add_warning(&locate_last_node_with(Role::Etcd), message);
    }
    if cluster.nodes_with_role(Role::Worker).next().is_none() {
        let message =
            "no node has the role \"worker\", so your pods have nowhere to run; give it to at least one node";
        problems.add_warning(&locate_last_node_with(Role::Master), message);
    }
}

pub(super) fn check_network(
    document: &Document,
    cluster: &Cluster,
    node_locations: &[SourceLocation],
    problems: &mut ProblemCollector,
) {
    check_ipv4_subnets(document, cluster, problems);
    check_plugin_options(&cluster.network, problems);
    check_policies(document, problems);
    check_dual_stack(document, cluster, node_locations, problems);
    check_service_options(document, &cluster.network, problems);
    check_address_overlap(document, cluster, node_locations, problems);
}

fn check_ipv4_subnets(document: &Document, cluster: &Cluster, problems: &mut ProblemCollector) {
    let network = &cluster.network;
    let (pods, services, prefix) = (network.pods, network.services, network.node_prefix);
    if pods.contains(&services) || services.contains(&pods) {
        let location = if document.network.pods.is_some() { "network.pods" } else { "network.services" };
        problems.add_error(
            &SourceLocation::from_key_path(location),
            format!("pods ({pods}) and services ({services}) overlap; give them separate subnets"),
        );
    }
    if !(12..=MAX_NODE_PREFIX).contains(&services.prefix_len()) {
        problems.add_error(
            &SourceLocation::from_key_path("network.services"),
            "this subnet is too large or too small; use a prefix from /12 to /28",
        );
    }
    let node_count = cluster.nodes.values().filter(|node| node.runs_pods()).count();
    let location = SourceLocation::from_key_path(if document.network.node_prefix.is_some() {
        "network.node_prefix"
    } else {
        "network.pods"
    });
    if !(pods.prefix_len()..=28).contains(&prefix) {
        problems.add_error(&location, format!("a node subnet of /{prefix} is not valid for {pods}; set `network.node_prefix` between the prefix length of `network.pods` and {MAX_NODE_PREFIX}"));
    } else if let subnet_count = 1_usize << (prefix - pods.prefix_len())
        && subnet_count < node_count
    {
        problems.add_error(&location, format!("{pods} holds {subnet_count} subnets of /{prefix}, and {node_count} nodes need one; widen network.pods or raise network.node_prefix"));
    }
}

fn check_plugin_options(network: &Network, problems: &mut ProblemCollector) {
    if network.mtu.is_some_and(|mtu| mtu < network.min_mtu()) {
        problems.add_error(
            &SourceLocation::from_key_path("network.mtu"),
            format!("this MTU is too small; use {} or more", network.min_mtu()),
        );
    }
    if network.routing == Routing::Ipip && (network.plugin != Plugin::Calico || network.pods6.is_some()) {
        problems.add_error(
            &SourceLocation::from_key_path("network.routing"),
            "only Calico has ipip, and only for IPv4; use vxlan or direct",
        );
    }
    if network.replace_kube_proxy && ![Plugin::Cilium, Plugin::None].contains(&network.plugin) {
        problems.add_error(
            &SourceLocation::from_key_path("network.replace_kube_proxy"),
            "only Cilium or your own pod network can replace kube-proxy; remove this key",
        );
    }
}

fn check_policies(document: &Document, problems: &mut ProblemCollector) {
    let network = &document.network;
    let Some(policies) = network.policies else { return };
    let message = if network.accept_unenforced_policies && policies != Policies::Ignore {
        "`accept_unenforced_policies = true` means `policies = \"ignore\"`; remove that key"
    } else if network.plugin.addon_name().is_some() && policies != Policies::Enforce {
        "this pod network always enforces NetworkPolicy; remove this key"
    } else {
        return;
    };
    problems.add_error(&SourceLocation::from_key_path("network.policies"), message);
}

fn check_service_options(document: &Document, network: &Network, problems: &mut ProblemCollector) {
    let reserved_ports = [22, 2379, 2380, Endpoint::API_PORT, 10250];
    if let Some(port) =
        reserved_ports.iter().find(|port| (network.node_ports.first..=network.node_ports.last).contains(port))
    {
        problems.add_error(
            &SourceLocation::from_key_path("network.node_ports"),
            format!(
                "the NodePort range includes port {port}, which the nodes use; start the range above 10250"
            ),
        );
    }
    if matches!(document.network.dns_domain, Some(HostName::Ip(_))) {
        problems.add_error(
            &SourceLocation::from_key_path("network.dns_domain"),
            "an address cannot be a DNS domain; write a name like \"cluster.local\"",
        );
    }
}

/// Rejects a node address or VIP that is inside the pod or Service subnet.
fn check_address_overlap(
    document: &Document,
    cluster: &Cluster,
    node_locations: &[SourceLocation],
    problems: &mut ProblemCollector,
) {
    let Network { pods, services, .. } = cluster.network;
    let node_addresses = document
        .nodes
        .iter()
        .zip(node_locations)
        .map(|(entry, location)| (entry.address.0, location.join("address")));
    for (address, location) in node_addresses
        .chain(cluster.list_vips().map(|vip| (vip.address, SourceLocation::from_key_path(vip.key_path))))
    {
        for (key, subnet) in
            [("pods", pods), ("services", services)].iter().filter(|(_, net)| net.contains(&address))
        {
            problems.add_error(&location, format!("{address} is inside the {key} subnet {subnet}; set network.{key} to a range that you do not use"));
        }
    }
}

fn check_dual_stack(
    document: &Document,
    cluster: &Cluster,
    node_locations: &[SourceLocation],
    problems: &mut ProblemCollector,
) {
    let network = &cluster.network;
    let (pods, services) = match (network.pods6, network.services6) {
        (None, None) => return,
        (Some(pods), Some(services)) => (pods, services),
        (pods, _) => {
            return problems.add_error(
                &SourceLocation::from_key_path(if pods.is_some() {
                    "network.pods"
                } else {
                    "network.services"
                }),
                "only one of pods and services has IPv6; give both a list of two subnets",
            );
        }
    };
    if pods.contains(&services) || services.contains(&pods) || network.node_prefix6() > 116 {
        problems.add_error(
            &SourceLocation::from_key_path("network.pods"),
            format!("{pods} is too small, or overlaps {services}; use a separate /56 in `network.pods`"),
        );
    }
    if !(108..=124).contains(&services.prefix_len()) {
        problems.add_error(
            &SourceLocation::from_key_path("network.services"),
            "this IPv6 subnet is too large or too small; use a /112",
        );
    }
    let mut seen = std::collections::HashSet::new();
    for (entry, location) in document
        .nodes
        .iter()
        .zip(node_locations)
        .filter(|(entry, _)| cluster.nodes.get(&entry.name).is_some_and(|node| node.runs_pods()))
    {
        if entry.address6.is_none_or(|address| {
            !seen.insert(address) || pods.contains(&address) || services.contains(&address)
        }) {
            problems.add_error(&location.join("address6"), "in a dual-stack cluster each node needs a unique IPv6 address outside the pod and Service subnets; set `address6` to the machine's IPv6 address");
        }
    }
}

/// Validates the keys that select what is downloaded, and from where.
pub(super) fn check_sources(cluster: &Cluster, problems: &mut ProblemCollector) {
    check_kubernetes_version(cluster.kubernetes, problems);
    check_artifacts(cluster, problems);
    check_registries(&cluster.registries, problems);
    check_proxy(cluster, problems);
}

fn check_kubernetes_version(version: Version, problems: &mut ProblemCollector) {
    if version.major != 1 || !SUPPORTED_MINORS.contains(&version.minor) {
        let (oldest, newest) = SUPPORTED_MINORS.into_inner();
        problems.add_error(
            &SourceLocation::from_key_path("cluster.kubernetes"),
            format!(
                "this version of kprov does not support Kubernetes {version}; use a release from 1.{oldest} to 1.{newest}"
            ),
        );
    }
}

fn check_artifacts(cluster: &Cluster, problems: &mut ProblemCollector) {
    let components: Vec<_> = COMPONENTS.iter().map(|component| component.name).collect();
    for name in cluster.artifacts.components.keys().filter(|name| Component::from_name(name).is_none()) {
        let message = format_unknown_name(
            "component",
            name,
            &components,
            &format!("use one of {}", components.join(", ")),
        );
        problems.add_error(&SourceLocation::from_key_path("artifacts.components").join(name), message);
    }
    if cluster
        .artifacts
        .components
        .get("cni")
        .and_then(|source| source.version)
        .is_some_and(|version| version < Version::new(1, 9, 0))
    {
        problems.add_error(&SourceLocation::from_key_path("artifacts.components.cni"), "before 1.9.0, host ports also capture the pods' own traffic to ports 80 and 443; use a newer version");
    }
    for (from, to) in &cluster.artifacts.mirrors {
        problems.check(
            &SourceLocation::from_key_path("artifacts.mirrors").join(from),
            check_url(from).and(check_url(to)),
        );
    }
}

fn check_proxy(cluster: &Cluster, problems: &mut ProblemCollector) {
    for (key, url) in [("http", &cluster.proxy.http), ("https", &cluster.proxy.https)] {
        problems.check(
            &SourceLocation::from_key_path("proxy").join(key),
            url.as_deref().map_or(Ok(()), check_url),
        );
    }
    for (index, entry) in cluster.proxy.no_proxy.iter().enumerate() {
        if !entry.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:/*".contains(c)) {
            problems.add_error(
                &SourceLocation::from_key_path("proxy.no_proxy").join(index),
                format!("{entry:?} is not a host, domain or subnet; give one in each entry"),
            );
        }
    }
}
