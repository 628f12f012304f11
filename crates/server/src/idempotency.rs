//! A POST that is sent again with the same `Idempotency-Key` gets the first one's answer.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, response};
use axum::middleware::Next;
use axum::response::Response;
use firesteel_image::Digest;
use firesteel_platform::Replay;
use firesteel_proto::lock;

use crate::Shared;
use crate::error::{Answer, ApiError, Code};
use crate::extract::{Who, small_body};
use crate::seats::SEAT;

pub const HEADER: &str = "Idempotency-Key";
const KEPT_FOR: Duration = Duration::from_secs(86400);
const KEPT_BYTES: usize = 128 << 20;
/// What an entry costs beyond its body.
const OVERHEAD: usize = 1024;

/// The hash of the request, and its answer if that was a success.
type Slot = Arc<tokio::sync::Mutex<Option<(String, response::Parts, Bytes)>>>;

#[derive(Default)]
pub struct Replays(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    slots: HashMap<String, Slot>,
    /// Oldest first, each with its size.
    order: VecDeque<(String, Instant, usize)>,
    size: usize,
}

impl Replays {
    fn slot(&self, key: &str) -> Slot {
        lock(&self.0).slots.entry(key.into()).or_default().clone()
    }

    fn settle(&self, key: String, size: usize) {
        let kept = &mut *lock(&self.0);
        kept.size += size + OVERHEAD;
        kept.order.push_back((key, Instant::now(), size + OVERHEAD));
        while let Some((key, _, size)) =
            kept.order.pop_front_if(|it| kept.size > KEPT_BYTES || it.1.elapsed() > KEPT_FOR)
        {
            kept.slots.remove(&key);
            kept.size -= size;
        }
    }
}

/// Streams cannot be kept.
pub fn takes_key(route: &str) -> bool {
    let is_api = route.starts_with("/v1/") || route.starts_with(crate::e2b::API);
    is_api
        && !["/stream", "/stdin", "/uploads", "/disks", "/images"]
            .iter()
            .any(|end| route.ends_with(end))
}

pub fn reused() -> ApiError {
    Code::KeyReused.saying("this idempotency key has come with another request")
}

pub async fn replay(
    State(app): Shared,
    route: MatchedPath,
    Who(caller): Who,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let Some(key) = request.headers().get(HEADER).filter(|_| request.method() == Method::POST)
    else {
        return Ok(next.run(request).await);
    };
    if !takes_key(route.as_str()) || !(1..=255).contains(&key.len()) {
        return Err(Code::InvalidRequest
            .saying("an idempotency key has 1 to 255 bytes, and is not for uploads or streams"));
    }
    let key = Digest::of(&[caller.tenant.name.as_bytes(), b" ", key.as_bytes()].concat()).hex();
    let (mut parts, body) = request.into_parts();
    let body = small_body(body).await?;
    let hash = Digest::of(&[parts.uri.to_string().as_bytes(), b" ", &body].concat()).hex();
    parts.extensions.insert(Replay { key: key.clone(), request: hash.clone() });
    // It goes on if the caller goes away, since the caller is then to ask again.
    let task = tokio::spawn(SEAT.scope(SEAT.get(), async move {
        let mut slot = app.replays.slot(&key).lock_owned().await;
        if let Some((first, head, body)) = &*slot {
            return if *first == hash {
                Ok(Response::from_parts(head.clone(), body.clone().into()))
            } else {
                Err(reused())
            };
        }
        let (head, body) = next.run(Request::from_parts(parts, body.into())).await.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX)
            .await
            .map_err(|error| Code::Internal.saying(error))?;
        *slot = head.status.is_success().then(|| (hash, head.clone(), body.clone()));
        app.replays.settle(key, body.len());
        Ok(Response::from_parts(head, Body::from(body)))
    }));
    task.await.map_err(|error| Code::Internal.saying(error))?
}
