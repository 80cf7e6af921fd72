//! An HTTP client that tunnels through a node's SSH connection, so only the SSH port must be reachable.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, StatusCode,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio_rustls::TlsConnector;

use crate::{
    keyring::Keyring,
    model::{Context, Endpoint, Error, ErrorKind, Result, Secret},
    pki::{Ca, CertSpec, KeyFile},
    ssh::Host,
};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// A mutual TLS configuration that negotiates HTTP/2.
#[derive(Clone)]
pub struct TlsConfig {
    connector: TlsConnector,
    /// The name to verify in place of the endpoint's host.
    server_name: Option<&'static str>,
}

impl TlsConfig {
    /// Issues a short-lived administrator's certificate from `ca`. Its key exists only in memory.
    pub fn for_admin(keyring: &Keyring, ca: Ca) -> Result<Self> {
        let spec = CertSpec::for_client(
            ca,
            "kprov",
            [crate::pki::SUPERUSER_GROUP.into()].into(),
            jiff::SignedDuration::from_hours(48),
        );
        let (credential, trust_bundle) =
            (keyring.issue_certificate(&spec)?, keyring.render_file(KeyFile::TrustBundle(ca))?);
        Self::new(trust_bundle.expose(), &credential.certificate, &credential.key)
    }

    /// All arguments are PEM. `certificate` and `key` identify the client.
    pub fn new(ca_certificates: &str, certificate: &str, key: &Secret) -> Result<Self> {
        let parse_certificates =
            |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect::<Vec<_>>();
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(parse_certificates(ca_certificates));
        let key = PrivateKeyDer::from_pem_slice(key.expose().as_bytes())
            .or_internal_error("cannot parse the TLS client key")?;
        let builder =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder
            .with_safe_default_protocol_versions()
            .or_internal_error("cannot set up TLS")?
            .with_root_certificates(roots);
        let mut config = builder
            .with_client_auth_cert(parse_certificates(certificate), key)
            .or_internal_error("cannot set up TLS")?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok(Self { connector: Arc::new(config).into(), server_name: None })
    }

    pub fn with_server_name(self, name: &'static str) -> Self {
        Self { server_name: Some(name), ..self }
    }
}

pub struct HttpResponse {
    pub status: StatusCode,
    /// The parsed JSON body, or a `Value::String` if the body is not JSON.
    pub body: Value,
}

impl HttpResponse {
    pub fn text(&self) -> &str {
        self.body.as_str().unwrap_or_default()
    }

    /// The server's error message, without the passing (`[+]`) lines of a health endpoint.
    pub fn error_message(&self) -> String {
        if let Some(message) = self.body["message"].as_str() {
            return message.into();
        }
        match self.body.as_str() {
            Some(text) => text.lines().filter(|line| !line.starts_with("[+]")).collect::<Vec<_>>().join("\n"),
            None => self.body.to_string(),
        }
    }

    /// The largest sample of the metric `name` on a Prometheus page.
    pub fn get_metric(&self, name: &str) -> Option<f64> {
        let samples = self
            .text()
            .lines()
            .filter_map(|line| line.strip_prefix(name))
            .filter(|rest| rest.starts_with(['{', ' ']));
        samples.filter_map(|rest| rest.rsplit(' ').next()?.parse().ok()).reduce(f64::max)
    }
}

/// A client for one endpoint. With TLS, all requests share one HTTP/2 connection; without TLS, each request
/// opens an HTTP/1 connection.
pub struct Client {
    host: Arc<dyn Host>,
    endpoint: Endpoint,
    tls: Option<TlsConfig>,
    http2_sender: Mutex<Option<http2::SendRequest<Full<Bytes>>>>,
}

impl Client {
    pub fn new(host: Arc<dyn Host>, endpoint: Endpoint, tls: Option<TlsConfig>) -> Self {
        Self { host, endpoint, tls, http2_sender: Mutex::default() }
    }

    /// A client for `port` on the loopback address of `host`.
    pub fn new_loopback(host: Arc<dyn Host>, port: u16, tls: Option<TlsConfig>) -> Self {
        Self::new(host, Endpoint::new([127, 0, 0, 1], port), tls)
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<HttpResponse> {
        self.send_with_timeout(method, path, body, REQUEST_TIMEOUT).await
    }

    /// `body` is a content type and a value. Connection errors and timeouts are transient; an HTTP error status
    /// is returned as `Ok`.
    pub async fn send_with_timeout(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
        timeout: Duration,
    ) -> Result<HttpResponse> {
        let uri = if self.tls.is_some() { format!("https://{}{path}", self.endpoint) } else { path.into() };
        let request = Request::builder()
            .method(method)
            .uri(uri)
            .header("host", self.endpoint.to_string())
            .header("user-agent", "kprov");
        let request = match body {
            Some((content_type, body)) => {
                request.header("content-type", content_type).body(body.to_string().into())
            }
            None => request.body(Full::default()),
        };
        let pending_response = tokio::time::timeout(
            timeout,
            self.send_and_receive(request.or_internal_error("cannot build the HTTP request")?),
        );
        let result = pending_response.await.unwrap_or_else(|elapsed| {
            Err(self.request_error().with_kind(ErrorKind::Timeout).with_cause(&elapsed))
        });
        if result.is_err()
            && let Ok(mut cached_sender) = self.http2_sender.try_lock()
        {
            *cached_sender = None;
        }
        result
    }

    async fn send_and_receive(&self, request: Request<Full<Bytes>>) -> Result<HttpResponse> {
        let to_request_error = |error: hyper::Error| self.request_error().with_cause(&error);
        let response = match &self.tls {
            Some(tls) => self.get_http2_sender(tls).await?.send_request(request).await,
            None => {
                let (mut sender, connection) = http1::handshake(TokioIo::new(self.open_tunnel().await?))
                    .await
                    .map_err(to_request_error)?;
                tokio::spawn(connection);
                sender.send_request(request).await
            }
        };
        let (head, body) = response.map_err(to_request_error)?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE_BYTES)
            .collect()
            .await
            .map_err(|error| self.request_error().with_cause(&*error))?;
        let bytes = body.to_bytes();
        let body = serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
        Ok(HttpResponse { status: head.status, body })
    }

    async fn get_http2_sender(&self, tls: &TlsConfig) -> Result<http2::SendRequest<Full<Bytes>>> {
        let mut cached_sender = self.http2_sender.lock().await;
        if let Some(sender) = cached_sender.as_ref().filter(|sender| !sender.is_closed()) {
            return Ok(sender.clone());
        }
        let name =
            ServerName::try_from(tls.server_name.map_or_else(|| self.endpoint.host.to_string(), Into::into))
                .or_internal_error("the endpoint's host is not a valid TLS server name")?;
        let stream = tls
            .connector
            .connect(name, self.open_tunnel().await?)
            .await
            .map_err(|error| self.request_error().with_cause(&error))?;
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
        let (sender, connection) =
            handshake.await.map_err(|error| self.request_error().with_cause(&error))?;
        tokio::spawn(connection);
        Ok(cached_sender.insert(sender).clone())
    }

    async fn open_tunnel(&self) -> Result<Box<dyn crate::ssh::Stream>> {
        self.host.open_tunnel(&self.endpoint.host.to_string(), self.endpoint.port).await
    }

    fn request_error(&self) -> Error {
        Error::new(
            format!("the request to {} failed", self.endpoint),
            "on the node, run `journalctl -u UNIT` for the service that listens on that port",
        )
        .into_transient()
    }
}
