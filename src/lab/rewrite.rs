//! Rewrites the user's inventory to point to the lab, and finds a lab's directory from the rewritten file.

use std::{io::ErrorKind, net::Ipv4Addr, path::Path};

use serde_json::{Map, Value, json};

use super::{
    Driver, Lab,
    directory::LabDirectory,
    forward::{self, ssh_route_name},
    keys,
};
use crate::{
    inventory::{Document, Ssh},
    model::{ClusterName, Context, Endpoint, Error, Result},
};

/// Starts the first line of every lab inventory. The lab's directory follows as a JSON string.
const LAB_MARKER: &str = "# kprov lab: ";

/// Returns whether `lab up` wrote the file at `path`.
pub fn is_lab_inventory(path: &Path) -> bool {
    fs_err::read_to_string(path).is_ok_and(|text| parse_lab_marker(&text).is_some())
}

pub(super) fn parse_lab_marker(inventory: &str) -> Option<LabDirectory> {
    let quoted = inventory.lines().find_map(|line| line.strip_prefix(LAB_MARKER))?;
    LabDirectory::from_path(serde_json::from_str(quoted).ok()?)
}

/// Returns the directory that `lab_inventory` names, or a new lab's directory if the file is missing or
/// empty.
pub(super) fn find_lab_directory(lab_inventory: &Path, state_dir: &Path) -> Result<LabDirectory> {
    match fs_err::read(lab_inventory) {
        Ok(text) if !text.is_empty() => {
            parse_lab_marker(&String::from_utf8_lossy(&text)).ok_or_else(|| not_a_lab_error(lab_inventory))
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => LabDirectory::for_inventory(lab_inventory, state_dir),
    }
}

pub(super) fn not_a_lab_error(path: &Path) -> Error {
    Error::new(
        format!("{} is not a lab's inventory", path.display()),
        "pass the file that `kprov lab up` wrote; for a new lab, pass `-o` a file that does not exist yet",
    )
}

/// Appends `-lab` to the cluster's name, truncating the name to keep the result within 63 characters.
pub(super) fn derive_lab_name(cluster: &ClusterName) -> Result<ClusterName> {
    const SUFFIX: &str = "-lab";
    let name = cluster.as_str();
    let truncated = name[..name.len().min(63 - SUFFIX.len())].trim_end_matches('.');
    format!("{truncated}{SUFFIX}").parse().map_err(Error::internal)
}

pub(super) fn render_lab_inventory(original: &Document, lab: &Lab) -> Result<String> {
    let Lab { directory, state } = lab;
    let mut document = original.clone();
    document.cluster.name = state.cluster.clone();

    // Remove every SSH host, jump host and credential of the real machines.
    document.ssh = Ssh {
        user: Some("root".into()),
        key: Some(directory.join(keys::CLIENT_KEY_FILE)),
        known_hosts: Some(directory.join(keys::KNOWN_HOSTS_FILE)),
        config: Some(match state.driver {
            Driver::Container => "/dev/null".into(),
            Driver::Vm => directory.join(keys::VM_SSH_CONFIG_FILE),
        }),
        ..Ssh::default()
    };
    for group in document.groups.values_mut() {
        group.ssh = Ssh::default();
    }
    for node in &mut document.nodes {
        let port = state.get_port(&ssh_route_name(&node.name))?;
        node.ssh = Ssh { host: Some(Ipv4Addr::LOCALHOST.to_string()), port: Some(port), ..Ssh::default() };
    }

    document.artifacts.addon_images = true;
    let api = &mut document.api;
    api.kubeconfig_endpoint = Some(Endpoint::new(Ipv4Addr::LOCALHOST, state.get_port(forward::API_ROUTE)?));
    if let Some(balancer) = api.endpoint.take() {
        api.endpoint = Some(Endpoint::new(state.network.gateway, balancer.port));
        if !api.sans.contains(&balancer.host) {
            api.sans.push(balancer.host);
        }
    }
    if state.driver == Driver::Container {
        apply_container_defaults(&mut document);
    }

    let path = serde_json::to_string(directory.path())
        .or_internal_error("cannot serialise the path of the lab directory")?;
    let body = toml::to_string(&document).or_internal_error("cannot write the lab's inventory")?;
    Ok(format!(
        "{LAB_MARKER}{path}\n# `kprov lab up` rewrites this file, and finds the lab by the line above.\n\n{body}"
    ))
}

/// Adds defaults that stop containerd, the kubelet and kube-proxy from managing the kernel and disk, which
/// container machines share with the host.
fn apply_container_defaults(document: &mut Document) {
    let containerd =
        json!({ "plugins": { "io.containerd.cri.v1.runtime": { "restrict_oom_score_adj": true } } });
    let kubelet = json!({
        "failCgroupV1": false,
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {
            "nodefs.available": "0%",
            "nodefs.inodesFree": "0%",
            "imagefs.available": "0%",
            "imagefs.inodesFree": "0%",
        },
    });
    merge_defaults(&mut document.containerd.config, &containerd);
    merge_defaults(&mut document.kubelet.config, &kubelet);
    merge_defaults(&mut document.kube_proxy.config, &json!({ "conntrack": { "maxPerCore": 0 } }));
}

/// Recursively adds the keys of `defaults` that `config` lacks.
fn merge_defaults(config: &mut Map<String, Value>, defaults: &Value) {
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if let Value::Object(table) = config.entry(key).or_insert_with(|| default.clone()) {
            merge_defaults(table, default);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_settings_override_lab_defaults() {
        let mut config = json!({ "a": { "kept": 1 }, "b": true }).as_object().unwrap().clone();
        merge_defaults(&mut config, &json!({ "a": { "kept": 2, "added": 3 }, "b": false }));
        assert_eq!(Value::Object(config), json!({ "a": { "kept": 1, "added": 3 }, "b": true }));
    }

    #[test]
    fn a_long_cluster_name_is_truncated_to_fit_the_suffix() {
        let name = derive_lab_name(&format!("{}.tail", "a".repeat(58)).parse().unwrap()).unwrap();
        assert_eq!(name.as_str(), format!("{}-lab", "a".repeat(58)));
    }
}
