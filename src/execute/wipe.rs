//! Removes everything that kprov installed on a node. Needs no cluster keys, so it works without the masters.

use crate::{
    engine::{TaskLog, TaskRunner},
    model::{Error, Result, Task},
    plan::Action,
    remote::{Hosts, Operation, WipeScope},
    ssh::Input,
};

/// Runs only [`Action::Wipe`] tasks, and makes no safety checks.
pub struct WipeRunner<'a> {
    pub hosts: &'a Hosts,
    pub scope: WipeScope,
}

impl TaskRunner<Action> for WipeRunner<'_> {
    async fn run_task(&self, task: &Task<Action>, log: TaskLog<'_>) -> Result<bool> {
        let Action::Wipe { node, data_directories, backup_directory, .. } = &task.action else {
            return Err(Error::internal(format!("{} is not a wipe", task.id)));
        };
        let wipe = Operation::Wipe {
            scope: self.scope,
            directories: data_directories.clone(),
            backup_directory: backup_directory.clone(),
        };
        log.log_output(&self.hosts[node].apply(&[wipe], Input::None, "wipe the machine").await?);
        Ok(true)
    }
}
