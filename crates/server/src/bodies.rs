//! Bodies of any length, between the server's tasks and threads that wait.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use firesteel_engine::SessionInput;
use firesteel_proto::ByteSize;
use futures_util::{Stream, StreamExt, stream};
use hyper::body::{Frame, SizeHint};
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::error::{Answer, ApiError, Code};
use crate::extract::small_body;

const SILENCE: Duration = Duration::from_secs(30);
const IN_FLIGHT: usize = 4;

/// In the OpenAPI document, a body of bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[expect(dead_code, reason = "only its schema is used")] Vec<u8>);

/// Ends a session when the caller has gone.
pub struct HangUp(pub Option<SessionInput>);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.iter().for_each(SessionInput::hang_up);
    }
}

/// A request's body. If a little of it is left unread, that is skipped, which keeps the connection of use.
pub struct Skipped(Body, Handle);

impl Skipped {
    pub fn new(body: Body) -> Self {
        Self(body, Handle::current())
    }
}

impl HttpBody for Skipped {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Skipped {
    fn drop(&mut self) {
        if !self.0.is_end_stream() {
            self.1.spawn(small_body(std::mem::take(&mut self.0)));
        }
    }
}

/// A request's body, for a thread that may wait.
pub fn upload(body: Body, most: ByteSize) -> Answer<impl Read + Send + 'static> {
    arriving(body, most).map(reader)
}

pub fn reader(
    chunks: impl Stream<Item = Answer<Bytes>> + Send + 'static,
) -> impl Read + Send + 'static {
    SyncIoBridge::new(StreamReader::new(Box::pin(
        chunks.fuse().map(|it| it.map_err(io::Error::other)),
    )))
}

/// A request's body, which fails if it is too long or too slow.
pub fn arriving(
    body: Body,
    most: ByteSize,
) -> Answer<impl Stream<Item = Answer<Bytes>> + Send + 'static> {
    let too_large =
        move || Code::TooLarge.saying(format_args!("this server takes uploads of at most {most}"));
    if body.size_hint().lower() > most.0 {
        return Err(too_large());
    }
    let chunks =
        stream::try_unfold((body.into_data_stream(), 0), move |(mut body, count)| async move {
            match tokio::time::timeout(SILENCE, body.next()).await {
                Ok(None) => Ok(None),
                Ok(Some(Ok(chunk))) => match count + chunk.len() as u64 {
                    count if count > most.0 => Err(too_large()),
                    count => Ok(Some((chunk, (body, count)))),
                },
                Ok(Some(Err(error))) => {
                    Err(Code::InvalidRequest.saying(format_args!("cannot read the body: {error}")))
                }
                Err(_) => Err(Code::TooSlow.saying("nothing of the body has come for 30 seconds")),
            }
        });
    Ok(chunks)
}

/// What `work` sends, from a thread of its own. `keep` lives for as long as the stream does.
pub fn produce<T: Send + 'static>(
    keep: impl Send + 'static,
    work: impl FnOnce(&mpsc::Sender<T>) + Send + 'static,
) -> impl Stream<Item = T> + Send + Unpin {
    let (sender, mut items) = mpsc::channel(IN_FLIGHT);
    crate::seats::spawn(move || work(&sender));
    stream::poll_fn(move |context| {
        let _kept = &keep;
        items.poll_recv(context)
    })
}

struct Output<'a>(&'a mpsc::Sender<Answer<Bytes>>);

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map(|()| bytes.len())
            .or(Err(io::ErrorKind::BrokenPipe.into()))
    }

    /// The response begins, even if nothing has been written.
    fn flush(&mut self) -> io::Result<()> {
        self.write(&[]).map(drop)
    }
}

/// What `work` writes, and then its error if it has one.
pub fn written(
    keep: impl Send + 'static,
    work: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
) -> impl Stream<Item = Answer<Bytes>> + Send + Unpin {
    produce(keep, |sender| {
        if let Err(error) = work(&mut Output(sender)) {
            let _ = sender.blocking_send(Err(ApiError::from(error)));
        }
    })
}

/// An error before the first byte is the answer. A later one cuts the response short, visibly.
pub async fn download(
    keep: impl Send + 'static,
    work: impl FnOnce(&mut dyn Write) -> anyhow::Result<()> + Send + 'static,
) -> Answer<Response> {
    let mut chunks = written(keep, work);
    let first = chunks.next().await.transpose()?;
    Ok((
        [(CONTENT_TYPE, "application/octet-stream")],
        Body::from_stream(stream::iter(first.map(Ok)).chain(chunks)),
    )
        .into_response())
}

/// Its type is in its data, so that a browser's `onmessage` gets each.
pub fn event(data: &impl Serialize) -> Event {
    Event::default().json_data(data).expect("it has only strings for keys")
}

pub fn events(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::new()).into_response()
}
