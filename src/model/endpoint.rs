//! Host names and `host:port` pairs, validated for use in URLs, certificates and command lines.

use std::{fmt, net::IpAddr, str::FromStr};

/// A DNS name in lower case, or an IP address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostName {
    Ip(IpAddr),
    Dns(String),
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(ip) = text.trim_start_matches('[').trim_end_matches(']').parse() {
            return Ok(Self::Ip(ip));
        }
        let name = text.trim_end_matches('.').to_ascii_lowercase();
        if name.chars().all(|c| c.is_ascii_digit() || c == '.') {
            return Err(format!(
                "{text:?} is not an IP address; write four numbers from 0 to 255 without leading zeros"
            ));
        }
        if !super::names::is_dns_name(&name) {
            return Err(format!("{text:?} is not a host name; use only letters, digits, `-` and `.`"));
        }
        Ok(Self::Dns(name))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Dns(name) => f.write_str(name),
        }
    }
}

super::impl_string_serde!(HostName);

/// A host and a TCP port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: HostName,
    pub port: u16,
}

impl Endpoint {
    pub const API_PORT: u16 = 6443;

    pub fn new(ip: impl Into<IpAddr>, port: u16) -> Self {
        Self { host: HostName::Ip(ip.into()), port }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    /// Parses `host`, `host:port` or an `https://` URL of either. The port defaults to [`Self::API_PORT`].
    fn from_str(text: &str) -> Result<Self, String> {
        let host_and_port = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
        if let Ok(host) = host_and_port.parse() {
            return Ok(Self { host, port: Self::API_PORT });
        }
        let (host, port) = host_and_port
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse().ok().filter(|port| *port != 0)?)))
            .ok_or_else(|| {
                format!("{text:?} is not a host and port; write it like \"lb.example.com:6443\"")
            })?;
        Ok(Self { host: host.parse()?, port })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.host {
            HostName::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

super::impl_string_serde!(Endpoint);
