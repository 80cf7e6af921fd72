//! Measures the health of services and etcd members. A probe without a response means unknown, not unhealthy.

use std::{collections::BTreeMap, net::Ipv4Addr, time::Duration};

use futures::future::join_all;
use tokio::time::timeout;

use super::clients::ClusterClients;
use crate::{
    engine,
    inventory::Node,
    model::{Endpoint, Error, NodeName, Observed, Result},
    resource::{ReadinessProbe, Server, adoption::get_manifest_path},
    state::{ActiveState, EtcdState, Machine, Member, ProbeSpec, ServiceHealth, UnitState},
};

/// The timeout for a health check relayed through another node. It is short because a member that kprov
/// cannot reach directly is usually powered off.
const RELAY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long to retry a probe of a running unit that does not respond.
const RETRY_PERIOD: Duration = Duration::from_millis(600);

/// `Ok(None)` if the service is healthy, `Ok(Some(reason))` if it reports a fault, and `Err` if it does not
/// respond.
type ProbeResult = Result<Option<String>>;

/// Combines a unit's systemd state and its probe result into a health status.
fn classify_health(unit: &UnitState, result: ProbeResult) -> ServiceHealth {
    let is_serving = matches!(result, Ok(None));
    match result {
        _ if !is_serving && !unit.is_running() => ServiceHealth::Down,
        _ if unit.is_crash_looping() => ServiceHealth::Degraded {
            reason: format!("it keeps exiting ({} restarts)", unit.restart_count),
            is_serving,
        },
        Ok(None) => ServiceHealth::Healthy,
        Ok(Some(reason)) => ServiceHealth::Degraded { reason: reason.replace('\n', ", "), is_serving },
        Err(error) => ServiceHealth::Unknown(error.reason),
    }
}

impl ClusterClients {
    /// Runs one of a part's `ready` probes on `node`.
    pub async fn check_endpoint(&self, node: &NodeName, probe: &ReadinessProbe) -> ProbeResult {
        let endpoint = Endpoint::new(probe.address.unwrap_or(Ipv4Addr::LOCALHOST), probe.port);
        let tls = probe.tls.and_then(|ca| self.tls.get(&ca).cloned());
        let response = self.hosts[node].send_get(endpoint, &probe.path, tls).await?;
        if !response.status.is_success() {
            return Ok(Some(format!(
                "{} on port {} returned {}: {}",
                probe.path,
                probe.port,
                response.status,
                response.error_message()
            )));
        }
        let unset_metric =
            probe.metric.as_ref().filter(|name| response.get_metric(name).is_none_or(|value| value <= 0.0));
        Ok(unset_metric.map(|name| format!("not synchronised yet: the metric `{name}` is not set")))
    }

    async fn check_server(&self, server: Server, node: &Node) -> ProbeResult {
        match (server, self.etcd.members.get(&node.address)) {
            (Server::Api, _) => self.kube.check_readiness(&node.name).await,
            (Server::Etcd, Some(member)) => member.check_health().await,
            (Server::Etcd, None) => {
                Err(Error::new(format!("kprov has no connection to {}", node.name), "run `kprov check`"))
            }
        }
    }

    /// Reads the server's health now. The unit is read only if the server is not serving.
    pub async fn get_server_health(&self, server: Server, node: &Node) -> ServiceHealth {
        let result = self.check_server(server, node).await;
        self.classify_current_health(server, &node.name, result).await
    }

    /// Like `classify_health`, but reads the unit's current state from `node` if the probe did not succeed.
    async fn classify_current_health(
        &self,
        server: Server,
        node: &NodeName,
        result: ProbeResult,
    ) -> ServiceHealth {
        if matches!(result, Ok(None)) {
            return ServiceHealth::Healthy;
        }
        let Some(host) = self.hosts.get(node) else {
            return ServiceHealth::Unknown(format!("{node} is unreachable"));
        };
        // A static pod's server has no unit, so a stopped unit does not show that it is down.
        if self.keyring.is_shared_with_kubeadm()
            && !matches!(host.read_file(&get_manifest_path(server.component())).await, Ok(None))
        {
            let running_unit = UnitState { active_state: ActiveState::Running, ..UnitState::default() };
            return classify_health(&running_unit, result);
        }
        match host.get_unit_state(server.unit()).await {
            Ok(unit) => classify_health(&unit, result),
            Err(error) => ServiceHealth::Unknown(error.reason),
        }
    }

    async fn get_member_health(&self, address: Ipv4Addr) -> ServiceHealth {
        let unknown_health = || ServiceHealth::Unknown(format!("no reply from {address}"));
        let Some(member) = self.connect_member(address) else { return unknown_health() };
        let node = self.servers.iter().find(|(_, server_address)| {
            *server_address == address && self.etcd.members.contains_key(server_address)
        });
        if let Some((name, _)) = node {
            return self.classify_current_health(Server::Etcd, name, member.check_health().await).await;
        }
        match timeout(RELAY_TIMEOUT, member.check_health()).await {
            Ok(Ok(None)) => ServiceHealth::Healthy,
            Ok(Ok(Some(reason))) => ServiceHealth::Degraded { reason, is_serving: false },
            _ => unknown_health(),
        }
    }

    /// Lists the etcd members, and checks the current health of each.
    pub async fn list_members(&self) -> Result<Vec<Member>> {
        let members = self.etcd.list_members().await?.into_iter().map(async |member| match member.address {
            Some(address) => Member { health: self.get_member_health(address).await, ..member },
            None => member,
        });
        Ok(join_all(members).await)
    }

    /// Reads etcd's members, alarms and member statuses. Requires a serving member.
    pub async fn get_etcd_state(&self) -> EtcdState {
        // The members on reached nodes are read at the same time as the list, which saves four round trips.
        let early_reads = self.etcd.members.iter().map(async |(address, member)| {
            let (health, status) = tokio::join!(self.get_member_health(*address), member.get_status());
            (*address, (health, status.ok()))
        });
        let (mut members, alarms, early_reads) =
            tokio::join!(self.etcd.list_members(), self.etcd.list_alarms(), join_all(early_reads));
        let early_reads: BTreeMap<_, _> = early_reads.into_iter().collect();
        let statuses = members.iter_mut().flatten().map(async |member| {
            let address = member.address?;
            let early_read = early_reads.get(&address);
            member.health = match early_read {
                Some((health, _)) => health.clone(),
                None => self.get_member_health(address).await,
            };
            let status = match early_read {
                _ if !member.health.is_serving() => None,
                Some((_, status)) => *status,
                None => self.connect_member(address)?.get_status().await.ok(),
            };
            Some((member.id, status?))
        });
        let statuses = join_all(statuses).await.into_iter().flatten().collect();
        EtcdState { members: Observed::from(members), alarms: alarms.into(), statuses }
    }

    /// Returns the health of each service in `probe_spec`, keyed by unit. `machine` must be freshly probed.
    pub(super) async fn measure_services(
        &self,
        node: &Node,
        machine: &Machine,
        probe_spec: &ProbeSpec,
    ) -> BTreeMap<String, ServiceHealth> {
        let measurements = probe_spec.services.iter().map(async |service| {
            let unit = machine.units.get(&service.unit).cloned().unwrap_or_default();
            if !unit.is_running() {
                return (service.unit.clone(), ServiceHealth::Down);
            }
            let probe = async || match service.policy.safety_check {
                Some(server) => self.check_server(server, node).await,
                None => {
                    let results = join_all(
                        service.readiness_probes.iter().map(|check| self.check_endpoint(&node.name, check)),
                    )
                    .await;
                    results.into_iter().find(|result| !matches!(result, Ok(None))).unwrap_or(Ok(None))
                }
            };
            let result = engine::retry(probe, |result, elapsed| {
                (result.is_err() && elapsed < RETRY_PERIOD).then_some(RETRY_PERIOD / 3)
            })
            .await;
            (service.unit.clone(), classify_health(&unit, result))
        });
        join_all(measurements).await.into_iter().collect()
    }
}
