//! Verifies host keys against OpenSSH's known_hosts files.

use std::{
    fs::DirBuilder,
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use aws_lc_rs::hmac;
use russh::keys::{
    Algorithm, Certificate, HashAlg, PublicKey,
    ssh_key::{
        certificate::CertType,
        known_hosts::{Entry, HostPatterns, Marker},
        public::KeyData,
    },
};

use super::settings::Settings;
use crate::model::{Context, Error, ErrorKind, Result};

/// The known_hosts entries for one host. Every method may block.
pub(super) struct KnownHosts {
    settings: Arc<Settings>,
    /// The name that a certificate must list.
    principal: String,
    /// The name that keys are recorded under: `[host]:port` if the port is not 22.
    name: String,
    entries: Vec<HostEntry>,
}

struct HostEntry {
    entry: Entry,
    file: PathBuf,
    line_number: usize,
    /// Whether the entry matches the host name only without its port. Such an entry can accept a key on any
    /// port, but never causes a mismatch.
    for_other_port: bool,
}

impl HostEntry {
    fn matches_key(&self, marker: Option<Marker>, key: &KeyData) -> bool {
        self.entry.marker() == marker.as_ref() && self.entry.public_key().key_data() == key
    }

    fn location(&self) -> String {
        format!("{} line {}", self.file.display(), self.line_number)
    }
}

impl KnownHosts {
    pub fn load(settings: Arc<Settings>) -> Result<Self> {
        let alias = settings.get("hostkeyalias");
        let principal = alias.unwrap_or(&settings.host).to_lowercase();
        let name = match (alias, settings.port) {
            (Some(_), _) | (_, 22) => principal.clone(),
            (None, port) => format!("[{principal}]:{port}"),
        };
        let mut entries = Vec::new();
        let (user_files, system_files) = settings.known_hosts_files();
        for file in user_files.into_iter().chain(system_files) {
            for (line_number, text) in (1..).zip(String::from_utf8_lossy(&read_if_present(&file)?).lines()) {
                let Some(hosts) = parse_host_patterns(text) else { continue };
                let for_other_port = !matches_host(&hosts, &name);
                if (!for_other_port || matches_host(&hosts, &principal))
                    && let Ok(entry) = text.parse()
                {
                    entries.push(HostEntry { entry, file: file.clone(), line_number, for_other_port });
                }
            }
        }
        Ok(Self { settings, principal, name, entries })
    }

    pub fn has_ca(&self) -> bool {
        self.entries.iter().any(|host_entry| host_entry.entry.marker() == Some(&Marker::CertAuthority))
    }

    /// Returns the sort key of a host key algorithm. Algorithms with a known key sort first, so that the
    /// server presents a key that can be verified.
    pub fn rank_algorithm(&self, algorithm: &Algorithm) -> u8 {
        let has_algorithm = |host_entry: &&HostEntry| {
            let recorded = host_entry.entry.public_key().algorithm();
            recorded == *algorithm || (recorded.is_rsa() && algorithm.clone().is_rsa())
        };
        self.plain_keys()
            .filter(has_algorithm)
            .map(|host_entry| host_entry.for_other_port.into())
            .min()
            .unwrap_or(2)
    }

    /// Accepts `key` if it is known or has a valid certificate. Records it if the host has no known key.
    pub fn verify(&self, key: &PublicKey, certificate: Option<&Certificate>) -> Result<()> {
        self.check_not_revoked(key, certificate)?;
        let on_this_port = || self.plain_keys().filter(|host_entry| !host_entry.for_other_port);
        let accept_other_ports = on_this_port().next().is_none();
        let mut candidates =
            self.plain_keys().filter(|host_entry| accept_other_ports || !host_entry.for_other_port);
        if candidates.any(|host_entry| host_entry.matches_key(None, key.key_data())) {
            return Ok(());
        }
        if let Some(certificate) = certificate
            && let Some(ca_entry) = self.find_entry(Marker::CertAuthority, certificate.signature_key())
        {
            return self.check_certificate(certificate, ca_entry);
        }
        match on_this_port()
            .min_by_key(|host_entry| host_entry.entry.public_key().algorithm() != key.algorithm())
        {
            Some(old_entry) => Err(self.key_changed_error(old_entry, key)),
            None => self.record_key(key),
        }
    }

    fn plain_keys(&self) -> impl Iterator<Item = &HostEntry> {
        self.entries.iter().filter(|host_entry| host_entry.entry.marker().is_none())
    }

    fn find_entry(&self, marker: Marker, key: &KeyData) -> Option<&HostEntry> {
        self.entries.iter().find(|host_entry| host_entry.matches_key(Some(marker), key))
    }

    fn check_not_revoked(&self, key: &PublicKey, certificate: Option<&Certificate>) -> Result<()> {
        let keys: Vec<_> =
            [key.key_data()].into_iter().chain(certificate.map(Certificate::signature_key)).collect();
        let mut location =
            keys.iter().find_map(|key| self.find_entry(Marker::Revoked, key)).map(HostEntry::location);
        for file in self.settings.get_paths("revokedhostkeys") {
            let list = fs_err::read(&file)?;
            let revoked = if list.starts_with(b"SSHKRL") {
                let encoded_key = certificate.map_or_else(|| key.to_openssh(), Certificate::to_openssh);
                !is_absent_from_krl(&file, &encoded_key.or_internal_error("cannot encode a host key")?)?
            } else {
                let list = String::from_utf8_lossy(&list);
                let mut listed = list.lines().filter_map(|line| PublicKey::from_openssh(line.trim()).ok());
                listed.any(|listed| keys.contains(&listed.key_data()))
            };
            location = location.or(revoked.then(|| file.display().to_string()));
        }
        let Some(location) = location else { return Ok(()) };
        Err(Error::new(
            format!("the host key of {} is revoked", self.settings.label()),
            "give the machine a new host key; if it already has one, someone may be impersonating it",
        )
        .with_kind(ErrorKind::HostKeyRejected)
        .with_detail(format!("the server presented {}, which {location} revokes", describe_key(key))))
    }

    fn check_certificate(&self, certificate: &Certificate, ca_entry: &HostEntry) -> Result<()> {
        let principals = certificate.valid_principals();
        let signer = ca_entry.entry.public_key().fingerprint(HashAlg::Sha256);
        let detail = if certificate.cert_type() != CertType::Host {
            "it is a user certificate".into()
        } else if !certificate.critical_options().is_empty() {
            "it has critical options".into()
        } else if !principals.is_empty()
            && !principals.iter().any(|name| matches_wildcard(name, &self.principal))
        {
            format!("it is for {}, not {}", principals.join(", "), self.principal)
        } else if certificate.validate([&signer]).is_err() {
            "it has expired, is not valid yet or has a bad signature".into()
        } else {
            return Ok(());
        };
        Err(Error::new(
            format!("the host certificate of {} is not valid", self.settings.label()),
            format!("sign the host key again with the CA in {}", ca_entry.location()),
        )
        .with_kind(ErrorKind::HostKeyRejected)
        .with_detail(detail))
    }

    fn key_changed_error(&self, old_entry: &HostEntry, key: &PublicKey) -> Error {
        let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
        Error::new(
            format!("the host key of {} has changed", self.settings.label()),
            format!(
                "if the machine was reinstalled, run `ssh-keygen -R {} -f {}`; \
                 if not, someone may be intercepting the connection",
                quote(&self.name),
                quote(&old_entry.file.to_string_lossy()),
            ),
        )
        .with_kind(ErrorKind::HostKeyRejected)
        .with_detail(format!(
            "the server presented {}, but {} has {}",
            describe_key(key),
            old_entry.location(),
            describe_key(old_entry.entry.public_key())
        ))
    }

    /// Appends a new host key to known_hosts, or fails if `StrictHostKeyChecking` is on.
    fn record_key(&self, key: &PublicKey) -> Result<()> {
        let label = self.settings.label();
        if self.settings.is_enabled("stricthostkeychecking") {
            return Err(Error::new(
                format!("the host key of {label} is not known, and StrictHostKeyChecking is on"),
                format!("check the key and add it to known_hosts as {}", self.name),
            )
            .with_kind(ErrorKind::HostKeyRejected)
            .with_detail(format!("the server presented {}", describe_key(key))));
        }
        let Some(file) = self.settings.known_hosts_files().0.into_iter().next() else { return Ok(()) };
        let hosts = if self.settings.is_enabled("hashknownhosts") {
            hash_with_random_salt(&self.name)?
        } else {
            self.name.clone()
        };
        let line = format!("{hosts} {}\n", key.to_openssh().or_internal_error("cannot encode a host key")?);
        append_line(&file, &line).or_error(
            format!("cannot record the host key of {label}"),
            "make that file writable, or set `ssh.known_hosts` to another file",
        )?;
        tracing::info!("recorded {} for {label} in {}", describe_key(key), file.display());
        Ok(())
    }
}

fn describe_key(key: &PublicKey) -> String {
    format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256))
}

fn read_if_present(file: &Path) -> io::Result<Vec<u8>> {
    match fs_err::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        contents => contents,
    }
}

/// Appends `line` in a single write, so that concurrent appends do not interleave.
fn append_line(file: &Path, line: &str) -> io::Result<()> {
    if let Some(directory) = file.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    }
    let separator = if read_if_present(file)?.last().is_some_and(|last| *last != b'\n') { "\n" } else { "" };
    fs_err::OpenOptions::new()
        .create(true)
        .append(true)
        .open(file)?
        .write_all([separator, line].concat().as_bytes())
}

/// Returns whether `key` is absent from a binary key revocation list (KRL), which only `ssh-keygen` reads.
fn is_absent_from_krl(list: &Path, key: &str) -> Result<bool> {
    let mut file = tempfile::NamedTempFile::new()?;
    writeln!(file, "{key}")?;
    let query = Command::new("ssh-keygen").arg("-Qf").arg(list).arg(file.path()).output();
    Ok(query
        .or_error("cannot run ssh-keygen to read RevokedHostKeys", "install OpenSSH's client")?
        .status
        .success())
}

/// Parses only the host patterns of `line`, because most lines are for other hosts and keys are slow to
/// parse.
fn parse_host_patterns(line: &str) -> Option<HostPatterns> {
    let hosts = line.split_whitespace().find(|field| !field.starts_with('@'))?;
    hosts.parse().ok().filter(|_| !hosts.starts_with('#'))
}

fn matches_host(hosts: &HostPatterns, name: &str) -> bool {
    match hosts {
        HostPatterns::HashedName { salt, hash } => hash_name(salt, name) == *hash,
        HostPatterns::Patterns(patterns) => {
            patterns.iter().any(|pattern| matches_wildcard(pattern, name))
                && !patterns
                    .iter()
                    .filter_map(|pattern| pattern.strip_prefix('!'))
                    .any(|negated| matches_wildcard(negated, name))
        }
    }
}

fn hash_name(salt: &[u8], name: &str) -> [u8; 20] {
    let mut hash = [0; 20];
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, salt);
    hash.copy_from_slice(hmac::sign(&key, name.as_bytes()).as_ref());
    hash
}

fn hash_with_random_salt(name: &str) -> Result<String> {
    let mut salt = vec![0; 20];
    aws_lc_rs::rand::fill(&mut salt).or_internal_error("cannot get random bytes")?;
    Ok(HostPatterns::HashedName { hash: hash_name(&salt, name), salt }.to_string())
}

/// Matches `name` against `pattern`, ignoring ASCII case. Only `*` and `?` are special: brackets are part of
/// `[host]:port`, which rules out glob libraries.
fn matches_wildcard(pattern: &str, name: &str) -> bool {
    let name = name.as_bytes();
    // `matched[n]` is whether the pattern so far matches the first `n` bytes of `name`.
    let mut matched = vec![false; name.len() + 1];
    matched[0] = true;
    for symbol in pattern.bytes() {
        let Some(shortest) = matched.iter().position(|matches| *matches) else { return false };
        if symbol == b'*' {
            matched[shortest..].fill(true);
            continue;
        }
        for (index, byte) in name.iter().enumerate().rev() {
            matched[index + 1] = matched[index] && (symbol == b'?' || symbol.eq_ignore_ascii_case(byte));
        }
        matched[0] = false;
    }
    matched[name.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_openssh() {
        for (hosts, name, expected) in [
            ("*.Example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("w?", "w1", true),
            ("w?", "w10", false),
            ("192.0.2.1", "192.0.2.11", false),
            ("[192.0.2.*]:22??", "[192.0.2.1]:2222", true),
            ("*a*a", "banana", true),
            ("*,!w1", "w1", false),
            ("!w1,*", "w2", true),
            ("!w1", "w2", false),
        ] {
            assert_eq!(matches_host(&hosts.parse().unwrap(), name), expected, "{hosts} against {name}");
        }
    }
}
