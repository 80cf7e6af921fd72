//! Deserializes the TOML tree into a `Document`, and reports every unknown, missing or mistyped key.

use serde::Deserialize;
use toml::de::{DeTable, DeValue, Deserializer};

use super::{
    Document,
    problem::{MAX_PROBLEMS, ProblemCollector, Severity},
};
use crate::model::find_closest_match;

/// Serde stops at its first error, so each invalid entry is removed from the tree before the next attempt.
pub(super) fn deserialize_document(problems: &mut ProblemCollector) -> Option<Document> {
    // Keys that were removed or misspelled, and must not also be reported as missing.
    let mut reported_keys = Vec::new();
    for _ in 0..2 * MAX_PROBLEMS {
        let error = match Document::deserialize(Deserializer::from(problems.tree.clone())) {
            Ok(document) => return Some(document),
            Err(error) => error,
        };
        let span = error.span().unwrap_or(0..0);
        let quoted: Vec<_> = error.message().split('`').skip(1).step_by(2).collect();
        let message = match (error.message().split(" `").next(), quoted.as_slice()) {
            (Some("missing field"), [key]) if reported_keys.iter().any(|known| known == key) => None,
            (Some("missing field"), ["cluster"]) => {
                Some("[cluster] is missing; add it, with `name` and `kubernetes`".into())
            }
            (Some("missing field"), ["nodes"]) => {
                Some("there are no nodes; add a [[nodes]] entry for each machine".into())
            }
            (Some("missing field"), [key]) => Some(format!("`{key}` is missing; add it to this table")),
            (Some(kind @ ("unknown field" | "unknown variant")), [name, known @ ..]) => {
                let kind = if kind == "unknown field" { "key" } else { "choice" };
                Some(match find_closest_match(name, known.iter().copied()) {
                    Some(suggestion) => {
                        reported_keys.push(suggestion.to_owned());
                        format!("there is no {kind} `{name}` here; did you mean `{suggestion}`?")
                    }
                    None => format!("there is no {kind} `{name}` here; use one of {}", known.join(", ")),
                })
            }
            _ => Some(rewrite_type_error(error.message())),
        };
        if let Some(message) = message {
            problems.push(Severity::Error, span.clone(), &message);
        }
        reported_keys.push(remove_entry(problems.tree.get_mut(), &span)?);
    }
    None
}

/// Rewrites serde's "invalid type" and "invalid value" messages in TOML terms. Other messages are unchanged.
fn rewrite_type_error(message: &str) -> String {
    let Some((actual, expected)) = message.rsplit_once(", expected ") else { return message.into() };
    let actual = actual.trim_start_matches("invalid type: ").trim_start_matches("invalid value: ");
    let actual = match actual {
        "sequence" => "a list".into(),
        "map" => "a table".into(),
        _ => actual.strip_prefix("floating point").map_or(actual.into(), |value| format!("number{value}")),
    };
    let expected = match expected {
        "a string" | "path string" => "a quoted string",
        "a sequence" => "a list, in [ ], or an entry under a [[double-bracket]] heading",
        "a map" => "a table",
        "u8" => "an integer from 0 to 255",
        "u16" => "an integer from 0 to 65535",
        "u32" => "a non-negative integer",
        "a nonzero u16" => "an integer from 1 to 65535",
        other => other,
    };
    format!("{actual} is not valid for this key; write {expected}")
}

/// Removes the innermost entry at `span` and returns its key.
fn remove_entry(table: &mut DeTable, span: &std::ops::Range<usize>) -> Option<String> {
    if let Some(key) = table.iter_mut().find_map(|(_, value)| remove_nested_entry(value.get_mut(), span)) {
        return Some(key);
    }
    let key = table
        .iter()
        .find(|(key, value)| key.span() == *span || value.span() == *span)?
        .0
        .get_ref()
        .to_string();
    table.remove(key.as_str());
    Some(key)
}

/// Removes the innermost entry at `span` from a table or array. An array element has the empty key.
fn remove_nested_entry(value: &mut DeValue, span: &std::ops::Range<usize>) -> Option<String> {
    match value {
        DeValue::Table(table) => remove_entry(table, span),
        DeValue::Array(items) => {
            items.iter_mut().find_map(|item| remove_nested_entry(item.get_mut(), span)).or_else(|| {
                let index = items.iter().position(|item| item.span() == *span)?;
                *items = items[..index].iter().chain(&items[index + 1..]).cloned().collect();
                Some(String::new())
            })
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_invalid_value_is_quoted_unchanged() {
        let message = super::rewrite_type_error("invalid type: string \"bitmap\", expected u16");
        assert!(message.starts_with("string \"bitmap\" is not valid"), "{message}");
    }
}
