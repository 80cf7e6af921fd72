//! `bundle`: downloads every artifact that an offline deploy needs.

use std::{collections::BTreeSet, path::Path};

use super::session::Session;
use crate::{
    artifact::BundleProgressCallback,
    model::{Arch, Result},
    role,
};

/// Writes the bundle to `output_directory`. Returns the required OS packages, which a bundle cannot include.
pub async fn create_bundle(
    session: &mut Session,
    output_directory: &Path,
    architectures: BTreeSet<Arch>,
    progress: BundleProgressCallback<'_>,
) -> Result<BTreeSet<String>> {
    // Ignore `artifacts.bundle`, so that the same inventory can create a bundle and deploy from it.
    session.inventory.cluster.artifacts.bundle = None;
    session.inventory.cluster.artifacts.addon_images = true;
    let (artifact_store, _) =
        session.resolve_artifacts_and_addons(architectures, &[], &BTreeSet::new()).await?;
    artifact_store.write_bundle(output_directory, progress).await?;
    artifact_store.write_lock_file()?;
    Ok(role::build_probe_specs(session.cluster())?
        .into_iter()
        .flat_map(|probe_spec| probe_spec.packages)
        .collect())
}
