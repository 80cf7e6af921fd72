//! The test harness for a lab of container machines. It uses only the kprov binary and the real kubectl.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::Value;
use tempfile::TempDir;

use crate::subprocess::{self, CommandResult, retry_until_success, run_command, run_with_stdin};

pub const CURRENT_VERSION: &str = "1.34.3";
pub const VIP: &str = "192.0.2.10";
pub const INGRESS_VIP: &str = "192.0.2.20";

/// Returns the inventory's `[cluster]` and `[artifacts]` tables, for the test bundle of version `kubernetes`.
pub fn format_cluster_tables(kubernetes: &str) -> String {
    let bundle = crate::upstream::build_test_bundle(kubernetes);
    format!("[cluster]\nname = \"test\"\nkubernetes = \"{kubernetes}\"\n\n[artifacts]\nbundle = {bundle:?}\n")
}

/// Maps a node name to its address: `m1` is 192.0.2.11, `w1` is 192.0.2.21, and any other prefix starts at .31.
pub fn get_node_address(name: &str) -> String {
    let tens_digit = ["m", "w"].iter().position(|prefix| name.starts_with(prefix)).unwrap_or(2) + 1;
    format!("192.0.2.{tens_digit}{}", &name[1..])
}

/// Returns a `[[nodes]]` table. `roles` is space-separated.
pub fn format_node_table(name: &str, roles: &str) -> String {
    let roles: Vec<_> = roles.split(' ').collect();
    format!("\n[[nodes]]\nname = \"{name}\"\naddress = \"{}\"\nroles = {roles:?}\n", get_node_address(name))
}

/// Picks an OS image by node name, so that every multi-node cluster mixes operating systems. m1, which most
/// tests use, gets the least common one.
fn choose_os(name: &str) -> &'static str {
    let offset = if name.starts_with('m') { 2 } else { 0 };
    ["debian-unstable-uutils", "debian-13", "debian-12"][(name[1..].parse::<usize>().unwrap() + offset) % 3]
}

/// A temporary home directory and the lab machines started from it. Both are removed on drop.
///
/// `inventory.toml` is the inventory that tests edit. `kprov lab up` derives `lab.toml` from it.
pub struct Lab {
    home: TempDir,
}

impl Lab {
    pub fn new() -> Self {
        Self { home: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap() }
    }

    /// Creates a lab and starts a machine for each node of `inventory`.
    pub fn with_inventory(inventory: &str) -> Self {
        let lab = Self::new();
        lab.set_inventory(inventory);
        lab
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home().join(name)
    }

    pub fn write_file(&self, name: &str, contents: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Replaces `old` with `new` in the file `name`, which must contain `old`.
    #[track_caller]
    pub fn replace_in_file(&self, name: &str, old: &str, new: &str) {
        let contents = self.read_file(name);
        assert!(contents.contains(old), "{old:?} is not in:\n{contents}");
        self.write_file(name, &contents.replace(old, new));
    }

    /// Replaces the inventory, and starts machines for its new nodes.
    #[track_caller]
    pub fn set_inventory(&self, inventory: &str) {
        self.write_file("inventory.toml", inventory);
        let nodes = inventory.parse::<toml::Table>().unwrap()["nodes"].clone();
        let names = nodes.as_array().unwrap().iter().map(|node| node["name"].as_str().unwrap());
        let os_flags: String = names.map(|name| format!(" --os {name}={}", choose_os(name))).collect();
        self.run_kprov(&format!("lab up inventory.toml -o lab.toml{os_flags}")).assert_success();
    }

    /// Replaces `old` with `new` in the inventory, which must contain `old`.
    #[track_caller]
    pub fn edit_inventory(&self, old: &str, new: &str) {
        self.replace_in_file("inventory.toml", old, new);
        self.set_inventory(&self.read_file("inventory.toml"));
    }

    #[track_caller]
    pub fn append_to_inventory(&self, extra_toml: &str) {
        self.set_inventory(&(self.read_file("inventory.toml") + extra_toml));
    }

    /// Returns a kprov command with the shell-quoted arguments in `command_line`.
    pub fn build_command(&self, command_line: &str) -> Command {
        let mut command = subprocess::build_kprov_command(self.home());
        command.args(shlex::split(command_line).unwrap());
        command
    }

    /// Starts kprov in the background, with stdout and stderr piped.
    pub fn spawn_kprov(&self, command_line: &str) -> Child {
        self.build_command(command_line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn run_kprov(&self, command_line: &str) -> CommandResult {
        run_command(&mut self.build_command(command_line))
    }

    /// Runs `kprov deploy`, asserts that it succeeds, and returns its JSON result.
    #[track_caller]
    pub fn deploy(&self) -> Value {
        self.run_kprov("deploy lab.toml --json").assert_success().json()
    }

    /// Applies `action` (`stop`, `start` or `wipe`) to each of the space-separated `nodes`.
    #[track_caller]
    pub fn control_machines(&self, action: &str, nodes: &str) {
        nodes
            .split(' ')
            .for_each(|node| drop(self.run_kprov(&format!("lab {action} lab.toml {node}")).assert_success()));
    }

    /// Runs `script` with `sh -e` on `node`.
    pub fn run_shell(&self, node: &str, script: &str) -> CommandResult {
        run_command(self.build_command("lab exec lab.toml").args([node, "--", "sh", "-ec", script]))
    }

    #[track_caller]
    pub fn upload_file(&self, node: &str, path: &str, contents: &str) {
        run_with_stdin(
            &mut self.build_command(&format!("lab exec lab.toml {node} -- install -D /dev/stdin {path}")),
            contents,
        )
        .assert_success();
    }

    pub fn get_status(&self) -> Value {
        self.run_kprov("lab status lab.toml --json").assert_success().json()
    }

    pub fn list_running_nodes(&self) -> Vec<String> {
        let status = self.get_status();
        let running =
            status["machines"].as_array().unwrap().iter().filter(|machine| machine["state"] == "running");
        running.map(|machine| machine["name"].as_str().unwrap().into()).collect()
    }

    pub fn kubeconfig_path(&self) -> PathBuf {
        self.path(".local/state/kprov/clusters/test-lab/kubeconfig")
    }

    pub fn build_kubectl_command(&self, command_line: &str) -> Command {
        let mut command = Command::new(crate::upstream::get_test_bundle().join("tools/kubectl"));
        command.env_clear().env("HOME", self.home()).env("KUBECONFIG", self.kubeconfig_path());
        command.current_dir(self.home()).args(shlex::split(command_line).unwrap());
        command
    }

    pub fn run_kubectl(&self, command_line: &str) -> CommandResult {
        run_command(&mut self.build_kubectl_command(command_line))
    }

    /// Runs `kubectl apply` on `yaml`, with `BUSYBOX` replaced by the test bundle's busybox image.
    pub fn apply_manifest(&self, yaml: &str) -> CommandResult {
        run_with_stdin(
            &mut self.build_kubectl_command("apply -f -"),
            &yaml.replace("BUSYBOX", &get_busybox_image()),
        )
    }

    /// Deploys the `hello` app (two replicas behind a Service and an Ingress) and waits for its rollout.
    #[track_caller]
    pub fn deploy_hello_app(&self) {
        self.apply_manifest(include_str!("../../scripts/lib/hello.yaml")).assert_success();
        self.run_kubectl("rollout status deployment/hello --timeout=4m").assert_success();
    }

    /// Requests `/` through the ingress, with `host` as the `Host` header.
    pub fn fetch_page(&self, host: &str) -> CommandResult {
        let url = format!("http://{}/", self.get_status()["http"].as_str().unwrap());
        run_command(Command::new("curl").args([
            "-sSf",
            "-m5",
            "--noproxy",
            "*",
            "-H",
            &format!("Host: {host}"),
            &url,
        ]))
    }

    /// Waits until every Node is Ready, and asserts that their names are the space-separated `nodes`.
    #[track_caller]
    pub fn assert_ready(&self, nodes: &str) {
        retry_until_success(|| self.run_kubectl("wait --for=condition=Ready nodes --all --timeout=20s"));
        assert_eq!(
            self.run_kubectl("get nodes -o jsonpath={.items[*].metadata.name}").assert_success().stdout,
            nodes
        );
    }

    /// Returns a snapshot that changes whenever a service or the load balancer restarts on `node`.
    #[track_caller]
    pub fn snapshot_processes(&self, node: &str) -> String {
        let units = "etcd kube-apiserver kube-controller-manager kube-scheduler containerd kubelet kube-proxy kprov-vip kprov-ingress-vip";
        self.run_shell(node, &format!("systemctl show -p Id,InvocationID {units}; pgrep -o haproxy || true"))
            .assert_success()
            .stdout
    }

    /// Like `snapshot_processes`, but only for etcd, the API server, containerd and the kubelet. Use it while
    /// etcd is unhealthy, when the controller manager and the scheduler lose their leases and restart by
    /// themselves.
    #[track_caller]
    pub fn snapshot_core_services(&self, node: &str) -> String {
        self.run_shell(node, "systemctl show -p Id,InvocationID etcd kube-apiserver containerd kubelet")
            .assert_success()
            .stdout
    }

    /// Returns a snapshot that changes with any write to the directories that kprov manages on `node`.
    #[track_caller]
    pub fn snapshot_files(&self, node: &str) -> String {
        let script = "find /etc /opt /root /tmp /usr/local /var/tmp /var/lib/kprov /var/lib/kubelet/config.yaml ! -type d -printf '%p %m %C@\\n' 2>/dev/null | sort
            find /opt /var/lib -maxdepth 1 | sort";
        self.run_shell(node, script).assert_success().stdout
    }

    /// Calls `operation` for each running node, and returns the outputs.
    pub fn map_nodes(&self, operation: impl Fn(&Self, &str) -> String) -> Vec<String> {
        self.list_running_nodes().iter().map(|node| operation(self, node)).collect()
    }

    /// Runs each failed backup again. The first scheduled backup starts 15 minutes after the deploy, and fails if it
    /// overlaps a restore or a key change. `status` reports that until a backup succeeds.
    pub fn retry_failed_backups(&self) {
        let script = "! systemctl -q is-failed kprov-backup || systemctl start kprov-backup";
        self.map_nodes(|lab, node| lab.run_shell(node, script).stdout);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() && std::env::var_os("KPROV_KEEP_FAILED").is_some() {
            self.home.disable_cleanup(true);
            println!("the lab is still up, with HOME={}", self.home().display());
        } else {
            self.run_kprov("lab down lab.toml");
        }
    }
}

/// Returns the entry of the artifact `name` in the test bundle's index.
pub fn find_artifact(name: &str) -> Value {
    find_optional_artifact(name).unwrap()
}

pub fn find_optional_artifact(name: &str) -> Option<Value> {
    let index = fs::read(crate::upstream::get_test_bundle().join("bundle.json")).unwrap();
    let index: Value = serde_json::from_slice(&index).unwrap();
    index["artifacts"].as_array().unwrap().iter().find(|artifact| artifact["name"] == name).cloned()
}

pub fn get_busybox_image() -> String {
    find_artifact("busybox")["image"].as_str().unwrap().into()
}

/// Formats each node row of a run's JSON `result` as "role node status".
pub fn format_rows(result: &Value) -> Vec<String> {
    let row = |row: &Value| ["role", "node", "status"].map(|key| row[key].as_str().unwrap()).join(" ");
    result["items"].as_array().unwrap().iter().map(row).collect()
}

pub fn find_cluster_row(result: &Value, name: &str) -> Value {
    result["cluster_items"].as_array().unwrap().iter().find(|row| row["role"] == name).unwrap().clone()
}

pub fn is_unchanged(result: &Value) -> bool {
    ["items", "cluster_items"]
        .iter()
        .flat_map(|list| result[list].as_array().unwrap())
        .all(|row| row["changed"] == false)
}
