//! The cluster's keys, held in memory for one run, and the certificates issued with them.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::{
    key_set::{EncryptionKey, KeySet},
    signer::Signer,
};
use crate::{
    model::{AdoptionPhase, Context, Digest, Result, Secret},
    pki::{Ca, CertSpec, KeyFile, PublicKeys, Rotation, RotationPhase, kubeconfig::Kubeconfig},
};

const PEM_END: &str = "-----END CERTIFICATE-----\n";

/// The cluster's CAs, service account key and encryption keys. It omits `Debug` so that keys cannot be logged.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keyring {
    /// Increases with every change. Among the masters' records, the highest is current.
    #[serde(default)]
    pub generation: u64,
    /// The keys that sign and encrypt.
    #[serde(flatten)]
    pub(super) active: KeySet,
    /// The keys that are only trusted: a rotation's new keys before the switch, and the old ones after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) standby: Option<KeySet>,
    /// The new cluster CA, signed by the old one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cross_certificate: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rotation: Option<Rotation>,
    /// Retired keys that decrypt the Secrets of a restored backup.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) restored_encryption_keys: Vec<EncryptionKey>,
    /// Retired providers of an adopted cluster that decrypt the Secrets of a restored backup.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) restored_providers: Vec<Value>,
    /// `None` for a cluster that kprov created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) adoption: Option<AdoptionPhase>,
    /// The digest of the cluster record that the keys were decoded from.
    #[serde(skip)]
    pub(super) record_digest: Option<Digest>,
}

/// A PEM certificate and its private key.
pub struct Credential {
    pub certificate: String,
    pub key: Secret,
}

impl From<KeySet> for Keyring {
    fn from(active: KeySet) -> Self {
        let (generation, standby, cross_certificate, rotation, restored_encryption_keys, record_digest) =
            Default::default();
        Self {
            generation,
            active,
            standby,
            cross_certificate,
            rotation,
            restored_encryption_keys,
            restored_providers: Vec::new(),
            adoption: None,
            record_digest,
        }
    }
}

impl Keyring {
    /// Generates every key, except the cluster CA if `own_ca` is set.
    pub fn generate(own_ca: Option<Signer>) -> Result<Self> {
        KeySet::generate(own_ca).map(Self::from)
    }

    /// The inverse of [`Self::render_file`]. Returns `None` if a file is missing or malformed.
    pub fn from_files(files: &BTreeMap<KeyFile, Secret>) -> Option<Self> {
        KeySet::from_files(files).map(Self::from)
    }

    /// Whether an adoption or its undo is in progress.
    pub fn is_shared_with_kubeadm(&self) -> bool {
        self.adoption.is_some_and(|phase| phase != AdoptionPhase::Complete)
    }

    pub(super) fn list_key_sets(&self) -> impl Iterator<Item = &KeySet> {
        [&self.active].into_iter().chain(&self.standby)
    }

    /// The signer that `select` picks from the active keys, then the standby one if it differs.
    fn list_signers(&self, select: impl Fn(&KeySet) -> &Signer) -> Vec<&Signer> {
        let mut signers: Vec<_> = self.list_key_sets().map(select).collect();
        signers.dedup();
        signers
    }

    fn render_bundle(&self, select: impl Fn(&KeySet) -> &Signer) -> String {
        self.list_signers(select).iter().map(|signer| signer.trusted.concat()).collect()
    }

    /// The key that encrypts, then those that only decrypt.
    pub(super) fn list_encryption_keys(&self) -> Vec<&EncryptionKey> {
        let standby = self.standby.iter().flat_map(|keys| &keys.encryption);
        let standby = standby.filter(|key| !self.active.encryption.contains(key));
        self.active.encryption.iter().chain(standby).chain(&self.restored_encryption_keys).collect()
    }

    /// The API server's encryption providers, of which the first encrypts.
    pub(super) fn list_encryption_providers(&self) -> Vec<Value> {
        let keys = self.list_encryption_keys();
        let mut providers = self.active.imported_providers.clone();
        providers.extend((!keys.is_empty()).then(|| json!({ "secretbox": { "keys": keys } })));
        let standby = self.standby.iter().flat_map(|keys| &keys.imported_providers);
        for provider in standby.chain(&self.restored_providers) {
            if !providers.contains(provider) {
                providers.push(provider.clone());
            }
        }
        providers
    }

    pub fn has_restored_encryption_keys(&self) -> bool {
        !self.restored_encryption_keys.is_empty() || !self.restored_providers.is_empty()
    }

    /// The prefix in etcd of each Secret that the active key has encrypted.
    pub fn format_encryption_prefix(&self) -> String {
        let providers = self.list_encryption_providers();
        let first_key = providers[0]
            .as_object()
            .into_iter()
            .flatten()
            .find_map(|(kind, provider)| Some((kind, provider["keys"][0]["name"].as_str()?)));
        // The `identity` provider has no key, and stores plain Protobuf.
        first_key.map_or("k8s\0".into(), |(kind, name)| format!("k8s:enc:{kind}:v1:{name}:"))
    }

    /// The `kid` header of each token that the active service account key has signed.
    pub fn compute_token_key_id(&self) -> Result<String> {
        let public_key = pem::parse(&self.active.service_accounts.trusted[0])
            .or_internal_error("cannot parse the public service account key")?;
        Ok(BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(public_key.contents())))
    }

    /// Returns the contents that `file` has on a node.
    pub fn render_file(&self, file: KeyFile) -> Result<Secret> {
        Ok(Secret::new(match file {
            KeyFile::TrustBundle(ca) => self.render_bundle(|keys| keys.get_ca(ca)),
            KeyFile::SigningKey(ca) => self.active.get_ca(ca).key.clone(),
            KeyFile::SigningCertificate => {
                let mut certificates = self.active.get_ca(Ca::Cluster).trusted[0].split_inclusive(PEM_END);
                certificates.next().unwrap_or_default().into()
            }
            KeyFile::ServerTrustBundle => {
                let signers = self.list_signers(|keys| keys.get_ca(Ca::Cluster));
                let issuers: String = signers.iter().map(|signer| signer.issuers.as_str()).collect();
                self.render_bundle(|keys| keys.get_ca(Ca::Cluster)) + &issuers
            }
            KeyFile::ServiceAccountPrivateKey => self.active.service_accounts.key.clone(),
            KeyFile::ServiceAccountPublicKey => self.render_bundle(|keys| &keys.service_accounts),
            KeyFile::RecordDigest => {
                self.record_digest.map(|digest| format!("{digest}\n")).unwrap_or_default()
            }
            KeyFile::EncryptionConfig => {
                let resources =
                    json!([{ "resources": ["secrets"], "providers": self.list_encryption_providers() }]);
                let config = json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": resources });
                format!("{config:#}\n")
            }
        }))
    }

    /// Returns the non-secret data that planning needs.
    pub fn to_public_keys(&self) -> Result<PublicKeys> {
        let standby_ca = self.list_signers(|keys| keys.get_ca(Ca::Cluster)).into_iter().nth(1);
        let mut keys = PublicKeys {
            generation: self.generation,
            latest_rotation: self.rotation,
            adoption: self.adoption,
            standby_ca: standby_ca.map(Signer::parse_certificate).transpose()?,
            is_cross_signed: self.cross_certificate.is_some(),
            ..PublicKeys::default()
        };
        for (file, _) in KeyFile::ALL {
            keys.digests.insert(file, Digest::compute(self.render_file(file)?.expose()));
        }
        for (ca, signer) in &self.active.certificate_authorities {
            keys.ca_certificates.insert(*ca, signer.parse_certificate()?);
            let seconds = signer.map_chain(|certificate| certificate.validity().not_after.timestamp());
            let expiry_time =
                seconds.into_iter().filter_map(|second| Timestamp::from_second(second).ok()).min();
            keys.ca_expiry_times.insert(*ca, expiry_time.unwrap_or(Timestamp::MAX));
        }
        Ok(keys)
    }

    /// Generates a key pair and signs a certificate for it as `spec` describes.
    pub fn issue_certificate(&self, spec: &CertSpec) -> Result<Credential> {
        let (mut certificate, key) = self.active.get_ca(spec.issuer).issue_certificate(spec)?;
        if spec.is_verified_by_pods()
            && self.rotation.is_some_and(|rotation| rotation.phase == RotationPhase::Switch)
        {
            certificate.extend(self.cross_certificate.as_deref());
        }
        Ok(Credential { certificate, key: Secret::new(key) })
    }

    /// Renders a kubeconfig for the `server` URL with a newly issued client certificate.
    pub fn issue_kubeconfig(&self, cluster: &str, server: &str, spec: &CertSpec) -> Result<Secret> {
        let Credential { certificate, key } = &self.issue_certificate(spec)?;
        let trust_bundle = self.render_file(KeyFile::ServerTrustBundle)?;
        Ok(Kubeconfig {
            cluster,
            server,
            user: &spec.user,
            ca_bundle: trust_bundle.expose(),
            certificate,
            key,
        }
        .render())
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::pki::CertificateInfo;

    #[test]
    fn certificate_is_renewed_only_for_expiry_ca_change_or_new_name() {
        let keyring = Keyring::generate(None).unwrap();
        let groups = ["one", "two", "drei, \"ü\""].map(String::from).into();
        let mut spec = CertSpec::for_client(Ca::Cluster, "someone", groups, SignedDuration::from_hours(30));
        spec.subject_alt_names = ["192.0.2.1", "2001:db8::1", "api.example.com"].map(String::from).into();
        let issued =
            CertificateInfo::parse(keyring.issue_certificate(&spec).unwrap().certificate.as_bytes()).unwrap();
        let keys = keyring.to_public_keys().unwrap();
        let in_hours = |hours| Timestamp::now() + SignedDuration::from_hours(hours);

        assert_eq!(spec.find_reissue_reason(&issued, &keys, in_hours(19)), None);
        assert!(spec.find_reissue_reason(&issued, &keys, in_hours(21)).unwrap().contains("expires"));
        assert!(spec.find_reissue_reason(&issued, &keys, in_hours(31)).unwrap().contains("expired"));
        let other_cluster_keys = Keyring::generate(None).unwrap().to_public_keys().unwrap();
        assert!(
            spec.find_reissue_reason(&issued, &other_cluster_keys, in_hours(0))
                .unwrap()
                .contains("another CA")
        );
        spec.subject_alt_names.insert("new.example.com".into());
        assert!(spec.find_reissue_reason(&issued, &keys, in_hours(0)).unwrap().contains("new.example.com"));
    }
}
