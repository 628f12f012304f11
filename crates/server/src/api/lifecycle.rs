//! Taking a sandbox from one status to another, and its log.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::response::Response;
use firesteel_engine::{Engine, Stream};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::sandboxes::{View, view};
use crate::bodies::{Binary, HangUp, download};
use crate::error::Answer;
use crate::extract::{Found, Query, Used, Who};
use crate::seats::blocking;

const GRACE: Duration = Duration::from_secs(10);

pub fn routes() -> Routes {
    let all = [
        routes!(pause_sandbox),
        routes!(resume_sandbox),
        routes!(sleep_sandbox),
        routes!(wake_sandbox),
        routes!(stop_sandbox),
        routes!(start_sandbox),
        routes!(get_logs),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

async fn change(
    Who(caller): Who,
    Used(sandbox): Used,
    work: fn(&Engine, &str) -> Result<()>,
) -> Answer<Json<View>> {
    blocking(move || {
        work(&caller.engine(), &sandbox.handle)?;
        caller.tenant.look_at(&sandbox).map(|()| Json(view(&sandbox)))
    })
    .await
}

/// Freeze a sandbox. It keeps its memory, and runs nothing until it is resumed.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/pause", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn pause_sandbox(who: Who, sandbox: Used) -> Answer<Json<View>> {
    change(who, sandbox, Engine::pause).await
}

/// Let a paused sandbox run.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/resume", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn resume_sandbox(who: Who, sandbox: Used) -> Answer<Json<View>> {
    change(who, sandbox, Engine::resume).await
}

/// Save a sandbox to the disk, and to the store if one is set, and free its memory. Its next use wakes it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/sleep", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn sleep_sandbox(who: Who, sandbox: Used) -> Answer<Json<View>> {
    let (tenant, own) = (who.0.tenant.clone(), sandbox.0.sandbox.clone());
    let asleep = change(who, sandbox, Engine::sleep).await?;
    blocking(move || tenant.stow_if_asleep(&own).map(|()| asleep)).await
}

/// Wake a sandbox that sleeps.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/wake", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn wake_sandbox(who: Who, sandbox: Used) -> Answer<Json<View>> {
    change(who, sandbox, Engine::wake).await
}

/// End the processes of a sandbox, within 10 seconds. It keeps its disk.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/stop", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn stop_sandbox(who: Who, sandbox: Used) -> Answer<Json<View>> {
    change(who, sandbox, |engine, vm| engine.stop(vm, GRACE)).await
}

/// Start a sandbox that has stopped, on the disk that it has kept.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/start", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn start_sandbox(who: Who, sandbox: Used) -> Answer<Json<View>> {
    change(who, sandbox, |engine, vm| {
        if engine.record(vm)?.is_live() { Ok(()) } else { engine.start(vm, false, None).map(drop) }
    })
    .await
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Only {
    Stdout,
    Stderr,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct LogQuery {
    /// Carry on until it stops.
    follow: Option<bool>,
    /// By default both.
    #[param(inline)]
    stream: Option<Only>,
}

/// What the sandbox's own command has written.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", tag = "sandboxes", params(LogQuery), responses((status = 200, description = "The bytes", content_type = "application/octet-stream", body = Binary)))]
async fn get_logs(
    Who(caller): Who,
    Found(sandbox): Found,
    Query(query): Query<LogQuery>,
) -> Answer<Response> {
    let session =
        blocking(move || caller.engine().logs(&sandbox.handle, query.follow == Some(true), None))
            .await?;
    download(HangUp(Some(session.input())), move |output| {
        output.flush()?;
        let write = |stream, bytes: &[u8]| match (query.stream, stream) {
            (Some(Only::Stdout), Stream::Stderr) | (Some(Only::Stderr), Stream::Stdout) => Ok(()),
            _ => Ok(output.write_all(bytes)?),
        };
        session.finish(write).map(drop)
    })
    .await
}
