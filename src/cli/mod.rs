//! The command line: parses arguments and renders results. Data goes to stdout, everything else to stderr.

mod access;
mod adopt;
mod agent;
mod backup;
mod bundle;
mod command;
mod credentials;
mod deploy;
mod dispatch;
mod documents;
mod etcd;
mod examples;
mod exec;
mod exit;
mod history;
mod import;
mod inventory;
mod json;
mod lab;
mod live;
mod login;
mod manual;
mod nodes;
mod plan;
mod preflight;
mod render;
mod rotate;
mod schema;
mod session;
mod status;
mod style;
mod summary;
mod terminal;

pub use dispatch::Cli;
pub use dispatch::main;
