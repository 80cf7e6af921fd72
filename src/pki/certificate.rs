//! The desired and the parsed contents of X.509 certificates.

use std::{collections::BTreeSet, net::IpAddr};

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use x509_parser::{
    extensions::{GeneralName, ParsedExtension},
    pem::parse_x509_pem,
};

use super::keys::Ca;

/// An extended key usage: TLS server or client authentication.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    Server,
    Client,
}

/// The desired contents of a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertSpec {
    pub issuer: Ca,
    /// The subject's common name, which Kubernetes uses as the user name.
    pub user: String,
    /// The subject's organizations, which Kubernetes uses as the groups.
    pub groups: BTreeSet<String>,
    /// The subject alternative names (SANs): DNS names and IP addresses.
    pub subject_alt_names: BTreeSet<String>,
    pub usages: BTreeSet<Usage>,
    pub lifetime: SignedDuration,
}

/// The parsed fields of an issued certificate. Fields shared with [`CertSpec`] have the same meaning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateInfo {
    pub user: String,
    pub groups: BTreeSet<String>,
    pub subject_alt_names: BTreeSet<String>,
    pub usages: BTreeSet<Usage>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub key_id: Vec<u8>,
    pub issuer_key_id: Vec<u8>,
    /// Whether another certificate follows this one in its file.
    pub has_chain: bool,
}

impl CertSpec {
    /// How far `notBefore` is set in the past, so that a node with a slow clock accepts a new certificate.
    pub const BACKDATING: SignedDuration = SignedDuration::from_hours(1);

    pub fn for_client(issuer: Ca, user: &str, groups: BTreeSet<String>, lifetime: SignedDuration) -> Self {
        let usages = [Usage::Client].into();
        Self { issuer, user: user.into(), groups, subject_alt_names: BTreeSet::new(), usages, lifetime }
    }

    /// Whether pods verify this certificate with the CA bundle of their service account.
    pub fn is_verified_by_pods(&self) -> bool {
        self.issuer == Ca::Cluster && self.usages.contains(&Usage::Server)
    }
}

impl CertificateInfo {
    /// Parses the first certificate of a PEM file.
    pub fn parse(pem: &[u8]) -> Option<Self> {
        let (rest, pem) = parse_x509_pem(pem).ok()?;
        let certificate = pem.parse_x509().ok()?;
        let subject = certificate.subject();
        let mut issued = Self {
            user: subject.iter_common_name().find_map(|name| name.as_str().ok()).unwrap_or_default().into(),
            groups: subject
                .iter_organization()
                .filter_map(|group| group.as_str().ok())
                .map(Into::into)
                .collect(),
            subject_alt_names: BTreeSet::new(),
            usages: BTreeSet::new(),
            not_before: Timestamp::from_second(certificate.validity().not_before.timestamp()).ok()?,
            not_after: Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?,
            key_id: Vec::new(),
            issuer_key_id: Vec::new(),
            has_chain: parse_x509_pem(rest).is_ok(),
        };
        for extension in certificate.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(subject_alt_names) => {
                    issued.subject_alt_names =
                        subject_alt_names.general_names.iter().filter_map(format_general_name).collect();
                }
                ParsedExtension::ExtendedKeyUsage(usage) => {
                    issued.usages.extend(usage.server_auth.then_some(Usage::Server));
                    issued.usages.extend(usage.client_auth.then_some(Usage::Client));
                }
                ParsedExtension::SubjectKeyIdentifier(id) => issued.key_id = id.0.into(),
                ParsedExtension::AuthorityKeyIdentifier(id) => {
                    issued.issuer_key_id =
                        id.key_identifier.as_ref().map(|id| id.0.into()).unwrap_or_default()
                }
                _ => {}
            }
        }
        Some(issued)
    }
}

fn format_general_name(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.into()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            Some(v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    }
}
