//! Checks that an inventory has every setting that the nodes ran with, so that an adoption loses none.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    inventory::{CONFIGURABLE_COMPONENTS, Cluster, Node, Settings},
    k8s::object::get_array_items,
    model::{Digest, Error, ErrorKind, NodeName, Result},
    state::Facts,
};

/// The number of settings that the error lists.
const MAX_LISTED_COUNT: usize = 30;

/// Fails if the inventory lacks or changes a setting in a node's adoption record. It may have additional ones.
pub fn check_required_settings(cluster: &Cluster, facts: &Facts) -> Result<()> {
    let mut nodes_by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (name, machine) in facts.reachable_machines() {
        let Some(adoption) = &machine.adoption else { continue };
        let mut keys = Vec::new();
        list_differences(
            "",
            &adoption.settings,
            &describe_settings(cluster, &cluster.nodes[name]),
            &mut keys,
        );
        keys.extend(
            (!has_derived_subnet6(cluster, facts, name)).then(|| "the Node's IPv6 pod subnet".into()),
        );
        keys.into_iter().for_each(|key| nodes_by_key.entry(key).or_default().push(name));
    }
    let Some(first_key) = nodes_by_key.keys().next() else { return Ok(()) };
    let lines = nodes_by_key
        .iter()
        .take(MAX_LISTED_COUNT)
        .map(|(key, nodes)| format!("{key} on {}", NodeName::format_list(nodes.iter().copied())));
    let error = Error::new(
        format!("the inventory would lose or change settings of the live cluster, such as {first_key}"),
        "adopt the inventory that `kprov import cluster` writes, and change settings with a deploy afterwards",
    );
    Err(error.with_kind(ErrorKind::InvalidInventory).with_detail(lines.collect::<Vec<_>>().join("\n")))
}

/// kprov derives a node's IPv6 subnet from its IPv4 one, so any other could overlap that of a later node.
fn has_derived_subnet6(cluster: &Cluster, facts: &Facts, name: &NodeName) -> bool {
    let Some((live, subnet)) = facts.live_node(name).and_then(|live| Some((live, live.pod_cidr()?))) else {
        return true;
    };
    live.as_json()["spec"]["podCIDRs"][1] == json!(cluster.network.subnet6(subnet))
}

/// Returns the inventory's settings for `node`, in the form of `NodeAdoption::settings`.
fn describe_settings(cluster: &Cluster, node: &Node) -> Value {
    let network = &cluster.network;
    let list_subnets = |v4: ipnet::Ipv4Net, v6: Option<ipnet::Ipv6Net>| {
        [Some(v4.to_string()), v6.map(|v6| v6.to_string())].into_iter().flatten().collect::<Vec<_>>()
    };
    let mut settings = json!({
        "name": node.name,
        "address": node.address,
        "roles": node.roles,
        "cluster": { "kubernetes": cluster.kubernetes },
        "artifacts": { "components": cluster.artifacts.components },
        "network": {
            "plugin": network.plugin,
            "pods": list_subnets(network.pods, network.pods6),
            "services": list_subnets(network.services, network.services6),
            "node_prefix": network.node_prefix,
            "node_ports": network.node_ports,
            "dns_domain": network.dns_domain,
            "replace_kube_proxy": network.replace_kube_proxy,
        },
        "dns": cluster.dns,
        "api": cluster.api,
        "adoption": cluster.adoption,
    });
    for (key, table) in CONFIGURABLE_COMPONENTS.into_iter().filter_map(|key| Some((key, node.settings(key)?)))
    {
        settings[key] = describe_table(cluster, table);
    }
    settings["etcd"]["data_dir"] = node.etcd_dir().into();
    settings["kubelet"]["data_dir"] = node.kubelet_dir().into();
    settings["containerd"]["config"]["root"] = node.containerd_dir().into();
    settings
}

fn describe_table(cluster: &Cluster, table: &Settings) -> Value {
    let args: BTreeMap<_, _> = table.args.iter().map(|(name, flag)| (name, flag.values())).collect();
    let env: BTreeMap<_, _> = table.env.iter().map(|(name, value)| (name, value.values().concat())).collect();
    let files: BTreeMap<_, _> = table
        .files
        .iter()
        .map(|(path, source)| (path, cluster.files.get(source).map(Digest::compute)))
        .collect();
    json!({ "args": args, "env": env, "files": files, "config": table.config })
}

/// Appends the key of each value in `required` that `actual` lacks. `api.sans` may have additional items.
fn list_differences(key: &str, required: &Value, actual: &Value, differences: &mut Vec<String>) {
    let is_satisfied = match required {
        Value::Object(fields) => {
            let separator = if key.is_empty() { "" } else { "." };
            return fields.iter().for_each(|(name, field)| {
                list_differences(&format!("{key}{separator}{name}"), field, &actual[name], differences)
            });
        }
        Value::Null => true,
        Value::Array(items) if key == "api.sans" => {
            items.iter().all(|item| get_array_items(actual).contains(item))
        }
        _ => required == actual,
    };
    differences.extend((!is_satisfied).then(|| format!("`{key}`")));
}
