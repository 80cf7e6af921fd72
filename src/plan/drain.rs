//! Checks whether a node can be drained, and lists the data that a drain would lose.

use super::{
    action::{DataLoss, Drain},
    pod_restart::RestartPolicy,
};
use crate::{
    k8s::{disruption_budget::DisruptionBudgetView, pod::PodView},
    model::{Error, ErrorKind, NodeName, Result},
    state::Facts,
};

/// The kinds of data loss that the user has allowed with a flag.
#[derive(Clone, Copy, Debug, Default)]
pub struct DrainOptions {
    /// `--delete-unmanaged-pods`: allows deleting pods that have no controller.
    pub delete_unmanaged_pods: bool,
    /// `--abandon-volumes`: allows removing a node that holds claimed local volumes.
    pub abandon_volumes: bool,
}

impl From<DrainOptions> for RestartPolicy {
    fn from(options: DrainOptions) -> Self {
        if options.delete_unmanaged_pods { Self::DeleteUnmanaged } else { Self::WaitForUnreplaceable }
    }
}

/// Plans the drain of a node that is being removed, which also loses its local volumes.
pub(super) fn plan_removal_drain(facts: &Facts, node: &NodeName, options: DrainOptions) -> Result<Drain> {
    let volume_losses = check_local_volumes(facts, node, options)?;
    let drain = plan_drain(facts, node, options)?;
    Ok(Drain { losses: [volume_losses, drain.losses].concat(), ..drain })
}

/// Plans the drain of `node`. Fails if a disruption budget never allows an eviction, or `options` does not
/// allow deleting an unmanaged pod.
pub(super) fn plan_drain(facts: &Facts, node: &NodeName, options: DrainOptions) -> Result<Drain> {
    let mut losses = Vec::new();
    let (pods, budgets) = facts.workloads.as_ref().map_or((&[][..], &[][..]), |workloads| {
        (workloads.pods.get(node.as_str()).map_or(&[], Vec::as_slice), &workloads.budgets)
    });
    for pod in pods.iter().filter(|pod| pod.needs_eviction()) {
        losses.extend(check_eviction(pod, budgets, options, &format_drain_failure(node))?);
    }
    Ok(Drain { node: node.clone(), deletes_unmanaged: options.delete_unmanaged_pods, losses })
}

/// Returns what the eviction of `pod` loses. Fails, with a reason that starts with `failure`, if one of `budgets`
/// never allows it, or `options` does not allow deleting an unmanaged pod.
pub(super) fn check_eviction(
    pod: &PodView,
    budgets: &[DisruptionBudgetView],
    options: DrainOptions,
    failure: &str,
) -> Result<Vec<DataLoss>> {
    let name = pod.metadata.format_namespaced_name();
    if let Some(budget) = budgets.iter().find(|budget| budget.forbids_eviction(pod)) {
        let budget = budget.metadata.format_namespaced_name();
        let reason = format!("{failure}: the disruption budget {budget} never allows the eviction of {name}");
        return Err(Error::new(
            reason,
            "change the budget's `minAvailable` or `maxUnavailable`, or add a replica",
        )
        .with_kind(ErrorKind::DrainBlocked));
    }
    if pod.is_unmanaged() && !options.delete_unmanaged_pods {
        return Err(create_unmanaged_pod_error(failure, &name));
    }
    let volume_losses = pod
        .list_empty_dir_volumes()
        .map(|volume| DataLoss::EmptyDir { volume: volume.into(), pod: name.clone() });
    Ok(pod.is_unmanaged().then(|| DataLoss::Pod(name.clone())).into_iter().chain(volume_losses).collect())
}

fn format_drain_failure(node: &NodeName) -> String {
    format!("{node} cannot be drained")
}

fn create_unmanaged_pod_error(failure: &str, pod: &str) -> Error {
    let reason = format!("{failure}: the pod {pod} has no controller to recreate it");
    Error::new(reason, "delete or move the pod, or pass `--delete-unmanaged-pods`")
        .with_kind(ErrorKind::DrainBlocked)
}

/// Fails unless deleting `pod`, which has no controller, is `allowed`.
pub fn check_unmanaged_pod_deletion(node: &NodeName, pod: &str, allowed: bool) -> Result<()> {
    if allowed { Ok(()) } else { Err(create_unmanaged_pod_error(&format_drain_failure(node), pod)) }
}

/// Returns the claimed volumes that only `node` can use. Fails if there are any and `options` does not allow
/// abandoning them.
pub(super) fn check_local_volumes(
    facts: &Facts,
    node: &NodeName,
    options: DrainOptions,
) -> Result<Vec<DataLoss>> {
    let (Some(workloads), Some(api)) = (&facts.workloads, &facts.api) else { return Ok(Vec::new()) };
    let local_volumes = workloads.volumes.iter().filter(|volume| {
        api.nodes.iter().filter(|(_, live)| volume.has_affinity_to(live)).map(|(name, _)| name).eq([node])
    });
    let claims: Vec<_> = local_volumes.filter_map(|volume| volume.format_claim_name()).collect();
    if !claims.is_empty() && !options.abandon_volumes {
        let reason = format!("removing {node} would abandon the local volume of {}", claims.join(", "));
        return Err(Error::new(reason, "move that data and delete its volume, or pass `--abandon-volumes`")
            .with_kind(ErrorKind::DrainBlocked));
    }
    Ok(claims.into_iter().map(|claim| DataLoss::LocalVolume { claim }).collect())
}
