//! Kubernetes label selectors.

use std::cmp::Ordering;

use serde::Deserialize;
use serde_json::Value;

use super::{metadata::Labels, view::parse_object};
use crate::model::Result;

/// A null or missing selector, which is the default, matches nothing. An empty selector matches everything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(transparent)]
pub struct LabelSelector(Option<SelectorTerms>);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SelectorTerms {
    match_labels: Labels,
    match_expressions: Vec<SelectorRequirement>,
}

/// One element of `matchExpressions` or `matchFields`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct SelectorRequirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl LabelSelector {
    /// Parses the `spec.selector` of `workload`, such as a Deployment or a Job.
    pub fn from_workload(workload: &Value) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Workload {
            spec: WorkloadSpec,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct WorkloadSpec {
            selector: LabelSelector,
        }
        Ok(parse_object::<Workload>(workload.clone())?.spec.selector)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.as_ref().is_some_and(|terms| {
            terms.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
                && terms.match_expressions.iter().all(|requirement| requirement.matches(labels))
        })
    }
}

impl SelectorRequirement {
    pub fn matches(&self, labels: &Labels) -> bool {
        let label_value = labels.get(&self.key);
        let is_listed = label_value.is_some_and(|value| self.values.contains(value));
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => label_value.is_some(),
            "Gt" => self.compare_integers(label_value) == Some(Ordering::Greater),
            "Lt" => self.compare_integers(label_value) == Some(Ordering::Less),
            // `DoesNotExist`.
            _ => label_value.is_none(),
        }
    }

    /// Compares a label with this requirement's value. Returns `None` unless both are integers.
    fn compare_integers(&self, label_value: Option<&String>) -> Option<Ordering> {
        Some(label_value?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn matches_web_pod(selector: Value) -> bool {
        let selector = LabelSelector::from_workload(&json!({ "spec": { "selector": selector } })).unwrap();
        selector.matches(&[("app".into(), "web".into())].into())
    }

    #[test]
    fn null_selector_matches_nothing_and_empty_selector_matches_everything() {
        assert!(!matches_web_pod(Value::Null));
        assert!(!LabelSelector::from_workload(&json!({})).unwrap().matches(&Labels::new()));
        assert!(matches_web_pod(json!({})));
        assert!(matches_web_pod(json!({ "matchLabels": null, "matchExpressions": null })));
    }

    #[test]
    fn gt_and_lt_compare_integers() {
        let labels = Labels::from([("rack".into(), "10".into()), ("zone".into(), "a".into())]);
        for (key, operator, expected) in
            [("rack", "Gt", true), ("rack", "Lt", false), ("zone", "Gt", false), ("row", "Lt", false)]
        {
            let requirement =
                SelectorRequirement { key: key.into(), operator: operator.into(), values: vec!["9".into()] };
            assert_eq!(requirement.matches(&labels), expected, "{key} {operator} 9");
        }
    }

    #[test]
    fn selector_requires_all_labels_and_expressions() {
        assert!(matches_web_pod(json!({ "matchLabels": { "app": "web" } })));
        assert!(!matches_web_pod(json!({ "matchLabels": { "app": "web", "tier": "" } })));
        for (key, operator, values, expected) in [
            ("app", "In", json!(["db", "web"]), true),
            ("app", "In", json!(["db"]), false),
            ("tier", "In", json!([""]), false),
            ("app", "NotIn", json!(["web"]), false),
            ("tier", "NotIn", json!(["web"]), true),
            ("app", "Exists", Value::Null, true),
            ("tier", "Exists", Value::Null, false),
            ("app", "DoesNotExist", Value::Null, false),
            ("tier", "DoesNotExist", Value::Null, true),
        ] {
            let expression = json!({ "key": key, "operator": operator, "values": values });
            let selector = json!({ "matchLabels": { "app": "web" }, "matchExpressions": [expression] });
            assert_eq!(matches_web_pod(selector), expected, "{expression}");
        }
    }
}
