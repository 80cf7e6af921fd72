//! `backup`: a master creates the archive, and kprov verifies and encrypts it while streaming it to a file.

use std::path::Path;

use tokio::net::unix::pipe;

use super::{
    kubectl::no_master_error,
    session::{ControlPlaneConnection, Session},
};
pub use crate::store::backup::Backup;
use crate::{
    engine::with_heartbeat,
    model::{Context, Error, ErrorKind, NodeName, Result, Secret, take_last_lines},
    resource::{BACKUP_SCRIPT, record},
    role::PEERS_PATH,
    ssh::Input,
    state::Machine,
    store::{self, backup::Encryption},
};

const PASSPHRASE_VARIABLE: &str = "KPROV_BACKUP_PASSPHRASE";

/// Writes a backup to `path`, encrypted to `recipients`. Without recipients it uses a passphrase, unless
/// `plaintext` is set.
pub async fn create_backup(
    session: &Session,
    path: &Path,
    recipients: &[String],
    plaintext: bool,
) -> Result<Backup> {
    store::check_path_is_new(path)?;
    let encryption = match recipients {
        [] if plaintext => Encryption::Plaintext,
        [] => Encryption::Passphrase(read_passphrase(session, PassphrasePurpose::Encrypt)?),
        keys => Encryption::from_recipients(keys)?,
    };
    let ControlPlaneConnection { masters, facts, .. } = session.connect_control_plane().await?;
    let is_intact = |name: &NodeName| {
        let has_peers = |machine: &Machine| {
            machine.file_contents.get(PEERS_PATH).is_some_and(|peers| !peers.trim().is_empty())
        };
        facts.machine(name).is_some_and(|machine| machine.identity.is_some() && has_peers(machine))
    };
    let (name, master) = masters.iter().find(|(name, _)| is_intact(name)).ok_or_else(|| {
        let reason = format!("no reachable master has an intact {} and {PEERS_PATH}", record::CLUSTER_PATH);
        let damaged_record_error =
            Error::new(reason, "run `kprov deploy`, which repairs them").with_kind(ErrorKind::DamagedRecord);
        if masters.is_empty() { no_master_error() } else { damaged_record_error }
    })?;
    let (reader, writer) = std::io::pipe()?;
    let (mut writer, mut stderr, output_path) =
        (pipe::Sender::from_owned_fd(writer.into())?, Vec::new(), path.to_owned());
    let write_task =
        tokio::task::spawn_blocking(move || store::backup::write(reader, &output_path, encryption));
    let (shell, command) = (master.shell(), format!("{BACKUP_SCRIPT} print"));
    let transfer = shell.exec(&command, Input::None, &mut writer, &mut stderr);
    let exit_status = with_heartbeat(transfer, |seconds| {
        tracing::warn!("{name} is still making the backup after {seconds} s")
    })
    .await;
    drop(writer);
    match (exit_status, write_task.await.or_internal_error("the task that writes the backup did not finish")?)
    {
        (Ok(1..), Err(_)) => {
            let error = Error::new(
                format!("{name} could not make a backup"),
                "run `kprov status` to check etcd's health, then run `kprov backup` again",
            );
            Err(error.with_detail(take_last_lines(&String::from_utf8_lossy(&stderr))))
        }
        (Err(transport_error), Err(_)) if transport_error.is_transient => Err(transport_error),
        (_, write_result) => write_result,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PassphrasePurpose {
    Encrypt,
    Decrypt,
}

/// Reads the backup passphrase from the environment or a prompt. For encryption it prompts twice, because a
/// typo would make the backup unreadable.
pub(super) fn read_passphrase(session: &Session, purpose: PassphrasePurpose) -> Result<Secret> {
    let is_new = purpose == PassphrasePurpose::Encrypt;
    let prompt_for_secret =
        |prompt| session.operator.prompt_secret(prompt).filter(|passphrase| !passphrase.expose().is_empty());
    if let Some(passphrase) =
        std::env::var(PASSPHRASE_VARIABLE).ok().filter(|passphrase| !passphrase.is_empty())
    {
        return Ok(Secret::new(passphrase));
    }
    let alternatives =
        if is_new { ", pass a public key with `--recipient`, or pass `--plaintext`" } else { "" };
    let passphrase = prompt_for_secret("Backup passphrase: ").ok_or_else(|| {
        Error::new("the backup needs a passphrase", format!("set {PASSPHRASE_VARIABLE}{alternatives}"))
    })?;
    if is_new
        && prompt_for_secret("Confirm passphrase: ")
            .is_none_or(|confirmation| confirmation.expose() != passphrase.expose())
    {
        return Err(Error::new("the two passphrases differ", "run the command again"));
    }
    Ok(passphrase)
}
