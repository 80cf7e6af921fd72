//! The tasks that the agent may run in an unattended deploy.

use jiff::SignedDuration;
use kprov::{inventory::Cluster, state::Facts};

use crate::fixtures::{build_deployed_facts, parse_cluster, plan_deploy};

fn build_inventory(master_count: u8) -> String {
    format!(
        "[cluster]\nname = 'c'\nkubernetes = '1.36.1'\n\
         [[nodes]]\nname = 'm1'\naddress = '192.0.2.11'\ncount = {master_count}\nroles = ['etcd', 'master']\n\
         [[nodes]]\nname = 'w1'\naddress = '192.0.2.21'\nroles = ['worker']\n"
    )
}

/// Returns three lists of task ids: the full plan's disruptions, the unattended plan's disruptions, and all
/// of the unattended plan's changes.
fn plan_unattended_tasks(cluster: &Cluster, facts: &Facts) -> [Vec<String>; 3] {
    let full_plan = plan_deploy(cluster, facts).unwrap();
    let unattended_plan = full_plan.to_unattended(cluster);
    let changes = unattended_plan
        .list_tasks_in_order()
        .into_iter()
        .filter(|task| !task.action.describe_changes().is_empty())
        .collect();
    [full_plan.list_disruptive_tasks(), unattended_plan.list_disruptive_tasks(), changes]
        .map(|tasks| tasks.iter().map(|task| task.id.clone()).collect())
}

fn stop_kube_proxy(facts: &mut Facts) {
    let worker = facts.machines.values_mut().flatten().last().unwrap();
    worker.units.get_mut("kube-proxy.service").unwrap().active_state = kprov::state::ActiveState::Inactive;
}

#[test]
fn certificates_are_renewed_only_if_a_rolling_restart_is_possible() {
    for (master_count, can_roll) in [(1, false), (3, true)] {
        let inventory_cluster = parse_cluster(&build_inventory(master_count));
        let mut facts = build_deployed_facts(&inventory_cluster);
        facts.now += SignedDuration::from_hours(24 * 900);
        let [all_disruptions, allowed_disruptions, _] = plan_unattended_tasks(&inventory_cluster, &facts);
        assert!(all_disruptions.contains(&"m1/etcd".into()), "{all_disruptions:?}");
        assert_eq!(allowed_disruptions, if can_roll { all_disruptions } else { Vec::new() });

        // A renewal must not restart a service whose settings have also changed.
        let changed_cluster =
            parse_cluster(&(build_inventory(master_count) + "[etcd]\nargs.snapshot-count = 5000\n"));
        assert_eq!(plan_unattended_tasks(&changed_cluster, &facts)[1], [""; 0]);
    }
}

#[test]
fn a_repair_runs_despite_a_pending_restart_but_not_a_pending_upgrade() {
    let mut facts = build_deployed_facts(&parse_cluster(&build_inventory(3)));
    stop_kube_proxy(&mut facts);
    let [all_disruptions, allowed_disruptions, changes] = plan_unattended_tasks(
        &parse_cluster(&(build_inventory(3) + "[kubelet.config]\nmaxPods = 77\n")),
        &facts,
    );
    assert_eq!((all_disruptions.len(), allowed_disruptions.len()), (4, 0));
    assert!(changes.contains(&"w1/kube-proxy".into()), "{changes:?}");
    assert_eq!(
        plan_unattended_tasks(&parse_cluster(&build_inventory(3).replace("1.36.1", "1.36.2")), &facts)[2],
        [""; 0]
    );
}
