//! The keys that each process started with, the objects that depend on them, and the invariant that every
//! credential in use is accepted. Nothing here uses kprov's keyring.

use std::collections::BTreeMap;

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use kprov::pki::{CertificateInfo, kubeconfig};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use crate::{
    services::{API_SERVER, Behavior, ETCD, KUBE_PROXY, KUBELET, Process},
    world::World,
};

const CONTROLLER_MANAGER: &str = "kube-controller-manager.service";
pub const REPLICA_COUNT: usize = 3;
const TOKEN_SECRET_TYPE: &str = "kubernetes.io/service-account-token";

/// A trust bundle with the units that verify against it, and each unit's certificate that they must accept.
type TrustDomain = (&'static str, &'static [&'static str], &'static [(&'static str, &'static str)]);

const TRUST_DOMAINS: [TrustDomain; 3] = [
    (
        "pki/ca.crt",
        &[API_SERVER, KUBELET],
        &[
            (API_SERVER, "pki/apiserver.crt"),
            (API_SERVER, "pki/apiserver-kubelet-client.crt"),
            (CONTROLLER_MANAGER, "controller-manager.conf"),
            (KUBELET, "pki/kubelet.crt"),
            (KUBELET, "kubelet.conf"),
            (KUBE_PROXY, "kube-proxy.conf"),
        ],
    ),
    (
        "pki/etcd/ca.crt",
        &[ETCD, API_SERVER],
        &[
            (ETCD, "pki/etcd/peer.crt"),
            (ETCD, "pki/etcd/server.crt"),
            (API_SERVER, "pki/apiserver-etcd-client.crt"),
        ],
    ),
    (
        "pki/front-proxy-ca.crt",
        &[API_SERVER, CONTROLLER_MANAGER],
        &[(API_SERVER, "pki/front-proxy-client.crt")],
    ),
];

fn parse_certificates(text: &str) -> Vec<CertificateInfo> {
    match kubeconfig::parse(text) {
        Some(parsed) => vec![parsed.certificate],
        None => text
            .split_inclusive("-----END CERTIFICATE-----")
            .filter_map(|pem| CertificateInfo::parse(pem.trim().as_bytes()))
            .collect(),
    }
}

fn is_trusted(certificate: &CertificateInfo, bundle: &str) -> bool {
    parse_certificates(bundle).iter().any(|ca| ca.key_id == certificate.issuer_key_id)
}

fn list_token_key_ids(public_keys: &str) -> Vec<String> {
    let blocks = pem::parse_many(public_keys).unwrap();
    blocks.iter().map(|block| BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(block.contents()))).collect()
}

impl Process {
    /// The contents that the file `name` under `/etc/kubernetes` had when the process started.
    fn read_file(&self, name: &str) -> &str {
        &self.kubernetes_files[&format!("/etc/kubernetes/{name}")].text
    }

    fn get_signing_key_id(&self) -> String {
        list_token_key_ids(&rcgen::KeyPair::from_pem(self.read_file("pki/sa.key")).unwrap().public_key_pem())
            .remove(0)
    }

    /// The prefix of each encryption key. The first key encrypts.
    fn list_encryption_prefixes(&self) -> Vec<String> {
        let config: Value = serde_json::from_str(self.read_file("pki/encryption.yaml")).unwrap();
        let keys = config["resources"][0]["providers"][0]["secretbox"]["keys"].as_array().unwrap();
        keys.iter().map(|key| format!("k8s:enc:secretbox:v1:{}:", key["name"].as_str().unwrap())).collect()
    }
}

impl World {
    fn list_processes<'a>(&'a self, unit: &'a str) -> impl Iterator<Item = (&'a String, &'a Process)> {
        let processes =
            self.machines.iter().filter_map(|(name, machine)| Some((name, machine.get_process(unit)?)));
        processes.filter(|(_, process)| process.behavior == Behavior::Works)
    }

    /// Adds pods, Secrets and a token Secret to the cluster, and turns on [`Self::check_keys`].
    pub fn add_key_users(&mut self) {
        self.has_key_users = true;
        let master = self.list_serving_masters()[0].to_owned();
        let cluster_index = self.find_backing_etcd_cluster(&master).unwrap();
        for name in ["a", "b", "c", "d", "token"] {
            let secret_type = if name == "token" { TOKEN_SECRET_TYPE } else { "Opaque" };
            let secret = json!({ "kind": "Secret", "type": secret_type, "metadata": { "name": name, "namespace": "default" } });
            self.etcd_clusters[cluster_index].objects.insert(("Secret".into(), name.into()), secret);
            self.encrypt_secret(cluster_index, &master, name);
        }
        self.run_key_controllers(cluster_index, &master);
    }

    /// Stores with the Secret `name` which key the API server on `master` has encrypted it with.
    pub fn encrypt_secret(&mut self, cluster_index: usize, master: &str, name: &str) {
        let prefix =
            self.machines[master].get_process(API_SERVER).unwrap().list_encryption_prefixes().remove(0);
        let secret = self.etcd_clusters[cluster_index].objects.get_mut(&("Secret".into(), name.into()));
        secret.unwrap()["encryptionPrefix"] = prefix.into();
    }

    /// Returns the Secrets as etcd's keys and values.
    pub fn list_stored_secrets(&self, cluster_index: usize) -> BTreeMap<String, Vec<u8>> {
        let secrets =
            self.etcd_clusters[cluster_index].objects.iter().filter(|((kind, _), _)| kind == "Secret");
        let to_entry = |((_, name), secret): (&(String, String), &Value)| {
            (format!("/registry/secrets/default/{name}"), secret["encryptionPrefix"].as_str().unwrap().into())
        };
        secrets.map(to_entry).collect()
    }

    /// Does the leading controller manager's work: publishes the CA bundle, fills in tokens and replaces pods.
    pub fn run_key_controllers(&mut self, cluster_index: usize, master: &str) {
        let leader =
            self.list_processes(CONTROLLER_MANAGER).find(|(name, _)| self.machines[*name].has_network());
        let Some((_, leader)) = leader.filter(|_| self.has_key_users) else { return };
        let (leader, api_server) =
            (leader.clone(), self.machines[master].get_process(API_SERVER).unwrap().clone());
        let (bundle, creation_time) = (leader.read_file("pki/ca-chain.crt"), self.format_time());
        let objects = &mut self.etcd_clusters[cluster_index].objects;
        let config_map = json!({ "kind": "ConfigMap", "metadata": { "name": "kube-root-ca.crt" }, "data": { "ca.crt": bundle } });
        objects.insert(("ConfigMap".into(), "kube-root-ca.crt".into()), config_map);
        let secret = objects.get_mut(&("Secret".into(), "token".into())).unwrap();
        if secret["data"]["token"].is_null() {
            let key_id = leader.get_signing_key_id();
            let header = BASE64_URL_SAFE_NO_PAD.encode(json!({ "kid": key_id }).to_string());
            secret["data"] = json!({ "token": BASE64_STANDARD.encode(header + ".claims.signature") });
            secret["tokenKeyId"] = key_id.into();
        }
        for name in (0..REPLICA_COUNT).map(|index| format!("app-{index}")) {
            objects.entry(("Pod".into(), name.clone())).or_insert_with(|| {
                self.pod_start_count += 1;
                let owners = [json!({ "kind": "StatefulSet", "name": "app", "controller": true })];
                let volumes = [json!({ "projected": { "sources": [{ "serviceAccountToken": {} }] } })];
                json!({
                    "kind": "Pod",
                    "metadata": { "name": name, "creationTimestamp": creation_time, "ownerReferences": owners },
                    "spec": { "nodeName": "w1", "volumes": volumes },
                    "tokenKeyId": api_server.get_signing_key_id(),
                    "caBundle": bundle,
                })
            });
        }
    }

    /// Reports a violation for each certificate, token or Secret that a running process would reject.
    pub fn check_keys(&mut self) {
        if !self.has_key_users || self.run.is_restore {
            return;
        }
        let mut problems = self.list_certificate_problems();
        problems.extend(self.list_api_server_problems());
        problems.into_iter().for_each(|problem| self.report_violation(problem));
    }

    fn list_certificate_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (bundle, verifiers, certificates) in TRUST_DOMAINS {
            for (verifier_node, verifier) in verifiers.iter().flat_map(|unit| self.list_processes(unit)) {
                for (unit, file) in certificates {
                    let rejected = self.list_processes(unit).filter(|(_, holder)| {
                        !is_trusted(
                            &parse_certificates(holder.read_file(file))[0],
                            verifier.read_file(bundle),
                        )
                    });
                    problems.extend(
                        rejected.map(|(node, _)| format!("{verifier_node} rejects {file} of {node}")),
                    );
                }
            }
        }
        problems
    }

    fn list_api_server_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (node, server) in self.list_processes(API_SERVER) {
            let (prefixes, key_ids) =
                (server.list_encryption_prefixes(), list_token_key_ids(server.read_file("pki/sa.pub")));
            for (other_node, other) in self.list_processes(API_SERVER) {
                if !prefixes.contains(&other.list_encryption_prefixes()[0])
                    || !key_ids.contains(&other.get_signing_key_id())
                {
                    problems
                        .push(format!("{node} rejects the Secrets or the tokens that {other_node} writes"));
                }
            }
            let chain = parse_certificates(server.read_file("pki/apiserver.crt"));
            for ((kind, name), object) in &self.etcd_clusters.last().unwrap().objects {
                let is_accepted = |field: &str, accepted: &[String]| {
                    object[field].as_str().is_none_or(|value| accepted.iter().any(|item| item == value))
                };
                let verifies_server = (object["caBundle"].as_str())
                    .is_none_or(|bundle| chain.iter().any(|certificate| is_trusted(certificate, bundle)));
                if !(is_accepted("encryptionPrefix", &prefixes)
                    && is_accepted("tokenKeyId", &key_ids)
                    && verifies_server)
                {
                    problems.push(format!("the {kind} {name} does not work with the API server on {node}"));
                }
            }
        }
        problems
    }
}
