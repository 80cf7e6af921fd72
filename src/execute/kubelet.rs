//! Waits for a kubelet to post a fresh Node status. A Node keeps its old status until then, so the Ready
//! condition alone does not show that a restarted kubelet works.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::{executor::Executor, wait::retry_until_timeout};
use crate::{
    k8s::object::ObjectId,
    model::{Error, ErrorKind, NodeName, Result},
    plan::StatusFreshness,
};

/// A kubelet polls its container runtime every 5 s, and posts a status change within a further 10.4 s.
const STATUS_UPDATE_DELAY: Duration = Duration::from_secs(16);

impl Executor<'_> {
    /// Waits until the status of `node` satisfies `freshness` and, if `requires_ready`, is Ready. `timeout`
    /// applies separately to each Lease renewal and to the status.
    pub(super) async fn wait_for_node_status(
        &self,
        node: &NodeName,
        requires_ready: bool,
        freshness: &StatusFreshness,
        timeout: Duration,
    ) -> Result<()> {
        self.fail_on_unit_crash(
            node,
            "kubelet.service",
            self.poll_node_status(node, requires_ready, freshness, timeout),
        )
        .await
    }

    async fn poll_node_status(
        &self,
        node: &NodeName,
        requires_ready: bool,
        freshness: &StatusFreshness,
        timeout: Duration,
    ) -> Result<()> {
        if matches!(freshness, StatusFreshness::AfterLeaseRenewals) {
            self.wait_for_lease_renewals(node, timeout).await?;
        }
        let attempt = async || {
            let node_object = self.clients.kube.get_node(node).await?.unwrap_or_default();
            let readiness_result = match freshness {
                StatusFreshness::KubeletVersion(version)
                    if !node_object.has_kubelet_minor_version(*version) =>
                {
                    Err("it still reports its old version".into())
                }
                StatusFreshness::BootIdOtherThan(old_boot_id)
                    if node_object.boot_id() == Some(old_boot_id.as_str()) =>
                {
                    Err("it has not reported since its reboot".into())
                }
                _ if requires_ready || !node_object.has_conditions() => node_object.check_ready(),
                _ => Ok(()),
            };
            readiness_result.map_err(|reason| not_ready_error(node, &reason))
        };
        retry_until_timeout(timeout, attempt).await
    }

    /// Waits for two Lease renewals, and for at least [`STATUS_UPDATE_DELAY`]. Some kubelets post a status only
    /// when it changes, but all renew their Lease every 10 s. The first renewal may precede the first status.
    async fn wait_for_lease_renewals(&self, node: &NodeName, timeout: Duration) -> Result<()> {
        let earliest_end = Instant::now() + STATUS_UPDATE_DELAY;
        let lease = ObjectId::new("coordination.k8s.io/v1", "Lease", Some("kube-node-lease"), node.as_str());
        let wait_for_renewal = async |previous_time: Option<Value>| {
            retry_until_timeout(timeout, async || {
                let renew_time =
                    self.clients.kube.get(&lease).await?.unwrap_or_default()["spec"]["renewTime"].take();
                if Some(&renew_time) == previous_time.as_ref() {
                    return Err(not_ready_error(node, "its kubelet has not yet renewed its Lease twice"));
                }
                Ok(renew_time)
            })
            .await
        };
        let initial_time = wait_for_renewal(None).await?;
        let first_renewal_time = wait_for_renewal(Some(initial_time)).await?;
        wait_for_renewal(Some(first_renewal_time)).await?;
        sleep_until(earliest_end).await;
        Ok(())
    }
}

fn not_ready_error(node: &NodeName, reason: &str) -> Error {
    let fix = "check that the node reaches port 6443 of the masters, and run `journalctl -u kubelet` there";
    Error::new(format!("{node} is not Ready: {reason}"), fix).with_kind(ErrorKind::Unhealthy).into_transient()
}
