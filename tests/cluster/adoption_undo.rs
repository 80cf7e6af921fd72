//! A kubeadm cluster with one master and encrypted Secrets is adopted by a run that is killed, and then given back.

use crate::{
    kubeadm::{
        assert_converged, assert_secret_is_readable, create_kubeadm_cluster, create_secret, run_lab_kubeadm,
        run_original_kubectl, snapshot_installation, snapshot_workloads,
    },
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
    subprocess::wait_until,
};

crate::scenario![a_killed_adoption_resumes, an_undo_restores_every_file, kubeadm_manages_the_cluster_again];

fn create_lab() -> Lab {
    let lab = Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION) + &format_node_table("m1", "etcd master worker")),
    );
    create_kubeadm_cluster(&lab, "--layout kubeadm --encrypt");
    create_secret(&lab, "before");
    lab.deploy_hello_app();
    lab.write_file("installation.txt", &snapshot_installation(&lab, "m1"));
    lab.write_file("workloads.txt", &snapshot_workloads(&lab));
    lab
}

fn a_killed_adoption_resumes(lab: &Lab) {
    lab.run_kprov("import cluster lab.toml -o adopted.toml").assert_success();
    lab.run_kprov("adopt adopted.toml --dry-run").assert_success().assert_contains("the API will be down");
    let mut run = lab.spawn_kprov("adopt adopted.toml --yes");
    wait_until("the API server's handover begins", || {
        run.try_wait().unwrap().is_some()
            || lab.run_shell("m1", "test ! -e /etc/kubernetes/manifests/kube-apiserver.yaml").status == 0
    });
    run.kill().unwrap();
    crate::subprocess::wait_for_exit(run).assert_exit_status(-1);
    lab.run_kprov("deploy adopted.toml --yes").assert_exit_status(1).assert_contains("unfinished");
    lab.run_kprov("adopt adopted.toml --yes").assert_success();
    assert_converged(lab);
    assert_secret_is_readable(lab, "before");
    create_secret(lab, "adopted");
    lab.run_kprov("etcdctl adopted.toml -- get /registry/secrets/default/adopted")
        .assert_contains("k8s:enc:aescbc:v1:key1");
}

fn an_undo_restores_every_file(lab: &Lab) {
    lab.run_kprov("adopt adopted.toml --undo --yes").assert_success();
    assert_eq!(snapshot_installation(lab, "m1"), lab.read_file("installation.txt"));
    assert_eq!(snapshot_workloads(lab), lab.read_file("workloads.txt"));
    assert_secret_is_readable(lab, "before");
    assert_secret_is_readable(lab, "adopted");
    run_original_kubectl(lab, "get clusterrolebindings -o name")
        .assert_success()
        .assert_not_contains("kprov");
    run_original_kubectl(lab, "-n kube-system get daemonset kube-proxy -o jsonpath={.spec}")
        .assert_contains("RollingUpdate")
        .assert_not_contains("kprov");
}

fn kubeadm_manages_the_cluster_again(lab: &Lab) {
    // The CreateJob check needs upstream's pause image, which the lab does not have.
    lab.run_shell(
        "m1",
        &format!("kubeadm upgrade plan v{CURRENT_VERSION} --ignore-preflight-errors CreateJob"),
    )
    .assert_success();
    lab.append_to_inventory(&format_node_table("w1", "worker"));
    run_lab_kubeadm(lab, "--join w1");
    run_original_kubectl(lab, "wait --for condition=Ready nodes m1 w1").assert_success();
}
