//! Debian's `docker-registry` on a loopback port, with password, token or no authentication, and a client that
//! pushes images to it.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
    time::Duration,
};

use kprov::model::{Arch, Digest};
use oci_client::{
    Client, Reference,
    client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol},
    manifest::{IMAGE_LAYER_GZIP_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE},
    secrets::RegistryAuth,
};
use serde_json::{Value, json};

use super::{TlsFiles, TokenService, get_test_bundle, gzip, token::ISSUER, untar};

pub const USER: &str = "puller";
pub const PASSWORD: &str = "registry-password";
/// The hash of `PASSWORD` at bcrypt's lowest cost, because the registry verifies it on every request.
const PASSWORD_HASH: &str = "$2b$04$kprovtestfixturesalt..0v4Iho2sT91Bme0zUbIds7lb6PKEqdO";

/// Layers up to this size in bytes are gzipped, as upstream's are. Compressing larger ones would take too long.
const MAX_GZIPPED_LAYER_SIZE: usize = 4 << 20;

pub struct Registry {
    process: Child,
    dir: PathBuf,
    host: String,
    ca: Option<Vec<u8>>,
}

impl Registry {
    pub(super) fn start(dir: &Path, tls: Option<&TlsFiles>) -> Self {
        fs::create_dir_all(dir).unwrap();
        fs::write(dir.join("htpasswd"), format!("{USER}:{PASSWORD_HASH}\n")).unwrap();
        Self::spawn(dir, dir, tls, json!({ "htpasswd": { "realm": "test", "path": dir.join("htpasswd") } }))
    }

    /// Starts another registry on this one's storage, with its own configuration and log in `dir`.
    pub(super) fn start_with_tokens(
        &self,
        dir: &Path,
        tls: Option<&TlsFiles>,
        tokens: &TokenService,
    ) -> Self {
        fs::create_dir_all(dir).unwrap();
        let certificate = dir.join("issuer.pem");
        fs::write(&certificate, tokens.certificate_pem()).unwrap();
        let token = json!({ "realm": tokens.url(), "service": "test", "issuer": ISSUER, "rootcertbundle": certificate });
        Self::spawn(dir, &self.dir, tls, json!({ "token": token }))
    }

    /// Starts a registry with its own storage in `dir`, which needs no credentials.
    pub(super) fn start_anonymous(dir: &Path, tls: Option<&TlsFiles>) -> Self {
        fs::create_dir_all(dir).unwrap();
        Self::spawn(dir, dir, tls, json!({}))
    }

    fn spawn(dir: &Path, storage_dir: &Path, tls: Option<&TlsFiles>, auth: Value) -> Self {
        let mut config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": storage_dir } },
            "auth": auth,
            "http": { "addr": "127.0.0.1:0" },
        });
        if let Some(tls) = tls {
            config["http"]["tls"] = json!({ "certificate": tls.certificate, "key": tls.key });
        }
        fs::write(dir.join("config.yml"), config.to_string()).unwrap();
        let log = File::create(dir.join("log")).unwrap();
        let process = Command::new(get_test_bundle().join("tools/docker-registry"))
            .arg("serve")
            .arg(dir.join("config.yml"))
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let ca = tls.map(|tls| fs::read(&tls.ca).unwrap());
        let mut registry = Self { process, dir: dir.into(), host: String::new(), ca };
        registry.host = loop {
            let log = registry.read_log();
            if let Some((host, _)) =
                log.split_once("listening on ").and_then(|parts| parts.1.split_once([',', '"']))
            {
                break host.into();
            }
            assert!(registry.process.try_wait().unwrap().is_none(), "the registry stopped:\n{log}");
            thread::sleep(Duration::from_millis(10));
        };
        registry
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.ca.is_some() { "https" } else { "http" }, self.host)
    }

    fn read_log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap()
    }

    /// Counts the lines of the access log for `repository` whose user agent starts with `client`, with any
    /// status.
    pub fn count_requests(&self, repository: &str, client: &str) -> usize {
        self.count_log_lines(&format!(" /v2/{repository}/"), &format!("\"{client}"))
    }

    /// Counts the manifests of `repository` that were served by digest. Each pull of an image needs one.
    pub fn count_pulls(&self, repository: &str) -> usize {
        self.count_log_lines(&format!("\"GET /v2/{repository}/manifests/sha256:"), "\" 200 ")
    }

    fn count_log_lines(&self, request: &str, text: &str) -> usize {
        self.read_log().lines().filter(|line| line.contains(request) && line.contains(text)).count()
    }

    /// Returns the path of the file that stores the blob `digest`.
    pub fn get_blob_path(&self, digest: &str) -> PathBuf {
        self.dir.join(format!("docker/registry/v2/blobs/sha256/{}/{digest}/data", &digest[..2]))
    }

    /// Returns the digest that `tag` points to, as `sha256:…`.
    pub fn get_tag_digest(&self, repository: &str, tag: &str) -> String {
        let link = format!("docker/registry/v2/repositories/{repository}/_manifests/tags/{tag}/current/link");
        fs::read_to_string(self.dir.join(link)).unwrap()
    }

    /// Pushes OCI archives as an index under `tag`, and each archive's manifest under `tag-ARCH`.
    pub fn push(&self, repository: &str, tag: &str, archives: Vec<(Arch, Vec<u8>)>) {
        let reference = |tag| Reference::with_tag(self.host.clone(), repository.into(), tag);
        let push = async {
            let client = self.create_client().await;
            let mut manifests = Vec::new();
            for (arch, archive) in archives {
                let mut manifest_descriptor =
                    push_archive(&client, &reference(format!("{tag}-{arch}")), &archive).await;
                manifest_descriptor["platform"] = json!({ "os": "linux", "architecture": arch });
                manifests.push(manifest_descriptor);
            }
            let index = json!({ "schemaVersion": 2, "mediaType": OCI_IMAGE_INDEX_MEDIA_TYPE, "manifests": manifests });
            push_manifest(&client, &reference(tag.into()), &index, OCI_IMAGE_INDEX_MEDIA_TYPE).await;
        };
        // Use a separate thread, because `block_on` panics if the caller is already inside a tokio runtime.
        let run_push =
            || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(push);
        thread::scope(|scope| scope.spawn(run_push).join().unwrap());
    }

    async fn create_client(&self) -> Client {
        let ca_certificate =
            self.ca.clone().map(|data| Certificate { encoding: CertificateEncoding::Pem, data });
        let config = ClientConfig {
            protocol: if ca_certificate.is_some() { ClientProtocol::Https } else { ClientProtocol::Http },
            tls_certs_only: ca_certificate.into_iter().collect(),
            use_monolithic_push: true,
            ..ClientConfig::default()
        };
        let client = Client::try_from(config).unwrap();
        client.store_auth_if_needed(&self.host, &RegistryAuth::Basic(USER.into(), PASSWORD.into())).await;
        client
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

async fn push_archive(client: &Client, reference: &Reference, archive: &[u8]) -> Value {
    let files = untar(archive);
    let get_blob = |descriptor: &Value| {
        files[&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))]
    };
    let index: Value = serde_json::from_slice(files["index.json"]).unwrap();
    let mut manifest: Value = serde_json::from_slice(get_blob(&index["manifests"][0])).unwrap();
    for layer in manifest["layers"].as_array_mut().unwrap() {
        let mut contents = get_blob(layer).to_vec();
        if contents.len() <= MAX_GZIPPED_LAYER_SIZE && layer["mediaType"].as_str().unwrap().ends_with(".tar")
        {
            contents = gzip(&contents);
            *layer = build_descriptor(&contents, IMAGE_LAYER_GZIP_MEDIA_TYPE);
        }
        client.push_blob(reference, contents, layer["digest"].as_str().unwrap()).await.unwrap();
    }
    let config = &manifest["config"];
    client.push_blob(reference, get_blob(config).to_vec(), config["digest"].as_str().unwrap()).await.unwrap();
    push_manifest(client, reference, &manifest, OCI_IMAGE_MEDIA_TYPE).await
}

async fn push_manifest(client: &Client, reference: &Reference, manifest: &Value, media_type: &str) -> Value {
    let text = manifest.to_string().into_bytes();
    let manifest_descriptor = build_descriptor(&text, media_type);
    client.push_manifest_raw(reference, text, media_type.parse().unwrap()).await.unwrap();
    manifest_descriptor
}

pub fn build_descriptor(contents: &[u8], media_type: &str) -> Value {
    json!({ "mediaType": media_type, "digest": format!("sha256:{}", Digest::compute(contents)), "size": contents.len() })
}
