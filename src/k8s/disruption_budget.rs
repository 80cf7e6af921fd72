//! The fields of a PodDisruptionBudget that affect a drain.

use serde::Deserialize;

use super::{metadata::ObjectMeta, pod::PodView, selector::LabelSelector, view::ObjectView};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DisruptionBudgetView {
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    selector: LabelSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    expected_pods: i64,
    desired_healthy: i64,
}

impl ObjectView for DisruptionBudgetView {
    const API_VERSION: &str = "policy/v1";
    const KIND: &str = "PodDisruptionBudget";
}

impl DisruptionBudgetView {
    /// Whether this budget selects `pod` and allows no eviction even when all its pods are healthy.
    pub fn forbids_eviction(&self, pod: &PodView) -> bool {
        self.metadata.namespace == pod.metadata.namespace
            && self.status.expected_pods > 0
            && self.status.desired_healthy >= self.status.expected_pods
            && self.spec.selector.matches(&pod.metadata.labels)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn budget_forbids_eviction_only_of_selected_pods_without_a_spare_replica() {
        let pod = PodView::parse(json!({ "metadata": { "namespace": "shop" } })).unwrap();
        for (namespace, selector, desired_healthy, expected) in [
            ("shop", json!({}), 2, true),
            ("shop", json!({}), 1, false),
            ("shop", Value::Null, 2, false),
            ("other", json!({}), 2, false),
        ] {
            let object = json!({
                "metadata": { "namespace": namespace },
                "spec": { "selector": selector },
                "status": { "expectedPods": 2, "desiredHealthy": desired_healthy },
            });
            let budget = DisruptionBudgetView::parse(object.clone()).unwrap();
            assert_eq!(budget.forbids_eviction(&pod), expected, "{object}");
        }
    }
}
