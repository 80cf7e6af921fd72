//! Parsing of inventories with formatting variations, pasted characters and random corruption.

use kprov::{inventory::MAX_NODES, model::Role};
use proptest::{prelude::*, sample::Index};

use crate::{
    fixtures::{EXAMPLE_INVENTORY, parse_cluster, parse_inventory},
    roles::render_role,
};

#[test]
fn line_ending_case_and_whitespace_variations_are_normalized() {
    let variations = [
        format!("\u{feff}{EXAMPLE_INVENTORY}"),
        EXAMPLE_INVENTORY.replace('\n', "\r\n"),
        EXAMPLE_INVENTORY.replace('\n', "\r"),
        EXAMPLE_INVENTORY.replace("\"master\"", "\"Master\""),
        EXAMPLE_INVENTORY.replace("\"master\"", "\"control-plane\""),
        EXAMPLE_INVENTORY.replace("\"1.37.4\"", "\"v1.37.4\""),
        EXAMPLE_INVENTORY.replace("\"w1\"", "\"W1\"").replace("\"prod\"", "\"PROD\""),
        EXAMPLE_INVENTORY
            .replace("\"w1\"", "\" w1 \"")
            .replace("\"192.0.2.21\"", "\"192.0.2.21 \"")
            .replace("\"etcd\"", "\" etcd\""),
    ];
    for variation in variations {
        assert_ne!(variation, EXAMPLE_INVENTORY);
        assert_eq!(
            format!("{:?}", parse_cluster(&variation)),
            format!("{:?}", parse_cluster(EXAMPLE_INVENTORY))
        );
    }
}

#[test]
fn the_policy_mode_follows_the_plugin_and_contradictions_are_rejected() {
    use kprov::inventory::Policies::{Enforce, Ignore, Reject};
    for (settings, expected) in [
        ("", Some((Reject, false))),
        ("accept_unenforced_policies = true", Some((Ignore, false))),
        ("policies = 'enforce'", Some((Enforce, true))),
        ("plugin = 'calico'", Some((Enforce, false))),
        ("plugin = 'none'", Some((Ignore, false))),
        ("plugin = 'none'\npolicies = 'enforce'", Some((Enforce, false))),
        ("plugin = 'cilium'\npolicies = 'ignore'", None),
        ("policies = 'enforce'\naccept_unenforced_policies = true", None),
    ] {
        let parsed =
            parse_inventory(&EXAMPLE_INVENTORY.replace("[network]\n", &format!("[network]\n{settings}\n")));
        let network = parsed.ok().map(|inventory| inventory.cluster.network);
        assert_eq!(
            network.map(|network| (network.policies, network.installs_policy_engine())),
            expected,
            "{settings}"
        );
    }
}

#[test]
fn invalid_service_settings_are_rejected_with_their_cause() {
    for (settings, expected_reason) in [
        ("[ingress]\nvip = '192.0.2.10'", "is `api.vip`"),
        ("[ingress]\nvip = '192.0.2.21'", "is the address of w1"),
        ("[ingress]\nvip = '10.96.0.80'", "inside the services subnet"),
        ("[registries.'*']\nusername = 'ops'", "needs `mirrors`"),
        ("[registries.'*.example.com']", "is not a registry's host"),
        ("[dns]\nupstreams = ['dns.example.com']", "is not a name server's address"),
        ("[dns]\nupstreams = ['127.0.0.53']", "pods cannot reach"),
        ("[dns]\nupstreams = ['10.96.0.10']", "is CoreDNS itself"),
        ("[dns]\nupstreams = ['2001:db8::53']", "pods have no IPv6"),
        ("[dns.zones]\n'corp.example' = []", "has no name server"),
        ("[dns.zones]\n'svc.Cluster.local.' = ['192.0.2.53']", "within the cluster's own domain"),
        ("[dns.zones]\n'a {\\n}' = ['192.0.2.53']", "is not a host name"),
        ("[dns.hosts]\n'192.0.2.1' = '192.0.2.2'", "is not a domain name"),
        ("[dns]\nexternal_address = '10.96.0.3'\nreplicas = 3", "would be ignored"),
        ("[etcd.args]\nname = 'etcd 1'", "is not unique, or is not one word"),
        ("[dns]\nresources.limits.memory = '1 GB'", "is not a quantity"),
        ("[ingress]\nresources.limits.ram = '1Gi'", "there is no resource"),
        ("[ingress]\nproxy_protocol = true", "no proxy may use"),
        ("[ingress]\ntrusted_proxies = ['*']", "is not an address or a subnet"),
        ("[ingress.args]\n'--entrypoints.WEB.address' = ':80'", "itself"),
        ("[ingress.args]\n'log.level' = 1\n'log.Level' = 2", "is set twice"),
        (
            "[monitoring]\nexpose_metrics = true\n[scheduler.args]\nbind-address = '0.0.0.0'",
            "needs the same port",
        ),
        ("[kubelet.env]\n'A=B' = 1", "is not a variable's name"),
        ("[kubelet.env]\nA = \"1\\nUser=nobody\"", "line break"),
        ("[etcd.env]\nETCD_FORCE_NEW_CLUSTER = true", "may conflict"),
    ] {
        let problems = parse_inventory(&format!("{EXAMPLE_INVENTORY}\n{settings}\n")).unwrap_err();
        assert!(
            problems.iter().any(|problem| problem.reason.contains(expected_reason)),
            "{settings}: {problems:?}"
        );
    }
}

#[test]
fn syntax_errors_name_the_invalid_character() {
    let cases = [
        (EXAMPLE_INVENTORY.replace("name = ", "name\u{a0}= "), "U+00A0"),
        (EXAMPLE_INVENTORY.replace("\"prod\"", "“prod”"), "U+201C"),
        (format!("```toml\n{EXAMPLE_INVENTORY}```\n"), "Markdown"),
        (EXAMPLE_INVENTORY.replace("\"prod\"", "\"prod”"), "U+201D"),
        (EXAMPLE_INVENTORY.replace("name = ", "name\u{3000}= "), "U+3000"),
        (format!("{EXAMPLE_INVENTORY}\u{feff}[backup]\n"), "U+FEFF"),
        (format!("{EXAMPLE_INVENTORY}\u{1a}"), "U+001A"),
        (EXAMPLE_INVENTORY.replace('\n', "\r") + "\n", "carriage return"),
        (EXAMPLE_INVENTORY.replace('\n', "\r\r\n"), "carriage return"),
    ];
    for (text, cause) in cases {
        assert!(parse_inventory(&text).unwrap_err()[0].reason.contains(cause), "{cause}");
    }
}

#[test]
fn a_backtick_in_a_comment_or_string_is_not_reported_as_the_cause() {
    for value in ["prod # see `kprov init`", "\"`prod`\" extra"] {
        let problems = parse_inventory(&EXAMPLE_INVENTORY.replace("\"prod\"", value)).unwrap_err();
        assert_eq!(problems[0].fix, "correct the TOML here", "{problems:?}");
    }
}

#[test]
fn an_error_in_a_file_with_cr_line_ends_has_its_line_number_and_no_excerpt() {
    let invalid = EXAMPLE_INVENTORY.replace("\"1.37.4\"", "\"1.37\"");
    let mut expected = parse_inventory(&invalid).unwrap_err();
    // Expect the same error as with LF line endings, but without the `span` that selects the excerpt.
    assert!(expected[0].line > 1 && expected[0].span.take().is_some());
    assert_eq!(parse_inventory(&invalid.replace('\n', "\r")).unwrap_err(), expected);
}

#[test]
fn ignored_kubelet_settings_are_rejected_with_their_replacement() {
    let settings = [
        ("args.node-labels = 'disk=ssd'", "`labels`"),
        ("args.--register-with-taints = 'gpu:NoSchedule'", "`taints`"),
        ("config.registerWithTaints = [{ key = 'gpu', effect = 'NoSchedule' }]", "`taints`"),
    ];
    for (setting, replacement) in settings {
        let problems =
            parse_inventory(&format!("{EXAMPLE_INVENTORY}\n[groups.special.kubelet]\n{setting}\n"))
                .unwrap_err();
        assert!(problems.iter().any(|problem| problem.fix.contains(replacement)), "{problems:?}");
    }
}

#[test]
fn a_node_range_expands_up_to_the_node_limit() {
    let build_inventory_with_range = |count| {
        let base_inventory = EXAMPLE_INVENTORY.replace("10.244.0.0/16", "10.128.0.0/9");
        format!(
            "{base_inventory}\n[[nodes]]\nname = \"n001\"\naddress = \"198.18.0.1\"\nroles = [\"worker\"]\ncount = {count}\n"
        )
    };
    let last_node = &parse_cluster(&build_inventory_with_range(200)).nodes[&"n200".parse().unwrap()];
    assert_eq!(last_node.address.to_string(), "198.18.0.200");
    // The example inventory already has 5 nodes, which count towards `MAX_NODES`.
    assert_eq!(parse_cluster(&build_inventory_with_range(MAX_NODES - 5)).nodes.len(), MAX_NODES);
    assert!(
        parse_inventory(&build_inventory_with_range(MAX_NODES - 4)).unwrap_err()[0]
            .reason
            .contains("at most 10000 nodes")
    );
}

/// TOML syntax and edge-case values that the mutation test inserts into the example inventory.
const MUTATION_FRAGMENTS: &[&str] = &[
    "\"",
    "'",
    "[",
    "]",
    "{",
    "}",
    "=",
    ",",
    ".",
    "\n",
    "#",
    "\\",
    "0",
    "-1",
    "é",
    "\0",
    "99999999999",
    "true",
    "[[nodes]]\n",
    "/",
    " ",
];

proptest! {
    #![proptest_config(crate::build_proptest_config(600))]

    #[test]
    fn a_mutated_inventory_renders_or_is_rejected_with_a_line_and_a_fix(
        edits in prop::collection::vec((any::<Index>(), 0..12_usize, prop::sample::select(MUTATION_FRAGMENTS)), 1..4),
    ) {
        let mut text: String = EXAMPLE_INVENTORY.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect();
        // Each edit replaces up to `length` bytes at `position` with `fragment`.
        for (position, length, fragment) in edits {
            let start = text.floor_char_boundary(position.index(text.len()));
            text.replace_range(start..text.floor_char_boundary(start + length), fragment);
        }
        match parse_inventory(&text) {
            Ok(inventory) => prop_assert_eq!(kprov::role::build_probe_specs(&inventory.cluster).unwrap().len(), inventory.cluster.nodes.len()),
            Err(problems) => prop_assert!(!problems.is_empty() && problems.iter().all(|problem| problem.line > 0 && !problem.fix.is_empty())),
        }
    }

    #[test]
    fn node_order_does_not_affect_the_parsed_cluster(nodes in Just((1..9_u8).collect::<Vec<_>>()).prop_shuffle(), master_count in 1..5_u8) {
        let build_inventory = |nodes: &[u8]| {
            let build_node_entry = |number: &u8| {
                let roles = if *number <= master_count { "'etcd', 'master'" } else { "'worker'" };
                format!("[[nodes]]\nname = 'n{number}'\naddress = '192.0.2.{number}'\nroles = [{roles}]\n")
            };
            format!("[cluster]\nname = 'c'\nkubernetes = '1.37.4'\n{}", nodes.iter().map(build_node_entry).collect::<String>())
        };
        let [shuffled, sorted] = [&nodes[..], &[1, 2, 3, 4, 5, 6, 7, 8]].map(|nodes| parse_cluster(&build_inventory(nodes)));
        prop_assert_eq!(format!("{shuffled:?}"), format!("{sorted:?}"));
    }
}

#[test]
fn a_scheduler_flag_changes_master_files_but_not_node_init_files() {
    let changed = parse_cluster(&format!("{EXAMPLE_INVENTORY}\n[scheduler.args]\nv = 2\n"));
    assert_eq!(render_role(&changed, "m1", None), render_role(&parse_cluster(EXAMPLE_INVENTORY), "m1", None));
    assert_ne!(
        render_role(&changed, "m1", Some(Role::Master)),
        render_role(&parse_cluster(EXAMPLE_INVENTORY), "m1", Some(Role::Master))
    );
}
