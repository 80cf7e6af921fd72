//! Sets of Kubernetes objects that kprov fully owns, and their diff against the live objects.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use super::{
    controller_fields::list_autoscaled_keys,
    kind::{
        KindId, Scopes, apply_scope, find_scope, holds_data, is_replaceable, is_ttl_job, list_defined_kinds,
        list_live_scopes,
    },
    object::{DIGEST_ANNOTATION, OWNER_LABEL, ObjectId, get_array_items},
    rejection::{DryRunResult, Rejection, RejectionCause},
    set_diff::SetDiff,
    update::{FieldManager, Update, is_crd_unchanged},
};
use crate::model::{Digest, Error, Result};

/// The annotation by which Helm recognises the objects of a release.
pub const RELEASE_NAME_ANNOTATION: &str = "meta.helm.sh/release-name";

/// Marks an object that kprov creates in a new cluster, and afterwards leaves to the operator.
const INITIAL_ONLY_ANNOTATION: &str = "kprov/initial-only";

/// The API version and kind of every object that any version's built-in sets contain.
/// An add-on's kinds are in its record.
pub const OWNED_KINDS: &[(&str, &str)] = &[
    ("v1", "ServiceAccount"),
    ("v1", "ConfigMap"),
    ("v1", "Endpoints"),
    ("v1", "Secret"),
    ("v1", "Service"),
    ("apps/v1", "Deployment"),
    ("apps/v1", "DaemonSet"),
    ("rbac.authorization.k8s.io/v1", "ClusterRole"),
    ("rbac.authorization.k8s.io/v1", "ClusterRoleBinding"),
    ("networking.k8s.io/v1", "IngressClass"),
    ("policy/v1", "PodDisruptionBudget"),
    ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy"),
    ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding"),
];

/// Desired objects that are applied and pruned together. Unless Helm manages them, their [`OWNER_LABEL`] is `name`.
#[derive(Clone, Debug, Default)]
pub struct ObjectSet {
    pub name: String,
    pub objects: Arc<Vec<Value>>,
    /// The file and line of each object that has one.
    pub origins: Arc<BTreeMap<ObjectId, String>>,
    /// The keys of the desired objects of all sets, so that an object that moved to another set is not deleted.
    pub retained_keys: Arc<BTreeSet<ObjectId>>,
    /// The `--delete` arguments: objects that the user allows kprov to delete although they hold data.
    pub confirmed_deletions: BTreeSet<String>,
    /// The digests of Jobs that have run, and may since have deleted themselves.
    pub applied_job_digests: BTreeSet<String>,
    pub field_manager: FieldManager,
    /// The manifests that a Helm release stores for each object's key, oldest first.
    pub previous_manifests: Arc<BTreeMap<ObjectId, Vec<Value>>>,
    /// A chart's hooks. They are validated with the objects, but only Helm applies them.
    pub hooks: Vec<Value>,
    /// The custom kinds whose scope is not known yet.
    pub unscoped_kinds: BTreeSet<KindId>,
    /// The keys of the workloads whose replica count an autoscaler sets.
    pub autoscaled_keys: BTreeSet<ObjectId>,
    /// Whether the cluster's first deploy has ended, so that objects with [`INITIAL_ONLY_ANNOTATION`] are skipped.
    pub skips_initial_objects: bool,
    /// Whether kubeadm created the cluster, and with it the objects with [`INITIAL_ONLY_ANNOTATION`].
    pub is_adopted: bool,
}

/// The result of each update's dry run, by the id of the live object.
pub type DryRunResults = BTreeMap<ObjectId, DryRunResult>;

impl ObjectSet {
    /// Labels `objects` with the set's `name`, and annotates each with the digest of its manifest.
    pub fn new(name: &str, mut objects: Vec<Value>) -> Self {
        for object in &mut objects {
            // The digest reveals the changes to a manifest that a comparison with the live object cannot.
            object["metadata"]["annotations"][DIGEST_ANNOTATION] =
                Digest::compute(object.to_string()).to_short_hex().into();
            object["metadata"]["labels"][OWNER_LABEL] = name.into();
        }
        Self { name: name.into(), objects: objects.into(), ..Self::default() }
    }

    pub fn list_kinds(&self) -> BTreeSet<KindId> {
        self.objects.iter().map(|object| ObjectId::from_object(object).to_kind_id()).collect()
    }

    /// Adapts this set to a cluster, before a diff with its `live` objects: removes the namespace of cluster-scoped
    /// objects, and finds the workloads that will be autoscaled. `autoscalers` are all HorizontalPodAutoscalers.
    pub fn resolve(mut self, live: &[Value], mut scopes: Scopes, autoscalers: &[Value]) -> Self {
        scopes.extend(list_live_scopes(live).chain(list_defined_kinds(self.objects.iter())));
        let objects = Arc::make_mut(&mut self.objects).iter_mut().chain(&mut self.hooks);
        objects.for_each(|object| apply_scope(object, &scopes));
        let mut previous_manifests: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for mut manifest in Arc::unwrap_or_clone(self.previous_manifests).into_values().flatten() {
            apply_scope(&mut manifest, &scopes);
            previous_manifests.entry(ObjectId::from_object(&manifest).to_key()).or_default().push(manifest);
        }
        self.previous_manifests = previous_manifests.into();
        let ids = self.objects.iter().map(ObjectId::from_object);
        self.unscoped_kinds =
            ids.filter(|id| find_scope(id, &scopes).is_none()).map(|id| id.to_kind_id()).collect();

        // The set's own autoscalers are about to be replaced by those of its manifests.
        let own_objects = index_by_key(live.iter().filter(|object| self.owns(object)));
        let is_foreign =
            |autoscaler: &&Value| !own_objects.contains_key(&ObjectId::from_object(autoscaler).to_key());
        self.autoscaled_keys =
            list_autoscaled_keys(autoscalers.iter().filter(is_foreign).chain(self.objects.iter()));
        self
    }

    /// Prefixes `error` with the file and line of `manifest`, if it has one.
    pub fn add_origin(&self, manifest: &Value, error: Error) -> Error {
        let id = ObjectId::from_object(manifest);
        let is_unscoped_id = |other: &ObjectId| {
            (&other.api_version, &other.kind, &other.name) == (&id.api_version, &id.kind, &id.name)
        };
        let origin = self
            .origins
            .get(&id)
            .or_else(|| Some(self.origins.iter().find(|(other, _)| is_unscoped_id(other))?.1));
        match origin {
            Some(origin) => Error { reason: format!("{origin}: {}", error.reason), ..error },
            None => error,
        }
    }

    /// Fails unless the `live` object, which this set was expected to create from `manifest`, may be overwritten.
    pub fn check_ownership(&self, manifest: &Value, live: &Value) -> Result<()> {
        let id = ObjectId::from_object(live);
        let release_name = &manifest["metadata"]["annotations"][RELEASE_NAME_ANNOTATION];
        match self.field_manager {
            FieldManager::Kprov if live["metadata"]["labels"][OWNER_LABEL].is_null() => Err(Error::new(
                format!("{id} exists, and kprov did not create it"),
                format!(
                    "remove it from the manifests, or let kprov manage it by adding the label `{OWNER_LABEL}={}`",
                    self.name
                ),
            )),
            FieldManager::Helm
                if release_name.is_string()
                    && live["metadata"]["annotations"][RELEASE_NAME_ANNOTATION] != *release_name =>
            {
                Err(Error::new(
                    format!("{id} exists, and does not belong to the release {}", self.name),
                    "delete it, or give it the label and annotations by which Helm adopts an object",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Whether `live_object`, which was read for this set, belongs to it.
    fn owns(&self, live_object: &Value) -> bool {
        self.field_manager == FieldManager::Helm
            || live_object["metadata"]["labels"][OWNER_LABEL] == self.name
    }

    /// Compares one of this set's manifests with its `live` object.
    pub fn compare(&self, manifest: &Value, live: &Value) -> Update {
        let key = ObjectId::from_object(live).to_key();
        let previous_manifests: Vec<_> = self.previous_manifests.get(&key).into_iter().flatten().collect();
        Update::new(
            manifest,
            live,
            self.field_manager,
            &previous_manifests,
            self.autoscaled_keys.contains(&key),
        )
    }

    /// The digests of the Jobs that are deleted automatically once they finish.
    pub fn list_ttl_job_digests(&self) -> BTreeSet<String> {
        self.objects
            .iter()
            .filter(|object| is_ttl_job(object))
            .map(|job| get_digest_annotation(job).into())
            .collect()
    }

    /// Compares this set with its `live` objects. `dry_run_results` resolves apparent mismatches.
    pub fn diff(&self, live: &[Value], dry_run_results: &DryRunResults) -> SetDiff {
        let mut owned = index_by_key(live.iter().filter(|object| self.owns(object)));
        let mut diff = SetDiff::default();
        let skips_initial_objects = self.is_adopted || self.skips_initial_objects && !owned.is_empty();
        for manifest in self.objects.iter() {
            let live_object = take_matching(&mut owned, &ObjectId::from_object(manifest));
            if skips_initial_objects && manifest["metadata"]["annotations"][INITIAL_ONLY_ANNOTATION] == "true"
            {
                continue;
            }
            let Some(live_object) = live_object else {
                if !self.applied_job_digests.contains(get_digest_annotation(manifest)) {
                    diff.create.push(manifest.clone());
                }
                continue;
            };
            if self.previous_manifests.is_empty()
                && is_crd_unchanged(manifest, live_object, self.field_manager)
            {
                continue;
            }
            let mut update = self.compare(manifest, live_object);
            update.dry_run_result = dry_run_results.get(&update.id()).cloned();
            match update.dry_run_result {
                _ if update.is_unchanged() => {}
                Some(Err(Rejection { cause: RejectionCause::ImmutableField, .. }))
                    if is_replaceable(live_object) =>
                {
                    diff.recreate.push(update)
                }
                _ => diff.update.push(update),
            }
        }
        // Controllers and users may copy the owner label, so delete only objects that kprov applied.
        let is_applied = |object: &Value| {
            self.field_manager == FieldManager::Helm
                || get_array_items(&object["metadata"]["managedFields"])
                    .iter()
                    .any(|entry| entry["manager"] == self.field_manager.as_str())
        };
        for (key, object) in owned {
            if !is_applied(object)
                || self.retained_keys.contains(&key)
                || !object["metadata"]["deletionTimestamp"].is_null()
            {
                continue;
            }
            let id = ObjectId::from_object(object);
            if holds_data(object) && !self.confirmed_deletions.contains(&id.to_cli_name()) {
                diff.retained.push(id);
            } else {
                diff.delete.push(id);
            }
        }
        diff
    }
}

fn get_digest_annotation(object: &Value) -> &str {
    object["metadata"]["annotations"][DIGEST_ANNOTATION].as_str().unwrap_or_default()
}

/// The number of `objects`, excluding Jobs that are deleted automatically.
pub fn count_persistent_objects<'a>(objects: impl IntoIterator<Item = &'a Value>) -> usize {
    objects.into_iter().filter(|object| !is_ttl_job(object)).count()
}

/// Indexes `objects` by [`ObjectId::to_key`].
pub fn index_by_key<'a>(objects: impl IntoIterator<Item = &'a Value>) -> BTreeMap<ObjectId, &'a Value> {
    objects.into_iter().map(|object| (ObjectId::from_object(object).to_key(), object)).collect()
}

/// Removes and returns the entry for `desired`. Also matches a cluster-scoped entry: a desired object always has
/// a namespace, because only the API server knows whether its kind is namespaced.
pub fn take_matching<'a>(
    objects: &mut BTreeMap<ObjectId, &'a Value>,
    desired: &ObjectId,
) -> Option<&'a Value> {
    objects
        .remove(&desired.to_key())
        .or_else(|| objects.remove(&ObjectId { namespace: None, ..desired.to_key() }))
}
