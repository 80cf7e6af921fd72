//! A Helm chart with its values, and the object set that it renders.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use serde_json::Value;

use super::{live_addon::LiveAddon, part::Blob};
use crate::{
    k8s::{
        kind::{Scopes, is_ttl_job},
        manifest,
        object::{OWNER_LABEL, ObjectId},
        set::{ObjectSet, RELEASE_NAME_ANNOTATION, index_by_key, take_matching},
        update::FieldManager,
    },
    model::{AddonName, Digest, Error, Redactor, Result, Secret},
};

/// Precedes the path of each file in the output of `helm template`.
const SOURCE_MARKER: &str = "\n---\n# Source: ";

#[derive(Clone, Debug)]
pub struct Chart {
    pub release: AddonName,
    pub namespace: String,
    pub archive: Blob,
    /// The merged `values` and `secret_values`, as JSON.
    pub values: Blob,
    /// The digest of `values` with a placeholder for each secret, so that no secret can be guessed from it.
    pub public_values_digest: Digest,
    /// The `secret_values`, by JSON pointer. An error says why one cannot be read.
    pub secrets: BTreeMap<String, Result<Secret>>,
    /// See [`ObjectSet::confirmed_deletions`].
    pub confirmed_deletions: BTreeSet<String>,
}

/// The output of `helm template`.
#[derive(Clone, Debug, Default)]
pub struct RenderedChart {
    /// The objects in the `crds` directories. They are not part of the release.
    pub crds: Vec<Value>,
    pub objects: Vec<Value>,
    /// The hooks that an install or an upgrade runs.
    pub hooks: Vec<Value>,
    /// Those of `crds` that exist.
    pub live_crds: Vec<Value>,
}

impl RenderedChart {
    /// `hook_suffix` is `-install` or `-upgrade`.
    pub fn parse(chart: &Chart, output: &str, hook_suffix: &str) -> Result<Self> {
        let mut rendered = Self::default();
        for section in format!("\n{output}").split(SOURCE_MARKER) {
            let (path, text) = section.split_once('\n').unwrap_or((section, ""));
            for (object, _) in manifest::parse_objects(path, text.as_bytes(), &chart.namespace)? {
                match object["metadata"]["annotations"]["helm.sh/hook"].as_str() {
                    _ if is_in_crd_directory(path) => rendered.crds.push(object),
                    None => rendered.objects.push(object),
                    Some(events) if events.contains(hook_suffix) => rendered.hooks.push(object),
                    Some(_) => {}
                }
            }
        }
        Ok(rendered)
    }
}

/// Whether `path`, which starts with the chart's name, is in the `crds` directory of the chart or of a subchart.
fn is_in_crd_directory(path: &str) -> bool {
    path.split('/').skip(1).step_by(2).find(|directory| *directory != "charts") == Some("crds")
}

impl Chart {
    /// The digest of the chart and its public values, which the add-on's record stores.
    pub fn digest(&self) -> Digest {
        Digest::compute(format!("{} {}", self.archive.digest, self.public_values_digest))
    }

    /// Fails if one of the `secret_values` cannot be read.
    pub fn check_secrets(&self) -> Result<(), Error> {
        self.secrets.values().try_for_each(|secret| secret.clone().map(drop))
    }

    /// Whether the `live` release is deployed from this chart and these values, and all its objects exist.
    pub fn is_installed(&self, live: &LiveAddon) -> bool {
        let Some(release) = live.revisions.last() else { return false };
        let has_secret = |(pointer, secret): (&String, &Result<Secret>)| {
            release.values.pointer(pointer).and_then(Value::as_str)
                == secret.as_ref().ok().map(Secret::expose)
        };
        live.record.digest == Some(self.digest())
            && release.status == "deployed"
            && live.has_all_objects()
            && self.secrets.iter().all(has_secret)
    }

    /// Returns a redactor that knows the credentials in these values and in those of the `live` release.
    pub fn create_redactor(&self, live: &LiveAddon) -> Redactor {
        let mut redactor = Redactor::default();
        let new_values = serde_json::from_slice(&self.values.bytes).unwrap_or_default();
        for values in live.revisions.iter().map(|revision| &revision.values).chain([&new_values]) {
            redactor.add_credentials_of(values);
            let pointers = self.secrets.keys().chain(&live.record.secret_pointers);
            pointers
                .filter_map(|pointer| values.pointer(pointer)?.as_str())
                .for_each(|secret| redactor.add_secret(secret));
        }
        redactor
    }

    /// Returns the resolved set of the `rendered` chart or, without one, of the `live` release. Also returns the
    /// live objects to compare it with. See [`ObjectSet::resolve`] for the other arguments.
    pub fn to_object_set<'a>(
        &self,
        live: &'a LiveAddon,
        rendered: Option<&RenderedChart>,
        scopes: Scopes,
        autoscalers: &[Value],
    ) -> (ObjectSet, Cow<'a, [Value]>) {
        let mut live_objects = Cow::from(&live.objects);
        let objects: Vec<_> = match rendered {
            Some(rendered) => {
                // A CRD that a manifest add-on declares is left to that add-on.
                let (foreign_crds, live_crds): (Vec<_>, Vec<_>) = rendered
                    .live_crds
                    .iter()
                    .partition(|crd| crd["metadata"]["labels"][OWNER_LABEL].is_string());
                live_objects.to_mut().extend(live_crds.into_iter().cloned());
                let mut foreign_crds = index_by_key(foreign_crds);
                let crds = index_by_key(&rendered.crds)
                    .into_values()
                    .filter(|crd| take_matching(&mut foreign_crds, &ObjectId::from_object(crd)).is_none());
                let objects = index_by_key(&rendered.objects).into_values();
                crds.cloned().chain(objects.map(|object| self.add_release_metadata(object))).collect()
            }
            None => {
                let stored_objects = live.revisions.last().into_iter().flat_map(|release| &release.objects);
                let objects = index_by_key(stored_objects.filter(|object| !is_ttl_job(object))).into_values();
                objects.map(|object| self.add_release_metadata(object)).collect()
            }
        };
        let mut previous_manifests: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let previous_revisions = if rendered.is_some() { &live.revisions[..] } else { &[] };
        for object in previous_revisions.iter().flat_map(|revision| &revision.objects) {
            let key = ObjectId::from_object(object).to_key();
            previous_manifests.entry(key).or_default().push(self.add_release_metadata(object));
        }
        // Without an upgrade, nothing is pruned.
        let retained_keys = live.objects.iter().filter(|_| rendered.is_none());
        let set = ObjectSet {
            name: self.release.to_string(),
            objects: objects.into(),
            retained_keys: index_by_key(retained_keys).into_keys().collect::<BTreeSet<_>>().into(),
            confirmed_deletions: self.confirmed_deletions.clone(),
            field_manager: FieldManager::Helm,
            previous_manifests: previous_manifests.into(),
            hooks: rendered.map(|rendered| rendered.hooks.clone()).unwrap_or_default(),
            ..ObjectSet::default()
        };
        (set.resolve(&live_objects, scopes, autoscalers), live_objects)
    }

    /// Returns `object` with the label and annotations that Helm adds when it applies.
    fn add_release_metadata(&self, object: &Value) -> Value {
        let mut object = object.clone();
        let metadata = &mut object["metadata"];
        metadata["labels"]["app.kubernetes.io/managed-by"] = "Helm".into();
        metadata["annotations"][RELEASE_NAME_ANNOTATION] = self.release.as_str().into();
        metadata["annotations"]["meta.helm.sh/release-namespace"] = self.namespace.as_str().into();
        object
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_top_level_crd_directories_hold_crds() {
        for path in ["a/crds/b.yaml", "a/charts/crds/crds/b.yaml", "a/charts/b/charts/c/crds/d/e.yaml"] {
            assert!(super::is_in_crd_directory(path), "{path}");
        }
        for path in ["a/templates/crds/b.yaml", "a/charts/crds/templates/b.yaml", "crds/templates/b.yaml"] {
            assert!(!super::is_in_crd_directory(path), "{path}");
        }
    }
}
