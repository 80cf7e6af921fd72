//! Observes every machine, then etcd and the Kubernetes API.

use std::{collections::BTreeMap, future::pending, time::Duration};

use futures::future::{FutureExt, join, join_all, maybe_done, try_join_all};
use jiff::Timestamp;

use super::{clients::ClusterClients, objects, records};
use crate::{
    client::kubernetes::KubeClient,
    engine,
    inventory::Cluster,
    k8s::{node::NodeView, object::OWNER_LABEL},
    model::{Error, NodeName, Result, Secret},
    plan,
    remote::{Hosts, ProbeTarget},
    resource::{Server, live_addon::AddonRecord},
    role,
    state::{ApiFacts, EtcdState, Facts, ProbeSpec, ServiceHealth},
};

/// The facts about a cluster, and the connections through which they were gathered.
pub struct Observation {
    pub facts: Facts,
    /// The reachable nodes.
    pub hosts: Hosts,
    /// `None` until the cluster is bootstrapped.
    pub clients: Option<ClusterClients>,
}

/// Probes all nodes and, if the cluster exists, its services, etcd and API. Nodes in `unreachable` are not
/// contacted, and keep their error.
pub async fn observe_cluster(
    cluster: &Cluster,
    hosts: &Hosts,
    unreachable: &BTreeMap<NodeName, Error>,
) -> Result<Observation> {
    observe_with_record(cluster, hosts, unreachable, None).await
}

/// Like [`observe_cluster`]. A `supplied_record` stands in for the cluster record that the masters hold, if any.
pub async fn observe_with_record(
    cluster: &Cluster,
    hosts: &Hosts,
    unreachable: &BTreeMap<NodeName, Error>,
    supplied_record: Option<Secret>,
) -> Result<Observation> {
    let probe_specs = role::build_probe_specs(cluster)?;
    let probes = cluster.nodes.values().zip(&probe_specs).map(async |(node, probe_spec)| {
        if let Some(error) = unreachable.get(&node.name) {
            return Err(error.clone());
        }
        let probe = async || hosts[&node.name].probe(ProbeTarget { cluster, node, probe_spec }).await;
        let mut machine = retry_initial_connection(&node.name, probe).await?;
        let cluster_record = records::decode_records(&mut machine)?;
        Ok((machine, cluster_record))
    });
    let (mut facts, mut cluster_records) = (Facts::default(), BTreeMap::new());
    for (name, probed) in cluster.nodes.keys().zip(join_all(probes).await) {
        let machine = probed.map(|(machine, cluster_record)| {
            cluster_records.extend(cluster_record.map(|record| (name.clone(), record)));
            machine
        });
        facts.machines.insert(name.clone(), machine);
    }
    facts.now = Timestamp::now();
    let hosts: Hosts =
        facts.reachable_machines().map(|(name, _)| (name.clone(), hosts[name].clone())).collect();
    let record = match supplied_record.or(records::choose_cluster_record(&mut facts, cluster_records)) {
        None => records::rebuild_cluster_record(cluster, &mut facts, &hosts).await?,
        record => record,
    };
    let clients = record.map(|record| ClusterClients::open(record, cluster, &hosts)).transpose()?;
    if let Some(clients) = &clients {
        facts.keys = clients.keyring.to_public_keys()?;
        if clients.keyring.is_shared_with_kubeadm() {
            facts.mark_static_pods_running();
            if facts.identity().is_none() {
                facts.rebuilt_identity = Some(clients.identity.clone());
            }
        }
        observe_services(cluster, clients, &probe_specs, &mut facts).await?;
        facts.insert_rebuilt_records(plan::rebuild_node_records(cluster, &facts));
    }
    Ok(Observation { facts, hosts, clients })
}

/// Reads the health of every service, etcd's state and the API's objects into `facts`.
async fn observe_services(
    cluster: &Cluster,
    clients: &ClusterClients,
    probe_specs: &[ProbeSpec],
    facts: &mut Facts,
) -> Result<()> {
    let measurements = cluster.nodes.values().zip(probe_specs).filter_map(|(node, probe_spec)| {
        let machine = facts.machine(&node.name)?;
        Some(async move { (node.name.clone(), clients.measure_services(node, machine, probe_spec).await) })
    });
    // Reading the servers takes several round trips, so it starts before they are known to be healthy.
    let mut early_read = Box::pin(maybe_done(join(read_api_facts(&clients.kube), clients.get_etcd_state())));
    let is_running = |(name, server): (_, Server)| {
        facts.machine(name).is_some_and(|machine| machine.is_unit_running(server.unit()))
    };
    let services = tokio::select! {
        biased;
        services = join_all(measurements) => services,
        never = early_read.as_mut().then(|()| pending()), if list_servers(cluster).all(is_running) => never,
    };
    facts.services = services.into_iter().collect();
    if list_servers(cluster)
        .all(|(name, server)| facts.service_health(name, server.unit()) == ServiceHealth::Healthy)
    {
        early_read.as_mut().await;
        if let Some((Ok(api), etcd)) = early_read.as_mut().take_output() {
            set_server_facts(facts, Some(api), etcd);
            return Ok(());
        }
    }
    // An unfinished read may hold the lock of a connection.
    drop(early_read);
    observe_servers(clients, facts).await
}

/// Reads etcd's state and the API's objects into `facts`, each only if one of its servers is serving.
async fn observe_servers(clients: &ClusterClients, facts: &mut Facts) -> Result<()> {
    let read_api = async {
        clients.kube.prefer_master(facts.list_serving_nodes(Server::Api).next()?);
        Some(read_api_facts(&clients.kube).await)
            .filter(|api| !api.as_ref().is_err_and(|error| error.is_transient))
    };
    let read_etcd = async {
        facts.list_serving_nodes(Server::Etcd).next()?;
        Some(clients.get_etcd_state().await)
    };
    let (api, etcd) = tokio::join!(read_api, read_etcd);
    set_server_facts(facts, api.transpose()?, etcd.unwrap_or_default());
    Ok(())
}

/// Each etcd member and API server of the inventory, with its node.
fn list_servers(cluster: &Cluster) -> impl Iterator<Item = (&NodeName, Server)> {
    let list_replicas =
        |server: Server| cluster.nodes_with_role(server.role()).map(move |node| (&node.name, server));
    Server::ALL.into_iter().flat_map(list_replicas)
}

fn set_server_facts(facts: &mut Facts, api: Option<ApiFacts>, etcd: EtcdState) {
    (facts.api, facts.etcd) = (api, etcd);
    // An alarm applies to the whole cluster, whichever member raised it.
    if let Some(alarm) = facts.etcd.alarms.as_known().and_then(|alarms| alarms.first()) {
        let members =
            facts.services.values_mut().filter_map(|services| services.get_mut(Server::Etcd.unit()));
        for health in members.filter(|health| health.is_serving()) {
            *health = ServiceHealth::Degraded {
                reason: format!("the {} alarm is raised", alarm.name),
                is_serving: true,
            };
        }
    }
}

/// Runs `attempt`, the first command on `node`. Retries transient errors within `RETRY_PERIOD`, because a
/// busy sshd drops new connections immediately. A timeout is not retried.
pub async fn retry_initial_connection<T>(node: &NodeName, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    const RETRY_PERIOD: Duration = Duration::from_secs(1);
    const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(600);
    let timeout_error = |_| {
        Error::new(
            format!("a command on {node} timed out after {} s", ATTEMPT_TIMEOUT.as_secs()),
            format!("run `dmesg` and `systemctl list-jobs` on {node} to find a hung mount or service"),
        )
    };
    let log_wait = |seconds| tracing::warn!("{node} has not answered for {seconds} s");
    let attempt_with_timeout = || async {
        tokio::time::timeout(ATTEMPT_TIMEOUT, engine::with_heartbeat(attempt(), log_wait))
            .await
            .map_err(timeout_error)?
    };
    engine::retry(attempt_with_timeout, |result, elapsed| {
        let is_transient = result.as_ref().is_err_and(|error| error.is_transient);
        (is_transient && elapsed < RETRY_PERIOD).then_some(RETRY_PERIOD / 3)
    })
    .await
}

/// Reads the Nodes, the objects that kprov manages, and the state of each add-on.
pub(super) async fn read_api_facts(kube: &KubeClient) -> Result<ApiFacts> {
    let owner_selector = format!("{OWNER_LABEL} in (access,network,dns,ingress,check,removed,addons)");
    let (nodes, autoscalers, objects) = tokio::try_join!(
        kube.list_views::<NodeView>(None, &[]),
        objects::list_autoscalers(kube),
        objects::list_builtin_objects(kube, &owner_selector)
    )?;
    let nodes = nodes.into_iter().filter_map(|node| Some((node.metadata.name.parse().ok()?, node)));
    let addons = objects.iter().filter_map(AddonRecord::from_object).map(async |decoded| {
        let (name, record) = decoded?;
        let live_addon = objects::read_live_addon(kube, &name, record).await;
        Ok::<_, Error>((name, live_addon))
    });
    let addons = try_join_all(addons).await?.into_iter().collect();
    Ok(ApiFacts { nodes: nodes.collect(), objects, addons, autoscalers, ..ApiFacts::default() })
}
