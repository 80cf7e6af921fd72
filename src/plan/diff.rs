//! Compares a machine's observed state with a part's desired state.

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;

use crate::{
    model::{Artifact, Digest},
    pki::{CertificateInfo, KeyFile, PublicKeys, kubeconfig},
    resource::{
        Certificate, CertificateFormat, Content, File, Part, Resource, get_staging_directory,
        record::PartRecord,
    },
    state::{Machine, UnitState},
};

/// The observed state and options from which a [`Diff`] is computed.
#[derive(Clone, Copy)]
pub struct DiffInput<'a> {
    pub machine: &'a Machine,
    pub keys: &'a PublicKeys,
    pub now: Timestamp,
    /// Whether to replace every certificate, even a valid one.
    pub force_renewal: bool,
}

/// A resource to create or update. `Display` formats the plan line, such as `update /etc/x (edited on the node)`.
#[derive(Clone, Debug)]
pub struct Change {
    pub resource: Resource,
    pub drift: Drift,
    /// Whether the resource is a certificate that is replaced only because it expires soon or has expired.
    pub is_renewal: bool,
}

/// How an observed resource differs from the desired one.
#[derive(Clone, Debug)]
pub enum Drift {
    Missing,
    /// The file is as kprov last wrote it, but its desired contents have changed.
    Outdated,
    /// Any other difference, with a short description.
    Other(String),
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "missing",
            Self::Outdated => "outdated",
            Self::Other(cause) => cause,
        })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = if matches!(self.drift, Drift::Missing) { "create" } else { "update" };
        match &self.resource {
            Resource::Package(package) => write!(f, "update packages (install {})", package.name),
            Resource::Module(module) => write!(f, "update kernel modules (load {})", module.name),
            Resource::Sysctl { key, value } => write!(f, "update sysctl {key} = {value}"),
            Resource::Directory { path, .. } => write!(f, "{verb} directory {path}"),
            Resource::File(file) => write!(f, "{verb} {}", file.path),
            Resource::Certificate(certificate) => {
                write!(f, "{verb} certificate {}", certificate.list_files()[0].0)
            }
            Resource::Binary { artifact, link, .. } => write!(f, "{verb} {link} from {artifact}"),
            Resource::Image(artifact) => {
                write!(f, "{verb} image {}", artifact.image.as_deref().unwrap_or_default())
            }
            Resource::Command(command) => write!(f, "update by running `{}`", command.run),
        }?;
        if let Drift::Other(cause) = &self.drift {
            write!(f, " ({cause})")?;
        }
        Ok(())
    }
}

/// What to do with a part's service once its resources are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    None,
    /// The service is running, but is not enabled at boot.
    Enable,
    Start,
    Reload,
    Restart,
}

/// The changes that bring one part on one machine to its desired state.
#[derive(Clone, Debug)]
pub struct Diff {
    pub changes: Vec<Change>,
    /// Artifacts that must be staged on the machine first.
    pub missing_artifacts: BTreeSet<Artifact>,
    /// Files to be replaced whose current contents kprov did not write.
    pub edited_paths: Vec<String>,
    /// Recorded paths that the part no longer declares.
    pub removed_paths: Vec<String>,
    /// A recorded service that the part no longer declares.
    pub removed_service: Option<String>,
    pub activation: Activation,
    /// Whether the service's inputs differ, or may differ, from those that it last started with.
    pub is_stale: bool,
    /// Whether an earlier run left a change to this part uncommitted.
    pub is_pending: bool,
    /// The record to commit. The digests of changed files are filled in when the files are written.
    pub next_record: PartRecord,
    /// The last committed record.
    pub last_record: Option<PartRecord>,
}

impl Diff {
    pub fn compute(part: &Part, input: DiffInput) -> Self {
        let machine = input.machine;
        let last_record = machine.parts.get(&part.name);
        let pending = machine.pending_parts.get(&part.name);
        let activated_record = pending.and_then(Option::as_ref);
        let unit = part.service.as_ref().map(|unit| machine.units.get(unit).cloned().unwrap_or_default());
        let mut diff = Self {
            changes: Vec::new(),
            missing_artifacts: BTreeSet::new(),
            edited_paths: Vec::new(),
            removed_paths: Vec::new(),
            removed_service: last_record
                .and_then(|last_record| last_record.service.clone())
                .filter(|old| part.service.as_ref() != Some(old)),
            activation: Activation::None,
            is_stale: false,
            is_pending: pending.is_some(),
            next_record: PartRecord { service: part.service.clone(), ..PartRecord::default() },
            last_record: last_record.cloned(),
        };
        // A running service whose record is lost, or was never written, keeps its valid certificates.
        let is_unrecorded =
            last_record.is_none() && pending.is_none() && unit.as_ref().is_some_and(UnitState::is_running);
        let on_disk_record = is_unrecorded.then(|| input.fingerprint_certificates(part));
        let baseline = activated_record.or(last_record).or(on_disk_record.as_ref());
        for resource in &part.resources {
            let drift = input.find_drift(resource, baseline);
            diff.record_resource(resource, drift.is_some(), baseline, input);
            if let Some(drift) = drift {
                diff.is_stale |=
                    !matches!(resource, Resource::Directory { .. }) && !input.differs_only_in_mode(resource);
                // No certificate is due for renewal at the epoch, so any drift found then has another cause.
                let is_renewal = matches!(resource, Resource::Certificate(_))
                    && DiffInput { now: Timestamp::UNIX_EPOCH, ..input }
                        .find_drift(resource, baseline)
                        .is_none();
                diff.changes.push(Change { resource: resource.clone(), drift, is_renewal });
            }
        }
        diff.changes.shrink_to_fit();
        let desired_paths: BTreeSet<_> = part.resources.iter().flat_map(Resource::list_paths).collect();
        let recorded_paths: BTreeSet<_> =
            last_record.into_iter().chain(activated_record).flat_map(PartRecord::paths).collect();
        diff.removed_paths =
            recorded_paths.into_iter().filter(|path| !desired_paths.contains(*path)).cloned().collect();
        diff.is_stale |=
            pending.is_some_and(Option::is_none) || !is_unrecorded && baseline != Some(&diff.next_record);

        diff.activation = match unit {
            Some(unit) if !unit.is_running() => Activation::Start,
            _ if diff.is_stale && part.reload.is_some() && diff.removed_service.is_none() => {
                Activation::Reload
            }
            Some(_) if diff.is_stale => Activation::Restart,
            Some(unit) if !unit.enabled => Activation::Enable,
            _ => Activation::None,
        };
        diff
    }

    /// Whether any of `paths` is created or updated.
    pub fn changes_any_path(&self, paths: &[String]) -> bool {
        self.changes.iter().any(|change| change.resource.list_paths().iter().any(|path| paths.contains(path)))
    }

    /// Whether every change is to a certificate or a key file.
    pub fn changes_only_certificates(&self) -> bool {
        !self.changes.is_empty() && self.changes.iter().all(|change| change.resource.depends_on_keys())
    }

    /// Whether one of the part's binaries is replaced by another version.
    pub fn replaces_binary(&self) -> bool {
        match &self.last_record {
            Some(last_record) => last_record.links != self.next_record.links,
            None => self.activation == Activation::Restart && self.changes_binary_link(),
        }
    }

    /// Whether an earlier run has installed the new version, and left it uncommitted.
    pub fn resumes_upgrade(&self) -> bool {
        self.is_pending && self.replaces_binary() && !self.changes_binary_link()
    }

    fn changes_binary_link(&self) -> bool {
        self.changes.iter().any(|change| matches!(change.resource, Resource::Binary { .. }))
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
            && !self.is_pending
            && self.activation == Activation::None
            && self.last_record.as_ref() == Some(&self.next_record)
    }

    /// Adds `resource` to `next_record` and, where it applies, to `missing_artifacts` and `edited_paths`.
    fn record_resource(
        &mut self,
        resource: &Resource,
        is_changed: bool,
        baseline: Option<&PartRecord>,
        input: DiffInput,
    ) {
        let machine = input.machine;
        self.next_record.artifacts.extend(resource.artifact().cloned());
        match resource {
            Resource::Binary { artifact, binary, link } => {
                let staged_path = format!("{}/{binary}", get_staging_directory(artifact));
                if !machine.is_staged_file_verified(&staged_path) {
                    self.missing_artifacts.insert(Artifact::clone(artifact));
                }
                if machine.files.get(link).is_some_and(|file| file.link_target.is_none()) {
                    self.edited_paths.push(link.clone());
                }
                self.next_record.links.insert(link.clone(), staged_path);
            }
            Resource::Image(artifact) if is_changed => {
                self.missing_artifacts.extend([Artifact::clone(artifact)])
            }
            _ => {
                for path in resource.list_paths() {
                    let Some(digest) = input.get_observed_digest(&path) else { continue };
                    if is_changed
                        && baseline.and_then(|last_record| last_record.files.get(&path)) != Some(&digest)
                    {
                        self.edited_paths.push(path.clone());
                    }
                    self.next_record.files.insert(path, digest);
                }
            }
        }
    }
}

impl DiffInput<'_> {
    fn get_observed_digest(&self, path: &str) -> Option<Digest> {
        self.machine.files.get(path)?.digest
    }

    /// A record that holds the digests of the part's certificate files as they are on disk.
    fn fingerprint_certificates(&self, part: &Part) -> PartRecord {
        let certificates =
            part.resources.iter().filter(|resource| matches!(resource, Resource::Certificate(_)));
        let files = certificates
            .flat_map(Resource::list_paths)
            .filter_map(|path| Some((path.clone(), self.get_observed_digest(&path)?)));
        PartRecord { files: files.collect(), ..PartRecord::default() }
    }

    fn get_desired_digest(&self, file: &File) -> Option<Digest> {
        match &file.content {
            Content::Inline(text) => Some(text.digest),
            Content::Key(key) => self.keys.digests.get(key).copied(),
        }
    }

    fn differs_only_in_mode(&self, resource: &Resource) -> bool {
        matches!(resource, Resource::File(file) if self.get_observed_digest(&file.path).is_some_and(|digest| Some(digest) == self.get_desired_digest(file)))
    }

    /// How the machine differs from `resource`, or `None` if it matches.
    fn find_drift(&self, resource: &Resource, baseline: Option<&PartRecord>) -> Option<Drift> {
        let machine = self.machine;
        let require_present = |is_present: bool| (!is_present).then_some(Drift::Missing);
        match resource {
            Resource::Package(package) => {
                require_present(machine.installed_commands.contains(&package.command))
            }
            Resource::Module(module) => require_present(machine.files.contains_key(&module.creates)),
            Resource::Sysctl { key, value } => match machine.sysctls.get(key) {
                Some(observed) => (observed != value).then(|| Drift::Other(format!("currently {observed}"))),
                None => Some(Drift::Missing),
            },
            Resource::Directory { path, mode } => self.find_metadata_drift(&format!("{path}/"), *mode),
            Resource::File(file) => match self.get_observed_digest(&file.path) {
                None => Some(Drift::Missing),
                observed if observed == self.get_desired_digest(file) => {
                    self.find_metadata_drift(&file.path, file.mode)
                }
                _ => self.find_manual_edit(&file.path, baseline).or(Some(Drift::Outdated)),
            },
            Resource::Certificate(certificate) => self.find_certificate_drift(certificate, baseline),
            Resource::Binary { artifact, binary, link } => {
                let staged_path = format!("{}/{binary}", get_staging_directory(artifact));
                let Some(observed) = machine.files.get(link) else { return Some(Drift::Missing) };
                let report_replaced = || Drift::Other("replaced on the node".into());
                if observed.link_target.as_ref() == Some(&staged_path) {
                    return (!machine.is_staged_file_verified(&staged_path)).then(report_replaced);
                }
                let previous = baseline
                    .and_then(|baseline| baseline.artifacts.iter().find(|old| old.name == artifact.name));
                Some(
                    previous
                        .filter(|old| **old != **artifact)
                        .map_or_else(report_replaced, |old| Drift::Other(format!("currently {old}"))),
                )
            }
            Resource::Image(artifact) => require_present(
                baseline.is_some_and(|baseline| baseline.artifacts.contains(artifact))
                    // Images cannot be listed while containerd is stopped, so the record alone decides.
                    && (!machine.is_unit_running("containerd.service")
                        || artifact.image.as_ref().is_some_and(|image| machine.images.contains(image))),
            ),
            Resource::Command(command) => (!machine.passed_guards.contains(&command.unless))
                .then(|| Drift::Other(command.because.clone())),
        }
    }

    /// Checks that `path` exists, has `mode` and is owned by root.
    fn find_metadata_drift(&self, path: &str, mode: u32) -> Option<Drift> {
        match self.machine.files.get(path) {
            None => Some(Drift::Missing),
            Some(observed) if observed.mode != mode => {
                Some(Drift::Other(format!("mode is {:04o}, expected {mode:04o}", observed.mode)))
            }
            Some(observed) => (!observed.owned_by_root).then(|| Drift::Other("not owned by root".into())),
        }
    }

    /// Checks that `path` has the digest that the part's record lists for it.
    fn find_manual_edit(&self, path: &str, baseline: Option<&PartRecord>) -> Option<Drift> {
        match baseline.and_then(|baseline| baseline.files.get(path)) {
            Some(recorded_digest) => (self.get_observed_digest(path) != Some(*recorded_digest))
                .then(|| Drift::Other("edited on the node".into())),
            None => Some(Drift::Other("not written by a completed run".into())),
        }
    }

    fn find_certificate_drift(
        &self,
        certificate: &Certificate,
        baseline: Option<&PartRecord>,
    ) -> Option<Drift> {
        let files = certificate.list_files();
        if let Some(drift) = files.iter().find_map(|(path, mode)| {
            self.find_metadata_drift(path, *mode).or_else(|| self.find_manual_edit(path, baseline))
        }) {
            return Some(drift);
        }
        let text = self.machine.file_contents.get(&files[0].0).map_or("", String::as_str);
        let issued = match &certificate.format {
            CertificateFormat::PemPair { .. } => CertificateInfo::parse(text.as_bytes()),
            CertificateFormat::Kubeconfig { server, .. } => kubeconfig::parse(text)
                .filter(|observed| {
                    observed.server == *server
                        && self.keys.digests.get(&KeyFile::ServerTrustBundle) == Some(&observed.ca_digest)
                })
                .map(|observed| observed.certificate),
        };
        let Some(issued) = issued else {
            return Some(Drift::Other("its server or CA bundle differs".into()));
        };
        certificate
            .spec
            .find_reissue_reason(&issued, self.keys, self.now)
            .or(self.force_renewal.then(|| "renewal requested".into()))
            .map(Drift::Other)
    }
}
