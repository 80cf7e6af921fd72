//! Selects each artifact's version, and its digest if one is already pinned. Does no I/O.
//!
//! The order of precedence is the inventory, the lock file, the versions installed on the nodes, and last
//! kprov's catalog. A newer kprov with a newer catalog therefore changes no version until the inventory
//! changes.

use std::collections::BTreeSet;

use super::{
    catalog::{self, ComponentVersions},
    http, image,
    lock::{LockFile, Pin},
};
use crate::{
    inventory::{Artifacts, ComponentSource},
    model::{Arch, Artifact, Component, Digest, Error, Result, Version},
};

/// A selected artifact. If `digest` is `None`, it must be looked up upstream.
#[derive(Debug)]
pub struct Selection {
    pub name: String,
    pub arch: Arch,
    pub version: Option<Version>,
    pub image: Option<String>,
    /// The `url` or `image` override from the inventory, without credentials.
    pub source: Option<String>,
    pub digest: Option<Digest>,
}

impl Selection {
    /// Converts the selection to a lock file entry with `digest`.
    pub fn into_pin(self, digest: Digest) -> Pin {
        let Self { name, arch, version, image, source, .. } = self;
        Pin { artifact: Artifact { name, arch, version, digest, image }, source }
    }

    /// Whether `artifact` has the same name, architecture, version and image. Ignores the digest.
    fn matches_artifact(&self, artifact: &Artifact) -> bool {
        (&self.name, self.arch, self.version, &self.image)
            == (&artifact.name, artifact.arch, artifact.version, &artifact.image)
    }
}

/// The inputs from which artifact versions are selected.
pub struct VersionSelector<'a> {
    pub kubernetes: Version,
    /// The inventory's `artifacts` table.
    pub settings: &'a Artifacts,
    pub lock_file: Option<&'a LockFile>,
    /// The artifacts that the nodes' records list as installed.
    pub installed: &'a [Artifact],
}

impl VersionSelector<'_> {
    /// Selects every enabled component and listed image for each of `arches`.
    pub fn select_artifacts(&self, arches: &BTreeSet<Arch>) -> Result<Vec<Selection>> {
        let listed_images = image::list_configured_images(self.settings)?;
        let mut selections = Vec::new();
        for &arch in arches {
            for component in
                self.settings.required_components().filter(|component| !self.is_omitted(component))
            {
                selections.push(self.select_component(component.name, arch)?);
            }
            selections.extend(listed_images.iter().map(|reference| {
                let (name, image) = (reference.clone(), Some(reference.clone()));
                self.fill_known_digest(Selection {
                    name,
                    arch,
                    version: None,
                    image,
                    source: None,
                    digest: None,
                })
            }));
        }
        Ok(selections)
    }

    /// The lock file's pins that are still valid for architectures outside `arches`. They are retained
    /// because the nodes of those architectures may be only temporarily unreachable.
    pub fn list_other_arch_pins(&self, arches: &BTreeSet<Arch>) -> Result<Vec<Pin>> {
        let other_arches =
            self.pins().map(|pin| pin.artifact.arch).filter(|arch| !arches.contains(arch)).collect();
        let selections = self.select_artifacts(&other_arches)?.into_iter();
        Ok(selections
            .filter_map(|selection| selection.digest.map(|digest| selection.into_pin(digest)))
            .collect())
    }

    /// Whether `component` is optional, and the lock file or the nodes have settled this Kubernetes version's
    /// components without it.
    fn is_omitted(&self, component: &Component) -> bool {
        let mut known_artifacts = self.pins().map(|pin| &pin.artifact).chain(self.installed);
        component.is_optional()
            && (self.is_lock_current() || !self.installed.is_empty() && !self.is_changing_kubernetes())
            && !self.settings.components.contains_key(component.name)
            && known_artifacts.all(|artifact| artifact.name != component.name)
    }

    fn select_component(&self, name: &str, arch: Arch) -> Result<Selection> {
        let no_override = ComponentSource::default();
        let requested = self.settings.components.get(name).unwrap_or(&no_override);
        let requested_image = requested.image.as_deref().map(image::canonicalize_reference).transpose()?;
        let requested_url = requested.url.as_deref().map(strip_url_credentials).transpose()?;
        let source = requested_image.clone().or(requested_url);

        let previous = self.find_previous_artifact(name, &source);
        let version = match requested.version.or_else(|| Version::from_image_tag(requested.image.as_deref()?))
        {
            Some(version) => version,
            None => self.select_default_version(name, previous)?,
        };
        let previous_image = previous
            .filter(|previous| previous.version == Some(version))
            .and_then(|previous| previous.image.clone());
        let image = requested_image.or(previous_image).or_else(|| catalog::get_official_image(name, version));
        let digest = requested.sha256.get(&arch.to_string()).copied();
        Ok(self.fill_known_digest(Selection {
            name: name.into(),
            arch,
            version: Some(version),
            image,
            source,
            digest,
        }))
    }

    /// The version of a component for which the inventory sets none: that of `previous`, or else the newer of
    /// the installed and catalog versions. Kubernetes components use the cluster's version.
    fn select_default_version(&self, name: &str, previous: Option<&Artifact>) -> Result<Version> {
        let Some(catalog_version) = ComponentVersions::for_kubernetes(self.kubernetes)?.get_version(name)
        else {
            return Ok(self.kubernetes);
        };
        // A change of Kubernetes version never downgrades an installed component.
        let installed_version = self.find_newest_installed(name).and_then(|artifact| artifact.version);
        Ok(previous.and_then(|previous| previous.version).unwrap_or(
            installed_version
                .map_or(catalog_version, |installed_version| installed_version.max(catalog_version)),
        ))
    }

    /// The locked or installed artifact of the component `name`, on any architecture. Its version is reused
    /// for as long as the Kubernetes version does not change.
    fn find_previous_artifact(&self, name: &str, source: &Option<String>) -> Option<&Artifact> {
        match self.pins().find(|pin| self.is_lock_current() && pin.artifact.name == name) {
            // When the inventory drops or changes an image override, the pinned image no longer applies.
            Some(pin) => {
                Some(&pin.artifact).filter(|artifact| artifact.image.is_none() || pin.source == *source)
            }
            None => self.find_newest_installed(name).filter(|_| !self.is_changing_kubernetes()),
        }
    }

    /// Whether an installed Kubernetes component without a version override differs from `self.kubernetes`.
    fn is_changing_kubernetes(&self) -> bool {
        self.installed.iter().filter(|artifact| catalog::is_kubernetes_component(&artifact.name)).any(
            |artifact| {
                let requested =
                    self.settings.components.get(&artifact.name).and_then(|source| source.version);
                requested.is_none() && artifact.version != Some(self.kubernetes)
            },
        )
    }

    fn find_newest_installed(&self, name: &str) -> Option<&Artifact> {
        let installed_artifacts = self.installed.iter().filter(|artifact| artifact.name == name);
        installed_artifacts.max_by_key(|artifact| (artifact.version, &artifact.image))
    }

    /// Fills in a missing `selection.digest` from a matching pin or, without one, an installed artifact.
    fn fill_known_digest(&self, selection: Selection) -> Selection {
        let known_digest = match self.pins().find(|pin| selection.matches_artifact(&pin.artifact)) {
            Some(pin) => (pin.source == selection.source).then_some(pin.artifact.digest),
            // A node's record does not store the URL of a binary, so its digest may not match the override.
            None if selection.source.is_some() && selection.image.is_none() => None,
            None => self
                .installed
                .iter()
                .filter(|artifact| selection.matches_artifact(artifact))
                .map(|artifact| artifact.digest)
                .max(),
        };
        Selection { digest: selection.digest.or(known_digest), ..selection }
    }

    fn is_lock_current(&self) -> bool {
        self.lock_file.is_some_and(|lock_file| lock_file.kubernetes == self.kubernetes)
    }

    fn pins(&self) -> impl Iterator<Item = &Pin> {
        self.lock_file.iter().flat_map(|lock_file| &lock_file.artifacts)
    }
}

/// Rejects component overrides that would be ignored, or would turn a binary into an image.
pub fn check_overrides(settings: &Artifacts) -> Result<()> {
    for (name, requested) in &settings.components {
        let reject =
            |reason: &str, fix| Err(Error::new(format!("`artifacts.components.{name}` {reason}"), fix));
        let is_image = Component::from_name(name).is_some_and(|component| component.binaries.is_empty());
        if is_image && (requested.url.is_some() || !requested.sha256.is_empty()) {
            return reject(
                "is an image, and takes no `url` or `sha256`",
                "set `image`, which may end in a digest",
            );
        }
        if !is_image && requested.image.is_some() {
            return reject("is a binary, and takes no `image`", "set `url` to its download URL");
        }
        let is_arch = |key: &str| key.parse().is_ok_and(|arch: Arch| arch.to_string() == key);
        if let Some(key) = requested.sha256.keys().find(|key| !is_arch(key)) {
            return reject(&format!("has a `sha256` for {key:?}"), "use `amd64` or `arm64` as the key");
        }
    }
    Ok(())
}

/// Removes the user info and query from a URL template, and keeps placeholders such as `{arch}` unescaped.
fn strip_url_credentials(template: &str) -> Result<String> {
    Ok(http::redact_url(&http::parse_url(template)?).replace("%7B", "{").replace("%7D", "}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_artifact(name: &str, version: &str) -> Artifact {
        let (digest, version) = (Digest::compute(format!("{name} {version}")), version.parse().unwrap());
        let image = catalog::get_official_image(name, version);
        Artifact { name: name.into(), arch: Arch::Amd64, version: Some(version), digest, image }
    }

    fn build_lock_file(kubernetes: &str, artifact: Artifact, source: Option<&str>) -> LockFile {
        LockFile::new(kubernetes.parse().unwrap(), vec![Pin { artifact, source: source.map(Into::into) }])
    }

    /// The version selected for a 1.36.1 cluster, and whether its digest is known.
    fn select_version(
        name: &str,
        settings: &str,
        lock: Option<&LockFile>,
        installed: &[Artifact],
    ) -> (String, bool) {
        let settings = &toml::from_str(settings).unwrap();
        let selector =
            VersionSelector { kubernetes: Version::new(1, 36, 1), settings, lock_file: lock, installed };
        let selection = selector.select_component(name, Arch::Amd64).unwrap();
        (selection.version.unwrap().to_string(), selection.digest.is_some())
    }

    #[test]
    fn precedence_is_inventory_then_lock_file_then_nodes_then_catalog() {
        let lock = build_lock_file("1.36.1", build_artifact("etcd", "3.6.2"), None);
        let installed = [build_artifact("kubelet", "1.36.1"), build_artifact("etcd", "3.6.1")];
        let requested = "components.etcd.version = '3.6.3'";
        assert_eq!(select_version("etcd", requested, Some(&lock), &installed), ("3.6.3".into(), false));
        assert_eq!(select_version("etcd", "", Some(&lock), &installed), ("3.6.2".into(), true));
        assert_eq!(select_version("etcd", "", None, &installed), ("3.6.1".into(), true));
        assert_eq!(select_version("etcd", "", None, &[]), ("3.6.18".into(), false));
    }

    #[test]
    fn kubernetes_upgrade_never_downgrades_a_component() {
        let lock = build_lock_file("1.35.0", build_artifact("etcd", "3.6.1"), None);
        let installed = [
            build_artifact("kubelet", "1.35.0"),
            build_artifact("etcd", "3.6.1"),
            build_artifact("runc", "1.99.0"),
        ];
        assert_eq!(select_version("kubelet", "", Some(&lock), &installed), ("1.36.1".into(), false));
        assert_eq!(select_version("etcd", "", Some(&lock), &installed), ("3.6.18".into(), false));
        assert_eq!(select_version("runc", "", Some(&lock), &installed), ("1.99.0".into(), true));
    }

    #[test]
    fn an_existing_cluster_gains_an_optional_component_only_by_an_upgrade_or_an_override() {
        let crictl = Component::from_name("crictl").unwrap();
        for (settings, installed_version, expected) in [
            ("", None, false),
            ("", Some("1.36.1"), true),
            ("", Some("1.35.0"), false),
            ("components.crictl = {}", Some("1.36.1"), false),
        ] {
            let installed: Vec<_> =
                installed_version.iter().map(|version| build_artifact("kubelet", version)).collect();
            let settings = &toml::from_str(settings).unwrap();
            let selector = VersionSelector {
                kubernetes: Version::new(1, 36, 1),
                settings,
                lock_file: None,
                installed: &installed,
            };
            assert_eq!(selector.is_omitted(crictl), expected, "{installed_version:?}");
        }
    }

    #[test]
    fn undeployed_upgrade_can_be_reverted() {
        let lock = build_lock_file("1.37.0", build_artifact("etcd", "3.7.2"), None);
        let installed = [build_artifact("kubelet", "1.36.1"), build_artifact("etcd", "3.6.1")];
        assert_eq!(select_version("etcd", "", Some(&lock), &installed), ("3.6.1".into(), true));
    }

    #[test]
    fn changing_the_source_url_invalidates_the_pinned_digest() {
        let lock = build_lock_file(
            "1.36.1",
            build_artifact("runc", "1.2.0"),
            Some("https://example.com/{arch}/runc"),
        );
        let same_url = "components.runc.url = 'https://ops:pw@example.com/{arch}/runc?token=1'";
        let other_url = "components.runc.url = 'https://example.com/patched/runc'";
        assert_eq!(select_version("runc", same_url, Some(&lock), &[]), ("1.2.0".into(), true));
        assert_eq!(select_version("runc", other_url, Some(&lock), &[]), ("1.2.0".into(), false));
        assert_eq!(select_version("runc", "", Some(&lock), &[]), ("1.2.0".into(), false));
    }

    #[test]
    fn invalid_component_override_is_rejected() {
        for (settings, reason) in [
            ("components.pause.url = 'https://example.com/pause'", "takes no `url`"),
            ("components.etcd.image = 'example.com/etcd:3.6.1'", "takes no `image`"),
            (&format!("components.runc.sha256.x86_64 = '{}'", Digest::compute("")), "for \"x86_64\""),
        ] {
            let error = check_overrides(&toml::from_str(settings).unwrap()).unwrap_err();
            assert!(error.reason.contains(reason), "{error}");
        }
    }

    #[test]
    fn an_image_override_takes_its_version_from_the_tag() {
        let requested = "components.haproxy.image = 'example.com:5000/haproxy:3.4.2-alpine'";
        assert_eq!(
            select_version("haproxy", requested, None, &[build_artifact("haproxy", "3.2.1")]),
            ("3.4.2".into(), false)
        );
    }

    #[test]
    fn a_new_architecture_gets_the_pinned_version_and_an_absent_one_keeps_its_pins() {
        let lock = build_lock_file("1.36.1", build_artifact("etcd", "3.6.2"), None);
        let settings = &Artifacts::default();
        let selector =
            VersionSelector { kubernetes: lock.kubernetes, settings, lock_file: Some(&lock), installed: &[] };
        let etcd = selector.select_component("etcd", Arch::Arm64).unwrap();
        assert_eq!((etcd.version, etcd.digest), (Some(Version::new(3, 6, 2)), None));
        assert_eq!(selector.list_other_arch_pins(&[Arch::Arm64].into()).unwrap(), lock.artifacts);
    }
}
