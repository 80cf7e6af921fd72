//! The value types of the `[dns]` and `[ingress]` tables.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::impl_string_serde;

/// The address and port of a name server that pods can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NameServer(pub SocketAddr);

impl FromStr for NameServer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let server =
            text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| SocketAddr::new(address, 53)));
        let server = server.map_err(|_| {
            format!(
                "{text:?} is not a name server's address; write it like \"192.0.2.53\" or \"192.0.2.53:5353\""
            )
        })?;
        if server.ip().is_loopback() || server.ip().is_unspecified() || server.port() == 0 {
            return Err(format!(
                "pods cannot reach {text}; give an address of the server on the nodes' network"
            ));
        }
        Ok(Self(server))
    }
}

/// A subnet, or a single address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange(IpNet);

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        range
            .map(Self)
            .map_err(|_| format!("{text:?} is not an address or a subnet; write it like \"192.0.2.0/24\""))
    }
}

impl fmt::Display for NameServer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl_string_serde!(NameServer);
impl_string_serde!(AddressRange);

/// A Kubernetes resource quantity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "this is not a quantity; write it like \"256Mi\", \"100m\" or 2")]
pub enum Quantity {
    Number(f64),
    Text(String),
}

impl Quantity {
    /// Whether this is a non-negative number with an optional unit.
    pub(super) fn is_valid(&self) -> bool {
        crate::model::parse_quantity(&self.to_string()).is_some()
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.trim().fmt(f),
        }
    }
}
