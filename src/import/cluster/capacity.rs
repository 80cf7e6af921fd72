//! Checks that each node has room for the node-local balancer. The kubelet evicts workloads to admit that pod.

use std::collections::{BTreeMap, HashMap};

use super::findings::Findings;
use crate::{
    k8s::{node::NodeView, pod::PodView},
    model::{NodeName, parse_quantity},
};

/// The requests in `roles/node/balancer-pod.yaml`, and the pod itself.
const BALANCER_REQUESTS: [(&str, &str); 3] = [("cpu", "25m"), ("memory", "32Mi"), ("pods", "1")];

pub(super) fn check_capacity(
    nodes: &BTreeMap<NodeName, NodeView>,
    pods: &[PodView],
    findings: &mut Findings,
) {
    let mut pods_by_node: HashMap<_, Vec<_>> = HashMap::new();
    // An interrupted adoption may have started the balancer.
    for pod in
        pods.iter().filter(|pod| !pod.has_finished() && pod.metadata.label("k8s-app") != Some("api-balancer"))
    {
        pods_by_node.entry(pod.node_name()).or_default().push(pod);
    }
    for (name, node) in nodes {
        let pods = pods_by_node.get(name.as_str()).map_or(&[][..], Vec::as_slice);
        for (resource, request) in BALANCER_REQUESTS {
            let allocatable =
                node.as_json()["status"]["allocatable"][resource].as_str().and_then(parse_quantity);
            let requested: f64 = pods
                .iter()
                .map(|pod| if resource == "pods" { 1.0 } else { pod.compute_request(resource) })
                .sum();
            let required = requested + parse_quantity(request).unwrap_or_default();
            // The tolerance absorbs the rounding of millicores.
            if allocatable.is_some_and(|allocatable| required > allocatable + 1e-6) {
                let reason = format!(
                    "kprov's balancer requests {request}, and would evict a pod; move a pod to another node"
                );
                findings.add_blocker(Some(name), format!("the allocatable `{resource}`"), reason);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::view::ObjectView;

    #[test]
    fn a_node_without_room_for_the_balancer_is_a_blocker() {
        let create_container =
            |cpu: &str| json!({ "resources": { "requests": { "cpu": cpu, "memory": "1Gi" } } });
        let mut sidecar = create_container("75m");
        sidecar["restartPolicy"] = "Always".into();
        let spec = json!({ "nodeName": "w1", "containers": [create_container("900m")], "initContainers": [create_container("100m"), sidecar] });
        let pods = ["Running", "Succeeded"]
            .map(|phase| PodView::parse(json!({ "spec": spec, "status": { "phase": phase } })).unwrap());
        for (cpu, memory, pod_count, expected) in [
            ("1", "2080Mi", "2", ""),
            ("999m", "3Gi", "2", "cpu"),
            ("1", "2Gi", "2", "memory"),
            ("1", "3Gi", "1", "pods"),
        ] {
            let status = json!({ "allocatable": { "cpu": cpu, "memory": memory, "pods": pod_count } });
            let nodes =
                [("w1".parse().unwrap(), NodeView::parse(json!({ "status": status })).unwrap())].into();
            let mut findings = Findings::default();
            check_capacity(&nodes, &pods, &mut findings);
            let resources: String =
                findings.blockers.keys().filter_map(|(subject, _)| subject.split('`').nth(1)).collect();
            assert_eq!(resources, expected);
        }
    }

    #[test]
    fn the_requests_match_the_balancer_manifest() {
        let [(_, cpu), (_, memory), _] = BALANCER_REQUESTS;
        let manifest = include_str!("../../../roles/node/balancer-pod.yaml");
        assert!(manifest.contains(&format!("requests: {{ cpu: {cpu}, memory: {memory} }}")));
    }
}
