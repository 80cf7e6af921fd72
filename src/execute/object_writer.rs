//! Creates, updates and recreates the objects of a diff, in dependency order.

use std::{cell::Cell, collections::BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::{deadline::Deadline, executor::Executor};
use crate::{
    client::apply::WriteMode,
    k8s::{
        object::{ObjectId, find_true_condition, get_array_items},
        order::split_into_batches,
        set::ObjectSet,
        set_diff::SetDiff,
        update::get_owned_status,
    },
    model::{Error, ErrorKind, Result},
    observe::objects::{MAX_CONCURRENCY, find_webhook_problem},
};

#[derive(Clone, Copy, PartialEq)]
enum ApplyMode {
    /// The object is known not to exist.
    Create,
    /// Reads the object first, and creates or updates it.
    Converge,
    /// Deletes the object first.
    Recreate,
}

impl Executor<'_> {
    /// Applies the objects of `diff`, and stops at the first error. `absent_ids` are known not to exist.
    pub(super) async fn write_objects(
        &self,
        set: &ObjectSet,
        diff: &SetDiff,
        absent_ids: &BTreeSet<ObjectId>,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let manifests = diff.list_manifests();
        let get_mode = |index: usize| {
            if index >= manifests.len() - diff.recreate.len() {
                ApplyMode::Recreate
            } else if absent_ids.contains(&ObjectId::from_object(manifests[index])) {
                ApplyMode::Create
            } else {
                ApplyMode::Converge
            }
        };
        for batch in split_into_batches(&manifests) {
            let writes = stream::iter(batch).map(async |index| {
                let result = self.write_object(set, manifests[index], get_mode(index), deadline).await;
                result.map_err(|error| set.add_origin(manifests[index], error))
            });
            writes.buffer_unordered(MAX_CONCURRENCY).try_collect::<()>().await?;
        }
        Ok(())
    }

    /// Applies one object, and waits until a CRD is established.
    async fn write_object(
        &self,
        set: &ObjectSet,
        manifest: &Value,
        mode: ApplyMode,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let (kube, id) = (&self.clients.kube, ObjectId::from_object(manifest));
        if mode == ApplyMode::Recreate {
            deadline.retry(async || kube.delete(&id).await).await?;
            deadline.log.mark_changed();
            self.wait_for_deletion(&id, deadline).await?;
        }
        let must_read = Cell::new(mode != ApplyMode::Create);
        let write = async || -> Result<Value> {
            if !must_read.replace(true) {
                return Ok(kube.create_new_object(manifest, set.field_manager, WriteMode::Commit).await?);
            }
            let Some(live) = kube.get(&id).await? else {
                return Ok(kube.create_object(manifest, set.field_manager, WriteMode::Commit).await?);
            };
            set.check_ownership(manifest, &live)?;
            Ok(kube.update_object(&set.compare(manifest, &live), WriteMode::Commit).await?)
        };
        // A request that timed out, or whose run was killed, may have allocated a Service's fixed cluster IP. The
        // server then rejects the Service until that request completes or it reclaims the address.
        let has_fixed_address = id.kind == "Service" && manifest["spec"]["clusterIP"].is_string();
        let attempt = async || match write().await {
            Ok(object) => Ok(object),
            Err(error) if has_fixed_address && is_address_allocated(&error) => Err(error.into_transient()),
            Err(error) => Err(self.add_webhook_problem(error).await),
        };
        let object = deadline.retry(attempt).await?;
        deadline.log.mark_changed();
        if let Some(status) = get_owned_status(manifest) {
            deadline.retry(async || kube.patch_status(&id, status).await).await?;
        }
        if id.is_crd() && check_established(&id, &object).is_err() {
            deadline
                .retry(async || check_established(&id, &kube.get(&id).await?.unwrap_or_default()))
                .await?;
        }
        Ok(())
    }

    /// Adds the state of the webhook's pods to the reason of `error`, if it is about an unavailable webhook.
    pub(super) async fn add_webhook_problem(&self, error: Error) -> Error {
        if error.kind != ErrorKind::WebhookUnavailable {
            return error;
        }
        let problem = find_webhook_problem(&self.clients.kube, &error.detail).await;
        Error {
            reason: format!(
                "{}: {}",
                error.reason,
                problem.as_deref().unwrap_or("a webhook does not respond")
            ),
            fix: "repair the webhook and deploy again, or raise the add-on's `timeout`".into(),
            ..error
        }
    }
}

/// The API server reports this cause only in its message.
fn is_address_allocated(error: &Error) -> bool {
    error.kind == ErrorKind::ApiRejected && error.detail.contains("provided IP is already allocated")
}

fn check_established(id: &ObjectId, crd: &Value) -> Result<()> {
    if find_true_condition(crd, "Established").is_some() {
        return Ok(());
    }
    let unmet_conditions = get_array_items(&crd["status"]["conditions"])
        .iter()
        .filter(|condition| condition["status"] == "False");
    let messages: Vec<_> = unmet_conditions.filter_map(|condition| condition["message"].as_str()).collect();
    let error = Error::new(format!("{id} is not established"), "run `kubectl describe` on that object");
    Err(error.with_detail(messages.join("; ")).into_transient())
}
