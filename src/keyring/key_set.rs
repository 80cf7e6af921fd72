//! One key of each kind: the three CAs, the service account key and the encryption key.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::{
    random::{generate_random_bytes, generate_random_id},
    signer::Signer,
};
use crate::{
    model::{Result, Secret},
    pki::{Ca, KeyFile},
};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KeySet {
    #[serde(rename = "authorities")]
    pub certificate_authorities: BTreeMap<Ca, Signer>,
    pub service_accounts: Signer,
    /// The first key encrypts.
    pub encryption: Vec<EncryptionKey>,
    /// The encryption providers of an adopted cluster, which stand in for `encryption` until its first rotation.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub imported_providers: Vec<serde_json::Value>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct EncryptionKey {
    pub name: String,
    secret: String,
}

impl EncryptionKey {
    /// The name is random, so that it also differs from that of every key in a backup.
    pub fn generate() -> Result<Self> {
        let secret = BASE64_STANDARD.encode(generate_random_bytes::<32>()?);
        Ok(Self { name: format!("key-{}", generate_random_id()?), secret })
    }
}

impl KeySet {
    /// Generates every key, except the cluster CA if `own_ca` is set.
    pub fn generate(own_ca: Option<Signer>) -> Result<Self> {
        let generate_ca = |ca: Ca| Ok((ca, Signer::generate_ca(ca.common_name())?));
        let mut certificate_authorities: BTreeMap<_, _> =
            Ca::ALL.into_iter().map(generate_ca).collect::<Result<_>>()?;
        certificate_authorities.extend(own_ca.map(|signer| (Ca::Cluster, signer)));
        Ok(Self {
            certificate_authorities,
            service_accounts: Signer::generate_token_key()?,
            encryption: vec![EncryptionKey::generate()?],
            imported_providers: Vec::new(),
        })
    }

    /// Parses a master's key files. Returns `None` if one is missing or malformed.
    pub fn from_files(files: &BTreeMap<KeyFile, Secret>) -> Option<Self> {
        let read_signer = |key_file, trust_file| {
            let trusted = files.get(&trust_file)?.expose();
            let issuers =
                files.get(&KeyFile::ServerTrustBundle).and_then(|chain| chain.expose().strip_prefix(trusted));
            Some(Signer {
                key: files.get(&key_file)?.expose().into(),
                trusted: vec![trusted.into()],
                issuers: issuers.unwrap_or_default().into(),
            })
        };
        let ca_signers =
            Ca::ALL.map(|ca| Some((ca, read_signer(KeyFile::SigningKey(ca), KeyFile::TrustBundle(ca))?)));
        let mut config: serde_json::Value =
            serde_json::from_str(files.get(&KeyFile::EncryptionConfig)?.expose()).ok()?;
        let providers = std::mem::take(config.pointer_mut("/resources/0/providers")?.as_array_mut()?);
        let (encryption, imported_providers) = match &providers[..] {
            [provider] if provider["secretbox"].is_object() => {
                (Vec::deserialize(&provider["secretbox"]["keys"]).ok()?, Vec::new())
            }
            _ => (Vec::new(), providers),
        };
        Some(Self {
            certificate_authorities: ca_signers.into_iter().collect::<Option<_>>()?,
            service_accounts: read_signer(
                KeyFile::ServiceAccountPrivateKey,
                KeyFile::ServiceAccountPublicKey,
            )?,
            encryption,
            imported_providers,
        })
    }

    /// Whether every key is present, and each CA's key belongs to its certificate.
    pub fn is_complete(&self) -> bool {
        Ca::ALL.iter().all(|ca| self.certificate_authorities.get(ca).is_some_and(Signer::has_matching_key))
            && !self.service_accounts.key.is_empty()
            && !self.service_accounts.trusted.is_empty()
            && self.encryption.len() + self.imported_providers.len() > 0
    }

    pub fn get_ca(&self, ca: Ca) -> &Signer {
        &self.certificate_authorities[&ca]
    }
}
