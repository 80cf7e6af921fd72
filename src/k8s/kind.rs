//! Properties of Kubernetes' built-in kinds, and of the kinds that CRDs define.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    field_path::FieldPath,
    object::{ObjectId, get_array_items},
};

/// An API version and a kind.
pub type KindId = (String, String);

/// The built-in API groups that end in `.k8s.io`, without that suffix. No other built-in group has a dot.
const BUILTIN_GROUPS: &str = "admissionregistration apiextensions apiregistration certificates coordination \
    discovery events flowcontrol.apiserver networking node rbac.authorization resource scheduling storage";
const CLUSTER_SCOPED_KINDS: &str = "APIService CertificateSigningRequest ClusterRole ClusterRoleBinding \
    ClusterTrustBundle CSIDriver CSINode CustomResourceDefinition DeviceClass FlowSchema IngressClass IPAddress \
    MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration Namespace Node \
    PersistentVolume PriorityClass PriorityLevelConfiguration ResourceSlice RuntimeClass ServiceCIDR StorageClass \
    ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration VolumeAttachment \
    VolumeAttributesClass";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Cluster,
    Namespaced,
}

/// The scopes of custom kinds.
pub type Scopes = BTreeMap<KindId, Scope>;

pub fn is_builtin_kind(id: &ObjectId) -> bool {
    let group = id.group();
    !group.contains('.')
        || group
            .strip_suffix(".k8s.io")
            .is_some_and(|prefix| BUILTIN_GROUPS.split(' ').any(|name| name == prefix))
}

/// The scope of the kind of `id`. `None` for a custom kind that is not in `custom_scopes`.
pub fn find_scope(id: &ObjectId, custom_scopes: &Scopes) -> Option<Scope> {
    if !is_builtin_kind(id) {
        return custom_scopes.get(&id.to_kind_id()).copied();
    }
    Some(if CLUSTER_SCOPED_KINDS.split(' ').any(|kind| kind == id.kind) {
        Scope::Cluster
    } else {
        Scope::Namespaced
    })
}

/// Removes the namespace of `object` if its kind is cluster-scoped. Parsing gives every object a namespace.
pub fn apply_scope(object: &mut Value, custom_scopes: &Scopes) {
    if find_scope(&ObjectId::from_object(object), custom_scopes) == Some(Scope::Cluster) {
        FieldPath::from_fields(&["metadata", "namespace"]).remove_value(object);
    }
}

/// The scopes of the kinds of the `live` objects.
pub fn list_live_scopes(live: &[Value]) -> impl Iterator<Item = (KindId, Scope)> {
    let ids = live.iter().map(ObjectId::from_object);
    ids.map(|id| (id.to_kind_id(), if id.namespace.is_some() { Scope::Namespaced } else { Scope::Cluster }))
}

/// The kinds that the CRDs among `objects` define.
pub fn list_defined_kinds<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Scopes {
    let to_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut scopes = Scopes::new();
    for crd in objects.into_iter().filter(|object| ObjectId::from_object(object).is_crd()) {
        let spec = &crd["spec"];
        for version in get_array_items(&spec["versions"]) {
            let api_version = format!("{}/{}", to_text(&spec["group"]), to_text(&version["name"]));
            let scope = if spec["scope"] == "Cluster" { Scope::Cluster } else { Scope::Namespaced };
            scopes.insert((api_version, to_text(&spec["names"]["kind"])), scope);
        }
    }
    scopes
}

/// Whether deleting `object` may delete user data, or its chart forbids the deletion.
pub fn holds_data(object: &Value) -> bool {
    matches!(
        object["kind"].as_str(),
        Some("PersistentVolumeClaim" | "PersistentVolume" | "Namespace" | "CustomResourceDefinition")
    ) || object["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
        || object["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
}

/// Whether kprov may delete and recreate `object` to change an immutable field.
pub fn is_replaceable(object: &Value) -> bool {
    let id = ObjectId::from_object(object);
    ["Deployment", "DaemonSet", "StatefulSet", "ReplicaSet", "Job", "RoleBinding", "ClusterRoleBinding"]
        .contains(&id.kind.as_str())
        && is_builtin_kind(&id)
        && !holds_data(object)
}

/// Whether `object` is a Job that is deleted automatically once it finishes.
pub fn is_ttl_job(object: &Value) -> bool {
    object["kind"] == "Job" && object["spec"]["ttlSecondsAfterFinished"].is_number()
}
