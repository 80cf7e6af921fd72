//! Backup archives: fully verified on every read and write, and encrypted with age unless plaintext is
//! requested.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use age::secrecy::SecretString;
use flate2::read::MultiGzDecoder;
use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::{
    keyring::ClusterRecord,
    model::{Context, Error, ErrorKind, Result, Secret, Version},
    pki::RevocationList,
    resource::record::{self, ClusterIdentity},
};

/// The maximum size read from each text entry of an archive.
const MAX_TEXT_BYTES: u64 = 8 << 20;

/// How a backup file is encrypted.
pub enum Encryption {
    Plaintext,
    Passphrase(Secret),
    Recipients(Vec<Box<dyn age::Recipient + Send>>),
}

/// The verified contents of a backup, except the etcd snapshot.
pub struct Backup {
    pub created: Timestamp,
    pub kubernetes: Version,
    /// The cluster record, including all private keys.
    pub record: Secret,
    pub identity: ClusterIdentity,
    /// The peers file, which lists each node's name, addresses and pod subnet.
    pub peers: String,
    /// `None` if the archive has no intact list.
    pub revocations: Option<RevocationList>,
    /// The contents of the masters' file of kubeconfig records.
    pub kubeconfig_records: String,
}

/// The contents of the archive's `backup.json`.
#[derive(Deserialize)]
struct Manifest {
    created: Timestamp,
    kubernetes: Version,
}

impl Encryption {
    /// Parses `keys`, each an age or SSH public key.
    #[expect(deprecated, reason = "most people's age and SSH keys are not post-quantum yet")]
    pub fn from_recipients(keys: &[String]) -> Result<Self> {
        fn parse<T: std::str::FromStr + age::Recipient + Send + 'static>(
            key: &str,
        ) -> Option<Box<dyn age::Recipient + Send>> {
            Some(Box::new(key.trim().parse::<T>().ok()?))
        }
        let parsers =
            [parse::<age::pq::Recipient>, parse::<age::x25519::Recipient>, parse::<age::ssh::Recipient>];
        // The error omits the value, which may be a private key passed by mistake.
        let invalid_key_error = || {
            Error::new(
                "a recipient is not a public key",
                "give an age key (age1…) or an SSH one (ssh-ed25519 … or ssh-rsa …)",
            )
        };
        keys.iter()
            .map(|key| parsers.iter().find_map(|parse| parse(key)).ok_or_else(invalid_key_error))
            .collect::<Result<_>>()
            .map(Self::Recipients)
    }
}

/// Verifies and encrypts the archive from `source`. The file appears at `path` only if the archive is
/// complete and valid, and never replaces an existing file.
pub fn write(source: impl Read, path: &Path, encryption: Encryption) -> Result<Backup> {
    let path = std::path::absolute(path)?;
    let file = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    let encryptor = match encryption {
        Encryption::Plaintext => None,
        Encryption::Passphrase(passphrase) => {
            Some(age::Encryptor::with_user_passphrase(SecretString::from(passphrase.expose())))
        }
        Encryption::Recipients(keys) => {
            Some(age::Encryptor::with_recipients(keys.iter().map(|key| &**key as _)).or_error(
                "cannot encrypt to the given recipients",
                "check the keys passed to `--recipient`",
            )?)
        }
    };
    let backup = match encryptor {
        None => unpack_archive(Tee(source, file.as_file()), io::sink())?,
        Some(encryptor) => {
            let mut encrypted_writer = encryptor.wrap_output(file.as_file())?;
            let backup = unpack_archive(Tee(source, &mut encrypted_writer), io::sink())?;
            encrypted_writer.finish()?;
            backup
        }
    };
    file.as_file().sync_all()?;
    file.persist_noclobber(&path).or_error(
        format!("cannot write {}", path.display()),
        "pass a path that does not exist yet to `--output`",
    )?;
    Ok(backup)
}

/// Decrypts and verifies the backup at `path`. Also returns the etcd snapshot in a private temporary file.
/// Calls `read_passphrase` only for a passphrase-encrypted backup.
pub fn open(
    path: &Path,
    identities: &[PathBuf],
    read_passphrase: impl FnOnce() -> Result<Secret>,
) -> Result<(Backup, NamedTempFile)> {
    let mut file = BufReader::new(fs_err::File::open(path)?);
    super::create_private_dir(&super::get_state_dir()?)?;
    let snapshot = NamedTempFile::new_in(super::get_state_dir()?)?;
    if !file.fill_buf()?.starts_with(b"age-encryption.org/") {
        return Ok((unpack_archive(file, snapshot.as_file())?, snapshot));
    }
    let decryptor =
        age::Decryptor::new_buffered(file).map_err(|error| invalid_backup_error().with_cause(&error))?;
    let keys: Vec<Box<dyn age::Identity>> = if decryptor.is_scrypt() {
        vec![Box::new(age::scrypt::Identity::new(SecretString::from(read_passphrase()?.expose())))]
    } else {
        let keys_by_file = identities.iter().map(|path| read_identities(path)).collect::<Result<Vec<_>>>()?;
        keys_by_file.into_iter().flatten().collect()
    };
    let decrypted = decryptor.decrypt(keys.iter().map(|key| &**key));
    let decrypted = decrypted.or_error(
        "cannot decrypt the backup",
        "check the passphrase, or give a recipient's private key with --identity",
    )?;
    Ok((unpack_archive(decrypted, snapshot.as_file())?, snapshot))
}

fn read_identities(path: &Path) -> Result<Vec<Box<dyn age::Identity>>> {
    let text = super::inventory::read_text(path)?;
    let unusable_key_error = || {
        Error::new(
            format!("{} is not a private key that kprov can use", path.display()),
            "give an age key, or an SSH key without a passphrase",
        )
    };
    match age::ssh::Identity::from_buffer(text.as_bytes(), None) {
        Ok(key @ age::ssh::Identity::Unencrypted(_)) => Ok(vec![Box::new(key)]),
        _ => {
            let keys = age::IdentityFile::from_buffer(text.as_bytes())
                .ok()
                .and_then(|file| file.into_identities().ok())
                .ok_or_else(unusable_key_error)?;
            Ok(keys.into_iter().map(|key| key as _).collect())
        }
    }
}

fn invalid_backup_error() -> Error {
    Error::new(
        "the file is truncated, damaged, or not a kprov backup",
        "run the command again with another copy of the backup, or with another backup",
    )
    .with_kind(ErrorKind::InvalidBackup)
}

/// Reads and verifies the archive from `source`, and writes its etcd snapshot to `snapshot`.
fn unpack_archive(source: impl Read, snapshot: impl Write) -> Result<Backup> {
    let mut texts = BTreeMap::new();
    let is_snapshot_valid =
        read_entries(source, snapshot, &mut texts).map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => error.into(),
            _ => invalid_backup_error().with_cause(&error),
        })?;
    let mut take_text = |name: &str| {
        texts
            .remove(name)
            .ok_or_else(|| invalid_backup_error().with_detail(format!("the archive has no `{name}`")))
    };
    let to_backup_error = |error: Error| match error.kind {
        ErrorKind::NewerFormat => error,
        _ => invalid_backup_error().with_detail(error.reason),
    };
    let Manifest { created, kubernetes } =
        record::decode("the archive's backup.json", &take_text("backup.json")?).map_err(to_backup_error)?;
    let record = Secret::new(take_text("cluster.json")?);
    let identity =
        ClusterRecord::decode("the archive's cluster.json", &record).map_err(to_backup_error)?.identity;
    let peers = take_text("peers")?;
    let revocations =
        record::decode_if_intact("the archive's revocations.json", texts.get("revocations.json"))?;
    let kubeconfig_records = texts.remove("kubeconfigs.jsonl").unwrap_or_default();
    let backup = Backup { created, kubernetes, record, identity, peers, revocations, kubeconfig_records };
    if !is_snapshot_valid {
        return Err(invalid_backup_error().with_detail("etcd's snapshot does not match its digest"));
    }
    Ok(backup)
}

/// Copies the etcd snapshot to `snapshot` and the text entries to `texts`. Returns whether the snapshot
/// exists and matches the SHA-256 digest that etcd appends to it.
fn read_entries(
    source: impl Read,
    mut snapshot: impl Write,
    texts: &mut BTreeMap<String, String>,
) -> io::Result<bool> {
    let mut archive = tar::Archive::new(MultiGzDecoder::new(source));
    let mut is_snapshot_valid = false;
    for entry in archive.entries()? {
        let mut entry = entry?;
        match entry.path()?.to_string_lossy().into_owned().as_str() {
            "etcd.db" => {
                let (length, mut hasher, mut digest) =
                    (entry.size().saturating_sub(32), HashWriter(Sha256::new()), [0; 32]);
                let mut tee_reader = Tee(&mut entry, &mut snapshot);
                io::copy(&mut tee_reader.by_ref().take(length), &mut hasher)?;
                tee_reader.read_exact(&mut digest)?;
                is_snapshot_valid = hasher.0.finalize()[..] == digest;
            }
            name @ ("backup.json" | "cluster.json" | "peers" | "revocations.json" | "kubeconfigs.jsonl") => {
                drop(texts.insert(name.into(), io::read_to_string(entry.take(MAX_TEXT_BYTES))?))
            }
            _ => {}
        }
    }
    // Read to the end of the stream, where gzip and age verify their checksums.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(|_| is_snapshot_valid)
}

/// A reader that also writes every byte it reads to `W`.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.write_all(&buffer[..length]).map(|()| length)
    }
}

/// A writer that hashes its input and discards it.
struct HashWriter(Sha256);

impl Write for HashWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
