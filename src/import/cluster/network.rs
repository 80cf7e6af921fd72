//! Reads the cluster-wide network settings from the control plane's flags and the cluster's objects.

use std::{collections::BTreeSet, net::Ipv4Addr};

use serde_json::{Value, json};

use super::{
    component::{API_SERVER, CONTROLLER_MANAGER, Component, KUBELET, parse_yaml},
    findings::Findings,
};
use crate::{
    k8s::manifest::parse_value,
    model::{Endpoint, HostName},
    state::{Installation, InstalledObjects},
};

pub(super) struct LiveNetwork {
    /// The IPv4 subnet and, in a dual-stack cluster, the IPv6 one.
    pub pods: Vec<String>,
    services: Vec<String>,
    pub node_prefix: u8,
    node_ports: String,
    pub dns_domain: String,
    pub dns_address: Option<Ipv4Addr>,
    has_kube_proxy: bool,
    pub endpoint: Option<Endpoint>,
}

type Components<'a> = [(&'a Installation, Vec<Component>)];

impl LiveNetwork {
    pub fn read(components: &Components, objects: &InstalledObjects, findings: &mut Findings) -> Self {
        // Returns the one value that `read` gives for all instances of the component `name`.
        let mut read_common =
            |name: &str, subject: &str, read: &dyn Fn(&Installation, &Component) -> Option<String>| {
                let instances = components.iter().flat_map(|(installation, components)| {
                    components
                        .iter()
                        .filter(|component| component.name == name)
                        .map(|component| read(installation, component))
                });
                let mut values: BTreeSet<_> = instances.collect();
                if values.len() > 1 {
                    findings.add_blocker(
                        None,
                        format!("{subject} of {name}"),
                        "it differs between the nodes",
                    );
                }
                values.pop_last().flatten()
            };
        let mut read_flag = |name, flags: &[&str]| {
            read_common(name, &format!("--{}", flags[0]), &|_, component| {
                flags.iter().find_map(|flag| component.get_flag(flag)).map(Into::into)
            })
        };
        let split_subnets = |text: Option<String>| {
            text.iter().flat_map(|text| text.split(',')).map(String::from).collect::<Vec<_>>()
        };
        let pods = split_subnets(read_flag(CONTROLLER_MANAGER, &["cluster-cidr"]));
        let services = split_subnets(read_flag(API_SERVER, &["service-cluster-ip-range"]));
        let node_prefix = read_flag(CONTROLLER_MANAGER, &["node-cidr-mask-size", "node-cidr-mask-size-ipv4"])
            .and_then(|size| size.parse().ok())
            .unwrap_or(24);
        let node_ports = read_flag(API_SERVER, &["service-node-port-range"]).unwrap_or("30000-32767".into());
        let read_domain = |installation: &Installation, kubelet: &Component| {
            let config =
                kubelet.read_flag_file("config", installation).and_then(parse_yaml).unwrap_or_default();
            kubelet.get_flag("cluster-domain").or(config["clusterDomain"].as_str()).map(Into::into)
        };
        let dns_domain =
            read_common(KUBELET, "clusterDomain", &read_domain).unwrap_or("cluster.local".into());
        for (subnets, subject) in [(&pods, "the pod subnet"), (&services, "the Service subnet")] {
            if subnets.first().is_none_or(|subnet| subnet.parse::<ipnet::Ipv4Net>().is_err()) {
                findings.add_blocker(
                    None,
                    subject,
                    "the control plane's flags name no IPv4 subnet, or not as the first one",
                );
            }
        }
        // A node-local cache may have a second Service, which is not the one that pods are told about.
        let dns_service = objects.dns_services.iter().min_by_key(|service| {
            !["kube-dns", "coredns"].iter().any(|name| service["metadata"]["name"] == *name)
        });
        let dns_address = dns_service.and_then(|service| service["spec"]["clusterIP"].as_str()?.parse().ok());
        if dns_address.is_none() {
            findings.add_blocker(
                None,
                "the DNS Service",
                "kube-system has none with the label k8s-app=kube-dns",
            );
        }
        let has_kube_proxy = objects.proxy_daemon_set.is_some();
        Self {
            pods,
            services,
            node_prefix,
            node_ports,
            dns_domain,
            dns_address,
            has_kube_proxy,
            endpoint: find_endpoint(objects),
        }
    }

    /// The address of the `kubernetes` Service.
    pub fn api_service(&self) -> Option<String> {
        Some(self.services.first()?.parse::<ipnet::Ipv4Net>().ok()?.hosts().next()?.to_string())
    }

    /// The inventory's `network` table.
    pub fn to_table(&self) -> Value {
        json!({
            "plugin": "none",
            "pods": self.pods,
            "services": self.services,
            "node_prefix": self.node_prefix,
            "node_ports": self.node_ports,
            "dns_domain": self.dns_domain,
            "replace_kube_proxy": !self.has_kube_proxy,
        })
    }
}

/// Parses the YAML under `key` in a ConfigMap.
pub(super) fn read_config_map(config_map: Option<&Value>, key: &str) -> Value {
    let text = config_map.and_then(|config_map| config_map["data"][key].as_str());
    text.and_then(|text| parse_value(key, text.as_bytes()).ok()).unwrap_or_default()
}

/// Returns kubeadm's `controlPlaneEndpoint`, unless it is a balancer on each node's loopback address.
fn find_endpoint(objects: &InstalledObjects) -> Option<Endpoint> {
    let config = read_config_map(objects.kubeadm_config.as_ref(), "ClusterConfiguration");
    config["controlPlaneEndpoint"].as_str()?.parse().ok().filter(|endpoint: &Endpoint| match &endpoint.host {
        HostName::Ip(address) => !address.is_loopback(),
        HostName::Dns(name) => name != "localhost",
    })
}
