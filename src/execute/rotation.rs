//! Updates the Secrets and ConfigMaps that depend on a rotated key.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{
    executor::Executor,
    wait::{SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    k8s::object::ObjectId,
    model::{Error, ErrorKind, Result},
    observe::on_demand::list_token_secrets,
    pki::{Ca, KeyFile},
    plan::RotationStep,
};

/// The number of Secrets that are written at the same time.
const MAX_CONCURRENCY: usize = 8;
/// A second pass finds outdated Secrets only if an API server still encrypts with another key.
const MAX_ENCRYPTION_PASSES: usize = 3;
const SECRETS_PREFIX: &str = "/registry/secrets/";
/// The first key after all that start with [`SECRETS_PREFIX`].
const SECRETS_END: &str = "/registry/secrets0";

impl Executor<'_> {
    /// Returns whether `step` changed anything.
    pub(super) async fn run_rotation_step(&self, step: RotationStep, log: TaskLog<'_>) -> Result<bool> {
        let work = async {
            match step {
                RotationStep::RefreshTokenSecrets => self.refresh_token_secrets(log).await,
                RotationStep::RestartPods(policy) => self.restart_pods(policy, log).await,
                RotationStep::ReencryptSecrets => self.reencrypt_secrets(log).await,
                RotationStep::PruneTrustedCas => self.prune_trusted_cas().await,
            }
        };
        self.fail_on_cancellation(work).await.map(|()| true)
    }

    async fn patch_objects(&self, ids: &[ObjectId], patch: &Value) -> Result<()> {
        let patch_object =
            |id| retry_until_timeout(SHORT_TIMEOUT, async move || self.clients.kube.patch(id, patch).await);
        stream::iter(ids).map(patch_object).buffer_unordered(MAX_CONCURRENCY).try_collect().await
    }

    /// Deletes each token of another key, and waits until the controller manager has filled in a new one.
    async fn refresh_token_secrets(&self, log: TaskLog<'_>) -> Result<()> {
        let (kube, key_id) = (&self.clients.kube, self.clients.keyring.compute_token_key_id()?);
        let secrets = retry_until_timeout(SHORT_TIMEOUT, async || list_token_secrets(kube).await).await?;
        let outdated = secrets.iter().filter(|secret| secret.has_token() && !secret.is_signed_by(&key_id));
        let ids: Vec<_> = outdated.map(|secret| secret.to_object_id()).collect();
        log.log_output(&format!("replacing {} of {} tokens", ids.len(), secrets.len()));
        self.patch_objects(&ids, &json!({ "data": { "token": null } })).await?;
        let check_tokens = async || {
            let Some(secret) =
                list_token_secrets(kube).await?.into_iter().find(|secret| !secret.is_signed_by(&key_id))
            else {
                return Ok(());
            };
            let reason = format!("{} has no token of the new key", secret.to_object_id());
            let fix = "run `journalctl -u kube-controller-manager` on the masters, or delete the Secret";
            Err(Error::new(reason, fix).with_kind(ErrorKind::CheckFailed).into_transient())
        };
        retry_until_timeout(self.cluster.rollout.effective_timeout(), check_tokens).await
    }

    /// An empty patch suffices: the API server rewrites an unchanged object that it has decrypted with an old key.
    async fn reencrypt_secrets(&self, log: TaskLog<'_>) -> Result<()> {
        let mut outdated = Vec::new();
        for _ in 0..=MAX_ENCRYPTION_PASSES {
            self.patch_objects(&outdated, &json!({})).await?;
            outdated = self.list_outdated_secrets().await?;
            log.log_output(&format!("{} Secrets in etcd are encrypted with another key", outdated.len()));
            if outdated.is_empty() {
                return Ok(());
            }
        }
        let reason =
            format!("{} and {} more are still encrypted with another key", outdated[0], outdated.len() - 1);
        Err(Error::new(
            reason,
            "check that every API server uses kprov's encryption file, and run the command again",
        )
        .with_kind(ErrorKind::CheckFailed))
    }

    /// Reads every Secret from etcd, and returns those that lack the prefix of the active key.
    async fn list_outdated_secrets(&self) -> Result<Vec<ObjectId>> {
        let expected_prefix = self.clients.keyring.format_encryption_prefix();
        let (mut range, mut outdated) = (SECRETS_PREFIX.to_owned()..SECRETS_END.to_owned(), Vec::new());
        loop {
            let page =
                retry_until_timeout(SHORT_TIMEOUT, async || self.clients.etcd.read_entries(&range).await)
                    .await?;
            for (key, value) in page.entries {
                if !value.starts_with(expected_prefix.as_bytes()) {
                    let (namespace, name) = key[SECRETS_PREFIX.len()..].split_once('/').unwrap_or_default();
                    outdated.push(ObjectId::new("v1", "Secret", Some(namespace), name));
                }
                range.start = key + "\0";
            }
            if !page.has_more {
                return Ok(outdated);
            }
        }
    }

    async fn prune_trusted_cas(&self) -> Result<()> {
        let render_bundle = |ca| self.clients.keyring.render_file(KeyFile::TrustBundle(ca));
        let data = json!({
            "client-ca-file": render_bundle(Ca::Cluster)?.expose(),
            "requestheader-client-ca-file": render_bundle(Ca::FrontProxy)?.expose(),
        });
        let id = ObjectId::new("v1", "ConfigMap", Some("kube-system"), "extension-apiserver-authentication");
        self.patch_objects(&[id], &json!({ "data": data })).await
    }
}
