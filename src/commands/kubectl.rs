//! `kubectl`, which runs on a master with the caller's standard streams.

use tokio::io::{AsyncRead, AsyncWrite};

use super::session::Session;
use crate::{
    model::{Error, ErrorKind, Result},
    remote::NodeApi,
    ssh::{Input, Script},
};

pub(super) fn no_master_error() -> Error {
    Error::new("no master can be reached", "run `kprov check` to see why").with_kind(ErrorKind::Unreachable)
}

/// The standard streams of a remote command.
pub struct Streams<'a> {
    pub stdin: Box<dyn AsyncRead + Send + Unpin>,
    pub stdout: &'a mut (dyn AsyncWrite + Send + Unpin),
    pub stderr: &'a mut (dyn AsyncWrite + Send + Unpin),
}

impl Streams<'_> {
    /// Runs `script` on `node`, and returns its exit status.
    pub(super) async fn attach(self, node: &dyn NodeApi, script: &Script) -> Result<u32> {
        node.shell().exec(script.text(), Input::Stream(self.stdin), self.stdout, self.stderr).await
    }
}

/// Runs kubectl on a master, preferring one with a ready API server, and returns its exit status.
pub async fn run_kubectl(session: &Session, arguments: &[String], streams: Streams<'_>) -> Result<u32> {
    let masters = session.connect_control_plane().await?.masters;
    let (_, master) = masters.first().ok_or_else(no_master_error)?;
    let mut script = Script::default();
    script.append_command(
        "KUBECONFIG=/etc/kubernetes/admin.conf KUBECACHEDIR=/run/kprov/kubectl exec kubectl",
        arguments,
    );
    streams.attach(&**master, &script).await
}
