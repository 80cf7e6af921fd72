//! Converges one part to its desired state: run the safety checks, apply the change, verify health, commit.
//! A change that fails verification is rolled back.

use std::time::Duration;

use super::{
    executor::{DeferredChange, Executor},
    operations::{build_record_write, list_commit_operations},
    sync::lock_ignoring_poison,
    wait::{LONG_TIMEOUT, SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    model::{Error, ErrorKind, NodeName, Result},
    plan::{Activation, Converge, EtcdJoinMode, StatusFreshness},
    remote::{JournalFilter, Operation},
    resource::{
        CommitCondition, Server,
        record::{self, PartRecord},
    },
};

/// How long a service without readiness probes must keep running.
const MIN_UPTIME: Duration = Duration::from_secs(2);

impl Executor<'_> {
    pub(super) async fn converge_part(&self, action: &Converge, log: TaskLog<'_>) -> Result<()> {
        let Converge { node, part, diff, .. } = action;
        for image in diff.missing_artifacts.iter().filter(|artifact| artifact.image.is_some()) {
            self.pull_deferred_image(node, image, log).await?;
        }
        let mut operations = Vec::new();
        if let Some(join_mode) = action.join_mode {
            operations.extend(self.prepare_member(action, join_mode, log).await?);
        }
        let next_record = self.append_change(action, &mut operations)?;
        let commits_immediately = !needs_verification(action) && !action.defers_commit;
        if commits_immediately {
            operations.extend(list_commit_operations(action, &next_record)?);
        } else if action.previous_generation.is_some() {
            operations.push(build_record_write(record::get_pending_path(&part.name), &next_record)?);
        }
        let unit = part.service.as_deref();
        let predecessor = action.to_predecessor_component();
        if let Some(component) = &predecessor
            && let Err(cause) = self.vacate_daemon_set(component).await
        {
            return Err(self.roll_back_changes(&[action], None, cause, log).await);
        }
        let apply_result =
            self.apply_once(node, &part.name, (&action.safety_checks, unit), operations, log).await?;
        let verify_result = match apply_result {
            Ok(()) => self.verify_service(action, log).await,
            error_result => error_result,
        };
        match verify_result {
            Err(cause) if action.previous_generation.is_some() => {
                Err(self.roll_back_changes(&[action], None, cause, log).await)
            }
            Err(cause) => Err(cause.into_permanent()),
            Ok(()) if commits_immediately => Ok(()),
            Ok(()) if action.defers_commit => {
                lock_ignoring_poison(&self.deferred_changes)
                    .entry(node.clone())
                    .or_default()
                    .push(DeferredChange { action: action.clone(), next_record });
                Ok(())
            }
            Ok(()) => self.commit_change(action, &next_record, log).await,
        }
    }

    /// Commits the deferred changes of `node` once its kubelet posts a fresh status, or else rolls them all back.
    pub(super) async fn commit_node(
        &self,
        node: &NodeName,
        requires_ready: bool,
        freshness: &StatusFreshness,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let Some(changes) = lock_ignoring_poison(&self.deferred_changes).remove(node) else { return Ok(()) };
        if let Err(cause) = self.verify_node(node, requires_ready, freshness).await {
            let actions: Vec<_> = changes.iter().map(|change| &change.action).collect();
            return Err(self.roll_back_changes(&actions, Some(requires_ready), cause, log).await);
        }
        for DeferredChange { action, next_record } in &changes {
            self.commit_change(action, next_record, log).await?;
        }
        Ok(())
    }

    async fn verify_node(
        &self,
        node: &NodeName,
        requires_ready: bool,
        freshness: &StatusFreshness,
    ) -> Result<()> {
        self.fail_on_outage(
            Some(Server::Api),
            self.wait_for_node_status(node, requires_ready, freshness, self.get_verification_timeout()),
        )
        .await
    }

    /// The timeout for verifying a change. It does not apply to etcd or the API server, which may have much data
    /// to load.
    pub(super) fn get_verification_timeout(&self) -> Duration {
        self.cluster.rollout.timeout.map_or(SHORT_TIMEOUT, |timeout| timeout.0.unsigned_abs())
    }

    /// Verifies the part's service after a change, first promoting a joining etcd member to a voter.
    async fn verify_service(&self, action: &Converge, log: TaskLog<'_>) -> Result<()> {
        let Converge { node, part, .. } = action;
        let Some(unit) = part.service.as_deref().filter(|_| needs_verification(action)) else {
            return Ok(());
        };
        if matches!(action.join_mode, Some(EtcdJoinMode::JoinAsLearner | EtcdJoinMode::ResumeJoin)) {
            self.fail_on_unit_crash(node, unit, self.promote_learner(&self.cluster.nodes[node], log)).await?;
        }
        self.wait_for_service(action, unit).await?;
        if part.policy.safety_check == Some(Server::Api) && action.diff.activation == Activation::Start {
            self.clients.kube.prefer_master(node);
        }
        self.check_ignored_keys(action, unit).await
    }

    /// Waits until `unit` is healthy. Fails early if etcd or the API is down and the service depends on it.
    async fn wait_for_service(&self, action: &Converge, unit: &str) -> Result<()> {
        let Converge { node, part, .. } = action;
        let policy = &part.policy;
        let timeout = if action.previous_generation.is_some() && policy.safety_check.is_none() {
            self.get_verification_timeout()
        } else {
            LONG_TIMEOUT
        };
        let dependency = match policy.safety_check {
            Some(_) => Some(Server::Etcd),
            None => (policy.needs_api || policy.control_plane && !part.readiness_probes.is_empty())
                .then_some(Server::Api),
        };
        let min_uptime = if must_keep_running(action) { MIN_UPTIME } else { Duration::ZERO };
        self.fail_on_outage(
            dependency,
            self.wait_until_healthy(node, unit, &part.readiness_probes, min_uptime, timeout),
        )
        .await
    }

    /// Fails if the journal of `unit` reports an unknown key from the part's `config` table. Some services only
    /// log such a key, and keep running without the setting.
    async fn check_ignored_keys(&self, action: &Converge, unit: &str) -> Result<()> {
        let Some(message) = get_ignored_key_message(action) else { return Ok(()) };
        let read_journal =
            async || self.hosts[&action.node].read_journal(unit, JournalFilter::Containing(message)).await;
        let journal = retry_until_timeout(SHORT_TIMEOUT, read_journal).await?;
        for line in journal.lines() {
            // The log names the path to the key, so the last match is the key itself.
            let after_message = line.split_once(message).map_or("", |(_, rest)| rest);
            let mut words = after_message.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
            if let Some(key) = words.rfind(|word| action.part.config_keys.contains(*word)) {
                let reason = format!(
                    "{} does not know the key `{key}` of its `config` table, and ignores it",
                    action.part.name
                );
                let error = Error::new(reason, format!("correct or delete `{key}` in the inventory"));
                return Err(error.with_kind(ErrorKind::InvalidInventory).with_detail(line));
            }
        }
        Ok(())
    }

    async fn commit_change(
        &self,
        action: &Converge,
        next_record: &PartRecord,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let operations =
            [vec![Operation::Lock(action.part.name.clone())], list_commit_operations(action, next_record)?]
                .concat();
        let description = format!("record {}", action.part.name);
        retry_until_timeout(SHORT_TIMEOUT, async || {
            self.run_operations(&action.node, &operations, &description, log).await
        })
        .await
    }

    pub(super) async fn restore_previous_generation(
        &self,
        node: &NodeName,
        part: &str,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let operations = [Operation::Lock(part.into()), Operation::RollBack(part.into())];
        retry_until_timeout(SHORT_TIMEOUT / 3, async || {
            self.run_operations(node, &operations, "roll back", log).await
        })
        .await
    }

    /// Rolls back `actions`, which are all on one node, and returns `cause` with the rollback's outcome appended.
    /// If `node_readiness` is `Some`, the Node must post a fresh status, which must be Ready for `Some(true)`.
    async fn roll_back_changes(
        &self,
        actions: &[&Converge],
        node_readiness: Option<bool>,
        cause: Error,
        log: TaskLog<'_>,
    ) -> Error {
        let node = &actions[0].node;
        let part_names =
            actions.iter().map(|action| action.part.name.as_str()).collect::<Vec<_>>().join(" and ");
        log.set_progress(format!("rolling back {part_names}"));
        let restore_files = async {
            for action in actions {
                self.restore_previous_generation(node, &action.part.name, log).await?;
            }
            Ok::<_, Error>(())
        };
        let verify_health = async {
            for (action, unit) in actions.iter().filter_map(|action| {
                Some((action, action.diff.removed_service.as_ref().or(action.part.service.as_ref())?))
            }) {
                match action.to_predecessor_component() {
                    Some(component) => {
                        self.resume_predecessor(&component, &StatusFreshness::AfterLeaseRenewals).await?
                    }
                    None => self.wait_for_service(action, unit).await?,
                }
            }
            match node_readiness {
                Some(requires_ready) => {
                    self.verify_node(node, requires_ready, &StatusFreshness::AfterLeaseRenewals).await
                }
                None => Ok(()),
            }
        };
        run_rollback(cause, &part_names, restore_files, verify_health).await
    }
}

/// Awaits `restore_files` and then `verify_health`, and returns `cause` with the outcome of that rollback appended.
pub(super) async fn run_rollback(
    cause: Error,
    part_names: &str,
    restore_files: impl Future<Output = Result<()>>,
    verify_health: impl Future<Output = Result<()>>,
) -> Error {
    let (kind, outcome) = match restore_files.await {
        Err(error) => (
            ErrorKind::RollbackFailed,
            format!(
                "{part_names} could not be rolled back ({}); the next run resumes from this change",
                error.reason
            ),
        ),
        Ok(()) => match verify_health.await {
            Ok(()) => (
                ErrorKind::RolledBack,
                format!("{part_names} was rolled back: its previous files are back and it is healthy"),
            ),
            Err(error) => (
                ErrorKind::RollbackFailed,
                format!("{part_names} was rolled back, and is still not healthy ({})", error.reason),
            ),
        },
    };
    Error { reason: format!("{}; {outcome}", cause.reason), ..cause }.with_kind(kind).into_permanent()
}

/// Whether the part's service must be checked before the change is committed.
fn needs_verification(action: &Converge) -> bool {
    action.part.service.is_some()
        && (!action.part.readiness_probes.is_empty()
            || must_keep_running(action)
            || get_ignored_key_message(action).is_some())
}

/// Whether the service can only be verified by checking that it does not exit. A `node-ready` part is verified
/// by its Node's status instead.
fn must_keep_running(action: &Converge) -> bool {
    let Converge { part, diff, .. } = action;
    let is_activated = diff.is_pending || !matches!(diff.activation, Activation::None | Activation::Enable);
    is_activated
        && part.readiness_probes.is_empty()
        && part.policy.proof == CommitCondition::Service
        && part.service.as_ref().is_some_and(|unit| unit.ends_with(".service"))
}

/// Returns the text that the service logs for an unknown configuration key. Returns `None` if the configuration
/// is empty or unchanged, so that an old typo blocks neither a repair nor a certificate renewal.
fn get_ignored_key_message(action: &Converge) -> Option<&str> {
    let Converge { part, diff, .. } = action;
    let is_new =
        diff.last_record.is_none() || diff.is_pending || diff.is_stale && !diff.changes_only_certificates();
    part.policy.ignored_key_message.as_deref().filter(|_| is_new && !part.config_keys.is_empty())
}
