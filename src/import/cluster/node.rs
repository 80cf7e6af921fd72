//! Derives one node's identity, roles, labels and taints, and checks what else runs on it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    component::{
        API_SERVER, CONTAINERD, CONTROLLER_MANAGER, Component, ETCD, KUBELET, SCHEDULER, list_components,
        parse_flags, parse_yaml,
    },
    findings::Findings,
    paths::SUPER_ADMIN_KUBECONFIG,
};
use crate::{
    k8s::{node::NodeView, object::get_array_items},
    model::{NodeName, Role, Version},
    resource::adoption::{MANIFEST_DIRECTORY, STATIC_PODS, get_manifest_path},
    state::Installation,
};

const MASTER_KEY: &str = "node-role.kubernetes.io/control-plane";
/// The labels and taints that the kubelet or a controller maintains, by a part of their key's prefix.
const CONTROLLER_PREFIXES: [&str; 6] = ["kubernetes.io", "k8s.io", "kprov", "csi", "nvidia.com", "cilium.io"];
/// The oldest containerd whose `ctr` imports images as kprov asks.
const MIN_CONTAINERD_VERSION: Version = Version::new(1, 7, 0);

/// Returns the roles that the components of `installation` show. Any node with a kubelet counts as a worker.
pub fn detect_roles(installation: &Installation) -> BTreeSet<Role> {
    let find_role = |component: Component| {
        [(ETCD, Role::Etcd), (API_SERVER, Role::Master), (KUBELET, Role::Worker)]
            .into_iter()
            .find(|(name, _)| *name == component.name)
    };
    list_components(installation).into_iter().filter_map(find_role).map(|(_, role)| role).collect()
}

pub(super) fn has_master_taint(node: &NodeView) -> bool {
    get_array_items(&node.as_json()["spec"]["taints"])
        .iter()
        .any(|taint| taint["key"] == MASTER_KEY && taint["effect"] == "NoSchedule")
}

/// Whether a user set the label or taint `key`. Others stay on the Node, and kprov leaves them to their owner.
fn is_user_key(key: &str) -> bool {
    let Some((prefix, name)) = key.split_once('/') else { return true };
    match prefix {
        "node-role.kubernetes.io" => !["control-plane", "worker"].contains(&name),
        "topology.kubernetes.io" => true,
        _ => !CONTROLLER_PREFIXES.iter().any(|known| prefix.contains(known)),
    }
}

pub(super) fn list_labels(node: &NodeView) -> BTreeMap<String, String> {
    // The roles would set their labels to an empty value.
    let has_role_value =
        |key: &str, value: &str| key.starts_with("node-role.kubernetes.io/") && !value.is_empty();
    node.metadata
        .labels
        .clone()
        .into_iter()
        .filter(|(key, value)| is_user_key(key) || has_role_value(key, value))
        .collect()
}

pub(super) fn list_taints(node: &NodeView) -> Vec<String> {
    let format_taint = |taint: &Value| {
        let value = taint["value"].as_str().map(|value| format!("={value}")).unwrap_or_default();
        Some(format!(
            "{}{value}:{}",
            taint["key"].as_str().filter(|key| is_user_key(key))?,
            taint["effect"].as_str()?
        ))
    };
    get_array_items(&node.as_json()["spec"]["taints"]).iter().filter_map(format_taint).collect()
}

/// Returns containerd's data directory, and checks that containerd is the node's runtime.
pub(super) fn inspect_runtime(
    name: &NodeName,
    node: &NodeView,
    installation: &Installation,
    findings: &mut Findings,
) -> Option<String> {
    let runtime =
        node.as_json()["status"]["nodeInfo"]["containerRuntimeVersion"].as_str().unwrap_or_default();
    let version = runtime
        .strip_prefix("containerd://")
        .and_then(|version| version.split(['-', '+', '~']).next()?.parse::<Version>().ok());
    let Some(process) =
        installation.processes.get(CONTAINERD).filter(|_| version >= Some(MIN_CONTAINERD_VERSION))
    else {
        findings.add_blocker(
            Some(name),
            format!("the runtime {runtime}"),
            format!("kprov needs containerd {MIN_CONTAINERD_VERSION} or later, as containerd.service"),
        );
        return None;
    };
    findings.add_note(
        Some(name),
        "containerd and its configuration",
        "stays until `adoption.keep_containerd` is deleted",
    );
    let root_flag = parse_flags(process.arguments.get(1..).unwrap_or_default())
        .remove("root")
        .and_then(|mut values| values.pop());
    root_flag
        .or_else(|| Some(process.query_output.parse::<toml::Table>().ok()?.get("root")?.as_str()?.into()))
}

/// Checks that the node has each component once, and a whole control plane or none.
pub(super) fn check_components(
    name: &NodeName,
    installation: &Installation,
    components: &[Component],
    findings: &mut Findings,
) {
    let count_instances = |part: &str| components.iter().filter(|component| component.name == part).count();
    if [CONTROLLER_MANAGER, SCHEDULER].iter().any(|part| count_instances(part) != count_instances(API_SERVER))
        || count_instances(ETCD) > 1
    {
        findings.add_blocker(
            Some(name),
            "the control plane",
            "a node must have all three of kubeadm's static pods or none, and one etcd at most",
        );
    }

    // The kubelet reads every file here whose name does not start with a dot.
    let manifests = installation.files.iter().filter(|(path, _)| {
        path.strip_prefix(MANIFEST_DIRECTORY)
            .is_some_and(|rest| !rest.starts_with("/.") && rest.rfind('/') == Some(0))
    });
    for (path, file) in
        manifests.filter(|(path, _)| STATIC_PODS.iter().all(|(part, _)| get_manifest_path(part) != **path))
    {
        let pod = parse_yaml(file).unwrap_or_default();
        if STATIC_PODS.iter().any(|(part, _)| pod["metadata"]["name"] == *part) {
            findings.add_blocker(
                Some(name),
                path,
                "the kubelet would start this copy of a control plane pod; move it to another directory",
            );
        } else if get_array_items(&pod["spec"]["volumes"])
            .iter()
            .any(|volume| volume["hostPath"]["path"] == SUPER_ADMIN_KUBECONFIG)
        {
            let reason = format!(
                "it mounts {SUPER_ADMIN_KUBECONFIG}, which kprov does not renew; mount admin.conf instead"
            );
            findings.add_blocker(Some(name), path, reason);
        } else {
            findings.add_note(Some(name), path, "stays a static pod of yours");
        }
    }
}
