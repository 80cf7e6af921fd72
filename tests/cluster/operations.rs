//! Routine operations on hardened, non-default machines: secrets, escaping, drift, saved plans, locking and
//! rollback.

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table, is_unchanged},
    subprocess::{retry_until_success, send_sigint, wait_for_exit, wait_until},
};

crate::scenario![
    deploy_succeeds_on_hardened_machines_with_login_output,
    secrets_do_not_leak_into_output_or_readable_files,
    special_characters_in_settings_are_preserved,
    each_kind_of_drift_is_reported_and_repaired,
    a_saved_plan_is_applied_only_if_unchanged,
    a_concurrent_deploy_is_rejected_and_ctrl_c_waits_for_the_restart,
    a_setting_that_breaks_the_runtime_is_rolled_back_on_the_first_node,
    a_rollout_stops_at_the_first_not_ready_node,
    changes_to_immutable_settings_are_rejected,
    status_reports_node_health_with_the_api_down,
    an_existing_cluster_is_never_bootstrapped_again,
];

/// Part of every secret in the inventory, so that a search for it finds any leak.
const SECRET_MARKER: &str = "MARKER-7f3a";
/// Text that a shell, systemd or a template would alter if kprov did not escape it.
const SPECIAL_CHARACTERS: &str = r#"it's "$(touch /srv/pwned)" `id` 100%s %H {{ cluster.name }} ${HOME} \n"#;

fn create_lab() -> Lab {
    let lab = Lab::new();
    let [single_line, multi_line] =
        [SPECIAL_CHARACTERS.to_owned(), format!("{SPECIAL_CHARACTERS}\n- second: line")]
            .map(|text| serde_json::json!(text));
    let settings = format!(
        r#"
[proxy]
http = "http://someone:proxy-{SECRET_MARKER}@192.0.2.99:3128"

[registries."registry.example.com"]
username = {single_line}
password = {{ file = "registry-password" }}

[apiserver]
files."/etc/kubernetes/webhook.conf" = "webhook.conf"

[controller_manager.args]
cluster-name = {single_line}

[kubelet.config]
providerID = {single_line}

[containerd.config.plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
pod_annotations = [{multi_line}]

[backup]
command = "printf %s '$(not run) {{{{ x }}}}' >/srv/copied # {SECRET_MARKER}"

[groups.noted.annotations]
note = {multi_line}
"#
    );
    lab.write_file("registry-password", &format!("registry-{SECRET_MARKER}"));
    lab.write_file("sudo-password", &format!("sudo-{SECRET_MARKER}"));
    lab.write_file("webhook.conf", &format!("token: file-{SECRET_MARKER}\n"));
    lab.write_file(".kube/config", "the user's own");
    lab.set_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + &settings
            + &format_node_table("m1", "etcd master")
            + &format_node_table("w1", "worker")
            + "groups = ['noted']\n"),
    );
    let script = format!(
        "useradd -m ops -G sudo; echo ops:sudo-{SECRET_MARKER} | chpasswd; install -D -o ops /root/.ssh/authorized_keys /home/ops/.ssh/authorized_keys
        echo 'echo welcome; export https_proxy=http://192.0.2.98:1; false' >/home/ops/.bashrc
        echo 'AllowTcpForwarding no' >/etc/ssh/sshd_config.d/hard.conf; systemctl restart ssh
        mount -t tmpfs -o noexec hard /tmp; hostname SHARED.example.com; ip link set eth0 mtu 1400
        ip route add 198.19.255.1 dev eth0; ip link add side type bridge; ip address add 198.51.100.2/24 dev side; ip link set side up; ip route replace default via 198.51.100.1
        install -D /etc/resolv.conf /run/systemd/resolve/resolv.conf; echo 'nameserver 127.0.0.53' >/etc/resolv.conf
        mkdir -p /etc/containerd/conf.d
        printf '%s\\n' 'version = 3' '[plugins.\"io.containerd.cri.v1.runtime\".containerd.runtimes.gpu]' 'runtime_type = \"io.containerd.runc.v2\"' >/etc/containerd/conf.d/gpu.toml"
    );
    lab.map_nodes(|lab, node| lab.run_shell(node, &script).assert_success().stdout);
    lab.write_file(
        "lab.toml",
        &lab.read_file("lab.toml")
            .replace("user = \"root\"", "user = 'ops'\nsudo_password.file = 'sudo-password'"),
    );
    lab
}

/// Replaces `old` with `new` directly in `lab.toml`. `Lab::edit_inventory` would regenerate that file, and lose
/// this scenario's SSH settings.
fn edit_lab_toml(lab: &Lab, old: &str, new: &str) {
    assert!(lab.read_file("lab.toml").contains(old), "{}", lab.read_file("lab.toml"));
    lab.write_file("lab.toml", &lab.read_file("lab.toml").replace(old, new));
}

fn deploy_succeeds_on_hardened_machines_with_login_output(lab: &Lab) {
    lab.run_kprov("plan lab.toml -vv -o saved.json").assert_success().assert_not_contains(SECRET_MARKER);
    let mut deploy = lab.spawn_kprov("deploy lab.toml -vv --plan saved.json");
    let output = std::io::read_to_string(deploy.stderr.take().unwrap());
    wait_for_exit(deploy).assert_success();
    lab.write_file("output.log", &output.unwrap());
    lab.assert_ready("m1 w1");
    lab.run_kubectl("get nodes -o wide")
        .assert_success()
        .assert_contains("192.0.2.21")
        .assert_not_contains("198.51.100");
    lab.run_kprov("logs --role check").assert_success().assert_contains("1350-byte packets");
    lab.run_shell("w1", "cat /var/lib/kubelet/config.yaml; containerd config dump")
        .assert_success()
        .assert_contains("/run/systemd/resolve/resolv.conf")
        .assert_contains("runtimes.gpu");
    lab.run_kprov("plan lab.toml --exit-code").assert_success().assert_contains("Nothing would change");
    assert_eq!(lab.read_file(".kube/config"), "the user's own");
}

fn secrets_do_not_leak_into_output_or_readable_files(lab: &Lab) {
    lab.run_kprov("diagnose lab.toml -o support.tar.gz").assert_success();
    lab.write_file("webhook.conf", &format!("token: other-{SECRET_MARKER}\n"));
    lab.write_file(
        "plan.log",
        &lab.run_kprov("plan lab.toml -vv -o second.json")
            .assert_success()
            .assert_contains("webhook.conf")
            .combined_output(),
    );
    lab.write_file("webhook.conf", &format!("token: file-{SECRET_MARKER}\n"));
    // The second pattern is the start of a private key in base64, as a kubeconfig holds it.
    let patterns = format!("-e {SECRET_MARKER} -e LS0tLS1CRUdJTiBQUklWQVRF -e 'BEGIN PRIVATE KEY'");
    let search_script = format!(
        "tar xf support.tar.gz; grep -q kubelet test-lab/w1/kubelet.log; grep -rl {patterns} test-lab *.log *.json .local/state/kprov/runs"
    );
    let search_result = crate::subprocess::run_command(
        std::process::Command::new("sh").args(["-ec", &search_script]).current_dir(lab.home()),
    );
    assert_eq!(search_result.assert_exit_status(1).combined_output(), "");
    for node in lab.list_running_nodes() {
        lab.upload_file(&node, "/run/search", &format!("#!/bin/sh\ngrep -rlIs {patterns} /etc /opt/kprov/libexec /var /tmp /home /run/kprov* /proc/[0-9]*/environ\n"));
        assert_eq!(
            lab.run_shell(&node, "setpriv --reuid 65534 --regid 65534 --clear-groups /run/search || true")
                .stdout,
            ""
        );
        lab.run_shell(&node, "ps -eww -o args; journalctl --no-pager; systemctl show '*.service'")
            .assert_success()
            .assert_not_contains(SECRET_MARKER)
            .assert_not_contains("PRIVATE KEY");
    }
    lab.run_shell("w1", "cat /etc/containerd/proxy.env").assert_success().assert_contains(SECRET_MARKER);
}

fn special_characters_in_settings_are_preserved(lab: &Lab) {
    let node = lab.run_kubectl("get node w1 -o json").assert_success().json();
    assert_eq!(node["metadata"]["annotations"]["note"], format!("{SPECIAL_CHARACTERS}\n- second: line"));
    assert_eq!(node["spec"]["providerID"], SPECIAL_CHARACTERS);
    lab.run_shell(
        "m1",
        "tr '\\0' '\\n' </proc/$(systemctl show --value -p MainPID kube-controller-manager)/cmdline",
    )
    .assert_success()
    .assert_contains(&format!("--cluster-name={SPECIAL_CHARACTERS}\n"));
    let config: toml::Table =
        lab.run_shell("w1", "cat /etc/containerd/config.toml").assert_success().stdout.parse().unwrap();
    let runc = &config["plugins"]["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"]["runc"];
    assert_eq!(runc["pod_annotations"][0].as_str(), node["metadata"]["annotations"]["note"].as_str());
    lab.run_shell(
        "w1",
        "sed -n 's/.*\"auth\": \"\\(.*\\)\".*/\\1/p' /var/lib/kubelet/config.json | base64 -d",
    )
    .assert_success()
    .assert_contains(SPECIAL_CHARACTERS);
    assert_eq!(
        lab.run_shell("m1", "systemctl start kprov-backup; cat /srv/copied").assert_success().stdout,
        "$(not run) {{ x }}"
    );
    lab.map_nodes(|lab, node| lab.run_shell(node, "test ! -e /srv/pwned").assert_success().stdout);
}

fn each_kind_of_drift_is_reported_and_repaired(lab: &Lab) {
    let drift_cases = [
        ("echo '# mine' >>/etc/kubernetes/kube-proxy.yaml", "kube-proxy.yaml (edited on the node)\n      @@"),
        (
            "rm /opt/cni/bin/portmap; cp /bin/true /opt/cni/bin/portmap",
            "update /opt/cni/bin/portmap from cni",
        ),
        ("echo >>$(readlink /opt/cni/bin/loopback)", "(replaced on the node)"),
        ("systemctl stop kubelet", "start kubelet.service: it is not running"),
        (
            "systemctl stop kprov-repair.timer kprov-repair; echo 0 >/proc/sys/net/ipv4/ip_forward",
            "net.ipv4.ip_forward = 1 (currently 0)",
        ),
        (
            "systemctl stop kprov-network.timer kprov-network; ip route flush proto 107",
            "routes or rules are missing",
        ),
    ];
    lab.run_kubectl("label node w1 node-role.kubernetes.io/worker-").assert_success();
    lab.run_kprov("plan lab.toml --exit-code")
        .assert_exit_status(3)
        .assert_contains("create label node-role.kubernetes.io/worker");
    for (drift_script, expected) in drift_cases {
        lab.run_kprov("plan lab.toml")
            .assert_success()
            .assert_not_contains(if expected.contains("replaced") { "loopback" } else { expected });
        lab.run_shell("w1", drift_script).assert_success();
        lab.run_kprov("plan lab.toml --exit-code").assert_exit_status(3).assert_contains(expected);
    }
    let before = (lab.map_nodes(Lab::snapshot_files), lab.snapshot_processes("m1"));
    lab.run_kprov("deploy lab.toml")
        .assert_exit_status(1)
        .assert_contains("w1/kube-proxy")
        .assert_contains("--yes");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before.0);
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
    lab.run_shell("w1", "cat /var/lib/kprov/replaced/*/etc/kubernetes/kube-proxy.yaml")
        .assert_success()
        .assert_contains("# mine");
    assert_eq!(lab.snapshot_processes("m1"), before.1);
}

fn a_saved_plan_is_applied_only_if_unchanged(lab: &Lab) {
    edit_lab_toml(lab, "maxPerCore = 0", "maxPerCore = 0\nmin = 1001");
    lab.run_kprov("plan lab.toml -o saved.json")
        .assert_success()
        .assert_contains("m1, w1\n")
        .assert_contains("+  min: 1001")
        .assert_contains("in order: m1/kube-proxy, w1/kube-proxy");
    edit_lab_toml(lab, "min = 1001", "min = 1002");
    lab.run_kprov("deploy lab.toml --plan saved.json --yes")
        .assert_exit_status(1)
        .assert_contains("new or different: m1/kube-proxy");
    edit_lab_toml(lab, "min = 1002", "min = 1001");
    lab.run_kprov("deploy lab.toml --plan saved.json").assert_success();
    lab.run_kprov("deploy lab.toml --plan saved.json")
        .assert_exit_status(1)
        .assert_contains("no longer needed");
}

fn a_concurrent_deploy_is_rejected_and_ctrl_c_waits_for_the_restart(lab: &Lab) {
    edit_lab_toml(lab, "min = 1001", "min = 1003");
    let hold_lock_command =
        "flock /run/kprov/kube-proxy.lock sh -c 'until [ -e /run/go ]; do sleep 0.1; done; rm /run/go'";
    let start_restarting = || {
        lab.run_shell("m1", &format!("systemd-run -q {hold_lock_command}")).assert_success();
        let deploy = lab.spawn_kprov("deploy lab.toml --yes");
        wait_until("the kube-proxy restart has started", || {
            lab.run_kprov("result").status == 4
                && lab.run_kprov("logs").stdout.contains("m1/kube-proxy: restarting")
        });
        deploy
    };
    let mut force_stopped_deploy = start_restarting();
    let run_id = lab.run_kprov("result --json").json()["run"].as_str().unwrap().to_owned();
    lab.run_kprov("deploy lab.toml --yes")
        .assert_exit_status(1)
        .assert_contains("another run holds the cluster's lock on m1")
        .assert_contains(&run_id);
    wait_until("a second Ctrl-C has stopped the deploy", || {
        let has_exited = force_stopped_deploy.try_wait().unwrap().is_some();
        if !has_exited {
            send_sigint(&force_stopped_deploy);
        }
        has_exited
    });
    wait_for_exit(force_stopped_deploy).assert_exit_status(130);
    lab.run_kprov(&format!("result {run_id}")).assert_exit_status(1).assert_contains("aborted");
    lab.run_shell("m1", "touch /run/go; flock /run/kprov/kube-proxy.lock true").assert_success();

    edit_lab_toml(lab, "min = 1003", "min = 1004");
    let gracefully_stopped_deploy = start_restarting();
    send_sigint(&gracefully_stopped_deploy);
    lab.run_shell("m1", "touch /run/go").assert_success();
    wait_for_exit(gracefully_stopped_deploy).assert_exit_status(130).assert_contains("m1/kube-proxy: done");
    lab.run_kprov("plan lab.toml").assert_success().assert_contains("in order: w1/kube-proxy");
    lab.run_kprov("deploy lab.toml --yes").assert_success();
}

fn a_setting_that_breaks_the_runtime_is_rolled_back_on_the_first_node(lab: &Lab) {
    let (inventory, before) = (lab.read_file("lab.toml"), lab.snapshot_processes("w1"));
    lab.write_file("invalid.toml", &(inventory + "[containerd.config.plugins.'io.containerd.cri.v1.runtime'.containerd]\ndefault_runtime_name = 'runcc'\n"));
    lab.run_kprov("deploy invalid.toml --yes")
        .assert_exit_status(1)
        .assert_contains("runcc")
        .assert_contains("its previous files are back");
    assert_eq!(lab.snapshot_processes("w1"), before);
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
}

fn a_rollout_stops_at_the_first_not_ready_node(lab: &Lab) {
    let (inventory, before) = (lab.read_file("lab.toml"), lab.snapshot_processes("w1"));
    let invalid_setting =
        "[containerd.config.plugins.'io.containerd.cri.v1.runtime'.cni]\nconf_dir = '/etc/cni/net'\n";
    lab.write_file("invalid.toml", &(inventory + invalid_setting));
    let deploy = lab.spawn_kprov("deploy invalid.toml --yes");
    wait_until("m1 is NotReady", || lab.run_kubectl("get node m1").stdout.contains("NotReady"));
    send_sigint(&deploy);
    wait_for_exit(deploy).assert_exit_status(130).assert_not_contains("m1/ready: done");
    assert_eq!(lab.snapshot_processes("w1"), before);
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    lab.assert_ready("m1 w1");
}

fn changes_to_immutable_settings_are_rejected(lab: &Lab) {
    let (inventory, before) = (lab.read_file("lab.toml"), lab.map_nodes(Lab::snapshot_files));
    let cases = [
        (inventory.clone() + "[network]\nservices = '10.97.0.0/16'\n", "network.services cannot change"),
        (inventory.clone() + "[etcd]\ndata_dir = '/srv/etcd'\n", "etcd.data_dir cannot change"),
        (inventory.replace("\"test-lab\"", "'other'"), "belongs to the cluster test-lab"),
        (inventory.replace("\"w1\"", "'w9'"), "this machine joined as w1"),
    ];
    for (text, expected_error) in cases {
        lab.write_file("invalid.toml", &text);
        lab.run_kprov("plan invalid.toml").assert_exit_status(1).assert_contains(expected_error);
    }
    lab.write_file("invalid.toml", &inventory.replace("\"test-lab\"", "'other'"));
    lab.run_kprov("deploy invalid.toml --yes").assert_exit_status(1);
    lab.run_kprov("reset invalid.toml --confirm other")
        .assert_exit_status(1)
        .assert_contains("belongs to the cluster test-lab");
    lab.run_kprov("reset lab.toml --confirm test")
        .assert_exit_status(1)
        .assert_contains("not for the cluster test");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before);
}

fn status_reports_node_health_with_the_api_down(lab: &Lab) {
    retry_until_success(|| lab.run_kprov("status lab.toml"))
        .assert_contains(CURRENT_VERSION)
        .assert_contains("API: up")
        .assert_contains(" ago");
    lab.run_shell("m1", "systemctl kill -s KILL kube-apiserver; systemctl stop kube-apiserver")
        .assert_success();
    let status = lab
        .run_kprov("status lab.toml --json")
        .assert_exit_status(1)
        .assert_contains("kube-apiserver.service is not running")
        .json();
    assert_eq!(
        [0, 1, 2].map(|row| status["items"][row]["state"].as_str().unwrap()),
        ["healthy", "unhealthy", "unknown"]
    );
    assert!(!is_unchanged(&lab.deploy()));
    retry_until_success(|| lab.run_kprov("status lab.toml"));
}

fn an_existing_cluster_is_never_bootstrapped_again(lab: &Lab) {
    lab.control_machines("wipe", "m1");
    lab.append_to_inventory("");
    let before = lab.map_nodes(Lab::snapshot_files);
    lab.run_kprov("deploy lab.toml --yes")
        .assert_exit_status(1)
        .assert_contains("no master has its keys any more")
        .assert_contains("kprov restore");
    assert_eq!(lab.map_nodes(Lab::snapshot_files), before);
}
