//! Debian's `tinyproxy` on a loopback port, with basic authentication.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener},
    process::{Child, Command},
    thread,
    time::Duration,
};

use tempfile::TempDir;

pub struct Proxy {
    process: Child,
    address: SocketAddr,
    directory: TempDir,
}

impl Proxy {
    pub const USER: &str = "proxyuser";
    pub const PASSWORD: &str = "proxy-password";

    /// Starts a proxy that forwards only to 127.0.0.1.
    pub fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        // tinyproxy rejects port 0, so take a port that was just free.
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let [config, filter] = ["config", "filter"].map(|name| directory.path().join(name));
        fs::write(&filter, "^127\\.0\\.0\\.1$\n").unwrap();
        let settings = format!(
            "Listen 127.0.0.1\nPort {}\nLogLevel Info\nBasicAuth {} {}\nFilter {filter:?}\nFilterDefaultDeny Yes\n",
            address.port(),
            Self::USER,
            Self::PASSWORD
        );
        fs::write(&config, settings).unwrap();
        let log = File::create(directory.path().join("log")).unwrap();
        let process = Command::new("tinyproxy")
            .args(["-d", "-c"])
            .arg(config)
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .expect("tinyproxy is missing; install Debian's tinyproxy-bin");
        let mut proxy = Self { process, address, directory };
        while !proxy.read_log().contains("Accepting connections") {
            assert!(proxy.process.try_wait().unwrap().is_none(), "tinyproxy exited:\n{}", proxy.read_log());
            thread::sleep(Duration::from_millis(10));
        }
        proxy
    }

    pub fn url_without_credentials(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn url_with_password(&self, password: &str) -> String {
        format!("http://{}:{password}@{}", Self::USER, self.address)
    }

    /// Returns the proxy's log, which contains the request line of each request.
    pub fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
