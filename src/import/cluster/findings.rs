//! What an import notes about a cluster, besides its settings.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Error, ErrorKind, NodeName, Result};

/// The number of blockers that an error lists.
const MAX_LISTED_COUNT: usize = 30;

/// The nodes of each finding, by its subject and its reason. A finding about the whole cluster has no node.
pub type FindingList = BTreeMap<(String, String), BTreeSet<NodeName>>;

#[derive(Default)]
pub struct Findings {
    /// What makes `adopt` refuse the cluster.
    pub blockers: FindingList,
    /// What is not in the inventory, and stays as it is or changes harmlessly.
    pub notes: FindingList,
}

impl Findings {
    pub(super) fn add_blocker(
        &mut self,
        node: Option<&NodeName>,
        subject: impl Into<String>,
        reason: impl Into<String>,
    ) {
        self.blockers.entry((subject.into(), reason.into())).or_default().extend(node.cloned());
    }

    pub(super) fn add_note(
        &mut self,
        node: Option<&NodeName>,
        subject: impl Into<String>,
        reason: impl Into<String>,
    ) {
        self.notes.entry((subject.into(), reason.into())).or_default().extend(node.cloned());
    }

    pub fn require_no_blocker(&self) -> Result<()> {
        let mut lines = format_findings(&self.blockers);
        let Some(first) = lines.next() else { return Ok(()) };
        let error = Error::new(
            format!("the cluster cannot be adopted: {first}"),
            "correct that with the cluster's own tool, then import the cluster again",
        );
        Err(error
            .with_kind(ErrorKind::PreflightFailed)
            .with_detail(lines.take(MAX_LISTED_COUNT).collect::<Vec<_>>().join("\n")))
    }

    pub fn format_notes(&self) -> impl Iterator<Item = String> {
        format_findings(&self.notes)
    }
}

pub(super) fn format_source(nodes: &BTreeSet<NodeName>) -> String {
    if nodes.is_empty() { "the cluster".into() } else { NodeName::format_list(nodes) }
}

fn format_findings(findings: &FindingList) -> impl Iterator<Item = String> {
    findings
        .iter()
        .map(|((subject, reason), nodes)| format!("{subject} on {}: {reason}", format_source(nodes)))
}
