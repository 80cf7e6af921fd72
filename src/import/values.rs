//! The conversions of single values that the importers share.

use serde_json::Value;

use super::draft::InventoryDraft;
use crate::{
    inventory::SUPPORTED_MINORS,
    model::{ClusterName, Version, is_credential_key},
};

/// The reasons for which a setting is omitted.
pub const NOT_CONVERTED: &str = "not converted";
pub const INVALID_VALUE: &str = "invalid value";
pub const CREDENTIAL: &str = "may contain a credential, which is never copied";

/// The release of the example inventory.
const DEFAULT_KUBERNETES: Version = Version::new(1, 37, 4);
const MAX_NAME_LENGTH: usize = 63;

/// Returns the text of a string, number or boolean.
pub fn format_scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().into()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Splits a comma-separated list, and drops its empty items.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Whether `text` may be a URL with a password, with or without a scheme.
pub fn has_url_credentials(text: &str) -> bool {
    text.rsplit_once('@').is_some_and(|(prefix, _)| prefix.contains(':'))
}

/// Whether `text` is a private key itself, in place of its path.
pub fn is_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY")
}

/// Whether the flag or configuration key `name` may have a credential in `value`.
pub fn has_credential(name: &str, value: &Value) -> bool {
    match value {
        Value::String(text) => is_credential_key(name) || has_url_credentials(text),
        Value::Number(_) => is_credential_key(name),
        Value::Array(items) => items.iter().any(|item| has_credential(name, item)),
        Value::Object(entries) => entries.iter().any(|(key, entry)| has_credential(key, entry)),
        Value::Null | Value::Bool(_) => false,
    }
}

/// Converts `text` into a node or cluster name: lower case, with `-` for each invalid character.
pub fn sanitize_name(text: &str) -> String {
    let name = text.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let name = if name.len() > MAX_NAME_LENGTH { name.split('.').next().unwrap_or_default() } else { &name };
    name.trim_matches(['-', '.']).into()
}

/// Sets `cluster.name` to the sanitized `name`, or to a default if that is invalid.
pub fn set_cluster_name(draft: &mut InventoryDraft, name: &str) {
    let name = sanitize_name(name);
    draft.set(&["cluster", "name"], if name.parse::<ClusterName>().is_ok() { &name } else { "imported" });
    draft.add_comment(&["cluster", "name"], "Choose the name now. It cannot change later.");
}

/// Sets `cluster.kubernetes` to `version` if kprov supports it. Otherwise sets a default, and lists the setting
/// `name` of `source` as omitted.
pub fn set_kubernetes_version(
    draft: &mut InventoryDraft,
    version: Option<Version>,
    source: &str,
    name: &str,
) {
    const PATH: [&str; 2] = ["cluster", "kubernetes"];
    let cause = match version {
        Some(version) if version.major == 1 && SUPPORTED_MINORS.contains(&version.minor) => {
            return draft.set(&PATH, version.to_string());
        }
        Some(version) => {
            let (oldest, newest) = SUPPORTED_MINORS.into_inner();
            format!("kprov supports Kubernetes 1.{oldest} to 1.{newest}, not {version}")
        }
        None => "no version was found".into(),
    };
    draft.set(&PATH, DEFAULT_KUBERNETES.to_string());
    draft.add_comment(&PATH, format!("A default: {cause}."));
    draft.add_omitted(source, name, format!("{cause}, so `cluster.kubernetes` is {DEFAULT_KUBERNETES}"));
}
