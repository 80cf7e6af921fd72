//! Computes the health of each role on each node from observed facts. Works while the Kubernetes API is down.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

pub use super::etcd::{EtcdReport, MemberReport, MemberState};
use super::{
    keys::list_key_rows,
    node::{self, NodeHealthChecker},
    row::{HealthRow, HealthState},
};
use crate::{
    inventory::{Cluster, Node, Vip},
    k8s::workload::{RequiredReplicas, check_rollout},
    model::{AddonName, NodeName, Result, Role, RowKey},
    pki::Rotation,
    plan::UNLISTED_ROW,
    resource::{Server, live_addon::LiveAddon},
    role,
    state::Facts,
};

const NO_API_MESSAGE: &str = "no API server answers kprov";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ApiState {
    Up,
    Down,
    /// No API server responded, but one that kprov cannot reach may be serving other clients.
    Unknown,
}

/// The health of a cluster, as `kprov status` reports it.
#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Health")]
pub struct ClusterHealth {
    pub healthy: bool,
    pub api: ApiState,
    pub items: Vec<HealthRow>,
    pub cluster_items: Vec<HealthRow>,
    /// When the first certificate expires.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub certificates_expire: Option<Timestamp>,
    /// When the first of the CAs expires.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub authorities_expire: Option<Timestamp>,
    /// The latest key rotation, whether or not it is complete.
    pub rotation: Option<Rotation>,
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub newest_backup: Option<Timestamp>,
    /// Null if the member list could not be read.
    pub etcd: Option<EtcdReport>,
    /// The reachable nodes that hold the API's VIP. More than one is an error.
    pub vip_holders: Vec<NodeName>,
    /// The nodes that `kprov remove` has removed.
    pub removed_nodes: Vec<NodeName>,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct CertificateRow<'a> {
    pub node: &'a NodeName,
    pub path: &'a str,
    pub subject: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub expires: Timestamp,
}

pub fn list_certificates(facts: &Facts) -> Vec<CertificateRow<'_>> {
    let certificates = facts.reachable_machines().flat_map(|(node, machine)| {
        machine.list_certificates().map(move |(path, issued)| (node, path, issued))
    });
    certificates
        .map(|(node, path, issued)| CertificateRow {
            node,
            path,
            subject: issued.user,
            expires: issued.not_after,
        })
        .collect()
}

pub fn evaluate_health(cluster: &Cluster, facts: &Facts) -> Result<ClusterHealth> {
    let mut items = list_node_rows(cluster, facts)?;
    items.extend(list_unlisted_rows(cluster, facts));
    let vip_holders = cluster.api.vip.map(|vip| facts.list_vip_holders(vip)).unwrap_or_default();
    let mut cluster_items = list_builtin_workload_rows(cluster, facts);
    cluster_items.extend(list_addon_rows(cluster, facts));
    cluster_items.extend(cluster.list_vips().map(|vip| create_vip_row(cluster, facts, vip)));
    cluster_items.extend(list_key_rows(facts));
    if let Err(error) = facts.require_no_unfinished_adoption() {
        cluster_items.push(HealthRow::new(
            RowKey::for_cluster("adoption"),
            vec![format!("{}; {}", error.reason, error.fix)],
        ));
    }
    Ok(ClusterHealth {
        healthy: items.iter().chain(&cluster_items).all(|row| row.state <= HealthState::Maintenance),
        api: get_api_state(cluster, facts),
        items,
        cluster_items,
        certificates_expire: list_certificates(facts).iter().map(|row| row.expires).min(),
        authorities_expire: facts.keys.ca_expiry_times.values().copied().min(),
        rotation: facts.keys.latest_rotation,
        newest_backup: facts.reachable_machines().filter_map(|(_, machine)| machine.latest_backup_time).max(),
        etcd: facts.etcd.members.as_known().map(|_| EtcdReport::new(&facts.etcd)),
        vip_holders: vip_holders.into_iter().cloned().collect(),
        removed_nodes: facts.list_removed_nodes(),
    })
}

/// One row for each role of each node in the inventory.
fn list_node_rows(cluster: &Cluster, facts: &Facts) -> Result<Vec<HealthRow>> {
    let probe_specs: BTreeMap<_, _> =
        cluster.nodes.keys().zip(cluster.nodes.values().zip(role::build_probe_specs(cluster)?)).collect();
    let subnet_count = node::count_subnets(facts);
    let mut rows = Vec::new();
    for key in crate::plan::list_rows(cluster, []) {
        let (Some((node, probe_spec)), Ok(role)) =
            (key.node.as_ref().and_then(|name| probe_specs.get(name)), key.role.parse())
        else {
            continue;
        };
        rows.push(match (facts.require_joined_machine(&node.name), facts.machines.get(&node.name)) {
            _ if node.maintenance => {
                HealthRow { state: HealthState::Maintenance, ..HealthRow::new(key, Vec::new()) }
            }
            _ if facts.is_node_removed(&node.name) => {
                HealthRow::new(key, vec!["the node was removed; delete its entry from the inventory".into()])
            }
            (Ok(machine), _) => NodeHealthChecker { cluster, facts, node, machine, probe_spec, subnet_count }
                .create_row(key, &role),
            (_, Some(Err(error))) => HealthRow::new_unknown(key, &error.reason),
            (Err(error), _) => HealthRow::new_unknown(key, &error.reason),
        });
    }
    Ok(rows)
}

/// The rows of CoreDNS, Traefik and the policy engine, if kprov installs them.
fn list_builtin_workload_rows(cluster: &Cluster, facts: &Facts) -> Vec<HealthRow> {
    let mut workloads = Vec::new();
    if cluster.dns.external_address.is_none() {
        workloads.push(("dns", "Deployment", "coredns", RequiredReplicas::AtLeastOne));
    }
    if cluster.nodes_with_role(Role::Ingress).next().is_some() {
        workloads.push(("ingress", "DaemonSet", "traefik", RequiredReplicas::All));
    }
    if cluster.network.installs_policy_engine() {
        workloads.push(("network", "DaemonSet", role::POLICY_ENGINE_APP, RequiredReplicas::All));
    }
    let create_row = |(row_name, kind, name, required): (&str, &str, &str, RequiredReplicas)| {
        let key = RowKey::for_cluster(row_name);
        if facts.api.is_none() {
            return HealthRow::new_unknown(key, NO_API_MESSAGE);
        }
        let problem = match facts.find_live_object(kind, name) {
            Some(live) => check_rollout(live, required).err(),
            None => Some(format!("the {kind} {name} is missing")),
        };
        let lacks_proof = name == role::POLICY_ENGINE_APP
            && facts.find_live_object("ConfigMap", role::POLICY_PROOF_CONFIG_MAP).is_none();
        let proof_problem = lacks_proof
            .then(|| "NetworkPolicies are rejected until a deploy proves that they are enforced".into());
        HealthRow::new(key, problem.into_iter().chain(proof_problem).collect())
    };
    workloads.into_iter().map(create_row).collect()
}

/// One row for each add-on that is in the inventory or installed.
fn list_addon_rows(cluster: &Cluster, facts: &Facts) -> Vec<HealthRow> {
    let installed = facts.api.as_ref().map(|api| &api.addons);
    let names: BTreeSet<_> = cluster
        .addons
        .iter()
        .map(|entry| &entry.name)
        .chain(installed.into_iter().flat_map(BTreeMap::keys))
        .collect();
    let create_row = |name: &AddonName| {
        let key = RowKey::for_cluster(name.as_str());
        let Some(installed) = installed else { return HealthRow::new_unknown(key, NO_API_MESSAGE) };
        HealthRow::new(
            key,
            installed.get(name).map_or(vec!["the add-on is not installed".into()], LiveAddon::list_problems),
        )
    };
    names.into_iter().map(create_row).collect()
}

fn get_api_state(cluster: &Cluster, facts: &Facts) -> ApiState {
    // A running server that does not answer kprov may be serving other clients, unless a certificate has expired.
    let may_be_serving = |master: &Node| match facts.require_joined_machine(&master.name) {
        Ok(machine) => {
            facts.service_health(&master.name, Server::Api.unit()).may_be_serving()
                && machine.list_certificates().all(|(_, issued)| issued.not_after > facts.now)
        }
        Err(_) => !master.maintenance,
    };
    match facts.api {
        Some(_) => ApiState::Up,
        None if cluster.nodes_with_role(Role::Master).any(may_be_serving) => ApiState::Unknown,
        None => ApiState::Down,
    }
}

/// The Nodes and etcd members that the inventory does not list.
fn list_unlisted_rows(cluster: &Cluster, facts: &Facts) -> Vec<HealthRow> {
    let mut rows = Vec::new();
    for (name, live) in
        facts.api.iter().flat_map(|api| &api.nodes).filter(|(name, _)| !cluster.nodes.contains_key(*name))
    {
        let mut row = HealthRow::new(
            RowKey::for_node(UNLISTED_ROW, name),
            live.check_ready().err().into_iter().collect(),
        );
        row.add_note(HealthState::Healthy, "not in the inventory; only its Node was read");
        rows.push(row);
    }
    let members = facts.etcd.members.as_known().into_iter().flatten();
    for member in members
        .filter(|member| cluster.nodes_with_role(Role::Etcd).all(|node| Some(node.address) != member.address))
    {
        let mut row = HealthRow::new(
            RowKey { role: Role::Etcd.to_string(), node: member.display_name().parse().ok() },
            Vec::new(),
        );
        let removal_hint = format!("run `kprov etcd INVENTORY remove-member {}`", member.id);
        if member.is_learner {
            row.add_note(
                HealthState::Unhealthy,
                format!("a learner that is not in the inventory blocks every join; {removal_hint}"),
            );
        } else if member.health.is_serving() {
            row.add_note(HealthState::Healthy, "not in the inventory");
        } else {
            row.add_note(
                HealthState::Unhealthy,
                format!(
                    "the member is not in the inventory and {}; start it, or {removal_hint}",
                    member.health
                ),
            );
        }
        rows.push(row);
    }
    rows
}

fn create_vip_row(cluster: &Cluster, facts: &Facts, vip: Vip) -> HealthRow {
    let mut row = HealthRow::new(RowKey::for_cluster(vip.name), Vec::new());
    let (control_plane, noun) = (crate::plan::resolve_control_plane(cluster, facts), vip.holder_noun);
    match &facts.list_vip_holders(vip.address)[..] {
        [holder] => row.add_note(HealthState::Healthy, format!("{holder} holds the VIP")),
        [] if control_plane
            .list_vip_candidates(vip.role)
            .iter()
            .any(|(name, _)| facts.machine(name).is_none()) =>
        {
            row.add_note(HealthState::Unknown, format!("no reachable {noun} holds the VIP"));
        }
        [] => row.add_note(
            HealthState::Unhealthy,
            format!("no {noun} holds the VIP; run `journalctl -u {}` on one", vip.unit()),
        ),
        holders => {
            let holders = NodeName::format_list(holders.iter().copied());
            row.add_note(
                HealthState::Unhealthy,
                format!("{holders} all hold the VIP; allow VRRP (IP protocol 112) between the {noun}s"),
            );
        }
    }
    row
}
