//! Deletes Kubernetes objects and add-ons.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream};

use super::{deadline::Deadline, executor::Executor};
use crate::{
    engine::TaskLog,
    k8s::{
        object::ObjectId,
        order::{Stage, get_stage},
    },
    model::{AddonName, Error, Result},
    observe::objects::{self, MAX_CONCURRENCY},
    plan::PlannedChanges,
    resource::live_addon::AddonRecord,
};

/// A webhook that blocks a deletion may itself be among the objects to delete, so one attempt is kept short.
const DELETION_TIMEOUT: Duration = Duration::from_secs(10);

impl Executor<'_> {
    /// Deletes the objects and the record of the add-on `name`. Does nothing if it has no record.
    pub(super) async fn remove_addon(
        &self,
        name: &AddonName,
        confirmed_deletions: &BTreeSet<String>,
        planned_changes: &PlannedChanges,
        timeout: Duration,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let kube = &self.clients.kube;
        let remove = async |deadline: &Deadline| {
            let Some(live) = objects::get_recorded_addon(kube, name).await? else { return Ok(()) };
            let diff = live.diff_removal(name, confirmed_deletions);
            planned_changes.check_disruptions_confirmed(name.as_str(), &diff)?;
            log.log_output(&diff.describe_changes().join("\n"));
            if let Some(namespace) = &live.record.namespace {
                self.uninstall_chart(name, namespace, &diff.retained, deadline).await?;
            }
            // This includes what Helm leaves because of a chart's `keep` policy, if `--delete` names it.
            self.delete_objects(diff.delete, deadline).await?;
            kube.delete(&AddonRecord::get_object_id(name)).await
        };
        self.run_within_addon_timeout(name, timeout, log, remove).await
    }

    /// Deletes `ids`, last stage first. Continues after errors, and reports them all.
    pub(super) async fn delete_objects(&self, mut ids: Vec<ObjectId>, deadline: &Deadline<'_>) -> Result<()> {
        ids.sort_by_key(|id| std::cmp::Reverse(get_stage(id)));
        let deletes_workloads = ids.iter().any(|id| get_stage(id) == Stage::Workload);
        let mut failed_ids = Vec::new();
        for stage_ids in ids.chunk_by(|a, b| get_stage(a) == get_stage(b)) {
            let failures = self.delete_concurrently(stage_ids, deadline).await;
            let must_wait = match get_stage(&stage_ids[0]) {
                // A finalizer needs its controller, which may be one of the workloads.
                Stage::CustomResource => deletes_workloads,
                // These are deleted after their contents, and cannot be created again until then.
                Stage::Crd | Stage::Namespace => true,
                _ => false,
            };
            if must_wait && failures.is_empty() {
                for id in stage_ids {
                    self.wait_for_deletion(id, deadline).await?;
                }
            }
            failed_ids.extend(failures.into_iter().map(|(id, _)| id));
        }
        let failures = self.delete_concurrently(&failed_ids, deadline).await;
        if failures.is_empty() {
            return Ok(());
        }
        let error = Error::new(
            format!("{} of {} objects could not be deleted", failures.len(), ids.len()),
            "correct what the server's messages name, then run the command again",
        );
        Err(error
            .with_detail(failures.iter().map(|(_, error)| error.to_string()).collect::<Vec<_>>().join("\n")))
    }

    /// Returns the objects that could not be deleted, with their errors.
    async fn delete_concurrently(&self, ids: &[ObjectId], deadline: &Deadline<'_>) -> Vec<(ObjectId, Error)> {
        let deletions = stream::iter(ids).map(async |id| {
            let result =
                deadline.retry_for(DELETION_TIMEOUT, async || self.clients.kube.delete(id).await).await;
            result.inspect(|()| deadline.log.mark_changed()).err().map(|error| (id.clone(), error))
        });
        deletions.buffered(MAX_CONCURRENCY).collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    pub(super) async fn wait_for_deletion(&self, id: &ObjectId, deadline: &Deadline<'_>) -> Result<()> {
        let attempt = async || {
            let Some(live) = self.clients.kube.get(id).await? else { return Ok(()) };
            if live["metadata"]["deletionTimestamp"].is_null() {
                // A controller has already recreated it.
                return Ok(());
            }
            let fix =
                "run `kubectl describe` on it to see which finalizer remains, and repair that controller";
            Err(Error::new(format!("{id} is still being deleted"), fix).into_transient())
        };
        deadline.retry(attempt).await
    }
}
