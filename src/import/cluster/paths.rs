//! The files on a machine that an import reads, and those that an adoption takes over.

use std::{collections::BTreeSet, path::Path};

use super::{
    component::{Component, Mount, list_components},
    flag_rules::{Rule, find_flag_rule},
};
use crate::{
    inventory::NodePath,
    pki::KeyFile,
    resource::adoption::{MANIFEST_DIRECTORY, Predecessor},
    state::Installation,
};

pub(super) const ENCRYPTION_FLAG: &str = "encryption-provider-config";

/// Kubespray's timer, which runs `kubeadm certs renew`.
pub const RENEWAL_TIMER: &str = "k8s-certs-renew.timer";

pub(super) const SUPER_ADMIN_KUBECONFIG: &str = "/etc/kubernetes/super-admin.conf";
pub(super) const KUBELET_CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// The credentials and settings of kubeadm and Kubespray. A path that ends in a slash is a directory.
const CLUSTER_PATHS: [&str; 12] = [
    "/etc/kubernetes/pki/",
    "/etc/ssl/etcd/ssl/",
    "/etc/kubernetes/admin.conf",
    SUPER_ADMIN_KUBECONFIG,
    "/etc/kubernetes/bootstrap-kubelet.conf",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/controller-manager.conf",
    "/etc/kubernetes/scheduler.conf",
    "/etc/systemd/system/etcd.service",
    "/etc/systemd/system/kubelet.service",
    "/var/lib/kubelet/config.yaml",
    "/etc/kubernetes/kubelet-config.yaml",
];

/// The mounts that give a pod what a unit has anyway: the system's CAs and the cluster's keys.
const IMPLICIT_MOUNTS: [&str; 13] = [
    "/etc/ca-certificates",
    "/etc/kubernetes/controller-manager.conf",
    "/etc/kubernetes/pki",
    "/etc/kubernetes/scheduler.conf",
    "/etc/kubernetes/ssl",
    "/etc/localtime",
    "/etc/pki",
    "/etc/ssl/certs",
    "/etc/ssl/etcd",
    "/lib/modules",
    "/usr/libexec/kubernetes",
    "/usr/local/share/ca-certificates",
    "/usr/share/ca-certificates",
];

pub fn list_standard_paths() -> Vec<String> {
    CLUSTER_PATHS
        .into_iter()
        .chain([KUBELET_CLIENT_CERTIFICATE])
        .map(String::from)
        .chain([format!("{MANIFEST_DIRECTORY}/")])
        .collect()
}

/// Whether the flag `name` may name a file that the component reads and that belongs to the cluster.
pub(super) fn is_input_flag(name: &str) -> bool {
    !name.split('-').any(|word| word == "log") && name != "resolv-conf"
}

/// The mounts from which `component` reads files of the user's.
pub(super) fn list_input_mounts(component: &Component) -> impl Iterator<Item = &Mount> {
    let is_implicit = |mount: &Mount| {
        IMPLICIT_MOUNTS.iter().any(|path| {
            Path::new(&mount.host_path).starts_with(path) && mount.host_path == mount.container_path
        })
    };
    // Kubespray mounts its admission configuration writable, and at a path to which those files refer.
    let holds_moved_input = |mount: &Mount| {
        let input_flags = component.flags.iter().filter(|(name, _)| {
            is_input_flag(name) && ["-file", "-config"].iter().any(|suffix| name.ends_with(suffix))
        });
        let mut mounts =
            input_flags.flat_map(|(_, values)| values).filter_map(|path| component.find_mount(path));
        mount.host_path != mount.container_path && mounts.any(|other| std::ptr::eq(other, mount))
    };
    component
        .mounts
        .iter()
        .filter(move |mount| (mount.is_read_only || holds_moved_input(mount)) && !is_implicit(mount))
}

/// The path at which kubeadm or Kubespray keeps the key of the CA certificate at `path`.
pub(super) fn derive_key_path(path: &str) -> Option<String> {
    path.strip_suffix(".crt")
        .map(|stem| format!("{stem}.key"))
        .or_else(|| Some(format!("{}-key.pem", path.strip_suffix(".pem")?)))
}

/// Lists the files that the components of `installation` read, and their units' drop-ins.
pub fn list_referenced_paths(installation: &Installation) -> Vec<String> {
    let mut paths: BTreeSet<_> =
        installation.processes.values().flat_map(|process| process.drop_in_paths.clone()).collect();
    for component in list_components(installation) {
        for (name, values) in component.flags.iter().filter(|(name, _)| is_input_flag(name)) {
            for path in values.iter().filter(|value| value.parse::<NodePath>().is_ok()) {
                let path = component.to_host_path(path.trim_end_matches('/'));
                if matches!(find_flag_rule(component.name, name), Some(Rule::Key(KeyFile::TrustBundle(_)))) {
                    paths.extend(derive_key_path(&path));
                }
                paths.insert(if name == "config-dir" { path + "/" } else { path });
            }
        }
        paths.extend(
            list_input_mounts(&component)
                .flat_map(|mount| [mount.host_path.clone(), format!("{}/", mount.host_path)]),
        );
    }
    paths.into_iter().filter(|path| !installation.files.contains_key(path)).collect()
}

pub(super) fn list_taken_over_paths(
    installation: &Installation,
    components: &[Component],
) -> BTreeSet<String> {
    let manifests = components
        .iter()
        .filter(|component| matches!(component.predecessor, Predecessor::StaticPod { .. }))
        .flat_map(|component| component.predecessor.list_paths());
    let encryption_path = components
        .iter()
        .find_map(|component| Some(component.to_host_path(component.get_flag(ENCRYPTION_FLAG)?)));
    let is_cluster_file = |path: &&String| {
        CLUSTER_PATHS
            .into_iter()
            .chain(encryption_path.as_deref())
            .any(|other| Path::new(path).starts_with(other))
            && path.parse::<NodePath>().is_ok()
            // A linked directory may be shared with other software.
            && !installation.directory_links.iter().any(|link| Path::new(path).starts_with(link))
    };
    installation.files.keys().filter(is_cluster_file).cloned().chain(manifests).collect()
}
