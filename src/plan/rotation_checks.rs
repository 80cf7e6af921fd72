//! Decides whether a rotation may begin, continue, enter its next phase or be aborted.

use super::{
    action::Action, deploy::create_deploy_builder, desired::DesiredState, membership::resolve_control_plane,
    node::PartScope, skew,
};
use crate::{
    inventory::{Cluster, Node},
    model::{Error, ErrorKind, Result, Role, Task},
    pki::{KeyFile, RotationPhase, RotationScope},
    preflight::PreflightReport,
    resource::{Resource, record},
    role,
    state::Facts,
};

/// What the operator asks of a rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RotationRequest {
    pub scope: RotationScope,
    pub goal: RotationGoal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotationGoal {
    Complete,
    /// Stop after the switch phase.
    Pause,
    Abort,
}

/// The change to the cluster record with which a phase starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    Begin(RotationScope),
    /// The record stays in its phase, which an earlier run may not have completed.
    Resume,
    Advance,
    Abort,
}

/// Chooses the next transition, and fails unless every node that it needs is usable. A run advances only from a
/// phase that it has completed itself, so never in its first.
pub fn choose_transition(
    cluster: &Cluster,
    facts: &Facts,
    preflight: &PreflightReport,
    request: RotationRequest,
    is_first_phase: bool,
) -> Result<Transition> {
    let transition =
        if is_first_phase { choose_first_transition(facts, request)? } else { Transition::Advance };
    let is_abort = request.goal == RotationGoal::Abort;
    let is_unusable = |node: &&Node| {
        !preflight.usable_nodes.contains_key(&node.name) || facts.require_joined_machine(&node.name).is_err()
    };
    let mut required_nodes = cluster.nodes.values().filter(|node| !is_abort || node.has_role(Role::Master));
    if let Some(Node { name, maintenance, .. }) = required_nodes.find(is_unusable) {
        let cause = if *maintenance { "is in maintenance" } else { "is unreachable, or not deployed" };
        let reason =
            format!("this needs every {}, and {name} {cause}", if is_abort { "master" } else { "node" });
        let fix = format!("bring {name} back and deploy, or run `kprov remove INVENTORY {name}`");
        return Err(Error::new(reason, fix).with_kind(ErrorKind::StateUnknown));
    }
    let live_nodes =
        if is_abort { None } else { Some(facts.require_api("no key can be rotated")?.nodes.keys()) };
    let control_plane = resolve_control_plane(cluster, facts);
    let servers = control_plane.masters.iter().chain(&control_plane.etcd).map(|(name, _)| name);
    if let Some(name) =
        servers.chain(live_nodes.into_iter().flatten()).find(|name| !cluster.nodes.contains_key(*name))
    {
        let reason =
            format!("{name} is in the cluster but not in the inventory, so its keys would not change");
        let fix = format!("add {name} to the inventory, or run `kprov remove INVENTORY {name}`");
        return Err(Error::new(reason, fix).with_kind(ErrorKind::StateUnknown));
    }
    if !is_abort {
        require_managed_keys(cluster, request.scope)?;
    }
    Ok(transition)
}

fn choose_first_transition(facts: &Facts, request: RotationRequest) -> Result<Transition> {
    let create_conflict =
        |reason: String, fix: String| Err(Error::new(reason, fix).with_kind(ErrorKind::Conflict));
    let Some(rotation) = facts.keys.get_unfinished_rotation() else {
        return match request.goal {
            RotationGoal::Abort => {
                create_conflict("no rotation is in progress".into(), "omit `--abort`".into())
            }
            _ if is_completion_interrupted(facts, request.scope) => Ok(Transition::Resume),
            _ => Ok(Transition::Begin(request.scope)),
        };
    };
    let resume_fix = format!("finish it with `{}`", rotation.format_resume_command());
    let problem = match (request.goal, rotation.phase) {
        _ if request.scope != rotation.scope => "is in progress",
        (RotationGoal::Abort, RotationPhase::Trust) => return Ok(Transition::Abort),
        (RotationGoal::Abort, RotationPhase::Abort) => return Ok(Transition::Resume),
        (RotationGoal::Abort, _) => "has switched to the new keys, and cannot be aborted",
        (_, RotationPhase::Abort) => "is being aborted",
        (RotationGoal::Pause, RotationPhase::Retire) => "has deleted the old keys, and cannot pause",
        _ => return Ok(Transition::Resume),
    };
    create_conflict(format!("the rotation of `{}` {problem}", rotation.scope), resume_fix)
}

/// Whether a rotation of `scope` is complete in the newest record, but a master has not yet confirmed that record.
fn is_completion_interrupted(facts: &Facts, scope: RotationScope) -> bool {
    let (path, expected_digest) =
        (KeyFile::RecordDigest.path(), facts.keys.digests.get(&KeyFile::RecordDigest));
    let mut recorded_digests = facts
        .reachable_machines()
        .flat_map(|(_, machine)| machine.parts.values())
        .filter_map(|part| part.files.get(&path));
    facts.keys.latest_rotation.is_some_and(|rotation| rotation.scope == scope)
        && recorded_digests.any(|digest| Some(digest) != expected_digest)
}

/// Fails if the inventory points a component at a file of its own in place of a key in `scope`.
fn require_managed_keys(cluster: &Cluster, scope: RotationScope) -> Result<()> {
    let Some((key, flag)) = cluster.nodes.values().find_map(|node| role::find_key_override(node, scope))
    else {
        return Ok(());
    };
    let reason = format!("`{key}.args.{flag}` is set, so kprov does not control every key of `{scope}`");
    Err(Error::new(reason, format!("delete `{flag}` and deploy, or rotate the other keys one by one"))
        .with_kind(ErrorKind::InvalidInventory))
}

/// Fails unless every node has committed the keys of the current record. A rotation begins only if a deploy would
/// disrupt nothing, so that it carries no other change. `facts` is from before `transition`.
pub fn check_transition(
    desired: &DesiredState,
    facts: &Facts,
    preflight: &PreflightReport,
    transition: Transition,
) -> Result<()> {
    skew::require_no_pending_upgrade(desired, facts)?;
    if facts.rebuilt_identity.is_some() {
        return Err(record::create_damaged_error(record::CLUSTER_PATH));
    }
    let is_beginning = matches!(transition, Transition::Begin(_));
    if !is_beginning && transition != Transition::Advance {
        return Ok(());
    }
    let has_outdated_keys = |task: &Task<Action>| match &task.action {
        Action::WriteNodeRecord { with_keys, .. } => *with_keys,
        Action::Converge(converge) => {
            (converge.diff.is_stale || converge.diff.is_pending)
                && converge.part.resources.iter().any(Resource::depends_on_keys)
        }
        _ => false,
    };
    let (builder, _) = create_deploy_builder(desired, facts, preflight, PartScope::All)?;
    let mut tasks = builder.dag.node_weights();
    let Some(task) = tasks.find(|task| has_outdated_keys(task) || is_beginning && task.is_disruptive) else {
        return Ok(());
    };
    let fix = if is_beginning { "run `kprov deploy` first" } else { "run the same command again" };
    Err(Error::new(format!("{} is not up to date", task.id), fix)
        .with_kind(ErrorKind::Conflict)
        .with_detail(task.action.describe_changes().join("\n")))
}
