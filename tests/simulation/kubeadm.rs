//! A cluster as kubeadm installs it: static pods, a kubelet unit of its own, and kube-proxy's DaemonSet.

use std::collections::BTreeMap;

use kprov::{
    keyring::Keyring,
    pki::KeyFile,
    resource::{
        Blob,
        adoption::{Predecessor, STATIC_PODS, get_manifest_path, get_unit_name},
    },
    state::UnitProcess,
};
use serde_json::{Value, json};

use crate::{
    etcd::{EtcdCluster, EtcdData, MIB},
    inventory::{InventorySpec, RELEASES},
    services::{CONTAINERD, KUBE_PROXY, KUBELET},
    world::{Machine, World, get_node_address},
};

/// The text of the units that kubeadm's packages install.
pub const PACKAGED_UNIT: &str = "# packaged";
pub const RENEWAL_TIMER: &str = "k8s-certs-renew.timer";
const PROXY_LABEL: &str = "kprov/kube-proxy-pod";

fn render_manifest(part: &str, name: &str) -> String {
    let (address, pki) = (get_node_address(name), "/etc/kubernetes/pki");
    let flags = match part {
        "etcd" => format!(
            "name=etcd-{name} data-dir=/var/lib/etcd trusted-ca-file={pki}/etcd/ca.crt initial-advertise-peer-urls=https://{address}:2380"
        ),
        "kube-apiserver" => format!(
            "client-ca-file={pki}/ca.crt etcd-cafile={pki}/etcd/ca.crt requestheader-client-ca-file={pki}/front-proxy-ca.crt \
             service-account-key-file={pki}/sa.pub service-account-signing-key-file={pki}/sa.key \
             etcd-servers=https://{address}:2379 service-cluster-ip-range=10.96.0.0/12 event-ttl=2h"
        ),
        "kube-controller-manager" => "cluster-cidr=10.244.0.0/16 allocate-node-cidrs=true".into(),
        _ => "leader-elect=true".into(),
    };
    let command: Vec<_> =
        [part.into()].into_iter().chain(flags.split(' ').map(|flag| format!("--{flag}"))).collect();
    let image =
        format!("registry.k8s.io/{part}:{}", if part == "etcd" { RELEASES[0].1 } else { RELEASES[0].0 });
    json!({ "kind": "Pod", "metadata": { "name": part }, "spec": { "containers": [{ "command": command, "image": image }] } }).to_string()
}

fn list_cluster_objects() -> Vec<Value> {
    let container = json!({ "command": ["/usr/local/bin/kube-proxy"], "image": format!("registry.k8s.io/kube-proxy:v{}", RELEASES[0].0) });
    let template = json!({ "spec": { "containers": [container], "nodeSelector": {} } });
    vec![
        json!({ "kind": "DaemonSet", "metadata": { "name": "kube-proxy", "annotations": {} }, "spec": { "template": template, "updateStrategy": { "type": "RollingUpdate" } } }),
        json!({ "kind": "ConfigMap", "metadata": { "name": "kube-proxy" }, "data": { "config.conf": "mode: iptables" } }),
        json!({ "kind": "Service", "metadata": { "name": "kube-dns", "labels": { "k8s-app": "kube-dns" } }, "spec": { "clusterIP": "10.96.0.10" } }),
    ]
}

impl Machine {
    /// The manifest of the static pod that runs in place of `unit`, if there is one.
    pub fn read_manifest(&self, unit: &str) -> Option<&str> {
        Some(&self.files.get(&get_manifest_path(unit.trim_end_matches(".service")))?.text)
    }

    pub fn runs_static_pod(&self, unit: &str) -> bool {
        self.get_process(unit).is_some_and(|process| process.unit_text.starts_with('{'))
            || self
                .units
                .get(unit)
                .is_some_and(|state| state.process.is_none() && state.restarts_at.is_some())
                && self.read_manifest(unit).is_some()
    }

    pub fn read_files(&self, paths: &[String]) -> BTreeMap<String, Blob> {
        let is_requested = |path: &String| {
            paths.iter().any(|other| path == other || other.ends_with('/') && path.starts_with(other))
        };
        let files = self.files.iter().filter(|(path, _)| is_requested(path) && !path.ends_with('/'));
        files.map(|(path, file)| (path.clone(), Blob::new_secret(file.text.as_bytes()))).collect()
    }

    pub fn inspect_unit(&self, unit: &str) -> Option<UnitProcess> {
        self.get_process(unit).filter(|_| !self.runs_static_pod(unit))?;
        let mut arguments = vec![format!("/usr/bin/{}", unit.trim_end_matches(".service"))];
        arguments.extend((unit == KUBELET).then(|| "--config=/var/lib/kubelet/config.yaml".into()));
        Some(UnitProcess {
            arguments,
            is_root: true,
            query_output: "root = '/var/lib/containerd'".into(),
            ..UnitProcess::default()
        })
    }
}

impl World {
    /// Installs a running kubeadm cluster on the nodes of `spec`.
    pub fn install_kubeadm_cluster(&mut self, spec: &InventorySpec) {
        let members: Vec<_> = spec
            .nodes
            .iter()
            .filter(|(_, roles)| roles.contains("etcd"))
            .map(|(name, _)| name.as_str())
            .collect();
        let cluster = self.find_or_create_cluster("kubeadm", &members.join(","), EtcdCluster::default());
        let (keyring, mut objects) = (Keyring::generate(None).unwrap(), list_cluster_objects());
        for (index, (name, roles)) in spec.nodes.iter().enumerate() {
            let member_id = self.etcd_clusters[cluster]
                .members
                .iter()
                .find(|member| member.node == *name)
                .map(|member| member.id);
            let machine = self.get_or_create_machine(name);
            machine.etcd_data = member_id.map(|id| EtcdData { cluster, id, size_bytes: 2 * MIB });
            machine.write_file("/var/lib/kubelet/config.yaml", "clusterDomain: cluster.local\nmaxPods: 64\n");
            machine.write_file("/etc/kubernetes/kubelet.conf", "kubeadm's");
            let is_master = roles.contains("master");
            let key_names = if is_master {
                "ca.crt ca.key etcd/ca.crt etcd/ca.key front-proxy-ca.crt front-proxy-ca.key sa.key sa.pub"
            } else {
                "ca.crt"
            };
            for file in key_names.split(' ').map(|name| KeyFile::try_from(name.to_owned()).unwrap()) {
                machine.write_file(&file.path(), keyring.render_file(file).unwrap().expose());
            }
            if is_master {
                machine.units.entry(RENEWAL_TIMER.into()).or_default().is_enabled = true;
                STATIC_PODS.iter().for_each(|(part, _)| {
                    machine.write_file(&get_manifest_path(part), &render_manifest(part, name))
                });
            }
            for unit in [CONTAINERD, KUBELET] {
                self.get_or_create_machine(name)
                    .write_file(&format!("/etc/systemd/system/{unit}"), PACKAGED_UNIT);
                self.start_unit(name, unit);
                self.get_or_create_machine(name).units.get_mut(unit).unwrap().is_enabled = true;
            }
            self.start_static_pods(name);
            let taints = if roles.contains("worker") {
                json!([])
            } else {
                json!([{ "key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule" }])
            };
            let node_spec = json!({ "podCIDR": format!("10.244.{}.0/24", 2 * index + 1), "taints": taints });
            objects.push(json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name }, "spec": node_spec }));
        }
        let get_key = |object: &Value| {
            [&object["kind"], &object["metadata"]["name"]]
                .map(|text| text.as_str().unwrap().to_owned())
                .into()
        };
        self.etcd_clusters[cluster]
            .objects
            .extend(objects.into_iter().map(|object| (get_key(&object), object)));
    }

    /// Starts the pod of each manifest that has none, as the kubelet does.
    pub fn start_static_pods(&mut self, name: &str) {
        for unit in STATIC_PODS.map(|(part, _)| get_unit_name(part)) {
            let machine = &self.machines[name];
            if machine.read_manifest(&unit).is_none() || machine.runs_static_pod(&unit) {
                continue;
            }
            if machine.get_process(&unit).is_some() {
                self.report_violation(format!("{name} runs {unit} and its static pod"));
            }
            self.log(format!("{name}: start the static pod of {unit}"));
            self.start_unit(name, &unit);
        }
    }

    pub fn retire_predecessor(&mut self, name: &str, unit: &str, predecessor: &Predecessor) {
        if self.machines[name].runs_static_pod(unit) {
            self.check_confirmed(name, unit, unit.trim_end_matches(".service"));
            self.check_server_stop(name, unit);
            self.log(format!("{name}: stop the static pod of {unit}"));
            self.get_or_create_machine(name).units.get_mut(unit).unwrap().stop();
        }
        let machine = self.get_or_create_machine(name);
        machine.claim_paths(&predecessor.list_paths());
        for path in predecessor.list_paths() {
            machine.write_file(&path, "# masked");
            machine
                .files
                .retain(|other, _| *other != path || !matches!(predecessor, Predecessor::StaticPod { .. }));
        }
    }

    /// Reports a violation if kprov starts `unit` beside its predecessor.
    pub fn check_no_predecessor(&mut self, name: &str, unit: &str) {
        let has_proxy_pod = || {
            !self.etcd_clusters.is_empty()
                && self.list_proxy_nodes(self.etcd_clusters.len() - 1).contains(&name)
        };
        if self.machines[name].read_manifest(unit).is_some() || unit == KUBE_PROXY && has_proxy_pod() {
            self.report_violation(format!("{unit} on {name} starts beside kubeadm's"));
        }
    }

    /// The Nodes on which kube-proxy's DaemonSet runs.
    pub fn list_proxy_nodes(&self, cluster: usize) -> Vec<&str> {
        let objects = &self.etcd_clusters[cluster].objects;
        let Some(daemon_set) = objects.get(&("DaemonSet".into(), "kube-proxy".into())) else {
            return Vec::new();
        };
        let selected_value = &daemon_set["spec"]["template"]["spec"]["nodeSelector"][PROXY_LABEL];
        let nodes = objects.iter().filter(|((kind, _), node)| {
            kind == "Node"
                && (selected_value.is_null() || node["metadata"]["labels"][PROXY_LABEL] == *selected_value)
        });
        nodes.map(|((_, name), _)| name.as_str()).collect()
    }

    /// The DaemonSet's pods, and the mirror pods of the working static pods.
    pub fn list_kubeadm_pods(&self, cluster: usize) -> Vec<Value> {
        let create_pod = |part: &str, node: &str, labels| json!({ "kind": "Pod", "metadata": { "name": format!("{part}-{node}"), "labels": labels }, "spec": { "nodeName": node } });
        let mut pods: Vec<_> = self
            .list_proxy_nodes(cluster)
            .into_iter()
            .map(|node| create_pod("kube-proxy", node, json!({ "k8s-app": "kube-proxy" })))
            .collect();
        for (node, machine) in &self.machines {
            let parts = STATIC_PODS.iter().filter(|(part, _)| {
                machine.runs_static_pod(&get_unit_name(part)) && self.is_working(node, &get_unit_name(part))
            });
            pods.extend(parts.map(|(part, _)| create_pod(part, node, json!({ "tier": "control-plane" }))));
        }
        pods
    }
}
