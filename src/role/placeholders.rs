//! Renders roles with placeholder artifacts and facts, for the results that depend on neither.

use std::{collections::BTreeMap, net::Ipv4Addr};

use super::{
    context::{ClusterRenderContext, ControlPlane, NodeRenderContext, Peer},
    names::{BACKUP_SETTINGS_PATH, BALANCER_PATH, PEERS_PATH},
    renderer::{DeclaredPart, Renderer},
};
use crate::{
    inventory::{Cluster, Node},
    model::{Arch, Artifact, Component, Digest, Result, Role},
    pki::RevocationList,
    resource::{
        TrackedMembership,
        adoption::{STATIC_PODS, get_manifest_path},
        record::REVOCATIONS_PATH,
    },
    state::{ProbeSpec, resolver::PodResolver},
};

/// Returns the paths, units and other names to probe on each node, in node name order.
pub fn build_probe_specs(cluster: &Cluster) -> Result<Vec<ProbeSpec>> {
    map_rendered_parts(cluster, &RevocationList::default(), cluster.nodes.values(), |node, parts| {
        let mut probe_spec = ProbeSpec::default();
        parts.iter().for_each(|declared| probe_spec.add_part(declared.role.clone(), &declared.part));
        if node.has_role(Role::Master) {
            let paths = [PEERS_PATH, BALANCER_PATH, BACKUP_SETTINGS_PATH, REVOCATIONS_PATH];
            probe_spec.read_files.extend(paths.map(String::from));
        }
        if node.is_master_or_etcd() {
            probe_spec.paths.extend(STATIC_PODS.map(|(part, _)| get_manifest_path(part)));
        }
        let vips = cluster.list_vips().filter(|vip| node.has_role(vip.role));
        probe_spec.read_files.extend(vips.map(|vip| vip.config_path.into()));
        probe_spec
    })
}

/// Returns each node with its parts. Their paths and policies are exact, and their contents are not.
pub fn render_placeholder_parts(cluster: &Cluster) -> Result<Vec<(&Node, Vec<DeclaredPart>)>> {
    map_rendered_parts(cluster, &RevocationList::default(), cluster.nodes.values(), |node, parts| {
        (node, parts)
    })
}

/// Returns each master with its parts that enforce `revocations`. A revocation therefore needs no download.
pub fn render_revocation_parts<'a>(
    cluster: &'a Cluster,
    revocations: &RevocationList,
) -> Result<Vec<(&'a Node, Vec<DeclaredPart>)>> {
    map_rendered_parts(cluster, revocations, cluster.nodes_with_role(Role::Master), |node, mut parts| {
        parts.retain(|declared| declared.part.policy.follows == Some(TrackedMembership::Revocations));
        (node, parts)
    })
}

/// Renders the parts of each of `nodes`, and passes them to `convert`.
fn map_rendered_parts<'a, T>(
    cluster: &Cluster,
    revocations: &RevocationList,
    nodes: impl Iterator<Item = &'a Node>,
    convert: impl Fn(&'a Node, Vec<DeclaredPart>) -> T,
) -> Result<Vec<T>> {
    let create_artifact = |component: &Component| Artifact {
        name: component.name.into(),
        arch: Arch::Amd64,
        version: Some(cluster.kubernetes),
        digest: Digest::compute(""),
        image: component.binaries.is_empty().then(String::new),
    };
    let create_peer = |node: &Node| {
        (
            node.name.clone(),
            Peer { address: node.address, address6: node.address6, subnet: cluster.network.pods },
        )
    };
    let cluster_context = ClusterRenderContext {
        release: &cluster.artifacts.required_components().map(create_artifact).collect(),
        secrets: &BTreeMap::new(),
        peers: &cluster.nodes.values().map(create_peer).collect(),
        control_plane: &ControlPlane::from_inventory(cluster),
        link_mtu: 1500,
        has_resolvers: true,
        resolver_revision: None,
        revocations,
    };
    // This resolver enables every optional pod DNS file, so that all of them are probed.
    let resolver = &PodResolver {
        servers: vec![Ipv4Addr::LOCALHOST.into()],
        local_cache: Some(Ipv4Addr::LOCALHOST),
        ..PodResolver::default()
    };
    let renderer = Renderer::new(cluster, &cluster_context)?;
    let node_context = NodeRenderContext {
        arch: Arch::Amd64,
        interface: "lo",
        resolver,
        is_adopted: false,
        keeps_containerd: false,
    };
    nodes.map(|node| Ok(convert(node, renderer.render_parts(node, node_context)?))).collect()
}
