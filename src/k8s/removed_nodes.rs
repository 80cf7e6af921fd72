//! The objects that keep a removed node out of the cluster if it is powered on again.

use serde_json::{Value, json};

use super::object::OWNER_LABEL;
use crate::model::NodeName;

/// Returns the nodes that the ConfigMap [`REMOVED_NODES_CONFIG_MAP`] lists.
pub fn parse_removed_nodes(record: &Value) -> Vec<NodeName> {
    record["data"]
        .as_object()
        .into_iter()
        .flat_map(|data| data.keys())
        .filter_map(|name| name.parse().ok())
        .collect()
}

/// Returns the ConfigMap [`REMOVED_NODES_CONFIG_MAP`] without its `data`.
pub fn create_config_map() -> Value {
    create_object("v1", "ConfigMap", Some("kube-system"), json!({}))
}

/// Returns an admission policy that rejects the registration of `removed` nodes, and the RBAC objects that
/// let a master's VIP check read [`REMOVED_NODES_CONFIG_MAP`].
pub fn create_policy_objects(removed: &[NodeName]) -> [Value; 4] {
    const RBAC: &str = "rbac.authorization.k8s.io";
    const ADMISSION: &str = "admissionregistration.k8s.io/v1";
    let rule = json!({ "apiGroups": [""], "resources": ["configmaps"], "resourceNames": [REMOVED_NODES_CONFIG_MAP], "verbs": ["get"] });
    let binding = json!({
        "roleRef": { "apiGroup": RBAC, "kind": "Role", "name": REMOVED_NODES_CONFIG_MAP },
        "subjects": [{ "apiGroup": RBAC, "kind": "User", "name": "kube-apiserver-kubelet-client" }],
    });
    let users: Vec<_> = removed.iter().map(|name| format!("system:node:{name}")).collect();
    let policy = json!({
        "matchConstraints": {
            "resourceRules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["nodes"] }],
        },
        "validations": [{
            "expression": format!("!(request.userInfo.username in {})", json!(users)),
            "message": "this node was removed with `kprov remove`; wipe it, and deploy to add it again",
        }],
    });
    let policy_binding = json!({ "policyName": REMOVED_NODES_CONFIG_MAP, "validationActions": ["Deny"] });
    [
        create_object(&format!("{RBAC}/v1"), "Role", Some("kube-system"), json!({ "rules": [rule] })),
        create_object(&format!("{RBAC}/v1"), "RoleBinding", Some("kube-system"), binding),
        create_object(ADMISSION, "ValidatingAdmissionPolicy", None, json!({ "spec": policy })),
        create_object(ADMISSION, "ValidatingAdmissionPolicyBinding", None, json!({ "spec": policy_binding })),
    ]
}

fn create_object(api_version: &str, kind: &str, namespace: Option<&str>, mut object: Value) -> Value {
    (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
    object["metadata"] = json!({ "name": REMOVED_NODES_CONFIG_MAP, "labels": { OWNER_LABEL: "removed" } });
    if let Some(namespace) = namespace {
        object["metadata"]["namespace"] = namespace.into();
    }
    object
}

/// The ConfigMap in `kube-system` that lists the nodes that were removed.
pub const REMOVED_NODES_CONFIG_MAP: &str = "kprov-removed";
