//! Handlers for runs: listing, polling, logs, event streams and cancellation.

use std::{sync::Arc, time::Duration};

use axum::{Json, http::StatusCode};
use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::wire::{ApiError, ApiRequest, ApiResponse, ApiResult, BodyFormat, EventStream, EventStreamQuery};
use crate::{
    agent::{
        concurrency::run_blocking,
        run_cache::{ResultSnapshot, TailedRun},
    },
    commands::results,
    model::{ClusterName, Error, NodeName},
    report::Logs,
    report::{Report, ResultDocument, RunView, Summary},
    store::journal,
};

const MAX_WAIT_SECONDS: u64 = 60;
const MAX_EVENTS_PER_BATCH: usize = 256;

impl<Q, B> ApiRequest<Q, B> {
    /// The run in the request's path. A run of a cluster that the agent does not know is a 404, because the
    /// user's other runs share the journal directory.
    fn find_run(&self) -> impl Future<Output = Result<Arc<TailedRun>, ApiError>> + use<Q, B> {
        let (agent, run_id) = (self.agent.clone(), self.path_params["run"].clone());
        async move {
            if let Some(tailed_run) = agent.run_cache.get_cached(&run_id) {
                return Ok(tailed_run);
            }
            run_blocking(move || {
                match journal::read_header(&run_id).and_then(|head| agent.find_cluster(&head.cluster)) {
                    Some(_) => Ok(agent.run_cache.tail_run(&run_id)?),
                    None => Err(ApiError::not_found(Error::new(
                        format!("there is no run {run_id:?}"),
                        "list the runs with `GET /v1/runs`",
                    ))),
                }
            })
            .await
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Choice")]
pub struct RunListQuery {
    /// List only the runs of this cluster.
    cluster: Option<ClusterName>,
    /// The maximum number of runs. Default: 50.
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Runs")]
pub struct RunListResponse {
    runs: Vec<Summary>,
}

pub async fn list_runs(request: ApiRequest<RunListQuery>) -> ApiResult<Json<RunListResponse>> {
    let ApiRequest { agent, query: RunListQuery { cluster, limit }, .. } = request;
    let runs = run_blocking(move || {
        let includes_cluster = |name: &ClusterName| {
            cluster.as_ref().is_none_or(|selected| selected == name) && agent.find_cluster(name).is_some()
        };
        agent.run_cache.list_runs(includes_cluster, limit.unwrap_or(50))
    });
    Ok(ApiResponse::json(RunListResponse { runs: runs.await? }))
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Poll")]
pub struct PollQuery {
    /// Include each row's log.
    logs: Option<bool>,
    /// Delay the response until `seq` exceeds this number, the run finishes, or `wait` expires.
    after: Option<u64>,
    /// The timeout for `after`, in seconds. Default: 30. Maximum: 60.
    wait: Option<u64>,
}

pub async fn get_result(request: ApiRequest<PollQuery>) -> ApiResult<Json<ResultDocument<'static>>> {
    let render: RenderFn = |report, logs| serde_json::to_vec(&report.to_document(logs));
    let can_use_cached = request.query.logs != Some(true);
    poll_run(request, (!can_use_cached).then_some(render)).await
}

pub async fn get_view(request: ApiRequest<PollQuery>) -> ApiResult<Json<RunView<'static>>> {
    poll_run(request, Some(|report, logs| serde_json::to_vec(&report.to_view(logs)))).await
}

/// Serialises a report.
type RenderFn = fn(&Report, Logs) -> serde_json::Result<Vec<u8>>;

/// Long-polls a run, and honours `If-None-Match`. If `render` is `None`, sends the cached result that all
/// clients share.
async fn poll_run<F: BodyFormat>(request: ApiRequest<PollQuery>, render: Option<RenderFn>) -> ApiResult<F> {
    let (tailed_run, PollQuery { logs, after, wait }) = (request.find_run().await?, &request.query);
    if let Some(after) = after {
        let (mut updates, wait) = (tailed_run.latest.subscribe(), wait.unwrap_or(30).min(MAX_WAIT_SECONDS));
        let updates = updates.wait_for(|latest| latest.seq > *after || latest.is_finished);
        tokio::time::timeout(Duration::from_secs(wait), updates).await.ok();
    }
    let ResultSnapshot { seq, document, .. } = tailed_run.latest.borrow().clone();
    let format_etag = |seq| format!("\"{seq}\"");
    let client_etag = request.header("if-none-match").unwrap_or_default();
    if client_etag
        .split(',')
        .any(|client_etag| client_etag.trim().trim_start_matches("W/") == format_etag(seq))
    {
        return Ok(ApiResponse::empty(StatusCode::OK).with_status_and_header(
            StatusCode::NOT_MODIFIED,
            "etag",
            format_etag(seq),
        ));
    }
    let logs = if *logs == Some(true) { Logs::Include } else { Logs::Omit };
    let (seq, body) = match render {
        None => (seq, document),
        Some(render) => {
            run_blocking(move || {
                let report = &tailed_run.history().report;
                (report.seq, Bytes::from(render(report, logs).unwrap_or_default()))
            })
            .await
        }
    };
    Ok(ApiResponse::new(body).with_status_and_header(StatusCode::OK, "etag", format_etag(seq)))
}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Rows")]
pub struct LogQuery {
    /// Return only the log of this role or cluster-wide item.
    role: Option<String>,
    /// Return only the log of this node.
    node: Option<NodeName>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Log")]
pub struct LogResponse {
    logs: Vec<String>,
}

pub async fn get_log(request: ApiRequest<LogQuery>) -> ApiResult<Json<LogResponse>> {
    let (tailed_run, LogQuery { role, node }) = (request.find_run().await?, request.query);
    let logs =
        run_blocking(move || tailed_run.history().report.format_row_log(role.as_deref(), node.as_ref()))
            .await;
    let not_found = || {
        ApiError::not_found(Error::new(
            "the run has no such node or role",
            "list the run's rows with `GET /v1/runs/RUN`",
        ))
    };
    Ok(ApiResponse::json(LogResponse { logs: logs.ok_or_else(not_found)? }))
}

pub async fn stream_run_events(request: ApiRequest<EventStreamQuery>) -> ApiResult<EventStream> {
    let (tailed_run, last_seq) = (request.find_run().await?, request.last_event_id().unwrap_or(0));
    let is_fully_delivered = |latest: &ResultSnapshot| latest.is_finished && latest.seq <= last_seq;
    if is_fully_delivered(&tailed_run.latest.borrow()) {
        // 204 tells an `EventSource` not to reconnect.
        return Ok(ApiResponse::empty(StatusCode::NO_CONTENT));
    }
    Ok(ApiResponse::events(futures::stream::unfold(
        (tailed_run, last_seq),
        |(tailed_run, last_seq)| async move {
            tailed_run
                .latest
                .subscribe()
                .wait_for(|latest| latest.seq > last_seq || latest.is_finished)
                .await
                .ok()?;
            let source = tailed_run.clone();
            let batch = run_blocking(move || {
                let events = &source.history().events;
                let newer_events = &events[events.partition_point(|(seq, _)| *seq <= last_seq)..];
                newer_events.iter().take(MAX_EVENTS_PER_BATCH).cloned().collect::<Vec<_>>()
            });
            let batch = batch.await;
            let last_seq = batch.last()?.0;
            Some((batch, (tailed_run, last_seq)))
        },
    )))
}

pub async fn cancel_run(request: ApiRequest) -> ApiResult<()> {
    request.find_run().await?;
    run_blocking(move || results::request_cancellation(&request.path_params["run"])).await?;
    Ok(ApiResponse::empty(StatusCode::ACCEPTED))
}
