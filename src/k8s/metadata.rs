//! The metadata that all typed views share.

use std::collections::BTreeMap;

use serde::Deserialize;

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    pub name: String,
    pub namespace: Option<String>,
    pub uid: Option<String>,
    pub labels: Labels,
    pub annotations: BTreeMap<String, String>,
    pub creation_timestamp: jiff::Timestamp,
    deletion_timestamp: Option<String>,
    owner_references: Vec<OwnerReference>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct OwnerReference {
    kind: Option<String>,
    name: String,
    controller: bool,
}

impl ObjectMeta {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }

    pub fn controller_kind(&self) -> Option<&str> {
        self.owner_references.iter().find(|owner| owner.controller)?.kind.as_deref()
    }

    /// Formats `KIND NAMESPACE/NAME` of the object's controller.
    pub fn format_controller(&self) -> Option<String> {
        let OwnerReference { kind, name, .. } =
            self.owner_references.iter().find(|owner| owner.controller)?;
        Some(format!("{} {}/{name}", kind.as_ref()?, self.namespace.as_deref().unwrap_or_default()))
    }

    /// Formats `NAMESPACE/NAME`.
    pub fn format_namespaced_name(&self) -> String {
        format!("{}/{}", self.namespace.as_deref().unwrap_or_default(), self.name)
    }
}
