//! The recorded and live state of add-ons.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{helm_release::HelmRevision, record};
use crate::{
    k8s::{
        object::{OWNER_LABEL, ObjectId, find_true_condition, get_array_items},
        pod::PodView,
        selector::LabelSelector,
        set::{self, ObjectSet},
        set_diff::SetDiff,
        update::FieldManager,
        view::ObjectView,
        workload::{RequiredReplicas, check_rollout},
    },
    model::{AddonName, Digest, Error, Result},
};

const RECORD_PREFIX: &str = "kprov-addon-";

/// The value of the ownership label on an add-on's objects.
pub fn get_set_name(name: &AddonName) -> String {
    format!("addon.{name}")
}

/// An add-on's record, stored in a ConfigMap. It is written before the add-on's objects, so that those of a
/// partial install can be found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AddonRecord {
    /// The API version and kind of every object that may have the add-on's ownership label.
    pub kinds: BTreeSet<(String, String)>,
    /// The number of objects in the manifests, excluding Jobs that are deleted automatically.
    #[serde(rename = "objects")]
    pub object_count: usize,
    /// The digests of the automatically deleted Jobs that have been applied.
    #[serde(default, rename = "ran")]
    pub applied_job_digests: BTreeSet<String>,
    /// The namespace of the Helm release, if the add-on is a chart.
    pub namespace: Option<String>,
    /// The digest of the chart and values that were last installed.
    pub digest: Option<Digest>,
    /// The JSON pointers of the secrets in the release's values.
    #[serde(default, rename = "secrets", skip_serializing_if = "BTreeSet::is_empty")]
    pub secret_pointers: BTreeSet<String>,
}

impl AddonRecord {
    pub fn get_object_id(name: &AddonName) -> ObjectId {
        ObjectId::new("v1", "ConfigMap", Some("kube-system"), &format!("{RECORD_PREFIX}{name}"))
    }

    pub fn to_object(&self, name: &AddonName) -> Result<Value> {
        let metadata = json!({ "name": Self::get_object_id(name).name, "namespace": "kube-system", "labels": { OWNER_LABEL: "addons" } });
        Ok(
            json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": { "record": record::encode(self)? } }),
        )
    }

    /// Parses a record ConfigMap. Returns `None` if `object` is not an add-on's record.
    pub fn from_object(object: &Value) -> Option<Result<(AddonName, Self)>> {
        let id =
            (object["metadata"]["labels"][OWNER_LABEL] == "addons").then(|| ObjectId::from_object(object))?;
        let name = id.name.strip_prefix(RECORD_PREFIX)?.parse().ok()?;
        Some(record::decode(&id.to_string(), object["data"]["record"].as_str()?).map(|record| (name, record)))
    }
}

/// An installed add-on, as read from the API.
#[derive(Clone, Debug, Default)]
pub struct LiveAddon {
    pub record: AddonRecord,
    pub objects: Vec<Value>,
    /// The revisions of a chart's release, from the last deployed one to the newest.
    pub revisions: Vec<HelmRevision>,
    /// The pods in the namespaces of the unhealthy `objects`.
    pub pods: Vec<PodView>,
    /// Errors from listing the add-on's objects, for example when a conversion webhook is down.
    pub read_errors: Vec<Error>,
}

impl LiveAddon {
    pub fn has_all_objects(&self) -> bool {
        set::count_persistent_objects(&self.objects) >= self.count_expected_objects()
    }

    fn count_expected_objects(&self) -> usize {
        // A chart may render one object twice.
        self.revisions.last().map_or(self.record.object_count, |release| {
            set::count_persistent_objects(set::index_by_key(&release.objects).into_values())
        })
    }

    /// Lists the add-on's health problems, one line each.
    pub fn list_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if !self.has_all_objects() {
            problems.push(format!(
                "only {} of its {} objects exist",
                set::count_persistent_objects(&self.objects),
                self.count_expected_objects()
            ));
        }
        problems.extend(self.read_errors.iter().map(ToString::to_string));
        let status = self.revisions.last().map_or("missing", |release| &release.status);
        if self.record.namespace.is_some() && status != "deployed" {
            problems.push(format!("its Helm release is {status}"));
        }
        problems.extend(self.list_object_problems());
        problems
    }

    /// Describes each unhealthy object, with the state of its pods.
    pub fn list_object_problems(&self) -> impl Iterator<Item = String> {
        self.objects.iter().filter_map(|object| {
            let problem = find_problem(object)?;
            let pod_problem = self.find_pod_problem(object).map(|pod_problem| format!("; {pod_problem}"));
            Some(format!("{}: {problem}{}", ObjectId::from_object(object), pod_problem.unwrap_or_default()))
        })
    }

    /// Describes the first pod that `object` selects and that is not ready.
    fn find_pod_problem(&self, object: &Value) -> Option<String> {
        if object["kind"] == "Service" {
            return None;
        }
        let selector = match LabelSelector::from_workload(object) {
            Ok(selector) => selector,
            Err(error) => return Some(error.reason),
        };
        let namespace = object["metadata"]["namespace"].as_str();
        self.pods
            .iter()
            .filter(|pod| {
                pod.metadata.namespace.as_deref() == namespace && selector.matches(&pod.metadata.labels)
            })
            .find(|pod| !pod.is_ready())
            .map(PodView::describe_unready_state)
    }

    /// Whether one of the add-on's Jobs has failed, so that waiting cannot make the add-on healthy.
    pub fn has_failed(&self) -> bool {
        self.objects
            .iter()
            .any(|object| object["kind"] == "Job" && find_true_condition(object, "Failed").is_some())
    }

    /// The objects that the removal of add-on `name` would delete, or retain because they hold data.
    pub fn diff_removal(&self, name: &AddonName, confirmed_deletions: &BTreeSet<String>) -> SetDiff {
        let empty_set = ObjectSet {
            name: get_set_name(name),
            confirmed_deletions: confirmed_deletions.clone(),
            field_manager: if self.record.namespace.is_some() {
                FieldManager::Helm
            } else {
                FieldManager::Kprov
            },
            ..ObjectSet::default()
        };
        empty_set.diff(&self.objects, &Default::default())
    }
}

/// The reason why `object` is not healthy, if any. Kinds without a known status count as healthy.
pub fn find_problem(object: &Value) -> Option<String> {
    let get_message = |condition: &Value| condition["message"].as_str().unwrap_or_default().to_owned();
    match object["kind"].as_str()? {
        "Deployment" | "DaemonSet" | "StatefulSet" => find_true_condition(object, "ReplicaFailure")
            .map(get_message)
            .or(check_rollout(object, RequiredReplicas::All).err()),
        "Job" if find_true_condition(object, "Complete").is_some() || object["spec"]["suspend"] == true => {
            None
        }
        "Job" => {
            Some(find_true_condition(object, "Failed").map_or("the Job has not finished".into(), get_message))
        }
        "Pod" => match PodView::parse(object.clone()) {
            Ok(pod) => (!pod.has_succeeded() && !pod.is_ready()).then(|| pod.describe_unready_state()),
            Err(error) => Some(error.reason),
        },
        "Service" => (object["spec"]["type"] == "LoadBalancer"
            && get_array_items(&object["status"]["loadBalancer"]["ingress"]).is_empty())
        .then(|| "no load balancer has given it an address".into()),
        "CustomResourceDefinition" => {
            find_true_condition(object, "Established").is_none().then(|| "the CRD is not established".into())
        }
        _ => None,
    }
}
