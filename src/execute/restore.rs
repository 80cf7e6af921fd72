//! Replaces each etcd member's data with a snapshot. The old data directory is renamed, never deleted.

use super::executor::Executor;
use crate::{
    client::etcd::format_peer_url,
    engine::TaskLog,
    inventory::Node,
    model::{Error, Result, Role},
    plan::RestoreStep,
    remote::Operation,
    ssh::Input,
};

impl Executor<'_> {
    pub(super) async fn run_restore_step(
        &self,
        node: &Node,
        step: &RestoreStep,
        log: TaskLog<'_>,
    ) -> Result<()> {
        let data_directory = node.has_role(Role::Etcd).then(|| node.etcd_dir().to_owned());
        let (operation, input) = match step {
            RestoreStep::StopControlPlane { units, .. } => {
                (Operation::HaltForRestore { units: units.clone() }, Input::None)
            }
            RestoreStep::SwapData => {
                (Operation::SwapRestoredData { data_directory, run_id: self.run_id.into() }, Input::None)
            }
            RestoreStep::Unpack(etcd) => {
                let snapshot = self.snapshot.ok_or_else(|| Error::internal("this run has no snapshot"))?;
                let members = self
                    .cluster
                    .nodes_with_role(Role::Etcd)
                    .map(|member| format!("{}={}", member.name, format_peer_url(member.address)));
                let unpack = Operation::UnpackSnapshot {
                    etcd: etcd.clone(),
                    data_directory: node.etcd_dir().into(),
                    name: node.name.to_string(),
                    peer_url: format_peer_url(node.address),
                    members: members.collect::<Vec<_>>().join(","),
                    token: self.run_id.into(),
                    revision_bump: snapshot.revision_bump,
                };
                (unpack, Input::Reader(Box::new(fs_err::File::open(snapshot.path)?)))
            }
        };
        let is_unpack = matches!(step, RestoreStep::Unpack(_));
        let output = self.hosts[&node.name]
            .apply(&[operation], input, if is_unpack { "unpack the snapshot" } else { "restore" })
            .await?;
        if !is_unpack {
            log.log_output(&output);
        }
        Ok(())
    }
}
