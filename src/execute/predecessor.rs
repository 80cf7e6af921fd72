//! Starts and verifies the components that kubeadm runs, after a failed handover and in an undo.

use std::time::Duration;

use super::{
    converge::run_rollback,
    executor::Executor,
    wait::{LONG_TIMEOUT, SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    k8s::{object::ObjectId, pod::PodView, view::ObjectView},
    model::{Error, ErrorKind, Result},
    plan::{ComponentOnNode, HandBack, PreviousGeneration, StatusFreshness},
    remote::{Operation, Rollback},
    resource::{
        Part,
        adoption::{Predecessor, get_unit_name},
        record,
    },
};

/// Returns the operations that start `predecessor` once its files are back. Other kinds start by themselves.
fn list_start_operations(unit: &str, predecessor: &Predecessor) -> Vec<Operation> {
    match predecessor {
        Predecessor::Unit { .. } => vec![
            Operation::EnableUnit { unit: unit.into(), unit_files: None },
            Operation::StartUnit(unit.into()),
        ],
        Predecessor::StaticPod { .. } | Predecessor::DaemonSetPod => Vec::new(),
    }
}

impl Executor<'_> {
    /// Describes how to return from the service of `part` to `predecessor`. A node cannot rejoin a DaemonSet by
    /// itself, so its watchdog never rolls that handover back.
    pub(super) fn create_handover_rollback(
        &self,
        part: &Part,
        predecessor: &Predecessor,
        previous: &PreviousGeneration,
    ) -> Rollback {
        let (unit, is_watched) = (get_unit_name(&part.name), *predecessor != Predecessor::DaemonSetPod);
        Rollback {
            part: part.name.clone(),
            restored_paths: Vec::new(),
            added_paths: previous.added_paths.clone(),
            deactivation: vec![Operation::DisableUnit(unit.clone())],
            activation: list_start_operations(&unit, predecessor),
            deadline: self.get_watchdog_deadline(part.policy.safety_check).filter(|_| is_watched),
            unit: is_watched.then_some(unit),
        }
    }

    /// Lets the predecessor of `component` run, and waits until it is healthy. `freshness` applies to a kubelet.
    pub(super) async fn resume_predecessor(
        &self,
        component: &ComponentOnNode,
        freshness: &StatusFreshness,
    ) -> Result<()> {
        let ComponentOnNode { node, part, predecessor, server } = component;
        let timeout = self.get_verification_timeout();
        let create_error = |cause: String| {
            let fix = format!(
                "run `journalctl -u kubelet -u {part}` on {node}, and read the logs in /var/log/pods"
            );
            Error::new(format!("kubeadm's {part} on {node} {cause}"), fix)
                .with_kind(ErrorKind::Unhealthy)
                .into_transient()
        };
        match (predecessor, server) {
            (_, Some(server)) => {
                retry_until_timeout(LONG_TIMEOUT, async || {
                    let health = self.clients.get_server_health(*server, &self.cluster.nodes[node]).await;
                    if health.is_serving() { Ok(()) } else { Err(create_error(health.to_string())) }
                })
                .await
            }
            (Predecessor::DaemonSetPod, _) => self.rejoin_daemon_set(node).await,
            (Predecessor::Unit { .. }, _) => self.wait_for_node_status(node, true, freshness, timeout).await,
            (Predecessor::StaticPod { .. }, _) => {
                let mirror_pod = ObjectId::new("v1", "Pod", Some("kube-system"), &format!("{part}-{node}"));
                retry_until_timeout(timeout, async || {
                    let pod = self.clients.kube.get(&mirror_pod).await?.map(PodView::parse).transpose()?;
                    if pod.is_some_and(|pod| pod.is_ready()) {
                        Ok(())
                    } else {
                        Err(create_error("is not ready".into()))
                    }
                })
                .await
            }
        }
    }

    /// Replaces kprov's service with its predecessor, and returns to kprov's if that does not become healthy.
    pub(super) async fn hand_back(&self, action: &HandBack, log: TaskLog<'_>) -> Result<()> {
        let ComponentOnNode { node, part, predecessor, .. } = &action.component;
        let unit = get_unit_name(part);
        let begin_change = match &action.committed_paths {
            Some(paths) => Operation::BeginChange(self.create_hand_back_rollback(action, paths)),
            None => Operation::RemoveGeneration(part.clone()),
        };
        let mut operations = vec![
            begin_change,
            Operation::DisableUnit(unit.clone()),
            Operation::ReleasePaths(action.released_paths.clone()),
            Operation::ReloadSystemd,
        ];
        operations.extend(list_start_operations(&unit, predecessor));
        let result = match self
            .apply_once(node, part, (&[action.safety_check], Some(&unit)), operations, log)
            .await?
        {
            Ok(()) => self.resume_predecessor(&action.component, &StatusFreshness::AfterLeaseRenewals).await,
            error_result => error_result,
        };
        match result {
            Ok(()) => self.commit_hand_back(action, log).await,
            Err(cause) if action.committed_paths.is_none() => Err(cause.into_permanent()),
            Err(cause) => {
                let restore_files = async {
                    self.vacate_daemon_set(&action.component).await?;
                    self.restore_previous_generation(node, part, log).await
                };
                let verify_health = self.wait_until_healthy(
                    node,
                    &unit,
                    &action.readiness_probes,
                    Duration::ZERO,
                    LONG_TIMEOUT,
                );
                Err(run_rollback(cause, part, restore_files, verify_health).await)
            }
        }
    }

    fn create_hand_back_rollback(&self, action: &HandBack, committed_paths: &[String]) -> Rollback {
        let ComponentOnNode { part, predecessor, server, .. } = &action.component;
        let (unit, is_watched) = (get_unit_name(part), *predecessor != Predecessor::DaemonSetPod);
        Rollback {
            part: part.clone(),
            restored_paths: committed_paths.to_vec(),
            added_paths: Vec::new(),
            deactivation: Vec::new(),
            activation: vec![
                Operation::RetirePredecessor { unit: unit.clone(), predecessor: predecessor.clone() },
                Operation::EnableUnit { unit: unit.clone(), unit_files: None },
                Operation::RestartUnit { unit: unit.clone(), checkpoints: Vec::new() },
            ],
            deadline: self.get_watchdog_deadline(*server).filter(|_| is_watched),
            unit: matches!(predecessor, Predecessor::Unit { .. }).then_some(unit),
        }
    }

    /// Deletes the part's record before the change ends, so that a crash in between leaves the change pending.
    async fn commit_hand_back(&self, action: &HandBack, log: TaskLog<'_>) -> Result<()> {
        let ComponentOnNode { node, part, .. } = &action.component;
        let mut operations = vec![Operation::Lock(part.clone())];
        operations
            .extend(action.committed_paths.as_ref().map(|_| Operation::RequireNotRolledBack(part.clone())));
        operations.extend([
            Operation::Remove(vec![record::get_part_path(part)]),
            Operation::EndChange(part.clone()),
            Operation::RemoveGeneration(part.clone()),
        ]);
        retry_until_timeout(SHORT_TIMEOUT, async || {
            self.run_operations(node, &operations, &format!("record {part}"), log).await
        })
        .await
    }
}
