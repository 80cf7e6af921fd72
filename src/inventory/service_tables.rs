//! The tables `[pki]`, `[dns]`, `[ingress]` and `[monitoring]`. The doc comments generate the reference.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    num::NonZeroU16,
    path::PathBuf,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    service_values::{AddressRange, NameServer, Quantity},
    table::{is_default, optional_table},
    values::{Flag, SecretRef},
};
use crate::model::HostName;

optional_table! {
    Pki {
        /// Your own root or intermediate CA, for a new cluster or as the target of `kprov rotate`. Only those read its key. Default: a generated one.
        ca: Option<KeyPairFiles>,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `certificate` and `key`")]
pub struct KeyPairFiles {
    /// A PEM file with the certificate and its issuers.
    pub certificate: PathBuf,
    /// The certificate's RSA or ECDSA key, as unencrypted PEM.
    pub key: SecretRef,
}

optional_table! {
    /// The settings of CoreDNS.
    Dns {
        /// The address of a DNS Service that you run yourself. kprov then installs no CoreDNS, and the other keys do not apply.
        external_address: Option<Ipv4Addr>,
        /// The name servers for names outside the cluster, each an address with an optional port. Default: those of the node.
        upstreams: Vec<NameServer>,
        /// The name servers of single domains, such as `"corp.example.com" = ["192.0.2.54"]`.
        zones: BTreeMap<HostName, Vec<NameServer>>,
        /// Static addresses, by host name.
        hosts: BTreeMap<HostName, IpAddr>,
        /// The number of pods, up to one on each node. Default: one for every 16 nodes, and at least two.
        replicas: Option<NonZeroU16>,
        /// Merged into each pod's `requests` and `limits`.
        resources: Resources,
    }
}

optional_table! {
    /// The settings of Traefik.
    Ingress {
        /// A virtual IP: an unused address in the ingress nodes' subnet, which keepalived assigns to one whose Traefik is ready.
        vip: Option<Ipv4Addr>,
        /// The certificate for hosts that have none of their own. Default: a self-signed one.
        default_certificate: Option<KeyPairFiles>,
        /// Redirect every HTTP request to HTTPS.
        redirect_https: bool,
        /// The addresses or subnets of proxies whose `X-Forwarded-*` headers are kept.
        trusted_proxies: Vec<AddressRange>,
        /// Accept the PROXY protocol from `trusted_proxies`.
        proxy_protocol: bool,
        /// Write a line of JSON to the pod's log for each request.
        access_log: bool,
        /// Serve Prometheus metrics on each pod's port `metrics`.
        metrics: bool,
        /// Merged into each pod's `requests` and `limits`.
        resources: Resources,
        /// Traefik's flags, by name in quotes. They override the keys above.
        args: BTreeMap<String, Flag>,
    }
}

optional_table! {
    Monitoring {
        /// Let pods and nodes scrape etcd, the controller manager, the scheduler and kube-proxy, and create Services for them.
        expose_metrics: bool,
    }
}

optional_table! {
    Resources {
        /// Quantities by resource name, such as `memory = "256Mi"`.
        requests: BTreeMap<String, Quantity>,
        /// Quantities by resource name.
        limits: BTreeMap<String, Quantity>,
    }
}
