//! The transitions of a key rotation. Each gives the keyring its next generation.

use jiff::Timestamp;

use super::{key_set::EncryptionKey, keys::Keyring, signer::Signer};
use crate::{
    model::{Error, Result},
    pki::{Ca, Rotation, RotationPhase, RotationScope},
};

/// The cluster CA after a rotation whose scope includes it.
pub enum NewCa {
    Generated,
    Imported(Signer),
    Unchanged,
}

impl Keyring {
    /// Adds new keys for `scope` as standby keys.
    pub fn begin_rotation(&mut self, scope: RotationScope, new_ca: NewCa) -> Result<()> {
        if self.standby.is_some() {
            return Err(Error::internal("a rotation is already in progress"));
        }
        self.generation += 1;
        let mut new_keys = self.active.clone();
        for ca in Ca::ALL.into_iter().filter(|ca| scope.includes(*ca)) {
            let signer = match (ca, &new_ca) {
                (Ca::Cluster, NewCa::Unchanged) => continue,
                (Ca::Cluster, NewCa::Imported(signer)) => signer.clone(),
                // A distinct name keeps TLS libraries from choosing the wrong one of the two trusted CAs.
                _ => Signer::generate_ca(&format!("{}-{}", ca.common_name(), self.generation))?,
            };
            if ca == Ca::Cluster {
                self.cross_certificate = self.active.get_ca(ca).cross_sign(&signer)?;
            }
            new_keys.certificate_authorities.insert(ca, signer);
        }
        if scope.includes(RotationScope::ServiceAccount) {
            new_keys.service_accounts = Signer::generate_token_key()?;
        }
        if scope.includes(RotationScope::Encryption) {
            new_keys.encryption = vec![EncryptionKey::generate()?];
            new_keys.imported_providers.clear();
        }
        self.standby = Some(new_keys);
        self.rotation = Some(Rotation { scope, phase: RotationPhase::Trust, started: Timestamp::now() });
        Ok(())
    }

    /// Enters the next phase. Every node must have completed the current one.
    pub fn advance_rotation(&mut self) -> Result<()> {
        match (self.rotation.map(|rotation| (rotation.phase, rotation.scope)), &mut self.standby) {
            (Some((RotationPhase::Trust, _)), Some(standby)) => {
                std::mem::swap(&mut self.active, standby);
                self.enter_phase(RotationPhase::Switch);
            }
            (Some((RotationPhase::Switch, scope)), _) => {
                if scope.includes(RotationScope::Encryption) {
                    self.restored_encryption_keys.clear();
                    self.restored_providers.clear();
                }
                self.enter_phase(RotationPhase::Retire);
            }
            (Some((RotationPhase::Retire, _)), _) => self.enter_phase(RotationPhase::Complete),
            (Some((RotationPhase::Abort, _)), _) => {
                (self.generation, self.rotation) = (self.generation + 1, None)
            }
            _ => return Err(Error::internal("no rotation is in progress")),
        }
        Ok(())
    }

    /// Deletes the new keys. Fails after the switch.
    pub fn abort_rotation(&mut self) -> Result<()> {
        if self.rotation.is_none_or(|rotation| rotation.phase != RotationPhase::Trust) {
            return Err(Error::internal("only the trust phase can be aborted"));
        }
        self.enter_phase(RotationPhase::Abort);
        Ok(())
    }

    fn enter_phase(&mut self, phase: RotationPhase) {
        self.generation += 1;
        self.rotation = self.rotation.map(|rotation| Rotation { phase, ..rotation });
        if phase != RotationPhase::Switch {
            (self.standby, self.cross_certificate) = (None, None);
        }
    }

    /// Adds the encryption keys of `other` that this keyring lacks, for decryption only. Returns whether it added any.
    pub(super) fn add_decryption_keys(&mut self, other: &Self) -> bool {
        let known_keys = self.list_encryption_keys();
        let missing_keys: Vec<_> = other
            .list_encryption_keys()
            .into_iter()
            .filter(|key| !known_keys.contains(key))
            .cloned()
            .collect();
        let known_providers = self.list_encryption_providers();
        let imported_providers =
            other.list_key_sets().flat_map(|keys| &keys.imported_providers).chain(&other.restored_providers);
        let missing_providers: Vec<_> =
            imported_providers.filter(|provider| !known_providers.contains(provider)).cloned().collect();
        let is_changed = !missing_keys.is_empty() || !missing_providers.is_empty();
        self.restored_providers.extend(missing_providers);
        self.generation += u64::from(is_changed);
        self.restored_encryption_keys.extend(missing_keys);
        is_changed
    }
}
