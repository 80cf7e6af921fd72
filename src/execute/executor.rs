//! The state that the tasks of one run share, and the dispatch of each action.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Mutex,
    time::Duration,
};

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::{
    lock::ClusterLock,
    outage_monitor::OutageMonitor,
    transfer::{self, Relays, Uplink},
    wipe::WipeRunner,
};
use crate::{
    artifact::ArtifactStore,
    engine::{TaskLog, TaskRunner},
    inventory::Cluster,
    model::{AddonName, Error, NodeName, Result, Secret, Task},
    observe::ClusterClients,
    plan::{Action, Condition, Converge, Plan},
    remote::{Hosts, Operation, WipeScope},
    resource::{
        Server,
        record::{self, NodeRecord, NodeRegistration, PartRecord},
    },
    ssh::Input,
};

/// A local etcd snapshot file, and the `--bump-revision` value to restore it with.
#[derive(Clone, Copy)]
pub struct EtcdSnapshot<'a> {
    pub(super) path: &'a Path,
    pub(super) revision_bump: i64,
}

impl<'a> EtcdSnapshot<'a> {
    /// The revision bump grows with the time since `created_at`, faster than etcd can write, so the restored
    /// revision also exceeds that of any earlier restore.
    pub fn new(path: &'a Path, created_at: Timestamp) -> Self {
        Self {
            path,
            revision_bump: 1_000_000_000
                + 100_000 * Timestamp::now().duration_since(created_at).as_secs().max(0),
        }
    }
}

/// An applied change that its node's `CommitNode` task commits or rolls back.
pub(super) struct DeferredChange {
    pub(super) action: Converge,
    pub(super) next_record: PartRecord,
}

/// The inventory, connections and inputs that executing a plan requires.
#[derive(Clone, Copy)]
pub struct ExecutionContext<'a> {
    pub cluster: &'a Cluster,
    pub hosts: &'a Hosts,
    pub clients: &'a ClusterClients,
    pub lock: &'a ClusterLock,
    /// `None` in a run that uploads no artifacts.
    pub artifact_store: Option<&'a ArtifactStore>,
    /// The etcd snapshot to restore. `None` unless the run is a restore.
    pub snapshot: Option<EtcdSnapshot<'a>>,
}

/// Runs each [`Action`] of one plan, and holds the state that its tasks share.
pub struct Executor<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) hosts: &'a Hosts,
    pub(super) clients: &'a ClusterClients,
    pub(super) lock: &'a ClusterLock,
    pub(super) artifact_store: Option<&'a ArtifactStore>,
    pub(super) snapshot: Option<EtcdSnapshot<'a>>,
    pub(super) run_id: &'a str,
    pub(super) cancellation: &'a CancellationToken,
    /// Held from a redundancy check until the stop, so two tasks cannot both pass on the same count.
    pub(super) stop_mutex: tokio::sync::Mutex<()>,
    pub(super) uplink: Uplink,
    pub(super) relays: Relays,
    pub(super) downloads: transfer::Downloads,
    /// The (node, download source) pairs for which a download or image pull has failed in this run.
    pub(super) failed_sources: Mutex<BTreeSet<(NodeName, String)>>,
    /// The changes that each node's `CommitNode` task has yet to commit.
    pub(super) deferred_changes: Mutex<BTreeMap<NodeName, Vec<DeferredChange>>>,
    pub(super) outage_monitor: OutageMonitor,
    /// How much of its `timeout` each add-on's finished tasks have used.
    pub(super) addon_time_spent: Mutex<BTreeMap<AddonName, Duration>>,
}

/// Which records to write to a node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RecordScope {
    NodeOnly,
    /// Also the cluster record, which holds the cluster's keys.
    NodeAndCluster,
}

impl TaskRunner<Action> for Executor<'_> {
    async fn run_task(&self, task: &Task<Action>, log: TaskLog<'_>) -> Result<bool> {
        let dependency = needs_api(&task.action).then_some(Server::Api);
        self.fail_on_outage(dependency, self.dispatch_action(task, log)).await
    }

    fn on_task_end(&self, task: &Task<Action>) {
        self.outage_monitor.finish_task(task);
        self.relays.finish_task(&task.action);
    }
}

/// Whether an API outage should fail `action` early. Changes to parts detect outages themselves, because
/// their rollback must not be cancelled.
pub(super) fn needs_api(action: &Action) -> bool {
    match action {
        Action::Await(condition) => !matches!(condition, Condition::Healthy { .. }),
        other => matches!(
            other,
            Action::Register { .. }
                | Action::Apply(_)
                | Action::Install(_)
                | Action::RemoveAddon { .. }
                | Action::Drain(_)
                | Action::Uncordon { .. }
                | Action::RunRolloutGate { .. }
                | Action::MarkRemoved { .. }
                | Action::DeleteNode { .. }
                | Action::Check(_)
                | Action::Rotation(_)
        ),
    }
}

impl<'a> Executor<'a> {
    pub fn new(
        context: ExecutionContext<'a>,
        plan: &Plan,
        run_id: &'a str,
        cancellation: &'a CancellationToken,
    ) -> Self {
        let ExecutionContext { cluster, hosts, clients, lock, artifact_store, snapshot } = context;
        Self {
            cluster,
            hosts,
            clients,
            lock,
            artifact_store,
            snapshot,
            run_id,
            cancellation,
            stop_mutex: Default::default(),
            uplink: Default::default(),
            relays: Relays::new(plan),
            downloads: Default::default(),
            failed_sources: Default::default(),
            deferred_changes: Default::default(),
            outage_monitor: OutageMonitor::new(plan),
            addon_time_spent: Default::default(),
        }
    }

    /// Runs the action of `task`, and returns whether anything changed.
    pub(super) async fn dispatch_action(&self, task: &Task<Action>, log: TaskLog<'_>) -> Result<bool> {
        match &task.action {
            Action::InitCluster { registration } => {
                self.write_node_records(registration, RecordScope::NodeAndCluster, log).await?
            }
            Action::WriteNodeRecord { registration, with_keys } => {
                let scope = if *with_keys { RecordScope::NodeAndCluster } else { RecordScope::NodeOnly };
                self.write_node_records(registration, scope, log).await?
            }
            Action::StageArtifact { node, artifact, .. } => self.stage_artifact(node, artifact, log).await?,
            Action::Converge(action) => {
                log.log_output(&task.action.describe_changes().join("\n"));
                self.converge_part(action, log).await?;
            }
            Action::CommitNode { node, require_ready: requires_ready, freshness } => {
                return self.commit_node(node, *requires_ready, freshness, log).await.map(|()| false);
            }
            Action::Register { spec, evicts_pods, .. } => {
                return self.register_node(spec, *evicts_pods, log).await;
            }
            Action::Apply(action) => return self.apply_object_set(action, log).await,
            Action::Install(action) => return self.install_chart(action, log).await,
            Action::RemoveAddon { name, confirmed_deletions, planned_changes, timeout } => {
                self.remove_addon(name, confirmed_deletions, planned_changes, *timeout, log).await?
            }
            Action::Drain(drain) => self.drain_node(drain, log).await?,
            Action::Uncordon { node } => self.uncordon_node(node).await?,
            Action::RunRolloutGate { script } => return self.run_gate(script, log).await.map(|()| false),
            Action::Backup { masters, is_pinned } => {
                self.store_backup(
                    masters,
                    &[Operation::StoreBackup { is_pinned: *is_pinned, environment: Vec::new() }],
                    log,
                )
                .await?
            }
            Action::RunCommand { node, command, servers } => {
                self.run_pre_reboot_command(node, command, servers, log).await?
            }
            Action::Reboot { node, boot_id, units, servers } => {
                self.reboot_node(node, boot_id, units, servers, log).await?
            }
            Action::MarkRemoved { node, removed } => self.mark_removed(node, *removed).await?,
            Action::LeaveEtcd { node, address } => self.leave_etcd(node, *address, log).await?,
            Action::Wipe { node, servers, .. } => {
                let _guard = self.check_safe_to_stop(node, &servers.checks, None).await?;
                return WipeRunner { hosts: self.hosts, scope: WipeScope::Node }.run_task(task, log).await;
            }
            Action::Etcd(action) => return self.maintain_etcd(action, log).await,
            Action::DeleteNode { node } => self.delete_node(node).await?,
            Action::Restore { node, step } => {
                self.run_restore_step(&self.cluster.nodes[node], step, log).await?
            }
            Action::Adoption(step) => return self.run_adoption_step(step, log).await,
            Action::Rotation(step) => return self.run_rotation_step(*step, log).await,
            Action::Await(condition) => return self.wait_for_condition(condition, log).await.map(|()| false),
            Action::Check(check) => return self.run_smoke_test(check, log).await.map(|()| false),
        }
        Ok(true)
    }

    /// Runs `operations` on `node`, and logs their output.
    pub(super) async fn run_operations(
        &self,
        node: &NodeName,
        operations: &[Operation],
        description: &str,
        log: TaskLog<'_>,
    ) -> Result<()> {
        log.log_output(&self.hosts[node].apply(operations, Input::None, description).await?);
        Ok(())
    }

    /// Writes the records that mark a node as a member of this cluster.
    pub(super) async fn write_node_records(
        &self,
        registration: &NodeRegistration,
        scope: RecordScope,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let identity = &self.clients.identity;
        let mut operations =
            vec![Operation::Lock("identity".into()), Operation::RequireClusterId(identity.id.clone())];
        if self.snapshot.is_some() && self.cluster.nodes[&registration.name].is_master_or_etcd() {
            operations.push(Operation::MarkRestoringIfNoRecord);
        }
        // Write the cluster record first. Otherwise a crash could leave a node record that refers to a cluster
        // whose keys were never stored.
        if scope == RecordScope::NodeAndCluster {
            operations.push(Operation::WriteRecord {
                path: record::CLUSTER_PATH.into(),
                text: self.clients.record.clone(),
            });
        }
        let record = NodeRecord {
            cluster_id: identity.id.clone(),
            cluster: identity.name.clone(),
            registration: registration.clone(),
        };
        operations.push(Operation::WriteRecord {
            path: record::NODE_PATH.into(),
            text: Secret::new(record::encode(&record)?),
        });
        self.run_operations(&registration.name, &operations, "write the node's record", log).await
    }

    /// Runs the `operations` that store a backup on the first of `masters` where they succeed.
    pub(super) async fn store_backup(
        &self,
        masters: &[NodeName],
        operations: &[Operation],
        log: TaskLog<'_>,
    ) -> Result<()> {
        let mut result = Err(Error::new("no master can store a backup", "run `kprov check` to see why"));
        for master in masters {
            result = self.run_operations(master, operations, "take a backup", log).await;
            match &result {
                Ok(()) => break,
                Err(error) => log.log_output(&format!("{master}: {error}")),
            }
        }
        result
    }
}
