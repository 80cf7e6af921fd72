//! Parses Kubernetes objects into typed views, which hold only the fields that kprov reads.

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::object::ObjectId;
use crate::model::{Error, Result};

/// A read-only, typed subset of the objects of one kind. Implementors and their nested structs use
/// `#[serde(default)]`, so that a missing or `null` field gives its default.
pub trait ObjectView: DeserializeOwned {
    const API_VERSION: &str;
    const KIND: &str;

    /// Fails if a field of the view has an unexpected type in `object`. Ignores all other fields.
    fn parse(object: Value) -> Result<Self> {
        parse_object(object)
    }
}

/// Deserializes `object`, treating each `null` field as missing. The error names the object.
pub(super) fn parse_object<T: DeserializeOwned>(mut object: Value) -> Result<T> {
    remove_nulls(&mut object);
    T::deserialize(&object).map_err(|error| {
        Error::new(
            format!("{} cannot be parsed: {error}", ObjectId::from_object(&object)),
            "inspect the object with `kubectl get -o json`",
        )
    })
}

/// Removes `null` fields and elements recursively, because `#[serde(default)]` applies only to missing fields.
pub fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(elements) => {
            elements.retain(|element| !element.is_null());
            elements.iter_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
