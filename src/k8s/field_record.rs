//! The annotation that lists the fields of an object's last applied manifest. `managedFields` cannot serve,
//! because a manual edit moves a field to the editor. The list holds hashes of paths, and no values.

use std::collections::BTreeSet;

use serde_json::Value;

use super::field_path::FieldPath;
use crate::model::Digest;

pub const FIELDS_ANNOTATION: &str = "kprov/fields";
/// The fields by which Kubernetes identifies the items of its lists.
const ITEM_KEYS: [&str; 7] =
    ["name", "mountPath", "devicePath", "containerPort", "port", "ip", "topologyKey"];
const HASH_LENGTH: usize = 8;
/// Keeps the annotation well below the limit of 256 KiB for all annotations of an object.
const MAX_FIELD_COUNT: usize = 4_000;

fn hash_path(path: &str) -> String {
    Digest::compute(path).to_short_hex()[..HASH_LENGTH].into()
}

/// Returns the annotation's value for `object`, or `None` if it has too many fields.
pub fn encode_field_record(object: &Value) -> Option<String> {
    let mut hashes = BTreeSet::new();
    let mut pending = vec![(String::new(), object)];
    while let Some((path, value)) = pending.pop() {
        match value {
            Value::Object(fields) => {
                pending.extend(fields.iter().map(|(name, field)| (format!("{path}\n{name}"), field)))
            }
            Value::Array(items) => {
                for (item, key) in items.iter().flat_map(|item| ITEM_KEYS.map(|key| (item, key))) {
                    pending.extend(item.get(key).map(|id| (format!("{path}\n{key}={id}"), item)));
                }
            }
            _ => {}
        }
        hashes.insert(hash_path(&path));
        if hashes.len() + pending.len() > MAX_FIELD_COUNT {
            return None;
        }
    }
    Some(hashes.into_iter().collect())
}

/// Whether the annotation of `object` lists all its fields, so that `managedFields` is not needed to find them.
/// It may miss the items of a list.
pub fn has_complete_field_record(object: &Value) -> bool {
    object["metadata"]["annotations"][FIELDS_ANNOTATION].is_string() && !contains_list(object)
}

fn contains_list(value: &Value) -> bool {
    value.is_array() || value.as_object().is_some_and(|fields| fields.values().any(contains_list))
}

/// Whether the annotation of the `live` object lists `path`.
pub fn is_field_recorded(live: &Value, path: &FieldPath) -> bool {
    let encode_step = |step: &String| match step.split_once(':')? {
        ("f", name) => Some(format!("\n{name}")),
        (_, keys) => {
            let keys: Value = serde_json::from_str(keys).ok()?;
            ITEM_KEYS.iter().find_map(|key| Some(format!("\n{key}={}", keys.get(key)?)))
        }
    };
    let Some(record) = live["metadata"]["annotations"][FIELDS_ANNOTATION].as_str() else { return false };
    let hash = path.steps().iter().map(encode_step).collect::<Option<String>>().map(|path| hash_path(&path));
    hash.is_some_and(|hash| record.as_bytes().chunks(HASH_LENGTH).any(|chunk| chunk == hash.as_bytes()))
}
