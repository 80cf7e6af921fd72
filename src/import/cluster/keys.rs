//! Finds the cluster's keys in the files that its components' flags name.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    component::{API_SERVER, Component, list_components, parse_yaml},
    flag_rules::{Rule, find_flag_rule},
    paths::{ENCRYPTION_FLAG, derive_key_path},
};
use crate::{
    k8s::object::get_array_items,
    model::{Error, ErrorKind, NodeName, Result, Secret},
    pki::{Ca, KeyFile},
    resource::Blob,
    state::{Installation, Installations},
};

/// Returns the encryption providers of `api_server`, if kprov can manage them: they cover only Secrets, and have
/// their keys in the file. Without a file, Secrets are stored as plain text.
pub(super) fn find_managed_providers(api_server: &Component, installation: &Installation) -> Option<Value> {
    let Some(file) = api_server.read_flag_file(ENCRYPTION_FLAG, installation) else {
        return api_server.get_flag(ENCRYPTION_FLAG).is_none().then(|| json!([{ "identity": {} }]));
    };
    let config = parse_yaml(file)?;
    let [entry] = get_array_items(&config["resources"]) else { return None };
    let has_kms = get_array_items(&entry["providers"]).iter().any(|provider| !provider["kms"].is_null());
    (entry["resources"] == json!(["secrets"]) && !has_kms).then(|| entry["providers"].clone())
}

/// Each key's contents, with a node and path that have them.
#[derive(Default)]
struct KeyCollector(BTreeMap<KeyFile, (String, String)>);

impl KeyCollector {
    fn add_key(&mut self, key: KeyFile, contents: &[u8], node: &NodeName, path: &str) -> Result<()> {
        let (text, location) = (String::from_utf8_lossy(contents), format!("{path} on {node}"));
        let (known_text, known_location) =
            self.0.entry(key).or_insert_with(|| (text.to_string(), location.clone()));
        if known_text.trim() == text.trim() {
            return Ok(());
        }
        let fix = "finish any key rotation, so that every component has the same keys, and check that the nodes are of one cluster";
        Err(create_error(format!("{location} differs from {known_location}"), fix))
    }

    fn add_component_keys(
        &mut self,
        node: &NodeName,
        component: &Component,
        installation: &Installation,
    ) -> Result<()> {
        let read_file = |path: &str| installation.files.get(path).map(|file: &Blob| &*file.bytes);
        for (name, values) in &component.flags {
            let Some(Rule::Key(key)) = find_flag_rule(component.name, name) else { continue };
            for path in
                values.iter().filter(|value| !value.is_empty()).map(|value| component.to_host_path(value))
            {
                let missing_error = || {
                    create_error(
                        format!("{path} is missing on {node}, and {} reads it", component.name),
                        "restore that file",
                    )
                };
                self.add_key(key, read_file(&path).ok_or_else(missing_error)?, node, &path)?;
                if let (KeyFile::TrustBundle(ca), Some(key_path)) = (key, derive_key_path(&path))
                    && let Some(contents) = read_file(&key_path)
                {
                    self.add_key(KeyFile::SigningKey(ca), contents, node, &key_path)?;
                }
            }
        }
        if component.name == API_SERVER {
            // Where the inventory keeps the user's own file, these providers are unused.
            let providers =
                find_managed_providers(component, installation).unwrap_or(json!([{ "identity": {} }]));
            let config = json!({ "resources": [{ "providers": providers }] }).to_string();
            self.add_key(KeyFile::EncryptionConfig, config.as_bytes(), node, "the encryption configuration")?;
        }
        Ok(())
    }
}

fn create_error(problem: String, fix: &str) -> Error {
    Error::new(format!("the cluster cannot be adopted: {problem}"), fix).with_kind(ErrorKind::PreflightFailed)
}

/// Returns the cluster's key files. Fails if one is missing, or if two components disagree on one.
pub fn collect_keys(installations: &Installations) -> Result<BTreeMap<KeyFile, Secret>> {
    let mut collector = KeyCollector::default();
    for (node, installation) in installations {
        list_components(installation)
            .iter()
            .try_for_each(|component| collector.add_component_keys(node, component, installation))?;
    }
    let keys = collector.0;
    if !keys.contains_key(&KeyFile::EncryptionConfig) {
        return Err(create_error(
            "no node has kubeadm's static pod of the API server".into(),
            "list the masters of a kubeadm or Kubespray cluster in the inventory",
        ));
    }
    if let Some(ca) = Ca::ALL.into_iter().find(|ca| !keys.contains_key(&KeyFile::SigningKey(*ca))) {
        let location =
            keys.get(&KeyFile::TrustBundle(ca)).map_or("its certificate", |(_, location)| location);
        return Err(create_error(
            format!("no node has the key of the CA `{}`", ca.common_name()),
            &format!("put the key beside {location}"),
        ));
    }
    Ok(keys.into_iter().map(|(key, (text, _))| (key, Secret::new(text))).collect())
}
