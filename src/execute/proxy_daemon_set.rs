//! Moves nodes out of kubeadm's kube-proxy DaemonSet and back. A node selector decides where it runs, so that it
//! also stays off the nodes that join later.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{
    executor::Executor,
    wait::{SHORT_TIMEOUT, retry_until_timeout},
};
use crate::{
    k8s::{
        object::ObjectId,
        pod::PodView,
        workload::{RequiredReplicas, check_rollout},
    },
    model::{Error, ErrorKind, NodeName, Result},
    observe::objects::MAX_CONCURRENCY,
    plan::ComponentOnNode,
    resource::adoption::{PROXY_DAEMON_SET, Predecessor},
};

/// Marks a node on which the DaemonSet runs.
const NODE_LABEL: &str = "kprov/kube-proxy-pod";
/// Holds the DaemonSet's own update strategy while it has the node selector.
const STRATEGY_ANNOTATION: &str = "kprov/update-strategy";

fn get_daemon_set_id() -> ObjectId {
    ObjectId::new("apps/v1", "DaemonSet", Some("kube-system"), PROXY_DAEMON_SET)
}

/// Returns a merge patch. A null `saved_strategy` deletes the annotation and the node selector.
fn build_patch(strategy: Value, saved_strategy: Option<String>) -> Value {
    let selector = json!({ NODE_LABEL: saved_strategy.as_ref().map(|_| "true") });
    json!({
        "metadata": { "annotations": { STRATEGY_ANNOTATION: saved_strategy } },
        "spec": { "updateStrategy": strategy, "template": { "spec": { "nodeSelector": selector } } },
    })
}

fn create_wait_error(reason: String) -> Error {
    let fix = format!("run `kubectl -n kube-system describe daemonset {PROXY_DAEMON_SET}`");
    Error::new(reason, fix).with_kind(ErrorKind::Unhealthy).into_transient()
}

impl Executor<'_> {
    async fn set_labels(&self, nodes: &[NodeName], value: Option<&str>) -> Result<()> {
        let patch = &json!({ "metadata": { "labels": { NODE_LABEL: value } } });
        let patch_node = |node: &NodeName| {
            let id = ObjectId::for_node(node.as_str());
            retry_until_timeout(SHORT_TIMEOUT, async move || self.clients.kube.patch(&id, patch).await)
        };
        stream::iter(nodes).map(patch_node).buffer_unordered(MAX_CONCURRENCY).try_collect().await
    }

    /// Labels `nodes`, and then adds the node selector. With the `OnDelete` strategy that restarts no pod.
    pub(super) async fn restrict_daemon_set(&self, nodes: &[NodeName]) -> Result<()> {
        self.set_labels(nodes, Some("true")).await?;
        let (kube, id) = (&self.clients.kube, get_daemon_set_id());
        retry_until_timeout(SHORT_TIMEOUT, async || match kube.get(&id).await? {
            Some(live) if live["metadata"]["annotations"][STRATEGY_ANNOTATION].is_null() => {
                let saved_strategy = live["spec"]["updateStrategy"].to_string();
                kube.patch(
                    &id,
                    &build_patch(json!({ "type": "OnDelete", "rollingUpdate": null }), Some(saved_strategy)),
                )
                .await
            }
            _ => Ok(()),
        })
        .await
    }

    /// Reverses [`Self::restrict_daemon_set`], and waits for the rollout.
    pub(super) async fn release_daemon_set(&self, nodes: &[NodeName]) -> Result<()> {
        let (kube, id) = (&self.clients.kube, get_daemon_set_id());
        retry_until_timeout(self.cluster.rollout.effective_timeout(), async || {
            let live = kube.get(&id).await?.unwrap_or_default();
            if let Some(strategy) = live["metadata"]["annotations"][STRATEGY_ANNOTATION].as_str() {
                kube.patch(&id, &build_patch(serde_json::from_str(strategy).unwrap_or_default(), None))
                    .await?;
                return Err(create_wait_error(format!("{id} has not been updated")));
            }
            check_rollout(&live, RequiredReplicas::All)
                .map_err(|cause| create_wait_error(format!("{id} is not ready: {cause}")))
        })
        .await?;
        self.set_labels(nodes, None).await
    }

    /// If the predecessor of `component` is the DaemonSet's pod, removes it and waits until it is gone.
    pub(super) async fn vacate_daemon_set(&self, component: &ComponentOnNode) -> Result<()> {
        let ComponentOnNode { node, predecessor: Predecessor::DaemonSetPod, .. } = component else {
            return Ok(());
        };
        self.set_labels(std::slice::from_ref(node), None).await?;
        self.wait_for_proxy_pods(node, "has not stopped", <[_]>::is_empty).await
    }

    pub(super) async fn rejoin_daemon_set(&self, node: &NodeName) -> Result<()> {
        self.set_labels(std::slice::from_ref(node), Some("true")).await?;
        let is_running =
            |pods: &[PodView]| pods.iter().any(|pod| pod.is_ready() && !pod.metadata.is_terminating());
        self.wait_for_proxy_pods(node, "is not ready", is_running).await
    }

    async fn wait_for_proxy_pods(
        &self,
        node: &NodeName,
        problem: &str,
        is_done: impl Fn(&[PodView]) -> bool,
    ) -> Result<()> {
        retry_until_timeout(self.get_verification_timeout(), async || {
            if is_done(&self.list_app_pods(PROXY_DAEMON_SET, Some(node)).await?) {
                return Ok(());
            }
            Err(create_wait_error(format!("the pod of the DaemonSet {PROXY_DAEMON_SET} on {node} {problem}")))
        })
        .await
    }
}
