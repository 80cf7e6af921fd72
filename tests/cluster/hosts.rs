//! How a node's resolvers, firewall, sysctls and interfaces affect the cluster. Each node runs a different OS.

use std::fs::File;

use crate::{
    lab::{CURRENT_VERSION, Lab, VIP, find_artifact, format_cluster_tables, format_node_table},
    services,
    subprocess::{retry_until_success, run_command},
};

crate::scenario![
    the_second_plan_is_empty_on_each_os,
    services::an_ingress_shows_its_address_and_passes_the_client_address,
    pods_resolve_external_names_with_every_host_resolver,
    verify_fails_when_only_the_node_resolves_a_name,
    a_node_port_is_served_on_the_vip,
    services::a_slow_upload_outlasts_the_default_timeout,
    a_node_repairs_itself_after_a_firewall_and_sysctl_reload,
    vxlan_is_accepted_only_from_peers,
    services::dns_and_ingress_settings_apply_to_a_live_cluster,
    services::invalid_settings_are_rolled_back,
    services::prometheus_scrapes_the_components_and_outsiders_cannot,
    a_renamed_interface_restarts_the_vip,
];

pub const EXTERNAL_ADDRESS: &str = "203.0.113.7";

/// In `resolv.conf`, m1 lists an unreachable loopback name server and a working one, w1 lists only a local
/// cache, and w2 lists none.
fn create_lab() -> Lab {
    let nodes = [
        format_node_table("m1", "etcd master"),
        format_node_table("w1", "worker ingress"),
        format_node_table("w2", "worker"),
    ];
    let lab = Lab::with_inventory(&format!(
        "{}[api]\nvip = '{VIP}'\n{}",
        format_cluster_tables(CURRENT_VERSION),
        nodes.concat()
    ));
    start_name_server(&lab, "w1", "127.0.0.1", "127.0.0.0/8", "registry.k8s.io");
    start_name_server(&lab, "w2", "192.0.2.22", "0.0.0.0/0", "registry.k8s.io");
    lab.upload_file(
        "m1",
        "/etc/resolv.conf",
        "search corp.example\nnameserver 127.0.0.1\nnameserver 192.0.2.22\n",
    );
    lab.upload_file("w1", "/etc/resolv.conf", "nameserver 127.0.0.1\n");
    lab.upload_file("w2", "/etc/resolv.conf", "");
    lab.deploy();
    lab.deploy_hello_app();
    lab
}

/// Runs the bundle's CoreDNS as a systemd unit on `node`. It listens on `address`, serves only
/// `client_subnet`, and resolves `name` to [`EXTERNAL_ADDRESS`].
pub fn start_name_server(lab: &Lab, node: &str, address: &str, client_subnet: &str, name: &str) {
    let digest = &find_artifact("coredns")["files"][0]["sha256"];
    let image = crate::upstream::get_test_bundle().join("blobs/sha256").join(digest.as_str().unwrap());
    let mut unpack = lab.build_command(&format!("lab exec lab.toml {node} -- tar -x -C /srv"));
    run_command(unpack.stdin(File::open(image).unwrap())).assert_success();
    let corefile = format!(
        ". {{\nbind {address}\nacl {{\nallow net {client_subnet}\nblock\n}}\nhosts {{\n{EXTERNAL_ADDRESS} {name}\n}}\n}}\n"
    );
    lab.upload_file(node, "/srv/Corefile", &corefile);
    let start_script = "cd /srv; tar -xf blobs/sha256/$(ls -S blobs/sha256 | head -n 1)
        systemd-run -q $(find /srv -name coredns -type f) -conf /srv/Corefile";
    lab.run_shell(node, start_script).assert_success();
}

fn the_second_plan_is_empty_on_each_os(lab: &Lab) {
    lab.run_shell("m1", "stat --version; sudo --version")
        .assert_success()
        .assert_contains("uutils")
        .assert_contains("sudo-rs");
    lab.run_shell("w1", "cat /etc/os-release").assert_success().assert_contains("trixie");
    lab.run_shell("w2", "cat /etc/os-release").assert_success().assert_contains("bookworm");
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
    lab.run_kprov("logs --role check").assert_success().assert_contains("pods resolve registry.k8s.io.");
}

fn pods_resolve_external_names_with_every_host_resolver(lab: &Lab) {
    for (node, expected) in [("m1", "192.0.2.22"), ("w1", "169.254.107.53"), ("w2", "192.0.2.22")] {
        // With `dnsPolicy: Default`, a pod uses its node's `resolv.conf`, as CoreDNS does.
        let pod = format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: {node}}}, spec: {{nodeName: {node}, dnsPolicy: Default,
            containers: [{{name: main, image: 'BUSYBOX', command: [sleep, '9999']}}]}}}}"
        );
        lab.apply_manifest(&format!("---\n{pod}")).assert_success();
        lab.run_kubectl(&format!("wait pod {node} --for condition=Ready --timeout 2m")).assert_success();
        lab.run_kubectl(&format!("exec {node} -- nslookup -type=a registry.k8s.io."))
            .assert_success()
            .assert_contains(expected)
            .assert_contains(EXTERNAL_ADDRESS);
    }
    lab.run_kubectl("exec m1 -- cat /etc/resolv.conf")
        .assert_success()
        .assert_contains("search corp.example")
        .assert_not_contains("127.0.0.1");
    lab.run_kubectl("exec deployment/hello -- nslookup -type=a registry.k8s.io.")
        .assert_success()
        .assert_contains(EXTERNAL_ADDRESS);
}

fn verify_fails_when_only_the_node_resolves_a_name(lab: &Lab) {
    let drop_queries =
        "nft 'add table ip blocked; add chain ip blocked in { type filter hook prerouting priority -200; }
        add rule ip blocked in ip daddr { 192.0.2.22, 169.254.107.53 } iifname cni0 udp dport 53 drop'";
    lab.map_nodes(|lab, node| lab.run_shell(node, drop_queries).assert_success().stdout);
    // Replace the CoreDNS pods to clear their caches.
    lab.run_kubectl("-n kube-system delete pods -l k8s-app=kube-dns --grace-period 0 --force")
        .assert_success();
    // The Deployment's status may still count the deleted pods.
    retry_until_success(|| {
        lab.run_kubectl("-n kube-system wait pods -l k8s-app=kube-dns --for condition=Ready --timeout 20s")
    });
    lab.run_kprov("verify lab.toml")
        .assert_exit_status(1)
        .assert_contains("cannot resolve registry.k8s.io. although the node can");
    lab.map_nodes(|lab, node| lab.run_shell(node, "nft delete table ip blocked").assert_success().stdout);
}

fn a_node_port_is_served_on_the_vip(lab: &Lab) {
    lab.run_kubectl("create service nodeport outside --tcp=80:8080 --node-port=30080").assert_success();
    lab.run_kubectl("set selector service outside app=hello").assert_success();

    for address in [VIP, "192.0.2.11"] {
        retry_until_success(|| lab.run_shell("w2", &format!("curl -sSfm2 http://{address}:30080/")))
            .assert_contains("Hello from");
    }
}

fn a_node_repairs_itself_after_a_firewall_and_sysctl_reload(lab: &Lab) {
    let reload_script = "systemctl start nftables; systemctl reload nftables
        echo net.ipv4.ip_forward=0 >/etc/sysctl.conf; sysctl -q -p";
    let pods = lab.run_kubectl("get pods -A -o name").assert_success().stdout;
    lab.run_shell("w1", &format!("systemctl stop kprov-repair.timer kprov-network.timer kprov-repair kprov-network; {reload_script}"))
        .assert_success();
    lab.fetch_page("shop.example.com").assert_not_contains("Hello");
    lab.run_kprov("status lab.toml")
        .assert_exit_status(1)
        .assert_contains("rules of Services or host ports are missing")
        .assert_contains("ip_forward");
    lab.run_shell("w1", "systemctl start kprov-repair.timer kprov-network.timer").assert_success();
    lab.run_shell("w2", reload_script).assert_success();
    retry_until_success(|| lab.fetch_page("shop.example.com")).assert_contains("through ingress");
    retry_until_success(|| lab.run_kprov("status lab.toml"));
    lab.run_kubectl("exec w1 -- nslookup -type=a registry.k8s.io.").assert_success();
    assert_eq!(lab.run_kubectl("get pods -A -o name").assert_success().stdout, pods);
    lab.run_kprov("verify lab.toml").assert_success();
}

fn vxlan_is_accepted_only_from_peers(lab: &Lab) {
    let pod_ip = lab.run_kubectl("get pod w1 -o jsonpath={.status.podIP}").assert_success().stdout;
    // The second UDP counter, `NoPorts`, counts datagrams that arrived for a closed port.
    let count_datagrams = || {
        let counters = lab.run_kubectl("exec w1 -- grep ^Udp: /proc/net/snmp").assert_success().stdout;
        counters.lines().nth(1).unwrap().split(' ').nth(2).unwrap().parse::<u32>().unwrap()
    };
    // The network namespace simulates a machine that is on the nodes' link but not in the cluster.
    let create_external_host = format!(
        "ip netns add outsider; ip link add link0 type veth peer name link0 netns outsider
        ip address add 198.51.100.1/24 dev link0; ip link set link0 up
        ip -n outsider -batch - <<END
address add 198.51.100.2/24 dev link0
link set link0 up
route add default via 198.51.100.1
link add overlay up type vxlan id 107 remote 192.0.2.21 dstport 4789
address add 10.244.99.1/16 dev overlay
neigh add {pod_ip} lladdr 02:6b:c0:00:02:15 dev overlay
END"
    );
    lab.run_shell("w1", &create_external_host).assert_success();
    let send_datagram = || {
        lab.run_shell("w1", &format!("ip netns exec outsider bash -c 'echo >/dev/udp/{pod_ip}/9'"))
            .assert_success()
    };
    let before = count_datagrams();
    send_datagram();
    assert_eq!(count_datagrams(), before);
    lab.run_shell(
        "w1",
        "systemctl stop kprov-network.timer kprov-network; nft flush chain ip kprov vxlan_input",
    )
    .assert_success();
    send_datagram();
    assert!(count_datagrams() > before, "without the rule, the datagram must arrive");
    lab.run_shell("w1", "ip netns delete outsider; systemctl start kprov-network.timer").assert_success();
    retry_until_success(|| lab.run_shell("w1", "nft list chain ip kprov vxlan_input | grep -q drop"));
}

fn a_renamed_interface_restarts_the_vip(lab: &Lab) {
    let rename_script = "routes=$(ip route show dev eth0 | grep -v kernel); systemctl stop kprov-vip
        ip link set eth0 down; ip link set eth0 name lan0; ip link set lan0 up
        echo \"$routes\" | sort | while read -r route; do ip route replace $route dev lan0; done
        systemctl start kprov-vip";
    lab.run_shell("m1", rename_script).assert_success();
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    lab.run_shell("m1", "ip -4 address show lan0").assert_success().assert_contains(VIP);
}
