//! The result of a preflight check.

use serde::Serialize;

use crate::model::NodeName;

/// The outcome of a preflight check, in order of increasing severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Verdict")]
pub enum CheckStatus {
    Pass,
    Warning,
    Failure,
}

/// The result of one preflight check on one node.
#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
#[schemars(rename = "Finding")]
pub struct CheckResult {
    pub node: NodeName,
    /// The id of the check, such as `memory`.
    pub check: &'static str,
    #[serde(rename = "verdict")]
    pub status: CheckStatus,
    /// A description of the observed state.
    #[serde(rename = "found")]
    pub message: String,
    /// How to correct the problem. Empty if the check passed.
    pub fix: String,
}

impl CheckResult {
    pub(super) fn new(
        node: &NodeName,
        check: &'static str,
        status: CheckStatus,
        message: String,
        fix: String,
    ) -> Self {
        Self {
            node: node.clone(),
            check,
            status,
            message,
            fix: if status == CheckStatus::Pass { String::new() } else { fix },
        }
    }
}
