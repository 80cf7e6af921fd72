//! Third-party manifests. `KPROV_SAMPLES` names a directory with `gateway-api-standard.yaml` (Gateway API's
//! standard CRDs), `traefik-crds.yaml`, `local-path-storage.yaml`, and any other manifests. If it is unset, this scenario is
//! skipped.

use std::{fs, path::PathBuf};

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table},
    subprocess::retry_until_success,
};

crate::scenario![
    an_http_route_serves_a_page_through_traefik,
    a_middleware_applies_to_an_ingress_route,
    the_api_server_accepts_every_sample
];

pub fn get_samples_directory() -> Option<PathBuf> {
    std::env::var_os("KPROV_SAMPLES").map(Into::into)
}

fn create_lab() -> Lab {
    let crds = get_samples_directory().unwrap().join("gateway-api-standard.yaml");
    Lab::with_inventory(&format!(
        "{}{}[[addons]]\nname = 'gateway-api'\nmanifests = [{crds:?}]\n",
        format_cluster_tables(CURRENT_VERSION),
        format_node_table("m1", "etcd master worker ingress")
    ))
}

fn an_http_route_serves_a_page_through_traefik(lab: &Lab) {
    let route = "{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: hello}, spec: {hostnames: [route.example.com],
        parentRefs: [{name: traefik, namespace: kube-system}], rules: [{backendRefs: [{name: hello, port: 80}]}]}}";
    lab.deploy();
    lab.deploy_hello_app();
    lab.run_kubectl("delete ingress hello").assert_success();
    lab.apply_manifest(route).assert_success();
    crate::subprocess::wait_until("the Ingress stops serving", || {
        lab.fetch_page("other.example.com").status != 0
    });
    retry_until_success(|| lab.fetch_page("route.example.com")).assert_contains("Hello from");
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
    lab.run_kubectl(
        "wait -n kube-system gateway traefik --for jsonpath={.status.addresses[0].value}=192.0.2.11",
    )
    .assert_success();
}

fn a_middleware_applies_to_an_ingress_route(lab: &Lab) {
    let crds = get_samples_directory().unwrap().join("traefik-crds.yaml");
    lab.append_to_inventory(&format!("[[addons]]\nname = 'traefik-crds'\nmanifests = [{crds:?}]\n"));
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    let objects = "---
{apiVersion: traefik.io/v1alpha1, kind: Middleware, metadata: {name: index}, spec: {replacePath: {path: /index.html}}}
---
{apiVersion: traefik.io/v1alpha1, kind: IngressRoute, metadata: {name: hello}, spec: {routes: [
  {match: 'Host(`crd.example.com`)', middlewares: [{name: index}], services: [{name: hello, port: 80}]}]}}";
    lab.apply_manifest(objects).assert_success();
    retry_until_success(|| {
        lab.run_shell("m1", "curl -sSf -H 'Host: crd.example.com' http://192.0.2.11/absent")
    })
    .assert_contains("Hello from");
}

/// The lab cannot pull the samples' images, so this step checks only that the manifests apply.
fn the_api_server_accepts_every_sample(lab: &Lab) {
    let files = fs::read_dir(get_samples_directory().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let mut names = Vec::new();
    for file in files.filter(|file| {
        file.extension().is_some_and(|extension| extension != "md")
            && !file.ends_with("gateway-api-standard.yaml")
            && !file.ends_with("traefik-crds.yaml")
    }) {
        names.push(file.file_stem().unwrap().to_str().unwrap().trim_end_matches("-storage").to_owned());
        lab.append_to_inventory(&format!(
            "[[addons]]\nname = '{}'\nmanifests = [{file:?}]\ntimeout = '1m'\n",
            names[names.len() - 1]
        ));
    }
    let deploy_output = lab.run_kprov("deploy lab.toml").combined_output();
    assert!(names.iter().all(|name| deploy_output.contains(&format!(" {name}: done"))), "{deploy_output}");
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
    lab.run_kubectl("get storageclass").assert_success().assert_contains("local-path (default)");
}
