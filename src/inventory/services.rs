//! Validates the `[dns]`, `[ingress]` and `[monitoring]` tables.

use std::collections::BTreeSet;

use super::{
    cluster::Cluster,
    problem::{ProblemCollector, SourceLocation},
    resolve::normalize_flag_name,
    service_tables::{Dns, Ingress, Resources},
    service_values::NameServer,
    settings::check_single_line,
};
use crate::model::{HostName, Role};

/// The limit of CoreDNS's `forward` plugin.
const MAX_NAME_SERVERS: usize = 15;
/// The lower-case flags on which the host ports and the pod's probes depend.
const RESERVED_TRAEFIK_FLAGS: [&str; 5] = [
    "entrypoints.web.address",
    "entrypoints.websecure.address",
    "entrypoints.traefik.address",
    "ping",
    "ping.entrypoint",
];

pub(super) fn check_dns(cluster: &Cluster, problems: &mut ProblemCollector) {
    let (dns, table) = (&cluster.dns, SourceLocation::from_key_path("dns"));
    if dns.external_address.is_some()
        && *dns != (Dns { external_address: dns.external_address, ..Dns::default() })
    {
        let message = "kprov installs no CoreDNS with this key, so the other keys of [dns] would be ignored; remove them, or this key";
        problems.add_error(&table.join("external_address"), message);
    }
    problems.check(&table.join("upstreams"), check_name_servers(cluster, &dns.upstreams));
    for (zone, servers) in &dns.zones {
        let (name, domain) = (zone.to_string(), &cluster.network.dns_domain);
        let result = if servers.is_empty() {
            Err("this zone has no name server; list at least one".into())
        } else if format!(".{name}").ends_with(&format!(".{domain}")) {
            Err(format!("{name} is within the cluster's own domain {domain}; remove this zone"))
        } else {
            check_domain_name(zone).and(check_name_servers(cluster, servers))
        };
        problems.check(&table.join("zones").join(&name), result);
    }
    for host in dns.hosts.keys() {
        problems.check(&table.join("hosts").join(host), check_domain_name(host));
    }
    check_resources(&dns.resources, &table, problems);
}

fn check_domain_name(name: &HostName) -> Result<(), String> {
    if matches!(name, HostName::Ip(_)) {
        return Err(format!("{name} is not a domain name; write the key like \"corp.example.com\""));
    }
    Ok(())
}

fn check_name_servers(cluster: &Cluster, servers: &[NameServer]) -> Result<(), String> {
    if servers.len() > MAX_NAME_SERVERS {
        return Err(format!(
            "{} name servers exceed the limit of {MAX_NAME_SERVERS}; list fewer",
            servers.len()
        ));
    }
    for server in servers {
        if server.0.ip() == cluster.network.dns_service() {
            return Err(format!("{server} is CoreDNS itself; give another name server"));
        }
        if server.0.is_ipv6() && cluster.network.pods6.is_none() {
            return Err(format!("pods have no IPv6, so they cannot reach {server}; give an IPv4 address"));
        }
    }
    Ok(())
}

pub(super) fn check_ingress(cluster: &Cluster, problems: &mut ProblemCollector) {
    let (ingress, table) = (&cluster.ingress, SourceLocation::from_key_path("ingress"));
    if *ingress != Ingress::default() && cluster.nodes_with_role(Role::Ingress).next().is_none() {
        problems.add_warning(
            &table,
            "no node has the role \"ingress\", so this table has no effect; give it to a node",
        );
    }
    if ingress.proxy_protocol && ingress.trusted_proxies.is_empty() {
        let message = "no proxy may use the PROXY protocol yet; list the load balancers in `trusted_proxies`";
        problems.add_error(&table.join("proxy_protocol"), message);
    }
    let mut seen_names = BTreeSet::new();
    for (raw_name, flag) in &ingress.args {
        let name = normalize_flag_name(raw_name).to_lowercase();
        let result =
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_[]".contains(c)) {
                Err(format!("{raw_name:?} is not a flag's name; write it like \"log.level\" = \"INFO\""))
            } else if RESERVED_TRAEFIK_FLAGS.contains(&name.as_str()) {
                Err(format!("kprov sets --{raw_name} itself, and other settings depend on it; remove it"))
            } else if !seen_names.insert(name) {
                Err(format!("Traefik ignores case, so {raw_name:?} is set twice; remove one"))
            } else {
                check_single_line(flag)
            };
        problems.check(&table.join("args").join(raw_name), result);
    }
    check_resources(&ingress.resources, &table, problems);
}

/// Rejects a setting that binds one of the ports on which the node's balancer serves metrics.
pub(super) fn check_monitoring(cluster: &Cluster, problems: &mut ProblemCollector) {
    const ADDRESS_SETTINGS: [(&str, &str); 5] = [
        ("etcd", "listen-metrics-urls"),
        ("controller_manager", "bind-address"),
        ("scheduler", "bind-address"),
        ("kube_proxy", "metrics-bind-address"),
        ("kube_proxy", "metricsBindAddress"),
    ];
    if !cluster.monitoring.expose_metrics {
        return;
    }
    let location = SourceLocation::from_key_path("monitoring.expose_metrics");
    for (component, name) in ADDRESS_SETTINGS {
        let mut settings = cluster.nodes.values().filter_map(|node| node.settings(component));
        if settings.any(|settings| settings.args.contains_key(name) || settings.config.contains_key(name)) {
            let message = format!(
                "`{name}` of {component} needs the same port; remove it and deploy, then set this key"
            );
            problems.add_error(&location, message);
        }
    }
    if let Some(node) = cluster.nodes.values().find(|node| !node.runs_pods()) {
        let message = format!(
            "{} has only the etcd role, so its metrics stay on its loopback; scrape them there",
            node.name
        );
        problems.add_warning(&location, message);
    }
}

fn check_resources(resources: &Resources, table: &SourceLocation, problems: &mut ProblemCollector) {
    for (key, quantities) in [("requests", &resources.requests), ("limits", &resources.limits)] {
        for (name, quantity) in quantities {
            let location = table.join("resources").join(key).join(name);
            if !["cpu", "memory", "ephemeral-storage"].contains(&name.as_str()) {
                problems.add_error(
                    &location,
                    format!("there is no resource {name:?}; use cpu, memory or ephemeral-storage"),
                );
            } else if !quantity.is_valid() {
                problems.add_error(
                    &location,
                    format!("{quantity} is not a quantity; write it like \"256Mi\" or \"100m\""),
                );
            }
        }
    }
}
