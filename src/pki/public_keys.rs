//! The non-secret view of the cluster's keys.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    certificate::CertificateInfo,
    keys::{Ca, KeyFile},
    rotation::{Rotation, RotationPhase, RotationScope},
};
use crate::model::{AdoptionPhase, Digest};

/// What planners know about the cluster's keys. Empty before bootstrap.
#[derive(Clone, Debug, Default)]
pub struct PublicKeys {
    /// The generation of the cluster record.
    pub generation: u64,
    pub digests: BTreeMap<KeyFile, Digest>,
    /// The current signing certificate of each CA.
    pub ca_certificates: BTreeMap<Ca, CertificateInfo>,
    /// When the first certificate of each CA's chain expires.
    pub ca_expiry_times: BTreeMap<Ca, Timestamp>,
    pub latest_rotation: Option<Rotation>,
    /// The cluster CA that is trusted during a rotation, but does not sign.
    pub standby_ca: Option<CertificateInfo>,
    /// Whether the old cluster CA has cross-signed the new one.
    pub is_cross_signed: bool,
    /// `None` for a cluster that kprov created.
    pub adoption: Option<AdoptionPhase>,
}

impl PublicKeys {
    pub fn get_unfinished_rotation(&self) -> Option<Rotation> {
        self.latest_rotation.filter(|rotation| rotation.phase != RotationPhase::Complete)
    }

    fn is_in_phase(&self, phase: RotationPhase) -> bool {
        self.latest_rotation.is_some_and(|rotation| rotation.phase == phase)
    }

    /// Whether the cluster CA's serving certificates include the cross-signed certificate now.
    pub fn serves_cross_certificate(&self) -> bool {
        self.is_cross_signed && self.is_in_phase(RotationPhase::Switch)
    }

    /// The signing and the standby cluster CA.
    pub fn list_trusted_cluster_cas(&self) -> impl Iterator<Item = &CertificateInfo> {
        self.ca_certificates.get(&Ca::Cluster).into_iter().chain(&self.standby_ca)
    }

    /// The cluster CA that the rotation has yet to retire.
    pub fn get_retiring_cluster_ca(&self) -> Option<&CertificateInfo> {
        let standby = self.standby_ca.as_ref()?;
        if self.is_in_phase(RotationPhase::Trust) {
            self.ca_certificates.get(&Ca::Cluster)
        } else {
            Some(standby)
        }
    }

    /// Whether `phase` of the rotation ends with a restart of pods. Many clients read the CA bundle only at startup,
    /// and need the cross-signed certificate to verify a server after the switch.
    pub fn restarts_pods_in(&self, phase: RotationPhase) -> bool {
        let replaces_token_key = self
            .latest_rotation
            .is_some_and(|rotation| rotation.scope.includes(RotationScope::ServiceAccount));
        match phase {
            RotationPhase::Trust => self.standby_ca.is_some() && !self.is_cross_signed,
            RotationPhase::Switch => replaces_token_key || self.is_cross_signed,
            _ => false,
        }
    }
}
