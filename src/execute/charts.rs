//! Installs, upgrades and uninstalls charts by running `helm` on a master, and repairs their objects.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use serde_json::Value;

use super::{deadline::Deadline, executor::Executor};
use crate::{
    client::helm::{self, Renderer},
    engine::TaskLog,
    k8s::{
        object::ObjectId,
        set::{ObjectSet, RELEASE_NAME_ANNOTATION, index_by_key, take_matching},
        set_diff::SetDiff,
    },
    model::{AddonName, Error, ErrorKind, NodeName, Redactor, Result},
    observe::{objects, preview},
    plan::Install,
    remote::{self, Operation},
    resource::{
        chart::{Chart, RenderedChart},
        helm_release::HelmRelease,
        live_addon::{AddonRecord, LiveAddon},
    },
};

const HOOK_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// A chart's objects, the live objects that they were compared with, and the result.
struct ChartChanges {
    set: ObjectSet,
    live_objects: Vec<Value>,
    diff: SetDiff,
}

impl Executor<'_> {
    /// Installs or upgrades the chart's release, or repairs its objects. Returns whether anything changed.
    pub(super) async fn install_chart(&self, action: &Install, log: TaskLog<'_>) -> Result<bool> {
        let (kube, Install { chart, addon, .. }) = (&self.clients.kube, action);
        let install = async |deadline: &Deadline| {
            let master = self.find_healthy_master().await?;
            // A `helm` process from a killed run may still be running, so wait for its lock.
            self.run_operations(master, &[create_lock_operation(chart)], "wait for an earlier helm", log)
                .await?;
            let live =
                match deadline.retry(async || objects::get_recorded_addon(kube, &addon.name).await).await? {
                    Some(live) => live,
                    None if objects::list_revision_secrets(kube, &addon.name, &chart.namespace)
                        .await?
                        .is_empty() =>
                    {
                        LiveAddon::default()
                    }
                    None => {
                        let reason = format!(
                            "the release {}/{} exists, and kprov did not install it",
                            chart.namespace, addon.name
                        );
                        return Err(Error::new(
                            reason,
                            "give the add-on another name, or uninstall that release",
                        ));
                    }
                };
            let result = if chart.is_installed(&live) {
                let ChartChanges { set, diff, .. } = self.diff_chart(action, &live, None, deadline).await?;
                self.apply_diff(&set, &diff, &BTreeSet::new(), deadline).await
            } else {
                self.upgrade_release(action, &live, master, deadline).await.map(|()| true)
            };
            result.map_err(|error| chart.create_redactor(&live).redact_error(error))
        };
        self.run_within_addon_timeout(&addon.name, addon.timeout, log, install).await
    }

    /// Compares the `rendered` chart or, without one, the stored release with the live objects.
    async fn diff_chart(
        &self,
        action: &Install,
        live: &LiveAddon,
        rendered: Option<&RenderedChart>,
        deadline: &Deadline<'_>,
    ) -> Result<ChartChanges> {
        let autoscalers = self.list_autoscalers(&live.objects, deadline).await?;
        let scopes = action.addon.environment.kinds.clone();
        let (set, live_objects) = action.chart.to_object_set(live, rendered, scopes, &autoscalers);
        let diff = self.diff_confirmed(&set, &live_objects, &action.planned_changes).await?;
        Ok(ChartChanges { set, live_objects: live_objects.into_owned(), diff })
    }

    /// Renders and validates the chart, applies its CRDs, and then runs `helm upgrade --install`.
    async fn upgrade_release(
        &self,
        action: &Install,
        live: &LiveAddon,
        master: &NodeName,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let (kube, Install { chart, addon, .. }) = (&self.clients.kube, action);
        let shell = self.hosts[master].shell();
        let renderer = Renderer { master: &*shell, kubernetes: self.cluster.kubernetes, local_helm: None };
        let render_changes = async || {
            let rendered = preview::render_chart(kube, renderer, chart, live).await?;
            let changes = self.diff_chart(action, live, Some(&rendered), deadline).await?;
            self.validate_diff(&changes.set, &changes.diff, addon, deadline).await.map(|_| changes)
        };
        let mut changes = render_changes().await?;

        let secret_pointers: BTreeSet<_> = chart.secrets.keys().cloned().collect();
        let mut record = AddonRecord {
            namespace: Some(chart.namespace.clone()),
            secret_pointers: &secret_pointers | &live.record.secret_pointers,
            ..AddonRecord::default()
        };
        self.write_addon_record(addon, &record, deadline).await?;
        let crd_diff = SetDiff {
            create: changes.diff.create.iter().filter(|manifest| !is_in_release(manifest)).cloned().collect(),
            update: changes
                .diff
                .update
                .iter()
                .filter(|update| !is_in_release(&update.manifest))
                .cloned()
                .collect(),
            ..SetDiff::default()
        };
        if self.apply_diff(&changes.set, &crd_diff, &BTreeSet::new(), deadline).await? {
            // The chart may render differently now that the server has its kinds.
            changes = render_changes().await?;
        }
        self.prepare_release(chart, &changes, deadline).await?;
        self.run_helm_upgrade(chart, &changes, master, deadline).await?;
        // Helm leaves an object that has its `keep` policy.
        let is_confirmed = |id: &ObjectId| chart.confirmed_deletions.contains(&id.to_cli_name());
        self.delete_objects(changes.diff.delete.into_iter().filter(is_confirmed).collect(), deadline).await?;
        (record.digest, record.secret_pointers) = (Some(chart.digest()), secret_pointers);
        self.write_addon_record(addon, &record, deadline).await
    }

    /// Makes the changes that Helm cannot: keeps objects that hold data, unblocks a release that a killed run left
    /// pending, transfers obsolete fields to Helm so that it removes them, and deletes the objects to recreate.
    async fn prepare_release(
        &self,
        chart: &Chart,
        changes: &ChartChanges,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let (kube, ChartChanges { set, diff, .. }) = (&self.clients.kube, changes);
        // An object may have moved from the templates to `crds`.
        let crd_ids =
            set.objects.iter().filter(|manifest| !is_in_release(manifest)).map(ObjectId::from_object);
        let retained_ids: Vec<_> = crd_ids.chain(diff.retained.iter().cloned()).collect();
        self.exclude_from_helm_release(&chart.release, &chart.namespace, &retained_ids).await?;
        for revision in objects::list_revision_secrets(kube, &chart.release, &chart.namespace).await? {
            if revision["metadata"]["labels"]["status"]
                .as_str()
                .is_some_and(|status| status.starts_with("pending"))
            {
                kube.delete(&ObjectId::from_object(&revision)).await?;
            }
        }
        for update in diff.update.iter().filter(|update| update.to_ownership_patch().is_some()) {
            let attempt = async || {
                let live = kube.get(&update.id()).await?;
                let patch = live.and_then(|live| set.compare(&update.manifest, &live).to_ownership_patch());
                let Some(patch) = patch else { return Ok(()) };
                kube.patch(&update.id(), &patch).await
            };
            deadline.retry(attempt).await?;
        }
        self.delete_objects(diff.recreate.iter().map(|update| update.id()).collect(), deadline).await
    }

    /// Runs Helm, and shows the hook that it waits for. Retries while a webhook is unavailable.
    async fn run_helm_upgrade(
        &self,
        chart: &Chart,
        changes: &ChartChanges,
        master: &NodeName,
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let (shell, patches) = (self.hosts[master].shell(), list_controller_patches(changes));
        let unfinished_hook = RefCell::new(None);
        let watch_hooks = async {
            loop {
                tokio::time::sleep(HOOK_POLL_INTERVAL).await;
                let problem = objects::find_unfinished_hook(&self.clients.kube, &changes.set.hooks).await;
                problem
                    .iter()
                    .for_each(|problem| deadline.report_wait(&format!("waiting for the hook {problem}")));
                unfinished_hook.replace(problem);
            }
        };
        let webhook_error = RefCell::new(None);
        let attempt = async || {
            deadline.log.mark_changed();
            let script = remote::render_script(&[create_lock_operation(chart)]);
            let error =
                match helm::install_chart(&*shell, script, chart, &patches, deadline.remaining()).await {
                    Ok(output) => return Ok(output),
                    Err(error) => error,
                };
            if error.detail.contains("failed calling webhook") {
                let error = self.add_webhook_problem(error.with_kind(ErrorKind::WebhookUnavailable)).await;
                tokio::time::sleep(HOOK_POLL_INTERVAL.min(deadline.remaining())).await;
                webhook_error.replace(Some(error.clone()));
                return Err(error.into_transient());
            }
            let is_timeout = deadline.remaining().is_zero();
            if let Some(error) = webhook_error.take().filter(|_| is_timeout) {
                return Err(error);
            }
            let cause = unfinished_hook
                .borrow()
                .as_ref()
                .map(|problem| format!(": the hook {problem}"))
                .unwrap_or_default();
            let reason =
                format!("{}{}{cause}", error.reason, if is_timeout { " within its `timeout`" } else { "" });
            Err(Error { reason, kind: if is_timeout { ErrorKind::Timeout } else { error.kind }, ..error })
        };
        let result = tokio::select! {
            result = deadline.retry(attempt) => result,
            never = watch_hooks => never,
        };
        // Helm's messages may quote any rendered object.
        let mut redactor = Redactor::default();
        let output = result.map_err(|error| {
            changes
                .diff
                .list_manifests()
                .into_iter()
                .chain(&changes.set.hooks)
                .for_each(|manifest| redactor.add_credentials_of(manifest));
            redactor.redact_error(error)
        })?;
        deadline.log.log_output(&output);
        Ok(())
    }

    /// Uninstalls the release `name`, and leaves `retained_ids` in the cluster.
    pub(super) async fn uninstall_chart(
        &self,
        name: &AddonName,
        namespace: &str,
        retained_ids: &[ObjectId],
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        self.exclude_from_helm_release(name, namespace, retained_ids).await?;
        let shell = self.hosts[self.find_healthy_master().await?].shell();
        deadline.log.mark_changed();
        deadline
            .log
            .log_output(&helm::uninstall_chart(&*shell, name, namespace, deadline.remaining()).await?);
        Ok(())
    }

    /// Removes `retained_ids` from the release's stored manifests. Helm deletes every object that is in the
    /// stored manifest but not in the new one, so this keeps those objects in the cluster.
    async fn exclude_from_helm_release(
        &self,
        name: &AddonName,
        namespace: &str,
        retained_ids: &[ObjectId],
    ) -> Result<()> {
        if retained_ids.is_empty() {
            return Ok(());
        }
        let kube = &self.clients.kube;
        for secret in objects::list_revision_secrets(kube, name, namespace).await? {
            if let Some(patch) = HelmRelease::decode(&secret)?.create_orphan_patch(retained_ids)? {
                kube.patch(&ObjectId::from_object(&secret), &patch).await?;
            }
        }
        Ok(())
    }
}

fn create_lock_operation(chart: &Chart) -> Operation {
    Operation::Lock(format!("helm-{}", chart.release))
}

/// Whether `manifest` comes from the chart's templates, rather than from its `crds` directory.
fn is_in_release(manifest: &Value) -> bool {
    manifest["metadata"]["annotations"][RELEASE_NAME_ANNOTATION].is_string()
}

/// The JSON patches that keep Helm from overwriting the fields of controllers.
fn list_controller_patches(
    ChartChanges { set, live_objects, .. }: &ChartChanges,
) -> Vec<(ObjectId, Vec<Value>)> {
    let mut live_objects = index_by_key(live_objects);
    let to_patch = |manifest| {
        let id = ObjectId::from_object(manifest);
        let operations = set.compare(manifest, take_matching(&mut live_objects, &id)?).to_controller_patch();
        (!operations.is_empty()).then_some((id, operations))
    };
    set.objects.iter().filter(|manifest| is_in_release(manifest)).filter_map(to_patch).collect()
}
