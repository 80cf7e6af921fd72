//! Renders a node's roles into parts, a Node spec and a probe spec, and the built-in manifests into objects.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, hash_map::Entry},
    sync::Arc,
};

use minijinja::{Value, context};

use super::{
    context::{self, ClusterRenderContext, NodeRenderContext},
    names::DNS_SET,
    overrides, services,
    spec::{CertificateSpec, FileSpec, PartSpec, RoleSpec},
    templates::RoleLibrary,
};
use crate::{
    inventory::{Cluster, Node, NodePath, RoleName, Settings},
    k8s::{node_spec::NodeSpec, set::ObjectSet},
    model::{Context, Error, Result, Role},
    pki::{CertSpec, KeyFile},
    resource::{Blob, Certificate, CertificateFormat, Content, File, Part, Resource},
};

/// The directory under `roles/` whose parts apply to every node that runs pods.
pub(super) const NODE_INIT_DIRECTORY: &str = "node";

/// The directory under `roles/` whose parts apply to every node.
pub(super) const MACHINE_DIRECTORY: &str = "machine";

/// A rendered part, with the role that declares it.
pub struct DeclaredPart {
    /// `None` for the parts of `roles/machine` and `roles/node`.
    pub role: Option<RoleName>,
    /// Whether the part is from `roles/node`.
    pub is_node_init: bool,
    /// For a custom role, the built-in roles that run after it on the same node.
    pub before: Vec<Role>,
    /// For a custom role, the built-in roles that run before it on the same node.
    pub after: Vec<Role>,
    pub part: Part,
    /// `false` if the part's `when` expression is false. A disabled part has no resources.
    pub enabled: bool,
}

/// Renders the parts, Node specs and object sets of one cluster, and caches files that nodes share.
pub struct Renderer<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) cluster_context: &'a ClusterRenderContext<'a>,
    pub(super) builtin_library: Arc<RoleLibrary>,
    pub(super) custom_library: RoleLibrary,
    /// The template variable `cluster`.
    pub(super) context: Value,
    /// The contents of each file that is identical on all nodes. `None` marks a node-specific template.
    pub(super) file_cache: RefCell<HashMap<FileCacheKey, Option<Blob>>>,
    /// The value of each `when` that is identical on all nodes. `None` marks a node-specific one.
    condition_cache: RefCell<HashMap<String, Option<bool>>>,
    /// Merged configuration files, keyed by path, rendered text and `config` overrides. Merging is the most
    /// expensive step, and many nodes have the same inputs.
    pub(super) merged_config_cache: RefCell<HashMap<[String; 3], Blob>>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct FileCacheKey {
    pub(super) is_custom_role: bool,
    /// Whether the file is a `source`, which is copied without rendering.
    pub(super) is_verbatim: bool,
    pub(super) name: String,
}

/// The inputs for rendering one part on one node.
pub(super) struct PartRenderContext<'a> {
    pub(super) library: &'a RoleLibrary,
    pub(super) directory: &'a str,
    pub(super) settings: &'a Settings,
    pub(super) context: Value,
}

impl<'a> Renderer<'a> {
    pub fn new(cluster: &'a Cluster, cluster_context: &'a ClusterRenderContext<'a>) -> Result<Self> {
        let context = context::build_cluster_variables(cluster, cluster_context)?;
        Ok(Self {
            cluster,
            cluster_context,
            builtin_library: RoleLibrary::builtin()?,
            custom_library: RoleLibrary::from_custom_roles(cluster)?,
            context,
            file_cache: RefCell::default(),
            condition_cache: RefCell::default(),
            merged_config_cache: RefCell::default(),
        })
    }

    /// Renders every part of `node`, including disabled parts, in declaration order.
    pub fn render_parts(&self, node: &Node, node_context: NodeRenderContext) -> Result<Vec<DeclaredPart>> {
        let context = context! { cluster => self.context.clone(), node => context::build_node_variables(self.cluster, node, node_context, self.cluster_context)? };
        let base_roles = [Some(MACHINE_DIRECTORY), node.runs_pods().then_some(NODE_INIT_DIRECTORY)]
            .into_iter()
            .flatten()
            .map(|directory| (None, directory));
        let builtin = node.roles.iter().map(|role| (Some(RoleName::Builtin(*role)), role.as_str()));
        let roles = base_roles.chain(builtin).chain(
            node.custom_roles.iter().map(|role| (Some(RoleName::Custom(role.clone())), role.as_str())),
        );
        let no_settings = Settings::default();
        let mut parts = Vec::new();
        for (role, directory) in roles {
            let library = if matches!(role, Some(RoleName::Custom(_))) {
                &self.custom_library
            } else {
                &self.builtin_library
            };
            let RoleSpec { parts: specs, before, after, .. } = library.get_role(directory)?;
            for spec in specs {
                let enabled = spec
                    .when
                    .as_ref()
                    .map_or(Ok(true), |when| self.evaluate_condition(library, when, &context))?;
                let settings =
                    spec.settings.as_ref().and_then(|key| node.settings(key)).unwrap_or(&no_settings);
                let part = if enabled {
                    self.render_part(
                        spec,
                        node_context,
                        PartRenderContext { library, directory, settings, context: context.clone() },
                    )?
                } else {
                    Part {
                        name: spec.name.clone(),
                        after: spec.after.clone(),
                        policy: spec.policy.clone(),
                        ..Part::default()
                    }
                };
                parts.push(DeclaredPart {
                    is_node_init: role.is_none() && directory == NODE_INIT_DIRECTORY,
                    role: role.clone(),
                    before: before.clone(),
                    after: after.clone(),
                    part,
                    enabled,
                });
            }
        }
        Ok(parts)
    }

    /// Evaluates a part's `when`, only once if it is the same for every node.
    fn evaluate_condition(&self, library: &RoleLibrary, expression: &str, context: &Value) -> Result<bool> {
        let mut cache = self.condition_cache.borrow_mut();
        if let Some(Some(is_true)) = cache.get(expression) {
            return Ok(*is_true);
        }
        let is_true = library.evaluate(expression, context)?.is_true();
        if !cache.contains_key(expression) {
            cache.insert(
                expression.into(),
                library.is_expression_node_independent(expression).then_some(is_true),
            );
        }
        Ok(is_true)
    }

    /// Builds the desired Node object of `node`. Returns `None` if it has no kubelet or no pod subnet.
    pub fn build_node_spec(&self, node: &Node) -> Result<Option<NodeSpec>> {
        let Some(peer) = self.cluster_context.peers.get(&node.name).filter(|_| node.runs_pods()) else {
            return Ok(None);
        };
        let (mut labels, mut taints) = (BTreeMap::new(), Vec::new());
        for role in &node.roles {
            let spec = self.builtin_library.get_role(role.as_str())?;
            labels.extend(spec.labels.clone());
            if let Some(taint) =
                spec.taint.as_ref().filter(|_| taints.is_empty() && !node.has_role(Role::Worker))
            {
                taints.push(taint.parse::<crate::inventory::Taint>().map_err(Error::internal)?);
            }
        }
        if node.has_role(Role::Master) && !node.has_role(Role::Worker) {
            labels.insert("node.kubernetes.io/exclude-from-external-load-balancers".into(), String::new());
        }
        labels.extend(node.labels.clone());
        taints.retain(|role_taint| {
            !node.taints.iter().any(|node_taint| {
                (&node_taint.key, node_taint.effect) == (&role_taint.key, role_taint.effect)
            })
        });
        taints.extend(node.taints.clone());
        let kubelet = node.settings("kubelet");
        let get_flag = |name| Some(kubelet?.args.get(name)?.values().concat());
        Ok(Some(NodeSpec {
            name: node.name.clone(),
            subnet: peer.subnet,
            subnet6: self.cluster.network.subnet6(peer.subnet),
            provider_id: get_flag("provider-id")
                .or_else(|| Some(kubelet?.config.get("providerID")?.as_str()?.into())),
            needs_cloud_taint: get_flag("cloud-provider").is_some_and(|provider| provider == "external"),
            labels,
            annotations: node.annotations.clone(),
            taints,
        }))
    }

    /// Renders the object sets of every built-in role that at least one node has. If kprov installs a policy engine,
    /// they reject NetworkPolicies unless `has_policy_proof` is set.
    pub fn render_object_sets(&self, has_policy_proof: bool) -> Result<Vec<ObjectSet>> {
        let context = context! {
            has_policy_proof,
            cluster => self.context.clone(),
            dns => services::build_dns_variables(self.cluster),
            ingress => services::build_ingress_variables(self.cluster, self.cluster_context)?,
        };
        let mut sets = Vec::new();
        for role in Role::ALL.into_iter().filter(|role| self.cluster.nodes_with_role(*role).next().is_some())
        {
            for (name, template) in &self.builtin_library.get_role(role.as_str())?.objects {
                if name == DNS_SET && self.cluster.dns.external_address.is_some() {
                    continue;
                }
                let text = self.builtin_library.render_file(&format!("{role}/{template}"), &context)?;
                sets.push(ObjectSet::new(
                    name,
                    serde_saphyr::from_multiple(&text)
                        .or_internal_error(format!("{template} is not YAML"))?,
                ));
            }
        }
        Ok(sets)
    }

    /// Renders the resources that precede a part's files: packages, kernel settings, directories, artifacts,
    /// keys and certificates.
    pub(super) fn render_prerequisites(
        &self,
        spec: &PartSpec,
        node_context: NodeRenderContext,
        part_context: &PartRenderContext,
    ) -> Result<Vec<Resource>> {
        let render_string = |text: &str| part_context.library.render_string(text, &part_context.context);
        let get_artifact =
            |name: &str| self.cluster_context.release.get(name, node_context.arch).cloned().map(Arc::new);
        let mut resources: Vec<_> = spec.packages.iter().cloned().map(Resource::Package).collect();
        resources.extend(spec.modules.iter().cloned().map(Resource::Module));
        resources.extend(
            spec.sysctls
                .iter()
                .map(|(key, value)| Resource::Sysctl { key: key.clone(), value: value.clone() }),
        );
        for (path, mode) in &spec.directories {
            resources
                .push(Resource::Directory { path: validate_node_path(render_string(path)?)?, mode: *mode });
        }
        for (name, directory) in &spec.programs {
            let artifact = get_artifact(name)?;
            for binary in self.cluster_context.release.list_binaries(name) {
                resources.push(Resource::Binary {
                    artifact: artifact.clone(),
                    binary,
                    link: format!("{directory}/{binary}"),
                });
            }
        }
        for name in self.evaluate_optional_list(&spec.images, part_context)? {
            resources.push(Resource::Image(get_artifact(&name.to_string())?));
        }
        resources.extend(spec.keys.iter().map(|key| build_key_file(key.path(), *key)));
        for certificate in &spec.certificates {
            resources.push(Resource::Certificate(self.render_certificate(certificate, part_context)?.into()));
        }
        Ok(resources)
    }

    pub(super) fn render_part(
        &self,
        spec: &PartSpec,
        node_context: NodeRenderContext,
        mut part_context: PartRenderContext,
    ) -> Result<Part> {
        let mut resources = self.render_prerequisites(spec, node_context, &part_context)?;
        let default_flags = spec
            .flags
            .iter()
            .map(|(name, value)| {
                Ok((name.as_str(), part_context.library.render_string(value, &part_context.context)?))
            })
            .collect::<Result<BTreeMap<_, _>>>()?;
        let flags = overrides::merge_flags(default_flags.clone(), part_context.settings);
        part_context.context = context! { flags, part => spec.name.clone(), ..part_context.context };
        for file in &spec.files {
            match &file.each {
                None => resources.push(self.render_file(file, &part_context, &part_context.context)?),
                Some(each) => {
                    for item in part_context.library.evaluate_list(each, &part_context.context)? {
                        resources.push(self.render_file(
                            file,
                            &part_context,
                            &context! { item, ..part_context.context.clone() },
                        )?);
                    }
                }
            }
        }
        overrides::add_files(&mut resources, &default_flags, part_context.settings, self.cluster)?;
        resources.extend(
            spec.service
                .as_ref()
                .and_then(|unit| overrides::build_environment_file(unit, part_context.settings)),
        );
        resources.extend(spec.commands.iter().cloned().map(Resource::Command));
        resources.shrink_to_fit();
        let mut policy = spec.policy.clone();
        for checkpoint in &mut policy.checkpoints {
            checkpoint.path = validate_node_path(
                part_context.library.render_string(&checkpoint.path, &part_context.context)?,
            )?;
        }
        Ok(Part {
            name: spec.name.clone(),
            after: spec.after.clone(),
            resources,
            service: spec.service.clone(),
            reload: spec.reload.clone(),
            disruptive_paths: spec.disruptive_paths.clone(),
            readiness_probes: spec
                .ready
                .iter()
                .map(|probe| overrides::override_probe_address(probe, &part_context.settings.config))
                .collect(),
            policy,
            config_keys: overrides::list_config_keys(&part_context.settings.config),
        })
    }

    pub(super) fn evaluate_optional_list(
        &self,
        expression: &Option<String>,
        part_context: &PartRenderContext,
    ) -> Result<Vec<Value>> {
        expression.as_ref().map_or(Ok(Vec::new()), |expression| {
            part_context.library.evaluate_list(expression, &part_context.context)
        })
    }

    pub(super) fn render_certificate(
        &self,
        spec: &CertificateSpec,
        part_context: &PartRenderContext,
    ) -> Result<Certificate> {
        let render_string = |text: &str| part_context.library.render_string(text, &part_context.context);
        let evaluate_names = |expression| {
            Ok::<_, Error>(
                self.evaluate_optional_list(expression, part_context)?.iter().map(Value::to_string).collect(),
            )
        };
        let path = render_string(&spec.path)?;
        Ok(Certificate {
            spec: CertSpec {
                issuer: spec.issuer,
                user: render_string(&spec.user)?,
                groups: evaluate_names(&spec.groups)?,
                subject_alt_names: evaluate_names(&spec.names)?,
                usages: spec.usages.iter().copied().collect(),
                lifetime: self.cluster.certificate_lifetime,
            },
            format: match &spec.server {
                Some(server) => CertificateFormat::Kubeconfig { path, server: render_string(server)? },
                None => CertificateFormat::PemPair { stem: path },
            },
        })
    }

    /// Renders or copies the file of `spec`, and merges in the inventory's `config`. Uses the caches where
    /// possible.
    pub(super) fn render_file(
        &self,
        spec: &FileSpec,
        part_context: &PartRenderContext,
        context: &Value,
    ) -> Result<Resource> {
        let path = validate_node_path(part_context.library.render_string(&spec.path, context)?)?;
        if let Some(key) = spec.key {
            return Ok(build_key_file(path, key));
        }
        let name = spec.template.as_ref().or(spec.source.as_ref()).map_or("", String::as_str);
        let template = match name.strip_prefix('/').filter(|_| !part_context.library.is_custom()) {
            Some(shared_name) => shared_name.into(),
            None => format!("{}/{name}", part_context.directory),
        };
        let mode = spec.mode.unwrap_or(if spec.secret || spec.config { 0o600 } else { 0o644 });
        // A custom role's file that is not world-readable is treated as a secret, so plans omit its contents.
        let is_secret = spec.secret || part_context.library.is_custom() && mode & 0o004 == 0;
        let to_blob = |rendered: String| Blob::new(rendered.into_bytes(), is_secret);
        let key = FileCacheKey {
            is_custom_role: part_context.library.is_custom(),
            is_verbatim: spec.source.is_some(),
            name: template.clone(),
        };
        let mut file_cache = self.file_cache.borrow_mut();
        let blob = match file_cache.get(&key) {
            _ if spec.config && !part_context.settings.config.is_empty() => {
                let (default_text, config) =
                    (part_context.library.render_file(&template, context)?, &part_context.settings.config);
                match self.merged_config_cache.borrow_mut().entry([
                    path.clone(),
                    default_text,
                    serde_json::json!(config).to_string(),
                ]) {
                    Entry::Occupied(cached) => cached.get().clone(),
                    Entry::Vacant(vacant) => {
                        let blob = to_blob(overrides::merge_config(&path, &vacant.key()[1], config)?);
                        vacant.insert(blob).clone()
                    }
                }
            }
            Some(Some(shared)) => Blob { is_secret, ..shared.clone() },
            _ if spec.source.is_some() => {
                let blob = Blob::new(part_context.library.read_source_file(&template)?, is_secret);
                file_cache.insert(key, Some(blob.clone()));
                blob
            }
            _ => {
                let blob = to_blob(part_context.library.render_file(&template, context)?);
                file_cache.entry(key).or_insert_with(|| {
                    part_context.library.is_node_independent(&template).then(|| blob.clone())
                });
                blob
            }
        };
        Ok(Resource::File(File { path, mode, content: Content::Inline(blob) }))
    }
}

pub(super) fn validate_node_path(path: String) -> Result<String> {
    path.parse::<NodePath>()
        .map(|path| path.to_string())
        .map_err(|message| Error::new(message, "correct the path in the custom role's `role.toml`"))
}

pub(super) fn build_key_file(path: String, key: KeyFile) -> Resource {
    Resource::File(File {
        path,
        mode: if key.is_secret() { 0o600 } else { 0o644 },
        content: Content::Key(key),
    })
}
