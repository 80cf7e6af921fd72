//! Reads the live state of Kubernetes objects, add-ons and Helm releases.

use std::collections::{BTreeMap, BTreeSet};

use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use serde_json::Value;

use crate::{
    client::kubernetes::KubeClient,
    k8s::{
        object::{OWNER_LABEL, ObjectId},
        pod::PodView,
        set::{OWNED_KINDS, index_by_key},
        view::ObjectView,
    },
    model::{AddonName, Result},
    resource::{
        helm_release::{HelmRelease, HelmRevision},
        live_addon::{AddonRecord, LiveAddon, find_problem, get_set_name},
    },
};

/// The maximum number of concurrent API requests per task.
pub const MAX_CONCURRENCY: usize = 24;

/// Lists the built-in objects and records that match the label `selector`. Those with a namespace are in
/// `kube-system`.
pub async fn list_builtin_objects(kube: &KubeClient, selector: &str) -> Result<Vec<Value>> {
    let lists = OWNED_KINDS.iter().map(async |(api_version, kind)| {
        kube.list(&ObjectId::new(api_version, kind, Some("kube-system"), ""), &[("labelSelector", selector)])
            .await
    });
    Ok(try_join_all(lists).await?.into_iter().flatten().collect())
}

pub async fn list_autoscalers(kube: &KubeClient) -> Result<Vec<Value>> {
    kube.list(&ObjectId::new("autoscaling/v2", "HorizontalPodAutoscaler", None, ""), &[]).await
}

/// Reads the live object of each of `manifests`, and omits those that do not exist.
pub async fn get_live_objects<'a>(
    kube: &KubeClient,
    manifests: impl IntoIterator<Item = &'a Value>,
) -> Result<Vec<Value>> {
    let ids: Vec<_> = index_by_key(manifests).into_values().map(ObjectId::from_object).collect();
    let live_objects: Vec<_> =
        stream::iter(&ids).map(|id| kube.get(id)).buffered(MAX_CONCURRENCY).try_collect().await?;
    Ok(live_objects.into_iter().flatten().collect())
}

pub async fn get_addon_record(kube: &KubeClient, name: &AddonName) -> Result<Option<AddonRecord>> {
    let config_map = kube.get(&AddonRecord::get_object_id(name)).await?;
    Ok(config_map.as_ref().and_then(AddonRecord::from_object).transpose()?.map(|(_, record)| record))
}

/// Reads an add-on's live state, or `None` if the add-on has no record. Fails on any read error.
pub async fn get_recorded_addon(kube: &KubeClient, name: &AddonName) -> Result<Option<LiveAddon>> {
    let Some(record) = get_addon_record(kube, name).await? else { return Ok(None) };
    let live_addon = read_live_addon(kube, name, record).await;
    live_addon.read_errors.first().cloned().map_or(Ok(Some(live_addon)), Err)
}

/// Reads the live state of the add-on that `record` describes. Read errors are stored in the result, so that
/// one broken add-on does not block every command.
pub async fn read_live_addon(kube: &KubeClient, name: &AddonName, record: AddonRecord) -> LiveAddon {
    let mut live_addon = LiveAddon { record, ..LiveAddon::default() };
    // Only a chart add-on records a namespace. The objects of a manifest add-on are found by owner label.
    let list_results = match &live_addon.record.namespace {
        Some(namespace) => {
            let release_result = read_helm_release(kube, name, namespace).await;
            vec![release_result.map(|(objects, revisions)| {
                live_addon.revisions = revisions;
                objects
            })]
        }
        None => {
            let selector = format!("{OWNER_LABEL}={}", get_set_name(name));
            join_all(live_addon.record.kinds.iter().map(async |(api_version, kind)| {
                kube.list(&ObjectId::new(api_version, kind, None, ""), &[("labelSelector", &selector)]).await
            }))
            .await
        }
    };
    let listed_objects = list_results
        .into_iter()
        .filter_map(|list_result| list_result.map_err(|error| live_addon.read_errors.push(error)).ok())
        .flatten();
    // Deduplicate: an object may be listed under two API versions.
    let objects_by_key: BTreeMap<_, _> =
        listed_objects.map(|object| (ObjectId::from_object(&object).to_key(), object)).collect();
    live_addon.objects = objects_by_key.into_values().collect();
    add_unhealthy_pods(kube, live_addon).await
}

/// Adds the pods in the namespaces of the add-on's unhealthy objects.
async fn add_unhealthy_pods(kube: &KubeClient, mut live_addon: LiveAddon) -> LiveAddon {
    let unhealthy_namespaces: BTreeSet<_> = live_addon
        .objects
        .iter()
        .filter(|object| find_problem(object).is_some())
        .filter_map(|object| object["metadata"]["namespace"].as_str())
        .collect();
    let pods = unhealthy_namespaces
        .into_iter()
        .map(async |namespace| kube.list(&ObjectId::new("v1", "Pod", Some(namespace), ""), &[]).await);
    // The pods only add detail to a known problem, so a failed list request is ignored.
    for pod in join_all(pods).await.into_iter().flatten().flatten() {
        match PodView::parse(pod) {
            Ok(pod) => live_addon.pods.push(pod),
            Err(error) => live_addon.read_errors.push(error),
        }
    }
    live_addon
}

/// Describes the first of a chart's `hooks` that exists and has not finished.
pub async fn find_unfinished_hook(kube: &KubeClient, hooks: &[Value]) -> Option<String> {
    let objects = get_live_objects(kube, hooks).await.ok()?;
    add_unhealthy_pods(kube, LiveAddon { objects, ..LiveAddon::default() })
        .await
        .list_object_problems()
        .next()
}

/// Says why the webhook that the API server's `message` names does not respond, if its pods show that.
pub async fn find_webhook_problem(kube: &KubeClient, message: &str) -> Option<String> {
    let (name, namespace) = message.split_once("https://")?.1.split_once(".svc")?.0.split_once('.')?;
    let id = ObjectId::new("v1", "Service", Some(namespace), name);
    let Some(service) = kube.get(&id).await.ok()? else {
        return Some(format!("the webhook's {id} does not exist"));
    };
    let labels = service["spec"]["selector"].as_object()?.iter();
    let selector: Vec<_> =
        labels.filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?))).collect();
    let pods: Vec<PodView> =
        kube.list_views(Some(namespace), &[("labelSelector", &selector.join(","))]).await.ok()?;
    if pods.is_empty() {
        return Some(format!("the webhook's {id} has no pods"));
    }
    let pod = pods.iter().find(|pod| !pod.is_ready())?;
    Some(format!("the webhook's pod is not ready: {namespace}/{}", pod.describe_unready_state()))
}

/// Returns a Helm release's live objects and its revisions.
async fn read_helm_release(
    kube: &KubeClient,
    name: &AddonName,
    namespace: &str,
) -> Result<(Vec<Value>, Vec<HelmRevision>)> {
    // After a failed upgrade, objects of the previous revision also exist, and Helm still deletes them.
    let revisions = list_revision_secrets(kube, name, namespace)
        .await?
        .iter()
        .map(|secret| HelmRelease::decode(secret)?.parse_revision())
        .collect::<Result<Vec<_>>>()?;
    Ok((get_live_objects(kube, revisions.iter().flat_map(|revision| &revision.objects)).await?, revisions))
}

/// Lists the Secrets that store a Helm release's revisions, oldest first, starting at the last deployed
/// revision.
pub async fn list_revision_secrets(
    kube: &KubeClient,
    name: &AddonName,
    namespace: &str,
) -> Result<Vec<Value>> {
    let selector = format!("owner=helm,name={name},status!=superseded");
    let mut secrets = kube
        .list(&ObjectId::new("v1", "Secret", Some(namespace), ""), &[("labelSelector", &selector)])
        .await?;
    secrets.sort_by_key(|secret| {
        secret["metadata"]["labels"]["version"].as_str().and_then(|version| version.parse::<u64>().ok())
    });
    Ok(secrets.split_off(
        secrets.iter().rposition(|secret| secret["metadata"]["labels"]["status"] == "deployed").unwrap_or(0),
    ))
}
