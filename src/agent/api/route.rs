//! One entry of the route table. Its OpenAPI schemas come from its handler's types, so they cannot diverge.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    extract::{FromRequestParts, Path, Query, Request},
    http::{HeaderMap, Method, StatusCode, header::AUTHORIZATION},
    routing::{MethodFilter, MethodRouter, on},
};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::wire::{ApiError, ApiRequest, ApiResult, BodyFormat, RequestBody};
use crate::{
    agent::{Agent, tokens::Permission},
    model::Error,
};

const MAX_BODY_MIB: usize = 2;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the OpenAPI `content` object of a body, or `None` if there is no body.
type DescribeBodyFn = fn(&mut SchemaGenerator) -> Option<Value>;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub permission: Permission,
    pub summary: &'static str,
    /// The OpenAPI `operationId`. Generated clients name their methods after it, so it must not change.
    pub operation_id: &'static str,
    pub query_schema: fn(&mut SchemaGenerator) -> Schema,
    pub request_content: DescribeBodyFn,
    pub response_content: DescribeBodyFn,
    pub build_handler: Box<dyn FnOnce(Arc<Agent>) -> MethodRouter>,
}

impl Route {
    pub fn new<Q, B, R, H, F>(
        method: &Method,
        path: &'static str,
        permission: Permission,
        handler: H,
        operation_id: &'static str,
        summary: &'static str,
    ) -> Self
    where
        Q: DeserializeOwned + JsonSchema + Send + 'static,
        B: RequestBody + Send + 'static,
        R: BodyFormat + 'static,
        H: Fn(ApiRequest<Q, B>) -> F + Copy + Send + Sync + 'static,
        F: Future<Output = ApiResult<R>> + Send,
    {
        let filter = MethodFilter::try_from(method.clone()).unwrap_or(MethodFilter::GET);
        let build_handler = Box::new(move |agent: Arc<Agent>| {
            on(filter, move |request: Request| async move {
                authorize_request(&agent, request.headers(), permission)?;
                let api_request = parse_request(agent, request).await?;
                Ok::<_, ApiError>(handler(api_request).await?.0)
            })
        });
        let (query_schema, request_content, response_content) =
            (Q::json_schema, B::describe_content, R::describe_content);
        Self {
            method: method.clone(),
            path,
            permission,
            summary,
            operation_id,
            query_schema,
            request_content,
            response_content,
            build_handler,
        }
    }
}

/// Fails with 401 or 403 unless the bearer token in `headers` grants the `required` permission.
pub fn authorize_request(agent: &Agent, headers: &HeaderMap, required: Permission) -> Result<(), ApiError> {
    let authorization = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    match token.map_or(Permission::None, |(_, token)| agent.tokens.get_permission(token.trim())) {
        permission if permission >= required => Ok(()),
        Permission::None => Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            Error::new("the token is missing or wrong", "send `Authorization: Bearer TOKEN`"),
        )),
        _ => Err(ApiError::new(
            StatusCode::FORBIDDEN,
            Error::new("the token is read-only", "use the full token, from `.agent/token`"),
        )),
    }
}

async fn parse_request<Q: DeserializeOwned, B: RequestBody>(
    agent: Arc<Agent>,
    request: Request,
) -> Result<ApiRequest<Q, B>, ApiError> {
    let (mut parts, body) = request.into_parts();
    let path = Path::<HashMap<String, String>>::from_request_parts(&mut parts, &()).await;
    let Path(path) = path.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    let bytes = match tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_MIB << 20)).await
    {
        Ok(Ok(bytes)) => bytes,
        Ok(Err(_)) => {
            let reason = format!("the body is larger than {MAX_BODY_MIB} MiB, or is truncated");
            let fix = "put large files in the cluster's directory on the agent's host";
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, Error::new(reason, fix)));
        }
        Err(_) => {
            let error = Error::new(
                format!("the request body did not arrive within {} s", BODY_TIMEOUT.as_secs()),
                "send the request again",
            );
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, error));
        }
    };
    let Query(query) =
        Query::try_from_uri(&parts.uri).map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    Ok(ApiRequest {
        agent,
        path_params: path,
        query,
        headers: parts.headers,
        body: B::parse_body(bytes).map_err(ApiError::bad_request)?,
    })
}
