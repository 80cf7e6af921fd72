//! The fields of a Pod that drains, readiness waits and the final check read.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, de::IgnoredAny};

use super::{
    condition::{self, StatusCondition},
    metadata::ObjectMeta,
    object::ObjectId,
    view::ObjectView,
};
use crate::model::parse_quantity;

/// The `k8s-app` label of the objects that the final check (a deploy's smoke test) creates
/// in `kube-system`.
pub const CHECK_APP_LABEL: &str = "kprov-check";
/// The ConfigMap in which the controller manager publishes the CA bundle to each namespace.
pub const ROOT_CA_CONFIG_MAP: &str = "kube-root-ca.crt";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodView {
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    volumes: Vec<Volume>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: Resources,
    overhead: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    env: Vec<EnvironmentSource>,
    env_from: Vec<EnvironmentSource>,
    resources: Resources,
    restart_policy: Option<String>,
}

/// An entry of `env`, its `valueFrom`, or an entry of `envFrom`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EnvironmentSource {
    value_from: Option<Box<Self>>,
    #[serde(alias = "secretKeyRef")]
    secret_ref: Reference,
}

/// A reference to a Secret or a ConfigMap. The name is empty if the reference is absent.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Reference {
    #[serde(alias = "secretName")]
    name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Projection {
    sources: Vec<Volume>,
}

/// A volume, or one source of a projected volume.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    empty_dir: Option<IgnoredAny>,
    projected: Projection,
    service_account_token: Option<IgnoredAny>,
    config_map: Reference,
    secret: Reference,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Option<String>,
    reason: Option<String>,
    message: Option<String>,
    conditions: Vec<StatusCondition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    state: ContainerState,
    last_state: ContainerState,
    restart_count: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: StateDetails,
    terminated: StateDetails,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct StateDetails {
    reason: Option<String>,
    message: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: String,
}

impl ObjectView for PodView {
    const API_VERSION: &str = "v1";
    const KIND: &str = "Pod";
}

impl PodView {
    pub fn to_object_id(&self) -> ObjectId {
        ObjectId::new(Self::API_VERSION, Self::KIND, self.metadata.namespace.as_deref(), &self.metadata.name)
    }

    /// Empty if the pod is not scheduled.
    pub fn node_name(&self) -> &str {
        &self.spec.node_name
    }

    /// The amount of `resource` that the kubelet reserves for this pod.
    pub fn compute_request(&self, resource: &str) -> f64 {
        let read_amount = |amounts: &BTreeMap<String, String>| {
            amounts.get(resource).and_then(|amount| parse_quantity(amount)).unwrap_or_default()
        };
        // An init container runs beside the sidecars that precede it.
        let (mut running_total, mut peak) = (0.0, read_amount(&self.spec.resources.requests));
        for container in &self.spec.init_containers {
            let total = running_total + read_amount(&container.resources.requests);
            peak = peak.max(total);
            if container.restart_policy.as_deref() == Some("Always") {
                running_total = total;
            }
        }
        running_total += self
            .spec
            .containers
            .iter()
            .map(|container| read_amount(&container.resources.requests))
            .sum::<f64>();
        peak.max(running_total) + read_amount(&self.spec.overhead)
    }

    pub fn list_addresses(&self) -> impl Iterator<Item = &str> {
        self.status.pod_ips.iter().map(|entry| entry.ip.as_str())
    }

    pub fn list_empty_dir_volumes(&self) -> impl Iterator<Item = &str> {
        self.spec
            .volumes
            .iter()
            .filter(|volume| volume.empty_dir.is_some())
            .map(|volume| volume.name.as_str())
    }

    /// Whether the pod is running or starting, and gets a service account token or the CA bundle. `token_secrets`
    /// holds the `NAMESPACE/NAME` of each Secret with a token.
    pub fn holds_cluster_credentials(&self, token_secrets: &BTreeSet<String>) -> bool {
        let namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        let is_token_secret =
            |secret: &Reference| token_secrets.contains(&format!("{namespace}/{}", secret.name));
        let volumes = self.spec.volumes.iter();
        let mut volumes = volumes.flat_map(|volume| [volume].into_iter().chain(&volume.projected.sources));
        let containers = self.spec.containers.iter().chain(&self.spec.init_containers);
        let mut variables = containers.flat_map(|container| container.env.iter().chain(&container.env_from));
        let is_referenced = volumes.any(|volume| {
            volume.service_account_token.is_some()
                || volume.config_map.name == ROOT_CA_CONFIG_MAP
                || is_token_secret(&volume.secret)
        }) || variables
            .any(|source| is_token_secret(&source.value_from.as_deref().unwrap_or(source).secret_ref));
        is_referenced && !self.node_name().is_empty() && !self.has_finished()
    }

    /// Returns the last termination message of a container that has exited more than once.
    pub fn find_crash_message(&self) -> Option<&str> {
        let container = self.status.container_statuses.iter().find(|container| {
            container.restart_count > 0 && container.state.terminated.reason.is_some()
                || container.restart_count > 1
        })?;
        let StateDetails { reason, message } = &container.last_state.terminated;
        Some(message.as_deref().or(reason.as_deref()).unwrap_or_default())
    }

    pub fn has_finished(&self) -> bool {
        self.has_succeeded() || self.has_failed()
    }

    pub fn is_ready(&self) -> bool {
        condition::check_ready(&self.status.conditions).is_ok()
    }

    pub fn has_succeeded(&self) -> bool {
        self.status.phase.as_deref() == Some("Succeeded")
    }

    pub fn has_failed(&self) -> bool {
        self.status.phase.as_deref() == Some("Failed")
    }

    /// Whether a drain evicts this pod. DaemonSet pods and static pods would be recreated on the same node, and
    /// terminated pods have no running containers.
    pub fn needs_eviction(&self) -> bool {
        !matches!(self.metadata.controller_kind(), Some("DaemonSet" | "Node")) && !self.has_finished()
    }

    /// Whether this pod has no controller to recreate it after an eviction. Excludes terminating pods, and check
    /// pods left by an interrupted run.
    pub fn is_unmanaged(&self) -> bool {
        let metadata = &self.metadata;
        let is_check = metadata.namespace.as_deref() == Some("kube-system")
            && metadata.label("k8s-app") == Some(CHECK_APP_LABEL);
        metadata.controller_kind().is_none() && !metadata.is_terminating() && !is_check
    }

    /// Formats `NAME: REASON: MESSAGE` for a pod that is not ready, with its phase if no reason is reported.
    pub fn describe_unready_state(&self) -> String {
        let status = &self.status;
        let containers = status.init_container_statuses.iter().chain(&status.container_statuses);
        let waiting = containers.map(|container| &container.state.waiting);
        let unmet = status.conditions.iter().filter(|condition| !condition.is_true());
        let (reason, message) = waiting
            .map(|state| (&state.reason, &state.message))
            .chain([(&status.reason, &status.message)])
            .chain(unmet.map(|condition| (&condition.reason, &condition.message)))
            .find(|(reason, _)| reason.is_some())
            .unwrap_or((&status.phase, &None));
        let segments = [Some(self.metadata.name.as_str()), reason.as_deref(), message.as_deref()];
        segments.into_iter().flatten().collect::<Vec<_>>().join(": ")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn null_fields_give_defaults() {
        let pod = PodView::parse(json!({
            "metadata": { "name": "web", "deletionTimestamp": null, "ownerReferences": null },
            "spec": {
                "nodeName": null,
                "volumes": [{ "name": "cache", "emptyDir": {} }, { "name": "data", "emptyDir": null }],
            },
            "status": null,
        }))
        .unwrap();
        assert!(pod.needs_eviction() && pod.is_unmanaged() && !pod.is_ready());
        assert_eq!(pod.node_name(), "");
        assert_eq!(pod.list_empty_dir_volumes().collect::<Vec<_>>(), ["cache"]);
    }

    #[test]
    fn description_prefers_container_reason_to_condition_and_phase() {
        let describe_status = |status: &Value| {
            let object = json!({ "metadata": { "name": "web" }, "status": status });
            PodView::parse(object).unwrap().describe_unready_state()
        };
        let mut status = json!({ "phase": "Pending", "message": "has no reason" });
        assert_eq!(describe_status(&status), "web: Pending");
        status["conditions"] =
            json!([{ "status": "False", "reason": "Unschedulable", "message": "0/3 nodes" }]);
        assert_eq!(describe_status(&status), "web: Unschedulable: 0/3 nodes");
        status["containerStatuses"] = json!([{ "state": { "waiting": { "reason": "ErrImagePull" } } }]);
        assert_eq!(describe_status(&status), "web: ErrImagePull");
    }
}
