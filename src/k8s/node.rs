//! The fields of a live Node that kprov reads.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::Deserialize;
use serde_json::Value;

use super::{
    condition::{self, StatusCondition},
    metadata::ObjectMeta,
    view::{ObjectView, parse_object},
};
use crate::model::{Result, Version};

/// Marks a Node that kprov cordoned. kprov never uncordons a Node without this annotation.
pub const CORDON_ANNOTATION: &str = "kprov/cordoned";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeView {
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
    #[serde(skip)]
    json: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
    #[serde(rename = "podCIDR")]
    pod_cidr: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Option<Vec<StatusCondition>>,
    addresses: Vec<NodeAddress>,
    node_info: NodeInfo,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct NodeAddress {
    r#type: String,
    address: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    kubelet_version: String,
    #[serde(rename = "bootID")]
    boot_id: Option<String>,
}

impl ObjectView for NodeView {
    const API_VERSION: &str = "v1";
    const KIND: &str = "Node";

    fn parse(object: Value) -> Result<Self> {
        let view = parse_object(object.clone())?;
        Ok(Self { json: object, ..view })
    }
}

impl NodeView {
    /// The whole object, as the API server returned it. `NodeSpec::apply` must preserve every field.
    pub fn as_json(&self) -> &Value {
        &self.json
    }

    /// Checks the `Ready` condition. The error is the condition's message.
    pub fn check_ready(&self) -> Result<(), String> {
        condition::check_ready(self.status.conditions.as_deref().unwrap_or_default())
    }

    pub fn is_ready(&self) -> bool {
        self.check_ready().is_ok()
    }

    /// Whether `status.conditions` is set. It is not on a Node that kprov has just created.
    pub fn has_conditions(&self) -> bool {
        self.status.conditions.is_some()
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable
    }

    pub fn is_cordoned_by_kprov(&self) -> bool {
        self.metadata.annotations.contains_key(CORDON_ANNOTATION)
    }

    pub fn boot_id(&self) -> Option<&str> {
        self.status.node_info.boot_id.as_deref()
    }

    pub fn kubelet_version(&self) -> Option<Version> {
        self.status.node_info.kubelet_version.split(['-', '+']).next()?.parse().ok()
    }

    pub fn has_kubelet_minor_version(&self, version: Version) -> bool {
        self.kubelet_version().is_some_and(|reported| reported.minor == version.minor)
    }

    /// The first `InternalIP` that is an IPv4 address.
    pub fn internal_address(&self) -> Option<Ipv4Addr> {
        self.find_internal_address()
    }

    pub fn internal_address6(&self) -> Option<std::net::Ipv6Addr> {
        self.find_internal_address()
    }

    fn find_internal_address<T: std::str::FromStr>(&self) -> Option<T> {
        let mut internal = self.status.addresses.iter().filter(|entry| entry.r#type == "InternalIP");
        internal.find_map(|entry| entry.address.parse().ok())
    }

    pub fn pod_cidr(&self) -> Option<Ipv4Net> {
        self.spec.pod_cidr.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn parse_reads_known_fields_and_ignores_unknown_fields() {
        let node = NodeView::parse(json!({
            "metadata": { "name": "w1", "annotations": { CORDON_ANNOTATION: "run" }, "generation": 3 },
            "spec": { "podCIDR": "10.244.1.0/24", "unschedulable": true },
            "status": {
                "conditions": [{ "type": "Ready", "status": "False", "message": "no CNI" }],
                "addresses": [
                    { "type": "ExternalIP", "address": "192.0.2.9" },
                    { "type": "InternalIP", "address": "fd00::1" },
                    { "type": "InternalIP", "address": "192.0.2.1" },
                ],
                "nodeInfo": { "kubeletVersion": "v1.34.2+vendor", "bootID": "boot" },
            },
        }))
        .unwrap();
        assert!(node.is_cordoned() && node.is_cordoned_by_kprov() && node.has_conditions());
        assert_eq!(node.check_ready().unwrap_err(), "no CNI");
        assert_eq!(node.pod_cidr().unwrap().to_string(), "10.244.1.0/24");
        assert_eq!(node.internal_address().unwrap().to_string(), "192.0.2.1");
        assert_eq!(node.kubelet_version().unwrap().minor, 34);
        assert_eq!(node.boot_id(), Some("boot"));
    }

    #[test]
    fn null_fields_give_defaults_and_remain_in_json() {
        let object = json!({
            "metadata": { "name": "w1", "labels": null, "annotations": { CORDON_ANNOTATION: null } },
            "spec": { "unschedulable": null, "podCIDR": null },
            "status": { "conditions": null, "addresses": null, "nodeInfo": null },
        });
        let node = NodeView::parse(object.clone()).unwrap();
        assert!(!node.is_cordoned() && !node.is_cordoned_by_kprov() && !node.has_conditions());
        assert_eq!((node.pod_cidr(), node.kubelet_version(), node.boot_id()), (None, None, None));
        assert_eq!(*node.as_json(), object);
    }

    #[test]
    fn field_of_unexpected_type_is_an_error() {
        let object = json!({ "kind": "Node", "metadata": { "name": "w1" }, "spec": { "unschedulable": 1 } });
        assert!(NodeView::parse(object).unwrap_err().reason.starts_with("Node w1 cannot be parsed"));
    }
}
