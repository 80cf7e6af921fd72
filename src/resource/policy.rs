//! How planners must treat a part, as its `role.toml` declares.

use serde::Deserialize;

use super::server::Server;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// The server whose other replicas are checked before this part's service stops.
    pub safety_check: Option<Server>,
    /// The condition that must hold before a change is committed.
    pub proof: CommitCondition,
    /// Whether the node is drained before the part's binary is replaced.
    pub drain_for_new_binary: bool,
    /// The membership whose changes update the part, even on nodes outside `--only`.
    pub follows: Option<TrackedMembership>,
    /// Whether a restore or a reboot stops the service first. Such services stop in reverse order of declaration.
    pub control_plane: bool,
    /// Whether the service works only while the Kubernetes API is available.
    pub needs_api: bool,
    /// The capability that the part provides, which other tasks can depend on.
    pub provides: Option<Capability>,
    /// Text by which the service logs that it ignores a key of its configuration.
    pub ignored_key_message: Option<String>,
    pub checkpoints: Vec<Checkpoint>,
}

/// The condition that must hold before a change to a part is committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CommitCondition {
    /// The `ready` probes pass or, without any, the unit keeps running.
    #[default]
    Service,
    /// The `ready` probes pass, and then the Node reports Ready.
    NodeReady,
}

/// A list of cluster members, or of former ones, that a part's files contain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrackedMembership {
    Nodes,
    EtcdMembers,
    Revocations,
}

/// A feature that a part provides. Planners find a part by its capability instead of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Capability {
    Backup,
    Firewall,
    Helm,
    Images,
    IngressImage,
    Kubectl,
    Kubelet,
    Resolver,
}

/// A state file that the service refuses to load once one of `settings` has changed. The node is drained
/// and the file deleted.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    pub path: String,
    /// Prefixes of the configuration keys and flags that the file depends on.
    pub settings: Vec<String>,
}

impl Checkpoint {
    pub fn is_invalidated(&self, old_text: &str, new_text: &str) -> bool {
        self.select_settings(old_text) != self.select_settings(new_text)
    }

    /// The lines of a YAML or unit file that start with one of `settings`, with the blocks under them.
    fn select_settings<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let (mut selected, mut is_selected) = (Vec::new(), false);
        for line in text.lines() {
            let setting = line.trim().trim_start_matches('"').trim_end_matches([' ', '\\']);
            let is_nested = line.starts_with([' ', '-']) && !setting.starts_with("--");
            if !is_nested && !setting.is_empty() {
                is_selected = self.settings.iter().any(|prefix| setting.starts_with(prefix));
            }
            if is_selected && !setting.is_empty() {
                selected.push(setting);
            }
        }
        selected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_is_invalidated_only_by_its_own_settings() {
        let checkpoint = Checkpoint { path: String::new(), settings: vec!["cpu".into(), "--cpu".into()] };
        for (old, new, expected) in [
            ("a: 1\n", "a: 1\ncpuPolicy: static\n", true),
            ("cpuOptions:\n  x: 1\nz: 1\n", "cpuOptions:\n  x: 2\nz: 1\n", true),
            ("cpuOptions:\n  x: 1\nz:\n  cpu: 1\n", "cpuOptions:\n  x: 1\nz:\n  cpu: 2\n", false),
            ("Exec=k \\\n    --cpu=a\nR=1\n", "Exec=k \\\n    --cpu=a \\\n    --v=2\nR=1\n", false),
            ("Exec=k \\\n    --cpu=a\n", "Exec=k \\\n    --cpu=b\n", true),
        ] {
            assert_eq!(checkpoint.is_invalidated(old, new), expected, "{old:?} to {new:?}");
        }
    }
}
