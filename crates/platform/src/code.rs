//! Sessions that run Python or JavaScript, and keep their variables from one piece of code to the next.
//!
//! Each is the image's own interpreter, running one of the programs in `interpreters`. A caller sends it
//! one line of JSON, and it answers with a line for each [`CodeEvent`].

use std::collections::BTreeMap;
use std::io::{BufRead, Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use firesteel_engine::{Command, SessionInput, Stdout, Stream, check_name};
use firesteel_proto::agent::Failure;
use firesteel_proto::agent::FailureKind::{Invalid, Missing};
use firesteel_proto::code::{Order, SOCKETS};
use firesteel_proto::copy::Errand;
use firesteel_proto::lock;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use crate::{Caller, Sandbox};

const LONGEST_EVENT: u64 = 32 << 20;
const LONGEST_NAME: usize = 64;
const LONGEST_COMPLAINT: usize = 2000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Language {
    #[default]
    Python,
    #[serde(alias = "js")]
    Javascript,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Code {
    pub code: String,
    #[serde(default)]
    pub language: Language,
    /// Each name has variables of its own. By default it is `default`.
    pub session: Option<String>,
    /// For this code alone.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// It is then interrupted. If it has not stopped 5 seconds later, its session is ended.
    #[schema(exclusive_minimum = 0)]
    pub timeout_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct CodeSession {
    /// Its language, a hyphen and its name.
    pub id: String,
    pub language: Language,
    pub workdir: String,
}

/// A value, in each form that it has. Images are in Base64.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CodeResult {
    /// Whether it is that of the last expression, and not one that was displayed.
    pub is_main_result: bool,
    pub text: String,
    pub html: Option<String>,
    pub markdown: Option<String>,
    pub latex: Option<String>,
    pub svg: Option<String>,
    pub png: Option<String>,
    pub jpeg: Option<String>,
    /// For a list, a dictionary or a plain object.
    pub json: Option<serde_json::Value>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CodeError {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum CodeEvent {
    /// With how many pieces of code the session has had.
    Started {
        count: u64,
    },
    Stdout {
        text: String,
    },
    Stderr {
        text: String,
    },
    Result(CodeResult),
    Error(CodeError),
    Done,
    TimedOut,
}

/// The events of one piece of code, each waited for. Dropping it interrupts the code.
pub struct Cell {
    output: Stdout,
    is_done: bool,
}

impl Language {
    pub fn name(self) -> &'static str {
        if self == Self::Python { "python" } else { "javascript" }
    }

    /// The id of its session of this name.
    pub fn session(self, name: &str) -> Result<String> {
        check_name("session name", name).map_err(|error| Invalid.saying(error))?;
        ensure!(
            name.len() <= LONGEST_NAME,
            Invalid.saying("a session's name has at most 64 letters")
        );
        Ok(format!("{}-{name}", self.name()))
    }

    /// The language and the name in a session's id.
    pub fn of(id: &str) -> Result<(Self, &str)> {
        let parts = |it: Self| Some((it, id.strip_prefix(it.name())?.strip_prefix('-')?));
        let found = [Self::Python, Self::Javascript].into_iter().find_map(parts);
        let found = found.filter(|(language, name)| language.session(name).is_ok());
        Ok(found.ok_or_else(|| Missing.saying(format_args!("there is no session {id:.80}")))?)
    }

    fn program(self) -> [&'static str; 3] {
        match self {
            Self::Python => ["python3", "-c", include_str!("../interpreters/session.py")],
            Self::Javascript => ["node", "-e", include_str!("../interpreters/session.cjs")],
        }
    }
}

fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Failure>().is_some_and(|it| it.kind == Missing)
}

/// A timeout, as the API takes one.
pub fn timeout(seconds: Option<f64>) -> Result<Option<Duration>> {
    let limit = |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_zero());
    let invalid = || Invalid.saying("a timeout is a number of seconds above 0");
    Ok(seconds.map(|it| limit(it).ok_or_else(invalid)).transpose()?)
}

impl Caller {
    pub fn sessions(&self, sandbox: &Sandbox) -> Result<Vec<CodeSession>> {
        let _alone = lock(&sandbox.starting_session);
        let all: Vec<(String, String)> =
            self.engine().ask(&sandbox.handle, Errand::Code(Order::List))?.0;
        let describe = |(id, workdir): (String, _)| {
            Some(CodeSession { language: Language::of(&id).ok()?.0, id, workdir })
        };
        Ok(all.into_iter().filter_map(describe).collect())
    }

    pub fn end_session(&self, sandbox: &Sandbox, id: &str) -> Result<()> {
        let _alone = Language::of(id).map(|_| lock(&sandbox.starting_session))?;
        self.engine().ask(&sandbox.handle, Errand::Code(Order::End(id.into()))).map(|it| it.0)
    }

    /// There must be none with this id. It returns when the session listens.
    pub fn start_session(
        &self,
        sandbox: &Sandbox,
        id: &str,
        workdir: Option<String>,
    ) -> Result<()> {
        let words = Language::of(id)?.0.program().map(String::from);
        let argv = words.into_iter().chain([[SOCKETS, id].concat()]).collect();
        let command = |usual: Command| {
            let workdir = workdir.or(usual.workdir);
            Ok(Command {
                argv,
                workdir,
                env: usual.env,
                user: usual.user,
                ulimits: usual.ulimits,
                ..Command::default()
            })
        };
        let (session, mut said, mut listens) =
            (self.engine().exec(&sandbox.handle, Default::default(), command)?, Vec::new(), false);
        // Once we have hung up, it runs on by itself.
        let ended = session.finish(|stream, bytes| {
            listens = stream == Stream::Stdout && bytes.ends_with(b"\0");
            said.extend(bytes.iter().take(LONGEST_COMPLAINT - said.len()));
            if listens { bail!("it listens") } else { Ok(()) }
        });
        if !listens {
            let code = ended?.code;
            bail!(
                "the interpreter has ended with code {code}: {}",
                String::from_utf8_lossy(&said).trim()
            );
        }
        Ok(())
    }

    /// Starts the session if it is missing. Code that it is already running goes first.
    pub fn run_code(&self, sandbox: &Sandbox, wish: &Code) -> Result<Cell> {
        let session = wish.language.session(wish.session.as_deref().unwrap_or("default"))?;
        let order =
            Order::Run { session: session.clone(), timeout: timeout(wish.timeout_seconds)? };
        let (engine, alone) = (self.engine(), lock(&sandbox.starting_session));
        let reach = || engine.ask(&sandbox.handle, Errand::Code(order.clone()));
        let ((), output, mut input) = match reach() {
            Err(error) if is_missing(&error) => {
                self.start_session(sandbox, &session, None).and_then(|()| reach())?
            }
            reached => reached?,
        };
        drop(alone);
        let line = format!("{}\n", json!({ "code": wish.code, "env": wish.env }));
        input.write_all(line.as_bytes()).context("the VM has stopped")?;
        Ok(Cell { output, is_done: false })
    }
}

impl Cell {
    /// By which another thread can interrupt it.
    pub fn input(&self) -> Option<SessionInput> {
        self.output.input()
    }

    fn lost(&mut self, name: &str, value: &str) -> Option<CodeEvent> {
        let error = CodeError { name: name.into(), value: value.into(), traceback: String::new() };
        (!std::mem::replace(&mut self.is_done, true)).then_some(CodeEvent::Error(error))
    }
}

impl Iterator for Cell {
    type Item = CodeEvent;

    fn next(&mut self) -> Option<CodeEvent> {
        loop {
            let mut line = Vec::new();
            match (&mut self.output).take(LONGEST_EVENT).read_until(b'\n', &mut line) {
                Ok(0) | Err(_) => {
                    return self
                        .lost("SessionEnded", "the session has ended, and its variables are gone");
                }
                Ok(count) if count as u64 == LONGEST_EVENT => {
                    self.input().iter().for_each(SessionInput::hang_up);
                    return self.lost("ResultTooLarge", "a result can have at most 32 MiB");
                }
                // A session that is killed may leave half of a line.
                Ok(_) => {
                    if let Ok(event) = serde_json::from_slice(&line) {
                        self.is_done |= matches!(event, CodeEvent::Done | CodeEvent::TimedOut);
                        return Some(event);
                    }
                }
            }
        }
    }
}
