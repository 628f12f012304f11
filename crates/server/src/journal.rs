//! The server's log, on stderr, and the audit log. Each line is JSON, and has no query, body or token.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use axum::response::Response;
use firesteel_platform::Caller;
use firesteel_proto::lock;
use serde::Serialize;
use serde_json::json;

use crate::App;
use crate::auth::Pass;
use crate::error::{ApiError, Code};
use crate::listen::Peer;

/// It is then renamed to `audit.log.1`, in place of the last of that name.
const LONGEST: u64 = 64 << 20;

pub struct Journal {
    path: PathBuf,
    /// With its length.
    audit: Mutex<(File, u64)>,
}

/// What a request has made, for its line.
#[derive(Clone)]
pub struct Made(pub String);

/// One request. It is written when it is dropped.
#[derive(Serialize)]
pub struct Entry {
    #[serde(skip)]
    app: &'static App,
    #[serde(skip)]
    began: Instant,
    #[serde(skip)]
    is_audited: bool,
    time: String,
    peer: String,
    tenant: Option<String>,
    token: Option<String>,
    method: String,
    path: String,
    /// It has none if the caller has gone away first.
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Code>,
    #[serde(skip_serializing_if = "Option::is_none")]
    made: Option<String>,
    microseconds: u128,
}

fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

pub fn say(level: &str, message: &str) {
    let _ = io::stderr().write_all(
        format!("{}\n", json!({ "time": now(), "level": level, "message": message })).as_bytes(),
    );
}

pub fn complain(error: &anyhow::Error) {
    say("error", &format!("{error:#}"));
}

fn append_to(path: &Path) -> io::Result<(File, u64)> {
    let file = File::options().create(true).append(true).mode(0o600).open(path)?;
    file.metadata().map(|found| (file, found.len()))
}

impl Journal {
    pub fn open(path: PathBuf) -> Result<Self> {
        Ok(Self {
            audit: append_to(&path)
                .with_context(|| format!("cannot open {}", path.display()))?
                .into(),
            path,
        })
    }

    fn audit(&self, line: &[u8]) -> io::Result<()> {
        let mut audit = lock(&self.audit);
        if audit.1 > LONGEST {
            // Someone may have moved it away already.
            let _ = std::fs::rename(&self.path, self.path.with_added_extension("1"));
            *audit = append_to(&self.path)?;
        }
        audit.1 += line.len() as u64;
        audit.0.write_all(line)
    }
}

impl Entry {
    pub fn new(
        app: &'static App,
        peer: Peer,
        who: Option<&(Caller, Pass)>,
        method: &str,
        path: &str,
        is_audited: bool,
    ) -> Self {
        let (tenant, token) =
            (who.map(|it| it.0.tenant.name.clone()), who.and_then(|it| it.1.token.clone()));
        let (time, peer, method, path) =
            (now(), peer.to_string(), format!("{method:.40}"), format!("{path:.300}"));
        Self {
            app,
            began: Instant::now(),
            is_audited,
            time,
            peer,
            tenant,
            token,
            method,
            path,
            status: None,
            error: None,
            made: None,
            microseconds: 0,
        }
    }

    pub fn ended(&mut self, response: &Response) {
        (self.status, self.error) = (
            Some(response.status().as_u16()),
            response.extensions().get().map(|it: &ApiError| it.code),
        );
        self.made = response.extensions().get().map(|Made(id)| id.clone());
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.microseconds = self.began.elapsed().as_micros();
        let Ok(mut line) = serde_json::to_vec(self) else { return };
        line.push(b'\n');
        let _ = io::stderr().write_all(&line);
        // Callers with no token could otherwise push all else out of the audit log.
        let is_wanted =
            self.tenant.is_some() && (self.is_audited || self.error == Some(Code::Forbidden));
        if is_wanted && let Err(error) = self.app.journal.audit(&line) {
            say("error", &format!("cannot write the audit log: {error}"));
        }
    }
}
