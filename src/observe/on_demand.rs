//! Facts that only some plans and commands need, and that are therefore fetched on demand.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use crate::{
    client::kubernetes::KubeClient,
    k8s::{pod::PodView, token_secret::TokenSecretView, workload::Workloads},
    model::{Digest, NodeName, Result},
    remote::Hosts,
    ssh::{Host, Input},
};

/// Lists the pods by node, the PodDisruptionBudgets and the PersistentVolumes, for planning drains.
pub async fn list_workloads(kube: &KubeClient) -> Result<Workloads> {
    let (pods, budgets, volumes) = tokio::try_join!(
        kube.list_views::<PodView>(None, &[]),
        kube.list_views(None, &[]),
        kube.list_views(None, &[])
    )?;
    let mut workloads = Workloads { pods: BTreeMap::new(), budgets, volumes };
    for pod in pods {
        workloads.pods.entry(pod.node_name().into()).or_default().push(pod);
    }
    Ok(workloads)
}

/// Lists the Secrets that hold a long-lived service account token.
pub async fn list_token_secrets(kube: &KubeClient) -> Result<Vec<TokenSecretView>> {
    kube.list_views(None, &[("fieldSelector", "type=kubernetes.io/service-account-token")]).await
}

/// Returns the deprecated APIs that clients have used since the API servers started, keyed by the Kubernetes
/// release that removes them.
pub async fn list_deprecated_apis(kube: &KubeClient) -> BTreeMap<String, BTreeSet<String>> {
    let mut apis_by_release: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for (release, api) in kube
        .fetch_metrics()
        .await
        .iter()
        .flat_map(|metrics_text| metrics_text.lines())
        .filter_map(parse_deprecated_api)
    {
        apis_by_release.entry(release).or_default().insert(api);
    }
    apis_by_release
}

/// Parses a metrics line into the release that removes the API and a description of the API.
fn parse_deprecated_api(line: &str) -> Option<(String, String)> {
    let labels = line.strip_prefix("apiserver_requested_deprecated_apis{")?;
    let get_label =
        |name: &str| labels.split(',').find_map(|pair| pair.strip_prefix(name)?.split('"').nth(1));
    Some((
        get_label("removed_release=")?.into(),
        format!("{} in {}/{}", get_label("resource=")?, get_label("group=")?, get_label("version=")?),
    ))
}

/// Reads the file at each of `locations`, keyed by digest. Omits a file that is unreadable, too large or no
/// longer matches its digest.
pub async fn read_files_by_digest(
    hosts: &Hosts,
    locations: BTreeMap<Digest, (&NodeName, &str)>,
) -> BTreeMap<Digest, String> {
    let reads = locations.into_iter().map(async |(digest, (node, path))| {
        let text = hosts[node].read_file(path).await.ok()??;
        (Digest::compute(&text) == digest).then_some((digest, text))
    });
    join_all(reads).await.into_iter().flatten().collect()
}

/// Runs `diagnose.sh` on `host`, and returns its sections as pairs of file name and contents.
pub async fn collect_diagnostics(host: &(dyn Host + 'static)) -> Result<Vec<(String, String)>> {
    let output = host.capture(include_str!("diagnose.sh"), Input::None).await?;
    let files = format!("\n{}", output.stdout);
    let files = files
        .split("\n@@ ")
        .filter_map(|file| file.split_once('\n'))
        .filter(|(name, _)| name.len() < 64 && !name.contains(['/', ' ']));
    Ok(files.map(|(name, text)| (name.into(), text.into())).collect())
}
