//! Builds real kubeadm clusters, and the checks that the adoption scenarios share.

use std::process::Command;

use crate::{
    lab::Lab,
    subprocess::{CommandResult, get_kprov_path, run_command},
};

/// Runs `scripts/lab-kubeadm` on the lab with the space-separated `arguments`.
#[track_caller]
pub fn run_lab_kubeadm(lab: &Lab, arguments: &str) {
    let kprov = lab.build_command("");
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/lab-kubeadm"));
    for (name, value) in kprov.get_envs() {
        match value {
            Some(value) => script.env(name, value),
            None => script.env_remove(name),
        };
    }
    script
        .current_dir(lab.home())
        .env("KPROV_PROGRAM", get_kprov_path())
        .arg("lab.toml")
        .args(arguments.split(' '));
    run_command(&mut script).assert_success();
}

/// Builds a cluster, and saves its `admin.conf` as the lab's kubeconfig and as `original.conf`.
#[track_caller]
pub fn create_kubeadm_cluster(lab: &Lab, arguments: &str) {
    run_lab_kubeadm(lab, &format!("{arguments} --kubeconfig {}", lab.kubeconfig_path().display()));
    std::fs::copy(lab.kubeconfig_path(), lab.path("original.conf")).unwrap();
}

/// Runs kubectl with the credentials that kubeadm issued.
pub fn run_original_kubectl(lab: &Lab, command_line: &str) -> CommandResult {
    lab.run_kubectl(&format!("--kubeconfig original.conf {command_line}"))
}

pub fn create_secret(lab: &Lab, name: &str) {
    run_original_kubectl(lab, &format!("create secret generic {name} --from-literal key=readable"))
        .assert_success();
}

#[track_caller]
pub fn assert_secret_is_readable(lab: &Lab, name: &str) {
    run_original_kubectl(lab, &format!("get secret {name} -o jsonpath={{.data.key}}"))
        .assert_contains("cmVhZGFibGU=");
}

/// Returns a snapshot that changes if a pod of the `hello` app or of CoreDNS is replaced or restarts.
pub fn snapshot_workloads(lab: &Lab) -> String {
    let columns =
        "custom-columns=UID:metadata.uid,CONTAINER:status.containerStatuses[0].containerID,IP:status.podIP";
    let selectors = ["-l app=hello", "-n kube-system -l k8s-app=kube-dns"];
    selectors
        .map(|selector| {
            run_original_kubectl(lab, &format!("get pods {selector} -o {columns}")).assert_success().stdout
        })
        .concat()
}

/// Asserts that a deploy of `adopted.toml` would change nothing, and that the cluster is healthy.
#[track_caller]
pub fn assert_converged(lab: &Lab) {
    lab.run_kprov("plan adopted.toml --exit-code").assert_success();
    lab.run_kprov("status adopted.toml").assert_success();
}

/// Returns the digests of the files that kubeadm and its packages own on `node`, and the names of any of kprov's.
pub fn snapshot_installation(lab: &Lab, node: &str) -> String {
    let script = "cd / && find etc/kubernetes etc/ssl/etcd etc/systemd/system etc/kprov opt usr/local/bin var/lib/kubelet/config.yaml var/lib/kprov \
        -type f -exec sha256sum {} + 2>/dev/null | sort -k 2
        systemctl is-enabled kubelet etcd k8s-certs-renew.timer 2>/dev/null || true";
    lab.run_shell(node, script).assert_success().stdout
}
