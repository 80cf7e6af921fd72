//! Identifiers of Kubernetes objects, and accessors for the objects that stay JSON.

use std::fmt;

use serde_json::Value;

/// The label that names the set an object belongs to. kprov never modifies objects without this label.
pub const OWNER_LABEL: &str = "kprov/set";
/// The annotation that holds the digest of the manifest that kprov last applied.
pub const DIGEST_ANNOTATION: &str = "kprov/digest";

/// The API version, kind, namespace and name that identify a Kubernetes object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    pub api_version: String,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectId {
    /// An empty `name` selects all objects of `kind`.
    pub fn new(api_version: &str, kind: &str, namespace: Option<&str>, name: &str) -> Self {
        Self {
            api_version: api_version.into(),
            kind: kind.into(),
            namespace: namespace.map(Into::into),
            name: name.into(),
        }
    }

    pub fn for_node(name: &str) -> Self {
        Self::new("v1", "Node", None, name)
    }

    /// This id with `api_version` reduced to the API group, so that it matches across API versions.
    pub fn to_key(&self) -> Self {
        Self { api_version: self.group().into(), ..self.clone() }
    }

    /// The API group, which is empty for the core group.
    pub fn group(&self) -> &str {
        self.api_version.rsplit_once('/').map_or("", |(group, _)| group)
    }

    /// The API version and the kind.
    pub fn to_kind_id(&self) -> (String, String) {
        (self.api_version.clone(), self.kind.clone())
    }

    pub fn is_core_kind(&self, kind: &str) -> bool {
        self.api_version == "v1" && self.kind == kind
    }

    pub fn is_crd(&self) -> bool {
        self.kind == "CustomResourceDefinition" && self.group() == "apiextensions.k8s.io"
    }

    /// The form that `--delete` takes: `kind/namespace/name`, or `kind/name` without a namespace.
    pub fn to_cli_name(&self) -> String {
        let namespace = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        format!("{}/{namespace}{}", self.kind.to_lowercase(), self.name)
    }

    pub fn from_object(object: &Value) -> Self {
        let to_text = |value: &Value| value.as_str().map(String::from);
        Self {
            api_version: to_text(&object["apiVersion"]).unwrap_or_default(),
            kind: to_text(&object["kind"]).unwrap_or_default(),
            namespace: to_text(&object["metadata"]["namespace"]),
            name: to_text(&object["metadata"]["name"]).unwrap_or_default(),
        }
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{} {namespace}/{}", self.kind, self.name),
            None => write!(f, "{} {}", self.kind, self.name),
        }
    }
}

/// The elements of `list`, or an empty slice if it is not an array.
pub fn get_array_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The condition of type `name`, if its status is `True`.
pub fn find_true_condition<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    get_array_items(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == name && condition["status"] == "True")
}
