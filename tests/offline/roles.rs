//! Snapshots of the node resources and Kubernetes objects that each role renders.

use std::{collections::BTreeMap, fmt::Write};

use kprov::{
    inventory::{Cluster, SecretRef},
    model::{Arch, Role, Secret, Version},
    resource::{Content, Resource},
    role::{ClusterRenderContext, NodeRenderContext, Peer, Renderer},
};

use crate::fixtures::{self, EXAMPLE_INVENTORY};

const SOURCES: &str = r#"
[proxy]
http = "http://proxy.example.com:3128"

[registries."docker.io"]
mirrors = ["https://registry.example.com/v2/hub"]

[registries."*"]
mirrors = ["https://cache.example.com"]

[registries."dev.example.com:5000"]
plain_http = true

[registries."registry.example.com"]
username = "puller"
password = { env = "PASSWORD" }
ca = "ca.pem"
"#;

pub fn with_renderer<T>(cluster: &Cluster, callback: impl FnOnce(&Renderer) -> T) -> T {
    let subnets = cluster.network.pods.subnets(24).unwrap();
    let peers = cluster.nodes.values().zip(subnets).map(|(node, subnet)| {
        (node.name.clone(), Peer { address: node.address, address6: node.address6, subnet })
    });
    let cluster_context = ClusterRenderContext {
        release: &fixtures::build_release(cluster.kubernetes, Version::new(3, 7, 3)),
        secrets: &BTreeMap::from([(SecretRef::Env("PASSWORD".into()), Secret::new("throw-away"))]),
        peers: &peers.collect(),
        control_plane: &kprov::role::ControlPlane::from_inventory(cluster),
        link_mtu: 1500,
        has_resolvers: true,
        resolver_revision: None,
        revocations: &Default::default(),
    };
    callback(&Renderer::new(cluster, &cluster_context).unwrap())
}

/// Renders the resources of `role` on `node` as text. A `role` of `None` selects the node init parts.
pub fn render_role(cluster: &Cluster, node: &str, role: Option<Role>) -> String {
    let node = &cluster.nodes[&node.parse().unwrap()];
    with_renderer(cluster, |renderer| {
        let mut text = String::new();
        let node_context = NodeRenderContext {
            is_adopted: false,
            keeps_containerd: false,
            arch: Arch::Amd64,
            interface: "eth0",
            resolver: &kprov::state::resolver::PodResolver::from_file("/etc/resolv.conf"),
        };
        for declared in renderer.render_parts(node, node_context).unwrap().iter().filter(|declared| {
            declared.role == role.map(kprov::inventory::RoleName::Builtin) && declared.enabled
        }) {
            writeln!(text, "\n======== {}", declared.part.name).unwrap();
            for resource in &declared.part.resources {
                let details = match resource {
                    // Omit the text of scripts: it is the same on every node, and is reviewed in `roles/`.
                    Resource::File(file) => match &file.content {
                        Content::Inline(text) if file.mode != 0o755 => {
                            format!(" {:o}\n{}", file.mode, str::from_utf8(&text.bytes).unwrap())
                        }
                        _ => format!(" {:o}", file.mode),
                    },
                    Resource::Certificate(certificate) => format!(" {:?}", certificate.spec),
                    _ => String::new(),
                };
                writeln!(text, "---- {resource}{details}").unwrap();
            }
        }
        if let Some(spec) =
            renderer.build_node_spec(node).unwrap().filter(|_| role.is_some_and(|role| role != Role::Etcd))
        {
            writeln!(text, "\n======== Node\n{:#}", spec.apply(None).0).unwrap();
        }
        text
    })
}

#[test]
fn each_role_matches_its_snapshot() {
    let cluster = fixtures::parse_cluster(&format!("{EXAMPLE_INVENTORY}{SOURCES}"));
    insta::assert_snapshot!("node", render_role(&cluster, "w2", None));
    for (role, node) in Role::ALL.into_iter().zip(["m1", "m1", "w2", "w1"]) {
        insta::assert_snapshot!(role.as_str(), render_role(&cluster, node, Some(role)));
    }
    let objects = with_renderer(&cluster, |renderer| renderer.render_object_sets(true).unwrap())
        .into_iter()
        .flat_map(|set| set.objects.to_vec());
    insta::assert_snapshot!(
        "objects",
        objects.map(|object| serde_saphyr::to_string(&object).unwrap()).collect::<Vec<_>>().join("---\n")
    );
}

#[test]
fn coredns_replicas_grow_with_the_cluster() {
    for (worker_count, settings, expected_replicas) in [
        (1, "", 2),
        (27, "", 2),
        (28, "", 3),
        (195, "", 13),
        (28, "dns.replicas = 1\n", 1),
        (1, "dns.replicas = 9\n", 6),
    ] {
        let workers = format!(
            "[[nodes]]\nname = 'n1'\naddress = '198.18.0.1'\nroles = ['worker']\ncount = {worker_count}\n"
        );
        let cluster = fixtures::parse_cluster(&format!("{settings}{EXAMPLE_INVENTORY}{workers}"));
        let sets = with_renderer(&cluster, |renderer| renderer.render_object_sets(true).unwrap());
        let deployment =
            sets.iter().flat_map(|set| set.objects.iter()).find(|object| object["kind"] == "Deployment");
        assert_eq!(deployment.unwrap()["spec"]["replicas"], expected_replicas, "{worker_count} workers");
    }
}
