//! The relay: a temporary listener from which other nodes copy this node's staged files.

use std::{net::SocketAddrV4, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use tokio::{
    io::AsyncWriteExt,
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Context, Error, Result, Secret},
    ssh::{Host, RunningScript, Script},
};

/// The TCP port of the relay, on the node's cluster address.
pub const RELAY_PORT: u16 = 6446;

/// Encrypts or decrypts with `$RELAY_KEY`. The key is random and used once, so it needs neither
/// a salt nor stretching. The receiver's digest check authenticates the result.
pub(super) const CIPHER_COMMAND: &str =
    "openssl enc -aes-128-ctr -nosalt -iter 1 -md sha256 -bufsize 65536 -pass env:RELAY_KEY";

/// Must be well below the 30 s after which `relay.sh` exits.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// Long, because on a slow link a request queues behind uploads. SSH keepalives detect a dead node sooner.
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

/// The secrets of one transfer. Both nodes get them over SSH.
#[derive(Clone)]
pub struct RelayTicket {
    /// Identifies the grant to the listener, which accepts it once for each file.
    pub token: Secret,
    /// Each file's key is derived from this one. It is never sent between the nodes.
    pub key: Secret,
}

impl RelayTicket {
    pub fn generate() -> Result<Self> {
        let mut bytes = [0; 48];
        aws_lc_rs::rand::fill(&mut bytes).or_internal_error("cannot get random bytes")?;
        let (token, key) = bytes.split_at(16);
        Ok(Self { token: Secret::new(hex::encode(token)), key: Secret::new(hex::encode(key)) })
    }
}

/// A node's running relay. Dropping the value stops the listener and its transfers.
pub trait Relay: Send + Sync {
    /// Lets connections with the token of `ticket` read each of `paths` once. Returns `false` if one of the files
    /// does not exist.
    fn grant<'a>(&'a self, ticket: &'a RelayTicket, paths: &'a [String]) -> BoxFuture<'a, Result<bool>>;
}

/// `relay.sh`, running in an SSH session.
pub(super) struct SshRelay {
    script: Arc<Mutex<RunningScript>>,
    _heartbeat_task: AbortOnDropHandle<()>,
}

impl SshRelay {
    /// Starts the relay on `host`, and waits until it listens on `address`.
    pub async fn start(host: Arc<dyn Host>, address: SocketAddrV4) -> Result<Self> {
        let mut script = render_relay_script(address, "/run").start(host);
        let first_line = read_reply(&mut script).await?;
        if !first_line.starts_with("Listening on") {
            return Err(create_relay_error(&format!("cannot listen on {address}")).with_detail(first_line));
        }
        let script = Arc::new(Mutex::new(script));
        let heartbeat_task = tokio::spawn(send_heartbeats(script.clone()));
        Ok(Self { script, _heartbeat_task: AbortOnDropHandle::new(heartbeat_task) })
    }
}

impl Relay for SshRelay {
    fn grant<'a>(&'a self, ticket: &'a RelayTicket, paths: &'a [String]) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            if let Some(path) = paths.iter().find(|path| path.contains(char::is_whitespace)) {
                return Err(create_relay_error(&format!("cannot serve {path:?}, which contains whitespace")));
            }
            let token = ticket.token.expose();
            let request = format!("{token} {} {}\n", ticket.key.expose(), paths.join(" "));
            let mut script = self.script.lock().await;
            script.stdin.write_all(request.as_bytes()).await.map_err(|_| create_relay_error("has exited"))?;
            // Skip the replies to cancelled requests.
            loop {
                if let Some(status) = read_reply(&mut script).await?.strip_suffix(token) {
                    return Ok(status == "granted ");
                }
            }
        })
    }
}

/// Renders the script that runs `relay.sh`, which stores its grants under `parent_directory`.
fn render_relay_script(address: SocketAddrV4, parent_directory: &str) -> Script {
    let address = address.to_string();
    let arguments = [include_str!("relay.sh"), "kprov-relay", &address, parent_directory];
    let mut script = Script::default();
    script.append_command("exec 2>&1 bash --norc -c", arguments.into_iter().chain(CIPHER_COMMAND.split(' ')));
    script
}

async fn read_reply(script: &mut RunningScript) -> Result<String> {
    let line = timeout(REPLY_TIMEOUT, script.stdout_lines.next_line())
        .await
        .map_err(|_| create_relay_error(&format!("did not reply in {} s", REPLY_TIMEOUT.as_secs())))?;
    line?.ok_or_else(|| create_relay_error("has exited"))
}

async fn send_heartbeats(script: Arc<Mutex<RunningScript>>) {
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        if script.lock().await.stdin.write_all(b"\n").await.is_err() {
            return;
        }
    }
}

fn create_relay_error(problem: &str) -> Error {
    let fix = format!("install bash and openssl on the node, and keep TCP port {RELAY_PORT} free");
    Error::new(format!("the relay {problem}"), fix)
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Read, Write},
        net::{Ipv4Addr, TcpListener, TcpStream},
        process::{Child, ChildStdout, Command, Stdio},
    };

    use tempfile::TempDir;

    use super::*;

    const CONTENTS: &[u8] = b"the layers of a private image";

    /// `relay.sh` on a loopback port, in a directory that holds the file `staged`.
    struct LocalRelay {
        directory: TempDir,
        address: SocketAddrV4,
        process: Child,
        replies: std::io::Lines<BufReader<ChildStdout>>,
    }

    impl LocalRelay {
        fn start() -> Self {
            let directory = tempfile::tempdir().unwrap();
            std::fs::write(directory.path().join("staged"), CONTENTS).unwrap();
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
            let script = render_relay_script(address, directory.path().to_str().unwrap());
            let mut command = Command::new("sh");
            command.args(["-c", script.text()]).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut process = command.spawn().unwrap();
            let mut replies = BufReader::new(process.stdout.take().unwrap()).lines();
            let first_line = replies.next().unwrap().unwrap();
            assert!(first_line.starts_with(&format!("Listening on {address} ")), "{first_line}");
            Self { directory, address, process, replies }
        }

        /// Requests a grant for `file_name`. Returns the request for the file, and the first word of the reply.
        fn grant(&mut self, file_name: &str) -> (String, String) {
            let RelayTicket { token, key } = RelayTicket::generate().unwrap();
            let (stdin, path) = (self.process.stdin.as_mut().unwrap(), self.directory.path().join(file_name));
            writeln!(stdin, "\n{} {} {}", token.expose(), key.expose(), path.display()).unwrap();
            let reply = self.replies.next().unwrap().unwrap();
            (format!("{}.0", token.expose()), reply.strip_suffix(token.expose()).unwrap().trim().into())
        }

        fn request(&self, token: &str) -> Vec<u8> {
            let (mut stream, mut response) = (TcpStream::connect(self.address).unwrap(), Vec::new());
            writeln!(stream, "{token}").unwrap();
            // The relay resets a connection whose request it has not read to the end.
            stream.read_to_end(&mut response).ok();
            response
        }

        fn wait_until_closed(&self) {
            let is_closed = |_| {
                std::thread::sleep(Duration::from_millis(20));
                TcpStream::connect(self.address).is_err()
            };
            assert!((0..3000).any(is_closed), "{} still accepts connections", self.address);
        }
    }

    #[test]
    fn a_granted_token_reads_ciphertext_once() {
        let mut relay = LocalRelay::start();
        let (token, status) = relay.grant("staged");
        assert_eq!(status, "granted");
        for invalid_token in [
            "",
            "../staged",
            &format!("{}.0", "0".repeat(32)),
            &token[1..],
            &token[..32],
            &format!("{token}0"),
        ] {
            assert_eq!(relay.request(invalid_token), b"", "{invalid_token}");
        }
        let ciphertext = relay.request(&token);
        assert_eq!(ciphertext.len(), CONTENTS.len());
        assert_ne!(ciphertext, CONTENTS);
        assert_eq!(relay.request(&token), b"");

        let (second_token, _) = relay.grant("staged");
        assert_ne!(relay.request(&second_token), ciphertext);
        assert_eq!(relay.grant("absent").1, "missing");
    }

    #[test]
    fn closing_stdin_stops_the_listener_and_deletes_the_grants() {
        let mut relay = LocalRelay::start();
        relay.grant("staged");
        drop(relay.process.stdin.take());
        relay.process.wait().unwrap();
        relay.wait_until_closed();
        assert_eq!(std::fs::read_dir(relay.directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn sigkill_of_the_script_stops_the_listener() {
        let mut relay = LocalRelay::start();
        relay.process.kill().unwrap();
        relay.process.wait().unwrap();
        relay.wait_until_closed();
    }
}
