//! Clients of the API, an application, DNS and the ingress, which measure downtime from a machine outside the cluster.
//!
//! The clients are threads in that machine's network namespace. One curl process per request would take a fifth
//! of the CPU time away from the cluster under test.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    net::{TcpStream, UdpSocket},
    os::fd::AsFd,
    sync::{
        Arc,
        mpsc::{RecvTimeoutError, channel},
    },
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::thread::move_into_link_name_space;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use crate::{
    lab::{INGRESS_VIP, Lab, VIP, format_node_table},
    subprocess::retry_until_success,
};

const REQUEST_INTERVAL: Duration = Duration::from_millis(200);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug)]
struct Request {
    client: &'static str,
    number: usize,
    outcome: io::Result<()>,
    end_time: Instant,
}

impl Request {
    /// Whether the request connected and then timed out (`WouldBlock`). A connect timeout is `TimedOut`
    /// instead.
    fn is_read_timeout(&self) -> bool {
        self.outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

/// Starts the client machine c1, which keeps running after it is removed from the inventory.
pub fn start_client_machine(lab: &Lab) {
    let inventory = lab.read_file("inventory.toml");
    lab.append_to_inventory(&format_node_table("c1", "worker"));
    lab.set_inventory(&inventory);
    lab.run_shell("c1", &format!("ip route add 10.96.0.0/12 via {VIP}")).assert_success();
}

/// Like [`assert_clients_available_during`], for the clients of the API and the application.
pub fn assert_available_during(lab: &Lab, name: &str, operation: impl FnOnce()) {
    assert_clients_available_during(lab, &["api", "app"], name, operation);
}

/// Runs `operation` while each of `clients` sends requests, and asserts that:
///
/// - no acknowledged write is lost;
/// - no client goes ten seconds without a successful response;
/// - no client's requests fail consecutively for more than two seconds, excluding requests that a VIP
///   failover interrupts.
///
/// `name` labels the output and prefixes the names of the ConfigMaps that the API client creates.
pub fn assert_clients_available_during(
    lab: &Lab,
    clients: &[&'static str],
    name: &str,
    operation: impl FnOnce(),
) {
    let mut requests = record_requests_during(lab, clients, name, operation);
    requests.sort_by_key(|request| request.number);
    let stored_configmaps = lab.run_kubectl("get configmaps -o name").assert_success().stdout;
    let stored_configmaps: BTreeSet<_> = stored_configmaps.lines().collect();
    for &client in clients {
        let requests: Vec<_> = requests.iter().filter(|request| request.client == client).collect();
        let (succeeded, failed): (Vec<&Request>, Vec<_>) =
            requests.iter().partition(|request| request.outcome.is_ok());
        let max_gap_seconds = compute_max_gap_seconds(succeeded.iter().copied());
        println!(
            "  {name}, {client}: {} of {} requests failed; the longest gap between responses was {max_gap_seconds:.1} s",
            failed.len(),
            requests.len()
        );
        // A VIP failover drops the connections that are open to the old holder, while the new holder already
        // responds. Their number depends on the host's load, so only the limit on `max_gap_seconds` applies
        // to them.
        let counted_requests: Vec<_> = requests
            .iter()
            .filter(|request| !["api", "ingress"].contains(&client) || !request.is_read_timeout())
            .collect();
        let max_consecutive_failures =
            counted_requests.split(|request| request.outcome.is_ok()).map(<[_]>::len).max().unwrap();
        assert!(
            max_gap_seconds < 10.0,
            "the {client} client had no answer for {max_gap_seconds:.1} s:\n{failed:?}"
        );
        assert!(
            max_consecutive_failures <= 10,
            "{max_consecutive_failures} requests of the {client} client failed consecutively:\n{failed:?}"
        );
        for request in succeeded.iter().filter(|_| client == "api") {
            let object = format!("configmap/{name}-{}", request.number);
            assert!(stored_configmaps.contains(object.as_str()), "the write {request:?} is lost");
        }
    }
}

/// Runs `operation`, and returns the longest time in seconds between two responses to `client`.
pub fn measure_max_gap_during(lab: &Lab, client: &'static str, operation: impl FnOnce()) -> f64 {
    let requests = record_requests_during(lab, &[client], client, || {
        // The first response must precede the operation.
        thread::sleep(5 * REQUEST_INTERVAL);
        operation();
    });
    compute_max_gap_seconds(requests.iter().filter(|request| request.outcome.is_ok()))
}

fn compute_max_gap_seconds<'a>(successes: impl Iterator<Item = &'a Request>) -> f64 {
    let mut response_times: Vec<_> = successes.map(|request| request.end_time).collect();
    response_times.sort();
    response_times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap().as_secs_f64()
}

/// Runs `operation` and returns the requests sent meanwhile. Every `REQUEST_INTERVAL`, on a new connection, `api`
/// creates a ConfigMap through the VIP, `app` fetches the app through its Service, `dns` resolves that Service,
/// `ingress` fetches the app through the ingress's VIP, and `ping` asks the Traefik behind that VIP.
fn record_requests_during(
    lab: &Lab,
    clients: &[&'static str],
    name: &str,
    operation: impl FnOnce(),
) -> Vec<Request> {
    let service_ip =
        lab.run_kubectl("get service hello -o jsonpath={.spec.clusterIP}").assert_success().stdout;
    retry_until_success(|| lab.run_shell("c1", &format!("curl -sSf -m2 http://{service_ip}/")));
    let (namespace, tls_config) = (open_network_namespace(lab, "c1"), build_admin_tls_config(lab));
    let send_request = |client, number| match client {
        "api" => create_configmap(tls_config.clone(), &format!("{name}-{number}")),
        "dns" => resolve_service(&service_ip),
        "ingress" => fetch_through_ingress("shop.example.com"),
        "ping" => fetch_through_ingress("kprov-ping.invalid"),
        _ => send_http_request(connect(&service_ip, 80)?, "GET / HTTP/1.0\r\n\r\n"),
    };
    let (sender, receiver) = channel();
    thread::scope(|scope| {
        // The sender is dropped when `operation` returns or panics, which stops the request loop.
        let (_stop_sender, stop_receiver) = channel::<()>();
        let send_request = &send_request;
        scope.spawn(move || {
            move_into_link_name_space(namespace.as_fd(), None).unwrap();
            for number in 0.. {
                for (client, sender) in clients.iter().map(|client| (*client, sender.clone())) {
                    scope.spawn(move || {
                        let outcome = send_request(client, number);
                        sender.send(Request { client, number, outcome, end_time: Instant::now() }).unwrap();
                    });
                }
                if stop_receiver.recv_timeout(REQUEST_INTERVAL) == Err(RecvTimeoutError::Disconnected) {
                    break;
                }
            }
        });
        operation();
    });
    receiver.into_iter().collect()
}

fn open_network_namespace(lab: &Lab, machine: &str) -> File {
    let namespace_id = lab.run_shell(machine, "readlink /proc/self/ns/net").assert_success().stdout;
    let namespaces = fs::read_dir("/proc").unwrap().flatten().map(|process| process.path().join("ns/net"));
    let mut matching_paths =
        namespaces.filter(|path| fs::read_link(path).is_ok_and(|link| link == *namespace_id.trim()));
    matching_paths.find_map(|path| File::open(path).ok()).unwrap()
}

fn build_admin_tls_config(lab: &Lab) -> Arc<ClientConfig> {
    let read_pem = |field: &str| {
        let encoded = lab
            .run_kubectl(&format!("config view --raw -o jsonpath={{.{field}-data}}"))
            .assert_success()
            .stdout;
        BASE64_STANDARD.decode(encoded).unwrap()
    };
    let read_certificate = |field| CertificateDer::from_pem_slice(&read_pem(field)).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(read_certificate("clusters[0].cluster.certificate-authority")).unwrap();
    let key = PrivateKeyDer::from_pem_slice(&read_pem("users[0].user.client-key")).unwrap();
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    builder
        .with_client_auth_cert(vec![read_certificate("users[0].user.client-certificate")], key)
        .unwrap()
        .into()
}

fn create_configmap(tls_config: Arc<ClientConfig>, name: &str) -> io::Result<()> {
    let body = format!(r#"{{"metadata":{{"name":"{name}"}}}}"#);
    let request = format!(
        "POST /api/v1/namespaces/default/configmaps HTTP/1.0\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let tls = ClientConnection::new(tls_config, "kubernetes".try_into().unwrap()).unwrap();
    send_http_request(StreamOwned::new(tls, connect(VIP, 6443)?), &request)
}

/// Asks the cluster's DNS for the Service `hello`, and fails unless the answer is `expected_address`.
fn resolve_service(expected_address: &str) -> io::Result<()> {
    const QUERY: &[u8] =
        b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x05hello\x07default\x03svc\x07cluster\x05local\0\0\x01\0\x01";
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    socket.send_to(QUERY, "10.96.0.10:53")?;
    let mut response = [0; 512];
    let length = socket.recv(&mut response)?;
    if response[..length].ends_with(&expected_address.parse::<std::net::Ipv4Addr>().unwrap().octets()) {
        return Ok(());
    }
    Err(io::Error::other("the DNS answer has another address"))
}

fn fetch_through_ingress(host: &str) -> io::Result<()> {
    send_http_request(connect(INGRESS_VIP, 80)?, &format!("GET / HTTP/1.0\r\nHost: {host}\r\n\r\n"))
}

fn connect(address: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&format!("{address}:{port}").parse().unwrap(), REQUEST_TIMEOUT)?;
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Sends `request`, and fails unless the response status is 200 or 201.
fn send_http_request(mut stream: impl Read + Write, request: &str) -> io::Result<()> {
    stream.write_all(request.as_bytes())?;
    let response = io::read_to_string(stream)?;
    match response.split(' ').nth(1) {
        Some("200" | "201") => Ok(()),
        status => Err(io::Error::other(format!("HTTP status {status:?}"))),
    }
}
