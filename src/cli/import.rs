//! `kprov import`.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Serialize;

use super::{
    command::{CommandError, CommandResult, GlobalArgs},
    examples, exit, json, render, style,
};
use crate::{
    commands::{import, import_cluster::import_cluster},
    import::{
        OmittedSetting,
        ansible::{GroupMembers, ImportedInventory},
    },
    inventory::{Problem, Severity},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Convert a Kubespray inventory in INI or YAML, with its `group_vars` and `host_vars`
    #[command(after_help = examples::IMPORT_ANSIBLE)]
    Ansible(FileArgs),
    /// Convert a k0sctl configuration
    #[command(after_help = examples::IMPORT_K0SCTL)]
    K0sctl(FileArgs),
    /// Read a running kubeadm or Kubespray cluster through an inventory's nodes, and change nothing
    #[command(after_help = examples::IMPORT_CLUSTER)]
    Cluster(FileArgs),
}

#[derive(clap::Args)]
pub struct FileArgs {
    /// The other tool's file or, for `cluster`, an inventory that reaches the nodes
    file: PathBuf,
    /// Inventory to write. An existing file is never replaced
    #[arg(short, long, value_name = "INVENTORY")]
    output: PathBuf,
}

#[derive(Serialize, JsonSchema)]
pub struct ImportDocument<'a> {
    file: String,
    /// Whether `kprov validate` accepts the file as it is.
    valid: bool,
    /// The errors and warnings of `kprov validate`.
    problems: &'a [Problem],
    /// The source's hosts, also those that are not nodes.
    hosts: &'a [String],
    /// Ansible's groups. Empty for other sources.
    groups: &'a BTreeMap<String, GroupMembers>,
    /// The settings that were not carried over.
    omitted: Vec<&'a OmittedSetting>,
    next_step: &'a str,
}

pub async fn run(command: &Command, globals: GlobalArgs) -> CommandResult {
    let (Command::Ansible(args) | Command::K0sctl(args) | Command::Cluster(args)) = command;
    let path = args.output.to_string_lossy();
    let quoted_path = shlex::try_quote(&path).unwrap_or_default();
    let (imported, next_step) = match command {
        Command::Ansible(_) => (
            import::read_ansible(&args.file),
            format!(
                "For a running cluster, run `kprov import cluster {quoted_path} -o NEW_INVENTORY`. \
                 For new machines, run `kprov check {quoted_path}`."
            ),
        ),
        Command::Cluster(_) => {
            crate::store::check_path_is_new(&args.output).map_err(CommandError::BadUsage)?;
            let (session, _) = super::session::open_session(&args.file, globals)?;
            let (draft, has_blockers) = import_cluster(&session, &args.output).await?;
            let hosts = session.cluster().nodes.keys().map(ToString::to_string).collect();
            let next_step = if has_blockers {
                "Correct what blocks the adoption, then import the cluster again.".into()
            } else {
                format!("Review it, then run `kprov adopt {quoted_path} --dry-run`.")
            };
            (Ok(ImportedInventory { draft, hosts, groups: BTreeMap::new() }), next_step)
        }
        Command::K0sctl(_) => (
            import::read_k0sctl(&args.file),
            format!(
                "A k0s cluster cannot be adopted in place, so this inventory is for new or wiped machines. \
                 Run `kprov check {quoted_path}`."
            ),
        ),
    };
    let ImportedInventory { draft, hosts, groups } = &imported.map_err(CommandError::BadUsage)?;
    let (source, problems) = &import::write_inventory(draft, &args.output)?;
    let valid = problems.iter().all(|problem| problem.severity != Severity::Error);
    let next_step = &if valid {
        next_step
    } else {
        format!("Correct the errors until `kprov validate {quoted_path}` passes.\n{next_step}")
    };
    let omitted: Vec<_> = draft.list_omitted().collect();
    if globals.json {
        json::print_success(ImportDocument {
            file: path.into(),
            valid,
            problems,
            hosts,
            groups,
            omitted,
            next_step,
        });
        return Ok(exit::SUCCESS);
    }
    if !omitted.is_empty() {
        render::print_line(format!("Not carried over:\n  {}\n", draft.format_omitted().join("\n  ")));
    }
    render::print_problems(source, problems);
    let node_count = draft.table.get("nodes").and_then(toml::Value::as_array).map_or(0, Vec::len);
    anstream::eprintln!("Wrote {path} with {}.\n{next_step}", style::format_count(node_count, "node"));
    Ok(exit::SUCCESS)
}
