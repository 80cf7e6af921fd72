//! The value types of inventory keys. Each parse error includes the expected format.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    str::FromStr,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use jiff::{SignedDuration, Span, SpanRelativeTo};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{HostName, Role, impl_string_serde};

/// The environment variable or file that holds a secret. The inventory cannot contain the secret itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase", try_from = "toml::Value")]
#[schemars(!try_from)]
pub enum SecretRef {
    Env(String),
    File(PathBuf),
}

impl SecretRef {
    /// The start of the error for an inline secret. An error with this prefix never shows its source line.
    pub(super) const INLINE_SECRET_ERROR: &str = "a secret cannot be written in the inventory";

    pub(super) fn file_mut(&mut self) -> Option<&mut PathBuf> {
        match self {
            Self::File(path) => Some(path),
            Self::Env(_) => None,
        }
    }
}

impl TryFrom<toml::Value> for SecretRef {
    type Error = String;

    // Parsed manually because serde's error message would include an inline password.
    fn try_from(value: toml::Value) -> Result<Self, String> {
        let single_entry =
            value.as_table().filter(|table| table.len() == 1).and_then(|table| table.iter().next());
        match single_entry.map(|(key, value)| (key.as_str(), value.as_str())) {
            Some(("env", Some(name))) => Ok(Self::Env(name.into())),
            Some(("file", Some(path))) => Ok(Self::File(path.into())),
            _ => Err(format!(
                "{}; write {{ env = \"NAME\" }} or {{ file = \"path\" }}",
                Self::INLINE_SECRET_ERROR
            )),
        }
    }
}

/// The value of a component's flag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a flag takes text, a number, true, false or a list of those")]
pub enum Flag {
    #[serde(rename = "Boolean")]
    Boolean(bool),
    #[serde(rename = "Integer")]
    Integer(i64),
    #[serde(rename = "Float")]
    Float(f64),
    Text(String),
    Repeated(Vec<Flag>),
}

impl Flag {
    /// One value for each occurrence of the flag on the command line.
    pub fn values(&self) -> Vec<String> {
        match self {
            Self::Boolean(value) => vec![value.to_string()],
            Self::Integer(value) => vec![value.to_string()],
            Self::Float(value) => vec![value.to_string()],
            Self::Text(value) => vec![value.clone()],
            Self::Repeated(flags) => flags.iter().flat_map(Self::values).collect(),
        }
    }
}

/// Implements `Display` for a newtype by delegating to its field, and applies `impl_string_serde!`.
macro_rules! impl_text_newtype {
    ($($type:ty),*) => {$(
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl_string_serde!($type);
    )*};
}

impl_text_newtype!(Address, NodePath);

/// A node's IPv4 address, which other nodes must be able to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub Ipv4Addr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(net) = text.parse::<Ipv4Net>() {
            return Err(format!("a node's address takes no prefix length; write \"{}\"", net.addr()));
        }
        match text.parse()? {
            HostName::Ip(IpAddr::V4(ip)) if is_reachable_unicast(ip) => Ok(Self(ip)),
            HostName::Ip(IpAddr::V4(ip)) => Err(format!(
                "other nodes cannot reach {ip}; give the address of the machine's network interface"
            )),
            HostName::Ip(_) => Err("a node's address must be IPv4; give the machine's IPv4 address".into()),
            HostName::Dns(name) => Err(format!(
                "{text:?} is a host name, and the cluster needs a static IP address; \
                 give the IP address here, and ssh = {{ host = \"{name}\" }} to log in by name"
            )),
        }
    }
}

pub(super) fn is_reachable_unicast(ip: Ipv4Addr) -> bool {
    !(ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast() || ip.is_link_local())
}

/// An IPv4 subnet or, for dual stack, a list of an IPv4 and an IPv6 subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "OneOrMore", into = "OneOrMore")]
pub struct Subnets(#[schemars(skip)] pub Ipv4Net, #[schemars(skip)] pub Option<Ipv6Net>);

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "this is not a subnet; write it like \"10.244.0.0/16\", or a list of two for dual stack"
)]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl From<Subnets> for OneOrMore {
    fn from(Subnets(v4, v6): Subnets) -> Self {
        v6.map_or(Self::One(v4.to_string()), |v6| Self::More(vec![v4.to_string(), v6.to_string()]))
    }
}

impl TryFrom<OneOrMore> for Subnets {
    type Error = String;

    fn try_from(raw: OneOrMore) -> Result<Self, String> {
        let parse_subnet = |text: &String| match text.trim().parse::<IpNet>() {
            Ok(net) if net == net.trunc() => Ok(net),
            Ok(net) => Err(format!("{net} is not the start of a subnet; did you mean \"{}\"?", net.trunc())),
            Err(_) => Err(format!("{text:?} is not a subnet; write it like \"10.244.0.0/16\"")),
        };
        let texts = match raw {
            OneOrMore::One(text) => vec![text],
            OneOrMore::More(texts) => texts,
        };
        match texts.iter().map(parse_subnet).collect::<Result<Vec<_>, _>>()?[..] {
            [IpNet::V4(v4)] => Ok(Self(v4, None)),
            [IpNet::V4(v4), IpNet::V6(v6)] => Ok(Self(v4, Some(v6))),
            _ => Err(
                "IPv4 must be the first family; give an IPv4 subnet, or a list of an IPv4 and an IPv6 subnet"
                    .into(),
            ),
        }
    }
}

/// A built-in role, or the name of a custom role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RoleName {
    Builtin(Role),
    Custom(String),
}

impl FromStr for RoleName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid_name = (1..=40).contains(&text.len())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        match text.parse() {
            Ok(role) => Ok(Self::Builtin(role)),
            Err(_) if is_valid_name => Ok(Self::Custom(text.into())),
            Err(message) => Err(message),
        }
    }
}

impl fmt::Display for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Builtin(role) => role.fmt(f),
            Self::Custom(name) => name.fmt(f),
        }
    }
}

impl_string_serde!(RoleName);

/// An absolute path on a node, limited to characters that need no quoting in a unit, a record or a command.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodePath(String);

impl NodePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for NodePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = text.trim_end_matches('/');
        let is_valid_segment = |segment: &str| {
            !matches!(segment, "" | "." | "..")
                && segment.chars().all(|c| c.is_ascii_alphanumeric() || "._-+@:".contains(c))
        };
        if path.len() <= 1024
            && path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_valid_segment))
        {
            return Ok(Self(path.into()));
        }
        Err(format!(
            "{text:?} cannot be a path on a node; start it with `/`, leave out `..`, \
             and use only letters, digits and `._-+@:`"
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split_once('-')
            .and_then(|(first, last)| {
                Some(Self { first: first.trim().parse().ok()?, last: last.trim().parse().ok()? })
            })
            .filter(|range| 0 < range.first && range.first <= range.last)
            .ok_or_else(|| format!("{text:?} is not a range of ports; write it like \"30000-32767\""))
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

impl_string_serde!(PortRange);

/// A duration from 1 minute to 3650 days, such as `12h` or `365d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime(pub SignedDuration);

impl Lifetime {
    pub const fn days(days: i64) -> Self {
        Self(SignedDuration::from_hours(days * 24))
    }
}

impl FromStr for Lifetime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_duration(text, SignedDuration::from_mins(1)).map(Self).ok_or_else(|| {
            format!("{text:?} is not a duration from 1m to 3650d; write it like \"365d\" or \"12h\"")
        })
    }
}

impl fmt::Display for Lifetime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl_string_serde!(Lifetime);

/// A duration from 1 second to 3650 days, such as `20s` or `5m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub SignedDuration);

impl FromStr for Timeout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_duration(text, SignedDuration::from_secs(1)).map(Self).ok_or_else(|| {
            format!("{text:?} is not a duration from 1s to 3650d; write it like \"90s\" or \"10m\"")
        })
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl_string_serde!(Timeout);

/// Parses a duration from `minimum` to 3650 days.
fn parse_duration(text: &str, minimum: SignedDuration) -> Option<SignedDuration> {
    let duration = text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    (minimum..=Lifetime::days(3650).0).contains(&duration).then_some(duration)
}

/// A taint, written as for `kubectl taint`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: &'static str,
}

impl FromStr for Taint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (pair, effect) = text.rsplit_once(':').unwrap_or((text, ""));
        let effect = ["NoSchedule", "PreferNoSchedule", "NoExecute"]
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(effect.trim()))
            .ok_or_else(|| {
                format!(
                    "{text:?} has no known effect; end it with :NoSchedule, :PreferNoSchedule or :NoExecute"
                )
            })?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let (key, value) = (key.trim(), value.trim());
        check_label_key(key)?;
        check_label_value(value)?;
        Ok(Self { key: key.into(), value: value.into(), effect })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

impl_string_serde!(Taint);

const LABEL_RULE: &str = "use up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

fn is_label_name(name: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.len() <= 63
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c))
}

pub(super) fn check_label_key(key: &str) -> Result<(), String> {
    let (domain, name) = key.split_once('/').unwrap_or(("none", key));
    if is_label_name(name) && domain.parse() == Ok(HostName::Dns(domain.into())) {
        return Ok(());
    }
    Err(format!("Kubernetes does not accept the key {key:?}; after an optional `domain/`, {LABEL_RULE}"))
}

pub(super) fn check_label_value(value: &str) -> Result<(), String> {
    if value.is_empty() || is_label_name(value) {
        return Ok(());
    }
    Err(format!("Kubernetes does not accept the value {value:?}; {LABEL_RULE}"))
}

/// Accepts an HTTP or HTTPS URL that needs no quoting. The error omits `text`, which may contain a password.
pub(super) fn check_url(text: &str) -> Result<(), String> {
    let needs_no_quoting = text.chars().all(|c| c.is_ascii_graphic() && !"\"'\\`$".contains(c));
    match url::Url::parse(text) {
        Ok(url) if needs_no_quoting && matches!(url.scheme(), "http" | "https") => Ok(()),
        _ => Err("this is not a valid HTTP or HTTPS URL; start it with http:// or https://, and percent-encode spaces, quotes and `$`".into()),
    }
}
