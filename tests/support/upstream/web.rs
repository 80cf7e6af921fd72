//! A web server with fault injection, which redirects downloads as the upstream servers do. It writes raw HTTP,
//! because a server library cannot send a malformed response.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::TlsFiles;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Responds with this status and an empty body.
    Status(u16),
    /// Responds to the first `request_count` requests for the file with `status`, and to later ones normally.
    Overloaded { status: u16, request_count: usize, retry_after_seconds: Option<u64> },
    /// Closes the connection without a response, for this number of initial requests for the file.
    Disconnect(usize),
    /// Changes the first byte sent.
    Corrupt,
    /// Closes the connection at this offset in the file.
    DisconnectAt(u64),
    /// Closes the connection after this many bytes of each response body.
    DisconnectAfter(u64),
    /// Stops sending at this offset, and waits for the client to disconnect.
    StallAt(u64),
    /// Ignores the `Range` header and sends the whole file.
    IgnoreRange,
}

struct ServerState {
    root: PathBuf,
    /// The injected fault, with the path suffix that it applies to.
    fault: Mutex<Option<(String, Fault)>>,
    /// The path and start offset of each request.
    requests: Mutex<Vec<(String, u64)>>,
    stopped: AtomicBool,
}

pub struct WebServer {
    state: Arc<ServerState>,
    address: SocketAddr,
    scheme: &'static str,
    listener: Option<JoinHandle<()>>,
}

impl WebServer {
    pub fn start(root: &Path, tls: Option<&TlsFiles>) -> Self {
        fs::create_dir_all(root).unwrap();
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let tls = tls.map(build_server_config);
        let state = Arc::new(ServerState {
            root: root.into(),
            fault: Mutex::default(),
            requests: Mutex::default(),
            stopped: AtomicBool::new(false),
        });
        let listener_state = state.clone();
        let listener = thread::spawn(move || {
            for stream in
                socket.incoming().flatten().take_while(|_| !listener_state.stopped.load(Ordering::SeqCst))
            {
                let (state, tls) = (listener_state.clone(), tls.clone());
                thread::spawn(move || match tls {
                    Some(tls) => {
                        state.handle_connection(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream))
                    }
                    None => state.handle_connection(stream),
                });
            }
        });
        Self { state, address, scheme, listener: Some(listener) }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// The directory that the server serves.
    pub fn root(&self) -> &Path {
        &self.state.root
    }

    /// Applies `fault` to the files whose path ends with `path_suffix`. Replaces any earlier fault.
    pub fn inject_fault(&self, path_suffix: &str, fault: Fault) {
        *self.state.fault.lock().unwrap() = Some((path_suffix.into(), fault));
    }

    pub fn clear_fault(&self) {
        *self.state.fault.lock().unwrap() = None;
    }

    /// Returns the start offset of each request so far whose path ends with `path_suffix`.
    pub fn get_request_offsets(&self, path_suffix: &str) -> Vec<u64> {
        let requests = self.state.requests.lock().unwrap();
        requests.iter().filter(|(path, _)| path.ends_with(path_suffix)).map(|(_, offset)| *offset).collect()
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        // Connect once to unblock the listener thread, which then reads `stopped`.
        if let (Ok(_), Some(listener)) = (TcpStream::connect(self.address), self.listener.take()) {
            listener.join().ok();
        }
    }
}

fn build_server_config(tls: &TlsFiles) -> Arc<ServerConfig> {
    let chain = vec![CertificateDer::from_pem_file(&tls.certificate).unwrap()];
    let key = PrivateKeyDer::from_pem_file(&tls.key).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    Arc::new(builder.with_no_client_auth().with_single_cert(chain, key).unwrap())
}

impl ServerState {
    fn handle_connection(&self, mut stream: impl Read + Write) -> io::Result<()> {
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some(target) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else { return Ok(()) };
        let Some(path) = target.strip_prefix("/assets/") else {
            return send_head(
                &mut stream,
                302,
                0,
                &format!("Location: /assets{target}?token=signed-token\r\n"),
            );
        };
        let range =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        let earlier_count = {
            let mut requests = self.requests.lock().unwrap();
            let count = requests.iter().filter(|(requested, _)| requested == path).count();
            requests.push((path.into(), range.unwrap_or(0)));
            count
        };

        let fault =
            self.fault.lock().unwrap().clone().filter(|(file, _)| path.ends_with(file)).map(|entry| entry.1);
        match (fault, File::open(self.root.join(path))) {
            (Some(Fault::Status(status)), _) => send_head(&mut stream, status, 0, ""),
            (Some(Fault::Overloaded { status, request_count, retry_after_seconds }), _)
                if earlier_count < request_count =>
            {
                let header = retry_after_seconds.map(|seconds| format!("Retry-After: {seconds}\r\n"));
                send_head(&mut stream, status, 0, &header.unwrap_or_default())
            }
            (Some(Fault::Disconnect(request_count)), _) if earlier_count < request_count => Ok(()),
            (_, Err(_)) => send_head(&mut stream, 404, 0, ""),
            (Some(Fault::IgnoreRange), Ok(file)) => send_file(&mut stream, file, None, None),
            (_, Ok(file)) => send_file(&mut stream, file, range, fault),
        }
    }
}

fn send_head(stream: &mut impl Write, status: u16, length: u64, extra_headers: &str) -> io::Result<()> {
    let head =
        format!("HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {length}\r\n{extra_headers}\r\n");
    stream.write_all(head.as_bytes())?;
    stream.flush()
}

fn send_file(
    stream: &mut (impl Read + Write),
    mut file: File,
    range: Option<u64>,
    fault: Option<Fault>,
) -> io::Result<()> {
    let (size, start) = (file.metadata()?.len(), range.unwrap_or(0));
    match range {
        None => send_head(stream, 200, size, "")?,
        Some(_) if start >= size => return send_head(stream, 416, 0, ""),
        Some(_) => send_head(
            stream,
            206,
            size - start,
            &format!("Content-Range: bytes {start}-{}/{size}\r\n", size - 1),
        )?,
    }
    file.seek(SeekFrom::Start(start))?;
    if fault == Some(Fault::Corrupt) {
        let mut first_byte = [0];
        file.read_exact(&mut first_byte)?;
        stream.write_all(&[!first_byte[0]])?;
    }
    let limit = match fault {
        Some(Fault::DisconnectAt(offset) | Fault::StallAt(offset)) => offset.saturating_sub(start),
        Some(Fault::DisconnectAfter(bytes)) => bytes,
        _ => size,
    };
    io::copy(&mut BufReader::with_capacity(1 << 18, file.take(limit)), stream)?;
    stream.flush()?;
    if let Some(Fault::StallAt(_)) = fault {
        io::copy(stream, &mut io::sink())?;
    }
    Ok(())
}
