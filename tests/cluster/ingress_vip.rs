//! The ingress's VIP on w1 and w2. These are steps of the `high_availability` scenario.

use crate::{
    clients,
    lab::{INGRESS_VIP, Lab, find_cluster_row},
    subprocess::retry_until_success,
};

fn list_holders(lab: &Lab) -> Vec<&'static str> {
    let has_vip =
        |node: &&str| lab.run_shell(node, "ip -4 address").stdout.contains(&format!("{INGRESS_VIP}/"));
    ["w1", "w2"].into_iter().filter(has_vip).collect()
}

fn wait_until_ready(lab: &Lab, node: &str) {
    retry_until_success(|| lab.run_shell(node, "test -e /run/kprov-ingress-vip/ready"));
}

pub fn an_ingress_settings_rollout_causes_no_downtime(lab: &Lab) {
    // The previous step rebooted both nodes.
    ["w1", "w2"].into_iter().for_each(|node| wait_until_ready(lab, node));
    retry_until_success(|| lab.run_kprov("status lab.toml"));
    lab.run_kubectl("get ingress -o jsonpath={.items[*].status.loadBalancer.ingress[*].ip}")
        .assert_contains(INGRESS_VIP);
    lab.edit_inventory("[ingress]\n", "[ingress]\naccess_log = true\n");
    clients::assert_clients_available_during(lab, &["ingress"], "settings", || {
        drop(lab.run_kprov("deploy lab.toml --yes").assert_success())
    });
    let status = lab.run_kprov("status lab.toml --json").assert_success().json();
    let [holder] = list_holders(lab)[..] else { panic!("not exactly one node holds the VIP") };
    assert!(find_cluster_row(&status, "ingress-vip").to_string().contains(holder), "{status:#}");
}

/// The client asks Traefik itself, because the app's pod on the stopped node stays an endpoint for another 40 s.
pub fn the_ingress_vip_moves_after_a_power_cut(lab: &Lab) {
    let holder = list_holders(lab)[0];
    let max_gap_seconds = clients::measure_max_gap_during(lab, "ping", || {
        lab.control_machines("stop", holder);
        let script = format!("curl -sSf -m1 -H 'Host: kprov-ping.invalid' http://{INGRESS_VIP}/; sleep 0.5");
        retry_until_success(|| lab.run_shell("c1", &script));
    });
    println!("  power cut, ingress: the longest gap between responses was {max_gap_seconds:.1} s");
    assert!(max_gap_seconds < 5.0);
    lab.control_machines("start", holder);
    wait_until_ready(lab, holder);
    assert_eq!(list_holders(lab), [if holder == "w1" { "w2" } else { "w1" }]);
}
