//! Splits the probe's output into named sections.

use std::collections::BTreeMap;

use crate::model::Error;

/// The probe's output by section name. A section is the lines that follow an `@NAME` line.
pub(super) struct Sections<'a>(BTreeMap<&'a str, Vec<&'a str>>);

impl<'a> Sections<'a> {
    pub fn get(&self, name: &str) -> &[&'a str] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }
}

/// Returns `None` if `output` is truncated, that is, if its last section is not `@end`.
pub(super) fn split_sections(output: &str) -> Option<Sections<'_>> {
    let mut sections: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut current_section = "";
    for line in output.lines() {
        match line.strip_prefix('@') {
            Some(name) => current_section = name,
            None => sections.entry(current_section).or_default().push(line),
        }
    }
    (current_section == "end").then_some(Sections(sections))
}

/// The error for unparseable `output` from `command`, which may also be a file such as `/proc/meminfo`.
pub(super) fn unexpected_output_error(command: &str, output: &str) -> Error {
    Error::new(
        format!("`{command}` gave unexpected output on the node"),
        format!("check that `{command}` works as root there, and that it is the distribution's own"),
    )
    .with_detail(output)
}
