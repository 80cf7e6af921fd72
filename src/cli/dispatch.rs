//! The list of commands, and the entry point that runs one.

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::{filter::Targets, prelude::*};

use super::{
    access, adopt, agent, backup, bundle,
    command::{CommandError, CommandResult, GlobalArgs},
    credentials, deploy, etcd, examples, exec, exit, history, import, inventory, json, lab, login, manual,
    nodes, plan, preflight, render, rotate, schema, status,
};
use crate::model::Error;

/// Turns bare Linux machines into a production Kubernetes cluster over SSH
#[derive(Parser)]
#[command(name = "kprov", version, max_term_width = 110, after_help = examples::OVERVIEW)]
pub struct Cli {
    #[command(subcommand)]
    pub(super) command: Command,
    #[command(flatten)]
    pub(super) globals: GlobalArgs,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Write an example inventory
    #[command(after_help = examples::INIT)]
    Init(inventory::InitArgs),
    /// Write an inventory from another tool's configuration
    #[command(subcommand, after_help = examples::IMPORT)]
    Import(import::Command),
    /// Validate an inventory offline
    #[command(after_help = examples::VALIDATE)]
    Validate(inventory::InventoryArgs),
    /// Print the JSON Schema of the inventory, or of the output of `--json`
    #[command(after_help = examples::SCHEMA)]
    Schema(schema::Args),
    /// Run the preflight checks on the machines, and show the problems
    #[command(after_help = examples::CHECK)]
    Check(inventory::InventoryArgs),
    /// Show what deploy would change, and change nothing
    #[command(after_help = examples::PLAN)]
    Plan(plan::Args),
    /// Install, grow, repair, reconfigure or upgrade the cluster
    #[command(after_help = examples::DEPLOY)]
    Deploy(deploy::Args),
    /// Take a running kubeadm or Kubespray cluster over in place, or give it back
    #[command(after_help = examples::ADOPT)]
    Adopt(adopt::Args),
    /// Show a run's results, while it runs or after
    #[command(after_help = examples::RESULT)]
    Result(history::ResultArgs),
    /// List this computer's runs
    #[command(after_help = examples::RUNS)]
    Runs,
    /// Show the output of a run's tasks
    #[command(after_help = examples::LOGS)]
    Logs(history::LogsArgs),
    /// Stop a run gracefully, and wait until it ends
    #[command(after_help = examples::CANCEL)]
    Cancel(history::CancelArgs),
    /// Show live health, versions, certificate expiry and the newest backup
    #[command(after_help = examples::STATUS)]
    Status(inventory::InventoryArgs),
    /// Test DNS, Services, pod traffic, ingress and the VIP from inside the cluster
    #[command(after_help = examples::VERIFY)]
    Verify(status::VerifyArgs),
    /// Show etcd's members and alarms, or run etcd maintenance
    #[command(after_help = examples::ETCD)]
    Etcd(etcd::Args),
    /// Run etcdctl on an etcd member, over SSH
    #[command(after_help = examples::ETCDCTL)]
    Etcdctl(etcd::EtcdctlArgs),
    /// List certificates, or renew them
    #[command(after_help = examples::CERTS)]
    Certs(status::CertsArgs),
    /// Run a command as root on many nodes in parallel
    #[command(after_help = examples::EXEC)]
    Exec(exec::Args),
    /// Open a root shell on a node, with the inventory's SSH settings
    #[command(after_help = examples::SSH)]
    Ssh(login::Args),
    /// Drain and reboot nodes in batches
    #[command(after_help = examples::REBOOT)]
    Reboot(nodes::RebootArgs),
    /// Remove nodes from the cluster and wipe them, or remove an add-on
    #[command(after_help = examples::REMOVE)]
    Remove(nodes::RemoveArgs),
    /// Wipe the whole cluster from its machines
    #[command(after_help = examples::RESET)]
    Reset(nodes::ResetArgs),
    /// Save etcd's data and the cluster's keys in one encrypted file
    #[command(after_help = examples::BACKUP)]
    Backup(backup::BackupArgs),
    /// Restore a cluster from a backup
    #[command(after_help = examples::RESTORE)]
    Restore(backup::RestoreArgs),
    /// Gather logs, facts and status into an archive without secrets
    #[command(after_help = examples::DIAGNOSE)]
    Diagnose(status::DiagnoseArgs),
    /// Issue and print a kubeconfig
    #[command(after_help = examples::KUBECONFIG)]
    Kubeconfig(access::KubeconfigArgs),
    /// List the issued kubeconfigs, or revoke them
    #[command(after_help = examples::CREDENTIALS)]
    Credentials(credentials::Args),
    /// Replace the CAs, the service account key or the encryption key, without downtime
    #[command(after_help = examples::ROTATE)]
    Rotate(rotate::Args),
    /// Run kubectl on a master, over SSH
    #[command(after_help = examples::KUBECTL)]
    Kubectl(access::KubectlArgs),
    /// Download the artifacts for an offline deploy
    #[command(after_help = examples::BUNDLE)]
    Bundle(bundle::Args),
    /// Print the completions for a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Write the man pages to a directory
    #[command(after_help = examples::MAN)]
    Man {
        /// Directory to write the man pages to
        #[arg(value_name = "FOLDER")]
        directory: PathBuf,
    },
    /// Serve clusters over HTTP, and keep them converged
    #[command(after_help = examples::AGENT)]
    Agent(agent::Args),
    /// Manage local machines for testing an inventory
    #[command(subcommand, after_help = examples::LAB)]
    Lab(lab::Command),
}

pub fn main() -> ExitCode {
    let Cli { command, globals } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && json::is_requested() => {
            return report_error(&CommandError::BadUsage(json::convert_usage_error(&error)), true).into();
        }
        Err(error) => error.exit(),
    };
    // Log only kprov's events: library traces contain network payloads, which may include secrets.
    let level = if globals.verbose >= 2 { tracing::Level::DEBUG } else { tracing::Level::WARN };
    let log_layer = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_filter(Targets::new().with_target("kprov", level));
    tracing_subscriber::registry().with(log_layer).init();
    // Raise the open file limit: each node needs a socket, and the usual soft limit is 1024.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let _ = rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    );

    let result = match command {
        Command::Ssh(_) | Command::Lab(lab::Command::Exec { .. } | lab::Command::Ssh { .. })
            if globals.json =>
        {
            Err(CommandError::BadUsage(Error::new(
                "this command attaches to stdin and stdout, so it cannot print JSON",
                "remove `--json`, or use `kprov exec --json`",
            )))
        }
        Command::Lab(command) => lab::run(command, globals.json),
        command => build_runtime().map_err(CommandError::from).and_then(|runtime| {
            let result = runtime.block_on(dispatch(command, globals));
            // Do not wait for blocking tasks: a pending read of stdin would prevent the exit.
            runtime.shutdown_background();
            result
        }),
    };
    result.unwrap_or_else(|error| report_error(&error, globals.json)).into()
}

/// Prints the error that ended a command, and returns the exit status.
fn report_error(command_error: &CommandError, as_json: bool) -> u8 {
    match command_error {
        _ if as_json => json::print_error(command_error),
        CommandError::BadInventory(source, problems) => render::print_problems(source, problems),
        CommandError::Failed(error) | CommandError::Interrupted(error) | CommandError::BadUsage(error) => {
            anstream::eprintln!("{}", render::format_error("error", error))
        }
    }
    match command_error {
        CommandError::Failed(_) => exit::FAILURE,
        CommandError::Interrupted(_) => exit::INTERRUPTED,
        CommandError::BadUsage(_) | CommandError::BadInventory(..) => exit::BAD_INPUT,
    }
}

/// Uses 16 MiB stacks, because the agent runs commands on worker threads and they overflow the default size.
pub(super) fn build_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(16 << 20).build()
}

pub(super) async fn dispatch(command: Command, globals: GlobalArgs) -> CommandResult {
    match command {
        Command::Init(args) => inventory::run_init(&args, globals),
        Command::Import(command) => import::run(&command, globals).await,
        Command::Validate(args) => inventory::run_validate(&args.inventory, globals),
        Command::Schema(args) => schema::run(&args),
        Command::Check(args) => preflight::run(&args.inventory, globals).await,
        Command::Plan(args) => plan::run(&args, globals).await,
        Command::Deploy(args) => deploy::run(args, globals).await,
        Command::Adopt(args) => adopt::run(&args, globals).await,
        Command::Result(args) => history::show_result(&args, globals).await,
        Command::Runs => history::list_runs(globals).await,
        Command::Logs(args) => history::show_logs(&args, globals).await,
        Command::Cancel(args) => history::cancel_run(&args, globals).await,
        Command::Agent(args) => agent::run(args, globals).await,
        Command::Status(args) => status::show_status(&args.inventory, globals).await,
        Command::Verify(args) => status::run_verify(&args, globals).await,
        Command::Etcd(args) => etcd::run(&args, globals).await,
        Command::Etcdctl(args) => etcd::run_etcdctl(&args, globals).await,
        Command::Certs(args) => status::run_certs(&args, globals).await,
        Command::Diagnose(args) => status::run_diagnose(&args, globals).await,
        Command::Exec(args) => exec::run(&args, globals).await,
        Command::Ssh(args) => login::run(&args, globals).await,
        Command::Reboot(args) => nodes::run_reboot(&args, globals).await,
        Command::Remove(args) => nodes::run_remove(&args, globals).await,
        Command::Reset(args) => nodes::run_reset(&args, globals).await,
        Command::Backup(args) => backup::run_backup(&args, globals).await,
        Command::Restore(args) => backup::run_restore(&args, globals).await,
        Command::Kubeconfig(args) => access::print_kubeconfig(&args, globals).await,
        Command::Credentials(args) => credentials::run(&args, globals).await,
        Command::Rotate(args) => rotate::run(&args, globals).await,
        Command::Kubectl(args) => access::run_kubectl(&args, globals).await,
        Command::Bundle(args) => bundle::run(args, globals).await,
        Command::Completions { shell } => manual::print_completions(Cli::command(), shell, globals),
        Command::Man { directory } => manual::write_man_pages(Cli::command(), &directory, globals),
        Command::Lab(_) => {
            Err(Error::internal("`kprov lab` must be dispatched outside the tokio runtime").into())
        }
    }
}
