//! Decodes the records that probes return, and finds an intact cluster record among them.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{
    inventory::{Cluster, NodePath},
    keyring::{ClusterRecord, Keyring},
    model::{Digest, ErrorKind, NodeName, Result, Role, Secret},
    pki::KeyFile,
    remote::Hosts,
    resource::{
        adoption::ADOPTION_PATH,
        record::{self, ClusterIdentity, PartRecord},
    },
    state::{Facts, Machine},
};

/// Moves the records out of `machine.file_contents`, and returns the cluster record if it is intact. A
/// damaged record counts as missing; one of a newer format is an error.
pub(super) fn decode_records(machine: &mut Machine) -> Result<Option<Secret>> {
    let mut cluster_record = None;
    let records: Vec<_> = machine
        .file_contents
        .extract_if(.., |path, _| path.starts_with(&format!("{}/", record::STATE_DIRECTORY)))
        .collect();
    for (path, text) in records {
        let get_part_name = |prefix| path.strip_prefix(prefix)?.strip_suffix(".json");
        let decoded = if path == record::NODE_PATH {
            record::decode(&path, &text).map(|record| machine.record = Some(record))
        } else if path == ADOPTION_PATH {
            record::decode(&path, &text).map(|record| machine.adoption = Some(record))
        } else if path == record::CLUSTER_PATH {
            let text = Secret::new(text);
            ClusterRecord::decode(&path, &text).map(|record| {
                (machine.identity, machine.record_generation) =
                    (Some(record.identity), record.keys.generation);
                cluster_record = Some(text);
            })
        } else if let Some(part) = get_part_name(record::PARTS_PREFIX) {
            decode_part_record(&path, &text).map(|record| _ = machine.parts.insert(part.into(), record))
        } else if let Some(pending_record) =
            get_part_name(record::PENDING_PREFIX).and_then(|part| machine.pending_parts.get_mut(part))
        {
            decode_part_record(&path, &text).map(|record| *pending_record = Some(record))
        } else {
            Ok(())
        };
        match decoded {
            Err(error) if error.kind == ErrorKind::DamagedRecord => _ = machine.damaged_records.insert(path),
            other => other?,
        }
    }
    Ok(cluster_record)
}

fn decode_part_record(path: &str, text: &str) -> Result<PartRecord> {
    let record: PartRecord = record::decode(path, text)?;
    // Deploy deletes recorded paths that the part no longer declares, so each must be a valid `NodePath`.
    if record.paths().any(|path| path.parse::<NodePath>().is_err()) {
        return Err(record::create_damaged_error(path));
    }
    Ok(record)
}

/// Selects, among the records of the highest generation, the one that matches the most key files on the machines;
/// ties go to the most common copy. Marks any other copy of that generation and cluster as damaged.
pub(super) fn choose_cluster_record(
    facts: &mut Facts,
    mut cluster_records: BTreeMap<NodeName, Secret>,
) -> Option<Secret> {
    let generation = facts.reachable_machines().map(|(_, machine)| machine.record_generation).max()?;
    cluster_records
        .retain(|name, _| facts.machine(name).is_some_and(|machine| machine.record_generation == generation));
    let first = cluster_records.values().next()?;
    if cluster_records.values().all(|copy| copy.expose() == first.expose()) {
        return Some(first.clone());
    }
    let count_matching_files = |copy: &Secret| {
        let keys = ClusterRecord::decode(record::CLUSTER_PATH, copy)
            .and_then(|record| record.keys.to_public_keys())
            .unwrap_or_default();
        let is_match = |machine: &Machine, file: &KeyFile, digest: &Digest| {
            machine.files.get(&file.path()).is_some_and(|file_state| file_state.digest == Some(*digest))
        };
        let matches = facts.reachable_machines().flat_map(|(_, machine)| {
            keys.digests.iter().filter(move |(file, digest)| is_match(machine, file, digest))
        });
        matches.count()
    };
    let count_copies =
        |copy: &Secret| cluster_records.values().filter(|other| other.expose() == copy.expose()).count();
    let (source_node, selected_record) = cluster_records
        .iter()
        .min_by_key(|(_, copy)| Reverse((count_matching_files(copy), count_copies(copy))))?;
    let id = facts.machine(source_node)?.identity.as_ref()?.id.clone();
    for (name, _) in cluster_records.iter().filter(|(_, copy)| copy.expose() != selected_record.expose()) {
        if let Some(Ok(machine)) = facts.machines.get_mut(name)
            && machine.identity.take_if(|identity| identity.id == id).is_some()
        {
            machine.damaged_records.insert(record::CLUSTER_PATH.into());
        }
    }
    Some(selected_record.clone())
}

/// Rebuilds the cluster record from a master's key files, if they match the digests in its part records.
pub(super) async fn rebuild_cluster_record(
    cluster: &Cluster,
    facts: &mut Facts,
    hosts: &Hosts,
) -> Result<Option<Secret>> {
    for node in cluster.nodes_with_role(Role::Master) {
        let Some(machine) = facts.machine(&node.name) else { continue };
        let Some(node_record) = machine.record.as_ref().filter(|record| record.cluster == cluster.name)
        else {
            continue;
        };
        let mut files = BTreeMap::new();
        for (file, _) in KeyFile::ALL {
            let path = file.path();
            let Some(digest) = machine.parts.values().find_map(|part| part.files.get(&path)) else {
                continue;
            };
            let text =
                hosts[&node.name].read_file(&path).await?.filter(|text| Digest::compute(text) == *digest);
            files.extend(text.map(|text| (file, Secret::new(text))));
        }
        if let Some(keys) = Keyring::from_files(&files) {
            let identity = ClusterIdentity::new(node_record.cluster_id.clone(), cluster);
            facts.rebuilt_identity = Some(identity.clone());
            return ClusterRecord { identity, keys }.encode().map(Some);
        }
    }
    Ok(None)
}
