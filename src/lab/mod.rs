//! Disposable local containers or VMs that replace an inventory's machines, and a rewritten inventory that
//! points to them.

mod backend;
mod container;
mod daemon;
mod directory;
mod forward;
mod instance;
mod keys;
mod lifecycle;
mod network;
mod options;
mod os;
mod relay;
mod rewrite;
mod serve;
mod state;
mod status;
mod tool;
mod up;
mod vm;

pub use self::{
    daemon::Job,
    instance::Lab,
    lifecycle::down,
    options::{LabOptions, ProgressCallback},
    os::{Os, OsAssignment},
    rewrite::is_lab_inventory,
    serve::run_job,
    state::Driver,
    status::{LabStatus, MachineStatus, PowerState},
    up::up,
};
