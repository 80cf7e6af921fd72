//! The russh client handler, which verifies the host key and records why the connection ended.

use std::sync::{Arc, OnceLock};

use russh::{
    client::{self, DisconnectReason},
    keys::PublicKeyOrCertificate,
};
use tokio::task::spawn_blocking;

use super::known_hosts::KnownHosts;
use crate::model::{Context, Error, Result};

/// Why the connection closed. Unset while it is open.
pub(super) type CloseReason = Arc<OnceLock<String>>;

/// An error from russh, or a kprov error that a callback returns through russh.
#[derive(Debug)]
pub(super) enum ClientError {
    Protocol(russh::Error),
    Application(Error),
}

impl From<russh::Error> for ClientError {
    fn from(error: russh::Error) -> Self {
        Self::Protocol(error)
    }
}

impl From<russh::SendError> for ClientError {
    fn from(_: russh::SendError) -> Self {
        Self::Protocol(russh::Error::SendError)
    }
}

impl From<Error> for ClientError {
    fn from(error: Error) -> Self {
        Self::Application(error)
    }
}

pub(super) struct ClientHandler {
    pub known_hosts: Arc<KnownHosts>,
    pub close_reason: CloseReason,
}

impl client::Handler for ClientHandler {
    type Error = ClientError;

    async fn check_server_key(&mut self, server_key: &PublicKeyOrCertificate) -> Result<bool, ClientError> {
        let known_hosts = self.known_hosts.clone();
        let (key, certificate) = (server_key.public_key(), server_key.certificate().cloned());
        let verification = spawn_blocking(move || known_hosts.verify(&key, certificate.as_ref()));
        verification.await.or_internal_error("the task that verifies the host key failed")??;
        Ok(true)
    }

    async fn disconnected(&mut self, reason: DisconnectReason<ClientError>) -> Result<(), ClientError> {
        self.close_reason.get_or_init(|| match reason {
            DisconnectReason::ReceivedDisconnect(disconnect) => {
                format!("the server disconnected with {:?}", disconnect.message)
            }
            DisconnectReason::Error(ClientError::Protocol(error)) => error.to_string(),
            DisconnectReason::Error(ClientError::Application(error)) => error.to_string(),
        });
        Ok(())
    }
}
