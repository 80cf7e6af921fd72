//! The paths and names in `roles/` that code outside this module reads.

/// The peers file, which lists each node's name, addresses and pod subnet.
pub const PEERS_PATH: &str = "/etc/kprov/peers";

/// The catalogue entry that enables Traefik's Gateway API provider.
pub const GATEWAY_API: &str = "gateway-api";

/// Exists on an ingress node while keepalived finds its Traefik ready.
pub const INGRESS_READY_PATH: &str = "/run/kprov-ingress-vip/ready";

/// The name of the policy engine's DaemonSet, and the `k8s-app` label of its pods.
pub const POLICY_ENGINE_APP: &str = "kube-network-policies";

/// The ConfigMap in `kube-system` that exists once the policy engine has passed the check.
pub const POLICY_PROOF_CONFIG_MAP: &str = "kprov-policies-enforced";

/// The configuration of the node's HAProxy, which lists the API servers.
pub const BALANCER_PATH: &str = "/etc/kprov/balancer/haproxy.cfg";

/// The settings of the backup script, which include the addresses of etcd's members.
pub const BACKUP_SETTINGS_PATH: &str = "/etc/kprov/backup.env";

/// The catalogue entry that enables Traefik's CRD provider.
pub(super) const TRAEFIK_CRDS: &str = "traefik-crds";

/// The priority of Traefik's router for `ingress.redirect_https`. A router with a higher one is not redirected.
pub const REDIRECT_PRIORITY: u32 = 1_000_000;

/// The object sets of `roles/master` that hold kprov's role bindings, and CoreDNS.
pub const ACCESS_SET: &str = "access";
pub const DNS_SET: &str = "dns";
