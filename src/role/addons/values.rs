//! Merges a chart's `values` and `secret_values`.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{
    inventory::{AddonEntry, Cluster, SecretRef, Values, merge_tables, set_value},
    k8s::manifest,
    model::{Digest, Error, Result, Secret},
    resource::Blob,
};

/// The fields of [`Chart`](crate::resource::chart::Chart) that describe its values.
pub(super) struct ChartValues {
    pub blob: Blob,
    pub public_digest: Digest,
    pub secrets: BTreeMap<String, Result<Secret>>,
}

/// Merges `layer` over `values`.
pub(super) fn merge_values(values: &mut Map<String, Value>, layer: &Values, cluster: &Cluster) -> Result<()> {
    match layer {
        Values::Table(table) => merge_tables(values, table),
        Values::List(layers) => layers.iter().try_for_each(|layer| merge_values(values, layer, cluster))?,
        Values::File(path) => {
            let name = path.display().to_string();
            match manifest::parse_value(&name, cluster.files.get(path).map_or(&[], |bytes| bytes))? {
                Value::Null => {}
                Value::Object(table) => merge_tables(values, &table),
                _ => {
                    return Err(Error::new(
                        format!("the values in {name} are not a table"),
                        "make the top level of the `values` file a YAML mapping",
                    ));
                }
            }
        }
    }
    Ok(())
}

/// Sets the `secret_values` of `entry` in `values`. `available_secrets` omits those that cannot be read.
pub(super) fn add_secrets(
    entry: &AddonEntry,
    values: &Map<String, Value>,
    available_secrets: &BTreeMap<SecretRef, Secret>,
) -> Result<ChartValues> {
    let (mut values, mut public_values) = (Value::from(values.clone()), Value::from(values.clone()));
    let mut secrets = BTreeMap::new();
    let to_path_error =
        |reason| Error::new(format!("{}: {reason}", entry.name), "correct the key in `secret_values`");
    for (path, reference) in &entry.secret_values.0 {
        let secret = available_secrets.get(reference).filter(|secret| !secret.expose().is_empty());
        set_value(&mut public_values, path, "[secret]").map_err(to_path_error)?;
        let pointer =
            set_value(&mut values, path, secret.map_or("", Secret::expose)).map_err(to_path_error)?;
        secrets.insert(
            pointer,
            secret.cloned().ok_or_else(|| create_missing_secret_error(entry, path, reference)),
        );
    }
    Ok(ChartValues {
        blob: Blob::new_secret(values.to_string().into_bytes()),
        public_digest: Digest::compute(public_values.to_string()),
        secrets,
    })
}

fn create_missing_secret_error(entry: &AddonEntry, path: &str, reference: &SecretRef) -> Error {
    let (source, fix) = match reference {
        SecretRef::Env(name) => (format!("${name}, which is empty or not set"), format!("export {name}")),
        SecretRef::File(file) => (
            format!("{}, which is empty or unreadable", file.display()),
            "save the secret in that file as UTF-8 text".into(),
        ),
    };
    Error::new(format!("the add-on {} takes `{path}` from {source}", entry.name), fix)
}
