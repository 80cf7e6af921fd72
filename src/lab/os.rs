//! The operating systems of container machines, and the `--os` values that assign them to nodes.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::model::{Error, NodeName, Result, find_closest_match};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Os {
    #[default]
    Debian12,
    Debian13,
    /// Debian unstable with rust-coreutils and sudo-rs in place of GNU coreutils and sudo.
    DebianUnstableUutils,
}

impl Os {
    pub const ALL: [Self; 3] = [Self::Debian12, Self::Debian13, Self::DebianUnstableUutils];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Debian12 => "debian-12",
            Self::Debian13 => "debian-13",
            Self::DebianUnstableUutils => "debian-unstable-uutils",
        }
    }
}

impl FromStr for Os {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|os| os.as_str() == text).ok_or_else(|| {
            let names = Self::ALL.map(Self::as_str).join(", ");
            format!("{text:?} is not an operating system of the lab; use one of {names}")
        })
    }
}

impl TryFrom<String> for Os {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Os> for String {
    fn from(os: Os) -> Self {
        os.as_str().into()
    }
}

impl fmt::Display for Os {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One value of `--os`: `OS` for the lab's default, or `NODE=OS` for one machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OsAssignment {
    pub node: Option<NodeName>,
    pub os: Os,
}

impl FromStr for OsAssignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('=') {
            Some((node, os)) => Ok(Self { node: Some(node.parse()?), os: os.parse()? }),
            None => Ok(Self { node: None, os: text.parse()? }),
        }
    }
}

/// All values of `--os`, validated against each other and the lab's nodes.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct OsSelection {
    pub default: Option<Os>,
    pub by_node: BTreeMap<NodeName, Os>,
}

impl OsSelection {
    pub fn new(assignments: &[OsAssignment], nodes: &[&NodeName]) -> Result<Self> {
        let mut selection = Self::default();
        for OsAssignment { node, os } in assignments {
            let earlier = match node {
                None => selection.default.replace(*os),
                Some(node) if nodes.contains(&node) => selection.by_node.insert(node.clone(), *os),
                Some(node) => {
                    let fix = match find_closest_match(node.as_str(), nodes.iter().map(|name| name.as_str()))
                    {
                        Some(name) => format!("did you mean `--os {name}={os}`?"),
                        None => "name a node of the inventory".into(),
                    };
                    return Err(Error::new(format!("`--os {node}={os}` names no node of this lab"), fix));
                }
            };
            if let Some(earlier) = earlier.filter(|earlier| earlier != os) {
                let target = node.as_ref().map_or("the whole lab", NodeName::as_str);
                return Err(Error::new(
                    format!("`--os` assigns both {earlier} and {os} to {target}"),
                    "give `--os OS` once for the lab, and `--os NODE=OS` once for each node that differs",
                ));
            }
        }
        Ok(selection)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_os(values: &[&str]) -> Result<OsSelection> {
        let assignments: Vec<_> = values.iter().map(|value| value.parse().unwrap()).collect();
        OsSelection::new(&assignments, &[&"master1".parse().unwrap(), &"worker1".parse().unwrap()])
    }

    #[test]
    fn a_node_assignment_is_independent_of_the_default() {
        let expected = OsSelection {
            default: Some(Os::Debian13),
            by_node: [("worker1".parse().unwrap(), Os::DebianUnstableUutils)].into(),
        };
        assert_eq!(select_os(&["worker1=debian-unstable-uutils", "debian-13"]), Ok(expected));
    }

    #[test]
    fn invalid_assignments_are_rejected_with_the_cause() {
        assert!("ubuntu".parse::<OsAssignment>().unwrap_err().contains("debian-12, debian-13"));
        assert!(select_os(&["workr1=debian-13"]).unwrap_err().fix.contains("`--os worker1=debian-13`"));
        for (values, expected) in [
            (["debian-12", "debian-13"], "both debian-12 and debian-13 to the whole lab"),
            (["worker1=debian-12", "worker1=debian-13"], "both debian-12 and debian-13 to worker1"),
        ] {
            assert!(select_os(&values).unwrap_err().reason.contains(expected));
        }
    }
}
