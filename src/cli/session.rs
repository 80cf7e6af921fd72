//! Opens a session that reports to the terminal, and runs the commands that change nodes.

use std::{path::Path, sync::Arc};

use super::{
    command::{CommandError, GlobalArgs},
    inventory, render,
    terminal::Terminal,
};
use crate::{
    commands::{Session, deploy::DeployOutcome},
    report::Report,
};

/// Loads the inventory at `path`, and creates a session that reports to the terminal.
pub(super) fn open_session(
    path: &Path,
    globals: GlobalArgs,
) -> Result<(Session, Arc<Terminal>), CommandError> {
    let terminal = Terminal::new(globals);
    Ok((
        Session::new(inventory::load_inventory(path)?, path, terminal.clone())
            .map_err(CommandError::BadUsage)?,
        terminal,
    ))
}

/// Runs a `command` that changes nodes, cancels it gracefully on Ctrl-C, and prints its results.
pub(super) async fn run_mutating_command(
    path: &Path,
    globals: GlobalArgs,
    command: impl AsyncFnOnce(&Session) -> Result<DeployOutcome, CommandError>,
) -> Result<Report, CommandError> {
    let (mut session, terminal) = open_session(path, globals)?;
    session.cancel_token = terminal.cancel_on_signals()?;
    let outcome = command(&session).await;
    terminal.clear_progress();
    let outcome = outcome?;
    render::print_outcome(&outcome, globals.json);
    Ok(outcome.report)
}
