//! `verify`: tests the cluster from inside pods, on demand.

use std::collections::BTreeSet;

use super::{phases::run_single_phase, session::Session};
use crate::{
    model::{NodeName, Result},
    plan,
    report::Report,
};

/// Runs the smoke test on the nodes in `only`, or on all nodes. Takes the cluster lock, because a deploy's
/// smoke test uses the same objects.
pub async fn verify_cluster(session: &Session, only: Option<&BTreeSet<NodeName>>) -> Result<Report> {
    let cluster = session.cluster();
    run_single_phase(session, "verify", plan::list_verify_rows(cluster), |facts| {
        plan::plan_verify(cluster, facts, only)
    })
    .await
}
