//! `kubeconfig`, and the kubeconfig that a deploy saves. Each is recorded on the masters before it is returned.

use std::{collections::BTreeSet, path::PathBuf};

use jiff::Timestamp;

use super::{
    kubeconfig_records::{Masters, merge_records},
    kubectl::no_master_error,
    run::Run,
    session::{ControlPlaneConnection, Session},
};
use crate::{
    inventory::{Cluster, Lifetime},
    keyring::generate_random_id,
    model::{Endpoint, Error, ErrorKind, NodeName, Result, Role, Secret},
    observe::ClusterClients,
    pki::{
        ADMIN_GROUP, Ca, CertSpec, KeyFile, RESERVED_PREFIX, RevocationList, RevocationTarget,
        SUPERUSER_GROUP, format_kubeconfig_group,
        kubeconfig::{self, ParsedKubeconfig},
    },
    remote::Hosts,
    resource::{kubeconfig_record::KubeconfigRecord, record},
    store,
};

pub const DEFAULT_USER: &str = "kubernetes-admin";
pub const DEFAULT_LIFETIME: Lifetime = Lifetime::days(365);

const MAX_NAME_BYTES: usize = 64;
const MAX_GROUP_COUNT: usize = 32;

/// The holder and the lifetime of a new kubeconfig.
pub struct KubeconfigRequest {
    pub user: String,
    /// Empty for an administrator.
    pub groups: BTreeSet<String>,
    pub lifetime: Lifetime,
}

impl KubeconfigRequest {
    fn validate(&self) -> Result<()> {
        validate_name("user", &self.user)?;
        if self.groups.contains(SUPERUSER_GROUP) {
            let reason = format!("a kubeconfig in the group `{SUPERUSER_GROUP}` could never be revoked");
            return Err(Error::new(reason, "omit `--group` to get an administrator's kubeconfig")
                .with_kind(ErrorKind::InvalidInput));
        }
        if self.groups.len() > MAX_GROUP_COUNT {
            let reason = format!("{} groups exceed the limit of {MAX_GROUP_COUNT}", self.groups.len());
            return Err(Error::new(reason, "pass fewer groups").with_kind(ErrorKind::InvalidInput));
        }
        self.groups.iter().try_for_each(|group| validate_name("group", group))
    }
}

/// Fails unless `name` is valid for a `kind`, which is "user" or "group".
pub(super) fn validate_name(kind: &str, name: &str) -> Result<()> {
    let is_reserved = name.starts_with("system:") || name.starts_with(RESERVED_PREFIX);
    if name.is_empty() || name.len() > MAX_NAME_BYTES || is_reserved || name.contains(char::is_control) {
        let fix = format!(
            "use up to {MAX_NAME_BYTES} characters on one line, not starting with `system:` or `{RESERVED_PREFIX}`"
        );
        return Err(Error::new(format!("{name:?} is not a valid {kind} name"), fix)
            .with_kind(ErrorKind::InvalidInput));
    }
    Ok(())
}

/// The API's URL in a kubeconfig. It names `master` only if the inventory defines no API endpoint.
fn format_server_url(cluster: &Cluster, master: &NodeName) -> String {
    let endpoint = cluster.api.kubeconfig_endpoint.clone().or(cluster.external_endpoint());
    format!(
        "https://{}",
        endpoint.unwrap_or(Endpoint::new(cluster.nodes[master].address, Endpoint::API_PORT))
    )
}

/// Issues a kubeconfig for the first of `masters`, and records it on all of them.
async fn issue_kubeconfig(
    cluster: &Cluster,
    clients: &ClusterClients,
    masters: &Masters,
    revocations: &RevocationList,
    request: KubeconfigRequest,
) -> Result<Secret> {
    let KubeconfigRequest { user, mut groups, lifetime } = request;
    let (master, _) = masters.first().ok_or_else(no_master_error)?;
    let (id, now) = (generate_random_id()?, Timestamp::now());
    if groups.is_empty() {
        groups.insert(ADMIN_GROUP.into());
    }
    groups.insert(format_kubeconfig_group(&id));
    groups.extend(revocations.list_exemption_groups(&RevocationTarget::User(user.clone())));
    let spec = CertSpec::for_client(Ca::Cluster, &user, groups.clone(), lifetime.0);
    let text = clients.keyring.issue_kubeconfig(
        cluster.name.as_str(),
        &format_server_url(cluster, master),
        &spec,
    )?;
    let ca_key_id = hex::encode(&clients.keyring.to_public_keys()?.ca_certificates[&Ca::Cluster].key_id);
    let entry =
        KubeconfigRecord { issued_at: now, id, user, groups, expires_at: now + lifetime.0, ca_key_id };
    merge_records(clients, masters, &record::encode(&entry)?).await?;
    Ok(text)
}

/// Validates `request` and issues its kubeconfig. Works while the API is down.
pub async fn create_kubeconfig(session: &Session, request: KubeconfigRequest) -> Result<Secret> {
    request.validate()?;
    let ControlPlaneConnection { clients, masters, facts } = session.connect_control_plane().await?;
    issue_kubeconfig(session.cluster(), &clients, &masters, &facts.collect_revocations()?, request).await
}

/// What a deploy or a restore needs to save the operator's kubeconfig.
pub struct KubeconfigUpdate {
    pub revocations: RevocationList,
    /// Set if a master may lack records. Holds those of a restored backup, if any.
    pub records_to_merge: Option<String>,
}

impl KubeconfigUpdate {
    /// Returns the path of an administrator's kubeconfig in kprov's state directory, and issues one unless the
    /// saved one is valid. Returns `None` if that was revoked, or if no API server is ready.
    pub(super) async fn apply(
        &self,
        run: &Run<'_>,
        cluster: &Cluster,
        clients: &ClusterClients,
        hosts: &Hosts,
    ) -> Result<Option<PathBuf>> {
        let list_ready_masters = async || -> Vec<_> {
            let names = clients.kube.list_ready_masters().await;
            names.into_iter().map(|name| (name.clone(), hosts[name].clone())).collect()
        };
        if let Some(records) = &self.records_to_merge
            && let masters @ [_, ..] = &list_ready_masters().await[..]
        {
            merge_records(clients, masters, records).await?;
        }
        let path = store::get_state_dir()?.join("clusters").join(cluster.name.as_str()).join("kubeconfig");
        let keys = clients.keyring.to_public_keys()?;
        let saved = fs_err::read_to_string(&path).ok().and_then(|text| kubeconfig::parse(&text));
        if let Some(ParsedKubeconfig { server, certificate, ca_digest }) = saved {
            if self.revocations.denies(&certificate.user, &certificate.groups) {
                run.warn(format!(
                    "{} was revoked; delete it to get a new one from the next deploy",
                    path.display()
                ));
                return Ok(None);
            }
            let mut masters =
                cluster.nodes_with_role(Role::Master).filter(|node| hosts.contains_key(&node.name));
            let spec = CertSpec::for_client(
                Ca::Cluster,
                DEFAULT_USER,
                certificate.groups.clone(),
                DEFAULT_LIFETIME.0,
            );
            if masters.any(|node| format_server_url(cluster, &node.name) == server)
                && keys.digests.get(&KeyFile::ServerTrustBundle) == Some(&ca_digest)
                && certificate.groups.iter().any(|group| group.starts_with(RESERVED_PREFIX))
                && spec.find_reissue_reason(&certificate, &keys, Timestamp::now()).is_none()
            {
                return Ok(Some(path));
            }
        }
        let masters = list_ready_masters().await;
        if masters.is_empty() {
            return Ok(None);
        }
        let request = KubeconfigRequest {
            user: DEFAULT_USER.into(),
            groups: BTreeSet::new(),
            lifetime: DEFAULT_LIFETIME,
        };
        let text = issue_kubeconfig(cluster, clients, &masters, &self.revocations, request).await?;
        store::write_private(&path, text.expose())?;
        Ok(Some(path))
    }
}
