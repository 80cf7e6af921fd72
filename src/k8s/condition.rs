//! The status conditions of Nodes and Pods.

use serde::Deserialize;

/// One element of an object's `status.conditions`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct StatusCondition {
    r#type: String,
    status: String,
    pub reason: Option<String>,
    pub message: Option<String>,
}

impl StatusCondition {
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

/// Checks the `Ready` condition in `conditions`. Unless its status is `True`, returns the
/// condition's message or, without one, a default message.
pub(super) fn check_ready(conditions: &[StatusCondition]) -> Result<(), String> {
    match conditions.iter().find(|condition| condition.r#type == "Ready") {
        Some(condition) if condition.is_true() => Ok(()),
        Some(condition) => {
            Err(condition.message.as_deref().unwrap_or("the Ready condition is not True").into())
        }
        None => Err("no Ready condition has been reported yet".into()),
    }
}
