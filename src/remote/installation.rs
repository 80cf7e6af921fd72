//! Runs the read-only functions of `installation.sh` on a node, and parses their output.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};

use super::sections::unexpected_output_error;
use crate::{
    model::Result,
    resource::Blob,
    ssh::{Host, Input, Script},
    state::UnitProcess,
};

/// Calls `function`, and decodes each line of its output.
async fn read_fields(
    host: &(dyn Host + 'static),
    function: &str,
    arguments: &[&str],
    description: &str,
) -> Result<Vec<Vec<u8>>> {
    let mut script = Script::default();
    script
        .append_line(include_str!("node.sh"))
        .append_line(include_str!("installation.sh"))
        .append_command(function, arguments);
    let output = script.run(host, Input::None, description).await?.stdout;
    output
        .lines()
        .map(|line| BASE64_STANDARD.decode(line).map_err(|_| unexpected_output_error("base64", "")))
        .collect()
}

pub(super) async fn read_files(
    host: &(dyn Host + 'static),
    paths: &[String],
) -> Result<BTreeMap<String, Blob>> {
    let paths: Vec<_> = paths.iter().map(String::as_str).collect();
    let fields = read_fields(host, "print_files", &paths, "read the cluster's files").await?;
    let files = fields.as_chunks().0.iter();
    Ok(files
        .map(|[path, contents]| (String::from_utf8_lossy(path).into(), Blob::new_secret(&contents[..])))
        .collect())
}

pub(super) async fn list_directory_links(
    host: &(dyn Host + 'static),
    paths: &[String],
) -> Result<Vec<String>> {
    let paths: Vec<_> = paths.iter().map(String::as_str).collect();
    let fields = read_fields(host, "print_directory_links", &paths, "list the cluster's symlinks").await?;
    Ok(fields.iter().map(|path| String::from_utf8_lossy(path).into()).collect())
}

pub(super) async fn inspect_unit(
    host: &(dyn Host + 'static),
    unit: &str,
    query: &[&str],
) -> Result<Option<UnitProcess>> {
    let fields =
        read_fields(host, "print_process", &[&[unit], query].concat(), &format!("inspect {unit}")).await?;
    let fields: Vec<_> = fields.iter().map(|field| String::from_utf8_lossy(field)).collect();
    let [arguments, environment, user_id, drop_in_paths, query_output] = &fields[..] else { return Ok(None) };
    let variables = environment.split_terminator('\0').filter_map(|variable| variable.split_once('='));
    Ok(Some(UnitProcess {
        arguments: arguments.split_terminator('\0').map(Into::into).collect(),
        environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
        is_root: user_id.trim() == "0",
        drop_in_paths: drop_in_paths.split_whitespace().map(Into::into).collect(),
        query_output: query_output.to_string(),
    }))
}
