//! Reads and merges the masters' records of issued kubeconfigs. Needs no cluster lock, so that a kubeconfig can
//! be issued during a deploy, or with most masters down.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;

use crate::{
    model::{NodeName, Result},
    observe::ClusterClients,
    pki::PublicKeys,
    remote::{NodeApi, Operation},
    resource::kubeconfig_record::{KUBECONFIG_RECORDS_PATH, KubeconfigRecord},
    ssh::Input,
};

/// Masters that have joined the cluster, with their connections.
pub(super) type Masters = [(NodeName, Arc<dyn NodeApi>)];

async fn read_file(master: &dyn NodeApi) -> Result<String> {
    master.read_file(KUBECONFIG_RECORDS_PATH).await.map(Option::unwrap_or_default)
}

/// Returns the unexpired records that any of `masters` has, oldest first. Omits those of a retired CA.
pub(super) async fn read_records(masters: &Masters, keys: &PublicKeys) -> Result<BTreeSet<KubeconfigRecord>> {
    let texts = try_join_all(masters.iter().map(|(_, master)| read_file(&**master))).await?;
    let records = texts.iter().flat_map(|text| text.lines()).filter_map(KubeconfigRecord::parse);
    let is_trusted =
        |record: &KubeconfigRecord| keys.list_trusted_cluster_cas().any(|ca| record.is_issued_by(ca));
    Ok(records.filter(|record| record.expires_at > Timestamp::now()).filter(is_trusted).collect())
}

/// Gives each of `masters` the records of all of them and the lines of `added_text`, and deletes expired
/// records. Succeeds if at least one master has stored the result.
pub(super) async fn merge_records(
    clients: &ClusterClients,
    masters: &Masters,
    added_text: &str,
) -> Result<()> {
    let texts = join_all(masters.iter().map(|(_, master)| read_file(&**master))).await;
    let all_lines: BTreeSet<_> =
        texts.iter().flatten().flat_map(|text| text.lines()).chain(added_text.lines()).collect();
    let now = Timestamp::now();
    let (expired_lines, live_lines): (BTreeSet<_>, BTreeSet<_>) = all_lines
        .into_iter()
        .partition(|line| KubeconfigRecord::parse(line).is_some_and(|record| record.expires_at <= now));
    let updates = masters.iter().zip(&texts).map(async |((_, master), text)| {
        let stored_lines: BTreeSet<_> = text.as_ref().map_err(Clone::clone)?.lines().collect();
        let added: Vec<_> = live_lines.difference(&stored_lines).map(ToString::to_string).collect();
        if added.is_empty() {
            return Ok(());
        }
        let deleted = expired_lines.intersection(&stored_lines).map(ToString::to_string).collect();
        let operations = [
            Operation::Lock("identity".into()),
            Operation::RequireClusterId(clients.identity.id.clone()),
            Operation::UpdateLines { path: KUBECONFIG_RECORDS_PATH.into(), added, deleted },
        ];
        master.apply(&operations, Input::None, "record the kubeconfig").await.map(drop)
    });
    join_all(updates).await.into_iter().reduce(Result::or).unwrap_or(Ok(()))
}
