//! The builder that collects a plan's tasks, edges and warnings.

use std::collections::HashSet;

use super::{
    action::{Action, Converge, EtcdJoinMode},
    graph::Plan,
    membership::resolve_control_plane,
    safety_check::{SafetyCheck, Stop},
};
use crate::{
    inventory::Cluster,
    model::{Dag, Edge, NodeName, Result, RowKey, TaskId},
    resource::Server,
    role::ControlPlane,
    state::Facts,
};

pub(super) struct PlanBuilder<'a> {
    pub cluster: &'a Cluster,
    pub facts: &'a Facts,
    pub control_plane: ControlPlane,
    pub dag: Dag<Action>,
    /// The tasks that cannot start before an API server is up.
    pub api_dependent_tasks: Vec<TaskId>,
    pub warnings: Vec<String>,
    /// The rows whose state the planner has compared with the desired one.
    pub checked_rows: HashSet<RowKey>,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(cluster: &'a Cluster, facts: &'a Facts) -> Self {
        Self {
            cluster,
            facts,
            control_plane: resolve_control_plane(cluster, facts),
            dag: Dag::new(),
            api_dependent_tasks: Vec::new(),
            warnings: Vec::new(),
            checked_rows: HashSet::new(),
        }
    }

    /// Adds a task that takes nothing out of service.
    pub fn add_task(&mut self, id: String, rows: Vec<RowKey>, action: Action) -> TaskId {
        self.insert_task(id, rows, action, false)
    }

    /// Adds a task that the operator must confirm.
    pub fn add_disruptive_task(&mut self, id: String, rows: Vec<RowKey>, action: Action) -> TaskId {
        self.insert_task(id, rows, action, true)
    }

    /// Adds a task for which the caller computes `disrupts`.
    pub fn insert_task(
        &mut self,
        id: String,
        rows: Vec<RowKey>,
        action: Action,
        is_disruptive: bool,
    ) -> TaskId {
        self.dag.add_node(action.into_task(id, rows, is_disruptive))
    }

    /// Makes `dependent` wait for each of `dependencies`.
    pub fn add_dependencies(
        &mut self,
        dependencies: impl IntoIterator<Item = TaskId>,
        dependent: TaskId,
        edge: Edge,
    ) {
        for dependency in dependencies {
            self.dag.add_edge(dependency, dependent, edge);
        }
    }

    /// Makes each of `tasks` require the success of the previous one.
    pub fn chain_tasks(&mut self, tasks: &[TaskId]) {
        tasks.windows(2).for_each(|pair| self.add_dependencies([pair[0]], pair[1], Edge::Requires));
    }

    pub fn filter_tasks(&self, predicate: impl Fn(&Action) -> bool) -> Vec<TaskId> {
        self.dag.node_indices().filter(|task| predicate(&self.dag[*task].action)).collect()
    }

    pub fn get_converge(&self, task: TaskId) -> Option<&Converge> {
        match &self.dag[task].action {
            Action::Converge(converge) => Some(converge),
            _ => None,
        }
    }

    pub fn get_join_mode(&self, task: TaskId) -> Option<EtcdJoinMode> {
        self.get_converge(task)?.join_mode
    }

    /// Whether the cluster has, or is about to have, enough replicas of `server` to lose the one on `node`.
    pub fn has_redundancy(&self, server: Server, node: &NodeName) -> bool {
        match server {
            Server::Etcd => {
                let voters = self
                    .facts
                    .etcd
                    .members
                    .as_known()
                    .into_iter()
                    .flatten()
                    .filter(|member| !member.is_learner);
                voters.count().max(self.control_plane.etcd.len()) >= 3
            }
            Server::Api => {
                self.control_plane.masters.len() >= 2
                    || self.facts.list_serving_nodes(server).any(|other| other != node)
            }
        }
    }

    /// Returns the safety check for stopping `server` on `node`. Adds a warning if the stop causes an outage.
    pub fn choose_safety_check(&mut self, server: Server, node: &NodeName) -> SafetyCheck {
        if self.has_redundancy(server, node) {
            return SafetyCheck::Redundancy(server);
        }
        let warning = format!(
            "the API will be down while {} on {node} is stopped, because it has too few replicas",
            server.component()
        );
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
        SafetyCheck::Unavoidable(Stop::Server(server))
    }

    pub fn build(self) -> Result<Plan> {
        Plan::new(self.dag, self.warnings, self.checked_rows)
    }
}
