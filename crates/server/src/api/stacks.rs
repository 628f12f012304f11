//! Compose stacks. Each of their VMs is a sandbox too.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use axum::Json;
use axum::http::StatusCode;
use firesteel_build::{Context, Options, Recipe};
use firesteel_compose::{Project, Sources};
use firesteel_engine::{Engine, Health};
use firesteel_image::Image;
use firesteel_platform::Caller;
use firesteel_proto::lock;
use firesteel_stack::{Freshness, Front, Member, Preparer, Stack, Up, members};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::paging::{Page, Paging};
use crate::error::{Answer, Code};
use crate::extract::{Input, Name, Query, Who};
use crate::seats::blocking;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_stacks))
        .routes(routes!(put_stack, get_stack, remove_stack))
        .routes(routes!(fork_stack))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Stack)]
struct View {
    name: String,
    members: Vec<StackMember>,
    /// What in the request has had no effect.
    warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct StackMember {
    service: String,
    number: usize,
    /// Its id.
    sandbox: String,
    status: &'static str,
    health: Option<&'static str>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewStack {
    /// The text of a Compose file. It can name no other file, and build nothing.
    compose: String,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    profiles: Vec<String>,
    /// Answer only once each service is healthy.
    #[serde(default)]
    wait: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct StackFork {
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Removal {
    /// Remove its volumes too.
    volumes: Option<bool>,
}

struct Remote {
    caller: Caller,
    warnings: Mutex<Vec<String>>,
    has_gone: Arc<AtomicBool>,
}

/// Says, when it is dropped, that the caller is no longer waiting.
struct Waiting(Arc<AtomicBool>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Front for Remote {
    fn tell(&self, _: &str, _: &str) {}

    fn warn(&self, text: &str) {
        lock(&self.warnings).push(text.into());
    }

    fn runs(&self, _: &str, _: &str) {}

    fn is_interrupted(&self) -> bool {
        self.has_gone.load(SeqCst)
    }

    fn pull(&self, name: &str) -> Result<Image> {
        self.caller.store()?.pull(name, &|_, _| {})
    }

    fn build(&self, _: Context, _: &Recipe, _: &Options) -> Result<Image> {
        bail!("`POST /v1/builds` builds a stack's images")
    }
}

/// Nothing of a project that passes this opens a file of the server.
fn check(project: &Project) -> Result<()> {
    let model = &project.model;
    for (name, service) in &model.services {
        ensure!(
            service.build.is_none(),
            Code::Forbidden.saying(format_args!(
                "{name} has a build; use `POST /v1/builds`, and name the image"
            ))
        );
        ensure!(
            service.volumes.iter().all(|it| it.kind != "bind"),
            Code::Forbidden.saying(format_args!("{name} mounts a path of the host; use a volume"))
        );
    }
    for (name, content) in model.secrets.iter().chain(&model.configs) {
        ensure!(
            content.file.is_none(),
            Code::Forbidden
                .saying(format_args!("{name} names a file; give its content, or a variable"))
        );
    }
    Ok(())
}

fn stacks(engine: &Engine) -> Result<Vec<View>> {
    let member = |Member { vm, role }: &Member| StackMember {
        service: role.service.clone(),
        number: role.number,
        sandbox: vm.id.to_string(),
        status: vm.status.name(),
        health: vm.health.as_ref().map(Health::name),
    };
    let view = |all: &[Member]| View {
        name: all[0].role.project.clone(),
        members: all.iter().map(member).collect(),
        warnings: Vec::new(),
    };
    Ok(members(engine.list()?)
        .chunk_by(|a, b| a.role.project == b.role.project)
        .map(view)
        .collect())
}

fn find(engine: &Engine, name: &str) -> Result<View> {
    Ok(stacks(engine)?
        .into_iter()
        .find(|it| it.name == name)
        .ok_or_else(|| Code::NotFound.saying(format_args!("there is no stack {name}")))?)
}

/// Gives the result of `work`, and its warnings.
async fn with_stack<T: Send + 'static>(
    caller: Caller,
    name: String,
    work: impl FnOnce(&Stack<'_>, &Caller) -> Result<T> + Send + 'static,
) -> Answer<(T, Vec<String>)> {
    let waiting = Waiting(Arc::default());
    let front = Remote { caller, warnings: Mutex::default(), has_gone: waiting.0.clone() };
    blocking(move || {
        let result =
            work(&Stack { name, engine: &front.caller.engine(), front: &front }, &front.caller)?;
        Ok((result, std::mem::take(&mut *lock(&front.warnings))))
    })
    .await
}

/// Bring a stack up. Only what has changed is made anew.
#[utoipa::path(put, path = "/v1/stacks/{name}", tag = "stacks", request_body = NewStack, responses((status = 200, description = "The stack", body = View)))]
async fn put_stack(
    Who(caller): Who,
    Name(name): Name,
    Input(new): Input<NewStack>,
) -> Answer<Json<View>> {
    let up = move |stack: &Stack<'_>, caller: &Caller| {
        let (project, store) = (
            Sources::of_text(&stack.name, &new.compose, new.env, new.profiles)?.load(&[])?,
            caller.store()?,
        );
        check(&project)?;
        ensure!(!project.enabled.is_empty(), "it has no service to start");
        let preparer = Preparer {
            project: &project,
            store: &store,
            outlook: caller.network(),
            freshness: Freshness::default(),
            front: stack.front,
        };
        stack.up(
            &mut preparer.prepare(&[], false)?,
            &Up { remove_orphans: true, wait: new.wait, ..Up::default() },
        )?;
        find(stack.engine, &stack.name)
    };
    with_stack(caller, name, up).await.map(|(view, warnings)| Json(View { warnings, ..view }))
}

/// List stacks.
#[utoipa::path(get, path = "/v1/stacks", tag = "stacks", params(Paging), responses((status = 200, description = "A page of them", body = Page<View>)))]
async fn list_stacks(Who(caller): Who, Query(paging): Query<Paging>) -> Answer<Json<Page<View>>> {
    paging.of(blocking(move || stacks(&caller.engine())).await?, |it| it.name.clone(), |it| it)
}

/// Inspect a stack.
#[utoipa::path(get, path = "/v1/stacks/{name}", tag = "stacks", responses((status = 200, description = "The stack", body = View)))]
async fn get_stack(Who(caller): Who, Name(name): Name) -> Answer<Json<View>> {
    blocking(move || find(&caller.engine(), &name).map(Json)).await
}

/// Stop a stack, and remove its sandboxes and networks.
#[utoipa::path(delete, path = "/v1/stacks/{name}", tag = "stacks", params(Removal), responses((status = 204, description = "It is gone")))]
async fn remove_stack(
    Who(caller): Who,
    Name(name): Name,
    Query(query): Query<Removal>,
) -> Answer<StatusCode> {
    let down = move |stack: &Stack<'_>, _: &Caller| {
        find(stack.engine, &stack.name)
            .and_then(|_| stack.down(None, query.volumes == Some(true), None))
    };
    with_stack(caller, name, down).await.map(|_| StatusCode::NO_CONTENT)
}

/// Start a running copy of a whole stack, as of one instant.
#[utoipa::path(post, path = "/v1/stacks/{name}/fork", tag = "stacks", request_body = StackFork, responses((status = 201, description = "The copy", body = View)))]
async fn fork_stack(
    Who(caller): Who,
    Name(name): Name,
    Input(copy): Input<StackFork>,
) -> Answer<(StatusCode, Json<View>)> {
    let fork = move |stack: &Stack<'_>, _: &Caller| {
        find(stack.engine, &stack.name)
            .and_then(|_| stack.fork(std::slice::from_ref(&copy.name), None))?;
        find(stack.engine, &copy.name)
    };
    with_stack(caller, name, fork).await.map(|(view, _)| (StatusCode::CREATED, Json(view)))
}
