//! The lab's SSH keys. Host keys are generated here, so they are known before any machine boots.

use std::{fmt::Write, path::Path, process::Command};

use russh::keys::ssh_key::{LineEnding, PrivateKey, private::Ed25519Keypair};

use super::{
    Lab,
    directory::{self, LabDirectory},
    forward::ssh_route_name,
    tool::Tool,
};
use crate::model::{Context, NodeName, Result};

pub(super) const SSH: Tool = Tool("ssh", "openssh-client");
pub(super) const CLIENT_KEY_FILE: &str = "id_ed25519";
pub(super) const KNOWN_HOSTS_FILE: &str = "known_hosts";
/// The OpenSSH configuration of a VM lab.
pub(super) const VM_SSH_CONFIG_FILE: &str = "ssh_config";

/// A private key and its public key, in OpenSSH's text format.
pub(super) struct KeyPair {
    pub private: String,
    pub public: String,
}

impl KeyPair {
    pub fn ensure_client_key(directory: &LabDirectory) -> Result<Self> {
        Self::load_or_create(&directory.join(CLIENT_KEY_FILE))
    }

    pub fn ensure_host_key(directory: &LabDirectory, node: &NodeName) -> Result<Self> {
        fs_err::create_dir_all(directory.machine_path(node))?;
        Self::load_or_create(&directory.machine_path(node).join("host_key"))
    }

    fn load_or_create(path: &Path) -> Result<Self> {
        if !path.exists() {
            let key = PrivateKey::from(Ed25519Keypair::from_seed(&random_bytes()?));
            directory::write_atomically(
                path,
                key.to_openssh(LineEnding::LF).or_internal_error("cannot write an SSH key")?.as_bytes(),
            )?;
        }
        let private = fs_err::read_to_string(path)?;
        let public =
            PrivateKey::from_openssh(&private).and_then(|key| key.public_key().to_openssh()).or_error(
                format!("{} is damaged", path.display()),
                "remove the lab with `kprov lab down`, then start it again",
            )?;
        Ok(Self { private, public })
    }
}

pub(super) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).or_internal_error("cannot get random bytes")?;
    Ok(bytes)
}

/// Generates any missing key, and writes a known_hosts file with each host key under its machine's port.
pub(super) fn write_keys(lab: &Lab) -> Result<()> {
    KeyPair::ensure_client_key(&lab.directory)?;
    // An emulated guest that is starting Kubernetes needs more than the default 10 s for a login.
    fs_err::write(lab.directory.join(VM_SSH_CONFIG_FILE), "ConnectTimeout 120\n")?;
    let mut lines = String::new();
    for node in lab.state.machines.keys() {
        let (port, key) = (
            lab.state.get_port(&ssh_route_name(node))?,
            KeyPair::ensure_host_key(&lab.directory, node)?.public,
        );
        writeln!(lines, "[127.0.0.1]:{port} {key}").or_internal_error("cannot format a known_hosts line")?;
    }
    directory::write_atomically(&lab.directory.join(KNOWN_HOSTS_FILE), lines)
}

/// Builds an `ssh` command for `node` that ignores the user's SSH configuration and agent.
pub(super) fn build_ssh_command(lab: &Lab, node: &NodeName, flags: &[&str]) -> Result<Command> {
    let mut ssh = SSH.command()?;
    // Use relative paths, because OpenSSH would split the directory's path at spaces and expand `%` in it.
    ssh.current_dir(lab.directory.path()).args(["-F", "/dev/null", "-i", CLIENT_KEY_FILE]);
    ssh.arg(format!("-oUserKnownHostsFile={KNOWN_HOSTS_FILE}"));
    ssh.args(["-oStrictHostKeyChecking=yes", "-oIdentityAgent=none", "-oBatchMode=yes", "-oLogLevel=error"]);
    ssh.args(flags)
        .arg(format!("-p{}", lab.state.get_port(&ssh_route_name(node))?))
        .args(["--", "root@127.0.0.1"]);
    Ok(ssh)
}
