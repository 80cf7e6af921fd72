//! Finds credentials in objects and text by their structure, and hides them.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::{
    Error,
    credential_key::{is_credential_key, is_reference_key},
};

const HIDDEN: &str = "[hidden]";
/// Starts a mask, which has the form `[hidden~ID]`.
const MASK_PREFIX: &str = "[hidden~";
/// A shorter credential is hidden where the structure identifies it, but is not searched for in other text.
const MIN_SEARCH_LENGTH: usize = 4;
/// How many levels of documents inside strings are parsed.
const MAX_EMBEDDING_DEPTH: usize = 2;

/// Replaces credentials with masks. Equal credentials get equal masks, so a diff of two redacted texts still
/// shows which ones changed. [`remove_mask_ids`] then makes all masks equal.
#[derive(Default)]
pub struct Redactor {
    /// The strings to hide wherever they occur.
    search_strings: BTreeSet<String>,
    mask_ids: BTreeMap<String, usize>,
    embedding_depth: usize,
}

impl Redactor {
    /// Hides `secret` wherever it occurs, also in its common encodings.
    pub fn add_secret(&mut self, secret: &str) {
        let json = Value::from(secret).to_string();
        let encodings = [
            secret.into(),
            json[1..json.len() - 1].into(),
            BASE64_STANDARD.encode(secret),
            url::form_urlencoded::byte_serialize(secret.as_bytes()).collect(),
        ];
        let lines = secret.lines().map(str::trim).filter(|line| line.len() >= MIN_SEARCH_LENGTH);
        self.search_strings
            .extend(encodings.into_iter().chain(lines.map(String::from)).filter(|text| !text.is_empty()));
    }

    /// Hides the credentials that `document` contains wherever they occur.
    pub fn add_credentials_of(&mut self, document: &Value) {
        let mut finder = Self { embedding_depth: self.embedding_depth + 1, ..Self::default() };
        finder.redact_document(document);
        for credential in finder.mask_ids.keys().filter(|text| text.len() >= MIN_SEARCH_LENGTH) {
            self.add_secret(credential);
        }
    }

    /// Returns a copy of `document`, such as a Kubernetes object, with its credentials masked.
    pub fn redact_document(&mut self, document: &Value) -> Value {
        let mut document = document.clone();
        let kind = document["kind"].as_str().unwrap_or_default().to_owned();
        let Some(fields) = document.as_object_mut().filter(|_| !kind.is_empty()) else {
            self.redact_value(&mut document, false);
            return document;
        };
        for (key, value) in fields {
            match (kind.as_str(), key.as_str(), value) {
                ("Secret", "data" | "stringData", Value::Object(entries)) => {
                    entries.values_mut().for_each(|entry| self.redact_value(entry, true));
                }
                // A schema describes credentials, and holds none.
                ("CustomResourceDefinition", "spec", _) => {}
                (_, _, value) => self.redact_value(value, is_credential_key(key)),
            }
        }
        document
    }

    /// Masks the credentials in `value`. With `is_credential`, every scalar but a reference is one.
    fn redact_value(&mut self, value: &mut Value, is_credential: bool) {
        match value {
            Value::String(text) if is_credential && !text.is_empty() => *text = self.create_mask(text),
            Value::Number(number) if is_credential => *value = self.create_mask(&number.to_string()).into(),
            Value::Number(number) if self.search_strings.contains(&number.to_string()) => {
                self.redact_value(value, true);
            }
            Value::String(text) => *text = self.redact_text(text),
            Value::Array(items) => {
                let mut follows_credential_flag = false;
                for item in items {
                    let flag = item.as_str().filter(|text| text.starts_with('-'));
                    let is_flag_value = follows_credential_flag && flag.is_none();
                    follows_credential_flag =
                        flag.is_some_and(|flag| !flag.contains('=') && is_credential_key(flag));
                    self.redact_value(item, is_credential || is_flag_value);
                }
            }
            Value::Object(fields) => {
                let has_credential_name = ["name", "key"]
                    .iter()
                    .any(|key| fields.get(*key).and_then(Value::as_str).is_some_and(is_credential_key));
                for (key, field) in fields {
                    // An `auth` table holds settings, whereas an `auth` string holds a login.
                    let is_credential = is_credential_key(key) && !(key == "auth" && field.is_object())
                        || is_credential && !is_reference_key(key)
                        || has_credential_name && key == "value";
                    self.redact_value(field, is_credential);
                }
            }
            _ => {}
        }
    }

    /// Returns `text`, such as a configuration file or a log, with its credentials masked.
    pub fn redact_text(&mut self, text: &str) -> String {
        if self.embedding_depth < MAX_EMBEDDING_DEPTH
            && text.contains(':')
            && (text.contains('\n') || text.starts_with(['{', '[']))
            && let Ok(document @ (Value::Object(_) | Value::Array(_))) = serde_saphyr::from_str(text)
        {
            self.add_credentials_of(&document);
        }
        let mut is_in_private_key = false;
        let mut redact_line = |line: &str| {
            is_in_private_key |= line.contains("-----BEGIN") && line.contains("PRIVATE KEY");
            let value_index = if is_in_private_key { Some(0) } else { find_credential_value(line) };
            is_in_private_key &= !line.contains("-----END");
            let (visible, value) = line.split_at(value_index.unwrap_or(line.len()));
            let ranges =
                self.find_search_strings(visible).into_iter().chain(find_url_logins(visible)).collect();
            let visible = replace_ranges(visible, ranges, |credential| self.create_mask(credential));
            if value.is_empty() {
                visible
            } else {
                visible + &self.create_mask(value.trim_matches(['"', '\'', ',', '\r']))
            }
        };
        text.split('\n').map(&mut redact_line).collect::<Vec<_>>().join("\n")
    }

    /// Returns `message` without the strings that this redactor searches for.
    pub fn redact_message(&self, message: &str) -> String {
        replace_ranges(message, self.find_search_strings(message), |_| HIDDEN.into())
    }

    /// Like [`Self::redact_message`], for the reason and the detail of `error`.
    pub fn redact_error(&self, error: Error) -> Error {
        Error {
            reason: self.redact_message(&error.reason),
            detail: self.redact_message(&error.detail),
            ..error
        }
    }

    /// Returns the start and end of each occurrence of a search string in `text`.
    fn find_search_strings(&self, text: &str) -> Vec<(usize, usize)> {
        let occurrences = self.search_strings.iter().flat_map(|secret| text.match_indices(secret.as_str()));
        occurrences.map(|(start, found)| (start, start + found.len())).collect()
    }

    fn create_mask(&mut self, credential: &str) -> String {
        let next_id = self.mask_ids.len();
        format!("{MASK_PREFIX}{}]", self.mask_ids.entry(credential.into()).or_insert(next_id))
    }
}

/// Replaces each of the `ranges` of `text`, which may overlap, with its mask.
fn replace_ranges(
    text: &str,
    mut ranges: Vec<(usize, usize)>,
    mut create_mask: impl FnMut(&str) -> String,
) -> String {
    ranges.sort_by_key(|(start, end)| (*start, std::cmp::Reverse(*end)));
    let (mut masked, mut index) = (String::new(), 0);
    for (start, end) in ranges {
        if start >= index {
            masked.extend([&text[index..start], &create_mask(&text[start..end])]);
        }
        index = index.max(end);
    }
    masked + &text[index..]
}

/// Returns the start and end of the user information of each URL in `line`.
fn find_url_logins(line: &str) -> impl Iterator<Item = (usize, usize)> {
    line.match_indices("://").filter_map(|(index, separator)| {
        let start = index + separator.len();
        let authority = line[start..].split(['/', ' ', '"', '\'']).next()?;
        Some((start, start + authority.rfind('@')?))
    })
}

/// Replaces each mask in `text` with `[hidden]`.
pub fn remove_mask_ids(text: &str) -> String {
    let mut segments = text.split(MASK_PREFIX);
    let first = segments.next().unwrap_or_default().to_owned();
    segments.fold(first, |text, segment| {
        text + HIDDEN + segment.split_once(']').map_or(segment, |(_, rest)| rest)
    })
}

/// Returns the index of the value that follows a credential's key in `line`, as in `password = x`,
/// `--token x` or `<secret>x`.
fn find_credential_value(line: &str) -> Option<usize> {
    let is_key_character = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    let mut rest = line;
    let mut is_first_word = true;
    loop {
        let tail = &rest[rest.find(is_key_character)?..];
        let word;
        (word, rest) = tail.split_at(tail.find(|c| !is_key_character(c)).unwrap_or(tail.len()));
        let takes_next_word = is_first_word || word.starts_with('-') || word.eq_ignore_ascii_case("bearer");
        is_first_word = false;
        let value = (rest.trim_start_matches(['"', '\'', '\\', ']', ' ']).strip_prefix(['=', ':', '>']))
            .or(rest.strip_prefix(' ').filter(|_| takes_next_word))
            .map(str::trim_start);
        if let Some(value) = value
            && !["", "|", "{", "true", "false"].contains(&value.trim_end())
            && is_credential_key(word)
        {
            return Some(line.len() - value.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn redact(document: &Value) -> String {
        remove_mask_ids(&Redactor::default().redact_document(document).to_string())
    }

    #[test]
    fn credentials_are_hidden_in_every_structure() {
        for document in [
            json!({ "env": [{ "name": "DB_PASSWORD", "value": "hush-one" }] }),
            json!({ "kind": "ConfigMap", "data": { "API_KEY": "hush-one", "clientSecret": "hush" } }),
            json!({ "kind": "Secret", "stringData": { "name": "hush" } }),
            json!({ "credentials": { "primary": ["hush"] } }),
            json!({ "args": ["--token=hush", "--db-pass", "hush", "run --password hush"] }),
            json!({ "url": "postgres://app:hush@db/app" }),
            json!({ "app.ini": "[db]\npassword = hush\nrequirepass hush\n<apiKey>hush</apiKey>" }),
            json!({ "app.yaml": "env:\n- value: hush-one\n  name: TOKEN\npassword: |\n  hush-two\n  hush-three\n" }),
            json!({ "app.json": "{\"env\": [{\"name\": \"TOKEN\", \"value\": \"hush-one\"}]}" }),
            json!({ "pem": "-----BEGIN EC PRIVATE KEY-----\nhush\n-----END EC PRIVATE KEY-----" }),
            json!({ "header": "Authorization: Bearer hush" }),
        ] {
            let redacted = redact(&document);
            assert!(!redacted.contains("hush") && redacted.contains(HIDDEN), "{redacted}");
        }
    }

    #[test]
    fn settings_and_references_stay_visible() {
        let document = json!({
            "automountServiceAccountToken": false,
            "imagePullSecrets": [{ "name": "registry" }],
            "env": [{ "name": "TOKEN", "valueFrom": { "secretKeyRef": { "name": "app", "key": "token" } } }],
            "args": ["--tls-private-key-file=/tls.key", "--authorization-mode=RBAC", "--port", "80"],
            "topologyKey": "zone",
            "url": "https://example.com/a@b",
        });
        assert_eq!(redact(&document), document.to_string());
    }

    #[test]
    fn a_known_secret_is_hidden_in_each_encoding() {
        let mut redactor = Redactor::default();
        redactor.add_secret("a\"b&c");
        let message = redactor.redact_message("a\"b&c, a\\\"b&c, YSJiJmM=, a%22b%26c.");
        assert_eq!(message, "[hidden], [hidden], [hidden], [hidden].");
    }
}
