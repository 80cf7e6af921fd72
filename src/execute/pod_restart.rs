//! Restarts the pods that hold an old CA bundle or token, through the eviction API.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    executor::Executor,
    wait::{SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::{self, TaskLog},
    k8s::{
        object::ObjectId,
        pod::{PodView, ROOT_CA_CONFIG_MAP},
    },
    model::{Context, Error, ErrorKind, Result},
    observe::on_demand::list_token_secrets,
    pki::{Ca, KeyFile},
    plan::{PodRestarter, RestartPolicy},
};

/// The ConfigMap in `kube-system` whose creation time separates old pods from new ones, for its record generation.
const CUTOFF_CONFIG_MAP: &str = "kprov-pod-restart";
/// Also the resolution of creation timestamps.
const MIN_POLL_INTERVAL: Duration = Duration::from_secs(1);

impl Executor<'_> {
    /// Fails after `rollout.timeout` without progress.
    pub(super) async fn restart_pods(&self, policy: RestartPolicy, log: TaskLog<'_>) -> Result<()> {
        let (kube, timeout) = (&self.clients.kube, self.cluster.rollout.effective_timeout());
        retry_until_timeout(timeout, async || self.check_bundle_published().await).await?;
        let cutoff = retry_until_timeout(SHORT_TIMEOUT, async || self.get_or_create_cutoff().await).await?;
        let secrets = retry_until_timeout(SHORT_TIMEOUT, async || list_token_secrets(kube).await).await?;
        let secret_names = secrets.iter().map(|secret| secret.metadata.format_namespaced_name()).collect();
        let mut restarter = PodRestarter::new(cutoff, secret_names, policy);

        let start_time = Instant::now();
        let (mut progress_time, mut min_outdated_count, mut poll_interval) =
            (start_time, usize::MAX, MIN_POLL_INTERVAL);
        loop {
            sleep(poll_interval).await;
            let poll_time = Instant::now();
            let pods: Vec<PodView> =
                retry_until_timeout(SHORT_TIMEOUT, async || kube.list_views(None, &[]).await).await?;
            // Listing every pod is expensive in a large cluster.
            poll_interval = (2 * poll_time.elapsed()).max(MIN_POLL_INTERVAL);
            let round = restarter.plan_round(&pods, start_time.elapsed());
            let Some(mut wait_reason) = round.wait_reason else { return Ok(()) };
            let results = join_all(round.evictions.iter().map(|pod| kube.evict(pod))).await;
            for (pod, result) in round.evictions.iter().zip(results) {
                match result {
                    Ok(()) => log.log_output(&format!("evicted {}", pod.metadata.format_namespaced_name())),
                    Err(error) if error.is_transient => wait_reason = error.reason,
                    Err(error) => return Err(error),
                }
            }
            if round.outdated_count < min_outdated_count {
                (progress_time, min_outdated_count) = (poll_time, round.outdated_count);
                log.set_progress(format!("restarting pods, {min_outdated_count} left"));
            }
            if progress_time.elapsed() >= timeout {
                let fix = "correct that or raise `rollout.timeout`, then run the command again";
                return Err(Error::new(format!("pods were not restarted: {wait_reason}"), fix)
                    .with_kind(ErrorKind::DrainBlocked));
            }
            engine::set_wait_reason(wait_reason);
        }
    }

    /// Fails transiently until a new pod in any namespace gets every trusted CA.
    async fn check_bundle_published(&self) -> Result<()> {
        let bundle = self.clients.keyring.render_file(KeyFile::TrustBundle(Ca::Cluster))?;
        let (kind, selector) =
            (ObjectId::new("v1", "ConfigMap", None, ""), format!("metadata.name={ROOT_CA_CONFIG_MAP}"));
        let config_maps = self.clients.kube.list(&kind, &[("fieldSelector", &selector)]).await?;
        let is_current = |object: &serde_json::Value| {
            object["data"]["ca.crt"].as_str().is_some_and(|text| text.contains(bundle.expose()))
        };
        let Some(outdated) = config_maps.iter().find(|object| !is_current(object)) else { return Ok(()) };
        let reason = format!("{} does not have the new CA bundle", ObjectId::from_object(outdated));
        Err(Error::new(reason, "run `journalctl -u kube-controller-manager` on the masters")
            .with_kind(ErrorKind::CheckFailed)
            .into_transient())
    }

    /// Returns the time, by the API server's clock, at which a run first began this generation's restart. A run that
    /// resumes it therefore evicts no pod twice.
    async fn get_or_create_cutoff(&self) -> Result<Timestamp> {
        let kube = &self.clients.kube;
        let desired = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": { "name": CUTOFF_CONFIG_MAP, "namespace": "kube-system" },
            "data": { "generation": self.clients.keyring.generation.to_string() },
        });
        let id = ObjectId::from_object(&desired);
        let mut live = match kube.get(&id).await?.filter(|live| live["data"] == desired["data"]) {
            Some(live) => live,
            None => {
                kube.delete(&id).await?;
                kube.create_or_replace(&desired).await?
            }
        };
        serde_json::from_value(live["metadata"]["creationTimestamp"].take())
            .or_internal_error(format!("{id} has no creation time"))
    }
}
