//! Assigns roles by Kubespray's groups, applies Ansible's variable precedence, and builds the inventory.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use super::{
    cluster_settings::{convert_cluster, convert_etcd, is_dual_stack},
    ini_format::parse_ini,
    inventory::{ALL, AnsibleInventory, GroupMembers, UNGROUPED, Variables},
    node_settings::{convert_bastion, convert_node},
    scope::Scope,
    variable_files::{VAULT_PREFIX, load_variables},
    yaml_format::parse_yaml,
};
use crate::{
    import::{
        draft::InventoryDraft,
        nodes::{ImportedNode, add_nodes},
        values::{NOT_CONVERTED, format_scalar, set_cluster_name},
    },
    model::{Error, Result, Role},
};

/// The groups of each role. The first is the current name.
const ROLE_GROUPS: [(Role, &[&str]); 3] = [
    (Role::Etcd, &["etcd"]),
    (Role::Master, &["kube_control_plane", "kube-master", "kube_master", "kube-control-plane"]),
    (Role::Worker, &["kube_node", "kube-node"]),
];
/// A group's variables are copied to each of its nodes, so their size needs a limit of its own.
const MAX_NODE_SETTINGS_MIB: usize = 32;
const CLUSTER_GROUP: &str = "k8s_cluster";
const BASTION: &str = "bastion";
const PRIORITY_VARIABLE: &str = "ansible_group_priority";
const SSH_PASSWORD_VARIABLES: [&str; 3] = ["ansible_password", "ansible_ssh_pass", "ansible_ssh_password"];
const SUDO_PASSWORD_VARIABLES: [&str; 4] =
    ["ansible_become_password", "ansible_become_pass", "ansible_sudo_pass", "ansible_sudo_password"];

pub struct InventoryFiles {
    /// The hosts file, as the user named it.
    pub path: PathBuf,
    pub text: String,
    /// The absolute directory of `path`.
    pub directory: PathBuf,
    /// The contents of each file under `group_vars` and `host_vars`, by its path relative to `directory`.
    pub variable_files: BTreeMap<PathBuf, Vec<u8>>,
}

pub struct ImportedInventory {
    pub draft: InventoryDraft,
    /// Every host, also those that are not nodes.
    pub hosts: Vec<String>,
    pub groups: BTreeMap<String, GroupMembers>,
}

pub fn convert(files: &InventoryFiles) -> Result<ImportedInventory> {
    let inventory = parse_hosts_file(&files.path, &files.text)?;
    let mut draft = InventoryDraft::default();
    draft.header.push(format!("Imported from {} by `kprov import ansible`.", inventory.file_name));
    set_cluster_name(&mut draft, &files.directory.file_name().unwrap_or_default().to_string_lossy());
    for key in &inventory.ignored_keys {
        draft.add_omitted(&*inventory.file_name, key, "a key that Ansible ignores");
    }
    let implicit_groups = ROLE_GROUPS.map(|(_, groups)| groups[0]).into_iter().chain([CLUSTER_GROUP]);
    let group_names: BTreeSet<_> =
        inventory.groups.keys().map(String::as_str).chain(implicit_groups).collect();
    let host_names = inventory.host_names.iter().map(String::as_str);
    let converter = Converter {
        inventory: &inventory,
        directory: &files.directory.to_string_lossy(),
        group_files: load_variables(&files.variable_files, "group_vars", group_names, &mut draft)?,
        host_files: load_variables(&files.variable_files, "host_vars", host_names, &mut draft)?,
        draft: RefCell::new(draft),
    };
    let nodes = converter.convert_hosts()?;
    converter.list_unhandled_variables();
    let mut draft = converter.draft.into_inner();
    add_nodes(&mut draft, nodes);
    Ok(ImportedInventory { draft, groups: inventory.list_group_members(), hosts: inventory.host_names })
}

fn parse_hosts_file(path: &Path, text: &str) -> Result<AnsibleInventory> {
    let (file_name, text) = (path.to_string_lossy(), text.trim_start_matches('\u{feff}'));
    if text.starts_with(VAULT_PREFIX) {
        let reason = format!("{file_name} is encrypted with Ansible Vault");
        return Err(Error::new(
            reason,
            "import a copy from `ansible-vault decrypt --output`, in the same directory",
        ));
    }
    let mut significant_lines = text.lines().filter_map(|line| line.split(['#', ';']).next()).map(str::trim);
    let first_line = significant_lines.find(|line| !line.is_empty()).unwrap_or_default();
    let is_yaml = path
        .extension()
        .is_some_and(|extension| ["yml", "yaml", "json"].iter().any(|known| extension == *known))
        || first_line == "---"
        || first_line.starts_with('{')
        || first_line.ends_with(':');
    // Ansible also accepts INI in a file with YAML's extension.
    let is_yaml = is_yaml && !first_line.starts_with('[');
    let mut inventory = if is_yaml { parse_yaml(&file_name, text)? } else { parse_ini(&file_name, text)? };
    inventory.resolve_groups()?;
    if !inventory.groups.keys().any(|group| find_role(group).is_some()) {
        return Err(Error::new(
            format!("{file_name} has none of the groups `kube_control_plane`, `kube_node` and `etcd`"),
            "pass Kubespray's hosts file, or add those groups with your own groups as their children",
        ));
    }
    Ok(inventory)
}

fn find_role(group: &str) -> Option<Role> {
    ROLE_GROUPS.iter().find(|(_, groups)| groups.contains(&group)).map(|(role, _)| *role)
}

struct Converter<'a> {
    inventory: &'a AnsibleInventory,
    directory: &'a str,
    group_files: BTreeMap<&'a str, Variables>,
    host_files: BTreeMap<&'a str, Variables>,
    draft: RefCell<InventoryDraft>,
}

/// A host with its roles, all its groups and its variables.
struct ResolvedHost<'a> {
    roles: Vec<Role>,
    groups: BTreeSet<&'a str>,
    scope: Scope<'a>,
}

impl Converter<'_> {
    /// Resolves the host `name`, which is a direct member of `groups`.
    fn resolve_host<'a>(
        &'a self,
        name: &'a str,
        groups: impl IntoIterator<Item = &'a str>,
    ) -> ResolvedHost<'a> {
        let groups = self.inventory.list_ancestors(groups);
        let roles: BTreeSet<_> = groups.iter().filter_map(|group| find_role(group)).collect();
        // Kubespray's playbooks add each host to its roles' current groups and to `k8s_cluster`.
        let role_groups =
            ROLE_GROUPS.iter().filter(|(role, _)| roles.contains(role)).map(|(_, names)| names[0]);
        let cluster_group = roles.iter().any(|role| *role != Role::Etcd).then_some(CLUSTER_GROUP);
        let all_groups = groups.iter().copied().chain(role_groups).chain(cluster_group).chain([ALL]);
        let mut ordered_groups: Vec<_> = self.inventory.list_ancestors(all_groups).into_iter().collect();
        ordered_groups.sort_by_cached_key(|name| self.get_precedence(name));

        let inline_groups = ordered_groups.iter().filter_map(|name| self.inventory.groups.get(*name));
        let inline_host = self.inventory.hosts.get(name).into_iter().flat_map(|host| &host.variables);
        let mut layers: Vec<_> = (inline_groups.map(|group| &group.variables))
            .chain(ordered_groups.iter().filter_map(|name| self.group_files.get(name)))
            .chain(inline_host.map(AsRef::as_ref))
            .chain(self.host_files.get(name))
            .filter(|layer| !layer.is_empty())
            .collect();
        layers.reverse();
        let scope =
            Scope { host_name: name, inventory_directory: self.directory, layers, draft: &self.draft };
        ResolvedHost { roles: roles.into_iter().collect(), groups, scope }
    }

    /// Returns the depth and priority of the group `name`. Of two equal groups, the later name has precedence.
    fn get_precedence(&self, name: &str) -> (usize, i64) {
        let Some(group) = self.inventory.groups.get(name) else { return (1, 1) };
        let priority =
            group.variables.get(PRIORITY_VARIABLE).inspect(|variable| variable.is_handled.set(true));
        (group.depth, priority.and_then(|variable| format_scalar(&variable.value)?.parse().ok()).unwrap_or(1))
    }

    fn convert_hosts(&self) -> Result<Vec<ImportedNode>> {
        let AnsibleInventory { file_name, host_names, .. } = self.inventory;
        let list_groups = |name| self.inventory.hosts[name].groups.iter().map(String::as_str);
        let hosts: Vec<_> =
            host_names.iter().map(|name| self.resolve_host(name, list_groups(name))).collect();

        // Kubespray runs kubeadm with the variables of the first master.
        let default_master = self.resolve_host("", ROLE_GROUPS.map(|(_, groups)| groups[0]));
        let find_scope = |role| {
            let role_groups = ROLE_GROUPS.iter().find(|(other, _)| *other == role);
            let name = role_groups.and_then(|(_, groups)| self.inventory.find_first_host(groups));
            &hosts.iter().find(|host| Some(host.scope.host_name) == name).unwrap_or(&default_master).scope
        };
        convert_cluster(find_scope(Role::Master), file_name);
        convert_etcd(find_scope(Role::Etcd));
        let is_dual_stack = is_dual_stack(find_scope(Role::Master));

        let bastion =
            hosts.iter().find(|host| host.groups.contains(BASTION) || host.scope.host_name == BASTION);
        let jump = bastion.and_then(|bastion| convert_bastion(&bastion.scope));
        let (mut nodes, mut setting_bytes) = (Vec::new(), 0);
        for ResolvedHost { roles, groups, scope } in &hosts {
            let is_bastion = bastion.is_some_and(|bastion| bastion.scope.host_name == scope.host_name);
            if roles.is_empty() {
                if !is_bastion || jump.is_none() {
                    let reason = "a host that is not in `kube_control_plane`, `kube_node` or `etcd`";
                    self.draft.borrow_mut().add_omitted(&**file_name, scope.host_name, reason);
                }
                continue;
            }
            let mut node =
                convert_node(scope, roles.clone(), jump.as_deref().filter(|_| !is_bastion), is_dual_stack);
            self.add_custom_groups(&mut node, groups);
            setting_bytes += node.count_setting_bytes();
            if setting_bytes > MAX_NODE_SETTINGS_MIB << 20 {
                return Err(Error::new(
                    format!("{file_name}: the settings of all nodes exceed {MAX_NODE_SETTINGS_MIB} MiB"),
                    "shorten the labels, taints and kubelet variables that many hosts share",
                ));
            }
            nodes.push(node);
        }
        Ok(nodes)
    }

    /// Adds `node` to those of `groups` that are the user's own, so that `--only` can select them.
    fn add_custom_groups(&self, node: &mut ImportedNode, groups: &BTreeSet<&str>) {
        let is_custom = |group: &&str| {
            find_role(group).is_none()
                && ![ALL, UNGROUPED, CLUSTER_GROUP, "k8s-cluster", BASTION].contains(group)
        };
        let custom_groups: Vec<_> = groups.iter().copied().filter(is_custom).collect();
        for group in &custom_groups {
            self.draft.borrow_mut().set(&["groups", group], toml::Table::new());
        }
        if !custom_groups.is_empty() {
            node.set(&["groups"], custom_groups);
        }
    }

    /// Lists as omitted every variable that no conversion has read.
    fn list_unhandled_variables(&self) {
        let layers = (self.inventory.groups.values().map(|group| &group.variables))
            .chain(self.inventory.hosts.values().flat_map(|host| &host.variables).map(AsRef::as_ref))
            .chain(self.group_files.values())
            .chain(self.host_files.values());
        // The hosts of a range share one layer.
        let layers: BTreeMap<_, _> = layers.map(|layer| (std::ptr::from_ref(layer), layer)).collect();
        let (handled, unhandled): (Vec<_>, Vec<_>) =
            layers.into_values().flatten().partition(|(_, variable)| variable.is_handled.get());
        let handled_names: BTreeSet<_> = handled.into_iter().map(|(name, _)| name).collect();
        for (name, variable) in unhandled {
            let reason = if SSH_PASSWORD_VARIABLES.contains(&name.as_str()) {
                "never copied; kprov prompts for it unless you set `ssh.password`"
            } else if SUDO_PASSWORD_VARIABLES.contains(&name.as_str()) {
                "never copied; kprov prompts for it unless you set `ssh.sudo_password`"
            } else if handled_names.contains(name) {
                "converted from another definition only"
            } else {
                NOT_CONVERTED
            };
            self.draft.borrow_mut().add_omitted(&*variable.source, name, reason);
        }
    }
}
