//! A kubeadm cluster in Kubespray's layout, with etcd as a host service, is adopted.

use crate::{
    kubeadm::{
        assert_converged, assert_secret_is_readable, create_kubeadm_cluster, create_secret,
        snapshot_workloads,
    },
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
};

crate::scenario![
    the_cluster_is_adopted,
    secrets_are_encrypted_by_a_rotation,
    a_reset_deletes_the_keys_and_keeps_the_runtime
];

fn create_lab() -> Lab {
    let nodes = format_node_table("m1", "etcd master") + &format_node_table("w1", "worker");
    let lab = Lab::with_inventory(&(format_cluster_tables(CURRENT_VERSION) + &nodes));
    create_kubeadm_cluster(&lab, "--layout kubespray");
    lab.deploy_hello_app();
    let link_script = "mkdir /srv/shared && echo kept >/srv/shared/ca.pem && ln -s /srv/shared /etc/kubernetes/pki/shared &&
        ln -s /etc/kubernetes/pki /etc/kubernetes/pki/loop";
    lab.run_shell("m1", link_script).assert_success();
    lab
}

fn the_cluster_is_adopted(lab: &Lab) {
    create_secret(lab, "plain");
    let workloads = snapshot_workloads(lab);
    lab.run_kprov("import cluster lab.toml -o adopted.toml").assert_success().assert_contains("nginx-proxy");
    assert!(lab.read_file("adopted.toml").contains("external_address = \"10.233.0.3\""));
    lab.run_kprov("adopt adopted.toml --yes").assert_success();
    assert_eq!(snapshot_workloads(lab), workloads);
    assert_converged(lab);
    lab.run_kprov("etcd adopted.toml status").assert_success().assert_contains("etcd1");
    lab.run_shell(
        "m1",
        "! systemctl is-enabled k8s-certs-renew.timer && ! systemctl is-active k8s-certs-renew.timer",
    )
    .assert_success();
}

fn secrets_are_encrypted_by_a_rotation(lab: &Lab) {
    let read_stored_secret =
        || lab.run_kprov("etcdctl adopted.toml -- get /registry/secrets/default/plain").assert_success();
    read_stored_secret().assert_contains("readable");
    lab.run_kprov("rotate adopted.toml encryption --yes").assert_success();
    read_stored_secret().assert_contains("k8s:enc:secretbox").assert_not_contains("readable");
    assert_secret_is_readable(lab, "plain");
}

fn a_reset_deletes_the_keys_and_keeps_the_runtime(lab: &Lab) {
    lab.run_kprov("reset adopted.toml --confirm test-lab").assert_success();
    lab.run_shell("m1", "grep -x kept /srv/shared/ca.pem && test -s /var/log/kubernetes/audit.log")
        .assert_success();
    for node in ["m1", "w1"] {
        let keys = lab.run_shell(node, "grep -rlE 'PRIVATE KEY|client-key-data' /etc/kubernetes /etc/ssl/etcd /var/lib/kubelet 2>/dev/null || true");
        assert_eq!(keys.stdout, "");
        lab.run_shell(
            node,
            "systemctl is-active containerd && ls /etc/cni/net.d/*.conflist /opt/cni/bin/bridge",
        )
        .assert_success();
        lab.run_shell(node, "! pgrep -x 'kubelet|etcd|kube-apiserver|httpd'").assert_success();
    }
}
