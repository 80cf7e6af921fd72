//! Integration tests of `kprov::artifact` against a loopback web server and a real registry.

#[path = "artifact/bundles.rs"]
mod bundles;
#[path = "artifact/check_pins.rs"]
mod check_pins;
#[path = "artifact/documents.rs"]
mod documents;
#[path = "artifact/downloads.rs"]
mod downloads;
#[path = "artifact/images.rs"]
mod images;
#[path = "artifact/pins.rs"]
mod pins;
#[path = "artifact/pod_networks.rs"]
mod pod_networks;
#[path = "artifact/proxy.rs"]
mod proxy;
#[path = "artifact/retries.rs"]
mod retries;
#[path = "support/subprocess.rs"]
mod subprocess;
#[path = "artifact/tokens.rs"]
mod tokens;
#[path = "support/upstream.rs"]
mod upstream;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use kprov::{
    artifact::{ArtifactRequest, ArtifactStore, LocalFile},
    inventory::{self, FileAccess, SecretRef},
    model::{Arch, Artifact, COMPONENTS, Digest, Error, Result, Secret},
};
use serde_json::json;
use tempfile::TempDir;
use upstream::{Upstream, build_image};

const KUBERNETES_VERSION: &str = "1.34.3";
const BINARY_SIZE: u64 = 1 << 20;

/// kprov's local state: an inventory, a cache and a lock file in a temporary directory.
struct Workspace {
    dir: TempDir,
    cache: PathBuf,
    kubernetes: &'static str,
    /// The inventory's `[artifacts]` and `[registries]` tables.
    tables: String,
    arches: BTreeSet<Arch>,
    /// The artifacts that the node records list as installed.
    installed: Vec<Artifact>,
}

impl Workspace {
    fn new(tables: String) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (cache, arches) = (dir.path().join("cache"), [Arch::Amd64].into());
        Self { dir, cache, kubernetes: KUBERNETES_VERSION, tables, arches, installed: Vec::new() }
    }

    fn with_bundle(bundle: &Path) -> Self {
        Self::new(format!("[artifacts]\nbundle = {bundle:?}\n"))
    }

    /// Adds a line to `[artifacts]`.
    fn add_artifacts_setting(&mut self, line: &str) {
        self.tables = self.tables.replace("[artifacts]\n", &format!("[artifacts]\n{line}\n"));
    }

    /// Removes every line of `tables` that starts with `prefix`.
    fn remove_settings(&mut self, prefix: &str) {
        self.tables = self.tables.split_inclusive('\n').filter(|line| !line.starts_with(prefix)).collect();
    }

    fn lock_file_path(&self) -> PathBuf {
        self.dir.path().join("inventory.lock")
    }

    fn format_inventory(&self) -> String {
        format!(
            "cluster = {{ name = 'test', kubernetes = '{}' }}\n\
             nodes = [{{ name = 'm1', address = '192.0.2.11', roles = ['etcd', 'master', 'worker'] }}]\n{}",
            self.kubernetes, self.tables
        )
    }

    fn parse_inventory(&self) -> (inventory::Cluster, BTreeMap<SecretRef, Secret>) {
        let (text, directory) = (self.format_inventory(), self.dir.path());
        let parsed = inventory::parse(
            &text,
            &FileAccess {
                base_directory: directory,
                home: directory,
                read: &|path| Ok(fs::read(path)?),
                list: &|_| None,
            },
        );
        let cluster = parsed.unwrap().cluster;
        let passwords = cluster.registries.values().filter_map(|registry| match &registry.password {
            Some(secret @ SecretRef::File(path)) => {
                Some((secret.clone(), Secret::new(fs::read_to_string(path).unwrap())))
            }
            _ => None,
        });
        let secrets = passwords.collect();
        (cluster, secrets)
    }

    async fn resolve(&self) -> Result<ArtifactStore> {
        let (cluster, secrets) = &self.parse_inventory();
        ArtifactStore::resolve(ArtifactRequest {
            cluster,
            arches: self.arches.clone(),
            installed: &self.installed,
            secrets,
            cache_dir: &self.cache,
            lock_file: &self.lock_file_path(),
        })
        .await
    }

    async fn expect_resolve_error(&self) -> Error {
        self.resolve().await.err().expect("resolving should fail")
    }

    /// Lists the files in the cache, excluding its empty lock files.
    fn list_cached_files(&self) -> Vec<PathBuf> {
        list_files_recursively(&self.cache)
            .into_iter()
            .filter(|path| !path.starts_with(self.cache.join("locks")))
            .collect()
    }
}

fn list_files_recursively(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { list_files_recursively(&path) } else { vec![path] }).collect()
}

fn get_amd64_artifact<'a>(store: &'a ArtifactStore, name: &str) -> &'a Artifact {
    store.release().get(name, Arch::Amd64).unwrap()
}

async fn fetch_files(store: &ArtifactStore, name: &str) -> Result<Vec<LocalFile>> {
    store.fetch(get_amd64_artifact(store, name), &|_, _| {}).await
}

/// Reads `file` and verifies its SHA-256 digest and size, as a node does.
fn read_verified(file: &LocalFile) -> Vec<u8> {
    let contents = fs::read(&file.path).unwrap();
    assert_eq!((Digest::compute(&contents), contents.len() as u64), (file.sha256, file.size), "{file:?}");
    contents
}

#[track_caller]
fn assert_error_contains(error: &Error, expected_reason: &str, expected_fix: &str) {
    assert!(error.to_string().contains(expected_reason) && error.fix.contains(expected_fix), "{error:#?}");
}

/// Builds a fake binary in which every 1 KiB block is unique, so that resuming at a wrong offset is detected.
fn build_fake_binary(name: &str, arch: Arch) -> Vec<u8> {
    let pages = (0..BINARY_SIZE / 1024).map(|page| format!("{:<1024}", format!("{name} {arch} {page}")));
    pages.collect::<String>().into_bytes()
}

/// Creates a bundle of small fake artifacts for both architectures. They cannot be executed.
fn create_small_bundle() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir_all(dir.path().join("blobs/sha256")).unwrap();
    let write_blob = |name: &str, contents: Vec<u8>| {
        let sha256 = Digest::compute(&contents);
        fs::write(dir.path().join(format!("blobs/sha256/{sha256}")), &contents).unwrap();
        json!({ "name": name, "sha256": sha256, "size": contents.len() })
    };
    let mut artifacts = Vec::new();
    for (component, arch) in COMPONENTS.iter().flat_map(|entry| [(entry, Arch::Amd64), (entry, Arch::Arm64)])
    {
        let name = component.name;
        let mut files: Vec<_> = component
            .binaries
            .iter()
            .map(|binary| write_blob(binary, build_fake_binary(binary, arch)))
            .collect();
        let reference = files.is_empty().then(|| match name {
            "pause" => "registry.k8s.io/pause:1.9.3".to_owned(),
            "coredns" => "registry.k8s.io/coredns/coredns:v1.9.3".to_owned(),
            "traefik" => "docker.io/library/traefik:v1.9.3".to_owned(),
            _ => format!("docker.io/library/{name}:1.9.3"),
        });
        files.extend(reference.iter().map(|_| write_blob("image.tar", build_image(name, arch))));
        let version = if name.starts_with("kube") { KUBERNETES_VERSION } else { "1.9.3" };
        artifacts.push(json!({
            "name": name, "arch": arch, "version": version, "image": reference,
            "digest": files[0]["sha256"], "files": files,
        }));
    }
    let index = json!({ "format": 1, "kubernetes": KUBERNETES_VERSION, "artifacts": artifacts });
    fs::write(dir.path().join("bundle.json"), index.to_string()).unwrap();
    dir
}

/// Serves a small bundle from loopback servers, and returns them with a workspace that uses them as mirrors.
fn start_small_upstream() -> (Upstream, Workspace) {
    let upstream = Upstream::start(create_small_bundle().path());
    let workspace = Workspace::new(upstream.build_inventory_tables());
    (upstream, workspace)
}
