//! Chooses the source of each transfer: a node that has the artifact, or else this computer.
//!
//! Every node that receives an artifact becomes a source, so its copies spread as a tree. Failures are
//! remembered for the whole run, so that a blocked port does not cost a timeout for each artifact.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
};

use tokio::sync::Notify;

use super::sync::lock_ignoring_poison;
use crate::model::{Artifact, NodeName};

/// The maximum number of concurrent relayed transfers from one node, and also to one node.
const MAX_FAN_OUT: usize = 4;
/// After failures with this many relays, a node stops using relays. If no relay has worked, all nodes stop.
const MAX_FAILED_RELAYS: usize = 3;
/// Bounds the search for a source in a large cluster.
const MAX_HOLDERS: usize = 64;

/// Why a relayed transfer failed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RelayFailure {
    /// The source's relay did not start, or has exited.
    NotListening,
    /// The source no longer has the files. It deletes the archive of a listed image after the import.
    MissingCopy,
    /// The files arrived truncated or with another digest.
    CorruptCopy,
    /// The connection between the two nodes failed or stalled.
    Unreachable,
    /// The receiver failed for a reason of its own, such as a missing command.
    ReceiverError,
}

#[derive(Default)]
struct NodeState {
    outgoing_count: usize,
    incoming_count: usize,
    /// Whether a transfer from this node has succeeded.
    has_served: bool,
    cannot_serve: bool,
    cannot_receive: bool,
    /// The sources to which this node's connections have failed.
    unreachable_sources: BTreeSet<NodeName>,
}

static UNUSED_NODE_STATE: NodeState = NodeState {
    outgoing_count: 0,
    incoming_count: 0,
    has_served: false,
    cannot_serve: false,
    cannot_receive: false,
    unreachable_sources: BTreeSet::new(),
};

#[derive(Default)]
struct ArtifactState {
    /// The nodes that have a verified copy.
    holders: BTreeSet<NodeName>,
    /// The nodes with a transfer in progress.
    receivers: BTreeSet<NodeName>,
}

enum Choice {
    Relay(NodeName),
    Upload,
    /// A transfer in progress will provide a source, or free one.
    Wait,
}

#[derive(Default)]
struct SourceState {
    artifacts: BTreeMap<Artifact, ArtifactState>,
    nodes: BTreeMap<NodeName, NodeState>,
    /// The sources that did not listen, or that some receiver could not reach.
    failed_sources: BTreeSet<NodeName>,
    has_any_relay_worked: bool,
}

impl SourceState {
    fn get_node(&self, node: &NodeName) -> &NodeState {
        self.nodes.get(node).unwrap_or(&UNUSED_NODE_STATE)
    }

    fn get_node_mut(&mut self, node: &NodeName) -> &mut NodeState {
        self.nodes.entry(node.clone()).or_default()
    }

    fn get_artifact_mut(&mut self, artifact: &Artifact) -> &mut ArtifactState {
        self.artifacts.entry(artifact.clone()).or_default()
    }

    fn can_use_relays(&self, receiver: &NodeState) -> bool {
        !receiver.cannot_receive
            && receiver.unreachable_sources.len() < MAX_FAILED_RELAYS
            && (self.has_any_relay_worked || self.failed_sources.len() < MAX_FAILED_RELAYS)
    }

    /// Whether `source` may serve `receiver`. Another receiver's failure excludes only a source that has never
    /// served, because otherwise the cause is more likely that receiver. A node may serve itself, which verifies
    /// an image archive that it has kept.
    fn can_serve(&self, source: &NodeName, receiver: &NodeName) -> bool {
        let state = self.get_node(source);
        !state.cannot_serve
            && (state.has_served || !self.failed_sources.contains(source))
            && !self.get_node(receiver).unreachable_sources.contains(source)
    }

    fn choose_source(&self, receiver: &NodeName, artifact: &Artifact) -> Choice {
        let receiver_state = self.get_node(receiver);
        let Some(copies) = self.artifacts.get(artifact).filter(|_| self.can_use_relays(receiver_state))
        else {
            return Choice::Upload;
        };
        let can_serve = |source: &&NodeName| self.can_serve(source, receiver);
        let free_holders = (copies.holders.iter().filter(can_serve))
            .filter(|source| self.get_node(source).outgoing_count < MAX_FAN_OUT);
        // Prefer a source that has served, so that few nodes start a relay.
        let best_holder = free_holders.min_by_key(|source| {
            let state = self.get_node(source);
            (!state.has_served, state.outgoing_count)
        });
        match best_holder {
            Some(source) if receiver_state.incoming_count < MAX_FAN_OUT => Choice::Relay(source.clone()),
            _ if copies.holders.iter().chain(&copies.receivers).any(|node| can_serve(&node)) => Choice::Wait,
            _ => Choice::Upload,
        }
    }
}

/// The copies of each artifact on the nodes, and the transfers in progress. The engine polls all tasks from one
/// future, so the state changes only at an `await`.
#[derive(Default)]
pub(super) struct SourceTable {
    state: Mutex<SourceState>,
    transfer_ended: Notify,
}

impl SourceTable {
    /// Records that `node` has a verified copy of `artifact`.
    pub fn add_holder(&self, artifact: &Artifact, node: &NodeName) {
        let mut state = lock_ignoring_poison(&self.state);
        let holders = &mut state.get_artifact_mut(artifact).holders;
        if holders.len() < MAX_HOLDERS {
            holders.insert(node.clone());
        }
    }

    /// Waits until a node can relay `artifact` to `receiver`, or until no transfer in progress can provide such
    /// a node, and reserves the transfer.
    pub async fn reserve_transfer<'a>(
        &'a self,
        receiver: &'a NodeName,
        artifact: &'a Artifact,
    ) -> Reservation<'a> {
        loop {
            let transfer_ended = self.transfer_ended.notified();
            let choice = lock_ignoring_poison(&self.state).choose_source(receiver, artifact);
            match choice {
                Choice::Relay(source) => return Reservation::new(self, receiver, artifact, Some(source)),
                Choice::Upload => return self.reserve_upload(receiver, artifact),
                Choice::Wait => transfer_ended.await,
            }
        }
    }

    /// Reserves an upload from this computer, whichever nodes have `artifact`.
    pub fn reserve_upload<'a>(&'a self, receiver: &'a NodeName, artifact: &'a Artifact) -> Reservation<'a> {
        Reservation::new(self, receiver, artifact, None)
    }
}

/// A transfer in progress. Dropping it frees its slots and wakes the waiting tasks.
pub(super) struct Reservation<'a> {
    table: &'a SourceTable,
    receiver: &'a NodeName,
    artifact: &'a Artifact,
    /// The node that relays the artifact. `None` for an upload from this computer.
    pub source: Option<NodeName>,
}

impl<'a> Reservation<'a> {
    fn new(
        table: &'a SourceTable,
        receiver: &'a NodeName,
        artifact: &'a Artifact,
        source: Option<NodeName>,
    ) -> Self {
        let mut state = lock_ignoring_poison(&table.state);
        state.get_artifact_mut(artifact).receivers.insert(receiver.clone());
        if let Some(source) = &source {
            state.get_node_mut(source).outgoing_count += 1;
            state.get_node_mut(receiver).incoming_count += 1;
        }
        Self { table, receiver, artifact, source }
    }

    pub fn record_success(self) {
        self.table.add_holder(self.artifact, self.receiver);
        if let Some(source) = &self.source {
            let mut state = lock_ignoring_poison(&self.table.state);
            state.get_node_mut(source).has_served = true;
            state.has_any_relay_worked = true;
        }
    }

    pub fn record_failure(self, failure: RelayFailure) {
        let Some(source) = &self.source else { return };
        let mut state = lock_ignoring_poison(&self.table.state);
        match failure {
            RelayFailure::NotListening => {
                state.get_node_mut(source).cannot_serve = true;
                state.failed_sources.insert(source.clone());
            }
            RelayFailure::MissingCopy | RelayFailure::CorruptCopy => {
                state.get_artifact_mut(self.artifact).holders.remove(source);
            }
            RelayFailure::Unreachable => {
                state.get_node_mut(self.receiver).unreachable_sources.insert(source.clone());
                state.failed_sources.insert(source.clone());
            }
            RelayFailure::ReceiverError => state.get_node_mut(self.receiver).cannot_receive = true,
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut state = lock_ignoring_poison(&self.table.state);
        state.get_artifact_mut(self.artifact).receivers.remove(self.receiver);
        if let Some(source) = &self.source {
            state.get_node_mut(source).outgoing_count -= 1;
            state.get_node_mut(self.receiver).incoming_count -= 1;
        }
        self.table.transfer_ended.notify_waiters();
    }
}
