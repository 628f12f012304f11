//! The routes, and the OpenAPI document that is made from them.

pub mod builds;
pub mod code;
pub mod copies;
mod events;
pub mod exec;
pub mod files;
mod git;
mod images;
mod lifecycle;
pub mod paging;
pub mod previews;
pub mod processes;
pub mod sandboxes;
mod stacks;
mod templates;
mod travel;
pub mod uploads;
mod volumes;

use std::time::SystemTime;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::{any, get};
use axum::{Json, Router};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ApiError, Code};
use crate::{App, auth, e2b, idempotency, mcp, metrics, tunnel};

type Routes = OpenApiRouter<&'static App>;

#[derive(OpenApi)]
#[openapi(
    info(title = "firesteel", description = "Sandboxes that are microVMs."),
    components(schemas(
        ApiError,
        builds::BuildEvent,
        processes::ProcessEvent,
        files::FileChange,
        firesteel_platform::Event
    ))
)]
struct Document;

#[derive(Serialize, ToSchema)]
struct Health {
    version: &'static str,
}

/// Whether the server answers. It needs no token.
#[utoipa::path(get, path = "/healthz", tag = "server", security(), responses((status = 200, description = "It does", body = Health)))]
async fn get_health() -> Json<Health> {
    Json(Health { version: env!("CARGO_PKG_VERSION") })
}

pub fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// utoipa calls a `u32` an `int32`, which has half of its range.
fn widen_unsigned(schema: &mut Value) {
    match schema {
        Value::Object(fields)
            if fields.get("format").is_some_and(|it| it == "int32")
                && fields.contains_key("minimum") =>
        {
            fields["format"] = "int64".into();
            fields.entry("maximum").or_insert(u32::MAX.into());
        }
        Value::Object(fields) => fields.values_mut().for_each(widen_unsigned),
        Value::Array(items) => items.iter_mut().for_each(widen_unsigned),
        _ => {}
    }
}

/// Adds what is the same for every route.
fn complete(document: &mut Value) {
    widen_unsigned(document);
    document["components"]["securitySchemes"] =
        json!({ "token": { "type": "http", "scheme": "bearer" } });
    document["security"] = json!([{ "token": [] }]);
    let error = json!({ "description": "An error", "content": { "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } } });
    let schemas = document["components"]["schemas"].clone();
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for (method, operation) in methods.as_object_mut().into_iter().flatten() {
            let parameter = |name: &str, place: &str, about: &str| json!({ "name": name, "in": place, "required": place == "path", "description": about, "schema": { "type": "string", "minLength": 1, "maxLength": 255 } });
            let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
            parameters.extend(
                path.contains("{id}").then(|| parameter("id", "path", "A sandbox's id or name")),
            );
            parameters.extend(
                path.contains("{name}").then(|| parameter("name", "path", "Its name or id")),
            );
            let takes_key = method == "post" && idempotency::takes_key(path);
            parameters.extend(takes_key.then(|| {
                parameter(idempotency::HEADER, "header", "Sent again, it gets the same answer")
            }));
            operation["parameters"] = parameters.into();
            // An empty body is `{}`, or no bytes.
            if let Some(body) = operation.get_mut("requestBody") {
                let name = body["content"]["application/json"]["schema"]["$ref"]
                    .as_str()
                    .and_then(|it| it.rsplit('/').next());
                body["required"] =
                    name.is_some_and(|name| schemas[name].get("required").is_some()).into();
            }
            (operation["responses"]["4XX"], operation["responses"]["5XX"]) =
                (error.clone(), error.clone());
        }
    }
    document["paths"]["/healthz"]["get"]["security"] = json!([]);
}

/// Those that need a token.
fn guarded() -> Routes {
    let parts = [
        sandboxes::routes(),
        lifecycle::routes(),
        copies::routes(),
        exec::routes(),
        processes::routes(),
        code::routes(),
        files::routes(),
        git::routes(),
        previews::routes(),
        events::routes(),
        images::routes(),
        builds::routes(),
        uploads::routes(),
        volumes::routes(),
        templates::routes(),
        travel::routes(),
        stacks::routes(),
    ];
    let all = parts.into_iter().fold(Routes::with_openapi(Document::openapi()), Routes::merge);
    all.routes(routes!(metrics::get_metrics))
}

/// The OpenAPI document.
pub fn document() -> Value {
    let mut document = json!(guarded().routes(routes!(get_health)).into_openapi());
    complete(&mut document);
    document
}

pub fn router(app: &'static App) -> Router {
    let guard = |routes: Router<&'static App>| {
        routes
            .route_layer(from_fn_with_state(app, idempotency::replay))
            .route_layer(from_fn_with_state(app, auth::admit))
    };
    let own = Router::from(guarded())
        .route(tunnel::PATH, get(tunnel::open))
        .route("/mcp", any(mcp::answer));
    let text = Bytes::from(document().to_string());
    guard(own)
        .merge(guard(e2b::routes()).route_layer(from_fn(e2b::reword)))
        .route("/healthz", get(get_health))
        .route("/openapi.json", get(async move || ([(CONTENT_TYPE, "application/json")], text)))
        .fallback(async || {
            Code::NotFound.saying("there is no such route; /openapi.json lists them")
        })
        .method_not_allowed_fallback(async || {
            Code::MethodNotAllowed.saying("the route does not take this method")
        })
        .with_state(app)
}
