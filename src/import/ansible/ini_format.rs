//! Parses Ansible's INI inventory format. No error quotes a line, because it may have a password.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::inventory::{ALL, AnsibleInventory, UNGROUPED, Variable, Variables, add_location};
use crate::{
    import::yaml,
    model::{Error, Result, find_closest_match},
};

#[derive(Clone, Copy, PartialEq)]
enum SectionKind {
    Hosts,
    Children,
    Variables,
}

pub fn parse_ini(file_name: &str, text: &str) -> Result<AnsibleInventory> {
    let mut parser = Parser {
        inventory: AnsibleInventory::new(file_name),
        section: (UNGROUPED, SectionKind::Hosts),
        declared_groups: [ALL, UNGROUPED].into(),
        referenced_groups: BTreeMap::new(),
    };
    for (line, line_number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        let parsed = parser.parse_line(line.trim(), line_number);
        parsed.map_err(|error| add_location(&format!("{file_name}:{line_number}"), error))?;
    }
    let Parser { inventory, declared_groups, referenced_groups, .. } = parser;
    if let Some((name, line_number)) =
        referenced_groups.iter().find(|(name, _)| !declared_groups.contains(*name))
    {
        let fix = match find_closest_match(name, declared_groups) {
            Some(suggestion) => format!("did you mean `{suggestion}`?"),
            None => format!("add a section `[{name}]`, which may be empty"),
        };
        return Err(Error::new(format!("{file_name}:{line_number}: the group `{name}` is not defined"), fix));
    }
    Ok(inventory)
}

struct Parser<'a> {
    inventory: AnsibleInventory,
    /// The group and the kind of the current section.
    section: (&'a str, SectionKind),
    declared_groups: BTreeSet<&'a str>,
    /// The line on which each group first occurs as a child, or with `:vars`.
    referenced_groups: BTreeMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    fn parse_line(&mut self, line: &'a str, line_number: usize) -> Result<()> {
        if line.is_empty() || line.starts_with(['#', ';']) {
            return Ok(());
        }
        if let Some((group, kind)) = parse_section_header(line)? {
            self.section = (group, kind);
            if kind == SectionKind::Variables {
                self.referenced_groups.entry(group).or_insert(line_number);
            } else {
                self.declared_groups.insert(group);
            }
            return self.inventory.add_group(group).map(drop);
        }
        let (group, kind) = self.section;
        match kind {
            SectionKind::Hosts => self.parse_host_line(group, line)?,
            SectionKind::Children => {
                let child = strip_comment(line);
                if !is_group_name(child) {
                    let reason = format!("a line under `[{group}:children]` must be one group name");
                    return Err(Error::new(reason, format!("list hosts under `[{group}]`")));
                }
                self.referenced_groups.entry(child).or_insert(line_number);
                self.inventory.add_group(child)?.parents.insert(group.into());
            }
            SectionKind::Variables => {
                let (name, value) = split_assignment(line).ok_or_else(|| {
                    Error::new(
                        format!("a line under `[{group}:vars]` is not an assignment"),
                        "write `name=value`",
                    )
                })?;
                let variable = Variable::new(parse_value(value), &self.inventory.file_name);
                self.inventory.add_group(group)?.variables.insert(name.into(), variable);
            }
        }
        Ok(())
    }

    fn parse_host_line(&mut self, group: &str, line: &str) -> Result<()> {
        let words =
            shlex::split(line).ok_or_else(|| Error::new("a quote is not closed", "close it on this line"))?;
        let Some((pattern, assignments)) = words.split_first() else { return Ok(()) };
        let mut variables = Variables::new();
        for (word, word_number) in assignments.iter().zip(2..) {
            let (name, value) = split_assignment(word).ok_or_else(|| {
                Error::new(
                    format!("word {word_number} of the host's line is not an assignment"),
                    "write `name=value`, quote a value that has spaces, and start a comment with `#`",
                )
            })?;
            variables.insert(name.into(), Variable::new(parse_value(value), &self.inventory.file_name));
        }
        self.inventory.add_hosts(group, pattern, variables)
    }
}

fn strip_comment(line: &str) -> &str {
    line.split('#').next().unwrap_or_default().trim_end()
}

fn is_group_name(text: &str) -> bool {
    !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || c.is_control() || ":]=".contains(c))
}

fn split_assignment(text: &str) -> Option<(&str, &str)> {
    let (name, value) = text.split_once('=').map(|(name, value)| (name.trim(), value.trim()))?;
    (!name.is_empty() && !name.contains(char::is_whitespace)).then_some((name, value))
}

/// Returns `None` unless `line` is in brackets. A host's line may start with one too, as in `[2001:db8::1]:22`.
fn parse_section_header(line: &str) -> Result<Option<(&str, SectionKind)>> {
    let Some(header) = strip_comment(line).strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) else {
        return Ok(None);
    };
    let (group, kind) = match header.split_once(':').unwrap_or((header, "hosts")) {
        (group, "hosts") => (group, Some(SectionKind::Hosts)),
        (group, "children") => (group, Some(SectionKind::Children)),
        (group, "vars") => (group, Some(SectionKind::Variables)),
        (group, _) => (group, None),
    };
    match kind.filter(|_| is_group_name(group)) {
        Some(kind) => Ok(Some((group, kind))),
        None => Err(Error::new(
            "the section header is invalid",
            "write `[group]`, `[group:children]` or `[group:vars]`, without spaces",
        )),
    }
}

/// Parses a value that Ansible reads as a Python literal. A number or boolean stays text, which its reader parses.
fn parse_value(text: &str) -> Value {
    if let Some(quote) = text.chars().next().filter(|c| matches!(c, '"' | '\'')) {
        let is_closing = |&(index, _): &(usize, _)| {
            index > 0 && !text[..index].ends_with('\\') && strip_comment(&text[index + 1..]).is_empty()
        };
        if let Some((end, _)) = text.match_indices(quote).take(64).find(is_closing) {
            return text[1..end].replace(&format!("\\{quote}"), &quote.to_string()).into();
        }
    }
    // YAML's flow style accepts Python's lists and dictionaries. An alias could expand each short value to the limit.
    if text.starts_with(['[', '{'])
        && !text.starts_with("{{")
        && !text.starts_with("{%")
        && !(text.contains('*') && text.contains('&'))
        && let Ok(mut documents) = yaml::parse_documents("", text)
        && let Some(value) = documents.pop()
    {
        return value;
    }
    let comment_start = text
        .match_indices('#')
        .map(|(index, _)| index)
        .find(|&index| text[..index].ends_with(char::is_whitespace));
    text[..comment_start.unwrap_or(text.len())].trim_end().into()
}
