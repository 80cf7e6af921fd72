//! kprov turns bare Linux machines into a Kubernetes cluster. `docs/contributing/architecture.md` maps these modules.

pub mod agent;
pub mod artifact;
pub mod cli;
pub mod client;
pub mod commands;
pub mod engine;
pub mod execute;
pub mod health;
pub mod import;
pub mod inventory;
pub mod k8s;
pub mod keyring;
pub mod lab;
pub mod model;
pub mod observe;
pub mod pki;
pub mod plan;
pub mod preflight;
pub mod remote;
pub mod report;
pub mod resource;
pub mod role;
pub mod ssh;
pub mod state;
pub mod store;

/// Planning makes many small allocations, on which the C library's allocator spends much of its time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
