//! Converts the variables that may differ between hosts: addresses, SSH, labels, taints and the kubelet's settings.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr},
};

use serde_json::Value;

use super::scope::Scope;
use crate::{
    import::{
        nodes::ImportedNode,
        ssh_options::{SshOptions, format_jump_host},
        values::{CREDENTIAL, INVALID_VALUE, NOT_CONVERTED, format_scalar, has_credential, is_private_key},
    },
    model::Role,
};

// Each list is in order of decreasing precedence.
const HOST_VARIABLES: [&str; 2] = ["ansible_ssh_host", "ansible_host"];
const USER_VARIABLES: [&str; 2] = ["ansible_ssh_user", "ansible_user"];
const PORT_VARIABLES: [&str; 2] = ["ansible_ssh_port", "ansible_port"];
const KEY_VARIABLES: [&str; 2] = ["ansible_ssh_private_key_file", "ansible_private_key_file"];
const ARGUMENT_VARIABLES: [&str; 3] =
    ["ansible_ssh_args", "ansible_ssh_common_args", "ansible_ssh_extra_args"];

/// The variables that kprov needs no key for, if they have this value.
const IMPLIED_VALUES: [(&str, &str); 3] =
    [("ansible_connection", "ssh"), ("ansible_become_method", "sudo"), ("ansible_become_user", "root")];

/// Each variable with its key path under `kubelet.config`.
const RESERVED_RESOURCES: [(&str, [&str; 2]); 4] = [
    ("kube_cpu_reserved", ["kubeReserved", "cpu"]),
    ("kube_memory_reserved", ["kubeReserved", "memory"]),
    ("system_cpu_reserved", ["systemReserved", "cpu"]),
    ("system_memory_reserved", ["systemReserved", "memory"]),
];

/// Returns the name or address to which Ansible connects, or `None` if it cannot be evaluated.
fn read_ssh_host(scope: &Scope) -> Option<String> {
    scope.select_name(&HOST_VARIABLES).map_or(Some(scope.host_name.into()), |name| scope.read_scalar(name))
}

/// Returns the `bastion` host as a value for `ssh.jump`.
pub fn convert_bastion(bastion: &Scope) -> Option<String> {
    let user: Option<String> = bastion.read_first(&USER_VARIABLES);
    Some(format_jump_host(user.as_deref(), &read_ssh_host(bastion)?, bastion.read_first(&PORT_VARIABLES)))
}

pub fn convert_node(
    scope: &Scope,
    roles: Vec<Role>,
    jump: Option<&str>,
    is_dual_stack: bool,
) -> ImportedNode {
    let name = scope.read_scalar("kube_override_hostname").unwrap_or_else(|| scope.host_name.to_owned());
    let mut node = ImportedNode::new(name, roles);
    convert_ssh(scope, &mut node, jump);
    convert_address(scope, &mut node);
    if is_dual_stack && let Some(address) = scope.read_first::<Ipv6Addr>(&["ip6", "access_ip6"]) {
        node.set(&["address6"], address.to_string());
    }
    if node.has_kubelet() {
        convert_labels_and_taints(scope, &mut node);
        convert_kubelet(scope, &mut node);
    }
    node
}

fn convert_address(scope: &Scope, node: &mut ImportedNode) {
    let Some(name) = scope.select_name(&["ip", "access_ip"]) else {
        node.address = node.ssh_host.as_ref().and_then(|host| host.parse().ok());
        if node.address.is_some() {
            node.comments
                .push(("address", "The SSH address. Check that the machine's interface has it.".into()));
        }
        return;
    };
    node.address = scope.read_scalar(name);
    if scope.read_scalar::<Ipv4Addr>("access_ip").is_some_and(|address| Some(address) != node.address) {
        scope.omit("access_ip", "differs from `ip`, and nodes must reach each other at their `address`");
    }
}

fn convert_ssh(scope: &Scope, node: &mut ImportedNode, jump: Option<&str>) {
    node.ssh_host = read_ssh_host(scope);
    if let Some(jump) = jump {
        node.set(&["ssh", "jump"], jump);
    }
    for name in ARGUMENT_VARIABLES.into_iter().rev() {
        let Some(arguments) = scope.read_scalar::<String>(name) else { continue };
        let Some(options) = SshOptions::parse(&arguments).filter(|options| !options.has_operands()) else {
            scope.omit(name, INVALID_VALUE);
            continue;
        };
        for option in &options.omitted {
            scope.omit_part(name, &format!(" {option}"), "an option to set in OpenSSH's configuration");
        }
        options.settings.into_iter().for_each(|(key, value)| node.set(&["ssh", key], value));
    }
    for (key, names) in [("user", USER_VARIABLES), ("key", KEY_VARIABLES)] {
        match scope.read_first::<String>(&names) {
            Some(text) if is_private_key(&text) => names.iter().for_each(|name| scope.omit(name, CREDENTIAL)),
            Some(text) if key == "user" && text.contains(char::is_whitespace) => {
                names.iter().for_each(|name| scope.omit(name, INVALID_VALUE));
            }
            Some(text) => node.set(&["ssh", key], text),
            None => {}
        }
    }
    if let Some(port) = scope.read_first::<u16>(&PORT_VARIABLES) {
        node.set(&["ssh", "port"], i64::from(port));
    }
    // kprov uses sudo whenever the user is not root.
    scope.read("ansible_become");
    for (name, implied) in IMPLIED_VALUES {
        if scope.read(name).is_some_and(|value| value != implied) {
            scope.omit(name, "kprov always connects over SSH, and becomes root with sudo");
        }
    }
}

fn convert_labels_and_taints(scope: &Scope, node: &mut ImportedNode) {
    for (key, value) in scope.read_mapping("node_labels") {
        if value.is_boolean() || value.is_f64() {
            let comment = format!("Check {key}: YAML read its unquoted value as a boolean or a number.");
            node.comments.push(("labels", comment));
        }
        // Kubespray formats the value with Python.
        let text = match value {
            Value::Bool(is_true) => Some(if is_true { "True" } else { "False" }.into()),
            Value::Null => Some(String::new()),
            value => format_scalar(&value),
        };
        match text {
            Some(text) if !key.contains("{{") => node.set(&["labels", &key], text),
            _ => scope.omit_part("node_labels", &format!(".{key}"), NOT_CONVERTED),
        }
    }
    let taints = scope.read_list("node_taints");
    if !taints.is_empty() {
        node.set(&["taints"], taints);
    }
}

fn convert_kubelet(scope: &Scope, node: &mut ImportedNode) {
    if let Some(pod_count) = scope.read_scalar::<u32>("kubelet_max_pods") {
        node.set(&["kubelet", "config", "maxPods"], pod_count);
    }
    for (name, [table, resource]) in RESERVED_RESOURCES {
        if let Some(quantity) = scope.read_scalar::<String>(name) {
            node.set(&["kubelet", "config", table, resource], quantity);
        }
    }
    for (signal, threshold) in scope.read_settings("eviction_hard") {
        node.set(&["kubelet", "config", "evictionHard", &signal], threshold);
    }
    for (key, value) in scope.read_settings("kubelet_config_extra_args") {
        node.set(&["kubelet", "config", &key], value);
    }
    let (flags, mut values_by_name) = (scope.read_list("kubelet_custom_flags"), BTreeMap::<_, Vec<_>>::new());
    for (index, flag) in flags.iter().enumerate() {
        let (name, value) = flag.split_once(['=', ' ']).unwrap_or((flag, "true"));
        match name.strip_prefix("--") {
            Some(name) if !has_credential(name, &value.into()) => {
                values_by_name.entry(name).or_default().push(value)
            }
            Some(_) => scope.omit_part("kubelet_custom_flags", &format!("[{index}]"), CREDENTIAL),
            None => scope.omit_part("kubelet_custom_flags", &format!("[{index}]"), INVALID_VALUE),
        }
    }
    for (name, values) in values_by_name {
        match values[..] {
            [value] => node.set(&["kubelet", "args", name], value),
            _ => node.set(&["kubelet", "args", name], values),
        }
    }
}
