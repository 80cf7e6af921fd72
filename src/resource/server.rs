//! The two kinds of server whose availability kprov protects.

use serde::{Deserialize, Serialize};

use crate::model::Role;

/// A replicated server that the cluster cannot work without. `role.toml` names it by its safety check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Server {
    #[serde(rename = "etcd-quorum")]
    Etcd,
    #[serde(rename = "other-api-server")]
    Api,
}

impl Server {
    pub const ALL: [Self; 2] = [Self::Etcd, Self::Api];

    /// The name of the server's artifact.
    pub fn component(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Api => "kube-apiserver",
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Etcd => "etcd.service",
            Self::Api => "kube-apiserver.service",
        }
    }

    pub fn role(self) -> Role {
        match self {
            Self::Etcd => Role::Etcd,
            Self::Api => Role::Master,
        }
    }
}
