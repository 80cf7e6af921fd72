//! The update of one live object to its manifest.

use serde_json::{Value, json};

use super::{
    controller_fields::{ControllerField, list_controller_fields},
    field_path::FieldPath,
    field_record::{FIELDS_ANNOTATION, encode_field_record},
    normalize::{LAST_APPLIED_ANNOTATION, normalize_manifest, remove_null_fields},
    object::{DIGEST_ANNOTATION, ObjectId},
    obsolete_fields::{create_ownership_patch, is_sole_owner, list_obsolete_fields},
    rejection::DryRunResult,
};
use crate::inventory::merge_tables;

/// The field manager under which an object is applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FieldManager {
    #[default]
    Kprov,
    /// For a chart's objects, so that kprov's repairs and Helm's upgrades own the same fields.
    Helm,
}

impl FieldManager {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Kprov => "kprov",
            Self::Helm => "helm",
        }
    }

    /// Returns the request body that creates the object of `manifest`.
    pub fn create_body(self, manifest: &Value) -> Value {
        let mut object = normalize_manifest(manifest);
        remove_null_fields(&mut object);
        self.add_field_record(object)
    }

    /// A Helm release stores its manifests itself, and a CRD's schema is a single field.
    fn add_field_record(self, mut object: Value) -> Value {
        if self == Self::Kprov
            && !ObjectId::from_object(&object).is_crd()
            && let Some(record) = encode_field_record(&object)
        {
            object["metadata"]["annotations"][FIELDS_ANNOTATION] = record.into();
        }
        object
    }
}

/// The status of `manifest`, if its annotation says that no controller writes one, so that kprov must.
pub fn get_owned_status(manifest: &Value) -> Option<&Value> {
    (manifest["metadata"]["annotations"]["kprov/owns-status"] == "true").then(|| &manifest["status"])
}

/// Whether `live` matches a CRD's `manifest` as it is written. A schema can be megabytes, so this spares
/// the copies that an [`Update`] makes.
pub(super) fn is_crd_unchanged(manifest: &Value, live: &Value, field_manager: FieldManager) -> bool {
    ObjectId::from_object(live).is_crd()
        && contains_object(live, manifest)
        && list_obsolete_fields(manifest, live, field_manager.as_str(), &[]).is_empty()
}

/// A comparison of a manifest with its live object, and the requests that make them match.
#[derive(Clone, Debug)]
pub struct Update {
    pub manifest: Value,
    pub live: Value,
    pub field_manager: FieldManager,
    /// `None` until the server has been asked.
    pub dry_run_result: Option<DryRunResult>,
    /// `manifest`, normalised and with `controller_fields` applied.
    desired: Value,
    controller_fields: Vec<ControllerField>,
    obsolete_fields: Vec<FieldPath>,
    differs_from_previous_manifest: bool,
}

impl Update {
    /// `previous_manifests` holds the object's manifests in a Helm release, oldest first.
    pub fn new(
        manifest: &Value,
        live: &Value,
        field_manager: FieldManager,
        previous_manifests: &[&Value],
        is_autoscaled: bool,
    ) -> Self {
        let (mut desired, manager) = (normalize_manifest(manifest), field_manager.as_str());
        let controller_fields = list_controller_fields(&desired, live, manager, is_autoscaled);
        let mut obsolete_fields = list_obsolete_fields(&desired, live, manager, previous_manifests);
        for ControllerField { path, retained_value } in &controller_fields {
            obsolete_fields.remove(path);
            match (retained_value, path.field_name()) {
                (Some(value), Some(name)) if desired["spec"].is_object() => {
                    desired["spec"][name] = value.clone()
                }
                _ => drop(path.remove_value(&mut desired)),
            }
        }
        remove_null_fields(&mut desired);
        Self {
            manifest: manifest.clone(),
            live: live.clone(),
            field_manager,
            dry_run_result: None,
            desired,
            controller_fields,
            obsolete_fields: obsolete_fields.into_iter().collect(),
            differs_from_previous_manifest: previous_manifests
                .last()
                .is_some_and(|previous| *previous != manifest),
        }
    }

    pub fn id(&self) -> ObjectId {
        ObjectId::from_object(&self.live)
    }

    /// Whether the live object is known to match. A mismatch may be only a value that the server has normalised,
    /// which `dry_run_result` resolves.
    pub fn is_unchanged(&self) -> bool {
        let get_digest = |object: &Value| object["metadata"]["annotations"][DIGEST_ANNOTATION].clone();
        let is_result_equal = || match &self.dry_run_result {
            Some(Ok(result)) => {
                get_digest(result) == get_digest(&self.live)
                    && strip_volatile_fields(result) == strip_volatile_fields(&self.live)
            }
            _ => false,
        };
        self.obsolete_fields.is_empty()
            && get_owned_status(&self.manifest)
                .is_none_or(|status| contains_value(&self.live["status"], status))
            && (!self.differs_from_previous_manifest && contains_object(&self.live, &self.desired)
                || is_result_equal())
    }

    /// The body of the server-side apply.
    pub fn to_body(&self) -> Value {
        self.field_manager.add_field_record(self.desired.clone())
    }

    /// The obsolete fields that the apply alone would leave in place.
    fn list_foreign_fields(&self) -> Vec<FieldPath> {
        let is_foreign = |path: &&FieldPath| !is_sole_owner(&self.live, self.field_manager.as_str(), path);
        self.obsolete_fields.iter().filter(is_foreign).cloned().collect()
    }

    /// The merge patch to send before the apply, if the apply would leave an obsolete field.
    pub fn to_ownership_patch(&self) -> Option<Value> {
        let paths = self.list_foreign_fields();
        (!paths.is_empty()).then(|| create_ownership_patch(&self.live, self.field_manager.as_str(), &paths))
    }

    /// The whole updated object, merged locally, for a case that server-side apply cannot express.
    pub fn to_replacement(&self) -> Value {
        let mut object = self.live.clone();
        for path in
            self.obsolete_fields.iter().chain([&FieldPath::from_fields(&["metadata", "managedFields"])])
        {
            path.remove_value(&mut object);
        }
        if let (Some(fields), Value::Object(body)) = (object.as_object_mut(), self.to_body()) {
            merge_tables(fields, &body);
        }
        object
    }

    /// The object before and after the update.
    pub fn to_before_and_after(&self) -> [Value; 2] {
        let after = match &self.dry_run_result {
            Some(Ok(result)) => {
                let mut after = result.clone();
                self.list_foreign_fields().iter().for_each(|path| drop(path.remove_value(&mut after)));
                after
            }
            _ => self.to_replacement(),
        };
        [&self.live, &after].map(strip_volatile_fields)
    }

    /// The JSON patch that makes `manifest` leave the fields of controllers unchanged.
    pub fn to_controller_patch(&self) -> Vec<Value> {
        let to_operation = |ControllerField { path, retained_value }: &ControllerField| {
            if let Some(value) = retained_value {
                return Some(json!({ "op": "add", "path": path.find_pointer(&self.live)?, "value": value }));
            }
            let string_data_path = FieldPath::from_fields(&["stringData", path.field_name()?]);
            let pointer = path
                .find_pointer(&self.manifest)
                .or_else(|| string_data_path.find_pointer(&self.manifest))?;
            Some(json!({ "op": "remove", "path": pointer }))
        };
        self.controller_fields.iter().filter_map(to_operation).collect()
    }
}

/// A copy of `object` without its status and the metadata that the server, kubectl and kprov maintain.
pub fn strip_volatile_fields(object: &Value) -> Value {
    let mut object = object.clone();
    let metadata_paths =
        ["managedFields", "resourceVersion", "generation"].map(|name| vec!["metadata", name]);
    let annotation_paths = [DIGEST_ANNOTATION, FIELDS_ANNOTATION, LAST_APPLIED_ANNOTATION]
        .map(|name| vec!["metadata", "annotations", name]);
    for names in [vec!["status"]].iter().chain(&metadata_paths).chain(&annotation_paths) {
        FieldPath::from_fields(names).remove_value(&mut object);
    }
    if object["metadata"]["annotations"] == json!({}) {
        FieldPath::from_fields(&["metadata", "annotations"]).remove_value(&mut object);
    }
    object
}

/// Like [`contains_value`] for whole objects, ignoring `status` and the namespace.
fn contains_object(live: &Value, desired: &Value) -> bool {
    let contains_fields = |live: &Value, desired: &Value, ignored_keys: &[&str]| {
        desired
            .as_object()
            .into_iter()
            .flatten()
            .all(|(key, value)| ignored_keys.contains(&key.as_str()) || contains_value(&live[key], value))
    };
    contains_fields(live, desired, &["metadata", "status"])
        && contains_fields(&live["metadata"], &desired["metadata"], &["namespace"])
}

/// Whether `live` contains every field of `desired`. Extra fields, such as server defaults, are ignored.
fn contains_value(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (Value::Object(_), Value::Object(desired)) => {
            desired.iter().all(|(key, value)| contains_value(&live[key], value))
        }
        (Value::Array(live), Value::Array(desired)) => {
            live.len() == desired.len()
                && live.iter().zip(desired).all(|(live_item, item)| contains_value(live_item, item))
        }
        // The server does not store empty lists.
        (Value::Null, Value::Array(desired)) => desired.is_empty(),
        _ => live == desired,
    }
}
