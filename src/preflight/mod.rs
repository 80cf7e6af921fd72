//! Decides whether machines can take part in a deploy, before anything is changed.

mod checks;
pub mod network;
mod prerequisites;
mod report;
mod result;

pub use report::{PreflightReport, check_immutable_settings, check_membership};
pub use result::{CheckResult, CheckStatus};
