//! Writes an imported cluster as an inventory. What all nodes share goes to the cluster's tables.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{derive::ImportedCluster, findings::format_source};
use crate::{
    import::InventoryDraft,
    inventory::{CONFIGURABLE_COMPONENTS, Document, merge_tables},
    k8s::{object::get_array_items, view::remove_nulls},
    model::{Context, Result},
    resource::Blob,
};

/// The settings that the inventory has by default, so that the import need not write them.
const DEFAULT_VALUES: [(&str, &str); 3] = [
    ("/etcd/data_dir", "/var/lib/etcd"),
    ("/kubelet/data_dir", "/var/lib/kubelet"),
    ("/containerd/config/root", "/var/lib/containerd"),
];

const COMMENTS: [(&[&str], &str); 4] = [
    (&["network", "plugin"], "The pod network stays yours."),
    (&["dns", "external_address"], "DNS stays yours."),
    (
        &["adoption", "keep_containerd"],
        "Delete this later, and a deploy drains each node and installs kprov's containerd.",
    ),
    (
        &["artifacts", "components", "etcd", "version"],
        "The running version. Delete this after the adoption, so that upgrades include etcd.",
    ),
];

/// Returns the inventory, and the files that it refers to by name within `files_directory`. It keeps everything of
/// `source` that the live cluster does not determine, such as SSH settings and artifacts.
pub fn build_draft(
    source: &Document,
    imported: &ImportedCluster,
    files_directory: &str,
) -> Result<(InventoryDraft, BTreeMap<String, Blob>)> {
    let mut document = to_table(&json!(source));
    let source_entries = document.remove("nodes").unwrap_or_default();
    remove_component_tables(&mut document);
    document
        .get_mut("groups")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(Map::values_mut)
        .filter_map(Value::as_object_mut)
        .for_each(remove_component_tables);
    ["network", "dns"].iter().for_each(|key| drop(document.remove(*key)));
    let mut cluster_tables = imported.tables.clone();
    ["pods", "services"].iter().for_each(|key| unwrap_single_item(&mut cluster_tables["network"][key]));
    if let Some(sans) = cluster_tables["api"]["sans"].as_array_mut() {
        sans.extend(
            source
                .api
                .sans
                .iter()
                .map(|san| json!(san))
                .filter(|san| !get_array_items(&imported.tables["api"]["sans"]).contains(san)),
        );
    }
    merge_tables(&mut document, &to_table(&cluster_tables));

    let mut files = BTreeMap::new();
    let mut tables_by_node: BTreeMap<_, _> = (imported.nodes.iter())
        .map(|(name, node)| (name, convert_tables(json!(node.tables), imported, files_directory, &mut files)))
        .collect();
    for key in CONFIGURABLE_COMPONENTS {
        let mut tables: Vec<_> =
            tables_by_node.values_mut().filter_map(|tables| tables.get_mut(key)?.as_object_mut()).collect();
        let common = extract_common_values(&mut tables);
        merge_tables(&mut document, &to_table(&json!({ key: common })));
    }
    let mut entries = Vec::new();
    for (source_node, entry) in source.nodes.iter().zip(get_array_items(&source_entries)) {
        let mut entry = to_table(entry);
        if let Some(node) = imported.nodes.get(&source_node.name) {
            remove_component_tables(&mut entry);
            if node.entry["address"] != json!(source_node.address) && source_node.ssh.host.is_none() {
                merge_tables(&mut entry, &to_table(&json!({ "ssh": { "host": source_node.address } })));
            }
            entry.extend(to_table(&node.entry));
            merge_tables(&mut entry, &to_table(&tables_by_node[&source_node.name]));
        }
        entries.push(prune_table(entry, 0));
    }
    let mut document = prune_table(document, 0);
    document.insert("nodes".into(), json!(entries));
    let mut draft = InventoryDraft::default();
    draft.table = toml::Table::try_from(document).or_internal_error("cannot convert the settings to TOML")?;
    add_comments(&mut draft, imported);
    Ok((draft, files))
}

fn add_comments(draft: &mut InventoryDraft, imported: &ImportedCluster) {
    draft.header.push(
        "The settings of a running kubeadm cluster. Review them, then run `kprov adopt INVENTORY --dry-run`."
            .into(),
    );
    COMMENTS.into_iter().for_each(|(path, text)| draft.add_comment(path, text));
    for (findings, prefix) in
        [(&imported.findings.blockers, "blocks the adoption: "), (&imported.findings.notes, "")]
    {
        for ((subject, reason), nodes) in findings {
            draft.add_omitted(format_source(nodes), subject, format!("{prefix}{reason}"));
        }
    }
}

/// Returns the fields of `value` that are not null.
fn to_table(value: &Value) -> Map<String, Value> {
    let mut value = value.clone();
    remove_nulls(&mut value);
    value.as_object().cloned().unwrap_or_default()
}

/// Removes the tables that the import replaces. containerd's stays, because it applies only to new nodes.
fn remove_component_tables(layer: &mut Map<String, Value>) {
    layer.retain(|key, _| key == "containerd" || !CONFIGURABLE_COMPONENTS.contains(&key.as_str()));
}

fn unwrap_single_item(list: &mut Value) {
    if let [item] = get_array_items(list) {
        *list = item.clone();
    }
}

/// Converts a node's `tables` to the inventory's notation, and adds the files that they refer to to `files`.
fn convert_tables(
    mut tables: Value,
    imported: &ImportedCluster,
    files_directory: &str,
    files: &mut BTreeMap<String, Blob>,
) -> Value {
    for (pointer, default) in DEFAULT_VALUES {
        tables.pointer_mut(pointer).filter(|value| **value == default).map(Value::take);
    }
    for table in tables.as_object_mut().into_iter().flat_map(Map::values_mut) {
        table["args"].as_object_mut().into_iter().flat_map(Map::values_mut).for_each(unwrap_single_item);
        for (path, value) in table["files"].as_object_mut().into_iter().flatten() {
            let Some(file) = value.as_str().and_then(|digest| imported.files.get(&digest.parse().ok()?))
            else {
                continue;
            };
            let name =
                format!("{}-{}", file.digest.to_short_hex(), path.rsplit('/').next().unwrap_or_default());
            *value = format!("{files_directory}/{name}").into();
            files.insert(name, file.clone());
        }
    }
    to_table(&tables).into()
}

/// Moves the values that are equal in all `tables` out of them, at any depth.
fn extract_common_values(tables: &mut [&mut Map<String, Value>]) -> Map<String, Value> {
    let mut common = Map::new();
    for (key, value) in tables.first().map(|first| (**first).clone()).unwrap_or_default() {
        if tables.iter().all(|table| table.get(&key) == Some(&value)) {
            tables.iter_mut().for_each(|table| drop(table.remove(&key)));
            common.insert(key, value);
        } else if tables.iter().all(|table| table.get(&key).is_some_and(Value::is_object)) {
            let mut children: Vec<_> =
                tables.iter_mut().filter_map(|table| table.get_mut(&key)?.as_object_mut()).collect();
            common.insert(key, extract_common_values(&mut children).into());
        }
    }
    common
}

/// Removes the empty tables and lists of the first two levels. Deeper ones are a component's own settings.
fn prune_table(mut table: Map<String, Value>, depth: usize) -> Map<String, Value> {
    table.retain(|key, value| {
        // A node may name a group that has no settings left.
        if depth == 0 && key == "groups" && value.is_object() {
            return true;
        }
        if let Some(child) = value.as_object_mut().filter(|_| depth == 0) {
            *child = prune_table(std::mem::take(child), depth + 1);
        }
        *value != json!({}) && *value != json!([])
    });
    table
}
