//! A kubeadm cluster with three masters is adopted under load, and then grown, upgraded and restored.

use crate::{
    clients::{assert_available_during, start_client_machine},
    kubeadm::{
        assert_converged, create_kubeadm_cluster, run_lab_kubeadm, run_original_kubectl, snapshot_workloads,
    },
    lab::{CURRENT_VERSION, Lab, VIP, format_cluster_tables, format_node_table},
    subprocess::retry_until_success,
    upstream::build_test_bundle,
};

crate::scenario![
    a_deploy_refuses_the_cluster_and_an_import_changes_nothing,
    the_adoption_loses_no_write_and_restarts_no_pod,
    a_new_worker_gets_an_unused_subnet,
    an_upgrade_also_replaces_containerd_and_is_final,
    a_backup_is_restored,
];

const OLD_VERSION: &str = "1.33.4";

fn create_lab() -> Lab {
    let masters = ["m1", "m2", "m3"].map(|name| format_node_table(name, "etcd master")).concat();
    let lab = Lab::with_inventory(
        &(format_cluster_tables(OLD_VERSION) + &masters + &format_node_table("w1", "worker")),
    );
    create_kubeadm_cluster(&lab, "--layout kubeadm");
    lab.deploy_hello_app();
    lab
}

fn a_deploy_refuses_the_cluster_and_an_import_changes_nothing(lab: &Lab) {
    let files = lab.map_nodes(Lab::snapshot_files);
    lab.run_kprov("deploy lab.toml").assert_exit_status(1).assert_contains("kprov adopt");
    lab.run_kprov("import cluster lab.toml -o adopted.toml").assert_success().assert_not_contains("blocks");
    lab.run_kprov("adopt lab.toml --yes").assert_exit_status(1).assert_contains("would lose or change");
    lab.run_kprov("adopt adopted.toml --dry-run").assert_success().assert_contains("stop the static pod");
    lab.run_kprov("adopt adopted.toml").assert_exit_status(1).assert_contains("--yes");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), files);
}

fn the_adoption_loses_no_write_and_restarts_no_pod(lab: &Lab) {
    // The clients reach the user's balancer, on w1, at the address and port where other scenarios have a VIP.
    let script = format!(
        "ip address add {VIP}/32 dev eth0; sed -i 's/bind :8443/bind :8443,:6443/' /etc/haproxy/haproxy.cfg; systemctl restart haproxy"
    );
    lab.run_shell("w1", &script).assert_success();
    start_client_machine(lab);
    run_original_kubectl(lab, "create secret generic plain --from-literal key=readable").assert_success();
    let token = run_original_kubectl(lab, "create token default").assert_success().stdout;
    let workloads = snapshot_workloads(lab);

    assert_available_during(lab, "adoption", || {
        drop(lab.run_kprov("adopt adopted.toml --yes").assert_success())
    });

    assert_eq!(snapshot_workloads(lab), workloads);
    assert_converged(lab);
    run_original_kubectl(lab, "get secret plain -o jsonpath={.data.key}").assert_contains("cmVhZGFibGU=");
    let review = format!(
        "{{ apiVersion: authentication.k8s.io/v1, kind: TokenReview, spec: {{ token: {} }} }}",
        token.trim()
    );
    lab.write_file("review.yaml", &format!("---\n{review}"));
    run_original_kubectl(lab, "create -f review.yaml -o jsonpath={.status.authenticated}")
        .assert_contains("true");
    run_original_kubectl(lab, "logs deployment/hello").assert_success();
    let pods = run_original_kubectl(lab, "-n kube-system get pods -o name").assert_success();
    pods.assert_not_contains("kube-apiserver").assert_not_contains("kube-proxy").assert_not_contains("etcd");
    lab.run_shell("m1", "ls /var/backups/kprov/*.pre-upgrade.tar.gz").assert_success();
    lab.run_shell("w1", "systemctl daemon-reload; systemctl show -p ExecStart kubelet")
        .assert_contains("path=/usr/local/bin/kubelet")
        .assert_not_contains("/usr/bin/kubelet");
}

fn a_new_worker_gets_an_unused_subnet(lab: &Lab) {
    lab.append_to_inventory(&format_node_table("w2", "worker"));
    let lab_inventory = lab.read_file("lab.toml");
    lab.write_file(
        "adopted.toml",
        &(lab.read_file("adopted.toml") + &lab_inventory[lab_inventory.rfind("[[nodes]]").unwrap()..]),
    );
    lab.run_kprov("deploy adopted.toml").assert_success();
    run_lab_kubeadm(lab, "--network");
    lab.assert_ready("m1 m2 m3 w1 w2");
    let subnets = lab.run_kubectl("get nodes -o jsonpath={.items[*].spec.podCIDR}").assert_success().stdout;
    assert_eq!(subnets.split(' ').collect::<std::collections::BTreeSet<_>>().len(), 5, "{subnets}");
    lab.run_kprov("adopt adopted.toml --undo --yes").assert_exit_status(1).assert_contains("w2 joined after");
}

fn an_upgrade_also_replaces_containerd_and_is_final(lab: &Lab) {
    let mut inventory: toml::Table = lab.read_file("adopted.toml").parse().unwrap();
    inventory["cluster"]["kubernetes"] = CURRENT_VERSION.into();
    inventory["artifacts"] = toml::Table::from_iter([(
        "bundle".into(),
        build_test_bundle(CURRENT_VERSION).to_str().unwrap().into(),
    )])
    .into();
    inventory.remove("adoption");
    lab.write_file("adopted.toml", &inventory.to_string());
    lab.run_kprov("deploy adopted.toml --yes").assert_success();
    let versions = lab
        .run_kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}")
        .assert_success()
        .stdout;
    assert_eq!(versions, vec![format!("v{CURRENT_VERSION}"); 5].join(" "));
    lab.run_shell("w1", "readlink /proc/$(systemctl show --value -p MainPID containerd)/exe")
        .assert_contains("/opt/kprov/");
    lab.run_kprov("adopt adopted.toml --undo --yes").assert_exit_status(1).assert_contains("cannot go back");
}

fn a_backup_is_restored(lab: &Lab) {
    lab.run_kprov("backup adopted.toml -o backup --plaintext").assert_success();
    lab.run_kubectl("delete secret plain").assert_success();
    lab.run_kprov("restore adopted.toml backup --confirm test-lab").assert_success();
    retry_until_success(|| run_original_kubectl(lab, "get secret plain"));
    lab.run_kprov("plan adopted.toml --exit-code").assert_success();
}
