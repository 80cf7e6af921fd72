//! Preflight checks and planning for a host's kernel modules, mounts and name servers.

use kprov::{
    preflight::{CheckStatus, PreflightReport},
    state::{Mount, System},
};

use crate::fixtures::{build_blank_facts, parse_cluster};

const INVENTORY: &str = "cluster = { name = 'c', kubernetes = '1.36.1' }
nodes = [{ name = 'm1', address = '192.0.2.11', roles = ['etcd', 'master'] }]\n";

/// Returns the status of the check `check_id` with its message and hint, or `None` if it reports nothing.
fn run_check(
    settings: &str,
    check_id: &str,
    modify_system: impl Fn(&mut System),
) -> Option<(CheckStatus, String)> {
    let cluster = parse_cluster(&format!("{INVENTORY}{settings}"));
    let mut facts = build_blank_facts(&cluster);
    facts.machines.values_mut().flatten().for_each(|machine| modify_system(&mut machine.system));
    let finding = PreflightReport::evaluate(&cluster, &facts)
        .results
        .into_iter()
        .find(|finding| finding.check == check_id)?;
    Some((finding.status, format!("{}; {}", finding.message, finding.fix)))
}

#[test]
fn a_missing_module_fails_unless_dnf_can_install_it() {
    for (has_dnf, expected, hint) in [
        (false, CheckStatus::Failure, "extra modules"),
        (true, CheckStatus::Warning, "kernel-modules-extra-6.1.0"),
    ] {
        let modify_system = |system: &mut System| {
            (system.missing_modules, system.has_dnf) = (vec!["br_netfilter".into()], has_dnf)
        };
        let (status, text) = run_check("", "modules", modify_system).unwrap();
        assert!(status == expected && text.contains("br_netfilter") && text.contains(hint), "{text}");
    }
}

#[test]
fn a_kernel_without_nftables_queue_fails_unless_the_policy_engine_is_replaced() {
    for (settings, expected) in [
        ("", CheckStatus::Failure),
        ("artifacts.components.network-policies.image = 'example.com/engine:1.0.0'", CheckStatus::Warning),
    ] {
        let settings = format!("network.policies = 'enforce'\n{settings}");
        let (status, text) =
            run_check(&settings, "policies", |system| system.lacks_nftables_queue = true).unwrap();
        assert!(status == expected && text.contains("nft_queue"), "{text}");
        assert_eq!(run_check(&settings, "policies", |_| {}), None);
    }
}

#[test]
fn conntrack_is_loaded_under_every_network_plugin() {
    for plugin in ["builtin", "none"] {
        let cluster = parse_cluster(&format!("{INVENTORY}network.plugin = '{plugin}'"));
        assert!(
            kprov::role::build_probe_specs(&cluster).unwrap()[0].modules.contains_key("nf_conntrack"),
            "{plugin}"
        );
    }
}

#[test]
fn noexec_is_reported_only_for_directories_with_binaries() {
    for (directory, expected) in [
        ("/opt/kprov/bin", CheckStatus::Failure),
        ("/var/lib/kubelet", CheckStatus::Warning),
        ("/var/lib/etcd", CheckStatus::Pass),
    ] {
        let mount = Mount { point: directory.into(), is_read_only: false, is_noexec: true };
        let modify_system = |system: &mut System| _ = system.mounts.insert(directory.into(), mount.clone());
        assert_eq!(run_check("", "mounts", modify_system).unwrap().0, expected, "{directory}");
    }
}

#[test]
fn preflight_warns_of_name_servers_that_pods_cannot_use() {
    for (settings, servers, has_warning) in [
        ("", &["127.0.0.1", "192.0.2.53"][..], false),
        ("", &["127.0.0.1"], false),
        ("", &[], false),
        ("", &["127.0.0.53"], true),
        ("", &["2001:db8::53"], true),
        ("network.plugin = 'none'", &["127.0.0.1"], true),
        ("kubelet.config.resolvConf = '/etc/absent'", &["192.0.2.53"], true),
        ("kubelet.config.resolvConf = '/etc/pods.conf'\nnetwork.plugin = 'none'", &["127.0.0.1"], false),
    ] {
        let modify_system = |system: &mut System| {
            let file = system.resolvers.entry("/etc/resolv.conf".into()).or_default();
            servers.iter().for_each(|server| file.add_line(&format!("nameserver {server} # a comment")));
            if settings.contains("pods.conf") {
                system
                    .resolvers
                    .entry("/etc/pods.conf".into())
                    .or_default()
                    .add_line("nameserver 192.0.2.53");
            }
        };
        assert_eq!(
            run_check(settings, "dns", modify_system).is_some(),
            has_warning,
            "{settings} {servers:?}"
        );
    }
}

#[test]
fn swap_stays_on_if_the_kubelet_tolerates_it() {
    for (settings, expects_swapoff) in [
        ("", true),
        ("kubelet.config.failSwapOn = false", false),
        ("kubelet.args.fail-swap-on = false", false),
        ("kubelet.config.failSwapOn = false\nkubelet.args.fail-swap-on = true", true),
    ] {
        let files = crate::roles::render_role(&parse_cluster(&format!("{INVENTORY}{settings}")), "m1", None);
        assert_eq!(files.contains("swapoff"), expects_swapoff, "{settings}");
    }
}
