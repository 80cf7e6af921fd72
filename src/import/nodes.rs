//! Writes imported hosts as `[[nodes]]`, and moves the settings that they share to the cluster's tables.

use std::{collections::BTreeMap, net::Ipv4Addr};

use toml::{Table, Value};

use super::{
    draft::{InventoryDraft, set_table_value},
    values::sanitize_name,
};
use crate::model::Role;

#[derive(Default)]
pub struct ImportedNode {
    /// The source's name for the node, which need not be a valid node name.
    pub name: String,
    pub address: Option<Ipv4Addr>,
    /// The name or address to which the source connects.
    pub ssh_host: Option<String>,
    pub roles: Vec<Role>,
    /// Comments, each with the key that it precedes.
    pub comments: Vec<(&'static str, String)>,
    /// The other settings, by key path.
    settings: BTreeMap<Vec<String>, Value>,
}

impl ImportedNode {
    pub fn new(name: impl Into<String>, roles: Vec<Role>) -> Self {
        Self { name: name.into(), roles, ..Self::default() }
    }

    pub fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        self.settings.insert(path.iter().map(|&key| key.into()).collect(), value.into());
    }

    /// The approximate size of the settings as TOML.
    pub fn count_setting_bytes(&self) -> usize {
        self.settings.iter().map(|(path, value)| path.concat().len() + value.to_string().len()).sum()
    }

    pub fn has_kubelet(&self) -> bool {
        self.roles != [Role::Etcd]
    }
}

fn borrow_path(path: &[String]) -> Vec<&str> {
    path.iter().map(String::as_str).collect()
}

/// Moves the most common value of each setting under `table` to the cluster, if all of `nodes` have that setting.
fn move_shared_settings(draft: &mut InventoryDraft, table: &str, mut nodes: Vec<&mut ImportedNode>) {
    let Some(first_node) = nodes.first() else { return };
    let paths: Vec<_> = first_node.settings.keys().filter(|path| path[0] == table).cloned().collect();
    for path in paths {
        let values: Option<Vec<_>> = nodes.iter().map(|node| node.settings.get(&path)).collect();
        let mut value_counts = BTreeMap::new();
        for value in values.into_iter().flatten() {
            value_counts.entry(value.to_string()).or_insert((0, value)).0 += 1;
        }
        let most_common = value_counts.into_values().max_by_key(|(count, _)| *count);
        let Some((_, value)) = most_common.filter(|(count, _)| *count > 1 || nodes.len() == 1) else {
            continue;
        };
        let value = value.clone();
        // A node's table is merged into the cluster's, so it could not remove an entry of a shared one.
        if value.is_table() && nodes.iter().any(|node| node.settings[&path] != value) {
            continue;
        }
        for node in nodes.iter_mut().filter(|node| node.settings[&path] == value) {
            node.settings.remove(&path);
        }
        draft.set(&borrow_path(&path), value);
    }
}

pub fn add_nodes(draft: &mut InventoryDraft, mut nodes: Vec<ImportedNode>) {
    let is_relative_path = |(path, value): (&Vec<String>, &Value)| {
        matches!(borrow_path(path)[..], ["ssh", "key" | "config" | "known_hosts"])
            && value.as_str().is_some_and(|text| !text.starts_with(['/', '~']))
    };
    if nodes.iter().flat_map(|node| &node.settings).any(is_relative_path) {
        draft.header.push(
            "Check the relative paths under `ssh`: kprov resolves them from this file's directory.".into(),
        );
    }
    move_shared_settings(draft, "ssh", nodes.iter_mut().collect());
    move_shared_settings(draft, "kubelet", nodes.iter_mut().filter(|node| node.has_kubelet()).collect());
    draft.set(&["nodes"], Vec::<Value>::new());
    for node in nodes {
        add_node(draft, node);
    }
}

fn add_node(draft: &mut InventoryDraft, mut node: ImportedNode) {
    let name = sanitize_name(&node.name);
    if name != node.name.to_ascii_lowercase() {
        node.comments.push(("name", format!("Renamed from {:?}.", node.name)));
        draft.add_omitted("node names", &node.name, "invalid in Kubernetes, so renamed");
    }
    let address = node.address.map(|address| address.to_string());
    if let Some(host) = node.ssh_host.clone().filter(|host| Some(host) != address.as_ref()) {
        node.set(&["ssh", "host"], host);
    }
    // Validation rejects a host name or an empty address, and so reports each line that the user has to fill in.
    let address = address.unwrap_or_else(|| {
        node.comments.push(("address", "TODO: replace this with the machine's IPv4 address.".into()));
        node.ssh_host.take().filter(|host| host.parse::<Ipv4Addr>().is_err()).unwrap_or_default()
    });
    let roles: Vec<_> = node.roles.iter().map(|role| role.as_str()).collect();
    let mut entry = Table::new();
    entry.extend([
        ("name".into(), name.into()),
        ("address".into(), address.into()),
        ("roles".into(), roles.into()),
    ]);
    for (path, value) in node.settings {
        set_table_value(&mut entry, &borrow_path(&path), value);
    }
    let index = draft.push_entry("nodes", entry).to_string();
    for (key, comment) in node.comments {
        draft.add_comment(&["nodes", &index, key], comment);
    }
}
