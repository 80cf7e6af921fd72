//! Fixed scenarios for the distribution of artifacts through uploads and relays.

use std::collections::{BTreeMap, BTreeSet};

use kprov::model::{COMPONENTS, ErrorKind};

use crate::{
    driver::{Command, Driver},
    faults::{CallKind, Fault, ScheduledFault},
    inventory::InventorySpec,
    relay::{CONNECT_TIMEOUT, RelayFault, Transfer},
    world::seconds,
};

crate::list_tests![
    each_artifact_is_uploaded_once_with_a_bounded_fan_out,
    a_slow_link_gets_one_compressed_copy,
    a_join_uploads_nothing,
    an_upgrade_uploads_each_new_artifact_once,
    blocked_relays_cost_a_bounded_number_of_timeouts,
    one_blocked_relay_is_replaced_by_another,
    a_node_that_cannot_receive_does_not_affect_the_others,
    a_relay_that_exits_mid_transfer_falls_back_to_uploads,
    a_relay_with_wrong_bytes_is_replaced,
    a_killed_run_stops_its_relays_and_the_next_run_reuses_the_copies,
];

const NINE_NODES: &str = "m1:etcd,master m2:etcd,master m3:etcd,master w1:worker,ingress w2:worker \
    w3:worker w4:worker w5:worker w6:worker";

/// Deploys `nodes` with the relay `faults`, asserts that the cluster converges, and returns the transfers.
async fn deploy_with_faults(
    driver: &mut Driver,
    nodes: &str,
    faults: &[(&str, RelayFault)],
) -> Vec<Transfer> {
    driver.spec = InventorySpec { release: driver.spec.release, ..InventorySpec::new(nodes) };
    driver.world.lock().faults.relay_faults =
        faults.iter().map(|(name, fault)| ((*name).into(), *fault)).collect();
    assert!(driver.expect_success(Command::Deploy).await);
    let transfers = driver.world.lock().run.transfers.clone();
    driver.expect_convergence().await;
    assert!(driver.world.lock().run.transfers.is_empty());
    transfers
}

/// Returns the number of uploads of each artifact.
fn count_uploads<'a>(transfers: impl IntoIterator<Item = &'a Transfer>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for transfer in transfers.into_iter().filter(|transfer| transfer.source.is_none()) {
        *counts.entry(transfer.artifact.as_str()).or_default() += 1;
    }
    counts
}

fn expect_one_upload_of_each() -> BTreeMap<&'static str, usize> {
    COMPONENTS.iter().map(|component| (component.name, 1)).collect()
}

fn filter_failures(transfers: &[Transfer], kind: ErrorKind) -> Vec<&Transfer> {
    transfers.iter().filter(|transfer| transfer.error_kind == Some(kind)).collect()
}

async fn each_artifact_is_uploaded_once_with_a_bounded_fan_out(driver: &mut Driver) {
    driver.spec = InventorySpec::new(NINE_NODES);
    assert!(driver.expect_success(Command::Deploy).await);
    let run = driver.world.lock().run.clone();
    assert_eq!(count_uploads(&run.transfers), expect_one_upload_of_each());
    assert!(run.transfers.iter().all(|transfer| transfer.error_kind.is_none() && !transfer.is_compressed));
    assert_eq!(run.max_open_grants, 4);
}

async fn a_slow_link_gets_one_compressed_copy(driver: &mut Driver) {
    driver.world.lock().faults.is_uplink_slow = true;
    let transfers = deploy_with_faults(driver, NINE_NODES, &[]).await;
    assert_eq!(count_uploads(&transfers), expect_one_upload_of_each());
    assert!(transfers.iter().all(|transfer| transfer.is_compressed == transfer.source.is_none()));
}

async fn a_join_uploads_nothing(driver: &mut Driver) {
    deploy_with_faults(driver, "m1:etcd,master w1:worker,ingress", &[]).await;
    let transfers = deploy_with_faults(driver, NINE_NODES, &[]).await;
    assert_eq!(count_uploads(&transfers), BTreeMap::new());
    assert!(transfers.iter().any(|transfer| transfer.artifact == "coredns" && transfer.receiver == "w6"));
}

async fn an_upgrade_uploads_each_new_artifact_once(driver: &mut Driver) {
    deploy_with_faults(driver, NINE_NODES, &[]).await;
    driver.spec.release = 1;
    let transfers = deploy_with_faults(driver, NINE_NODES, &[]).await;
    let mut expected = expect_one_upload_of_each();
    expected.retain(|name, _| name.starts_with("kube") || *name == "etcd");
    assert_eq!(count_uploads(&transfers), expected);
}

async fn blocked_relays_cost_a_bounded_number_of_timeouts(driver: &mut Driver) {
    let names = NINE_NODES.split(' ').map(|node| &node[..2]);
    let faults: Vec<_> = names.map(|name| (name, RelayFault::InboundBlocked)).collect();
    let transfers = deploy_with_faults(driver, NINE_NODES, &faults).await;
    assert_eq!(count_uploads(&transfers)["kubelet"], 9);
    assert!(!filter_failures(&transfers, ErrorKind::Unreachable).is_empty());
    // On the simulated clock, everything but the timeouts takes under a second.
    let transfer_time = transfers.last().unwrap().ended_at - transfers[0].ended_at;
    assert!(transfer_time < 3 * CONNECT_TIMEOUT + seconds(1), "{transfer_time:?}");
}

async fn one_blocked_relay_is_replaced_by_another(driver: &mut Driver) {
    let transfers = deploy_with_faults(driver, NINE_NODES, &[("m1", RelayFault::InboundBlocked)]).await;
    assert_eq!(count_uploads(&transfers).into_values().max(), Some(2));
    // Only the transfers that started before the first timeout fail.
    assert!((1..=4).contains(&filter_failures(&transfers, ErrorKind::Unreachable).len()));
}

async fn a_node_that_cannot_receive_does_not_affect_the_others(driver: &mut Driver) {
    let faults = [("w2", RelayFault::OutboundBlocked), ("w3", RelayFault::NoOpenssl)];
    let transfers = deploy_with_faults(driver, NINE_NODES, &faults).await;
    let (faulty, others): (Vec<_>, Vec<_>) =
        transfers.iter().partition(|transfer| ["w2", "w3"].contains(&transfer.receiver.as_str()));
    assert_eq!(count_uploads(faulty)["kubelet"], 2);
    assert_eq!(count_uploads(others), expect_one_upload_of_each());
}

async fn a_relay_that_exits_mid_transfer_falls_back_to_uploads(driver: &mut Driver) {
    deploy_with_faults(driver, "m1:etcd,master", &[]).await;
    let transfers =
        deploy_with_faults(driver, "m1:etcd,master w1:worker", &[("m1", RelayFault::ExitsMidTransfer)]).await;
    let truncated = filter_failures(&transfers, ErrorKind::DigestMismatch);
    assert_eq!(truncated.len(), 1);
    assert_eq!(count_uploads(&transfers)[truncated[0].artifact.as_str()], 1);
    assert!(transfers.iter().all(|transfer| transfer.source.is_some() == transfer.error_kind.is_some()));
}

async fn a_relay_with_wrong_bytes_is_replaced(driver: &mut Driver) {
    deploy_with_faults(driver, "m1:etcd,master", &[]).await;
    let faults = [("m1", RelayFault::WrongBytes)];
    let transfers = deploy_with_faults(driver, "m1:etcd,master w1:worker w2:worker", &faults).await;
    let rejected: BTreeSet<_> = filter_failures(&transfers, ErrorKind::DigestMismatch)
        .iter()
        .map(|transfer| transfer.artifact.as_str())
        .collect();
    assert!(rejected.contains("kubelet"));
    // One worker gets an upload, and relays it to the other.
    assert_eq!(count_uploads(&transfers), rejected.into_iter().map(|name| (name, 1)).collect());
}

/// The driver reports a violation if a relay outlives any run.
async fn a_killed_run_stops_its_relays_and_the_next_run_reuses_the_copies(driver: &mut Driver) {
    let kill = ScheduledFault { call: CallKind::Write, skip_count: 70, fault: Fault::Kill };
    assert!(
        driver.run_with_faults(&InventorySpec::new(NINE_NODES), Command::Deploy, vec![kill]).await.is_none()
    );
    let mut transfers = driver.world.lock().run.transfers.clone();
    assert!(transfers.iter().any(|transfer| transfer.source.is_some()));
    let later_transfers = deploy_with_faults(driver, NINE_NODES, &[]).await;
    assert!(!later_transfers.is_empty());
    transfers.extend(later_transfers);
    assert_eq!(count_uploads(&transfers), expect_one_upload_of_each());
}
