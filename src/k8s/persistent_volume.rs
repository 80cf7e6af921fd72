//! The fields of a PersistentVolume that affect the removal of a node.

use serde::Deserialize;

use super::{
    metadata::{Labels, ObjectMeta},
    node::NodeView,
    selector::SelectorRequirement,
    view::ObjectView,
};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PersistentVolumeView {
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    claim_ref: Option<ObjectMeta>,
    node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    required: NodeSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<NodeSelectorTerm>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<SelectorRequirement>,
    match_fields: Vec<SelectorRequirement>,
}

impl ObjectView for PersistentVolumeView {
    const API_VERSION: &str = "v1";
    const KIND: &str = "PersistentVolume";
}

impl PersistentVolumeView {
    /// Formats the claim as `NAMESPACE/NAME`. Returns `None` if the volume is not claimed.
    pub fn format_claim_name(&self) -> Option<String> {
        self.spec.claim_ref.as_ref().map(ObjectMeta::format_namespaced_name)
    }

    /// Whether this volume has a required node affinity that `node` matches.
    pub fn has_affinity_to(&self, node: &NodeView) -> bool {
        let fields = Labels::from([("metadata.name".into(), node.metadata.name.clone())]);
        self.spec.node_affinity.required.node_selector_terms.iter().any(|term| {
            term.match_expressions.iter().all(|requirement| requirement.matches(&node.metadata.labels))
                && term.match_fields.iter().all(|requirement| requirement.matches(&fields))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn affinity_matches_node_labels_and_name() {
        let node =
            NodeView::parse(json!({ "metadata": { "name": "w1", "labels": { "zone": "a" } } })).unwrap();
        let require_value =
            |key: &str, value: &str| json!([{ "key": key, "operator": "In", "values": [value] }]);
        for (terms, expected) in [
            (Value::Null, false),
            (json!([{ "matchExpressions": require_value("zone", "a"), "matchFields": null }]), true),
            (json!([{ "matchExpressions": require_value("zone", "b") }]), false),
            (json!([{ "matchFields": require_value("metadata.name", "w1") }]), true),
            (json!([{ "matchFields": require_value("metadata.name", "w2") }]), false),
        ] {
            let object =
                json!({ "spec": { "nodeAffinity": { "required": { "nodeSelectorTerms": terms } } } });
            let volume = PersistentVolumeView::parse(object).unwrap();
            assert_eq!(volume.has_affinity_to(&node), expected, "{terms}");
        }
    }
}
