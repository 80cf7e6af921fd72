//! `kprov rotate`.

use std::path::PathBuf;

use super::{
    command::{CommandResult, GlobalArgs},
    exit,
    nodes::DrainArgs,
    session::run_mutating_command,
};
use crate::{
    commands::{Session, rotate::rotate_keys},
    pki::RotationScope,
    plan::{RotationGoal, RotationRequest},
};

#[derive(clap::Args)]
pub struct Args {
    /// Path to the inventory file
    inventory: PathBuf,
    /// The keys to replace
    #[arg(value_name = "KEYS")]
    scope: RotationScope,
    /// Stop while both the old and the new keys are valid, to hand out new kubeconfigs
    #[arg(long, conflicts_with = "abort")]
    pause: bool,
    /// Delete the new keys of an unfinished rotation that has not switched to them
    #[arg(long)]
    abort: bool,
    #[command(flatten)]
    drain: DrainArgs,
}

pub async fn run(args: &Args, globals: GlobalArgs) -> CommandResult {
    let goal = match args {
        Args { abort: true, .. } => RotationGoal::Abort,
        Args { pause: true, .. } => RotationGoal::Pause,
        _ => RotationGoal::Complete,
    };
    let request = RotationRequest { scope: args.scope, goal };
    let command =
        async |session: &Session| Ok(rotate_keys(session, request, args.drain.to_drain_options()).await?);
    run_mutating_command(&args.inventory, globals, command).await.map(exit::from_report)
}
