//! Parts, the kinds of resource that they contain, and the paths on nodes that several modules use.

use std::{collections::BTreeSet, net::Ipv4Addr, sync::Arc};

use serde::Deserialize;

use super::policy::Policy;
use crate::{
    model::{Artifact, Digest},
    pki::{Ca, CertSpec, KeyFile},
};

/// Resources that change together, with at most one service that reads them.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub name: String,
    /// Parts of the same node that must be applied first.
    pub after: Vec<String>,
    pub resources: Vec<Resource>,
    pub service: Option<String>,
    /// A command that applies changes without restarting `service`.
    pub reload: Option<String>,
    /// Files whose change disrupts the node although no service restarts.
    pub disruptive_paths: Vec<String>,
    pub readiness_probes: Vec<ReadinessProbe>,
    pub policy: Policy,
    /// The keys that the inventory merges into the part's configuration file, at any depth.
    pub config_keys: BTreeSet<String>,
}

/// One item of a node's desired state. A plan holds two copies of each for every node, so the large kinds are shared.
#[derive(Clone, Debug)]
pub enum Resource {
    Package(Package),
    Module(Module),
    Sysctl {
        key: String,
        value: String,
    },
    Directory {
        path: String,
        mode: u32,
    },
    File(File),
    Certificate(Arc<Certificate>),
    /// A symlink at `link` to one of an artifact's staged binaries.
    Binary {
        artifact: Arc<Artifact>,
        binary: &'static str,
        link: String,
    },
    Image(Arc<Artifact>),
    Command(Command),
}

/// An OS package. It counts as installed if `command` (a name or a path) exists, whichever package provides it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub name: String,
    pub command: String,
}

/// A kernel module. It counts as loaded if the path `creates` exists, which also covers built-in modules.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Module {
    pub name: String,
    pub creates: String,
}

/// A shell command, `run`, that is executed only if the check `unless` fails.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// The problem to report while `unless` fails.
    pub because: String,
    pub run: String,
    /// The guard script. It must have no side effects, because `kprov plan` runs it too.
    pub unless: String,
}

#[derive(Clone, Debug)]
pub struct File {
    pub path: String,
    pub mode: u32,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub enum Content {
    Inline(Blob),
    Key(KeyFile),
}

/// File contents with their digest. `Debug` prints only the digest.
#[derive(Clone)]
pub struct Blob {
    pub bytes: Arc<[u8]>,
    pub digest: Digest,
    /// Whether the contents must be omitted from plans.
    pub is_secret: bool,
    /// Whether a plan may show a redacted diff of a secret blob that is a Kubernetes configuration file.
    pub allows_redacted_diff: bool,
}

#[derive(Clone, Debug)]
pub struct Certificate {
    pub spec: CertSpec,
    pub format: CertificateFormat,
}

/// How a certificate and its private key are stored on the node.
#[derive(Clone, Debug)]
pub enum CertificateFormat {
    /// `<stem>.crt` and `<stem>.key`.
    PemPair {
        stem: String,
    },
    Kubeconfig {
        path: String,
        server: String,
    },
}

/// An HTTP request to the node's loopback address that returns status 200 once a service is ready.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadinessProbe {
    pub port: u16,
    pub path: String,
    /// The CA that issued the endpoint's certificate, or `None` for plain HTTP.
    pub tls: Option<Ca>,
    /// A Prometheus metric in the response that must be above zero.
    pub metric: Option<String>,
    /// The configuration key by which the inventory can move this endpoint to another `ADDRESS:PORT`.
    pub address_key: Option<String>,
    /// Replaces the loopback address.
    #[serde(skip)]
    pub address: Option<Ipv4Addr>,
}

impl Blob {
    pub fn new_secret(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self::new(bytes, true)
    }

    pub fn new(bytes: impl Into<Arc<[u8]>>, is_secret: bool) -> Self {
        let bytes = bytes.into();
        Self { digest: Digest::compute(&bytes), bytes, is_secret, allows_redacted_diff: false }
    }
}

impl std::fmt::Debug for Blob {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.digest.fmt(f)
    }
}

impl Certificate {
    /// The path and mode of each file. The first file contains the certificate.
    pub fn list_files(&self) -> Vec<(String, u32)> {
        match &self.format {
            CertificateFormat::PemPair { stem } => {
                vec![(format!("{stem}.crt"), 0o644), (format!("{stem}.key"), 0o600)]
            }
            CertificateFormat::Kubeconfig { path, .. } => vec![(path.clone(), 0o600)],
        }
    }
}

impl Resource {
    /// Whether the contents come from the cluster's keys.
    pub fn depends_on_keys(&self) -> bool {
        matches!(self, Self::Certificate(_) | Self::File(File { content: Content::Key(_), .. }))
    }
    /// The paths of the files and symlinks that this resource manages.
    pub fn list_paths(&self) -> Vec<String> {
        match self {
            Self::File(File { path, .. }) | Self::Binary { link: path, .. } => vec![path.clone()],
            Self::Certificate(certificate) => {
                certificate.list_files().into_iter().map(|(path, _)| path).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn artifact(&self) -> Option<&Artifact> {
        match self {
            Self::Binary { artifact, .. } | Self::Image(artifact) => Some(artifact),
            _ => None,
        }
    }
}

impl std::fmt::Display for Resource {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Package(package) => write!(f, "package {}", package.name),
            Self::Module(module) => write!(f, "module {}", module.name),
            Self::Sysctl { key, value } => write!(f, "sysctl {key} = {value}"),
            Self::Directory { path, .. } => write!(f, "directory {path}"),
            Self::File(file) => write!(f, "file {}", file.path),
            Self::Certificate(certificate) => write!(f, "certificate {}", certificate.list_files()[0].0),
            Self::Binary { artifact, link, .. } => write!(f, "binary {link} ({artifact})"),
            Self::Image(artifact) => write!(f, "image {}", artifact.image.as_deref().unwrap_or_default()),
            Self::Command(command) => write!(f, "command {}", command.run),
        }
    }
}

pub const BACKUP_SCRIPT: &str = "/opt/kprov/libexec/backup";

pub const BACKUP_UNIT: &str = "kprov-backup.service";

/// Counts the packets that the built-in VXLAN device has received.
pub const OVERLAY_COUNTER_PATH: &str = "/sys/class/net/kprov0/statistics/rx_packets";

pub const STAGING_DIRECTORY: &str = "/opt/kprov/bin";

/// The name of an image's OCI archive, in a bundle, in the cache and in its staging directory.
pub const IMAGE_ARCHIVE_FILE: &str = "image.tar";

/// A staged file gets this modification time once its digest is verified, so a later write is detectable.
pub const VERIFIED_MTIME: i64 = 946_684_800;

/// The directory of `artifact`'s files on a node. Each build has its own, so an upload never replaces a running one.
pub fn get_staging_directory(artifact: &Artifact) -> String {
    let name = if artifact.image.is_some() { "image" } else { &artifact.name };
    format!("{STAGING_DIRECTORY}/{name}_{}", artifact.digest.to_short_hex())
}
