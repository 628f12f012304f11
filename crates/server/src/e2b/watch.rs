//! Changes to files, as a stream or for a client that comes to ask.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use firesteel_engine::random_hex;
use firesteel_proto::files::{Action, Change};
use firesteel_proto::lock;
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::AbortHandle;

use super::connect::{self, Opening};
use super::{Routes, Target};
use crate::Shared;
use crate::api::files::{act, changes};
use crate::error::{Answer, ApiError, Code};
use crate::extract::Input;

/// For each sandbox.
const MOST_WATCHERS: usize = 64;
/// For each watcher, of events that have not been asked for, as JSON.
const MOST_BYTES: usize = 1 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .route("/filesystem.Filesystem/WatchDir", post(follow))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(collect))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
}

/// By the ids of their sandbox and their own. Each goes when its watch ends.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<(String, String), Watcher>>);

struct Watcher {
    events: Vec<Answer<Value>>,
    size: usize,
    task: AbortHandle,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Wish {
    path: String,
    recursive: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Named {
    watcher_id: String,
}

fn overflow() -> ApiError {
    Code::Failed.saying("there have been too many changes to tell of all")
}

fn missing() -> ApiError {
    Code::NotFound.saying("there is no such watcher")
}

async fn watch(
    target: &Target,
    Wish { path, recursive }: Wish,
) -> Answer<impl Stream<Item = Answer<Value>> + Unpin + use<>> {
    if !target.stat(&path).await?.leads_to_folder {
        return Err(Code::InvalidRequest.saying(format_args!("{path} is no folder")));
    }
    let at = target.at(&path)?;
    let (top, ((), reports)) =
        (at.path.clone(), act(target.caller.clone(), at, Action::Watch { recursive }).await?);
    Ok(changes(reports, ()).map(move |change| {
        let (kind, path) = match change {
            Change::Created(path) => ("CREATE", path),
            Change::Written(path) => ("WRITE", path),
            Change::Removed(path) => ("REMOVE", path),
            Change::MovedAway(path) => ("RENAME", path),
            Change::Attributes(path) => ("CHMOD", path),
            Change::Overflow => return Err(overflow()),
        };
        Ok(json!({ "name": Path::new(&path).strip_prefix(&top).unwrap_or(path.as_ref()), "type": format!("EVENT_TYPE_{kind}") }))
    }))
}

async fn follow(target: Target, Opening(wish): Opening<Wish>) -> Answer<Response> {
    let events = watch(&target, wish)
        .await?
        .map(move |event| (event.map(|it| json!({ "filesystem": it })), &target).0);
    Ok(connect::answer(
        stream::iter([Ok(json!({ "start": {} }))]).chain(events),
        json!({ "keepalive": {} }),
    ))
}

async fn create(
    State(app): Shared,
    target: Target,
    Input(wish): Input<Wish>,
) -> Answer<Json<Value>> {
    let (mut events, key) =
        (watch(&target, wish).await?, (target.sandbox.id.clone(), random_hex(24)));
    let (mut all, own) = (lock(&app.watchers.0), key.clone());
    if all.keys().filter(|it| it.0 == key.0).count() >= MOST_WATCHERS {
        return Err(Code::QuotaExceeded
            .saying(format_args!("a sandbox has at most {MOST_WATCHERS} watchers")));
    }
    let task = tokio::spawn(async move {
        while let Some(event) = events.next().await {
            let mut all = lock(&app.watchers.0);
            if let Some(watcher) = all.get_mut(&own).filter(|it| it.size <= MOST_BYTES) {
                watcher.size += event.as_ref().map_or(MOST_BYTES, |it| it.to_string().len());
                watcher.events.push(if watcher.size > MOST_BYTES {
                    Err(overflow())
                } else {
                    event
                });
            }
        }
        lock(&app.watchers.0).remove(&own);
    });
    all.insert(key.clone(), Watcher { events: Vec::new(), size: 0, task: task.abort_handle() });
    Ok(Json(json!({ "watcherId": key.1 })))
}

async fn collect(
    State(app): Shared,
    target: Target,
    Input(named): Input<Named>,
) -> Answer<Json<Value>> {
    let mut all = lock(&app.watchers.0);
    let watcher =
        all.get_mut(&(target.sandbox.id.clone(), named.watcher_id)).ok_or_else(missing)?;
    watcher.size = 0;
    Ok(Json(json!({ "events": watcher.events.drain(..).collect::<Answer<Value>>()? })))
}

async fn remove(
    State(app): Shared,
    target: Target,
    Input(named): Input<Named>,
) -> Answer<Json<Value>> {
    lock(&app.watchers.0)
        .remove(&(target.sandbox.id.clone(), named.watcher_id))
        .ok_or_else(missing)?
        .task
        .abort();
    Ok(Json(json!({})))
}
