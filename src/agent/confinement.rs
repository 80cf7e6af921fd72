//! Restricts an inventory that was uploaded over HTTP to the files in its cluster's directory.

use std::path::{Component, Path, PathBuf};

use crate::{
    inventory::{self, Document, FileAccess, Inventory, Problem, SecretRef, Severity},
    model::{Error, Result},
    store::{
        self,
        inventory::{list_files, read_bounded},
    },
};

/// Replaces the user's and the system's SSH configuration, which can run commands and offer this host's keys.
const SSH_CONFIG: &str = "IdentityAgent none\nIdentityFile none\nIdentitiesOnly yes\n\
    UserKnownHostsFile none\nGlobalKnownHostsFile none\n";

pub fn write_ssh_config(private_dir: &Path) -> Result<()> {
    store::write_private(&private_dir.join("ssh_config"), SSH_CONFIG)
}

/// The path restrictions for one cluster.
pub struct Confinement<'a> {
    /// The cluster's directory.
    pub cluster_dir: &'a Path,
    /// The agent's private directory, which holds the restricted `ssh_config`.
    pub private_dir: &'a Path,
}

impl Confinement<'_> {
    /// Parses the inventory `text` without reading outside the cluster's directory, and makes every node use
    /// the restricted SSH configuration.
    pub fn parse_inventory(&self, text: &str) -> Result<Inventory, Vec<Problem>> {
        let read = |path: &Path| self.check_path(path).and_then(|()| read_bounded(path));
        let list = |path: &Path| match self.check_path(path) {
            Ok(()) => list_files(path).map(|files| self.check_listed_files(files)),
            Err(error) => Some(Err(error)),
        };
        // `~` is not expanded, so a path that starts with it is rejected.
        let parse_context =
            FileAccess { base_directory: self.cluster_dir, home: Path::new("~"), read: &read, list: &list };
        let mut inventory = inventory::parse(text, &parse_context)?;
        self.check_inventory(&inventory.document).map_err(|error| vec![to_inventory_problem(error)])?;
        for node in inventory.cluster.nodes.values_mut() {
            node.ssh.config = Some(self.private_dir.join("ssh_config"));
            node.ssh.known_hosts.get_or_insert_with(|| self.cluster_dir.join("known_hosts"));
        }
        Ok(inventory)
    }

    /// Checks the secrets in `document`, and the paths that SSH and downloads open after parsing. Symlinks
    /// can change, so call this before each session.
    pub fn check_inventory(&self, document: &Document) -> Result<()> {
        let group_ssh_settings = document.groups.values().map(|group| &group.ssh);
        let ssh_settings =
            group_ssh_settings.chain(document.nodes.iter().map(|node| &node.ssh)).chain([&document.ssh]);
        let mut paths = std::collections::BTreeSet::from([self.cluster_dir.join("known_hosts")]);
        let mut secrets: Vec<_> = document.registries.values().map(|registry| &registry.password).collect();
        for ssh in ssh_settings {
            if ssh.config.is_some() {
                return Err(Error::new(
                    "an inventory sent over HTTP cannot have `ssh.config`, which can run commands",
                    "remove `ssh.config`, and set `host`, `port`, `user`, `key` and `jump` in the inventory",
                ));
            }
            secrets.extend([&ssh.passphrase, &ssh.password, &ssh.sudo_password]);
            for (key, suffix) in ssh.key.iter().flat_map(|key| [(key, ".pub"), (key, "-cert.pub")]) {
                paths.insert(format!("{}{suffix}", key.display()).into());
            }
        }
        let addon_secrets = document.addons.iter().flat_map(|entry| entry.secret_values.0.values());
        if secrets
            .into_iter()
            .flatten()
            .chain(addon_secrets)
            .chain(
                document.pki.ca.iter().chain(&document.ingress.default_certificate).map(|files| &files.key),
            )
            .any(|secret| matches!(secret, SecretRef::Env(_)))
        {
            return Err(Error::new(
                "an inventory sent over HTTP cannot take a secret from the agent's environment",
                "put the secret in a file in the cluster's directory, and use `{ file = … }`",
            ));
        }
        document.clone().for_each_local_path(|path| paths.extend([path.clone()]));
        paths.iter().try_for_each(|path| self.check_path(path))?;
        let bundle_files = document.artifacts.bundle.as_deref().and_then(list_files);
        bundle_files.map_or(Ok(()), |files| self.check_listed_files(files).map(drop))
    }

    /// Fails unless `path` is inside the cluster's directory, both lexically and after resolving symlinks.
    /// The lexical check comes first, so that an error reveals nothing about other files on the host.
    pub fn check_path(&self, path: &Path) -> Result<()> {
        let is_lexically_inside =
            path.starts_with(self.cluster_dir) && !path.components().any(|part| part == Component::ParentDir);
        let resolves_inside = || {
            let mut ancestors = path.ancestors().take_while(|part| part.starts_with(self.cluster_dir));
            // A dangling symlink is rejected too, because writing through it would create its target.
            ancestors.find(|part| part.symlink_metadata().is_ok()).is_none_or(|existing| {
                let resolved = (existing.canonicalize(), self.cluster_dir.canonicalize());
                matches!(resolved, (Ok(target), Ok(root)) if target.starts_with(&root))
            })
        };
        if is_lexically_inside && resolves_inside() {
            return Ok(());
        }
        let relative_path = path.strip_prefix(self.cluster_dir).unwrap_or(path);
        Err(Error::new(
            format!("{} is outside the cluster's directory", relative_path.display()),
            "use a path inside the cluster's directory, without `..`, `~` or a symlink that leaves it; \
                 an inventory sent over HTTP can use no other",
        ))
    }

    fn check_listed_files(&self, files: Result<Vec<PathBuf>>) -> Result<Vec<PathBuf>> {
        // Replace the error's reason, which could name the target of a symlink.
        let files = files
            .map_err(|error| Error::new("cannot list a directory that the inventory refers to", error.fix))?;
        files.iter().try_for_each(|file| self.check_path(file)).map(|()| files)
    }
}

/// Converts `error` to a problem of the whole inventory, reported at line 1.
pub fn to_inventory_problem(error: Error) -> Problem {
    Problem {
        severity: Severity::Error,
        line: 1,
        column: 1,
        reason: error.to_string(),
        fix: error.fix,
        span: None,
    }
}
