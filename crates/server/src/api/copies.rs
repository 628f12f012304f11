//! Snapshots, forks and rollbacks.

use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use firesteel_engine::{Engine, SnapshotDetails, random_hex};
use firesteel_platform::{Caller, Forking, Sandbox, Use};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::paging::{Page, Paging};
use super::sandboxes::{View, view};
use super::{Routes, time};
use crate::error::{Answer, Code};
use crate::extract::{Input, Name, Query, Used, Who};
use crate::seats::blocking;
use crate::{App, Shared};

pub fn routes() -> Routes {
    let all = [
        routes!(create_snapshot),
        routes!(fork_sandbox),
        routes!(roll_back),
        routes!(list_snapshots),
        routes!(get_snapshot, remove_snapshot),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(Serialize, ToSchema)]
struct Snapshot {
    name: String,
    #[schema(format = DateTime)]
    created: String,
    /// The name of the one that was saved.
    sandbox: Option<String>,
    has_memory: bool,
    /// In bytes.
    size: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewSnapshot {
    /// By default a random one.
    name: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Forks {
    sandboxes: Vec<View>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Rollback {
    snapshot: String,
}

#[derive(Serialize, ToSchema)]
struct RolledBack {
    /// A new snapshot, of what the rollback has replaced.
    undo: String,
    sandbox: View,
}

fn snapshot(SnapshotDetails { name, manifest, files }: SnapshotDetails) -> Snapshot {
    Snapshot {
        name,
        created: time(manifest.created),
        has_memory: manifest.has_memory(),
        sandbox: manifest.source.map(|it| it.name),
        size: files.size.0,
    }
}

fn find(engine: &Engine, name: &str) -> Result<Json<Snapshot>> {
    let found = engine.snapshots()?.into_iter().find(|it| it.name == name);
    Ok(Json(snapshot(
        found.ok_or_else(|| Code::NotFound.saying(format_args!("there is no snapshot {name}")))?,
    )))
}

pub async fn fork(
    app: &App,
    caller: Caller,
    sandbox: Use,
    wish: Forking,
) -> Answer<Vec<Arc<Sandbox>>> {
    let own = caller.clone();
    let newborn = blocking(move || own.fork(&sandbox, &wish)).await?;
    app.metrics.start(&newborn);
    Ok(caller.claim(newborn, None)?)
}

/// Save a sandbox's memory and disk. It carries on.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/snapshots", tag = "snapshots", request_body = NewSnapshot, responses((status = 201, description = "The snapshot", body = Snapshot)))]
async fn create_snapshot(
    Who(caller): Who,
    Used(sandbox): Used,
    Input(new): Input<NewSnapshot>,
) -> Answer<(StatusCode, Json<Snapshot>)> {
    let (engine, name) =
        (caller.engine(), new.name.unwrap_or_else(|| format!("snapshot-{}", random_hex(12))));
    Ok((
        StatusCode::CREATED,
        blocking(move || {
            engine.create_snapshot(&sandbox.handle, &name).and_then(|()| find(&engine, &name))
        })
        .await?,
    ))
}

/// Start running copies of a sandbox: all of them, or none. They have none of its secrets for new processes.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/fork", tag = "snapshots", request_body = Forking, responses((status = 201, description = "The copies", body = Forks)))]
async fn fork_sandbox(
    State(app): Shared,
    Who(caller): Who,
    Used(sandbox): Used,
    Input(wish): Input<Forking>,
) -> Answer<(StatusCode, Json<Forks>)> {
    let sandboxes = fork(app, caller, sandbox, wish).await?.iter().map(|it| view(it)).collect();
    Ok((StatusCode::CREATED, Json(Forks { sandboxes })))
}

/// Put a sandbox back to a snapshot.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/rollback", tag = "snapshots", request_body = Rollback, responses((status = 200, description = "The sandbox", body = RolledBack)))]
async fn roll_back(
    Who(caller): Who,
    Used(sandbox): Used,
    Input(wish): Input<Rollback>,
) -> Answer<Json<RolledBack>> {
    blocking(move || {
        let undo = caller.engine().rollback(&sandbox.handle, &wish.snapshot)?;
        caller.tenant.look_at(&sandbox).map(|()| Json(RolledBack { undo, sandbox: view(&sandbox) }))
    })
    .await
}

/// List snapshots.
#[utoipa::path(get, path = "/v1/snapshots", tag = "snapshots", params(Paging), responses((status = 200, description = "A page of them", body = Page<Snapshot>)))]
async fn list_snapshots(
    Who(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Snapshot>>> {
    paging.of(blocking(move || caller.engine().snapshots()).await?, |it| it.name.clone(), snapshot)
}

/// Inspect a snapshot.
#[utoipa::path(get, path = "/v1/snapshots/{name}", tag = "snapshots", responses((status = 200, description = "The snapshot", body = Snapshot)))]
async fn get_snapshot(Who(caller): Who, Name(name): Name) -> Answer<Json<Snapshot>> {
    blocking(move || find(&caller.engine(), &name)).await
}

/// Remove a snapshot. The sandboxes that came from it are not affected.
#[utoipa::path(delete, path = "/v1/snapshots/{name}", tag = "snapshots", responses((status = 204, description = "It is gone")))]
pub async fn remove_snapshot(Who(caller): Who, Name(name): Name) -> Answer<StatusCode> {
    blocking(move || {
        if let Some(template) = caller.space().templates()?.iter().find(|it| it.snapshot == name) {
            anyhow::bail!(
                Code::WrongState.saying(format_args!(
                    "it is that of the template {}; remove that",
                    template.name
                ))
            );
        }
        caller.engine().remove_snapshot(&name).map(|()| StatusCode::NO_CONTENT)
    })
    .await
}
