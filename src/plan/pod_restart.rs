//! Chooses the pods to evict next, so that each workload keeps most of its replicas even without a disruption budget.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;

use crate::k8s::pod::PodView;

/// The number of workloads that restart at the same time.
const MAX_CONCURRENCY: usize = 10;
/// How long a controller may take to create a replacement. After that, it is taken to have scaled down.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(60);

/// How to treat a pod whose eviction loses work: a Job's, or one without a controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartPolicy {
    WaitForUnreplaceable,
    /// Deletes pods without a controller, and waits for Jobs.
    DeleteUnmanaged,
    SkipUnreplaceable,
}

/// The state of a rolling restart of the pods that hold the cluster's credentials.
pub struct PodRestarter {
    /// A pod that was created up to this time has the old credentials.
    cutoff: Timestamp,
    token_secrets: BTreeSet<String>,
    policy: RestartPolicy,
    /// For each workload that has lost a ready pod: its size before, and when a pod of it was last terminating.
    disrupted_workloads: BTreeMap<String, (usize, Duration)>,
}

/// The result of one poll.
#[derive(Default)]
pub struct RestartRound<'a> {
    pub evictions: Vec<&'a PodView>,
    pub outdated_count: usize,
    /// `None` once the restart is complete.
    pub wait_reason: Option<String>,
}

/// A pod without a controller is its own workload.
fn get_workload_name(pod: &PodView) -> String {
    pod.metadata.format_controller().unwrap_or_else(|| pod.metadata.format_namespaced_name())
}

impl PodRestarter {
    /// `token_secrets` holds the `NAMESPACE/NAME` of each Secret with a service account token.
    pub fn new(cutoff: Timestamp, token_secrets: BTreeSet<String>, policy: RestartPolicy) -> Self {
        Self { cutoff, token_secrets, policy, disrupted_workloads: BTreeMap::new() }
    }

    /// Returns why `pod` must not be evicted, if it must not.
    fn find_eviction_obstacle(&self, pod: &PodView) -> Option<&'static str> {
        if pod.metadata.controller_kind() == Some("Job") {
            return Some("belongs to a Job, and has not finished");
        }
        (pod.is_unmanaged() && self.policy != RestartPolicy::DeleteUnmanaged)
            .then_some("has no controller to recreate it; delete it, or pass `--delete-unmanaged-pods`")
    }

    fn is_outdated(&self, pod: &PodView) -> bool {
        pod.metadata.creation_timestamp <= self.cutoff
            && pod.holds_cluster_credentials(&self.token_secrets)
            && (self.policy != RestartPolicy::SkipUnreplaceable || self.find_eviction_obstacle(pod).is_none())
    }

    /// Plans the next evictions from all of the cluster's `pods`. `now` is the time since any fixed instant.
    pub fn plan_round<'a>(&mut self, pods: &'a [PodView], now: Duration) -> RestartRound<'a> {
        let mut workloads: BTreeMap<_, Vec<_>> =
            self.disrupted_workloads.keys().map(|name| (name.clone(), Vec::new())).collect();
        for pod in pods.iter().filter(|pod| !pod.has_finished()) {
            workloads.entry(get_workload_name(pod)).or_default().push(pod);
        }
        let (mut round, mut busy_count, mut candidates) = (RestartRound::default(), 0, Vec::new());
        for (name, pods) in workloads {
            let outdated: Vec<_> = pods.iter().copied().filter(|pod| self.is_outdated(pod)).collect();
            let (unavailable_count, wait_reason) = self.count_unavailable(&name, &pods, now);
            if outdated.is_empty()
                && (unavailable_count == 0 || !self.disrupted_workloads.contains_key(&name))
            {
                self.disrupted_workloads.remove(&name);
                continue;
            }
            round.outdated_count += outdated.len();
            if let Some((pod, obstacle)) =
                outdated.iter().find_map(|pod| Some((pod, self.find_eviction_obstacle(pod)?)))
            {
                let pod = pod.metadata.format_namespaced_name();
                round.wait_reason.get_or_insert_with(|| format!("the pod {pod} {obstacle}"));
                continue;
            }
            round.wait_reason =
                wait_reason.or(round.wait_reason).or_else(|| Some(format!("{name} is not restarted yet")));
            busy_count += usize::from(unavailable_count > 0);
            candidates.push((name, pods, outdated, unavailable_count));
        }
        for (name, pods, outdated, unavailable_count) in candidates {
            if unavailable_count == 0 && busy_count >= MAX_CONCURRENCY {
                continue;
            }
            busy_count += usize::from(unavailable_count == 0);
            let running = outdated.into_iter().filter(|pod| !pod.metadata.is_terminating());
            let (mut ready, unready): (Vec<_>, Vec<_>) = running.partition(|pod| pod.is_ready());
            // Unready pods go first, so that the last ready one stays if no replacement can start.
            let max_unavailable = if unready.is_empty() { (pods.len() / 10).max(1) } else { 0 };
            ready.truncate(max_unavailable.saturating_sub(unavailable_count));
            if ready.iter().any(|pod| pod.metadata.controller_kind().is_some()) {
                let size = pods.iter().filter(|pod| !pod.metadata.is_terminating()).count();
                let (expected_size, evicted_at) = self.disrupted_workloads.entry(name).or_default();
                (*expected_size, *evicted_at) =
                    (if unavailable_count == 0 { size } else { size.max(*expected_size) }, now);
            }
            round.evictions.extend(unready.into_iter().chain(ready));
        }
        round
    }

    /// Counts the replicas of the workload `name` that are between an eviction and readiness, and describes one.
    fn count_unavailable(&mut self, name: &str, pods: &[&PodView], now: Duration) -> (usize, Option<String>) {
        let (terminating, running): (Vec<&PodView>, Vec<_>) =
            pods.iter().partition(|pod| pod.metadata.is_terminating());
        let starting: Vec<_> = running
            .iter()
            .filter(|pod| pod.metadata.creation_timestamp > self.cutoff && !pod.is_ready())
            .collect();
        let mut missing_count = 0;
        if let Some((expected_size, last_terminating_at)) = self.disrupted_workloads.get_mut(name) {
            if !terminating.is_empty() {
                *last_terminating_at = now;
            }
            if now < *last_terminating_at + REPLACEMENT_TIMEOUT {
                missing_count = expected_size.saturating_sub(running.len());
            }
        }
        let reason = match (starting.first(), terminating.first()) {
            (Some(pod), _) => Some(format!("a pod of {name} is not ready: {}", pod.describe_unready_state())),
            (None, Some(pod)) => {
                Some(format!("the pod {} has not terminated", pod.metadata.format_namespaced_name()))
            }
            (None, None) => (missing_count > 0).then(|| format!("{name} has not replaced a pod")),
        };
        (terminating.len().max(starting.len() + missing_count), reason)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::view::ObjectView;

    /// `description` is a pod's name, then its controller's kind or `-`, then any of `new`, `unready`, `terminating`.
    fn create_pod(description: &str) -> PodView {
        let words: Vec<_> = description.split(' ').collect();
        let owners =
            (words[1] != "-").then(|| json!([{ "kind": words[1], "name": "web", "controller": true }]));
        let year = if words.contains(&"new") { 2001 } else { 1999 };
        let readiness = if words.contains(&"unready") { "False" } else { "True" };
        let object = json!({
            "metadata": {
                "name": words[0],
                "creationTimestamp": format!("{year}-01-01T00:00:00Z"),
                "deletionTimestamp": words.contains(&"terminating").then_some("now"),
                "ownerReferences": owners,
            },
            "spec": { "nodeName": "w1", "volumes": [{ "projected": { "sources": [{ "serviceAccountToken": {} }] } }] },
            "status": { "conditions": [{ "type": "Ready", "status": readiness }] },
        });
        PodView::parse(object).unwrap()
    }

    /// Each of `polls` is a time in seconds, the pods, and the expected evictions, or `None` if the restart is done.
    #[track_caller]
    fn assert_rounds(policy: RestartPolicy, polls: &[(u64, &[&str], Option<&str>)]) {
        let mut restarter =
            PodRestarter::new("2000-01-01T00:00:00Z".parse().unwrap(), BTreeSet::new(), policy);
        for (seconds, descriptions, expected) in polls {
            let pods: Vec<_> = descriptions.iter().copied().map(create_pod).collect();
            let round = restarter.plan_round(&pods, Duration::from_secs(*seconds));
            let evictions: String = round.evictions.iter().map(|pod| pod.metadata.name.as_str()).collect();
            assert_eq!(round.wait_reason.map(|_| evictions).as_deref(), *expected, "{descriptions:?}");
        }
    }

    #[test]
    fn the_next_replica_waits_for_a_ready_replacement() {
        assert_rounds(
            RestartPolicy::WaitForUnreplaceable,
            &[
                (0, &["a DaemonSet", "b DaemonSet"], Some("a")),
                (1, &["a DaemonSet terminating", "b DaemonSet"], Some("")),
                (30, &["b DaemonSet"], Some("")),
                (90, &["b DaemonSet", "c DaemonSet new unready"], Some("")),
                (91, &["b DaemonSet", "c DaemonSet new"], Some("b")),
                (92, &["c DaemonSet new", "d DaemonSet new unready"], Some("")),
                (93, &["c DaemonSet new", "d DaemonSet new"], None),
            ],
        );
    }

    #[test]
    fn a_workload_that_scaled_down_does_not_block() {
        let polls = [
            (0, &["a ReplicaSet", "b ReplicaSet"][..], Some("a")),
            (61, &["b ReplicaSet"], Some("b")),
            (122, &[], None),
        ];
        assert_rounds(RestartPolicy::WaitForUnreplaceable, &polls);
    }

    #[test]
    fn the_last_ready_replica_stays_while_no_replacement_starts() {
        assert_rounds(
            RestartPolicy::WaitForUnreplaceable,
            &[
                (0, &["a ReplicaSet", "b ReplicaSet unready"], Some("b")),
                (999, &["a ReplicaSet", "c ReplicaSet new unready"], Some("")),
            ],
        );
        assert_rounds(
            RestartPolicy::WaitForUnreplaceable,
            &[(0, &["a ReplicaSet unready"], Some("a")), (1, &["b ReplicaSet new unready"], None)],
        );
    }

    #[test]
    fn a_job_is_never_evicted_and_an_unmanaged_pod_only_on_request() {
        for (policy, expected) in [
            (RestartPolicy::WaitForUnreplaceable, Some("")),
            (RestartPolicy::DeleteUnmanaged, Some("b")),
            (RestartPolicy::SkipUnreplaceable, None),
        ] {
            assert_rounds(policy, &[(0, &["a Job", "b -"], expected)]);
        }
    }
}
