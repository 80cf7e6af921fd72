//! Ansible's hosts, groups and variables, independent of the file format.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use petgraph::{algo::toposort, graph::DiGraph};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::host_pattern::{build_host_limit_error, expand_pattern};
use crate::{
    inventory::MAX_NODES,
    model::{Error, Result},
};

pub const ALL: &str = "all";
pub const UNGROUPED: &str = "ungrouped";
const MAX_GROUPS: usize = 1_000;
/// The limit on host entries after range expansion, and on group memberships including inherited ones.
const MAX_HOST_ENTRIES: usize = 200_000;

pub struct Variable {
    pub value: Value,
    /// The file that defines the variable.
    pub source: Rc<str>,
    /// Whether the variable was converted, or already listed as omitted.
    pub is_handled: Cell<bool>,
}

impl Variable {
    pub fn new(value: Value, source: &Rc<str>) -> Self {
        Self { value, source: source.clone(), is_handled: Cell::new(false) }
    }
}

pub type Variables = BTreeMap<String, Variable>;

#[derive(Default)]
pub struct Host {
    /// The groups that list the host directly.
    pub groups: BTreeSet<String>,
    /// The variables of each entry for the host, in file order. The hosts of a range share one.
    pub variables: Vec<Rc<Variables>>,
}

#[derive(Default)]
pub struct Group {
    pub parents: BTreeSet<String>,
    pub variables: Variables,
    /// The length of the longest path from `all`.
    pub depth: usize,
    /// The first host that the group lists directly, after the index of its entry in the file.
    pub first_host: Option<(usize, String)>,
}

/// The direct members of an Ansible group, as `ansible-inventory --list` prints them.
#[derive(Default, Serialize, JsonSchema)]
pub struct GroupMembers {
    pub hosts: Vec<String>,
    pub children: Vec<String>,
}

pub struct AnsibleInventory {
    pub file_name: Rc<str>,
    pub hosts: BTreeMap<String, Host>,
    /// The names of `hosts`, in file order.
    pub host_names: Vec<String>,
    pub groups: BTreeMap<String, Group>,
    /// The key paths that Ansible ignores.
    pub ignored_keys: Vec<String>,
    host_entry_count: usize,
}

impl AnsibleInventory {
    pub fn new(file_name: &str) -> Self {
        Self {
            file_name: file_name.into(),
            hosts: BTreeMap::new(),
            host_names: Vec::new(),
            groups: [ALL, UNGROUPED].map(|name| (name.into(), Group::default())).into(),
            ignored_keys: Vec::new(),
            host_entry_count: 0,
        }
    }

    /// Returns the group `name`, which is created if it does not exist.
    pub fn add_group(&mut self, name: &str) -> Result<&mut Group> {
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(name) {
            let reason = format!("the inventory has more than {MAX_GROUPS} groups");
            return Err(Error::new(reason, "remove the groups that the cluster does not use"));
        }
        Ok(self.groups.entry(name.into()).or_default())
    }

    /// Adds the hosts of `pattern` to `group`, which must exist.
    pub fn add_hosts(&mut self, group: &str, pattern: &str, variables: Variables) -> Result<()> {
        let (names, port) = expand_pattern(pattern)?;
        if let (Some(group), Some(name)) = (self.groups.get_mut(group), names.first()) {
            group.first_host.get_or_insert_with(|| (self.host_entry_count, name.clone()));
        }
        self.host_entry_count += names.len();
        if self.host_entry_count > MAX_HOST_ENTRIES {
            return Err(build_membership_limit_error());
        }
        let variables = Rc::new(variables);
        for name in names {
            let host = self.hosts.entry(name).or_insert_with_key(|name| {
                self.host_names.push(name.clone());
                // Ansible uses the port of a host's first entry only.
                let port =
                    port.map(|port| ("ansible_port".into(), Variable::new(port.into(), &self.file_name)));
                Host {
                    variables: port.map(|port| Rc::new([port].into())).into_iter().collect(),
                    ..Host::default()
                }
            });
            host.groups.insert(group.into());
            host.variables.extend((!variables.is_empty()).then(|| variables.clone()));
        }
        if self.hosts.len() > MAX_NODES {
            return Err(build_host_limit_error());
        }
        Ok(())
    }

    /// Fills the implicit groups `all` and `ungrouped`, and computes each group's depth. Fails on a cycle.
    pub fn resolve_groups(&mut self) -> Result<()> {
        for host in self.hosts.values_mut() {
            host.groups.retain(|group| group != ALL && group != UNGROUPED);
            if host.groups.is_empty() {
                host.groups.insert(UNGROUPED.into());
            }
        }
        for (_, group) in
            self.groups.iter_mut().filter(|(name, group)| *name != ALL && group.parents.is_empty())
        {
            group.parents.insert(ALL.into());
        }
        let mut graph = DiGraph::<String, ()>::new();
        let indices: BTreeMap<_, _> =
            self.groups.keys().map(|name| (name, graph.add_node(name.clone()))).collect();
        for (name, group) in &self.groups {
            graph.extend_with_edges(group.parents.iter().map(|parent| (indices[parent], indices[name])));
        }
        let order = toposort(&graph, None).map_err(|_| {
            let is_cycle = |nodes: &Vec<_>| nodes.len() > 1 || graph.contains_edge(nodes[0], nodes[0]);
            let cycle = petgraph::algo::kosaraju_scc(&graph).into_iter().find(is_cycle).unwrap_or_default();
            let names: BTreeSet<_> = cycle.into_iter().map(|index| graph[index].as_str()).collect();
            let names = names.into_iter().collect::<Vec<_>>().join(", ");
            Error::new(
                format!("{}: the children of these groups form a cycle: {names}", self.file_name),
                "remove one of them from the children that list it",
            )
        })?;
        for name in order.into_iter().map(|index| &graph[index]) {
            let depth = self.groups[name].parents.iter().map(|parent| self.groups[parent].depth + 1).max();
            self.groups.entry(name.clone()).or_default().depth = depth.unwrap_or(0);
        }
        let mut membership_count = 0;
        for host in self.hosts.values() {
            membership_count += self.list_ancestors(host.groups.iter().map(String::as_str)).len();
            if membership_count > MAX_HOST_ENTRIES {
                return Err(add_location(&self.file_name, build_membership_limit_error()));
            }
        }
        Ok(())
    }

    /// Returns `groups` with all their ancestors.
    pub fn list_ancestors<'a>(&'a self, groups: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'a str> {
        let (mut ancestors, mut pending) = (BTreeSet::new(), groups.into_iter().collect::<Vec<_>>());
        while let Some(name) = pending.pop() {
            if ancestors.insert(name) {
                pending.extend(
                    self.groups.get(name).iter().flat_map(|group| &group.parents).map(String::as_str),
                );
            }
        }
        ancestors
    }

    /// Returns the first host of the groups `names`. A group's own hosts precede those of its children.
    pub fn find_first_host(&self, names: &[&str]) -> Option<&str> {
        let is_selected = |name: &str| self.list_ancestors([name]).iter().any(|group| names.contains(group));
        let groups = self.groups.iter().filter(|(name, _)| is_selected(name));
        let first_hosts = groups.filter_map(|(_, group)| Some((group.depth, group.first_host.as_ref()?)));
        first_hosts.min().map(|(_, (_, host_name))| host_name.as_str())
    }

    pub fn list_group_members(&self) -> BTreeMap<String, GroupMembers> {
        let mut members: BTreeMap<_, GroupMembers> = BTreeMap::new();
        for (name, group) in &self.groups {
            members.entry(name.clone()).or_default();
            for parent in &group.parents {
                members.entry(parent.clone()).or_default().children.push(name.clone());
            }
        }
        for name in &self.host_names {
            for group in &self.hosts[name].groups {
                members.entry(group.clone()).or_default().hosts.push(name.clone());
            }
        }
        members
    }
}

fn build_membership_limit_error() -> Error {
    Error::new(
        format!("the groups list more than {MAX_HOST_ENTRIES} hosts in total, with those of their children"),
        "remove the groups that the cluster does not use",
    )
}

/// Returns `error` with `location` before its reason.
pub fn add_location(location: &str, error: Error) -> Error {
    Error { reason: format!("{location}: {}", error.reason), ..error }
}
