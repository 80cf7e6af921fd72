//! The request, response and error types of handlers, with their HTTP encodings and OpenAPI schemas.

use std::{collections::HashMap, marker::PhantomData, sync::Arc};

use axum::{
    Json,
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{
        IntoResponse, Response, Sse,
        sse::{Event, KeepAlive},
    },
};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    agent::Agent,
    inventory::Problem,
    model::{Error, ErrorKind},
};

/// An authorised request, with its query parsed as `Q` and its body as `B`.
pub struct ApiRequest<Q = NoQuery, B = ()> {
    pub agent: Arc<Agent>,
    pub path_params: HashMap<String, String>,
    pub query: Q,
    pub headers: HeaderMap,
    pub body: B,
}

#[derive(Deserialize, JsonSchema)]
pub struct NoQuery {}

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "Resume")]
pub struct EventStreamQuery {
    /// Start after the event with this sequence number. The `Last-Event-ID` header takes precedence.
    after: Option<u64>,
}

impl<Q, B> ApiRequest<Q, B> {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl ApiRequest<EventStreamQuery> {
    /// The sequence number of the last event that the client has received.
    pub fn last_event_id(&self) -> Option<u64> {
        self.header("last-event-id").and_then(|id| id.parse().ok()).or(self.query.after)
    }
}

/// The media type and schema of a request or response body.
pub trait BodyFormat {
    const MEDIA_TYPE: &str;

    fn describe_content(_: &mut SchemaGenerator) -> Option<Value> {
        Some(json!({ Self::MEDIA_TYPE: { "schema": { "type": "string" } } }))
    }
}

pub struct Page;

impl BodyFormat for Page {
    const MEDIA_TYPE: &str = "text/html; charset=utf-8";
}

pub struct Metrics;

impl BodyFormat for Metrics {
    const MEDIA_TYPE: &str = "text/plain; version=0.0.4";
}

pub struct Yaml;

impl BodyFormat for Yaml {
    const MEDIA_TYPE: &str = "application/yaml";
}

/// A stream of server-sent events.
pub struct EventStream;

impl BodyFormat for EventStream {
    const MEDIA_TYPE: &str = "text/event-stream";

    fn describe_content(_: &mut SchemaGenerator) -> Option<Value> {
        let data = json!({ "type": "string", "contentMediaType": "application/json" });
        let sse_event =
            json!({ "type": "object", "properties": { "id": { "type": "string" }, "data": data } });
        Some(json!({ Self::MEDIA_TYPE: { "schema": sse_event } }))
    }
}

pub struct Toml(pub String);

impl BodyFormat for Toml {
    const MEDIA_TYPE: &str = "text/plain; charset=utf-8";
}

impl BodyFormat for Bytes {
    const MEDIA_TYPE: &str = "application/octet-stream";
}

impl BodyFormat for () {
    const MEDIA_TYPE: &str = "";

    fn describe_content(_: &mut SchemaGenerator) -> Option<Value> {
        None
    }
}

impl<T: JsonSchema> BodyFormat for Json<T> {
    const MEDIA_TYPE: &str = "application/json";

    fn describe_content(generator: &mut SchemaGenerator) -> Option<Value> {
        Some(json!({ Self::MEDIA_TYPE: { "schema": generator.subschema_for::<T>() } }))
    }
}

/// A request body. `Content-Type` is not checked, so that a plain `curl -d` works.
pub trait RequestBody: BodyFormat + Sized {
    fn parse_body(bytes: Bytes) -> Result<Self, String>;
}

impl RequestBody for () {
    fn parse_body(_: Bytes) -> Result<Self, String> {
        Ok(())
    }
}

impl RequestBody for Bytes {
    fn parse_body(bytes: Bytes) -> Result<Self, String> {
        Ok(bytes)
    }
}

impl RequestBody for Toml {
    fn parse_body(bytes: Bytes) -> Result<Self, String> {
        String::from_utf8(bytes.into()).map(Self).map_err(|_| "the body is not UTF-8 text".into())
    }
}

impl<T: JsonSchema + DeserializeOwned> RequestBody for Json<T> {
    fn parse_body(bytes: Bytes) -> Result<Self, String> {
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes })
            .map(Self)
            .map_err(|error| error.to_string())
    }
}

/// A response whose body has the format `F`.
pub struct ApiResponse<F>(pub Response, PhantomData<fn() -> F>);

pub type ApiResult<F> = Result<ApiResponse<F>, ApiError>;

impl<F: BodyFormat> ApiResponse<F> {
    pub fn new(body: impl IntoResponse) -> Self {
        Self(([(CONTENT_TYPE, F::MEDIA_TYPE)], body).into_response(), PhantomData)
    }

    pub fn empty(status: StatusCode) -> Self {
        Self(status.into_response(), PhantomData)
    }

    pub fn with_status_and_header(self, status: StatusCode, header: &'static str, value: String) -> Self {
        Self((status, [(header, value)], self.0).into_response(), PhantomData)
    }
}

impl<T: JsonSchema + Serialize> ApiResponse<Json<T>> {
    pub fn json(value: T) -> Self {
        Self::new(Json(value))
    }
}

impl ApiResponse<EventStream> {
    /// Streams `batches` of event ids and JSON. The next batch is polled only after the client has read the
    /// previous one, so nothing is queued for a slow client.
    pub fn events(batches: impl Stream<Item = Vec<(u64, String)>> + Send + 'static) -> Self {
        let sse_event =
            |(id, data): (u64, String)| Ok::<_, !>(Event::default().id(id.to_string()).data(data));
        Self::new(Sse::new(batches.flat_map(stream::iter).map(sse_event)).keep_alive(KeepAlive::default()))
    }
}

/// The body of every error response.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Refusal")]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    error: Box<Error>,
    /// The inventory's validation errors, with their locations.
    problems: Vec<Problem>,
}

impl ApiError {
    pub fn new(status: StatusCode, error: Error) -> Self {
        let kind = match status {
            StatusCode::NOT_FOUND => ErrorKind::NotFound,
            StatusCode::CONFLICT => ErrorKind::Conflict,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ErrorKind::Unauthorized,
            StatusCode::FAILED_DEPENDENCY => ErrorKind::OperationFailed,
            _ if status.is_server_error() => ErrorKind::Internal,
            _ => ErrorKind::InvalidInput,
        };
        Self { status, error: error.with_default_kind(kind).into(), problems: Vec::new() }
    }

    pub fn bad_request(detail: String) -> Self {
        let error = Error::new(
            "the request is malformed",
            "compare the request with the schema from `GET /openapi.json`",
        );
        Self::new(StatusCode::BAD_REQUEST, error.with_detail(detail))
    }

    pub fn not_found(error: Error) -> Self {
        Self::new(StatusCode::NOT_FOUND, error)
    }

    pub fn conflict(error: Error) -> Self {
        Self::new(StatusCode::CONFLICT, error)
    }

    pub fn invalid_inventory(problems: Vec<Problem>) -> Self {
        let error = Error::new("the inventory is not valid", "correct the errors in `problems`")
            .with_kind(ErrorKind::InvalidInventory);
        Self { problems, ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, error) }
    }
}

/// An error from a node or from the cluster's files is a 424, not a 5xx, because the agent itself is healthy.
impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        Self::new(StatusCode::FAILED_DEPENDENCY, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some([("www-authenticate", "Bearer")]);
        (self.status, challenge, Json(self)).into_response()
    }
}
