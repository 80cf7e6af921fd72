//! The serialisable form of a plan, which users review, save and approve. It contains no secret.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    action::Action,
    fingerprint,
    graph::Plan,
    text_diff::{format_document_diff, format_text_diff},
};
use crate::{
    inventory::Cluster,
    k8s::manifest,
    model::{
        AddonName, ClusterName, Context, Digest, Error, ErrorKind, NodeName, Redactor, Result, RowKey, Task,
    },
    resource::{Blob, Content, File, Resource},
    state::Facts,
};

/// In format 1, the id covered neither the order nor the batch size nor the gate.
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Review")]
pub struct SavedPlan {
    pub format: u32,
    pub cluster: ClusterName,
    /// Equal for two plans if and only if they have the same changes, order, batch size and gate.
    pub id: String,
    pub changes: bool,
    pub warnings: Vec<String>,
    pub failed: BTreeMap<NodeName, Error>,
    /// The add-ons that a deploy would refuse before applying any of their objects.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rejected: BTreeMap<AddonName, Error>,
    /// The tasks in topological order.
    pub tasks: Vec<SavedTask>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Step")]
pub struct SavedTask {
    pub id: String,
    pub rows: Vec<RowKey>,
    pub disrupts: bool,
    pub changes: Vec<String>,
    /// Unified diffs, by path or object.
    pub diffs: BTreeMap<String, String>,
    pub digest: String,
}

/// Returns the node, path, current digest and new text of each file that `task` overwrites and may show.
fn list_overwritten_files<'a>(
    task: &'a Task<Action>,
    facts: &'a Facts,
) -> Vec<(&'a NodeName, &'a str, Digest, &'a Blob)> {
    let Action::Converge(converge) = &task.action else { return Vec::new() };
    let to_overwritten_file = |resource: &'a Resource| match resource {
        Resource::File(File { path, content: Content::Inline(text), .. })
            if !text.is_secret || text.allows_redacted_diff =>
        {
            Some((
                &converge.node,
                path.as_str(),
                facts.machine(&converge.node)?.files.get(path)?.digest?,
                text,
            ))
        }
        _ => None,
    };
    converge.diff.changes.iter().filter_map(|change| to_overwritten_file(&change.resource)).collect()
}

/// A secret file has a diff only if it is a Kubernetes configuration file, whose structure shows its credentials.
fn format_file_diff(old_text: &str, new_text: &Blob) -> Option<String> {
    if !new_text.is_secret {
        return Some(format_text_diff(old_text, &String::from_utf8_lossy(&new_text.bytes)));
    }
    let parse = |bytes| manifest::parse_value("", bytes).ok().filter(|document| document["kind"].is_string());
    let documents = [parse(old_text.as_bytes())?, parse(&new_text.bytes)?];
    Some(format_document_diff(documents.each_ref(), &mut Redactor::default(), 0))
}

impl Plan {
    /// Returns a node and path for the digest of each overwritten file, from which to read the old side of
    /// its diff.
    pub fn locate_replaced_files<'a>(
        &'a self,
        facts: &'a Facts,
    ) -> BTreeMap<Digest, (&'a NodeName, &'a str)> {
        self.dag
            .node_weights()
            .flat_map(|task| list_overwritten_files(task, facts))
            .map(|(node, path, old_digest, _)| (old_digest, (node, path)))
            .collect()
    }

    /// Converts this plan to its serialisable form. `old_texts` holds the contents of the files from
    /// [`Plan::locate_replaced_files`], by digest.
    pub fn to_saved_plan(
        &self,
        cluster: &Cluster,
        facts: &Facts,
        old_texts: &BTreeMap<Digest, String>,
    ) -> SavedPlan {
        let mut diff_cache = BTreeMap::new();
        let mut to_saved_task = |task: &Task<Action>| {
            // Omit context lines: they differ between nodes, which would prevent grouping nodes with the same
            // change.
            let diff = |(_, path, old_digest, new_text): (_, &str, Digest, &Blob)| {
                let old_text = old_texts.get(&old_digest)?;
                let diff = diff_cache
                    .entry((old_digest, new_text.digest))
                    .or_insert_with(|| format_file_diff(old_text, new_text));
                Some((path.to_owned(), diff.clone()?))
            };
            let object_diffs = task
                .action
                .planned_changes()
                .map(|planned_changes| planned_changes.diffs.clone())
                .unwrap_or_default();
            let diffs = list_overwritten_files(task, facts)
                .into_iter()
                .filter_map(diff)
                .chain(object_diffs)
                .collect();
            SavedTask {
                id: task.id.clone(),
                rows: task.rows.clone(),
                disrupts: task.is_disruptive,
                changes: task.action.describe_changes(),
                diffs,
                digest: fingerprint::hash_task(task, facts),
            }
        };
        let tasks: Vec<_> = self.list_tasks_in_order().into_iter().map(&mut to_saved_task).collect();
        SavedPlan {
            format: FORMAT_VERSION,
            cluster: cluster.name.clone(),
            id: fingerprint::hash_plan(self, cluster, facts),
            changes: tasks.iter().any(|task| !task.changes.is_empty()),
            warnings: self.warnings.clone(),
            failed: BTreeMap::new(),
            rejected: BTreeMap::new(),
            tasks,
        }
    }
}

impl SavedPlan {
    pub fn parse(text: &str) -> Result<Self> {
        let fix = "save the plan again with `kprov plan -o FILE`";
        let document: serde_json::Value =
            serde_json::from_str(text).or_error("the file is not a saved plan", fix)?;
        if document["format"].as_u64() > Some(FORMAT_VERSION.into()) {
            return Err(Error::new("the plan was saved by a newer kprov", "upgrade kprov")
                .with_kind(ErrorKind::NewerFormat));
        }
        serde_json::from_value(document).or_error("the file is not a saved plan", fix)
    }

    /// Fails for a plan in an older format, whose id cannot be compared with a new plan's id.
    pub fn require_current_format(&self) -> Result<()> {
        if self.format == FORMAT_VERSION {
            return Ok(());
        }
        let reason = "the plan was saved by an earlier kprov, and its id does not cover the order, batch size and gate";
        Err(Error::new(reason, "plan again with `kprov plan -o FILE`, and review it")
            .with_kind(ErrorKind::PlanOutdated))
    }

    /// Fails unless the plan's id equals `approved_id`. The error lists the differences from
    /// `approved_tasks`, which is empty if only the id was approved.
    pub fn require_approved(&self, approved_id: &str, approved_tasks: &[SavedTask]) -> Result<()> {
        if self.id == approved_id {
            return Ok(());
        }
        let collect_digests = |tasks: &[SavedTask]| -> BTreeMap<_, _> {
            let changing_tasks = tasks.iter().filter(|task| !task.changes.is_empty());
            changing_tasks.map(|task| (task.id.clone(), task.digest.clone())).collect()
        };
        let (saved, current) = (collect_digests(approved_tasks), collect_digests(&self.tasks));
        let removed =
            saved.keys().filter(|id| !current.contains_key(*id)).map(|id| format!("no longer needed: {id}"));
        let changed = current
            .iter()
            .filter(|(id, digest)| !saved.is_empty() && saved.get(*id) != Some(digest))
            .map(|(id, _)| format!("new or different: {id}"));
        let mut differences: Vec<_> = changed.chain(removed).take(20).collect();
        if differences.is_empty() && !saved.is_empty() {
            differences.push("the order, `rollout.batch` or `rollout.gate` is different".into());
        }
        let error = Error::new(
            "the changes are no longer those of the approved plan",
            "run `kprov plan` again, and review the new plan",
        );
        Err(error.with_kind(ErrorKind::PlanChanged).with_detail(differences.join("\n")))
    }
}
