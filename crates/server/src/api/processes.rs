//! Processes in the background: starting them, attaching to them again, and their stdin and signals.

use std::io::Read;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use data_encoding::BASE64;
use firesteel_engine::{SessionInput, Stream};
use firesteel_platform::{Piece, Process, Reader};
use firesteel_proto::agent::{CHUNK, Input as Order};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::events::Resume;
use super::exec::{Exec, Exit, Window};
use super::paging::{Page, Paging};
use crate::Shared;
use crate::bodies::{Binary, event, events, upload};
use crate::error::{Answer, Code};
use crate::extract::{Awake, Found, Input, Name, Query, Used, Who};
use crate::seats::blocking;

pub fn routes() -> Routes {
    let all = [
        routes!(start_process, list_processes),
        routes!(get_process, remove_process),
        routes!(attach_process),
        routes!(write_stdin),
        routes!(signal_process),
        routes!(resize_terminal),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(Serialize, ToSchema)]
#[schema(as = Process)]
struct View {
    id: String,
    command: Vec<String>,
    terminal: bool,
    /// Once it has ended.
    exit: Option<Exit>,
    /// Why the server has lost touch with it.
    error: Option<String>,
}

/// The id of an event is the offset at which to carry on.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ProcessEvent {
    Started {
        process: String,
    },
    /// In Base64, like `stderr`.
    Stdout {
        data: String,
    },
    Stderr {
        data: String,
    },
    /// So many bytes are no longer kept.
    Gap {
        bytes: u64,
    },
    Exit {
        exit: Exit,
    },
    Error {
        message: String,
    },
}

fn view(process: &Process) -> View {
    let outcome = process.outcome();
    let (exit, error) =
        (outcome.clone().and_then(Result::ok).map(Into::into), outcome.and_then(Result::err));
    View {
        id: process.id.to_string(),
        command: process.command.argv.clone(),
        terminal: process.command.terminal,
        exit,
        error,
    }
}

/// `keep` lives for as long as the stream does.
pub fn stream(reader: Reader, keep: impl Send + 'static) -> Response {
    let first = event(&ProcessEvent::Started { process: reader.process.id.to_string() });
    let rest = stream::unfold(Some((reader, keep)), async |state| {
        let (reader, keep) = state?;
        let next = match reader.next().await {
            Piece::Output(Stream::Stdout, bytes, end) => {
                event(&ProcessEvent::Stdout { data: BASE64.encode(&bytes) }).id(end.to_string())
            }
            Piece::Output(Stream::Stderr, bytes, end) => {
                event(&ProcessEvent::Stderr { data: BASE64.encode(&bytes) }).id(end.to_string())
            }
            Piece::Gap(bytes) => event(&ProcessEvent::Gap { bytes }),
            Piece::End(Ok(exit)) => {
                return Some((event(&ProcessEvent::Exit { exit: exit.into() }), None));
            }
            Piece::End(Err(message)) => {
                return Some((event(&ProcessEvent::Error { message }), None));
            }
        };
        Some((next, Some((reader, keep))))
    });
    events(stream::iter([first]).chain(rest))
}

fn input(process: &Process) -> Answer<SessionInput> {
    process.input().ok_or_else(|| Code::WrongState.saying("the process has ended"))
}

pub async fn tell(process: &Process, order: Order<'static>) -> Answer<StatusCode> {
    let input = input(process)?;
    blocking(move || Ok(input.send(order).map(|()| StatusCode::NO_CONTENT)?)).await
}

/// Writes to its stdin, and waits while it does not read.
pub async fn feed(
    process: &Process,
    mut bytes: impl Read + Send + 'static,
    close: bool,
) -> Answer<()> {
    if !process.command.stdin {
        return Err(Code::WrongState.saying("the process was not started as interactive"));
    }
    let (turn, input) = (process.turn.clone().acquire_owned().await, input(process)?);
    blocking(move || {
        let (_turn, mut chunk) = (turn, vec![0; CHUNK]);
        while let count @ 1.. = bytes.read(&mut chunk)? {
            input.write_stdin(&chunk[..count])?;
        }
        if close {
            input.send(Order::CloseStdin)?;
        }
        Ok(())
    })
    .await
}

pub async fn resize(process: &Process, window: Window) -> Answer<StatusCode> {
    match process.command.terminal {
        true => tell(process, Order::Resize(window.into())).await,
        false => Err(Code::WrongState.saying("the process has no terminal")),
    }
}

/// Start a process that outlives the request. The last 1 MiB of its output is kept.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes", tag = "processes", request_body = Exec, responses((status = 201, description = "The process", body = View)))]
async fn start_process(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(wish): Input<Exec>,
) -> Answer<(StatusCode, Json<View>)> {
    let (reader, owned) = wish.start(caller, &sandbox).await?;
    owned.release();
    Ok((StatusCode::CREATED, Json(view(&reader.process))))
}

/// List the processes that this server has started in a sandbox.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", tag = "processes", params(Paging), responses((status = 200, description = "A page of them", body = Page<View>)))]
async fn list_processes(
    Found(sandbox): Found,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<View>>> {
    paging.of(sandbox.processes(), |it| it.id.to_string(), |it| view(&it))
}

/// Inspect a process.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{name}", tag = "processes", responses((status = 200, description = "The process", body = View)))]
async fn get_process(Used(sandbox): Used, Name(name): Name) -> Answer<Json<View>> {
    Ok(Json(view(&*sandbox.process(&name)?)))
}

/// Kill a process and all that it has started, and forget its output.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/processes/{name}", tag = "processes", responses((status = 204, description = "It is gone")))]
async fn remove_process(Used(sandbox): Used, Name(name): Name) -> Answer<StatusCode> {
    sandbox.remove_process(&*sandbox.process(&name)?);
    Ok(StatusCode::NO_CONTENT)
}

/// Stream a process's output, from its start or from where an earlier stream ended.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{name}/output", tag = "processes", params(Resume), responses((status = 200, description = "Events, each a `ProcessEvent`", content_type = "text/event-stream")))]
async fn attach_process(
    Used(sandbox): Used,
    Name(name): Name,
    headers: HeaderMap,
    Query(resume): Query<Resume>,
) -> Answer<Response> {
    Ok(stream(sandbox.process(&name)?.read(resume.point(&headers)?.unwrap_or(0)), sandbox))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct StdinQuery {
    /// Close its stdin after this.
    close: Option<bool>,
}

/// Write to the stdin of a process that is interactive or has a terminal. It waits while the process does not read.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{name}/stdin", tag = "processes", params(StdinQuery), request_body(content = Option<Binary>, content_type = "application/octet-stream"), responses((status = 204, description = "It is on its way")))]
async fn write_stdin(
    State(app): Shared,
    Used(sandbox): Used,
    Name(name): Name,
    Query(query): Query<StdinQuery>,
    body: Body,
) -> Answer<StatusCode> {
    let (process, body) = (sandbox.process(&name)?, upload(body, app.config.max_upload)?);
    feed(&process, body, query.close == Some(true)).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Signal {
    /// A name such as `TERM`, or a number.
    signal: String,
}

/// Send a signal to a process.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{name}/signal", tag = "processes", request_body = Signal, responses((status = 204, description = "It is on its way")))]
async fn signal_process(
    Used(sandbox): Used,
    Name(name): Name,
    Input(wish): Input<Signal>,
) -> Answer<StatusCode> {
    let number = firesteel_proto::signal::parse(&wish.signal)
        .map_err(|error| Code::InvalidRequest.saying(error))?;
    tell(&*sandbox.process(&name)?, Order::Signal(number)).await
}

/// Change the size of a process's terminal.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{name}/resize", tag = "processes", request_body = Window, responses((status = 204, description = "It is on its way")))]
async fn resize_terminal(
    Used(sandbox): Used,
    Name(name): Name,
    Input(window): Input<Window>,
) -> Answer<StatusCode> {
    resize(&*sandbox.process(&name)?, window).await
}
