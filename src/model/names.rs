//! Names of clusters, nodes and roles.

use std::{cmp::Ordering, fmt, str::FromStr, sync::Arc};

pub(super) fn is_dns_name(name: &str) -> bool {
    name.len() <= 253
        && name.split('.').all(|label| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
                && !label.starts_with('-')
                && !label.ends_with('-')
        })
}

/// The candidate most similar to `input`, if `input` is likely a typo of one.
pub fn find_closest_match<'a>(input: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let input = input.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&input, candidate), candidate))
        .filter(|(similarity, _)| *similarity > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// Orders runs of digits by value, so that `w2` comes before `w10`.
fn compare_natural(a: &str, b: &str) -> Ordering {
    fn split_digit_runs(name: &str) -> impl Iterator<Item = (usize, &[u8])> {
        name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(|run| {
            let digits = &run[run.iter().take_while(|&&b| b == b'0').count()..];
            if run[0].is_ascii_digit() { (digits.len(), digits) } else { (usize::MAX, run) }
        })
    }
    split_digit_runs(a).cmp(split_digit_runs(b)).then_with(|| a.cmp(b))
}

/// Defines a validated name type. `$noun` is the noun that its parse error uses.
macro_rules! define_name_type {
    ($type:ident, $noun:literal) => {
        /// A lower-case DNS name of at most 63 characters, so that it also fits a label's value.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub struct $type(Arc<str>);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let name = text.to_ascii_lowercase();
                if name.len() > 63 || !is_dns_name(&name) {
                    return Err(format!(
                        "{text:?} cannot name a {}; use up to 63 letters, digits, `-` and `.`, \
                         with a letter or digit at each end",
                        $noun
                    ));
                }
                Ok(Self(name.into()))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                compare_natural(&self.0, &other.0)
            }
        }

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        super::impl_string_serde!($type);
    };
}

define_name_type!(NodeName, "node");
define_name_type!(ClusterName, "cluster");
define_name_type!(AddonName, "namespace or an add-on");

impl NodeName {
    /// Formats up to five `names` for a message, followed by the number omitted.
    pub fn format_list<'a>(names: impl IntoIterator<Item = &'a Self>) -> String {
        let names: Vec<_> = names.into_iter().map(Self::as_str).collect();
        match names.split_at_checked(5) {
            Some((shown, omitted)) if !omitted.is_empty() => {
                format!("{} and {} more", shown.join(", "), omitted.len())
            }
            _ => names.join(", "),
        }
    }
}

/// A built-in node role. Results list roles in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Etcd,
    Master,
    Worker,
    Ingress,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Etcd, Self::Master, Self::Worker, Self::Ingress];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Master => "master",
            Self::Worker => "worker",
            Self::Ingress => "ingress",
        }
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_ascii_lowercase();
        if matches!(name.as_str(), "control-plane" | "control_plane" | "controlplane") {
            return Ok(Self::Master);
        }
        Self::ALL.into_iter().find(|role| role.as_str() == name).ok_or_else(|| {
            match find_closest_match(&name, Self::ALL.map(Self::as_str)) {
                Some(role) => format!("there is no role {text:?}; did you mean \"{role}\"?"),
                None => format!(
                    "there is no role {text:?}; list any of \"etcd\", \"master\", \"worker\", \"ingress\""
                ),
            }
        })
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

super::impl_string_serde!(Role);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn node_names_sort_by_the_value_of_their_numbers() {
        let mut names: Vec<NodeName> =
            ["w10", "W2", "m1", "w02", "w1-b", "w1"].iter().map(|name| name.parse().unwrap()).collect();
        names.sort();
        assert_eq!(
            names.iter().map(NodeName::as_str).collect::<Vec<_>>(),
            ["m1", "w1", "w1-b", "w02", "w2", "w10"]
        );
    }
}
