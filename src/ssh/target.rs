//! A machine to connect to, as specified by the inventory or by a list of jump hosts.

use std::path::PathBuf;

use crate::{
    inventory::{Node, SecretRef},
    model::{Error, Result},
};

/// Connection parameters. Fields that are `None` come from OpenSSH's configuration.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    pub host: String,
    pub user: Option<String>,
    pub port: Option<u16>,
    pub jump: Option<String>,
    pub is_jump_host: bool,
    pub key: Option<PathBuf>,
    pub passphrase: Option<SecretRef>,
    pub password: Option<SecretRef>,
    pub known_hosts: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

impl Target {
    pub fn from_node(node: &Node) -> Self {
        let ssh = node.ssh.clone();
        Self {
            host: ssh.host.unwrap_or_else(|| node.address.to_string()),
            user: ssh.user,
            port: ssh.port,
            jump: ssh.jump,
            is_jump_host: false,
            key: ssh.key,
            passphrase: ssh.passphrase,
            password: ssh.password,
            known_hosts: ssh.known_hosts,
            config: ssh.config,
        }
    }

    /// Returns the last jump host of the comma-separated `chain`, with the earlier ones as its own jump
    /// hosts. The jump host inherits this target's key, but never its password.
    pub fn last_jump_host(&self, chain: &str) -> Result<Self> {
        let (earlier_hops, hop) =
            chain.rsplit_once(',').map_or((None, chain), |(earlier_hops, hop)| (Some(earlier_hops), hop));
        let (user, host, port) = parse_jump_host(hop.trim()).ok_or_else(|| {
            Error::new(
                format!("{hop:?} is not a jump host"),
                "write `ssh.jump` as [user@]host[:port], with commas between several",
            )
        })?;
        Ok(Self {
            host: host.into(),
            user: user.map(Into::into),
            port,
            jump: earlier_hops.map(Into::into),
            is_jump_host: true,
            password: None,
            ..self.clone()
        })
    }

    /// Rejects unsafe host and user names. They are passed as arguments to `ssh` and, through `%h` and `%r`,
    /// to shell commands in the user's SSH configuration.
    pub fn validate_names(&self) -> Result<()> {
        for (field, name, extra_characters) in
            [("host", Some(&self.host), ":%"), ("user", self.user.as_ref(), "\\")]
        {
            let Some(name) = name else { continue };
            let is_allowed =
                |c: char| c.is_alphanumeric() || "-._@+/=".contains(c) || extra_characters.contains(c);
            if name.is_empty() || name.starts_with('-') || !name.chars().all(is_allowed) {
                return Err(Error::new(
                    format!("{name:?} cannot be an SSH {field} name"),
                    "correct it under `ssh` in the inventory: no spaces, shell characters or leading `-`",
                ));
            }
        }
        Ok(())
    }
}

/// Parses `[ssh://][user@]host[:port]` into user, host and port.
fn parse_jump_host(hop: &str) -> Option<(Option<&str>, &str, Option<u16>)> {
    let hop = hop.strip_prefix("ssh://").map_or(hop, |address| address.trim_end_matches('/'));
    let (user, address) = hop.rsplit_once('@').map_or((None, hop), |(user, address)| (Some(user), address));
    let (host, port) = match address.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?,
        None => address.split_at(address.find(':').unwrap_or(address.len())),
    };
    let port = match port {
        "" => None,
        port => Some(port.strip_prefix(':')?.parse().ok()?),
    };
    (!host.is_empty()).then_some((user, host, port))
}

#[cfg(test)]
mod tests {
    use super::parse_jump_host;

    #[test]
    fn parses_jump_hosts_like_openssh() {
        assert_eq!(parse_jump_host("gate"), Some((None, "gate", None)));
        assert_eq!(
            parse_jump_host("a@example.com@gate:2222"),
            Some((Some("a@example.com"), "gate", Some(2222)))
        );
        assert_eq!(
            parse_jump_host("ssh://ops@[2001:db8::1]:22"),
            Some((Some("ops"), "2001:db8::1", Some(22)))
        );
        for invalid in ["", "ops@", "gate:ssh", "gate:70000", "[gate", "[gate]22"] {
            assert_eq!(parse_jump_host(invalid), None, "{invalid}");
        }
    }
}
