//! A chart's `values` and `secret_values`.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    problem::{ProblemCollector, SourceLocation},
    values::SecretRef,
};
use crate::model::{escape_pointer_segment, is_credential_key};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "values are a table, a file or a list of those; write values = { … } or values = \"values.yaml\""
)]
pub enum Values {
    File(PathBuf),
    Table(Map<String, Value>),
    List(Vec<Values>),
}

impl Values {
    /// The files, in the order of merging.
    pub(super) fn list_files_mut(&mut self) -> Vec<&mut PathBuf> {
        match self {
            Self::File(path) => vec![path],
            Self::Table(_) => Vec::new(),
            Self::List(layers) => layers.iter_mut().flat_map(Self::list_files_mut).collect(),
        }
    }

    /// Reports each table that looks like a reference to a secret. Helm would receive it as a map.
    pub(super) fn check_secret_references(&self, location: &SourceLocation, problems: &mut ProblemCollector) {
        let mut pending = match self {
            Self::File(_) => return,
            Self::Table(table) => vec![(String::new(), location.clone(), table)],
            Self::List(layers) => {
                let layers = layers.iter().enumerate();
                return layers.for_each(|(index, layer)| {
                    layer.check_secret_references(&location.join(index), problems)
                });
            }
        };
        while let Some((prefix, location, table)) = pending.pop() {
            for (key, child) in table.iter().filter_map(|(key, value)| Some((key, value.as_object()?))) {
                let (path, location) = (format!("{prefix}{}", key.replace('.', "\\.")), location.join(key));
                let entry = child
                    .iter()
                    .next()
                    .filter(|(source, _)| child.len() == 1 && ["env", "file"].contains(&source.as_str()));
                let Some((source, Value::String(name))) = entry else {
                    pending.push((path + ".", location, child));
                    continue;
                };
                let is_variable = source == "env"
                    && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
                let message = format!(
                    "`values` would pass this table to Helm as it is; to pass a secret, write \
                     secret_values = {{ '{path}' = {{ {source} = {name:?} }} }}, or else move the table to a values file"
                );
                if source == "env" && is_credential_key(key) {
                    problems.add_error(&location, message);
                } else if is_variable || is_credential_key(key) {
                    problems.add_warning(&location, message);
                }
            }
        }
    }
}

/// Secrets by their path in the values, written as for `helm --set`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Table")]
#[schemars(!try_from)]
pub struct SecretValues(pub BTreeMap<String, SecretRef>);

impl TryFrom<toml::Table> for SecretValues {
    type Error = String;

    /// TOML reads an unquoted `a.b` as nested tables, which mean the same as the quoted key.
    fn try_from(table: toml::Table) -> Result<Self, String> {
        let (mut secrets, mut pending): (_, Vec<_>) = (BTreeMap::new(), table.into_iter().collect());
        while let Some((path, value)) = pending.pop() {
            match value {
                toml::Value::Table(children)
                    if !children.is_empty() && children.values().all(toml::Value::is_table) =>
                {
                    pending.extend(
                        children
                            .into_iter()
                            .map(|(key, child)| (format!("{path}.{}", key.replace('.', "\\.")), child)),
                    );
                }
                _ => {
                    let reference = SecretRef::try_from(value)?;
                    parse_path(&path)?;
                    secrets.insert(path, reference);
                }
            }
        }
        Ok(Self(secrets))
    }
}

enum Segment {
    Key(String),
    Index(usize),
}

/// Parses a path such as `a.b[0].c\.d`.
fn parse_path(path: &str) -> Result<Vec<Segment>, String> {
    let error = || {
        format!(
            "`{path}` is not a path in the values; write it like \"database.password\" or \"users[0].token\""
        )
    };
    let mut segments = Vec::new();
    for part in path.replace("\\.", "\0").split('.') {
        let mut pieces = part.split('[');
        let key = pieces.next().filter(|key| !key.is_empty()).ok_or_else(error)?;
        segments.push(Segment::Key(key.replace('\0', ".")));
        for piece in pieces {
            segments.push(Segment::Index(
                piece.strip_suffix(']').and_then(|index| index.parse().ok()).ok_or_else(error)?,
            ));
        }
    }
    Ok(segments)
}

/// Sets `path` in `values` to `text`, and returns the path as a JSON pointer.
pub fn set_value(mut values: &mut Value, path: &str, text: &str) -> Result<String, String> {
    let mut pointer = String::new();
    for segment in parse_path(path)? {
        values = match segment {
            Segment::Key(key) => {
                pointer.extend(["/", &escape_pointer_segment(&key)]);
                if !values.is_object() {
                    *values = json!({});
                }
                &mut values[key]
            }
            Segment::Index(index) => {
                pointer += &format!("/{index}");
                values
                    .get_mut(index)
                    .ok_or_else(|| format!("`values` has no list item {index} for `{path}`"))?
            }
        };
    }
    *values = text.into();
    Ok(pointer)
}
