//! Commands that last as long as their request.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::response::Response;
use data_encoding::BASE64;
use firesteel_engine::{Command, Stream};
use firesteel_platform::{Caller, Piece, Reader, Sandbox, Use};
use firesteel_proto::agent::{self, Input as Order, WindowSize};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Routes, processes};
use crate::error::{Answer, Code};
use crate::extract::{Awake, Input, Who};
use crate::seats::blocking;

/// For each stream.
pub const MOST_OUTPUT: usize = 8 << 20;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(exec)).routes(routes!(exec_stream))
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// The program and its arguments. No shell is added.
    #[schema(min_items = 1)]
    pub command: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    /// It is then killed, with all that it has started.
    #[schema(exclusive_minimum = 0)]
    pub timeout_seconds: Option<f64>,
    /// Written to it at its start.
    pub stdin: Option<String>,
    /// Whether its stdin stays open for more. That of a terminal always does.
    #[serde(default)]
    pub interactive: bool,
    pub terminal: Option<Window>,
    /// That of `stdin`, and of buffered output. Streamed output is always Base64.
    #[serde(default)]
    #[schema(inline)]
    pub encoding: Encoding,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    #[schema(maximum = 65535)]
    pub rows: u16,
    #[schema(maximum = 65535)]
    pub columns: u16,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    /// Bytes that are not UTF-8 become U+FFFD.
    #[default]
    Text,
    Base64,
}

#[derive(Serialize, ToSchema)]
pub struct Exit {
    /// Its status, or 128 plus the number of the signal that has ended it.
    pub code: u8,
    timed_out: bool,
    out_of_memory: bool,
    seconds: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct ExecResult {
    exit: Exit,
    stdout: String,
    stderr: String,
    /// Whether either had more than its first 8 MiB.
    truncated: bool,
}

/// A process that is killed, and forgotten, unless it is let go of.
pub struct Owned(Arc<Sandbox>, Option<Arc<firesteel_platform::Process>>);

impl Owned {
    pub fn release(mut self) {
        self.1 = None;
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.1.iter().for_each(|process| self.0.remove_process(process));
    }
}

impl From<Window> for WindowSize {
    fn from(Window { rows, columns }: Window) -> Self {
        Self { rows, columns }
    }
}

impl From<agent::Exit> for Exit {
    fn from(agent::Exit { code, timed_out, out_of_memory, usage }: agent::Exit) -> Self {
        Self { code, timed_out, out_of_memory, seconds: usage.map(|it| it.duration.as_secs_f64()) }
    }
}

impl Exec {
    pub async fn start(self, caller: Caller, sandbox: &Use) -> Answer<(Reader, Owned)> {
        let invalid = |what: &str| Code::InvalidRequest.saying(what);
        let timeout = firesteel_platform::timeout(self.timeout_seconds)?;
        let first = match (self.stdin, self.encoding) {
            (Some(text), Encoding::Base64) => {
                Some(BASE64.decode(text.as_bytes()).map_err(|_| invalid("stdin is not Base64"))?)
            }
            (text, _) => text.map(String::into_bytes),
        };
        if self.command.is_empty() {
            return Err(invalid("the command is empty"));
        }
        let (stays_open, sandbox) =
            (self.interactive || self.terminal.is_some(), sandbox.sandbox.clone());
        let own = Command {
            argv: self.command,
            env: self.env,
            workdir: self.workdir,
            user: self.user,
            terminal: self.terminal.is_some(),
            stdin: stays_open,
            timeout,
            ..Command::default()
        };
        blocking(move || {
            let command = |mut usual: Command| {
                let own = own.clone();
                usual.env.extend(own.env);
                Ok(Command {
                    env: usual.env,
                    ulimits: usual.ulimits,
                    stdin: stays_open || first.is_some(),
                    workdir: own.workdir.or(usual.workdir),
                    user: own.user.or(usual.user),
                    ..own
                })
            };
            let window = self.terminal.map(Into::into).unwrap_or_default();
            let reader = sandbox.add_process(&own, || {
                caller.engine().exec(&sandbox.handle, window, command)?.started()
            })?;
            let (process, owned) =
                (reader.process.clone(), Owned(sandbox, Some(reader.process.clone())));
            if let Some((bytes, input)) = first.zip(process.input()) {
                let turn = process.turn.clone().try_acquire_owned();
                // If it ends without reading them, that is its own affair.
                std::thread::Builder::new().spawn(move || {
                    let _ = input.write_stdin(&bytes).and_then(|()| {
                        if stays_open { Ok(()) } else { input.send(Order::CloseStdin) }
                    });
                    drop(turn);
                })?;
            }
            Ok((reader, owned))
        })
        .await
    }

    /// Gives its exit, the start of its two streams, and whether they had more.
    pub async fn run(self, caller: Caller, sandbox: &Use) -> Answer<(Exit, [Vec<u8>; 2], bool)> {
        let ((reader, _owned), mut outputs, mut truncated) =
            (self.start(caller, sandbox).await?, [Vec::new(), Vec::new()], false);
        loop {
            match reader.next().await {
                Piece::Output(stream, bytes, _) => {
                    let output = &mut outputs[usize::from(stream == Stream::Stderr)];
                    let count = bytes.len().min(MOST_OUTPUT - output.len());
                    output.extend(&bytes[..count]);
                    truncated |= count < bytes.len();
                }
                Piece::Gap(_) => truncated = true,
                Piece::End(outcome) => {
                    return Ok((
                        outcome.map_err(|cause| Code::WrongState.saying(cause))?.into(),
                        outputs,
                        truncated,
                    ));
                }
            }
        }
    }
}

/// Run a command, and answer when it has ended. It is killed if the caller goes away.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", tag = "processes", request_body = Exec, responses((status = 200, description = "Its exit and its output, whatever its code", body = ExecResult)))]
async fn exec(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(wish): Input<Exec>,
) -> Answer<Json<ExecResult>> {
    let encoding = wish.encoding;
    let (exit, outputs, truncated) = wish.run(caller, &sandbox).await?;
    let [stdout, stderr] = outputs.map(|bytes| match encoding {
        Encoding::Text => String::from_utf8_lossy(&bytes).into(),
        Encoding::Base64 => BASE64.encode(&bytes),
    });
    Ok(Json(ExecResult { exit, stdout, stderr, truncated }))
}

/// Run a command, and stream its output. It is killed if the caller goes away.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec/stream", tag = "processes", request_body = Exec, responses((status = 200, description = "Events, each a `ProcessEvent`", content_type = "text/event-stream")))]
async fn exec_stream(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(wish): Input<Exec>,
) -> Answer<Response> {
    let (reader, owned) = wish.start(caller, &sandbox).await?;
    Ok(processes::stream(reader, (sandbox, owned)))
}
