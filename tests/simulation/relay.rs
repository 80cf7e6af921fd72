//! Uploads and relayed transfers between simulated machines.

use std::{collections::BTreeMap, io::Read, net::SocketAddrV4, time::Duration};

use futures::future::BoxFuture;
use kprov::{
    model::{Artifact, Error, ErrorKind, Result},
    remote::{FileSource, Operation, Relay, RelayTicket, UploadedFile},
    resource::get_staging_directory,
};

use crate::{
    faults::CallKind,
    node::SimulatedNode,
    world::{World, get_node_address, get_node_name, seconds},
};

/// How long a receiver waits for a relay that does not answer.
pub const CONNECT_TIMEOUT: Duration = seconds(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RelayFault {
    /// The node's firewall drops connections to its relay.
    InboundBlocked,
    /// The node's firewall drops its connections to other relays.
    OutboundBlocked,
    /// The node can neither start a relay nor receive from one.
    NoOpenssl,
    /// The node's relay exits in the middle of its first transfer.
    ExitsMidTransfer,
    WrongBytes,
}

/// One attempt to store an artifact on a node.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub artifact: String,
    pub receiver: String,
    /// `None` for an upload.
    pub source: Option<String>,
    pub is_compressed: bool,
    pub error_kind: Option<ErrorKind>,
    pub ended_at: Duration,
}

/// The paths of each unused grant, by token.
pub type Grants = BTreeMap<String, Vec<String>>;

pub struct SimulatedRelay(SimulatedNode);

impl SimulatedRelay {
    pub async fn start(node: &SimulatedNode, address: SocketAddrV4) -> Result<Box<dyn Relay>> {
        assert_eq!(*address.ip(), get_node_address(&node.name));
        // Created first, so that a lost reply or a cancellation stops the listener, as closing its session does.
        let relay = Self(node.clone());
        let listen = |world: &mut World| {
            world.require_openssl(&node.name)?;
            world.relays.insert(node.name.clone(), Grants::new());
            Ok(())
        };
        node.call(CallKind::Read, listen).await?;
        Ok(Box::new(relay))
    }
}

impl Relay for SimulatedRelay {
    fn grant<'a>(&'a self, ticket: &'a RelayTicket, paths: &'a [String]) -> BoxFuture<'a, Result<bool>> {
        let name = &self.0.name;
        Box::pin(self.0.call(CallKind::Read, move |world| {
            let grants = world.relays.get_mut(name).ok_or_else(|| Error::new("the relay has exited", ""))?;
            let has_files = paths.iter().all(|path| world.machines[name].files.contains_key(path));
            if has_files {
                grants.insert(ticket.token.expose().into(), paths.into());
            }
            world.run.max_open_grants = world.run.max_open_grants.max(grants.len());
            Ok(has_files)
        }))
    }
}

impl Drop for SimulatedRelay {
    fn drop(&mut self) {
        self.0.world.lock_without_advancing().relays.remove(&self.0.name);
    }
}

fn create_transfer_error(kind: ErrorKind) -> Error {
    Error::new(format!("the transfer failed with {kind:?}"), "deploy again").with_kind(kind)
}

impl World {
    fn has_relay_fault(&self, name: &str, fault: RelayFault) -> bool {
        self.faults.relay_faults.get(name) == Some(&fault)
    }

    fn require_openssl(&self, name: &str) -> Result<()> {
        if self.has_relay_fault(name, RelayFault::NoOpenssl) {
            return Err(create_transfer_error(ErrorKind::MissingCommand));
        }
        Ok(())
    }

    fn is_relay_blocked(&self, source: &str, receiver: &str) -> bool {
        self.has_relay_fault(source, RelayFault::InboundBlocked)
            || self.has_relay_fault(receiver, RelayFault::OutboundBlocked)
            || !self.machines[source].has_network()
    }

    /// Whether one of `operations` on `receiver` waits for [`CONNECT_TIMEOUT`].
    pub fn has_blocked_transfer(&self, receiver: &str, operations: &[Operation]) -> bool {
        operations.iter().any(|operation| {
            matches!(operation, Operation::ReceiveFiles { source: FileSource::Relay { address, .. }, .. }
                if self.is_relay_blocked(&get_node_name(*address.ip()), receiver))
        })
    }

    /// Stores `files` on `receiver` unless a fault prevents it, and records the attempt.
    pub fn receive_files(
        &mut self,
        receiver: &str,
        artifact: &Artifact,
        files: &[UploadedFile],
        file_source: &FileSource,
        input: &[u8],
    ) -> Result<()> {
        let directory = get_staging_directory(artifact);
        let paths: Vec<_> = files.iter().map(|file| format!("{directory}/{}", file.name)).collect();
        let check_length = |stream: &mut dyn Read| {
            let length = std::io::copy(stream, &mut std::io::sink()).ok();
            if length != Some(files.iter().map(|file| file.size).sum()) {
                return Err(create_transfer_error(ErrorKind::DigestMismatch));
            }
            Ok(())
        };
        let (source, result) = match file_source {
            FileSource::Stdin => (None, check_length(&mut &*input)),
            FileSource::GzipStdin => (None, check_length(&mut flate2::read::GzDecoder::new(input))),
            FileSource::Relay { address, ticket } => {
                let source = get_node_name(*address.ip());
                let result = self.read_relay(&source, receiver, ticket, &paths);
                (Some(source), result)
            }
        };
        self.run.transfers.push(Transfer {
            artifact: artifact.name.clone(),
            receiver: receiver.into(),
            source,
            is_compressed: matches!(file_source, FileSource::GzipStdin),
            error_kind: result.as_ref().err().map(|error| error.kind),
            ended_at: self.now,
        });
        result?;
        let version = artifact.version.unwrap().to_string();
        paths.iter().for_each(|path| self.get_or_create_machine(receiver).write_file(path, &version));
        Ok(())
    }

    fn read_relay(
        &mut self,
        source: &str,
        receiver: &str,
        ticket: &RelayTicket,
        paths: &[String],
    ) -> Result<()> {
        let granted_paths = self.relays.get_mut(source).map(|grants| grants.remove(ticket.token.expose()));
        self.require_openssl(receiver)?;
        let Some(granted_paths) = granted_paths.filter(|_| !self.is_relay_blocked(source, receiver)) else {
            return Err(create_transfer_error(ErrorKind::Unreachable));
        };
        if granted_paths.as_deref() != Some(paths) {
            self.report_violation(format!("{receiver} asked {source} for {paths:?} without a grant"));
        }
        match self.faults.relay_faults.get(source) {
            Some(RelayFault::ExitsMidTransfer) => _ = self.relays.remove(source),
            Some(RelayFault::WrongBytes) => {}
            _ => return Ok(()),
        }
        Err(create_transfer_error(ErrorKind::DigestMismatch))
    }
}
