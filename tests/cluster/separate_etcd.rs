//! etcd on dedicated machines, with direct routing and an external load balancer.

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
    relay, rolling,
};

// The steps run in order on one lab, which `create_lab` builds.
crate::scenario![
    deploy_succeeds_with_dedicated_etcd_nodes,
    etcd_nodes_receive_only_etcd_binaries_and_keys,
    relay::the_first_deploy_uploaded_each_artifact_once,
    relay::wrong_bytes_from_a_relay_are_rejected,
    relay::a_firewalled_relay_falls_back_to_a_compressed_upload_on_a_slow_link,
    relay::a_relay_that_dies_mid_transfer_falls_back_to_an_upload,
    relay::a_killed_deploy_leaves_no_relay,
    relay::a_join_uploads_nothing,
    rolling::a_worker_is_patched_and_rebooted,
];

/// Creates a lab with three etcd nodes, one master and one worker.
fn create_lab() -> Lab {
    let settings = "\n[api]\nendpoint = \"lb.example.com:8443\"\n\n[network]\nrouting = \"direct\"\n";
    let etcd_node_tables = ["e1", "e2", "e3"].map(|name| format_node_table(name, "etcd")).concat();
    Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + settings
            + &etcd_node_tables
            + &format_node_table("m1", "master")
            + &format_node_table("w1", "worker")),
    )
}

fn deploy_succeeds_with_dedicated_etcd_nodes(lab: &Lab) {
    lab.deploy();
    lab.assert_ready("m1 w1");
    crate::single_node::assert_kubectl_reaches_pods(lab);
    // With direct routing, the worker reaches the master's pod subnet through the master's address.
    lab.run_shell("w1", "ip route").assert_success().assert_contains("10.244.0.0/24 via 192.0.2.11");
}

fn etcd_nodes_receive_only_etcd_binaries_and_keys(lab: &Lab) {
    assert_eq!(lab.run_shell("e2", "ls /usr/local/bin").assert_success().stdout, "etcd\netcdctl\netcdutl\n");
    // CA keys and the cluster record (`cluster.json`), which contains them, must stay on the masters.
    lab.run_shell("e2", "find /etc/kubernetes /var/lib/kprov")
        .assert_success()
        .assert_contains("etcd/peer.key")
        .assert_not_contains("ca.key")
        .assert_not_contains("cluster.json");
}
