//! Converts a k0sctl configuration. Each converted value is removed from its document, and the rest is listed.

use std::str::FromStr;

use serde_json::Value;

use super::{
    draft::InventoryDraft,
    nodes::{ImportedNode, add_nodes},
    ssh_options::{SshOptions, format_jump_host},
    values::{
        CREDENTIAL, NOT_CONVERTED, format_scalar, has_credential, set_cluster_name, set_kubernetes_version,
        split_list,
    },
    yaml,
};
use crate::{
    inventory::MAX_NODES,
    model::{Endpoint, Error, HostName, Result, Role},
};

const CONTROL_PLANE_TAINT_KEY: &str = "node-role.kubernetes.io/control-plane";

/// Converts `text`, the contents of `file_name`. Returns the inventory and the name of each host.
pub fn convert(file_name: &str, text: &str) -> Result<(InventoryDraft, Vec<String>)> {
    let mut documents: Vec<Value> = yaml::parse_documents(file_name, text)?;
    let mut cluster = remove_document(&mut documents, "Cluster").unwrap_or_default();
    let Some(Value::Array(hosts)) = cluster.pointer_mut("/spec/hosts").map(Value::take) else {
        return Err(Error::new(
            format!("{file_name} has no document with `kind: Cluster` and a list in `spec.hosts`"),
            "pass the file that you pass to `k0sctl apply --config`",
        ));
    };
    if hosts.len() > MAX_NODES {
        let reason = format!("{file_name} has {} hosts, and the limit is {MAX_NODES}", hosts.len());
        return Err(Error::new(reason, "split it into several clusters"));
    }
    let mut draft = InventoryDraft::default();
    draft
        .header
        .push(format!("Imported from {file_name} by `kprov import k0sctl`, for new or wiped machines."));
    set_cluster_name(&mut draft, &take::<String>(&mut cluster, "/metadata/name").unwrap_or_default());
    let version = take_with(&mut cluster, "/spec/k0s/version", |value| {
        parse_literal::<String>(value)?.split(['+', '-']).next()?.parse().ok()
    });
    set_kubernetes_version(&mut draft, version, file_name, "spec.k0s.version");

    if let Some(config) = cluster.pointer_mut("/spec/k0s/config") {
        convert_cluster_config(&mut draft, config, file_name);
    }
    if let Some(mut config) = remove_document(&mut documents, "ClusterConfig") {
        convert_cluster_config(&mut draft, &mut config, file_name);
        list_remaining(&mut draft, file_name, "ClusterConfig", &config);
    }
    list_remaining(&mut draft, file_name, "", &cluster);
    for document in &documents {
        let [kind, name] =
            [&document["kind"], &document["metadata"]["name"]].map(|value| value.as_str().unwrap_or("?"));
        draft.add_omitted(
            file_name,
            format!("{kind}/{name}"),
            "another document, to install with `[[addons]]`",
        );
    }

    let (mut nodes, mut host_names) = (Vec::new(), Vec::new());
    let (mut controller_count, mut worker_count) = (0, 0);
    for (index, mut host) in hosts.into_iter().enumerate() {
        let location = format!("spec.hosts[{index}]");
        let role = take::<String>(&mut host, "/role").unwrap_or_default();
        let (prefix, count) = if role == "worker" {
            ("worker", &mut worker_count)
        } else {
            ("controller", &mut controller_count)
        };
        *count += 1;
        let name = take(&mut host, "/hostname").unwrap_or_else(|| format!("{prefix}-{count}"));
        host_names.push(name.clone());
        let Some(roles) = convert_role(&role) else {
            return Err(Error::new(
                format!("{file_name}: `{location}.role` is missing or unknown"),
                "set it to controller, worker, controller+worker or single",
            ));
        };
        if take(&mut host, "/reset") == Some(true) {
            draft.add_omitted(file_name, location, "a host with `reset: true`");
        } else if host.get("winRM").or(host.get("winrm")).is_some() {
            draft.add_omitted(file_name, location, "a Windows host");
        } else {
            let mut node = ImportedNode::new(name, roles);
            convert_connection(&mut node, &mut host);
            convert_labels_and_taints(&mut node, &mut host, role == "controller+worker");
            list_remaining(&mut draft, file_name, "spec.hosts[]", &host);
            nodes.push(node);
        }
    }
    add_nodes(&mut draft, nodes);
    Ok((draft, host_names))
}

/// Removes the first of `documents` with that `kind`.
fn remove_document(documents: &mut Vec<Value>, kind: &str) -> Option<Value> {
    let has_kind =
        |document: &Value| document["kind"].as_str().is_some_and(|text| text.eq_ignore_ascii_case(kind));
    let mut document = documents.remove(documents.iter().position(has_kind)?);
    document.as_object_mut()?.retain(|key, _| key != "kind" && key != "apiVersion");
    Some(document)
}

/// Parses a scalar, unless it refers to an environment variable.
fn parse_literal<T: FromStr>(value: &Value) -> Option<T> {
    format_scalar(value).filter(|text| !text.is_empty() && !text.contains('$'))?.parse().ok()
}

/// Removes the value at `pointer` if `convert_value` accepts it.
fn take_with<T>(
    document: &mut Value,
    pointer: &str,
    convert_value: impl Fn(&Value) -> Option<T>,
) -> Option<T> {
    let value = document.pointer_mut(pointer)?;
    convert_value(value).inspect(|_| *value = Value::Null)
}

fn take<T: FromStr>(document: &mut Value, pointer: &str) -> Option<T> {
    take_with(document, pointer, parse_literal)
}

/// Removes the items of the list at `pointer` that parse.
fn take_list<T: FromStr>(document: &mut Value, pointer: &str) -> Vec<T> {
    let items = document.pointer_mut(pointer).and_then(Value::as_array_mut).into_iter().flatten();
    items.filter_map(|item| take(item, "")).collect()
}

/// Lists each value that is left in `value` as omitted. `path` is the key path of `value`.
fn list_remaining(draft: &mut InventoryDraft, file_name: &str, path: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::String(text) if text.is_empty() => {}
        Value::Array(items) if items.iter().all(Value::is_null) => {}
        Value::Object(entries) => {
            for (key, entry) in entries {
                list_remaining(draft, file_name, format!("{path}.{key}").trim_start_matches('.'), entry);
            }
        }
        Value::String(text) if text.contains('$') => {
            draft.add_omitted(
                file_name,
                path,
                "uses an environment variable, which `envsubst` can expand first",
            );
        }
        _ => draft.add_omitted(file_name, path, NOT_CONVERTED),
    }
}

fn convert_role(role: &str) -> Option<Vec<Role>> {
    match role {
        "controller" => Some(vec![Role::Etcd, Role::Master]),
        "controller+worker" | "single" => Some(vec![Role::Etcd, Role::Master, Role::Worker]),
        "worker" => Some(vec![Role::Worker]),
        _ => None,
    }
}

/// Sets the address and the SSH settings of `node`.
fn convert_connection(node: &mut ImportedNode, host: &mut Value) {
    if let Some(ssh) = host.get_mut("ssh") {
        node.set(&["ssh", "user"], take(ssh, "/user").unwrap_or_else(|| String::from("root")));
        if let Some(jump) = take_jump_hosts(ssh) {
            node.set(&["ssh", "jump"], jump);
        }
    }
    let key = if host.get("ssh").is_some() { "ssh" } else { "openSSH" };
    if let Some(connection) = host.get_mut(key) {
        node.ssh_host = take(connection, "/address");
        let mut options = SshOptions::default();
        let mut convert_option = |name: &str, value: &mut Value| {
            let Some(text) = parse_literal::<String>(value) else { return };
            options.add(name, &text);
            if std::mem::take(&mut options.omitted).is_empty() {
                *value = Value::Null;
            }
        };
        for (field, flag) in [("user", "-l"), ("port", "-p"), ("keyPath", "-i"), ("configPath", "-F")] {
            connection.get_mut(field).into_iter().for_each(|value| convert_option(flag, value));
        }
        for (name, value) in
            connection.get_mut("options").and_then(Value::as_object_mut).into_iter().flatten()
        {
            convert_option(name, value);
        }
        options.settings.into_iter().for_each(|(key, value)| node.set(&["ssh", key], value));
    }
    node.address = take(host, "/privateAddress");
    if node.address.is_none() && host["privateAddress"].is_null() {
        node.address = node.ssh_host.as_ref().and_then(|host| host.parse().ok());
        if node.address.is_some() {
            node.comments
                .push(("address", "The SSH address. Check that the machine's interface has it.".into()));
        }
    }
}

/// Removes the `bastion` of `connection`, which may have its own, and returns them as for `ssh -J`.
fn take_jump_hosts(connection: &mut Value) -> Option<String> {
    let bastion = connection.get_mut("bastion")?;
    let host: String = take(bastion, "/address")?;
    let user = take(bastion, "/user").unwrap_or_else(|| String::from("root"));
    let jump = format_jump_host(Some(&user), &host, take(bastion, "/port"));
    Some(take_jump_hosts(bastion).map(|earlier| format!("{earlier},{jump}")).unwrap_or(jump))
}

/// `has_default_taint` is whether k0s taints the node, unless `host` disables that.
fn convert_labels_and_taints(node: &mut ImportedNode, host: &mut Value, mut has_default_taint: bool) {
    let mut labels: Vec<String> = take_list(host, "/labels/apply");
    let mut taints: Vec<String> = take_list(host, "/taints/apply");
    has_default_taint &= take(host, "/noTaints") != Some(true);
    has_default_taint &= !take_list::<String>(host, "/taints/delete")
        .iter()
        .any(|taint| taint.starts_with(CONTROL_PLANE_TAINT_KEY));
    let mut omitted_flags = serde_json::Map::new();
    for flag in take_list::<String>(host, "/installFlags") {
        let (name, value) = flag.split_once(['=', ' ']).unwrap_or((&flag, ""));
        let items = split_list(value.trim_matches(['"', '\'', ' '])).map(String::from);
        match name {
            "--labels" if !value.is_empty() => labels.extend(items),
            "--taints" if !value.is_empty() => taints.extend(items),
            "--no-taints" if value != "false" => has_default_taint = false,
            // An item without a dash is the value of the previous flag.
            _ => drop(
                omitted_flags.insert(if name.starts_with('-') { name } else { "VALUE" }.into(), true.into()),
            ),
        }
    }
    host["installFlags[]"] = omitted_flags.into();
    for label in &labels {
        let (key, value) = label.split_once('=').unwrap_or((label, ""));
        node.set(&["labels", key], value);
    }
    if has_default_taint {
        taints.push(format!("{CONTROL_PLANE_TAINT_KEY}:NoSchedule"));
        node.comments.push(("taints", "k0s sets the control-plane taint unless `noTaints` is true.".into()));
    }
    if !taints.is_empty() {
        node.set(&["taints"], taints);
    }
}

/// Converts the k0s `ClusterConfig` in `config`.
fn convert_cluster_config(draft: &mut InventoryDraft, config: &mut Value, file_name: &str) {
    if let Some(header) = config.as_object_mut() {
        header.retain(|key, _| !["apiVersion", "kind", "metadata"].contains(&key.as_str()));
    }
    for (field, key) in [("podCIDR", "pods"), ("serviceCIDR", "services"), ("clusterDomain", "dns_domain")] {
        if let Some(text) = take::<String>(config, &format!("/spec/network/{field}")) {
            draft.set(&["network", key], text);
        }
    }
    let convert_provider = |provider: &Value| match provider.as_str()? {
        "calico" => Some("calico"),
        "custom" => Some("none"),
        _ => None,
    };
    if let Some(plugin) = take_with(config, "/spec/network/provider", convert_provider) {
        draft.set(&["network", "plugin"], plugin);
    }
    if let Some(mut endpoint) = take::<Endpoint>(config, "/spec/api/externalAddress") {
        if endpoint.port == Endpoint::API_PORT {
            endpoint.port = take(config, "/spec/api/port").unwrap_or(endpoint.port);
        }
        draft.set(&["api", "endpoint"], endpoint.to_string());
    }
    let sans: Vec<_> =
        take_list::<HostName>(config, "/spec/api/sans").iter().map(ToString::to_string).collect();
    if !sans.is_empty() {
        draft.set(&["api", "sans"], sans);
    }
    for (field, component) in [
        ("api", "apiserver"),
        ("controllerManager", "controller_manager"),
        ("scheduler", "scheduler"),
        ("storage/etcd", "etcd"),
    ] {
        let flags = config.pointer_mut(&format!("/spec/{field}/extraArgs")).and_then(Value::as_object_mut);
        for (name, value) in flags.into_iter().flatten() {
            if has_credential(name, value) {
                draft.add_omitted(file_name, format!("{field}.extraArgs.{name}"), CREDENTIAL);
                *value = Value::Null;
            } else if let Some(text) = take::<String>(value, "") {
                draft.set(&[component, "args", name], text);
            }
        }
    }
}
