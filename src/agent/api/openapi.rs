//! Generates the OpenAPI document from the route table.

use axum::Json;
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    route::Route,
    wire::{ApiError, BodyFormat},
};
use crate::agent::tokens::Permission;

pub fn build_document(routes: &[Route]) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut generator, mut paths) = (settings.into_generator(), json!({}));
    for route in routes {
        paths[route.path][route.method.as_str().to_lowercase()] = describe_operation(route, &mut generator);
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "kprov agent", "version": env!("CARGO_PKG_VERSION") },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "schemas": generator.take_definitions(true),
        },
    })
}

fn describe_operation(route: &Route, generator: &mut SchemaGenerator) -> Value {
    let header = get_request_header(route);
    let parameters = describe_parameters(route, generator);
    let mut operation = json!({
        "operationId": route.operation_id,
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            "2XX": { "description": "Success" },
            "4XX": { "description": "An error, with a reason and a fix", "content": Json::<ApiError>::describe_content(generator) },
        },
    });
    if let Some(content) = (route.response_content)(generator) {
        operation["responses"]["2XX"]["content"] = content;
    }
    if let Some(content) = (route.request_content)(generator) {
        operation["requestBody"] = json!({ "content": content });
    }
    if header == Some("If-None-Match") {
        operation["responses"]["304"] = json!({ "description": "The run has no new events since this ETag" });
    }
    if route.path == "/" {
        let content = (route.response_content)(generator);
        operation["responses"]["401"] =
            json!({ "description": "The same page, which asks for a token", "content": content });
    }
    if route.operation_id == "runs_events" {
        operation["responses"]["204"] =
            json!({ "description": "The run has finished, and has no later event" });
    }
    match route.permission {
        Permission::None => operation["security"] = json!([]),
        Permission::Read => {}
        Permission::Write => operation["description"] = "Needs the full token.".into(),
    }
    operation
}

/// The path, query and header parameters of `route`.
fn describe_parameters(route: &Route, generator: &mut SchemaGenerator) -> Vec<Value> {
    let string_parameter = |name: &str, location| {
        let schema = json!({ "type": "string" });
        json!({ "name": name, "in": location, "required": location == "path", "schema": schema })
    };
    let in_path = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let query = (route.query_schema)(generator).to_value();
    let in_query = query["properties"].as_object().into_iter().flatten().map(|(name, schema)| {
        let mut schema = schema.clone();
        // An optional query parameter is omitted, never null, so keep only the first of `[type, "null"]`.
        if let Some(non_null_type) = schema["type"].get(0).cloned() {
            schema["type"] = non_null_type;
        }
        json!({ "name": name, "in": "query", "description": schema["description"], "schema": schema })
    });
    let in_header = get_request_header(route).map(|name| string_parameter(name, "header"));
    in_path.map(|name| string_parameter(name, "path")).chain(in_query).chain(in_header).collect()
}

/// The optional request header that the handler of `route` reads.
fn get_request_header(route: &Route) -> Option<&'static str> {
    match route.operation_id {
        "verbs_deploy" => Some("Idempotency-Key"),
        "runs_result" | "runs_view" => Some("If-None-Match"),
        "runs_events" | "clusters_events" => Some("Last-Event-ID"),
        _ => None,
    }
}
