//! Assigns pod subnets. A node keeps its observed subnet, and a new node gets the lowest free subnet.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;

use crate::{
    inventory::Cluster,
    k8s::node::NodeView,
    model::{Error, ErrorKind, NodeName, Result},
    preflight::PreflightReport,
    role::{PEERS_PATH, Peer},
    state::Facts,
};

/// Returns the addresses and pod subnet of every node that has or gets a subnet, listed in the inventory or
/// not.
pub(super) fn assign_subnets(
    cluster: &Cluster,
    facts: &Facts,
    preflight: &PreflightReport,
) -> Result<BTreeMap<NodeName, Peer>> {
    let mut peers = read_peer_files(facts);
    let knows_all_subnets = facts.api.is_some() || !peers.is_empty() || !facts.is_bootstrapped();
    merge_observed_peers(&mut peers, cluster, facts);
    if !knows_all_subnets {
        check_allocation_is_safe(&peers, cluster, facts, preflight)?;
    }
    allocate_subnets(&mut peers, cluster, facts, preflight)?;
    // A peers file or a restored snapshot may still list a node whose subnet was since assigned to another
    // node.
    let listed_subnets: BTreeSet<_> = peers
        .iter()
        .filter(|(name, _)| cluster.nodes.contains_key(*name))
        .map(|(_, peer)| peer.subnet)
        .collect();
    peers.retain(|name, peer| cluster.nodes.contains_key(name) || !listed_subnets.contains(&peer.subnet));
    check_subnets_are_unique(&peers)?;
    Ok(peers)
}

/// Overrides `peers` with the node records, and then with the Node objects, which take precedence.
fn merge_observed_peers(peers: &mut BTreeMap<NodeName, Peer>, cluster: &Cluster, facts: &Facts) {
    if let Some(api) = &facts.api {
        peers.retain(|name, _| cluster.nodes.contains_key(name) || api.nodes.contains_key(name));
    }
    for registration in
        facts.reachable_machines().filter_map(|(_, machine)| Some(&machine.record.as_ref()?.registration))
    {
        let address6 = cluster.nodes.get(&registration.name).and_then(|node| node.address6);
        peers.extend(registration.subnet.map(|subnet| {
            (registration.name.clone(), Peer { address: registration.address, address6, subnet })
        }));
    }
    for (name, live) in facts.api.iter().flat_map(|api| &api.nodes) {
        let Some(subnet) = live.pod_cidr() else { continue };
        let address = peers.get(name).map(|peer| peer.address).or(live.internal_address());
        let address6 = peers.get(name).and_then(|peer| peer.address6);
        peers.extend(address.map(|address| (name.clone(), Peer { address, address6, subnet })));
    }
}

/// Fails if a node needs a new subnet while an unreachable node may hold any subnet.
fn check_allocation_is_safe(
    peers: &BTreeMap<NodeName, Peer>,
    cluster: &Cluster,
    facts: &Facts,
    preflight: &PreflightReport,
) -> Result<()> {
    let pod_nodes = || cluster.nodes.values().filter(|node| node.runs_pods()).map(|node| &node.name);
    let unreachable = pod_nodes().find(|name| facts.machine(name).is_none());
    let unassigned =
        pod_nodes().find(|name| preflight.usable_nodes.contains_key(*name) && !peers.contains_key(*name));
    let (Some(unreachable), Some(unassigned)) = (unreachable, unassigned) else { return Ok(()) };
    let reason = format!(
        "{unassigned} cannot get a pod subnet, because {unreachable} is unreachable and its subnet is unknown"
    );
    let fix = format!(
        "make {unreachable} reachable, or first run `kprov deploy` without {unassigned} in the inventory"
    );
    Err(Error::new(reason, fix).with_kind(ErrorKind::StateUnknown))
}

/// Updates the addresses of each usable node that runs pods, and allocates a subnet if the node has none.
fn allocate_subnets(
    peers: &mut BTreeMap<NodeName, Peer>,
    cluster: &Cluster,
    facts: &Facts,
    preflight: &PreflightReport,
) -> Result<()> {
    let live_subnets = facts.api.iter().flat_map(|api| api.nodes.values()).filter_map(NodeView::pod_cidr);
    let used: BTreeSet<_> = live_subnets.chain(peers.values().map(|peer| peer.subnet)).collect();
    let network = &cluster.network;
    let mut free = network
        .pods
        .subnets(network.node_prefix)
        .into_iter()
        .flatten()
        .filter(|subnet| !used.contains(subnet));
    for node in cluster
        .nodes
        .values()
        .filter(|node| node.runs_pods() && preflight.usable_nodes.contains_key(&node.name))
    {
        let subnet =
            peers.get(&node.name).map(|peer| peer.subnet).or_else(|| free.next()).ok_or_else(|| {
                Error::new(
                    format!("{} has no free subnet left for {}", network.pods, node.name),
                    "run `kprov remove` on a node that is no longer in the inventory, to free its subnet",
                )
            })?;
        peers.insert(node.name.clone(), Peer { address: node.address, address6: node.address6, subnet });
    }
    Ok(())
}

fn check_subnets_are_unique(peers: &BTreeMap<NodeName, Peer>) -> Result<()> {
    let mut owners = BTreeMap::new();
    for (name, peer) in peers {
        if let Some(other) = owners.insert(peer.subnet, name) {
            let reason = format!("{other} and {name} both claim the pod subnet {}", peer.subnet);
            return Err(Error::new(
                reason,
                "run `kprov remove` on the node that was unreachable while the other joined, then `kprov deploy`",
            ));
        }
    }
    Ok(())
}

/// Parses the peers files of the reachable machines and of the backup being restored.
fn read_peer_files(facts: &Facts) -> BTreeMap<NodeName, Peer> {
    let peer_files: BTreeSet<_> =
        facts.reachable_machines().filter_map(|(_, machine)| machine.file_contents.get(PEERS_PATH)).collect();
    let peer_files = peer_files.into_iter().chain(facts.restored_backup.as_ref().map(|backup| &backup.peers));
    peer_files.flat_map(|peer_file| peer_file.lines()).filter_map(parse_peer).collect()
}

/// Returns the pod subnet of node `name` from its Node object or, failing that, from the peers files.
pub(super) fn find_assigned_subnet(name: &NodeName, facts: &Facts) -> Option<Ipv4Net> {
    facts
        .live_node(name)
        .and_then(NodeView::pod_cidr)
        .or_else(|| Some(read_peer_files(facts).get(name)?.subnet))
}

/// Parses `NAME ADDRESS SUBNET [ADDRESS6]`.
fn parse_peer(line: &str) -> Option<(NodeName, Peer)> {
    let mut words = line.split(' ');
    Some((
        words.next()?.parse().ok()?,
        Peer {
            address: words.next()?.parse().ok()?,
            subnet: words.next()?.parse().ok()?,
            address6: words.next().and_then(|word| word.parse().ok()),
        },
    ))
}
