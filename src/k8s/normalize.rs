//! Rewrites a manifest so that server-side apply gives the result of `kubectl apply`.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};

use super::{field_path::FieldPath, kind::is_builtin_kind, object::ObjectId};

/// kubectl's copy of the manifest that it last applied, which includes a Secret's data.
pub const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The maps whose entries are independent of each other, and may have different authors.
pub const OPEN_MAPS: [&str; 4] = ["labels", "annotations", "data", "binaryData"];

/// Returns `manifest` without the fields that cannot be applied, and with a Secret's `stringData` in `data`.
/// The server does not track who owns the `data` that it derives from `stringData`.
pub fn normalize_manifest(manifest: &Value) -> Value {
    let mut object = manifest.clone();
    let id = ObjectId::from_object(manifest);
    if id.is_core_kind("Secret") {
        let string_data = object.as_object_mut().and_then(|fields| fields.remove("stringData"));
        for (key, value) in string_data.iter().filter_map(Value::as_object).flatten() {
            match value {
                Value::String(text) if object["data"].is_null() || object["data"].is_object() => {
                    object["data"][key] = BASE64_STANDARD.encode(text).into();
                }
                // The server reports a value of the wrong type.
                _ => object["stringData"][key] = value.clone(),
            }
        }
    }
    FieldPath::from_fields(&["metadata", "annotations", LAST_APPLIED_ANNOTATION]).remove_value(&mut object);
    // A CRD with an invalid `caBundle` is never established.
    let ca_bundle = FieldPath::from_fields(&["spec", "conversion", "webhook", "clientConfig", "caBundle"]);
    if id.is_crd() && ca_bundle.find_value(&object).is_some_and(|value| !is_ca_bundle(value)) {
        ca_bundle.remove_value(&mut object);
    }
    object
}

/// Removes the null fields of `object`, which mean "not set". In a custom resource or a schema, null is a value.
pub fn remove_null_fields(object: &mut Value) {
    let id = ObjectId::from_object(object);
    remove_nulls(if is_builtin_kind(&id) && !id.is_crd() { object } else { &mut object["metadata"] });
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        Value::Object(fields) => fields.retain(|key, field| {
            match field.as_object_mut().filter(|_| OPEN_MAPS.contains(&key.as_str())) {
                // The server reads a null entry of these maps as an empty string.
                Some(entries) => replace_null_entries(entries),
                None => remove_nulls(field),
            }
            !field.is_null()
        }),
        _ => {}
    }
}

fn replace_null_entries(entries: &mut Map<String, Value>) {
    entries.values_mut().filter(|entry| entry.is_null()).for_each(|entry| *entry = "".into());
}

/// Whether `value` holds base64-encoded PEM certificates, rather than a placeholder such as `Cg==`.
pub fn is_ca_bundle(value: &Value) -> bool {
    let base64: String = value.as_str().unwrap_or_default().split_whitespace().collect();
    BASE64_STANDARD
        .decode(base64)
        .is_ok_and(|pem| String::from_utf8_lossy(&pem).contains("BEGIN CERTIFICATE"))
}
