//! Moving sandboxes to other servers, and snapshots and volumes to and from the store.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use firesteel_engine::{StoredKind, Transfer};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::Shared;
use crate::error::{Answer, Code};
use crate::extract::{Found, Input, Who};
use crate::moves::{self, Moved};
use crate::seats::blocking;

pub fn routes() -> Routes {
    let all = [routes!(migrate_sandbox), routes!(push_to_store), routes!(pull_from_store)];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Migration {
    /// The URL of one of this server's peers.
    to: String,
    /// A token for that server, with the scope `manage`.
    token: String,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum StoreKind {
    Snapshot,
    Volume,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StorePush {
    #[schema(inline)]
    kind: StoreKind,
    name: String,
    /// Its name in the store. By default the same.
    stored_name: Option<String>,
    /// Whether to replace what the store has under that name.
    replace: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Pushed {
    /// How many bytes the store did not have yet.
    sent: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StorePull {
    #[schema(inline)]
    kind: StoreKind,
    stored_name: String,
    /// Its name on this server. By default the same.
    name: Option<String>,
    /// Whether to answer at once, and fetch its pages as sandboxes need them.
    lazy: Option<bool>,
}

impl From<StoreKind> for StoredKind {
    fn from(kind: StoreKind) -> Self {
        match kind {
            StoreKind::Snapshot => Self::Snapshot,
            StoreKind::Volume => Self::Volume,
        }
    }
}

/// Move a sandbox to another server while it runs. It keeps its id, name, secrets and lifetime.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/migrate", tag = "sandboxes", request_body = Migration, responses((status = 200, description = "It has moved", body = Moved)))]
async fn migrate_sandbox(
    State(app): Shared,
    Who(caller): Who,
    Found(sandbox): Found,
    Input(Migration { to, token }): Input<Migration>,
) -> Answer<Json<Moved>> {
    let peers = &app.config.peers;
    let Some(to) = peers.iter().find(|it| it.trim_end_matches('/') == to.trim_end_matches('/'))
    else {
        return Err(Code::Forbidden.saying(format_args!("{to:.200} is no `--peer` of this server")));
    };
    blocking(move || moves::migrate(&caller.tenant, &sandbox.id, to, &token).map(Json)).await
}

/// Copy a snapshot or a volume to the object store.
#[utoipa::path(post, path = "/v1/store/push", tag = "store", request_body = StorePush, responses((status = 200, description = "It is in the store", body = Pushed)))]
async fn push_to_store(Who(caller): Who, Input(wish): Input<StorePush>) -> Answer<Json<Pushed>> {
    let stored = wish.stored_name.unwrap_or(wish.name.clone());
    let what = Transfer { kind: wish.kind.into(), local: wish.name, stored };
    let replace = wish.replace == Some(true);
    let sent = blocking(move || caller.engine().push(what, String::new(), replace)).await?;
    Ok(Json(Pushed { sent: sent.0 }))
}

/// Copy a snapshot or a volume from the object store.
#[utoipa::path(post, path = "/v1/store/pull", tag = "store", request_body = StorePull, responses((status = 204, description = "It is on this server")))]
async fn pull_from_store(Who(caller): Who, Input(wish): Input<StorePull>) -> Answer<StatusCode> {
    let local = wish.name.unwrap_or(wish.stored_name.clone());
    let what = Transfer { kind: wish.kind.into(), local, stored: wish.stored_name };
    blocking(move || caller.engine().pull(what, wish.lazy == Some(true))).await?;
    Ok(StatusCode::NO_CONTENT)
}
