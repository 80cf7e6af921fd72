//! Resolves the inventory's `[[addons]]` entries and the catalogue into object sets and charts.

mod cilium;
mod values;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use minijinja::value::Serde;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::templates::RoleLibrary;
use crate::{
    inventory::{
        AddonEntry, CATALOGUE, Cluster, Node, Plugin, SecretRef, as_url, is_kustomization_file, merge_tables,
    },
    k8s::{manifest, object::ObjectId, set::ObjectSet},
    model::{Context, Error, Result, Secret},
    resource::{
        Blob,
        addon::{Addon, AddonSource, RemoteSource},
        chart::Chart,
        live_addon::get_set_name,
    },
};

/// An add-on's sources: a file in `roles/catalogue`, if one exists, with the inventory entry's overrides.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AddonDefinition {
    manifests: Vec<PathBuf>,
    /// Additional objects to apply with the manifests.
    objects: Vec<Value>,
    /// Each patch is merged into the manifest object that has the same kind and name.
    patches: Vec<Map<String, Value>>,
    /// Images that the add-on's pods deploy at run time, which no pod template in the manifests lists.
    images: Vec<String>,
    /// Whether the add-on's pods install the CRDs of some of its objects.
    installs_crds_at_run_time: bool,
    chart: Option<PathBuf>,
    repository: Option<String>,
    version: Option<String>,
    namespace: Option<String>,
    values: Map<String, Value>,
}

/// The definitions of all add-ons of a cluster.
pub struct AddonDefinitions<'a> {
    cluster: &'a Cluster,
    definitions: Vec<(&'a AddonEntry, AddonDefinition)>,
}

impl<'a> AddonDefinitions<'a> {
    pub fn from_cluster(cluster: &'a Cluster) -> Result<Self> {
        Ok(Self {
            cluster,
            definitions: cluster
                .addons
                .iter()
                .map(|entry| Ok((entry, resolve_definition(cluster, entry)?)))
                .collect::<Result<_>>()?,
        })
    }

    /// The manifests and charts to download before [`Self::load`].
    pub fn list_remotes(&self) -> Vec<RemoteSource> {
        let kustomization_urls =
            self.cluster.kustomizations.values().flat_map(|kustomization| kustomization.urls.values());
        let mut remotes: Vec<_> = kustomization_urls.cloned().map(RemoteSource::Url).collect();
        for (_, definition) in &self.definitions {
            let urls = definition.manifests.iter().filter_map(|source| as_url(source));
            remotes.extend(urls.map(|url| RemoteSource::Url(url.into())).chain(definition.remote_chart()));
        }
        remotes
    }

    /// The images of `addons`, which [`Self::load`] returned. Of charts, only Cilium's images are known.
    pub fn list_images(&self, addons: &[Addon]) -> Result<BTreeSet<String>> {
        let mut images: BTreeSet<_> =
            self.definitions.iter().flat_map(|(_, definition)| definition.images.clone()).collect();
        let plugin = self.cluster.network.plugin;
        for addon in addons {
            match &addon.source {
                AddonSource::Objects(set) => {
                    images.extend(set.objects.iter().flat_map(manifest::list_images).map(String::from));
                }
                AddonSource::Chart(chart)
                    if plugin == Plugin::Cilium && plugin.addon_name() == Some(addon.name.as_str()) =>
                {
                    images.extend(cilium::list_images(chart)?);
                }
                AddonSource::Chart(_) => {}
            }
        }
        Ok(images)
    }

    /// Builds the add-ons. `downloads` holds remote manifests and charts by their key, and built kustomizations by
    /// their path. Skips an add-on that needs one that is missing.
    pub fn load(
        &self,
        downloads: &BTreeMap<String, Arc<[u8]>>,
        secrets: &BTreeMap<SecretRef, Secret>,
        confirmed_deletions: &BTreeSet<String>,
    ) -> Result<Vec<Addon>> {
        let mut addons = Vec::new();
        for (entry, definition) in &self.definitions {
            let namespace = definition.namespace.as_deref().unwrap_or("default");
            let source = match &definition.chart {
                Some(path) => {
                    let values = values::add_secrets(entry, &definition.values, secrets)?;
                    self.load_chart_archive(path, definition, downloads)?.map(|archive| {
                        AddonSource::Chart(Chart {
                            release: entry.name.clone(),
                            namespace: namespace.into(),
                            archive: Blob::new_secret(archive),
                            values: values.blob,
                            public_values_digest: values.public_digest,
                            secrets: values.secrets,
                            confirmed_deletions: confirmed_deletions.clone(),
                        })
                    })
                }
                None => self.load_objects(entry, definition, namespace, downloads)?.map(|set| {
                    AddonSource::Objects(ObjectSet {
                        confirmed_deletions: confirmed_deletions.clone(),
                        ..set
                    })
                }),
            };

            addons.extend(source.map(|source| Addon {
                name: entry.name.clone(),
                after: entry.after.clone(),
                timeout: entry.timeout(),
                source,
                installs_crds_at_run_time: definition.installs_crds_at_run_time,
            }));
        }
        Ok(addons)
    }

    /// Parses and patches the add-on's manifests. Returns `None` if one is missing from `downloads`.
    fn load_objects(
        &self,
        entry: &AddonEntry,
        definition: &AddonDefinition,
        namespace: &str,
        downloads: &BTreeMap<String, Arc<[u8]>>,
    ) -> Result<Option<ObjectSet>> {
        let mut objects = Vec::new();
        for source in &definition.manifests {
            if let Some(key) = as_url(source).map(|url| RemoteSource::Url(url.into()).to_key()) {
                let Some(bytes) = downloads.get(&key) else { return Ok(None) };
                objects.extend(manifest::parse_objects(&key, bytes, namespace)?);
            }
            if self.cluster.kustomizations.contains_key(source) {
                let Some(bytes) = downloads.get(&source.display().to_string()) else { return Ok(None) };
                objects.extend(manifest::parse_objects(
                    &format!("the build of {}", source.display()),
                    bytes,
                    namespace,
                )?);
                continue;
            }
            if let Some((path, _)) =
                self.cluster.files_at(source).find(|(path, _)| is_kustomization_file(path))
            {
                return Err(Error::new(
                    format!("{} is a kustomization inside a directory of plain manifests", path.display()),
                    "list the directory of each kustomization to build in `manifests`",
                ));
            }
            let is_manifest = |path: &Path| {
                path == source
                    || path.extension().is_some_and(|extension| {
                        ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
                    })
            };
            for (path, bytes) in self.cluster.files_at(source).filter(|(path, _)| is_manifest(path)) {
                objects.extend(manifest::parse_objects(&path.display().to_string(), bytes, namespace)?);
            }
        }
        if objects.is_empty() {
            let name = &entry.name;
            return Err(Error::new(
                format!("the add-on {name} has no objects, so nothing was changed"),
                format!("check its manifests; `kprov remove --addon {name}` removes it"),
            ));
        }
        for patch in &definition.patches {
            let targets = objects.iter_mut().filter(|(object, _)| {
                object["kind"] == patch["kind"] && object["metadata"]["name"] == patch["metadata"]["name"]
            });
            targets
                .filter_map(|(object, _)| object.as_object_mut())
                .for_each(|object| merge_tables(object, patch));
        }
        objects.extend(
            definition
                .objects
                .iter()
                .map(|object| (object.clone(), format!("the catalogue's {}", entry.name))),
        );
        let (mut origins, mut unique_objects) = (BTreeMap::new(), Vec::<Value>::new());
        for (object, origin) in objects {
            let id = ObjectId::from_object(&object);
            match origins.get(&id) {
                None => {
                    origins.insert(id, (unique_objects.len(), origin));
                    unique_objects.push(object);
                }
                Some((index, _)) if unique_objects[*index] == object => {}
                Some((_, first)) => {
                    return Err(Error::new(
                        format!("{id} is in both {first} and {origin}, and they differ"),
                        "remove the object from one of the two manifests",
                    ));
                }
            }
        }
        let origins: BTreeMap<_, _> = origins.into_iter().map(|(id, (_, origin))| (id, origin)).collect();
        Ok(Some(ObjectSet {
            origins: origins.into(),
            ..ObjectSet::new(&get_set_name(&entry.name), unique_objects)
        }))
    }

    /// Returns the chart's archive, or `None` if a remote chart is missing from `downloads`. A local directory
    /// is packed deterministically, so the same files always produce the same bytes.
    fn load_chart_archive(
        &self,
        path: &Path,
        definition: &AddonDefinition,
        downloads: &BTreeMap<String, Arc<[u8]>>,
    ) -> Result<Option<Arc<[u8]>>> {
        if let Some(remote) = definition.remote_chart() {
            return Ok(downloads.get(&remote.to_key()).cloned());
        }
        if let Some(packed) = self.cluster.files.get(path) {
            return Ok(Some(packed.clone()));
        }
        if !self.cluster.files.contains_key(&path.join("Chart.yaml")) {
            return Err(Error::new(
                format!("{} has no Chart.yaml", path.display()),
                "set `chart` to the directory that contains Chart.yaml",
            ));
        }
        let mut archive =
            tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
        for (file, bytes) in self.cluster.files_at(path) {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(
                &mut header,
                Path::new("chart").join(file.strip_prefix(path).unwrap_or(file)),
                &bytes[..],
            )?;
        }
        Ok(Some(archive.into_inner()?.finish()?.into()))
    }
}

impl AddonDefinition {
    fn remote_chart(&self) -> Option<RemoteSource> {
        let (chart, version) = (self.chart.as_ref()?.to_str()?, self.version.clone()?);
        match (&self.repository, chart.strip_prefix("oci://")) {
            (_, Some(reference)) => Some(RemoteSource::Oci { reference: reference.into(), version }),
            (Some(repository), _) => {
                Some(RemoteSource::Chart { repository: repository.clone(), name: chart.into(), version })
            }
            _ => None,
        }
    }
}

/// Whether the inventory gives `node` a taint that excludes pods. The taints of its roles are not counted.
fn has_scheduling_taint(node: &Node) -> bool {
    node.taints.iter().any(|taint| taint.effect != "PreferNoSchedule")
}

/// Renders the catalogue file for `entry`, if one exists, and applies the entry's source, namespace and values.
fn resolve_definition(cluster: &Cluster, entry: &AddonEntry) -> Result<AddonDefinition> {
    let (name, network) = (entry.name.as_str(), &cluster.network);
    let mut definition = AddonDefinition::default();
    if CATALOGUE.contains(&name) || network.plugin.addon_name() == Some(name) {
        let context = json!({
            "addon": { "version": entry.version.as_ref().map(|version| version.trim_start_matches('v')), "addresses": entry.addresses },
            "minor": cluster.kubernetes.minor,
            "untainted_node_count": cluster.nodes.values().filter(|node| node.runs_pods() && !has_scheduling_taint(node)).count(),
            "network": { "pods": network.pods, "pods6": network.pods6, "routing": network.routing, "mtu": network.mtu, "replace_kube_proxy": network.replace_kube_proxy },
        });
        let text =
            RoleLibrary::builtin()?.render_file(&format!("catalogue/{name}.yaml"), &Serde(context).into())?;
        definition = serde_saphyr::from_str(&text)
            .or_internal_error(format!("the catalogue's {name} is not valid"))?;
    }
    if entry.chart.is_some() || !entry.manifests.is_empty() {
        let AddonEntry { manifests, chart, repository, version, .. } = entry.clone();
        definition = AddonDefinition { manifests, chart, repository, version, ..definition };
    }
    definition.namespace = entry.namespace.as_ref().map(ToString::to_string).or(definition.namespace);
    entry.values.iter().try_for_each(|layer| values::merge_values(&mut definition.values, layer, cluster))?;
    Ok(definition)
}
