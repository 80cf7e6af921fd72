//! Expands Ansible's host patterns, such as `node[01:10:2].example.com:2222`.

use crate::{
    inventory::MAX_NODES,
    model::{Error, Result},
};

const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const MAX_PATTERN_LENGTH: usize = 253;

pub fn build_host_limit_error() -> Error {
    Error::new(
        format!("the inventory has more than {MAX_NODES} hosts"),
        "correct the range, or split the inventory into several clusters",
    )
}

/// Returns the host names of `pattern`, and its port. No error quotes `pattern`: on a malformed line it may be a
/// password.
pub fn expand_pattern(pattern: &str) -> Result<(Vec<String>, Option<u16>)> {
    let is_valid = |c: char| c.is_alphanumeric() || "-_.:[]%@/+".contains(c);
    if !(1..=MAX_PATTERN_LENGTH).contains(&pattern.len())
        || !pattern.chars().all(is_valid)
        || pattern.ends_with(':')
    {
        return Err(Error::new(
            "this is not a host name",
            "write a name, an address or a range such as `node[1:3]`; a group's variables belong under its `vars`",
        ));
    }
    let (mut remaining, port) = split_port(pattern)?;
    let mut names = vec![String::new()];
    while let Some((prefix, rest)) = remaining.split_once('[') {
        let (range, suffix) = rest.split_once(']').ok_or_else(|| build_range_error("has no closing `]`"))?;
        let items = expand_range(range)?;
        if names.len() * items.len() > MAX_NODES {
            return Err(build_host_limit_error());
        }
        names = names
            .iter()
            .flat_map(|name| items.iter().map(move |item| format!("{name}{prefix}{item}")))
            .collect();
        remaining = suffix;
    }
    names.iter_mut().for_each(|name| name.push_str(remaining));
    Ok((names, port))
}

/// Splits `host:port` and `[address]:port`. The colons of a range or a bare IPv6 address start no port.
fn split_port(pattern: &str) -> Result<(&str, Option<u16>)> {
    let Some((host, port)) = pattern.rsplit_once(':').filter(|(_, port)| !port.contains(']')) else {
        return Ok((pattern, None));
    };
    let has_colon_outside_range = host.split(['[', ']']).step_by(2).any(|text| text.contains(':'));
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address,
        None if has_colon_outside_range => return Ok((pattern, None)),
        None => host,
    };
    let port = port
        .parse()
        .map_err(|_| Error::new("the host's port is invalid", "write a number up to 65535 after the `:`"))?;
    Ok((host, Some(port)))
}

fn build_range_error(problem: &str) -> Error {
    Error::new(
        format!("the host range {problem}"),
        "write it like `[1:10]`, `[01:10]`, `[a:f]` or `[0:10:2]`",
    )
}

/// Expands `start:end` or `start:end:stride`.
fn expand_range(range: &str) -> Result<Vec<String>> {
    let (start, end, stride) = match range.split(':').collect::<Vec<_>>()[..] {
        [start, end] => (start, end, "1"),
        [start, end, stride] => (start, end, stride),
        _ => return Err(build_range_error("needs a start and an end")),
    };
    let stride = stride.parse().ok().filter(|&stride: &usize| stride > 0);
    let stride = stride.ok_or_else(|| build_range_error("has a stride that is not a positive number"))?;
    let start = if start.is_empty() { "0" } else { start };
    let find_letter = |bound: &str| LETTERS.find(bound).filter(|_| bound.len() == 1);
    let letter_bounds = find_letter(start).zip(find_letter(end));
    let Some((first, last)) = letter_bounds.or_else(|| start.parse().ok().zip(end.parse().ok())) else {
        return Err(build_range_error("needs two numbers or two letters"));
    };
    let width = if start.len() > 1 && start.starts_with('0') { start.len() } else { 0 };
    if width > 0 && end.len() != width {
        return Err(build_range_error("is zero-padded, and its start and end differ in length"));
    }
    if first > last {
        return Err(build_range_error("ends before its start"));
    }
    if (last - first) / stride >= MAX_NODES {
        return Err(build_host_limit_error());
    }
    let format_item = |index: usize| match letter_bounds {
        Some(_) => LETTERS[index..=index].into(),
        None => format!("{index:0width$}"),
    };
    Ok((first..=last).step_by(stride).map(format_item).collect())
}
