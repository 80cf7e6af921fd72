//! A node's DNS resolver files, and the resolver configuration of its pods.

use std::net::{IpAddr, Ipv4Addr};

use serde::Serialize;

use crate::inventory::{Node, NodePath};

pub const HOST_FILE: &str = "/etc/resolv.conf";
/// The servers behind systemd-resolved's stub.
pub const RESOLVED_FILE: &str = "/run/systemd/resolve/resolv.conf";
pub const GENERATED_FILE: &str = "/etc/kprov/resolv.conf";

#[derive(Clone, Debug, Default)]
pub struct ResolverFile {
    pub servers: Vec<IpAddr>,
    /// The words of each `search`, `domain` and `options` line.
    pub settings: Vec<Vec<String>>,
}

impl ResolverFile {
    /// Parses one `resolv.conf` line. Like libc, ignores unparsable input, such as a link-local server with a zone.
    pub fn add_line(&mut self, line: &str) {
        let is_valid_token =
            |word: &&str| word.chars().all(|c| c.is_ascii_alphanumeric() || "._:-".contains(c));
        match line.split_whitespace().take_while(is_valid_token).collect::<Vec<_>>()[..] {
            ["nameserver", address, ..] => self.servers.extend(address.parse::<IpAddr>()),
            ["nameserver"] => {}
            ref words => self.settings.push(words.iter().map(ToString::to_string).collect()),
        }
    }
}

/// How one node's pods, CoreDNS among them, reach the name servers outside the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PodResolver {
    /// The kubelet's `resolvConf`.
    pub file: String,
    /// With `settings`, the contents of [`GENERATED_FILE`]. Empty if `file` is another path.
    pub servers: Vec<IpAddr>,
    pub settings: Vec<Vec<String>>,
    /// The node's own DNS cache, to which the built-in network redirects the pods' queries.
    pub local_cache: Option<Ipv4Addr>,
}

impl PodResolver {
    pub fn from_file(path: &str) -> Self {
        Self { file: path.into(), ..Self::default() }
    }
}

/// The kubelet's `--resolv-conf` flag or `resolvConf` key, if the inventory sets either for `node`.
pub fn find_configured_file(node: &Node) -> Option<String> {
    let kubelet = node.settings("kubelet")?;
    let flag = kubelet.args.get("resolv-conf").map(|flag| flag.values().concat());
    flag.or_else(|| Some(kubelet.config.get("resolvConf")?.as_str()?.into()))
}

/// The resolver files that a probe of `node` reads.
pub fn list_resolver_files(node: &Node) -> Vec<String> {
    let configured = find_configured_file(node).filter(|path| path.parse::<NodePath>().is_ok());
    let mut files = vec![HOST_FILE.to_owned(), RESOLVED_FILE.to_owned()];
    files.extend(configured.filter(|path| path != HOST_FILE && path != RESOLVED_FILE));
    files
}
