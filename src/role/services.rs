//! The template variables `dns` and `ingress`, from the inventory's tables of those names.

use std::collections::BTreeMap;

use minijinja::{Value, value::Serde};
use serde_json::json;

use super::{
    context::ClusterRenderContext,
    names::{GATEWAY_API, REDIRECT_PRIORITY, TRAEFIK_CRDS},
};
use crate::{
    inventory::{Cluster, Dns, Resources, normalize_flag_name},
    model::{Digest, Result},
    pki::normalize_serving_pair,
};

/// Traefik has no timeout for a stalled request body, only one for the whole request.
const READ_TIMEOUT: &str = "1h";

/// How long a stopping Traefik fails its ping but keeps serving, so that the VIP moves first.
const VIP_HANDOVER_DELAY: &str = "5s";

pub(super) fn build_dns_variables(cluster: &Cluster) -> Value {
    let Dns { upstreams, zones, hosts, replicas, resources, .. } = &cluster.dns;
    let default_resources =
        json!({ "requests": { "cpu": "100m", "memory": "70Mi" }, "limits": { "memory": "512Mi" } });
    Value::from(Serde(json!({
        "upstreams": upstreams,
        "zones": zones,
        "hosts": hosts,
        "replicas": replicas,
        "resources": merge_resources(default_resources, resources),
        // New pods prove a changed Corefile, whereas a reload would keep the old one and log an error.
        "revision": Digest::compute(json!([upstreams, zones, hosts]).to_string()).to_short_hex(),
    })))
}

pub(super) fn build_ingress_variables(
    cluster: &Cluster,
    cluster_context: &ClusterRenderContext,
) -> Result<Value> {
    let (ingress, secrets) = (&cluster.ingress, cluster_context.secrets);
    let node_addresses = cluster_context.control_plane.ingress.iter().map(|(_, address)| *address);
    let key_pair = ingress
        .default_certificate
        .as_ref()
        .and_then(|files| Some((&cluster.files[&files.certificate], secrets.get(&files.key)?)));
    let key_pair = key_pair.map(|(certificate, key)| normalize_serving_pair(certificate, key)).transpose()?;
    let default_certificate = key_pair.map(|(certificate, key)| {
        json!({ "revision": Digest::compute(&certificate).to_short_hex(), "certificate": certificate, "key": key.expose() })
    });
    let default_resources = json!({ "requests": { "cpu": "100m", "memory": "64Mi" } });
    Ok(Value::from(Serde(json!({
        "command": build_traefik_command(cluster),
        "addresses": ingress.vip.map_or_else(|| node_addresses.collect(), |vip| vec![vip]),
        "has_vip": ingress.vip.is_some(),
        "ping_priority": REDIRECT_PRIORITY + 1,
        "default_certificate": default_certificate,
        "has_crds": cluster.has_addon(TRAEFIK_CRDS),
        "has_metrics": ingress.metrics,
        "resources": merge_resources(default_resources, &ingress.resources),
    }))))
}

fn merge_resources(mut merged: serde_json::Value, overrides: &Resources) -> serde_json::Value {
    for (key, quantities) in [("requests", &overrides.requests), ("limits", &overrides.limits)] {
        quantities.iter().for_each(|(name, quantity)| merged[key][name] = quantity.to_string().into());
    }
    merged
}

/// Returns Traefik's default flags for the inventory's settings, each with its value.
fn list_traefik_flags(cluster: &Cluster) -> Vec<(String, String)> {
    let ingress = &cluster.ingress;
    let mut flags = Vec::new();
    let mut add_flags = |is_enabled: bool, prefix: &str, settings: &[(&str, &str)]| {
        let settings = settings.iter().filter(|_| is_enabled);
        flags.extend(settings.map(|(name, value)| (format!("{prefix}.{name}"), value.to_string())));
    };
    let proxies = ingress.trusted_proxies.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    for (entry_point, address) in [("entryPoints.web", ":8000"), ("entryPoints.websecure", ":8443")] {
        add_flags(
            true,
            entry_point,
            &[("address", address), ("transport.respondingTimeouts.readTimeout", READ_TIMEOUT)],
        );
        add_flags(
            ingress.vip.is_some(),
            entry_point,
            &[("transport.lifeCycle.requestAcceptGraceTimeout", VIP_HANDOVER_DELAY)],
        );
        add_flags(!proxies.is_empty(), entry_point, &[("forwardedHeaders.trustedIPs", &proxies)]);
        add_flags(ingress.proxy_protocol, entry_point, &[("proxyProtocol.trustedIPs", &proxies)]);
    }
    add_flags(true, "entryPoints", &[("websecure.http.tls", "true"), ("traefik.address", ":8080")]);
    add_flags(true, "ping", &[("entryPoint", "traefik")]);
    add_flags(true, "global", &[("checkNewVersion", "false"), ("sendAnonymousUsage", "false")]);
    let redirect = [("to", ":443"), ("scheme", "https"), ("priority", &REDIRECT_PRIORITY.to_string())];
    add_flags(ingress.redirect_https, "entryPoints.web.http.redirections.entryPoint", &redirect);
    add_flags(ingress.access_log, "accessLog", &[("format", "json")]);
    add_flags(ingress.metrics, "metrics", &[("prometheus", "true")]);
    let published_service =
        ("kubernetesIngress.ingressEndpoint.publishedService", "kube-system/traefik-addresses");
    add_flags(true, "providers", &[("providersThrottleDuration", "250ms"), published_service]);
    let status_service = [("name", "traefik-addresses"), ("namespace", "kube-system")];
    add_flags(
        cluster.has_addon(GATEWAY_API),
        "providers.kubernetesGateway.statusAddress.service",
        &status_service,
    );
    add_flags(cluster.has_addon(TRAEFIK_CRDS), "providers", &[("kubernetesCRD", "true")]);
    add_flags(
        ingress.default_certificate.is_some() || ingress.vip.is_some(),
        "providers.file",
        &[("filename", "/etc/traefik/dynamic.yaml")],
    );
    flags
}

fn build_traefik_command(cluster: &Cluster) -> Vec<String> {
    let overrides = cluster.ingress.args.iter();
    let overrides =
        overrides.map(|(name, flag)| (normalize_flag_name(name).to_owned(), flag.values().join(",")));
    // Traefik ignores the case of a name, and the kubelet expands `$(NAME)` unless it is escaped.
    let flags: BTreeMap<_, _> = (list_traefik_flags(cluster).into_iter().chain(overrides))
        .map(|(name, value)| (name.to_lowercase(), format!("--{name}={}", value.replace('$', "$$"))))
        .collect();
    ["traefik".into()].into_iter().chain(flags.into_values()).collect()
}
