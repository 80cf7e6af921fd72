//! Three masters that start with the user's own intermediate CA, and rotate every key under load.

use std::{
    io::{BufRead, BufReader},
    process::Command,
};

use crate::{
    clients,
    credentials::{issue_kubeconfig, list_kubeconfigs},
    lab::{
        CURRENT_VERSION, INGRESS_VIP, Lab, VIP, format_cluster_tables, format_node_table, get_busybox_image,
    },
    subprocess::{retry_until_success, run_command},
};

crate::scenario![
    the_own_ca_signs_and_its_root_authenticates_no_client,
    the_confirmation_lists_what_stops_working,
    a_killed_rotation_resumes_without_downtime,
    the_old_keys_are_retired_without_downtime,
    an_older_backup_restores_with_the_new_keys,
];

const OWN_CA: &str = "[pki]\nca = { certificate = 'ca.crt', key = { file = 'ca.key' } }\n";
const CLIENTS: [&str; 3] = ["api", "dns", "ingress"];
const OBJECTS: &str = "
apiVersion: v1
kind: Secret
metadata: { name: robot, annotations: { kubernetes.io/service-account.name: default } }
type: kubernetes.io/service-account-token
---
apiVersion: v1
kind: Secret
metadata: { name: marker }
immutable: true
stringData: { key: precious }
";

fn run_locally(lab: &Lab, script: &str) {
    run_command(Command::new("sh").args(["-ec", script]).current_dir(lab.home())).assert_success();
}

fn create_lab() -> Lab {
    let lab = Lab::new();
    run_locally(&lab, include_str!("../support/own_ca.sh"));
    let nodes = [("m1", " ingress"), ("m2", " ingress"), ("m3", "")];
    let nodes = nodes
        .map(|(name, ingress)| format_node_table(name, &format!("etcd master worker{ingress}")))
        .concat();
    lab.set_inventory(&format!(
        "{}{OWN_CA}[api]\nvip = '{VIP}'\n[ingress]\nvip = '{INGRESS_VIP}'\n{nodes}",
        format_cluster_tables(CURRENT_VERSION)
    ));
    lab.deploy();
    lab.deploy_hello_app();
    lab.apply_manifest(OBJECTS).assert_success();
    clients::start_client_machine(&lab);
    lab
}

/// Returns the HTTP status of a request from m1 to its API server, with the curl `options`.
fn get_api_status(lab: &Lab, options: &str) -> String {
    lab.run_shell(
        "m1",
        &format!("curl -sko /dev/null -w %{{http_code}} {options} https://127.0.0.1:6443/version"),
    )
    .stdout
}

/// Returns the HTTP status that each credential in `directory` on m1 gets: the certificates of the cluster CA, the
/// front-proxy CA and etcd's CA, a requested token, and a Secret's token.
fn test_credentials(lab: &Lab, directory: &str) -> [String; 5] {
    let use_certificate = |name| format!("--cert {directory}/{name}.crt --key {directory}/{name}.key");
    let use_token = |name| format!("--oauth2-bearer $(cat {directory}/{name})");
    let etcd_options = use_certificate("apiserver-etcd-client");
    [
        get_api_status(lab, &use_certificate("apiserver-kubelet-client")),
        get_api_status(
            lab,
            &format!("{} -H 'X-Remote-User: someone'", use_certificate("front-proxy-client")),
        ),
        lab.run_shell(
            "m1",
            &format!("curl -sko /dev/null -w %{{http_code}} {etcd_options} https://127.0.0.1:2379/version"),
        )
        .stdout,
        get_api_status(lab, &use_token("token")),
        get_api_status(lab, &use_token("secret-token")),
    ]
}

/// Copies the current credentials to `directory` on m1, and asserts that all of them work.
#[track_caller]
fn save_credentials(lab: &Lab, directory: &str) {
    let script = format!(
        "rm -rf {directory}; cp -r /etc/kubernetes/pki {directory}; export KUBECONFIG=/etc/kubernetes/admin.conf
         kubectl create token default --duration 2h >{directory}/token
         kubectl get secret robot -o jsonpath={{.data.token}} | base64 -d >{directory}/secret-token"
    );
    lab.run_shell("m1", &script).assert_success();
    assert_eq!(test_credentials(lab, directory), ["200"; 5]);
}

#[track_caller]
fn assert_only_new_credentials_work(lab: &Lab) {
    save_credentials(lab, "/root/new");
    assert_eq!(test_credentials(lab, "/root/old"), ["401", "401", "000", "401", "401"]);
    let trusted_cas = lab
        .run_kubectl("get -n kube-system configmap extension-apiserver-authentication -o jsonpath={.data}");
    assert_eq!(trusted_cas.assert_success().stdout.matches("BEGIN CERTIFICATE").count(), 2);
    lab.run_kubectl("get secret marker -o go-template='{{.data.key|base64decode}}'")
        .assert_contains("precious");
    retry_until_success(|| lab.fetch_page("shop.example.com"));
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
}

fn the_own_ca_signs_and_its_root_authenticates_no_client(lab: &Lab) {
    lab.upload_file("m1", "/root/root.crt", &lab.read_file("root.crt"));
    let verify_script =
        "cd /etc/kubernetes/pki; openssl verify -CAfile /root/root.crt -untrusted ca.crt apiserver.crt";
    lab.run_shell("m1", verify_script).assert_success();
    run_locally(
        lab,
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /O=system:masters/CN=outsider -CA root.crt -CAkey root.key \
         -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth -keyout outsider.pem -out outsider.crt
         cat outsider.crt >>outsider.pem",
    );
    lab.upload_file("m1", "/root/outsider.pem", &lab.read_file("outsider.pem"));
    assert_eq!(get_api_status(lab, "--cert /root/outsider.pem"), "401");
    lab.run_kprov("status lab.toml").assert_contains("First CA to expire: in 399 days");
    lab.run_kprov("certs lab.toml").assert_success().assert_contains("(in 399 days)");
}

fn the_confirmation_lists_what_stops_working(lab: &Lab) {
    lab.edit_inventory(OWN_CA, "");
    issue_kubeconfig(lab, "alice", "--user alice");
    save_credentials(lab, "/root/old");
    lab.run_kprov("backup lab.toml --plaintext -o before").assert_success();
    let read_record = || lab.run_shell("m1", "cat /var/lib/kprov/cluster.json").assert_success().stdout;
    let record = read_record();

    let overrides = "--overrides '{\"spec\":{\"nodeName\":\"m3\"}}'";
    lab.run_kubectl(&format!("run loner --image {} {overrides} -- sleep 9999", get_busybox_image()))
        .assert_success();
    lab.run_kprov("rotate lab.toml all --yes")
        .assert_exit_status(1)
        .assert_contains("default/loner has no controller");
    lab.run_kprov("rotate lab.toml all --delete-unmanaged-pods")
        .assert_exit_status(1)
        .assert_contains("alice (")
        .assert_contains("token Secrets: default/robot")
        .assert_contains("--yes");
    lab.run_kubectl("delete pod loner --force").assert_success();
    assert!(read_record() == record);
}

/// The API client trusts only the old CA, so it needs the cross-signed certificate after the switch.
fn a_killed_rotation_resumes_without_downtime(lab: &Lab) {
    let list_pods = || {
        let command = "get pods -A -l 'k8s-app in (kube-dns,traefik)' -o jsonpath={.items[*].metadata.uid}";
        lab.run_kubectl(command).assert_success().stdout
    };
    let old_pods = list_pods();
    clients::assert_clients_available_during(lab, &CLIENTS, "switch", || {
        let mut rotation = lab.spawn_kprov("rotate lab.toml all --pause --yes");
        let (mut stderr, mut output) = (BufReader::new(rotation.stderr.take().unwrap()), String::new());
        // The fourth restart of an API server is the first of the switch phase.
        while output.matches("/kube-apiserver: done").count() < 4 {
            assert_ne!(stderr.read_line(&mut output).unwrap(), 0, "the rotation ended early:\n{output}");
        }
        rotation.kill().unwrap();
        rotation.wait().unwrap();
        assert_eq!(lab.run_kprov("status lab.toml --json").json()["rotation"]["phase"], "switch");
        lab.run_kprov("rotate lab.toml all --abort --yes")
            .assert_exit_status(1)
            .assert_contains("cannot be aborted");
        lab.run_kprov("rotate lab.toml all --pause --yes")
            .assert_success()
            .assert_contains("restart-pods: done");
    });
    let new_pods = list_pods();
    assert!(old_pods.split(' ').all(|uid| !new_pods.contains(uid)), "{old_pods}\n{new_pods}");
    lab.run_kubectl("--kubeconfig alice get nodes").assert_success();
    issue_kubeconfig(lab, "alice-new", "--user alice");
}

fn the_old_keys_are_retired_without_downtime(lab: &Lab) {
    clients::assert_clients_available_during(lab, &CLIENTS, "retire", || {
        drop(lab.run_kprov("rotate lab.toml all --yes").assert_success())
    });
    assert_only_new_credentials_work(lab);
    lab.run_kubectl("--kubeconfig alice get nodes").assert_exit_status(1);
    lab.run_kubectl("--kubeconfig alice-new get nodes").assert_success();
    assert_eq!(list_kubeconfigs(lab).iter().filter(|row| row.starts_with("alice")).count(), 1);

    let find_key_name = |directory| {
        let script = format!("grep -o 'key-[0-9a-f]*' {directory}/encryption.yaml");
        format!(":{}:", lab.run_shell("m1", &script).assert_success().stdout.trim())
    };
    let stored = lab.run_kprov("etcdctl lab.toml -- get --prefix /registry/").assert_success().stdout;
    assert_eq!(stored.matches(&find_key_name("/root/old")).count(), 0);
    assert_eq!(stored.matches(&find_key_name("/root/new")).count(), 2);
    lab.retry_failed_backups();
    lab.run_kprov("status lab.toml").assert_success().assert_not_contains("rotation");
}

fn an_older_backup_restores_with_the_new_keys(lab: &Lab) {
    lab.run_kprov("restore lab.toml before --confirm test-lab")
        .assert_success()
        .assert_contains("a retired key decrypts the restored Secrets");
    assert_only_new_credentials_work(lab);
}
