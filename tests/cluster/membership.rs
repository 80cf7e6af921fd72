//! Adding, replacing and removing nodes without losing the cluster's data.

use crate::{
    clients,
    credentials::{assert_accepted, assert_denied, copy_kubeconfig, issue_kubeconfig, list_kubeconfigs},
    lab::{CURRENT_VERSION, Lab, VIP, format_cluster_tables, format_node_table, is_unchanged},
    subprocess::{retry_until_success, wait_until},
};

crate::scenario![
    invalid_or_unconfirmed_removals_change_nothing,
    the_control_plane_scales_from_one_master_to_three,
    the_initial_master_is_wiped_and_rejoins,
    with_one_member_down_no_other_can_be_removed_or_rebooted,
    a_revocation_reaches_each_reachable_master,
    an_unreachable_master_is_removed,
    a_worker_is_drained_and_wiped,
    a_removed_node_rejoins_only_when_confirmed,
    a_healthy_master_is_removed,
];

fn create_lab() -> Lab {
    let lab = Lab::with_inventory(&format!(
        "{}[api]\nvip = '{VIP}'\n{}{}",
        format_cluster_tables(CURRENT_VERSION),
        format_node_table("m1", "etcd master"),
        format_node_table("w1", "worker")
    ));
    lab.deploy();
    lab.run_kubectl("create configmap marker").assert_success();
    issue_kubeconfig(&lab, "alice", "--user alice");
    lab
}

/// Asserts that etcd's voting members are the space-separated `expected_names`, and that the marker ConfigMap
/// exists.
#[track_caller]
fn assert_members(lab: &Lab, expected_names: &str) {
    let tls_flags =
        "--cacert etcd/ca.crt --cert etcd/healthcheck-client.crt --key etcd/healthcheck-client.key";
    let list_members_script = format!(
        "cd /etc/kubernetes/pki; etcdctl {tls_flags} member list | awk -F', ' '$6 == \"false\" {{ print $3 }}' | sort | xargs"
    );
    assert_eq!(lab.run_shell("m1", &list_members_script).assert_success().stdout.trim(), expected_names);
    retry_until_success(|| lab.run_kubectl("get configmap marker"));
}

fn invalid_or_unconfirmed_removals_change_nothing(lab: &Lab) {
    let before = lab.map_nodes(Lab::snapshot_files);
    lab.run_kprov("remove lab.toml --yes").assert_exit_status(2);
    lab.run_kprov("remove lab.toml '' --yes").assert_exit_status(2);
    lab.run_kprov("remove lab.toml worker --yes").assert_exit_status(1).assert_contains("has a node worker");
    lab.run_kprov("remove lab.toml w11 --yes").assert_exit_status(1).assert_contains("did you mean w1?");
    lab.run_kprov("remove lab.toml m1 --yes").assert_exit_status(1).assert_contains("no etcd node");
    lab.run_kprov("remove lab.toml w1")
        .assert_exit_status(1)
        .assert_contains("w1/wipe")
        .assert_contains("--yes");
    lab.write_file(
        "locked-out.toml",
        &lab.read_file("lab.toml").replace("user = \"root\"", "user = 'nobody'"),
    );
    lab.run_kprov("remove locked-out.toml w1 --yes").assert_exit_status(1);
    lab.write_file(
        "wrong-ssh-user.toml",
        &lab.read_file("lab.toml")
            .replace("name = \"w1\"", "name = 'w1'\nssh.user = 'nobody'")
            .replace("[nodes.ssh]\nhost", "ssh.host")
            .replace("\nport =", "\nssh.port ="),
    );
    lab.run_kprov("remove wrong-ssh-user.toml w1 --yes")
        .assert_exit_status(1)
        .assert_contains("w1 is still serving in the cluster");

    lab.edit_inventory(&format_node_table("w1", "worker"), "");
    lab.run_kprov("deploy lab.toml --yes")
        .assert_success()
        .assert_contains("w1 is in the cluster but not in the inventory");
    lab.run_kprov("remove lab.toml w1 --yes")
        .assert_exit_status(1)
        .assert_contains("list it in the inventory again");
    lab.append_to_inventory(&format_node_table("w1", "worker"));
    assert_eq!(lab.snapshot_files("w1"), before[1]);
    lab.assert_ready("m1 w1");
}

fn the_control_plane_scales_from_one_master_to_three(lab: &Lab) {
    lab.deploy_hello_app();
    clients::start_client_machine(lab);
    lab.append_to_inventory(
        &(format_node_table("m2", "etcd master") + &format_node_table("m3", "etcd master")),
    );
    let get_etcd_invocation_id =
        || lab.run_shell("m1", "systemctl show -p InvocationID etcd").assert_success().stdout;
    let before = get_etcd_invocation_id();
    clients::assert_available_during(lab, "growth", || {
        drop(lab.run_kprov("deploy lab.toml --yes").assert_success())
    });
    // `BACKUP STATE (init)` would mean that keepalived reinitialised and dropped the VIP.
    lab.run_shell("m1", "journalctl -u kprov-vip")
        .assert_success()
        .assert_contains("Reloading")
        .assert_not_contains("BACKUP STATE (init)");
    assert_members(lab, "m1 m2 m3");
    assert_eq!(get_etcd_invocation_id(), before);
}

fn the_initial_master_is_wiped_and_rejoins(lab: &Lab) {
    let get_pod_cidr = || lab.run_kubectl("get node m1 -o jsonpath={.spec.podCIDR}").assert_success().stdout;
    let before = get_pod_cidr();
    lab.control_machines("wipe", "m1");
    lab.deploy();
    assert_members(lab, "m1 m2 m3");
    assert_eq!(get_pod_cidr(), before);
    lab.assert_ready("m1 m2 m3 w1");
}

fn with_one_member_down_no_other_can_be_removed_or_rebooted(lab: &Lab) {
    save_node_kubeconfigs(lab, "m2");
    lab.control_machines("stop", "m2");
    wait_until("the API works without m2", || {
        lab.run_kprov("status lab.toml --json").json()["items"][0]["state"] == "healthy"
            && lab.run_kubectl("get nodes").status == 0
    });
    let before = lab.snapshot_core_services("m3");
    lab.run_kprov("remove lab.toml m3 --yes").assert_exit_status(1).assert_contains("m3 cannot leave etcd");
    lab.run_kprov("reboot lab.toml m3 --yes")
        .assert_exit_status(1)
        .assert_contains("with m2 down only 1 would be left");
    assert_eq!(lab.snapshot_core_services("m3"), before);
}

fn a_revocation_reaches_each_reachable_master(lab: &Lab) {
    // The master that recorded these has been wiped since.
    assert_eq!(list_kubeconfigs(lab), ["kubernetes-admin valid", "alice valid"]);
    lab.run_shell("m3", "cp -a /etc/kprov /run/before-revocation").assert_success();
    lab.run_kprov("credentials lab.toml revoke alice")
        .assert_exit_status(1)
        .assert_contains("m2 accepts the kubeconfigs of alice until a deploy reaches it");
    ["m1", "m3"].into_iter().for_each(|master| assert_denied(lab, master, "alice"));

    // Put m3 in the state of a master that was powered off during the revocation.
    lab.run_shell("m3", "cd /run/before-revocation; cp -a revocations.json authorization.yaml /etc/kprov")
        .assert_success();
    lab.run_kprov("status lab.toml")
        .assert_exit_status(1)
        .assert_contains("accepts certificates that were revoked");
}

const NODE_KUBECONFIGS: [&str; 2] = ["kubelet.conf", "kube-proxy.conf"];

fn save_node_kubeconfigs(lab: &Lab, node: &str) {
    for file_name in NODE_KUBECONFIGS {
        copy_kubeconfig(lab, node, &format!("/etc/kubernetes/{file_name}"), file_name);
        assert_accepted(lab, "m1", file_name);
    }
}

#[track_caller]
fn assert_node_kubeconfigs_are_denied(lab: &Lab) {
    for master in ["m1", "m3"] {
        NODE_KUBECONFIGS.into_iter().for_each(|file_name| assert_denied(lab, master, file_name));
    }
}

fn an_unreachable_master_is_removed(lab: &Lab) {
    retry_until_success(|| lab.run_kubectl("wait node m2 --for condition=Ready=Unknown"));
    lab.run_kprov("remove lab.toml m2 --yes")
        .assert_success()
        .assert_contains("m2 cannot be reached, so it keeps its keys");
    assert_members(lab, "m1 m3");
    assert_node_kubeconfigs_are_denied(lab);
    assert_denied(lab, "m3", "alice");
    lab.assert_ready("m1 m3 w1");
    lab.run_shell("w1", "cat /etc/kprov/balancer/haproxy.cfg /etc/kprov/peers; ip route")
        .assert_success()
        .assert_not_contains("m2")
        .assert_not_contains("10.244.2.0");
    lab.run_kprov("plan lab.toml")
        .assert_exit_status(1)
        .assert_contains("the node was removed from the cluster")
        .assert_not_contains("Disruptive tasks");
    lab.edit_inventory(&format_node_table("m2", "etcd master"), "");
    lab.run_kprov("plan lab.toml").assert_success().assert_not_contains("Disruptive tasks");
}

const LOCAL_STORAGE_MANIFEST: &str = "
apiVersion: v1
kind: PersistentVolume
metadata: { name: disk }
spec:
  capacity: { storage: 1Gi }
  accessModes: [ReadWriteOnce]
  local: { path: /srv/data }
  claimRef: { namespace: default, name: database }
  nodeAffinity: { required: { nodeSelectorTerms: [{ matchExpressions: [{ key: kubernetes.io/hostname, operator: In, values: [w2] }] }] } }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: scratch }
spec:
  selector: { matchLabels: { app: scratch } }
  template:
    metadata: { labels: { app: scratch } }
    spec:
      nodeSelector: { kubernetes.io/hostname: w2 }
      terminationGracePeriodSeconds: 1
      volumes: [{ name: notes, emptyDir: {} }]
      containers: [{ name: main, image: BUSYBOX, command: [sleep, '9999'] }]
";

fn a_worker_is_drained_and_wiped(lab: &Lab) {
    lab.append_to_inventory(&format_node_table("w2", "worker"));
    lab.run_shell("w2", "mkdir /srv/data /var/lib/kubelet; echo kept >/srv/data/file; mount -t tmpfs own-disk /var/lib/kubelet").assert_success();
    let snapshot_worker = || {
        lab.run_shell("w2", "find /etc /opt /usr/local /var/lib -mindepth 1 -maxdepth 3 ! -path '/var/lib/systemd/*' | sort; ip -o link | wc -l; nft list tables").assert_success().stdout
    };
    let before_join = snapshot_worker();
    lab.deploy();
    save_node_kubeconfigs(lab, "w2");
    lab.apply_manifest(LOCAL_STORAGE_MANIFEST).assert_success();
    lab.run_kubectl("rollout status deployment/scratch").assert_success();
    lab.run_kprov("remove lab.toml w2 --yes")
        .assert_exit_status(1)
        .assert_contains("would abandon the local volume of default/database");
    lab.run_kprov("remove lab.toml w2 --abandon-volumes")
        .assert_exit_status(1)
        .assert_contains("lose the emptyDir notes of default/scratch-");
    lab.run_kprov("remove lab.toml w2 --abandon-volumes --yes").assert_success();
    lab.assert_ready("m1 m3 w1");
    assert_same_lines(&snapshot_worker(), &before_join);
    lab.run_shell("w2", "cat /srv/data/file; mountpoint -q /var/lib/kubelet; ps -e")
        .assert_success()
        .assert_contains("kept")
        .assert_not_contains("containerd")
        .assert_not_contains("kube");
}

#[track_caller]
fn assert_same_lines(actual: &str, expected: &str) {
    assert!(
        actual == expected,
        "{}",
        similar::TextDiff::from_lines(expected, actual).unified_diff().context_radius(0)
    );
}

fn a_removed_node_rejoins_only_when_confirmed(lab: &Lab) {
    lab.run_kprov("deploy lab.toml").assert_exit_status(1).assert_contains("w2/rejoin");
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    lab.assert_ready("m1 m3 w1 w2");
    assert_node_kubeconfigs_are_denied(lab);
    assert!(is_unchanged(&lab.deploy()));
}

fn a_healthy_master_is_removed(lab: &Lab) {
    lab.run_kprov("remove lab.toml m3 --yes").assert_success();
    assert_members(lab, "m1");
    lab.run_shell(
        "m3",
        "find /etc /var/lib /var/backups -name '*.key' -o -name cluster.json -o -name member",
    )
    .assert_success()
    .assert_not_contains("/");
    lab.assert_ready("m1 w1 w2");
}
