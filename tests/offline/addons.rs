//! The rendering and validation of add-ons and custom roles.

use std::{collections::BTreeSet, fs};

use kprov::{k8s::manifest, resource::addon::AddonSource, role::AddonDefinitions};

use crate::{
    cli::record_transcript,
    fixtures::{EXAMPLE_INVENTORY, parse_cluster},
};

#[test]
fn catalogue_addons_and_network_plugins_match_the_snapshot() {
    let catalogue = "[[addons]]\nname = 'gateway-api'\n[[addons]]\nname = 'local-path'\n[[addons]]\nname = 'metrics-server'\n[[addons]]\nname = 'metallb'\naddresses = ['192.0.2.100/30']\n";
    let plugins = [
        "plugin = 'calico'\nmtu = 1400",
        "plugin = 'calico'\nrouting = 'ipip'",
        "plugin = 'cilium'",
        "plugin = 'cilium'\nrouting = 'direct'\nreplace_kube_proxy = true",
    ];
    let inventories =
        plugins.map(|plugin| EXAMPLE_INVENTORY.replace("[network]", &format!("[network]\n{plugin}")));
    let mut text = String::new();
    for inventory in inventories.into_iter().chain([format!("{EXAMPLE_INVENTORY}{catalogue}")]) {
        let cluster = parse_cluster(&inventory);
        let definitions = AddonDefinitions::from_cluster(&cluster).unwrap();
        let keys: Vec<_> = definitions.list_remotes().iter().map(|remote| remote.to_key()).collect();
        let build_stub_manifest = |(index, key): (usize, &String)| {
            (
                key.clone(),
                format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: download-{index}}}}}")
                    .into_bytes()
                    .into(),
            )
        };
        text += &format!("\n{}\n", keys.join("\n"));
        for addon in definitions
            .load(
                &keys.iter().enumerate().map(build_stub_manifest).collect(),
                &Default::default(),
                &BTreeSet::new(),
            )
            .unwrap()
        {
            match addon.source {
                AddonSource::Chart(chart) => {
                    text += &format!("{}\n", str::from_utf8(&chart.values.bytes).unwrap())
                }
                AddonSource::Objects(set) => set
                    .objects
                    .iter()
                    .filter(|object| object["spec"].is_object())
                    .for_each(|object| text += &format!("{} {}\n", object["kind"], object["spec"])),
            }
        }
    }
    insta::assert_snapshot!(text);
}

#[test]
fn yaml_alias_bombs_and_deep_nesting_are_rejected() {
    let alias_bomb: String = (1..12)
        .map(|index| format!("a{index}: &a{index} [{}]\n", format!("*a{}, ", index - 1).repeat(9)))
        .collect();
    for text in [format!("a0: &a0 x\n{alias_bomb}"), "[".repeat(100_000)] {
        assert_eq!(
            manifest::parse_objects("big.yaml", text.as_bytes(), "default").unwrap_err().reason,
            "big.yaml is not valid YAML"
        );
    }
}

#[test]
fn validate_reports_errors_in_addons_and_custom_roles() {
    let home = tempfile::tempdir().unwrap();
    let build_inventory_with_role =
        |role: &str| EXAMPLE_INVENTORY.replace("[\"worker\"]", &format!("['worker', '{role}']"));
    let build_inventory_with_addon =
        |keys: &str| format!("{EXAMPLE_INVENTORY}[[addons]]\nname = 'shop'\n{keys}\n");
    let chart = "chart = 'oci://example.com/shop'\nversion = '1.0.0'\n";
    let files = [
        ("truncated.yaml", "kind: Secret\nstringData: {password: example\n".into()),
        ("values.yaml", "---\n\nreplicas: 2\n".into()),
        ("roles/typo/role.toml", "[[parts]]\nname = 'a'\nfile = []\n".into()),
        ("roles/decimal/role.toml", "[[parts]]\nname = 'a'\ndirectories = { '/srv/a' = 755 }\n".into()),
        ("roles/reserved/role.toml", "[[parts]]\nname = 'a'\nkeys = ['ca.key']\n".into()),
        (
            "roles/unset/role.toml",
            "\u{feff}[[parts]]\r\nname = 'a'\r\nfiles = [{ path = '/srv/a', template = 'a' }]\r\n".into(),
        ),
        ("roles/unset/a", "{{ node.nmae }}".into()),
        ("1.toml", build_inventory_with_addon("manifests = ['truncated.yaml']")),
        ("2.toml", build_inventory_with_addon("manifests = ['values.yaml']")),
        (
            "3.toml",
            build_inventory_with_addon(
                "chart = 'shop'\nrepository = 'https://charts.example.com'\nafter = ['shop']",
            ),
        ),
        ("4.toml", build_inventory_with_addon("").replace("'shop'", "'metric-server'")),
        ("5.toml", build_inventory_with_role("typo")),
        ("6.toml", build_inventory_with_role("decimal")),
        ("7.toml", build_inventory_with_role("reserved")),
        ("8.toml", build_inventory_with_role("unset")),
        ("generated.yaml", "{apiVersion: batch/v1, kind: Job, metadata: {generateName: migrate-}}".into()),
        ("9.toml", build_inventory_with_addon("manifests = ['generated.yaml']\ntimeout = '20s'")),
        (
            "10.toml",
            build_inventory_with_addon(&format!(
                "{chart}values.database.password = {{ env = 'DB_PASSWORD' }}"
            )),
        ),
        (
            "11.toml",
            build_inventory_with_addon(&format!(
                "{chart}values = [{{ labels = {{ env = 'prod' }}, login = {{ env = 'LOGIN' }} }}]"
            )),
        ),
        ("12.toml", build_inventory_with_addon(&format!("{chart}secret_values.password = 'hush'"))),
        (
            "13.toml",
            build_inventory_with_addon(&format!(
                "{chart}secret_values = {{ 'users[1].token' = {{ env = 'TOKEN' }} }}"
            )),
        ),
        ("git/kustomization.yaml", "resources: ['https://example.com/shop//base?ref=v1']".into()),
        ("14.toml", build_inventory_with_addon("manifests = ['git']")),
        ("nested/base/kustomization.yaml", "resources: [missing.yaml]".into()),
        ("15.toml", build_inventory_with_addon("manifests = ['nested']")),
        ("16.toml", build_inventory_with_addon("manifests = ['nested/base']")),
    ];
    for (name, text) in files {
        fs::create_dir_all(home.path().join(name).parent().unwrap()).unwrap();
        fs::write(home.path().join(name), text).unwrap();
    }
    let commands: Vec<_> = (1..=16).map(|index| format!("validate {index}.toml")).collect();
    let output = record_transcript(home.path(), &commands.iter().map(String::as_str).collect::<Vec<_>>());
    insta::assert_snapshot!(output.replace(home.path().to_str().unwrap(), "."));
}
