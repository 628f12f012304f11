//! Snapshots and forks.

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{delete, get, post};
use axum::{Extension, Json};
use firesteel_engine::random_hex;
use firesteel_platform::Forking;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Routes;
use super::sandboxes::{Settings, page, with_access, with_memory};
use crate::Shared;
use crate::api::copies;
use crate::api::paging::Paging;
use crate::auth::Pass;
use crate::error::Answer;
use crate::extract::{Input, Query, Used, Who};
use crate::seats::blocking;

pub fn routes() -> Routes {
    Routes::new()
        .route("/sandboxes/{id}/fork", post(fork))
        .route("/sandboxes/{id}/snapshots", post(save))
        .route("/snapshots", get(list))
        .route("/templates/{name}", delete(copies::remove_snapshot))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Forks {
    timeout: Option<u32>,
    count: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Saving {
    name: Option<String>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

fn view(name: String) -> Value {
    json!({ "snapshotID": name, "names": [name] })
}

async fn fork(
    State(app): Shared,
    Who(caller): Who,
    Extension(pass): Extension<Pass>,
    Used(sandbox): Used,
    Input(Forks { timeout, count }): Input<Forks>,
) -> Answer<(StatusCode, Json<Value>)> {
    let lifetime = Settings::of(&sandbox).unwrap_or_default().lifetime(timeout);
    let all = copies::fork(app, caller, sandbox, Forking { count, lifetime, ..Forking::default() })
        .await?;
    Ok((
        StatusCode::CREATED,
        Json(all.iter().map(|it| json!({ "sandbox": with_access(app, &pass, it) })).collect()),
    ))
}

async fn save(
    Who(caller): Who,
    Used(sandbox): Used,
    Input(wish): Input<Saving>,
) -> Answer<(StatusCode, Json<Value>)> {
    with_memory(wish.memory)?;
    let name = wish.name.unwrap_or_else(|| format!("snapshot-{}", random_hex(12)));
    blocking(move || {
        caller
            .engine()
            .create_snapshot(&sandbox.handle, &name)
            .map(|()| (StatusCode::CREATED, Json(view(name))))
    })
    .await
}

async fn list(
    Who(caller): Who,
    Query(Filter { sandbox, name, next_token, limit }): Query<Filter>,
) -> Answer<Response> {
    let names = blocking(move || {
        let (mut all, templates) = (caller.engine().snapshots()?, caller.space().templates()?);
        // A snapshot has its sandbox's name, and not its id.
        let source = sandbox.map(|id| caller.tenant.known(&id).map_or(id, |it| it.name.clone()));
        all.retain(|it| {
            templates.iter().all(|template| template.snapshot != it.name)
                && name.iter().all(|name| *name == it.name)
                && source
                    .iter()
                    .all(|name| it.manifest.source.as_ref().is_some_and(|own| own.name == *name))
        });
        Ok(all.into_iter().map(|it| it.name).collect())
    });
    Paging { after: next_token, limit }.of(names.await?, String::clone, view).map(page)
}
