//! Fetches add-ons' manifests and charts from a bundle, the cache or the web, and verifies their digests.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::{
    bundle::Bundle,
    disk::write_atomically,
    documents::Documents,
    http::{self, HttpClient},
    image,
    lock::LockFile,
    registry::{RegistryClients, Repository},
    request::ArtifactRequest,
    transfer::{self, MAX_CONCURRENCY},
};
use crate::{
    k8s::{manifest, object::get_array_items},
    model::{Context, Digest, Error, Result},
    resource::addon::RemoteSource,
};

/// A document's contents, and the digest that its repository publishes, if any.
type Download = (Vec<u8>, Option<Digest>);

/// Fetches every one of `remotes`. Fails if a download differs from the digest in the lock file.
pub async fn fetch_documents(request: &ArtifactRequest<'_>, remotes: &[RemoteSource]) -> Result<Documents> {
    if remotes.is_empty() {
        return Ok(Documents::new());
    }
    if let Some(dir) = &request.cluster.artifacts.bundle {
        let bundle = Bundle::open(dir)?;
        return remotes
            .iter()
            .map(|remote| Ok((remote.to_key(), bundle.read_document(&remote.to_key())?.into())))
            .collect();
    }
    let pins = LockFile::read(request.lock_file)?.map(|lock| lock.documents).unwrap_or_default();
    let (client, documents_dir) =
        (HttpClient::new(&request.cluster.artifacts), request.cache_dir.join("documents"));
    let fetch_document = async |remote: &RemoteSource| {
        let (key, pin) = (remote.to_key(), pins.get(&remote.to_key()));
        let cached = pin.and_then(|pin| {
            std::fs::read(documents_dir.join(pin.to_string()))
                .ok()
                .filter(|bytes| Digest::compute(bytes) == *pin)
        });
        if let Some(bytes) = cached {
            return Ok((key, bytes.into()));
        }
        let bytes = download_document(remote, &client, request).await?;
        if pin.is_some_and(|pin| *pin != Digest::compute(&bytes)) {
            return Err(Error::new(
                format!("{key} does not match its digest in the lock file"),
                "if it was changed on purpose, delete its line from the lock file",
            ));
        }
        fs_err::create_dir_all(&documents_dir)?;
        write_atomically(&documents_dir.join(Digest::compute(&bytes).to_string()), |file| {
            std::io::Write::write_all(file, &bytes)
        })?;
        Ok((key, bytes.into()))
    };
    stream::iter(remotes).map(fetch_document).buffered(MAX_CONCURRENCY).try_collect().await
}

async fn download_document(
    remote: &RemoteSource,
    client: &HttpClient,
    request: &ArtifactRequest<'_>,
) -> Result<Vec<u8>> {
    let key = remote.to_key();
    let (bytes, published_digest) = match remote {
        RemoteSource::Url(url) => (client.fetch_bytes(url).await?, None),
        RemoteSource::Chart { repository, name, version } => {
            download_indexed_chart(client, &key, repository, name, version).await?
        }
        RemoteSource::Oci { reference, version } => {
            download_oci_chart(request, &key, reference, version).await?
        }
    };
    if published_digest.is_some_and(|digest| digest != Digest::compute(&bytes)) {
        return Err(Error::new(
            format!("{key} does not match its published digest"),
            "check the mirror or proxy",
        ));
    }
    Ok(bytes)
}

/// Downloads a chart through the `index.yaml` of a Helm repository. `key` names the chart in errors.
async fn download_indexed_chart(
    client: &HttpClient,
    key: &str,
    repository: &str,
    name: &str,
    version: &str,
) -> Result<Download> {
    let not_found = || build_chart_not_found_error(key);
    let index_url = format!("{}/index.yaml", repository.trim_end_matches('/'));
    let index =
        manifest::parse_value(&format!("the index of {key}"), &client.fetch_bytes(&index_url).await?)?;
    let matches_version = |entry: &&Value| {
        entry["version"].as_str().map(|listed| listed.trim_start_matches('v'))
            == Some(version.trim_start_matches('v'))
    };
    let entry =
        get_array_items(&index["entries"][name]).iter().find(matches_version).ok_or_else(not_found)?;
    let url = http::parse_url(&index_url)?
        .join(entry["urls"][0].as_str().ok_or_else(not_found)?)
        .map_err(|_| not_found())?;
    Ok((
        client.fetch_bytes(url.as_str()).await?,
        entry["digest"].as_str().and_then(|digest| digest.parse().ok()),
    ))
}

/// Downloads a chart from an OCI registry. `key` names the chart in errors.
async fn download_oci_chart(
    request: &ArtifactRequest<'_>,
    key: &str,
    reference: &str,
    version: &str,
) -> Result<Download> {
    let not_found = || build_chart_not_found_error(key);
    // An OCI tag cannot contain `+`, so Helm publishes it as `_`.
    let reference = image::parse_reference(&format!("{reference}:{}", version.replace('+', "_")))?;
    let pull_chart = async |repository: Repository| {
        let manifest: Value = serde_json::from_slice(&repository.fetch_manifest(None).await?)
            .or_error(not_found().reason, not_found().fix)?;
        let layer = get_array_items(&manifest["layers"])
            .iter()
            .find(|layer| layer["mediaType"] == "application/vnd.cncf.helm.chart.content.v1.tar+gzip");
        let digest: Digest = layer
            .and_then(|layer| layer["digest"].as_str()?.strip_prefix("sha256:")?.parse().ok())
            .ok_or_else(not_found)?;
        let bytes =
            transfer::read_to_memory(repository.fetch_blob(digest, 0).await?, &repository.describe()).await?;
        Ok((bytes, Some(digest)))
    };
    RegistryClients::new(request.cluster, request.secrets).try_each_server(&reference, pull_chart).await
}

fn build_chart_not_found_error(key: &str) -> Error {
    Error::new(format!("there is no chart {key}"), "check its name and version")
}
