//! Formats unified diffs without credentials.

use serde_json::Value;

use crate::model::{Redactor, remove_mask_ids};

/// Returns a unified diff of two texts, without credentials or control characters.
pub(super) fn format_text_diff(old_text: &str, new_text: &str) -> String {
    let mut redactor = Redactor::default();
    format_unified_diff(&[old_text, new_text].map(|text| redactor.redact_text(text)), 0)
}

/// Returns a unified diff of two documents as YAML, without credentials. A null document is an empty text.
pub(super) fn format_document_diff(
    documents: [&Value; 2],
    redactor: &mut Redactor,
    context_lines: usize,
) -> String {
    let to_yaml = |document: &Value| match redactor.redact_document(document) {
        Value::Null => String::new(),
        redacted => serde_saphyr::to_string(&redacted).unwrap_or_default(),
    };
    format_unified_diff(&documents.map(to_yaml), context_lines)
}

fn format_unified_diff([old_text, new_text]: &[String; 2], context_lines: usize) -> String {
    let diff = similar::TextDiff::from_lines(old_text, new_text)
        .unified_diff()
        .context_radius(context_lines)
        .missing_newline_hint(false)
        .to_string();
    remove_mask_ids(&diff).replace(|c: char| c.is_control() && c != '\t' && c != '\n', "")
}
