//! Waits until a workload is ready: CoreDNS, Traefik or an add-on.

use super::{
    deadline::Deadline,
    executor::Executor,
    wait::{LONG_TIMEOUT, retry_until_timeout},
};
use crate::{
    engine::TaskLog,
    k8s::{
        object::ObjectId,
        pod::PodView,
        workload::{RequiredReplicas, check_rollout},
    },
    model::{AddonName, Error, ErrorKind, NodeName, Result, take_last_lines},
    observe::objects::get_recorded_addon,
    plan::WorkloadTarget,
};

impl Executor<'_> {
    /// Polls `target` until it is ready, fails permanently or times out.
    pub(super) async fn wait_for_workload(&self, target: &WorkloadTarget, log: TaskLog<'_>) -> Result<()> {
        match target {
            WorkloadTarget::CoreDns => {
                match retry_until_timeout(LONG_TIMEOUT, async || self.check_coredns_ready().await).await {
                    // This check reads no pods, so its error has no pod details yet.
                    Err(error) => {
                        Err(error.with_detail(describe_pods(&self.list_app_pods("kube-dns", None).await?)))
                    }
                    result => result,
                }
            }
            WorkloadTarget::Traefik { node } => {
                retry_until_timeout(LONG_TIMEOUT, async || self.check_traefik_ready(node).await).await
            }
            WorkloadTarget::Addon { name, timeout } => {
                let wait = async |deadline: &Deadline| {
                    deadline.retry(async || self.check_addon_ready(name).await).await
                };
                self.run_within_addon_timeout(name, *timeout, log, wait).await
            }
        }
    }

    async fn check_coredns_ready(&self) -> Result<()> {
        let id = ObjectId::new("apps/v1", "Deployment", Some("kube-system"), "coredns");
        let deployment = self.clients.kube.get(&id).await?.unwrap_or_default();
        check_rollout(&deployment, RequiredReplicas::AtLeastOne)
            .map_err(|reason| pods_not_ready_error(format!("CoreDNS is not serving: {reason}"), "kube-dns"))
    }

    /// Checks that `node` has a ready Traefik pod from the DaemonSet's current template.
    async fn check_traefik_ready(&self, node: &NodeName) -> Result<()> {
        let id = ObjectId::new("apps/v1", "DaemonSet", Some("kube-system"), "traefik");
        let daemon_set = self.clients.kube.get(&id).await?.unwrap_or_default();
        let generation =
            daemon_set["metadata"]["annotations"]["deprecated.daemonset.template.generation"].as_str();
        let pods = self.list_app_pods("traefik", Some(node)).await?;
        if pods
            .iter()
            .any(|pod| pod.metadata.label("pod-template-generation") == generation && pod.is_ready())
        {
            return Ok(());
        }
        Err(pods_not_ready_error(format!("Traefik is not serving on {node}"), "traefik")
            .with_detail(describe_pods(&pods)))
    }

    /// The error is transient unless one of the add-on's Jobs has failed.
    async fn check_addon_ready(&self, name: &AddonName) -> Result<()> {
        let live = get_recorded_addon(&self.clients.kube, name).await?.unwrap_or_default();
        let problems = live.list_problems();
        let Some((first, others)) = problems.split_first() else { return Ok(()) };
        let error = Error::new(
            format!("{name} is not running: {first}"),
            "correct that and deploy again, or raise the add-on's `timeout`",
        )
        .with_kind(ErrorKind::Unhealthy)
        .with_detail(take_last_lines(&others.join("\n")));
        Err(Error { is_transient: !live.has_failed(), ..error })
    }

    /// Lists the `kube-system` pods whose `k8s-app` label is `app`, on `node` or on all nodes.
    pub(super) async fn list_app_pods(&self, app: &str, node: Option<&NodeName>) -> Result<Vec<PodView>> {
        let (label_selector, field_selector) =
            (format!("k8s-app={app}"), node.map(|node| format!("spec.nodeName={node}")).unwrap_or_default());
        let query = [("labelSelector", label_selector.as_str()), ("fieldSelector", &field_selector)];
        self.clients.kube.list_views(Some("kube-system"), &query).await
    }
}

/// Formats the state of each of `pods`, one line each.
fn describe_pods(pods: &[PodView]) -> String {
    pods.iter().map(PodView::describe_unready_state).collect::<Vec<_>>().join("\n")
}

fn pods_not_ready_error(reason: String, app: &str) -> Error {
    Error::new(reason, format!("run `kubectl -n kube-system describe pods -l k8s-app={app}`"))
        .with_kind(ErrorKind::Unhealthy)
        .into_transient()
}
