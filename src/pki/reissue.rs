//! Decides whether an issued certificate must be replaced.

use jiff::Timestamp;

use super::{
    certificate::{CertSpec, CertificateInfo},
    public_keys::PublicKeys,
};

impl CertSpec {
    /// The reason to replace `issued`, or `None` if it matches this spec and has a third of its lifetime left.
    pub fn find_reissue_reason(
        &self,
        issued: &CertificateInfo,
        keys: &PublicKeys,
        now: Timestamp,
    ) -> Option<String> {
        let ca = keys.ca_certificates.get(&self.issuer);
        if ca.is_none_or(|ca| ca.key_id != issued.issuer_key_id) {
            return Some("issued by another CA".into());
        }
        if issued.has_chain != (self.is_verified_by_pods() && keys.serves_cross_certificate()) {
            return Some("its chain changed".into());
        }
        if let Some(name) = self.subject_alt_names.difference(&issued.subject_alt_names).next() {
            return Some(format!("SAN {name} added"));
        }
        if let Some(name) = issued.subject_alt_names.difference(&self.subject_alt_names).next() {
            return Some(format!("SAN {name} removed"));
        }
        if (&self.user, &self.groups, &self.usages) != (&issued.user, &issued.groups, &issued.usages) {
            return Some("subject or key usages changed".into());
        }
        if issued.not_after <= now {
            return Some(format!("expired on {}", issued.not_after.strftime("%F")));
        }
        let lifetime = issued.not_after.duration_since(issued.not_before) - Self::BACKDATING;
        (issued.not_after.duration_since(now) < lifetime / 3)
            .then(|| format!("expires on {}", issued.not_after.strftime("%F")))
    }
}
