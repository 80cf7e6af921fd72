//! Converts one component's flags, variables, files and configuration to its table in the inventory.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{
    component::{
        API_SERVER, CONTROLLER_MANAGER, Component, ETCD, KUBE_PROXY, KUBELET, SCHEDULER, parse_yaml,
    },
    config::reduce_config,
    findings::Findings,
    flag_rules::{Decision, apply_rule, find_flag_rule},
    keys::find_managed_providers,
    network::LiveNetwork,
    paths::{ENCRYPTION_FLAG, is_input_flag, list_input_mounts},
};
use crate::{
    model::{Digest, NodeName},
    resource::Blob,
    state::Installation,
};

const METRICS_URL: &str = "http://127.0.0.1:2381";

/// Converts the components of one node.
pub(super) struct SettingsImporter<'a> {
    pub node: &'a NodeName,
    pub address: String,
    pub installation: &'a Installation,
    pub network: &'a LiveNetwork,
    /// kube-proxy's configuration, which is not on the node.
    pub proxy_config: &'a Value,
    pub findings: &'a mut Findings,
    /// The contents of each file that a table refers to.
    pub files: &'a mut BTreeMap<Digest, Blob>,
}

impl SettingsImporter<'_> {
    /// Returns the table of `component`. Each flag is a list, and each file a digest.
    pub fn import_component(&mut self, component: &Component) -> Value {
        for property in &component.unsupported {
            self.findings.add_blocker(
                Some(self.node),
                component.name,
                format!("it runs with {property}, which kprov's unit cannot have"),
            );
        }
        let args = self.import_flags(component);
        let mut table = json!({ "files": self.import_files(component, &args), "args": args, "env": component.environment, "config": self.import_config(component) });
        match component.name {
            ETCD => {
                table["data_dir"] = component
                    .to_host_path(component.get_flag("data-dir").unwrap_or_default())
                    .trim_end_matches('/')
                    .into()
            }
            KUBELET => {
                table["data_dir"] =
                    component.get_flag("root-dir").unwrap_or("/var/lib/kubelet").trim_end_matches('/').into()
            }
            _ => {}
        }
        table
    }

    fn import_flags(&mut self, component: &Component) -> BTreeMap<String, Vec<String>> {
        let mut args = BTreeMap::new();
        for (name, values) in &component.flags {
            let decision = match values.join(",") {
                value if value.contains("$(") && name != "hostname-override" => {
                    Decision::Block("its value refers to a variable".into())
                }
                value => apply_rule(find_flag_rule(component.name, name), &value, &self.address),
            };
            // A unit writes where the pod's volume is.
            let convert_path = |value: &String| match component.find_mount(value) {
                Some(mount)
                    if !mount.is_read_only
                        && !list_input_mounts(component).any(|input| std::ptr::eq(input, mount)) =>
                {
                    component.to_host_path(value)
                }
                _ => value.clone(),
            };
            match decision {
                Decision::Omit => {}
                Decision::Copy => {
                    _ = args.insert(name.clone(), values.iter().map(convert_path).collect::<Vec<_>>())
                }
                Decision::Block(reason) => self.findings.add_blocker(
                    Some(self.node),
                    format!("--{name} of {}", component.name),
                    reason,
                ),
            }
        }
        let retention_flags: &[_] = match component.name {
            API_SERVER if args.contains_key("audit-log-path") => {
                &[("audit-log-maxage", "0"), ("audit-log-maxbackup", "0")]
            }
            CONTROLLER_MANAGER => &[("terminated-pod-gc-threshold", "12500")],
            _ => &[],
        };
        // kprov's own defaults would delete logs and pods that the cluster has retained.
        for (name, value) in retention_flags {
            args.entry(name.to_string()).or_insert_with(|| vec![value.to_string()]);
        }
        if component.name == API_SERVER {
            let default_issuer = [format!("https://kubernetes.default.svc.{}", self.network.dns_domain)];
            args.retain(|name, values| name != "service-account-issuer" || *values != default_issuer);
            if find_managed_providers(component, self.installation).is_some() {
                args.remove(ENCRYPTION_FLAG);
            }
        }
        if component.name == ETCD {
            let name = component.get_flag("name").filter(|name| *name != self.node.as_str());
            args.extend(name.map(|name| ("name".into(), vec![name.into()])));
            args.extend(
                component
                    .get_flag("listen-metrics-urls")
                    .and_then(add_loopback_metrics_url)
                    .map(|urls| ("listen-metrics-urls".into(), vec![urls])),
            );
        }
        args
    }

    /// Returns the files that `args` name, and those in the component's own mounts, by the path at which it reads them.
    fn import_files(
        &mut self,
        component: &Component,
        args: &BTreeMap<String, Vec<String>>,
    ) -> BTreeMap<String, Digest> {
        let all_files = &self.installation.files;
        let flag_values = args.iter().filter(|(name, _)| is_input_flag(name)).flat_map(|(_, values)| values);
        let mut files: BTreeMap<_, _> = flag_values
            .filter_map(|path| Some((path.clone(), all_files.get(&component.to_host_path(path))?)))
            .collect();
        let mounts = list_input_mounts(component)
            .map(|mount| (mount.host_path.as_str(), mount.container_path.as_str()));
        for (host_directory, directory) in
            mounts.chain(component.get_flag("config-dir").map(|path| (path, path)))
        {
            let mounted_files =
                all_files.iter().filter(|(path, _)| std::path::Path::new(path).starts_with(host_directory));
            files.extend(
                mounted_files.map(|(path, file)| (path.replacen(host_directory, directory, 1), file)),
            );
        }
        // kprov writes the files of the omitted flags itself.
        let omitted_values: Vec<_> = component
            .flags
            .iter()
            .filter(|(name, _)| !args.contains_key(*name))
            .flat_map(|(_, values)| values)
            .collect();
        files.retain(|path, _| !omitted_values.contains(&path));
        self.files.extend(files.values().map(|file| (file.digest, (*file).clone())));
        files.into_iter().map(|(path, file)| (path, file.digest)).collect()
    }

    fn import_config(&mut self, component: &Component) -> Map<String, Value> {
        let config = match component.name {
            KUBE_PROXY => Some(self.proxy_config.clone()).filter(Value::is_object),
            KUBELET | SCHEDULER if component.flags.contains_key("config") => {
                component.read_flag_file("config", self.installation).and_then(parse_yaml)
            }
            _ => return Map::new(),
        };
        let mut blockers = Vec::new();
        blockers.extend(
            config.is_none().then(|| (component.name.into(), "its configuration file cannot be read".into())),
        );
        let mut config = reduce_config(component.name, &config.unwrap_or_default(), &mut blockers);
        blockers
            .into_iter()
            .for_each(|(subject, reason)| self.findings.add_blocker(Some(self.node), subject, reason));
        let derived_values = [
            ("clusterDNS", json!([self.network.dns_address])),
            ("clusterCIDR", json!(self.network.pods.join(","))),
        ];
        config.retain(|key, value| {
            !derived_values.iter().any(|(derived_key, derived)| key == derived_key && value == derived)
        });
        // kprov would lower the default of 110 pods to what the node's subnet holds.
        if component.name == KUBELET && self.network.node_prefix > 25 {
            config.entry("maxPods").or_insert(110.into());
        }
        config
    }
}

/// Returns `urls` with kprov's own among them, or `None` if it is the only one.
fn add_loopback_metrics_url(urls: &str) -> Option<String> {
    let covers_loopback = urls.split(',').any(|url| [METRICS_URL, "http://0.0.0.0:2381"].contains(&url));
    (urls != METRICS_URL).then(|| if covers_loopback { urls.into() } else { format!("{urls},{METRICS_URL}") })
}
