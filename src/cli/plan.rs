//! `kprov plan`: shows what deploy would change and why. Nodes with identical changes are grouped. Also
//! defines `ScopeArgs`, the arguments that `plan` and `deploy` share.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
};

use petgraph::visit::EdgeRef;

use super::{
    command::{CommandError, CommandResult, GlobalArgs},
    exit, json,
    nodes::{DeletionArgs, DrainArgs},
    render,
    style::{self, BOLD, DIM, GREEN, RED, YELLOW},
    terminal::Terminal,
};
use crate::{
    commands::{self, Session, deploy},
    model::{Edge, NodeName},
    plan::{Plan, SavedPlan, SavedTask},
    store::OutputFile,
};

#[derive(clap::Args)]
pub struct ScopeArgs {
    /// Path to the inventory file
    pub inventory: PathBuf,
    /// Limit changes to these nodes, roles or groups. Other nodes get only route and load balancer updates
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub only: Vec<String>,
    #[command(flatten)]
    drain: DrainArgs,
    #[command(flatten)]
    deletions: DeletionArgs,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: ScopeArgs,
    /// Exit with status 3 if something would change
    #[arg(long)]
    exit_code: bool,
    /// Print the task dependency graph
    #[arg(long, value_name = "FORMAT", conflicts_with = "json")]
    graph: Option<GraphFormat>,
    /// Save the plan, for `deploy --plan`
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum GraphFormat {
    Dot,
    Mermaid,
}

impl From<ScopeArgs> for Args {
    fn from(scope: ScopeArgs) -> Self {
        Self { scope, exit_code: false, graph: None, output: None }
    }
}

impl ScopeArgs {
    /// Resolves `--only` against the session's inventory, and converts the flags to deploy options.
    pub fn to_deploy_options(&self, session: &Session) -> Result<deploy::Options, CommandError> {
        let only = (!self.only.is_empty()).then(|| commands::select_nodes(session.cluster(), &self.only));
        Ok(deploy::Options {
            only: only.transpose().map_err(CommandError::BadUsage)?,
            drain_options: self.drain.to_drain_options(),
            confirmed_deletions: self.deletions.to_confirmed_deletions(),
            ..Default::default()
        })
    }
}

/// Runs `kprov plan` or `kprov deploy --dry-run=plan`.
pub async fn run(args: &Args, globals: GlobalArgs) -> CommandResult {
    let (session, terminal) = super::session::open_session(&args.scope.inventory, globals)?;
    let plan_file = args
        .output
        .as_deref()
        .map(|path| OutputFile::new(path, "a saved plan", |text| SavedPlan::parse(text).is_ok()));
    let plan_file = plan_file.transpose().map_err(CommandError::BadUsage)?;
    let (plan, saved_plan) = deploy::preview_plan(&session, &args.scope.to_deploy_options(&session)?).await?;
    if let Some(file) = plan_file {
        file.write(format!("{:#}\n", serde_json::json!(saved_plan)))?;
    }
    let graph = args.graph.map(|format| format_graph(&plan, format));
    Ok(match print_plan(&saved_plan, graph, &terminal, globals) {
        exit::SUCCESS if args.exit_code && saved_plan.changes => exit::CHANGES_PENDING,
        exit_status => exit_status,
    })
}

/// Prints `saved_plan` with its warnings and errors, or `graph` in its place. Returns the exit status.
pub(super) fn print_plan(
    saved_plan: &SavedPlan,
    graph: Option<String>,
    terminal: &Terminal,
    globals: GlobalArgs,
) -> u8 {
    let node_errors = saved_plan.failed.iter().map(|(node, error)| (node.as_str(), error));
    let addon_errors = saved_plan.rejected.iter().map(|(addon, error)| (addon.as_str(), error));
    let errors: Vec<_> = node_errors.chain(addon_errors).collect();
    if globals.json {
        json::print_result(
            saved_plan,
            errors.first().map(|(subject, error)| json::add_subject(subject, error)),
        );
    } else {
        saved_plan
            .warnings
            .iter()
            .for_each(|warning| terminal.print_message(&render::format_warning(warning)));
        for (subject, error) in &errors {
            terminal.print_message(&render::format_error(subject, error));
        }
        render::print_line(graph.unwrap_or_else(|| format_plan(saved_plan)));
    }
    if errors.is_empty() { exit::SUCCESS } else { exit::FAILURE }
}

/// Formats the changes by node, with one section for each group of identical nodes, then a summary line.
fn format_plan(saved_plan: &SavedPlan) -> String {
    let mut text_by_node: BTreeMap<_, String> = BTreeMap::new();
    for task in saved_plan.tasks.iter().filter(|task| !task.changes.is_empty()) {
        // A task belongs to a node if its id is `NODE/NAME`. Any other task is cluster-wide.
        let node = task
            .rows
            .first()
            .and_then(|row| row.node.as_ref())
            .filter(|node| task.id.starts_with(&format!("{node}/")));
        // `node.is_none()` in the key sorts cluster-wide tasks last.
        text_by_node.entry((node.is_none(), node)).or_default().push_str(&format_task(task));
    }
    // Merge the nodes whose text is identical. The cluster-wide group has no nodes.
    let mut groups: Vec<(&str, Vec<&NodeName>)> = Vec::new();
    let mut index_by_text = HashMap::new();
    for ((_, node), body) in &text_by_node {
        let index = *index_by_text.entry(body).or_insert(groups.len());
        if index == groups.len() {
            groups.push((body, Vec::new()));
        }
        groups[index].1.extend(node);
    }
    let format_heading = |nodes: &[&NodeName]| {
        if nodes.is_empty() { "cluster".into() } else { NodeName::format_list(nodes.iter().copied()) }
    };
    let sections: String = groups
        .iter()
        .map(|(body, nodes)| format!("{BOLD}{}{BOLD:#}\n{body}\n", format_heading(nodes)))
        .collect();
    let nodes = style::format_count(groups.iter().map(|(_, nodes)| nodes.len()).sum(), "node");
    let disruptions: Vec<_> =
        saved_plan.tasks.iter().filter(|task| task.disrupts).map(|task| task.id.as_str()).collect();
    match (sections.is_empty(), disruptions.is_empty()) {
        (true, _) => "Nothing would change.".into(),
        (_, true) => format!("{sections}Deploy would change {nodes} and disrupt nothing."),
        (_, false) => format!(
            "{sections}Deploy would change {nodes}. {YELLOW}Disruptive tasks, in order:{YELLOW:#} {}",
            disruptions.join(", ")
        ),
    }
}

/// Formats one task with its changes and their diffs.
fn format_task(task: &SavedTask) -> String {
    let name = task.id.rsplit('/').next().unwrap_or_default();
    let disruption_label =
        if task.disrupts { format!(" {YELLOW}(disrupts){YELLOW:#}") } else { String::new() };
    // An upload task is printed as one line, without its name.
    if name.starts_with("upload-") {
        return format!("  {}\n", task.changes.concat());
    }
    let mut text = format!("  {name}{disruption_label}\n");
    for change in &task.changes {
        // A change reads `VERB SUBJECT`, followed by an optional `: CAUSE` or ` (CAUSE)`.
        let cause_index = [": ", " ("].into_iter().filter_map(|separator| change.find(separator)).min();
        let (operation, cause) = change.split_at(cause_index.unwrap_or(change.len()));
        text.push_str(&format!("    {operation}{DIM}{cause}{DIM:#}\n"));
        for line in operation
            .split_once(' ')
            .and_then(|(_, subject)| task.diffs.get(subject))
            .into_iter()
            .flat_map(|diff| diff.lines())
        {
            let style = match line.as_bytes().first() {
                Some(b'+') => GREEN,
                Some(b'-') => RED,
                _ => DIM,
            };
            text.push_str(&format!("      {style}{line}{style:#}\n"));
        }
    }
    text
}

/// Formats the task graph. A solid edge is a dependency that must succeed. A dashed edge is a dependency that
/// only has to finish, or one of several alternatives.
fn format_graph(plan: &Plan, format: GraphFormat) -> String {
    let dag = plan.dag();
    let tasks =
        dag.node_indices().map(|task| match (format, task.index(), &dag[task].id, dag[task].is_disruptive) {
            (GraphFormat::Dot, index, id, is_disruptive) => {
                format!("  t{index} [label=\"{id}\"{}]\n", if is_disruptive { ", color=red" } else { "" })
            }
            (GraphFormat::Mermaid, index, id, is_disruptive) => {
                format!("  t{index}[\"{id}\"]{}\n", if is_disruptive { ":::disrupts" } else { "" })
            }
        });
    let edges = dag.edge_references().map(|edge| {
        match (format, edge.source().index(), edge.target().index(), *edge.weight() == Edge::Requires) {
            (GraphFormat::Dot, from, to, is_solid) => {
                format!("  t{from} -> t{to}{}\n", if is_solid { "" } else { " [style=dashed]" })
            }
            (GraphFormat::Mermaid, from, to, is_solid) => {
                format!("  t{from} {} t{to}\n", if is_solid { "-->" } else { "-.->" })
            }
        }
    });
    let body: String = tasks.chain(edges).collect();
    match format {
        GraphFormat::Dot => format!("digraph plan {{\n  rankdir=LR\n  node [shape=box]\n{body}}}"),
        GraphFormat::Mermaid => format!("flowchart LR\n{body}  classDef disrupts stroke:red"),
    }
}
