//! Three masters with etcd behind a VIP, and two workers with the ingress behind another.

use crate::{
    ingress_vip,
    lab::{
        INGRESS_VIP, Lab, VIP, format_cluster_tables, format_node_table, format_rows, get_busybox_image,
        is_unchanged,
    },
    rolling,
    subprocess::{self, retry_until_success, run_command},
};

crate::scenario![
    deploy_with_a_stopped_master_changes_no_node,
    deploy_with_a_stopped_worker_fails_only_its_row,
    the_worker_joins_later_without_restarts_on_other_nodes,
    a_second_deploy_changes_nothing,
    deploy_waits_for_a_node_lock_held_by_another_run,
    rolling::an_unsafe_upgrade_is_rejected_before_any_restart,
    rolling::an_upgrade_waits_at_the_gate_and_resumes_without_downtime,
    rolling::an_invalid_flag_is_rolled_back_on_the_first_master,
    rolling::a_rolling_reboot_causes_no_downtime,
    ingress_vip::an_ingress_settings_rollout_causes_no_downtime,
    ingress_vip::the_ingress_vip_moves_after_a_power_cut,
    the_cluster_tolerates_power_loss_of_the_vip_holder,
    the_cluster_recovers_from_power_loss_of_all_nodes,
    rolling::a_blocked_drain_reports_the_disruption_budget_and_uncordons,
];

pub const MASTERS: [&str; 3] = ["m1", "m2", "m3"];

fn create_lab() -> Lab {
    let masters = MASTERS.map(|name| format_node_table(name, "etcd master")).concat();
    Lab::with_inventory(&format!(
        "{}\n[api]\nvip = \"{VIP}\"\n\n[ingress]\nvip = \"{INGRESS_VIP}\"\n{masters}{}{}",
        format_cluster_tables(rolling::PREVIOUS_VERSION),
        format_node_table("w1", "worker ingress"),
        format_node_table("w2", "worker ingress")
    ))
}

fn deploy_with_a_stopped_master_changes_no_node(lab: &Lab) {
    lab.control_machines("stop", "m2");
    let before = lab.map_nodes(Lab::snapshot_files);
    let result = lab.run_kprov("deploy lab.toml --json").assert_exit_status(1).json();
    for row in format_rows(&result) {
        assert!(row.ends_with(if row.contains("m2") { "failed" } else { "aborted" }), "{result:#}");
    }
    assert!(result["items"][0]["error"]["reason"].as_str().unwrap().contains("m2"), "{result:#}");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before);
    lab.control_machines("start", "m2");
}

fn deploy_with_a_stopped_worker_fails_only_its_row(lab: &Lab) {
    lab.control_machines("stop", "w2");
    let result = lab.run_kprov("deploy lab.toml --json").assert_exit_status(1).json();
    let masters =
        ["etcd", "master"].map(|role| MASTERS.map(|name| format!("{role} {name} successful"))).concat();
    assert_eq!(format_rows(&result)[..6], masters, "{result:#}");
    assert_eq!(
        format_rows(&result)[6..],
        ["worker w1 successful", "worker w2 failed", "ingress w1 successful", "ingress w2 failed"]
    );
    assert_ne!(result["items"][7]["error"]["fix"], "");
    assert!(
        result["cluster_items"].as_array().unwrap().iter().all(|row| row["status"] == "successful"),
        "{result:#}"
    );
}

fn the_worker_joins_later_without_restarts_on_other_nodes(lab: &Lab) {
    let snapshot_other_nodes = || ["m1", "m2", "m3", "w1"].map(|node| lab.snapshot_processes(node));
    let before = snapshot_other_nodes();
    lab.control_machines("start", "w2");
    lab.deploy();
    assert_eq!(snapshot_other_nodes(), before);
    lab.assert_ready("m1 m2 m3 w1 w2");
    crate::single_node::assert_kubectl_reaches_pods(lab);
    lab.run_kubectl("get node m2 -o jsonpath={.spec.taints[*].key}")
        .assert_success()
        .assert_contains("node-role.kubernetes.io/control-plane");
    lab.run_shell(
        "w1",
        "find /etc/kubernetes /var/lib/kprov -name '*ca.key' -o -name sa.key -o -name cluster.json",
    )
    .assert_success()
    .assert_not_contains("/");
}

fn a_second_deploy_changes_nothing(lab: &Lab) {
    let before = (lab.map_nodes(Lab::snapshot_files), lab.map_nodes(Lab::snapshot_processes));
    assert!(is_unchanged(&lab.deploy()));
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before.0);

    // Another computer has no saved state, so its deploy issues a kubeconfig, which the masters record.
    let mut reversed: toml::Table = lab.read_file("lab.toml").parse().unwrap();
    reversed["nodes"].as_array_mut().unwrap().reverse();
    lab.write_file("empty/reversed.toml", &reversed.to_string());
    let result = run_command(subprocess::build_kprov_command(&lab.path("empty")).args([
        "deploy",
        "reversed.toml",
        "--json",
    ]))
    .assert_success()
    .json();
    assert!(is_unchanged(&result), "{result:#}");
    assert_eq!(crate::credentials::list_kubeconfigs(lab), ["kubernetes-admin valid"; 2]);
    let list_other_files = |snapshots: &[String]| -> Vec<String> {
        let lines = snapshots.iter().flat_map(|snapshot| snapshot.lines());
        lines.filter(|line| !line.starts_with("/var/lib/kprov/kubeconfigs.jsonl ")).map(Into::into).collect()
    };
    assert_eq!(list_other_files(&lab.map_nodes(Lab::snapshot_files)), list_other_files(&before.0));
    assert_eq!(lab.map_nodes(Lab::snapshot_processes), before.1);
}

fn deploy_waits_for_a_node_lock_held_by_another_run(lab: &Lab) {
    // Simulate a second kprov that holds m3's node lock, and releases it after waiting three seconds for m1's.
    let hold_lock_script = "touch /run/rival; until pgrep -f ^flock.-w; do sleep 0.1; done; sleep 3.5";
    let lock_holder =
        lab.spawn_kprov(&format!("lab exec lab.toml m3 -- flock /run/kprov.lock sh -c '{hold_lock_script}'"));
    retry_until_success(|| lab.run_shell("m3", "test -e /run/rival"));
    lab.deploy();
    subprocess::wait_for_exit(lock_holder).assert_success();
}

fn the_cluster_tolerates_power_loss_of_the_vip_holder(lab: &Lab) {
    let has_vip = |master: &&str| {
        lab.run_shell(master, "ip -4 address").assert_success().stdout.contains(&format!("{VIP}/"))
    };
    let mut holder = None;
    subprocess::wait_until("a master has the VIP", || {
        holder = MASTERS.into_iter().find(has_vip);
        holder.is_some()
    });
    let master = holder.unwrap();
    lab.control_machines("stop", master);
    retry_until_success(|| {
        lab.run_shell(
            "w2",
            &format!("curl -sSf -m2 --cacert /etc/kubernetes/pki/ca.crt https://{VIP}:6443/readyz"),
        )
    });
    let create_command = format!(
        "create deployment without-{master} --image {} --request-timeout=5s -- sleep 9999",
        get_busybox_image()
    );
    subprocess::wait_until("the Deployment is created", || {
        lab.run_kubectl(&create_command).combined_output().contains(&format!("without-{master}"))
    });
    retry_until_success(|| {
        lab.run_kubectl(&format!("rollout status deployment/without-{master} --timeout=20s"))
    });
    lab.control_machines("start", master);
    retry_until_success(|| {
        lab.run_shell(
            master,
            "curl -sSf http://127.0.0.1:2381/health && curl -sSfk https://127.0.0.1:6443/readyz",
        )
    });
}

fn the_cluster_recovers_from_power_loss_of_all_nodes(lab: &Lab) {
    lab.control_machines("stop", "m1 m2 m3 w1 w2");
    lab.control_machines("start", "w2 w1 m3 m2 m1");
    retry_until_success(|| lab.fetch_page("shop.example.com")).assert_contains("through ingress");
    retry_until_success(|| lab.run_kubectl("exec deployment/hello -- timeout 3 wget -qO- http://hello"));
    // The Nodes still have their Ready status from before the power loss, so it does not show a recovery.
    retry_until_success(|| lab.run_kprov("status lab.toml"));
    lab.assert_ready("m1 m2 m3 w1 w2");
    assert!(is_unchanged(&lab.deploy()));
}
