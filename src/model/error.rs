//! kprov's error type: a reason, supporting detail and a suggested fix.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ErrorKind;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error that is reported to the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "Failure")]
pub struct Error {
    #[serde(rename = "code", default)]
    pub kind: ErrorKind,
    /// A summary of what failed.
    pub reason: String,
    /// The underlying cause or command output. May be empty.
    pub detail: String,
    /// A command to run or a key to change.
    pub fix: String,
    /// Whether a retry may succeed.
    #[serde(skip)]
    pub is_transient: bool,
}

impl Error {
    pub fn new(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        let (reason, fix) = (reason.into(), fix.into());
        Self { kind: ErrorKind::default(), reason, detail: String::new(), fix, is_transient: false }
    }

    /// An internal error: a violated invariant, which indicates a bug in kprov.
    pub fn internal(reason: impl Into<String>) -> Self {
        Self::new(reason, "this is a bug in kprov; please report it with this message")
            .with_kind(ErrorKind::Internal)
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Sets `kind` unless the error already has a specific one.
    pub fn with_default_kind(self, kind: ErrorKind) -> Self {
        if self.kind == ErrorKind::default() { self.with_kind(kind) } else { self }
    }

    /// Marks an error that must not be retried.
    pub fn into_permanent(self) -> Self {
        Self { is_transient: false, ..self }
    }

    pub fn with_detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    /// Marks an error that may be retried.
    pub fn into_transient(self) -> Self {
        Self { is_transient: true, ..self }
    }

    /// Sets `detail` to the messages of `error` and its sources, without repetitions.
    pub fn with_cause(self, error: &(dyn std::error::Error + 'static)) -> Self {
        let mut causes: Vec<_> =
            std::iter::successors(Some(error), |&e| e.source()).map(ToString::to_string).collect();
        causes.dedup_by(|cause, outer| outer.contains(cause.as_str()));
        self.with_detail(causes.join(": "))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.reason)?;
        if !self.detail.is_empty() {
            write!(f, ": {}", self.detail)?;
        }
        Ok(())
    }
}

/// Local files are read and written through `fs_err`, whose errors name the path.
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let fix = match error.kind() {
            std::io::ErrorKind::StorageFull => "free some space on that disk and run the command again",
            _ => "check that the path exists and that the current user has permission to access it",
        };
        Self::new(error.to_string(), fix).with_kind(ErrorKind::LocalIo)
    }
}

/// Converts a library's error into an [`Error`] whose `detail` is the original message.
pub trait Context<T> {
    fn or_error(self, reason: impl Into<String>, fix: impl Into<String>) -> Result<T>;
    fn or_internal_error(self, reason: impl Into<String>) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Context<T> for Result<T, E> {
    fn or_error(self, reason: impl Into<String>, fix: impl Into<String>) -> Result<T> {
        self.map_err(|error| Error::new(reason, fix).with_cause(&error))
    }

    fn or_internal_error(self, reason: impl Into<String>) -> Result<T> {
        self.map_err(|error| Error::internal(reason).with_cause(&error))
    }
}

/// The last `MAX_LINES` lines of a command's `output`, which usually contain its error message.
pub fn take_last_lines(output: &str) -> String {
    const MAX_LINES: usize = 15;
    let lines: Vec<_> = output.trim_end().lines().collect();
    lines[lines.len().saturating_sub(MAX_LINES)..].join("\n")
}
