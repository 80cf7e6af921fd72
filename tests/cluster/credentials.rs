//! Steps that issue and revoke kubeconfigs on a cluster whose only master is m1, and helpers for other scenarios.

use std::fs;

use crate::{
    lab::{Lab, is_unchanged},
    subprocess::{CommandResult, retry_until_success},
};

const DENIAL_MESSAGE: &str = "this-credential-was-revoked";
/// A user name that must stay text in a shell script, JSON, YAML and CEL, and must survive the probe's filter.
const UNUSUAL_USER: &str = "client-key-data: \"$(id)\" \\ {{ é }}\u{2028}#";

/// Issues a kubeconfig with `arguments`, and saves it as `file_name`.
#[track_caller]
pub fn issue_kubeconfig(lab: &Lab, file_name: &str, arguments: &str) {
    lab.write_file(
        file_name,
        &lab.run_kprov(&format!("kubeconfig lab.toml {arguments}")).assert_success().stdout,
    );
}

/// Saves the kubeconfig at `path` on `node` as `file_name`.
#[track_caller]
pub fn copy_kubeconfig(lab: &Lab, node: &str, path: &str, file_name: &str) {
    lab.write_file(file_name, &lab.run_shell(node, &format!("cat {path}")).assert_success().stdout);
}

/// Requests `/version` with the saved kubeconfig `file_name`, directly through the API server on `master`.
fn send_request(lab: &Lab, master: &str, file_name: &str) -> CommandResult {
    lab.upload_file(master, "/run/tested.conf", &lab.read_file(file_name));
    lab.run_shell(
        master,
        "kubectl --kubeconfig /run/tested.conf --server https://127.0.0.1:6443 get --raw /version",
    )
}

#[track_caller]
pub fn assert_accepted(lab: &Lab, master: &str, file_name: &str) {
    send_request(lab, master, file_name).assert_success();
}

#[track_caller]
pub fn assert_denied(lab: &Lab, master: &str, file_name: &str) {
    send_request(lab, master, file_name).assert_exit_status(1).assert_contains(DENIAL_MESSAGE);
}

/// Returns "user state" for each listed kubeconfig.
#[track_caller]
pub fn list_kubeconfigs(lab: &Lab) -> Vec<String> {
    let list = lab.run_kprov("credentials lab.toml list --json").assert_success().json();
    let format_row = |row: &serde_json::Value| {
        format!(
            "{} {}",
            row["user"].as_str().unwrap(),
            if row["revoked"] == true { "revoked" } else { "valid" }
        )
    };
    list["kubeconfigs"].as_array().unwrap().iter().map(format_row).collect()
}

/// Saves an administrator's kubeconfig for `user` as kprov 0.1.0 issued it, with no id.
fn issue_unrecorded_kubeconfig(lab: &Lab, user: &str) {
    let script = format!(
        "cd /run; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout old.key -out old.crt \
           -subj /O=kubeadm:cluster-admins/CN={user} -CA /etc/kubernetes/pki/ca.crt -CAkey /etc/kubernetes/pki/ca.key \
           -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=clientAuth
         sed -e \"s/client-certificate-data:.*/client-certificate-data: $(base64 -w0 old.crt)/\" \
           -e \"s/client-key-data:.*/client-key-data: $(base64 -w0 old.key)/\" /etc/kubernetes/admin.conf"
    );
    lab.write_file(&format!("{user}.old"), &lab.run_shell("m1", &script).assert_success().stdout);
}

pub fn a_group_kubeconfig_has_only_the_rights_of_its_groups(lab: &Lab) {
    for (arguments, expected_error) in [
        ("--group ops system:masters", "could never be revoked"),
        ("--group kprov:masters", "not a valid group name"),
        ("--user kprov:unrecorded", "not a valid user name"),
    ] {
        lab.run_kprov(&format!("kubeconfig lab.toml {arguments}"))
            .assert_exit_status(1)
            .assert_contains(expected_error);
    }
    issue_kubeconfig(lab, "bob", "--user bob --group one two --group three");
    lab.run_kubectl("create clusterrolebinding viewers --clusterrole view --group two").assert_success();
    lab.run_kubectl("--kubeconfig bob auth whoami").assert_success().assert_contains("one three two");
    retry_until_success(|| lab.run_kubectl("--kubeconfig bob get pods"));
    lab.run_kubectl("--kubeconfig bob get secrets").assert_exit_status(1).assert_contains("Forbidden");
    assert_eq!(list_kubeconfigs(lab), ["kubernetes-admin valid", "bob valid"]);
}

pub fn a_user_or_one_kubeconfig_is_revoked(lab: &Lab) {
    issue_kubeconfig(lab, "alice", "--user alice");
    issue_kubeconfig(lab, "bob-admin", "--user bob");
    let unusual_user = shlex::try_quote(UNUSUAL_USER).unwrap();
    issue_kubeconfig(lab, "unusual", &format!("--user {unusual_user}"));
    ["alice", "carol", "dave"].into_iter().for_each(|user| issue_unrecorded_kubeconfig(lab, user));
    let before = lab.snapshot_processes("m1");

    lab.run_kprov("credentials lab.toml revoke alcie")
        .assert_exit_status(1)
        .assert_contains("did you mean \"alice\"");
    lab.run_kprov("credentials lab.toml revoke").assert_exit_status(2);
    lab.run_kprov("credentials lab.toml revoke kube-apiserver-kubelet-client --unrecorded")
        .assert_exit_status(1)
        .assert_contains("would also revoke /etc/kubernetes/pki/apiserver-kubelet-client.crt");
    let bob_id = lab.run_kprov("credentials lab.toml list --json").json()["kubeconfigs"][1]["id"].clone();
    for arguments in ["alice", bob_id.as_str().unwrap(), &unusual_user, "carol --unrecorded"] {
        lab.run_kprov(&format!("credentials lab.toml revoke {arguments}")).assert_success();
    }
    issue_kubeconfig(lab, "alice-again", "--user alice");
    for file_name in ["alice", "alice.old", "bob", "unusual", "carol.old"] {
        assert_denied(lab, "m1", file_name);
    }
    ["alice-again", "bob-admin", "dave.old"].into_iter().for_each(|name| assert_accepted(lab, "m1", name));

    lab.run_kprov("credentials lab.toml revoke --unrecorded").assert_success();
    assert_denied(lab, "m1", "dave.old");
    assert_accepted(lab, "m1", "bob-admin");
    assert_eq!(lab.snapshot_processes("m1"), before);
    assert_eq!(
        list_kubeconfigs(lab)[1..],
        ["bob revoked", "alice revoked", "bob valid", &format!("{UNUSUAL_USER} revoked"), "alice valid"]
    );
}

pub fn a_deploy_restores_no_access(lab: &Lab) {
    let saved_kubeconfig = fs::read(lab.kubeconfig_path()).unwrap();
    lab.run_kprov("credentials lab.toml revoke kubernetes-admin").assert_success();
    lab.run_kprov("kubectl lab.toml delete clusterrolebinding kubeadm:cluster-admins").assert_success();
    lab.run_kprov("deploy lab.toml").assert_success().assert_contains("kubeconfig was revoked");
    assert_eq!(fs::read(lab.kubeconfig_path()).unwrap(), saved_kubeconfig);
    lab.run_kubectl("get --raw /version").assert_exit_status(1).assert_contains(DENIAL_MESSAGE);
    lab.run_kubectl("--kubeconfig bob-admin get nodes").assert_exit_status(1).assert_contains("Forbidden");

    let create_binding = "create clusterrolebinding kubeadm:cluster-admins --clusterrole cluster-admin --group kubeadm:cluster-admins";
    lab.run_kprov(&format!("kubectl lab.toml {create_binding}")).assert_success();
    fs::remove_file(lab.kubeconfig_path()).unwrap();
    assert!(is_unchanged(&lab.deploy()));
    lab.run_kubectl("get nodes").assert_success();
    let kubeconfigs = list_kubeconfigs(lab);
    lab.deploy();
    assert_eq!(list_kubeconfigs(lab), kubeconfigs);

    lab.run_shell("m1", "mv /etc/kprov/revocations.json /run").assert_success();
    for command in ["deploy", "status"] {
        lab.run_kprov(&format!("{command} lab.toml"))
            .assert_exit_status(1)
            .assert_contains("no master has a copy");
    }
    lab.run_shell("m1", "mv /run/revocations.json /etc/kprov").assert_success();
}

/// Must follow a restart of the API server.
pub fn revocations_outlive_a_restart(lab: &Lab) {
    assert_denied(lab, "m1", "alice");
    assert_accepted(lab, "m1", "alice-again");
}
