//! Plans the task that converges one part: its need for confirmation, its safety checks and its rollback.

use std::collections::HashMap;

use super::{
    action::{Action, Condition, Converge, EtcdJoinMode, PreviousGeneration},
    builder::PlanBuilder,
    diff::{Activation, Diff},
    quorum,
    safety_check::{SafetyCheck, Stop},
};
use crate::{
    inventory::Node,
    resource::{CommitCondition, Content, File, Part, Resource, Server, adoption::Predecessor},
    state::{Facts, Machine, ServiceHealth, UnitState},
};

/// How a part's task is ordered in the rollout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sequencing {
    /// The task interrupts a running service, so it waits for its node's batch.
    Rolling,
    /// The task starts a stopped service with changed inputs, or finishes an interrupted change. It starts
    /// immediately, and must succeed before the same stage changes another node.
    Prerequisite,
    /// The rollout does not order the task.
    Unordered,
}

/// The action for one part, and how the rollout treats its task.
pub(super) struct PartPlan {
    pub action: Action,
    pub is_disruptive: bool,
    pub sequencing: Sequencing,
}

/// Chooses the [`PartPlan`] for each part of one node.
pub(super) struct PartPlanner<'a, 'b> {
    pub builder: &'a mut PlanBuilder<'b>,
    pub node: &'a Node,
    pub machine: &'a Machine,
    /// How many of the node's parts own each path.
    pub owner_counts: &'a HashMap<String, usize>,
}

impl PartPlanner<'_, '_> {
    /// Plans the action that applies `diff` to `part`. Returns `None` if `part` is up to date and healthy.
    pub fn plan_part(&mut self, part: Part, mut diff: Diff, enabled: bool) -> Option<PartPlan> {
        if let Some(predecessor) = self.find_predecessor(&part, &diff) {
            return Some(self.plan_handover(part, diff, predecessor));
        }
        let server = part.policy.safety_check;
        let join_mode =
            server.filter(|server| *server == Server::Etcd).and_then(|_| self.find_join_mode(&diff));
        if join_mode == Some(EtcdJoinMode::JoinAsLearner) {
            diff.activation = Activation::Start;
        }
        if diff.is_empty() && join_mode.is_none() {
            return self.plan_health_wait(part);
        }
        let changes_disruptive_file =
            diff.changes_any_path(&part.disruptive_paths) && diff.last_record.is_some();
        let interrupts = diff.activation == Activation::Restart && self.is_in_service(&diff, server)
            || changes_disruptive_file && diff.activation != Activation::Start;
        let is_fresh_member =
            matches!(join_mode, Some(EtcdJoinMode::InitialMember | EtcdJoinMode::JoinAsLearner))
                && diff.activation == Activation::Start;
        let previous_generation =
            (enabled && !is_fresh_member).then(|| self.find_previous_generation(&part, &diff)).flatten();
        let affects_node =
            diff.activation != Activation::Reload || changes_disruptive_file || diff.is_pending;
        let mut converge = Converge {
            node: self.node.name.clone(),
            enabled,
            join_mode,
            safety_checks: Vec::new(),
            defers_commit: part.policy.proof == CommitCondition::NodeReady
                && previous_generation.is_some()
                && affects_node
                && self.builder.facts.restored_backup.is_none(),
            previous_generation,
            checkpoints: self.list_stale_checkpoints(&part, &diff),
            replaces_expired_certificates: self.replaces_expired_certificates(&diff),
            predecessor: None,
            part,
            diff,
        };
        converge.safety_checks = self.choose_safety_checks(&converge);
        let is_disruptive = interrupts || converge.diff.removed_service.is_some();
        // An etcd member with an expired certificate rejects a renewed peer, so all members restart together.
        let sequencing = if converge.replaces_expired_certificates {
            Sequencing::Unordered
        } else if is_disruptive {
            Sequencing::Rolling
        } else if converge.previous_generation.is_some()
            && (converge.diff.activation == Activation::Start || converge.diff.is_pending)
        {
            Sequencing::Prerequisite
        } else {
            Sequencing::Unordered
        };
        Some(PartPlan { action: Action::Converge(converge.into()), is_disruptive, sequencing })
    }

    /// Returns what runs, or may run, in place of the part's service during an adoption.
    fn find_predecessor(&self, part: &Part, diff: &Diff) -> Option<Predecessor> {
        let adoption = self.machine.adoption.as_ref().filter(|_| self.builder.facts.is_adopting())?;
        let has_static_pod = self.machine.list_static_pods().any(|name| name == part.name);
        adoption
            .predecessors
            .get(&part.name)
            .filter(|_| diff.last_record.is_none() || diff.is_pending || has_static_pod)
            .cloned()
    }

    /// Plans the replacement of `predecessor` by the part's service. The rollback restores the predecessor.
    fn plan_handover(&mut self, part: Part, mut diff: Diff, predecessor: Predecessor) -> PartPlan {
        if self.machine.list_static_pods().any(|name| name == part.name) {
            (diff.is_stale, diff.activation) = (true, Activation::Restart);
        }
        // The claims hold the originals.
        diff.edited_paths.clear();
        let owned_paths = part.resources.iter().flat_map(Resource::list_paths);
        let added_paths = owned_paths
            .filter(|path| self.owner_counts.get(path) == Some(&1))
            .chain(predecessor.list_paths())
            .collect();
        let mut converge = Converge {
            node: self.node.name.clone(),
            enabled: true,
            join_mode: None,
            safety_checks: Vec::new(),
            defers_commit: part.policy.proof == CommitCondition::NodeReady,
            previous_generation: Some(PreviousGeneration { paths: Vec::new(), added_paths }),
            checkpoints: Vec::new(),
            replaces_expired_certificates: false,
            predecessor: Some(predecessor),
            part,
            diff,
        };
        converge.safety_checks = self.choose_safety_checks(&converge);
        PartPlan {
            action: Action::Converge(converge.into()),
            is_disruptive: true,
            sequencing: Sequencing::Rolling,
        }
    }

    /// Whether the part's service may be serving the cluster. A service that predates the node's first deploy
    /// is not.
    fn is_in_service(&self, diff: &Diff, server: Option<Server>) -> bool {
        diff.last_record.is_some()
            || server.is_some()
            || ["etcd", "containerd", "kubelet"]
                .iter()
                .any(|component| self.machine.get_component_version(component).is_some())
    }

    /// Plans a wait for the service of an unchanged `part`. Returns `None` if it has no service or is
    /// healthy.
    fn plan_health_wait(&mut self, part: Part) -> Option<PartPlan> {
        let (node, unit) = (self.node.name.clone(), part.service?);
        if self.builder.facts.service_health(&node, &unit) == ServiceHealth::Healthy {
            return None;
        }
        let must_stabilize = self.machine.units.get(&unit).is_some_and(UnitState::is_crash_looping);
        let condition = Condition::Healthy {
            node,
            unit,
            readiness_probes: part.readiness_probes,
            server: part.policy.safety_check,
            must_stabilize,
        };
        Some(PartPlan {
            action: Action::Await(condition),
            is_disruptive: false,
            sequencing: Sequencing::Unordered,
        })
    }

    /// Returns the files to save for a rollback, or `None` if the change has no working state to return to.
    fn find_previous_generation(&self, part: &Part, diff: &Diff) -> Option<PreviousGeneration> {
        let was_started =
            diff.last_record.is_some() || diff.is_pending || diff.activation == Activation::Restart;
        let is_activated = part.service.is_some() || part.reload.is_some();
        if !(was_started && is_activated && (diff.is_stale || diff.is_pending)) {
            return None;
        }
        let owned_paths = part.resources.iter().flat_map(Resource::list_paths);
        let paths: Vec<_> = match &diff.last_record {
            Some(last_record) => last_record.paths().cloned().collect(),
            None => owned_paths.clone().filter(|path| self.machine.files.contains_key(path)).collect(),
        };
        let added_paths = owned_paths
            .filter(|path| !paths.contains(path) && self.owner_counts.get(path) == Some(&1))
            .collect();
        Some(PreviousGeneration { paths, added_paths })
    }

    /// Returns a safety check for each service that `converge` may stop.
    fn choose_safety_checks(&mut self, converge: &Converge) -> Vec<SafetyCheck> {
        let stop = converge.stop_target();
        let check = match (converge.diff.activation, stop) {
            (Activation::Start, _) => converge.previous_generation.as_ref().map(|_| SafetyCheck::StillDown),
            (Activation::Restart, Stop::Server(_)) if converge.replaces_expired_certificates => {
                Some(SafetyCheck::Unavoidable(stop))
            }
            (Activation::Restart, Stop::Server(server)) => {
                Some(self.builder.choose_safety_check(server, &converge.node))
            }
            (Activation::Restart, _) => Some(SafetyCheck::PreviousGeneration),
            _ => None,
        };
        check
            .into_iter()
            .chain(converge.diff.removed_service.as_ref().map(|_| SafetyCheck::Unavoidable(Stop::Service)))
            .collect()
    }

    /// Whether `diff` replaces an expired certificate while no API server is serving.
    fn replaces_expired_certificates(&self, diff: &Diff) -> bool {
        let facts = self.builder.facts;
        !diff.changes.is_empty()
            && facts.list_serving_nodes(Server::Api).next().is_none()
            && self.machine.list_certificates().any(|(path, issued)| {
                issued.not_after <= facts.now && diff.changes_any_path(std::slice::from_ref(path))
            })
    }

    /// Returns the paths of the checkpoint files that the configuration changes in `diff` invalidate.
    fn list_stale_checkpoints(&self, part: &Part, diff: &Diff) -> Vec<String> {
        let rewrites: Vec<_> = (diff.changes.iter())
            .filter_map(|change| match &change.resource {
                Resource::File(File { path, content: Content::Inline(new), .. }) => {
                    Some((self.machine.file_contents.get(path)?, str::from_utf8(&new.bytes).ok()?))
                }
                _ => None,
            })
            .collect();
        let checkpoints = part.policy.checkpoints.iter();
        let stale = checkpoints
            .filter(|checkpoint| rewrites.iter().any(|(old, new)| checkpoint.is_invalidated(old, new)));
        stale.map(|checkpoint| checkpoint.path.clone()).collect()
    }

    /// Returns how this node's etcd enters the cluster, or `None` for an established or restored member.
    fn find_join_mode(&self, diff: &Diff) -> Option<EtcdJoinMode> {
        let (facts, node): (&Facts, _) = (self.builder.facts, self.node);
        let is_initial_member = facts
            .identity()
            .is_none_or(|identity| identity.initial_members.get(&node.name) == Some(&node.address));
        let is_not_voter = facts.etcd.members.as_known().is_some_and(|members| {
            quorum::find_member(members, &node.name, Some(node.address))
                .is_none_or(|member| member.is_learner)
        });
        if facts.restored_backup.is_some() {
            None
        } else if is_initial_member && !facts.is_bootstrapped() {
            Some(EtcdJoinMode::InitialMember)
        } else if !self.machine.has_etcd_data {
            Some(EtcdJoinMode::JoinAsLearner)
        } else {
            (diff.last_record.is_none() || is_not_voter).then_some(EtcdJoinMode::ResumeJoin)
        }
    }
}
