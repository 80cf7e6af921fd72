//! Rebuilds a lost node record from the machine's installed parts and the cluster's state.

use super::subnets;
use crate::{
    inventory::{Cluster, Node},
    model::Role,
    pki::{Ca, KeyFile},
    resource::{
        Server,
        record::{NodeRecord, NodeRegistration},
    },
    state::{Facts, Machine},
};

/// Returns a record for each machine that has none, although kprov installed it as that node of `cluster`.
pub fn rebuild_node_records(cluster: &Cluster, facts: &Facts) -> Vec<NodeRecord> {
    cluster.nodes.values().filter_map(|node| rebuild_node_record(node, facts)).collect()
}

fn rebuild_node_record(node: &Node, facts: &Facts) -> Option<NodeRecord> {
    let machine =
        facts.machine(&node.name).filter(|machine| machine.record.is_none() && !machine.parts.is_empty())?;
    let identity = facts.identity().filter(|_| is_installed_as(node, machine, facts))?;
    let mut roles = node.roles.clone();
    for server in Server::ALL {
        if machine.get_component_version(server.component()).is_some() {
            roles.insert(server.role());
        } else {
            roles.remove(&server.role());
        }
    }
    // A server may be running although its first start was never recorded.
    roles.extend(
        Server::ALL
            .into_iter()
            .filter(|server| machine.is_unit_running(server.unit()) && node.has_role(server.role()))
            .map(Server::role),
    );
    if machine.identity.is_some() {
        roles.insert(Role::Master);
    }
    let registration = NodeRegistration {
        name: node.name.clone(),
        address: node.address,
        roles,
        subnet: subnets::find_assigned_subnet(&node.name, facts).filter(|_| node.runs_pods()),
        link_mtu: machine.system.find_interface_address(node.address)?.mtu,
        data_directories: NodeRegistration::list_data_directories(node),
    };
    Some(NodeRecord { cluster_id: identity.id.clone(), cluster: identity.name.clone(), registration })
}

/// Whether the machine trusts only this cluster's CAs, and its own certificates name this node and address.
fn is_installed_as(node: &Node, machine: &Machine, facts: &Facts) -> bool {
    let is_cluster_ca = |ca| {
        let installed_digest =
            machine.files.get(&KeyFile::TrustBundle(ca).path()).and_then(|file| file.digest);
        installed_digest
            .is_none_or(|digest| facts.keys.digests.get(&KeyFile::TrustBundle(ca)) == Some(&digest))
    };
    // The kubelet's and etcd's serving certificates have the node's name as both subject and DNS name.
    let mut serving_certificates = machine
        .list_certificates()
        .map(|(_, issued)| issued)
        .filter(|issued| issued.subject_alt_names.contains(&issued.user));
    Ca::ALL.into_iter().all(is_cluster_ca)
        && serving_certificates.all(|issued| {
            issued.user == node.name.as_str() && issued.subject_alt_names.contains(&node.address.to_string())
        })
}
