//! Lists what the remaining phases of a rotation disrupt or invalidate, for its confirmation.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    action::RotationStep,
    drain::{DrainOptions, check_eviction},
    rotation_checks::RotationGoal,
};
use crate::{
    k8s::workload::Workloads,
    model::Result,
    pki::{RotationPhase, RotationScope},
    resource::kubeconfig_record::KubeconfigRecord,
    state::Facts,
};

/// The number of items that one message names.
const MAX_LISTED_COUNT: usize = 50;

/// What depends on the cluster's keys, apart from its nodes.
pub struct KeyUsers {
    pub kubeconfigs: BTreeSet<KubeconfigRecord>,
    /// The `NAMESPACE/NAME` of each Secret that holds a service account token.
    pub token_secrets: BTreeSet<String>,
    pub workloads: Workloads,
}

fn format_list(items: &[String]) -> String {
    let listed = items[..items.len().min(MAX_LISTED_COUNT)].join(", ");
    match items.len().saturating_sub(MAX_LISTED_COUNT) {
        0 => listed,
        omitted_count => format!("{listed} and {omitted_count} more"),
    }
}

/// The phases of the rotation in `facts` that are not yet complete, up to `goal`.
fn list_remaining_phases(facts: &Facts, goal: RotationGoal) -> Vec<RotationPhase> {
    let current_phase = facts.keys.latest_rotation.map(|rotation| rotation.phase);
    let phases = [RotationPhase::Trust, RotationPhase::Switch, RotationPhase::Retire].into_iter();
    phases
        .skip_while(|phase| Some(*phase) != current_phase)
        .filter(|phase| goal != RotationGoal::Pause || *phase != RotationPhase::Retire)
        .collect()
}

impl KeyUsers {
    /// Lists the credentials outside the cluster that the rotation in `facts` invalidates.
    pub fn list_warnings(&self, facts: &Facts) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        if let Some(old_ca) = facts.keys.get_retiring_cluster_ca() {
            let revocations = facts.collect_revocations()?;
            let kubeconfigs: Vec<_> = (self.kubeconfigs.iter())
                .filter(|record| {
                    record.is_issued_by(old_ca) && !revocations.denies(&record.user, &record.groups)
                })
                .map(|record| format!("{} ({})", record.user, record.id))
                .collect();
            let recorded = if kubeconfigs.is_empty() { "none".into() } else { format_list(&kubeconfigs) };
            warnings.push(format!(
                "every kubeconfig of the old CA will stop working, except that kprov replaces its own; recorded: {recorded}"
            ));
        }
        let replaces_tokens = facts
            .keys
            .latest_rotation
            .is_some_and(|rotation| rotation.scope.includes(RotationScope::ServiceAccount));
        if replaces_tokens
            && list_remaining_phases(facts, RotationGoal::Complete).contains(&RotationPhase::Switch)
        {
            let secrets: Vec<_> = self.token_secrets.iter().cloned().collect();
            let secrets = if secrets.is_empty() { "none".into() } else { format_list(&secrets) };
            warnings.push(format!(
                "every service account token that is used outside the cluster will stop working; token Secrets: {secrets}"
            ));
        }
        Ok(warnings)
    }

    /// Lists what the remaining phases wait for and disrupt. Fails if a pod that must restart cannot be evicted.
    pub fn list_disruptions(
        &self,
        facts: &Facts,
        goal: RotationGoal,
        options: DrainOptions,
    ) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for (index, phase) in list_remaining_phases(facts, goal).into_iter().enumerate() {
            match phase {
                _ if index == 0 => {}
                RotationPhase::Switch => lines.push(
                    "switch: restart the same services with the new keys; `--abort` is then refused".into(),
                ),
                _ => lines.push(
                    "retire: once nothing needs the old keys, restart those services without them".into(),
                ),
            }
            if facts.keys.restarts_pods_in(phase) {
                let step = RotationStep::RestartPods(options.into());
                lines.push(format!("{phase}: {}", step.describe().0));
                lines.extend(
                    self.list_pod_effects(options)?.iter().map(|effect| format!("{phase}: {effect}")),
                );
            }
        }
        Ok(lines)
    }

    fn list_pod_effects(&self, options: DrainOptions) -> Result<Vec<String>> {
        let pods = self.workloads.pods.values().flatten();
        let (mut losses, mut job_pods, mut replica_counts) =
            (Vec::new(), Vec::new(), BTreeMap::<_, usize>::new());
        for pod in pods.filter(|pod| pod.holds_cluster_credentials(&self.token_secrets)) {
            if pod.metadata.controller_kind() == Some("Job") {
                job_pods.push(pod.metadata.format_namespaced_name());
            } else {
                losses.extend(check_eviction(
                    pod,
                    &self.workloads.budgets,
                    options,
                    "pods cannot be restarted",
                )?);
                if let Some(controller) = pod.metadata.format_controller() {
                    *replica_counts.entry(controller).or_default() += 1;
                }
            }
        }
        let losses: Vec<_> = losses.iter().map(ToString::to_string).collect();
        let single_replicas =
            replica_counts.into_iter().filter(|(_, count)| *count == 1).map(|(name, _)| name).collect();
        let effects = [
            ("", losses),
            ("interrupt these workloads, which have one replica: ", single_replicas),
            ("wait for these pods of Jobs to finish: ", job_pods),
        ];
        let effects = effects.into_iter().filter(|(_, items)| !items.is_empty());
        Ok(effects.map(|(prefix, items)| format!("{prefix}{}", format_list(&items))).collect())
    }
}
