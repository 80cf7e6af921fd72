//! The Kubernetes API, with the kubelets and controllers that fill in objects' status.

use std::time::Duration;

use futures::future::BoxFuture;
use hyper::{Method, StatusCode};
use kprov::{
    client::{https::HttpResponse, kubernetes::KubeApi},
    model::Result,
};
use serde_json::{Value, json};

use crate::{
    faults::{CallKind, create_connection_error},
    node::SimulatedNode,
    services::{API_SERVER, CONTAINERD, KUBELET},
    world::{World, get_node_address, seconds},
};

/// Every kind is served under every API version, with its lower-case name as the resource.
const KINDS: &str = "ClusterRole ClusterRoleBinding ConfigMap DaemonSet Deployment Ingress IngressClass Lease Node \
    PersistentVolume Pod PodDisruptionBudget Role RoleBinding Secret Service ServiceAccount ValidatingAdmissionPolicy \
    ValidatingAdmissionPolicyBinding";
/// A restarted kubelet's Node keeps its old status for this long.
const STATUS_LAG: Duration = seconds(8);
const NODE_MONITOR_GRACE_PERIOD: Duration = seconds(40);

/// The status that a kubelet last reported.
#[derive(Clone, Default)]
pub struct NodeStatus {
    is_ready: bool,
    version: String,
    boot_count: u32,
    reported_at: Option<Duration>,
}

pub fn create_response(status: u16, body: Value) -> HttpResponse {
    HttpResponse { status: StatusCode::from_u16(status).unwrap(), body }
}

fn apply_merge_patch(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        if value.is_null() {
            target.as_object_mut().unwrap().remove(key);
        } else {
            apply_merge_patch(&mut target[key], value);
        }
    }
}

impl World {
    pub fn is_kubelet_connected(&self, name: &str, serving_masters: &[&str]) -> bool {
        self.is_working(name, KUBELET) && self.can_reach_api(name, serving_masters)
    }

    /// Updates the status of each connected kubelet, and recreates its Node unless an admission policy denies it.
    fn update_node_statuses(&mut self, cluster_index: usize) {
        let masters = self.list_serving_masters();
        let connected: Vec<_> =
            self.machines.keys().filter(|name| self.is_kubelet_connected(name, &masters)).cloned().collect();
        for name in connected {
            let (now, is_ready) = (self.now, self.is_working(&name, CONTAINERD));
            let objects = &mut self.etcd_clusters[cluster_index].objects;
            let key = ("Node".to_owned(), name.clone());
            if !objects.contains_key(&key) {
                let policy = objects.get(&("ValidatingAdmissionPolicy".into(), "kprov-removed".into()));
                if policy.is_some_and(|policy| policy.to_string().contains(&format!("system:node:{name}"))) {
                    continue;
                }
                objects
                    .insert(key, json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name } }));
            }
            let machine = self.get_or_create_machine(&name);
            let last_start = [KUBELET, CONTAINERD]
                .iter()
                .filter_map(|unit| Some(machine.get_process(unit)?.started_at))
                .max()
                .unwrap();
            let version = machine.get_process(KUBELET).unwrap().version.clone();
            let status = &mut machine.node_status;
            if status.reported_at.is_none() || now >= last_start + STATUS_LAG {
                (status.is_ready, status.version, status.boot_count) =
                    (is_ready, version, machine.boot_count);
            }
            status.reported_at = Some(now);
        }
    }

    fn is_node_ready(&self, name: &str) -> bool {
        let status = self.machines.get(name).map(|machine| &machine.node_status);
        status.is_some_and(|status| {
            status.is_ready
                && status.reported_at.is_some_and(|time| self.now < time + NODE_MONITOR_GRACE_PERIOD)
        })
    }

    fn list_nodes(&self, cluster_index: usize, label: Option<&str>) -> Vec<&str> {
        let nodes = self.etcd_clusters[cluster_index].objects.iter().filter(|((kind, _), _)| kind == "Node");
        let labelled_nodes =
            nodes.filter(|(_, node)| label.is_none_or(|label| node["metadata"]["labels"][label].is_string()));
        labelled_nodes.map(|((_, name), _)| name.as_str()).collect()
    }

    fn add_status(&self, cluster_index: usize, mut object: Value) -> Value {
        let create_conditions =
            |is_ready| json!([{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }]);
        let count_ready = |label| {
            self.list_nodes(cluster_index, label).into_iter().filter(|name| self.is_node_ready(name)).count()
        };
        object["status"] = match object["kind"].as_str().unwrap() {
            "Node" => {
                let name = object["metadata"]["name"].as_str().unwrap();
                let status = &self.machines[name].node_status;
                if status.reported_at.is_none() {
                    return object;
                }
                json!({
                    "conditions": create_conditions(self.is_node_ready(name)),
                    "addresses": [{ "type": "InternalIP", "address": get_node_address(name) }],
                    "nodeInfo": { "kubeletVersion": format!("v{}", status.version), "bootID": status.boot_count.to_string(), "containerRuntimeVersion": "containerd://2.1.0" },
                })
            }
            "Pod" => {
                json!({ "conditions": create_conditions(self.is_node_ready(object["spec"]["nodeName"].as_str().unwrap())) })
            }
            "Deployment" => json!({ "availableReplicas": count_ready(None).min(2) }),
            "DaemonSet" if object["metadata"]["name"] == "kube-proxy" => {
                let count = self.list_proxy_nodes(cluster_index).len();
                json!({ "desiredNumberScheduled": count, "updatedNumberScheduled": count, "numberAvailable": count })
            }
            "DaemonSet" => {
                let count = self.list_nodes(cluster_index, Some(INGRESS_LABEL)).len();
                json!({ "desiredNumberScheduled": count, "updatedNumberScheduled": count, "numberAvailable": count_ready(Some(INGRESS_LABEL)) })
            }
            _ => return object,
        };
        object
    }

    fn list_objects(&self, cluster_index: usize, kind: &str, query: &str) -> Vec<Value> {
        let get_parameter = |key| {
            url::form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == key).unwrap_or_default().1
        };
        let (selector, fields) = (get_parameter("labelSelector"), get_parameter("fieldSelector"));
        let (label, values) = selector.split_once([' ', '=']).unwrap_or_default();
        let mut objects: Vec<_> = if selector == "k8s-app=traefik" {
            let create_pod = |node| json!({ "kind": "Pod", "metadata": { "name": "traefik" }, "spec": { "nodeName": node } });
            self.list_nodes(cluster_index, Some(INGRESS_LABEL)).into_iter().map(create_pod).collect()
        } else {
            let objects_of_kind = self.etcd_clusters[cluster_index]
                .objects
                .iter()
                .filter(|((object_kind, _), _)| object_kind == kind)
                .map(|(_, object)| object);
            let is_selected = |object: &&Value| {
                let value = object["metadata"]["labels"][label].as_str();
                label.is_empty() || values.split(['(', ',', ')']).any(|selected| Some(selected) == value)
            };
            let kubeadm_pods = if kind == "Pod" { self.list_kubeadm_pods(cluster_index) } else { Vec::new() };
            objects_of_kind.chain(&kubeadm_pods).filter(is_selected).cloned().collect()
        };
        objects.retain(|object| {
            fields.split_once('=').is_none_or(|(field, value)| {
                field.split('.').fold(object, |parent, key| &parent[key]) == value
            })
        });
        objects.into_iter().map(|object| self.add_status(cluster_index, object)).collect()
    }

    fn handle_request(
        &mut self,
        cluster_index: usize,
        method: &Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> HttpResponse {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let segments: Vec<_> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
        let Some(resource) = segments.first() else {
            let resources = KINDS.split(' ').map(|kind| json!({ "kind": kind, "name": kind.to_lowercase() }));
            return create_response(200, json!({ "resources": resources.collect::<Vec<_>>() }));
        };
        let kind = KINDS.split(' ').find(|kind| kind.eq_ignore_ascii_case(resource)).unwrap();
        if ["Node", "Lease", "Pod", "Deployment", "DaemonSet"].contains(&kind) {
            self.update_node_statuses(cluster_index);
        }
        let name = segments.get(1).copied().or_else(|| body?.1["metadata"]["name"].as_str());
        let Some(name) = name else {
            return create_response(200, json!({ "items": self.list_objects(cluster_index, kind, query) }));
        };
        let key = (kind.to_owned(), name.to_owned());
        let existing = self.etcd_clusters[cluster_index].objects.get(&key).cloned();
        if *method == Method::GET {
            let renewal_count = self.get_report_time(name).map(|time| time.as_secs() / 10);
            return match existing {
                _ if kind == "Lease" => {
                    create_response(200, json!({ "spec": { "renewTime": renewal_count } }))
                }
                Some(object) => create_response(200, self.add_status(cluster_index, object)),
                None => match self
                    .list_kubeadm_pods(cluster_index)
                    .into_iter()
                    .find(|pod| pod["metadata"]["name"] == name)
                {
                    Some(pod) => create_response(200, self.add_status(cluster_index, pod)),
                    None => create_response(404, Value::Null),
                },
            };
        }
        if kind == "ValidatingAdmissionPolicy" && self.now < self.faults.api_overloaded_until {
            return create_response(504, "request did not complete within the timeout".into());
        }
        if kind == "Service" {
            if let Some(duration) = self.faults.next_address_leak.take() {
                self.faults.address_leaked_until = self.now + duration;
                return create_response(504, "request did not complete within the timeout".into());
            }
            if self.now < self.faults.address_leaked_until {
                return create_response(422, "provided IP is already allocated".into());
            }
        }
        let object = match (body, existing) {
            _ if segments.get(2) == Some(&"eviction") => None,
            (Some(("application/merge-patch+json", patch)), Some(mut object)) => {
                apply_merge_patch(&mut object, patch);
                Some(object)
            }
            (Some(("application/merge-patch+json", _)), None) => return create_response(404, Value::Null),
            (Some(_), Some(_)) if *method == Method::POST && kind != "Node" => {
                return create_response(409, Value::Null);
            }
            (Some(("application/apply-patch+yaml", applied)), existing) => {
                // The list of removed nodes is a field that another manager has set.
                let mut object = existing.filter(|_| kind == "ConfigMap").unwrap_or_default();
                apply_merge_patch(&mut object, applied);
                object["metadata"]["managedFields"] = json!([{ "manager": "kprov" }]);
                Some(object)
            }
            (Some((_, object)), _) => {
                let mut object = object.clone();
                object["metadata"]["creationTimestamp"] = self.format_time().into();
                Some(object)
            }
            (None, _) => None,
        };
        if !query.contains("dryRun") {
            let cluster = &mut self.etcd_clusters[cluster_index];
            if cluster.has_alarm {
                return create_response(500, "etcdserver: mvcc: database space exceeded".into());
            }
            match &object {
                Some(object) => cluster.objects.insert(key, object.clone()),
                None => cluster.objects.remove(&key),
            };
        }
        create_response(200, object.unwrap_or_default())
    }

    fn get_report_time(&self, name: &str) -> Option<Duration> {
        self.machines.get(name)?.node_status.reported_at
    }
}

const INGRESS_LABEL: &str = "node-role.kubernetes.io/ingress";

pub struct SimulatedApiServer(pub SimulatedNode);

impl KubeApi for SimulatedApiServer {
    fn send_request<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        body: Option<(&'a str, &'a Value)>,
    ) -> BoxFuture<'a, Result<HttpResponse>> {
        let call = match path {
            "/readyz" => CallKind::ApiHealth,
            _ if method == Method::GET => CallKind::Read,
            _ => CallKind::Write,
        };
        let name = &self.0.name;
        Box::pin(self.0.call(call, move |world| {
            if !world.is_alive(name, API_SERVER) {
                return Err(create_connection_error(name));
            }
            Ok(match world.find_backing_etcd_cluster(name) {
                None => create_response(500, "[-]etcd failed".into()),
                Some(_) if ["/readyz", "/metrics"].contains(&path) => create_response(200, "ok".into()),
                Some(cluster_index) => {
                    world.run_key_controllers(cluster_index, name);
                    let response = world.handle_request(cluster_index, &method, path, body);
                    if let Some((_, secret)) = path.split_once("/secret/").filter(|_| method == Method::PATCH)
                    {
                        world.encrypt_secret(cluster_index, name, secret);
                    }
                    response
                }
            })
        }))
    }
}
