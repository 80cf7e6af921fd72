//! The actions that tasks run. Each holds all the inputs that the executor needs, and no secret.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use super::{
    adoption_step::{AdoptionStep, ComponentOnNode},
    diff::Diff,
    object_action::{Apply, Install, PlannedChanges},
    pod_restart::RestartPolicy,
    safety_check::SafetyCheck,
};
use crate::{
    inventory::Vip,
    k8s::node_spec::NodeSpec,
    model::{AddonName, Artifact, Digest, NodeName, Version},
    pki::RevocationTarget,
    resource::{Part, ReadinessProbe, Server, adoption::Predecessor, record::NodeRegistration},
    state::MemberId,
};

/// The operation that one task performs.
#[derive(Clone, Debug)]
pub enum Action {
    /// Master init: generates the cluster's identity and keys, and commits them on this master.
    InitCluster {
        registration: NodeRegistration,
    },
    /// Writes the record that marks a machine as a member of this cluster. With `with_keys` (master join),
    /// also copies the cluster's keys.
    WriteNodeRecord {
        registration: NodeRegistration,
        with_keys: bool,
    },
    /// Transfers `artifact` to the node's staging directory, without affecting the running version.
    StageArtifact {
        node: NodeName,
        artifact: Artifact,
        /// Nodes that already have `artifact`, and can relay it.
        sources: Vec<NodeName>,
    },
    Converge(Box<Converge>),
    /// Waits for the Node's status, then commits the node's deferred changes or rolls them back.
    CommitNode {
        node: NodeName,
        require_ready: bool,
        freshness: StatusFreshness,
    },
    /// Creates or updates a Node. `changes` holds the plan lines, and is empty if the Node could not be read.
    Register {
        spec: NodeSpec,
        changes: Vec<String>,
        /// Whether the plan expects the update to evict pods.
        evicts_pods: bool,
    },
    Apply(Box<Apply>),
    Install(Box<Install>),
    /// Removes an add-on, and continues if an object cannot be deleted.
    RemoveAddon {
        name: AddonName,
        /// The `--delete` arguments: objects to delete although they may hold data.
        confirmed_deletions: BTreeSet<String>,
        planned_changes: Box<PlannedChanges>,
        timeout: Duration,
    },
    /// Waits until the condition holds.
    Await(Condition),
    Drain(Drain),
    Uncordon {
        node: NodeName,
    },
    /// Runs the `rollout.gate` script on a master until it succeeds.
    RunRolloutGate {
        script: Arc<[u8]>,
    },
    /// Stores a backup on the first of `masters` that succeeds. A pinned backup is exempt from `backup.keep`.
    Backup {
        masters: Vec<NodeName>,
        is_pinned: bool,
    },
    /// Runs the user's command before a reboot.
    RunCommand {
        node: NodeName,
        command: String,
        /// The node's servers, which the command may restart.
        servers: ServerStops,
    },
    /// Reboots the node, unless its boot id already differs from `boot_id`.
    Reboot {
        node: NodeName,
        boot_id: String,
        /// The units to stop before the reboot, in order.
        units: Vec<String>,
        servers: ServerStops,
    },
    /// Adds `node` to the list of removed nodes or, if `removed` is false, deletes it from that list.
    MarkRemoved {
        node: NodeName,
        removed: bool,
    },
    /// Removes the node's member from etcd.
    LeaveEtcd {
        node: NodeName,
        address: Option<Ipv4Addr>,
    },
    /// Stops and deletes everything that kprov installed on the node.
    Wipe {
        node: NodeName,
        data_directories: BTreeMap<String, String>,
        /// The backup directory to delete too. `None` keeps the backups.
        backup_directory: Option<String>,
        servers: ServerStops,
    },
    Etcd(EtcdAction),
    DeleteNode {
        node: NodeName,
    },
    Restore {
        node: NodeName,
        step: RestoreStep,
    },
    Rotation(RotationStep),
    Adoption(AdoptionStep),
    Check(Check),
}

/// A cluster-wide step after which less depends on a key that is being replaced.
#[derive(Clone, Copy, Debug)]
pub enum RotationStep {
    /// Has the controller manager sign a new token for each token Secret.
    RefreshTokenSecrets,
    /// Evicts each pod that started with an earlier CA bundle or token.
    RestartPods(RestartPolicy),
    /// Rewrites each Secret until etcd holds only ones that the active key has encrypted.
    ReencryptSecrets,
    /// Deletes retired CAs from the ConfigMap that aggregated API servers trust, to which Kubernetes only appends.
    PruneTrustedCas,
}

/// The servers that an action stops on its node, and the safety checks that it runs first.
#[derive(Clone, Debug, Default)]
pub struct ServerStops {
    pub stopped: Vec<Server>,
    pub checks: Vec<SafetyCheck>,
}

/// A smoke test that runs in pods on `nodes`.
#[derive(Clone, Debug)]
pub struct Check {
    pub nodes: BTreeSet<NodeName>,
    /// The digest of the desired state, recorded if the test passes. `None` in `verify`, which requires every
    /// node to be Ready.
    pub state_digest: Option<Digest>,
    pub mtu: u16,
    pub image: String,
    /// Whether to prove that a NetworkPolicy denies one connection and allows another.
    pub tests_policies: bool,
    /// How long each test is retried before it fails.
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub enum EtcdAction {
    /// Discards the history, which the API servers cannot do under a NOSPACE alarm.
    Compact,
    Defragment {
        node: NodeName,
        servers: ServerStops,
    },
    /// Clears NOSPACE if every member is below its quota. With `all`, clears other alarms too.
    Disarm {
        all: bool,
    },
    /// Compacts, defragments and disarms if the restored snapshot holds an alarm.
    ClearRestoredAlarms,
    RemoveMember(MemberId),
}

/// Applies `diff` to bring one part on one node to its desired state.
#[derive(Clone, Debug)]
pub struct Converge {
    pub node: NodeName,
    pub part: Part,
    pub diff: Diff,
    /// False for a part that the inventory disables.
    pub enabled: bool,
    pub join_mode: Option<EtcdJoinMode>,
    pub safety_checks: Vec<SafetyCheck>,
    /// `None` if there is no working generation to roll back to, or the service's inputs do not change.
    pub previous_generation: Option<PreviousGeneration>,
    /// Whether the node's [`Action::CommitNode`] commits the change.
    pub defers_commit: bool,
    /// State files to delete while the service is stopped.
    pub checkpoints: Vec<String>,
    pub replaces_expired_certificates: bool,
    /// What the part's service replaces, in an adoption.
    pub predecessor: Option<Predecessor>,
}

/// The files that a rollback restores or deletes.
#[derive(Clone, Debug)]
pub struct PreviousGeneration {
    pub paths: Vec<String>,
    /// The paths that the change adds and no other part uses.
    pub added_paths: Vec<String>,
}

/// What a drain or a removal destroys. Pods and claims are named `NAMESPACE/NAME`.
#[derive(Clone, Debug, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DataLoss {
    Pod(String),
    EmptyDir { volume: String, pod: String },
    LocalVolume { claim: String },
}

impl std::fmt::Display for DataLoss {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Pod(pod) => write!(f, "lose the pod {pod}, which has no controller to recreate it"),
            Self::EmptyDir { volume, pod } => write!(f, "lose the emptyDir {volume} of {pod}"),
            Self::LocalVolume { claim } => write!(f, "abandon the local volume of {claim}"),
        }
    }
}

/// Cordons `node` and evicts its pods.
#[derive(Clone, Debug)]
pub struct Drain {
    pub node: NodeName,
    /// Whether pods without a controller may be deleted.
    pub deletes_unmanaged: bool,
    pub losses: Vec<DataLoss>,
}

/// A step of a restore. Every node completes a step before any node starts the next.
#[derive(Clone, Debug)]
pub enum RestoreStep {
    /// Unpacks the snapshot beside the live data, with the `etcdutl` of this artifact.
    Unpack(Artifact),
    /// Stops `units` in order.
    StopControlPlane { units: Vec<String>, servers: ServerStops },
    /// Moves the unpacked snapshot into etcd's data directory, and renames any previous data.
    SwapData,
}

/// How an etcd member that has never been healthy enters the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EtcdJoinMode {
    /// The member bootstraps a new cluster.
    InitialMember,
    /// The member has no data, so it joins as a learner.
    JoinAsLearner,
    /// The member has data from an interrupted join, and may still be a learner.
    ResumeJoin,
}

/// A condition that a task waits for.
#[derive(Clone, Debug)]
pub enum Condition {
    /// `unit` on `node` is running and passes its readiness probes.
    Healthy {
        node: NodeName,
        unit: String,
        readiness_probes: Vec<ReadinessProbe>,
        server: Option<Server>,
        /// Whether the unit was crash-looping, so that it must also keep running for a while.
        must_stabilize: bool,
    },
    /// No two nodes hold `vip`.
    SingleVipHolder {
        vip: Vip,
        /// Whether a listed node must hold the VIP. True if the inventory lists all nodes that may hold it.
        requires_holder: bool,
        timeout: Duration,
    },
    /// The Node has reported its status. `require_ready` is false if the node cannot be Ready until the user
    /// installs a pod network.
    NodeReported {
        node: NodeName,
        require_ready: bool,
        freshness: StatusFreshness,
    },
    WorkloadReady(WorkloadTarget),
    /// The API server admits a new NetworkPolicy.
    PoliciesAdmitted,
    /// The API server on `node` denies the certificates of `target`.
    Revoked {
        node: NodeName,
        target: RevocationTarget,
        /// The user and groups of the test request.
        subject: (String, Vec<String>),
    },
}

/// The workload that [`Condition::WorkloadReady`] waits for.
#[derive(Clone, Debug)]
pub enum WorkloadTarget {
    /// Ready once all replicas are up to date and one is available.
    CoreDns,
    /// Ready once `node` has a ready pod from the DaemonSet's current template.
    Traefik { node: NodeName },
    /// Ready once all of the add-on's objects exist and are healthy.
    Addon { name: AddonName, timeout: Duration },
}

/// How to distinguish a Node's fresh status from the status that it had before a change.
#[derive(Clone, Debug)]
pub enum StatusFreshness {
    /// Any status is accepted.
    Any,
    /// The status reports this kubelet version.
    KubeletVersion(Version),
    /// No Node field identifies a fresh status, so wait for two Lease renewals.
    AfterLeaseRenewals,
    /// The status reports a boot id other than this one.
    BootIdOtherThan(String),
}

impl Converge {
    /// The component that this action takes over, if it is a handover.
    pub fn to_predecessor_component(&self) -> Option<ComponentOnNode> {
        let predecessor = self.predecessor.clone()?;
        Some(ComponentOnNode {
            node: self.node.clone(),
            part: self.part.name.clone(),
            predecessor,
            server: self.part.policy.safety_check,
        })
    }
}
