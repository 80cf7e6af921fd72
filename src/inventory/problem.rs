//! Inventory errors and warnings, and their source locations.

use std::ops::Range;

use serde::Serialize;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// The limit on reported problems. The first problem often causes the rest, and must stay visible.
pub(super) const MAX_PROBLEMS: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema)]
pub struct Problem {
    pub severity: Severity,
    pub line: usize,
    pub column: usize,
    pub reason: String,
    pub fix: String,
    /// The byte range to underline, or `None` if the line may contain a secret.
    #[serde(skip)]
    pub span: Option<Range<usize>>,
}

/// A path of table keys and array indices in the inventory, such as `nodes`, `3`, `address`.
#[derive(Clone, Debug, Default)]
pub(super) struct SourceLocation(Vec<String>);

impl SourceLocation {
    /// Splits a key path such as `network.pods` at each dot.
    pub fn from_key_path(key_path: &str) -> Self {
        Self(key_path.split('.').map(Into::into).collect())
    }

    /// Returns this location with one key or array index appended.
    pub fn join(&self, segment: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([segment.to_string()]).collect())
    }

    /// The span of the value at the longest prefix of this path that exists in `root`.
    fn find_span(&self, root: &DeTable) -> Range<usize> {
        let mut segments = self.0.iter();
        let Some(mut value): Option<&Spanned<DeValue>> =
            segments.next().and_then(|key| root.get(key.as_str()))
        else {
            return 0..0;
        };
        for segment in segments {
            let by_index = || value.get_ref().get(segment.parse::<usize>().ok()?);
            let Some(next) = value.get_ref().get(segment.as_str()).or_else(by_index) else { break };
            value = next;
        }
        value.span()
    }
}

/// Collects problems. Each message has the form `reason; fix`, and is split at its last `; `.
pub(super) struct ProblemCollector<'a> {
    text: &'a str,
    pub tree: Spanned<DeTable<'a>>,
    pub problems: Vec<Problem>,
}

impl<'a> ProblemCollector<'a> {
    pub fn new(text: &'a str, tree: Spanned<DeTable<'a>>) -> Self {
        Self { text, tree, problems: Vec::new() }
    }

    pub fn add_error(&mut self, location: &SourceLocation, message: impl AsRef<str>) {
        self.push(Severity::Error, location.find_span(self.tree.get_ref()), message.as_ref());
    }

    pub fn add_warning(&mut self, location: &SourceLocation, message: impl AsRef<str>) {
        self.push(Severity::Warning, location.find_span(self.tree.get_ref()), message.as_ref());
    }

    /// Returns the `Ok` value of `result`, or records its error at `location` and returns `None`.
    pub fn check<T>(&mut self, location: &SourceLocation, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.add_error(location, message)).ok()
    }

    /// Records a problem at `span`, unless it is a duplicate or `MAX_PROBLEMS` are already recorded.
    pub fn push(&mut self, severity: Severity, span: Range<usize>, message: &str) {
        if self.problems.len() >= MAX_PROBLEMS {
            return;
        }
        let start = self.text.floor_char_boundary(span.start);
        let preceding_text = &self.text[..start];
        let line_start = preceding_text.rfind('\n').map_or(0, |newline| newline + 1);
        let line = self.text[line_start..].lines().next().unwrap_or_default();
        let (reason, fix) =
            message.rsplit_once("; ").unwrap_or((message, "correct the value at this location"));
        let may_hold_secret = message.starts_with(super::values::SecretRef::INLINE_SECRET_ERROR)
            || ["password", "passphrase", "@"].iter().any(|word| line.contains(word));
        let problem = Problem {
            severity,
            line: preceding_text.matches('\n').count() + 1,
            column: preceding_text[line_start..].chars().count() + 1,
            reason: reason.into(),
            fix: fix.into(),
            span: (!may_hold_secret).then(|| {
                start..self.text.floor_char_boundary(span.end.min(line_start + line.len())).max(start)
            }),
        };
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    pub fn has_errors(&self) -> bool {
        self.problems.iter().any(|problem| problem.severity == Severity::Error)
    }

    pub fn into_sorted(mut self) -> Vec<Problem> {
        self.problems.sort_by_key(|problem| (problem.line, problem.column));
        self.problems
    }
}
