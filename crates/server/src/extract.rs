//! The parts of a request, each refused in the API's own words.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use firesteel_engine::Status;
use firesteel_platform::{Caller, Sandbox, Use};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::de::DeserializeOwned;

use crate::error::{Answer, ApiError, Code};
use crate::seats::blocking;

pub const LONGEST_JSON: usize = 2 << 20;
const JSON_TIME: Duration = Duration::from_secs(10);

/// A body that is JSON, whatever its type is said to be. An empty one is `{}`.
pub struct Input<T>(pub T);
pub struct Query<T>(pub T);
pub struct Who(pub Caller);
/// The `{name}` of the path.
pub struct Name(pub String);
/// The sandbox that is the `{id}` of the path.
pub struct Found(pub Arc<Sandbox>);
/// The same, in use.
pub struct Used(pub Use);
/// The same, woken if it was asleep.
pub struct Awake(pub Use);

pub async fn small_body(body: Body) -> Answer<Bytes> {
    let too_large = || Code::TooLarge.saying("this request's body can have at most 2 MiB");
    if body.size_hint().lower() > LONGEST_JSON as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(JSON_TIME, Limited::new(body, LONGEST_JSON).collect()).await {
        Ok(Ok(whole)) => Ok(whole.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => {
            Err(Code::InvalidRequest.saying(format_args!("cannot read the body: {error}")))
        }
        Err(_) => Err(Code::TooSlow.saying("this request's body must come within 10 seconds")),
    }
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Answer<T> {
    let text = if bytes.is_empty() {
        b"{}"
    } else {
        bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
    };
    let invalid = |error: &dyn std::fmt::Display| {
        Code::InvalidRequest
            .saying(format_args!("the body is not as it should be: {:.500}", error.to_string()))
    };
    // Serde would take an array for the fields in their order.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(invalid(&"it is no JSON object"));
    }
    let mut parser = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| invalid(&error))?;
    parser.end().map(|()| value).map_err(|error| invalid(&error))
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Input<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Answer<Self> {
        parse(&small_body(request.into_body()).await?).map(Self)
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        let parsed = serde_urlencoded::from_str(parts.uri.query().unwrap_or_default());
        parsed.map(Self).map_err(|error| {
            Code::InvalidRequest.saying(format_args!("the query is not as it should be: {error}"))
        })
    }
}

pub fn caller(parts: &Parts) -> Answer<Caller> {
    parts.extensions.get().cloned().ok_or_else(|| Code::Unauthorized.saying("this needs a token"))
}

async fn segment(parts: &mut Parts, key: &str) -> Answer<String> {
    let all = Path::<HashMap<String, String>>::from_request_parts(parts, &()).await;
    all.ok()
        .and_then(|mut all| all.remove(key))
        .ok_or_else(|| Code::InvalidRequest.saying("the path is not UTF-8"))
}

impl<S: Sync> FromRequestParts<S> for Who {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        caller(parts).map(Self)
    }
}

impl<S: Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        segment(parts, "name").await.map(Self)
    }
}

impl<S: Sync> FromRequestParts<S> for Found {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        let (tenant, id) = (caller(parts)?.tenant, segment(parts, "id").await?);
        match tenant.known(&id).filter(|it| it.id == id) {
            Some(sandbox) => Ok(Self(sandbox)),
            None => blocking(move || tenant.find(&id)).await.map(Self),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for Used {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        Ok(Self(Found::from_request_parts(parts, state).await?.0.enter().await))
    }
}

pub async fn awake(caller: Caller, sandbox: Use) -> Answer<Use> {
    match sandbox.record(|it| it.status == Status::Asleep) {
        true => blocking(move || caller.wake(&sandbox).map(|()| sandbox)).await,
        false => Ok(sandbox),
    }
}

impl<S: Sync> FromRequestParts<S> for Awake {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        awake(caller(parts)?, Used::from_request_parts(parts, state).await?.0).await.map(Self)
    }
}
