//! `restore`: restores a cluster from a backup, which is fully verified before any node is changed.

use std::path::{Path, PathBuf};

use super::{
    backup,
    deploy::DeployOutcome,
    inspect,
    kubeconfig::KubeconfigUpdate,
    phases::{Phase, RunSpec, run_phases},
    run::{Approval, LockRequirement, Run},
    session::Session,
};
use crate::{
    execute::EtcdSnapshot,
    keyring::ClusterRecord,
    model::Result,
    observe::{ClusterClients, Observation},
    pki::{Ca, KeyFile},
    plan::{self, DrainOptions},
    resource::Server,
    state::{BackupMetadata, Facts, Machine},
    store::{self, backup::Backup},
};

/// Restores the cluster from `archive`. Does not prompt for confirmation: the caller must have checked
/// `--confirm`.
pub async fn restore_cluster(
    session: &Session,
    archive: &Path,
    identities: &[PathBuf],
    drain_options: DrainOptions,
) -> Result<DeployOutcome> {
    let cluster = session.cluster();
    let (backup, snapshot) = store::backup::open(archive, identities, || {
        backup::read_passphrase(session, backup::PassphrasePurpose::Decrypt)
    })?;
    let backup_metadata = BackupMetadata {
        identity: backup.identity.clone(),
        kubernetes: backup.kubernetes,
        peers: backup.peers.clone(),
        has_rotated_credentials: false,
    };
    plan::check_backup(cluster, &backup_metadata)?;
    let snapshot_path = snapshot.path();

    let plan_phase = async |run: &Run, Observation { facts, hosts, clients }| {
        let record =
            ClusterRecord::choose_for_restore(&backup.record, clients.as_ref().map(|live| &live.record))?;
        let clients = ClusterClients::open(record, cluster, &hosts)?;
        let keys = clients.keyring.to_public_keys()?;
        let backup_keys = ClusterRecord::decode("the backup", &backup.record)?.keys.to_public_keys()?;
        let has_rotated_credentials = [
            KeyFile::ServerTrustBundle,
            KeyFile::TrustBundle(Ca::FrontProxy),
            KeyFile::ServiceAccountPublicKey,
        ]
        .iter()
        .any(|file| keys.digests.get(file) != backup_keys.digests.get(file));
        let metadata = BackupMetadata { has_rotated_credentials, ..backup_metadata.clone() };
        let mut facts = plan::predict_restored_facts(cluster, &facts, metadata, keys)?;
        facts.added_revocations = backup.revocations.clone().unwrap_or_default();
        find_revocation_warning(&facts, &backup).into_iter().for_each(|warning| run.warn(warning));
        if clients.keyring.has_restored_encryption_keys() {
            run.warn("a retired key decrypts the restored Secrets; run `kprov rotate INVENTORY encryption` afterwards".into());
        }
        inspect::run_preflight_probes(session, &mut facts, &hosts, inspect::ProbeScope::NewNodes).await;
        let preflight = run.run_preflight(&facts)?;
        let (artifact_store, _) = run
            .run_cancellable_with_progress(session.resolve_artifacts_and_addons(
                preflight.list_architectures(),
                &facts.list_installed_artifacts(),
                &Default::default(),
            ))
            .await?;
        let plan = plan::plan_restore(
            &session.build_desired_state(cluster, &artifact_store, drain_options),
            &facts,
            &preflight,
        )?;
        Ok(Phase {
            approval: Approval::Granted,
            artifact_store: Some(artifact_store),
            updates_lock_file: true,
            snapshot: Some(EtcdSnapshot::new(snapshot_path, backup.created)),
            kubeconfig_update: Some(KubeconfigUpdate {
                revocations: facts.collect_revocations()?,
                records_to_merge: Some(backup.kubeconfig_records.clone()),
            }),
            ..Phase::new(plan, cluster, hosts, Some(clients))
        })
    };
    let rows = plan::list_deploy_rows(cluster);
    run_phases(
        session,
        RunSpec { command: "restore", rows, lock_requirement: LockRequirement::BestEffort },
        plan_phase,
    )
    .await
    .map(DeployOutcome::new)
}

/// Warns if revocations may have existed, and neither a master nor `backup` is known to have all of them.
fn find_revocation_warning(facts: &Facts, backup: &Backup) -> Option<String> {
    let knows_all_revocations = |machine: &Machine| {
        let has_never_enforced = machine.get_component_version(Server::Api.component()).is_some()
            && machine.find_revocations_part().is_none();
        has_never_enforced || matches!(machine.read_revocations(), Ok(Some(_)))
    };
    if facts.reachable_machines().any(|(_, machine)| knows_all_revocations(machine)) {
        return None;
    }
    let lost_revocations = match backup.revocations {
        Some(_) => format!("any made after {} is lost", backup.created),
        None => "neither has the backup, so any that was made is lost".into(),
    };
    Some(format!(
        "no master has a list of revocations, and {lost_revocations}; check `kprov credentials INVENTORY list`"
    ))
}
