//! Translates a part's diff into the operations that apply it, undo it and commit it.

use std::{collections::BTreeSet, time::Duration};

use super::executor::Executor;
use crate::{
    model::{Artifact, Component, Digest, Result, Secret},
    plan::{Activation, Converge, Diff, PreviousGeneration},
    remote::{FileBatch, Operation, Rollback},
    resource::{
        Certificate, CertificateFormat, Content, Resource, Server, get_staging_directory,
        record::{self, PartRecord},
    },
};

/// A node's watchdog rolls back a change that is still uncommitted after `rollout.timeout` plus this margin.
const WATCHDOG_MARGIN: Duration = Duration::from_secs(5 * 60);

impl Executor<'_> {
    /// Appends the operations that apply `action`, and returns the part record that describes the result.
    pub(super) fn append_change(
        &self,
        action: &Converge,
        operations: &mut Vec<Operation>,
    ) -> Result<PartRecord> {
        let Converge { part, diff, .. } = action;
        let changed_resources = || diff.changes.iter().map(|change| &change.resource);
        let packages: Vec<_> =
            changed_resources()
                .filter_map(|resource| {
                    if let Resource::Package(package) = resource { Some(package.clone()) } else { None }
                })
                .collect();
        operations.extend((!packages.is_empty()).then_some(Operation::InstallPackages(packages)));
        if diff.is_pending {
            operations.push(Operation::RequireNotRolledBack(part.name.clone()));
        }
        if let Some(previous) = action.previous_generation.as_ref().filter(|_| diff.is_stale) {
            operations.push(Operation::BeginChange(self.create_rollback(action, previous)));
        }
        let claimed_paths: Vec<_> = changed_resources().flat_map(list_claimed_paths).collect();
        operations.extend((!claimed_paths.is_empty()).then_some(Operation::ClaimPaths(claimed_paths)));
        if !diff.edited_paths.is_empty() {
            operations.push(Operation::BackUpFiles {
                run_id: self.run_id.into(),
                paths: diff.edited_paths.clone(),
            });
        }
        let (mut next_record, mut batch) =
            (diff.next_record.clone(), FileBatch { part: part.name.clone(), ..FileBatch::default() });
        let (mut images, mut commands) = (Vec::new(), Vec::new());
        for resource in changed_resources() {
            match resource {
                Resource::Package(_) => {}
                Resource::Module(module) => operations.push(Operation::LoadModule(module.clone())),
                Resource::Sysctl { key, value } => {
                    operations.push(Operation::SetSysctl { key: key.clone(), value: value.clone() })
                }
                Resource::Directory { path, mode } => {
                    operations.push(Operation::CreateDirectory { path: path.clone(), mode: *mode })
                }
                Resource::File(file) => {
                    batch.files.push((file.path.clone(), file.mode, self.read_content(&file.content)?))
                }
                Resource::Certificate(certificate) => {
                    let files =
                        certificate.list_files().into_iter().zip(self.issue_certificate(certificate)?);
                    batch.files.extend(files.map(|((path, mode), bytes)| (path, mode, bytes)));
                }
                Resource::Binary { link, .. } => {
                    batch.links.push((link.clone(), next_record.links[link].clone()))
                }
                Resource::Image(artifact) => images.push(Artifact::clone(artifact)),
                Resource::Command(command) => commands.push(Operation::RunGuardedCommand(command.clone())),
            }
        }
        next_record
            .files
            .extend(batch.files.iter().map(|(path, _, bytes)| (path.clone(), Digest::compute(bytes))));
        operations.extend((!images.is_empty()).then_some(Operation::ImportImages(images)));
        operations.extend(diff.removed_service.clone().map(Operation::DisableUnit));
        operations.push(Operation::WriteFiles(batch));
        operations.extend(
            (!diff.removed_paths.is_empty()).then(|| Operation::ReleasePaths(diff.removed_paths.clone())),
        );
        operations.extend(commands);
        if let (Some(unit), Some(predecessor)) =
            (part.service.clone(), action.predecessor.clone().filter(|_| diff.is_stale))
        {
            operations.push(Operation::RetirePredecessor { unit, predecessor });
        }
        operations.extend(get_enable_operation(action));
        operations.extend(get_activation_operation(action));
        Ok(next_record)
    }

    /// Describes how to restore the `previous` generation of the part and reactivate its service.
    fn create_rollback(&self, action: &Converge, previous: &PreviousGeneration) -> Rollback {
        let Converge { part, diff, .. } = action;
        if let Some(predecessor) = &action.predecessor {
            return self.create_handover_rollback(part, predecessor, previous);
        }
        let activation = match (&diff.removed_service, &part.service, &part.reload) {
            (Some(old_unit), new_unit, _) => {
                let restart = [
                    Operation::EnableUnit { unit: old_unit.clone(), unit_files: None },
                    Operation::StartUnit(old_unit.clone()),
                ];
                new_unit.clone().map(Operation::DisableUnit).into_iter().chain(restart).collect()
            }
            (None, Some(unit), reload) if reload.is_none() || diff.activation == Activation::Start => {
                vec![Operation::RestartUnit { unit: unit.clone(), checkpoints: action.checkpoints.clone() }]
            }
            (None, _, reload) => reload.clone().map(Operation::Reload).into_iter().collect(),
        };
        Rollback {
            part: part.name.clone(),
            restored_paths: previous.paths.clone(),
            added_paths: previous.added_paths.clone(),
            deactivation: Vec::new(),
            activation,
            unit: part.service.clone(),
            deadline: self.get_watchdog_deadline(part.policy.safety_check),
        }
    }

    /// Returns `None` for a `server`, which must not stop without a safety check.
    pub(super) fn get_watchdog_deadline(&self, server: Option<Server>) -> Option<Duration> {
        server.is_none().then(|| self.cluster.rollout.effective_timeout() + WATCHDOG_MARGIN)
    }

    fn read_content(&self, content: &Content) -> Result<Vec<u8>> {
        Ok(match content {
            Content::Inline(text) => text.bytes.to_vec(),
            Content::Key(key) => self.clients.keyring.render_file(*key)?.expose().into(),
        })
    }

    /// Issues `certificate`, and returns the contents of its files in the order of `Certificate::list_files`.
    fn issue_certificate(&self, certificate: &Certificate) -> Result<Vec<Vec<u8>>> {
        let keyring = &self.clients.keyring;
        Ok(match &certificate.format {
            CertificateFormat::PemPair { .. } => keyring
                .issue_certificate(&certificate.spec)
                .map(|issued| vec![issued.certificate.into(), issued.key.expose().into()])?,
            CertificateFormat::Kubeconfig { server, .. } => {
                vec![
                    keyring
                        .issue_kubeconfig(self.cluster.name.as_str(), server, &certificate.spec)?
                        .expose()
                        .into(),
                ]
            }
        })
    }
}

/// Returns the paths that `resource` creates or replaces, which the node records so that a wipe can undo them.
fn list_claimed_paths(resource: &Resource) -> Vec<String> {
    match resource {
        Resource::Sysctl { key, .. } => vec![format!("/proc/sys/{}", key.replace('.', "/"))],
        Resource::Directory { path, .. } => vec![format!("{path}/")],
        other => other.list_paths(),
    }
}

/// Returns the operation that enables the part's unit or reloads systemd, if either is needed.
fn get_enable_operation(action: &Converge) -> Option<Operation> {
    let Converge { part, diff, .. } = action;
    let Some(unit) = part.service.clone() else {
        return diff.removed_service.as_ref().map(|_| Operation::ReloadSystemd);
    };
    let unit_files: Vec<_> = part
        .resources
        .iter()
        .flat_map(Resource::list_paths)
        .filter(|path| path.contains("/systemd/"))
        .collect();
    let can_skip_reload =
        diff.last_record.is_none() || diff.activation == Activation::Reload && diff.removed_paths.is_empty();
    if can_skip_reload
        && action.predecessor.is_none()
        && unit_files.contains(&format!("/etc/systemd/system/{unit}"))
    {
        return Some(Operation::EnableUnit { unit, unit_files: Some(unit_files) });
    }
    // Enabling also reloads systemd, in case an earlier run crashed before its reload.
    (diff.activation != Activation::None).then_some(Operation::EnableUnit { unit, unit_files: None })
}

/// Returns the operation that starts, restarts or reloads the part's service, if one is needed.
fn get_activation_operation(action: &Converge) -> Option<Operation> {
    let Converge { part, diff, .. } = action;
    match diff.activation {
        Activation::Start if !diff.is_stale => part.service.clone().map(Operation::StartUnit),
        Activation::Start | Activation::Restart => part
            .service
            .clone()
            .map(|unit| Operation::RestartUnit { unit, checkpoints: action.checkpoints.clone() }),
        Activation::Reload => part.reload.clone().map(Operation::Reload),
        Activation::None | Activation::Enable => None,
    }
}

pub(super) fn build_record_write(path: String, part_record: &PartRecord) -> Result<Operation> {
    Ok(Operation::WriteRecord { path, text: Secret::new(record::encode(part_record)?) })
}

/// Returns the operations that commit `action`. They write the part record before `EndChange`, so a crash in
/// between leaves the change pending.
pub(super) fn list_commit_operations(action: &Converge, next_record: &PartRecord) -> Result<Vec<Operation>> {
    let (name, diff) = (&action.part.name, &action.diff);
    let end_change =
        (action.previous_generation.is_some() || diff.is_pending).then(|| Operation::EndChange(name.clone()));
    if !action.enabled {
        let removal =
            [Operation::Remove(vec![record::get_part_path(name)]), Operation::RemoveGeneration(name.clone())];
        return Ok(end_change
            .into_iter()
            .chain(removal)
            .chain(build_archive_removal(diff, &BTreeSet::new()))
            .collect());
    }
    let mut operations: Vec<_> =
        end_change.iter().map(|_| Operation::RequireNotRolledBack(name.clone())).collect();
    if next_record.service.is_some() {
        operations.push(Operation::SaveGeneration {
            part: name.clone(),
            paths: next_record.paths().cloned().collect(),
        });
    } else if end_change.is_some() {
        operations.push(Operation::RemoveGeneration(name.clone()));
    }
    operations.push(build_record_write(record::get_part_path(name), next_record)?);
    operations.extend(end_change);
    operations.extend(build_archive_removal(diff, &next_record.artifacts));
    for artifact in diff.missing_artifacts.iter().filter(|artifact| artifact.image.is_none()) {
        if let Some(last_record) = &diff.last_record {
            let retained = next_record.artifacts.iter().chain(&last_record.artifacts).cloned().collect();
            operations.push(Operation::PruneStaged { component: artifact.name.clone(), retained });
        }
    }
    Ok(operations)
}

/// Returns the operation that deletes the part's image archives, except those of the components among
/// `installed`. The node keeps these to relay them to nodes that join later.
fn build_archive_removal(diff: &Diff, installed: &BTreeSet<Artifact>) -> Option<Operation> {
    let is_retained = |image: &Artifact| {
        installed
            .iter()
            .any(|other| other.digest == image.digest && Component::from_name(&other.name).is_some())
    };
    let previous_artifacts = diff.last_record.iter().flat_map(|record| &record.artifacts);
    let obsolete_images = (diff.missing_artifacts.iter().chain(previous_artifacts))
        .filter(|artifact| artifact.image.is_some() && !is_retained(artifact));
    let directories: Vec<_> = obsolete_images.map(get_staging_directory).collect();
    (!directories.is_empty()).then_some(Operation::Remove(directories))
}
