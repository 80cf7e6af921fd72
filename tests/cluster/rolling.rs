//! Upgrades, rollbacks and reboots. These are steps of the `high_availability` scenario, unless noted otherwise.

use std::io::{BufRead, BufReader};

use crate::{
    clients,
    lab::{CURRENT_VERSION, Lab, format_cluster_tables},
    subprocess::{send_sigint, wait_for_exit, wait_until},
};

pub const PREVIOUS_VERSION: &str = "1.33.4";
const CLIENTS: [&str; 3] = ["api", "app", "ingress"];

pub fn an_unsafe_upgrade_is_rejected_before_any_restart(lab: &Lab) {
    let before = lab.map_nodes(Lab::snapshot_processes);
    lab.edit_inventory(&format_cluster_tables(PREVIOUS_VERSION), &format_cluster_tables(CURRENT_VERSION));
    lab.run_kubectl("patch pdb hello -p '{\"spec\":{\"minAvailable\":2}}'").assert_success();
    lab.run_kubectl("wait pdb hello --for jsonpath={.status.desiredHealthy}=2").assert_success();
    lab.run_kprov("deploy lab.toml --yes")
        .assert_exit_status(1)
        .assert_contains("the disruption budget default/hello never allows");
    lab.run_kubectl("patch pdb hello -p '{\"spec\":{\"minAvailable\":1}}'").assert_success();
    lab.run_kubectl("wait pdb hello --for jsonpath={.status.desiredHealthy}=1").assert_success();

    lab.run_kubectl(&format!(
        "run loner --image {} --overrides '{{\"spec\":{{\"nodeName\":\"w2\"}}}}' -- sleep 9999",
        crate::lab::get_busybox_image()
    ))
    .assert_success();
    lab.run_kprov("deploy lab.toml --yes")
        .assert_exit_status(1)
        .assert_contains("default/loner")
        .assert_contains("--delete-unmanaged-pods");
    lab.run_kprov("plan lab.toml --delete-unmanaged-pods")
        .assert_success()
        .assert_contains("lose the pod default/loner")
        .assert_contains("create a backup");
    lab.run_kubectl("delete pod loner --force").assert_success();
    lab.run_kprov("deploy lab.toml --yes --only worker")
        .assert_exit_status(1)
        .assert_contains("needs every master");
    lab.run_kprov("deploy lab.toml").assert_exit_status(1).assert_contains("--yes");
    assert_eq!(lab.map_nodes(Lab::snapshot_processes), before);
}

pub fn an_upgrade_waits_at_the_gate_and_resumes_without_downtime(lab: &Lab) {
    lab.write_file("gate.sh", "#!/bin/sh\n! kubectl get node w1 --no-headers | grep \"$(kubectl get configmap hold -o jsonpath={.data.at} || echo none)\"\n");
    lab.append_to_inventory("\n[rollout]\ngate = 'gate.sh'\n");
    clients::start_client_machine(lab);
    let get_etcd_version = || lab.run_kprov("status lab.toml --json").json()["items"][0]["version"].clone();
    let old_etcd_version = get_etcd_version();
    lab.run_kubectl("create configmap hold --from-literal at=v1.34").assert_success();
    clients::assert_clients_available_during(lab, &CLIENTS, "upgrade", || {
        let mut upgrade = lab.spawn_kprov("deploy lab.toml --yes");
        // No timeout here, because the upgrade takes minutes to reach this task on a busy host.
        let (mut stderr, mut output) = (BufReader::new(upgrade.stderr.take().unwrap()), String::new());
        while !output.ends_with("w1/uncordon: done\n") {
            assert_ne!(stderr.read_line(&mut output).unwrap(), 0, "the upgrade ended early:\n{output}");
        }
        wait_until("the rollout gate blocks w2", || {
            lab.run_kprov("logs").stdout.contains("w2/gate: waiting")
        });
        send_sigint(&upgrade);
        wait_for_exit(upgrade).assert_exit_status(130);
        lab.run_kubectl("get node w2").assert_success().assert_contains("v1.33");
        lab.run_kubectl("delete configmap hold").assert_success();
        lab.run_kprov("deploy lab.toml --yes")
            .assert_success()
            .assert_contains("w2/drain")
            .assert_not_contains("w1/drain")
            .assert_not_contains("kube-apiserver");
    });
    lab.run_kubectl("get nodes")
        .assert_success()
        .assert_not_contains("v1.33")
        .assert_not_contains("SchedulingDisabled");
    println!("  etcd went from {old_etcd_version} to {}", get_etcd_version());
    assert_ne!(get_etcd_version(), old_etcd_version);
    lab.run_shell("m1", "for file in /var/backups/kprov/*.tar.gz; do tar xOf $file backup.json; done")
        .assert_success()
        .assert_contains(PREVIOUS_VERSION);
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
    lab.edit_inventory(&format_cluster_tables(CURRENT_VERSION), &format_cluster_tables(PREVIOUS_VERSION));
    lab.run_kprov("deploy lab.toml --yes").assert_exit_status(1).assert_contains("cannot be downgraded");
    lab.edit_inventory(&format_cluster_tables(PREVIOUS_VERSION), &format_cluster_tables(CURRENT_VERSION));
}

pub fn an_invalid_flag_is_rolled_back_on_the_first_master(lab: &Lab) {
    let snapshot_other_masters =
        || ["m2", "m3"].map(|master| (lab.snapshot_processes(master), lab.snapshot_files(master)));
    let before = snapshot_other_masters();
    let setting = "\n[apiserver.args]\nmax-requests-inflihgt = 500\n";
    lab.append_to_inventory(setting);
    lab.run_kprov("deploy lab.toml --yes")
        .assert_exit_status(1)
        .assert_contains("unknown flag: --max-requests-inflihgt")
        .assert_contains("its previous files are back and it is healthy");
    assert_eq!(snapshot_other_masters(), before);
    lab.run_shell(
        "m1",
        "curl -sSfk https://127.0.0.1:6443/readyz; cat /etc/systemd/system/kube-apiserver.service",
    )
    .assert_success()
    .assert_not_contains("inflihgt");
    lab.edit_inventory(setting, "");
}

/// A step of the `separate_etcd` scenario.
pub fn a_worker_is_patched_and_rebooted(lab: &Lab) {
    let before = get_boot_ids(lab);
    lab.run_kprov("reboot lab.toml w2 --yes --run 'touch /srv/alone'")
        .assert_success()
        .assert_contains("w2/drain");
    assert_eq!(get_boot_ids(lab).iter().filter(|boot_id| !before.contains(boot_id)).count(), 1);
    lab.run_shell("w2", "cat /srv/alone").assert_success();
    lab.run_kubectl("get node w2")
        .assert_success()
        .assert_not_contains("SchedulingDisabled")
        .assert_not_contains("NotReady");
}

fn get_boot_ids(lab: &Lab) -> Vec<String> {
    lab.map_nodes(|lab, node| {
        lab.run_shell(node, "cat /proc/sys/kernel/random/boot_id").assert_success().stdout
    })
}

pub fn a_rolling_reboot_causes_no_downtime(lab: &Lab) {
    let before = get_boot_ids(lab);
    clients::assert_clients_available_during(lab, &CLIENTS, "reboot", || {
        drop(lab.run_kprov("reboot lab.toml --yes --run 'echo $0 >/srv/patched'").assert_success())
    });
    // Only the client machine c1 keeps its boot ID.
    assert_eq!(get_boot_ids(lab).iter().filter(|boot_id| before.contains(boot_id)).count(), 1);
    lab.run_shell("w2", "cat /srv/patched").assert_success();
    lab.run_kubectl("get nodes")
        .assert_success()
        .assert_not_contains("SchedulingDisabled")
        .assert_not_contains("NotReady");
}

pub fn a_blocked_drain_reports_the_disruption_budget_and_uncordons(lab: &Lab) {
    lab.edit_inventory("gate = 'gate.sh'", "timeout = '1m'");
    lab.edit_inventory("name = \"w2\"", "name = \"w2\"\nmaintenance = true");
    lab.run_kubectl("cordon w2").assert_success();
    lab.run_kprov("reboot lab.toml worker --yes")
        .assert_exit_status(1)
        .assert_contains("w2 is in maintenance")
        .assert_contains("w1 was not drained")
        .assert_contains("disruption budget hello");
    lab.run_kubectl("get node w1").assert_success().assert_not_contains("SchedulingDisabled");
    lab.control_machines("stop", "w2");
    lab.deploy();
    lab.run_kubectl("get node w2").assert_success().assert_contains("SchedulingDisabled");
}
