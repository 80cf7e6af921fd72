//! The simulated user's inventory, and a bundle of placeholder artifacts for it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use kprov::{
    inventory::{self, FileAccess, Inventory},
    model::{COMPONENTS, Digest},
};
use serde_json::json;

use crate::world::{INGRESS_VIP, VIP, get_node_address};

/// Pairs of Kubernetes version and etcd version.
pub const RELEASES: [(&str, &str); 2] = [("1.33.4", "3.5.16"), ("1.34.3", "3.5.30")];
/// The inventory tables that take flags, and `site`, the custom role.
pub const COMPONENT_KEYS: [&str; 8] =
    ["etcd", "apiserver", "controller_manager", "scheduler", "containerd", "kubelet", "kube_proxy", "site"];

const APP_PART: &str = "[[parts]]\nname = 'app'\nservice = 'app.service'\nready = [{ port = 8080, path = '/' }]\n\
    files = [{ path = '/etc/systemd/system/app.service', source = 'app.service' }]\n";

#[derive(Clone, Debug, Default)]
pub struct InventorySpec {
    /// Each node's roles, separated by spaces.
    pub nodes: BTreeMap<String, String>,
    /// An index into [`RELEASES`].
    pub release: usize,
    /// At most one extra flag per component, keyed by an entry of [`COMPONENT_KEYS`].
    pub flags: BTreeMap<&'static str, String>,
    pub quota_mib: u64,
    pub batch_size: usize,
    pub has_vip: bool,
    pub has_ingress_vip: bool,
    /// Replaces the custom role's `role.toml`.
    pub role_file: Option<String>,
    /// The certificate of `pki.ca`, whose key is at [`get_ca_key_path`].
    pub own_ca: Option<String>,
    /// The inventory that `import cluster` wrote, which replaces everything above.
    pub imported_text: Option<String>,
    /// The contents of every file that `imported_text` refers to.
    pub imported_file: String,
}

impl InventorySpec {
    /// `nodes` has the form `m1:etcd,master w1:worker`.
    pub fn new(nodes: &str) -> Self {
        let nodes = nodes.split(' ').map(|node| node.split_once(':').unwrap());
        Self {
            nodes: nodes.map(|(name, roles)| (name.into(), roles.replace(',', " "))).collect(),
            quota_mib: 100,
            batch_size: 1,
            ..Self::default()
        }
    }

    pub fn count_nodes_with_role(&self, role: &str) -> usize {
        self.nodes.values().filter(|roles| roles.contains(role)).count()
    }

    fn render_toml(&self) -> String {
        let mut text = format!(
            "[cluster]\nname = 'sim'\nkubernetes = '{}'\n[artifacts]\nbundle = {:?}\n[rollout]\nbatch = {}\n",
            RELEASES[self.release].0,
            create_bundle(self.release),
            self.batch_size
        );
        if self.own_ca.is_some() {
            text += &format!("[pki.ca]\ncertificate = 'ca.crt'\nkey.file = {:?}\n", get_ca_key_path());
        }
        if self.has_ingress_vip {
            text += &format!("[ingress]\nvip = '{INGRESS_VIP}'\n");
        }
        if self.has_vip {
            text += &format!("[api]\nvip = '{VIP}'\n");
        }
        for key in COMPONENT_KEYS.into_iter().filter(|key| *key != "site") {
            text += &format!("[{key}.args]\n");
            text.extend(self.flags.get(key).map(|flag| format!("{flag} = 1\n")));
            text.extend((key == "etcd").then(|| format!("quota-backend-bytes = {}\n", self.quota_mib << 20)));
        }
        for (name, roles) in &self.nodes {
            let roles: Vec<_> = roles.split(' ').collect();
            text += &format!(
                "[[nodes]]\nname = '{name}'\naddress = '{}'\nroles = {roles:?}\n",
                get_node_address(name)
            );
        }
        text
    }

    pub fn parse(&self) -> Inventory {
        let read_file = |path: &Path| match path.to_str().unwrap() {
            "/site/roles/site/role.toml" => Ok(self.role_file.as_deref().unwrap_or(APP_PART).into()),
            "/site/ca.crt" => Ok(self.own_ca.clone().unwrap().into()),
            "/site/roles/site/app.service" => {
                Ok(format!("ExecStart=/bin/app {:?}", self.flags.get("site")).into())
            }
            path if path.starts_with("/site/new.files/") => Ok(self.imported_file.clone().into()),
            _ => Err(std::io::Error::from(std::io::ErrorKind::NotFound).into()),
        };
        let list_directory = |path: &Path| {
            path.ends_with("site").then(|| Ok(vec![path.join("role.toml"), path.join("app.service")]))
        };
        let file_access = FileAccess {
            base_directory: Path::new("/site"),
            home: Path::new("/home/ops"),
            read: &read_file,
            list: &list_directory,
        };
        inventory::parse(&self.imported_text.clone().unwrap_or_else(|| self.render_toml()), &file_access)
            .unwrap()
    }
}

pub fn get_ca_key_path() -> PathBuf {
    let directory = kprov::store::get_cache_dir().unwrap();
    fs::create_dir_all(&directory).unwrap();
    directory.join("ca.key")
}

fn create_bundle(release: usize) -> PathBuf {
    let (kubernetes, etcd) = RELEASES[release];
    let directory = kprov::store::get_cache_dir().unwrap().join(kubernetes);
    if directory.exists() {
        return directory;
    }
    let contents = [0; 256];
    let file_digest = Digest::compute(contents);
    fs::create_dir_all(directory.join("blobs/sha256")).unwrap();
    fs::write(directory.join(format!("blobs/sha256/{file_digest}")), contents).unwrap();
    let artifacts = COMPONENTS.iter().map(|component| {
        let name = component.name;
        let version = match name {
            "etcd" => etcd,
            _ if name.starts_with("kube") => kubernetes,
            _ => "1.0.0",
        };
        let (is_image, digest) = (component.binaries.is_empty(), Digest::compute(format!("{name}{version}")));
        let files = if is_image { &["image.tar"] } else { component.binaries };
        let files: Vec<_> = files.iter().map(|name| json!({ "name": name, "sha256": file_digest, "size": contents.len() })).collect();
        let image = is_image.then(|| format!("registry.example.com/{name}:{version}"));
        json!({ "name": name, "arch": "amd64", "version": version, "digest": digest, "image": image, "files": files })
    });
    let index = json!({ "format": 1, "kubernetes": kubernetes, "artifacts": artifacts.collect::<Vec<_>>() });
    fs::write(directory.join("bundle.json"), index.to_string()).unwrap();
    directory
}
