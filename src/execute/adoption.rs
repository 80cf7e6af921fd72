//! Runs the steps that only an adoption and its undo have.

use super::{
    executor::Executor,
    wait::{SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    k8s::object::{OWNER_LABEL, ObjectId},
    model::{NodeName, Result, Secret},
    observe::objects::list_builtin_objects,
    pki::{Ca, CertSpec, KeyFile},
    plan::{AdoptionStep, StatusFreshness},
    remote::{FileBatch, Operation},
    resource::{adoption::ADOPTION_PATH, record},
};

/// Holds the etcd client certificate of the backup that precedes the first handover.
const BACKUP_PKI_DIRECTORY: &str = "/run/kprov/backup-pki";

impl Executor<'_> {
    /// Returns whether `step` changed anything.
    pub(super) async fn run_adoption_step(&self, step: &AdoptionStep, log: TaskLog<'_>) -> Result<bool> {
        match step {
            AdoptionStep::TakeOverNode { node, record } => {
                // The record comes before the timers, so that an undo knows to enable them.
                let mut operations = vec![
                    Operation::TakeOverPaths(record.taken_over_paths.iter().cloned().collect()),
                    Operation::WriteRecord {
                        path: ADOPTION_PATH.into(),
                        text: Secret::new(record::encode(record)?),
                    },
                ];
                operations.extend(record.disabled_timers.iter().cloned().map(Operation::DisableUnit));
                self.apply_once(node, "identity", (&[], None), operations, log).await??
            }
            AdoptionStep::Backup { masters } => self.store_initial_backup(masters, log).await?,
            AdoptionStep::RestrictProxy { nodes } => self.restrict_daemon_set(nodes).await?,
            AdoptionStep::ReleaseProxy { nodes } => self.release_daemon_set(nodes).await?,
            AdoptionStep::HandBack(action) => self.hand_back(action, log).await?,
            AdoptionStep::AwaitPredecessor(component) => {
                return self.resume_predecessor(component, &StatusFreshness::Any).await.map(|()| false);
            }
            AdoptionStep::DeleteObjects => {
                retry_until_timeout(SHORT_TIMEOUT, async || self.delete_own_objects().await).await?
            }
            AdoptionStep::ReleaseNode { node, timers } => {
                let operations =
                    [Operation::Lock("identity".into()), Operation::ReleaseNode { timers: timers.clone() }];
                self.run_operations(node, &operations, "restore the node's files", log).await?
            }
        }
        Ok(true)
    }

    async fn store_initial_backup(&self, masters: &[NodeName], log: TaskLog<'_>) -> Result<()> {
        let keyring = &self.clients.keyring;
        let spec = CertSpec::for_client(
            Ca::Etcd,
            "kprov-backup",
            Default::default(),
            jiff::SignedDuration::from_hours(2),
        );
        let (credential, trust_bundle) =
            (keyring.issue_certificate(&spec)?, keyring.render_file(KeyFile::TrustBundle(Ca::Etcd))?);
        let files = [
            ("etcd/ca.crt", trust_bundle.expose()),
            ("apiserver-etcd-client.crt", &credential.certificate),
            ("apiserver-etcd-client.key", credential.key.expose()),
        ];
        let files = files.map(|(name, text)| (format!("{BACKUP_PKI_DIRECTORY}/{name}"), 0o600, text.into()));
        let environment = vec![
            ("KPROV_PKI", BACKUP_PKI_DIRECTORY.into()),
            ("KPROV_KUBERNETES", self.cluster.kubernetes.to_string()),
        ];
        let operations = [
            Operation::WriteFiles(FileBatch {
                part: "backup".into(),
                files: files.into(),
                links: Vec::new(),
            }),
            Operation::StoreBackup { is_pinned: true, environment },
            Operation::Remove(vec![BACKUP_PKI_DIRECTORY.into()]),
        ];
        self.store_backup(masters, &operations, log).await
    }

    /// Deletes the built-in objects that kprov named after itself. Add-ons and the list of removed nodes stay.
    async fn delete_own_objects(&self) -> Result<()> {
        let kube = &self.clients.kube;
        let objects = list_builtin_objects(kube, &format!("{OWNER_LABEL} in (access,network,check)")).await?;
        for id in objects.iter().map(ObjectId::from_object).filter(|id| id.name.starts_with("kprov")) {
            kube.delete(&id).await?;
        }
        Ok(())
    }
}
