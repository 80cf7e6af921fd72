//! The Node fields that kprov manages. They are merged into raw JSON, because an update replaces the whole Node.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::Ipv4Net;
use serde_json::{Map, Value, json};

use super::object::get_array_items;
use crate::{inventory::Taint, model::NodeName};

/// Lists the labels, annotations and taints that kprov manages on a Node.
const MANAGED_KEYS_ANNOTATION: &str = "kprov/manages";
const CLOUD_TAINT: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// The fields of a Node that kprov manages. Other controllers and users own the rest.
#[derive(Clone, Debug)]
pub struct NodeSpec {
    pub name: NodeName,
    pub subnet: Ipv4Net,
    pub subnet6: Option<ipnet::Ipv6Net>,
    /// The kubelet sets this only on a Node that it creates itself.
    pub provider_id: Option<String>,
    /// Whether a new Node gets [`CLOUD_TAINT`], by which a cloud controller finds uninitialized Nodes.
    /// The kubelet adds that taint only to a Node that it creates itself.
    pub needs_cloud_taint: bool,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

/// The keys in [`MANAGED_KEYS_ANNOTATION`], by field: `labels`, `annotations` or `taints`.
type ManagedKeys = BTreeMap<String, BTreeSet<String>>;

fn is_managed(managed_keys: &ManagedKeys, field: &str, key: &str) -> bool {
    managed_keys.get(field).is_some_and(|keys| keys.contains(key))
}

/// Identifies a taint as `KEY:EFFECT`.
fn format_taint_id(taint: &Value) -> String {
    format!("{}:{}", taint["key"].as_str().unwrap_or(""), taint["effect"].as_str().unwrap_or(""))
}

impl NodeSpec {
    /// Whether applying this spec to `live` removes a role label or adds a `NoExecute` taint, either of which evicts pods.
    pub fn evicts_pods(&self, live: &Value) -> bool {
        let (next, _) = self.apply(Some(live));
        let mut labels = live["metadata"]["labels"].as_object().into_iter().flat_map(Map::keys);
        let is_new_eviction = |taint: &Value| {
            taint["effect"] == "NoExecute" && !get_array_items(&live["spec"]["taints"]).contains(taint)
        };
        labels.any(|key| {
            key.starts_with("node-role.kubernetes.io/") && next["metadata"]["labels"][key].is_null()
        }) || get_array_items(&next["spec"]["taints"]).iter().any(is_new_eviction)
    }

    /// Merges this spec into `live`, or into a new Node, and deletes the keys that kprov no longer manages.
    /// Returns the resulting Node and one plan line for each change.
    pub fn apply(&self, live: Option<&Value>) -> (Value, Vec<String>) {
        let create_node = || json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": self.name } });
        let mut node = live.cloned().unwrap_or_else(create_node);
        let previous_keys: ManagedKeys = (node["metadata"]["annotations"][MANAGED_KEYS_ANNOTATION].as_str())
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default();

        let mut changes = Vec::new();
        self.merge_metadata(&mut node, &previous_keys, &mut changes);
        let mut taints = self.merge_taints(&node, &previous_keys, &mut changes);
        if self.needs_cloud_taint
            && live.is_none()
            && self.taints.iter().all(|taint| taint.key != CLOUD_TAINT)
        {
            taints.push(json!({ "key": CLOUD_TAINT, "value": "true", "effect": "NoSchedule" }));
        }
        node["spec"]["taints"] = taints.into();
        self.set_immutable_fields(&mut node, &mut changes);

        let managed_keys = json!({
            "labels": self.labels.keys().collect::<Vec<_>>(),
            "annotations": self.annotations.keys().collect::<Vec<_>>(),
            "taints": self.encode_taints().iter().map(format_taint_id).collect::<BTreeSet<_>>(),
        });
        let annotation = &mut node["metadata"]["annotations"][MANAGED_KEYS_ANNOTATION];
        let previous_annotation = std::mem::replace(annotation, managed_keys.to_string().into());
        if changes.is_empty() && previous_annotation != *annotation {
            changes.push(format!("update annotation {MANAGED_KEYS_ANNOTATION}"));
        }
        (node, changes)
    }

    /// Merges the desired labels and annotations into `node`.
    fn merge_metadata(&self, node: &mut Value, previous_keys: &ManagedKeys, changes: &mut Vec<String>) {
        for (field, noun, desired) in
            [("labels", "label", &self.labels), ("annotations", "annotation", &self.annotations)]
        {
            let current: Map<_, _> = node["metadata"][field].as_object().cloned().unwrap_or_default();
            let (stale, mut merged): (Map<_, _>, Map<_, _>) = current
                .into_iter()
                .partition(|(key, _)| is_managed(previous_keys, field, key) && !desired.contains_key(key));
            changes.extend(stale.keys().map(|key| format!("delete {noun} {key}")));
            for (key, value) in desired {
                match merged.insert(key.clone(), json!(value)) {
                    None => changes.push(format!("create {noun} {key}")),
                    Some(previous) if previous != json!(value) => {
                        changes.push(format!("update {noun} {key}"))
                    }
                    Some(_) => {}
                }
            }
            node["metadata"][field] = merged.into();
        }
    }

    fn encode_taints(&self) -> Vec<Value> {
        self.taints
            .iter()
            .map(|taint| json!({ "key": taint.key, "value": taint.value, "effect": taint.effect }))
            .collect()
    }

    /// Returns `node`'s unmanaged taints, followed by the desired ones.
    fn merge_taints(
        &self,
        node: &Value,
        previous_keys: &ManagedKeys,
        changes: &mut Vec<String>,
    ) -> Vec<Value> {
        let desired = self.encode_taints();
        let desired_ids: BTreeSet<_> = desired.iter().map(format_taint_id).collect();
        let (managed, mut taints): (Vec<_>, Vec<_>) =
            get_array_items(&node["spec"]["taints"]).iter().cloned().partition(|taint| {
                let id = format_taint_id(taint);
                is_managed(previous_keys, "taints", &id) || desired_ids.contains(&id)
            });
        let managed_ids: Vec<_> = managed.iter().map(format_taint_id).collect();
        changes.extend(
            managed_ids.iter().filter(|id| !desired_ids.contains(*id)).map(|id| format!("delete taint {id}")),
        );
        for taint in desired {
            let id = format_taint_id(&taint);
            let unchanged = managed.iter().find(|current| {
                format_taint_id(current) == id && taint["value"] == current["value"].as_str().unwrap_or("")
            });
            if unchanged.is_none() {
                let verb = if managed_ids.contains(&id) { "update" } else { "create" };
                changes.push(format!("{verb} taint {id}"));
            }
            taints.push(unchanged.cloned().unwrap_or(taint));
        }
        taints
    }

    /// Sets the pod subnets and the provider id where `node` has none. Kubernetes rejects later changes.
    fn set_immutable_fields(&self, node: &mut Value, changes: &mut Vec<String>) {
        if node["spec"]["podCIDR"].is_null() {
            changes.push(format!("create pod subnet {}", self.subnet));
            node["spec"]["podCIDR"] = json!(self.subnet);
            node["spec"]["podCIDRs"] = [Some(json!(self.subnet)), self.subnet6.map(|subnet| json!(subnet))]
                .into_iter()
                .flatten()
                .collect();
        }
        if let Some(id) = self.provider_id.as_ref().filter(|_| node["spec"]["providerID"].is_null()) {
            changes.push("update spec.providerID".into());
            node["spec"]["providerID"] = json!(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_spec() -> NodeSpec {
        NodeSpec {
            name: "w1".parse().unwrap(),
            subnet: "10.244.1.0/24".parse().unwrap(),
            subnet6: None,
            provider_id: None,
            needs_cloud_taint: false,
            labels: [("zone".into(), "a".into())].into(),
            annotations: BTreeMap::new(),
            taints: vec!["edge:NoSchedule".parse().unwrap()],
        }
    }

    #[test]
    fn cloud_taint_is_added_only_to_a_new_node() {
        let spec = NodeSpec { needs_cloud_taint: true, ..create_spec() };
        let (mut node, _) = spec.apply(Some(&spec.apply(None).0));
        let taints = node["spec"]["taints"].as_array_mut().unwrap();
        assert_eq!(taints.extract_if(.., |taint| taint["key"] == CLOUD_TAINT).count(), 1);
        assert_eq!(spec.apply(Some(&node)), (node, Vec::new()));
    }

    #[test]
    fn apply_deletes_only_managed_labels_and_taints() {
        let mut spec = create_spec();
        let (mut node, _) = spec.apply(None);
        assert_eq!(spec.apply(Some(&node)).1, [""; 0]);

        node["metadata"]["labels"]["unmanaged"] = "kept".into();
        node["spec"]["taints"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "key": "unmanaged", "effect": "NoExecute" }));
        spec.labels.clear();
        spec.taints.clear();
        let (node, changes) = spec.apply(Some(&node));
        assert_eq!(changes, ["delete label zone", "delete taint edge:NoSchedule"]);
        assert_eq!(node["metadata"]["labels"], json!({ "unmanaged": "kept" }));
        assert_eq!(node["spec"]["taints"], json!([{ "key": "unmanaged", "effect": "NoExecute" }]));
    }
}
