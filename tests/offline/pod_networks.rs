//! The images and scheduling of Calico and Cilium.

use std::{collections::BTreeSet, sync::Arc};

use flate2::{Compression, write::GzEncoder};
use kprov::{
    model::Result,
    resource::addon::{Addon, AddonSource},
    role::AddonDefinitions,
};
use serde_json::{Value, json};

use crate::fixtures::parse_cluster;

const OPERATOR_MANIFEST: &str = "{apiVersion: apps/v1, kind: Deployment, metadata: {name: operator},
    spec: {template: {spec: {containers: [{image: 'example.com/operator:v1'}]}}}}";
const CRD_MANIFEST: &str = "{apiVersion: v1, kind: ConfigMap, metadata: {name: crds}}";
const CILIUM_VALUES: &str = "
image: {override: ~, repository: example.com/agent, tag: v1, digest: 'sha256:a', useDigest: true}
l7Proxy: true
envoy:
  enabled: ~
  image: {repository: example.com/envoy, tag: v2-1234, digest: 'sha256:e', useDigest: true}
operator:
  enabled: true
  image: {repository: example.com/operator, suffix: '', tag: v1, genericDigest: 'sha256:g', awsDigest: 'sha256:w', useDigest: true}
hubble:
  enabled: true
  relay: {enabled: false, image: {repository: example.com/relay, tag: v1, digest: '', useDigest: false}}
";

/// An inventory with one master and the given plugin, followed by `tables`.
fn build_inventory(plugin: &str, tables: &str) -> String {
    format!(
        "cluster = {{ name = 'test', kubernetes = '1.34.3' }}\nnetwork.plugin = '{plugin}'\n\
         [[nodes]]\nname = 'm1'\naddress = '192.0.2.11'\nroles = ['etcd', 'master']\n{tables}"
    )
}

fn pack_chart() -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (path, text) in [("cilium/charts/sub/values.yaml", "{}"), ("cilium/values.yaml", CILIUM_VALUES)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

fn load_addons(definitions: &AddonDefinitions, chart: &[u8]) -> Vec<Addon> {
    let documents = definitions.list_remotes().into_iter().map(|remote| {
        let contents = match remote.to_key() {
            key if key.ends_with("tigera-operator.yaml") => OPERATOR_MANIFEST.as_bytes(),
            key if key.ends_with(".yaml") => CRD_MANIFEST.as_bytes(),
            _ => chart,
        };
        (remote.to_key(), Arc::from(contents))
    });
    definitions.load(&documents.collect(), &Default::default(), &BTreeSet::new()).unwrap()
}

fn list_images(plugin: &str, addon_keys: &str, chart: &[u8]) -> Result<Vec<String>> {
    let cluster =
        parse_cluster(&build_inventory(plugin, &format!("[[addons]]\nname = '{plugin}'\n{addon_keys}")));
    let definitions = AddonDefinitions::from_cluster(&cluster)?;
    Ok(definitions.list_images(&load_addons(&definitions, chart))?.into_iter().collect())
}

#[test]
fn calico_lists_the_images_and_crds_of_its_version() {
    let per_component_images = "apiserver cni kube-controllers node pod2daemon-flexvol typha";
    for (keys, version, names, crds) in [
        ("", "3.32.3", per_component_images, "v1_crd_projectcalico_org.yaml"),
        ("version = 'v3.31.7'", "3.31.7", per_component_images, "operator-crds.yaml"),
        (
            "version = '3.33.1'",
            "3.33.1",
            "calico node third-party-cni-plugins",
            "v1_crd_projectcalico_org.yaml",
        ),
    ] {
        let mut expected = vec!["example.com/operator:v1".to_owned()];
        expected.extend(names.split(' ').map(|name| format!("quay.io/calico/{name}:v{version}")));
        assert_eq!(list_images("calico", keys, &[]).unwrap(), expected);
        let cluster =
            parse_cluster(&build_inventory("calico", &format!("[[addons]]\nname = 'calico'\n{keys}")));
        let url = AddonDefinitions::from_cluster(&cluster).unwrap().list_remotes()[0].to_key();
        assert!(url.ends_with(&format!("/v{version}/manifests/{crds}")), "{url}");
    }
}

#[test]
fn cilium_lists_the_images_that_its_values_enable() {
    let (agent, envoy) = ("example.com/agent:v1@sha256:a", "example.com/envoy:v2-1234@sha256:e");
    let operator = "example.com/operator-generic:v1@sha256:g";
    let cases: [(&str, &[&str]); 8] = [
        ("", &[agent, envoy, operator]),
        ("values.l7Proxy = false", &[agent, operator]),
        ("values.envoy.enabled = false", &[agent, operator]),
        ("values.hubble.relay.enabled = true", &[agent, envoy, operator, "example.com/relay:v1"]),
        ("values.hubble = { enabled = false, relay.enabled = true }", &[agent, envoy, operator]),
        ("values.eni.enabled = true", &[agent, envoy, "example.com/operator-aws:v1@sha256:w"]),
        ("values.image = { tag = 'v9', useDigest = false }", &["example.com/agent:v9", envoy, operator]),
        ("values.image.override = 'example.com/custom:1'", &["example.com/custom:1", envoy, operator]),
    ];
    for (keys, expected) in cases {
        assert_eq!(list_images("cilium", keys, &pack_chart()).unwrap(), expected, "{keys}");
    }
}

#[test]
fn an_invalid_cilium_archive_is_an_error() {
    let error = list_images("cilium", "", b"<html>").unwrap_err();
    assert_eq!(error.reason, "cannot read values.yaml from the chart of cilium");
}

#[test]
fn every_cilium_operator_replica_has_a_node_that_it_tolerates() {
    for (node_keys, expected_replicas) in [
        ("roles = ['ingress']", 2),
        ("roles = ['worker']\ntaints = ['spot:PreferNoSchedule']", 2),
        ("roles = ['worker']\ntaints = ['gpu:NoSchedule']", 1),
    ] {
        let node = format!("[[nodes]]\nname = 'n1'\naddress = '192.0.2.21'\n{node_keys}");
        let cluster = parse_cluster(&build_inventory("cilium", &node));
        let addons = load_addons(&AddonDefinitions::from_cluster(&cluster).unwrap(), &[]);
        let AddonSource::Chart(chart) = &addons[0].source else { panic!("cilium is not a chart") };
        let operator = &serde_json::from_slice::<Value>(&chart.values.bytes).unwrap()["operator"];
        assert_eq!(operator["replicas"], expected_replicas, "{node_keys}");
        for role in
            [include_str!("../../roles/master/role.toml"), include_str!("../../roles/ingress/role.toml")]
        {
            let role: toml::Table = role.parse().unwrap();
            let (key, _) = role["taint"].as_str().unwrap().split_once(':').unwrap();
            let toleration = json!({ "key": key, "operator": "Exists" });
            assert!(operator["tolerations"].as_array().unwrap().contains(&toleration), "{key}");
        }
    }
}
