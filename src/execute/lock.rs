//! The cluster lock, which prevents concurrent runs. It consists of one node lock on each master and etcd node,
//! and a run must hold a majority. A node lock expires when its holder stops sending heartbeats.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use futures::future::try_join_all;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    inventory::Cluster,
    model::{Error, ErrorKind, NodeName, Result},
    observe::retry_initial_connection,
    remote::{Hosts, LockAttempt},
};

/// How long to wait for a node lock, so that a run that has just exited or been killed can release it.
const BASE_TIMEOUT: Duration = Duration::from_secs(3);
/// Added to the timeout for each further node, in name order.
const TIMEOUT_INCREMENT: Duration = Duration::from_secs(2);

/// The node locks that this run holds. Dropping the value releases them.
pub struct ClusterLock {
    holder: String,
    hosts: Hosts,
    /// The masters and etcd nodes whose node lock this run does not hold.
    unlocked_nodes: watch::Sender<BTreeSet<NodeName>>,
    heartbeat_tasks: Mutex<BTreeMap<NodeName, AbortOnDropHandle<()>>>,
    /// The masters and etcd nodes that could not be reached.
    pub unreachable: BTreeMap<NodeName, Error>,
}

impl ClusterLock {
    /// Acquires the node lock on every reachable master and etcd node. Fails if another run holds any of them.
    pub async fn acquire(cluster: &Cluster, hosts: &Hosts, holder: String) -> Result<Self> {
        let hosts: Hosts = cluster
            .nodes
            .values()
            .filter(|node| node.is_master_or_etcd())
            .map(|node| (node.name.clone(), hosts[&node.name].clone()))
            .collect();
        let unlocked_nodes = watch::Sender::new(hosts.keys().cloned().collect());
        let lock = Self {
            holder,
            hosts,
            unlocked_nodes,
            heartbeat_tasks: Mutex::default(),
            unreachable: BTreeMap::new(),
        };
        // Two concurrent runs may each acquire some node locks. Later nodes have longer timeouts, so the run that
        // lacks the first node's lock fails first, and the other run then acquires the rest.
        let acquisitions = lock.hosts.keys().zip(0..).map(async |(name, index)| {
            match retry_initial_connection(name, async || {
                lock.acquire_node_lock(name, BASE_TIMEOUT + index * TIMEOUT_INCREMENT).await
            })
            .await
            {
                Ok(result) => result.map(|()| None),
                Err(error) => Ok(Some((name.clone(), error))),
            }
        });
        let unreachable = try_join_all(acquisitions).await?.into_iter().flatten().collect();
        Ok(Self { unreachable, ..lock })
    }

    /// Acquires the lock of the node `name` again after its reboot. The timeout exceeds every timeout of
    /// `acquire`, so a competing run that took this node's lock fails on another node and releases it in time.
    pub(super) async fn reacquire_node_lock(&self, name: &NodeName) -> Result<()> {
        let timeout = BASE_TIMEOUT + TIMEOUT_INCREMENT * self.hosts.len() as u32;
        if self.hosts.contains_key(name) { self.acquire_node_lock(name, timeout).await? } else { Ok(()) }
    }

    /// Acquires one node lock and starts its heartbeat task. The outer error means that the node is unreachable;
    /// the inner error means that another run holds the lock.
    async fn acquire_node_lock(&self, name: &NodeName, timeout: Duration) -> Result<Result<()>> {
        let heartbeats = match self.hosts[name].acquire_lock(&self.holder, timeout).await? {
            LockAttempt::Acquired(heartbeats) => heartbeats,
            LockAttempt::HeldBy(other_holder) => {
                let fix = "wait for that run to end, then run the command again; the lock expires within 30 s after its holder exits";
                let error = Error::new(
                    format!("another run holds the cluster's lock on {name}: {other_holder}"),
                    fix,
                );
                return Ok(Err(error.with_kind(ErrorKind::LockHeld)));
            }
        };
        self.unlocked_nodes.send_modify(|unlocked_nodes| _ = unlocked_nodes.remove(name));
        let (unlocked_nodes, node_name) = (self.unlocked_nodes.clone(), name.clone());
        let heartbeat_task = tokio::spawn(async move {
            heartbeats.await;
            unlocked_nodes.send_modify(|unlocked_nodes| _ = unlocked_nodes.insert(node_name));
        });
        self.heartbeat_tasks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(name.clone(), AbortOnDropHandle::new(heartbeat_task));
        Ok(Ok(()))
    }

    /// Releases the lock of a node that this run is about to reboot. The node still counts towards the majority.
    pub(super) fn release_node_lock(&self, name: &NodeName) {
        self.heartbeat_tasks.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
    }

    /// Fails unless this run holds a majority of the node locks, because another run could hold the rest.
    pub fn require_majority(&self) -> Result<()> {
        let unlocked_nodes = self.unlocked_nodes.borrow();
        if 2 * unlocked_nodes.len() < self.hosts.len() {
            return Ok(());
        }
        let fix = self
            .unreachable
            .values()
            .next()
            .map_or("check the connection, then run the command again", |first_error| &first_error.fix);
        Err(Error::new(
            format!(
                "cannot use {}, and a change needs a majority of the masters and etcd nodes",
                NodeName::format_list(unlocked_nodes.iter())
            ),
            fix,
        )
        .with_kind(ErrorKind::LockUnavailable))
    }

    /// Waits until this run no longer holds a majority of the node locks, and returns the error to report.
    pub async fn wait_until_lost(&self) -> Error {
        let mut changes = self.unlocked_nodes.subscribe();
        loop {
            if let Err(error) = self.require_majority() {
                return Error { reason: format!("the lock was lost: {}", error.reason), ..error };
            }
            changes.changed().await.ok();
        }
    }
}
