//! Resolves the names of nodes, roles and groups that a command is given.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    inventory::Cluster,
    model::{Error, NodeName, Result, find_closest_match},
};

/// Resolves `targets`, each the exact name of a node, role or group, to node names.
pub fn select_nodes(cluster: &Cluster, targets: &[String]) -> Result<BTreeSet<NodeName>> {
    let mut nodes_by_selector: BTreeMap<&str, Vec<&NodeName>> = BTreeMap::new();
    for node in cluster.nodes.values() {
        let selectors = node
            .roles
            .iter()
            .map(|role| role.as_str())
            .chain(node.custom_roles.iter().chain(&node.groups).map(String::as_str));
        selectors
            .chain([node.name.as_str()])
            .for_each(|selector| nodes_by_selector.entry(selector).or_default().push(&node.name));
    }
    let mut selected = BTreeSet::new();
    for target in targets {
        let nodes = nodes_by_selector.get(target.as_str()).ok_or_else(|| {
            let fix = find_closest_match(target, nodes_by_selector.keys().copied())
                .map_or("use a node, role or group name from the inventory".into(), |suggestion| {
                    format!("did you mean {suggestion}?")
                });
            Error::new(format!("no node, role or group is named {target:?}"), fix)
        })?;
        selected.extend(nodes.iter().copied().cloned());
    }
    Ok(selected)
}
