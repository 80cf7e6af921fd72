//! Reads the variables of one host, and records those that cannot be converted.

use std::{cell::RefCell, str::FromStr};

use serde_json::{Map, Value};

use super::{
    inventory::{Variable, Variables},
    variable_files::VAULT_PREFIX,
};
use crate::{
    import::{
        draft::InventoryDraft,
        values::{CREDENTIAL, INVALID_VALUE, format_scalar, has_credential, split_list},
    },
    model::is_credential_key,
};

const JINJA: &str = "a Jinja expression, which kprov cannot evaluate";
const VAULTED: &str = "encrypted with Ansible Vault";
/// The limit on variable references in one string, including indirect ones. It also ends a cycle.
const MAX_REFERENCES: usize = 32;

pub struct Scope<'a> {
    pub host_name: &'a str,
    pub inventory_directory: &'a str,
    /// In order of decreasing precedence.
    pub layers: Vec<&'a Variables>,
    pub draft: &'a RefCell<InventoryDraft>,
}

impl Scope<'_> {
    pub fn find(&self, name: &str) -> Option<&Variable> {
        self.layers.iter().find_map(|layer| layer.get(name))
    }

    /// Returns the first of `names` that is defined.
    pub fn select_name<'n>(&self, names: &[&'n str]) -> Option<&'n str> {
        names.iter().copied().find(|name| self.find(name).is_some_and(|variable| !variable.value.is_null()))
    }

    /// Lists the variable `name` as omitted, if it is defined.
    pub fn omit(&self, name: &str, reason: &str) {
        self.omit_part(name, "", reason);
    }

    /// Lists a part of the variable `name` as omitted. `suffix` names the part, such as `.key` or `[0]`.
    pub fn omit_part(&self, name: &str, suffix: &str, reason: &str) {
        if let Some(variable) = self.find(name) {
            variable.is_handled.set(true);
            self.draft.borrow_mut().add_omitted(&*variable.source, format!("{name}{suffix}"), reason);
        }
    }

    /// Returns the value of `name` without the parts that cannot be evaluated, or `None` if it is null or blank.
    pub fn read(&self, name: &str) -> Option<Value> {
        let variable = self.find(name)?;
        variable.is_handled.set(true);
        self.evaluate(name, "", &variable.value)
            .filter(|value| value.as_str().is_none_or(|text| !text.trim().is_empty()))
    }

    /// Reads `name`, and lists it as invalid if `convert` rejects it.
    fn read_with<T>(&self, name: &str, convert: impl FnOnce(Value) -> Option<T>) -> Option<T> {
        let converted = convert(self.read(name)?);
        if converted.is_none() {
            self.omit(name, INVALID_VALUE);
        }
        converted
    }

    pub fn read_scalar<T: FromStr>(&self, name: &str) -> Option<T> {
        self.read_with(name, |value| format_scalar(&value)?.parse().ok())
    }

    /// Reads the first of `names` that is defined.
    pub fn read_first<T: FromStr>(&self, names: &[&str]) -> Option<T> {
        self.read_scalar(self.select_name(names)?)
    }

    pub fn is_enabled(&self, name: &str) -> bool {
        let parse_boolean = |value| match format_scalar(&value)?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        };
        self.read_with(name, parse_boolean).unwrap_or(false)
    }

    /// Reads a list of scalars, or a comma-separated string.
    pub fn read_list(&self, name: &str) -> Vec<String> {
        let parse_list = |value| match value {
            Value::Array(items) => items.iter().map(format_scalar).collect(),
            value => Some(split_list(&format_scalar(&value)?).map(String::from).collect()),
        };
        self.read_with(name, parse_list).unwrap_or_default()
    }

    pub fn read_mapping(&self, name: &str) -> Map<String, Value> {
        self.read_with(name, |value| serde_json::from_value(value).ok()).unwrap_or_default()
    }

    /// Reads a mapping of flags or configuration keys, without the entries that may be credentials.
    pub fn read_settings(&self, name: &str) -> Vec<(String, toml::Value)> {
        let convert_entry = |(key, value): (String, Value)| {
            let reason = match toml::Value::try_from(&value) {
                _ if has_credential(&key, &value) => CREDENTIAL,
                Ok(converted) => return Some((key, converted)),
                Err(_) => INVALID_VALUE,
            };
            self.omit_part(name, &format!(".{key}"), reason);
            None
        };
        self.read_mapping(name).into_iter().filter_map(convert_entry).collect()
    }

    /// Evaluates `value`, which is the part `suffix` of the variable `name`.
    fn evaluate(&self, name: &str, suffix: &str, value: &Value) -> Option<Value> {
        match value {
            Value::Null => None,
            Value::String(text) => {
                let mut remaining_references = MAX_REFERENCES;
                let substituted = self.substitute_references(text, &mut remaining_references);
                substituted.inspect_err(|reason| self.omit_part(name, suffix, reason)).ok().map(Value::from)
            }
            Value::Array(items) => {
                let evaluate_item = |(index, item)| self.evaluate(name, &format!("{suffix}[{index}]"), item);
                Some(items.iter().enumerate().filter_map(evaluate_item).collect())
            }
            Value::Object(entries) => {
                let evaluate_entry = |(key, entry): (&String, &Value)| match entry {
                    Value::Null => Some((key.clone(), Value::Null)),
                    _ => Some((key.clone(), self.evaluate(name, &format!("{suffix}.{key}"), entry)?)),
                };
                Some(entries.iter().filter_map(evaluate_entry).collect())
            }
            _ => Some(value.clone()),
        }
    }

    /// Replaces each `{{ name }}` in `text` with that variable's text. `Err` is the reason to omit `text`.
    fn substitute_references(
        &self,
        text: &str,
        remaining_references: &mut usize,
    ) -> Result<String, &'static str> {
        if text.trim_start().starts_with(VAULT_PREFIX) {
            return Err(VAULTED);
        }
        if text.contains("{%") || text.contains("{#") {
            return Err(JINJA);
        }
        let (mut output, mut remaining) = (String::new(), text);
        while let Some((prefix, rest)) = remaining.split_once("{{") {
            let (expression, suffix) = rest.split_once("}}").ok_or(JINJA)?;
            *remaining_references = remaining_references.checked_sub(1).ok_or(JINJA)?;
            output += prefix;
            match expression.trim() {
                "inventory_hostname" => output += self.host_name,
                "inventory_dir" => output += self.inventory_directory,
                name => {
                    let variable = self.find(name).ok_or(JINJA)?;
                    if is_credential_key(name) {
                        return Err(CREDENTIAL);
                    }
                    let referenced_text = format_scalar(&variable.value).ok_or(JINJA)?;
                    output += &self.substitute_references(&referenced_text, remaining_references)?;
                }
            }
            remaining = suffix;
        }
        Ok(output + remaining)
    }
}
