//! Pulls an image into a single-platform OCI archive, annotated with the name that `ctr images import` gives
//! it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufWriter, Read, Write},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use oci_client::{Reference, manifest::OCI_IMAGE_MEDIA_TYPE};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::json;

use super::{
    cache::Workspace,
    checksum::Checksum,
    local_file::LocalFile,
    registry::{RegistryClients, Repository},
    transfer::{self, ProgressCallback, Transfer},
};
use crate::{
    inventory::Artifacts,
    model::{Arch, Artifact, Context, Digest, Error, Result},
    resource::IMAGE_ARCHIVE_FILE,
};

const MAX_CONCURRENT_LAYERS: usize = 3;

/// What an image reference resolves to: a multi-platform index, or a single image.
#[derive(Deserialize)]
#[serde(untagged, expecting = "an index or a manifest with SHA-256 digests")]
enum IndexOrManifest {
    Index { manifests: Vec<Descriptor> },
    Image(Manifest),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Manifest {
    media_type: Option<String>,
    config: Descriptor,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Descriptor {
    #[serde(deserialize_with = "deserialize_prefixed_digest")]
    digest: Digest,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    /// Accepts only the baseline variants of `arch`. Later variants need CPU features that a node may lack.
    fn runs_on(&self, arch: Arch) -> bool {
        self.os == "linux"
            && self.architecture.parse() == Ok(arch)
            && matches!(self.variant.as_deref(), None | Some("" | "v1" | "v8"))
    }
}

fn deserialize_prefixed_digest<'de, D: Deserializer<'de>>(input: D) -> Result<Digest, D::Error> {
    String::deserialize(input)?.trim_start_matches("sha256:").parse().map_err(serde::de::Error::custom)
}

pub fn parse_reference(reference: &str) -> Result<Reference> {
    reference.parse().or_error(
        format!("{reference:?} is not an image reference"),
        "write it like \"registry.example.com/team/app:1.2.3\"",
    )
}

/// The name that containerd looks `reference` up by: fully qualified, and without a tag if it has a digest.
pub fn canonicalize_reference(reference: &str) -> Result<String> {
    let parsed = parse_reference(reference)?;
    Ok(parsed
        .digest()
        .map_or_else(|| parsed.whole(), |digest| parsed.clone_with_digest(digest.into()).whole()))
}

/// The canonical names of the images in `artifacts.images`.
pub fn list_configured_images(settings: &Artifacts) -> Result<BTreeSet<String>> {
    settings.images.iter().map(|reference| canonicalize_reference(reference)).collect()
}

fn parse_json<T: DeserializeOwned>(json: &[u8], repository: &Repository) -> Result<T> {
    serde_json::from_slice(json).or_error(
        format!("{} is not a container image that kprov can read", repository.describe()),
        "check the reference, and that no mirror or proxy returns a login or error page",
    )
}

/// The digest of the image's manifest for `arch`.
pub async fn resolve_digest(registries: &RegistryClients, reference: &str, arch: Arch) -> Result<Digest> {
    let attempt = |repository: Repository| async move {
        let raw_manifest = repository.fetch_manifest(None).await?;
        let digest = match parse_json(&raw_manifest, &repository)? {
            IndexOrManifest::Index { manifests } => manifests
                .iter()
                .find(|entry| entry.platform.as_ref().is_some_and(|platform| platform.runs_on(arch)))
                .map(|entry| entry.digest),
            IndexOrManifest::Image(manifest) => {
                let config = repository.fetch_blob(manifest.config.digest, 0).await?;
                let config = transfer::read_to_memory(config, &repository.describe()).await?;
                parse_json::<Platform>(&config, &repository)?
                    .runs_on(arch)
                    .then(|| Digest::compute(&raw_manifest))
            }
        };
        digest.ok_or_else(|| {
            let fix = "name an image that is built for every architecture among the nodes";
            Error::new(format!("{} has no build for linux/{arch}", repository.describe()), fix)
        })
    };
    registries.try_each_server(&parse_reference(reference)?, attempt).await
}

/// Pulls the image into `workspace` by the digest of `artifact`, so a moved tag has no effect.
pub async fn pull_image(
    registries: &RegistryClients,
    reference: &str,
    artifact: &Artifact,
    workspace: &Workspace,
    progress: ProgressCallback<'_>,
) -> Result<Vec<LocalFile>> {
    let attempt = |repository: Repository| async move {
        let raw_manifest = repository.fetch_manifest(Some(artifact.digest)).await?;
        let Manifest { media_type, config, layers } = parse_json(&raw_manifest, &repository)?;
        let blobs = layers.iter().chain([&config]).map(|blob| (blob.digest, blob.size)).collect();
        download_blobs(&repository, &blobs, workspace, progress).await?;
        let media_type = media_type.unwrap_or_else(|| OCI_IMAGE_MEDIA_TYPE.into());
        Ok(OciLayout {
            reference: reference.into(),
            arch: artifact.arch,
            media_type,
            manifest: raw_manifest,
            blobs,
        })
    };
    let layout = registries.try_each_server(&parse_reference(reference)?, attempt).await?;
    workspace.run_blocking(move |workspace| Ok(vec![layout.write_archive(workspace)?])).await
}

async fn download_blobs(
    repository: &Repository,
    blobs: &BTreeMap<Digest, u64>,
    workspace: &Workspace,
    progress: ProgressCallback<'_>,
) -> Result<()> {
    let total = blobs.values().fold(0, |sum: u64, size| sum.saturating_add(*size));
    let byte_counters: &Vec<_> = &blobs.iter().map(|_| AtomicU64::new(0)).collect();
    let mut downloads = Vec::new();
    for ((&digest, &size), counter) in blobs.iter().zip(byte_counters) {
        downloads.push(async move {
            let transfer = Transfer {
                source: format!("layer {} of {}", digest.to_short_hex(), repository.describe()),
                checksum: Checksum::Sha256(digest),
                max_size: size,
                path: workspace.download_path(digest),
                mismatch_fix: "check the registry's storage, and any mirror or proxy",
                progress: &|downloaded, _| {
                    counter.store(downloaded, Relaxed);
                    progress(byte_counters.iter().map(|counter| counter.load(Relaxed)).sum(), Some(total));
                },
            };
            // A corrupt layer of full length has no remaining range to request, so restart it.
            transfer.run(|offset| repository.fetch_blob(digest, if offset < size { offset } else { 0 })).await
        });
    }
    stream::iter(downloads).buffer_unordered(MAX_CONCURRENT_LAYERS).try_collect().await
}

/// An image whose blobs are in a workspace.
struct OciLayout {
    reference: String,
    arch: Arch,
    media_type: String,
    manifest: Bytes,
    blobs: BTreeMap<Digest, u64>,
}

impl OciLayout {
    /// Writes the OCI archive. The output is deterministic.
    fn write_archive(&self, workspace: &Workspace) -> io::Result<LocalFile> {
        let digest = Digest::compute(&self.manifest);
        let index = json!({ "schemaVersion": 2, "manifests": [{
            "mediaType": self.media_type,
            "digest": format!("sha256:{digest}"),
            "size": self.manifest.len(),
            "platform": { "os": "linux", "architecture": self.arch },
            "annotations": { "io.containerd.image.name": self.reference },
        }] });
        let file = fs_err::File::create(workspace.output_dir().join(IMAGE_ARCHIVE_FILE))?;
        let mut archive = tar::Builder::new(BufWriter::with_capacity(1 << 18, file));
        let mut append = |path: &str, size: u64, contents: &mut dyn Read| {
            let mut header = tar::Header::new_gnu();
            header.set_size(size);
            header.set_mode(0o644);
            archive.append_data(&mut header, path, contents)
        };
        for (path, mut contents) in [
            ("oci-layout", &br#"{"imageLayoutVersion":"1.0.0"}"#[..]),
            ("index.json", index.to_string().as_bytes()),
            (&format!("blobs/sha256/{digest}"), &self.manifest),
        ] {
            append(path, contents.len() as u64, &mut contents)?;
        }
        for digest in self.blobs.keys() {
            let mut blob = fs_err::File::open(workspace.download_path(digest))?;
            append(&format!("blobs/sha256/{digest}"), blob.metadata()?.len(), &mut blob)?;
        }
        archive.into_inner()?.flush()?;
        LocalFile::from_disk(&workspace.output_dir(), IMAGE_ARCHIVE_FILE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_take_the_form_that_containerd_looks_up() {
        let digest = Digest::compute("");
        for (input, expected) in [
            ("nginx", "docker.io/library/nginx:latest".to_owned()),
            ("example.com:5000/a/b:1", "example.com:5000/a/b:1".to_owned()),
            (&format!("team/app:1@sha256:{digest}"), format!("docker.io/team/app@sha256:{digest}")),
        ] {
            assert_eq!(canonicalize_reference(input).unwrap(), expected);
        }
        assert!(canonicalize_reference("https://example.com/app").is_err());
    }
}
