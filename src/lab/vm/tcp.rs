//! The gateway's userspace TCP stack. It uses smoltcp, because a non-root user cannot create a network
//! interface.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, ErrorKind},
    net::{Ipv4Addr, SocketAddrV4},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
};

use smoltcp::{
    iface::{Config, Interface, SocketHandle, SocketSet},
    phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken},
    socket::{
        AnySocket,
        tcp::{RecvError, Socket, SocketBuffer, State},
    },
    time::{Duration, Instant},
    wire::{HardwareAddress, IpCidr},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::Notify,
};

use crate::{lab::keys::random_bytes, model::Result};

const WINDOW_BYTES: usize = 256 * 1024;
const MIN_EPHEMERAL_PORT: u16 = 10_000;

#[derive(Clone)]
pub(in crate::lab) struct TcpStack {
    inner: Arc<Mutex<StackState>>,
    /// Notified after a socket operation that may have queued packets to send.
    wakeup: Arc<Notify>,
}

struct StackState {
    interface: Interface,
    queues: PacketQueues,
    sockets: SocketSet<'static>,
    /// Sockets whose [`TcpConnection`] was dropped, kept until their last packet is sent.
    closing: Vec<SocketHandle>,
    last_port: u16,
}

impl TcpStack {
    pub fn new(address: Ipv4Addr) -> Result<Self> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(random_bytes()?);
        // Start at a random port, because VMs may still have connections from the previous forwarder's ports.
        let last_port = u16::from_ne_bytes(random_bytes()?);
        let mut queues = PacketQueues::default();
        let mut interface = Interface::new(config, &mut queues, Instant::now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 0)]));
        let inner = StackState {
            interface,
            queues,
            sockets: SocketSet::new(Vec::new()),
            closing: Vec::new(),
            last_port,
        };
        Ok(Self { inner: Arc::new(Mutex::new(inner)), wakeup: Arc::default() })
    }

    fn lock(&self) -> MutexGuard<'_, StackState> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues an incoming IP packet for the next [`process_packets`](Self::process_packets).
    pub(super) fn enqueue_packet(&self, packet: Vec<u8>) {
        self.lock().queues.incoming.push_back(packet);
    }

    /// Waits until [`process_packets`](Self::process_packets) should be called again.
    pub(super) async fn wait_for_work(&self) {
        let delay = {
            let inner = &mut *self.lock();
            inner.interface.poll_delay(Instant::now(), &inner.sockets)
        };
        let delay = delay.map_or(std::time::Duration::MAX, Into::into);
        let _ = tokio::time::timeout(delay, self.wakeup.notified()).await;
    }

    /// Processes queued packets and timers, and returns the IP packets to send.
    pub(super) fn process_packets(&self) -> Vec<Vec<u8>> {
        let StackState { interface, queues, sockets, closing, .. } = &mut *self.lock();
        interface.poll(Instant::now(), queues, sockets);
        closing.retain(|handle| {
            let is_open = sockets.get::<Socket>(*handle).is_open();
            if !is_open {
                sockets.remove(*handle);
            }
            is_open
        });
        std::mem::take(&mut queues.outgoing)
    }

    pub async fn connect(&self, target: SocketAddrV4) -> io::Result<TcpConnection> {
        let mut socket = new_socket();
        {
            let inner = &mut *self.lock();
            let port = inner.allocate_port();
            socket.connect(inner.interface.context(), target, port).map_err(io::Error::other)?;
        }
        self.wait_until_established(socket).await
    }

    /// Accepts one connection on `port`. Each pending call acts as one slot of the listen backlog.
    pub async fn accept(&self, port: u16) -> io::Result<TcpConnection> {
        let mut socket = new_socket();
        socket.listen(port).map_err(io::Error::other)?;
        self.wait_until_established(socket).await
    }

    async fn wait_until_established(&self, socket: Socket<'static>) -> io::Result<TcpConnection> {
        let handle = self.lock().sockets.add(socket);
        let connection = TcpConnection { stack: self.clone(), handle };
        self.wakeup.notify_one();
        poll_fn(|context| {
            connection.with_socket(|socket| match socket.state() {
                State::Closed => Poll::Ready(Err(io::Error::from(ErrorKind::ConnectionRefused))),
                State::Listen | State::SynSent | State::SynReceived => {
                    socket.register_send_waker(context.waker());
                    Poll::Pending
                }
                _ => Poll::Ready(Ok(())),
            })
        })
        .await?;
        Ok(connection)
    }
}

impl StackState {
    fn allocate_port(&mut self) -> u16 {
        loop {
            self.last_port = self.last_port.wrapping_add(1).max(MIN_EPHEMERAL_PORT);
            let mut local_endpoints =
                self.sockets.iter().filter_map(|(_, socket)| Socket::downcast(socket)?.local_endpoint());
            if !local_endpoints.any(|endpoint| endpoint.port == self.last_port) {
                return self.last_port;
            }
        }
    }
}

fn new_socket() -> Socket<'static> {
    let mut socket =
        Socket::new(SocketBuffer::new(vec![0; WINDOW_BYTES]), SocketBuffer::new(vec![0; WINDOW_BYTES]));
    socket.set_nagle_enabled(false);
    socket.set_ack_delay(None);
    // A powered-off VM sends no reset, so its connections would otherwise stay open forever.
    socket.set_keep_alive(Some(Duration::from_secs(15)));
    socket.set_timeout(Some(Duration::from_secs(120)));
    socket
}

pub(in crate::lab) struct TcpConnection {
    stack: TcpStack,
    handle: SocketHandle,
}

impl TcpConnection {
    /// Runs `operation` on the socket, and wakes the stack if the operation completed.
    fn with_socket<T>(&self, operation: impl FnOnce(&mut Socket) -> Poll<T>) -> Poll<T> {
        let result = operation(self.stack.lock().sockets.get_mut(self.handle));
        if result.is_ready() {
            self.stack.wakeup.notify_one();
        }
        result
    }
}

impl AsyncRead for TcpConnection {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.with_socket(|socket| match socket.recv_slice(buffer.initialize_unfilled()) {
            Ok(0) => {
                socket.register_recv_waker(context.waker());
                Poll::Pending
            }
            Ok(length) => {
                buffer.advance(length);
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ErrorKind::ConnectionReset.into())),
        })
    }
}

impl AsyncWrite for TcpConnection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.with_socket(|socket| match socket.send_slice(bytes) {
            Ok(0) => {
                socket.register_send_waker(context.waker());
                Poll::Pending
            }
            result => Poll::Ready(result.map_err(|_| ErrorKind::BrokenPipe.into())),
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.with_socket(|socket| {
            socket.close();
            Poll::Ready(Ok(()))
        })
    }
}

impl Drop for TcpConnection {
    fn drop(&mut self) {
        let mut inner = self.stack.lock();
        let socket = inner.sockets.get_mut::<Socket>(self.handle);
        // Abort, unless both ends have closed: then the queued data must still be delivered.
        if !matches!(socket.state(), State::LastAck | State::Closing | State::TimeWait) {
            socket.abort();
        }
        inner.closing.push(self.handle);
        self.stack.wakeup.notify_one();
    }
}

/// A smoltcp device that queues IP packets to and from the switch.
#[derive(Default)]
struct PacketQueues {
    incoming: VecDeque<Vec<u8>>,
    outgoing: Vec<Vec<u8>>,
}

struct ReceiveToken(Vec<u8>);
struct TransmitToken<'a>(&'a mut Vec<Vec<u8>>);

impl Device for PacketQueues {
    type RxToken<'a> = ReceiveToken;
    type TxToken<'a> = TransmitToken<'a>;

    fn receive(&mut self, _: Instant) -> Option<(ReceiveToken, TransmitToken<'_>)> {
        Some((ReceiveToken(self.incoming.pop_front()?), TransmitToken(&mut self.outgoing)))
    }

    fn transmit(&mut self, _: Instant) -> Option<TransmitToken<'_>> {
        Some(TransmitToken(&mut self.outgoing))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = 1500;
        capabilities
    }
}

impl RxToken for ReceiveToken {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl TxToken for TransmitToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, fill: F) -> R {
        let mut packet = vec![0; length];
        let result = fill(&mut packet);
        self.0.push(packet);
        result
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    const SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

    fn create_connected_stacks() -> (TcpStack, TcpStack) {
        let (client, server) =
            (TcpStack::new([192, 0, 2, 1].into()).unwrap(), TcpStack::new(SERVER).unwrap());
        for (from, to) in [(client.clone(), server.clone()), (server.clone(), client.clone())] {
            tokio::spawn(async move {
                loop {
                    from.wait_for_work().await;
                    for packet in from.process_packets() {
                        to.enqueue_packet(packet);
                        to.wakeup.notify_one();
                    }
                }
            });
        }
        (client, server)
    }

    #[tokio::test]
    async fn a_response_larger_than_the_window_is_delivered_after_the_sender_is_dropped() {
        let (client, server) = create_connected_stacks();
        let (accepted, connected) =
            tokio::join!(server.accept(80), client.connect(SocketAddrV4::new(SERVER, 80)));
        let (mut accepted, mut connected) = (accepted.unwrap(), connected.unwrap());
        let response: Vec<u8> = (0..3 * WINDOW_BYTES).map(|index| (index % 251) as u8).collect();
        let data = response.clone();
        tokio::spawn(async move {
            accepted.read_to_end(&mut Vec::new()).await.unwrap();
            accepted.write_all(&data).await.unwrap();
            accepted.shutdown().await.unwrap();
        });
        connected.shutdown().await.unwrap();
        let mut received = Vec::new();
        connected.read_to_end(&mut received).await.unwrap();
        assert!(received == response);
    }

    #[tokio::test]
    async fn connecting_to_a_closed_port_is_refused() {
        let (client, _server) = create_connected_stacks();
        let error = client.connect(SocketAddrV4::new(SERVER, 80)).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }
}
