//! The Connect protocol, with JSON. In a stream, each message has a byte of flags and its length before it.

use std::convert::Infallible;
use std::io::{self, Read};
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Answer, ApiError, Code};
use crate::extract::{LONGEST_JSON, parse, small_body};

const STREAM: &str = "application/connect+json";
/// The flag of a stream's last message.
const END: u8 = 2;
const BETWEEN_SIGNS: Duration = Duration::from_secs(30);

/// The one message of a call whose answer is a stream.
pub struct Opening<T>(pub T);

pub fn is_call(path: &str) -> bool {
    path.starts_with("/process.Process/") || path.starts_with("/filesystem.Filesystem/")
}

pub fn is_stream(headers: &HeaderMap) -> bool {
    super::header(headers, "content-type").is_some_and(|it| it.starts_with(STREAM))
}

/// The next message, unless the stream has ended.
pub fn receive<T: DeserializeOwned>(mut stream: impl Read) -> anyhow::Result<Option<T>> {
    let (mut flags, mut length) = ([0], [0; 4]);
    if stream.read(&mut flags)? == 0 {
        return Ok(None);
    }
    let invalid =
        || Code::InvalidRequest.saying("a message is whole, uncompressed, and at most 2 MiB long");
    let cut = |error: io::Error| {
        if error.kind() == io::ErrorKind::UnexpectedEof {
            invalid().into()
        } else {
            anyhow::Error::from(error)
        }
    };
    stream.read_exact(&mut length).map_err(cut)?;
    let length = u32::from_be_bytes(length) as usize;
    anyhow::ensure!(flags == [0] && length <= LONGEST_JSON, invalid());
    let mut message = vec![0; length];
    stream.read_exact(&mut message).map_err(cut)?;
    Ok(Some(parse(&message)?))
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Opening<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Answer<Self> {
        let message = receive(&small_body(request.into_body()).await?[..])?;
        message.map(Self).ok_or_else(|| Code::InvalidRequest.saying("the request has no message"))
    }
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    [&[flags], &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
}

/// Connect's own code, and the status that goes with it.
fn translate(error: &ApiError) -> (StatusCode, Value) {
    let (status, code) = match error.code {
        Code::Unauthorized | Code::Expired => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        Code::Forbidden => (StatusCode::FORBIDDEN, "permission_denied"),
        Code::NotFound | Code::TemplateNotFound => (StatusCode::NOT_FOUND, "not_found"),
        Code::NameTaken => (StatusCode::CONFLICT, "already_exists"),
        Code::WrongState => (StatusCode::BAD_REQUEST, "failed_precondition"),
        Code::TooSlow => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        Code::BadGateway => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        Code::Internal | Code::Failed => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
        Code::QuotaExceeded | Code::TooLarge | Code::TooManyRequests | Code::NoCapacity => {
            (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted")
        }
        _ => (StatusCode::BAD_REQUEST, "invalid_argument"),
    };
    (status, json!({ "code": code, "message": error.message }))
}

pub fn refusal(error: &ApiError, is_stream: bool) -> Response {
    let (status, body) = translate(error);
    match is_stream {
        true => answer(stream::iter([Err(error.clone())]), Value::Null),
        false => (status, Json(body)).into_response(),
    }
}

/// An error ends the stream. While there is nothing else to say, it says `sign`.
pub fn answer(
    messages: impl Stream<Item = Answer<Value>> + Send + 'static,
    sign: Value,
) -> Response {
    let envelopes = stream::unfold(Some((Box::pin(messages), sign)), async |state| {
        let (mut messages, sign) = state?;
        let (flags, message) = match tokio::time::timeout(BETWEEN_SIGNS, messages.next()).await {
            Err(_) => (0, sign.clone()),
            Ok(Some(Ok(message))) => (0, message),
            Ok(Some(Err(error))) => (END, json!({ "error": translate(&error).1 })),
            Ok(None) => (END, json!({})),
        };
        Some((
            Ok::<_, Infallible>(envelope(flags, &message)),
            (flags != END).then_some((messages, sign)),
        ))
    });
    ([(CONTENT_TYPE, STREAM)], Body::from_stream(envelopes)).into_response()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn messages_read_back_and_none_that_is_cut_does(texts: Vec<String>, cut in 1..5usize) {
            let messages = Vec::from_iter(texts.iter().map(|text| json!({ "text": text })));
            let bytes = Vec::from_iter(messages.iter().flat_map(|it| envelope(0, it)));
            let read = |mut rest: &[u8]| std::iter::from_fn(|| receive(&mut rest).transpose()).collect::<anyhow::Result<Vec<Value>>>();
            prop_assert_eq!(read(&bytes).unwrap(), messages);
            prop_assert!(bytes.is_empty() || read(&bytes[..bytes.len() - cut]).is_err());
        }
    }
}
