//! Code that is run in a session.

use axum::Json;
use axum::http::StatusCode;
use firesteel_platform::{Caller, Code, CodeError, CodeEvent, CodeResult, CodeSession, Use};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::exec::MOST_OUTPUT;
use super::paging::{Page, Paging};
use crate::bodies::{HangUp, produce};
use crate::error::Answer;
use crate::extract::{Awake, Input, Name, Query, Who};
use crate::seats::blocking;

/// For all results together, as JSON.
const MOST_RESULTS: usize = 32 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(run_code))
        .routes(routes!(list_sessions))
        .routes(routes!(end_session))
}

#[derive(Default, Serialize, ToSchema)]
struct Execution {
    stdout: String,
    stderr: String,
    /// What it has displayed, and then the value of its last expression.
    results: Vec<CodeResult>,
    /// What it has raised or thrown.
    error: Option<CodeError>,
    timed_out: bool,
    /// Whether a stream had more than 8 MiB, or the results more than 32 MiB.
    truncated: bool,
}

/// Dropping the stream interrupts the code.
pub async fn start(
    caller: Caller,
    sandbox: Use,
    wish: Code,
) -> Answer<impl Stream<Item = CodeEvent> + Unpin> {
    let (mut cell, sandbox) =
        blocking(move || Ok((caller.run_code(&sandbox, &wish)?, sandbox))).await?;
    Ok(produce((HangUp(cell.input()), sandbox), move |sender| {
        _ = cell.all(|it| sender.blocking_send(it).is_ok())
    }))
}

/// Adds as much as there is room for, and tells whether that was not all.
fn overflows(kept: &mut String, text: &str) -> bool {
    let part = &text[..text.floor_char_boundary(MOST_OUTPUT - kept.len())];
    kept.push_str(part);
    part.len() < text.len()
}

/// Run Python or JavaScript in a session, which keeps its variables. The image must have `python3` or `node`.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/code", tag = "code", request_body = Code, responses((status = 200, description = "What came of it, even if that is an error", body = Execution)))]
async fn run_code(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(wish): Input<Code>,
) -> Answer<Json<Execution>> {
    let (mut events, mut all, mut size) =
        (start(caller, sandbox, wish).await?, Execution::default(), 0);
    while let Some(event) = events.next().await {
        match event {
            CodeEvent::Stdout { text } => all.truncated |= overflows(&mut all.stdout, &text),
            CodeEvent::Stderr { text } => all.truncated |= overflows(&mut all.stderr, &text),
            CodeEvent::Result(result) => {
                size += serde_json::to_vec(&result).map_or(0, |it| it.len());
                all.truncated |= size > MOST_RESULTS;
                all.results.extend((size <= MOST_RESULTS).then_some(result));
            }
            CodeEvent::Error(error) => all.error = Some(error),
            CodeEvent::TimedOut => all.timed_out = true,
            CodeEvent::Started { .. } | CodeEvent::Done => {}
        }
    }
    Ok(Json(all))
}

/// List a sandbox's sessions.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/sessions", tag = "code", params(Paging), responses((status = 200, description = "A page of them", body = Page<CodeSession>)))]
async fn list_sessions(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<CodeSession>>> {
    paging.of(blocking(move || caller.sessions(&sandbox)).await?, |it| it.id.clone(), |it| it)
}

/// End a session, which frees its memory. It is named by its id.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/sessions/{name}", tag = "code", responses((status = 204, description = "It is gone")))]
async fn end_session(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Name(id): Name,
) -> Answer<StatusCode> {
    blocking(move || caller.end_session(&sandbox, &id).map(|()| StatusCode::NO_CONTENT)).await
}
