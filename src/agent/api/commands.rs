//! Handlers that connect to a cluster's nodes, through the same commands as the CLI.

use axum::{Json, http::StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::wire::{ApiError, ApiRequest, ApiResponse, ApiResult, NoQuery, Yaml};
use crate::{
    agent::{
        concurrency::run_on_dedicated_thread,
        request::DeployRequest,
        start::{self, NonInteractive, StartOutcome, Trigger},
    },
    commands::{
        Session, deploy, inspect,
        kubeconfig::{self, KubeconfigRequest},
    },
    health::cluster::ClusterHealth,
    inventory::Lifetime,
    model::{Context, Error, NodeName, Result},
    plan::SavedPlan,
    preflight::CheckResult,
};

/// Runs `command` in a session for the request's cluster. `command` finishes even if the client disconnects,
/// so that no node is left with partial changes.
async fn with_session<Q, B, T: Send + 'static>(
    request: ApiRequest<Q, B>,
    command: impl AsyncFnOnce(&Session) -> Result<T> + Send + 'static,
) -> Result<T, ApiError> {
    let ((cluster, loaded), agent) = (request.load_cluster().await?, request.agent.clone());
    let permit = agent.session_permits.clone().acquire_owned().await;
    let work = run_on_dedicated_thread(async move || {
        let _permit = permit;
        command(&cluster.create_session(&loaded, NonInteractive::default())?).await
    });
    Ok(work.await?)
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Logins")]
pub struct ConnectResponse {
    #[serde(rename = "reached")]
    all_connected: bool,
    nodes: Vec<NodeConnectResult>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Login")]
struct NodeConnectResult {
    node: NodeName,
    error: Option<Error>,
}

pub async fn test_connections(request: ApiRequest) -> ApiResult<Json<ConnectResponse>> {
    let results = with_session(request, async |session| Ok(inspect::test_connections(session).await)).await?;
    let nodes: Vec<_> =
        results.into_iter().map(|(node, result)| NodeConnectResult { node, error: result.err() }).collect();
    Ok(ApiResponse::json(ConnectResponse {
        all_connected: nodes.iter().all(|result| result.error.is_none()),
        nodes,
    }))
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Checked")]
pub struct CheckResponse {
    #[serde(rename = "fit")]
    passed: bool,
    error: Option<Error>,
    findings: Vec<CheckResult>,
}

pub async fn run_preflight_checks(request: ApiRequest) -> ApiResult<Json<CheckResponse>> {
    let cluster = request.find_cluster()?;
    let run_guard = cluster.run_mutex.clone().lock_owned().await;
    if cluster.lock_state().active_run.is_some() {
        return Err(ApiError::conflict(start::build_busy_error(&cluster.status().run.unwrap_or_default())));
    }
    let preflight_report = with_session(request, async move |session| {
        let _run_guard = run_guard;
        inspect::run_preflight(session).await
    });
    let preflight_report = preflight_report.await?;
    let passed = preflight_report.failed_nodes.is_empty() && preflight_report.blocking_error.is_none();
    Ok(ApiResponse::json(CheckResponse {
        passed,
        error: preflight_report.blocking_error,
        findings: preflight_report.results,
    }))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Scope")]
pub struct PlanRequest {
    /// Limits the plan to these nodes, roles or groups.
    only: Vec<String>,
}

pub async fn plan_deploy(request: ApiRequest<NoQuery, Json<PlanRequest>>) -> ApiResult<Json<SavedPlan>> {
    let deploy_request = DeployRequest { only: request.body.only.clone(), plan: None };
    let saved_plan = with_session(request, async move |session| {
        Ok(deploy::preview_plan(session, &deploy_request.to_deploy_options(session.cluster())?).await?.1)
    });
    Ok(ApiResponse::json(saved_plan.await?))
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Started")]
pub struct DeployResponse {
    run: String,
}

pub async fn deploy_cluster(
    request: ApiRequest<NoQuery, Json<DeployRequest>>,
) -> ApiResult<Json<DeployResponse>> {
    let key = request
        .headers
        .get("idempotency-key")
        .map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
    if key.as_ref().is_some_and(|key| key.is_empty() || key.len() > 200) {
        return Err(ApiError::bad_request("`Idempotency-Key` must have 1 to 200 characters".into()));
    }
    let (cluster, loaded) = request.load_cluster().await?;
    request
        .body
        .to_deploy_options(&loaded.inventory.cluster)
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    let start_task = tokio::spawn(start::start_deploy(
        request.agent,
        cluster,
        loaded,
        request.body.0,
        Trigger::Client(key),
    ));
    let (status, run) = match start_task.await.or_internal_error("the run could not be started")?? {
        StartOutcome::Started(run) => (StatusCode::ACCEPTED, run),
        StartOutcome::Duplicate(run) => (StatusCode::OK, run),
        StartOutcome::Conflict(error) => return Err(ApiError::conflict(error)),
    };
    let location = format!("/v1/runs/{run}");
    Ok(ApiResponse::json(DeployResponse { run }).with_status_and_header(status, "location", location))
}

pub async fn get_live_status(request: ApiRequest) -> ApiResult<Json<ClusterHealth>> {
    with_session(request, async |session| inspect::get_status(session).await).await.map(ApiResponse::json)
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Holder")]
pub struct KubeconfigQuery {
    /// The user name in the client certificate, which the audit log shows.
    user: Option<String>,
    /// The client certificate's lifetime, such as `12h`. Default: `365d`.
    ttl: Option<Lifetime>,
}

pub async fn issue_kubeconfig(request: ApiRequest<KubeconfigQuery>) -> ApiResult<Yaml> {
    let kubeconfig_request = KubeconfigRequest {
        user: request.query.user.clone().unwrap_or(kubeconfig::DEFAULT_USER.into()),
        groups: Default::default(),
        lifetime: request.query.ttl.unwrap_or(kubeconfig::DEFAULT_LIFETIME),
    };
    let kubeconfig = with_session(request, async move |session| {
        kubeconfig::create_kubeconfig(session, kubeconfig_request).await
    });
    Ok(ApiResponse::new(kubeconfig.await?.expose().to_owned()))
}
