//! Commands on a cluster that is already degraded, and settings that would degrade it.

use serde_json::Value;

use crate::{
    high_availability::MASTERS,
    lab::{CURRENT_VERSION, Lab, VIP, format_cluster_tables, format_node_table},
    subprocess::{retry_until_success, wait_for_exit, wait_until},
};

crate::scenario![
    a_stale_inventory_keeps_the_unlisted_masters,
    a_saved_plan_covers_the_batch_size_and_the_gate,
    a_backup_uses_an_intact_master_and_deploy_repairs_the_record,
    lost_node_and_part_records_are_rebuilt,
    blocked_vxlan_and_vrrp_are_reported,
    missing_rules_and_a_crash_loop_are_reported,
    an_unstarted_learner_is_shown_and_removable,
    a_kube_proxy_that_never_syncs_is_rolled_back_on_the_first_node,
    a_misspelt_kubelet_key_is_reported_on_the_first_node,
    the_static_cpu_manager_policy_works_on_a_live_worker,
    a_node_rolls_back_automatically_after_the_run_is_killed,
    etcd_members_restart_sequentially_during_an_alarm,
    a_backup_taken_during_an_alarm_restores_a_healthy_cluster,
    defragmentation_clears_the_alarm,
    a_removed_master_does_not_rejoin_when_powered_on,
];

const SMALL_QUOTA: &str = "quota-backend-bytes = 16777216";

fn create_lab() -> Lab {
    let masters = MASTERS.map(|name| format_node_table(name, "etcd master")).concat();
    let settings = format!("[api]\nvip = '{VIP}'\n[etcd.args]\n{SMALL_QUOTA}\n[rollout]\ntimeout = '1m'\n");
    let lab = Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION) + &settings + &masters + &format_node_table("w1", "worker")),
    );
    lab.deploy();
    lab
}

fn get_invocation_ids(lab: &Lab, nodes: &[&str], unit: &str) -> Vec<String> {
    nodes
        .iter()
        .map(|node| {
            lab.run_shell(node, &format!("systemctl show -p InvocationID {unit}")).assert_success().stdout
        })
        .collect()
}

fn get_status(lab: &Lab) -> Value {
    lab.run_kprov("status lab.toml --json").json()
}

#[track_caller]
fn assert_converged(lab: &Lab) {
    retry_until_success(|| {
        lab.retry_failed_backups();
        lab.run_kprov("status lab.toml")
    });
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
}

fn a_stale_inventory_keeps_the_unlisted_masters(lab: &Lab) {
    let before = (lab.map_nodes(Lab::snapshot_files), lab.map_nodes(Lab::snapshot_processes));
    let mut stale: toml::Table = lab.read_file("lab.toml").parse().unwrap();
    stale["nodes"]
        .as_array_mut()
        .unwrap()
        .retain(|node| ["m1", "w1"].contains(&node["name"].as_str().unwrap()));
    lab.write_file("stale.toml", &stale.to_string());
    lab.run_kprov("deploy stale.toml --yes")
        .assert_success()
        .assert_contains("m2 is in the cluster but not in the inventory");
    assert_eq!((lab.map_nodes(Lab::snapshot_files), lab.map_nodes(Lab::snapshot_processes)), before);
    assert_eq!(get_status(lab)["vip_holders"].as_array().unwrap().len(), 1);
}

fn a_saved_plan_covers_the_batch_size_and_the_gate(lab: &Lab) {
    let changed_inventory = lab.read_file("lab.toml") + "\n[kube_proxy.args]\nv = 1\n";
    let with_rollout =
        |settings: &str| changed_inventory.replace("[rollout]\n", &format!("[rollout]\n{settings}\n"));
    lab.write_file("gate.sh", "#!/bin/sh\n");
    lab.write_file("changed.toml", &with_rollout("batch = 1\ngate = 'gate.sh'"));
    lab.run_kprov("plan changed.toml -o saved.json").assert_success();
    for settings in ["batch = 50\ngate = 'gate.sh'", "batch = 1"] {
        lab.write_file("changed.toml", &with_rollout(settings));
        let result =
            lab.run_kprov("deploy changed.toml --plan saved.json --json").assert_exit_status(1).json();
        assert_eq!(result["error"]["code"], "plan_changed");
    }
}

fn a_backup_uses_an_intact_master_and_deploy_repairs_the_record(lab: &Lab) {
    let read_record =
        |lab: &Lab, master| lab.run_shell(master, "cat /var/lib/kprov/cluster.json").assert_success().stdout;
    let (record, processes) = (read_record(lab, "m1"), lab.map_nodes(Lab::snapshot_processes));
    lab.run_shell("m1", ": >/var/lib/kprov/cluster.json").assert_success();
    lab.run_kprov("backup lab.toml -o intact --plaintext").assert_success();
    let archive = std::process::Command::new("tar")
        .args(["xOf", "intact", "cluster.json"])
        .current_dir(lab.home())
        .output();
    assert_eq!(archive.unwrap().stdout, record.as_bytes());
    lab.run_shell("m1", "systemctl start kprov-backup").assert_exit_status(1);
    lab.run_kprov("status lab.toml").assert_exit_status(1).assert_contains("cluster.json is damaged");
    lab.deploy();
    assert_eq!(read_record(lab, "m1"), record);
    lab.run_shell("m1", "systemctl start kprov-backup").assert_success();

    MASTERS.iter().for_each(|master| {
        drop(lab.run_shell(master, "truncate -s 100 /var/lib/kprov/cluster.json").assert_success())
    });
    lab.run_kprov("backup lab.toml -o none --plaintext")
        .assert_exit_status(1)
        .assert_contains("kprov deploy");
    lab.deploy();
    assert_eq!(MASTERS.map(|master| read_record(lab, master)), [&record; 3].map(String::clone));
    assert_eq!(lab.map_nodes(Lab::snapshot_processes), processes);
}

fn lost_node_and_part_records_are_rebuilt(lab: &Lab) {
    let read_records = |lab: &Lab, node: &str| {
        lab.run_shell(node, "cd /var/lib/kprov; cat node.json parts/*").assert_success().stdout
    };
    let before = (lab.map_nodes(read_records), lab.map_nodes(Lab::snapshot_processes));
    lab.run_shell("w1", "cd /var/lib/kprov; truncate -s 20 node.json parts/kubelet.json").assert_success();
    lab.run_shell("m2", "cd /var/lib/kprov; rm node.json parts/kube-apiserver.json; : >parts/etcd.json")
        .assert_success();
    lab.run_kprov("status lab.toml").assert_exit_status(1).assert_contains("node.json is damaged or missing");
    lab.deploy();
    assert_eq!((lab.map_nodes(read_records), lab.map_nodes(Lab::snapshot_processes)), before);
    assert_converged(lab);
}

fn blocked_vxlan_and_vrrp_are_reported(lab: &Lab) {
    lab.run_kprov("verify lab.toml --only w1").assert_success();
    let rules = "nft 'add table ip blocked; add chain ip blocked in { type filter hook input priority 0; }
        add rule ip blocked in udp dport 4789 drop; add rule ip blocked in ip protocol 112 drop'";
    lab.map_nodes(|lab, node| lab.run_shell(node, rules).assert_success().stdout);
    wait_until("every master holds the VIP", || get_status(lab)["vip_holders"] == serde_json::json!(MASTERS));
    lab.run_kprov("status lab.toml")
        .assert_exit_status(1)
        .assert_contains("m1, m2, m3 all hold the VIP; allow VRRP")
        .assert_contains("VXLAN packets from m3 do not arrive");
    let result = lab.deploy();
    let check = result["cluster_items"].as_array().unwrap().last().unwrap();
    assert_eq!(
        (&check["role"], &check["status"], &check["skipped"]),
        (&"check".into(), &"successful".into(), &true.into())
    );
    lab.run_kprov("result").assert_success().assert_contains("skipped");
    lab.run_kprov("verify lab.toml")
        .assert_exit_status(1)
        .assert_contains("all hold the VIP")
        .assert_contains("cannot reach pods on");
    lab.map_nodes(|lab, node| lab.run_shell(node, "nft delete table ip blocked").assert_success().stdout);
    lab.run_kprov("deploy lab.toml").assert_success().assert_not_contains("skipped");
}

fn missing_rules_and_a_crash_loop_are_reported(lab: &Lab) {
    lab.run_shell("w1", "systemctl stop kprov-network.timer kprov-repair.timer kprov-network kprov-repair")
        .assert_success();
    // A running kube-proxy would restore its table when the last check's Service is deleted.
    lab.run_shell(
        "w1",
        "systemctl kill -s STOP kube-proxy; ip route flush proto 107; nft delete table ip kube-proxy",
    )
    .assert_success();
    lab.run_kprov("status lab.toml")
        .assert_exit_status(1)
        .assert_contains("routes to 0 of 3")
        .assert_contains("rules of Services or host ports are missing");
    lab.run_shell("w1", "echo broken >/var/lib/kubelet/config.yaml; systemctl restart kube-proxy kubelet")
        .assert_success();
    wait_until("the crash loop is shown", || {
        lab.run_kprov("status lab.toml")
            .assert_exit_status(1)
            .stdout
            .contains("kubelet.service keeps exiting")
    });
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    assert_converged(lab);
}

fn an_unstarted_learner_is_shown_and_removable(lab: &Lab) {
    retry_until_success(|| {
        lab.run_kprov("etcdctl lab.toml -- member add m9 --learner --peer-urls https://192.0.2.19:2380")
    });
    let report = lab.run_kprov("etcd lab.toml status --json").assert_exit_status(1).json();
    let (voter, learner) = (&report["members"][0], &report["members"][3]);
    assert_eq!((&learner["state"], &learner["is_learner"]), (&"unstarted".into(), &true.into()));
    let remove_arguments = format!("remove-member {}", learner["id"].as_str().unwrap());
    lab.run_kprov("status lab.toml").assert_exit_status(1).assert_contains(&remove_arguments);
    lab.run_kprov(&format!("etcd lab.toml remove-member {} --yes", voter["id"].as_str().unwrap()))
        .assert_exit_status(1)
        .assert_contains("is serving");
    lab.run_kprov(&format!("etcd lab.toml {remove_arguments}"))
        .assert_exit_status(1)
        .assert_contains("--yes");
    lab.run_kprov(&format!("etcd lab.toml {remove_arguments} --yes")).assert_success();
    lab.run_kprov("etcd lab.toml status")
        .assert_success()
        .assert_contains("leader")
        .assert_contains("16.0 MiB");
}

/// Deploys `setting`, which must fail on m1 and be rolled back before `unit` restarts on another node.
/// Returns the error's reason.
#[track_caller]
fn deploy_bad_setting(lab: &Lab, setting: &str, unit: &str) -> String {
    let other_nodes = ["m2", "m3", "w1"];
    let before = get_invocation_ids(lab, &other_nodes, unit);
    lab.append_to_inventory(setting);
    let result = lab.run_kprov("deploy lab.toml --yes --json").assert_exit_status(1).json();
    assert_eq!(result["error"]["code"], "rolled_back", "{result:#}");
    assert_eq!(get_invocation_ids(lab, &other_nodes, unit), before);
    lab.edit_inventory(setting, "");
    assert_converged(lab);
    result["error"]["reason"].as_str().unwrap().into()
}

fn a_kube_proxy_that_never_syncs_is_rolled_back_on_the_first_node(lab: &Lab) {
    let reason =
        deploy_bad_setting(lab, "\n[kube_proxy.args]\nmaster = 'https://127.0.0.1:6445'\n", "kube-proxy");
    // kube-proxy 1.34 opens no port until it has read its Node. The simulator covers a kube-proxy that
    // responds to health checks but never syncs.
    assert!(reason.starts_with("m1/kube-proxy: kube-proxy.service did not become healthy"), "{reason}");
}

fn a_misspelt_kubelet_key_is_reported_on_the_first_node(lab: &Lab) {
    let reason =
        deploy_bad_setting(lab, "\n[kubelet.config]\nsystemReserverd = { cpu = '100m' }\n", "kubelet");
    assert!(reason.contains("`systemReserverd`"), "{reason}");
}

fn the_static_cpu_manager_policy_works_on_a_live_worker(lab: &Lab) {
    lab.edit_inventory("name = \"w1\"", "name = \"w1\"\nkubelet.config.cpuManagerPolicy = 'static'");
    lab.run_kprov("deploy lab.toml --yes").assert_success().assert_contains("w1/drain");
    lab.run_shell("w1", "cat /var/lib/kubelet/cpu_manager_state")
        .assert_success()
        .assert_contains("\"policyName\":\"static\"");
    assert_converged(lab);
}

fn a_node_rolls_back_automatically_after_the_run_is_killed(lab: &Lab) {
    let (setting, other_nodes) = ("\n[apiserver.args]\nno-such-flag = 1\n", ["m2", "m3"]);
    let before = get_invocation_ids(lab, &other_nodes, "kube-apiserver");
    lab.append_to_inventory(setting);
    let mut deploy = lab.spawn_kprov("deploy lab.toml --yes");
    retry_until_success(|| {
        lab.run_shell("m1", "grep -q no-such-flag /etc/systemd/system/kube-apiserver.service")
    });
    deploy.kill().unwrap();
    wait_for_exit(deploy);
    retry_until_success(|| {
        lab.run_shell(
            "m1",
            "test -e /run/kprov/kube-apiserver.rolled-back; curl -sSfk https://127.0.0.1:6443/readyz",
        )
    });
    assert_eq!(get_invocation_ids(lab, &other_nodes, "kube-apiserver"), before);
    lab.edit_inventory(setting, "");
    assert_converged(lab);
}

/// Overwrites one etcd key until its revisions fill the backend quota.
fn raise_no_space_alarm(lab: &Lab) {
    let put_script = "cd /etc/kubernetes/pki/etcd; head -c 500000 /dev/zero | tr '\\0' x |
        etcdctl --cacert ca.crt --cert healthcheck-client.crt --key healthcheck-client.key put filler";
    wait_until("etcd is full", || lab.run_shell("m1", put_script).stderr.contains("database space exceeded"));
}

fn etcd_members_restart_sequentially_during_an_alarm(lab: &Lab) {
    raise_no_space_alarm(lab);
    lab.run_kprov("status lab.toml")
        .assert_exit_status(1)
        .assert_contains("the NOSPACE alarm is raised")
        .assert_not_contains("quorum");
    lab.run_kprov("backup lab.toml -o alarmed --plaintext").assert_success();
    lab.run_kprov("etcd lab.toml disarm").assert_exit_status(1).assert_contains("cannot be cleared");
    let before = get_invocation_ids(lab, &MASTERS, "etcd");

    lab.edit_inventory(SMALL_QUOTA, "quota-backend-bytes = '8GB'");
    assert_eq!(
        lab.run_kprov("deploy lab.toml --json").assert_exit_status(1).json()["error"]["code"],
        "confirmation_required"
    );
    lab.run_kprov("deploy lab.toml --yes").assert_exit_status(1).assert_contains("etcd was rolled back");
    assert_eq!(get_invocation_ids(lab, &MASTERS[1..], "etcd"), before[1..]);

    lab.edit_inventory("'8GB'", "67108864");
    lab.run_kprov("plan lab.toml").assert_success().assert_contains("in order: m1/etcd, m2/etcd, m3/etcd");
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    assert_converged(lab);
}

fn a_backup_taken_during_an_alarm_restores_a_healthy_cluster(lab: &Lab) {
    lab.edit_inventory("quota-backend-bytes = 67108864", SMALL_QUOTA);
    lab.run_kprov("restore lab.toml alarmed --confirm test-lab").assert_success();
    lab.run_kubectl("create configmap after-restore").assert_success();
    assert_converged(lab);
}

fn defragmentation_clears_the_alarm(lab: &Lab) {
    raise_no_space_alarm(lab);
    let report = lab.run_kprov("etcd lab.toml status --json").assert_exit_status(1).json();
    let leader =
        report["members"].as_array().unwrap().iter().find(|member| member["is_leader"] == true).unwrap();
    let output = lab.run_kprov("etcd lab.toml defrag").assert_success().stderr;
    let defragmented: Vec<_> = output.lines().filter(|line| line.ends_with("/defragment: done")).collect();
    assert_eq!(defragmented.len(), 3, "{output}");
    assert!(defragmented[2].contains(leader["name"].as_str().unwrap()), "{output}");
    lab.run_kprov("etcd lab.toml status").assert_success().assert_contains("alarms: none");
    retry_until_success(|| lab.run_kubectl("create configmap after-defragmentation"));
}

fn a_removed_master_does_not_rejoin_when_powered_on(lab: &Lab) {
    lab.control_machines("stop", "m1");
    retry_until_success(|| lab.run_kubectl("wait node m1 --for condition=Ready=Unknown"));
    lab.run_kprov("remove lab.toml m1 --yes").assert_success();
    lab.control_machines("start", "m1");
    retry_until_success(|| lab.run_shell("m1", "curl -sSfk https://127.0.0.1:6443/readyz"));
    // The other masters have revoked its kubelet. Its own API server has not, and applies the admission policy.
    for (server, expected_error) in
        [("192.0.2.12", "this-credential-was-revoked"), ("127.0.0.1", "this node was removed")]
    {
        let register_script = format!(
            "echo '{{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {{\"name\": \"m1\"}}}}' |
             kubectl --kubeconfig /etc/kubernetes/kubelet.conf --server https://{server}:6443 create --raw /api/v1/nodes -f -"
        );
        lab.run_shell("m1", &register_script).assert_exit_status(1).assert_contains(expected_error);
    }
    retry_until_success(|| {
        lab.run_shell("m1", "journalctl -b -u kubelet | grep -q 'Unable to register node'")
    });
    lab.run_shell("m1", "/usr/libexec/keepalived/kprov-api-is-ready").assert_exit_status(1);
    lab.run_shell("m1", "ip -4 address").assert_success().assert_not_contains(VIP);
    lab.run_kubectl("get nodes").assert_success().assert_not_contains("m1");
    lab.run_kprov("status lab.toml").assert_exit_status(1).assert_contains("Removed nodes: m1");
}
