//! `kprov adopt`.

use std::path::PathBuf;

use super::{
    command::{CommandResult, GlobalArgs},
    exit, plan,
    session::{open_session, run_mutating_command},
};
use crate::commands::{
    Session,
    adopt::{Direction, adopt_cluster, preview_adoption},
};

#[derive(clap::Args)]
pub struct Args {
    /// Path to the inventory that `kprov import cluster` wrote
    inventory: PathBuf,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Give the cluster back to kubeadm. Possible until its first upgrade or key rotation
    #[arg(long)]
    undo: bool,
}

pub async fn run(args: &Args, globals: GlobalArgs) -> CommandResult {
    let direction = if args.undo { Direction::Undo } else { Direction::Adopt };
    if args.dry_run {
        let (session, terminal) = open_session(&args.inventory, globals)?;
        let saved_plan = preview_adoption(&session, direction).await?;
        return Ok(plan::print_plan(&saved_plan, None, &terminal, globals));
    }
    let command = async |session: &Session| Ok(adopt_cluster(session, direction).await?);
    run_mutating_command(&args.inventory, globals, command).await.map(exit::from_report)
}
