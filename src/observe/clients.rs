//! kprov's clients for the Kubernetes API and etcd. Their short-lived certificates exist only in memory.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

use crate::{
    client::{
        etcd::{EtcdApi, EtcdClient},
        https::TlsConfig,
        kubernetes::KubeClient,
    },
    inventory::Cluster,
    keyring::{ClusterRecord, Keyring},
    model::{NodeName, Result, Role, Secret},
    pki::Ca,
    remote::Hosts,
    resource::record::{self, ClusterIdentity},
};

/// The cluster's identity and keys, and the API and etcd clients that authenticate with them.
pub struct ClusterClients {
    pub identity: ClusterIdentity,
    pub keyring: Keyring,
    /// The cluster record exactly as stored on the masters, so that copying it preserves unknown fields.
    pub record: Secret,
    pub kube: KubeClient,
    pub etcd: EtcdClient,
    /// An administrator's TLS configuration for the cluster CA and for the etcd CA.
    pub tls: BTreeMap<Ca, TlsConfig>,
    /// The masters and etcd nodes that were reached, with their addresses. Masters come first.
    pub(super) servers: Vec<(NodeName, Ipv4Addr)>,
    pub(super) hosts: Hosts,
}

impl ClusterClients {
    /// Decodes the cluster `record`, issues client certificates, and creates clients for the nodes in
    /// `hosts`.
    pub fn open(record: Secret, cluster: &Cluster, hosts: &Hosts) -> Result<Self> {
        let ClusterRecord { identity, keys: keyring } = ClusterRecord::decode(record::CLUSTER_PATH, &record)?;
        let tls = [Ca::Cluster, Ca::Etcd].into_iter().map(|ca| Ok((ca, TlsConfig::for_admin(&keyring, ca)?)));
        let tls: BTreeMap<_, _> = tls.collect::<Result<_>>()?;
        let list_reached =
            |role| cluster.nodes_with_role(role).filter_map(|node| Some((node, hosts.get(&node.name)?)));
        let api_servers = list_reached(Role::Master)
            .map(|(node, host)| (node.name.clone(), host.connect_kube(tls[&Ca::Cluster].clone())));
        let members = list_reached(Role::Etcd)
            .map(|(node, host)| (node.address, host.connect_etcd(None, tls[&Ca::Etcd].clone())));
        let servers = list_reached(Role::Master).chain(list_reached(Role::Etcd));
        Ok(Self {
            kube: KubeClient::new(api_servers.collect()),
            etcd: EtcdClient { members: members.collect() },
            servers: servers.map(|(node, _)| (node.name.clone(), node.address)).collect(),
            hosts: hosts.clone(),
            identity,
            keyring,
            record,
            tls,
        })
    }

    /// Returns a client for the etcd member at `address`. If kprov has not reached the member's node, the
    /// client connects through a reachable master or etcd node.
    pub fn connect_member(&self, address: Ipv4Addr) -> Option<Arc<dyn EtcdApi>> {
        self.etcd.members.get(&address).cloned().or_else(|| {
            let (relay, _) = self.servers.first()?;
            Some(self.hosts[relay].connect_etcd(Some(address), self.tls[&Ca::Etcd].clone()))
        })
    }
}
