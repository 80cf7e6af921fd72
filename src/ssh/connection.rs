//! An authenticated SSH connection: its handshake, its TCP forwarding and its errors.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use russh::{
    ChannelOpenFailure, Preferred, cipher,
    client::{self, Handle},
    kex,
    keys::Algorithm,
    mac,
};
use tokio::{task::spawn_blocking, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Stream,
    auth::Authenticator,
    credentials::Credentials,
    deadline::Deadline,
    handler::{ClientError, ClientHandler, CloseReason},
    known_hosts::KnownHosts,
    settings::Settings,
    slots::SessionSlots,
    transport::TimeoutStream,
};
use crate::model::{Context, Error, ErrorKind, Result};

pub(super) struct Connection {
    pub handle: Handle<ClientHandler>,
    pub settings: Arc<Settings>,
    pub slots: SessionSlots,
    close_reason: CloseReason,
}

/// The result of a TCP forwarding request.
pub(super) enum ForwardResult {
    Open(Box<dyn Stream>),
    Forbidden,
    Unreachable,
}

impl Connection {
    /// Performs the key exchange and authenticates over `stream`. `password_rejected` persists across
    /// attempts, so that a wrong password is sent only once.
    pub async fn establish(
        stream: Box<dyn Stream>,
        settings: &Arc<Settings>,
        credentials: &Credentials,
        deadline: &Deadline,
        password_rejected: &OnceLock<()>,
    ) -> Result<Self> {
        let task_settings = settings.clone();
        let load_task = deadline.pause_during(spawn_blocking(|| KnownHosts::load(task_settings)));
        let known_hosts =
            Arc::new(load_task.await.or_internal_error("the task that reads known_hosts failed")??);
        let keepalive = settings.keepalive();
        let mut config = client::Config::default();
        config.preferred = select_algorithms(settings, &known_hosts);
        config.keepalive_interval = Some(keepalive.interval);
        config.keepalive_max = keepalive.max_missed.into();
        let cancel = CancellationToken::new();
        let stream = TimeoutStream::new(stream, keepalive.timeout(), cancel.clone());
        let cancel_guard = cancel.drop_guard();
        let close_reason = CloseReason::default();
        let handler = ClientHandler { known_hosts, close_reason: close_reason.clone() };
        let handle = client::connect_stream(config.into(), stream, handler).await;
        let mut handle =
            handle.map_err(|client_error| convert_handshake_error(client_error, settings, &close_reason))?;

        let mut authenticator =
            Authenticator::new(&mut handle, settings, credentials, deadline, password_rejected);
        if let Err(client_error) = authenticator.authenticate().await {
            let exceeded_max_attempts =
                close_reason.get().is_some_and(|message| message.contains("authentication failures"));
            return Err(if exceeded_max_attempts {
                too_many_attempts_error(authenticator.rejection_error())
            } else {
                convert_handshake_error(client_error, settings, &close_reason)
            });
        }
        cancel_guard.disarm();
        Ok(Self { handle, settings: settings.clone(), slots: SessionSlots::new(), close_reason })
    }

    pub fn connection_lost_error(&self) -> Error {
        Error::new(
            format!("lost the connection to {}", self.settings.label()),
            "check that the machine is up and reachable, then run the command again",
        )
        .with_detail(self.close_reason.get().cloned().unwrap_or_default())
        .with_kind(ErrorKind::Unreachable)
        .into_transient()
    }

    /// Asks the server to open a TCP connection to `host` and `port`.
    pub async fn forward_tcp(
        self: &Arc<Self>,
        host: &str,
        port: u16,
        connect_timeout: Duration,
    ) -> Result<ForwardResult> {
        let (connection, host) = (self.clone(), host.to_owned());
        // Open the channel in a task, so that the channel is still closed if the caller is cancelled first.
        let open_task = tokio::spawn(async move {
            let channel =
                connection.handle.channel_open_direct_tcpip(host, port.into(), "127.0.0.1", 0).await;
            channel.map(russh::Channel::into_stream)
        });
        match timeout(connect_timeout, open_task).await {
            Ok(Ok(Ok(stream))) => Ok(ForwardResult::Open(Box::new(stream))),
            Err(_) | Ok(Ok(Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::ConnectFailed)))) => {
                Ok(ForwardResult::Unreachable)
            }
            Ok(Ok(Err(russh::Error::ChannelOpenFailure(_)))) => Ok(ForwardResult::Forbidden),
            Ok(_) => Err(self.connection_lost_error()),
        }
    }
}

/// Returns the algorithms that the SSH configuration allows and russh supports, in order of preference.
fn select_algorithms(settings: &Settings, known_hosts: &KnownHosts) -> Preferred {
    let mut ciphers: Vec<cipher::Name> =
        settings.get_list("ciphers").filter_map(|name| name.try_into().ok()).collect();
    // Prefer AES-GCM, which CPUs accelerate in hardware.
    ciphers.sort_by_key(|name| !name.as_ref().contains("-gcm"));
    let key_exchanges = settings.get_list("kexalgorithms").filter_map(|name| kex::Name::try_from(name).ok());
    let extensions = [kex::EXTENSION_SUPPORT_AS_CLIENT, kex::EXTENSION_OPENSSH_STRICT_KEX_AS_CLIENT];
    let host_keys = |suffix: &'static str| {
        let names = settings.get_list("hostkeyalgorithms").filter_map(move |name| name.strip_suffix(suffix));
        names.filter(|name| !name.contains('@')).filter_map(|name| Algorithm::new(name).ok())
    };
    let mut keys: Vec<_> = host_keys("").collect();
    keys.sort_by_key(|algorithm| known_hosts.rank_algorithm(algorithm));
    let mut certificates: Vec<_> =
        host_keys("-cert-v01@openssh.com").filter(|_| known_hosts.has_ca()).collect();
    certificates.sort_by_key(|algorithm| known_hosts.rank_algorithm(algorithm));
    Preferred {
        kex: key_exchanges.chain(extensions).collect(),
        key: keys.into(),
        host_key_certificates: certificates.into(),
        cipher: ciphers.into(),
        mac: settings.get_list("macs").filter_map(|name| mac::Name::try_from(name).ok()).collect(),
        ..Preferred::DEFAULT
    }
}

fn convert_handshake_error(
    client_error: ClientError,
    settings: &Settings,
    close_reason: &CloseReason,
) -> Error {
    use russh::Error::{Disconnect, HUP, IO, NoCommonAlgo, RecvError, SendError};
    let label = settings.label();
    match client_error {
        ClientError::Application(error) => error,
        ClientError::Protocol(error @ (IO(_) | Disconnect | HUP | SendError | RecvError)) => Error::new(
            format!("{label} closed the connection before authentication finished"),
            "check that sshd has started and is not dropping connections (MaxStartups, fail2ban)",
        )
        .with_detail(close_reason.get().cloned().unwrap_or_else(|| error.to_string()))
        .with_kind(ErrorKind::Unreachable)
        .into_transient(),
        ClientError::Protocol(NoCommonAlgo { kind, ours, theirs }) => Error::new(
            format!("{label} and kprov have no {kind:?} algorithm in common"),
            "enable one of the server's algorithms in ssh_config, or one of kprov's in sshd_config",
        )
        .with_detail(format!("the server has {}; kprov has {}", theirs.join(","), ours.join(","))),
        ClientError::Protocol(error) => Error::new(
            format!("the SSH handshake with {label} failed"),
            "check that `ssh.host` and `ssh.port` point to an SSH server",
        )
        .with_cause(&error),
    }
}

fn too_many_attempts_error(error: Error) -> Error {
    Error {
        reason: format!("{}: too many authentication attempts", error.reason),
        fix: "set `ssh.key` to the key that the server accepts, so that it is offered first".into(),
        ..error
    }
}
