//! Downloads from web servers, through the inventory's mirrors and CA and the usual proxy variables.

use std::{
    collections::BTreeMap,
    error::Error as StdError,
    io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use reqwest::{Client, RequestBuilder, Response, StatusCode, header::RANGE};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use url::Url;

use super::{
    cache::{CacheEntry, Workspace},
    catalog::ChecksumFile,
    checksum::Checksum,
    local_file::LocalFile,
    retry::{self, Backoff},
    transfer::{self, Body, ProgressCallback, Transfer},
};
use crate::{
    inventory::Artifacts,
    model::{Context, Error, Result},
};

pub const PROXY_CREDENTIALS_FIX: &str =
    "put the credentials in the proxy's variable, as in HTTPS_PROXY=http://user:password@host:port";
/// Large enough for a VM disk image.
const MAX_DOWNLOAD_SIZE: u64 = 32 << 30;

/// Returns the cached copy of `url`, downloading it on a cache miss. The download is verified against
/// `expected`, and resumes after an interruption.
pub async fn download(
    url: &str,
    expected: &Checksum,
    cache_dir: &Path,
    progress: ProgressCallback<'_>,
) -> Result<PathBuf> {
    const NAME: &str = "download";
    let url = parse_url(url)?;
    let build = |workspace: Workspace| async move {
        let transfer = Transfer {
            source: redact_url(&url),
            checksum: *expected,
            max_size: MAX_DOWNLOAD_SIZE,
            path: workspace.download_path(NAME),
            mismatch_fix: "run the command again; the file may have been replaced by a newer one meanwhile",
            progress,
        };
        HttpClient::default().download(&url, &transfer).await?;
        let move_to_output = |workspace: &Workspace| {
            fs_err::rename(workspace.download_path(NAME), workspace.output_dir().join(NAME))?;
            Ok(vec![LocalFile::from_disk(&workspace.output_dir(), NAME)?])
        };
        workspace.run_blocking(move_to_output).await
    };
    let file = CacheEntry::new(cache_dir, &expected.to_string()).get_or_build(build).await?.pop();
    file.map(|file| file.path).ok_or_else(|| Error::internal("a cache entry lists no file"))
}

/// Fetches the checksum of `file` from a published list such as `SHA512SUMS`.
pub async fn fetch_published_checksum(list_url: &str, file: &str) -> Result<Checksum> {
    let url = parse_url(list_url)?;
    let response = HttpClient::default().send_lookup(&url).await?;
    parse_checksum_response(response, &url, file).await
}

/// An HTTP client that applies `artifacts.mirrors` and `artifacts.ca`.
#[derive(Default)]
pub struct HttpClient {
    mirrors: BTreeMap<String, String>,
    ca: Option<PathBuf>,
    /// Built on first use, because a run with a warm cache needs no client.
    client: OnceLock<Result<Client>>,
}

impl HttpClient {
    pub fn new(settings: &Artifacts) -> Self {
        Self { mirrors: settings.mirrors.clone(), ca: settings.ca.clone(), client: OnceLock::new() }
    }

    /// Applies the mirror whose prefix covers the most whole segments of `url`.
    pub fn apply_mirror(&self, url: &str) -> Result<Url> {
        let mirrored = self.mirrors.iter().filter_map(|(prefix, mirror)| {
            let rest = url.strip_prefix(prefix.trim_end_matches('/'))?;
            (rest.is_empty() || rest.starts_with('/')).then_some((mirror.trim_end_matches('/'), rest))
        });
        match mirrored.min_by_key(|(_, rest)| rest.len()) {
            Some((mirror, rest)) => parse_url(&format!("{mirror}{rest}")),
            None => parse_url(url),
        }
    }

    /// Fetches the checksum of `file` from the first of `checksum_files` that exists.
    pub async fn fetch_checksum(&self, file: &Url, checksum_files: &[ChecksumFile]) -> Result<Checksum> {
        let (directory, name) = file.path().rsplit_once('/').unwrap_or_default();
        let mut tried_urls = Vec::new();
        for checksum_file in checksum_files {
            let mut url = file.clone();
            url.set_path(&match checksum_file {
                ChecksumFile::Suffix(suffix) => format!("{directory}/{name}{suffix}"),
                ChecksumFile::Sibling(sibling) => format!("{directory}/{sibling}"),
            });
            let response = self.send_lookup(&url).await?;
            if response.status() != StatusCode::NOT_FOUND {
                return parse_checksum_response(response, &url, name).await;
            }
            tried_urls.push(redact_url(&url));
        }
        Err(Error::new(
            format!("no checksum is published for {}", redact_url(file)),
            "check that this version exists and that any mirror holds it, \
             or give its `sha256` under `artifacts.components`",
        )
        .with_detail(format!("not found: {}", tried_urls.join(", "))))
    }

    pub async fn download(&self, url: &Url, transfer: &Transfer<'_>) -> Result<()> {
        transfer.run(|offset| self.open_body(url, offset)).await
    }

    pub async fn fetch_bytes(&self, url: &str) -> Result<Vec<u8>> {
        let url = self.apply_mirror(url)?;
        transfer::read_to_memory(self.open_body(&url, 0).await?, &redact_url(&url)).await
    }

    /// Requests `url` from `offset`, or from the start if the server rejects that range.
    async fn open_body(&self, url: &Url, offset: u64) -> Result<Body> {
        if offset > 0 {
            let response = send_with_retries(
                self.build_get_request(url)?.header(RANGE, format!("bytes={offset}-")),
                url,
            )
            .await?;
            if response.status() != StatusCode::RANGE_NOT_SATISFIABLE {
                return read_response_body(response, url, offset);
            }
        }
        read_response_body(send_with_retries(self.build_get_request(url)?, url).await?, url, 0)
    }

    /// Requests a small file, such as a checksum list, with `LOOKUP_TIMEOUT` as the deadline.
    async fn send_lookup(&self, url: &Url) -> Result<Response> {
        send_with_retries(self.build_get_request(url)?.timeout(transfer::LOOKUP_TIMEOUT), url).await
    }

    fn build_get_request(&self, url: &Url) -> Result<RequestBuilder> {
        let client = self.client.get_or_init(|| {
            let (reason, fix) =
                ("cannot create the HTTP client", "check `artifacts.ca` and the system's CAs");
            let certificates = read_certificates(self.ca.as_slice())?;
            let certificates: Result<Vec<_>, _> =
                certificates.iter().map(|der| reqwest::Certificate::from_der(der)).collect();
            Client::builder()
                .user_agent(transfer::USER_AGENT)
                .referer(false)
                .connect_timeout(transfer::CONNECT_TIMEOUT)
                .read_timeout(transfer::READ_TIMEOUT)
                .tls_certs_merge(certificates.or_error(reason, fix)?)
                .build()
                .or_error(reason, fix)
        });
        Ok(client.as_ref().map_err(Clone::clone)?.get(url.clone()))
    }
}

/// Sends `request`, and retries it while the status is retryable. Returns the last response.
async fn send_with_retries(request: RequestBuilder, url: &Url) -> Result<Response> {
    // Only a request that failed to build, or that streams a body, has no clone.
    let attempt = || async { Some(request.try_clone()?.send().await) };
    let read_retry_after =
        |response: &Response| retry::parse_retry_after(response.headers(), Timestamp::now());
    let is_retryable = |response: &Response| retry::is_retryable_status(response.status().as_u16());
    let mut backoff = Backoff::default();
    let response = crate::engine::retry(attempt, |result, _| match result.as_ref()? {
        Ok(response) if is_retryable(response) => backoff.next_delay(read_retry_after(response)),
        Ok(_) => None,
        Err(error) => backoff.should_reconnect(error).then_some(std::time::Duration::ZERO),
    })
    .await
    .ok_or_else(|| Error::internal("cannot build a download request"))?
    .map_err(|error| build_unreachable_error(&redact_url(url), error))?;
    match read_retry_after(&response).filter(|_| is_retryable(&response)) {
        None => Ok(response),
        // Not transient: a caller's own retry would come before the time that the server set.
        Some(retry_after) => {
            let (status, seconds) = (response.status(), retry_after.as_secs());
            Err(Error::new(
                format!("{} answered {status} with Retry-After: {seconds}", redact_url(url)),
                format!("try again in {seconds} s, or name another server in `artifacts.mirrors`"),
            ))
        }
    }
}

/// Returns the body of a successful `response` to a request from `offset`, or an error for its status.
fn read_response_body(response: Response, url: &Url, offset: u64) -> Result<Body> {
    let status = response.status();
    if !status.is_success() {
        let fix = match status.as_u16() {
            404 | 410 => {
                "check that this version exists, and that any mirror in `artifacts.mirrors` holds it"
            }
            401 | 403 => {
                "check the credentials in the mirror's URL, and that the server allows this download"
            }
            407 => PROXY_CREDENTIALS_FIX,
            _ => "try again later, or name another server in `artifacts.mirrors`",
        };
        let error = Error::new(format!("{} answered {status}", redact_url(url)), fix);
        return Err(if retry::is_retryable_status(status.as_u16()) { error.into_transient() } else { error });
    }
    Ok(Body {
        start_offset: if status == StatusCode::PARTIAL_CONTENT { offset } else { 0 },
        length: response.content_length(),
        chunks: response.bytes_stream().map_err(|error| io::Error::other(error.without_url())).boxed(),
    })
}

async fn parse_checksum_response(response: Response, url: &Url, file: &str) -> Result<Checksum> {
    let source = redact_url(url);
    let text = transfer::read_to_memory(read_response_body(response, url, 0)?, &source).await?;
    Checksum::find_in_list(&String::from_utf8_lossy(&text), file).ok_or_else(|| {
        let fix = "check that a mirror or proxy does not return a login or error page";
        Error::new(format!("{source} holds no checksum for {file}"), fix)
    })
}

/// Whether the TLS handshake rejected the server's certificate.
fn is_certificate_error(error: &(dyn StdError + 'static)) -> bool {
    if let Some(rustls::Error::InvalidCertificate(_)) = error.downcast_ref() {
        return true;
    }
    // `io::Error::source` skips the error that it wraps.
    match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
        Some(wrapped) => is_certificate_error(wrapped),
        None => error.source().is_some_and(is_certificate_error),
    }
}

/// Converts a failed request to `source`. The error is transient unless the server's certificate was
/// rejected.
pub fn build_unreachable_error(source: &str, error: reqwest::Error) -> Error {
    let is_certificate_rejected = is_certificate_error(&error);
    // Omit the URL in `error`, because a redirect's URL can contain a token.
    let network_error = Error::new(
        format!("cannot reach {source}"),
        "check the network and HTTPS_PROXY, or use a mirror or a bundle (see `artifacts` in the inventory)",
    )
    .with_cause(&error.without_url());
    if is_certificate_rejected {
        let fix = "if the server or a proxy has a private CA, name its PEM file in `artifacts.ca`";
        return Error { fix: fix.into(), ..network_error };
    }
    network_error.into_transient()
}

pub fn parse_url(url: &str) -> Result<Url> {
    Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
        // An invalid URL may still contain credentials or a token.
        let redacted_url = url.rsplit('@').next().and_then(|rest| rest.split('?').next()).unwrap_or_default();
        Error::new(
            format!("{redacted_url:?} is not an HTTP or HTTPS URL"),
            "write it like \"https://mirror.example.com/path\"",
        )
    })
}

/// Formats `url` without its user info and query, which can contain credentials.
pub fn redact_url(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub fn read_certificates(files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let mut certificates = Vec::new();
    for path in files {
        let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&fs_err::read(path)?).collect();
        certificates.extend(parsed.ok().filter(|parsed| !parsed.is_empty()).ok_or_else(|| {
            let fix = "give a PEM file, which has a line `-----BEGIN CERTIFICATE-----`";
            Error::new(format!("{} holds no readable certificate", path.display()), fix)
        })?);
    }
    Ok(certificates)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_prefix_of_whole_segments_picks_the_mirror() {
        let mirrors = [
            ("https://example.com", "https://all.example.net/"),
            ("https://example.com/etcd/", "https://etcd.example.net/x"),
        ];
        let client = HttpClient {
            mirrors: mirrors.map(|(from, to)| (from.into(), to.into())).into(),
            ..HttpClient::default()
        };
        for (url, expected) in [
            ("https://example.com/etcd/a", "https://etcd.example.net/x/a"),
            ("https://example.com/etcd-io/a", "https://all.example.net/etcd-io/a"),
            ("https://example.com.example.org/a", "https://example.com.example.org/a"),
        ] {
            assert_eq!(client.apply_mirror(url).unwrap().as_str(), expected);
        }
    }

    #[test]
    fn messages_omit_credentials_and_tokens() {
        let url = parse_url("https://ops:hunter2@example.com:8443/a?token=hunter2").unwrap();
        assert_eq!(redact_url(&url), "https://example.com:8443/a");
        let error = parse_url("ops:hunter2@example.com/a?token=hunter2").unwrap_err();
        assert_eq!(error.reason, "\"example.com/a\" is not an HTTP or HTTPS URL");
    }
}
