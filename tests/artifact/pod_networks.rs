//! `kprov bundle` with Calico and Cilium, whose manifests, chart and images are fixtures on loopback.

use serde_json::Value;

use super::*;

/// Runs `kprov bundle`, and returns the names of the bundle's images from quay.io.
fn list_bundled_images(upstream: &Upstream, plugin: &str, version: &str, source_url: &str) -> Vec<String> {
    let mut workspace = Workspace::new(upstream.build_inventory_tables());
    workspace.add_artifacts_setting(&format!("mirrors.'{source_url}' = '{}/{plugin}'", upstream.web.url()));
    if plugin == "cilium" {
        workspace.add_artifacts_setting("components.helm.version = '1.9.3'");
    }
    workspace.tables += &format!(
        "[registries.'quay.io']\nmirrors = ['{}']\n[network]\nplugin = '{plugin}'\n\
         [[addons]]\nname = '{plugin}'\nversion = '{version}'\n",
        upstream.registry.url()
    );
    let home = workspace.dir.path();
    fs::write(home.join("inventory.toml"), workspace.format_inventory()).unwrap();
    let mut command = subprocess::build_kprov_command(home);
    // If the mirror lacks an image, the request to quay.io ends at a closed loopback port.
    command.env("KPROV_CACHE_DIR", &workspace.cache).env("HTTPS_PROXY", "http://127.0.0.1:1");
    subprocess::run_command(command.args(["bundle", "inventory.toml", "-o", "bundle", "--arch", "amd64"]))
        .assert_success();
    let index: Value = serde_json::from_slice(&fs::read(home.join("bundle/bundle.json")).unwrap()).unwrap();
    let images = index["artifacts"].as_array().unwrap().iter().filter_map(|entry| entry["image"].as_str());
    let mut names: Vec<String> =
        images.filter_map(|image| Some(image.strip_prefix("quay.io/")?.into())).collect();
    names.sort();
    names
}

fn push_image(upstream: &Upstream, name: &str) {
    let (repository, tag) = name.split_once(':').unwrap();
    upstream.registry.push(repository, tag, vec![(Arch::Amd64, build_image(name, Arch::Amd64))]);
}

#[test]
fn a_bundle_contains_the_images_that_the_tigera_operator_deploys() {
    let (upstream, _) = start_small_upstream();
    let expected = [
        "calico/calico:v3.33.1",
        "calico/node:v3.33.1",
        "calico/third-party-cni-plugins:v3.33.1",
        "tigera/operator:v1.44.1",
    ];
    for name in expected {
        push_image(&upstream, name);
    }
    let directory = upstream.web.root().join("calico/v3.33.1/manifests");
    fs::create_dir_all(&directory).unwrap();
    let operator_manifest = "{apiVersion: v1, kind: Pod, metadata: {name: operator},
        spec: {containers: [{image: 'quay.io/tigera/operator:v1.44.1'}]}}";
    fs::write(directory.join("tigera-operator.yaml"), operator_manifest).unwrap();
    fs::write(directory.join("v1_crd_projectcalico_org.yaml"), "").unwrap();
    let source_url = "https://raw.githubusercontent.com/projectcalico/calico";
    assert_eq!(list_bundled_images(&upstream, "calico", "3.33.1", source_url), expected);
}

#[test]
fn a_bundle_contains_the_images_of_the_cilium_chart_by_digest() {
    let (upstream, _) = start_small_upstream();
    let [agent_digest, operator_digest] = ["cilium/cilium", "cilium/operator-generic"].map(|repository| {
        push_image(&upstream, &format!("{repository}:v1.19.5"));
        upstream.registry.get_tag_digest(repository, "v1.19.5")
    });
    let values = json!({
        "image": { "repository": "quay.io/cilium/cilium", "tag": "v1.19.5", "digest": agent_digest, "useDigest": true },
        "operator": { "enabled": true, "image": {
            "repository": "quay.io/cilium/operator", "tag": "v1.19.5", "genericDigest": operator_digest, "useDigest": true,
        } },
    });
    let directory = upstream.web.root().join("cilium");
    fs::create_dir_all(&directory).unwrap();
    let chart = upstream::build_tar_gz([("cilium/values.yaml".into(), values.to_string().into_bytes())]);
    fs::write(directory.join("chart.tgz"), chart).unwrap();
    fs::write(directory.join("index.yaml"), "entries: {cilium: [{version: 1.19.5, urls: [chart.tgz]}]}")
        .unwrap();
    let version = Some("1.9.3".parse().unwrap());
    let helm = Artifact {
        name: "helm".into(),
        arch: Arch::Amd64,
        version,
        digest: Digest::compute(""),
        image: None,
    };
    upstream.publish(
        &helm,
        &upstream::build_tar_gz([("linux-amd64/helm".into(), build_fake_binary("helm", Arch::Amd64))]),
    );
    let expected =
        [format!("cilium/cilium@{agent_digest}"), format!("cilium/operator-generic@{operator_digest}")];
    assert_eq!(list_bundled_images(&upstream, "cilium", "1.19.5", "https://helm.cilium.io"), expected);
}
