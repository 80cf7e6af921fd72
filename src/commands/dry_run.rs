//! `deploy --dry-run=container|vm`: runs the deploy on temporary local machines.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_util::sync::CancellationToken;

use super::{
    Source,
    deploy::{self, DeployOutcome},
    session::{Operator, Session},
};
pub use crate::lab::{Driver, OsAssignment};
use crate::{
    inventory::Inventory,
    lab,
    model::{Context, Error, Result},
    store,
};

pub struct Options {
    pub driver: Driver,
    pub image: Option<PathBuf>,
    pub os: Vec<OsAssignment>,
    /// Leaves the lab running after the deploy.
    pub keep_lab: bool,
    /// The maximum number of workers to start for each combination of roles and groups. `None` starts all.
    pub max_workers_per_kind: Option<usize>,
}

pub struct DryRunOutcome {
    pub deploy_outcome: DeployOutcome,
    /// The path of the lab's inventory, if the lab was left running.
    pub lab_inventory_path: Option<PathBuf>,
}

/// Starts a lab for `inventory`, deploys to it, and removes it unless `options.keep_lab` is set.
pub async fn deploy_to_lab(
    mut inventory: Inventory,
    path: &Path,
    options: Options,
    operator: Arc<dyn Operator>,
    progress: impl Fn(&str) + Send + Sync + 'static,
    cancel_token: &CancellationToken,
) -> Result<DryRunOutcome> {
    // The real cluster would accept every certificate that a lab had issued with its CA.

    inventory.document.pki.ca = None;
    if let Some(max_per_kind) = options.max_workers_per_kind {
        limit_workers(&mut inventory, max_per_kind);
    }
    let (state_dir, cache_dir) = (store::get_state_dir()?, store::get_cache_dir()?);
    let temporary_directory = store::create_temp_dir(&state_dir.join("rehearsals"))?;
    let lab_path = temporary_directory.path().join("inventory.toml");
    let lab_options = lab::LabOptions {
        driver: options.driver,
        image: options.image,
        os: options.os,
        state_dir,
        cache_dir,
    };
    let (output_path, lab_cancel_token) = (lab_path.clone(), cancel_token.clone());
    let start_task = tokio::task::spawn_blocking(move || {
        lab::up(&inventory, &output_path, &lab_options, &progress, &lab_cancel_token)
    });
    let lab = start_task.await.or_internal_error("starting the lab failed")??;

    let deploy_outcome = async {
        let parsed = Source::read(&lab_path)?.parse();
        let inventory = parsed.map_err(|problems| {
            Error::internal("the lab's inventory is not valid").with_detail(format!("{problems:?}"))
        })?;
        // Use the real inventory's lock file, so that the dry run tests the same artifacts.
        let session =
            Session { cancel_token: cancel_token.clone(), ..Session::new(inventory, path, operator)? };
        deploy::deploy(&session, &deploy::Options { skip_lock_file_update: true, ..Default::default() }).await
    };
    let deploy_outcome = match deploy_outcome.await {
        Ok(deploy_outcome) if options.keep_lab && !cancel_token.is_cancelled() => {
            return Ok(DryRunOutcome {
                deploy_outcome,
                lab_inventory_path: Some(temporary_directory.keep().join("inventory.toml")),
            });
        }
        other => other,
    };
    tokio::task::spawn_blocking(move || lab.down()).await.or_internal_error("removing the lab failed")??;
    let mut deploy_outcome = deploy_outcome?;
    deploy_outcome.kubeconfig.take().map(fs_err::remove_file).transpose()?;
    Ok(DryRunOutcome { deploy_outcome, lab_inventory_path: None })
}

/// Keeps at most `max_per_kind` workers for each combination of roles and groups, and all masters and etcd
/// nodes.
fn limit_workers(inventory: &mut Inventory, max_per_kind: usize) {
    let mut counts = HashMap::new();
    inventory.cluster.nodes.retain(|_, node| {
        let count = counts.entry((node.roles.clone(), node.groups.clone())).or_insert(0);
        *count += 1;
        node.is_master_or_etcd() || *count <= max_per_kind
    });
    inventory.document.nodes.retain(|entry| inventory.cluster.nodes.contains_key(&entry.name));
}
