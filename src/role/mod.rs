//! Renders the roles under `roles/`, and custom roles, into each node's parts and the cluster's objects.

mod addons;
mod context;
mod custom;
mod names;
mod overrides;
mod placeholders;
mod renderer;
mod services;
mod spec;
mod templates;

pub use addons::AddonDefinitions;
pub use context::{ClusterRenderContext, ControlPlane, NodeRenderContext, Peer, max_pod_mtu, pod_mtu};
pub use names::{
    ACCESS_SET, BACKUP_SETTINGS_PATH, BALANCER_PATH, DNS_SET, GATEWAY_API, INGRESS_READY_PATH, PEERS_PATH,
    POLICY_ENGINE_APP, POLICY_PROOF_CONFIG_MAP, REDIRECT_PRIORITY,
};
pub use overrides::{find_authorization_override, find_key_override};
pub use placeholders::{build_probe_specs, render_placeholder_parts, render_revocation_parts};
pub use renderer::{DeclaredPart, Renderer};
