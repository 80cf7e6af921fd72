//! Chooses the upstream name servers of each node's pods, which cannot reach the node's loopback.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    inventory::Cluster,
    model::{Digest, NodeName},
    preflight::PreflightReport,
    state::{
        Facts, RELAY_ADDRESS, create_generated_resolver, find_node_resolver, list_reachable_servers,
        resolver::{HOST_FILE, PodResolver, RESOLVED_FILE},
    },
};

/// The annotation of CoreDNS's pods that holds [`Resolvers::revision`].
const REVISION_ANNOTATION: &str = "kprov/resolvers";

/// The resolver configuration of each node's pods.
pub(super) struct Resolvers {
    by_node: BTreeMap<NodeName, PodResolver>,
    /// Whether CoreDNS has an upstream server to forward queries to.
    pub has_upstream: bool,
    /// A digest of the generated and configured resolvers. A pod copies its resolver file only when it starts, so
    /// a new revision restarts CoreDNS.
    pub revision: Option<String>,
}

impl Resolvers {
    /// `covers_all_nodes` is whether every node with pods is usable. If false, CoreDNS keeps its live revision.
    pub fn choose(
        cluster: &Cluster,
        facts: &Facts,
        preflight: &PreflightReport,
        covers_all_nodes: bool,
    ) -> Self {
        let nodes =
            preflight.usable_nodes.keys().map(|name| &cluster.nodes[name]).filter(|node| node.runs_pods());
        let systems: Vec<_> =
            nodes.filter_map(|node| Some((node, &facts.machine(&node.name)?.system))).collect();
        let mut by_node: BTreeMap<_, _> = (systems.iter())
            .filter_map(|(node, system)| {
                Some((node.name.clone(), find_node_resolver(cluster, node, system)?))
            })
            .collect();
        let has_upstream = !by_node.is_empty();
        if has_upstream {
            // CoreDNS may run on any node, and exits if the node's file lists no server or a loopback one.
            let mut server_lists =
                systems.iter().map(|(_, system)| list_reachable_servers(cluster, system.resolvers.values()));
            let fallback_servers =
                server_lists.find(|servers| !servers.is_empty()).unwrap_or(vec![RELAY_ADDRESS.into()]);
            for (node, system) in &systems {
                by_node
                    .entry(node.name.clone())
                    .or_insert_with(|| create_generated_resolver(fallback_servers.clone(), system));
            }
        }
        let custom_resolvers: BTreeSet<_> = by_node
            .values()
            .filter(|resolver| ![HOST_FILE, RESOLVED_FILE].contains(&resolver.file.as_str()))
            .collect();
        let revision = match facts.find_live_object("Deployment", "coredns").filter(|_| !covers_all_nodes) {
            Some(live) => live["spec"]["template"]["metadata"]["annotations"][REVISION_ANNOTATION]
                .as_str()
                .map(Into::into),
            None => (!custom_resolvers.is_empty())
                .then(|| Digest::compute(serde_json::json!(custom_resolvers).to_string()).to_short_hex()),
        };
        Self { by_node, has_upstream, revision }
    }

    pub fn get(&self, node: &NodeName) -> PodResolver {
        self.by_node.get(node).cloned().unwrap_or_else(|| PodResolver::from_file(HOST_FILE))
    }
}
