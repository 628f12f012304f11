//! Making, listing, pausing and removing sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Extension, Json};
use firesteel_engine::{Original, Status};
use firesteel_platform::{
    Caller, Change, Definition, Lifetime, Network, NewSandbox, Replay, Sandbox, SandboxVolume,
    Scope,
};
use firesteel_proto::copy::{Errand, Load};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ACCESS, Routes, TRAFFIC, sandbox_token};
use crate::api::paging::{Page, Paging};
use crate::api::{sandboxes, time};
use crate::auth::Pass;
use crate::error::{Answer, Code};
use crate::extract::{Found, Input, Query, Used, Who};
use crate::journal::Made;
use crate::seats::blocking;
use crate::{App, Shared, progress};

const LABEL: &str = "e2b";
/// The clients choose their calls by it. Later ones have metadata on files.
const AGENT_VERSION: &str = "0.5.7";
/// Without one, the clients would make addresses on E2B's own.
const DOMAIN: &str = "firesteel.invalid";
const USUAL_TIMEOUT: u32 = 300;

pub fn routes() -> Routes {
    Routes::new()
        .route("/sandboxes", post(create))
        .route("/v2/sandboxes", post(create).get(list))
        .route("/sandboxes/{id}", get(inspect).delete(sandboxes::remove_sandbox))
        .route("/sandboxes/{id}/connect", post(connect))
        .route("/v2/sandboxes/{id}/connect", post(connect))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .route("/sandboxes/{id}/network", put(set_network))
        .route("/sandboxes/{id}/metrics", get(measure))
}

/// What E2B knows of a sandbox and we do not. It is kept in one label.
#[derive(Default, Serialize, Deserialize)]
pub struct Settings {
    template: String,
    metadata: BTreeMap<String, String>,
    auto_pause: bool,
    pub auto_resume: bool,
}

impl Settings {
    /// One that was made in another way has none.
    pub fn of(sandbox: &Sandbox) -> Option<Self> {
        sandbox.record(|it| serde_json::from_str(it.spec.labels.get(LABEL)?).ok())
    }

    fn or_usual(sandbox: &Sandbox) -> Self {
        Self::of(sandbox).unwrap_or_else(|| Self {
            template: sandbox.record(|it| it.spec.image.name.clone()),
            ..Self::default()
        })
    }

    pub fn lifetime(&self, timeout: Option<u32>) -> Lifetime {
        let seconds = timeout.unwrap_or(USUAL_TIMEOUT).max(1);
        let (sleep_in_seconds, remove_in_seconds) =
            if self.auto_pause { (seconds, 0) } else { (0, seconds) };
        Lifetime { sleep_in_seconds, remove_in_seconds, ..Lifetime::default() }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct New {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Switch>,
    /// Every sandbox is.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Egress>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    volume_mounts: Option<Vec<SandboxVolume>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Switch {
    enabled: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Egress {
    allow_out: Vec<String>,
    deny_out: Vec<String>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Connecting {
    timeout: Option<u32>,
    memory: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Pausing {
    memory: Option<bool>,
    /// No other can be put to sleep.
    #[serde(rename = "requireHealthyGuest")]
    _healthy: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    order: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Span {
    start: Option<u64>,
    end: Option<u64>,
}

impl Egress {
    /// There an allowance wins over a denial, and here a denial does.
    fn network(self) -> Answer<Network> {
        let denies_all = self.allow_internet_access == Some(false)
            || self.deny_out.iter().any(|it| it == "0.0.0.0/0");
        match (denies_all, self.allow_out.is_empty() || self.deny_out.is_empty()) {
            (true, _) => Ok(Network {
                offline: self.allow_out.is_empty(),
                allow_only: self.allow_out,
                ..Network::default()
            }),
            (false, true) => Ok(Network { deny: self.deny_out, ..Network::default() }),
            (false, false) => Err(Code::InvalidRequest
                .saying("allowOut can make exceptions only to a denial of all traffic")),
        }
    }
}

pub fn with_memory(choice: Option<bool>) -> Answer<()> {
    match choice {
        Some(false) => {
            Err(Code::InvalidRequest.saying("a sandbox is saved and resumed only with its memory"))
        }
        _ => Ok(()),
    }
}

fn state(sandbox: &Sandbox) -> Option<&'static str> {
    sandbox.record(|it| {
        it.has_processes().then(|| if it.status == Status::Running { "running" } else { "paused" })
    })
}

fn seconds_left(lifetime: Lifetime) -> u32 {
    lifetime.remove_in_seconds.max(lifetime.sleep_in_seconds)
}

fn view(sandbox: &Sandbox) -> Value {
    let (settings, state, lifetime) =
        (Settings::or_usual(sandbox), state(sandbox), sandbox.lifetime());
    sandbox.record(|vm| {
        let end = match seconds_left(lifetime) {
            0 if state != Some("running") => vm.since,
            0 => SystemTime::UNIX_EPOCH + Duration::from_secs(u32::MAX.into()),
            left => SystemTime::now() + Duration::from_secs(left.into()),
        };
        json!({
            "sandboxID": sandbox.id,
            "templateID": settings.template,
            "alias": settings.template,
            "clientID": "firesteel",
            "envdVersion": AGENT_VERSION,
            "domain": DOMAIN,
            "state": state,
            "startedAt": time(vm.created),
            "endAt": time(end),
            "expiresAt": null,
            "pausedRetentionSeconds": null,
            "cpuCount": vm.spec.vcpus,
            "memoryMB": vm.spec.memory.0 >> 20,
            "diskSizeMB": vm.spec.disk.0 >> 20,
            "metadata": settings.metadata,
            "lifecycle": { "autoResume": settings.auto_resume, "onTimeout": if settings.auto_pause { "pause" } else { "kill" } },
        })
    })
}

pub fn with_access(app: &App, pass: &Pass, sandbox: &Sandbox) -> Value {
    let mut view = view(sandbox);
    for (field, kind) in [("envdAccessToken", ACCESS), ("trafficAccessToken", TRAFFIC)] {
        view[field] =
            sandbox_token(app, kind, pass.key.as_deref().unwrap_or_default(), &sandbox.id).into();
    }
    view
}

pub fn page(Json(Page { items, next }): Json<Page<Value>>) -> Response {
    (next.map(|it| [("x-next-token", it)]), Json(items)).into_response()
}

/// A template, a snapshot, a ready-made definition or an image, in that order.
fn source(caller: &Caller, name: &str) -> Result<NewSandbox> {
    let (space, named, mut wish) = (caller.space(), Some(name.to_owned()), NewSandbox::default());
    if space.template(name).is_ok() {
        wish.template = named;
    } else if space.engine.spec_of(Original::Snapshot(name.into())).is_ok() {
        wish.snapshot = named;
    } else if Definition::is_ready_made(name) {
        caller.grant.require(Scope::Manage)?;
        // The build goes on if the caller gives up, so that a later call finds it done.
        let ((progress, _cancel), options) = (progress::watch(), caller.build_options()?);
        progress.explain(space.create_template(
            &caller.store()?,
            name,
            Definition::default(),
            &options,
            &progress,
        ))?;
        wish.template = named;
    } else {
        wish.image = named;
    }
    Ok(wish)
}

async fn create(
    State(app): Shared,
    Who(caller): Who,
    Extension(pass): Extension<Pass>,
    replay: Option<Extension<Replay>>,
    Input(new): Input<New>,
) -> Answer<impl IntoResponse> {
    with_memory(new.auto_pause_memory)?;
    let (own, name) = (caller.clone(), new.template.clone());
    let settings = Settings {
        template: new.template,
        metadata: new.metadata.unwrap_or_default(),
        auto_pause: new.auto_pause == Some(true),
        auto_resume: new.auto_resume.is_some_and(|it| it.enabled),
    };
    let egress = new.network.unwrap_or_default();
    let network = Egress {
        allow_internet_access: new.allow_internet_access.or(egress.allow_internet_access),
        ..egress
    }
    .network()?;
    let source = blocking(move || source(&own, &name)).await?;
    let wish = NewSandbox {
        cpus: new.cpu_count,
        memory_mib: new.memory,
        labels: [(LABEL.into(), json!(settings).to_string())].into(),
        env: new.env_vars.unwrap_or_default(),
        network: Some(network),
        volumes: new.volume_mounts.unwrap_or_default(),
        lifetime: settings.lifetime(new.timeout),
        ..source
    };
    let sandbox = sandboxes::create(app, caller, replay.map(|it| it.0), wish).await?;
    Ok((
        StatusCode::CREATED,
        Extension(Made(sandbox.id.clone())),
        Json(with_access(app, &pass, &sandbox)),
    ))
}

async fn list(Who(caller): Who, Query(filter): Query<Filter>) -> Answer<Response> {
    // The clients escape each part once more.
    let pairs: Vec<(String, String)> =
        serde_urlencoded::from_str(filter.metadata.as_deref().unwrap_or_default())
            .map_err(|error| Code::InvalidRequest.saying(error))?;
    let plain = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut all =
        blocking(move || caller.tenant.refresh().map(|()| caller.tenant.sandboxes())).await?;
    all.retain(|it| {
        let settings = Settings::or_usual(it);
        state(it)
            .is_some_and(|own| filter.state.iter().all(|any| any.split(',').any(|one| one == own)))
            && filter.template.iter().all(|name| *name == settings.template)
            && pairs
                .iter()
                .all(|(key, value)| settings.metadata.get(&plain(key)) == Some(&plain(value)))
    });
    let key = |it: &Arc<Sandbox>| {
        let age = it
            .record(|vm| vm.created.duration_since(SystemTime::UNIX_EPOCH))
            .unwrap_or_default()
            .as_millis() as u64;
        format!("{:020}-{}", if filter.order.as_deref() == Some("asc") { age } else { !age }, it.id)
    };
    Paging { after: filter.next_token.clone(), limit: filter.limit }
        .of(all, key, |it| view(&it))
        .map(page)
}

fn look_at(caller: &Caller, sandbox: &Sandbox) -> Result<()> {
    caller.tenant.look_at(sandbox)?;
    Ok(state(sandbox).map(drop).ok_or_else(|| Code::NotFound.saying("the sandbox has stopped"))?)
}

async fn inspect(Who(caller): Who, Found(sandbox): Found) -> Answer<Json<Value>> {
    blocking(move || look_at(&caller, &sandbox).map(|()| Json(view(&sandbox)))).await
}

/// Lets it run for at least so long. One that was made in another way keeps its lifetime.
pub fn resume(caller: &Caller, sandbox: &Sandbox, timeout: Option<u32>) -> Result<()> {
    look_at(caller, sandbox)?;
    if sandbox.record(|it| it.status == Status::Paused) {
        caller.engine().resume(&sandbox.handle).and_then(|()| look_at(caller, sandbox))?;
    }
    caller.wake(sandbox)?;
    let later = Settings::of(sandbox)
        .map(|it| it.lifetime(timeout))
        .filter(|&it| seconds_left(it) > seconds_left(sandbox.lifetime()));
    later.map_or(Ok(()), |lifetime| caller.tenant.set_lifetime(sandbox, lifetime))
}

async fn connect(
    State(app): Shared,
    Who(caller): Who,
    Extension(pass): Extension<Pass>,
    Used(sandbox): Used,
    Input(wish): Input<Connecting>,
) -> Answer<Json<Value>> {
    with_memory(wish.memory)?;
    blocking(move || {
        resume(&caller, &sandbox, wish.timeout).map(|()| Json(with_access(app, &pass, &sandbox)))
    })
    .await
}

async fn set_timeout(
    Who(caller): Who,
    Used(sandbox): Used,
    Input(wish): Input<Timeout>,
) -> Answer<StatusCode> {
    if state(&sandbox) != Some("running") {
        return Err(Code::NotFound.saying("the sandbox is not running"));
    }
    let lifetime = Settings::or_usual(&sandbox).lifetime(Some(wish.timeout));
    blocking(move || {
        caller.tenant.set_lifetime(&sandbox, lifetime).map(|()| StatusCode::NO_CONTENT)
    })
    .await
}

async fn pause(
    Who(caller): Who,
    Used(sandbox): Used,
    Input(wish): Input<Pausing>,
) -> Answer<StatusCode> {
    with_memory(wish.memory)?;
    blocking(move || {
        look_at(&caller, &sandbox)?;
        anyhow::ensure!(
            sandbox.record(|it| it.is_live()),
            Code::WrongState.saying("the sandbox is paused already")
        );
        // It is kept until it is resumed, or killed.
        let lifetime = sandbox.lifetime();
        caller.tenant.set_lifetime(
            &sandbox,
            Lifetime { remove_in_seconds: 0, sleep_in_seconds: 0, ..lifetime },
        )?;
        caller
            .engine()
            .sleep(&sandbox.handle)
            .inspect_err(|_| drop(caller.tenant.set_lifetime(&sandbox, lifetime)))?;
        caller.tenant.look_at(&sandbox).map(|()| StatusCode::NO_CONTENT)
    })
    .await
}

async fn set_network(who: Who, sandbox: Used, Input(egress): Input<Egress>) -> Answer<StatusCode> {
    let change = Change { network: Some(egress.network()?), ..Change::default() };
    sandboxes::change_sandbox(who, sandbox, Input(change)).await.map(|_| StatusCode::NO_CONTENT)
}

/// No past figures are kept, so there is at most one sample.
async fn measure(
    Who(caller): Who,
    Used(sandbox): Used,
    Query(span): Query<Span>,
) -> Answer<Json<Value>> {
    let (now, cpus) = (SystemTime::now(), sandbox.record(|it| it.spec.vcpus));
    let seconds = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
    if state(&sandbox) != Some("running")
        || span.start > Some(seconds)
        || span.end.is_some_and(|end| end + 1 < seconds)
    {
        return Ok(Json(json!([])));
    }
    let load: Load = blocking(move || caller.engine().ask(&sandbox.handle, Errand::Load)).await?.0;
    Ok(Json(json!([{
        "timestamp": time(now),
        "timestampUnix": seconds,
        "cpuCount": cpus,
        "cpuUsedPct": load.cpu_percent,
        "memUsed": load.memory_used,
        "memTotal": load.memory_total,
        "memCache": load.memory_cached,
        "diskUsed": load.disk_used,
        "diskTotal": load.disk_total,
    }])))
}
