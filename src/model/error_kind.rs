//! The classification of errors. Code branches on [`ErrorKind`], never on message text.

use serde::{Deserialize, Serialize};

/// A stable identifier for the cause of an error. Later versions may add codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    Internal,
    InvalidInput,
    InvalidInventory,
    InvalidBackup,
    LocalIo,
    NotFound,
    Conflict,
    Unauthorized,
    NewerFormat,
    DamagedRecord,
    Unreachable,
    LoginFailed,
    HostKeyRejected,
    MissingCommand,
    DigestMismatch,
    RegistryUnreachable,
    LockHeld,
    LockUnavailable,
    ConfirmationRequired,
    Declined,
    Interrupted,
    PlanChanged,
    PlanOutdated,
    PreflightFailed,
    ClusterMismatch,
    VersionSkew,
    UnsafeToStop,
    StateUnknown,
    DrainBlocked,
    EtcdUnavailable,
    EtcdAlarm,
    ApiUnavailable,
    ApiRejected,
    WebhookUnavailable,
    Unhealthy,
    RolledBack,
    RollbackFailed,
    CheckFailed,
    Timeout,
    DependencyFailed,
    #[default]
    #[serde(other)]
    OperationFailed,
}
