//! The fields that a manifest sets but a controller manages. kprov leaves their live values unchanged.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    field_path::{FieldPath, find_child, is_leaf, list_children},
    normalize::is_ca_bundle,
    object::{ObjectId, get_array_items},
};

/// A field that an apply must not change.
#[derive(Clone, Debug)]
pub struct ControllerField {
    pub path: FieldPath,
    /// The live value, if the apply must repeat it because no other manager owns the field. Otherwise the apply
    /// omits the field.
    pub retained_value: Option<Value>,
}

/// Returns the [`ObjectId::to_key`] of the workload that each HorizontalPodAutoscaler in `objects` scales.
pub fn list_autoscaled_keys<'a>(objects: impl IntoIterator<Item = &'a Value>) -> BTreeSet<ObjectId> {
    let get_target = |autoscaler: &Value| {
        let target = &autoscaler["spec"]["scaleTargetRef"];
        let id = ObjectId::new(
            target["apiVersion"].as_str().unwrap_or("apps/v1"),
            target["kind"].as_str()?,
            autoscaler["metadata"]["namespace"].as_str(),
            target["name"].as_str()?,
        );
        Some(id.to_key())
    };
    objects
        .into_iter()
        .filter(|object| object["kind"] == "HorizontalPodAutoscaler")
        .filter_map(get_target)
        .collect()
}

/// Lists the fields of `live` that a controller manages, and that an apply of `desired` by `field_manager` could
/// change.
pub(super) fn list_controller_fields(
    desired: &Value,
    live: &Value,
    field_manager: &str,
    is_autoscaled: bool,
) -> Vec<ControllerField> {
    let (own_entries, other_entries): (Vec<_>, Vec<_>) = get_array_items(&live["metadata"]["managedFields"])
        .iter()
        .filter(|entry| entry["subresource"] != "status")
        .partition(|entry| entry["manager"] == field_manager);
    let mut paths = BTreeSet::new();
    for entry in &other_entries {
        let is_kubectl = entry["manager"].as_str().is_some_and(|manager| manager.starts_with("kubectl"));
        let mut pending = vec![(FieldPath::default(), &entry["fieldsV1"], desired, live)];
        while let Some((path, node, desired, live)) = pending.pop() {
            let is_managed = if path.field_name() == Some("caBundle") {
                !is_kubectl || !desired.is_null() && !is_ca_bundle(desired)
            } else {
                !is_kubectl && is_placeholder(desired)
            };
            if is_leaf(node) && is_managed && desired != live {
                paths.insert(path.clone());
            }
            for (step, child) in list_children(node) {
                let desired_child = find_child(desired, step).map(|(_, value)| value);
                let desired_child = desired_child.or((step == "f:caBundle").then_some(&Value::Null));
                if let (Some(desired_child), Some((_, live_child))) = (desired_child, find_child(live, step))
                {
                    pending.push((path.join(step), child, desired_child, live_child));
                }
            }
        }
    }
    let mut fields: Vec<_> =
        paths.into_iter().map(|path| ControllerField { path, retained_value: None }).collect();
    if is_autoscaled {
        let path = FieldPath::from_fields(&["spec", "replicas"]);
        let is_owned =
            |entries: &[&Value]| entries.iter().any(|entry| path.find_node(&entry["fieldsV1"]).is_some());
        let must_repeat = is_owned(&own_entries) && !is_owned(&other_entries);
        let retained_value = path.find_value(live).filter(|_| must_repeat).cloned();
        fields.push(ControllerField { path, retained_value });
    }
    fields
}

/// Whether `value` is an empty string or list, which a manifest sets for a controller to fill.
fn is_placeholder(value: &Value) -> bool {
    value == "" || value.as_array().is_some_and(Vec::is_empty)
}
