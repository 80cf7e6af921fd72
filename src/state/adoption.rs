//! Queries on the progress of an adoption.

use super::{facts::Facts, machine::ActiveState};
use crate::{
    model::{AdoptionPhase, Error, ErrorKind, Result},
    resource::adoption::{STATIC_PODS, get_manifest_path, get_unit_name},
};

/// The reason of the errors for a manifest that has reappeared after the adoption.
pub const RETURNED_STATIC_POD: &str = "an adopted node has a static pod of kubeadm's control plane again";

impl Facts {
    /// Whether every reachable machine has its adoption record.
    pub fn has_all_adoption_records(&self) -> bool {
        self.reachable_machines().all(|(_, machine)| machine.adoption.is_some())
    }

    pub fn is_adopting(&self) -> bool {
        self.keys.adoption == Some(AdoptionPhase::Converting)
    }

    /// Fails while kubeadm and kprov each run a part of the cluster. The nodes' records show that too, in case the
    /// cluster record was lost.
    pub fn require_no_unfinished_adoption(&self) -> Result<()> {
        let has_predecessor = self
            .reachable_machines()
            .any(|(_, machine)| machine.list_static_pods().next().is_some() && machine.adoption.is_some());
        let reason = match self.keys.adoption {
            Some(AdoptionPhase::Undoing) => "the cluster is partly given back to kubeadm",
            Some(AdoptionPhase::Converting) => "the adoption of the cluster is unfinished",
            _ if has_predecessor => RETURNED_STATIC_POD,
            _ => return Ok(()),
        };
        let fix = "run `kprov adopt INVENTORY` to take the cluster over, or add `--undo` to give it back";
        Err(Error::new(reason, fix).with_kind(ErrorKind::Conflict))
    }

    /// Marks the unit of each component that runs as a static pod as running, so that it is measured and protected
    /// like one of kprov's.
    pub fn mark_static_pods_running(&mut self) {
        for machine in self.machines.values_mut().flatten() {
            for part in machine.list_static_pods().collect::<Vec<_>>() {
                machine.units.entry(get_unit_name(part)).or_default().active_state = ActiveState::Running;
            }
        }
    }
}

impl super::machine::Machine {
    /// Whether the machine was adopted, and has a component that kprov has not taken over.
    pub fn has_predecessor(&self) -> bool {
        self.adoption.as_ref().is_some_and(|adoption| {
            self.list_static_pods().next().is_some()
                || adoption.predecessors.keys().any(|part| !self.parts.contains_key(part))
        })
    }

    /// The parts whose component has a static pod manifest of kubeadm's on this machine.
    pub fn list_static_pods(&self) -> impl Iterator<Item = &'static str> {
        STATIC_PODS
            .into_iter()
            .map(|(part, _)| part)
            .filter(|part| self.files.contains_key(&get_manifest_path(part)))
    }
}
