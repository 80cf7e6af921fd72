//! Safety checks against live state, made immediately before a service is stopped, and the rollout gate. Also
//! applies operations at most once across lost connections.

use std::{cell::Cell, sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{sync::MutexGuard, time::Instant};

use super::{
    executor::Executor,
    wait::{SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    inventory::Node,
    model::{Error, ErrorKind, NodeName, Result},
    plan::{
        SafetyCheck,
        quorum::{self, StopDecision},
    },
    remote::{Operation, get_applied_marker_path},
    resource::Server,
    ssh::Input,
    state::ServiceHealth,
};

const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server must report that it is not serving before it may be stopped. This rules out a leader election.
const MIN_NOT_SERVING_DURATION: Duration = Duration::from_secs(10);

impl Executor<'_> {
    /// Runs the safety `checks` for `unit`, then `operations` under the node's lock `name`. After a lost
    /// connection, reads the node's marker to see whether they ran, and repeats the checks before resending them.
    ///
    /// The inner error means that an operation failed. After an outer error, the operations may not have run.
    pub(super) async fn apply_once(
        &self,
        node: &NodeName,
        name: &str,
        (checks, unit): (&[SafetyCheck], Option<&str>),
        operations: Vec<Operation>,
        log: TaskLog<'_>,
    ) -> Result<Result<()>> {
        let marker = Operation::MarkApplied { name: name.into(), run_id: self.run_id.into() };
        let operations = [vec![Operation::Lock(name.into())], operations, vec![marker]].concat();
        let (description, was_sent) = (format!("set up {name}"), Cell::new(false));
        let attempt = async || {
            if was_sent.get() && self.was_applied(node, name).await? {
                return Ok(Ok(()));
            }
            let _guard = self.check_safe_to_stop(node, checks, unit).await?;
            was_sent.set(true);
            match self.run_operations(node, &operations, &description, log).await {
                Err(error) if error.is_transient => Err(error),
                result => Ok(result),
            }
        };
        retry_until_timeout(CHECK_TIMEOUT, attempt).await
    }

    /// Waits for any script that holds the lock `name`, then returns whether this run's script completed.
    pub(super) async fn was_applied(&self, node: &NodeName, name: &str) -> Result<bool> {
        let host = &self.hosts[node];
        host.apply(&[Operation::Lock(name.into())], Input::None, "wait for the previous attempt").await?;
        Ok(host.read_file(&get_applied_marker_path(name)).await?.as_deref() == Some(self.run_id))
    }

    /// Retries `checks` until all pass. Hold the returned guard until the service has stopped, so that two tasks
    /// cannot both pass on the same member count. `unit` is the subject of a `StillDown` check.
    pub(super) async fn check_safe_to_stop(
        &self,
        node: &NodeName,
        checks: &[SafetyCheck],
        unit: Option<&str>,
    ) -> Result<Option<MutexGuard<'_, ()>>> {
        let needs_mutex = checks.iter().any(|check| matches!(check, SafetyCheck::Redundancy(_)));
        let guard = if needs_mutex { Some(self.stop_mutex.lock().await) } else { None };
        let node = &self.cluster.nodes[node];
        let (not_serving_since, first_restart_count) = (Cell::new([None; 2]), Cell::new(None));
        let attempt = async || {
            for check in checks {
                match (check, unit) {
                    (SafetyCheck::Redundancy(server), _) => {
                        self.check_redundancy(*server, node, &not_serving_since).await?
                    }
                    (SafetyCheck::StillDown, Some(unit)) => {
                        self.check_still_down(node, unit, &first_restart_count).await?
                    }
                    (SafetyCheck::NotEtcdMember, _) => self.check_not_member(node).await?,
                    // The node's script or the eviction API enforces these, or the operator has confirmed the stop.
                    _ => {}
                }
            }
            Ok(())
        };
        if !checks.is_empty() {
            self.fail_on_cancellation(retry_until_timeout(CHECK_TIMEOUT, attempt)).await?;
        }
        Ok(guard)
    }

    /// Fails transiently unless `server` on `node` may stop. `not_serving_since`, indexed by `Server`, carries
    /// across attempts the time at which the server was first seen not serving.
    async fn check_redundancy(
        &self,
        server: Server,
        node: &Node,
        not_serving_since: &Cell<[Option<Instant>; 2]>,
    ) -> Result<()> {
        let decision = self.decide_stop(server, node).await;
        let mut start_times = not_serving_since.get();
        let start_time = &mut start_times[server as usize];
        *start_time = (decision == StopDecision::NotServing).then(|| start_time.unwrap_or_else(Instant::now));
        let has_min_duration_elapsed =
            start_time.is_some_and(|time| time.elapsed() >= MIN_NOT_SERVING_DURATION);
        not_serving_since.set(start_times);
        let cause = match decision {
            StopDecision::Safe => return Ok(()),
            StopDecision::NotServing if has_min_duration_elapsed => return Ok(()),
            StopDecision::NotServing => "too few other servers are serving".into(),
            StopDecision::Unsafe(cause) => cause,
        };
        let fix = format!(
            "bring back the servers that `kprov status` shows as down, list any that the inventory omits, or take them out with \
             `kprov remove`; if this one hangs, run `systemctl stop {}` on {}",
            server.unit(),
            node.name
        );
        let reason = format!("{} on {} was left running: {cause}", server.component(), node.name);
        Err(Error::new(reason, fix).with_kind(ErrorKind::UnsafeToStop).into_transient())
    }

    /// Decides from the current health of all replicas whether `server` on `node` may stop.
    async fn decide_stop(&self, server: Server, node: &Node) -> StopDecision {
        let get_target_health = || self.clients.get_server_health(server, node);
        if server == Server::Api {
            let others = self.cluster.nodes_with_role(server.role()).filter(|other| other.name != node.name);
            let others = others.map(async |other| {
                (other.name.to_string(), self.clients.get_server_health(server, other).await)
            });
            let (target, others) = tokio::join!(get_target_health(), join_all(others));
            return quorum::decide_stop(server, &target, &others);
        }
        match self.clients.list_members().await {
            Ok(members) => quorum::decide_member_stop(&members, node.address),
            Err(error) => match get_target_health().await {
                ServiceHealth::Down => StopDecision::Safe,
                ServiceHealth::Degraded { is_serving: false, .. } => StopDecision::NotServing,
                _ => StopDecision::Unsafe(format!("the member list cannot be read: {}", error.reason)),
            },
        }
    }

    /// Fails if `unit` has recovered since the plan was made. A crash-looping unit runs for part of each cycle,
    /// so a rising restart count also counts as down.
    async fn check_still_down(
        &self,
        node: &Node,
        unit: &str,
        first_restart_count: &Cell<Option<u32>>,
    ) -> Result<()> {
        let state = self.hosts[&node.name].get_unit_state(unit).await?;
        let initial_count = first_restart_count.get().unwrap_or(state.restart_count);
        first_restart_count.set(Some(initial_count));
        if !state.is_running() || state.restart_count > initial_count {
            return Ok(());
        }
        let reason = format!(
            "{unit} on {} came back after the plan was made, and its restart was not confirmed",
            node.name
        );
        let error = Error::new(reason, "deploy again, to see and confirm the new plan")
            .with_kind(ErrorKind::ConfirmationRequired);
        Err(Error { is_transient: state.restart_count > 0, ..error })
    }

    async fn check_not_member(&self, node: &Node) -> Result<()> {
        if quorum::find_member(&self.clients.etcd.list_members().await?, &node.name, Some(node.address))
            .is_none()
        {
            return Ok(());
        }
        let reason = format!("{} is still an etcd member, so it was not wiped", node.name);
        Err(Error::new(reason, "run the same `kprov remove` again").with_kind(ErrorKind::UnsafeToStop))
    }

    /// Runs the `rollout.gate` script on a master until it succeeds or `rollout.timeout` expires.
    pub(super) async fn run_gate(&self, gate: &Arc<[u8]>, log: TaskLog<'_>) -> Result<()> {
        let attempt = async || {
            let master = self.find_healthy_master().await?;
            self.run_operations(master, &[Operation::RunGate(gate.clone())], "run the gate", log)
                .await
                .map_err(|cause| {
                    let fix = "correct what `rollout.gate` reports, then run the command again";
                    let error = Error::new("the `rollout.gate` script failed, so the rollout stopped", fix);
                    error.with_kind(ErrorKind::UnsafeToStop).with_detail(cause.detail).into_transient()
                })
        };
        retry_until_timeout(self.cluster.rollout.effective_timeout(), attempt).await
    }

    /// Waits for a master that is not in maintenance and whose API server is ready.
    pub(super) async fn find_healthy_master(&self) -> Result<&NodeName> {
        let attempt = async || {
            let ready_masters = self.clients.kube.list_ready_masters().await;
            ready_masters.into_iter().find(|name| !self.cluster.nodes[*name].maintenance).ok_or_else(|| {
                let error =
                    Error::new("no API server is ready", "run `journalctl -u kube-apiserver` on a master");
                error.with_kind(ErrorKind::ApiUnavailable).into_transient()
            })
        };
        retry_until_timeout(SHORT_TIMEOUT, attempt).await
    }

    /// Awaits `future`, but fails if the run is cancelled. For waits in tasks that the engine does not interrupt.
    pub(super) async fn fail_on_cancellation<T>(&self, future: impl Future<Output = Result<T>>) -> Result<T> {
        let cancelled_error = || {
            Err(Error::new("the run was stopped before this step", "run the command again")
                .with_kind(ErrorKind::Interrupted))
        };
        self.cancellation.run_until_cancelled(future).await.unwrap_or_else(cancelled_error)
    }
}
