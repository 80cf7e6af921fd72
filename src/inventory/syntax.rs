//! Reports TOML syntax errors, and identifies any invisible or pasted character that caused them.

use super::problem::{Problem, ProblemCollector, Severity};

/// Converts CR line ends to LF. Returns `None` if `text` has an LF or has no CR.
pub fn convert_cr_line_ends(text: &str) -> Option<String> {
    (text.contains('\r') && !text.contains('\n')).then(|| text.replace('\r', "\n"))
}

/// Drops the spans of problems that were found in converted text. An excerpt of the original would be the
/// whole file on one line, secrets included.
pub(super) fn remove_spans(problems: &mut [Problem]) {
    problems.iter_mut().for_each(|problem| problem.span = None);
}

/// Adds the TOML syntax `errors` of `text` to `problems`, at most one for each line.
pub(super) fn report_errors(text: &str, errors: &[toml::de::Error], problems: &mut ProblemCollector) {
    let mut previous_line_start = None;
    for error in errors {
        let span = error.span().unwrap_or(0..0);
        let line_start =
            text[..text.floor_char_boundary(span.start)].rfind('\n').map_or(0, |index| index + 1);
        // Report only the first error on each line, since it causes the later ones.
        if previous_line_start.replace(line_start) == Some(line_start) {
            continue;
        }
        let line = text[line_start..].lines().next().unwrap_or_default();
        let message =
            diagnose_line(line).unwrap_or_else(|| format!("{}; correct the TOML here", error.message()));
        problems.push(Severity::Error, span, &message);
    }
}

/// Returns an error message if `line` has a control character, a Unicode space or quote, or a backtick.
fn diagnose_line(line: &str) -> Option<String> {
    if line.contains('\r') {
        return Some(
            "this line has a carriage return (CR) with no line feed after it; \
             save the file with LF or CRLF line ends"
                .into(),
        );
    }
    if let Some(control) = line.chars().find(|c| c.is_ascii_control() && *c != '\t') {
        return Some(format!(
            "this line has the control character U+{:04X}; remove it, and save the file as UTF-8 plain text",
            u32::from(control)
        ));
    }
    let is_pasted = |c: &char| "\u{200b}\u{feff}“”‘’`".contains(*c) || c.is_whitespace() && !c.is_ascii();
    Some(match unquoted_chars(line).find(is_pasted)? {
        '`' => "a Markdown fence or backtick is not TOML; remove it".into(),
        character => format!(
            "this line has U+{:04X}, a special space or quote from a document; type it again",
            u32::from(character)
        ),
    })
}

/// The characters of `line` outside its comment and its terminated strings, where TOML allows any character.
fn unquoted_chars(line: &str) -> impl Iterator<Item = char> {
    let mut chars = line.chars();
    std::iter::from_fn(move || {
        let next = chars.next().filter(|c| *c != '#')?;
        if let Some((_, rest)) = chars.as_str().split_once(next).filter(|_| matches!(next, '"' | '\'')) {
            chars = rest.chars();
        }
        Some(next)
    })
}
