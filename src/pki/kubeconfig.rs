//! Kubeconfig files with embedded certificates, as kubeadm's tools expect them.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::certificate::CertificateInfo;
use crate::model::{Digest, Secret};

pub struct Kubeconfig<'a> {
    pub cluster: &'a str,
    pub server: &'a str,
    pub user: &'a str,
    /// The CA certificates that verify `server`, as PEM.
    pub ca_bundle: &'a str,
    pub certificate: &'a str,
    pub key: &'a Secret,
}

impl Kubeconfig<'_> {
    pub fn render(&self) -> Secret {
        let [cluster, server, name] = [self.cluster, self.server, &format!("{}@{}", self.user, self.cluster)]
            .map(|text| json!(text).to_string());
        let [ca_bundle, certificate, key] =
            [self.ca_bundle, self.certificate, self.key.expose()].map(|pem| BASE64_STANDARD.encode(pem));
        // An API server that kubeadm set up has no loopback address in its certificate, and adopted kubelets
        // reach it through the local balancer. Every API server certificate has the name `kubernetes`.
        let server_name = if self.server.starts_with("https://127.0.0.1:") {
            "\n    tls-server-name: kubernetes"
        } else {
            ""
        };
        Secret::new(format!(
            "apiVersion: v1
kind: Config
current-context: {name}
clusters:
- name: {cluster}
  cluster:
    server: {server}{server_name}
    certificate-authority-data: {ca_bundle}
contexts:
- name: {name}
  context:
    cluster: {cluster}
    user: {name}
users:
- name: {name}
  user:
    client-certificate-data: {certificate}
    client-key-data: {key}
"
        ))
    }
}

/// The public parts of a kubeconfig that [`Kubeconfig::render`] wrote.
pub struct ParsedKubeconfig {
    pub server: String,
    pub ca_digest: Digest,
    pub certificate: CertificateInfo,
}

/// Parses the output of [`Kubeconfig::render`]. This is not a general YAML parser.
pub fn parse(text: &str) -> Option<ParsedKubeconfig> {
    let find_value =
        |key: &str| text.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(": "));
    let decode_value = |key| BASE64_STANDARD.decode(find_value(key)?).ok();
    Some(ParsedKubeconfig {
        server: find_value("server")?.trim_matches('"').into(),
        ca_digest: Digest::compute(decode_value("certificate-authority-data")?),
        certificate: CertificateInfo::parse(&decode_value("client-certificate-data")?)?,
    })
}
