//! The upstream releases as an artifact source: looks up the digests that nothing pins, and fills the cache.

use std::{collections::BTreeMap, path::PathBuf};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;
use url::Url;

use super::{
    archive,
    cache::{CacheEntry, Workspace},
    catalog::{self, ChecksumFile},
    checksum::Checksum,
    http::{self, HttpClient},
    image,
    local_file::LocalFile,
    lock::{LockFile, Pin},
    registry::RegistryClients,
    request::ArtifactRequest,
    select::{Selection, VersionSelector},
    transfer::{MAX_CONCURRENCY, ProgressCallback, Transfer},
};
use crate::{
    inventory::ComponentSource,
    model::{Arch, Artifact, Component, Context, Digest, Error, Release, Result, Version},
};

/// Further checksum locations to try for a `url` that the inventory overrides.
const COMMON_CHECKSUM_FILES: [ChecksumFile; 3] = [
    ChecksumFile::Suffix(".sha256"),
    ChecksumFile::Suffix(".sha256sum"),
    ChecksumFile::Sibling("SHA256SUMS"),
];

pub struct Upstream {
    http_client: HttpClient,
    registries: RegistryClients,
    overrides: BTreeMap<String, ComponentSource>,
    cache_dir: PathBuf,
    lock_file: PathBuf,
    lock: LockFile,
    download_permits: Semaphore,
}

impl Upstream {
    /// Selects and pins the artifacts of `request`. Returns the source to fetch them from, and the release.
    pub async fn resolve(request: &ArtifactRequest<'_>) -> Result<(Self, Release)> {
        let (kubernetes, settings) = (request.cluster.kubernetes, &request.cluster.artifacts);
        let previous_lock_file = LockFile::read(request.lock_file)?;
        let selector = VersionSelector {
            kubernetes,
            settings,
            lock_file: previous_lock_file.as_ref(),
            installed: request.installed,
        };
        let upstream = Self {
            http_client: HttpClient::new(settings),
            registries: RegistryClients::new(request.cluster, request.secrets),
            overrides: settings.components.clone(),
            cache_dir: request.cache_dir.into(),
            lock_file: request.lock_file.into(),
            lock: LockFile::new(kubernetes, Vec::new()),
            download_permits: Semaphore::new(MAX_CONCURRENCY),
        };
        let lookups: Vec<_> = selector
            .select_artifacts(&request.arches)?
            .into_iter()
            .map(|selection| upstream.resolve_pin(selection))
            .collect();
        let mut pins: Vec<Pin> = stream::iter(lookups).buffered(MAX_CONCURRENCY).try_collect().await?;
        let release = pins.iter().map(|pin| pin.artifact.clone()).collect();
        pins.extend(selector.list_other_arch_pins(&request.arches)?);
        let mut lock = LockFile::new(kubernetes, pins);
        lock.documents = previous_lock_file.map(|lock| lock.documents).unwrap_or_default();
        Ok((Self { lock, ..upstream }, release))
    }

    /// Converts `selection` to a pin, and fetches its digest from upstream if it has none.
    async fn resolve_pin(&self, selection: Selection) -> Result<Pin> {
        let digest = match (selection.digest, &selection.image) {
            (Some(digest), _) => digest,
            (None, Some(reference)) => {
                image::resolve_digest(&self.registries, reference, selection.arch).await?
            }
            (None, None) => self.fetch_published_digest(&selection).await?,
        };
        Ok(selection.into_pin(digest))
    }

    async fn fetch_published_digest(&self, selection: &Selection) -> Result<Digest> {
        let url = self.build_url(&selection.name, selection.version, selection.arch)?;
        let default_file = catalog::get_binary_source(&selection.name).1;
        let mut checksum_files = vec![default_file];
        if selection.source.is_some() {
            checksum_files.extend(
                COMMON_CHECKSUM_FILES.into_iter().filter(|checksum_file| *checksum_file != default_file),
            );
        }
        match self.http_client.fetch_checksum(&url, &checksum_files).await? {
            Checksum::Sha256(digest) => Ok(digest),
            Checksum::Sha512(_) => Err(Error::new(
                format!("the checksum published for {} is not a SHA-256", http::redact_url(&url)),
                format!("set `artifacts.components.{}.sha256.{}`", selection.name, selection.arch),
            )),
        }
    }

    fn build_url(&self, name: &str, version: Option<Version>, arch: Arch) -> Result<Url> {
        let version = version.ok_or_else(|| Error::internal(format!("{name} has no version")))?;
        let override_url = self.overrides.get(name).and_then(|source| source.url.clone());
        let template = override_url.unwrap_or_else(|| catalog::get_binary_source(name).0);
        self.http_client.apply_mirror(
            &template.replace("{version}", &version.to_string()).replace("{arch}", &arch.to_string()),
        )
    }

    /// Writes the lock file. If `documents` is `None`, the existing document digests are kept.
    pub fn write_lock_file(&self, documents: Option<BTreeMap<String, Digest>>) -> Result<()> {
        let mut lock = self.lock.clone();
        lock.documents = documents.unwrap_or(lock.documents);
        lock.write(&self.lock_file)
    }

    pub async fn fetch(&self, artifact: &Artifact, progress: ProgressCallback<'_>) -> Result<Vec<LocalFile>> {
        let build = |workspace| async move {
            let _permit =
                self.download_permits.acquire().await.or_internal_error("the download queue is closed")?;
            match &artifact.image {
                Some(reference) => {
                    image::pull_image(&self.registries, reference, artifact, &workspace, progress).await
                }
                None => self.download_binaries(artifact, &workspace, progress).await,
            }
        };
        self.get_cache_entry(artifact).get_or_build(build).await
    }

    pub fn is_cached(&self, artifact: &Artifact) -> bool {
        self.get_cache_entry(artifact).read_files().is_some()
    }

    pub fn get_download_url(&self, artifact: &Artifact) -> Option<Url> {
        self.build_url(&artifact.name, artifact.version, artifact.arch)
            .ok()
            .filter(|_| artifact.image.is_none())
    }

    pub async fn evict_if_corrupt(&self, artifact: &Artifact) -> Result<()> {
        self.get_cache_entry(artifact).evict_if_corrupt().await
    }

    /// The cache entry of `artifact`. Its key includes the names of the extracted binaries or the image's
    /// name, because the files depend on those as well as on the digest.
    fn get_cache_entry(&self, artifact: &Artifact) -> CacheEntry {
        let contents = artifact.image.clone().unwrap_or_else(|| list_binaries(artifact).join(" "));
        CacheEntry::new(
            &self.cache_dir,
            &format!("{}-{}", artifact.digest, Digest::compute(contents).to_short_hex()),
        )
    }

    async fn download_binaries(
        &self,
        artifact: &Artifact,
        workspace: &Workspace,
        progress: ProgressCallback<'_>,
    ) -> Result<Vec<LocalFile>> {
        let Artifact { name, arch, version, digest, .. } = artifact;
        let url = self.build_url(name, *version, *arch)?;
        let transfer = Transfer {
            source: http::redact_url(&url),
            checksum: Checksum::Sha256(*digest),
            max_size: archive::MAX_ARCHIVE_BYTES,
            path: workspace.download_path(digest),
            mismatch_fix: &format!(
                "check the mirror or proxy; if the file was replaced on purpose, accept it by setting \
                 `artifacts.components.{name}.sha256.{arch}`, which overrides the lock file"
            ),
            progress,
        };
        self.http_client.download(&url, &transfer).await?;
        let (Transfer { path, source, .. }, binaries) = (transfer, list_binaries(artifact));
        workspace
            .run_blocking(move |workspace| {
                archive::unpack_binaries(&path, &source, binaries, &workspace.output_dir())
            })
            .await
    }
}

fn list_binaries(artifact: &Artifact) -> &'static [&'static str] {
    Component::from_name(&artifact.name).map_or(&[], |component| component.binaries)
}
