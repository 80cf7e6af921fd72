//! [`NodeApi`] as shell scripts and tunnels over one SSH connection.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use hyper::Method;
use tokio::io::AsyncWriteExt;

use super::{
    JournalFilter, LockAttempt, NodeApi, installation,
    operation::Operation,
    probe::{self, ProbeTarget},
    relay::{Relay, SshRelay},
    render::render_script,
    sections, units,
};
use crate::{
    client::{
        etcd::{self, EtcdApi, EtcdGateway},
        https::{Client, HttpResponse, TlsConfig},
        kubernetes::KubeApi,
    },
    model::{Context, Endpoint, Error, Result},
    resource::Blob,
    ssh::{Host, Input, Output},
    ssh::{RunningScript, Script},
    state::{Machine, UnitProcess, UnitState},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// A node that is reached over SSH.
pub struct SshNode(pub Arc<dyn Host>);

impl SshNode {
    async fn run_query(&self, script: &Script, description: &str) -> Result<String> {
        Ok(script.run(&*self.0, Input::None, description).await?.stdout)
    }
}

impl NodeApi for SshNode {
    fn probe<'a>(&'a self, target: ProbeTarget<'a>) -> BoxFuture<'a, Result<Machine>> {
        probe::run_probe(&*self.0, target).boxed()
    }

    fn apply<'a>(
        &'a self,
        operations: &'a [Operation],
        input: Input,
        description: &'a str,
    ) -> BoxFuture<'a, Result<String>> {
        Box::pin(async move {
            let output = render_script(operations).run(&*self.0, input, description).await?;
            Ok(output.stdout + &output.stderr)
        })
    }

    fn read_file<'a>(&'a self, path: &'a str) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(async move {
            let mut script = Script::default();
            script
                .set_variable("path", path)
                // A leading newline distinguishes an empty file from a missing one.
                .append_line("[ ! -e \"$path\" ] || { echo; head -c 16000000 \"$path\"; }");
            let output = self.run_query(&script, &format!("read {path}")).await?;
            Ok(output.strip_prefix('\n').map(Into::into))
        })
    }

    fn read_files<'a>(&'a self, paths: &'a [String]) -> BoxFuture<'a, Result<BTreeMap<String, Blob>>> {
        installation::read_files(&*self.0, paths).boxed()
    }

    fn list_directory_links<'a>(&'a self, paths: &'a [String]) -> BoxFuture<'a, Result<Vec<String>>> {
        installation::list_directory_links(&*self.0, paths).boxed()
    }

    fn inspect_unit<'a>(
        &'a self,
        unit: &'a str,
        query: &'a [&str],
    ) -> BoxFuture<'a, Result<Option<UnitProcess>>> {
        installation::inspect_unit(&*self.0, unit, query).boxed()
    }

    fn get_unit_state<'a>(&'a self, unit: &'a str) -> BoxFuture<'a, Result<UnitState>> {
        Box::pin(async move {
            let mut script = Script::default();
            script
                .append_line("read -r uptime </proc/uptime; echo \"$uptime\"")
                .append_command(units::SHOW_COMMAND, [unit]);
            let output = self.run_query(&script, &format!("read the state of {unit}")).await?;
            let lines: Vec<_> = output.lines().collect();
            units::parse_unit_state(&lines, lines.first().unwrap_or(&""))
                .ok_or_else(|| sections::unexpected_output_error("systemctl", &output))
        })
    }

    fn read_journal<'a>(&'a self, unit: &'a str, filter: JournalFilter<'a>) -> BoxFuture<'a, Result<String>> {
        Box::pin(async move {
            let mut script = Script::default();
            script.set_variable("unit", unit);
            match filter {
                JournalFilter::Tail => script.append_line("journalctl -n 200 -o cat --no-pager -u \"$unit\""),
                JournalFilter::Containing(text) => script
                    .set_variable("text", text)
                    .append_line("id=$(systemctl show --value -p InvocationID \"$unit\")")
                    .append_line("journalctl -o cat --no-pager \"_SYSTEMD_INVOCATION_ID=$id\" | grep -F -m 20 -e \"$text\" || true"),
            };
            self.run_query(&script, &format!("read the journal of {unit}")).await
        })
    }

    fn has_address(&self, address: Ipv4Addr) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async move {
            let mut script = Script::default();
            script.append_command("ip -o -4 address show to", [address.to_string()]);
            Ok(!self.run_query(&script, "list the addresses").await?.is_empty())
        })
    }

    fn send_get<'a>(
        &'a self,
        endpoint: Endpoint,
        path: &'a str,
        tls: Option<TlsConfig>,
    ) -> BoxFuture<'a, Result<HttpResponse>> {
        Box::pin(
            async move { Client::new(self.0.clone(), endpoint, tls).send(Method::GET, path, None).await },
        )
    }

    fn exec_in_pod<'a>(&'a self, pod: &'a str, script: &'a str) -> BoxFuture<'a, Result<Output>> {
        Box::pin(async move {
            let kubectl = "kubectl --kubeconfig /etc/kubernetes/admin.conf --cache-dir /run/kprov/kubectl -n kube-system exec";
            let mut command = Script::default();
            self.0
                .capture(command.append_command(kubectl, [pod, "--", "sh", "-c", script]).text(), Input::None)
                .await
        })
    }

    fn acquire_lock<'a>(&'a self, holder: &'a str, timeout: Duration) -> BoxFuture<'a, Result<LockAttempt>> {
        Box::pin(async move {
            let mut script = Script::default();
            script
                .set_variable("HOLDER", holder)
                .set_variable("TIMEOUT_SECONDS", &timeout.as_secs().to_string())
                .append_line(include_str!("lock.sh"));
            let mut lock_script = script.start(self.0.clone());
            let line = lock_script.stdout_lines.next_line().await?.unwrap_or_default();
            if let Some(other_holder) = line.strip_prefix("taken ") {
                return Ok(LockAttempt::HeldBy(other_holder.into()));
            }
            if line == "held" {
                return Ok(LockAttempt::Acquired(send_heartbeats(lock_script).boxed()));
            }
            lock_script
                .exit_status
                .await
                .or_internal_error("the task that runs the lock script panicked or was cancelled")??;
            Err(Error::new(
                "cannot acquire the cluster's lock on the node",
                "install `flock` (util-linux) on the node, and run `df /run` there to check for free space",
            ))
        })
    }

    fn start_relay(&self, address: SocketAddrV4) -> BoxFuture<'_, Result<Box<dyn Relay>>> {
        Box::pin(async move { Ok(Box::new(SshRelay::start(self.0.clone(), address).await?) as _) })
    }

    fn connect_kube(&self, tls: TlsConfig) -> Arc<dyn KubeApi> {
        // kubeadm's certificates do not name the loopback address.
        Arc::new(Client::new_loopback(
            self.0.clone(),
            Endpoint::API_PORT,
            Some(tls.with_server_name("kubernetes")),
        ))
    }

    fn connect_etcd(&self, peer: Option<Ipv4Addr>, tls: TlsConfig) -> Arc<dyn EtcdApi> {
        let endpoint = Endpoint::new(peer.unwrap_or(Ipv4Addr::LOCALHOST), etcd::CLIENT_PORT);
        Arc::new(EtcdGateway {
            client: Client::new(self.0.clone(), endpoint, Some(tls)),
            metrics_client: peer
                .is_none()
                .then(|| Client::new_loopback(self.0.clone(), etcd::METRICS_PORT, None)),
        })
    }

    fn shell(&self) -> Arc<dyn Host> {
        self.0.clone()
    }
}

/// Writes one byte to `lock.sh` at each interval, and returns when the script exits or the connection fails.
async fn send_heartbeats(mut lock_script: RunningScript) {
    while lock_script.stdin.write_all(b".").await.is_ok()
        && tokio::time::timeout(HEARTBEAT_INTERVAL, lock_script.stdout_lines.next_line()).await.is_err()
    {}
}
