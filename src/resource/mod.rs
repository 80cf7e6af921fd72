//! The desired state of a node, as parts and resources, and the records that kprov stores.

pub mod addon;
pub mod adoption;
pub mod chart;
pub mod helm_release;
pub mod kubeconfig_record;
pub mod live_addon;
mod part;
mod policy;
pub mod prerequisites;
pub mod record;
mod server;

pub use part::{
    BACKUP_SCRIPT, BACKUP_UNIT, Blob, Certificate, CertificateFormat, Command, Content, File,
    IMAGE_ARCHIVE_FILE, Module, OVERLAY_COUNTER_PATH, Package, Part, ReadinessProbe, Resource,
    STAGING_DIRECTORY, VERIFIED_MTIME, get_staging_directory,
};
pub use policy::{Capability, CommitCondition, Policy, TrackedMembership};
pub use server::Server;
