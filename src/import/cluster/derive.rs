//! Combines the machines' installations and the cluster's objects into the settings of every node.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::Ipv4Addr,
};

use serde_json::{Value, json};

use super::{
    capacity::check_capacity,
    component::{
        API_SERVER, CONTROLLER_MANAGER, Component, ETCD, KUBE_PROXY, KUBELET, SCHEDULER, list_components,
    },
    findings::Findings,
    flag_rules::{Rule, find_flag_rule},
    network::{LiveNetwork, read_config_map},
    node,
    paths::{KUBELET_CLIENT_CERTIFICATE, list_taken_over_paths},
    settings::SettingsImporter,
};
use crate::{
    inventory::{Cluster, MAX_NODE_PREFIX, SUPPORTED_MINORS, merge_tables},
    k8s::{
        node::NodeView,
        workload::{RequiredReplicas, check_rollout},
    },
    model::{Digest, Error, ErrorKind, HostName, NodeName, Result, Role, Version},
    pki::{CertificateInfo, kubeconfig},
    plan,
    resource::{
        Blob,
        adoption::{NodeAdoption, Predecessor},
    },
    state::{Facts, Installation, Installations, InstalledObjects},
};

/// The markers of distributions that do not have kubeadm's layout.
const OTHER_DISTRIBUTIONS: [(&str, &str); 4] = [
    ("/var/lib/rancher/k3s", "k3s"),
    ("/var/lib/rancher/rke2", "RKE2"),
    ("/var/lib/k0s", "k0s"),
    ("/var/snap/microk8s", "MicroK8s"),
];

pub struct ImportedNode {
    /// The node's entry in `nodes`, without its components' tables.
    pub(super) entry: Value,
    /// The table of each component that runs on the node, by its inventory key.
    pub(super) tables: BTreeMap<&'static str, Value>,
    pub adoption: NodeAdoption,
}

pub struct ImportedCluster {
    /// The cluster-wide tables of the inventory.
    pub(super) tables: Value,
    /// By the node's name in the inventory that reached it.
    pub nodes: BTreeMap<NodeName, ImportedNode>,
    pub(super) files: BTreeMap<Digest, Blob>,
    pub findings: Findings,
}

/// Fails if a machine runs a distribution whose layout kprov cannot take over.
pub fn check_distribution(facts: &Facts) -> Result<()> {
    for (name, machine) in facts.reachable_machines() {
        let is_installed =
            |(marker, _): &(&str, _)| machine.system.installation_markers.iter().any(|other| other == marker);
        if let Some((marker, distribution)) = OTHER_DISTRIBUTIONS.into_iter().find(is_installed) {
            let reason = format!(
                "{name} has {distribution} in {marker}, and only kubeadm and Kubespray clusters can be adopted"
            );
            return Err(Error::new(
                reason,
                "deploy a new cluster on other machines, and move the workloads to it",
            )
            .with_kind(ErrorKind::PreflightFailed));
        }
    }
    Ok(())
}

/// Derives the settings of the cluster that `facts`, `installations` and `objects` describe.
pub fn import_cluster(
    cluster: &Cluster,
    facts: &Facts,
    installations: &Installations,
    objects: &InstalledObjects,
) -> Result<ImportedCluster> {
    let live_nodes = &facts.require_api("the cluster cannot be read")?.nodes;
    let nodes_by_address: HashMap<_, _> =
        live_nodes.values().filter_map(|node| Some((node.internal_address()?, node))).collect();
    let mut findings = Findings::default();
    let mut components: Vec<_> =
        installations.values().map(|installation| (installation, list_components(installation))).collect();
    let mut network = LiveNetwork::read(&components, objects, &mut findings);
    // The pod network assigns addresses by itself, so the subnets that kprov assigns must not limit the node count.
    if network.pods.len() == 1 && live_nodes.values().all(|node| node.pod_cidr().is_none()) {
        network.node_prefix = MAX_NODE_PREFIX;
    }
    check_capacity(live_nodes, &objects.pods, &mut findings);
    let proxy_config = read_config_map(objects.proxy_config.as_ref(), "config.conf");
    let (mut nodes, mut files, mut sans) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
    for (name, (installation, components)) in installations.keys().zip(&mut components) {
        let addresses = facts.machine(name).into_iter().flat_map(|machine| &machine.system.addresses);
        let live_node =
            addresses.filter_map(|address| nodes_by_address.get(&address.net.addr()).copied()).next();
        if let Some(kubelet) = components.iter_mut().find(|component| component.name == KUBELET) {
            kubelet.version = live_node.and_then(NodeView::kubelet_version);
        }
        node::check_components(name, installation, components, &mut findings);
        let proxy_spec = objects
            .proxy_daemon_set
            .as_ref()
            .filter(|_| live_node.is_some())
            .map(|set| &set["spec"]["template"]["spec"]);
        components
            .extend(proxy_spec.map(|spec| Component::from_pod(KUBE_PROXY, spec, Predecessor::DaemonSetPod)));
        let Some((live_name, address)) = identify_node(name, live_node, components) else {
            findings.add_blocker(
                Some(name),
                "the machine",
                "it is neither a Node with one of its addresses, nor an etcd member without a kubelet",
            );
            continue;
        };
        let mut importer = SettingsImporter {
            node: &live_name,
            address: address.to_string(),
            installation,
            network: &network,
            proxy_config: &proxy_config,
            findings: &mut findings,
            files: &mut files,
        };
        let mut tables: BTreeMap<_, _> = components
            .iter()
            .map(|component| (component.settings_key(), importer.import_component(component)))
            .collect();
        let runtime_root =
            live_node.and_then(|live| node::inspect_runtime(name, live, installation, &mut findings));
        tables.extend(runtime_root.map(|root| ("containerd", json!({ "config": { "root": root } }))));
        sans.extend(list_extra_sans(&live_name, address, installation, components, &network));
        let entry = build_entry(&live_name, address, live_node, installation);
        nodes.insert(
            name.clone(),
            ImportedNode { entry, tables, adoption: build_record(installation, components) },
        );
    }
    let tables = build_cluster_tables(&network, &nodes, sans, &mut findings);
    let mut imported = ImportedCluster { tables, nodes, files, findings };
    check_membership(&mut imported, facts, &components);
    check_health(&mut imported.findings, cluster, facts, objects);
    imported
        .nodes
        .values_mut()
        .for_each(|node| node.adoption.settings = combine_settings(&imported.tables, node));
    Ok(imported)
}

/// Returns the name and address under which the cluster knows the machine `name`.
fn identify_node(
    name: &NodeName,
    live_node: Option<&NodeView>,
    components: &[Component],
) -> Option<(NodeName, Ipv4Addr)> {
    match (live_node, components.iter().any(|component| component.name == KUBELET), components) {
        (Some(live), true, _) => Some((live.metadata.name.parse().ok()?, live.internal_address()?)),
        (None, false, [etcd]) if etcd.name == ETCD => {
            let peer_url: url::Url = etcd.get_flag("initial-advertise-peer-urls")?.parse().ok()?;
            Some((name.clone(), peer_url.host_str()?.parse().ok()?))
        }
        _ => None,
    }
}

fn build_entry(
    name: &NodeName,
    address: Ipv4Addr,
    live_node: Option<&NodeView>,
    installation: &Installation,
) -> Value {
    let mut roles = node::detect_roles(installation);
    if roles.contains(&Role::Master) && live_node.is_some_and(node::has_master_taint) {
        roles.remove(&Role::Worker);
    }
    let mut entry = json!({ "name": name, "address": address, "roles": roles });
    if let Some(live) = live_node {
        (entry["labels"], entry["taints"]) = (json!(node::list_labels(live)), json!(node::list_taints(live)));
        entry["address6"] = json!(live.internal_address6());
    }
    entry
}

fn build_record(installation: &Installation, components: &[Component]) -> NodeAdoption {
    let managed_files = components.iter().flat_map(|component| {
        let names = component
            .flags
            .keys()
            .filter(|name| matches!(find_flag_rule(component.name, name), Some(Rule::Managed)));
        names
            .filter(|name| *name != "bootstrap-kubeconfig")
            .filter_map(|name| component.read_flag_file(name, installation))
    });
    let parse_certificate = |file: &Blob| {
        CertificateInfo::parse(&file.bytes)
            .or_else(|| Some(kubeconfig::parse(str::from_utf8(&file.bytes).ok()?)?.certificate))
    };
    let certificates =
        managed_files.chain(installation.files.get(KUBELET_CLIENT_CERTIFICATE)).filter_map(parse_certificate);
    NodeAdoption {
        predecessors: components
            .iter()
            .map(|component| (component.name.into(), component.predecessor.clone()))
            .collect(),
        versions: components
            .iter()
            .filter_map(|component| Some((component.name.into(), component.version?)))
            .collect(),
        taken_over_paths: list_taken_over_paths(installation, components),
        disabled_timers: installation.enabled_timers.clone(),
        settings: Value::Null,
        certificates_expire: certificates.map(|certificate| certificate.not_after).min(),
    }
}

/// Lists the names in the API server's certificate that kprov would not add by itself.
fn list_extra_sans(
    name: &NodeName,
    address: Ipv4Addr,
    installation: &Installation,
    components: &[Component],
    network: &LiveNetwork,
) -> Vec<String> {
    let api_server = components.iter().find(|component| component.name == API_SERVER);
    let certificate = api_server.and_then(|server| {
        CertificateInfo::parse(&server.read_flag_file("tls-cert-file", installation)?.bytes)
    });
    let service_names = format!("kubernetes.default.svc.{}.", network.dns_domain);
    let implicit_names = [
        Some(name.to_string()),
        Some(address.to_string()),
        Some("localhost".into()),
        Some("127.0.0.1".into()),
        network.api_service(),
        network.endpoint.as_ref().map(|endpoint| endpoint.host.to_string()),
    ];
    let is_service_name = |san: &String| {
        service_names.starts_with(&format!("{san}."))
            && [0, 1, 2, service_names.matches('.').count() - 1].contains(&san.matches('.').count())
    };
    let sans = certificate.into_iter().flat_map(|certificate| certificate.subject_alt_names);
    sans.filter(|san| !is_service_name(san) && !implicit_names.contains(&Some(san.clone()))).collect()
}

fn build_cluster_tables(
    network: &LiveNetwork,
    nodes: &BTreeMap<NodeName, ImportedNode>,
    sans: BTreeSet<String>,
    findings: &mut Findings,
) -> Value {
    let mut find_version = |subject: &str, is_etcd: bool| {
        let components = nodes.values().flat_map(|node| {
            node.adoption
                .predecessors
                .keys()
                .filter(|part| (*part == ETCD) == is_etcd)
                .map(|part| node.adoption.versions.get(part).copied())
        });
        let versions: BTreeSet<Option<Version>> = components.collect();
        if versions.len() != 1 || versions.contains(&None) {
            let list: Vec<_> = versions
                .iter()
                .map(|version| version.map_or("an unknown one".into(), |version| version.to_string()))
                .collect();
            findings.add_blocker(
                None,
                subject,
                format!(
                    "every component must have the same version, not {}; finish the upgrade",
                    list.join(", ")
                ),
            );
        }
        versions.last().copied().flatten()
    };
    let (kubernetes, etcd) = (find_version("Kubernetes", false), find_version("etcd", true));
    if let Some(version) = kubernetes.filter(|version| !SUPPORTED_MINORS.contains(&version.minor)) {
        findings.add_blocker(
            None,
            format!("Kubernetes {version}"),
            format!("kprov supports 1.{} to 1.{}", SUPPORTED_MINORS.start(), SUPPORTED_MINORS.end()),
        );
    }
    let mut valid_sans = BTreeSet::new();
    for san in sans {
        match san.parse::<HostName>() {
            Ok(name) => _ = valid_sans.insert(name),
            Err(_) => findings.add_blocker(
                None,
                format!("the API's SAN {san}"),
                "`api.sans` takes only host names and addresses",
            ),
        }
    }
    findings.add_note(None, "the pod network, DNS and any load balancer", "stay yours");
    findings.add_note(None, "anonymous requests to the API", "will reach only the health endpoints");
    json!({
        "cluster": { "kubernetes": kubernetes },
        "artifacts": { "components": { "etcd": { "version": etcd } } },
        "network": network.to_table(),
        "dns": { "external_address": network.dns_address },
        "api": { "endpoint": network.endpoint, "sans": valid_sans },
        "adoption": { "keep_containerd": true },
    })
}

/// Checks that the inventory reaches every Node and etcd member, and that the API servers use only those members.
fn check_membership(
    imported: &mut ImportedCluster,
    facts: &Facts,
    components: &[(&Installation, Vec<Component>)],
) {
    let has_etcd = |node: &&ImportedNode| node.adoption.predecessors.contains_key(ETCD);
    let member_addresses: BTreeSet<_> =
        imported.nodes.values().filter(has_etcd).filter_map(|node| node.entry["address"].as_str()).collect();
    let names: BTreeSet<_> = imported.nodes.values().filter_map(|node| node.entry["name"].as_str()).collect();
    let findings = &mut imported.findings;
    for name in
        facts.api.iter().flat_map(|api| api.nodes.keys()).filter(|name| !names.contains(name.as_str()))
    {
        findings.add_blocker(None, format!("the Node {name}"), "the inventory does not list it");
    }
    for member in facts.etcd.members.as_known().into_iter().flatten() {
        if member.address.is_none_or(|address| !member_addresses.contains(address.to_string().as_str())) {
            findings.add_blocker(
                None,
                format!("the etcd member {}", member.display_name()),
                "no node of the inventory runs it at its own address",
            );
        }
    }
    let api_servers = components
        .iter()
        .flat_map(|(_, components)| components)
        .filter(|component| component.name == API_SERVER);
    for url in
        api_servers.filter_map(|server| server.get_flag("etcd-servers")).flat_map(|urls| urls.split(','))
    {
        let address = url.strip_prefix("https://").and_then(|rest| rest.strip_suffix(":2379"));
        if address.is_none_or(|address| address != "127.0.0.1" && !member_addresses.contains(address)) {
            findings.add_blocker(
                None,
                format!("the etcd server {url}"),
                "it is not port 2379 at the address of a listed member",
            );
        }
    }
}

fn check_health(findings: &mut Findings, cluster: &Cluster, facts: &Facts, objects: &InstalledObjects) {
    let mut problems = plan::list_health_problems(cluster, facts);
    let control_plane_pods: Vec<_> =
        objects.pods.iter().filter(|pod| pod.metadata.label("tier") == Some("control-plane")).collect();
    for master in
        cluster.nodes_with_role(Role::Master).filter(|master| facts.live_node(&master.name).is_some())
    {
        for name in [CONTROLLER_MANAGER, SCHEDULER].map(|part| format!("{part}-{}", master.name)) {
            if !control_plane_pods.iter().any(|pod| pod.metadata.name == name && pod.is_ready()) {
                problems.push(format!("the pod {name} is not ready"));
            }
        }
    }
    if let Some(daemon_set) = &objects.proxy_daemon_set {
        problems.extend(
            check_rollout(daemon_set, RequiredReplicas::All)
                .err()
                .map(|cause| format!("kube-proxy is not ready: {cause}")),
        );
        if daemon_set["status"]["desiredNumberScheduled"]
            != facts.api.as_ref().map_or(0, |api| api.nodes.len())
        {
            problems.push("kube-proxy does not run on every node".into());
        }
    }
    problems.into_iter().for_each(|problem| findings.add_blocker(None, "a health check", problem));
    for (name, _) in facts.api.iter().flat_map(|api| &api.nodes).filter(|(_, node)| node.pod_cidr().is_none())
    {
        findings.add_note(
            Some(name),
            "the Node's `podCIDR`",
            "is unset; kprov will set it, and an undo cannot unset it",
        );
    }
}

/// Returns all settings that an inventory must have for `node`. Labels and taints stay on the Node in any case.
fn combine_settings(cluster_tables: &Value, node: &ImportedNode) -> Value {
    let mut settings = json!(node.tables).as_object().cloned().unwrap_or_default();
    merge_tables(&mut settings, &cluster_tables.as_object().cloned().unwrap_or_default());
    settings.extend(["name", "address", "roles"].map(|key| (key.into(), node.entry[key].clone())));
    settings.into()
}
