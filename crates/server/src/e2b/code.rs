//! The code interpreter. Its contexts are our sessions.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::SystemTime;

use anyhow::Result;
use axum::Json;
use axum::body::Body;
use axum::routing::{delete, post};
use firesteel_engine::random_hex;
use firesteel_platform::{Code, CodeEvent, CodeSession, Language};
use futures_util::{StreamExt, future};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Routes, Target};
use crate::api::code::start;
use crate::api::files::from_workdir;
use crate::error::{self, Answer};
use crate::extract::{Input, Name};
use crate::seats::blocking;

pub fn routes() -> Routes {
    Routes::new()
        .route("/execute", post(execute))
        .route("/contexts", post(create).get(list))
        .route("/contexts/{name}", delete(remove))
        .route("/contexts/{name}/restart", post(restart))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<Language>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<Language>,
    cwd: Option<String>,
}

fn view(session: CodeSession) -> Value {
    json!({ "id": session.id, "language": session.language, "cwd": session.workdir })
}

impl Target {
    fn session(&self, id: &str) -> Result<CodeSession> {
        let found = self.caller.sessions(&self.sandbox)?.into_iter().find(|it| it.id == id);
        Ok(found.ok_or_else(|| {
            error::Code::NotFound.saying(format_args!("there is no context {id:.80}"))
        })?)
    }
}

fn line(event: CodeEvent) -> Option<String> {
    let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let (kind, mut fields) = match event {
        CodeEvent::Started { count } => {
            ("number_of_executions", json!({ "execution_count": count }))
        }
        CodeEvent::Stdout { text } => ("stdout", json!({ "text": text, "timestamp": timestamp })),
        CodeEvent::Stderr { text } => ("stderr", json!({ "text": text, "timestamp": timestamp })),
        CodeEvent::Result(result) => ("result", json!(result)),
        CodeEvent::Error(error) => ("error", json!(error)),
        CodeEvent::Done | CodeEvent::TimedOut => return None,
    };
    fields.as_object_mut()?.retain(|_, value| !value.is_null());
    fields["type"] = kind.into();
    Some(format!("{fields}\n"))
}

async fn execute(mut target: Target, Input(wish): Input<Execute>) -> Answer<Body> {
    let mut code = Code {
        code: wish.code,
        language: wish.language.unwrap_or_default(),
        env: wish.env_vars.unwrap_or_default(),
        ..Code::default()
    };
    if let Some(id) = wish.context_id {
        (code.language, code.session) =
            Language::of(&id).map(|(language, name)| (language, Some(name.into())))?;
        target = blocking(move || target.session(&id).map(|_| target)).await?;
    }
    let lines =
        start(target.caller, target.sandbox, code).await?.filter_map(|it| future::ready(line(it)));
    Ok(Body::from_stream(lines.map(Ok::<_, Infallible>)))
}

async fn create(target: Target, Input(new): Input<NewContext>) -> Answer<Json<Value>> {
    let (language, workdir) = (
        new.language.unwrap_or_default(),
        from_workdir(&target.sandbox, &new.cwd.unwrap_or_default())?,
    );
    blocking(move || {
        let id = language.session(&random_hex(16))?;
        target.caller.start_session(&target.sandbox, &id, Some(workdir.clone()))?;
        Ok(Json(view(CodeSession { id, language, workdir })))
    })
    .await
}

async fn list(Target { caller, sandbox, .. }: Target) -> Answer<Json<Value>> {
    blocking(move || Ok(Json(caller.sessions(&sandbox)?.into_iter().map(view).collect()))).await
}

async fn remove(Target { caller, sandbox, .. }: Target, Name(id): Name) -> Answer<()> {
    blocking(move || caller.end_session(&sandbox, &id)).await
}

async fn restart(target: Target, Name(id): Name) -> Answer<()> {
    blocking(move || {
        let workdir = target.session(&id)?.workdir;
        target.caller.end_session(&target.sandbox, &id)?;
        target.caller.start_session(&target.sandbox, &id, Some(workdir))
    })
    .await
}
