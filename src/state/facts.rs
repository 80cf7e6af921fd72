//! The observed state that the planners read. A missing value means unknown, never absent.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    machine::Machine,
    network_probe::NetworkProbe,
    server::{EtcdState, ServiceHealth},
};
use crate::{
    k8s::{
        kind::Scopes, node::NodeView, removed_nodes::REMOVED_NODES_CONFIG_MAP, set::DryRunResults,
        workload::Workloads,
    },
    model::{AddonName, Artifact, Error, ErrorKind, NodeName, Result, Version},
    pki::{PublicKeys, RevocationList},
    resource::{
        Server,
        chart::RenderedChart,
        live_addon::LiveAddon,
        record::{ClusterIdentity, NodeRecord},
    },
};

/// Everything that one run has observed on the machines, in etcd and in the Kubernetes API.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub now: Timestamp,
    /// Each node's observed machine, or the error that prevented the observation.
    pub machines: BTreeMap<NodeName, Result<Machine>>,
    pub keys: PublicKeys,
    /// The health of each probed service, by node and unit. Empty without the cluster's keys.
    pub services: BTreeMap<NodeName, BTreeMap<String, ServiceHealth>>,
    pub etcd: EtcdState,
    /// The identity derived from the key files and the inventory. Set only if no master has an intact record.
    pub rebuilt_identity: Option<ClusterIdentity>,
    /// Maps each node that receives no VXLAN packets to a node that sent some. Measured only by `status`.
    pub overlay_faults: BTreeMap<NodeName, NodeName>,
    /// `None` if no API server responds.
    pub api: Option<ApiFacts>,
    /// The results of the preflight network and disk probes, by node.
    pub network_probes: BTreeMap<NodeName, NetworkProbe>,
    /// Fetched only if the first planning pass drains a node.
    pub workloads: Option<Workloads>,
    /// The deprecated APIs in use, by the release that removes them. Fetched before an upgrade.
    pub deprecated_apis: BTreeMap<String, BTreeSet<String>>,
    /// The backup being restored. Its values take precedence over those observed on the machines.
    pub restored_backup: Option<BackupMetadata>,
    /// The revocations that this run makes, or restores from a backup.
    pub added_revocations: RevocationList,
}

/// The metadata of the backup that `restore` applies.
#[derive(Clone, Debug)]
pub struct BackupMetadata {
    pub identity: ClusterIdentity,
    pub kubernetes: Version,
    /// The pod subnet assignments, in the format of a node's peers file.
    pub peers: String,
    /// Whether the backup's pods and token Secrets hold a CA bundle or a token that a rotation has since replaced.
    pub has_rotated_credentials: bool,
}

/// The state read from the Kubernetes API.
#[derive(Clone, Debug, Default)]
pub struct ApiFacts {
    pub nodes: BTreeMap<NodeName, NodeView>,
    /// The built-in objects and the record ConfigMaps that kprov manages.
    pub objects: Vec<Value>,
    pub addons: BTreeMap<AddonName, LiveAddon>,
    /// All HorizontalPodAutoscalers.
    pub autoscalers: Vec<Value>,
    /// The server-side dry-run results that an earlier planning pass requested.
    pub dry_run_results: DryRunResults,
    /// The charts that an earlier planning pass requested.
    pub rendered_charts: BTreeMap<AddonName, Result<RenderedChart>>,
    /// The scopes that an earlier planning pass requested. A kind that the server lacks counts as namespaced.
    pub scopes: Scopes,
}

impl Facts {
    /// Sets each of `records` as its machine's node record, marked as rebuilt so that a deploy writes it.
    pub fn insert_rebuilt_records(&mut self, records: Vec<NodeRecord>) {
        for record in records {
            if let Some(Ok(machine)) = self.machines.get_mut(&record.registration.name) {
                (machine.record, machine.is_record_rebuilt) = (Some(record), true);
            }
        }
    }

    /// The machine of node `name`, or `None` if it could not be observed.
    pub fn machine(&self, name: &NodeName) -> Option<&Machine> {
        self.machines.get(name)?.as_ref().ok()
    }

    /// Iterates over the machines that were observed without an error.
    pub fn reachable_machines(&self) -> impl Iterator<Item = (&NodeName, &Machine)> {
        self.machines.iter().filter_map(|(name, machine)| Some((name, machine.as_ref().ok()?)))
    }

    /// The cluster's identity, or `None` if the cluster has not been bootstrapped.
    pub fn identity(&self) -> Option<&ClusterIdentity> {
        let backup_identity = self.restored_backup.as_ref().map(|backup_identity| &backup_identity.identity);
        backup_identity
            .or(self.rebuilt_identity.as_ref())
            .or_else(|| self.reachable_machines().find_map(|(_, machine)| machine.identity.as_ref()))
    }

    /// The probed health of `unit` on `node`. Without a probe result: `Down` if inactive, or else `Unknown`.
    pub fn service_health(&self, node: &NodeName, unit: &str) -> ServiceHealth {
        let measured = self.services.get(node).and_then(|services| services.get(unit)).cloned();
        measured.unwrap_or_else(|| match self.machine(node) {
            Some(machine) if !machine.is_unit_running(unit) => ServiceHealth::Down,
            _ => ServiceHealth::Unknown("it was not probed".into()),
        })
    }

    /// Returns the nodes on which `server` is serving requests.
    pub fn list_serving_nodes(&self, server: Server) -> impl Iterator<Item = &NodeName> {
        self.services.keys().filter(move |node| self.service_health(node, server.unit()).is_serving())
    }

    pub fn list_vip_holders(&self, vip: std::net::Ipv4Addr) -> Vec<&NodeName> {
        self.reachable_machines()
            .filter(|(_, machine)| machine.system.find_interface_address(vip).is_some())
            .map(|(name, _)| name)
            .collect()
    }

    pub fn list_removed_nodes(&self) -> Vec<NodeName> {
        self.find_live_object("ConfigMap", REMOVED_NODES_CONFIG_MAP)
            .map(crate::k8s::removed_nodes::parse_removed_nodes)
            .unwrap_or_default()
    }

    pub fn live_node(&self, name: &NodeName) -> Option<&NodeView> {
        self.api.as_ref()?.nodes.get(name)
    }

    pub fn is_node_ready(&self, name: &NodeName) -> bool {
        self.live_node(name).is_some_and(NodeView::is_ready)
    }

    /// Returns the machine of node `name`. Fails if the machine is unreachable or has not joined as `name`.
    pub fn require_joined_machine(&self, name: &NodeName) -> Result<&Machine> {
        match self.machines.get(name) {
            Some(Ok(machine))
                if machine.record.as_ref().is_some_and(|record| record.registration.name == *name) =>
            {
                Ok(machine)
            }
            Some(Err(error)) => Err(Error { reason: format!("{name}: {}", error.reason), ..error.clone() }),
            _ => Err(Error::new(
                format!("the machine at the address of {name} has not joined the cluster as {name}"),
                "correct the node's `address`, or run `kprov deploy` first",
            )),
        }
    }

    /// Fails if the API is down. `consequence` completes the message "the API is down, so …".
    pub fn require_api(&self, consequence: &str) -> Result<&ApiFacts> {
        self.api.as_ref().ok_or_else(|| {
            Error::new(
                format!("the API is down, so {consequence}"),
                "see why with `kprov status`, and repair it with `kprov deploy`",
            )
            .with_kind(ErrorKind::ApiUnavailable)
        })
    }

    /// Finds an object in [`ApiFacts::objects`] by `kind` and `name`.
    pub fn find_live_object(&self, kind: &str, name: &str) -> Option<&Value> {
        self.api
            .as_ref()?
            .objects
            .iter()
            .find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    /// Whether `kprov remove` has removed node `name`. False if the API is down.
    pub fn is_node_removed(&self, name: &NodeName) -> bool {
        self.find_live_object("ConfigMap", REMOVED_NODES_CONFIG_MAP)
            .is_some_and(|record| record["data"][name.as_str()].is_string())
    }

    /// Returns the versions of `component` on the reachable machines.
    pub fn list_versions(&self, component: &str) -> BTreeSet<Version> {
        self.reachable_machines()
            .filter_map(|(_, machine)| machine.get_component_version(component))
            .collect()
    }

    /// Whether etcd has ever been healthy, and may therefore hold user data.
    pub fn is_bootstrapped(&self) -> bool {
        self.restored_backup.is_some()
            || self.keys.adoption.is_some()
            || self.reachable_machines().any(|(_, machine)| {
                ["etcd", "kube-apiserver", "kubelet"]
                    .iter()
                    .any(|component| machine.get_component_version(component).is_some())
            })
    }

    /// Returns the distinct artifacts that are installed on the reachable machines.
    pub fn list_installed_artifacts(&self) -> Vec<Artifact> {
        let artifacts = self
            .reachable_machines()
            .flat_map(|(_, machine)| machine.parts.values())
            .flat_map(|part| &part.artifacts);
        artifacts.collect::<BTreeSet<_>>().into_iter().cloned().collect()
    }
}
