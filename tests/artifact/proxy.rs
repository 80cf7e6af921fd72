//! `kprov bundle` through a real HTTP proxy. It runs as a subprocess, because proxies are set in the environment.

use std::process::Command;

use super::{
    subprocess::{self, CommandResult},
    upstream::Proxy,
    *,
};

fn run_bundle(workspace: &Workspace, variables: &[(&str, &str)]) -> CommandResult {
    let directory = tempfile::tempdir().unwrap();
    fs::write(workspace.dir.path().join("inventory.toml"), workspace.format_inventory()).unwrap();
    let mut command = Command::new(subprocess::get_kprov_path());
    command.env_clear().env("HOME", directory.path()).envs(variables.iter().copied());
    command.args(["bundle", "inventory.toml", "-o"]).arg(directory.path().join("bundle"));
    subprocess::run_command(command.current_dir(&workspace.dir))
}

/// Creates a workspace whose images all reference the loopback registry, so no pull falls back to a public one.
fn create_workspace(upstream: &Upstream) -> Workspace {
    let mut workspace = Workspace::new(upstream.build_inventory_tables());
    let host = upstream.registry.host();
    for (component, image) in [
        ("pause", "pause:1.9.3"),
        ("coredns", "coredns/coredns:v1.9.3"),
        ("haproxy", "library/haproxy:1.9.3-alpine"),
        ("traefik", "library/traefik:v1.9.3"),
        ("busybox", "library/busybox:1.9.3"),
    ] {
        workspace.remove_settings(&format!("components.{component}.version"));
        workspace.add_artifacts_setting(&format!("components.{component}.image = '{host}/{image}'"));
    }
    workspace.tables += &format!("mirrors = ['{}']\n", upstream.registry.url());
    workspace
}

#[test]
fn https_downloads_and_pulls_are_tunnelled() {
    let (upstream, proxy) = (Upstream::start_with_tls(create_small_bundle().path()), Proxy::start());
    run_bundle(&create_workspace(&upstream), &[("HTTPS_PROXY", &proxy.url_with_password(Proxy::PASSWORD))])
        .assert_success();
    for url in [upstream.web.url(), upstream.registry.url()] {
        assert!(proxy.read_log().contains(&url.replace("https://", "CONNECT ")), "{}", proxy.read_log());
    }
}

#[test]
fn http_downloads_and_pulls_are_forwarded_across_redirects() {
    let (upstream, proxy) = (Upstream::start(create_small_bundle().path()), Proxy::start());
    run_bundle(&create_workspace(&upstream), &[("http_proxy", &proxy.url_with_password(Proxy::PASSWORD))])
        .assert_success();
    for url in [upstream.web.url() + "/assets/dl.k8s.io/", upstream.registry.url() + "/v2/pause/blobs/"] {
        assert!(proxy.read_log().contains(&format!("GET {url}")), "{}", proxy.read_log());
    }
}

#[test]
fn no_proxy_bypasses_the_proxy() {
    let (upstream, proxy) = (Upstream::start_with_tls(create_small_bundle().path()), Proxy::start());
    let variables =
        [("HTTPS_PROXY", &*proxy.url_with_password(Proxy::PASSWORD)), ("NO_PROXY", "127.0.0.0/8")];
    run_bundle(&create_workspace(&upstream), &variables).assert_success();
    assert!(!proxy.read_log().contains("CONNECT 127"), "{}", proxy.read_log());
}

#[test]
fn rejected_proxy_credentials_are_reported_without_the_password() {
    let (upstream, proxy) = (Upstream::start_with_tls(create_small_bundle().path()), Proxy::start());
    for url in [proxy.url_without_credentials(), proxy.url_with_password("hunter2")] {
        let output = run_bundle(&create_workspace(&upstream), &[("HTTPS_PROXY", &url)]);
        output
            .assert_exit_status(1)
            .assert_contains("tunnel")
            .assert_contains("HTTPS_PROXY")
            .assert_not_contains("hunter2");
    }
}

#[test]
fn missing_proxy_credentials_are_reported_for_http_servers_and_registries() {
    let (upstream, proxy) = (Upstream::start(create_small_bundle().path()), Proxy::start());
    let mut workspace = create_workspace(&upstream);
    let variables = [("HTTP_PROXY", &*proxy.url_without_credentials())];
    run_bundle(&workspace, &variables)
        .assert_exit_status(1)
        .assert_contains("407")
        .assert_contains("user:password@");

    // With the binaries on an HTTPS server, only the registry's requests reach the proxy.
    let tls_upstream = Upstream::start_with_tls(create_small_bundle().path());
    workspace.tables = workspace.tables.replace(&upstream.web.url(), &tls_upstream.web.url());
    workspace.add_artifacts_setting(
        tls_upstream.build_inventory_tables().lines().find(|line| line.starts_with("ca =")).unwrap(),
    );
    run_bundle(&workspace, &variables)
        .assert_exit_status(1)
        .assert_contains("the proxy requires credentials")
        .assert_contains("user:password@");
}
