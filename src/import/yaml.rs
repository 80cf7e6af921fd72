//! Parses YAML within fixed limits. No error contains text of the file, which may have passwords.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

use crate::model::{Error, Result};

const MAX_VALUES: usize = 1_000_000;
const MAX_DEPTH: usize = 64;

/// Parses each document of `text`. `file_name` names the file in errors.
pub fn parse_documents<T: DeserializeOwned>(file_name: &str, text: &str) -> Result<Vec<T>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        leading_zero_numbers_as_strings: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        budget: serde_saphyr::budget! {
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
            max_depth: MAX_DEPTH,
            max_merge_keys: MAX_VALUES,
            // Every host may merge one anchor.
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| convert_error(file_name, &error))
}

fn convert_error(file_name: &str, error: &serde_saphyr::Error) -> Error {
    use serde_saphyr::Error as YamlError;
    let position = error.location().map(|location| format!(":{}:{}", location.line(), location.column()));
    let location = format!("{file_name}{}", position.unwrap_or_default());
    let detail = match error {
        YamlError::AliasError { error, .. } => return convert_error(file_name, error),
        YamlError::Budget { .. }
        | YamlError::AliasReplayLimitExceeded { .. }
        | YamlError::AliasReplayStackDepthExceeded { .. } => {
            return Error::new(
                format!("{location}: the YAML exceeds a limit on its size, depth or aliases"),
                format!(
                    "keep it within {MAX_VALUES} values and {MAX_DEPTH} levels, with its aliases expanded"
                ),
            );
        }
        // The scanner's messages describe the syntax. The others may quote a value.
        YamlError::ExternalMessage { msg, .. } => msg,
        YamlError::UnknownAnchor { .. } => "an alias has no anchor",
        _ => "",
    };
    Error::new(
        format!("{location}: this is not valid YAML"),
        "check the indentation there, and quote a value that starts with `{{`, `*` or `@`, or contains `: `",
    )
    .with_detail(detail)
}

/// A YAML value whose mappings keep the order of their keys, which [`Value`] does not.
pub enum OrderedValue {
    Mapping(Vec<(String, OrderedValue)>),
    Other(Value),
}

impl From<OrderedValue> for Value {
    fn from(value: OrderedValue) -> Self {
        match value {
            OrderedValue::Mapping(entries) => entries.into_iter().collect(),
            OrderedValue::Other(value) => value,
        }
    }
}

impl<'de> Deserialize<'de> for OrderedValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OrderedValueVisitor)
    }
}

struct OrderedValueVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<OrderedValue, E> {
            Ok(OrderedValue::Other(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for OrderedValueVisitor {
    type Value = OrderedValue;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a YAML value")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<OrderedValue, E> {
        Ok(OrderedValue::Other(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<OrderedValue, A::Error> {
        Value::deserialize(serde::de::value::SeqAccessDeserializer::new(items)).map(OrderedValue::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<OrderedValue, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(OrderedValue::Mapping)
    }
}
