//! The adoption of a kubeadm cluster and its undo, with a fault at each of their steps.

use std::{collections::BTreeMap, path::Path};

use kprov::{
    commands::import_cluster::import_cluster,
    model::{Digest, ErrorKind},
    pki::{KeyFile, RotationScope},
    plan::{RotationGoal, RotationRequest},
    resource::adoption::get_manifest_path,
};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    driver::{Command, Driver},
    faults::{CallKind, Fault, ScheduledFault},
    inventory::InventorySpec,
    kubeadm::{PACKAGED_UNIT, RENEWAL_TIMER},
    services::{API_SERVER, CRASH_FLAG, ETCD, KUBE_PROXY, KUBELET},
    world::{File, Outage, World, seconds},
};

crate::list_tests![
    an_adoption_survives_a_kill_at_every_step,
    an_adoption_survives_a_failure_at_every_step,
    an_undo_survives_a_kill_at_every_step,
    an_undo_survives_a_failure_at_every_step,
    three_masters_stay_available_through_kills_and_power_cuts,
    a_component_that_does_not_start_returns_to_its_predecessor,
    a_predecessor_that_does_not_start_returns_to_kprov,
    a_cluster_is_refused_before_any_change,
    an_import_keeps_what_the_defaults_would_change,
    an_undo_is_refused_after_the_encryption_file_changes,
    an_adopted_cluster_restores_rotates_and_then_stays_adopted,
];

const ONE_MASTER: &str = "m1:etcd,master,worker";
const THREE_MASTERS: &str = "m1:etcd,master m2:etcd,master m3:etcd,master w1:worker";

/// Each machine's files, and the cluster's DaemonSet of kube-proxy.
type Snapshot = (BTreeMap<(String, String), Digest>, serde_json::Value);

fn take_snapshot(driver: &Driver) -> Snapshot {
    let world = driver.world.lock();
    let files = world.machines.iter().flat_map(|(name, machine)| {
        let persistent_files = machine
            .files
            .iter()
            .filter(|(path, _)| !["/run/", "/sys/", "/proc/"].iter().any(|prefix| path.starts_with(prefix)));
        persistent_files.map(|(path, file)| ((name.clone(), path.clone()), file.digest))
    });
    (files.collect(), world.etcd_clusters[0].objects[&("DaemonSet".into(), "kube-proxy".into())].clone())
}

/// Returns to `initial_world` at the current time, unless an invariant has been violated since.
fn reset_world(driver: &Driver, initial_world: &World) {
    let mut world = driver.world.lock();
    assert!(world.violations.is_empty());
    *world = World { now: world.now, ..initial_world.clone() };
}

/// Installs a kubeadm cluster, and replaces the driver's inventory with the imported one.
async fn import_kubeadm_cluster(driver: &mut Driver, nodes: &str) -> Snapshot {
    driver.spec = InventorySpec::new(nodes);
    driver.world.lock().install_kubeadm_cluster(&driver.spec);
    sleep(seconds(20)).await;
    import_inventory(driver).await;
    take_snapshot(driver)
}

async fn import_inventory(driver: &mut Driver) -> toml::Table {
    let (draft, has_blockers) =
        import_cluster(&driver.open_session(&driver.spec, false), Path::new("/site/new.toml")).await.unwrap();
    assert!(!has_blockers, "{}", draft.render());
    driver.spec.imported_text = Some(draft.render());
    draft.render().parse().unwrap()
}

/// Adds `flags` to the static pod of m1's API server, and mounts `host_path` writable at `container_path`.
fn extend_api_server(world: &mut World, flags: &[&str], host_path: &str, container_path: &str) {
    let (machine, path) = (world.get_or_create_machine("m1"), get_manifest_path("kube-apiserver"));
    let mut pod: serde_json::Value = serde_json::from_str(machine.read_file(&path)).unwrap();
    pod["spec"]["volumes"] = json!([{ "name": "extra", "hostPath": { "path": host_path } }]);
    let container = &mut pod["spec"]["containers"][0];
    container["volumeMounts"] = json!([{ "name": "extra", "mountPath": container_path }]);
    container["command"].as_array_mut().unwrap().extend(flags.iter().map(|flag| json!(flag)));
    machine.write_file(&path, &pod.to_string());
}

/// Completes the adoption, and checks that kprov alone runs a healthy cluster.
async fn finish_adoption(driver: &mut Driver) {
    assert!(driver.expect_success(Command::Adopt).await);
    let changes: Vec<_> =
        driver.get_plan().await.unwrap().tasks.into_iter().flat_map(|task| task.changes).collect();
    assert_eq!(changes, [""; 0]);
    assert!(driver.get_status().await.healthy);
    let world = driver.world.lock();
    assert!(world.list_kubeadm_pods(0).is_empty());
    assert!(world.machines.values().all(|machine| !machine.units.contains_key(RENEWAL_TIMER)));
}

/// Undoes whatever has been adopted, and checks that the cluster is as in `original`, and works.
async fn finish_undo(driver: &mut Driver, original: &Snapshot) {
    if take_snapshot(driver) != *original {
        assert!(driver.expect_success(Command::UndoAdoption).await);
    }
    let (files, daemon_set) = take_snapshot(driver);
    let differences: Vec<_> =
        files.iter().chain(&original.0).filter(|(key, _)| files.get(key) != original.0.get(key)).collect();
    assert_eq!((differences, daemon_set), (Vec::new(), original.1.clone()));
    let world = driver.world.lock();
    assert_eq!(world.list_proxy_nodes(0).len(), world.machines.len());
    for (name, machine) in &world.machines {
        assert!(
            machine.get_process(KUBELET).unwrap().unit_text == PACKAGED_UNIT
                && machine.get_process(KUBE_PROXY).is_none()
        );
        if name.starts_with('m') {
            assert!(
                [ETCD, API_SERVER]
                    .iter()
                    .all(|unit| machine.runs_static_pod(unit) && world.is_working(name, unit))
            );
            assert!(machine.units[RENEWAL_TIMER].is_enabled);
        }
    }
}

/// Runs `command` from the current state once for every `stride`-th write and script step, with `fault` there. Then
/// continues in both directions by turns.
async fn inject_at_every_step(
    driver: &mut Driver,
    original: &Snapshot,
    command: Command,
    fault: Fault,
    stride: usize,
) {
    let initial_world: World = driver.world.lock().clone();
    let mut injection_count = 0;
    for call in [CallKind::Write, CallKind::Step] {
        for skip_count in (0..).step_by(stride) {
            reset_world(driver, &initial_world);
            let faults = vec![ScheduledFault { call, skip_count, fault: fault.clone() }];
            driver.run_with_faults(&driver.spec.clone(), command.clone(), faults).await;
            if !driver.world.lock().trace.iter().any(|line| line.contains("FAULT")) {
                break;
            }
            if matches!(fault, Fault::Outage(..)) || skip_count % 3 == 0 {
                driver.end_outages().await;
            }
            injection_count += 1;
            let is_released = driver.world.lock().machines.values().any(|machine| machine.claims.is_empty());
            if injection_count % 2 == 0 || command == Command::UndoAdoption && is_released {
                finish_undo(driver, original).await;
            } else {
                finish_adoption(driver).await;
            }
        }
    }
    assert!(injection_count * stride > 20, "only {injection_count} faults were injected");
    reset_world(driver, &initial_world);
}

async fn sweep_adoption(driver: &mut Driver, fault: Fault) {
    let original = import_kubeadm_cluster(driver, ONE_MASTER).await;
    inject_at_every_step(driver, &original, Command::Adopt, fault, 1).await;
}

async fn sweep_undo(driver: &mut Driver, fault: Fault) {
    let original = import_kubeadm_cluster(driver, ONE_MASTER).await;
    finish_adoption(driver).await;
    inject_at_every_step(driver, &original, Command::UndoAdoption, fault, 1).await;
}

async fn an_adoption_survives_a_kill_at_every_step(driver: &mut Driver) {
    sweep_adoption(driver, Fault::Kill).await;
}

async fn an_adoption_survives_a_failure_at_every_step(driver: &mut Driver) {
    sweep_adoption(driver, Fault::Failure).await;
}

async fn an_undo_survives_a_kill_at_every_step(driver: &mut Driver) {
    sweep_undo(driver, Fault::Kill).await;
}

async fn an_undo_survives_a_failure_at_every_step(driver: &mut Driver) {
    sweep_undo(driver, Fault::Failure).await;
}

/// `KPROV_SIMULATION_STRIDE=1` injects each fault at every step.
async fn three_masters_stay_available_through_kills_and_power_cuts(driver: &mut Driver) {
    let stride = crate::read_env_number("KPROV_SIMULATION_STRIDE").unwrap_or(17) as usize;
    let original = import_kubeadm_cluster(driver, THREE_MASTERS).await;
    for command in [Command::Adopt, Command::UndoAdoption] {
        for fault in [Fault::Kill, Fault::Outage(Outage::PowerLoss, None, seconds(60))] {
            inject_at_every_step(driver, &original, command.clone(), fault, stride).await;
        }
        finish_adoption(driver).await;
    }
}

async fn a_component_that_does_not_start_returns_to_its_predecessor(driver: &mut Driver) {
    let original = import_kubeadm_cluster(driver, THREE_MASTERS).await;
    let imported_text = driver.spec.imported_text.clone().unwrap();
    for key in ["kubelet", "apiserver", "scheduler", "etcd", "kube_proxy"] {
        let mut document: toml::Table = imported_text.parse().unwrap();
        kprov::import::set_table_value(&mut document, &[key, "args", CRASH_FLAG], 1);
        driver.spec.imported_text = Some(document.to_string());
        assert_eq!(driver.run(Command::Adopt).await.error.unwrap().kind, ErrorKind::RolledBack, "{key}");
        assert_eq!(driver.world.lock().list_serving_masters().len(), 3);
        assert_eq!(driver.world.lock().list_proxy_nodes(0).len(), 4);
        assert_eq!(driver.run(Command::Deploy).await.error.unwrap().kind, ErrorKind::Conflict);
        assert!(!driver.get_status().await.healthy);
    }
    finish_undo(driver, &original).await;
}

async fn a_predecessor_that_does_not_start_returns_to_kprov(driver: &mut Driver) {
    import_kubeadm_cluster(driver, THREE_MASTERS).await;
    finish_adoption(driver).await;
    for part in ["kube-apiserver", "kube-scheduler", "etcd"] {
        let broken_manifest = File::new(&format!("{{{CRASH_FLAG}}}"), 0o600);
        driver
            .world
            .lock()
            .get_or_create_machine("m2")
            .claims
            .insert(get_manifest_path(part), Some(broken_manifest));
        assert_eq!(
            driver.run(Command::UndoAdoption).await.error.unwrap().kind,
            ErrorKind::RolledBack,
            "{part}"
        );
        assert!(driver.world.lock().is_working("m2", &format!("{part}.service")));
        finish_adoption(driver).await;
    }
}

async fn a_cluster_is_refused_before_any_change(driver: &mut Driver) {
    import_kubeadm_cluster(driver, THREE_MASTERS).await;
    let (initial_world, imported_text) =
        (driver.world.lock().clone(), driver.spec.imported_text.clone().unwrap());
    fn edit_manifest(world: &mut World, old: &str, new: &str) {
        let (machine, path) = (world.get_or_create_machine("m2"), get_manifest_path("kube-apiserver"));
        machine.write_file(&path, &machine.read_file(&path).replace(old, new));
    }
    type EditFn = fn(&mut World, &mut String);
    let cases: [(&str, EditFn); 10] = [
        ("`apiserver.args.event-ttl`", |_, text| *text = text.replace("event-ttl", "request-timeout")),
        ("`network.services`", |_, text| *text = text.replace("10.96.0.0/12", "10.96.0.0/16")),
        ("the Node w1", |_, text| text.truncate(text.rfind("[[nodes]]").unwrap())),
        ("--authentication-config", |world, _| edit_manifest(world, "event-ttl", "oidc-client-id")),
        ("same version", |world, _| edit_manifest(world, "1.33.4", "1.32.9")),
        ("etcd on m3", |world, _| world.get_or_create_machine("m3").units.get_mut(ETCD).unwrap().stop()),
        ("differs from", |world, _| {
            world.get_or_create_machine("m3").write_file(&KeyFile::ServiceAccountPublicKey.path(), "other")
        }),
        ("copy of a control plane pod", |world, _| {
            let machine = world.get_or_create_machine("m1");
            let manifest = machine.read_manifest(ETCD).unwrap().to_owned();
            machine.write_file("/etc/kubernetes/manifests/etcd.yaml.bak", &manifest);
        }),
        ("mount admin.conf instead", |world, _| {
            let pod = "spec: { volumes: [{ hostPath: { path: /etc/kubernetes/super-admin.conf } }] }";
            world.get_or_create_machine("m1").write_file(&get_manifest_path("kube-vip"), pod);
        }),
        ("the key of the CA `etcd-ca`", |world, _| {
            world
                .machines
                .values_mut()
                .for_each(|machine| drop(machine.files.remove("/etc/kubernetes/pki/etcd/ca.key")))
        }),
    ];
    for (expected_text, apply_fault) in cases {
        let mut text = imported_text.clone();
        reset_world(driver, &initial_world);
        apply_fault(&mut driver.world.lock(), &mut text);
        driver.spec.imported_text = Some(text);
        let before = take_snapshot(driver);
        let error = driver.run(Command::Adopt).await.error.unwrap();
        assert!(error.to_string().contains(expected_text), "{expected_text}: {error}");
        assert!(take_snapshot(driver) == before, "{expected_text}");
    }
}

async fn an_import_keeps_what_the_defaults_would_change(driver: &mut Driver) {
    import_kubeadm_cluster(driver, ONE_MASTER).await;
    {
        let mut world = driver.world.lock();
        let flags = [
            "--admission-control-config-file=/etc/admission/main.yaml",
            "--audit-log-path=/var/log/audit.log",
        ];
        extend_api_server(&mut world, &flags, "/srv/admission", "/etc/admission");
        for name in ["main", "nested"] {
            world.get_or_create_machine("m1").write_file(&format!("/srv/admission/{name}.yaml"), name);
        }
        let node = world.etcd_clusters[0].objects.get_mut(&("Node".into(), "m1".into())).unwrap();
        node["metadata"]["labels"] = json!({ "node-role.kubernetes.io/worker": "true" });
        node["spec"].as_object_mut().unwrap().remove("podCIDR");
    }
    let inventory = json!(import_inventory(driver).await);
    assert_eq!(inventory["nodes"][0]["labels"], json!({ "node-role.kubernetes.io/worker": "true" }));
    assert_eq!(inventory["network"]["node_prefix"], 28);
    assert_eq!(inventory["controller_manager"]["args"]["terminated-pod-gc-threshold"], "12500");
    let (args, files) =
        (&inventory["apiserver"]["args"], inventory["apiserver"]["files"].as_object().unwrap());
    assert_eq!([&args["audit-log-maxage"], &args["audit-log-maxbackup"]], ["0", "0"]);
    assert_eq!(args["admission-control-config-file"], "/etc/admission/main.yaml");
    assert_eq!(files.keys().collect::<Vec<_>>(), ["/etc/admission/main.yaml", "/etc/admission/nested.yaml"]);
}

async fn an_undo_is_refused_after_the_encryption_file_changes(driver: &mut Driver) {
    import_kubeadm_cluster(driver, ONE_MASTER).await;
    let config = "resources: [{ resources: [secrets, configmaps], providers: [{ identity: {} }] }]\n";
    driver.world.lock().get_or_create_machine("m1").write_file("/etc/keys/config.yaml", config);
    let flags = ["--encryption-provider-config=/etc/keys/config.yaml"];
    extend_api_server(&mut driver.world.lock(), &flags, "/etc/keys", "/etc/keys");
    let original = take_snapshot(driver);
    driver.spec.imported_file = config.into();
    import_inventory(driver).await;
    finish_adoption(driver).await;
    let record: serde_json::Value =
        serde_json::from_str(driver.world.lock().machines["m1"].read_file("/var/lib/kprov/adoption.json"))
            .unwrap();
    assert!(record["taken_over_paths"].as_array().unwrap().contains(&json!("/etc/keys/config.yaml")));
    finish_undo(driver, &original).await;

    finish_adoption(driver).await;
    driver.spec.imported_file += "# another key\n";
    assert!(driver.expect_success(Command::Deploy).await);
    let error = driver.run(Command::UndoAdoption).await.error.unwrap();
    assert!(error.reason.contains("another encryption configuration"), "{error}");
}

async fn an_adopted_cluster_restores_rotates_and_then_stays_adopted(driver: &mut Driver) {
    import_kubeadm_cluster(driver, THREE_MASTERS).await;
    finish_adoption(driver).await;
    let list_providers = |driver: &Driver| {
        let config: serde_json::Value = serde_json::from_str(
            driver.world.lock().machines["m1"].read_file(&KeyFile::EncryptionConfig.path()),
        )
        .unwrap();
        let providers = config["resources"][0]["providers"].as_array().unwrap().iter();
        providers.flat_map(|provider| provider.as_object().unwrap().keys().cloned()).collect::<Vec<_>>()
    };
    assert_eq!(list_providers(driver), ["identity"]);
    let backup = driver.save_backup();
    for (goal, expected) in
        [(RotationGoal::Pause, &["secretbox", "identity"][..]), (RotationGoal::Complete, &["secretbox"])]
    {
        assert!(
            driver
                .expect_success(Command::Rotate(RotationRequest { scope: RotationScope::Encryption, goal }))
                .await
        );
        assert_eq!(list_providers(driver), expected);
    }
    assert!(driver.run(Command::UndoAdoption).await.error.unwrap().reason.contains("rotated"));
    // The backup's Secrets are plain text.
    assert!(driver.expect_success(Command::Restore(backup)).await);
    assert_eq!(list_providers(driver), ["secretbox", "identity"]);
    driver.expect_convergence().await;
}
