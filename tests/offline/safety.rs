//! Planner tests on fixtures: version rules, batches and task order. The simulator covers the quorum.

use std::collections::{BTreeMap, BTreeSet};

use kprov::{
    engine::{ConcurrencyLimits, Pools, Scheduler},
    model::{Edge, ErrorKind, Observed, Role, Version},
    pki::{Revocation, RevocationTarget},
    plan::{self, skew},
    state::{Facts, ServiceHealth},
};

use crate::fixtures::{
    ETCD_VERSION, build_blank_facts, build_deployed_facts, build_desired_state, build_release, parse_cluster,
    plan_deploy,
};

/// Builds an inventory in which the first `member_count` nodes run etcd, the first `master_count` nodes are
/// masters, and `n10` is a worker.
fn build_inventory(member_count: u8, master_count: u8) -> String {
    let build_node_entry = |index: u8| {
        let roles =
            [(index < member_count, "'etcd'"), (index < master_count, "'master'"), (index == 10, "'worker'")];
        let roles = roles
            .into_iter()
            .filter(|(has_role, _)| *has_role)
            .map(|(_, role)| role)
            .collect::<Vec<_>>()
            .join(",");
        (!roles.is_empty()).then(|| {
            format!("[[nodes]]\nname = 'n{index}'\naddress = '192.0.2.{}'\nroles = [{roles}]\n", index + 1)
        })
    };
    format!(
        "[cluster]\nname = 'c'\nkubernetes = '1.36.1'\n{}",
        (0..=10).filter_map(build_node_entry).collect::<String>()
    )
}

#[test]
fn remove_is_rejected_when_the_member_list_is_unknown() {
    let inventory_cluster = parse_cluster(&build_inventory(3, 3));
    let facts = Facts { etcd: Default::default(), ..build_deployed_facts(&inventory_cluster) };
    let (release, mut remaining_cluster) =
        (build_release(inventory_cluster.kubernetes, ETCD_VERSION), inventory_cluster.clone());
    let targets = BTreeSet::from([remaining_cluster.nodes.pop_first().unwrap().0]);
    let error = plan::plan_remove(
        &inventory_cluster,
        &build_desired_state(&remaining_cluster, &release),
        &facts,
        &targets,
    )
    .err()
    .unwrap();
    assert_eq!(error.kind, ErrorKind::StateUnknown);
}

#[test]
fn a_new_cluster_starts_one_api_server_before_other_work() {
    let cluster = parse_cluster(&build_inventory(3, 3));
    let plan = plan_deploy(&cluster, &build_blank_facts(&cluster)).unwrap();
    let dag = plan.dag();
    let find_task = |id| dag.node_indices().find(|task| dag[*task].id == id).unwrap();
    for (dependency, dependent, expected) in [
        ("n0/kube-apiserver", "n2/kube-apiserver", Some(Edge::After)),
        ("n1/kube-apiserver", "n2/kube-apiserver", None),
        ("n0/upload-kube-apiserver", "n10/upload-kubelet", Some(Edge::After)),
        ("n0/upload-kube-apiserver", "n1/upload-etcd", None),
    ] {
        let edge = dag.find_edge(find_task(dependency), find_task(dependent));
        assert_eq!(edge.map(|edge| dag[edge]), expected, "{dependency} to {dependent}");
    }
}

#[test]
fn a_revocation_is_refused_unless_every_master_enforces_it() {
    let revocation = Revocation {
        revoked_at: Default::default(),
        id: "r".into(),
        target: RevocationTarget::User("alice".into()),
    };
    for (settings, expected_reason) in [
        ("", "n0 is not set up to enforce revocations"),
        (
            "[apiserver.args]\nauthorization-mode = 'Node,RBAC'",
            "`apiserver.args.authorization-mode` replaces",
        ),
    ] {
        let cluster = parse_cluster(&(build_inventory(1, 1) + settings));
        let mut facts = build_deployed_facts(&cluster);
        facts.machines.values_mut().flatten().for_each(|machine| _ = machine.parts.remove("authorization"));
        let error = plan::plan_revocation(&cluster, &facts, &revocation).err().unwrap();
        assert!(error.reason.contains(expected_reason), "{error}");
        let master_text = crate::roles::render_role(&cluster, "n0", Some(Role::Master));
        assert_eq!(master_text.contains("--authorization-mode="), !settings.is_empty());
        assert_eq!(master_text.contains("--authorization-config="), settings.is_empty());
    }
}

#[test]
fn a_rejected_version_reports_the_valid_upgrade_path() {
    let parse_versions = |versions: &[&str]| {
        versions.iter().map(|version| version.parse().unwrap()).collect::<BTreeSet<Version>>()
    };
    let check_kubernetes = |from, to: &str| {
        skew::check_kubernetes_upgrade_path(&parse_versions(from), to.parse().unwrap())
            .map_err(|error| error.fix)
    };
    let check_etcd = |from, to: &str| {
        skew::check_etcd_upgrade_path(&parse_versions(from), to.parse().unwrap()).map_err(|error| error.fix)
    };
    assert_eq!(check_kubernetes(&["1.33.4", "1.34.3"], "1.34.1"), Ok(()));
    assert_eq!(
        check_kubernetes(&["1.33.4", "1.34.3"], "1.36.2"),
        Err("deploy 1.34, then 1.35, then 1.36.2".into())
    );
    assert!(check_kubernetes(&["1.34.3"], "1.33.4").unwrap_err().contains("kprov restore"));
    assert_eq!(
        (check_etcd(&["3.5.16"], "3.5.30"), check_etcd(&["3.5.32", "3.6.1"], "3.6.14")),
        (Ok(()), Ok(()))
    );
    assert!(
        check_etcd(&["3.5.16"], "3.7.3").unwrap_err().starts_with("deploy 3.5.32, then 3.6.11, then 3.7.3")
    );
    assert!(check_etcd(&["3.6.14"], "3.5.30").is_err());
}

#[test]
fn an_upgrade_warns_of_removed_apis_and_is_rejected_on_cgroup_v1() {
    let text = build_inventory(1, 1).replace("1.36.1", "1.34.3");
    let (mut facts, upgraded_cluster) =
        (build_deployed_facts(&parse_cluster(&text)), parse_cluster(&text.replace("1.34.3", "1.35.0")));
    facts.deprecated_apis = BTreeMap::from([
        ("1.35".into(), ["things in example/v1beta1".into()].into()),
        ("1.40".into(), ["others".into()].into()),
    ]);
    let warnings = plan_deploy(&upgraded_cluster, &facts).unwrap().warnings;
    let [outage, removed_api] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(
        outage.starts_with("the API will be down") && removed_api.contains("things in example/v1beta1"),
        "{warnings:?}"
    );
    facts.machines.values_mut().flatten().last().unwrap().system.cgroup_v2 = false;
    assert_eq!(
        plan_deploy(&upgraded_cluster, &facts).err().unwrap().reason,
        "n10 cannot be upgraded: the node uses cgroup v1"
    );
}

#[test]
fn a_batch_never_spans_zones() {
    let build_zone_entry = |name, first_octet| {
        format!(
            "[[nodes]]\nname = '{name}1'\naddress = '192.0.2.{first_octet}'\ncount = 3\nroles = ['worker']\nlabels.'topology.kubernetes.io/zone' = '{name}'\n"
        )
    };
    let inventory_cluster = parse_cluster(
        &(build_inventory(1, 1)
            + &build_zone_entry("a", 21)
            + &build_zone_entry("b", 31)
            + "[rollout]\nbatch = 2\n"),
    );
    let plan = plan::plan_reboot(
        &inventory_cluster,
        &build_deployed_facts(&inventory_cluster),
        &inventory_cluster.nodes.keys().cloned().collect(),
        None,
        Default::default(),
    )
    .unwrap();
    let pools = Pools::new(ConcurrencyLimits::default());
    let (mut scheduler, mut batches) = (Scheduler::new(plan.dag(), &pools), Vec::new());
    while let started @ [_, ..] = &std::iter::from_fn(|| scheduler.start_next()).collect::<Vec<_>>()[..] {
        let drains: Vec<_> =
            started.iter().filter_map(|task| plan.dag()[*task].id.strip_suffix("/drain")).collect();
        batches.extend((!drains.is_empty()).then(|| drains.join(" ")));
        started.iter().for_each(|task| drop(scheduler.finish_task(*task, true)));
    }
    assert_eq!(batches, ["n0", "n10", "a1 a2", "a3", "b1 b2", "b3"]);
}

#[test]
fn two_reinstalled_members_both_leave_before_either_joins() {
    let inventory_cluster = parse_cluster(&build_inventory(5, 3));
    let (mut facts, mut blank_facts) =
        (build_deployed_facts(&inventory_cluster), crate::fixtures::build_blank_facts(&inventory_cluster));
    for name in ["n3", "n4"].map(|name| name.parse::<kprov::model::NodeName>().unwrap()) {
        let Observed::Known(member_count) = &mut facts.etcd.members else { unreachable!() };
        member_count
            .iter_mut()
            .filter(|member| member.name == name.as_str())
            .for_each(|member| member.health = ServiceHealth::Down);
        facts.services.remove(&name);
        facts.machines.extend(blank_facts.machines.remove_entry(&name));
    }
    let plan = plan_deploy(&inventory_cluster, &facts).unwrap();
    let order = plan
        .list_tasks_in_order()
        .into_iter()
        .map(|task| task.id.as_str())
        .filter(|id| id.ends_with("/etcd") || id.ends_with("leave-etcd"));
    assert_eq!(order.collect::<Vec<_>>(), ["n4/leave-etcd", "n3/etcd", "n4/etcd"]);
}

#[test]
fn a_single_master_restarts_only_after_new_masters_can_hold_the_vip() {
    let build_cluster_with_vip = |master_count| {
        parse_cluster(&(build_inventory(master_count, master_count) + "[api]\nvip = '192.0.2.99'\n"))
    };
    let (mut facts, expanded_cluster) =
        (build_deployed_facts(&build_cluster_with_vip(1)), build_cluster_with_vip(3));
    for (name, machine) in crate::fixtures::build_blank_facts(&expanded_cluster).machines {
        facts.machines.entry(name).or_insert(machine);
    }
    let plan = plan_deploy(&expanded_cluster, &facts).unwrap();
    let dag = plan.dag();
    let find_task = |id: &str| dag.node_indices().find(|find_task| dag[*find_task].id == id).unwrap();
    for dependency in ["n1/kube-apiserver", "n1/vip", "n2/kube-controller-manager", "n2/vip"] {
        assert!(dag.contains_edge(find_task(dependency), find_task("n0/kube-apiserver")), "{dependency}");
    }
}
