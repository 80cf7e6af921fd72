//! Parses YAML manifests with the same rules as kubectl.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::Spanned;

use super::object::get_array_items;
use crate::model::{Context, Error, Result};

const MAX_DOCUMENTS: usize = 20_000;

fn parse_documents<T: DeserializeOwned>(origin: &str, bytes: &[u8]) -> Result<Vec<T>> {
    let text = str::from_utf8(bytes).or_error(format!("{origin} is not UTF-8 text"), "save it as UTF-8")?;
    // Errors omit the source snippet, because the line may belong to a Secret.
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! { max_documents: MAX_DOCUMENTS, max_nodes: 5_000_000, max_events: 10_000_000, max_depth: 100 },
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .or_error(format!("{origin} is not valid YAML"), "correct the YAML syntax at that position")
}

/// Parses a single-document file, such as a chart's values. `origin` names the file in errors.
pub fn parse_value(origin: &str, bytes: &[u8]) -> Result<Value> {
    Ok(parse_documents(origin, bytes)?.into_iter().next().unwrap_or_default())
}

/// Parses each object, with its `FILE:LINE` origin. Objects without a namespace get `namespace`.
pub fn parse_objects(file: &str, bytes: &[u8], namespace: &str) -> Result<Vec<(Value, String)>> {
    let mut objects = Vec::new();
    for document in parse_documents::<Spanned<Value>>(file, bytes)? {
        let origin = format!("{file}:{}", document.referenced.line());
        let mut pending = vec![document.value];
        while let Some(mut object) = pending.pop() {
            if object.is_null() || object == serde_json::json!({}) {
                continue;
            }
            if object["kind"].as_str().is_some_and(|kind| kind.ends_with("List"))
                && object.get("items").is_some()
            {
                pending.extend(get_array_items(&object["items"]).iter().rev().cloned());
                continue;
            }
            validate_object(&object).map_err(|reason| {
                Error::new(
                    format!("{origin}: {reason}"),
                    "correct the manifest, or move the file out of the add-on",
                )
            })?;
            let metadata = &mut object["metadata"];
            if metadata["namespace"].as_str().is_none_or(str::is_empty) {
                metadata["namespace"] = namespace.into();
            }
            // The API server rejects an apply with these fields, which `kubectl get -o yaml` adds.
            metadata.as_object_mut().into_iter().for_each(|metadata| {
                metadata.retain(|key, _| {
                    !["uid", "resourceVersion", "managedFields", "creationTimestamp", "generation"]
                        .contains(&key.as_str())
                })
            });
            objects.push((object, origin.clone()));
        }
    }
    Ok(objects)
}

/// Checks the identifying fields of `object`, and that its labels and annotations are maps.
fn validate_object(object: &Value) -> Result<(), String> {
    let metadata = &object["metadata"];
    if let Some(prefix) = metadata["generateName"].as_str().filter(|_| metadata["name"].is_null()) {
        return Err(format!(
            "the object with `generateName: {}` cannot be applied repeatedly; give it a `metadata.name`",
            prefix.escape_debug()
        ));
    }
    let is_identifier = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let namespace = Some(("metadata.namespace", &metadata["namespace"]))
        .filter(|(_, value)| !value.is_null() && *value != "");
    for (field, value) in [
        ("apiVersion", &object["apiVersion"]),
        ("kind", &object["kind"]),
        ("metadata.name", &metadata["name"]),
    ]
    .into_iter()
    .chain(namespace)
    {
        // The name of an RBAC object may be any path segment.
        let is_allowed = |c: char| match field {
            "metadata.name" => !c.is_control() && !"/%".contains(c),
            _ => is_identifier(c) || field == "apiVersion" && c == '/',
        };
        if !value
            .as_str()
            .is_some_and(|text| !text.trim_matches('.').is_empty() && text.chars().all(is_allowed))
        {
            return Err(format!(
                "this is not a Kubernetes object: its {field} is missing or not a plain name"
            ));
        }
    }
    match ["labels", "annotations"]
        .into_iter()
        .find(|field| !metadata[field].is_null() && !metadata[field].is_object())
    {
        Some(field) => Err(format!("metadata.{field} must be a table of keys and values")),
        None => Ok(()),
    }
}

/// The images of every pod template in the object.
pub fn list_images(object: &Value) -> Vec<&str> {
    match object {
        Value::Object(table) => {
            let containers =
                ["containers", "initContainers"].into_iter().flat_map(|list| get_array_items(&object[list]));
            containers
                .filter_map(|container| container["image"].as_str())
                .chain(table.values().flat_map(list_images))
                .collect()
        }
        _ => Vec::new(),
    }
}
