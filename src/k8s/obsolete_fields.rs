//! The fields of a live object that have left its manifest. Server-side apply removes a field only if the applier
//! alone owns it, so kprov takes over the others before it applies.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    field_path::{FieldPath, find_child, is_leaf, list_children, merge_field_sets},
    field_record::{FIELDS_ANNOTATION, is_field_recorded},
    normalize::{LAST_APPLIED_ANNOTATION, OPEN_MAPS, normalize_manifest},
    object::{ObjectId, get_array_items},
};

/// The manager of `kubectl apply --server-side`.
const KUBECTL_MANAGER: &str = "kubectl";
/// The server copies either of these fields of a pod template to the other.
const ALIASES: [[&str; 2]; 2] =
    [["serviceAccountName", "serviceAccount"], ["serviceAccount", "serviceAccountName"]];

fn list_entries(live: &Value) -> &[Value] {
    get_array_items(&live["metadata"]["managedFields"])
}

fn is_apply_entry(entry: &Value, field_manager: &str) -> bool {
    entry["manager"] == field_manager && entry["operation"] == "Apply" && entry["subresource"].is_null()
}

/// Returns the union of the fields of `entries`, with a Secret's `stringData` counted as `data`.
fn merge_entries<'a>(entries: impl Iterator<Item = &'a Value>) -> Value {
    let mut fields = json!({});
    for entry in entries {
        merge_field_sets(&mut fields, &entry["fieldsV1"]);
        if let Some(string_data) = entry["fieldsV1"].get("f:stringData") {
            merge_field_sets(&mut fields["f:data"], string_data);
        }
    }
    fields
}

/// Lists the fields of `live` that an earlier manifest set and `desired` does not. The earlier manifests are
/// `previous_manifests` and those that `field_manager` or kubectl applied. A field that was only ever added by
/// hand or by a controller is not listed.
pub(super) fn list_obsolete_fields(
    desired: &Value,
    live: &Value,
    field_manager: &str,
    previous_manifests: &[&Value],
) -> BTreeSet<FieldPath> {
    let entries = list_entries(live).iter().filter(|entry| entry["subresource"] != "status");
    let all_fields = merge_entries(entries.clone());
    let applied_fields = merge_entries(
        entries
            .filter(|entry| is_apply_entry(entry, field_manager) || is_apply_entry(entry, KUBECTL_MANAGER)),
    );
    let last_applied = live["metadata"]["annotations"][LAST_APPLIED_ANNOTATION].as_str();
    let last_applied: Option<Value> = last_applied.and_then(|text| serde_json::from_str(text).ok());
    let manifests: Vec<_> =
        previous_manifests.iter().copied().chain(&last_applied).map(normalize_manifest).collect();
    let was_declared = |path: &FieldPath| {
        path.find_node(&applied_fields).is_some()
            || manifests
                .iter()
                .any(|manifest| path.find_value(manifest).is_some_and(|value| !value.is_null()))
            || is_field_recorded(live, path)
    };

    let mut obsolete = list_derived_fields(desired, live, field_manager, &all_fields);
    let mut pending = vec![(FieldPath::default(), &all_fields, desired, live)];
    while let Some((parent, node, desired, live)) = pending.pop() {
        for (step, child) in list_children(node) {
            let (Some((_, live_child)), path) = (find_child(live, step), parent.join(step)) else { continue };
            let is_open_map =
                path.field_name().is_some_and(|name| OPEN_MAPS.contains(&name)) && !is_leaf(child);
            match find_child(desired, step) {
                Some((_, desired_child)) if !desired_child.is_null() => {
                    pending.push((path, child, desired_child, live_child))
                }
                _ if is_open_map => pending.push((path, child, &Value::Null, live_child)),
                // An applier owns a field that it sets to null, and the server may give that field a default.
                Some(_) if path.find_node(&applied_fields).is_some_and(is_leaf) => {}
                _ if step == "f:status" || path.field_name() == Some(FIELDS_ANNOTATION) => {}
                _ => obsolete.extend(was_declared(&path).then_some(path)),
            }
        }
    }
    let aliases: Vec<_> = obsolete
        .iter()
        .filter_map(|path| {
            Some(path.to_sibling(ALIASES.iter().find(|[name, _]| path.field_name() == Some(name))?[1]))
        })
        .filter(|alias| alias.find_value(live).is_some() && alias.find_value(desired).is_none())
        .collect();
    obsolete.extend(aliases);
    obsolete
}

/// Lists the fields that the server or kubectl derived from an earlier manifest, and that no longer apply.
fn list_derived_fields(
    desired: &Value,
    live: &Value,
    field_manager: &str,
    all_fields: &Value,
) -> BTreeSet<FieldPath> {
    let id = ObjectId::from_object(live);
    let mut paths =
        BTreeSet::from([FieldPath::from_fields(&["metadata", "annotations", LAST_APPLIED_ANNOTATION])]);
    for strategy in ["strategy", "updateStrategy"].into_iter().filter(|_| id.group() == "apps") {
        let desired_type = &desired["spec"][strategy]["type"];
        if desired_type.is_string() && *desired_type != live["spec"][strategy]["type"] {
            paths.insert(FieldPath::from_fields(&["spec", strategy, "rollingUpdate"]));
        }
    }
    // A key that left `stringData` in an earlier apply remains in `data`, without an owner.
    let has_string_data =
        |entry: &Value| is_apply_entry(entry, field_manager) && entry["fieldsV1"]["f:stringData"].is_object();
    if id.is_core_kind("Secret") && list_entries(live).iter().any(has_string_data) {
        let keys = live["data"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| FieldPath::from_fields(&["data", key]));
        paths.extend(keys.filter(|path| path.find_node(all_fields).is_none()));
    }
    paths.retain(|path| {
        path.find_value(live).is_some() && path.find_value(desired).is_none_or(Value::is_null)
    });
    paths
}

/// Whether an apply by `field_manager` that omits `path` removes it from `live`.
pub(super) fn is_sole_owner(live: &Value, field_manager: &str, path: &FieldPath) -> bool {
    let mut owners = list_entries(live).iter().filter(|entry| path.find_node(&entry["fieldsV1"]).is_some());
    owners.next().is_some_and(|entry| is_apply_entry(entry, field_manager)) && owners.next().is_none()
}

/// Builds a merge patch that makes `field_manager` the only owner of `paths`, and changes nothing else. It fails
/// if the object is no longer `live`.
pub(super) fn create_ownership_patch(live: &Value, field_manager: &str, paths: &[FieldPath]) -> Value {
    let mut entries = list_entries(live).to_vec();
    if !entries.iter().any(|entry| is_apply_entry(entry, field_manager)) {
        entries.push(json!({
            "manager": field_manager, "operation": "Apply", "apiVersion": live["apiVersion"], "fieldsType": "FieldsV1",
        }));
    }
    for entry in &mut entries {
        let edit = if is_apply_entry(entry, field_manager) {
            FieldPath::insert_into_set
        } else {
            FieldPath::remove_from_set
        };
        paths.iter().for_each(|path| edit(path, &mut entry["fieldsV1"]));
    }
    entries.retain(|entry| !is_leaf(&entry["fieldsV1"]));
    json!({ "metadata": { "resourceVersion": live["metadata"]["resourceVersion"], "managedFields": entries } })
}
