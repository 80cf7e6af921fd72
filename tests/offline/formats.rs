//! Backward compatibility: every later kprov must read the files that users have stored. The samples in
//! `tests/formats` never change, and their keys belong to a lab that no longer exists.

use std::{
    fs,
    path::{Path, PathBuf},
};

use kprov::{
    artifact::{ArtifactRequest, ArtifactStore},
    keyring::{ClusterRecord, Keyring, NewCa},
    model::{AdoptionPhase, Arch, Error, Result, Secret},
    observe::ClusterClients,
    pki::{RevocationList, RotationScope},
    plan::SavedPlan,
    resource::{
        adoption::{NodeAdoption, Predecessor},
        kubeconfig_record::KubeconfigRecord,
        record::{NodeRecord, PartRecord, decode, encode},
    },
    store::backup::{self, Encryption},
};

use crate::{
    fixtures::{EXAMPLE_INVENTORY, parse_cluster},
    subprocess::{build_kprov_command, run_command},
};

fn get_sample_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1").join(name)
}

fn read_sample(name: &str) -> String {
    fs::read_to_string(get_sample_path(name)).unwrap()
}

/// Returns the sample `name` with its format version changed from 1 to 99.
fn read_sample_with_future_format(name: &str) -> String {
    ["\"format\":", "\"format\": ", "format = "]
        .iter()
        .fold(read_sample(name), |text, key| text.replacen(&format!("{key}1"), &format!("{key}99"), 1))
}

#[track_caller]
fn assert_requires_newer_kprov(error: Error) {
    assert!(format!("{error}; {}", error.fix).contains("newer kprov"), "{error:?}");
}

#[test]
fn node_records_and_saved_plans_stay_readable() {
    assert_eq!(decode::<NodeRecord>("", &read_sample("node.json")).unwrap().registration.name.as_str(), "m1");
    assert_eq!(
        decode::<PartRecord>("", &read_sample("part.json")).unwrap().service.as_deref(),
        Some("etcd.service")
    );
    assert!(SavedPlan::parse(&read_sample("plan.json")).unwrap().changes);
    assert_requires_newer_kprov(
        decode::<NodeRecord>("", &read_sample_with_future_format("node.json")).unwrap_err(),
    );
    assert_requires_newer_kprov(SavedPlan::parse(&read_sample_with_future_format("plan.json")).unwrap_err());
}

#[test]
fn revocations_and_kubeconfig_records_stay_readable() {
    let list = decode::<RevocationList>("", &read_sample("revocations.json")).unwrap();
    assert_eq!(encode(&list).unwrap(), read_sample("revocations.json"));
    let record = KubeconfigRecord::parse(&read_sample("kubeconfigs.jsonl")).unwrap();
    assert!(list.denies(&record.user, &record.groups));
    assert!(!list.denies("alice", &["kprov:after:1b1c2d3e4f506172".into()].into()));
    assert_requires_newer_kprov(
        decode::<RevocationList>("", &read_sample_with_future_format("revocations.json")).unwrap_err(),
    );
}

#[test]
fn a_saved_plan_of_format_1_is_rejected_as_outdated() {
    let current = SavedPlan::parse(&read_sample("../2/plan.json")).unwrap();
    assert!(current.changes && current.require_current_format().is_ok());

    let home = tempfile::tempdir().unwrap();
    let mut deploy = build_kprov_command(home.path());
    deploy.args(["deploy", "absent.toml", "--json", "--plan"]).arg(get_sample_path("plan.json"));
    let error = &run_command(&mut deploy).assert_exit_status(1).json()["error"];
    assert_eq!(error["code"], "plan_outdated");
    assert!(error["fix"].as_str().unwrap().contains("plan again"), "{error}");
}

#[test]
fn backups_and_their_cluster_record_stay_readable() {
    let directory = tempfile::tempdir().unwrap();
    let copy_and_verify = |archive: &Path, name| {
        backup::write(fs::File::open(archive).unwrap(), &directory.path().join(name), Encryption::Plaintext)
    };
    let backup = copy_and_verify(&get_sample_path("backup.tar.gz"), "copy").unwrap();
    assert_eq!(
        (backup.kubernetes.to_string().as_str(), backup.peers.as_str()),
        ("1.34.3", "m1 192.0.2.11 10.244.0.0/24\n")
    );
    let clients =
        ClusterClients::open(backup.record, &parse_cluster(EXAMPLE_INVENTORY), &Default::default()).unwrap();
    assert_eq!(clients.keyring.to_public_keys().unwrap().ca_certificates.len(), 3);

    let repack_script =
        "tar xf copy; sed -i 's/:1,/:99,/' backup.json; tar czf newer backup.json cluster.json peers etcd.db";
    run_command(std::process::Command::new("sh").args(["-ec", repack_script]).current_dir(directory.path()))
        .assert_success();
    assert_requires_newer_kprov(copy_and_verify(&directory.path().join("newer"), "refused").err().unwrap());
}

#[test]
fn cluster_records_of_each_format_open_and_rotate() {
    let (backup, cluster_record) =
        (fs::File::open(get_sample_path("backup.tar.gz")).unwrap(), read_sample("../2/cluster.json"));
    let directory = tempfile::tempdir().unwrap();
    let backup = backup::write(backup, &directory.path().join("copy"), Encryption::Plaintext).unwrap();
    let mut first_format = ClusterRecord::decode("", &backup.record).unwrap();
    assert_eq!(first_format.keys.generation, 0);
    first_format.keys.begin_rotation(RotationScope::All, NewCa::Generated).unwrap();
    first_format.keys.advance_rotation().unwrap();
    let second_format = ClusterRecord::decode("", &Secret::new(&cluster_record)).unwrap();
    assert!(second_format.encode().unwrap().expose() == cluster_record);

    for record in [first_format, second_format] {
        let mut keyring = ClusterRecord::decode("", &record.encode().unwrap()).unwrap().keys;
        let count_trusted_cas =
            |keyring: &Keyring| keyring.to_public_keys().unwrap().list_trusted_cluster_cas().count();
        assert!(keyring.to_public_keys().unwrap().serves_cross_certificate());
        assert_eq!(count_trusted_cas(&keyring), 2);
        keyring.advance_rotation().unwrap();
        assert_eq!(count_trusted_cas(&keyring), 1);
    }
    let future_format = Secret::new(cluster_record.replacen("\"format\":2", "\"format\":3", 1));
    assert_requires_newer_kprov(ClusterRecord::decode("", &future_format).err().unwrap());
}

#[test]
fn the_records_of_an_adopted_cluster_stay_readable() {
    let adoption = decode::<NodeAdoption>("", &read_sample("adoption.json")).unwrap();
    assert_eq!(encode(&adoption).unwrap(), read_sample("adoption.json"));
    assert_eq!(adoption.predecessors["kube-proxy"], Predecessor::DaemonSetPod);
    assert_requires_newer_kprov(
        decode::<NodeAdoption>("", &read_sample_with_future_format("adoption.json")).unwrap_err(),
    );

    let text = read_sample("../2/adopted-cluster.json");
    let record = ClusterRecord::decode("", &Secret::new(&text)).unwrap();
    assert!(record.encode().unwrap().expose() == text);
    assert_eq!(record.keys.to_public_keys().unwrap().adoption, Some(AdoptionPhase::Complete));
}

#[derive(Clone, Copy, PartialEq)]
enum PinSource {
    LockFile,
    Bundle,
}

/// Resolves the artifacts from the files in `directory`. Every artifact is pinned, so no request is sent.
async fn resolve_artifacts(directory: &Path, source: PinSource) -> Result<ArtifactStore> {
    let mut cluster = parse_cluster(&EXAMPLE_INVENTORY.replace("1.37.4", "1.34.3"));
    cluster.artifacts.bundle = (source == PinSource::Bundle).then(|| directory.into());
    let (arches, secrets, lock_file) =
        ([Arch::Amd64].into(), &Default::default(), &directory.join("inventory.lock"));
    ArtifactStore::resolve(ArtifactRequest {
        cluster: &cluster,
        arches,
        installed: &[],
        secrets,
        cache_dir: directory,
        lock_file,
    })
    .await
}

#[tokio::test]
async fn lock_files_and_bundle_indexes_stay_readable() {
    let directory = tempfile::tempdir().unwrap();
    let index: serde_json::Value = serde_json::from_str(&read_sample("bundle.json")).unwrap();
    fs::create_dir_all(directory.path().join("blobs/sha256")).unwrap();
    for file in index["artifacts"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|artifact| artifact["files"].as_array().unwrap())
    {
        let blob =
            fs::File::create(directory.path().join("blobs/sha256").join(file["sha256"].as_str().unwrap()))
                .unwrap();
        blob.set_len(file["size"].as_u64().unwrap()).unwrap();
    }
    for (name, source) in [("inventory.lock", PinSource::LockFile), ("bundle.json", PinSource::Bundle)] {
        fs::write(directory.path().join(name), read_sample(name)).unwrap();
        let store = resolve_artifacts(directory.path(), source).await.unwrap();
        assert_eq!(store.release().get("etcd", Arch::Amd64).unwrap().to_string(), "etcd 1.9.3");
        fs::write(directory.path().join(name), read_sample_with_future_format(name)).unwrap();
        assert_requires_newer_kprov(resolve_artifacts(directory.path(), source).await.err().unwrap());
    }
}

#[test]
fn journals_stay_readable() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join(".local/state/kprov/runs/20270104-000000-0000.jsonl");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, read_sample("journal.jsonl")).unwrap();
    insta::assert_snapshot!(
        run_command(build_kprov_command(home.path()).arg("result")).assert_success().stdout
    );
    for (name, contents) in [("inventory.toml", EXAMPLE_INVENTORY.as_bytes()), ("backup.age", &[0xff, 0xfe])]
    {
        fs::write(home.path().join(name), contents).unwrap();
        run_command(build_kprov_command(home.path()).args(["result", "--html", name]))
            .assert_exit_status(2)
            .assert_contains("exists, and is not a page");
        assert_eq!(fs::read(home.path().join(name)).unwrap(), contents);
    }
    for _ in 0..2 {
        run_command(build_kprov_command(home.path()).args(["result", "--html", "run.html"])).assert_success();
    }
    fs::write(&path, read_sample_with_future_format("journal.jsonl")).unwrap();
    run_command(build_kprov_command(home.path()).arg("result"))
        .assert_exit_status(1)
        .assert_contains("a newer kprov");
}
