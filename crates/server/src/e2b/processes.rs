//! Commands and terminals.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::post;
use data_encoding::BASE64;
use firesteel_engine::Stream;
use firesteel_platform::{Piece, Process, Reader, Use};
use firesteel_proto::agent::Input as Order;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Opening};
use super::{Routes, Target, header};
use crate::Shared;
use crate::api::exec::{Exec, Window};
use crate::api::files::from_workdir;
use crate::api::processes::{feed, resize, tell};
use crate::bodies::upload;
use crate::error::{Answer, Code};
use crate::extract::Input;
use crate::seats::blocking;

/// Above any that Linux gives, so that a `kill` in the guest hits no other process.
const FIRST_PID: u64 = 1 << 30;

pub fn routes() -> Routes {
    let calls = Routes::new()
        .route("/Start", post(start))
        .route("/Connect", post(join))
        .route("/List", post(list))
        .route("/Update", post(update))
        .route("/SendInput", post(send_input))
        .route("/StreamInput", post(stream_input))
        .route("/CloseStdin", post(close_stdin))
        .route("/SendSignal", post(send_signal));
    Routes::new().nest("/process.Process", calls)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Program,
    pty: Option<Terminal>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Program {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Deserialize)]
struct Selector {
    pid: u64,
}

/// The message of each call on a process that is running.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    process: Selector,
    pty: Option<Terminal>,
    input: Option<Data>,
    signal: Option<Signal>,
}

/// In Base64.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Data {
    Stdin(String),
    Pty(String),
}

#[derive(Clone, Copy, Deserialize)]
enum Signal {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Term,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Data },
    Keepalive {},
}

impl From<Terminal> for Window {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl Data {
    fn bytes(&self) -> Answer<Cursor<Vec<u8>>> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        BASE64
            .decode(text.as_bytes())
            .map(Cursor::new)
            .map_err(|_| Code::InvalidRequest.saying("the input is not Base64"))
    }
}

fn pid(process: &Process) -> u64 {
    FIRST_PID + process.id % FIRST_PID
}

fn running(sandbox: &Use) -> impl Iterator<Item = Arc<Process>> {
    sandbox.processes().into_iter().filter(|it| it.outcome().is_none())
}

impl Selector {
    fn find(&self, sandbox: &Use) -> Answer<Arc<Process>> {
        let missing = || Code::NotFound.saying(format_args!("there is no process {}", self.pid));
        running(sandbox).find(|it| pid(it) == self.pid).ok_or_else(missing)
    }
}

fn required<T>(field: Option<T>, name: &str) -> Answer<T> {
    field.ok_or_else(|| Code::InvalidRequest.saying(format_args!("the message has no {name}")))
}

fn follow(reader: Reader, sandbox: Use) -> Response {
    let first = json!({ "start": { "pid": pid(&reader.process) } });
    let rest = stream::unfold(Some((reader, sandbox)), async |state| {
        let (reader, sandbox) = state?;
        let last = match reader.next().await {
            Piece::Output(stream, bytes, _) => {
                let kind = match stream {
                    _ if reader.process.command.terminal => "pty",
                    Stream::Stdout => "stdout",
                    Stream::Stderr => "stderr",
                };
                return Some((
                    Ok(json!({ "data": { kind: BASE64.encode(&bytes) } })),
                    Some((reader, sandbox)),
                ));
            }
            Piece::Gap(_) => Err(Code::Internal.saying("some of the output is no longer kept")),
            Piece::End(Err(cause)) => Err(Code::BadGateway.saying(cause)),
            Piece::End(Ok(exit)) if exit.timed_out => {
                Err(Code::TooSlow.saying("the process has been killed at its timeout"))
            }
            Piece::End(Ok(exit)) => {
                let status = format!("exit status {}", exit.code);
                let error = (exit.code != 0).then_some(&status);
                Ok(
                    json!({ "end": { "exitCode": exit.code, "exited": true, "status": status, "error": error } }),
                )
            }
        };
        Some((last, None))
    });
    let events =
        stream::iter([Ok(first)]).chain(rest).map(|it| it.map(|event| json!({ "event": event })));
    connect::answer(events, json!({ "event": { "keepalive": {} } }))
}

/// The process outlives the call, but not the call's timeout.
async fn start(
    Target { caller, sandbox, user }: Target,
    headers: HeaderMap,
    Opening(wish): Opening<Start>,
) -> Answer<Response> {
    let timeout = header(&headers, "connect-timeout-ms").and_then(|it| it.parse::<f64>().ok());
    let exec = Exec {
        command: [vec![wish.process.cmd], wish.process.args].concat(),
        env: wish.process.envs,
        workdir: wish.process.cwd.map(|it| from_workdir(&sandbox, &it)).transpose()?,
        timeout_seconds: timeout.filter(|&it| it > 0.0).map(|it| it / 1000.0),
        interactive: wish.stdin != Some(false),
        terminal: wish.pty.map(Into::into),
        user,
        ..Exec::default()
    };
    let (reader, owned) = exec.start(caller, &sandbox).await?;
    owned.release();
    Ok(follow(reader, sandbox))
}

async fn join(Target { sandbox, .. }: Target, Opening(call): Opening<Call>) -> Answer<Response> {
    Ok(follow(call.process.find(&sandbox)?.read(u64::MAX), sandbox))
}

async fn list(Target { sandbox, .. }: Target) -> Json<Value> {
    let view = |it: Arc<Process>| {
        let (argv, command) = (&it.command.argv, &it.command);
        json!({ "pid": pid(&it), "config": { "cmd": argv[0], "args": argv[1..], "envs": command.env, "cwd": command.workdir } })
    };
    Json(json!({ "processes": Vec::from_iter(running(&sandbox).map(view)) }))
}

async fn update(Target { sandbox, .. }: Target, Input(call): Input<Call>) -> Answer<Json<Value>> {
    resize(&*call.process.find(&sandbox)?, required(call.pty, "pty")?.into())
        .await
        .map(|_| Json(json!({})))
}

async fn send_input(
    Target { sandbox, .. }: Target,
    Input(call): Input<Call>,
) -> Answer<Json<Value>> {
    feed(&*call.process.find(&sandbox)?, required(call.input, "input")?.bytes()?, false)
        .await
        .map(|()| Json(json!({})))
}

async fn close_stdin(
    Target { sandbox, .. }: Target,
    Input(call): Input<Call>,
) -> Answer<Json<Value>> {
    feed(&*call.process.find(&sandbox)?, std::io::empty(), true).await.map(|()| Json(json!({})))
}

async fn send_signal(
    Target { sandbox, .. }: Target,
    Input(call): Input<Call>,
) -> Answer<Json<Value>> {
    let order = match required(call.signal, "signal")? {
        Signal::Term => Order::Signal(rustix::process::Signal::TERM.as_raw()),
        Signal::Kill => Order::Kill,
    };
    tell(&*call.process.find(&sandbox)?, order).await.map(|_| Json(json!({})))
}

async fn stream_input(
    State(app): Shared,
    Target { sandbox, .. }: Target,
    body: Body,
) -> Answer<Response> {
    let (mut body, mut chosen) = (upload(body, app.config.max_upload)?, None);
    loop {
        let event;
        (event, body) = blocking(move || Ok((connect::receive(&mut body)?, body))).await?;
        match event {
            Some(InputEvent::Start { process }) => chosen = Some(process.find(&sandbox)?),
            Some(InputEvent::Data { input }) => {
                feed(required(chosen.as_ref(), "start before it")?, input.bytes()?, false).await?
            }
            Some(InputEvent::Keepalive {}) => {}
            None => return Ok(connect::answer(stream::iter([Ok(json!({}))]), Value::Null)),
        }
    }
}
