//! Each action's plan lines, progress title, estimated duration and timeout.

use std::time::Duration;

use super::{
    action::{
        Action, Condition, Converge, EtcdAction, EtcdJoinMode, RestoreStep, RotationStep, WorkloadTarget,
    },
    diff::Activation,
    object_action::{AddonOptions, PlannedChanges},
};
use crate::{
    k8s::set::ObjectSet,
    model::{Pool, Priority, RowKey, Task},
};

impl Action {
    /// Returns one plan line for each change that the action makes. Waits and checks have none.
    pub fn describe_changes(&self) -> Vec<String> {
        match self {
            Self::InitCluster { .. } => vec!["create the cluster's identity, CAs and keys".into()],
            Self::WriteNodeRecord { with_keys: true, .. } => {
                vec!["create or update the copy of the cluster's identity and keys".into()]
            }
            Self::WriteNodeRecord { .. } => vec!["create or update the node record".into()],
            Self::StageArtifact { artifact, .. } => vec![format!("fetch or upload {artifact}")],
            Self::Converge(converge) => converge.describe_changes(),
            Self::Register { changes, .. } => changes.clone(),
            Self::Apply(_) | Self::Install(_) | Self::RemoveAddon { .. } => self
                .planned_changes()
                .map(|planned_changes| planned_changes.changes.clone())
                .unwrap_or_default(),
            Self::Drain(drain) => ["cordon the node and evict its pods".into()]
                .into_iter()
                .chain(drain.losses.iter().map(ToString::to_string))
                .collect(),
            Self::Uncordon { .. } => vec!["uncordon the node".into()],
            Self::Etcd(action) => vec![match action {
                EtcdAction::Compact => "compact etcd's history".into(),
                EtcdAction::Defragment { .. } => "defragment etcd; this member pauses meanwhile".into(),
                EtcdAction::Disarm { all: false } => "disarm etcd's NOSPACE alarm".into(),
                EtcdAction::Disarm { all: true } => "disarm all of etcd's alarms".into(),
                EtcdAction::ClearRestoredAlarms => "clear any etcd alarm that the backup holds".into(),
                EtcdAction::RemoveMember(id) => format!("delete the etcd member {id}"),
            }],
            Self::Backup { .. } => vec!["create a backup on a master".into()],
            Self::RunCommand { .. } => vec!["run the `--run` command".into()],
            Self::Reboot { .. } => vec!["reboot".into()],
            Self::MarkRemoved { removed: true, .. } => {
                vec!["update the list of removed nodes: add this node".into()]
            }
            Self::MarkRemoved { .. } => {
                vec!["update the list of removed nodes: let this node join again".into()]
            }
            Self::LeaveEtcd { .. } => vec!["delete the node's etcd member".into()],
            Self::Wipe { backup_directory, .. } => {
                let backup_suffix =
                    if backup_directory.is_some() { ", and the backups that this master took" } else { "" };
                vec![format!(
                    "stop and delete everything that kprov installed on the node, with its pods and etcd's data{backup_suffix}"
                )]
            }
            Self::DeleteNode { .. } => vec!["delete the Node".into()],
            Self::Restore { step: RestoreStep::Unpack(_), .. } => vec!["unpack the backup's snapshot".into()],
            Self::Restore { step: RestoreStep::StopControlPlane { .. }, .. } => {
                vec!["stop etcd and the control plane".into()]
            }
            Self::Restore { step: RestoreStep::SwapData, .. } => {
                vec![
                    "update etcd's data from the backup, and keep any previous data in a renamed directory"
                        .into(),
                ]
            }
            Self::Rotation(step) => vec![step.describe().0.into()],
            Self::Adoption(step) => step.describe_changes(),
            Self::Await(_) | Self::RunRolloutGate { .. } | Self::CommitNode { .. } | Self::Check(_) => {
                Vec::new()
            }
        }
    }

    /// The planned changes to Kubernetes objects, for an action that applies, installs or deletes objects.
    pub fn planned_changes(&self) -> Option<&PlannedChanges> {
        match self {
            Self::Apply(apply) => Some(&apply.planned_changes),
            Self::Install(install) => Some(&install.planned_changes),
            Self::RemoveAddon { planned_changes, .. } => Some(planned_changes),
            _ => None,
        }
    }

    /// The objects that this action applies, once they are known.
    pub fn object_set(&self) -> Option<&ObjectSet> {
        match self {
            Self::Apply(apply) => Some(&apply.set),
            Self::Install(install) => install.set.as_ref()?.as_ref().ok(),
            _ => None,
        }
    }

    /// The options of the add-on that this action applies or installs.
    pub fn addon_options(&self) -> Option<&AddonOptions> {
        match self {
            Self::Apply(apply) => apply.addon.as_ref(),
            Self::Install(install) => Some(&install.addon),
            _ => None,
        }
    }

    /// Wraps this action in a task, with the action's title, estimated duration, timeout and pool.
    pub(super) fn into_task(self, id: String, rows: Vec<RowKey>, is_disruptive: bool) -> Task<Self> {
        let (title, estimate_seconds, timeout_minutes) = match &self {
            Self::InitCluster { .. } => ("creating the cluster's keys".into(), 0, 5),
            Self::WriteNodeRecord { with_keys: true, .. } => ("storing the cluster's keys".into(), 0, 5),
            Self::WriteNodeRecord { .. } => ("joining".into(), 0, 5),
            // SSH keepalives detect a dead connection; an upload over a slow one may take hours.
            Self::StageArtifact { artifact, .. } => (format!("transferring {artifact}"), 1, 240),
            Self::Converge(converge) => (
                converge.format_title(),
                if converge.part.policy.safety_check.is_some() { 4 } else { 1 },
                if converge.diff.missing_artifacts.is_empty() { 30 } else { 240 },
            ),
            Self::Register { .. } => ("registering the node".into(), 0, 10),
            // An add-on's task enforces its own `timeout`.
            Self::Apply(apply) => {
                ("applying objects".into(), 0, if apply.addon.is_some() { 7 * 24 * 60 } else { 60 })
            }
            Self::Install(_) => ("running helm".into(), 2, 7 * 24 * 60),
            Self::RemoveAddon { .. } => ("deleting objects".into(), 1, 7 * 24 * 60),
            Self::Await(Condition::WorkloadReady(target)) => match target {
                WorkloadTarget::CoreDns => ("waiting for CoreDNS".into(), 1, 15),
                WorkloadTarget::Traefik { .. } => ("waiting for Traefik".into(), 1, 15),
                WorkloadTarget::Addon { .. } => ("waiting for the add-on's pods".into(), 3, 7 * 24 * 60),
            },
            Self::Await(Condition::Healthy { unit, .. }) => (format!("waiting for {unit}"), 1, 15),
            Self::Await(Condition::NodeReported { .. }) => ("waiting for the node to be ready".into(), 1, 15),
            Self::Await(Condition::SingleVipHolder { .. }) => {
                ("checking which node holds the VIP".into(), 0, 15)
            }
            Self::Await(Condition::PoliciesAdmitted) => {
                ("waiting for NetworkPolicies to be admitted".into(), 1, 15)
            }
            Self::Await(Condition::Revoked { .. }) => {
                ("waiting for the revocation to take effect".into(), 1, 15)
            }
            Self::CommitNode { .. } => ("waiting for the node to report its change".into(), 1, 30),
            Self::Etcd(EtcdAction::Defragment { .. }) => ("defragmenting etcd".into(), 2, 30),
            Self::Etcd(_) => ("maintaining etcd".into(), 1, 60),
            Self::Check(_) => ("testing from inside pods".into(), 3, 30),
            // The executor limits a drain and a gate with the inventory's timeout.
            Self::Drain(_) => ("draining".into(), 3, 7 * 24 * 60),
            Self::RunRolloutGate { .. } => ("waiting for the rollout gate".into(), 1, 7 * 24 * 60),
            Self::Uncordon { .. } => ("uncordoning".into(), 0, 10),
            Self::Backup { .. } => ("taking a backup".into(), 1, 120),
            Self::RunCommand { .. } => ("running the `--run` command".into(), 1, 240),
            Self::Reboot { .. } => ("rebooting".into(), 30, 60),
            Self::MarkRemoved { .. } | Self::DeleteNode { .. } => {
                ("updating the list of nodes".into(), 0, 10)
            }
            Self::LeaveEtcd { .. } => ("leaving etcd".into(), 1, 10),
            Self::Wipe { .. } => ("wiping".into(), 3, 60),
            Self::Restore { .. } => ("restoring".into(), 1, 240),
            // These limit each of their waits, and their duration grows with the cluster.
            Self::Rotation(step) => (step.describe().1.into(), 3, 7 * 24 * 60),
            Self::Adoption(step) => (step.format_title(), 1, 7 * 24 * 60),
        };
        // `Check` handles cancellation itself, so that it can clean up. Disruptive tasks and `CommitNode` must
        // finish, so that every change is committed or rolled back.
        let must_finish = is_disruptive || matches!(self, Self::Check(_) | Self::CommitNode { .. });
        Task {
            id,
            rows,
            title,
            is_disruptive,
            is_interruptible: !must_finish,
            pool: match self {
                Self::StageArtifact { .. } => Some(Pool::Download),
                Self::Restore { step: RestoreStep::Unpack(_), .. } => Some(Pool::Upload),
                _ => None,
            },
            priority: Priority::Normal,
            estimated_duration: Duration::from_secs(estimate_seconds),
            timeout: Duration::from_secs(60 * timeout_minutes),
            action: self,
        }
    }
}

impl RotationStep {
    /// Returns the step's plan line and its progress title.
    pub(super) fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::RefreshTokenSecrets => ("replace the token in each token Secret", "replacing tokens"),
            Self::RestartPods(_) => (
                "evict each pod that holds the old CA bundle or an old token, behind its disruption budget",
                "restarting pods",
            ),
            Self::ReencryptSecrets => ("encrypt every Secret with the current key", "encrypting Secrets"),
            Self::PruneTrustedCas => {
                ("delete retired CAs from the trust of aggregated APIs", "deleting retired CAs")
            }
        }
    }
}

impl Converge {
    fn format_title(&self) -> String {
        let verb = match self.diff.activation {
            _ if !self.enabled => "removing",
            _ if self.predecessor.is_some() => "taking over",
            Activation::Start => "starting",
            Activation::Restart => "restarting",
            _ => "setting up",
        };
        format!("{verb} {}", self.part.name)
    }

    fn describe_changes(&self) -> Vec<String> {
        let diff = &self.diff;
        let mut lines: Vec<_> = diff.changes.iter().map(ToString::to_string).collect();
        lines.extend(diff.removed_service.iter().map(|unit| format!("stop {unit}")));
        lines.extend(diff.removed_paths.iter().map(|path| format!("delete {path}")));
        lines.extend(
            (self.join_mode == Some(EtcdJoinMode::JoinAsLearner))
                .then(|| "join etcd as a learner, then become a voter".into()),
        );
        lines.extend(
            self.checkpoints
                .iter()
                .map(|path| format!("delete {path}: a setting that it depends on changed")),
        );
        let unit = self.part.service.as_ref().unwrap_or(&self.part.name);
        let reason_suffix = if lines.is_empty() { ": its inputs changed since it last started" } else { "" };
        if let Some(predecessor) = self.predecessor.as_ref().filter(|_| diff.is_stale) {
            lines.push(format!("stop {predecessor}, and start {unit}"));
            return lines;
        }
        lines.extend(match diff.activation {
            Activation::None if diff.is_pending => {
                Some(format!("commit or roll back the interrupted change to {unit}"))
            }
            Activation::None => {
                lines.is_empty().then(|| format!("update the recorded state of {}", self.part.name))
            }
            Activation::Enable => Some(format!("enable {unit}: it would not start at boot")),
            Activation::Start if diff.last_record.is_some() => {
                Some(format!("start {unit}: it is not running"))
            }
            Activation::Start => Some(format!("start {unit}")),
            Activation::Reload if diff.last_record.is_some() => {
                Some(format!("reload {}{reason_suffix}", self.part.name))
            }
            Activation::Reload => {
                lines.is_empty().then(|| format!("reload {unit}: its state is not recorded"))
            }
            Activation::Restart => Some(format!("restart {unit}{reason_suffix}")),
        });
        lines
    }
}
