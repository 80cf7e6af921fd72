//! Relays a TCP connection through a remote command, for nodes whose sshd forbids TCP forwarding.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Stream,
    session::Session,
    shell::{Shell, ShellEvent},
    transport::GuardedReader,
};
use crate::model::{Context, Error, ErrorKind, Result, take_last_lines};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const BUFFER_BYTES: usize = 64 << 10;

pub(super) fn connect_error(from: &str, host: &str, port: u16) -> Error {
    Error::new(
        format!("cannot connect to {host} port {port} from {from}"),
        "check that the service is running, and that no firewall blocks the port",
    )
    .with_kind(ErrorKind::Unreachable)
    .into_transient()
}

/// Runs `relay.sh` on `session`, and returns a stream to `host` and `port`. The script prints one byte once
/// it has connected, which is not part of the stream.
pub(super) async fn open_relay(session: Session, host: &str, port: u16) -> Result<Box<dyn Stream>> {
    let arguments = ["bash", "-c", include_str!("relay.sh"), "relay", host, &port.to_string()];
    let command = shlex::try_join(arguments).or_internal_error("a host name contains a NUL byte")?;
    let (mut shell, script) = Shell::start(session, &format!("exec {command}"), None).await?;
    let connection = shell.session.connection.clone();
    shell.session.writer.data_bytes(script).await.map_err(|_| connection.connection_lost_error())?;

    let label = connection.settings.label();
    let mut stderr = String::new();
    let wait_for_connection = async {
        loop {
            match shell.next_event().await? {
                ShellEvent::Stdout(data) if !data.is_empty() => return Ok(data.slice(1..)),
                ShellEvent::Stderr(data) => stderr += &String::from_utf8_lossy(&data),
                ShellEvent::Exited(127) => {
                    return Err(Error::new(
                        format!(
                            "{label} forbids TCP forwarding, and has no `bash` to relay the connection instead"
                        ),
                        "install bash on the machine, or set `AllowTcpForwarding local` in its sshd_config",
                    ));
                }
                ShellEvent::Exited(_) => {
                    return Err(connect_error(&label, host, port).with_detail(take_last_lines(&stderr)));
                }
                _ => {}
            }
        }
    };
    let initial_data = timeout(CONNECT_TIMEOUT, wait_for_connection)
        .await
        .map_err(|_| connect_error(&label, host, port))??;

    let (caller_end, relay_end) = tokio::io::duplex(BUFFER_BYTES);
    let copy_task = AbortOnDropHandle::new(tokio::spawn(copy_bidirectional(shell, initial_data, relay_end)));
    let (reader, writer) = tokio::io::split(caller_end);
    Ok(Box::new(tokio::io::join(GuardedReader::new(reader, copy_task), writer)))
}

/// Copies data in both directions between `shell` and `stream`, starting with `initial_data`.
async fn copy_bidirectional(mut shell: Shell, initial_data: bytes::Bytes, stream: DuplexStream) {
    let (mut from_caller, mut to_caller) = tokio::io::split(stream);
    let writer = shell.session.writer.clone();
    let upstream = async {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(byte_count @ 1..) = from_caller.read(&mut buffer).await
            && writer.data_bytes(buffer[..byte_count].to_vec()).await.is_ok()
        {}
        // bash cannot half-close a socket, so EOF is not forwarded: the peer may still send replies.
        std::future::pending().await
    };
    let downstream = async {
        let mut event = Ok(ShellEvent::Stdout(initial_data));
        loop {
            match event {
                Ok(ShellEvent::Stdout(ref data)) if to_caller.write_all(data).await.is_ok() => {}
                Ok(ShellEvent::Stderr(_)) => {}
                _ => break,
            }
            event = shell.next_event().await;
        }
    };
    tokio::select! {
        () = upstream => {}
        () = downstream => {}
    }
}
