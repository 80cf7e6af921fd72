//! One row of `kprov status`.

use serde::Serialize;

use crate::model::{RowKey, Version};

/// The health of one row, in order of increasing severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "State")]
pub enum HealthState {
    Healthy,
    Maintenance,
    Unknown,
    Unhealthy,
}

#[derive(Clone, Debug, PartialEq, Serialize, schemars::JsonSchema)]
pub struct HealthRow {
    #[serde(flatten)]
    pub key: RowKey,
    pub state: HealthState,
    pub version: Option<Version>,
    pub notes: Vec<String>,
}

impl HealthRow {
    pub(super) fn new(key: RowKey, problems: Vec<String>) -> Self {
        Self {
            key,
            state: if problems.is_empty() { HealthState::Healthy } else { HealthState::Unhealthy },
            version: None,
            notes: problems,
        }
    }

    /// Appends `note`, and raises the row's state to `state` if that is more severe.
    pub(super) fn add_note(&mut self, state: HealthState, note: impl Into<String>) {
        self.state = self.state.max(state);
        self.notes.push(note.into());
    }

    pub(super) fn new_unknown(key: RowKey, reason: &str) -> Self {
        Self { state: HealthState::Unknown, ..Self::new(key, vec![reason.into()]) }
    }
}
