//! Relays each TCP connection to the first of a route's targets that accepts it.

use std::{
    io,
    net::{SocketAddrV4, TcpListener},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::vm::TcpStack;

/// Large, because every deploy sends gigabytes of binaries through the relay.
const BUFFER_BYTES: usize = 256 * 1024;
/// How long to wait for one target before also trying the next.
const ATTEMPT_DELAY: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const BACKLOG: usize = 32;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// How this process connects to addresses inside the lab.
#[derive(Clone)]
pub(super) enum Dialer {
    /// Through kernel sockets, after entering the lab's network namespace.
    Namespace,
    /// Through the userspace TCP stack on the VMs' switch.
    Switch(TcpStack),
}

impl Dialer {
    async fn connect(&self, target: SocketAddrV4) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Namespace => {
                let stream = TcpStream::connect(target).await?;
                stream.set_nodelay(true)?;
                Ok(Box::new(stream))
            }
            Self::Switch(stack) => Ok(Box::new(stack.connect(target).await?)),
        }
    }
}

#[derive(Clone)]
pub(super) struct Route {
    pub dialer: Dialer,
    pub targets: Arc<[SocketAddrV4]>,
}

impl Route {
    /// Accepts and relays connections in a background task, until the runtime shuts down.
    pub fn serve(self, listener: TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(tokio::spawn(self.clone().relay_socket(client))),
                    // Most likely out of file descriptors, which resolves as connections close.
                    Err(_) => sleep(ATTEMPT_DELAY).await,
                }
            }
        });
        Ok(())
    }

    /// Like [`serve`](Self::serve), but listens on `address` of the gateway, inside the lab.
    pub fn serve_on_gateway(self, address: SocketAddrV4) -> io::Result<()> {
        let Dialer::Switch(stack) = &self.dialer else { return self.serve(TcpListener::bind(address)?) };
        for _ in 0..BACKLOG {
            let (stack, route) = (stack.clone(), self.clone());
            tokio::spawn(async move {
                loop {
                    if let Ok(mut client) = stack.accept(address.port()).await {
                        let route = route.clone();
                        tokio::spawn(async move { route.relay(&mut client).await });
                    }
                }
            });
        }
        Ok(())
    }

    async fn relay_socket(self, mut client: TcpStream) -> io::Result<()> {
        client.set_nodelay(true)?;
        // On an error, reset the client's connection, which best imitates a failed direct connection.
        self.relay(&mut client).await.or_else(|_| client.set_zero_linger())
    }

    async fn relay(&self, client: &mut dyn Stream) -> io::Result<()> {
        let mut server = timeout(CONNECT_TIMEOUT, self.connect_to_any_target()).await??;
        tokio::io::copy_bidirectional_with_sizes(client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
            .await
            .map(drop)
    }

    /// Connects to the targets with staggered, overlapping attempts, because a powered-off machine never
    /// responds. Returns the first connection that succeeds.
    async fn connect_to_any_target(&self) -> io::Result<Box<dyn Stream>> {
        let mut attempts = FuturesUnordered::new();
        for target in self.targets.iter() {
            attempts.push(self.dialer.connect(*target));
            if let Ok(Some(Ok(stream))) = timeout(ATTEMPT_DELAY, attempts.next()).await {
                return Ok(stream);
            }
        }
        while let Some(attempt) = attempts.next().await {
            if attempt.is_ok() {
                return attempt;
            }
        }
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}
