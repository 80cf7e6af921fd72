//! The [`Lab`] handle: a lab's directory and its loaded state.

use super::{
    directory::LabDirectory,
    state::{Driver, LabState, Machine},
};
use crate::model::{Error, NodeName, Result, find_closest_match};

/// A handle to an existing lab. Dropping it leaves the machines running.
#[derive(Clone, Debug)]
pub struct Lab {
    pub(super) directory: LabDirectory,
    pub(super) state: LabState,
}

impl Lab {
    pub fn driver(&self) -> Driver {
        self.state.driver
    }

    pub(super) fn get_machine(&self, node: &NodeName) -> Result<&Machine> {
        self.state.machines.get(node).ok_or_else(|| {
            let names = || self.state.machines.keys().map(NodeName::as_str);
            let fix = match find_closest_match(node.as_str(), names()) {
                Some(name) => format!("did you mean {name}?"),
                None => format!("name one of {}", names().collect::<Vec<_>>().join(", ")),
            };
            Error::new(format!("the lab has no machine {node}"), fix)
        })
    }
}
