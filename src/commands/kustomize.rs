//! Builds the add-ons' kustomizations before planning.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    artifact::{ArtifactRequest, ArtifactStore, LocalFile},
    client::kustomize::Workspace,
    model::Result,
    resource::addon::RemoteSource,
};

/// Returns the YAML of each kustomization, by its path in `manifests`. `downloads` holds their remote files.
pub(super) async fn build_kustomizations(
    request: ArtifactRequest<'_>,
    downloads: &BTreeMap<String, Arc<[u8]>>,
) -> Result<BTreeMap<String, Arc<[u8]>>> {
    let (kustomizations, cache_directory) = (&request.cluster.kustomizations, request.cache_dir);
    let mut manifests = BTreeMap::new();
    if kustomizations.is_empty() {
        return Ok(manifests);
    }
    let kubectl = fetch_kubectl(request).await?;
    let workspace = Workspace::create(cache_directory, kubectl.as_ref().map(|file| file.path.as_path()))?;
    for (path, kustomization) in kustomizations {
        let remote_files = kustomization.urls.iter().filter_map(|(path, url)| {
            Some((path, &downloads.get(&RemoteSource::Url(url.clone()).to_key())?[..]))
        });
        manifests
            .insert(path.display().to_string(), workspace.build(kustomization, remote_files).await?.into());
    }
    Ok(manifests)
}

/// Returns the cluster's own kubectl, if it runs on this computer.
async fn fetch_kubectl(request: ArtifactRequest<'_>) -> Result<Option<LocalFile>> {
    let local_arch = std::env::consts::ARCH.parse().ok();
    let Some(arch) = local_arch.filter(|arch| cfg!(target_os = "linux") && request.arches.contains(arch))
    else {
        return Ok(None);
    };
    let store = ArtifactStore::resolve(request).await?;
    Ok(store.fetch(store.release().get("kubectl", arch)?, &|_, _| {}).await?.pop())
}
