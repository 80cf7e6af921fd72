//! Lists the rows of a run's result table: one for each role on each node, and one for each cluster-wide item.

use crate::{
    inventory::Cluster,
    model::{Role, RowKey},
};

/// The row of a node that the inventory no longer lists.
pub const UNLISTED_ROW: &str = "unlisted";

/// Returns the rows of a run's results in order: each role of each node, then `cluster_rows`.
pub fn list_rows<'a>(cluster: &Cluster, cluster_rows: impl IntoIterator<Item = &'a str>) -> Vec<RowKey> {
    let builtin_role_rows = Role::ALL
        .into_iter()
        .flat_map(|role| cluster.nodes_with_role(role).map(move |node| RowKey::for_node(role, &node.name)));
    let custom_role_rows = cluster.custom_roles().into_iter().flat_map(|role| {
        cluster
            .nodes
            .values()
            .filter(move |node| node.custom_roles.contains(role))
            .map(move |node| RowKey::for_node(role, &node.name))
    });
    builtin_role_rows
        .chain(custom_role_rows)
        .chain(cluster_rows.into_iter().map(RowKey::for_cluster))
        .collect()
}

pub fn list_deploy_rows(cluster: &Cluster) -> Vec<RowKey> {
    let builtin_sets = ["access", "network"]
        .into_iter()
        .chain(cluster.dns.external_address.is_none().then_some("dns"))
        .chain(cluster.nodes_with_role(Role::Ingress).next().map(|_| "ingress"));
    list_rows(
        cluster,
        builtin_sets.chain(cluster.addons.iter().map(|addon| addon.name.as_str())).chain(["check"]),
    )
}
