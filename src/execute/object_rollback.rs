//! Verifies a change to CoreDNS or Traefik on its first pod, and restores the previous objects if that fails.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    deadline::Deadline,
    executor::Executor,
    wait::{SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    k8s::{
        object::ObjectId,
        pod::PodView,
        set_diff::SetDiff,
        workload::{RequiredReplicas, check_rollout},
    },
    model::{Error, ErrorKind, Result, take_last_lines},
};

/// A Deployment or DaemonSet before its update.
pub(super) struct WorkloadSnapshot<'a> {
    live: &'a Value,
    pod_uids: BTreeSet<Option<String>>,
}

impl Executor<'_> {
    /// Returns the workload that `diff` updates. Returns `None` if there is none, or it has no working state to
    /// return to.
    pub(super) async fn snapshot_serving_workload<'a>(
        &self,
        diff: &'a SetDiff,
        deadline: &Deadline<'_>,
    ) -> Result<Option<WorkloadSnapshot<'a>>> {
        let is_serving_workload = |live: &&Value| {
            live["spec"]["template"].is_object() && check_rollout(live, RequiredReplicas::AtLeastOne).is_ok()
        };
        let Some(live) = diff.update.iter().map(|update| &update.live).find(is_serving_workload) else {
            return Ok(None);
        };
        let pods = deadline.retry(async || self.list_workload_pods(live).await).await?;
        Ok(Some(WorkloadSnapshot { live, pod_uids: pods.into_iter().map(|pod| pod.metadata.uid).collect() }))
    }

    async fn list_workload_pods(&self, workload: &Value) -> Result<Vec<PodView>> {
        self.list_app_pods(workload["metadata"]["labels"]["k8s-app"].as_str().unwrap_or_default(), None).await
    }

    /// Succeeds at once if the pod template is unchanged. The controller replaces no second pod before this one is
    /// ready.
    pub(super) async fn wait_for_first_new_pod(
        &self,
        before: &WorkloadSnapshot<'_>,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let id = ObjectId::from_object(before.live);
        let updated = deadline.retry(async || self.clients.kube.get(&id).await).await?.unwrap_or_default();
        if updated["spec"]["template"] == before.live["spec"]["template"] {
            return Ok(());
        }
        let attempt = async || {
            let mut pods = self.list_workload_pods(before.live).await?;
            pods.retain(|pod| !before.pod_uids.contains(&pod.metadata.uid));
            let create_error = |problem, detail: &str| {
                let fix = "correct the setting that the pod names, then deploy again";
                let error = Error::new(format!("the new pod of {id} {problem}"), fix);
                error.with_kind(ErrorKind::Unhealthy).with_detail(take_last_lines(detail))
            };
            if pods.iter().any(PodView::is_ready) {
                return Ok(());
            }
            if let Some(message) = pods.iter().find_map(PodView::find_crash_message) {
                return Err(create_error("keeps exiting", message));
            }
            let state = pods.first().map(PodView::describe_unready_state).unwrap_or_default();
            Err(create_error("is not ready", &state).into_transient())
        };
        // The old pod has up to 30 s to stop first.
        let timeout =
            self.cluster.rollout.timeout.map_or(2 * SHORT_TIMEOUT, |timeout| timeout.0.unsigned_abs());
        deadline.retry_for(timeout, attempt).await
    }

    /// Undoes the updates and creations of `diff`, and returns `cause` with the outcome appended.
    pub(super) async fn roll_back_objects(
        &self,
        diff: &SetDiff,
        workload: &WorkloadSnapshot<'_>,
        cause: Error,
        log: TaskLog<'_>,
    ) -> Error {
        log.set_progress("rolling back".into());
        let (kind, outcome) = match self.restore_objects(diff, workload).await {
            Ok(()) => (ErrorKind::RolledBack, "it was rolled back, and is serving".into()),
            Err(error) => (ErrorKind::RollbackFailed, format!("its rollback failed too ({})", error.reason)),
        };
        Error { reason: format!("{}; {outcome}", cause.reason), ..cause }.with_kind(kind).into_permanent()
    }

    async fn restore_objects(&self, diff: &SetDiff, workload: &WorkloadSnapshot<'_>) -> Result<()> {
        let kube = &self.clients.kube;
        for update in &diff.update {
            let restore = async || {
                let mut previous = update.live.clone();
                let mut current = kube.get(&update.id()).await?.unwrap_or_default();
                previous["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"].take();
                kube.create_or_replace(&previous).await
            };
            retry_until_timeout(SHORT_TIMEOUT, restore).await?;
        }
        for manifest in &diff.create {
            retry_until_timeout(SHORT_TIMEOUT, async || kube.delete(&ObjectId::from_object(manifest)).await)
                .await?;
        }
        let id = ObjectId::from_object(workload.live);
        let check_serving = async || {
            let object = kube.get(&id).await?.unwrap_or_default();
            check_rollout(&object, RequiredReplicas::AtLeastOne)
                .map_err(|reason| Error::new(reason, "run `kprov status`").into_transient())
        };
        retry_until_timeout(2 * SHORT_TIMEOUT, check_serving).await
    }
}
