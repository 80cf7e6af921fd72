//! Backups, and recovery from wiped machines, a lost quorum, expired certificates and a reset.

use std::{fs, process::Command};

use crate::{
    credentials::{assert_accepted, assert_denied, issue_kubeconfig, list_kubeconfigs},
    lab::{CURRENT_VERSION, Lab, VIP, format_cluster_tables, format_node_table},
    subprocess::{retry_until_success, run_command, wait_until},
};

crate::scenario![
    backups_are_private_and_invalid_ones_are_rejected_before_any_restart,
    a_lost_quorum_is_restored_from_a_scheduled_backup,
    a_backup_is_restored_to_blank_machines_with_new_addresses,
    expired_certificates_are_renewed_with_the_api_down,
    reset_fails_on_a_busy_mount_and_preserves_user_data,
    deploy_after_reset_creates_a_new_cluster,
];

fn create_lab() -> Lab {
    let settings = format!(
        "[api]\nvip = '{VIP}'\n[backup]\nevery = '1m'\nkeep = 2\ncommand = 'cp \"$1\" /srv/away.tar.gz'\n"
    );
    let lab = Lab::with_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + &settings
            + &format_node_table("m1", "etcd master")
            + &format_node_table("e1", "etcd")
            + &format_node_table("e2", "etcd")
            + &format_node_table("w1", "worker")),
    );
    lab.deploy();
    lab.deploy_hello_app();
    lab.run_kubectl("create secret generic marker --from-literal=key=precious").assert_success();
    fs::copy(lab.kubeconfig_path(), lab.path("old.kubeconfig")).unwrap();
    ["early", "late"].into_iter().for_each(|user| issue_kubeconfig(&lab, user, &format!("--user {user}")));
    lab.run_kprov("credentials lab.toml revoke early").assert_success();
    lab
}

/// Asserts that the original kubeconfig, Secret and workload still work, and that the plan is empty.
#[track_caller]
fn assert_recovered(lab: &Lab) {
    let kubeconfig_flag = "--kubeconfig old.kubeconfig";
    lab.run_kubectl(&format!(
        "{kubeconfig_flag} get secret marker -o go-template='{{{{.data.key|base64decode}}}}'"
    ))
    .assert_success()
    .assert_contains("precious");
    retry_until_success(|| {
        lab.run_kubectl(&format!(
            "{kubeconfig_flag} exec deployment/hello -- timeout 3 wget -qO- http://hello"
        ))
    });
    lab.assert_ready("m1 w1");
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
}

fn backups_are_private_and_invalid_ones_are_rejected_before_any_restart(lab: &Lab) {
    lab.run_kprov("backup lab.toml -o none").assert_exit_status(1).assert_contains("--recipient");
    run_command(
        Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(lab.path("key")),
    )
    .assert_success();
    run_command(lab.build_command("backup lab.toml -o sealed --recipient").arg(lab.read_file("key.pub")))
        .assert_success();
    run_command(lab.build_command("backup lab.toml -o worded").env("KPROV_BACKUP_PASSPHRASE", "open sesame"))
        .assert_success();
    lab.run_kprov("backup lab.toml -o plain --plaintext").assert_success();
    lab.run_kprov("backup lab.toml -o plain --plaintext")
        .assert_exit_status(1)
        .assert_contains("never overwrites");
    run_command(Command::new("stat").args(["-c%a", "sealed", "plain"]).current_dir(lab.home()))
        .assert_success()
        .assert_contains("600\n600\n");

    for backup_name in ["sealed", "plain"] {
        let bytes = fs::read(lab.path(backup_name)).unwrap();
        assert_eq!(bytes.starts_with(b"age-encryption.org/"), backup_name == "sealed");
        fs::write(lab.path(&format!("{backup_name}-cut")), &bytes[..bytes.len() - 5]).unwrap();
    }
    let change_cluster_id_script = "mkdir x; tar xf plain -C x; sed -i 's/\"id\":\"./\"id\":\"x/' x/cluster.json; tar czf foreign -C x backup.json cluster.json peers etcd.db";
    run_command(Command::new("sh").args(["-ec", change_cluster_id_script]).current_dir(lab.home()))
        .assert_success();
    let before = (lab.map_nodes(Lab::snapshot_processes), lab.map_nodes(Lab::snapshot_files));
    for (file, expected_error) in [
        ("sealed-cut", "the file is truncated"),
        ("plain-cut", "the file is truncated"),
        ("inventory.toml", "not a kprov backup"),
        ("foreign", "another cluster"),
        ("worded", "passphrase"),
    ] {
        lab.run_kprov(&format!("restore lab.toml {file} --confirm test-lab --identity key"))
            .assert_exit_status(1)
            .assert_contains(expected_error);
    }
    lab.run_kprov("restore lab.toml sealed --confirm test-lab")
        .assert_exit_status(1)
        .assert_contains("--identity");
    assert_eq!((lab.map_nodes(Lab::snapshot_processes), lab.map_nodes(Lab::snapshot_files)), before);
}

fn a_lost_quorum_is_restored_from_a_scheduled_backup(lab: &Lab) {
    retry_until_success(|| lab.run_shell("m1", "test -e /srv/away.tar.gz"));
    lab.run_shell("m1", "for n in 1 2; do sleep 1; systemctl start kprov-backup; done; test $(ls -A /var/backups/kprov | wc -l) = 2").assert_success();
    fs::write(
        lab.path("scheduled"),
        lab.build_command("lab exec lab.toml m1 -- cat /srv/away.tar.gz").output().unwrap().stdout,
    )
    .unwrap();
    let create_configmap_and_get_revision = |name| {
        lab.run_kubectl(&format!("create configmap {name} -o jsonpath={{.metadata.resourceVersion}}"))
            .assert_success()
            .stdout
            .parse::<u64>()
            .unwrap()
    };
    let revision_before_restore = create_configmap_and_get_revision("too-late");
    lab.run_kubectl("create service clusterip too-late --tcp 80").assert_success();
    retry_until_success(|| lab.run_shell("w1", "nft list table ip kube-proxy | grep -q 'default/too-late'"));

    lab.run_kprov("credentials lab.toml revoke late").assert_success();
    lab.control_machines("wipe", "e1");
    lab.control_machines("stop", "e2");
    let before = lab.snapshot_core_services("m1");
    lab.run_kprov("restore lab.toml scheduled --confirm test-lab")
        .assert_exit_status(1)
        .assert_contains("needs every master and etcd node, and cannot use e2");
    assert_eq!(lab.snapshot_core_services("m1"), before);
    lab.control_machines("wipe", "e2");
    lab.run_kprov("restore lab.toml scheduled --confirm test-lab").assert_success();
    assert_recovered(lab);
    assert_denied(lab, "m1", "late");
    assert!(create_configmap_and_get_revision("too-late") > revision_before_restore);
    // kube-proxy's watch ran throughout, and it must drop the Service that was created after the backup.
    wait_until("kube-proxy has removed the Service's rules", || {
        !lab.run_shell("w1", "nft list table ip kube-proxy")
            .assert_success()
            .stdout
            .contains("default/too-late")
    });
    lab.run_shell("m1", "ls -d /var/lib/etcd/member.before-*/snap/db").assert_success();
}

fn a_backup_is_restored_to_blank_machines_with_new_addresses(lab: &Lab) {
    lab.control_machines("stop", "e1 e2");
    lab.edit_inventory(&(format_node_table("e1", "etcd") + &format_node_table("e2", "etcd")), "");
    lab.set_inventory(
        &lab.read_file("inventory.toml")
            .replace("192.0.2.11", "192.0.2.111")
            .replace("192.0.2.21", "192.0.2.121"),
    );
    lab.control_machines("wipe", "m1 w1");
    lab.run_kprov("restore lab.toml sealed --identity key --confirm test-lab")
        .assert_success()
        .assert_contains("no master has a list of revocations, and any made after");
    assert_recovered(lab);
    assert_denied(lab, "m1", "early");
    assert_accepted(lab, "m1", "late");
    assert_eq!(list_kubeconfigs(lab), ["kubernetes-admin valid", "early revoked", "late valid"]);
}

fn expired_certificates_are_renewed_with_the_api_down(lab: &Lab) {
    lab.edit_inventory("name = \"test\"", "name = \"test\"\ncertificate_lifetime = '2m'");
    lab.run_kprov("certs lab.toml --renew --yes").assert_success();
    lab.control_machines("stop", "w1");
    wait_until("the certificates have expired", || {
        !lab.run_kprov("certs lab.toml")
            .stdout
            .lines()
            .any(|line| line.contains("(in ") && line.contains("minute"))
    });
    lab.control_machines("stop", "m1");
    lab.control_machines("start", "m1 w1");
    lab.edit_inventory("\ncertificate_lifetime = '2m'", "");
    lab.run_kprov("status lab.toml")
        .assert_exit_status(1)
        .assert_contains("certificates have expired")
        .assert_contains("API: down");
    issue_kubeconfig(lab, "offline", "--user offline");
    lab.run_kprov("deploy lab.toml").assert_exit_status(1).assert_contains("--yes");
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    assert_recovered(lab);
    assert_accepted(lab, "m1", "offline");
}

fn reset_fails_on_a_busy_mount_and_preserves_user_data(lab: &Lab) {
    let volume = "/var/lib/kubelet/plugins/csi/my volume";
    let script = format!(
        "mkdir -p /srv/data '{volume}' /var/lib/kubelet/mine; echo kept >/srv/data/file; mount --bind /srv/data '{volume}'
        mount -t tmpfs mine /var/lib/kubelet/mine; echo kept >/var/lib/kubelet/mine/file
        systemd-run -q -u user -p WorkingDirectory='{volume}' sleep 9999
        nft 'add table ip mine; add chain ip mine in {{ type filter hook input priority 0; policy drop; }}; add rule ip mine in tcp dport 22 accept'"
    );
    lab.run_shell("w1", &script).assert_success();
    let firewall_rules = lab.run_shell("w1", "nft list table ip mine").assert_success().stdout;
    lab.run_kprov("reset lab.toml --confirm test-lab")
        .assert_exit_status(1)
        .assert_contains("my volume cannot be unmounted");
    lab.run_shell("w1", "cat /srv/data/file; systemctl stop user").assert_success();
    interrupt_wipe_after_restoring_a_file(lab);
    lab.run_kprov("reset lab.toml --confirm test-lab").assert_success();
    assert_eq!(
        lab.run_shell(
            "w1",
            "cat /etc/replaced /srv/data/file /var/lib/kubelet/mine/file; ls /var/lib/kubelet"
        )
        .assert_success()
        .stdout,
        "kept\nkept\nkept\nmine\n"
    );
    assert_eq!(
        lab.run_shell("w1", "nft list ruleset; nft delete table ip mine").assert_success().stdout,
        firewall_rules
    );
    lab.run_shell("m1", "ip address; ls /etc /var/lib /opt /usr/local/bin")
        .assert_success()
        .assert_not_contains(VIP)
        .assert_not_contains("kube")
        .assert_not_contains("kprov")
        .assert_not_contains("etcd");
}

/// Makes a reset fail while it deletes w1's records, after it has restored a file that kprov had replaced.
fn interrupt_wipe_after_restoring_a_file(lab: &Lab) {
    let script =
        "cd /var/lib/kprov; mkdir -p original/etc; echo kept >original/etc/replaced; echo new >/etc/replaced
        echo /etc/replaced >>made.v1; mount --bind made.v1 made.v1";
    lab.run_shell("w1", script).assert_success();
    lab.run_kprov("reset lab.toml --confirm test-lab").assert_exit_status(1).assert_contains("made.v1");
    lab.run_shell("w1", "grep -x kept /etc/replaced && umount /var/lib/kprov/made.v1").assert_success();
}

fn deploy_after_reset_creates_a_new_cluster(lab: &Lab) {
    lab.deploy();
    lab.assert_ready("m1 w1");
    lab.run_kubectl("get secret marker").assert_exit_status(1).assert_contains("NotFound");
    lab.run_kubectl("--kubeconfig old.kubeconfig get nodes").assert_exit_status(1);
}
