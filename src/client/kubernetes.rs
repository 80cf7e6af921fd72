//! A Kubernetes API client that fails over between the masters' API servers.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use futures::future::{BoxFuture, join_all};
use hyper::{Method, StatusCode};
use serde_json::{Value, json};

use super::https::{Client, HttpResponse};
use crate::{
    k8s::{
        kind::Scope,
        node::NodeView,
        object::{ObjectId, get_array_items},
        pod::PodView,
        view::ObjectView,
    },
    model::{Error, ErrorKind, NodeName, Result},
};

pub(super) const JSON_CONTENT_TYPE: &str = "application/json";

/// The cached discovery document (`APIResourceList`) of one API version.
type CachedDiscovery = Arc<tokio::sync::Mutex<Value>>;

/// One API server. Every error is a transient connection error; an HTTP error status is returned as `Ok`.
pub trait KubeApi: Send + Sync {
    /// `body` is a content type and a value.
    fn send_request<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        body: Option<(&'a str, &'a Value)>,
    ) -> BoxFuture<'a, Result<HttpResponse>>;
}

impl KubeApi for Client {
    fn send_request<'a>(
        &'a self,
        method: Method,
        path: &'a str,
        body: Option<(&'a str, &'a Value)>,
    ) -> BoxFuture<'a, Result<HttpResponse>> {
        Box::pin(self.send(method, path, body))
    }
}

/// Sends each request to the last API server that responded, and fails over to the others.
pub struct KubeClient {
    servers: Vec<(NodeName, Arc<dyn KubeApi>)>,
    /// The index in `servers` to try first.
    preferred_index: AtomicUsize,
    /// Keyed by API path, such as `/apis/apps/v1`.
    discovery_cache: Mutex<BTreeMap<String, CachedDiscovery>>,
}

impl KubeClient {
    pub fn new(servers: Vec<(NodeName, Arc<dyn KubeApi>)>) -> Self {
        Self { servers, preferred_index: AtomicUsize::new(0), discovery_cache: Mutex::default() }
    }

    fn get_server(&self, master: &NodeName) -> Result<&dyn KubeApi> {
        let (_, server) = self.servers.iter().find(|(name, _)| name == master).ok_or_else(|| {
            Error::new(format!("kprov has no connection to {master}"), "list it as a master in the inventory")
        })?;
        Ok(&**server)
    }

    /// Returns `None` if the API server on `master` is ready, or else the reason that `/readyz` reports.
    pub async fn check_readiness(&self, master: &NodeName) -> Result<Option<String>> {
        let response = self.get_server(master)?.send_request(Method::GET, "/readyz", None).await?;
        Ok((!response.status.is_success()).then(|| response.error_message()))
    }

    /// Whether an authorizer on `master` explicitly denies a client certificate with `user` and `groups`. The
    /// Node and RBAC authorizers never do.
    pub async fn is_certificate_denied(
        &self,
        master: &NodeName,
        user: &str,
        groups: &[String],
    ) -> Result<bool> {
        let spec = json!({
            "user": user,
            "groups": groups,
            "extra": { "authentication.kubernetes.io/credential-id": ["X509SHA256="] },
            "nonResourceAttributes": { "verb": "get", "path": "/version" },
        });
        let review =
            json!({ "apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec });
        let (path, body) =
            ("/apis/authorization.k8s.io/v1/subjectaccessreviews", (JSON_CONTENT_TYPE, &review));
        let response = self.get_server(master)?.send_request(Method::POST, path, Some(body)).await?;
        Ok(require_success(response, &ObjectId::from_object(&review))?["status"]["denied"] == true)
    }

    /// The masters whose API server is ready now.
    pub async fn list_ready_masters(&self) -> Vec<&NodeName> {
        let probes = self
            .servers
            .iter()
            .map(async |(name, _)| matches!(self.check_readiness(name).await, Ok(None)).then_some(name));
        join_all(probes).await.into_iter().flatten().collect()
    }

    /// Sends later requests to `master` first, so that they do not wait for a server that is still starting.
    pub fn prefer_master(&self, master: &NodeName) {
        if let Some(index) = self.servers.iter().position(|(name, _)| name == master) {
            self.preferred_index.store(index, Ordering::Relaxed);
        }
    }

    pub async fn get(&self, id: &ObjectId) -> Result<Option<Value>> {
        let Some(path) = self.resolve_object_path(id).await? else { return Ok(None) };
        let response = self.send_with_failover(Method::GET, &path, None).await?;
        if response.status == StatusCode::NOT_FOUND {
            Ok(None)
        } else {
            require_success(response, id).map(Some)
        }
    }

    /// Lists all objects that have the kind and namespace of `kind` and match `query`, following pagination.
    /// Returns an empty list for an unknown kind.
    pub async fn list(&self, kind: &ObjectId, query: &[(&str, &str)]) -> Result<Vec<Value>> {
        let (mut objects, mut continue_token) = (Vec::new(), String::new());
        let Some(collection_path) = self.resolve_collection_path(kind).await? else { return Ok(objects) };
        loop {
            let paging = [("limit", "500"), ("continue", &continue_token)];
            let query = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(query)
                .extend_pairs(paging)
                .finish();
            let response =
                self.send_with_failover(Method::GET, &format!("{collection_path}?{query}"), None).await?;
            let mut page = if response.status == StatusCode::NOT_FOUND {
                json!({})
            } else {
                require_success(response, kind)?
            };
            for mut object in page["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
                (object["apiVersion"], object["kind"]) =
                    (kind.api_version.clone().into(), kind.kind.clone().into());
                objects.push(object);
            }
            match page["metadata"]["continue"].as_str() {
                Some(token) if !token.is_empty() => continue_token = token.into(),
                _ => return Ok(objects),
            }
        }
    }

    pub async fn get_node(&self, name: &NodeName) -> Result<Option<NodeView>> {
        self.get(&ObjectId::for_node(name.as_str())).await?.map(NodeView::parse).transpose()
    }

    /// Lists the objects of `T`'s kind that match `query`, in `namespace` or in all namespaces. Fails if any of
    /// them cannot be parsed.
    pub async fn list_views<T: ObjectView>(
        &self,
        namespace: Option<&str>,
        query: &[(&str, &str)],
    ) -> Result<Vec<T>> {
        let objects = self.list(&ObjectId::new(T::API_VERSION, T::KIND, namespace, ""), query).await?;
        objects.into_iter().map(T::parse).collect()
    }

    /// Creates `object`. If it has a `resourceVersion`, replaces that version instead, and fails on a conflict.
    pub async fn create_or_replace(&self, object: &Value) -> Result<Value> {
        let id = ObjectId::from_object(object);
        let path = self.require_object_path(&id).await?;
        let (method, path) = match path.rsplit_once('/') {
            Some((collection_path, _)) if object["metadata"]["resourceVersion"].is_null() => {
                (Method::POST, collection_path)
            }
            _ => (Method::PUT, path.as_str()),
        };
        require_success(self.send_with_failover(method, path, Some((JSON_CONTENT_TYPE, object))).await?, &id)
    }

    /// Applies a JSON merge patch. Succeeds if the object does not exist.
    pub async fn patch(&self, id: &ObjectId, patch: &Value) -> Result<()> {
        self.patch_subresource(id, "", patch).await
    }

    /// Like [`Self::patch`], for the object's status.
    pub async fn patch_status(&self, id: &ObjectId, status: &Value) -> Result<()> {
        self.patch_subresource(id, "/status", &json!({ "status": status })).await
    }

    async fn patch_subresource(&self, id: &ObjectId, suffix: &str, patch: &Value) -> Result<()> {
        let (path, body) =
            (self.require_object_path(id).await? + suffix, ("application/merge-patch+json", patch));
        ignore_not_found(self.send_with_failover(Method::PATCH, &path, Some(body)).await?, id)
    }

    /// Evicts `pod`. Returns a transient error while a PodDisruptionBudget blocks the eviction.
    pub async fn evict(&self, pod: &PodView) -> Result<()> {
        let id = pod.to_object_id();
        let (metadata, options) =
            (json!({ "name": id.name }), json!({ "preconditions": { "uid": pod.metadata.uid } }));
        let eviction = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options });
        let response = self
            .send_with_failover(
                Method::POST,
                &format!("{}/eviction", self.require_object_path(&id).await?),
                Some((JSON_CONTENT_TYPE, &eviction)),
            )
            .await?;
        match get_disruption_budget_message(&response) {
            Some(message) => Err(Error::new(
                format!("{id} may not be evicted: {message}"),
                "make the workload's other pods Ready, or relax its disruption budget (`kubectl get pdb -A`)",
            )
            .with_kind(ErrorKind::DrainBlocked)
            .into_transient()),
            None => ignore_not_found(response, &id),
        }
    }

    /// Returns the `/metrics` text of each server that responds.
    pub async fn fetch_metrics(&self) -> Vec<String> {
        let pages = join_all(
            self.servers.iter().map(|(_, server)| server.send_request(Method::GET, "/metrics", None)),
        )
        .await;
        pages.into_iter().flatten().map(|response| response.text().into()).collect()
    }

    /// Deletes the object with background propagation. Succeeds if the object or its kind does not exist.
    pub async fn delete(&self, id: &ObjectId) -> Result<()> {
        let Some(path) = self.resolve_object_path(id).await? else { return Ok(()) };
        ignore_not_found(
            self.send_with_failover(Method::DELETE, &format!("{path}?propagationPolicy=Background"), None)
                .await?,
            id,
        )
    }

    /// Returns the scope of the kind of `id`, or `None` if the server does not have that kind.
    pub async fn find_scope(&self, id: &ObjectId) -> Result<Option<Scope>> {
        Ok(self.find_resource(id).await?.map(|(_, scope)| scope))
    }

    /// Returns the resource name and scope of the kind of `id`, or `None` if the server does not have that kind.
    /// A miss repeats discovery on every call, because a CRD may have been installed since.
    async fn find_resource(&self, id: &ObjectId) -> Result<Option<(String, Scope)>> {
        let api_path = format_api_path(id);
        let discovery = self
            .discovery_cache
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(api_path.clone())
            .or_default()
            .clone();
        let mut discovery = discovery.lock().await;
        let find_in_discovery = |discovery: &Value| {
            let resource = get_array_items(&discovery["resources"]).iter().find(|resource| {
                resource["kind"] == id.kind
                    && resource["name"].as_str().is_some_and(|name| !name.contains('/'))
            })?;
            let scope = if resource["namespaced"] == true { Scope::Namespaced } else { Scope::Cluster };
            Some((resource["name"].as_str()?.to_owned(), scope))
        };
        if find_in_discovery(&discovery).is_none() {
            let response = self.send_with_failover(Method::GET, &api_path, None).await?;
            *discovery = if response.status == StatusCode::NOT_FOUND {
                Value::Null
            } else {
                require_success(response, id)?
            };
        }
        Ok(find_in_discovery(&discovery))
    }

    /// Returns the URL path of the collection that holds `id`, or `None` if the server does not have its kind.
    async fn resolve_collection_path(&self, id: &ObjectId) -> Result<Option<String>> {
        Ok(self.find_resource(id).await?.map(|(resource, scope)| {
            let namespace = id.namespace.as_ref().filter(|_| scope == Scope::Namespaced);
            let namespace_path =
                namespace.map(|namespace| format!("/namespaces/{namespace}")).unwrap_or_default();
            format!("{}{namespace_path}/{resource}", format_api_path(id))
        }))
    }

    pub(super) async fn resolve_object_path(&self, id: &ObjectId) -> Result<Option<String>> {
        let name =
            url::form_urlencoded::byte_serialize(id.name.as_bytes()).collect::<String>().replace('+', "%20");
        Ok(self.resolve_collection_path(id).await?.map(|collection_path| format!("{collection_path}/{name}")))
    }

    async fn require_object_path(&self, id: &ObjectId) -> Result<String> {
        self.resolve_object_path(id).await?.ok_or_else(|| create_unknown_kind_error(id))
    }

    /// Tries each server once, starting at the preferred one, until a response is not a server error.
    pub(super) async fn send_with_failover(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<HttpResponse> {
        let first_index = self.preferred_index.load(Ordering::Relaxed);
        let mut last_error = String::from("no master can be reached");
        for index in (first_index..self.servers.len()).chain(0..first_index) {
            let (name, server) = &self.servers[index];
            last_error = match server.send_request(method.clone(), path, body).await {
                Ok(response) if is_server_error(&response) => format!("{name}: {}", response.error_message()),
                Ok(response) => {
                    self.preferred_index.store(index, Ordering::Relaxed);
                    return Ok(response);
                }
                Err(error) => format!("{name}: {error}"),
            };
        }
        Err(Error::new("no API server answers", "run `journalctl -u kube-apiserver` on a master")
            .with_detail(last_error)
            .with_kind(ErrorKind::ApiUnavailable)
            .into_transient())
    }
}

fn format_api_path(id: &ObjectId) -> String {
    format!("/{}/{}", if id.api_version.contains('/') { "apis" } else { "api" }, id.api_version)
}

pub(super) fn create_unknown_kind_error(id: &ObjectId) -> Error {
    let fix = "check the spelling; if another add-on installs its CRD, list that add-on in `after`";
    Error::new(format!("the cluster has no kind {} in {}", id.kind, id.api_version), fix).into_transient()
}

/// Whether `response` is an error of this server rather than of the request, so another server may succeed.
fn is_server_error(response: &HttpResponse) -> bool {
    match response.status {
        StatusCode::TOO_MANY_REQUESTS => get_disruption_budget_message(response).is_none(),
        StatusCode::INTERNAL_SERVER_ERROR => {
            !["webhook", "failed to create typed patch", "disruption budget"]
                .iter()
                .any(|pattern| response.error_message().to_lowercase().contains(pattern))
        }
        status => status.is_server_error(),
    }
}

/// Returns the message of the PodDisruptionBudget that blocked an eviction, if one did.
fn get_disruption_budget_message(response: &HttpResponse) -> Option<String> {
    let status = &response.body;
    let cause = get_array_items(&status["details"]["causes"])
        .iter()
        .find(|cause| cause["reason"] == "DisruptionBudget")?;
    cause["message"].as_str().map(Into::into)
}

fn ignore_not_found(response: HttpResponse, id: &ObjectId) -> Result<()> {
    if response.status == StatusCode::NOT_FOUND { Ok(()) } else { require_success(response, id).map(drop) }
}

/// Returns the body of a successful `response`, or else an error that names the object `id`.
pub(super) fn require_success(response: HttpResponse, id: &ObjectId) -> Result<Value> {
    if response.status.is_success() {
        return Ok(response.body);
    }
    // An error message about a Secret may quote its data, so truncate the message before any quoted object.
    let message = if id.kind == "Secret" {
        response.error_message().split(['{', '&']).next().unwrap_or_default().into()
    } else {
        response.error_message()
    };
    // A webhook's pod may still be starting, and a new namespace may not have its service account yet.
    let is_webhook_unavailable = message.contains("failed calling webhook");
    let is_transient = is_webhook_unavailable
        || response.status == StatusCode::CONFLICT
        || message.contains("error looking up service account");
    let kind = if is_webhook_unavailable { ErrorKind::WebhookUnavailable } else { ErrorKind::ApiRejected };
    let fix = "correct the field or policy that the server's message names, then run the command again";
    let error = Error::new(format!("the API server refused {id}"), fix).with_kind(kind).with_detail(message);
    Err(Error { is_transient, ..error })
}
