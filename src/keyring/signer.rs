//! A private key with its certificate or public key, and the signing of certificates.

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyIdMethod, KeyPair, KeyUsagePurpose, SerialNumber,
};
use serde::{Deserialize, Serialize};
use x509_parser::{certificate::X509Certificate, pem::Pem};

use super::{
    names::{encode_subject, replace_names},
    random::generate_random_bytes,
};
use crate::{
    model::{Context, Error, Result},
    pki::{CertSpec, CertificateInfo, Usage},
};

/// Longer than any cluster's lifetime, so that no rotation is ever forced.
const CA_LIFETIME: SignedDuration = SignedDuration::from_hours(30 * 365 * 24);

/// P-256, because the API server verifies a chain on every request and Go is about ten times slower on larger
/// curves.
const CURVE: &rcgen::SignatureAlgorithm = &rcgen::PKCS_ECDSA_P256_SHA256;

/// A CA or the service account key, as PEM. It omits `Debug` so that keys cannot be logged.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Signer {
    pub(super) key: String,
    /// The certificate or public key of `key`. Others follow it only in a record that was rebuilt from the files
    /// of an unfinished rotation.
    pub(super) trusted: Vec<String>,
    /// The issuers of an intermediate CA, up to the root.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(super) issuers: String,
}

impl Signer {
    pub(super) fn generate_ca(common_name: &str) -> Result<Self> {
        let mut params = build_ca_params()?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        let key = generate_key(CURVE)?;
        let certificate = params.self_signed(&key).or_internal_error("cannot self-sign a CA certificate")?;
        Ok(Self { key: key.serialize_pem(), trusted: vec![certificate.pem()], issuers: String::new() })
    }

    pub(super) fn generate_token_key() -> Result<Self> {
        // Several cloud providers accept only RSA-signed tokens for workload identity.
        let key = generate_key(&rcgen::PKCS_RSA_SHA256)?;
        Ok(Self { key: key.serialize_pem(), trusted: vec![key.public_key_pem()], issuers: String::new() })
    }

    /// Calls `read` with the CA's certificate and then each of its issuers. Omits any that is damaged.
    pub(super) fn map_chain<T>(&self, read: impl Fn(&X509Certificate) -> T) -> Vec<T> {
        let own = self.trusted.iter().flat_map(|text| Pem::iter_from_buffer(text.as_bytes())).take(1);
        let blocks = own.chain(Pem::iter_from_buffer(self.issuers.as_bytes()));
        blocks.filter_map(|block| Some(read(&block.ok()?.parse_x509().ok()?))).collect()
    }

    pub(super) fn parse_certificate(&self) -> Result<CertificateInfo> {
        let info = self.trusted.first().and_then(|text| CertificateInfo::parse(text.as_bytes()));
        info.ok_or_else(|| Error::internal("cannot parse a CA's certificate"))
    }

    /// The CA's subject, as DER.
    fn read_subject(&self) -> Vec<u8> {
        self.map_chain(|certificate| certificate.subject().as_raw().to_vec())
            .into_iter()
            .next()
            .unwrap_or_default()
    }

    fn parse_key(&self) -> Result<KeyPair> {
        KeyPair::from_pem(&self.key).or_internal_error("cannot parse a CA's key")
    }

    pub(super) fn has_matching_key(&self) -> bool {
        let public_keys =
            self.map_chain(|certificate| certificate.public_key().subject_public_key.data.to_vec());
        self.parse_key().is_ok_and(|key| public_keys.first().is_some_and(|own| own == key.public_key_raw()))
    }

    /// Generates a key pair and signs a certificate for it. Returns both as PEM, the certificate first.
    pub(super) fn issue_certificate(&self, spec: &CertSpec) -> Result<(String, String)> {
        let mut params = build_params(spec.subject_alt_names.iter().cloned().collect(), spec.lifetime)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages = (spec.usages.iter())
            .map(|usage| match usage {
                Usage::Server => ExtendedKeyUsagePurpose::ServerAuth,
                Usage::Client => ExtendedKeyUsagePurpose::ClientAuth,
            })
            .collect();
        let key = generate_key(CURVE)?;
        Ok((self.sign(params, encode_subject(spec), &key)?, key.serialize_pem()))
    }

    /// Returns a certificate of `new_ca` that this CA has signed. Returns `None` if clients might reject it, because
    /// this CA's path length is limited or both have the same name.
    pub(super) fn cross_sign(&self, new_ca: &Self) -> Result<Option<String>> {
        let limits_path_length = |certificate: &X509Certificate| {
            let constraints = certificate.basic_constraints().ok().flatten();
            constraints.is_some_and(|extension| extension.value.path_len_constraint.is_some())
        };
        if self.map_chain(limits_path_length).contains(&true) || self.read_subject() == new_ca.read_subject()
        {
            return Ok(None);
        }
        let mut params = build_ca_params()?;
        params.key_identifier_method = KeyIdMethod::PreSpecified(new_ca.parse_certificate()?.key_id);
        self.sign(params, new_ca.read_subject(), &new_ca.parse_key()?).map(Some)
    }

    fn sign(&self, mut params: CertificateParams, subject: Vec<u8>, subject_key: &KeyPair) -> Result<String> {
        params.use_authority_key_identifier_extension = true;
        // rcgen marks the SANs as critical if the subject is empty.
        params.distinguished_name.push(DnType::CommonName, "replaced");
        let mut issuer_params = CertificateParams::default();
        issuer_params.key_identifier_method = KeyIdMethod::PreSpecified(self.parse_certificate()?.key_id);
        let issuer = Issuer::new(issuer_params, self.parse_key()?);
        let certificate =
            params.signed_by(subject_key, &issuer).or_internal_error("cannot sign a certificate")?;
        replace_names(&certificate, self.read_subject(), subject, issuer.key())
    }
}

fn generate_key(algorithm: &'static rcgen::SignatureAlgorithm) -> Result<KeyPair> {
    KeyPair::generate_for(algorithm).or_internal_error("cannot generate a key pair")
}

fn build_ca_params() -> Result<CertificateParams> {
    let mut params = build_params(Vec::new(), CA_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    Ok(params)
}

fn build_params(subject_alt_names: Vec<String>, lifetime: SignedDuration) -> Result<CertificateParams> {
    let now = Timestamp::now().as_second();
    let time_at_offset = |offset: SignedDuration| {
        time::OffsetDateTime::from_unix_timestamp(now + offset.as_secs())
            .or_internal_error("a certificate's date is out of range")
    };
    let mut params =
        CertificateParams::new(subject_alt_names).or_internal_error("a certificate's name is not valid")?;
    params.distinguished_name = DistinguishedName::new();
    params.not_before = time_at_offset(-CertSpec::BACKDATING)?;
    params.not_after = time_at_offset(lifetime)?;
    params.serial_number = Some(SerialNumber::from_slice(&generate_random_bytes::<16>()?));
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    Ok(params)
}
