//! The order in which objects are applied: by stage, and within a stage after the objects that they refer to.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{algo::tarjan_scc, graph::DiGraph};
use serde_json::Value;

use super::{kind::is_builtin_kind, object::ObjectId};

/// Objects of an earlier stage are applied first and deleted last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Namespace,
    Crd,
    Configuration,
    Workload,
    /// A webhook that is registered before its server runs would block the creation of that server.
    Extension,
    CustomResource,
}

/// The kinds of the references whose field name does not contain their kind.
const KINDS_BY_FIELD: [(&str, &str); 4] = [
    ("claimname", "PersistentVolumeClaim"),
    ("volumename", "PersistentVolume"),
    ("policyname", "ValidatingAdmissionPolicy"),
    ("parentrefs", "Gateway"),
];

pub fn get_stage(id: &ObjectId) -> Stage {
    match (id.group(), id.kind.as_str()) {
        _ if !is_builtin_kind(id) => Stage::CustomResource,
        (_, "Namespace") => Stage::Namespace,
        (_, "CustomResourceDefinition") => Stage::Crd,
        (_, "Pod" | "ReplicationController") | ("apps" | "batch" | "autoscaling", _) => Stage::Workload,
        ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => Stage::Extension,
        _ => Stage::Configuration,
    }
}

/// Finds the objects of a list that another object refers to.
pub struct ReferenceIndex {
    ids: Vec<ObjectId>,
    indices_by_name: BTreeMap<String, Vec<usize>>,
}

impl ReferenceIndex {
    pub fn new(objects: &[&Value]) -> Self {
        let ids: Vec<_> = objects.iter().map(|object| ObjectId::from_object(object)).collect();
        let mut indices_by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, id) in ids.iter().enumerate() {
            indices_by_name.entry(id.name.clone()).or_default().push(index);
        }
        Self { ids, indices_by_name }
    }

    /// Returns the indices of the objects that `object` refers to. A reference is a name with a `kind` beside it,
    /// or a name in a field that is named after a kind, such as `serviceAccountName` or `issuerRef.name`.
    pub fn list_references(&self, object: &Value) -> BTreeSet<usize> {
        let id = ObjectId::from_object(object);
        let mut references = BTreeSet::new();
        // A ServiceAccount lists its token Secrets, which are deleted if they are created before it.
        if id.is_crd() || id.is_core_kind("ServiceAccount") {
            return references;
        }
        // Each entry has a value, the name of its field, and the map that holds it if it is that map's `name`.
        let mut pending = vec![(object, "", &Value::Null)];
        while let Some((value, field, reference)) = pending.pop() {
            match value {
                Value::Array(items) => pending.extend(items.iter().map(|item| (item, field, &Value::Null))),
                Value::Object(fields) => pending.extend(fields.iter().map(|(key, child)| {
                    if key == "name" { (child, field, value) } else { (child, key.as_str(), &Value::Null) }
                })),
                Value::String(name) => {
                    let namespace = reference["namespace"].as_str().or(id.namespace.as_deref());
                    references.extend(self.indices_by_name.get(name).into_iter().flatten().filter(|index| {
                        let target = &self.ids[**index];
                        let has_kind = reference["kind"]
                            .as_str()
                            .map_or_else(|| is_named_after(field, &target.kind), |kind| kind == target.kind);
                        has_kind
                            && *target != id
                            && (target.namespace.is_none() || target.namespace.as_deref() == namespace)
                    }));
                }
                _ => {}
            }
        }
        references
    }
}

fn is_named_after(field: &str, kind: &str) -> bool {
    let field = field.to_ascii_lowercase().replace('-', "");
    field.contains(&kind.to_ascii_lowercase()) || KINDS_BY_FIELD.contains(&(&field, kind))
}

/// Splits the indices of `objects` into batches, in the order to apply them. The objects of one batch may be
/// applied concurrently. Objects that refer to each other share a batch.
pub fn split_into_batches(objects: &[&Value]) -> Vec<Vec<usize>> {
    let index = ReferenceIndex::new(objects);
    let stages: Vec<_> = index.ids.iter().map(get_stage).collect();
    let mut graph = DiGraph::<(), ()>::new();
    let nodes: Vec<_> = objects.iter().map(|_| graph.add_node(())).collect();
    for (source, object) in objects.iter().enumerate() {
        let targets =
            index.list_references(object).into_iter().filter(|target| stages[*target] == stages[source]);
        graph.extend_with_edges(targets.map(|target| (nodes[source], nodes[target])));
    }
    let mut depths = vec![0; objects.len()];
    let mut batches: BTreeMap<_, Vec<_>> = BTreeMap::new();
    // A component comes after all those that it refers to.
    for component in tarjan_scc(&graph) {
        let targets = component.iter().flat_map(|node| graph.neighbors(*node));
        let depth = 1 + targets.map(|target| depths[target.index()]).max().unwrap_or(0);
        for node in component {
            depths[node.index()] = depth;
            batches.entry((stages[node.index()], depth)).or_default().push(node.index());
        }
    }
    batches.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::manifest::parse_objects;

    #[test]
    fn objects_come_after_those_that_they_refer_to() {
        let manifest = "
{apiVersion: example.com/v1, kind: Certificate, metadata: {name: a}, spec: {issuerRef: {name: a}}}
---
{apiVersion: example.com/v1, kind: Issuer, metadata: {name: a}}
---
{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: a}, spec: {scaleTargetRef: {kind: Deployment, name: a}}}
---
{apiVersion: apps/v1, kind: Deployment, metadata: {name: a}}
---
{apiVersion: v1, kind: Secret, metadata: {name: a, annotations: {kubernetes.io/service-account.name: a}}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: a}, secrets: [{name: a}]}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: a}, spec: {volumeName: a}}
---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: a}, spec: {claimRef: {kind: PersistentVolumeClaim, name: a}}}";
        let objects = parse_objects("a.yaml", manifest.as_bytes(), "default").unwrap();
        let mut batches = split_into_batches(&objects.iter().map(|(object, _)| object).collect::<Vec<_>>());
        batches.iter_mut().for_each(|batch| batch.sort());
        assert_eq!(batches, [&[5, 6, 7][..], &[4], &[3], &[2], &[1], &[0]]);
    }
}
