//! An inventory that an importer builds key by key, and renders as commented TOML.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;
use toml::{Table, Value};
use toml_writer::ToTomlKey;

use crate::model::escape_control_characters;

/// The order of the top-level tables. Any other precedes `groups`.
const TABLE_ORDER: [&str; 4] = ["cluster", "ssh", "api", "network"];
const LAST_TABLES: [&str; 3] = ["groups", "addons", "nodes"];
/// The keys that come first in any table. The others follow in alphabetical order.
const KEY_ORDER: [&str; 5] = ["name", "address", "address6", "roles", "groups"];
const MAX_COMMENT_WIDTH: usize = 110;

/// A setting of the source that the inventory does not contain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct OmittedSetting {
    /// The file, node or component that has the setting.
    pub source: String,
    pub reason: String,
    /// The setting's name. Its value is never included, because it may be a credential.
    pub name: String,
}

/// An inventory with comments. A key path has one segment for each table key or array index, such as
/// `["nodes", "0", "address"]`.
#[derive(Clone, Debug, Default)]
pub struct InventoryDraft {
    pub table: Table,
    /// The comment lines at the top of the file.
    pub header: Vec<String>,
    comments: CommentTree,
    omitted: BTreeSet<OmittedSetting>,
}

#[derive(Clone, Debug, Default)]
struct CommentTree {
    lines: Vec<String>,
    children: BTreeMap<String, CommentTree>,
}

static NO_COMMENTS: CommentTree = CommentTree { lines: Vec::new(), children: BTreeMap::new() };

impl CommentTree {
    fn get_child(&self, key: &str) -> &Self {
        self.children.get(key).unwrap_or(&NO_COMMENTS)
    }

    /// Writes the comments of this key and of every key below it.
    fn write_all(&self, output: &mut String) {
        write_comments(output, &self.lines);
        self.children.values().for_each(|child| child.write_all(output));
    }
}

/// Sets the value at `path` in `table`. Creates its parent tables, replacing any parent of another type.
pub fn set_table_value(table: &mut Table, path: &[&str], value: impl Into<Value>) {
    match path {
        [] => {}
        [key] => drop(table.insert((*key).into(), value.into())),
        [key, rest @ ..] => {
            let mut child = match table.remove(*key) {
                Some(Value::Table(child)) => child,
                _ => Table::new(),
            };
            set_table_value(&mut child, rest, value);
            table.insert((*key).into(), child.into());
        }
    }
}

impl InventoryDraft {
    /// Sets the value at `path`, which must not lead through an array.
    pub fn set(&mut self, path: &[&str], value: impl Into<Value>) {
        set_table_value(&mut self.table, path, value);
    }

    /// Appends `entry` to the top-level array `key`, such as `nodes`, and returns its index.
    pub fn push_entry(&mut self, key: &str, entry: Table) -> usize {
        let mut entries = match self.table.remove(key) {
            Some(Value::Array(entries)) => entries,
            _ => Vec::new(),
        };
        let index = entries.len();
        entries.push(entry.into());
        self.table.insert(key.into(), entries.into());
        index
    }

    /// Adds a comment above the key or table at `path`. It is rendered even if that key has no value.
    pub fn add_comment(&mut self, path: &[&str], text: impl Into<String>) {
        let tree =
            path.iter().fold(&mut self.comments, |tree, key| tree.children.entry((*key).into()).or_default());
        tree.lines.push(text.into());
    }

    /// Records that the setting `name` of `source` was not carried over. Duplicates are merged.
    pub fn add_omitted(
        &mut self,
        source: impl Into<String>,
        name: impl Into<String>,
        reason: impl Into<String>,
    ) {
        self.omitted.insert(OmittedSetting {
            source: source.into(),
            name: name.into(),
            reason: reason.into(),
        });
    }

    /// The omitted settings, ordered by source, reason and name.
    pub fn list_omitted(&self) -> impl Iterator<Item = &OmittedSetting> {
        self.omitted.iter()
    }

    /// Formats the omitted settings as indented lines, grouped by source and reason. They contain no control
    /// characters.
    pub fn format_omitted(&self) -> Vec<String> {
        let settings: Vec<_> = self.omitted.iter().collect();
        let mut lines = Vec::new();
        for same_source in settings.chunk_by(|a, b| a.source == b.source) {
            lines.push(escape_line(&same_source[0].source));
            for same_reason in same_source.chunk_by(|a, b| a.reason == b.reason) {
                let mut line = format!("  {}:", escape_line(&same_reason[0].reason));
                for (index, setting) in same_reason.iter().enumerate() {
                    let separator = if index + 1 < same_reason.len() { "," } else { "" };
                    let item = format!(" {}{separator}", escape_line(&setting.name));
                    if line.len() + item.len() > MAX_COMMENT_WIDTH {
                        lines.push(std::mem::replace(&mut line, "   ".into()));
                    }
                    line += &item;
                }
                lines.push(line);
            }
        }
        lines
    }

    /// Renders the header, the tables and then the omitted settings.
    pub fn render(&self) -> String {
        let mut output = String::new();
        write_comments(&mut output, &self.header);
        write_table(&mut output, "", &self.table, &self.comments);
        if !self.omitted.is_empty() {
            output += "\n# Not carried over\n#\n";
            write_comments(&mut output, &self.format_omitted());
        }
        output.trim_start().into()
    }
}

fn escape_line(text: &str) -> String {
    escape_control_characters(text).replace('\n', "\\n")
}

/// Writes each line of each of `comments` after a `#`. TOML forbids control characters in a comment.
fn write_comments(output: &mut String, comments: &[String]) {
    for comment in comments {
        for line in escape_control_characters(comment).split('\n') {
            *output += format!("# {line}").trim_end();
            output.push('\n');
        }
    }
}

/// Returns the keys that have a value in `table` or a comment in `comments`, in output order.
fn list_keys<'a>(table: &'a Table, comments: &'a CommentTree, is_root: bool) -> Vec<&'a str> {
    let (first, last): (&[&str], &[&str]) =
        if is_root { (&TABLE_ORDER, &LAST_TABLES) } else { (&KEY_ORDER, &[]) };
    let mut keys: Vec<_> = table.keys().chain(comments.children.keys()).map(String::as_str).collect();
    keys.sort_by_key(|key| {
        let find_index = |order: &[&str]| order.iter().position(|ordered| ordered == key);
        (find_index(last), find_index(first).unwrap_or(usize::MAX), *key)
    });
    keys.dedup();
    keys
}

/// Writes `key = value` on one line, after its comments.
fn write_inline(output: &mut String, key: &str, value: Option<&Value>, comments: &CommentTree) {
    comments.write_all(output);
    if let Some(value) = value {
        *output += &format!("{} = {value}\n", key.to_toml_key());
    }
}

/// Writes `table` as the section `name`, which is empty for the root, and each nested table as its own section.
fn write_table(output: &mut String, name: &str, table: &Table, comments: &CommentTree) {
    let is_root = name.is_empty();
    let is_section = |key: &&str| match table.get(*key) {
        Some(Value::Table(_)) => true,
        Some(Value::Array(entries)) => is_root && !entries.is_empty() && entries.iter().all(Value::is_table),
        _ => false,
    };
    let (section_keys, inline_keys): (Vec<_>, Vec<_>) =
        list_keys(table, comments, is_root).into_iter().partition(is_section);
    if !is_root && (!inline_keys.is_empty() || section_keys.is_empty() || !comments.lines.is_empty()) {
        output.push('\n');
        write_comments(output, &comments.lines);
        *output += &format!("[{name}]\n");
    }
    for key in inline_keys {
        write_inline(output, key, table.get(key), comments.get_child(key));
    }
    for key in section_keys {
        let child_name = format!("{name}{}{}", if is_root { "" } else { "." }, key.to_toml_key());
        match &table[key] {
            Value::Array(entries) => write_entries(output, &child_name, entries, comments.get_child(key)),
            Value::Table(child) => write_table(output, &child_name, child, comments.get_child(key)),
            _ => {}
        }
    }
}

/// Writes each of `entries` as a `[[name]]` section, with its nested tables inline.
fn write_entries(output: &mut String, name: &str, entries: &[Value], comments: &CommentTree) {
    for (index, entry) in entries.iter().filter_map(Value::as_table).enumerate() {
        let entry_comments = comments.get_child(&index.to_string());
        output.push('\n');
        if index == 0 {
            write_comments(output, &comments.lines);
        }
        write_comments(output, &entry_comments.lines);
        *output += &format!("[[{name}]]\n");
        for key in list_keys(entry, entry_comments, false) {
            write_inline(output, key, entry.get(key), entry_comments.get_child(key));
        }
    }
}
