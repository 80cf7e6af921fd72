//! The progress of the adoption of a kubeadm cluster.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AdoptionPhase {
    /// Some components may still be kubeadm's.
    Converting,
    Complete,
    /// Some components may be kubeadm's again.
    Undoing,
}
