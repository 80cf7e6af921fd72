//! `kprov reboot`, `remove` and `reset`.

use std::path::PathBuf;

use super::{
    command::{CommandError, CommandResult, GlobalArgs},
    exit,
    session::run_mutating_command,
};
use crate::{
    commands::{self, Session, reboot, remove},
    model::{AddonName, ClusterName, Error, NodeName},
    plan::DrainOptions,
};

#[derive(clap::Args)]
pub struct DrainArgs {
    /// Allow the eviction of pods that no controller will recreate
    #[arg(long)]
    delete_unmanaged_pods: bool,
}

impl DrainArgs {
    pub fn to_drain_options(&self) -> DrainOptions {
        DrainOptions { delete_unmanaged_pods: self.delete_unmanaged_pods, abandon_volumes: false }
    }
}

#[derive(clap::Args)]
pub struct DeletionArgs {
    /// Allow deletion of this volume claim, volume, namespace or CRD when its add-on no longer declares it or
    /// is removed
    #[arg(long, value_name = "KIND/NAME")]
    delete: Vec<String>,
}

impl DeletionArgs {
    pub fn to_confirmed_deletions(&self) -> std::collections::BTreeSet<String> {
        self.delete.iter().map(|object_reference| object_reference.to_lowercase()).collect()
    }
}

#[derive(clap::Args)]
pub struct ConfirmationArgs {
    /// The cluster's name, as confirmation; must match the inventory
    #[arg(long, value_name = "NAME")]
    confirm: ClusterName,
}

impl ConfirmationArgs {
    pub fn check_cluster_name(&self, session: &Session) -> Result<(), CommandError> {
        if self.confirm != session.cluster().name {
            return Err(CommandError::Failed(Error::new(
                format!("this inventory is not for the cluster {}", self.confirm),
                "check the inventory path; `--confirm` must equal its `cluster.name`",
            )));
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct RebootArgs {
    /// Path to the inventory file
    inventory: PathBuf,
    /// Nodes, roles or groups [default: every node]
    #[arg(value_name = "NODE")]
    targets: Vec<String>,
    /// A shell command to run as root on each drained node before it reboots
    #[arg(long, value_name = "CMD")]
    run: Option<String>,
    #[command(flatten)]
    drain: DrainArgs,
}

#[derive(clap::Args)]
pub struct RemoveArgs {
    /// Path to the inventory file
    inventory: PathBuf,
    /// The nodes, each by its exact name
    #[arg(value_name = "NODE", required_unless_present = "addon")]
    nodes: Vec<NodeName>,
    /// Remove this add-on instead of nodes
    #[arg(long, value_name = "NAME", conflicts_with = "nodes")]
    addon: Option<AddonName>,
    #[command(flatten)]
    deletions: DeletionArgs,
    #[command(flatten)]
    drain: DrainArgs,
    /// Remove a node even if claimed volumes exist only on that node
    #[arg(long)]
    abandon_volumes: bool,
}

#[derive(clap::Args)]
pub struct ResetArgs {
    /// Path to the inventory file
    inventory: PathBuf,
    #[command(flatten)]
    confirmation: ConfirmationArgs,
}

pub async fn run_reboot(args: &RebootArgs, globals: GlobalArgs) -> CommandResult {
    let command = async |session: &Session| {
        let targets = match args.targets.as_slice() {
            [] => session.cluster().nodes.keys().cloned().collect(),
            selectors => {
                commands::select_nodes(session.cluster(), selectors).map_err(CommandError::BadUsage)?
            }
        };
        Ok(reboot::reboot_nodes(session, &targets, args.run.as_deref(), args.drain.to_drain_options())
            .await?
            .into())
    };
    run_mutating_command(&args.inventory, globals, command).await.map(exit::from_report)
}

pub async fn run_remove(args: &RemoveArgs, globals: GlobalArgs) -> CommandResult {
    let drain_options =
        DrainOptions { abandon_volumes: args.abandon_volumes, ..args.drain.to_drain_options() };
    let command = async |session: &Session| {
        Ok(match &args.addon {
            Some(name) => {
                remove::remove_addon(session, name, &args.deletions.to_confirmed_deletions()).await?.into()
            }
            None => remove::remove_nodes(session, &args.nodes.iter().cloned().collect(), drain_options)
                .await?
                .into(),
        })
    };
    run_mutating_command(&args.inventory, globals, command).await.map(exit::from_report)
}

pub async fn run_reset(args: &ResetArgs, globals: GlobalArgs) -> CommandResult {
    let command = async |session: &Session| {
        args.confirmation.check_cluster_name(session)?;
        Ok(remove::reset_cluster(session).await?.into())
    };
    run_mutating_command(&args.inventory, globals, command).await.map(exit::from_report)
}
