//! Converts the Kubespray variables that apply to the whole cluster.

use std::net::Ipv4Addr;

use ipnet::{Ipv4Net, Ipv6Net};
use serde_json::Value;

use super::scope::Scope;
use crate::{
    import::values::{
        CREDENTIAL, INVALID_VALUE, NOT_CONVERTED, format_scalar, has_url_credentials, set_kubernetes_version,
    },
    model::{Endpoint, HostName},
};

/// The variables that are copied as text, each with its key path.
const TEXT_VARIABLES: [(&str, &[&str]); 4] = [
    ("kube_apiserver_node_port_range", &["network", "node_ports"]),
    ("kube_apiserver_request_timeout", &["apiserver", "args", "request-timeout"]),
    ("event_ttl_duration", &["apiserver", "args", "event-ttl"]),
    ("containerd_storage_dir", &["containerd", "config", "root"]),
];

const ETCD_VARIABLES: [(&str, &[&str]); 6] = [
    ("etcd_data_dir", &["etcd", "data_dir"]),
    ("etcd_heartbeat_interval", &["etcd", "args", "heartbeat-interval"]),
    ("etcd_election_timeout", &["etcd", "args", "election-timeout"]),
    ("etcd_quota_backend_bytes", &["etcd", "args", "quota-backend-bytes"]),
    ("etcd_max_request_bytes", &["etcd", "args", "max-request-bytes"]),
    ("etcd_snapshot_count", &["etcd", "args", "snapshot-count"]),
];

/// Each component, with the variables for its flags and its feature gates.
const COMPONENT_VARIABLES: [(&str, Option<&str>, &str); 5] = [
    ("apiserver", Some("kube_kubeadm_apiserver_extra_args"), "kube_apiserver_feature_gates"),
    ("controller_manager", Some("kube_kubeadm_controller_extra_args"), "kube_controller_feature_gates"),
    ("scheduler", Some("kube_kubeadm_scheduler_extra_args"), "kube_scheduler_feature_gates"),
    ("kubelet", None, "kubelet_feature_gates"),
    ("kube_proxy", None, "kube_proxy_feature_gates"),
];

/// Each variable with the catalogue entry that it enables.
const ADDON_VARIABLES: [(&str, &str); 3] = [
    ("gateway_api_enabled", "gateway-api"),
    ("local_path_provisioner_enabled", "local-path"),
    ("metrics_server_enabled", "metrics-server"),
];

/// Each key of `network`, with its variable and Kubespray's IPv4 and IPv6 defaults.
const SUBNETS: [(&str, &str, &str, &str); 2] = [
    ("pods", "kube_pods_subnet", "10.233.64.0/18", "fd85:ee78:d8a6:8607::1:0/112"),
    ("services", "kube_service_addresses", "10.233.0.0/18", "fd85:ee78:d8a6:8607::1000/116"),
];

fn set_key(scope: &Scope, path: &[&str], value: impl Into<toml::Value>) {
    scope.draft.borrow_mut().set(path, value);
}

fn set_list(scope: &Scope, path: &[&str], items: Vec<String>) {
    if !items.is_empty() {
        set_key(scope, path, items);
    }
}

fn copy_text_variables(scope: &Scope, variables: &[(&str, &[&str])]) {
    for (name, path) in variables {
        if let Some(text) = scope.read_scalar::<String>(name) {
            set_key(scope, path, text);
        }
    }
}

pub fn is_dual_stack(scope: &Scope) -> bool {
    scope
        .select_name(&["ipv6_stack", "enable_dual_stack_networks"])
        .is_some_and(|name| scope.is_enabled(name))
}

/// Converts the variables of an etcd node.
pub fn convert_etcd(scope: &Scope) {
    copy_text_variables(scope, &ETCD_VARIABLES);
}

/// Converts the variables of a master. `file_name` is the inventory's.
pub fn convert_cluster(scope: &Scope, file_name: &str) {
    let version = scope.read_scalar("kube_version");
    let source = scope.find("kube_version").map_or(file_name, |variable| &variable.source);
    set_kubernetes_version(&mut scope.draft.borrow_mut(), version, source, "kube_version");
    copy_text_variables(scope, &TEXT_VARIABLES);
    set_list(scope, &["dns", "upstreams"], scope.read_list("upstream_dns_servers"));
    convert_subnets(scope);
    convert_network(scope);
    convert_api(scope);
    convert_flags(scope);
    convert_proxy(scope);
    convert_registry_mirrors(scope);
    for (_, addon) in ADDON_VARIABLES.into_iter().filter(|(name, _)| scope.is_enabled(name)) {
        scope.draft.borrow_mut().push_entry("addons", toml::toml! { name = addon });
    }
}

fn convert_subnets(scope: &Scope) {
    for (key, name, default, default6) in SUBNETS {
        let subnet = scope.read_scalar::<Ipv4Net>(name).map(|subnet| subnet.trunc().to_string());
        if subnet.is_none() {
            scope.draft.borrow_mut().add_comment(&["network", key], "Kubespray's default.");
        }
        let subnet = subnet.unwrap_or(default.into());
        if is_dual_stack(scope) {
            let subnet6 = scope.read_scalar::<Ipv6Net>(&format!("{name}_ipv6"));
            set_key(
                scope,
                &["network", key],
                vec![subnet, subnet6.map_or(default6.into(), |net| net.to_string())],
            );
        } else {
            set_key(scope, &["network", key], subnet);
        }
    }
    if let Some(prefix) = scope.read_scalar::<u8>("kube_network_node_prefix") {
        set_key(scope, &["network", "node_prefix"], prefix);
    }
}

fn convert_network(scope: &Scope) {
    if let Some(domain) = scope.read_first::<HostName>(&["dns_domain", "cluster_name"]) {
        set_key(scope, &["network", "dns_domain"], domain.to_string());
        if scope.read_scalar::<HostName>("cluster_name").is_some_and(|name| name != domain) {
            scope.omit("cluster_name", "differs from `dns_domain`, which is converted in its place");
        }
    }
    let plugin = scope.read_scalar::<String>("kube_network_plugin");
    let plugin = match plugin.as_deref().unwrap_or("calico") {
        plugin @ ("calico" | "cilium") => plugin,
        "cni" | "custom_cni" | "none" => "none",
        _ => {
            scope.omit("kube_network_plugin", "kprov does not install it, so `network.plugin` is `builtin`");
            "builtin"
        }
    };
    set_key(scope, &["network", "plugin"], plugin);
    if plugin == "calico"
        && scope.read_scalar::<String>("calico_ipip_mode").is_some_and(|mode| mode != "Never")
    {
        set_key(scope, &["network", "routing"], "ipip");
    }
    if plugin == "cilium" {
        let name = "cilium_kube_proxy_replacement";
        if scope.read(name).is_some_and(|mode| mode == "strict") || scope.is_enabled(name) {
            set_key(scope, &["network", "replace_kube_proxy"], true);
        }
    }
    if scope.read("kube_proxy_mode").is_some_and(|mode| mode != "nftables") {
        scope.omit("kube_proxy_mode", "a new cluster uses nftables");
    }
}

/// Returns the load balancer in `loadbalancer_apiserver`, whose name is `domain`.
fn read_load_balancer(scope: &Scope, domain: Option<HostName>) -> Option<Endpoint> {
    const NAME: &str = "loadbalancer_apiserver";
    let balancer = scope.read(NAME)?;
    // Kubespray maps the domain name to the address in each node's `/etc/hosts`, so DNS may not have it.
    let host = format_scalar(&balancer["address"]).map_or(domain, |address| address.parse().ok());
    let port = format_scalar(&balancer["port"]).map_or(Some(Endpoint::API_PORT), |port| port.parse().ok());
    let endpoint = host.zip(port).map(|(host, port)| Endpoint { host, port });
    if endpoint.is_none() {
        scope.omit(NAME, INVALID_VALUE);
    }
    endpoint
}

fn convert_api(scope: &Scope) {
    const SANS_NAME: &str = "supplementary_addresses_in_ssl_keys";
    let domain = scope.read_scalar::<HostName>("apiserver_loadbalancer_domain_name");
    let mut sans: Vec<_> = domain.iter().map(ToString::to_string).collect();
    for (index, text) in scope.read_list(SANS_NAME).into_iter().enumerate() {
        match text.parse::<HostName>() {
            Ok(_) => sans.push(text),
            Err(_) => scope.omit_part(SANS_NAME, &format!("[{index}]"), INVALID_VALUE),
        }
    }
    let endpoint = scope.read_scalar("kube_apiserver_endpoint").or_else(|| read_load_balancer(scope, domain));
    let has_vip = scope.is_enabled("kube_vip_enabled") && scope.is_enabled("kube_vip_controlplane_enabled");
    if has_vip && let Some(vip) = scope.read_scalar::<Ipv4Addr>("kube_vip_address") {
        set_key(scope, &["api", "vip"], vip.to_string());
        scope
            .draft
            .borrow_mut()
            .add_comment(&["api", "vip"], "kprov assigns it with keepalived, not kube-vip.");
        if let Some(endpoint) =
            endpoint.filter(|endpoint| *endpoint != Endpoint::new(vip, Endpoint::API_PORT))
        {
            sans.push(endpoint.host.to_string());
            set_key(scope, &["api", "kubeconfig_endpoint"], endpoint.to_string());
        }
    } else if let Some(endpoint) = endpoint {
        set_key(scope, &["api", "endpoint"], endpoint.to_string());
    }
    sans.sort();
    sans.dedup();
    set_list(scope, &["api", "sans"], sans);
}

/// Reads a mapping of feature gates or, as in older releases, a list of `Name=true`.
fn read_feature_gates(scope: &Scope, name: &str) -> Vec<String> {
    if !scope.find(name).is_some_and(|variable| variable.value.is_object()) {
        return scope.read_list(name);
    }
    let gates = scope.read_mapping(name).into_iter();
    gates.map(|(gate, value)| format!("{gate}={}", format_scalar(&value).unwrap_or_default())).collect()
}

fn convert_flags(scope: &Scope) {
    let set_joined = |component, flag, items: Vec<String>| {
        if !items.is_empty() {
            set_key(scope, &[component, "args", flag], items.join(","));
        }
    };
    set_joined(
        "apiserver",
        "enable-admission-plugins",
        scope.read_list("kube_apiserver_enable_admission_plugins"),
    );
    set_joined(
        "apiserver",
        "disable-admission-plugins",
        scope.read_list("kube_apiserver_disable_admission_plugins"),
    );
    for (component, flags_name, gates_name) in COMPONENT_VARIABLES {
        let gates = read_feature_gates(scope, gates_name);
        let gates = if gates.is_empty() { read_feature_gates(scope, "kube_feature_gates") } else { gates };
        set_joined(component, "feature-gates", gates);
        for (flag, value) in flags_name.map(|name| scope.read_settings(name)).unwrap_or_default() {
            if value.as_str().is_some_and(|text| text.starts_with('/')) {
                let comment =
                    format!("If the component reads this path, install the file with `{component}.files`.");
                scope.draft.borrow_mut().add_comment(&[component, "args", &flag], comment);
            }
            set_key(scope, &[component, "args", &flag], value);
        }
    }
}

fn convert_proxy(scope: &Scope) {
    for (name, key) in [("http_proxy", "http"), ("https_proxy", "https")] {
        match scope.read_scalar::<String>(name) {
            Some(url) if url.contains('@') => scope.omit(name, CREDENTIAL),
            Some(url) if url.contains("://") => set_key(scope, &["proxy", key], url),
            Some(address) => set_key(scope, &["proxy", key], format!("http://{address}")),
            None => {}
        }
    }
    let exceptions = [scope.read_list("no_proxy"), scope.read_list("additional_no_proxy")].concat();
    set_list(scope, &["proxy", "no_proxy"], exceptions);
}

fn convert_registry_mirrors(scope: &Scope) {
    const NAME: &str = "containerd_registries_mirrors";
    let registries = match scope.read(NAME) {
        Some(Value::Array(registries)) => registries,
        Some(_) => return scope.omit(NAME, INVALID_VALUE),
        None => return,
    };
    let omit_other_keys = |value: &Value, path: &str, converted: [&str; 2]| {
        let entries = value.as_object().into_iter().flatten();
        for (key, _) in entries.filter(|(key, entry)| !converted.contains(&key.as_str()) && **entry != false)
        {
            scope.omit_part(NAME, &format!("{path}.{key}"), NOT_CONVERTED);
        }
    };
    for (index, registry) in registries.iter().enumerate() {
        let (Some(prefix), Some(mirrors)) = (registry["prefix"].as_str(), registry["mirrors"].as_array())
        else {
            scope.omit_part(NAME, &format!("[{index}]"), INVALID_VALUE);
            continue;
        };
        omit_other_keys(registry, "[]", ["prefix", "mirrors"]);
        let mut urls = Vec::new();
        for mirror in mirrors {
            omit_other_keys(mirror, "[].mirrors[]", ["host", "capabilities"]);
            match mirror["host"].as_str() {
                Some(url) if !has_url_credentials(url) => urls.push(url.into()),
                Some(_) => scope.omit_part(NAME, "[].mirrors[].host", CREDENTIAL),
                None => scope.omit_part(NAME, "[].mirrors[].host", INVALID_VALUE),
            }
        }
        set_list(scope, &["registries", if prefix == "_default" { "*" } else { prefix }, "mirrors"], urls);
    }
}
