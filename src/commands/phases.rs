//! The loop of every command that changes nodes: observe, plan, confirm and execute, under one lock and journal.

use std::{borrow::Cow, path::PathBuf};

use super::{
    kubeconfig::KubeconfigUpdate,
    run::{Approval, LockRequirement, Run},
    session::{Session, require_clients},
};
use crate::{
    artifact::ArtifactStore,
    execute::{ClusterLock, EtcdSnapshot, ExecutionContext, WipeRunner},
    inventory::Cluster,
    model::{Result, RowKey},
    observe::{ClusterClients, Observation},
    plan::Plan,
    remote::{Hosts, WipeScope},
    report::Report,
    state::Facts,
};

/// The only command that may run while kubeadm and kprov each run a part of the cluster.
pub(super) const ADOPT_COMMAND: &str = "adopt";

/// What a command declares before its run starts.
pub struct RunSpec<'a> {
    /// The command's name in the journal.
    pub command: &'a str,
    pub rows: Vec<RowKey>,
    pub lock_requirement: LockRequirement,
}

/// One plan, and what executing it requires.
pub struct Phase<'a> {
    pub plan: Plan,
    pub approval: Approval,
    /// What later phases disrupt, which the confirmation of this one covers.
    pub later_disruptions: Vec<String>,
    pub cluster: Cow<'a, Cluster>,
    pub hosts: Hosts,
    /// `None` for a plan that wipes the whole cluster, which needs neither the cluster's keys nor a majority of the lock.
    pub clients: Option<ClusterClients>,
    pub artifact_store: Option<ArtifactStore>,
    /// Whether to pin the artifacts in the lock file once the plan is confirmed.
    pub updates_lock_file: bool,
    pub snapshot: Option<EtcdSnapshot<'a>>,
    pub kubeconfig_update: Option<KubeconfigUpdate>,
    /// Whether to observe and plan again after every task of this phase has succeeded.
    pub has_next_phase: bool,
}

impl<'a> Phase<'a> {
    /// Returns a final phase that needs confirmation and no artifacts.
    pub fn new(plan: Plan, cluster: &'a Cluster, hosts: Hosts, clients: Option<ClusterClients>) -> Self {
        Self {
            plan,
            approval: Approval::Required,
            later_disruptions: Vec::new(),
            cluster: Cow::Borrowed(cluster),
            hosts,
            clients,
            artifact_store: None,
            updates_lock_file: false,
            snapshot: None,
            kubeconfig_update: None,
            has_next_phase: false,
        }
    }

    /// Confirms and executes the plan. Returns the path of the kubeconfig, if it saved one.
    async fn execute(&self, run: &Run<'_>, lock: &ClusterLock) -> Result<Option<PathBuf>> {
        let Self { plan, cluster, hosts, snapshot, .. } = self;
        run.confirm_plan(plan, self.approval, &self.later_disruptions).await?;
        let artifact_store = self.artifact_store.as_ref();
        if let Some(store) = artifact_store.filter(|_| self.updates_lock_file) {
            store.write_lock_file()?;
        }
        let Some(clients) = &self.clients else {
            return run
                .run_tasks(plan, &WipeRunner { hosts, scope: WipeScope::Cluster })
                .await
                .map(|()| None);
        };
        let context = ExecutionContext { cluster, hosts, clients, lock, artifact_store, snapshot: *snapshot };
        run.execute(plan, context).await?;
        match &self.kubeconfig_update {
            Some(update) => {
                run.run_cancellable_with_progress(update.apply(run, cluster, clients, hosts)).await
            }
            None => Ok(None),
        }
    }
}

/// Runs the phases that `plan_phase` returns, each from a fresh observation, until one fails or is the last.
/// Returns the report, and the path of the kubeconfig that the last phase saved.
pub async fn run_phases<'a>(
    session: &Session,
    spec: RunSpec<'_>,
    mut plan_phase: impl AsyncFnMut(&Run, Observation) -> Result<Phase<'a>>,
) -> Result<(Report, Option<PathBuf>)> {
    let work = async |run: &Run| {
        let lock = run.acquire_lock(spec.lock_requirement).await?;
        loop {
            let observation = run.observe_cluster(&lock).await?;
            if !spec.command.starts_with(ADOPT_COMMAND) {
                observation.facts.require_no_unfinished_adoption()?;
            }
            let phase = plan_phase(run, observation).await?;
            let kubeconfig = phase.execute(run, &lock).await?;
            if !phase.has_next_phase || run.has_failed() {
                return Ok(kubeconfig);
            }
        }
    };
    let (report, kubeconfig) = Run::run_with_journal(session, spec.command, spec.rows, work).await?;
    Ok((report, kubeconfig.flatten()))
}

/// Runs one phase on a deployed cluster, for a command whose `planner` needs only the observed facts.
pub(super) async fn run_single_phase(
    session: &Session,
    command: &str,
    rows: Vec<RowKey>,
    planner: impl Fn(&Facts) -> Result<Plan>,
) -> Result<Report> {
    let cluster = session.cluster();
    let plan_phase = async |_: &Run, Observation { facts, hosts, clients }| {
        let clients = require_clients(clients, cluster, &facts)?;
        Ok(Phase::new(planner(&facts)?, cluster, hosts, Some(clients)))
    };
    let spec = RunSpec { command, rows, lock_requirement: LockRequirement::Majority };
    Ok(run_phases(session, spec, plan_phase).await?.0)
}
