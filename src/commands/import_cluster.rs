//! `import cluster`: writes the inventory of a running kubeadm cluster, and changes nothing on it.

use std::{collections::BTreeMap, path::Path};

use super::session::{Session, require_clients};
use crate::{
    import::{
        InventoryDraft,
        cluster::{self, ImportedCluster},
    },
    inventory::Cluster,
    keyring::ClusterRecord,
    model::{Error, ErrorKind, Result, Secret},
    observe::{self, Observation, installation},
    plan,
    state::Installations,
    store,
};

/// Reads the cluster through the session's nodes. Returns its inventory, after writing the files that it refers
/// to into a directory beside `output_path`, and whether `adopt` would refuse the cluster.
pub async fn import_cluster(session: &Session, output_path: &Path) -> Result<(InventoryDraft, bool)> {
    let Observation { facts, hosts, clients } = session.observe().await?;
    plan::require_all_reachable(&facts)?;
    if clients.is_some() {
        let fix = "use the inventory that it was deployed or adopted with";
        return Err(Error::new("kprov already manages this cluster", fix).with_kind(ErrorKind::Conflict));
    }
    cluster::check_distribution(&facts)?;
    let installations = installation::read_installations(&hosts).await?;
    // The inventory need only reach the machines, so its roles may be wrong.
    let mut live_cluster = session.cluster().clone();
    live_cluster
        .nodes
        .values_mut()
        .for_each(|node| node.roles = cluster::detect_roles(&installations[&node.name]));
    let observation = observe_with_imported_keys(session, &live_cluster, &installations).await?;
    let imported = derive_settings(&live_cluster, &observation, &installations).await?;

    let directory = output_path.with_extension("files");
    let directory_name = directory.file_name().unwrap_or_default().to_string_lossy();
    let (draft, files) = cluster::build_draft(&session.inventory.document, &imported, &directory_name)?;
    for (name, file) in files {
        store::write_private(&directory.join(name), &file.bytes)?;
    }
    Ok((draft, !imported.findings.blockers.is_empty()))
}

/// Observes a cluster that has no record yet, with a new one that holds the keys in `installations`.
pub(super) async fn observe_with_imported_keys(
    session: &Session,
    cluster: &Cluster,
    installations: &Installations,
) -> Result<Observation> {
    let record = ClusterRecord::import(cluster, &cluster::collect_keys(installations)?)?;
    observe_all_nodes(session, cluster, record).await
}

/// Observes `cluster` with `record` in place of the stored cluster record. Fails if a node is unreachable.
pub(super) async fn observe_all_nodes(
    session: &Session,
    cluster: &Cluster,
    record: Secret,
) -> Result<Observation> {
    let observation =
        observe::observe_with_record(cluster, &session.hosts, &BTreeMap::new(), Some(record)).await?;
    plan::require_all_reachable(&observation.facts).map(|()| observation)
}

pub(super) async fn derive_settings(
    cluster: &Cluster,
    observation: &Observation,
    installations: &Installations,
) -> Result<ImportedCluster> {
    let Observation { facts, clients, .. } = observation;
    if facts.api.is_none() {
        let error = Error::new(
            "the cluster cannot be read, because no API server responds",
            "repair the cluster with its own tool",
        );
        return Err(error
            .with_kind(ErrorKind::ApiUnavailable)
            .with_detail(plan::list_health_problems(cluster, facts).join("\n")));
    }
    let objects =
        installation::read_installed_objects(&require_clients(clients.as_ref(), cluster, facts)?.kube)
            .await?;
    cluster::import_cluster(cluster, facts, installations, &objects)
}
