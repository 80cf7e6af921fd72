//! The canonical form of a plan, from which its id is hashed. It holds no message text and no Rust name.

use petgraph::algo::toposort;
use serde_json::{Value, json};

use super::{
    action::{Action, Converge, EtcdAction, EtcdJoinMode, RestoreStep, RotationStep},
    diff::Activation,
    graph::Plan,
    object_action::PlannedChanges,
};
use crate::{
    inventory::Cluster,
    k8s::{object::ObjectId, set_diff::ObjectChange},
    model::{Digest, Task},
    pki::{KeyFile, Usage},
    resource::{CertificateFormat, Content, Resource},
    state::Facts,
};

/// Returns the plan id, which covers every change, the order of disruptive tasks, the batch size and the
/// gate.
pub(super) fn hash_plan(plan: &Plan, cluster: &Cluster, facts: &Facts) -> String {
    let dag = plan.dag();
    // Each task's position in the rollout: the maximum number of disruptive tasks on any path to the task.
    let mut positions = vec![0; dag.node_count()];
    for task in toposort(dag, None).unwrap_or_default() {
        let next = positions[task.index()] + usize::from(dag[task].is_disruptive);
        dag.neighbors(task)
            .for_each(|dependent| positions[dependent.index()] = positions[dependent.index()].max(next));
    }
    let changing_tasks = dag.node_indices().filter(|task| !dag[*task].action.describe_changes().is_empty());
    let mut tasks: Vec<_> =
        changing_tasks.map(|task| (positions[task.index()], hash_task(&dag[task], facts))).collect();
    tasks.sort();
    let canonical = json!({
        "cluster": cluster.name,
        "cluster_id": facts.identity().map(|identity| &identity.id),
        "batch": cluster.rollout.batch_size(),
        "gate": cluster.gate_script().map(Digest::compute),
        "tasks": tasks,
    });
    Digest::compute(canonical.to_string()).to_string()
}

/// Returns the digest of `task`. Secrets are included only if the digest of the cluster's encryption key is
/// available as a salt, so that they cannot be brute-forced from the result.
pub(super) fn hash_task(task: &Task<Action>, facts: &Facts) -> String {
    let salt = facts.keys.digests.get(&KeyFile::EncryptionConfig);
    let (stops, checks) = task.action.declare_stops();
    let action = encode_action(&task.action, salt.is_some());
    Digest::compute(json!([salt, task.id, task.is_disruptive, stops, checks, action]).to_string())
        .to_short_hex()
}

fn encode_action(action: &Action, with_secrets: bool) -> Value {
    match action {
        Action::InitCluster { registration } => json!(["init", registration]),
        Action::WriteNodeRecord { registration, with_keys } => json!(["enrol", registration, with_keys]),
        Action::StageArtifact { artifact, .. } => json!(["upload", artifact]),
        Action::Converge(converge) => encode_converge(converge, with_secrets),
        Action::Register { spec, .. } => json!(["register", spec.apply(None).0]),
        Action::Apply(apply) => {
            let objects =
                apply.set.objects.iter().filter(|object| with_secrets || object["kind"] != "Secret");
            json!(["apply", objects.collect::<Vec<_>>(), encode_planned_changes(&apply.planned_changes)])
        }
        Action::Install(install) => {
            json!([
                "install",
                install.chart.archive.digest,
                with_secrets.then_some(install.chart.values.digest),
                install.chart.namespace,
                encode_planned_changes(&install.planned_changes)
            ])
        }
        Action::RemoveAddon { name, planned_changes, .. } => {
            json!(["purge", name, encode_planned_changes(planned_changes)])
        }
        Action::Drain(drain) => json!(["drain", drain.deletes_unmanaged, drain.losses]),
        Action::Uncordon { .. } => json!(["uncordon"]),
        Action::RunRolloutGate { script } => json!(["gate", Digest::compute(script)]),
        Action::Backup { is_pinned, .. } => json!(["backup", is_pinned]),
        Action::RunCommand { command, .. } => json!(["run", command]),
        Action::Reboot { boot_id, .. } => json!(["reboot", boot_id]),
        Action::MarkRemoved { removed, .. } => json!(["mark_removed", removed]),
        Action::LeaveEtcd { address, .. } => json!(["leave_etcd", address]),
        Action::Wipe { data_directories: directories, backup_directory, .. } => {
            json!(["wipe", directories, backup_directory])
        }
        Action::DeleteNode { .. } => json!(["delete_node"]),
        Action::Etcd(EtcdAction::Compact) => json!(["compact"]),
        Action::Etcd(EtcdAction::Defragment { .. }) => json!(["defragment"]),
        Action::Etcd(EtcdAction::Disarm { all }) => json!(["disarm", all]),
        Action::Etcd(EtcdAction::ClearRestoredAlarms) => json!(["clear_restored_alarms"]),
        Action::Etcd(EtcdAction::RemoveMember(id)) => json!(["remove_member", id]),
        Action::Restore { step: RestoreStep::Unpack(etcd), .. } => json!(["unpack", etcd]),
        Action::Restore { step: RestoreStep::StopControlPlane { units, .. }, .. } => json!(["halt", units]),
        Action::Restore { step: RestoreStep::SwapData, .. } => json!(["swap"]),
        Action::Rotation(RotationStep::RefreshTokenSecrets) => json!(["refresh_tokens"]),
        Action::Rotation(RotationStep::RestartPods(_)) => json!(["restart_pods"]),
        Action::Rotation(RotationStep::ReencryptSecrets) => json!(["reencrypt"]),
        Action::Rotation(RotationStep::PruneTrustedCas) => json!(["prune_cas"]),
        // No command applies a saved plan of an adoption, and the task's id names the step.
        Action::Adoption(_) => json!(["adoption"]),
        Action::Await(_) | Action::CommitNode { .. } | Action::Check(_) => json!(["wait"]),
    }
}

fn encode_converge(converge: &Converge, with_secrets: bool) -> Value {
    let Converge { part, diff, .. } = converge;
    json!({
        "changes": diff.changes.iter().map(|change| encode_resource(&change.resource, with_secrets)).collect::<Vec<_>>(),
        "dropped": diff.removed_paths,
        "retired": diff.removed_service,
        "checkpoints": converge.checkpoints,
        "service": part.service,
        "reload": part.reload,
        "activation": match diff.activation {
            Activation::None => "none",
            Activation::Enable => "enable",
            Activation::Start => "start",
            Activation::Reload => "reload",
            Activation::Restart => "restart",
        },
        "membership": converge.join_mode.map(|join_mode| match join_mode {
            EtcdJoinMode::InitialMember => "initial",
            EtcdJoinMode::JoinAsLearner => "join",
            EtcdJoinMode::ResumeJoin => "resume",
        }),
    })
}

fn encode_resource(resource: &Resource, with_secrets: bool) -> Value {
    match resource {
        Resource::Package(package) => json!(["package", package.name]),
        Resource::Module(module) => json!(["module", module.name]),
        Resource::Sysctl { key, value } => json!(["sysctl", key, value]),
        Resource::Directory { path, mode } => json!(["directory", path, mode]),
        Resource::File(file) => match &file.content {
            Content::Inline(blob) => {
                json!([
                    "file",
                    file.path,
                    file.mode,
                    (with_secrets || !blob.is_secret).then_some(blob.digest)
                ])
            }
            Content::Key(key) => json!(["key", file.path, file.mode, key.path()]),
        },
        Resource::Certificate(certificate) => {
            let spec = &certificate.spec;
            let usages = [Usage::Server, Usage::Client].map(|usage| spec.usages.contains(&usage));
            let server = if let CertificateFormat::Kubeconfig { server, .. } = &certificate.format {
                Some(server)
            } else {
                None
            };
            json!([
                "certificate",
                resource.list_paths(),
                spec.issuer,
                spec.user,
                spec.groups,
                spec.subject_alt_names,
                usages,
                spec.lifetime.as_secs(),
                server
            ])
        }
        Resource::Binary { artifact, link, .. } => json!(["link", link, artifact]),
        Resource::Image(artifact) => json!(["image", artifact]),
        Resource::Command(command) => json!(["command", command.run, command.unless]),
    }
}

fn encode_planned_changes(planned_changes: &PlannedChanges) -> Vec<Value> {
    let encode_change = |change: &ObjectChange| {
        let (verb, ObjectId { api_version, kind, namespace, name }) = match change {
            ObjectChange::Create(id) => ("create", id),
            ObjectChange::Update(id) => ("update", id),
            ObjectChange::Recreate(id) => ("recreate", id),
            ObjectChange::Delete(id) => ("delete", id),
        };
        json!([verb, api_version, kind, namespace, name])
    };
    planned_changes.diff.list_changes().iter().map(encode_change).collect()
}
