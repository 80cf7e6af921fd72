//! The scope and the phases of a key rotation.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::keys::Ca;

/// The keys that a rotation replaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum RotationScope {
    All,
    Ca,
    EtcdCa,
    FrontProxyCa,
    ServiceAccount,
    Encryption,
}

impl RotationScope {
    pub fn includes(self, other: impl Into<Self>) -> bool {
        self == Self::All || self == other.into()
    }
}

impl From<Ca> for RotationScope {
    fn from(ca: Ca) -> Self {
        match ca {
            Ca::Cluster => Self::Ca,
            Ca::Etcd => Self::EtcdCa,
            Ca::FrontProxy => Self::FrontProxyCa,
        }
    }
}

impl fmt::Display for RotationScope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// Nodes in two consecutive phases can talk to each other, so each phase is rolled out like any other change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RotationPhase {
    /// The old keys sign and encrypt, and the new ones are accepted too.
    Trust,
    /// The new keys sign and encrypt, and the old ones are still accepted.
    Switch,
    /// The old keys are deleted.
    Retire,
    /// The new keys are deleted before they were used.
    Abort,
    Complete,
}

impl fmt::Display for RotationPhase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The cluster's latest rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Rotation {
    pub scope: RotationScope,
    pub phase: RotationPhase,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started: Timestamp,
}

impl Rotation {
    /// The command that continues this rotation.
    pub fn format_resume_command(&self) -> String {
        let flag = if self.phase == RotationPhase::Abort { " --abort" } else { "" };
        format!("kprov rotate INVENTORY {}{flag}", self.scope)
    }
}
