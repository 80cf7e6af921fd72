//! The rollout status of workload controllers, and the objects that affect a drain.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{disruption_budget::DisruptionBudgetView, persistent_volume::PersistentVolumeView, pod::PodView};

/// The objects that the planner reads to plan a drain.
#[derive(Clone, Debug, Default)]
pub struct Workloads {
    /// The pods on each node, by node name.
    pub pods: BTreeMap<String, Vec<PodView>>,
    pub budgets: Vec<DisruptionBudgetView>,
    pub volumes: Vec<PersistentVolumeView>,
}

/// How many of a workload's replicas must be available.
#[derive(Clone, Copy, Debug)]
pub enum RequiredReplicas {
    All,
    AtLeastOne,
}

/// Checks that `workload`'s pods are up to date, and that the `required` replicas are available.
/// `workload` is a Deployment, DaemonSet or StatefulSet. The error gives the pod counts.
pub fn check_rollout(workload: &Value, required: RequiredReplicas) -> Result<(), String> {
    let status = &workload["status"];
    let get_count = |field: &str| status[field].as_u64().unwrap_or(0);
    // With `OnDelete` or a partition, the controller does not update every pod, so outdated pods are
    // accepted.
    let allows_outdated_pods = workload["spec"]["updateStrategy"]["type"] == "OnDelete"
        || workload["spec"]["updateStrategy"]["rollingUpdate"]["partition"].as_u64() > Some(0);
    let (desired_count, existing_count, updated_count, available_count) = match workload["kind"].as_str() {
        Some("DaemonSet") => (
            get_count("desiredNumberScheduled"),
            get_count("desiredNumberScheduled"),
            get_count("updatedNumberScheduled"),
            get_count("numberAvailable"),
        ),
        _ => (
            workload["spec"]["replicas"].as_u64().unwrap_or(1),
            get_count("replicas"),
            get_count("updatedReplicas"),
            get_count("availableReplicas"),
        ),
    };
    let min_available = match required {
        RequiredReplicas::All => desired_count,
        RequiredReplicas::AtLeastOne => 1,
    };
    if status["observedGeneration"] == workload["metadata"]["generation"]
        && (updated_count == existing_count || allows_outdated_pods)
        && available_count >= min_available
    {
        return Ok(());
    }
    Err(format!(
        "of its {desired_count} pods, {updated_count} are up to date and {available_count} are available"
    ))
}
