//! Finds the resolver configuration that a node's pods can use.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use super::{
    machine::System,
    resolver::{self, GENERATED_FILE, HOST_FILE, PodResolver, RESOLVED_FILE, ResolverFile},
};
use crate::inventory::{Cluster, Node, Plugin};

/// The address that `roles/node/network.sh` redirects to a node's local cache.
pub const RELAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 107, 53);

/// systemd-resolved answers only on the loopback interface, so nothing can be redirected to it.
pub(super) const RESOLVED_STUBS: [Ipv4Addr; 2] = [Ipv4Addr::new(127, 0, 0, 53), Ipv4Addr::new(127, 0, 0, 54)];

pub(super) fn is_local_address(server: &IpAddr) -> bool {
    server.is_loopback() || server.is_unspecified()
}

/// The servers of `files` that a pod can reach, up to the three that a resolver uses.
pub fn list_reachable_servers<'a>(
    cluster: &Cluster,
    files: impl IntoIterator<Item = &'a ResolverFile>,
) -> Vec<IpAddr> {
    let mut seen = BTreeSet::new();
    let is_reachable =
        |server: &IpAddr| !is_local_address(server) && (server.is_ipv4() || cluster.network.pods6.is_some());
    let servers = files.into_iter().flat_map(|file| file.servers.iter().copied());
    servers.filter(|server| is_reachable(server) && seen.insert(*server)).take(3).collect()
}

/// Returns a resolver whose [`GENERATED_FILE`] lists `servers`, with the host's search domains and options.
pub fn create_generated_resolver(servers: Vec<IpAddr>, system: &System) -> PodResolver {
    let settings = system.resolvers.get(HOST_FILE).map(|file| file.settings.clone()).unwrap_or_default();
    PodResolver { file: GENERATED_FILE.into(), servers, settings, local_cache: None }
}

/// Chooses a resolver from `node`'s own files. Returns `None` if they list no name server that pods can use.
pub fn find_node_resolver(cluster: &Cluster, node: &Node, system: &System) -> Option<PodResolver> {
    let is_usable = |path: &&str| {
        let file = system.resolvers.get(*path);
        file.is_some_and(|file| !file.servers.iter().any(is_local_address))
            && !list_reachable_servers(cluster, file).is_empty()
    };
    if let Some(path) = resolver::find_configured_file(node) {
        return is_usable(&path.as_str()).then(|| PodResolver::from_file(&path));
    }
    if let Some(path) = [HOST_FILE, RESOLVED_FILE].into_iter().find(is_usable) {
        return Some(PodResolver::from_file(path));
    }
    let reachable = list_reachable_servers(cluster, system.resolvers.values());
    if !reachable.is_empty() {
        return Some(create_generated_resolver(reachable, system));
    }
    let mut servers = system.resolvers.values().flat_map(|file| &file.servers);
    let local_cache = servers.find_map(|server| match server {
        IpAddr::V4(server) if server.is_loopback() && !RESOLVED_STUBS.contains(server) => Some(*server),
        _ => None,
    });
    (local_cache.is_some() && cluster.network.plugin == Plugin::Builtin)
        .then(|| PodResolver { local_cache, ..create_generated_resolver(vec![RELAY_ADDRESS.into()], system) })
}
