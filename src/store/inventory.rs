//! Reads an inventory, and the files and secrets that it names.

use std::{
    collections::BTreeMap,
    io::Read,
    path::{Path, PathBuf},
};

use etcetera::BaseStrategy;

use crate::{
    inventory::{self, Cluster, FileAccess, Inventory, Problem, SecretRef},
    model::{Context, Error, Result, Secret},
};

pub const MAX_FILE_MIB: u64 = 8;

/// An inventory's source text, kept so that diagnostics can quote it.
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    directory: PathBuf,
    home: PathBuf,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(path, read_text(path)?)
    }

    /// Treats `text` as the contents of `path`. Relative paths in `text` resolve against the parent of
    /// `path`.
    pub fn new(path: &Path, text: String) -> Result<Self> {
        let directory = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        Ok(Self { path: path.into(), text, directory, home: super::get_xdg_directories()?.home_dir().into() })
    }

    pub fn parse(&self) -> Result<Inventory, Vec<Problem>> {
        inventory::parse(
            &self.text,
            &FileAccess {
                base_directory: &self.directory,
                home: &self.home,
                read: &read_bounded,
                list: &list_files,
            },
        )
    }
}

/// Lists the non-hidden files under `directory` recursively, following symlinks. Returns `None` if it is not
/// a directory.
pub fn list_files(directory: &Path) -> Option<Result<Vec<PathBuf>>> {
    const MAX_FILE_COUNT: usize = 10_000;
    let is_visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let entries = walkdir::WalkDir::new(directory).follow_links(true).into_iter().filter_entry(is_visible);
    let files = entries
        .filter(|entry| !entry.as_ref().is_ok_and(|entry| entry.file_type().is_dir()))
        .enumerate()
        .map(|(index, entry)| match entry {
            Ok(entry) if index < MAX_FILE_COUNT => Ok(entry.into_path()),
            Ok(_) => Err(Error::new(
                format!("{} holds more than {MAX_FILE_COUNT} files", directory.display()),
                "check the directory's path in the inventory",
            )),
            Err(error) => Err(Error::new(
                error.to_string(),
                format!("check the symlinks and permissions under {}", directory.display()),
            )),
        });
    directory.is_dir().then(|| files.collect())
}

/// Reads a file, and fails if it is larger than `MAX_FILE_MIB`.
pub fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs_err::File::open(path)?.take((MAX_FILE_MIB << 20) + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_MIB << 20 {
        return Err(Error::new(
            format!("{} is larger than {MAX_FILE_MIB} MiB", path.display()),
            "check that it is the right file",
        ));
    }
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String> {
    String::from_utf8(read_bounded(path)?)
        .or_error(format!("{} is not UTF-8 text", path.display()), "save it as UTF-8")
}

/// Reads every secret that the inventory references, so that a missing secret fails before the run starts.
/// Omits an add-on's secret that cannot be read, because only a command that plans that add-on needs it.
pub fn read_secrets(cluster: &Cluster) -> Result<BTreeMap<SecretRef, Secret>> {
    let ssh_secrets = cluster
        .nodes
        .values()
        .flat_map(|node| [&node.ssh.passphrase, &node.ssh.password, &node.ssh.sudo_password]);
    let mut secrets = BTreeMap::new();
    let passwords =
        ssh_secrets.chain(cluster.registries.values().map(|registry| &registry.password)).flatten();
    for reference in passwords.chain(cluster.ingress.default_certificate.as_ref().map(|files| &files.key)) {
        if !secrets.contains_key(reference) {
            secrets.insert(reference.clone(), read_secret(reference)?);
        }
    }
    let addon_secrets = cluster.addons.iter().flat_map(|entry| entry.secret_values.0.values());
    secrets.extend(
        addon_secrets.filter_map(|reference| Some((reference.clone(), read_secret(reference).ok()?))),
    );
    Ok(secrets)
}

pub fn read_secret(reference: &SecretRef) -> Result<Secret> {
    match reference {
        SecretRef::Env(name) => std::env::var(name).map(Secret::new).map_err(|_| {
            Error::new(
                format!("the inventory takes a secret from ${name}, which is not set"),
                format!("export {name}"),
            )
        }),
        SecretRef::File(path) => Ok(Secret::new(read_text(path)?.trim_end_matches(['\r', '\n']))),
    }
}
