//! Completes a plan with what only the cluster can tell: dry runs, rendered charts, and the workloads to drain.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use petgraph::Incoming;

use crate::{
    artifact::{ArtifactStore, LocalFile},
    client::{helm::Renderer, kubernetes::KubeClient},
    k8s::rejection::ApplyEnvironment,
    model::{AddonName, Edge, Error, HELM, NodeName, Result, Version},
    observe::{ClusterClients, on_demand, preview},
    plan::{Action, Install, Plan},
    remote::Hosts,
    resource::{Server, chart::RenderedChart, live_addon::LiveAddon},
    state::Facts,
};

/// The connections through which the missing facts are read.
#[derive(Clone, Copy)]
pub(super) struct FactSources<'a> {
    pub hosts: &'a Hosts,
    pub clients: Option<&'a ClusterClients>,
    /// Provides helm for a cluster that has none yet.
    pub artifact_store: Option<&'a ArtifactStore>,
    pub kubernetes: Version,
}

/// Calls `planner`, adds the facts that its plan still needs to `facts`, and repeats until it needs none.
pub(super) async fn plan_with_extra_facts(
    facts: &mut Facts,
    sources: FactSources<'_>,
    planner: impl Fn(&Facts) -> Result<Plan>,
) -> Result<Plan> {
    loop {
        let plan = planner(facts)?;
        let Some(kube) = sources.clients.map(|clients| &clients.kube).filter(|_| facts.api.is_some()) else {
            return Ok(plan);
        };
        let actions = || plan.dag().node_weights().map(|task| &task.action);
        let updates = actions()
            .filter_map(Action::planned_changes)
            .flat_map(|changes| changes.diff.list_unverified_updates());
        let kinds: BTreeSet<_> =
            actions().filter_map(Action::object_set).flat_map(|set| &set.unscoped_kinds).collect();
        let installs = actions().filter_map(|action| match action {
            Action::Install(install) if install.set.is_none() => Some(&**install),
            _ => None,
        });
        let needs_workloads = plan.needs_workloads() && facts.workloads.is_none();
        let (dry_run_results, scopes, charts) = tokio::join!(
            preview::dry_run_updates(kube, updates),
            preview::read_scopes(kube, kinds),
            render_charts(kube, facts, sources, installs.collect()),
        );
        let (scopes, charts) = (scopes?, charts?);
        if dry_run_results.is_empty() && scopes.is_empty() && charts.is_empty() && !needs_workloads {
            return Ok(plan);
        }
        if needs_workloads {
            facts.workloads = Some(on_demand::list_workloads(kube).await?);
        }
        if let Some(api) = &mut facts.api {
            api.dry_run_results.extend(dry_run_results);
            api.scopes.extend(scopes);
            api.rendered_charts.extend(charts);
        }
    }
}

/// Renders the chart of each of `installs` on a serving master.
async fn render_charts(
    kube: &KubeClient,
    facts: &Facts,
    sources: FactSources<'_>,
    installs: Vec<&Install>,
) -> Result<Vec<(AddonName, Result<RenderedChart>)>> {
    let has_helm =
        |name: &NodeName| facts.machine(name).is_some_and(|machine| machine.parts.contains_key(HELM.name));
    let master = facts.list_serving_nodes(Server::Api).min_by_key(|name| !has_helm(name));
    let (Some(master), Some(api)) = (master.filter(|_| !installs.is_empty()), &facts.api) else {
        return Ok(Vec::new());
    };
    let local_helm = match sources.artifact_store.filter(|_| !has_helm(master)) {
        Some(artifact_store) => fetch_helm(facts, master, artifact_store).await?,
        None => None,
    };
    let (shell, not_installed) = (sources.hosts[master].shell(), LiveAddon::default());
    let renderer = Renderer {
        master: &*shell,
        kubernetes: sources.kubernetes,
        local_helm: local_helm.as_ref().map(|file| (file.path.as_path(), file.sha256)),
    };
    let renders = installs.into_iter().map(async |Install { chart, .. }| {
        let live = api.addons.get(&chart.release).unwrap_or(&not_installed);
        let rendered = preview::render_chart(kube, renderer, chart, live).await;
        (chart.release.clone(), rendered.map_err(|error| chart.create_redactor(live).redact_error(error)))
    });
    Ok(join_all(renders).await)
}

async fn fetch_helm(
    facts: &Facts,
    master: &NodeName,
    artifact_store: &ArtifactStore,
) -> Result<Option<LocalFile>> {
    let Some(arch) = facts.machine(master).and_then(|machine| machine.system.arch.parse().ok()) else {
        return Ok(None);
    };
    Ok(artifact_store.fetch(artifact_store.release().get(HELM.name, arch)?, &|_, _| {}).await?.pop())
}

/// Returns the add-ons that `plan` would refuse to apply, and warnings for those that cannot be checked yet.
pub(super) async fn find_rejected_addons(
    plan: &Plan,
    facts: &Facts,
    clients: Option<&ClusterClients>,
) -> (BTreeMap<AddonName, Error>, Vec<String>) {
    let (dag, kube) = (plan.dag(), clients.map(|clients| &clients.kube).filter(|_| facts.api.is_some()));
    let (mut errors, mut warnings) = (BTreeMap::new(), Vec::new());
    for task in dag.node_indices() {
        let action = &dag[task].action;
        let (Some(addon), Some(planned_changes)) = (action.addon_options(), action.planned_changes()) else {
            continue;
        };
        // An add-on requires those in its `after`, and the restarts of a rollout.
        let has_pending_dependencies =
            dag.edges_directed(task, Incoming).any(|edge| *edge.weight() == Edge::Requires);
        let environment = ApplyEnvironment { has_pending_dependencies, ..addon.environment.clone() };
        let error = match (action, action.object_set()) {
            (_, Some(set)) => {
                preview::validate_diff(kube, set, &planned_changes.diff, &environment).await.err()
            }
            (Action::Install(install), None) => match install.set.clone().and_then(Result::err) {
                Some(error) if has_pending_dependencies => {
                    warnings.push(format!(
                        "the objects of {} are unknown until its dependencies are installed: {error}",
                        addon.name
                    ));
                    None
                }
                error => error,
            },
            _ => None,
        };
        let redact = |error| match (action, facts.api.as_ref().and_then(|api| api.addons.get(&addon.name))) {
            (Action::Install(install), live) => {
                install.chart.create_redactor(live.unwrap_or(&LiveAddon::default())).redact_error(error)
            }
            _ => error,
        };
        errors.extend(error.map(|error| (addon.name.clone(), redact(error))));
    }
    (errors, warnings)
}
