//! The operations that change a node. They may contain private keys, so they do not implement `Debug`.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use super::relay::RelayTicket;
use crate::{
    model::{Artifact, Digest, Secret},
    resource::{Command, Module, Package, adoption::Predecessor},
};

/// One idempotent step of a script that runs on a node.
#[derive(Clone)]
pub enum Operation {
    /// Acquires the named lock until the script exits, waiting for any holder, such as a killed run's script.
    Lock(String),
    /// Fails if the node's records name a cluster with another id.
    RequireClusterId(String),
    /// Flags a node that has no record as part of a restore, so that no deploy bootstraps on it.
    MarkRestoringIfNoRecord,
    /// Atomically replaces a root-only file under `/var/lib/kprov`.
    WriteRecord {
        path: String,
        text: Secret,
    },
    /// Deletes paths recursively.
    Remove(Vec<String>),
    /// Stores `run_id` in [`super::applied_marker_path`], so that a retry can distinguish a lost response
    /// from a lost request.
    MarkApplied {
        name: String,
        run_id: String,
    },

    InstallPackages(Vec<Package>),
    LoadModule(Module),
    SetSysctl {
        key: String,
        value: String,
    },
    CreateDirectory {
        path: String,
        mode: u32,
    },
    /// Records that kprov owns these paths, and saves what they held before.
    ClaimPaths(Vec<String>),
    /// Deletes these claimed paths, or restores what they held before kprov claimed them.
    ReleasePaths(Vec<String>),
    /// Copies files that are about to be replaced into `/var/lib/kprov/replaced/<run_id>`.
    BackUpFiles {
        run_id: String,
        paths: Vec<String>,
    },
    WriteFiles(FileBatch),
    ImportImages(Vec<Artifact>),
    /// Runs the command unless its `unless` check passes.
    RunGuardedCommand(Command),

    /// Enables the unit. With `unit_files`, systemd is reloaded only if its loaded state of one of those
    /// files is out of date.
    EnableUnit {
        unit: String,
        unit_files: Option<Vec<String>>,
    },
    /// Disables and stops the unit.
    DisableUnit(String),
    ReloadSystemd,
    /// Starts the unit, unless it is already running.
    StartUnit(String),
    /// Restarts the unit, and deletes the files in `checkpoints` while it is stopped.
    RestartUnit {
        unit: String,
        checkpoints: Vec<String>,
    },
    /// Runs a part's `reload` command.
    Reload(String),

    /// Saves the previous generation and a rollback script, and starts a watchdog that runs the script if the
    /// change is abandoned.
    BeginChange(Rollback),
    /// Returns this part to its previous generation, if it has an uncommitted change.
    RollBack(String),
    /// Fails if this part's change has been rolled back.
    RequireNotRolledBack(String),
    /// Deletes this part's rollback script and pending record.
    EndChange(String),
    /// Copies `paths` as the generation that the part's next change can roll back to.
    SaveGeneration {
        part: String,
        paths: Vec<String>,
    },
    RemoveGeneration(String),
    /// Deletes the staged versions of `component`, except `retained` and those in use.
    PruneStaged {
        component: String,
        retained: Vec<Artifact>,
    },

    /// Claims existing files as the cluster's: an undo restores them, and a wipe deletes them.
    TakeOverPaths(Vec<String>),
    /// Keeps `predecessor` from running in place of `unit`. Releasing its paths reverses that.
    RetirePredecessor {
        unit: String,
        predecessor: Predecessor,
    },
    /// Restores every file that kprov replaced, deletes all that it installed, and enables `timers`.
    ReleaseNode {
        timers: Vec<String>,
    },

    Download {
        artifact: Artifact,
        url: url::Url,
    },
    PullImage {
        artifact: Artifact,
        /// Whether containerd must not fall back from the registry's mirrors to the registry itself.
        mirrors_only: bool,
    },
    /// Splits the stream from `source` into the artifact's files, and verifies their digests.
    ReceiveFiles {
        artifact: Artifact,
        files: Vec<UploadedFile>,
        source: FileSource,
    },
    /// Reads standard input to its end, and fails if that takes longer than `timeout`.
    DiscardInput {
        timeout: Duration,
    },

    /// Runs the user's pre-reboot command.
    RunCommand(String),
    /// Runs the user's `rollout.gate` script.
    RunGate(Arc<[u8]>),
    /// Stores a backup on the node. A pinned backup is exempt from `backup.keep`.
    StoreBackup {
        is_pinned: bool,
        /// Variables that override the backup script's defaults.
        environment: Vec<(&'static str, String)>,
    },
    /// Stops `units` in order and reboots. If systemd refuses, they are started again.
    Reboot {
        units: Vec<String>,
    },
    /// Sends a UDP datagram to the discard port, to test the overlay network. Changes nothing on the node.
    SendDatagram(Ipv4Addr),
    /// Fails unless the node's own resolver finds the name in DNS.
    ResolveName(String),

    /// Restores the snapshot from standard input next to the live data, with `etcdutl` from the artifact `etcd`.
    UnpackSnapshot {
        etcd: Artifact,
        data_directory: String,
        name: String,
        peer_url: String,
        /// The value of `--initial-cluster`.
        members: String,
        token: String,
        revision_bump: i64,
    },
    /// Adds and deletes lines of the root-only file at `path`, and keeps its other lines.
    UpdateLines {
        path: String,
        added: Vec<String>,
        deleted: Vec<String>,
    },
    /// Flags the node as part of a restore, and stops `units` in order.
    HaltForRestore {
        units: Vec<String>,
    },
    /// Replaces the live etcd data with the unpacked data, if the node has etcd, and clears the restore flag.
    SwapRestoredData {
        data_directory: Option<String>,
        run_id: String,
    },
    /// Removes everything that kprov installed. `directories` maps inventory keys, such as `etcd.data_dir`, to paths.
    Wipe {
        scope: WipeScope,
        directories: BTreeMap<String, String>,
        backup_directory: Option<String>,
    },
}

/// Files and symlinks, each of which is replaced atomically.
#[derive(Clone, Default)]
pub struct FileBatch {
    /// The part's name, used in temporary paths so that parts that write the same file do not collide.
    pub part: String,
    /// Each path with its mode and contents.
    pub files: Vec<(String, u32, Vec<u8>)>,
    /// Each path with its target.
    pub links: Vec<(String, String)>,
}

/// How to undo a change to one part.
#[derive(Clone)]
pub struct Rollback {
    pub part: String,
    /// The files and links of the previous generation.
    pub restored_paths: Vec<String>,
    /// The paths that the change adds and no other part uses.
    pub added_paths: Vec<String>,
    /// The operations that run before any file is restored.
    pub deactivation: Vec<Operation>,
    /// The operations that make the service load the restored files.
    pub activation: Vec<Operation>,
    /// The watchdog rolls back when this unit crash-loops.
    pub unit: Option<String>,
    /// The watchdog also rolls back after this long. `None` for etcd and the API server, which must not stop
    /// without a safety check.
    pub deadline: Option<Duration>,
}

/// Where [`Operation::ReceiveFiles`] reads its stream from.
#[derive(Clone)]
pub enum FileSource {
    Stdin,
    GzipStdin,
    /// Another node's relay, which has a grant for `ticket`.
    Relay {
        address: SocketAddrV4,
        ticket: RelayTicket,
    },
}

/// The name, size and digest of one file in the stream of [`Operation::ReceiveFiles`].
#[derive(Clone)]
pub struct UploadedFile {
    pub name: String,
    pub size: u64,
    pub digest: Digest,
}

/// Whether the rest of the cluster outlives a wiped node.
#[derive(Clone, Copy, PartialEq)]
pub enum WipeScope {
    Node,
    Cluster,
}
