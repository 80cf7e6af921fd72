//! Loads the CA that `pki.ca` names. Its key is read only when a cluster is about to get it.

use crate::{
    inventory::Cluster,
    keyring::{NewCa, Signer},
    model::Result,
    pki::{Ca, CaChain, PublicKeys, RotationScope, create_ca_error},
    store::inventory::read_secret,
};

/// Returns `None` if the inventory has no `pki.ca`.
pub(super) fn import_own_ca(cluster: &Cluster) -> Result<Option<Signer>> {
    let chain_and_files = CaChain::from_cluster(cluster)?.zip(cluster.pki.ca.as_ref());
    chain_and_files.map(|(chain, ca)| Signer::import_ca(chain, &read_secret(&ca.key)?)).transpose()
}

/// Chooses the cluster CA that a rotation of `scope` changes to.
pub(super) fn choose_new_ca(cluster: &Cluster, keys: &PublicKeys, scope: RotationScope) -> Result<NewCa> {
    if !scope.includes(Ca::Cluster) {
        return Ok(NewCa::Unchanged);
    }
    let is_current =
        |chain: CaChain| keys.list_trusted_cluster_cas().any(|ca| ca.key_id == chain.info.key_id);
    match (CaChain::from_cluster(cluster)?.is_some_and(is_current), scope) {
        (true, RotationScope::All) => Ok(NewCa::Unchanged),
        (true, _) => Err(create_ca_error(
            "certificate",
            "has the key of the cluster's current CA",
            "give a CA with a new key, or delete `pki.ca` to get a generated one",
        )),
        (false, _) => Ok(import_own_ca(cluster)?.map_or(NewCa::Generated, NewCa::Imported)),
    }
}
