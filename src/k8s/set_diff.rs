//! The changes that make the live objects match an object set.

use serde_json::Value;

use super::{object::ObjectId, update::Update};

#[derive(Clone, Debug, Default)]
pub struct SetDiff {
    /// The manifests of the objects that do not exist.
    pub create: Vec<Value>,
    pub update: Vec<Update>,
    pub recreate: Vec<Update>,
    pub delete: Vec<ObjectId>,
    /// Objects that are no longer desired, but are not deleted because they hold data.
    pub retained: Vec<ObjectId>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectChange {
    Create(ObjectId),
    Update(ObjectId),
    Recreate(ObjectId),
    Delete(ObjectId),
}

impl ObjectChange {
    /// Whether the change interrupts a workload. A DaemonSet's old pod stops before its replacement starts.
    pub fn is_disruptive(&self) -> bool {
        match self {
            Self::Create(_) => false,
            Self::Update(id) => id.kind == "DaemonSet",
            Self::Recreate(_) | Self::Delete(_) => true,
        }
    }
}

impl std::fmt::Display for ObjectChange {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Create(id) => write!(f, "create {id}"),
            Self::Update(id) => write!(f, "update {id}"),
            Self::Recreate(id) => write!(f, "recreate {id} (an immutable field changed)"),
            Self::Delete(id) => write!(f, "delete {id}"),
        }
    }
}

impl SetDiff {
    /// The updates that may turn out to be no change, or a recreation, once the server has been asked.
    pub fn list_unverified_updates(&self) -> impl Iterator<Item = &Update> {
        self.update.iter().filter(|update| update.dry_run_result.is_none())
    }

    /// The manifests of the objects to create, update or recreate.
    pub fn list_manifests(&self) -> Vec<&Value> {
        self.create
            .iter()
            .chain(self.update.iter().chain(&self.recreate).map(|update| &update.manifest))
            .collect()
    }

    /// Lists all changes, with the disruptive ones last.
    pub fn list_changes(&self) -> Vec<ObjectChange> {
        let mut changes: Vec<_> = (self.create.iter().map(ObjectId::from_object).map(ObjectChange::Create))
            .chain(self.update.iter().map(Update::id).map(ObjectChange::Update))
            .chain(self.recreate.iter().map(Update::id).map(ObjectChange::Recreate))
            .chain(self.delete.iter().cloned().map(ObjectChange::Delete))
            .collect();
        changes.sort_by_key(ObjectChange::is_disruptive);
        changes
    }

    pub fn describe_changes(&self) -> Vec<String> {
        self.list_changes().iter().map(ObjectChange::to_string).collect()
    }

    pub fn list_warnings(&self) -> impl Iterator<Item = String> {
        self.retained.iter().map(|id| {
            format!(
                "{id} is no longer declared, but may hold data, so it is kept; `--delete {}` deletes it",
                id.to_cli_name()
            )
        })
    }
}
