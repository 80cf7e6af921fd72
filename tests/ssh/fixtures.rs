//! Test fixtures: a real sshd with its own users, and a client whose files are all in a temporary directory.

use std::{
    collections::BTreeMap,
    fs,
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    thread::sleep,
    time::{Duration, Instant},
};

use kprov::{
    inventory::{self, FileAccess, Node, SecretRef},
    model::{Error, Secret},
    ssh::{Connector, Host, Input, SecretPrompter},
};
use tempfile::TempDir;

/// The password of every user that `machine.sh` creates.
pub const PASSWORD: &str = "pass word";

/// Kills a child process on drop.
pub struct ChildGuard(pub Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// An sshd on a loopback port, running in private mount and PID namespaces.
///
/// Users: `root`; `ops`, `fish` and `csh` (passwordless sudo); `admin` (sudo with a password);
/// `guest` (no sudo); `locked` (`nologin` shell).
pub struct Machine {
    _sshd: ChildGuard,
    pub port: u16,
    pub directory: TestDirectory,
}

/// A world-readable temporary directory for keys, configuration files and logs.
pub struct TestDirectory(TempDir);

impl TestDirectory {
    pub fn new() -> Self {
        let directory = TempDir::with_prefix("kprov-ssh-").unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        Self(directory)
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap_or_default()
    }

    /// Writes `text` to the file `name`, replacing `DIR` with this directory's path.
    pub fn write_file(&self, name: &str, text: &str) {
        fs::create_dir_all(self.get_path(name).parent().unwrap()).unwrap();
        fs::write(self.get_path(name), text.replace("DIR", self.0.path().to_str().unwrap())).unwrap();
    }

    /// Runs `script` locally in this directory, asserts that it succeeds, and returns its stdout.
    pub fn run_shell(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Writes the client's ssh_config. The first value of a keyword wins, so `overrides` precede the defaults.
    pub fn write_ssh_config(&self, overrides: &str) {
        let defaults = "Host *\nIdentityAgent none\nIdentityFile none\nConnectTimeout 60\n\
                    UserKnownHostsFile DIR/known_hosts\nGlobalKnownHostsFile none";
        self.write_file("config", &format!("{overrides}\n{defaults}\n"));
    }

    /// Builds a node that logs in to the loopback `port` as root, with the key file `id`.
    pub fn build_node(&self, port: u16) -> Node {
        let text = format!(
            "cluster = {{ name = 'test', kubernetes = '1.37.4' }}\n\
             ssh = {{ host = '127.0.0.1', port = {port}, user = 'root', key = 'id', config = 'config' }}\n\
             nodes = [{{ name = 'n1', address = '192.0.2.1', roles = ['etcd', 'master', 'worker'] }}]"
        );
        let directory = self.0.path();
        let file_access = FileAccess {
            base_directory: directory,
            home: directory,
            read: &|path: &Path| Ok(fs::read(path)?),
            list: &|_| None,
        };
        inventory::parse(&text, &file_access).unwrap().cluster.nodes.into_values().next().unwrap()
    }
}

impl Machine {
    pub fn start(sshd_config: &str) -> Self {
        Self::start_with_setup("", sshd_config)
    }

    /// Runs `setup_script` in the test directory, then starts sshd. In that directory, `id` is an authorized
    /// key and `host` is the host key.
    pub fn start_with_setup(setup_script: &str, sshd_config: &str) -> Self {
        let directory = TestDirectory::new();
        directory.run_shell(
            "for key in id host; do ssh-keygen -q -t ed25519 -N '' -f $key; done; cp id.pub authorized",
        );
        directory.run_shell(setup_script);
        directory.write_ssh_config("");
        // Another test can take the port between choosing it and listening on it.
        for _ in 0..5 {
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let defaults = "HostKey DIR/host\nAuthorizedKeysFile DIR/authorized\nStrictModes no\nPidFile none\n\
                        PermitRootLogin yes\nUsePAM yes\nPasswordAuthentication no\nKbdInteractiveAuthentication no";
            directory.write_file(
                "sshd_config",
                &format!("ListenAddress 127.0.0.1:{port}\n{sshd_config}\n{defaults}\n"),
            );
            directory.run_shell("rm -rf etc home sshd.log");
            let mut command = Command::new("setpriv");
            command.args(["--pdeathsig", "KILL", "unshare"]);
            command.args([
                "--mount",
                "--pid",
                "--mount-proc",
                "--kill-child",
                "sh",
                "-c",
                include_str!("machine.sh"),
            ]);
            command.arg("machine").arg(directory.get_path("")).stdin(Stdio::null());
            let mut sshd = ChildGuard(command.spawn().unwrap());
            let is_listening = || directory.read_file("sshd.log").contains("Server listening");
            wait_until("sshd has started", || is_listening() || sshd.0.try_wait().unwrap().is_some());
            if is_listening() {
                return Self { _sshd: sshd, port, directory };
            }
        }
        panic!(
            "sshd did not start; these tests need root, openssh-server and sudo: {}",
            directory.read_file("sshd.log")
        );
    }

    pub fn build_node(&self) -> Node {
        self.directory.build_node(self.port)
    }

    pub fn build_node_as(&self, user: &str) -> Node {
        let mut node = self.build_node();
        node.ssh.user = Some(user.into());
        node
    }

    pub fn create_host(&self) -> Arc<dyn Host> {
        create_host(&self.build_node())
    }

    pub fn count_logins(&self) -> usize {
        self.directory.read_file("sshd.log").matches("Accepted ").count()
    }

    pub fn count_failed_passwords(&self) -> usize {
        self.directory.read_file("wrong-passwords").lines().count()
    }
}

/// Records prompts and returns `answers` in order. After the last answer, returns `None`, as if there were
/// no terminal.
#[derive(Default)]
pub struct MockTerminal {
    answers: Vec<&'static str>,
    prompts: Mutex<Vec<String>>,
}

impl MockTerminal {
    pub fn with_answers(answers: &[&'static str]) -> Arc<Self> {
        Arc::new(Self { answers: answers.into(), ..Self::default() })
    }

    pub fn prompts(&self) -> Vec<String> {
        self.prompts.lock().unwrap().clone()
    }

    pub fn create_connector(self: &Arc<Self>) -> Connector {
        let secrets = [PASSWORD, "wrong"].map(|value| (build_secret_ref(value).unwrap(), Secret::new(value)));
        Connector::new(BTreeMap::from(secrets), self.clone())
    }
}

impl SecretPrompter for MockTerminal {
    fn prompt_secret(&self, prompt: &str) -> Option<Secret> {
        let mut prompts = self.prompts.lock().unwrap();
        prompts.push(prompt.into());
        self.answers.get(prompts.len() - 1).copied().map(Secret::new)
    }
}

/// Builds an inventory secret reference that resolves to `value`, which must be [`PASSWORD`] or `"wrong"`.
pub fn build_secret_ref(value: &str) -> Option<SecretRef> {
    Some(SecretRef::Env(value.into()))
}

/// Creates a host with a new connector and no terminal.
pub fn create_host(node: &Node) -> Arc<dyn Host> {
    MockTerminal::with_answers(&[]).create_connector().create_host(node)
}

/// Runs `script` on `host`, asserts exit status 0 and empty stderr, and returns stdout.
pub async fn run_script(host: &Arc<dyn Host>, script: &str) -> String {
    let output = host.capture(script, Input::None).await.unwrap();
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    output.stdout
}

pub async fn assert_runs_as_root(host: &Arc<dyn Host>) {
    assert_eq!(run_script(host, "id -u").await, "0\n");
}

/// Asserts that a command fails with a non-transient error that contains `expected_message` and has a fix.
pub async fn assert_permanent_error(host: &Arc<dyn Host>, expected_message: &str) -> Error {
    let error = host.capture("true", Input::None).await.unwrap_err();
    assert!(
        error.to_string().contains(expected_message) && !error.is_transient && !error.fix.is_empty(),
        "{error:?}"
    );
    error
}

pub async fn assert_transient_error(host: &Arc<dyn Host>, expected_message: &str) {
    let error = host.capture("true", Input::None).await.unwrap_err();
    assert!(error.to_string().contains(expected_message) && error.is_transient, "{error:?}");
}

/// Binds a port without listening, so it refuses connections and stays reserved until the socket is dropped.
pub fn reserve_closed_port() -> (u16, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    (socket.local_addr().unwrap().port(), socket)
}

/// Polls `condition` for up to 120 s. Blocks the thread, so background tasks need a multi-threaded runtime.
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(start_time.elapsed() < Duration::from_secs(120), "timed out waiting until {description}");
        sleep(Duration::from_millis(10));
    }
}
