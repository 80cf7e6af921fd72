//! The agent's socket: TLS where it is needed, and the limits on connections.

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

use crate::model::{Context, Error, Result};

/// Further connections wait in the kernel's accept queue.
const MAX_CONNECTIONS: usize = 1024;
/// The timeout for the TLS handshake and for each request's headers, including the idle time before them.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// Frees the permit of a client that never reads. Event streams resume on a new connection.
const MAX_CONNECTION_DURATION: Duration = Duration::from_secs(3600);

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    /// Binds `address`. `tls` holds the paths of the certificate and of the private key, and is required
    /// unless `address` is a loopback address.
    pub async fn bind(address: SocketAddr, tls: Option<(&Path, &Path)>) -> Result<Self> {
        if tls.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(Error::new(
                format!("listening on {address} without TLS would send tokens and kubeconfigs unencrypted"),
                "pass `--tls-cert` and `--tls-key`, or listen on 127.0.0.1",
            ));
        }
        let tls = tls.map(|(certificate_path, key)| build_tls_acceptor(certificate_path, key)).transpose()?;
        let socket = TcpListener::bind(address)
            .await
            .or_error(format!("cannot listen on {address}"), "choose another address with `--listen`")?;
        Ok(Self { socket, tls })
    }

    pub fn url(&self) -> Result<String> {
        Ok(format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.socket.local_addr()?))
    }

    pub(super) async fn serve(self, router: Router) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = self.socket.accept().await else {
                // The process has probably run out of file descriptors, so wait before the next accept.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let (tls, router) = (self.tls.clone(), router.clone());
            tokio::spawn(async move {
                match tls {
                    None => serve_connection(stream, router).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
                            serve_connection(stream, router).await;
                        }
                    }
                }
                drop(permit);
            });
        }
    }
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HANDSHAKE_TIMEOUT)
        .max_buf_size(64 << 10)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if let Ok(Err(error)) = timeout(MAX_CONNECTION_DURATION, connection).await {
        tracing::debug!("a client's connection ended: {error}");
    }
}

fn build_tls_acceptor(certificate_path: &Path, key: &Path) -> Result<TlsAcceptor> {
    let chain =
        CertificateDer::pem_slice_iter(&fs_err::read(certificate_path)?).collect::<Result<_, _>>().or_error(
            format!("{} is not a certificate", certificate_path.display()),
            "pass a PEM file to `--tls-cert`",
        )?;
    let key = PrivateKeyDer::from_pem_slice(&fs_err::read(key)?).or_error(
        format!("{} is not a private key", key.display()),
        "pass an unencrypted PEM file to `--tls-key`",
    )?;
    let config =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .or_error(
                "cannot serve TLS with that certificate and key",
                "pass the private key of `--tls-cert` to `--tls-key`",
            )?;
    Ok(Arc::new(config).into())
}
