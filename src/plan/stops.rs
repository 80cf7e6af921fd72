//! Declares what each action stops, and validates that every stop has a safety check.

use super::{
    action::{Action, Converge, EtcdAction, RestoreStep, RotationStep, ServerStops},
    diff::Activation,
    safety_check::{SafetyCheck, Stop},
};
use crate::{
    model::{Error, Result, Task},
    resource::Server,
};

impl ServerStops {
    pub(super) fn new(stopped: Vec<Server>, choose_check: impl FnMut(Server) -> SafetyCheck) -> Self {
        Self { checks: stopped.iter().copied().map(choose_check).collect(), stopped }
    }

    /// Marks each stop as unavoidable. Used by a restore or a reset, which stop the whole cluster.
    pub(super) fn unavoidable(stopped: Vec<Server>) -> Self {
        Self::new(stopped, |server| SafetyCheck::Unavoidable(Stop::Server(server)))
    }
}

impl Converge {
    pub(super) fn stop_target(&self) -> Stop {
        self.part.policy.safety_check.map_or(Stop::Service, Stop::Server)
    }

    /// Lists the services that this action may stop. A start with changed inputs counts as a restart,
    /// because the unit may have started since planning.
    fn list_stops(&self) -> Vec<Stop> {
        let restarts = self.diff.activation == Activation::Restart
            || self.diff.activation == Activation::Start && self.previous_generation.is_some();
        let obsolete_service_stop = self.diff.removed_service.as_ref().map(|_| Stop::Service);
        restarts.then(|| self.stop_target()).into_iter().chain(obsolete_service_stop).collect()
    }
}

impl Action {
    /// Returns what the action stops and the safety checks that it runs first. The match has no wildcard arm,
    /// so a new action must declare both.
    pub fn declare_stops(&self) -> (Vec<Stop>, Vec<SafetyCheck>) {
        match self {
            Self::Converge(converge) => (converge.list_stops(), converge.safety_checks.clone()),
            Self::RunCommand { servers, .. }
            | Self::Reboot { servers, .. }
            | Self::Wipe { servers, .. }
            | Self::Etcd(EtcdAction::Defragment { servers, .. })
            | Self::Restore { step: RestoreStep::StopControlPlane { servers, .. }, .. } => {
                (servers.stopped.iter().copied().map(Stop::Server).collect(), servers.checks.clone())
            }
            Self::LeaveEtcd { .. } | Self::Etcd(EtcdAction::RemoveMember(_)) => {
                (vec![Stop::Server(Server::Etcd)], vec![SafetyCheck::Redundancy(Server::Etcd)])
            }
            Self::Drain(_) | Self::Rotation(RotationStep::RestartPods(_)) => {
                (vec![Stop::Pods], vec![SafetyCheck::DisruptionBudgets])
            }
            Self::Adoption(step) => step.declare_stops(),
            Self::Register { evicts_pods, .. } => declare_evictions(*evicts_pods),
            Self::Apply(_) | Self::Install(_) | Self::RemoveAddon { .. } => declare_evictions(
                self.planned_changes()
                    .is_some_and(|planned_changes| planned_changes.disruptions().next().is_some()),
            ),
            // The rollback in `CommitNode` restarts only services that have failed their health check.
            Self::CommitNode { .. }
            | Self::InitCluster { .. }
            | Self::WriteNodeRecord { .. }
            | Self::StageArtifact { .. }
            | Self::Await(_)
            | Self::Uncordon { .. }
            | Self::RunRolloutGate { .. }
            | Self::Backup { .. }
            | Self::MarkRemoved { .. }
            | Self::DeleteNode { .. }
            | Self::Check(_)
            | Self::Rotation(
                RotationStep::RefreshTokenSecrets
                | RotationStep::ReencryptSecrets
                | RotationStep::PruneTrustedCas,
            )
            | Self::Restore { step: RestoreStep::Unpack(_) | RestoreStep::SwapData, .. }
            | Self::Etcd(EtcdAction::Compact | EtcdAction::Disarm { .. } | EtcdAction::ClearRestoredAlarms) => {
                Default::default()
            }
        }
    }
}

fn declare_evictions(evicts_pods: bool) -> (Vec<Stop>, Vec<SafetyCheck>) {
    if evicts_pods {
        (vec![Stop::Pods], vec![SafetyCheck::Unavoidable(Stop::Pods)])
    } else {
        Default::default()
    }
}

/// Rejects a stop that no check covers, and an unavoidable stop that the operator is not asked about.
pub(super) fn validate_task(task: &Task<Action>) -> Result<()> {
    let (stops, checks) = task.action.declare_stops();
    let is_valid = |check: &&SafetyCheck| task.is_disruptive || !matches!(check, SafetyCheck::Unavoidable(_));
    match stops.into_iter().find(|stop| !checks.iter().filter(is_valid).any(|check| check.covers(*stop))) {
        Some(stop) => {
            Err(Error::internal(format!("the task `{}` would stop {stop:?} without a safety check", task.id)))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validate_task_rejects_stop_without_matching_check() {
        let (etcd, api) = (SafetyCheck::Redundancy(Server::Etcd), SafetyCheck::Redundancy(Server::Api));
        let outage = SafetyCheck::Unavoidable(Stop::Server(Server::Api));
        for (checks, is_disruptive, expected) in [
            (vec![etcd, api], true, true),
            (vec![etcd], true, false),
            (vec![etcd, SafetyCheck::PreviousGeneration], true, false),
            (vec![etcd, outage], true, true),
            (vec![etcd, outage], false, false),
        ] {
            let servers = ServerStops { stopped: Server::ALL.into(), checks };
            let action = Action::RunCommand { node: "m1".parse().unwrap(), command: String::new(), servers };
            let task = action.into_task("m1/run".into(), Vec::new(), is_disruptive);
            assert_eq!(validate_task(&task).is_ok(), expected, "{task:?}");
        }
    }
}
