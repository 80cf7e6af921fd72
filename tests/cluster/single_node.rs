//! One machine with every role, and non-default values for most settings.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use crate::{
    credentials,
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table, format_rows},
    subprocess::{retry_until_success, run_command},
};

crate::scenario![
    results_can_be_polled_during_a_deploy,
    kubectl_logs_exec_and_port_forward_work,
    inventory_settings_are_applied_to_the_components,
    kubeadm_reads_the_certificates,
    secrets_are_encrypted_at_rest,
    the_defaults_are_secure,
    restarting_kube_proxy_restores_the_api_service_rules,
    credentials::a_group_kubeconfig_has_only_the_rights_of_its_groups,
    credentials::a_user_or_one_kubeconfig_is_revoked,
    credentials::a_deploy_restores_no_access,
    renewed_certificates_are_served,
    credentials::revocations_outlive_a_restart,
    a_flag_change_restarts_only_the_api_server,
];

const SETTINGS: &str = r#"
[network]
node_ports = "31000-31099"
dns_domain = "corp.internal"

[etcd]
data_dir = "/srv/etcd"

[apiserver]
args = { max-requests-inflight = 321 }
files = { "/etc/kubernetes/note.txt" = "note.txt" }
env = { GOGC = 150, NOTE = '$HOME %n "a\b"' }

[kubelet]
data_dir = "/srv/kubelet"
config.maxPods = 77

[containerd.config]
root = "/srv/containerd"

[groups.edge]
labels = { zone = "a" }
annotations = { owner = "shop" }
taints = ["edge=yes:PreferNoSchedule"]
"#;

fn create_lab() -> Lab {
    let lab = Lab::new();
    lab.write_file("note.txt", "a file of the user's\n");
    lab.set_inventory(
        &(format_cluster_tables(CURRENT_VERSION)
            + SETTINGS
            + &format_node_table("m1", "etcd master worker ingress")
            + "groups = [\"edge\"]\n"),
    );
    lab
}

fn results_can_be_polled_during_a_deploy(lab: &Lab) {
    let deploy = lab.spawn_kprov("deploy lab.toml --json");
    crate::subprocess::wait_until("the run has started", || lab.run_kprov("result").status == 4);
    assert_eq!(format_rows(&lab.run_kprov("result --json").assert_exit_status(4).json()).len(), 4);
    lab.run_kprov("runs").assert_success().assert_contains("running");

    let deploy_result = crate::subprocess::wait_for_exit(deploy).assert_success().json();
    assert_eq!(
        format_rows(&deploy_result),
        ["etcd", "master", "worker", "ingress"].map(|role| format!("{role} m1 successful"))
    );
    assert_eq!(lab.run_kprov("result --json").assert_success().json(), deploy_result);
    lab.run_kprov("logs --role check")
        .assert_success()
        .assert_contains("DNS answers")
        .assert_contains("ingress serves a page");
    lab.assert_ready("m1");
    lab.run_kubectl("get pods,services,ingresses -A").assert_success().assert_not_contains("kprov-check");
}

fn kubectl_logs_exec_and_port_forward_work(lab: &Lab) {
    assert_kubectl_reaches_pods(lab);
    retry_until_success(|| lab.fetch_page("shop.example.com")).assert_contains("through ingress");
    lab.run_kprov("kubectl lab.toml -- get nodes").assert_success().assert_contains("m1");
}

pub fn assert_kubectl_reaches_pods(lab: &Lab) {
    lab.deploy_hello_app();
    lab.run_kubectl("-n kube-system logs deployment/coredns").assert_success().assert_contains("CoreDNS");
    lab.run_kubectl("exec deployment/hello -- cat /tmp/index.html")
        .assert_success()
        .assert_contains("Hello from hello-");
    let mut port_forward =
        lab.build_kubectl_command("port-forward service/hello :80").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(port_forward.stdout.take().unwrap()).lines();
    let line = lines.next().unwrap().unwrap();
    let page =
        run_command(Command::new("curl").args(["-sSf", "--noproxy", "*", line.split(' ').nth(2).unwrap()]));
    port_forward.kill().unwrap();
    port_forward.wait().unwrap();
    page.assert_success().assert_contains("Hello from hello-");
}

fn inventory_settings_are_applied_to_the_components(lab: &Lab) {
    lab.run_shell("m1", "tr '\\0' '\\n' </proc/$(systemctl show -P MainPID kube-apiserver)/environ")
        .assert_contains("\nGOGC=150\n")
        .assert_contains("\nNOTE=$HOME %n \"a\\b\"\n");
    let node = lab.run_kubectl("get node m1 -o json").assert_success().json();
    assert_eq!(node["status"]["capacity"]["pods"], "77");
    assert_eq!(
        (&node["metadata"]["labels"]["zone"], &node["metadata"]["annotations"]["owner"]),
        (&"a".into(), &"shop".into())
    );
    assert_eq!(
        node["spec"]["taints"],
        serde_json::json!([{ "key": "edge", "value": "yes", "effect": "PreferNoSchedule" }])
    );
    lab.run_shell(
        "m1",
        "ls -d /srv/etcd/member /srv/kubelet/pods /srv/containerd/*; cat /etc/kubernetes/note.txt",
    )
    .assert_success()
    .assert_contains("user's");
    lab.run_shell("m1", "pgrep -af bin/kube-apiserver")
        .assert_success()
        .assert_contains("--max-requests-inflight=321");
    lab.run_kubectl("create service nodeport probe --tcp=80 --node-port=30000")
        .assert_exit_status(1)
        .assert_contains("31000-31099");
    lab.run_kubectl("exec deployment/hello -- nslookup -type=a kubernetes.default.svc.corp.internal.")
        .assert_success()
        .assert_contains("10.96.0.1");
}

fn kubeadm_reads_the_certificates(lab: &Lab) {
    let kubeadm = std::fs::File::open(crate::upstream::get_test_bundle().join("tools/kubeadm")).unwrap();
    run_command(lab.build_command("lab exec lab.toml m1 -- install /dev/stdin /srv/kubeadm").stdin(kubeadm))
        .assert_success();
    let table = lab.run_shell("m1", "/srv/kubeadm certs check-expiration").assert_success().stdout;
    let names = "admin.conf apiserver apiserver-etcd-client apiserver-kubelet-client controller-manager.conf \
        etcd-healthcheck-client etcd-peer etcd-server front-proxy-client scheduler.conf ca etcd-ca front-proxy-ca";
    for name in names.split_whitespace() {
        assert!(
            table.lines().any(|line| line.starts_with(&format!("{name} ")) && line.contains("UTC")),
            "{name}:\n{table}"
        );
    }
}

fn secrets_are_encrypted_at_rest(lab: &Lab) {
    lab.run_kubectl("create secret generic vault --from-literal=key=marker-in-a-secret").assert_success();
    lab.run_kubectl("create configmap plain --from-literal=key=marker-in-a-configmap").assert_success();
    lab.run_shell("m1", "grep -rq marker-in-a-configmap /srv/etcd").assert_success();
    lab.run_shell("m1", "grep -rq marker-in-a-secret /srv/etcd /var/log/kubernetes").assert_exit_status(1);
}

fn the_defaults_are_secure(lab: &Lab) {
    let get_http_status = |url: &str| {
        lab.run_shell(
            "m1",
            &format!(
                "curl -so /dev/null -w %{{http_code}} --cacert /etc/kubernetes/pki/ca.crt {url} || true"
            ),
        )
        .stdout
    };
    assert_eq!(get_http_status("https://127.0.0.1:6443/readyz"), "200");
    assert_eq!(get_http_status("https://127.0.0.1:6443/version"), "401");
    assert_eq!(get_http_status("https://192.0.2.11:10250/pods"), "401");
    assert_eq!(get_http_status("-k https://127.0.0.1:2379/version"), "000");
    lab.run_kubectl("auth whoami")
        .assert_success()
        .assert_contains("kubeadm:cluster-admins")
        .assert_not_contains("system:masters");
    lab.run_shell("m1", "kubectl --kubeconfig /etc/kubernetes/kubelet.conf get secret vault")
        .assert_exit_status(1)
        .assert_contains("Forbidden");
    lab.run_shell(
        "m1",
        "kubectl --kubeconfig /etc/kubernetes/kubelet.conf label node m1 node-restriction.kubernetes.io/x=y",
    )
    .assert_exit_status(1);
    lab.run_kubectl("-n kube-system get configmap extension-apiserver-authentication -o yaml")
        .assert_success()
        .assert_contains("requestheader-client-ca-file");
    lab.run_kubectl("-n kube-system get secrets").assert_success().assert_not_contains("bootstrap");
    lab.run_shell("m1", "grep -q vault /var/log/kubernetes/audit.log").assert_success();
    let permissive_files = lab.run_shell("m1", "find /etc/kubernetes /var/lib/kprov -type f '(' -name '*.key' -o -name '*.conf' -o -name cluster.json ')' ! -perm 600");
    assert_eq!(permissive_files.assert_success().stdout, "");
}

fn restarting_kube_proxy_restores_the_api_service_rules(lab: &Lab) {
    // Reproduce the rules that kube-proxy leaves for the `kubernetes` Service when the only API server stops.
    let flush_rules_script = "systemctl stop kube-proxy
        chains=$(nft list chains ip | grep -o '[^ ]*default/kubernetes/[^ ]*')
        for chain in $chains; do nft flush chain ip kube-proxy $chain; done
        ! curl -skm2 https://10.96.0.1/readyz";
    lab.run_shell("m1", flush_rules_script).assert_success();
    lab.run_shell("m1", "systemctl start kube-proxy").assert_success();
    retry_until_success(|| lab.run_shell("m1", "curl -sSfkm2 https://10.96.0.1/readyz"));
}

fn a_flag_change_restarts_only_the_api_server(lab: &Lab) {
    lab.edit_inventory("max-requests-inflight = 321", "max-requests-inflight = 500");
    let snapshot_other_services = || {
        lab.run_shell("m1", "systemctl show -p InvocationID etcd kubelet containerd").assert_success().stdout
    };
    let before = snapshot_other_services();
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    assert_eq!(snapshot_other_services(), before);
    lab.run_shell("m1", "pgrep -af bin/kube-apiserver").assert_success().assert_contains("inflight=500");
}

fn renewed_certificates_are_served(lab: &Lab) {
    lab.append_to_inventory("\n[api]\nsans = ['k8s.example.com']\n");
    let get_served_certificate = |port| {
        lab.run_shell("m1", &format!("openssl s_client -connect 127.0.0.1:{port} </dev/null 2>/dev/null | openssl x509 -noout -serial -ext subjectAltName")).assert_success().stdout
    };
    let ports = [2379, 6443, 10250, 10257, 10259];
    let before = ports.map(get_served_certificate);
    lab.run_kprov("certs lab.toml --renew --yes").assert_success();
    assert!(ports.map(get_served_certificate).iter().zip(before).all(|(new, old)| *new != old));
    assert!(get_served_certificate(6443).contains("k8s.example.com"));
    lab.run_kprov("certs lab.toml")
        .assert_success()
        .assert_contains("/etc/kubernetes/pki/apiserver.crt")
        .assert_contains("in 1094 days");
}
