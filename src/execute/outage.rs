//! Fails a waiting task within seconds if etcd or the API is down and no task of this run will start it.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::executor::Executor;
use crate::{
    model::{Error, ErrorKind, NodeName, Result},
    resource::Server,
};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How many consecutive polls must detect an outage before a task fails.
const MIN_POLL_COUNT: u32 = 3;

impl Executor<'_> {
    /// Awaits `future`, but fails early if `dependency` is down. The API also depends on etcd.
    pub(super) async fn fail_on_outage<T>(
        &self,
        dependency: Option<Server>,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Some(dependency) = dependency else { return future.await };
        let detect_outage = async {
            let mut poll_count = 0;
            loop {
                sleep(POLL_INTERVAL).await;
                let outage = self.poll_outage(dependency).await;
                poll_count = if outage.is_some() { poll_count + 1 } else { 0 };
                if let Some(error) = outage.filter(|_| poll_count >= MIN_POLL_COUNT) {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            result = future => result,
            error = detect_outage => Err(error),
        }
    }

    /// Returns the error for an outage of `dependency`, if any. Results are cached for `POLL_INTERVAL`.
    async fn poll_outage(&self, dependency: Server) -> Option<Error> {
        let mut last_polls = self.outage_monitor.last_polls.lock().await;
        if let Some((_, outage)) =
            last_polls.get(&dependency).filter(|(time, _)| time.elapsed() < POLL_INTERVAL)
        {
            return outage.clone();
        }
        let outage = match dependency {
            Server::Etcd => self.find_outage(Server::Etcd).await,
            Server::Api if !self.clients.kube.list_ready_masters().await.is_empty() => None,
            Server::Api => self.find_outage(Server::Etcd).await.or(self.find_outage(Server::Api).await),
        };
        last_polls.insert(dependency, (Instant::now(), outage.clone()));
        outage
    }

    /// Returns an error if etcd has lost quorum or every API server is down. An instance counts as down only if
    /// its node reports the unit as stopped or crash-looping.
    async fn find_outage(&self, server: Server) -> Option<Error> {
        let nodes: Vec<_> = self.cluster.nodes_with_role(server.role()).collect();
        let states = nodes.iter().map(async |node| {
            let host = self
                .hosts
                .get(&node.name)
                .filter(|_| !self.outage_monitor.is_starting(server, &node.name))?;
            let unit = host.get_unit_state(server.unit()).await.ok()?;
            (!unit.is_running() || unit.is_crash_looping()).then_some(&node.name)
        });
        let down_nodes: Vec<_> = join_all(states).await.into_iter().flatten().collect();
        let required_count = if server == Server::Etcd { nodes.len() / 2 + 1 } else { 1 };
        if nodes.len() - down_nodes.len() >= required_count {
            return None;
        }
        let health_results =
            join_all(nodes.iter().map(|node| self.clients.get_server_health(server, node))).await;
        if health_results.iter().any(|health| health.is_serving()) {
            return None;
        }
        let reason =
            format!("{} is not running on {}", server.component(), NodeName::format_list(down_nodes));
        let fix = format!(
            "run `journalctl -u {}` there, correct the cause, then run `kprov deploy`",
            server.unit()
        );
        let kind =
            if server == Server::Etcd { ErrorKind::EtcdUnavailable } else { ErrorKind::ApiUnavailable };
        Some(Error::new(reason, fix).with_kind(kind))
    }
}
