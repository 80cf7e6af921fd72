//! The factory for [`Host`]s that connect over SSH.

use std::{collections::BTreeMap, sync::Arc};

use super::{Host, SecretPrompter, lazy_connection::ConnectorState, ssh_host::SshHost};
use crate::{
    inventory::{Node, SecretRef},
    model::Secret,
};

/// Creates [`Host`]s that share jump host connections, decrypted keys and the answers to prompts.
pub struct Connector(Arc<ConnectorState>);

impl Connector {
    /// `secrets` holds the value of each reference in the nodes' SSH settings.
    pub fn new(secrets: BTreeMap<SecretRef, Secret>, prompter: Arc<dyn SecretPrompter>) -> Self {
        Self(Arc::new(ConnectorState::new(secrets, prompter)))
    }

    /// Creates a [`Host`] for `node`. The host makes one connection attempt on first use, and another on the
    /// next use after an error or a disconnect.
    pub fn create_host(&self, node: &Node) -> Arc<dyn Host> {
        Arc::new(SshHost::new(node, &self.0))
    }
}
