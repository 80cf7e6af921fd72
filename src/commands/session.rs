//! [`Session`], an inventory with its secrets and connections, and the planning helpers that commands share.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio_util::sync::CancellationToken;

use super::{kustomize::build_kustomizations, preview::FactSources};
use crate::{
    artifact::{self, ArtifactRequest, ArtifactStore},
    inventory::{Cluster, Inventory, Node, SecretRef},
    model::{Arch, Artifact, Error, ErrorKind, NodeName, Redactor, Result, Role, Secret},
    observe::{self, ClusterClients, Observation},
    plan::{DesiredState, DrainOptions},
    preflight,
    remote::{Hosts, NodeApi, SshNode},
    report::JournalEntry,
    resource::{Server, addon::Addon},
    role::AddonDefinitions,
    ssh::Connector,
    ssh::SecretPrompter,
    state::Facts,
    store,
};

/// The caller of a command, either the terminal or the agent. It answers prompts and receives the run's
/// events.
pub trait Operator: SecretPrompter {
    /// Asks the user to confirm `items`, and blocks until the answer. Returns `None` if non-interactive.
    fn confirm(&self, question: &str, items: &[String]) -> Option<bool>;
    /// Receives each journal entry as it is written.
    fn on_event(&self, entry: &JournalEntry);
    /// The hint to show when confirmation is required but `confirm` returned `None`.
    fn confirmation_hint(&self) -> &'static str {
        "review the listed changes, then run the command again with `--yes`"
    }
}

/// A loaded inventory with its secrets and a lazily connected client for each node.
pub struct Session {
    pub inventory: Inventory,
    /// Cancelling this token stops the session's run gracefully.
    pub cancel_token: CancellationToken,
    pub(super) operator: Arc<dyn Operator>,
    pub(super) secrets: BTreeMap<SecretRef, Secret>,
    pub(super) hosts: Hosts,
    pub(super) lock_file: PathBuf,
}

impl Session {
    /// Creates a session that uses SSH, without connecting yet. `path` is the inventory's path, which
    /// determines the lock file's.
    pub fn new(inventory: Inventory, path: &Path, operator: Arc<dyn Operator>) -> Result<Self> {
        let secrets = store::inventory::read_secrets(&inventory.cluster)?;
        let connector = Connector::new(secrets.clone(), operator.clone());
        Self::with_transport(inventory, path, operator, secrets, |node| {
            Arc::new(SshNode(connector.create_host(node)))
        })
    }

    /// Creates a session with a custom transport: `create_node` returns the client for each node.
    pub fn with_transport(
        inventory: Inventory,
        path: &Path,
        operator: Arc<dyn Operator>,
        secrets: BTreeMap<SecretRef, Secret>,
        create_node: impl Fn(&Node) -> Arc<dyn NodeApi>,
    ) -> Result<Self> {
        let hosts =
            inventory.cluster.nodes.values().map(|node| (node.name.clone(), create_node(node))).collect();
        Ok(Self {
            inventory,
            cancel_token: CancellationToken::new(),
            operator,
            secrets,
            hosts,
            lock_file: path.with_extension("lock"),
        })
    }

    pub fn cluster(&self) -> &Cluster {
        &self.inventory.cluster
    }

    pub(super) async fn observe(&self) -> Result<Observation> {
        observe::observe_cluster(self.cluster(), &self.hosts, &BTreeMap::new()).await
    }

    pub(super) fn build_artifact_request<'a>(
        &'a self,
        cluster: &'a Cluster,
        architectures: BTreeSet<Arch>,
        installed: &'a [Artifact],
        cache_directory: &'a Path,
    ) -> ArtifactRequest<'a> {
        ArtifactRequest {
            cluster,
            arches: architectures,
            installed,
            secrets: &self.secrets,
            cache_dir: cache_directory,
            lock_file: &self.lock_file,
        }
    }

    /// Resolves the artifacts and loads the add-ons. The add-ons load first, because their manifests may
    /// reference more images.
    pub(super) async fn resolve_artifacts_and_addons(
        &self,
        architectures: BTreeSet<Arch>,
        installed: &[Artifact],
        confirmed_deletions: &BTreeSet<String>,
    ) -> Result<(ArtifactStore, Vec<Addon>)> {
        let (cache_directory, addon_definitions) =
            (store::get_cache_dir()?, AddonDefinitions::from_cluster(self.cluster())?);
        let documents = artifact::fetch_documents(
            &self.build_artifact_request(self.cluster(), BTreeSet::new(), &[], &cache_directory),
            &addon_definitions.list_remotes(),
        )
        .await?;
        let request =
            self.build_artifact_request(self.cluster(), architectures.clone(), installed, &cache_directory);
        let mut manifests = build_kustomizations(request, &documents).await?;
        manifests.extend(documents.clone());
        let addons = addon_definitions.load(&manifests, &self.secrets, confirmed_deletions)?;
        let images = addon_definitions.list_images(&addons)?;
        let mut cluster = Cow::Borrowed(self.cluster());
        for image in artifact::select_images_to_fetch(&cluster.artifacts, &images)? {
            cluster.to_mut().artifacts.images.push(image);
        }
        let mut artifact_store = ArtifactStore::resolve(self.build_artifact_request(
            &cluster,
            architectures,
            installed,
            &cache_directory,
        ))
        .await?;
        artifact_store.documents = Some(documents);
        Ok((artifact_store, addons))
    }

    pub(super) fn build_fact_sources<'a>(
        &self,
        hosts: &'a Hosts,
        clients: Option<&'a ClusterClients>,
        artifact_store: Option<&'a ArtifactStore>,
    ) -> FactSources<'a> {
        FactSources { hosts, clients, artifact_store, kubernetes: self.cluster().kubernetes }
    }

    /// Returns the desired state for all nodes, without add-ons or certificate renewal.
    pub(super) fn build_desired_state<'a>(
        &'a self,
        cluster: &'a Cluster,
        artifact_store: &'a ArtifactStore,
        drain_options: DrainOptions,
    ) -> DesiredState<'a> {
        DesiredState {
            cluster,
            release: artifact_store.release(),
            secrets: &self.secrets,
            only: None,
            addons: &[],
            renew_certificates: false,
            drain_options,
        }
    }

    /// Observes only the masters and the nodes with `role`, except those in maintenance. Also returns the
    /// cluster restricted to these nodes.
    pub(super) async fn observe_role(&self, role: Role) -> Result<(Observation, Cluster)> {
        let mut cluster = self.cluster().clone();
        cluster
            .nodes
            .retain(|_, node| (node.has_role(Role::Master) || node.has_role(role)) && !node.maintenance);
        let observation = observe::observe_cluster(&cluster, &self.hosts, &BTreeMap::new()).await?;
        preflight::check_membership(&cluster, &observation.facts)?;
        Ok((observation, cluster))
    }

    /// Observes only the masters and connects to the control plane. Fails if the cluster is not deployed.
    pub(super) async fn connect_control_plane(&self) -> Result<ControlPlaneConnection> {
        let (Observation { facts, hosts, clients }, cluster) = self.observe_role(Role::Master).await?;
        let clients = require_clients(clients, &cluster, &facts)?;
        let mut masters: Vec<_> =
            hosts.into_iter().filter(|(name, _)| facts.require_joined_machine(name).is_ok()).collect();
        masters.sort_by_key(|(name, _)| !facts.service_health(name, Server::Api.unit()).is_serving());
        Ok(ControlPlaneConnection { clients, masters, facts })
    }

    /// Returns a redactor for the inventory's secrets, for remote output that is about to reach a journal, an
    /// archive or the terminal.
    pub(super) fn create_redactor(&self) -> Redactor {
        let cluster = self.cluster();
        let registry_credentials = cluster.registries.values().filter_map(|registry| {
            let password = self.secrets.get(registry.password.as_ref()?)?;
            Some(BASE64_STANDARD.encode(format!("{}:{}", registry.username.as_ref()?, password.expose())))
        });
        let proxies = [&cluster.proxy.http, &cluster.proxy.https].into_iter().flatten();
        let proxy_passwords =
            proxies.filter_map(|proxy| Some(url::Url::parse(proxy).ok()?.password()?.to_owned()));
        let secrets = self.secrets.values().map(|secret| secret.expose().to_owned());
        let mut redactor = Redactor::default();
        secrets
            .chain(registry_credentials)
            .chain(proxy_passwords)
            .for_each(|secret| redactor.add_secret(&secret));
        redactor
    }

    /// Asks the operator to confirm `items`. Fails if the operator declines or is non-interactive.
    pub(super) async fn confirm(&self, question: String, items: Vec<String>) -> Result<()> {
        let (operator, detail) = (self.operator.clone(), items.join("\n"));
        let non_interactive_error = Error::new(
            format!("{question}, and there is no terminal for the confirmation"),
            operator.confirmation_hint(),
        )
        .with_kind(ErrorKind::ConfirmationRequired);
        match tokio::task::spawn_blocking(move || operator.confirm(&question, &items)).await.ok().flatten() {
            Some(true) => Ok(()),
            Some(false) => Err(Error::new(
                "you declined, so nothing was changed",
                "run the command again and answer `y`, or pass `--yes`",
            )
            .with_kind(ErrorKind::Declined)),
            None => Err(non_interactive_error.with_detail(detail)),
        }
    }
}

/// The clients and masters of a deployed cluster, for commands that need no other node.
pub(super) struct ControlPlaneConnection {
    pub(super) clients: ClusterClients,
    /// The reachable masters, sorted so that masters with a ready API server come first.
    pub(super) masters: Vec<(NodeName, Arc<dyn NodeApi>)>,
    pub(super) facts: Facts,
}

/// Unwraps `clients`. If it is `None`, the error names an unreachable master, or says that the cluster is not
/// deployed.
pub(super) fn require_clients<T>(clients: Option<T>, cluster: &Cluster, facts: &Facts) -> Result<T> {
    let find_unreachable_master = || {
        cluster
            .nodes_with_role(Role::Master)
            .find(|node| facts.machine(&node.name).is_none())
            .and_then(|node| facts.require_joined_machine(&node.name).err())
    };
    let not_deployed_error = || {
        Error::new(format!("the cluster {} has not been deployed", cluster.name), "run `kprov deploy` first")
    };
    clients.ok_or_else(|| find_unreachable_master().unwrap_or_else(not_deployed_error))
}

/// Validates the roles and add-ons offline, without contacting a node or downloading anything.
pub fn validate_offline(cluster: &Cluster) -> Result<()> {
    crate::role::build_probe_specs(cluster)?;
    crate::pki::CaChain::from_cluster(cluster)?;
    AddonDefinitions::from_cluster(cluster)?
        .load(&BTreeMap::new(), &BTreeMap::new(), &BTreeSet::new())
        .map(drop)
}
