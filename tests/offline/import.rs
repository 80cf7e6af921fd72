//! `kprov import ansible` and `kprov import k0sctl`.

use std::fs;

use serde_json::{Value, json};

use crate::{json_output::run_kprov, subprocess::CommandResult};

const ONE_MASTER: &str = "[kube_control_plane]\nm1 ip=192.0.2.1\n[etcd]\nm1\n[kube_node]\nm1\n";

/// A directory with source files, of which the first is imported.
struct Fixture {
    directory: tempfile::TempDir,
    source_name: String,
}

impl Fixture {
    fn new(files: &[(&str, &str)]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = directory.path().join("prod").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Self { directory, source_name: files[0].0.into() }
    }

    fn run_import(&self, flags: &str) -> CommandResult {
        let tool = if self.source_name.starts_with("k0sctl") { "k0sctl" } else { "ansible" };
        run_kprov(self.directory.path(), &format!("import {tool} prod/{} {flags}", self.source_name))
    }

    fn read_output(&self) -> String {
        fs::read_to_string(self.directory.path().join("out.toml")).unwrap()
    }
}

/// Imports `files` and validates the result. Returns the JSON document and the inventory.
#[track_caller]
fn import_valid(files: &[(&str, &str)]) -> (Value, Value) {
    let fixture = Fixture::new(files);
    let document = fixture.run_import("-o out.toml --json").assert_success().json();
    run_kprov(fixture.directory.path(), "validate out.toml").assert_success();
    assert_eq!(document["valid"], true);
    (document, toml::from_str(&fixture.read_output()).unwrap())
}

fn list_omitted_names(document: &Value) -> Vec<&str> {
    let settings = document["omitted"].as_array().unwrap();
    let mut names: Vec<_> = settings.iter().map(|setting| setting["name"].as_str().unwrap()).collect();
    names.sort_unstable();
    names
}

#[test]
fn ini_gives_roles_addresses_and_ssh_settings_with_any_line_ending() {
    let text = r#"; Racks A and B
[all]
Master_1 ansible_ssh_host=203.0.113.1 ip=192.0.2.1 ansible_ssh_user="root"  # it's the first
192.0.2.[10:14:4]:2222
bastion ansible_host=gate.example.com ansible_user=ops ansible_port=2200
nfs

[kube-master]  # the old name
Master_1
[etcd:children]
kube-master  # stacked
[kube-node:children]
gpu
[gpu]
192.0.2.10
192.0.2.14 node_labels='{"rack": "b"}'

[gpu:vars]
node_taints = ['gpu=yes:NoSchedule']
[all:vars]
ansible_user = ubuntu  # sudo without a password
kube_version='v1.34.3'
"#;
    let (document, inventory) = import_valid(&[("hosts", text)]);
    assert_eq!(inventory["cluster"], json!({ "name": "prod", "kubernetes": "1.34.3" }));
    assert_eq!(inventory["ssh"], json!({ "user": "ubuntu", "jump": "ops@gate.example.com:2200" }));
    assert_eq!(
        inventory["nodes"][0],
        json!({ "name": "master-1", "address": "192.0.2.1", "roles": ["etcd", "master"],
                "ssh": { "host": "203.0.113.1", "user": "root" } })
    );
    assert_eq!(
        inventory["nodes"][2],
        json!({ "name": "192.0.2.14", "address": "192.0.2.14", "roles": ["worker"], "groups": ["gpu"],
                "ssh": { "port": 2222 }, "labels": { "rack": "b" }, "taints": ["gpu=yes:NoSchedule"] })
    );
    assert_eq!(document["groups"]["ungrouped"]["hosts"], json!(["bastion", "nfs"]));
    assert_eq!(document["groups"]["all"]["children"], json!(["etcd", "kube-node", "ungrouped"]));
    assert_eq!(list_omitted_names(&document), ["Master_1", "nfs"]);
    for variant in [
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
        text.replace('\n', "\r"),
        text.replace("ubuntu  #", "ubuntu\u{a0}#"),
    ] {
        assert_eq!(import_valid(&[("hosts", &variant)]).1, inventory);
    }
}

#[test]
fn host_patterns_expand_as_in_ansible() {
    for (pattern, expected) in [
        ("w[8:10]", "w8 w9 w10"),
        ("w[08:10].example.com:22", "w08.example.com w09.example.com w10.example.com"),
        ("w[:4:2]", "w0 w2 w4"),
        ("[a:e:2]w", "aw cw ew"),
        ("r[a:b]w[1:2]", "raw1 raw2 rbw1 rbw2"),
        ("2001:db8::1", "2001:db8::1"),
        ("[2001:db8::1]:22", "2001:db8::1"),
    ] {
        let fixture = Fixture::new(&[("hosts.ini", &format!("[kube_node]\n{pattern}"))]);
        let document = fixture.run_import("-o out.toml --json").assert_success().json();
        assert_eq!(document["hosts"], json!(expected.split(' ').collect::<Vec<_>>()));
    }
}

#[test]
fn yaml_anchors_and_variable_files_follow_ansible_precedence() {
    let hosts = r#"
all:
  vars: { ansible_port: 1, ansible_user: inline }
  hosts:
    m1: &defaults { ansible_host: 192.0.2.1, ip: "{{ ansible_host }}", kubelet_max_pods: 50 }
    w1: { <<: *defaults, ansible_host: 192.0.2.2 }
    w2: { ansible_host: 192.0.2.3 }
  children:
    kube_control_plane: { hosts: m1 }
    etcd: { children: { kube_control_plane: } }
    kube_node:
      vars: { ansible_port: 2 }
      children:
        a: { hosts: { w1: }, vars: { ansible_group_priority: 5 } }
        b: { hosts: { "w[1:2]": } }
"#;
    let (document, inventory) = import_valid(&[
        ("hosts.yaml", hosts),
        ("group_vars/all/1.yml", "ansible_port: 3\nansible_user: all"),
        ("group_vars/all/nested/2", "ansible_port: 4"),
        ("group_vars/all/notes.md", "not: [yaml"),
        ("group_vars/all.yml", "ansible_port: 5"),
        ("group_vars/k8s_cluster.yml", "kube_version: 1.35.1\nkubelet_max_pods: 60"),
        ("group_vars/kube_node.yml", "ansible_user: parent"),
        ("group_vars/a.yaml", "ansible_user: a"),
        ("group_vars/b.json", r#"{"ansible_user": "b"}"#),
        ("host_vars/w1/main.yml", "\u{feff}---\r\nkubelet_max_pods: 70\r\n"),
        ("host_vars/m1.yml", "---\n# Nothing yet.\n"),
    ]);
    assert_eq!(inventory["cluster"]["kubernetes"], "1.35.1");
    assert_eq!(inventory["ssh"]["port"], 4);
    let expected_nodes = [("192.0.2.1", "all", 50), ("192.0.2.2", "a", 70), ("192.0.2.3", "b", 60)];
    for (index, (address, user, pod_count)) in expected_nodes.into_iter().enumerate() {
        let get_effective =
            |pointer| inventory["nodes"][index].pointer(pointer).or(inventory.pointer(pointer)).unwrap();
        assert_eq!(get_effective("/address"), address);
        assert_eq!(get_effective("/ssh/user"), user);
        assert_eq!(get_effective("/kubelet/config/maxPods"), pod_count);
    }
    let omitted = list_omitted_names(&document);
    assert!(omitted.contains(&"all.yml") && omitted.contains(&"all/notes.md"), "{omitted:?}");
}

#[test]
fn kubespray_variables_become_inventory_keys_or_are_listed() {
    let variables = r#"
kube_version: v1.28.6
cluster_name: corp.local
dns_domain: "{{ cluster_name }}"
kube_pods_subnet: 10.40.0.0/16
kube_network_node_prefix: 25
kube_network_plugin: flannel
loadbalancer_apiserver: { address: 192.0.2.100, port: 8443 }
apiserver_loadbalancer_domain_name: api.example.com
supplementary_addresses_in_ssl_keys: [192.0.2.99, "{{ lookup('env', 'SAN') }}"]
http_proxy: proxy.example.com:3128
additional_no_proxy: "a.example.com, 10.0.0.0/8"
upstream_dns_servers: [192.0.2.53]
kube_feature_gates: [A=true]
kubelet_feature_gates: { B: false }
kube_kubeadm_apiserver_extra_args: { max-requests-inflight: 800 }
kubelet_custom_flags: [--v=3]
etcd_data_dir: /data/etcd
metrics_server_enabled: yes
containerd_registries_mirrors: [{ prefix: docker.io, mirrors: [{ host: "https://m.example.com", skip_verify: true }] }]
ntp_enabled: true
access_ip: "{{ loop }}"
loop: "{{ loop }}{{ loop }}"
"#;
    let (document, inventory) = import_valid(&[("hosts.ini", ONE_MASTER), ("group_vars/all.yml", variables)]);
    let expected = json!({
        "api": { "endpoint": "192.0.2.100:8443", "sans": ["192.0.2.99", "api.example.com"] },
        "network": { "dns_domain": "corp.local", "pods": "10.40.0.0/16", "services": "10.233.0.0/18",
                     "node_prefix": 25, "plugin": "builtin" },
        "proxy": { "http": "http://proxy.example.com:3128", "no_proxy": ["a.example.com", "10.0.0.0/8"] },
        "dns": { "upstreams": ["192.0.2.53"] },
        "apiserver": { "args": { "feature-gates": "A=true", "max-requests-inflight": 800 } },
        "kubelet": { "args": { "feature-gates": "B=false", "v": "3" } },
        "etcd": { "data_dir": "/data/etcd" },
        "addons": [{ "name": "metrics-server" }],
        "registries": { "docker.io": { "mirrors": ["https://m.example.com"] } },
    });
    for (key, table) in expected.as_object().unwrap() {
        assert_eq!(&inventory[key], table, "{key}");
    }
    let expected_omitted = "access_ip containerd_registries_mirrors[].mirrors[].skip_verify kube_network_plugin \
        kube_version loop ntp_enabled supplementary_addresses_in_ssl_keys[1]";
    assert_eq!(list_omitted_names(&document).join(" "), expected_omitted);
}

#[test]
fn unquoted_values_and_repeated_flags_are_kept_or_marked() {
    let variables = r#"
container_manager: crio
node_labels: { rack: 01, runtime: "{{ container_manager }}", zone: n }
kubelet_custom_flags: [--vmodule=a=2, --v=3, --vmodule=b=4]
"#;
    let hosts =
        format!("{ONE_MASTER}[all:vars]\nhttp_proxy=proxy:3128\nno_proxy=['*.example.com','10.0.0.0/8']");
    let files = [("hosts.ini", &*hosts), ("group_vars/all.yml", variables)];
    let (document, inventory) = import_valid(&files);
    assert_eq!(inventory["nodes"][0]["labels"]["rack"], "01");
    assert_eq!(inventory["kubelet"]["args"], json!({ "v": "3", "vmodule": ["a=2", "b=4"] }));
    assert_eq!(inventory["proxy"]["no_proxy"], json!(["*.example.com", "10.0.0.0/8"]));
    assert_eq!(list_omitted_names(&document), ["container_manager", "kube_version"]);
    let fixture = Fixture::new(&files);
    fixture.run_import("-o out.toml").assert_success();
    assert!(fixture.read_output().contains("# Check zone: YAML read"));
}

#[test]
fn the_first_host_of_a_group_provides_the_cluster_wide_variables() {
    let hosts = "[all]\nm1 ip=192.0.2.1 etcd_data_dir=/data/m1 dns_domain=m1.local\n\
        m2 ip=192.0.2.2 etcd_data_dir=/data/m2 dns_domain=m2.local\n\
        m3 ip=192.0.2.3 etcd_data_dir=/data/m3 dns_domain=m3.local\n\
        [rack]\nm3\nm1\nm2\n[etcd:children]\nrack\n\
        [kube_control_plane:children]\nrack\n[kube_control_plane]\nm2\n[kube_node]\nm1";
    let (_, inventory) = import_valid(&[("hosts.ini", hosts)]);
    assert_eq!(inventory["etcd"]["data_dir"], "/data/m3");
    assert_eq!(inventory["network"]["dns_domain"], "m2.local");
}

#[test]
fn an_inline_private_key_is_never_copied() {
    let key = r#""-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2""#;
    let k0sctl = format!(
        "apiVersion: k0sctl.k0sproject.io/v1beta1\nkind: Cluster\n\
        spec: {{ hosts: [{{ role: single, ssh: {{ address: 192.0.2.1, keyPath: {key} }} }}] }}"
    );
    let variables = format!("ansible_private_key_file: {key}");
    for (files, name) in [
        (&[("k0sctl.yaml", &*k0sctl)][..], "keyPath"),
        (&[("hosts.ini", ONE_MASTER), ("group_vars/all.yml", &variables)], "ansible_private_key_file"),
    ] {
        let fixture = Fixture::new(files);
        fixture
            .run_import("-o out.toml")
            .assert_success()
            .assert_contains(name)
            .assert_not_contains("hunter2");
        assert!(!fixture.read_output().contains("hunter2"));
    }
}

#[test]
fn ssh_arguments_give_a_jump_host() {
    for (arguments, expected) in [
        ("'-o ProxyJump=ops@gate:2200 -o StrictHostKeyChecking=no'", json!("ops@gate:2200")),
        ("-J a,b", json!("a,b")),
        (r#""-o 'ProxyJump gate'""#, json!("gate")),
        (r#"'-o ProxyCommand="ssh -qW %h:%p -p 2200 -l ops gate"'"#, json!("ops@gate:2200")),
        (r#"'-o ProxyCommand="nc -x socks %h %p"'"#, Value::Null),
    ] {
        let text = format!("{ONE_MASTER}[all:vars]\nansible_ssh_common_args={arguments}");
        assert_eq!(import_valid(&[("hosts.ini", &text)]).1["ssh"]["jump"], expected, "{arguments}");
    }
}

#[test]
fn passwords_reach_neither_the_file_nor_a_message() {
    let variables = r#"
ansible_become_password: hunter2
ansible_user: !vault |
  $ANSIBLE_VAULT;1.1;AES256
  hunter2
http_proxy: http://ops:hunter2@proxy.example.com
https_proxy: "http://{{ ansible_become_password }}.example.com"
ansible_ssh_common_args: -o ProxyCommand="sshpass -p hunter2 ssh -W %h:%p gate"
kube_kubeadm_apiserver_extra_args: { client-secret: hunter2 }
kubelet_custom_flags: [--token=hunter2]
"#;
    let fixture = Fixture::new(&[
        ("hosts.ini", &format!("{ONE_MASTER}m1 ansible_ssh_pass=hunter2")),
        ("group_vars/all/main.yml", variables),
        ("group_vars/all/vault.yml", "$ANSIBLE_VAULT;1.1;AES256\nhunter2"),
    ]);
    let result = fixture.run_import("-o out.toml").assert_success();
    for text in
        [result.combined_output(), fixture.read_output(), fixture.run_import("-o other --json").stdout]
    {
        assert!(!text.contains("hunter2"), "{text}");
        for name in ["ansible_ssh_pass", "ansible_user", "https_proxy", "client-secret", "vault.yml"] {
            assert!(text.contains(name), "{name} is not listed in {text}");
        }
    }
}

#[test]
fn an_incomplete_inventory_is_written_with_the_lines_to_fill_in() {
    let fixture = Fixture::new(&[("hosts.ini", &format!("{ONE_MASTER}w1 ansible_host=w1.example.com"))]);
    fixture
        .run_import("-o out.toml")
        .assert_success()
        .assert_contains(r#""w1.example.com" is a host name"#)
        .assert_contains("kprov validate out.toml")
        .assert_contains("kprov import cluster out.toml");
    let text = fixture.read_output();
    fixture.run_import("-o out.toml").assert_exit_status(1).assert_contains("out.toml exists");
    assert_eq!(fixture.read_output(), text);
    assert_eq!(fixture.run_import("-o other --json").json()["valid"], false);
    fs::write(fixture.directory.path().join("out.toml"), text.replacen("w1.example.com", "192.0.2.2", 1))
        .unwrap();
    run_kprov(fixture.directory.path(), "validate out.toml").assert_success();
}

#[test]
fn invalid_sources_are_refused_with_a_location_and_without_their_text() {
    let alias_bomb: String =
        (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1)).collect();
    let nested_groups: String =
        (0..900).map(|level| format!("[g{}:children]\ng{level}\n", level + 1)).collect();
    let large_labels = format!("[kube_node]\nw[1:100] node_labels='{{a: {}}}'", "x".repeat(1 << 20));
    for (name, text, expected) in [
        ("a.ini", "[etcd]\nw[1:10001]", "a.ini:2: the inventory has more than 10000 hosts"),
        ("a.ini", "[etcd]\nw[0:18446744073709551615]", "more than 10000 hosts"),
        ("a.ini", "[etcd]\nw[1:9999]x[1:9999]y[1:9999]", "more than 10000 hosts"),
        ("a.ini", &"w[1:10000]\n".repeat(50), "a.ini:21: the groups list more than 200000"),
        ("a.ini", &format!("[g0]\nw[1:10000]\n{nested_groups}"), "the groups list more than 200000"),
        ("a.ini", &large_labels, "the settings of all nodes exceed 32 MiB"),
        ("a.ini", "[etcd]\nw[1:3:0]", "stride"),
        ("a.ini", "[etcd]\nw[01:100]", "zero-padded"),
        ("a.ini", "[etcd]\nw[3:1]", "ends before its start"),
        ("a.ini", "[etcd:children]\nb\n[b:children]\netcd", "cycle: b, etcd"),
        ("a.ini", "[etcd]\n[b:children]\nall", "cycle: all, b"),
        ("a.ini", "[kube_node]\n[etcd:children]\nkube_nod", "did you mean `kube_node`?"),
        ("a.ini", "[etcd]\nansible_password=hunter2", "a.ini:2: this is not a host name"),
        ("a.ini", "[etcd]\nm1 ansible_password='hunter2", "a.ini:2: a quote is not closed"),
        ("a.ini", "[etcd]\nm1 ansible_password=x hunter2", "a.ini:2: word 3"),
        ("a.ini", "[web]\nw1", "none of the groups"),
        ("a.yml", "all:\n  vars:\n    ansible_password: *hunter2", "a.yml:3:"),
        ("a.yml", "all:\n  vars:\n    ansible_password: hunter2: x", "a.yml:3:"),
        ("a.yml", "etcd:\n  hosts:\n    - m1", "`etcd.hosts` is not a mapping"),
        ("a.yml", "plugin: amazon.aws.aws_ec2", "dynamic inventory"),
        ("a.yml", &format!("a0: &a0 [x]\n{alias_bomb}"), "exceeds a limit"),
        ("k0sctl.yaml", "kind: Pod", "`kind: Cluster`"),
        ("k0sctl.yaml", "kind: Cluster\nspec: { hosts: [x] }", "`spec.hosts[0].role`"),
    ] {
        let fixture = Fixture::new(&[(name, text)]);
        fixture
            .run_import("-o out.toml")
            .assert_exit_status(2)
            .assert_contains(expected)
            .assert_not_contains("hunter2");
        assert!(!fixture.directory.path().join("out.toml").exists());
    }
}

#[test]
fn k0sctl_hosts_and_cluster_config_are_converted() {
    let text = r#"
apiVersion: k0s.k0sproject.io/v1beta1
kind: ClusterConfig
spec:
  api: { externalAddress: api.example.com, sans: [192.0.2.99] }
  network: { podCIDR: 10.40.0.0/16, provider: kuberouter }
---
apiVersion: k0sctl.k0sproject.io/v1beta1
kind: cluster
metadata: { name: Shop }
spec:
  k0s: { version: v1.34.3+k0s.0 }
  hosts:
    - role: controller+worker
      privateAddress: 192.0.2.1
      ssh:
        address: 203.0.113.1
        keyPath: ${KEY}
        bastion: { address: gate.example.com, user: ops, port: 2200 }
    - role: worker
      hostname: gpu1
      installFlags: ["--labels=rack=b", --token=hunter2]
      openSSH: { address: 192.0.2.2, port: 2222, options: { ProxyJump: gate, ForwardAgent: true } }
    - role: worker
      winRM: { address: 192.0.2.3, password: hunter2 }
---
kind: ConfigMap
metadata: { name: site }
"#;
    let (document, inventory) = import_valid(&[("k0sctl.yaml", text)]);
    let expected = json!({
        "cluster": { "name": "shop", "kubernetes": "1.34.3" },
        "api": { "endpoint": "api.example.com:6443", "sans": ["192.0.2.99"] },
        "network": { "pods": "10.40.0.0/16" },
        "nodes": [
            { "name": "controller-1", "address": "192.0.2.1", "roles": ["etcd", "master", "worker"],
              "ssh": { "host": "203.0.113.1", "user": "root", "jump": "ops@gate.example.com:2200" },
              "taints": ["node-role.kubernetes.io/control-plane:NoSchedule"] },
            { "name": "gpu1", "address": "192.0.2.2", "roles": ["worker"], "labels": { "rack": "b" },
              "ssh": { "port": 2222, "jump": "gate" } },
        ],
    });
    assert_eq!(inventory, expected);
    let expected_omitted = "ClusterConfig.spec.network.provider ConfigMap/site spec.hosts[2] \
        spec.hosts[].installFlags[].--token spec.hosts[].openSSH.options.ForwardAgent spec.hosts[].ssh.keyPath";
    assert_eq!(list_omitted_names(&document).join(" "), expected_omitted);
    assert!(document["next_step"].as_str().unwrap().contains("new or wiped machines"));
    assert!(!document.to_string().contains("hunter2"));
}
