//! The cluster's CAs and key files, and their paths on nodes.

use serde::{Deserialize, Serialize};

pub const PKI_DIRECTORY: &str = "/etc/kubernetes/pki";

/// One of the cluster's certificate authorities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ca {
    Cluster,
    Etcd,
    FrontProxy,
}

impl Ca {
    pub const ALL: [Self; 3] = [Self::Cluster, Self::Etcd, Self::FrontProxy];

    /// The CA's common name, which is the same as kubeadm's.
    pub fn common_name(self) -> &'static str {
        match self {
            Self::Cluster => "kubernetes",
            Self::Etcd => "etcd-ca",
            Self::FrontProxy => "front-proxy-ca",
        }
    }
}

/// A file whose contents come from the cluster's keys. Plans contain this identifier, never the contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum KeyFile {
    /// The certificates of the signer and, during a rotation, of the standby CA.
    TrustBundle(Ca),
    SigningKey(Ca),
    /// The cluster CA's signing certificate alone. The controller manager accepts only one.
    SigningCertificate,
    /// The cluster CA's trust bundle and its issuers, because OpenSSL needs a root. It verifies only servers: a root
    /// may have issued client certificates to anyone.
    ServerTrustBundle,
    ServiceAccountPrivateKey,
    ServiceAccountPublicKey,
    EncryptionConfig,
    /// The SHA-256 digest of the cluster's record, which a master checks before it stores a backup.
    RecordDigest,
}

impl KeyFile {
    /// Every key file, with its path relative to [`PKI_DIRECTORY`].
    pub const ALL: [(Self, &str); 12] = [
        (Self::TrustBundle(Ca::Cluster), "ca.crt"),
        (Self::SigningKey(Ca::Cluster), "ca.key"),
        (Self::SigningCertificate, "ca-signer.crt"),
        (Self::ServerTrustBundle, "ca-chain.crt"),
        (Self::TrustBundle(Ca::Etcd), "etcd/ca.crt"),
        (Self::SigningKey(Ca::Etcd), "etcd/ca.key"),
        (Self::TrustBundle(Ca::FrontProxy), "front-proxy-ca.crt"),
        (Self::SigningKey(Ca::FrontProxy), "front-proxy-ca.key"),
        (Self::ServiceAccountPrivateKey, "sa.key"),
        (Self::ServiceAccountPublicKey, "sa.pub"),
        (Self::EncryptionConfig, "encryption.yaml"),
        (Self::RecordDigest, "cluster-record.sha256"),
    ];

    pub fn path(self) -> String {
        let name = Self::ALL.iter().find(|(file, _)| *file == self).map_or("", |(_, name)| name);
        format!("{PKI_DIRECTORY}/{name}")
    }

    pub fn is_secret(self) -> bool {
        !matches!(
            self,
            Self::TrustBundle(_)
                | Self::SigningCertificate
                | Self::ServerTrustBundle
                | Self::ServiceAccountPublicKey
        )
    }
}

impl TryFrom<String> for KeyFile {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let entry = Self::ALL.into_iter().find(|(_, file_name)| *file_name == name);
        entry.map(|(file, _)| file).ok_or_else(|| format!("the cluster has no key file {name:?}"))
    }
}
