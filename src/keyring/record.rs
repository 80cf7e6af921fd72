//! The cluster record, which holds the cluster's identity and every key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{keys::Keyring, random::generate_random_id, signer::Signer};
use crate::{
    inventory::Cluster,
    model::{AdoptionPhase, Digest, Error, ErrorKind, Result, Secret},
    pki::KeyFile,
    resource::record::{self, ClusterIdentity},
};

/// Format 2 adds optional fields to format 1. A kprov that ignored them would undo a rotation.
const FORMAT_VERSION: u32 = 2;

/// The contents of `cluster.json`.
#[derive(Serialize, Deserialize)]
pub struct ClusterRecord {
    #[serde(flatten)]
    pub identity: ClusterIdentity,
    pub keys: Keyring,
}

impl ClusterRecord {
    /// Generates and encodes the record of a new cluster. The record takes effect only when a master commits it.
    pub fn generate(cluster: &Cluster, own_ca: Option<Signer>) -> Result<Secret> {
        let identity = ClusterIdentity::new(generate_random_id()?, cluster);
        Self { identity, keys: Keyring::generate(own_ca)? }.encode()
    }

    /// Encodes the record with which the adoption of a cluster begins. `files` holds that cluster's keys.
    pub fn import(cluster: &Cluster, files: &BTreeMap<KeyFile, Secret>) -> Result<Secret> {
        let keys = Keyring::from_files(files).filter(|keys| keys.active.is_complete()).ok_or_else(|| {
            let fix = "check that each CA's key is the unencrypted RSA or ECDSA key of the first certificate in its file";
            Error::new("the cluster's keys cannot be used", fix).with_kind(ErrorKind::PreflightFailed)
        })?;
        // No member of an adopted cluster may ever bootstrap.
        let identity = ClusterIdentity {
            initial_members: BTreeMap::new(),
            ..ClusterIdentity::new(generate_random_id()?, cluster)
        };
        Self { identity, keys: Keyring { adoption: Some(AdoptionPhase::Converting), ..keys } }.encode()
    }

    /// Returns the record `text` in `phase`, as its next generation unless it is in that phase already.
    pub fn enter_adoption_phase(text: &Secret, phase: AdoptionPhase) -> Result<Secret> {
        let mut record = Self::decode(record::CLUSTER_PATH, text)?;
        if record.keys.adoption.is_none_or(|current| current == phase) {
            return Ok(text.clone());
        }
        (record.keys.adoption, record.keys.generation) = (Some(phase), record.keys.generation + 1);
        record.encode()
    }

    pub fn encode(&self) -> Result<Secret> {
        record::encode_with_format(self, FORMAT_VERSION).map(Secret::new)
    }

    /// Fails unless every key is present and each CA's key belongs to its certificate. `source` names the
    /// record in errors.
    pub fn decode(source: &str, text: &Secret) -> Result<Self> {
        let mut record: Self = record::decode_with_max_format(source, text.expose(), FORMAT_VERSION)?;
        record.keys.record_digest = Some(Digest::compute(text.expose()));
        if !record.keys.list_key_sets().all(|keys| keys.is_complete()) {
            return Err(record::create_damaged_error(source));
        }
        Ok(record)
    }

    /// Returns the record with which to restore a backup. If the `live` record is newer than the backup's, it is
    /// kept, so that retired keys get no access back, and only gains the keys that decrypt the snapshot.
    pub fn choose_for_restore(backup: &Secret, live: Option<&Secret>) -> Result<Secret> {
        // A restore installs only kprov's components, also from the backup that an adoption begins with.
        let backup = &Self::enter_adoption_phase(backup, AdoptionPhase::Complete)?;
        let Some(live) = live else { return Ok(backup.clone()) };
        let (old, mut current) =
            (Self::decode(record::CLUSTER_PATH, backup)?, Self::decode(record::CLUSTER_PATH, live)?);
        if current.identity.id != old.identity.id || current.keys.generation <= old.keys.generation {
            return Ok(backup.clone());
        }
        if current.keys.add_decryption_keys(&old.keys) { current.encode() } else { Ok(live.clone()) }
    }
}
