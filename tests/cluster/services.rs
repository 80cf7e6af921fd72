//! The settings of CoreDNS, Traefik and metrics. These are steps of the `hosts` scenario, whose ingress node is w1.

use std::{fs::File, process::Command};

use crate::{
    hosts::{EXTERNAL_ADDRESS, start_name_server},
    lab::{Lab, format_node_table},
    subprocess::{CommandResult, retry_until_success, run_command},
};

/// An app whose page `/cgi-bin/echo` shows the size of the request body and the client's address.
const ECHO_APP: &str = r#"
apiVersion: v1
kind: Pod
metadata: { name: echo, labels: { app: echo } }
spec:
  containers:
    - name: web
      image: BUSYBOX
      command:
        - sh
        - -ec
        - |
          mkdir /tmp/cgi-bin
          cat >/tmp/cgi-bin/echo <<'END'
          #!/bin/sh
          size=$(head -c "${CONTENT_LENGTH:-0}" | wc -c)
          printf 'Content-Type: text/plain\r\n\r\n%s bytes from %s.\n' "$size" "$HTTP_X_FORWARDED_FOR"
          END
          chmod +x /tmp/cgi-bin/echo
          exec httpd -f -p 8080 -h /tmp
---
apiVersion: v1
kind: Service
metadata: { name: echo }
spec: { selector: { app: echo }, ports: [{ port: 80, targetPort: 8080 }] }
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: { name: echo }
spec:
  rules:
    - host: echo.example.com
      http: { paths: [{ path: /, pathType: Prefix, backend: { service: { name: echo, port: { number: 80 } } } }] }
"#;

/// Sends a body for longer than Traefik's own default timeout of 60 s.
const SLOW_UPLOAD_SCRIPT: &str = r"exec >/run/slow-upload.log 2>&1 3<>/dev/tcp/192.0.2.21/80
printf 'POST /cgi-bin/echo HTTP/1.0\r\nHost: echo.example.com\r\nContent-Length: 13\r\n\r\n' >&3
for _ in $(seq 13); do sleep 5; printf x >&3; done
cat <&3
";

const SETTINGS: &str = r#"
[dns]
upstreams = ["192.0.2.22"]
zones = { "corp.example" = ["192.0.2.11:53"] }
hosts = { "printer.corp.example" = "203.0.113.8", "nas.example" = "203.0.113.9" }
replicas = 1
resources.limits = { memory = "300Mi", cpu = 1 }

[ingress]
default_certificate = { certificate = "tls.crt", key = { file = "tls.key" } }
redirect_https = true
trusted_proxies = ["192.0.2.22"]
proxy_protocol = true
access_log = true
metrics = true
args = { "log.level" = "INFO" }
"#;

/// Selects the Services by the label and the port names that kube-prometheus uses.
const PROMETHEUS_CONFIG: &str = "
global: { scrape_interval: 2s }
scrape_configs:
  - job_name: components
    kubernetes_sd_configs: [{ role: endpointslice, kubeconfig_file: /run/admin.conf }]
    authorization: { credentials_file: /run/token }
    tls_config: { ca_file: /etc/kubernetes/pki/ca.crt }
    relabel_configs:
      - { source_labels: [__meta_kubernetes_endpointslice_port_name], regex: '(https?)-metrics', action: keep }
      - { source_labels: [__meta_kubernetes_endpointslice_port_name], regex: '(https?)-metrics', target_label: __scheme__ }
      - { source_labels: [__meta_kubernetes_service_label_app_kubernetes_io_name], target_label: job }
";

/// Requests the echo page from `node`, with the curl `options`.
fn fetch_echo(lab: &Lab, node: &str, scheme: &str, options: &str) -> CommandResult {
    let curl = "curl -sSf -m5 --connect-to echo.example.com::192.0.2.21:";
    lab.run_shell(node, &format!("{curl} {options} {scheme}://echo.example.com/cgi-bin/echo"))
}

#[track_caller]
fn assert_resolves(lab: &Lab, name: &str, expected_address: &str) {
    retry_until_success(|| lab.run_kubectl(&format!("exec echo -- nslookup -type=a {name}.")))
        .assert_contains(expected_address);
}

/// Also starts the upload for [`a_slow_upload_outlasts_the_default_timeout`]. The steps in between must not disrupt
/// Traefik.
pub fn an_ingress_shows_its_address_and_passes_the_client_address(lab: &Lab) {
    lab.apply_manifest(ECHO_APP).assert_success();
    lab.run_kubectl(
        "wait ingress echo --for jsonpath={.status.loadBalancer.ingress[0].ip}=192.0.2.21 --timeout 1m",
    )
    .assert_success();
    crate::subprocess::wait_until("the echo app answers", || {
        fetch_echo(lab, "w2", "http", "").stdout.contains("bytes")
    });
    fetch_echo(lab, "w2", "http", "-H 'X-Forwarded-For: 203.0.113.1'")
        .assert_contains("0 bytes from 192.0.2.22.");
    lab.upload_file("w2", "/run/slow-upload.sh", SLOW_UPLOAD_SCRIPT);
    lab.run_shell("w2", "systemd-run -q -u slow-upload bash /run/slow-upload.sh").assert_success();
}

pub fn a_slow_upload_outlasts_the_default_timeout(lab: &Lab) {
    lab.run_shell(
        "w2",
        "while systemctl -q is-active slow-upload; do sleep 1; done; cat /run/slow-upload.log",
    )
    .assert_contains("13 bytes");
}

pub fn dns_and_ingress_settings_apply_to_a_live_cluster(lab: &Lab) {
    start_name_server(lab, "m1", "192.0.2.11", "0.0.0.0/0", "wiki.corp.example");
    let create_pair =
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=shop -addext subjectAltName=DNS:*.example.com";
    let script =
        format!("{create_pair} -keyout tls.key -out tls.crt; {create_pair} -keyout other.key -out other.crt");
    run_command(Command::new("sh").args(["-ec", &script]).current_dir(lab.home())).assert_success();
    lab.append_to_inventory(&SETTINGS.replace("tls.key", "other.key"));
    lab.run_kprov("deploy lab.toml --yes")
        .assert_exit_status(1)
        .assert_contains("does not match its first certificate");
    lab.edit_inventory("other.key", "tls.key");
    let key_line = lab.read_file("tls.key").lines().nth(2).unwrap().to_owned();
    lab.run_kprov("plan lab.toml")
        .assert_success()
        .assert_contains("redirections")
        .assert_not_contains(&key_line);
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    lab.run_kprov("plan lab.toml --exit-code").assert_success();

    for (name, expected_address) in [
        ("wiki.corp.example", EXTERNAL_ADDRESS),
        ("registry.k8s.io", EXTERNAL_ADDRESS),
        ("printer.corp.example", "203.0.113.8"),
        ("nas.example", "203.0.113.9"),
    ] {
        assert_resolves(lab, name, expected_address);
    }
    lab.run_kubectl("get -n kube-system deployment coredns -o jsonpath={.spec.replicas}{..resources}")
        .assert_contains(r#"1{"limits":{"cpu":"1","memory":"300Mi"},"requests":{"cpu":"100m""#);

    fetch_echo(lab, "w2", "http", "-w %{redirect_url}")
        .assert_contains("https://echo.example.com/cgi-bin/echo");
    ["m1", "w2"]
        .into_iter()
        .for_each(|node| lab.upload_file(node, "/run/tls.crt", &lab.read_file("tls.crt")));
    let forwarded = "--cacert /run/tls.crt -H 'X-Forwarded-For: 203.0.113.1'";
    fetch_echo(lab, "w2", "https", forwarded).assert_contains("from 203.0.113.1, 192.0.2.22.");
    fetch_echo(lab, "m1", "https", forwarded).assert_contains("from 192.0.2.11.");
    fetch_echo(lab, "w2", "https", "--cacert /run/tls.crt --haproxy-protocol")
        .assert_contains("from 192.0.2.22.");
    lab.run_kubectl("logs -n kube-system daemonset/traefik")
        .assert_contains("\"RequestHost\":\"echo.example.com\"");
    let address = lab.run_kubectl("get -n kube-system pods -l k8s-app=traefik -o jsonpath={..podIP}").stdout;
    lab.run_shell("w1", &format!("curl -sSf http://{address}:8080/metrics"))
        .assert_contains("traefik_entrypoint_requests_total");
}

pub fn invalid_settings_are_rolled_back(lab: &Lab) {
    let inventory = lab.read_file("inventory.toml");
    lab.edit_inventory("log.level", "log.levle");
    lab.edit_inventory("\"corp.example\" =", "\"custom.example\" = [\"192.0.2.11\"], \"corp.example\" =");
    // CoreDNS refuses a zone that is defined twice.
    lab.run_kubectl(
        "create -n kube-system configmap coredns-custom '--from-literal=a.server=custom.example:53 {\n}'",
    )
    .assert_success();
    let result = lab.run_kprov("deploy lab.toml --yes --json").assert_exit_status(1).json();
    for (row, expected_detail) in [("ingress", "levle"), ("dns", "custom.example")] {
        let error = &crate::lab::find_cluster_row(&result, row)["error"];
        assert!(error["code"] == "rolled_back" && error.to_string().contains(expected_detail), "{result:#}");
    }
    retry_until_success(|| fetch_echo(lab, "w2", "https", "--cacert /run/tls.crt"));
    assert_resolves(lab, "wiki.corp.example", EXTERNAL_ADDRESS);
    lab.set_inventory(&inventory);
    lab.run_kprov("plan lab.toml --exit-code").assert_success();

    lab.edit_inventory(SETTINGS, "");
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    fetch_echo(lab, "w2", "http", "").assert_contains("0 bytes");
    lab.run_kubectl("get -n kube-system secrets").assert_not_contains("traefik");
}

pub fn prometheus_scrapes_the_components_and_outsiders_cannot(lab: &Lab) {
    let before = lab.map_nodes(Lab::snapshot_processes);
    lab.append_to_inventory("[monitoring]\nexpose_metrics = true\n");
    lab.deploy();
    assert_eq!(lab.map_nodes(Lab::snapshot_processes), before);
    lab.run_kprov("plan lab.toml --exit-code").assert_success();

    lab.run_kubectl(
        "create clusterrolebinding metrics --clusterrole system:monitoring --serviceaccount default:default",
    )
    .assert_success();
    lab.upload_file("w2", "/run/token", &lab.run_kubectl("create token default").assert_success().stdout);
    lab.upload_file("w2", "/run/admin.conf", &lab.run_shell("m1", "cat /etc/kubernetes/admin.conf").stdout);
    lab.upload_file("w2", "/run/prometheus.yml", PROMETHEUS_CONFIG);
    let tools = run_command(&mut Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/test-tools")))
        .assert_success();
    let binary = File::open(format!("{}/prometheus", tools.stdout.trim())).unwrap();
    run_command(
        lab.build_command("lab exec lab.toml w2 -- install /dev/stdin /srv/prometheus").stdin(binary),
    )
    .assert_success();
    lab.run_shell(
        "w2",
        "systemd-run -q /srv/prometheus --config.file /run/prometheus.yml --storage.tsdb.path /srv/data",
    )
    .assert_success();
    for (job, target_count) in [("etcd", 1), ("controller-manager", 1), ("scheduler", 1), ("proxy", 3)] {
        let query = format!("query=sum(up{{job=\"kube-{job}\"}}) == {target_count}");
        let script =
            format!("curl -sS http://127.0.0.1:9090/api/v1/query --data-urlencode '{query}' | grep value");
        retry_until_success(|| lab.run_shell("w2", &script));
    }
    lab.run_shell("w2", "pkill prometheus").assert_success();
    lab.run_kubectl("exec echo -- wget -qO- http://192.0.2.11:2381/metrics")
        .assert_contains("etcd_server_has_leader");

    let inventory = lab.read_file("inventory.toml");
    lab.append_to_inventory(&format_node_table("c1", "worker"));
    lab.set_inventory(&inventory);
    for url in [
        "http://192.0.2.11:2381",
        "http://192.0.2.11:10249",
        "https://192.0.2.11:10257",
        "https://192.0.2.11:10259",
    ] {
        let script = format!("curl -skm5 -o /dev/null -w %{{http_code}} {url}/healthz");
        assert_eq!(lab.run_shell("c1", &script).stdout, "000", "{url}");
        assert_ne!(lab.run_shell("w2", &script).stdout, "000", "{url}");
    }
}
