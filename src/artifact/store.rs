//! The entry point to artifacts: one interface over a bundle and over the upstream releases.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    bundle::{self, Bundle},
    cache, catalog, compress,
    documents::{Documents, compute_digests},
    image,
    local_file::LocalFile,
    request::ArtifactRequest,
    select,
    transfer::{MAX_CONCURRENCY, ProgressCallback},
    upstream::Upstream,
};
use crate::{
    inventory::Artifacts,
    model::{Artifact, Release, Result, Version},
};

/// A [`ProgressCallback`] that also receives the artifact, for concurrent downloads.
pub type BundleProgressCallback<'a> = &'a (dyn Fn(&Artifact, u64, Option<u64>) + Send + Sync);

/// A cluster's artifacts, each pinned by digest, and the source to fetch them from.
pub struct ArtifactStore {
    kubernetes: Version,
    release: Release,
    source: ArtifactSource,
    cache_dir: PathBuf,
    /// The add-ons' manifests and charts, if they have been fetched. They are pinned in the lock file and
    /// written to bundles with the artifacts.
    pub documents: Option<Documents>,
}

enum ArtifactSource {
    Bundle(Bundle),
    Upstream(Box<Upstream>),
}

impl ArtifactStore {
    /// Resolves every version and digest. Queries upstream only for digests that nothing pins, and writes
    /// nothing.
    pub async fn resolve(request: ArtifactRequest<'_>) -> Result<Self> {
        let kubernetes = request.cluster.kubernetes;
        catalog::ComponentVersions::for_kubernetes(kubernetes)?;
        select::check_overrides(&request.cluster.artifacts)?;
        let (release, source) = match &request.cluster.artifacts.bundle {
            Some(dir) => {
                let bundle = Bundle::open(dir)?;
                (bundle.resolve_release(request.cluster, &request.arches)?, ArtifactSource::Bundle(bundle))
            }
            None => {
                let (upstream, release) = Upstream::resolve(&request).await?;
                (release, ArtifactSource::Upstream(Box::new(upstream)))
            }
        };
        Ok(Self { kubernetes, release, source, cache_dir: request.cache_dir.into(), documents: None })
    }

    pub fn release(&self) -> &Release {
        &self.release
    }

    /// Writes the lock file if its contents changed. Does nothing if the source is a bundle.
    pub fn write_lock_file(&self) -> Result<()> {
        match &self.source {
            ArtifactSource::Bundle(_) => Ok(()),
            ArtifactSource::Upstream(upstream) => {
                upstream.write_lock_file(self.documents.as_ref().map(compute_digests))
            }
        }
    }

    /// Returns the files of `artifact`, downloading them if needed. Concurrent callers and processes share
    /// one download, and a cancelled download resumes on the next call.
    ///
    /// Cached files are not hashed again, because the node verifies what it receives.
    pub async fn fetch(&self, artifact: &Artifact, progress: ProgressCallback<'_>) -> Result<Vec<LocalFile>> {
        match &self.source {
            ArtifactSource::Bundle(bundle) => bundle.list_files(artifact),
            ArtifactSource::Upstream(upstream) => upstream.fetch(artifact, progress).await,
        }
    }

    /// Whether [`Self::fetch`] needs no download.
    pub fn is_cached(&self, artifact: &Artifact) -> bool {
        match &self.source {
            ArtifactSource::Bundle(_) => true,
            ArtifactSource::Upstream(upstream) => upstream.is_cached(artifact),
        }
    }

    /// Whether the source is upstream, from which nodes can download directly, rather than a bundle.
    pub fn is_upstream(&self) -> bool {
        matches!(self.source, ArtifactSource::Upstream(_))
    }

    /// The URL from which a node can download the binaries of `artifact`, which may contain credentials.
    /// `None` for an image or a bundle.
    pub fn get_download_url(&self, artifact: &Artifact) -> Option<url::Url> {
        match &self.source {
            ArtifactSource::Bundle(_) => None,
            ArtifactSource::Upstream(upstream) => upstream.get_download_url(artifact),
        }
    }

    /// Call this when a node reports a corrupt file. Evicts `artifact` from the cache if it is corrupt, so
    /// that the next fetch downloads it again. A bundle cannot be repaired, so corruption there is an error.
    pub async fn evict_if_corrupt(&self, artifact: &Artifact) -> Result<()> {
        match &self.source {
            ArtifactSource::Bundle(bundle) => bundle.verify(artifact).await,
            ArtifactSource::Upstream(upstream) => upstream.evict_if_corrupt(artifact).await,
        }
    }

    /// Returns the gzip stream of an artifact's `files`, which is built once and cached. Returns `None` if they are
    /// incompressible.
    pub async fn get_or_compress(&self, files: &[LocalFile]) -> Result<Option<LocalFile>> {
        compress::get_or_compress(&self.cache_dir, files).await
    }

    /// Like [`Self::evict_if_corrupt`], for the result of [`Self::get_or_compress`].
    pub async fn evict_compressed_if_corrupt(&self, files: &[LocalFile]) -> Result<()> {
        compress::get_cache_entry(&self.cache_dir, files).evict_if_corrupt().await
    }

    /// Writes a bundle of the whole release to `dir`, or updates the bundle that is there.
    pub async fn write_bundle(&self, dir: &Path, progress: BundleProgressCallback<'_>) -> Result<()> {
        let writer = bundle::BundleWriter::create(dir)?;
        let copies: Vec<_> =
            self.release.iter().map(|artifact| self.add_to_bundle(&writer, artifact, progress)).collect();
        let entries = stream::iter(copies).buffer_unordered(MAX_CONCURRENCY).try_collect().await?;
        writer.finish(self.kubernetes, entries, self.documents.as_ref().unwrap_or(&Documents::new()))
    }

    async fn add_to_bundle(
        &self,
        writer: &bundle::BundleWriter,
        artifact: &Artifact,
        progress: BundleProgressCallback<'_>,
    ) -> Result<bundle::BundleEntry> {
        let files = self.fetch(artifact, &|downloaded, total| progress(artifact, downloaded, total)).await?;
        for file in &files {
            if !writer.add_file(file).await? {
                self.evict_if_corrupt(artifact).await?;
                return Err(cache::build_corruption_error(file));
            }
        }
        Ok(bundle::BundleEntry { artifact: artifact.clone(), files })
    }
}

/// The canonical names of the `addon_images` that kprov fetches itself: those that the bundle contains or,
/// without a bundle, all if `artifacts.addon_images` is set. Nodes pull the others.
pub fn select_images_to_fetch(settings: &Artifacts, addon_images: &BTreeSet<String>) -> Result<Vec<String>> {
    let addon_images = addon_images.iter().filter_map(|image| image::canonicalize_reference(image).ok());
    let bundle = settings.bundle.as_deref().map(Bundle::open).transpose()?;
    Ok(addon_images
        .filter(|image| bundle.as_ref().map_or(settings.addon_images, |bundle| bundle.contains_image(image)))
        .collect())
}
