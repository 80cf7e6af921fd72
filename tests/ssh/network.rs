//! Jump hosts, tunnels, and refused, dropped or stalled connections.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::future::join_all;
use kprov::ssh::Input;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::fixtures::*;

/// Listens on a loopback port and returns it. Runs `handler` for each connection until the runtime shuts down.
async fn start_tcp_server<F: Future<Output: Send> + Send + 'static>(
    handler: impl Fn(TcpStream) -> F + Send + 'static,
) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let connection_future = handler(stream);
            tokio::spawn(async move { drop(connection_future.await) });
        }
    });
    port
}

#[derive(Clone, Copy, PartialEq)]
enum ConnectionFault {
    Disconnect,
    Stall,
}

/// Starts a TCP proxy to `port` and returns the proxy's port. Injects `fault` into the first connection
/// after the client has sent 1 MiB.
async fn start_faulty_proxy(port: u16, fault: ConnectionFault) -> u16 {
    let connection_count = Arc::new(AtomicUsize::new(0));
    start_tcp_server(move |mut client| {
        let is_first = connection_count.fetch_add(1, SeqCst) == 0;
        async move {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let ((from_client, mut to_client), (mut from_server, mut to_server)) =
                (client.split(), server.split());
            let mut from_client = from_client.take(if is_first { 1 << 20 } else { u64::MAX });
            tokio::select! {
                _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
                _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
            }
            if fault == ConnectionFault::Stall {
                std::future::pending::<()>().await;
            }
        }
    })
    .await
}

#[tokio::test]
async fn refused_closed_and_timed_out_connections_are_transient_errors() {
    let directory = TestDirectory::new();
    directory.write_ssh_config("ConnectTimeout 1");
    let (port, _socket) = reserve_closed_port();
    assert_transient_error(&create_host(&directory.build_node(port)), "Connection refused").await;

    let accept_count = Arc::new(AtomicUsize::new(0));
    let server_accept_count = accept_count.clone();
    let unresponsive_server = start_tcp_server(move |mut stream| {
        server_accept_count.fetch_add(1, SeqCst);
        async move { stream.read_to_end(&mut Vec::new()).await }
    });
    let unresponsive_host = create_host(&directory.build_node(unresponsive_server.await));
    join_all((0..5).map(|_| assert_transient_error(&unresponsive_host, "timed out after 1 s"))).await;
    assert!(accept_count.load(SeqCst) <= 1, "concurrent callers must share one connection attempt");

    directory.write_ssh_config("");
    assert_transient_error(
        &create_host(&directory.build_node(start_tcp_server(async |stream| drop(stream)).await)),
        "closed the connection",
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_truncated_script_never_runs_and_the_next_exec_reconnects() {
    let machine = Machine::start("");
    let host = create_host(
        &machine.directory.build_node(start_faulty_proxy(machine.port, ConnectionFault::Disconnect).await),
    );
    let marker_path = machine.directory.get_path("ran");
    let script = format!("touch {}\n{}", marker_path.display(), "# padding\n".repeat(200_000));
    let error = host.capture(&script, Input::None).await.unwrap_err();
    assert!(error.is_transient && error.reason.contains("lost the connection"), "{error:?}");

    run_script(&host, "while grep -qs 'dd bs=[2]000' /proc/[0-9]*/cmdline; do sleep 0.1; done").await;
    assert!(!marker_path.exists());
    run_script(&host, &script).await;
    assert!(marker_path.exists());
    assert_eq!(machine.count_logins(), 2);
}

#[tokio::test]
async fn keepalives_detect_an_unresponsive_peer() {
    let machine = Machine::start("");
    machine.directory.write_ssh_config("ServerAliveInterval 1\nServerAliveCountMax 2");
    let host = create_host(
        &machine.directory.build_node(start_faulty_proxy(machine.port, ConnectionFault::Stall).await),
    );
    let error =
        host.capture("cat >/dev/null", Input::Stream(Box::new(tokio::io::repeat(0)))).await.unwrap_err();
    assert!(error.is_transient && error.reason.contains("lost the connection"), "{error:?}");
}

#[tokio::test]
async fn many_nodes_share_one_connection_to_each_jump_host() {
    let machine = Machine::start("MaxStartups 50");
    let authorize_script = format!("cp {} authorized", machine.directory.get_path("id.pub").display());
    let [outer, inner] = [(); 2].map(|()| Machine::start_with_setup(&authorize_script, "MaxStartups 2"));
    machine
        .directory
        .write_ssh_config(&format!("Host outer\nHostName 127.0.0.1\nPort {}\nUser guest", outer.port));
    let connector = MockTerminal::with_answers(&[]).create_connector();
    let chains = ["outer".into(), format!("outer,locked@127.0.0.1:{}", inner.port)];
    let hosts = chains.iter().cycle().take(12).map(|chain: &String| {
        let mut node = machine.build_node();
        node.ssh.jump = Some(chain.clone());
        connector.create_host(&node)
    });
    let hosts: Vec<_> = hosts.collect();
    join_all(hosts.iter().map(assert_runs_as_root)).await;
    assert_eq!([outer.count_logins(), inner.count_logins(), machine.count_logins()], [1, 1, 12]);
    assert!(machine.directory.read_file("known_hosts").contains(&format!("]:{} ", inner.port)));
}

#[tokio::test]
async fn a_lost_jump_host_connection_is_reestablished() {
    let machine = Machine::start("");
    let bastion_port = start_faulty_proxy(machine.port, ConnectionFault::Disconnect).await;
    machine.directory.write_ssh_config(&format!(
        "Host 127.0.0.1\nProxyJump bastion\nHost bastion\nHostName 127.0.0.1\nPort {bastion_port}"
    ));
    let host = machine.create_host();
    let error =
        host.capture("cat >/dev/null", Input::Stream(Box::new(tokio::io::repeat(0)))).await.unwrap_err();
    assert!(error.is_transient, "{error:?}");
    assert_runs_as_root(&host).await;
    assert_eq!(machine.count_logins(), 4);
}

#[tokio::test]
async fn jump_host_errors_report_their_cause() {
    let (forwarding_machine, no_forwarding_machine) =
        (Machine::start(""), Machine::start("AllowTcpForwarding no"));
    let (closed_port, _socket) = reserve_closed_port();
    let create_host_via = |machine: &Machine, jump_port: u16, port: u16| {
        let mut node = machine.directory.build_node(port);
        node.ssh.jump = Some(format!("root@127.0.0.1:{jump_port}"));
        create_host(&node)
    };
    assert_transient_error(
        &create_host_via(&forwarding_machine, closed_port, forwarding_machine.port),
        "cannot connect to jump host",
    )
    .await;
    assert_transient_error(
        &create_host_via(&forwarding_machine, forwarding_machine.port, closed_port),
        "could not connect to that address",
    )
    .await;
    assert_permanent_error(
        &create_host_via(&no_forwarding_machine, no_forwarding_machine.port, no_forwarding_machine.port),
        "does not allow connections",
    )
    .await;
    assert_permanent_error(
        &create_host_via(&forwarding_machine, no_forwarding_machine.port, forwarding_machine.port),
        "cannot log in as root on jump host",
    )
    .await;

    forwarding_machine.directory.write_ssh_config(&format!(
        "HostName 127.0.0.1\nPort {closed_port}\nHost a\nProxyJump b\nHost *\nProxyJump a"
    ));
    assert_permanent_error(&forwarding_machine.create_host(), "form a cycle").await;
}

#[tokio::test]
async fn a_proxy_command_connects_or_its_stderr_is_reported() {
    let machine = Machine::start("");
    machine.directory.write_ssh_config(&format!(
        "Host 127.0.0.1\nProxyCommand ssh -F DIR/config -W %h:%p bastion\n\
         Host bastion\nHostName 127.0.0.1\nPort {}\nIdentityFile DIR/id\nStrictHostKeyChecking accept-new",
        machine.port
    ));
    assert_runs_as_root(&machine.create_host()).await;
    assert_eq!(machine.count_logins(), 2);

    machine.directory.write_ssh_config("ProxyCommand sh -c 'echo no ticket for %r >&2'");
    assert_transient_error(&machine.create_host(), "no ticket for root").await;
}

#[tokio::test]
async fn tunnels_work_with_and_without_tcp_forwarding() {
    const PAYLOAD_SIZE: usize = 3 << 20;
    let echo_server = start_tcp_server(async |mut stream: TcpStream| {
        let (reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader.take(PAYLOAD_SIZE as u64), &mut writer).await
    });
    let echo_port = echo_server.await;
    let (closed_port, _socket) = reserve_closed_port();
    let sent: Vec<u8> = (0..=255).collect::<Vec<u8>>().repeat(PAYLOAD_SIZE / 256);
    for forwarding in ["yes", "no"] {
        let machine = Machine::start(&format!("AllowTcpForwarding {forwarding}"));
        let host = create_host(&machine.build_node_as("admin"));
        let (mut reader, mut writer) =
            tokio::io::split(host.open_tunnel("127.0.0.1", echo_port).await.unwrap());
        let mut received = Vec::new();
        let send = async {
            writer.write_all(&sent).await?;
            writer.shutdown().await
        };
        tokio::try_join!(send, reader.read_to_end(&mut received)).unwrap();
        assert!(received == sent, "forwarding {forwarding}: received {} bytes", received.len());

        let error = host.open_tunnel("127.0.0.1", closed_port).await.err().unwrap();
        let expected_reason = format!("cannot connect to 127.0.0.1 port {closed_port} from");
        assert!(error.is_transient && error.reason.contains(&expected_reason), "{error:?}");
    }
}

#[tokio::test]
async fn dropping_a_tunnel_closes_it() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for forwarding in ["yes", "no"] {
        let machine = Machine::start(&format!("AllowTcpForwarding {forwarding}"));
        let host = machine.create_host();
        let tunnel = host.open_tunnel("127.0.0.1", listener.local_addr().unwrap().port()).await.unwrap();
        let (mut server_stream, _) = listener.accept().await.unwrap();
        drop(tunnel);
        assert_eq!(server_stream.read(&mut [0]).await.unwrap(), 0);
    }
}
