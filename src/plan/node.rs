//! Plans the deploy tasks of one node: its record, uploads, parts and Node object.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{
    action::{Action, Condition, StatusFreshness},
    adoption_step::AdoptionStep,
    builder::PlanBuilder,
    diff::{Diff, DiffInput},
    part::{PartPlanner, Sequencing},
};
use crate::{
    inventory::{Node, Plugin, RoleName},
    k8s::{node::NodeView, node_spec::NodeSpec},
    model::{Artifact, Edge, Priority, Role, RowKey, TaskId},
    resource::{Capability, Part, Policy, Resource, TrackedMembership, record::NodeRegistration},
    role::DeclaredPart,
    state::Machine,
};

/// Which of a node's parts are planned.
#[derive(Clone, Copy)]
pub(super) enum PartScope<'a> {
    All,
    /// Only installed parts that depend on one of `memberships` or, if `include_pending` is set, have an
    /// uncommitted change.
    MembershipDependents {
        memberships: &'a [TrackedMembership],
        include_pending: bool,
    },
}

/// The task of one part, with the properties that determine its order.
pub(super) struct PartTask {
    pub id: TaskId,
    pub policy: Policy,
    /// The stage of the rollout: etcd, master, or `None` for node services such as the kubelet.
    pub stage: Option<Role>,
    pub sequencing: Sequencing,
    /// Whether the task continues a change that an earlier run left uncommitted.
    pub is_pending: bool,
}

/// The tasks of one node that other nodes' tasks may wait for.
#[derive(Default)]
pub(super) struct NodeTasks {
    /// Writes the node record. All of the node's other tasks depend on this task.
    pub record_task: Option<TaskId>,
    pub parts: Vec<PartTask>,
    /// Whether pods must be evicted before the node's services restart.
    pub needs_drain: bool,
    pub uploads: BTreeMap<Artifact, TaskId>,
    pub commit_task: Option<TaskId>,
    pub ready_task: Option<TaskId>,
}

impl NodeTasks {
    pub fn filter_part_tasks(&self, predicate: impl Fn(&PartTask) -> bool) -> Vec<TaskId> {
        self.parts.iter().filter(|part| predicate(part)).map(|part| part.id).collect()
    }

    pub fn list_stage_tasks(&self, stage: Option<Role>, sequencing: Sequencing) -> Vec<TaskId> {
        self.filter_part_tasks(|part| part.stage == stage && part.sequencing == sequencing)
    }

    pub fn find_provider(&self, capability: Capability) -> Option<TaskId> {
        self.parts.iter().find(|part| part.policy.provides == Some(capability)).map(|part| part.id)
    }
}

/// Adds one node's tasks to `builder`, and collects their ids in `tasks`.
pub(super) struct NodePlanner<'a, 'b> {
    pub builder: &'a mut PlanBuilder<'b>,
    pub node: &'a Node,
    pub machine: &'a Machine,
    pub renew_certificates: bool,
    /// Whether this node creates the cluster's identity and keys.
    pub is_initial_master: bool,
    /// Whether the list of removed nodes is unreadable, so that adding a blank machine needs confirmation.
    pub removals_unknown: bool,
    pub tasks: NodeTasks,
}

impl NodePlanner<'_, '_> {
    /// The node's result rows, except etcd's.
    fn list_non_etcd_rows(&self) -> Vec<RowKey> {
        self.node.rows(|role| role != Role::Etcd)
    }

    /// Adds a task that takes nothing out of service.
    fn add_task(&mut self, name: &str, rows: Vec<RowKey>, action: Action) -> TaskId {
        self.insert_task(name, rows, action, false)
    }

    /// Adds the task `NODE/name` after the node record's task, so that nothing is written to a machine before
    /// the machine is marked as a member of this cluster.
    fn insert_task(&mut self, name: &str, rows: Vec<RowKey>, action: Action, is_disruptive: bool) -> TaskId {
        let task =
            self.builder.insert_task(format!("{}/{name}", self.node.name), rows, action, is_disruptive);
        self.builder.add_dependencies(self.tasks.record_task, task, Edge::Requires);
        task
    }

    /// Adds the task that writes `registration` to the node record, unless the record is up to date.
    pub fn add_record_task(&mut self, mut registration: NodeRegistration) {
        let recorded = self.machine.record.as_ref().map(|record| &record.registration);
        if let Some(recorded) = recorded {
            registration.roles.extend(&recorded.roles);
            registration.data_directories.extend(recorded.data_directories.clone());
        }
        let has_current_keys = self.machine.identity.is_some()
            && self.machine.record_generation >= self.builder.facts.keys.generation;
        let with_keys = self.node.has_role(Role::Master) && !has_current_keys;
        let (name, action) = if self.is_initial_master {
            ("master-init", Action::InitCluster { registration })
        } else if with_keys {
            let name = if self.machine.identity.is_some() { "keys" } else { "master-join" };
            (name, Action::WriteNodeRecord { registration, with_keys })
        } else if recorded != Some(&registration) || self.machine.is_record_rebuilt {
            ("node-init", Action::WriteNodeRecord { registration, with_keys })
        } else {
            return;
        };
        let may_be_removed = recorded.is_none() && self.removals_unknown;
        if self.builder.facts.is_node_removed(&self.node.name) {
            let action = Action::MarkRemoved { node: self.node.name.clone(), removed: false };
            let id = format!("{}/rejoin", self.node.name);
            self.tasks.record_task = Some(self.builder.add_disruptive_task(id, self.node.all_rows(), action));
        }
        self.tasks.record_task = Some(self.insert_task(name, self.node.all_rows(), action, may_be_removed));
    }

    /// Adds the task that saves an adopted node's files, which all of the node's later tasks depend on.
    pub fn add_take_over_task(&mut self) {
        // Only a part shows that an earlier run has finished this task.
        let is_needed = self.builder.facts.is_adopting() && self.machine.parts.is_empty();
        let Some(record) = self.machine.adoption.clone().filter(|_| is_needed) else {
            return;
        };
        let step = AdoptionStep::TakeOverNode { node: self.node.name.clone(), record: record.into() };
        self.tasks.record_task =
            Some(self.add_task("take-over", self.node.all_rows(), Action::Adoption(step)));
    }

    /// Adds and orders the tasks of the `declared` parts that are in `scope`.
    pub fn add_parts(&mut self, mut declared: Vec<DeclaredPart>, scope: PartScope) {
        let deleted = self.list_deleted_parts(&declared);
        let first_deleted_index = declared.len();
        declared.extend(deleted);
        let mut owner_counts = HashMap::new();
        for path in
            declared.iter().flat_map(|declared| &declared.part.resources).flat_map(Resource::list_paths)
        {
            *owner_counts.entry(path).or_default() += 1;
        }
        let services: BTreeSet<_> =
            declared.iter().filter_map(|declared| declared.part.service.clone()).collect();
        let mut order = PartOrder::default();
        for (index, declared) in declared.into_iter().enumerate() {
            let name = declared.part.name.clone();
            order.after.insert(name.clone(), declared.part.after.clone());
            if !self.is_in_scope(&declared, scope) {
                continue;
            }
            let facts = self.builder.facts;
            let diff_input = DiffInput {
                machine: self.machine,
                keys: &facts.keys,
                now: facts.now,
                force_renewal: self.renew_certificates,
            };
            let mut diff = Diff::compute(&declared.part, diff_input);
            // A file or a service may have moved to another part.
            diff.removed_paths.retain(|path| !owner_counts.contains_key(path));
            diff.removed_service.take_if(|unit| services.contains(unit));
            let DeclaredPart { role, is_node_init, before, after, .. } = &declared;
            let (role, is_node_init, roles) = (role.clone(), *is_node_init, [before.clone(), after.clone()]);
            let Some(task) = self.add_part(declared, diff, &owner_counts) else { continue };
            if index >= first_deleted_index {
                let deletion = &mut self.builder.dag[task];
                (deletion.is_disruptive, deletion.is_interruptible) = (true, false);
            }
            order.tasks.insert(name, task);
            match role {
                Some(RoleName::Custom(_)) => order.custom.push((task, roles)),
                Some(RoleName::Builtin(role)) => order.builtin.push((role, task)),
                // The worker role has no parts other than those of `roles/node`.
                None if is_node_init => order.builtin.push((Role::Worker, task)),
                None => {}
            }
        }
        order.add_edges(self.builder);
        self.add_commit();
    }

    /// Returns the recorded parts of the node's custom roles that those roles no longer declare.
    fn list_deleted_parts(&self, declared: &[DeclaredPart]) -> Vec<DeclaredPart> {
        let names = self
            .machine
            .parts
            .keys()
            .filter(|name| declared.iter().all(|declaration| declaration.part.name != **name));
        let create_declaration = |name: &String| {
            let role = self.node.custom_roles.get(name.split_once('.')?.0)?;
            Some(DeclaredPart {
                role: Some(RoleName::Custom(role.clone())),
                is_node_init: false,
                before: Vec::new(),
                after: Vec::new(),
                part: Part { name: name.clone(), ..Part::default() },
                enabled: false,
            })
        };
        names.filter_map(create_declaration).collect()
    }

    fn is_in_scope(&self, declared: &DeclaredPart, scope: PartScope) -> bool {
        let Part { name, policy, .. } = &declared.part;
        let is_installed = self.machine.parts.contains_key(name);
        // Keep helm while a release may be installed: `kprov remove --addon` needs helm to uninstall it.
        if !declared.enabled && policy.provides == Some(Capability::Helm) {
            let api = self.builder.facts.api.as_ref();
            if api.is_none_or(|api| api.addons.values().any(|live| live.record.namespace.is_some())) {
                return false;
            }
        }
        match scope {
            PartScope::All => is_installed || declared.enabled,
            PartScope::MembershipDependents { memberships, include_pending } => {
                let depends_on_membership = policy
                    .follows
                    .is_some_and(|depends_on_membership| memberships.contains(&depends_on_membership));
                let is_pending = include_pending && self.machine.pending_parts.contains_key(name);
                is_installed && depends_on_membership
                    || is_pending && (is_installed || self.builder.facts.is_adopting())
            }
        }
    }

    /// Adds the task of one part and its uploads. Returns `None` if the part is up to date and healthy.
    fn add_part(
        &mut self,
        declared: DeclaredPart,
        diff: Diff,
        owner_counts: &HashMap<String, usize>,
    ) -> Option<TaskId> {
        let DeclaredPart { role, before, part, enabled, .. } = declared;
        let rows = match &role {
            Some(role) => vec![RowKey::for_node(role, &self.node.name)],
            // This part waits for the API, so its failure must not fail the node's etcd row.
            None if part.policy.needs_api => self.list_non_etcd_rows(),
            None => self.node.all_rows(),
        };
        // A custom role is rolled out in the stage of the first built-in role in its `before`.
        let stage = match &role {
            Some(RoleName::Builtin(role)) => Some(*role),
            _ => before.iter().min().copied(),
        };
        let stage =
            stage.filter(|role| [Role::Etcd, Role::Master].contains(role) && self.node.has_role(*role));
        let (name, policy, missing_artifacts, is_pending) =
            (part.name.clone(), part.policy.clone(), diff.missing_artifacts.clone(), diff.is_pending);
        let mut planner =
            PartPlanner { builder: self.builder, node: self.node, machine: self.machine, owner_counts };
        let plan = planner.plan_part(part, diff, enabled)?;
        if let (Action::Converge(converge), Sequencing::Rolling) = (&plan.action, plan.sequencing) {
            self.tasks.needs_drain |= policy.drain_for_new_binary && converge.diff.replaces_binary()
                || !converge.checkpoints.is_empty();
        }
        let id = self.insert_task(&name, rows.clone(), plan.action, plan.is_disruptive);
        for artifact in missing_artifacts {
            let upload = self.add_upload(artifact, &rows);
            self.builder.add_dependencies([upload], id, Edge::Requires);
        }
        self.builder.api_dependent_tasks.extend(policy.needs_api.then_some(id));
        self.tasks.parts.push(PartTask { id, policy, stage, sequencing: plan.sequencing, is_pending });
        Some(id)
    }

    fn add_upload(&mut self, artifact: Artifact, rows: &[RowKey]) -> TaskId {
        if let Some(task) = self.tasks.uploads.get(&artifact) {
            return *task;
        }
        let action = Action::StageArtifact {
            node: self.node.name.clone(),
            artifact: artifact.clone(),
            sources: Vec::new(),
        };
        let task = self.add_task(&format!("upload-{}", artifact.name), rows.to_vec(), action);
        // No pod can start until the control plane runs, so its uploads precede those of workers.
        if self.node.is_master_or_etcd() {
            self.builder.dag[task].priority = Priority::High;
        }
        self.tasks.uploads.insert(artifact, task);
        task
    }

    /// Adds one task that waits for the Node's status and commits all of the node's deferred changes. The
    /// task runs even if some of those changes fail.
    fn add_commit(&mut self) {
        let deferred = self.tasks.filter_part_tasks(|part| {
            self.builder.get_converge(part.id).is_some_and(|converge| converge.defers_commit)
        });
        if deferred.is_empty() {
            return;
        }
        let (facts, name, version) = (self.builder.facts, &self.node.name, self.builder.cluster.kubernetes);
        let diffs = || deferred.iter().filter_map(|task| Some(&self.builder.get_converge(*task)?.diff));
        let kubelet =
            self.tasks.find_provider(Capability::Kubelet).and_then(|task| self.builder.get_converge(task));
        let is_upgraded = kubelet
            .is_some_and(|converge| converge.defers_commit && converge.diff.replaces_binary())
            && facts.live_node(name).is_some_and(|live| !live.has_kubelet_minor_version(version));
        let freshness = if is_upgraded {
            StatusFreshness::KubeletVersion(version)
        } else if diffs().all(|diff| diff.changes_only_certificates() && !diff.is_pending) {
            StatusFreshness::Any
        } else {
            StatusFreshness::AfterLeaseRenewals
        };
        let require_ready = self.builder.cluster.network.plugin != Plugin::None || facts.is_node_ready(name);
        let commit = self.add_task(
            "commit",
            self.list_non_etcd_rows(),
            Action::CommitNode { node: name.clone(), require_ready, freshness },
        );
        let kubelet = self.tasks.find_provider(Capability::Kubelet);
        self.builder.add_dependencies(deferred.into_iter().chain(kubelet), commit, Edge::After);
        self.builder.api_dependent_tasks.push(commit);
        self.tasks.commit_task = Some(commit);
    }

    /// Adds the tasks that register the Node and wait for its status.
    pub fn add_node_object_tasks(&mut self, spec: NodeSpec) {
        let register = self.add_register(spec);
        self.add_readiness_wait(register);
    }

    /// Adds the task that creates or updates the Node. Returns `None` if the Node matches `spec`.
    fn add_register(&mut self, spec: NodeSpec) -> Option<TaskId> {
        let facts = self.builder.facts;
        let live = facts.live_node(&self.node.name).map(NodeView::as_json);
        let kubelet = self.tasks.find_provider(Capability::Kubelet);
        let is_new = self.machine.get_component_version("kubelet").is_none();
        let changes = match (live, facts.api.is_some() || is_new) {
            (Some(live), _) => Some(spec.apply(Some(live)).1).filter(|changes| !changes.is_empty()),
            (None, true) => Some(vec!["create the Node, with its subnet, labels and taints".into()]),
            (None, false) => Some(Vec::new()),
        };
        let evicts_pods = live.map_or(facts.restored_backup.is_some(), |live| spec.evicts_pods(live));
        let action = Action::Register { spec, changes: changes?, evicts_pods };
        let register = self.insert_task("register", self.list_non_etcd_rows(), action, evicts_pods);
        if let Some(kubelet) = kubelet.filter(|_| is_new) {
            // Create the Node after the kubelet's dependencies, but before the kubelet can register the Node
            // without its subnet, labels and taints.
            let dependencies: Vec<_> =
                self.builder.dag.neighbors_directed(kubelet, petgraph::Incoming).collect();
            self.builder.add_dependencies(dependencies, register, Edge::Requires);
            self.builder.add_dependencies([register], kubelet, Edge::Requires);
        }
        self.builder.api_dependent_tasks.push(register);
        if let Some(commit) = self.tasks.commit_task {
            self.builder.add_dependencies([register], commit, Edge::After);
        }
        Some(register)
    }

    /// Adds a wait for the Node's status if the kubelet has a task, a node service restarts, or the Node is
    /// missing or not Ready.
    fn add_readiness_wait(&mut self, register: Option<TaskId>) {
        let facts = self.builder.facts;
        let live = facts.live_node(&self.node.name);
        let kubelet = self.tasks.find_provider(Capability::Kubelet);
        let require_ready = self.builder.cluster.network.plugin != Plugin::None;
        let restarts = self.tasks.list_stage_tasks(None, Sequencing::Rolling);
        if kubelet.is_some()
            || !restarts.is_empty()
            || live.is_none_or(|live| require_ready && !live.is_ready())
        {
            let freshness = if facts.restored_backup.is_some() {
                StatusFreshness::AfterLeaseRenewals
            } else {
                StatusFreshness::Any
            };
            let action = Action::Await(Condition::NodeReported {
                node: self.node.name.clone(),
                require_ready,
                freshness,
            });
            let task = self.add_task("ready", self.list_non_etcd_rows(), action);
            self.builder.add_dependencies(
                kubelet.into_iter().chain(register).chain(restarts).chain(self.tasks.commit_task),
                task,
                Edge::Requires,
            );
            self.builder.api_dependent_tasks.push(task);
            self.tasks.ready_task = Some(task);
        }
    }
}

/// The ordering constraints between one node's parts.
#[derive(Default)]
struct PartOrder {
    /// Each part's `after` list, including parts that have no task.
    after: BTreeMap<String, Vec<String>>,
    tasks: BTreeMap<String, TaskId>,
    builtin: Vec<(Role, TaskId)>,
    /// Each task of a custom role, with the role's `before` and `after`.
    custom: Vec<(TaskId, [Vec<Role>; 2])>,
}

impl PartOrder {
    fn add_edges(&self, builder: &mut PlanBuilder) {
        let list_builtin = |roles: &[Role]| -> Vec<_> {
            let is_included =
                |role: &Role| roles.contains(role) || *role == Role::Worker && roles.contains(&Role::Ingress);
            self.builtin.iter().filter(|(role, _)| is_included(role)).map(|(_, task)| *task).collect()
        };
        for (task, [before, after]) in &self.custom {
            builder.add_dependencies(list_builtin(after), *task, Edge::Requires);
            list_builtin(before)
                .into_iter()
                .for_each(|dependent| builder.add_dependencies([*task], dependent, Edge::Requires));
        }
        for (name, task) in &self.tasks {
            builder.add_dependencies(self.list_predecessors(name), *task, Edge::Requires);
        }
    }

    /// Returns the tasks that part `name` waits for, following `after` transitively through parts without a
    /// task.
    fn list_predecessors(&self, name: &str) -> BTreeSet<TaskId> {
        let (mut tasks, mut visited, mut queue) = (BTreeSet::new(), BTreeSet::new(), vec![name]);
        while let Some(name) = queue.pop() {
            for predecessor in
                self.after.get(name).into_iter().flatten().filter(|predecessor| visited.insert(*predecessor))
            {
                match self.tasks.get(predecessor) {
                    Some(task) => _ = tasks.insert(*task),
                    None => queue.push(predecessor),
                }
            }
        }
        tasks
    }
}
