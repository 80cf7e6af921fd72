//! Decides what becomes of each flag and configuration key of a live component. One that has no rule here is copied
//! to the inventory.

use super::component::{API_SERVER, CONTROLLER_MANAGER, ETCD, KUBE_PROXY, KUBELET, SCHEDULER};
use crate::pki::{Ca, KeyFile};

#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// kprov sets it itself, or the inventory has another key for it.
    Managed,
    /// The flag names a file with this key of the cluster.
    Key(KeyFile),
    /// Omitted if it has this value, which is kprov's own.
    Default(&'static str),
    /// Omitted if each of its comma-separated items is among these. `NODE` stands for the node's address.
    Required(&'static [&'static str]),
    /// Copied if it is among these values, which keep the component reachable on loopback.
    Allowed(&'static [&'static str]),
    /// Blocks the adoption, for this reason.
    Unsupported(&'static str),
}

const CLUSTER_CA: Rule = Rule::Key(KeyFile::TrustBundle(Ca::Cluster));
const ETCD_CA: Rule = Rule::Key(KeyFile::TrustBundle(Ca::Etcd));
const FRONT_PROXY_CA: Rule = Rule::Key(KeyFile::TrustBundle(Ca::FrontProxy));
const BIND_ADDRESS: Rule = Rule::Allowed(&["127.0.0.1", "0.0.0.0", "::"]);
const RUNTIME_ENDPOINT: Rule =
    Rule::Required(&["unix:///run/containerd/containerd.sock", "unix:///var/run/containerd/containerd.sock"]);

/// Returns the rule of the flag `name` of `component`.
pub(super) fn find_flag_rule(component: &str, name: &str) -> Option<Rule> {
    match component {
        ETCD => find_etcd_rule(name),
        API_SERVER => find_api_server_rule(name),
        CONTROLLER_MANAGER => find_controller_manager_rule(name).or_else(|| find_controller_rule(name)),
        SCHEDULER if name == "secure-port" => Some(Rule::Required(&["10259"])),
        SCHEDULER if name == "config" => Some(Rule::Managed),
        SCHEDULER => find_controller_rule(name),
        KUBELET => find_kubelet_rule(name),
        _ => ["config", "hostname-override"].contains(&name).then_some(Rule::Managed),
    }
}

fn find_etcd_rule(name: &str) -> Option<Rule> {
    Some(match name {
        "name"
        | "data-dir"
        | "cert-file"
        | "key-file"
        | "peer-cert-file"
        | "peer-key-file"
        | "initial-cluster"
        | "initial-cluster-state"
        | "initial-cluster-token"
        | "listen-metrics-urls" => Rule::Managed,
        "trusted-ca-file" | "peer-trusted-ca-file" => ETCD_CA,
        "listen-client-urls" | "advertise-client-urls" => {
            Rule::Required(&["https://127.0.0.1:2379", "https://localhost:2379", "https://NODE:2379"])
        }
        "listen-peer-urls" | "initial-advertise-peer-urls" => Rule::Required(&["https://NODE:2380"]),
        "client-cert-auth" | "peer-client-cert-auth" | "experimental-initial-corrupt-check" => {
            Rule::Default("true")
        }
        "experimental-watch-progress-notify-interval" | "watch-progress-notify-interval" => {
            Rule::Default("5s")
        }
        "feature-gates" => Rule::Default("InitialCorruptCheck=true"),
        "snapshot-count" => Rule::Default("10000"),
        "proxy" => Rule::Required(&["off"]),
        "enable-v2" => Rule::Default("false"),
        "wal-dir" | "config-file" | "force-new-cluster" | "listen-client-http-urls" => {
            Rule::Unsupported("kprov's etcd cannot have this flag")
        }
        "peer-cert-allowed-cn" | "peer-cert-allowed-hostname" | "client-cert-allowed-hostname" => {
            Rule::Unsupported("it would reject kprov's certificates")
        }
        _ => return None,
    })
}

fn find_api_server_rule(name: &str) -> Option<Rule> {
    Some(match name {
        "etcd-servers"
        | "etcd-certfile"
        | "etcd-keyfile"
        | "kubelet-client-certificate"
        | "kubelet-client-key"
        | "kubelet-preferred-address-types"
        | "proxy-client-cert-file"
        | "proxy-client-key-file"
        | "tls-cert-file"
        | "tls-private-key-file"
        | "service-cluster-ip-range"
        | "service-node-port-range" => Rule::Managed,
        "client-ca-file" | "kubelet-certificate-authority" => CLUSTER_CA,
        "etcd-cafile" => ETCD_CA,
        "requestheader-client-ca-file" => FRONT_PROXY_CA,
        "service-account-key-file" => Rule::Key(KeyFile::ServiceAccountPublicKey),
        "service-account-signing-key-file" => Rule::Key(KeyFile::ServiceAccountPrivateKey),
        "advertise-address" => Rule::Required(&["NODE"]),
        "secure-port" => Rule::Required(&["6443"]),
        "bind-address" => Rule::Allowed(&["0.0.0.0", "::"]),
        // The node-local balancer reads `/readyz` anonymously.
        "anonymous-auth" => Rule::Required(&["true"]),
        "allow-privileged" => Rule::Default("true"),
        "authorization-mode" => Rule::Default("Node,RBAC"),
        "enable-admission-plugins" => Rule::Default("NodeRestriction"),
        "profiling" => Rule::Default("false"),
        "requestheader-allowed-names" => Rule::Default("front-proxy-client"),
        "requestheader-extra-headers-prefix" => Rule::Default("X-Remote-Extra-"),
        "requestheader-group-headers" => Rule::Default("X-Remote-Group"),
        "requestheader-username-headers" => Rule::Default("X-Remote-User"),
        "etcd-servers-overrides" => Rule::Unsupported("kprov runs one etcd cluster"),
        _ if name.starts_with("oidc-") => {
            Rule::Unsupported("move the issuer to a file that --authentication-config names")
        }
        _ => return None,
    })
}

fn find_controller_manager_rule(name: &str) -> Option<Rule> {
    Some(match name {
        "allocate-node-cidrs" | "cluster-cidr" | "service-cluster-ip-range" => Rule::Managed,
        _ if name.starts_with("node-cidr-mask-size") => Rule::Managed,
        "root-ca-file" | "cluster-signing-cert-file" => CLUSTER_CA,
        "cluster-signing-key-file" => Rule::Key(KeyFile::SigningKey(Ca::Cluster)),
        "service-account-private-key-file" => Rule::Key(KeyFile::ServiceAccountPrivateKey),
        "secure-port" => Rule::Required(&["10257"]),
        "use-service-account-credentials" => Rule::Default("true"),
        _ => return None,
    })
}

/// The rules that the controller manager and the scheduler share.
fn find_controller_rule(name: &str) -> Option<Rule> {
    Some(match name {
        "kubeconfig" | "authentication-kubeconfig" | "authorization-kubeconfig" => Rule::Managed,
        "client-ca-file" => CLUSTER_CA,
        "requestheader-client-ca-file" => FRONT_PROXY_CA,
        "bind-address" => BIND_ADDRESS,
        "leader-elect" => Rule::Default("true"),
        "profiling" => Rule::Default("false"),
        "tls-cert-file" | "tls-private-key-file" => Rule::Unsupported("kprov issues this certificate"),
        _ => return None,
    })
}

fn find_kubelet_rule(name: &str) -> Option<Rule> {
    Some(match name {
        // The Node has its labels and taints already.
        "bootstrap-kubeconfig"
        | "kubeconfig"
        | "config"
        | "hostname-override"
        | "node-ip"
        | "root-dir"
        | "cert-dir"
        | "node-labels"
        | "register-with-taints"
        | "rotate-certificates"
        | "rotate-server-certificates"
        | "pod-infra-container-image"
        | "tls-cert-file"
        | "tls-private-key-file" => Rule::Managed,
        "client-ca-file" => CLUSTER_CA,
        "container-runtime-endpoint" => RUNTIME_ENDPOINT,
        "pod-manifest-path" => Rule::Required(&[crate::resource::adoption::MANIFEST_DIRECTORY]),
        "healthz-port" => Rule::Required(&["10248"]),
        _ => return None,
    })
}

/// Returns the rule of the key at the JSON `pointer` in the configuration file of `component`.
pub(super) fn find_config_rule(component: &str, pointer: &str) -> Option<Rule> {
    Some(match (component, pointer) {
        (_, "/apiVersion" | "/kind" | "/clientConnection/kubeconfig") => Rule::Managed,
        (
            KUBELET,
            "/authentication/x509/clientCAFile"
            | "/rotateCertificates"
            | "/serverTLSBootstrap"
            | "/tlsCertFile"
            | "/tlsPrivateKeyFile"
            | "/clusterDomain"
            | "/registerWithTaints",
        ) => Rule::Managed,
        (KUBELET, "/containerRuntimeEndpoint") => RUNTIME_ENDPOINT,
        (KUBELET, "/staticPodPath") => Rule::Required(&[crate::resource::adoption::MANIFEST_DIRECTORY]),
        (KUBELET, "/healthzPort") => Rule::Required(&["10248"]),
        (KUBELET, "/healthzBindAddress") => BIND_ADDRESS,
        (KUBELET, "/authentication/anonymous/enabled") => Rule::Default("false"),
        (KUBELET, "/authentication/webhook/enabled") => Rule::Default("true"),
        (KUBELET, "/authorization/mode") => Rule::Default("Webhook"),
        (KUBELET, "/cgroupDriver") => Rule::Default("systemd"),
        (KUBELET, "/readOnlyPort") => Rule::Default("0"),
        (KUBE_PROXY, "/hostnameOverride" | "/bindAddress") => Rule::Managed,
        _ => return None,
    })
}

/// What to do with one value.
pub(super) enum Decision {
    Omit,
    Copy,
    Block(String),
}

pub(super) fn apply_rule(rule: Option<Rule>, value: &str, node_address: &str) -> Decision {
    let is_among = |item: &str, values: &[&str]| {
        values.iter().any(|allowed| allowed.replace("NODE", node_address).eq_ignore_ascii_case(item))
    };
    let create_blocker = |values: &[&str]| {
        Decision::Block(format!(
            "kprov supports only {}",
            values.join(", ").replace("NODE", "<the node's address>")
        ))
    };
    match rule {
        Some(Rule::Managed | Rule::Key(_)) => Decision::Omit,
        Some(Rule::Default(default)) if default.eq_ignore_ascii_case(value) => Decision::Omit,
        Some(Rule::Required(values)) if value.split(',').all(|item| is_among(item, values)) => Decision::Omit,
        Some(Rule::Allowed(values)) if value == "127.0.0.1" && is_among(value, values) => Decision::Omit,
        Some(Rule::Allowed(values)) if is_among(value, values) => Decision::Copy,
        Some(Rule::Required(values) | Rule::Allowed(values)) => create_blocker(values),
        Some(Rule::Unsupported(reason)) => Decision::Block(reason.into()),
        Some(Rule::Default(_)) | None => Decision::Copy,
    }
}
