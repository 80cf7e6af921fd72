//! `deploy`, and `plan`, which runs the same steps but stops before the first change.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use super::{
    inspect,
    kubeconfig::KubeconfigUpdate,
    own_ca::import_own_ca,
    phases::{Phase, RunSpec, run_phases},
    preview::{find_rejected_addons, plan_with_extra_facts},
    run::{Approval, LockRequirement, Run},
    session::Session,
};
use crate::{
    artifact::ArtifactStore,
    inventory::Cluster,
    keyring::ClusterRecord,
    model::{NodeName, Result},
    observe::{ClusterClients, Observation, on_demand},
    plan::{self, DesiredState, DrainOptions, Plan, SavedPlan, SavedTask},
    preflight::PreflightReport,
    remote::Hosts,
    report::{Report, Status},
    state::Facts,
};

#[derive(Clone, Default)]
pub struct Options {
    /// The nodes that `--only` selects, or `None` for all nodes.
    pub only: Option<BTreeSet<NodeName>>,
    /// Replaces every certificate.
    pub renew_certificates: bool,
    pub drain_options: DrainOptions,
    /// The objects that hold data and that `--delete` allows to be deleted, as `kind/[namespace/]name`.
    pub confirmed_deletions: BTreeSet<String>,
    /// The id and, if known, the tasks of an approved plan. The run fails if its plan differs, and needs no
    /// other confirmation.
    pub approved_plan: Option<(String, Vec<SavedTask>)>,
    /// Leaves the artifact lock file unchanged. Set for dry runs.
    pub skip_lock_file_update: bool,
    /// Skips the tasks that need approval, and never prompts.
    pub unattended: bool,
}

/// The result of a command that changes nodes. Only `deploy` and `restore` set `kubeconfig`.
pub struct DeployOutcome {
    pub report: Report,
    /// The path of the saved admin kubeconfig. `None` unless the `access` row succeeded.
    pub kubeconfig: Option<PathBuf>,
}

impl From<Report> for DeployOutcome {
    fn from(report: Report) -> Self {
        Self { report, kubeconfig: None }
    }
}

impl DeployOutcome {
    pub(super) fn new((report, kubeconfig): (Report, Option<PathBuf>)) -> Self {
        let has_api =
            report.rows.iter().any(|row| row.key.role == "access" && row.status == Status::Successful);
        Self { report, kubeconfig: kubeconfig.filter(|_| has_api) }
    }
}

/// Converges the cluster to the inventory, and bootstraps the cluster if it does not exist.
pub async fn deploy(session: &Session, options: &Options) -> Result<DeployOutcome> {
    let plan_phase = async |run: &Run, Observation { mut facts, hosts, clients }| {
        inspect::run_preflight_probes(session, &mut facts, &hosts, inspect::ProbeScope::NewNodes).await;
        let preflight = run.run_preflight(&facts)?;

        run.set_phase("planning");
        let cluster = exclude_removed_nodes(session.cluster(), &facts);
        let (plan, artifact_store) = run
            .run_cancellable_with_progress(build_plan(
                session,
                &cluster,
                options,
                &mut facts,
                &preflight,
                &hosts,
                clients.as_ref(),
            ))
            .await?;
        if let Some((id, approved_tasks)) = &options.approved_plan {
            plan.to_saved_plan(&cluster, &facts, &BTreeMap::new()).require_approved(id, approved_tasks)?;
        }
        let plan = if options.unattended { plan.to_unattended(&cluster) } else { plan };
        let approval = if options.approved_plan.is_some() || options.unattended {
            Approval::Granted
        } else {
            Approval::Required
        };
        // A new cluster's keys exist only in memory until the plan's `InitCluster` task stores them.
        let generate_keys = || {
            ClusterClients::open(
                ClusterRecord::generate(&cluster, import_own_ca(&cluster)?)?,
                &cluster,
                &hosts,
            )
        };
        let clients = clients.map_or_else(generate_keys, Ok)?;
        Ok(Phase {
            approval,
            cluster: Cow::Owned(cluster),
            artifact_store: Some(artifact_store),
            updates_lock_file: !options.skip_lock_file_update,
            kubeconfig_update: Some(KubeconfigUpdate {
                revocations: facts.collect_revocations()?,
                records_to_merge: plan.adds_master().then(String::new),
            }),
            ..Phase::new(plan, session.cluster(), hosts, Some(clients))
        })
    };
    let command = if options.renew_certificates { "certs" } else { "deploy" };
    let rows = plan::list_deploy_rows(session.cluster());
    run_phases(session, RunSpec { command, rows, lock_requirement: LockRequirement::Majority }, plan_phase)
        .await
        .map(DeployOutcome::new)
}

/// Computes the plan that `deploy` would execute. Takes no lock and writes nothing to any node.
pub async fn preview_plan(session: &Session, options: &Options) -> Result<(Plan, SavedPlan)> {
    let Observation { mut facts, hosts, clients } = session.observe().await?;
    facts.require_no_unfinished_adoption()?;
    let preflight = PreflightReport::evaluate(session.cluster(), &facts);
    if let Some(error) = preflight.blocking_error.clone() {
        let node_errors: Vec<_> = preflight
            .failed_nodes
            .iter()
            .take(20)
            .map(|(name, node_error)| format!("{name}: {node_error}"))
            .collect();
        return Err(if error.detail.is_empty() { error.with_detail(node_errors.join("\n")) } else { error });
    }
    let cluster = &exclude_removed_nodes(session.cluster(), &facts);
    let (plan, _) =
        build_plan(session, cluster, options, &mut facts, &preflight, &hosts, clients.as_ref()).await?;
    let mut file_contents = on_demand::read_files_by_digest(&hosts, plan.locate_replaced_files(&facts)).await;
    let redactor = session.create_redactor();
    file_contents.values_mut().for_each(|text| *text = redactor.redact_message(text));
    let (rejected, addon_warnings) = find_rejected_addons(&plan, &facts, clients.as_ref()).await;
    let saved_plan = plan.to_saved_plan(cluster, &facts, &file_contents);
    Ok((
        plan,
        SavedPlan {
            warnings: [preflight.list_warnings(), saved_plan.warnings, addon_warnings].concat(),
            rejected,
            failed: preflight.failed_nodes,
            ..saved_plan
        },
    ))
}

/// Returns the cluster without the nodes that are both removed and unreachable, so that a deploy does not add
/// them back to the other nodes' configuration.
pub(super) fn exclude_removed_nodes(inventory_cluster: &Cluster, facts: &Facts) -> Cluster {
    let mut cluster = inventory_cluster.clone();
    cluster.nodes.retain(|name, _| !facts.is_node_removed(name) || facts.machine(name).is_some());
    cluster
}

/// Resolves the artifacts and add-ons, and plans the deploy. Adds the facts that planning needs to `facts`.
pub(super) async fn build_plan(
    session: &Session,
    cluster: &Cluster,
    options: &Options,
    facts: &mut Facts,
    preflight: &PreflightReport,
    hosts: &Hosts,
    clients: Option<&ClusterClients>,
) -> Result<(Plan, ArtifactStore)> {
    if clients.is_none() {
        import_own_ca(cluster)?;
    }
    let (artifact_store, addons) = session
        .resolve_artifacts_and_addons(
            preflight.list_architectures(),
            &facts.list_installed_artifacts(),
            &options.confirmed_deletions,
        )
        .await?;
    if let Some(clients) = clients.filter(|_| {
        facts
            .list_versions("kube-apiserver")
            .iter()
            .any(|running_version| running_version.minor < cluster.kubernetes.minor)
    }) {
        facts.deprecated_apis = on_demand::list_deprecated_apis(&clients.kube).await;
    }
    let Options { renew_certificates, drain_options, .. } = *options;
    let desired = DesiredState {
        only: options.only.as_ref(),
        addons: if renew_certificates { &[] } else { &addons },
        renew_certificates,
        ..session.build_desired_state(cluster, &artifact_store, drain_options)
    };
    Ok((
        plan_with_extra_facts(
            facts,
            session.build_fact_sources(hosts, clients, Some(&artifact_store)),
            |facts| plan::plan_deploy(&desired, facts, preflight),
        )
        .await?,
        artifact_store,
    ))
}
