//! Validates component settings, and rejects those that would break the cluster or weaken its security.

use super::{
    CONFIGURABLE_COMPONENTS, Document, Settings,
    problem::{ProblemCollector, SourceLocation},
    references::PathReference,
    resolve::normalize_flag_name,
    values::{Flag, NodePath},
};

const REMOVE_FLAG_FIX: &str = "remove it";

/// Flags that kprov sets and other settings depend on, as `(component, flag, fix)`.
const RESERVED_FLAGS: &[(&str, &str, &str)] = &[
    ("etcd", "data-dir", "set etcd.data_dir"),
    ("etcd", "wal-dir", "put etcd.data_dir on the fast disk"),
    ("etcd", "config-file", "give each setting in etcd.args"),
    ("etcd", "force-new-cluster", REMOVE_FLAG_FIX),
    ("etcd", "initial-cluster", REMOVE_FLAG_FIX),
    ("etcd", "initial-cluster-state", REMOVE_FLAG_FIX),
    ("etcd", "initial-cluster-token", REMOVE_FLAG_FIX),
    ("etcd", "initial-advertise-peer-urls", REMOVE_FLAG_FIX),
    ("etcd", "listen-peer-urls", REMOVE_FLAG_FIX),
    ("etcd", "listen-client-urls", REMOVE_FLAG_FIX),
    ("apiserver", "advertise-address", "set the node's address"),
    ("apiserver", "secure-port", "set api.endpoint to a load balancer in front of port 6443"),
    ("apiserver", "etcd-servers", "give machines the etcd role"),
    ("apiserver", "service-cluster-ip-range", "set network.services"),
    ("apiserver", "service-node-port-range", "set network.node_ports"),
    ("apiserver", "anonymous-auth", "remove the flag; anonymous access is limited to the health endpoints"),
    ("controller_manager", "cluster-cidr", "set network.pods"),
    ("controller_manager", "allocate-node-cidrs", "remove it, as each node is given its subnet"),
    ("kubelet", "root-dir", "set kubelet.data_dir"),
    ("kubelet", "hostname-override", "set the node's name"),
    ("kubelet", "node-ip", "set the node's address"),
    ("kubelet", "config", "use kubelet.config"),
    ("kube_proxy", "config", "use kube_proxy.config"),
    ("containerd", "root", "set containerd.config.root"),
];

/// Kubelet flags and configuration keys that apply only if the kubelet creates the Node, each with the
/// inventory key that replaces it.
const REGISTRATION_SETTINGS: &[(&str, &str)] =
    &[("node-labels", "labels"), ("register-with-taints", "taints"), ("registerWithTaints", "taints")];

/// System directories, which cannot be a component's data directory.
const SYSTEM_DIRECTORIES: &[&str] =
    &["/bin", "/boot", "/etc", "/home", "/lib", "/opt", "/root", "/usr", "/var", "/var/lib", "/var/log"];
/// Directories whose contents are lost at reboot.
const VOLATILE_DIRECTORIES: &[&str] = &["/dev", "/proc", "/run", "/sys", "/tmp", "/var/run"];

/// Validates the settings of the cluster, each group and each node. Returns the local files that they
/// reference, along with the registry CA files and the gate script.
pub(super) fn check_settings(
    document: &Document,
    node_locations: &[SourceLocation],
    problems: &mut ProblemCollector,
) -> Vec<PathReference> {
    let layers = [(SourceLocation::default(), document.settings())]
        .into_iter()
        .chain(
            document
                .groups
                .iter()
                .map(|(name, group)| (SourceLocation::from_key_path("groups").join(name), group.settings())),
        )
        .chain(
            document
                .nodes
                .iter()
                .zip(node_locations)
                .map(|(entry, location)| (location.clone(), entry.settings())),
        );
    let mut references: Vec<_> = (document.registries.iter())
        .filter_map(|(host, registry)| {
            Some((SourceLocation::from_key_path("registries").join(host).join("ca"), registry.ca.as_ref()?))
        })
        .collect();
    references.extend(
        document.rollout.gate.iter().map(|gate| (SourceLocation::from_key_path("rollout.gate"), gate)),
    );
    problems.check(
        &SourceLocation::from_key_path("backup.folder"),
        document.backup.directory.as_ref().map_or(Ok(()), check_data_directory),
    );
    for (layer_location, layer_settings) in layers {
        for (component, settings) in CONFIGURABLE_COMPONENTS
            .into_iter()
            .zip(layer_settings)
            .filter(|(_, component_settings)| **component_settings != Settings::default())
        {
            let location = layer_location.join(component);
            check_flags(component, settings, &location.join("args"), problems);
            check_environment(settings, &location.join("env"), problems);
            check_config_and_data_dir(component, settings, &location, problems);
            if component == "kubelet" {
                check_registration(settings, &location, problems);
            }
            references.extend(
                settings.files.iter().map(|(target, source)| (location.join("files").join(target), source)),
            );
        }
    }
    references
        .into_iter()
        .map(|(location, path)| PathReference { location, path: path.clone(), allows_directory: false })
        .collect()
}

fn check_flags(
    component: &str,
    settings: &Settings,
    location: &SourceLocation,
    problems: &mut ProblemCollector,
) {
    for (raw_name, flag) in &settings.args {
        let name = normalize_flag_name(raw_name);
        let reserved =
            RESERVED_FLAGS.iter().find(|(owner, reserved, _)| (*owner, *reserved) == (component, name));
        let message = if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            format!("{raw_name:?} is not a flag's name; write it like max-requests-inflight = 800")
        } else if let Some((_, _, fix)) = reserved {
            format!("kprov sets --{name} itself, and other settings depend on it; {fix}")
        } else if component == "apiserver" && name.starts_with("oidc-") {
            "the API server cannot combine --oidc-* flags with an authentication file, which it needs here; \
             describe the issuer under `jwt` in a file named by authentication-config"
                .into()
        } else if let Err(message) = check_single_line(flag) {
            message
        } else {
            continue;
        };
        problems.add_error(&location.join(raw_name), message);
    }
}

pub(super) fn check_single_line(flag: &Flag) -> Result<(), String> {
    if flag.values().iter().any(|value| value.chars().any(char::is_control)) {
        return Err(
            "a value cannot hold a line break or another control character; write it on one line".into()
        );
    }
    Ok(())
}

fn check_environment(settings: &Settings, location: &SourceLocation, problems: &mut ProblemCollector) {
    for (name, value) in &settings.env {
        let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let result = if !is_name {
            Err(format!("{name:?} is not a variable's name; write it like GOGC = 200"))
        } else if name.starts_with("ETCD_") {
            Err("a flag or kprov's own variable may conflict with it; set the flag in etcd.args".into())
        } else if matches!(value, Flag::Repeated(_)) {
            Err("a variable cannot be a list; write one string".into())
        } else {
            check_single_line(value)
        };
        problems.check(&location.join(name), result);
    }
}

/// Validates `config` and `data_dir`, which only some components accept.
fn check_config_and_data_dir(
    component: &str,
    settings: &Settings,
    location: &SourceLocation,
    problems: &mut ProblemCollector,
) {
    if !settings.config.is_empty() && matches!(component, "etcd" | "apiserver" | "controller_manager") {
        problems.add_error(
            &location.join("config"),
            format!("{component} has no configuration file; use {component}.args"),
        );
    }
    match (component, &settings.data_dir) {
        (_, None) => {}
        ("etcd" | "kubelet", Some(directory)) => {
            problems.check(&location.join("data_dir"), check_data_directory(directory));
        }
        ("containerd", _) => problems
            .add_error(&location.join("data_dir"), "containerd has no data_dir; set containerd.config.root"),
        _ => problems
            .add_error(&location.join("data_dir"), format!("{component} keeps no data; remove data_dir")),
    }
    if let ("containerd", Some(root)) = (component, settings.config.get("root")) {
        let directory =
            root.as_str().unwrap_or_default().parse().and_then(|directory| check_data_directory(&directory));
        problems.check(&location.join("config").join("root"), directory);
    }
}

/// Rejects the kubelet `settings` that are in [`REGISTRATION_SETTINGS`].
fn check_registration(settings: &Settings, location: &SourceLocation, problems: &mut ProblemCollector) {
    let flags = settings
        .args
        .keys()
        .map(|raw_name| (location.join("args").join(raw_name), normalize_flag_name(raw_name)));
    let keys = settings.config.keys().map(|key| (location.join("config").join(key), key.as_str()));
    for (location, name) in flags.chain(keys) {
        if let Some((_, replacement_key)) = REGISTRATION_SETTINGS.iter().find(|(ignored, _)| *ignored == name)
        {
            problems.add_error(
                &location,
                format!("kprov creates the Node, so the kubelet would ignore {name}; set `{replacement_key}` on the node or its group"),
            );
        }
    }
}

fn check_data_directory(directory: &NodePath) -> Result<(), String> {
    if SYSTEM_DIRECTORIES.contains(&directory.as_str()) {
        return Err(format!(
            "{directory} is a shared system directory; use a dedicated directory for the data"
        ));
    }
    match VOLATILE_DIRECTORIES
        .iter()
        .find(|volatile| std::path::Path::new(directory.as_str()).starts_with(volatile))
    {
        Some(volatile) => Err(format!(
            "data under {volatile} does not survive a reboot; use a directory on a persistent disk"
        )),
        None => Ok(()),
    }
}
