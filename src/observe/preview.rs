//! Asks the API server and Helm what an apply would do, without changing anything.

use std::collections::BTreeSet;

use futures::{StreamExt, future::try_join_all, stream};
use serde_json::Value;

use super::objects::{MAX_CONCURRENCY, get_live_objects};
use crate::{
    client::{
        apply::WriteMode,
        helm::{self, ReleaseOperation, Renderer},
        kubernetes::KubeClient,
    },
    k8s::{
        kind::{KindId, Scope, Scopes},
        object::ObjectId,
        rejection::{ApplyEnvironment, Rejection, RejectionCause, RejectionFilter},
        set::{DryRunResults, ObjectSet},
        set_diff::SetDiff,
        update::Update,
    },
    model::{Error, Result},
    resource::{
        chart::{Chart, RenderedChart},
        live_addon::LiveAddon,
    },
};

/// Exists in every cluster. An object whose own namespace does not exist yet is validated in this one.
const SUBSTITUTE_NAMESPACE: &str = "kube-node-lease";
/// The number of further rejections that an error lists after the first.
const MAX_LISTED_REJECTIONS: usize = 10;

pub async fn dry_run_updates(kube: &KubeClient, updates: impl IntoIterator<Item = &Update>) -> DryRunResults {
    stream::iter(updates)
        .map(async |update| (update.id(), kube.update_object(update, WriteMode::DryRun).await))
        .buffered(MAX_CONCURRENCY)
        .collect()
        .await
}

/// Compares the resolved `set` with its `live` objects, and verifies each update with a dry run.
pub async fn diff_with_server(kube: &KubeClient, set: &ObjectSet, live: &[Value]) -> SetDiff {
    let diff = set.diff(live, &DryRunResults::new());
    if diff.update.is_empty() { diff } else { set.diff(live, &dry_run_updates(kube, &diff.update).await) }
}

/// Returns the scope of each of `kinds`. A kind that the server does not have counts as namespaced.
pub async fn read_scopes(kube: &KubeClient, kinds: impl IntoIterator<Item = &KindId>) -> Result<Scopes> {
    let scopes = kinds.into_iter().map(async |kind| {
        let scope = kube.find_scope(&ObjectId::new(&kind.0, &kind.1, None, "")).await?;
        Ok::<_, Error>((kind.clone(), scope.unwrap_or(Scope::Namespaced)))
    });
    Ok(try_join_all(scopes).await?.into_iter().collect())
}

/// Renders `chart` for its `live` add-on, and reads the chart's CRDs.
pub async fn render_chart(
    kube: &KubeClient,
    renderer: Renderer<'_>,
    chart: &Chart,
    live: &LiveAddon,
) -> Result<RenderedChart> {
    let has_deployed_revision = live.revisions.iter().any(|revision| revision.status == "deployed");
    let operation = if has_deployed_revision { ReleaseOperation::Upgrade } else { ReleaseOperation::Install };
    let rendered = helm::render_chart(renderer, chart, operation).await?;
    Ok(RenderedChart { live_crds: get_live_objects(kube, &rendered.crds).await?, ..rendered })
}

/// Fails if the server or kprov's admission policy will reject part of `diff`. The error is transient if only a
/// kind or a namespace is missing. Returns the objects to create that are known not to exist. Without `kube`,
/// only the policy is checked.
pub async fn validate_diff(
    kube: Option<&KubeClient>,
    set: &ObjectSet,
    diff: &SetDiff,
    environment: &ApplyEnvironment,
) -> Result<BTreeSet<ObjectId>> {
    let changing_objects: Vec<_> = diff.list_manifests().into_iter().chain(&set.hooks).collect();
    let filter = RejectionFilter::new(environment, &changing_objects);
    let (mut absent_ids, mut rejections) = (BTreeSet::new(), Vec::new());
    let new_objects = || diff.create.iter().chain(&set.hooks);
    rejections
        .extend(new_objects().filter_map(|manifest| Some((manifest, environment.check_policy(manifest)?))));
    let mut dry_runs =
        stream::iter(kube.into_iter().flat_map(|kube| new_objects().map(move |manifest| (kube, manifest))))
            .map(async |(kube, manifest)| (manifest, dry_run_creation(kube, set, manifest).await))
            .buffered(MAX_CONCURRENCY);
    while let Some((manifest, result)) = dry_runs.next().await {
        match result {
            Ok(Existence::Absent) => drop(absent_ids.insert(ObjectId::from_object(manifest))),
            Err(rejection) if filter.is_final(manifest, rejection.cause) => {
                rejections.push((manifest, rejection))
            }
            _ => {}
        }
    }
    for update in &diff.update {
        let rejection = update.dry_run_result.as_ref().and_then(|result| result.as_ref().err());
        let rejection = rejection.filter(|rejection| filter.is_final(&update.manifest, rejection.cause));
        rejections.extend(rejection.map(|rejection| (&update.manifest, rejection.clone())));
    }

    let is_transient = rejections.iter().all(|(_, rejection)| {
        matches!(rejection.cause, RejectionCause::UnknownKind | RejectionCause::MissingNamespace)
    });
    let mut errors =
        rejections.into_iter().map(|(manifest, rejection)| set.add_origin(manifest, rejection.error));
    let Some(first) = errors.next() else { return Ok(absent_ids) };
    let mut lines: Vec<_> =
        Some(first.detail.clone()).into_iter().filter(|detail| !detail.is_empty()).collect();
    lines.extend(errors.by_ref().take(MAX_LISTED_REJECTIONS).map(|error| error.to_string()));
    lines.extend((errors.len() > 0).then(|| format!("and {} more", errors.len())));
    Err(Error { is_transient, detail: lines.join("\n"), ..first })
}

enum Existence {
    Absent,
    /// The object exists, and may be overwritten.
    Present,
}

async fn dry_run_creation(
    kube: &KubeClient,
    set: &ObjectSet,
    manifest: &Value,
) -> Result<Existence, Rejection> {
    let result = kube.create_new_object(manifest, set.field_manager, WriteMode::DryRun).await;
    match &result {
        // Only a stored object has a version.
        Ok(object) if object["metadata"]["resourceVersion"].is_null() => return Ok(Existence::Absent),
        Err(Rejection { cause: RejectionCause::MissingNamespace, .. }) => {
            let mut substitute = manifest.clone();
            substitute["metadata"]["namespace"] = SUBSTITUTE_NAMESPACE.into();
            if let Err(Rejection {
                cause: cause @ (RejectionCause::Invalid | RejectionCause::DuplicateListItem),
                mut error,
            }) = kube.create_new_object(&substitute, set.field_manager, WriteMode::DryRun).await
            {
                let namespace = manifest["metadata"]["namespace"].as_str().unwrap_or_default();
                for text in [&mut error.reason, &mut error.detail] {
                    *text = text.replace(SUBSTITUTE_NAMESPACE, namespace);
                }
                return Err(Rejection { cause, error });
            }
        }
        _ => {
            if let Some(live) = kube.get(&ObjectId::from_object(manifest)).await? {
                let to_rejection = |error| Rejection { cause: RejectionCause::ForeignObject, error };
                return set
                    .check_ownership(manifest, &live)
                    .map(|()| Existence::Present)
                    .map_err(to_rejection);
            }
        }
    }
    result.map(|_| Existence::Absent)
}
