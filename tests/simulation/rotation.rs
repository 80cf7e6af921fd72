//! Key rotation with kills and outages. [`World::check_keys`] holds throughout.

use std::collections::BTreeSet;

use fastrand::Rng;
use kprov::{
    health::HealthState,
    model::ErrorKind,
    pki::{KeyFile, RotationPhase, RotationScope},
    plan::{RotationGoal, RotationRequest},
    resource::record::CLUSTER_PATH,
};
use tokio::time::sleep;

use crate::{
    driver::{Command, Driver},
    faults::{CallKind, Fault, ScheduledFault},
    inventory::InventorySpec,
    keys::REPLICA_COUNT,
    services::API_SERVER,
    world::{Outage, World, seconds},
};

crate::list_tests![
    the_oracle_reports_a_server_that_starts_with_retired_keys,
    each_scope_replaces_only_its_keys,
    a_rotation_survives_kills_and_outages_in_every_phase,
    a_rotation_is_aborted_only_before_the_switch,
    a_rotation_needs_every_node_and_a_current_deploy,
    a_backup_from_any_phase_restores_without_reviving_retired_keys,
    pods_restart_before_the_switch_if_the_old_ca_cannot_cross_sign,
];

const THREE_MASTERS: &str = "m1:etcd,master m2:etcd,master m3:etcd,master w1:worker";
const SEPARATE_ETCD: &str = "e1:etcd e2:etcd e3:etcd m1:master m2:master w1:worker";
const KEY_FILES: [(RotationScope, &str); 5] = [
    (RotationScope::Ca, "ca.crt"),
    (RotationScope::EtcdCa, "etcd/ca.crt"),
    (RotationScope::FrontProxyCa, "front-proxy-ca.crt"),
    (RotationScope::ServiceAccount, "sa.pub"),
    (RotationScope::Encryption, "encryption.yaml"),
];

fn create_command(scope: RotationScope, goal: RotationGoal) -> Command {
    Command::Rotate(RotationRequest { scope, goal })
}

fn rotate_all(goal: RotationGoal) -> Command {
    create_command(RotationScope::All, goal)
}

async fn deploy_cluster(driver: &mut Driver, spec: InventorySpec) {
    driver.spec = spec;
    assert!(driver.expect_success(Command::Deploy).await);
    driver.world.lock().add_key_users();
}

/// Returns each of [`KEY_FILES`] on m1.
fn read_key_files(driver: &Driver) -> [String; 5] {
    let world = driver.world.lock();
    KEY_FILES.map(|(_, name)| {
        world.machines["m1"].read_file(&KeyFile::try_from(name.to_owned()).unwrap().path()).into()
    })
}

/// Asserts that each key file in `scope` holds one key, which is new, and that the others are as in `old_files`.
#[track_caller]
fn assert_rotated(driver: &Driver, scope: RotationScope, old_files: &[String; 5]) {
    for (((key, name), old), new) in KEY_FILES.into_iter().zip(old_files).zip(read_key_files(driver)) {
        assert_eq!(new != *old, scope.includes(key), "{name}");
        assert_eq!(new.matches("BEGIN").count() + new.matches("\"secret\"").count(), 1, "{name}");
    }
}

async fn get_phase(driver: &Driver) -> Option<RotationPhase> {
    driver.get_status().await.rotation.map(|rotation| rotation.phase)
}

/// Runs a rotation of all keys, and kills it at its `skip_count`th restart.
async fn kill_rotation(driver: &mut Driver, skip_count: u32) {
    let faults = vec![ScheduledFault { call: CallKind::Restart, skip_count, fault: Fault::Kill }];
    assert!(
        driver
            .run_with_faults(&driver.spec.clone(), rotate_all(RotationGoal::Complete), faults)
            .await
            .is_none()
    );
}

async fn the_oracle_reports_a_server_that_starts_with_retired_keys(driver: &mut Driver) {
    deploy_cluster(driver, InventorySpec::new(THREE_MASTERS)).await;
    let old_files = driver.world.lock().machines["m1"].files.clone();
    driver.expect_success(rotate_all(RotationGoal::Complete)).await;
    let mut world = driver.world.lock();
    assert_eq!(world.violations, [""; 0]);
    world.get_or_create_machine("m1").files = old_files;
    world.start_unit("m1", API_SERVER);
    let violations = std::mem::take(&mut world.violations).join("\n");
    for expected in
        ["rejects kubelet.conf", "rejects pki/etcd/peer.crt", "the tokens that", "Pod app-0", "Secret a"]
    {
        assert!(violations.contains(expected), "{violations}");
    }
}

async fn each_scope_replaces_only_its_keys(driver: &mut Driver) {
    deploy_cluster(driver, InventorySpec::new(THREE_MASTERS)).await;
    for scope in KEY_FILES.map(|(scope, _)| scope).into_iter().chain([RotationScope::All]) {
        let (old_files, start_count) = (read_key_files(driver), driver.world.lock().pod_start_count);
        let report = driver.run(create_command(scope, RotationGoal::Complete)).await;
        assert_eq!(report.error, None);
        assert_eq!(report.tasks.iter().filter(|task| task.info.id == "backup").count(), 2);
        assert_rotated(driver, scope, &old_files);
        let restarts_pods =
            scope.includes(RotationScope::Ca) || scope.includes(RotationScope::ServiceAccount);
        assert_eq!(
            driver.world.lock().pod_start_count - start_count,
            usize::from(restarts_pods) * REPLICA_COUNT
        );
        assert!(!driver.get_plan().await.unwrap().changes);
    }
    driver.expect_convergence().await;
}

async fn a_rotation_survives_kills_and_outages_in_every_phase(driver: &mut Driver) {
    let mut interruptions = BTreeSet::new();
    for (seed, nodes) in [THREE_MASTERS, SEPARATE_ETCD].into_iter().enumerate() {
        let now = driver.world.lock().now;
        *driver.world.lock() = World { now, ..Default::default() };
        deploy_cluster(driver, InventorySpec::new(nodes)).await;
        let mut rng = Rng::with_seed(seed as u64);
        for _ in 0..6 {
            let (old_files, start_count) = (read_key_files(driver), driver.world.lock().pod_start_count);
            interruptions.extend(rotate_with_faults(driver, &mut rng).await);
            assert_rotated(driver, RotationScope::All, &old_files);
            assert_eq!(driver.world.lock().pod_start_count - start_count, REPLICA_COUNT);
            driver.expect_convergence().await;
            assert_eq!(driver.world.lock().violations, [""; 0]);
        }
    }
    for phase in ["trust", "switch", "retire"] {
        assert!(
            [true, false].iter().all(|is_kill| interruptions.contains(&(phase.into(), *is_kill))),
            "{interruptions:?}"
        );
    }
}

/// Repeats a rotation of all keys, with one fault in each run and other commands in between, until it is complete.
/// Returns each phase in which a run ended early, with whether it was killed.
async fn rotate_with_faults(driver: &mut Driver, rng: &mut Rng) -> Vec<(String, bool)> {
    let (mut interruptions, previous_rotation) = (Vec::new(), driver.get_status().await.rotation);
    for _ in 0..40 {
        let node = rng.choice(driver.spec.nodes.keys()).cloned();
        let outage = rng.choice([Outage::PowerLoss, Outage::Partition, Outage::SshPartition]).unwrap();
        let fault = if rng.bool() { Fault::Kill } else { Fault::Outage(outage, node, seconds(100_000)) };
        let (call, max_skip_count) =
            rng.choice([(CallKind::Step, 6), (CallKind::Write, 150), (CallKind::Restart, 30)]).unwrap();
        let faults = vec![ScheduledFault { call, skip_count: rng.u32(..max_skip_count), fault }];
        let report =
            driver.run_with_faults(&driver.spec.clone(), rotate_all(RotationGoal::Complete), faults).await;
        if let Some(command) =
            rng.choice([None, Some(Command::Deploy), Some(Command::DeployUnattended)]).unwrap()
        {
            driver.run(command).await;
        }
        // The longer pause lets the nodes' watchdogs roll back.
        sleep(seconds(rng.choice([1, 1000]).unwrap())).await;
        driver.end_outages().await;
        let Some(rotation) =
            driver.get_status().await.rotation.filter(|rotation| Some(*rotation) != previous_rotation)
        else {
            continue;
        };
        if rotation.phase == RotationPhase::Complete {
            return interruptions;
        }
        interruptions.push((rotation.phase.to_string(), report.is_none()));
    }
    panic!("the rotation does not complete");
}

async fn a_rotation_is_aborted_only_before_the_switch(driver: &mut Driver) {
    deploy_cluster(driver, InventorySpec::new(THREE_MASTERS)).await;
    let old_files = read_key_files(driver);
    assert_eq!(
        driver.run(rotate_all(RotationGoal::Abort)).await.error.unwrap().reason,
        "no rotation is in progress"
    );
    kill_rotation(driver, 6).await;
    let status = driver.get_status().await;
    let row = status.cluster_items.iter().find(|row| row.key.role == "rotation").unwrap();
    assert!(row.state == HealthState::Maintenance && row.notes[0].contains("trust phase"), "{row:?}");
    let other_scope = create_command(RotationScope::Ca, RotationGoal::Complete);
    assert_eq!(driver.run(other_scope).await.error.unwrap().kind, ErrorKind::Conflict);

    driver.world.lock().begin_outage("w1", Outage::SshPartition, seconds(100_000));
    driver.run(rotate_all(RotationGoal::Abort)).await;
    assert_eq!(
        (get_phase(driver).await, read_key_files(driver)),
        (Some(RotationPhase::Abort), old_files.clone())
    );
    driver.end_outages().await;
    driver.expect_success(rotate_all(RotationGoal::Abort)).await;
    assert_eq!(get_phase(driver).await, None);
    assert_eq!(driver.world.lock().pod_start_count, REPLICA_COUNT);

    driver.expect_success(rotate_all(RotationGoal::Pause)).await;
    assert!(
        driver.run(rotate_all(RotationGoal::Abort)).await.error.unwrap().reason.contains("cannot be aborted")
    );
    assert_eq!(get_phase(driver).await, Some(RotationPhase::Switch));
    driver.expect_success(rotate_all(RotationGoal::Complete)).await;
    assert_rotated(driver, RotationScope::All, &old_files);
    driver.expect_convergence().await;
}

async fn a_rotation_needs_every_node_and_a_current_deploy(driver: &mut Driver) {
    deploy_cluster(driver, InventorySpec::new(THREE_MASTERS)).await;
    let read_record = |driver: &Driver| driver.world.lock().machines["m1"].read_file(CLUSTER_PATH).to_owned();
    let record = read_record(driver);
    let assert_refused = async |driver: &mut Driver, spec: &InventorySpec, expected_reason: &str| {
        let report = driver.run_with_faults(spec, rotate_all(RotationGoal::Complete), Vec::new()).await;
        let reason = report.unwrap().error.unwrap().reason;
        assert!(reason.contains(expected_reason), "{reason}");
        assert_eq!(read_record(driver), record);
    };
    let spec = driver.spec.clone();
    let mut stale_spec = spec.clone();
    stale_spec.nodes.remove("w1");
    assert_refused(driver, &stale_spec, "w1 is in the cluster but not in the inventory").await;
    let with_flag = |flag: &str| InventorySpec { flags: [("apiserver", flag.into())].into(), ..spec.clone() };
    assert_refused(driver, &with_flag("v"), "kube-apiserver is not up to date").await;
    assert_refused(driver, &with_flag("encryption-provider-config"), "does not control every key").await;
    assert_refused(driver, &InventorySpec { release: 1, ..spec.clone() }, "another version").await;
    driver.world.lock().begin_outage("w1", Outage::SshPartition, seconds(100_000));
    assert_refused(driver, &spec, "needs every node").await;
}

async fn a_backup_from_any_phase_restores_without_reviving_retired_keys(driver: &mut Driver) {
    deploy_cluster(driver, InventorySpec::new(THREE_MASTERS)).await;
    let mut backups = vec![driver.save_backup()];
    for (skip_count, phase) in
        [(5, RotationPhase::Trust), (20, RotationPhase::Switch), (20, RotationPhase::Retire)]
    {
        kill_rotation(driver, skip_count).await;
        sleep(seconds(10)).await;
        assert_eq!(get_phase(driver).await, Some(phase));
        backups.push(driver.save_backup());
    }
    driver.expect_success(rotate_all(RotationGoal::Complete)).await;
    let current_files = read_key_files(driver);
    let rotated_world = driver.world.lock().clone();
    for (backup, has_masters) in backups.iter().flat_map(|backup| [(backup, true), (backup, false)]) {
        let now = driver.world.lock().now;
        *driver.world.lock() = World { now, ..rotated_world.clone() };
        if !has_masters {
            ["m1", "m2", "m3"].into_iter().for_each(|master| driver.world.lock().reinstall(master));
        }
        driver.expect_success(Command::Restore(backup.clone())).await;
        driver.world.lock().run.is_restore = false;
        driver.world.lock().check_keys();
        if has_masters {
            assert_eq!(read_key_files(driver)[..4], current_files[..4]);
        }
        driver.expect_success(rotate_all(RotationGoal::Complete)).await;
        assert_eq!(read_key_files(driver)[4].matches("\"secret\"").count(), 1);
        driver.expect_convergence().await;
        assert_eq!(driver.world.lock().violations, [""; 0]);
    }
}

async fn pods_restart_before_the_switch_if_the_old_ca_cannot_cross_sign(driver: &mut Driver) {
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Constrained(0));
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = params.self_signed(&key).unwrap().pem();
    std::fs::write(crate::inventory::get_ca_key_path(), key.serialize_pem()).unwrap();
    deploy_cluster(
        driver,
        InventorySpec { own_ca: Some(certificate.clone()), ..InventorySpec::new(THREE_MASTERS) },
    )
    .await;
    let old_files = read_key_files(driver);
    assert_eq!(old_files[0], certificate);

    let rotate_ca = create_command(RotationScope::Ca, RotationGoal::Complete);
    assert!(driver.run(rotate_ca.clone()).await.error.unwrap().reason.contains("the cluster's current CA"));
    let own_ca = driver.spec.own_ca.take();
    driver.expect_success(rotate_ca.clone()).await;
    assert_rotated(driver, RotationScope::Ca, &old_files);
    assert_eq!(driver.world.lock().pod_start_count, 2 * REPLICA_COUNT);

    driver.spec.own_ca = own_ca;
    assert!(
        driver.get_plan().await.unwrap().warnings.iter().any(|warning| warning.contains("`pki.ca` is not"))
    );
    driver.expect_success(rotate_ca).await;
    assert_eq!(read_key_files(driver), old_files);
}
