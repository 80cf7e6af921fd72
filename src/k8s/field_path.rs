//! Paths to the fields of an object, and sets of them, in the `FieldsV1` format of `metadata.managedFields`.

use serde_json::{Value, json};

use super::object::get_array_items;
use crate::model::escape_pointer_segment;

/// Each step is `f:NAME` for a field, `k:KEYS` for a list item with those keys, or `v:VALUE` for a set item.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldPath(Vec<String>);

/// The step that marks a node of a field set as a member although it has children.
const SELF_STEP: &str = ".";

impl FieldPath {
    pub fn from_fields(names: &[&str]) -> Self {
        Self(names.iter().map(|name| format!("f:{name}")).collect())
    }

    pub fn steps(&self) -> &[String] {
        &self.0
    }

    pub fn join(&self, step: &str) -> Self {
        Self(self.0.iter().cloned().chain([step.into()]).collect())
    }

    /// The name of the field at the end of this path. `None` for a list item.
    pub fn field_name(&self) -> Option<&str> {
        self.0.last()?.strip_prefix("f:")
    }

    /// The path of the field `name` in the same map.
    pub fn to_sibling(&self, name: &str) -> Self {
        Self(self.0[..self.0.len() - 1].to_vec()).join(&format!("f:{name}"))
    }

    pub fn find_value<'a>(&self, object: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(object, |value, step| Some(find_child(value, step)?.1))
    }

    /// The JSON pointer of this path in `object`, if the field exists.
    pub fn find_pointer(&self, mut object: &Value) -> Option<String> {
        let mut pointer = String::new();
        for step in &self.0 {
            let (key, child) = find_child(object, step)?;
            pointer.extend(["/", &escape_pointer_segment(&key)]);
            object = child;
        }
        Some(pointer)
    }

    /// Removes this field from `object`, if it exists.
    pub fn remove_value(&self, object: &mut Value) -> Option<Value> {
        let (step, parent_steps) = self.0.split_last()?;
        let parent = object.pointer_mut(&Self(parent_steps.to_vec()).find_pointer(object)?)?;
        let (key, _) = find_child(parent, step)?;
        match parent {
            Value::Array(items) => Some(items.remove(key.parse().ok()?)),
            other => other.as_object_mut()?.remove(&key),
        }
    }

    /// The node of `field_set` at this path. It exists if the set has this field or one below it.
    pub fn find_node<'a>(&self, field_set: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(field_set, |node, step| node.get(step))
    }

    pub fn insert_into_set(&self, field_set: &mut Value) {
        let mut node = field_set;
        for step in &self.0 {
            if is_leaf(node) {
                node[SELF_STEP] = json!({});
            }
            node = &mut node[step];
        }
        *node = json!({});
    }

    /// Removes this field and those below it from `field_set`.
    pub fn remove_from_set(&self, field_set: &mut Value) {
        remove_node(field_set, &self.0);
    }
}

fn remove_node(node: &mut Value, steps: &[String]) {
    let (Some(children), Some((step, remaining_steps))) = (node.as_object_mut(), steps.split_first()) else {
        return;
    };
    let Some(child) = children.get_mut(step).filter(|child| remaining_steps.is_empty() || !is_leaf(child))
    else {
        return;
    };
    remove_node(child, remaining_steps);
    // An emptied node would be read as a member of the set.
    if remaining_steps.is_empty() || is_leaf(child) {
        children.remove(step);
    }
}

/// Whether `node` of a field set is a member without children.
pub fn is_leaf(node: &Value) -> bool {
    node.as_object().is_some_and(|children| children.is_empty())
}

/// The step to each child of `node` in a field set, and that child.
pub fn list_children(node: &Value) -> impl Iterator<Item = (&String, &Value)> {
    node.as_object().into_iter().flatten().filter(|(step, _)| *step != SELF_STEP)
}

/// Adds the fields of `other` to `field_set`.
pub fn merge_field_sets(field_set: &mut Value, other: &Value) {
    if field_set.is_null() {
        *field_set = json!({});
    }
    list_children(other).for_each(|(step, child)| merge_field_sets(&mut field_set[step], child));
}

/// Returns the key or index of the child of `value` that `step` selects, and that child.
pub fn find_child<'a>(value: &'a Value, step: &str) -> Option<(String, &'a Value)> {
    let (step_type, argument) = step.split_once(':')?;
    if step_type == "f" {
        return Some((argument.into(), value.get(argument)?));
    }
    let (argument, items): (Value, _) = (serde_json::from_str(argument).ok()?, get_array_items(value));
    // A manifest may omit a key that has a default, as it does a port's protocol.
    let has_keys = |item: &Value, allows_defaults: bool| {
        argument.as_object().into_iter().flatten().all(|(key, expected)| {
            let may_be_default = allows_defaults && (key != "protocol" || expected == "TCP");
            item[key] == *expected || may_be_default && item[key].is_null()
        })
    };
    let index = match step_type {
        "k" => [false, true]
            .into_iter()
            .find_map(|allows_defaults| items.iter().position(|item| has_keys(item, allows_defaults))),
        _ => items.iter().position(|item| *item == argument),
    }?;
    Some((index.to_string(), &items[index]))
}
