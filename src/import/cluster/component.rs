//! Reads how a component runs, from its static pod, its unit's process or its DaemonSet.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{
    k8s::{manifest::parse_value, object::get_array_items},
    model::Version,
    resource::{
        Blob,
        adoption::{Predecessor, STATIC_PODS, get_manifest_path},
    },
    state::{Installation, UnitProcess},
};

pub(super) const ETCD: &str = "etcd";
pub(super) const API_SERVER: &str = "kube-apiserver";
pub(super) const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub(super) const SCHEDULER: &str = "kube-scheduler";
pub(super) const KUBELET: &str = "kubelet";
pub(super) const KUBE_PROXY: &str = "kube-proxy";
pub(super) const CONTAINERD: &str = "containerd";

/// The units whose process is read, each with the arguments that make its binary describe itself.
pub const INSPECTED_UNITS: [(&str, &[&str]); 3] =
    [(KUBELET, &[]), (ETCD, &["--version"]), (CONTAINERD, &["config", "dump"])];

/// The drop-in of kubeadm's package, which is masked even where it is not installed yet.
const KUBEADM_DROP_IN: &str = "10-kubeadm.conf";

/// The variables that systemd or a DaemonSet sets, and the prefixes of those that only hold a unit's arguments.
const IMPLICIT_VARIABLES: &str = "DOCKER_SOCKET ETCD_UNSUPPORTED_ARCH HOME INVOCATION_ID JOURNAL_STREAM LANG LANGUAGE LOGNAME NODE_NAME \
    NOTIFY_SOCKET PATH SHELL SYSTEMD_EXEC_PID USER";
const IMPLICIT_PREFIXES: [&str; 7] =
    ["container", "ETCDCTL_", "KUBELET_", "KUBE_LOG", "KUBE_ALLOW", "LC_", "MEMORY_PRESSURE_"];

/// The fields of a pod and of its container that a unit cannot reproduce.
const UNSUPPORTED_POD_FIELDS: [&str; 5] = [
    "/containers/1",
    "/initContainers",
    "/hostAliases",
    "/securityContext/runAsUser",
    "/containers/0/envFrom",
];

pub(super) struct Mount {
    pub container_path: String,
    pub host_path: String,
    pub is_read_only: bool,
}

pub(super) struct Component {
    /// The name of the part that replaces the component.
    pub name: &'static str,
    pub predecessor: Predecessor,
    pub version: Option<Version>,
    /// The values of each flag, by its name without dashes.
    pub flags: BTreeMap<String, Vec<String>>,
    pub environment: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    /// Describes each property that a unit of kprov's cannot have.
    pub unsupported: Vec<String>,
}

impl Component {
    /// The inventory table that holds the component's settings.
    pub fn settings_key(&self) -> &'static str {
        match self.name {
            API_SERVER => "apiserver",
            CONTROLLER_MANAGER => "controller_manager",
            SCHEDULER => "scheduler",
            KUBE_PROXY => "kube_proxy",
            other => other,
        }
    }

    /// The value that applies, unless it is empty.
    pub fn get_flag(&self, name: &str) -> Option<&str> {
        self.flags.get(name)?.last().map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn find_mount(&self, path: &str) -> Option<&Mount> {
        let mounts =
            self.mounts.iter().filter(|mount| std::path::Path::new(path).starts_with(&mount.container_path));
        mounts.max_by_key(|mount| mount.container_path.len())
    }

    /// Converts a path as the component sees it to one on the machine.
    pub fn to_host_path(&self, path: &str) -> String {
        self.find_mount(path)
            .map_or(path.into(), |mount| path.replacen(&mount.container_path, &mount.host_path, 1))
    }

    /// The file that the flag `name` refers to.
    pub fn read_flag_file<'a>(&self, name: &str, installation: &'a Installation) -> Option<&'a Blob> {
        installation.files.get(&self.to_host_path(self.get_flag(name)?))
    }

    /// `spec` is the `spec` of a pod.
    pub fn from_pod(name: &'static str, spec: &Value, predecessor: Predecessor) -> Self {
        let container = &spec["containers"][0];
        let to_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let arguments: Vec<_> = ["command", "args"]
            .iter()
            .flat_map(|key| get_array_items(&container[key]))
            .map(to_text)
            .collect();
        let variables = get_array_items(&container["env"])
            .iter()
            .filter(|variable| !is_implicit(&to_text(&variable["name"])));
        let (literal, computed): (Vec<_>, Vec<_>) =
            variables.partition(|variable| variable["valueFrom"].is_null());
        let find_mount = |mount: &Value| {
            let volume =
                get_array_items(&spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?;
            Some(Mount {
                container_path: to_text(&mount["mountPath"]).trim_end_matches('/').into(),
                host_path: volume["hostPath"]["path"].as_str()?.trim_end_matches('/').into(),
                is_read_only: mount["readOnly"] == true,
            })
        };
        let fields = UNSUPPORTED_POD_FIELDS
            .iter()
            .filter(|field| spec.pointer(field).is_some_and(|value| !value.is_null() && *value != 0));
        let environment = literal
            .iter()
            .map(|variable| (to_text(&variable["name"]), to_text(&variable["value"])))
            .collect();
        let mut component = Self::new(name, predecessor, &arguments, environment);
        component.version = container["image"].as_str().and_then(Version::from_image_tag);
        component.mounts =
            get_array_items(&container["volumeMounts"]).iter().filter_map(find_mount).collect();
        component.unsupported.extend(fields.map(|field| format!("the pod's field {field}")));
        component.unsupported.extend(
            computed.iter().map(|variable| format!("the computed variable {}", to_text(&variable["name"]))),
        );
        component
    }

    fn from_process(name: &'static str, process: &UnitProcess, installation: &Installation) -> Self {
        let replaces_command = |path: &&String| {
            installation.files.get(*path).is_some_and(|file| {
                String::from_utf8_lossy(&file.bytes)
                    .lines()
                    .any(|line| line.trim_start().starts_with("ExecStart="))
            })
        };
        let drop_ins =
            process.drop_in_paths.iter().filter(replaces_command).filter_map(|path| path.rsplit('/').next());
        let drop_in_masks = drop_ins
            .chain((name == KUBELET).then_some(KUBEADM_DROP_IN))
            .map(|file_name| format!("/etc/systemd/system/{name}.service.d/{file_name}"))
            .collect();
        let environment =
            process.environment.clone().into_iter().filter(|(name, _)| !is_implicit(name)).collect();
        let mut component =
            Self::new(name, Predecessor::Unit { drop_in_masks }, &process.arguments, environment);
        component.version = process.query_output.split_whitespace().find_map(|word| word.parse().ok());
        component.unsupported.extend((!process.is_root).then(|| "a user other than root".into()));
        component
    }

    fn new(
        name: &'static str,
        predecessor: Predecessor,
        command_line: &[String],
        mut environment: BTreeMap<String, String>,
    ) -> Self {
        let mut flags = parse_flags(command_line.get(1..).unwrap_or_default());
        // etcd reads each flag from a variable too.
        for (variable, value) in
            environment.extract_if(.., |variable, _| name == ETCD && variable.starts_with("ETCD_"))
        {
            flags.entry(variable["ETCD_".len()..].to_lowercase().replace('_', "-")).or_insert(vec![value]);
        }
        let is_direct = command_line.first().and_then(|binary| binary.rsplit('/').next()) == Some(name);
        let unsupported =
            (!is_direct).then(|| format!("a command other than `{name}`")).into_iter().collect();
        Self { name, predecessor, version: None, flags, environment, mounts: Vec::new(), unsupported }
    }
}

fn is_implicit(variable: &str) -> bool {
    IMPLICIT_VARIABLES.split(' ').any(|name| name == variable)
        || IMPLICIT_PREFIXES.iter().any(|prefix| variable.starts_with(prefix))
}

/// Accepts `--name=value`, `--name value` and `--name`, which means true.
pub(super) fn parse_flags(arguments: &[String]) -> BTreeMap<String, Vec<String>> {
    let (mut flags, mut arguments) = (BTreeMap::<_, Vec<_>>::new(), arguments.iter().peekable());
    while let Some(argument) = arguments.next() {
        let flag = argument.trim_start_matches('-');
        let (name, value) = flag.split_once('=').unwrap_or_else(|| {
            (flag, arguments.next_if(|next| !next.starts_with('-')).map_or("true", String::as_str))
        });
        flags.entry(name.replace('_', "-")).or_default().push(value.into());
    }
    flags
}

pub(super) fn parse_yaml(file: &Blob) -> Option<Value> {
    parse_value("", &file.bytes).ok().filter(Value::is_object)
}

/// Lists the components that run on a machine, except kube-proxy and containerd.
pub(super) fn list_components(installation: &Installation) -> Vec<Component> {
    let static_pods = STATIC_PODS.into_iter().filter_map(|(name, port)| {
        let manifest = get_manifest_path(name);
        let pod = parse_yaml(installation.files.get(&manifest)?).unwrap_or_default();
        Some(Component::from_pod(name, &pod["spec"], Predecessor::StaticPod { manifest, port }))
    });
    let units = [KUBELET, ETCD].into_iter().filter_map(|name| {
        Some(Component::from_process(name, installation.processes.get(name)?, installation))
    });
    static_pods.chain(units).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_every_spelling() {
        let arguments = ["--a=b=c", "-v", "2", "--dry_run", "--a", "d", "--empty="].map(String::from);
        let expected = r#"{"a":["b=c","d"],"dry-run":["true"],"empty":[""],"v":["2"]}"#;
        assert_eq!(serde_json::json!(parse_flags(&arguments)).to_string(), expected);
    }
}
