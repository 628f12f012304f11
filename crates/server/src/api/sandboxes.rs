//! Making, listing, changing and removing sandboxes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use firesteel_engine::Status;
use firesteel_platform::{
    Caller, Change, DiskMount, Lifetime, Network, NewSandbox, Replay, Sandbox, SandboxVolume,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::paging::{Page, Paging};
use super::{Routes, time};
use crate::error::Answer;
use crate::extract::{Found, Input, Query, Used, Who};
use crate::journal::Made;
use crate::seats::blocking;
use crate::{App, Shared, idempotency, progress};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(get_sandbox, change_sandbox, remove_sandbox))
        .routes(routes!(list_secrets, change_secrets))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct View {
    id: String,
    name: String,
    /// `created`, `running`, `paused`, `asleep` or `stopped`. A cluster also lists `unreachable`.
    status: &'static str,
    /// If it has stopped.
    exit_code: Option<u8>,
    /// What has gone wrong with the VM itself.
    error: Option<String>,
    #[schema(format = DateTime)]
    created: String,
    image: String,
    /// The snapshot or the sandbox that it is a copy of.
    origin: Option<String>,
    /// Why it is paused, if nobody has asked for that.
    paused_because: Option<String>,
    /// The server that it may have moved to. It does not run here until that is known.
    moving_to: Option<String>,
    cpus: u8,
    memory_mib: u64,
    disk_mib: u64,
    labels: BTreeMap<String, String>,
    network: Network,
    code_disks: Vec<DiskMount>,
    volumes: Vec<SandboxVolume>,
    lifetime: Lifetime,
    failover_seconds: Option<u64>,
}

pub fn view(sandbox: &Sandbox) -> View {
    let lifetime = sandbox.lifetime();
    sandbox.record(|vm| {
        let (spec, ending) =
            (&vm.spec, if let Status::Stopped(ending) = &vm.status { Some(ending) } else { None });
        let mut network = Network::of(&spec.network.policy);
        network.offline |= spec.network.mode == firesteel_engine::NetMode::None;
        let labels = spec.labels.iter().filter(|(key, _)| !key.starts_with("firesteel."));
        let volumes = spec.mounts.volumes.iter();
        View {
            id: sandbox.id.clone(),
            name: sandbox.name.clone(),
            status: vm.status.name(),
            exit_code: ending.map(|it| it.code),
            error: ending.and_then(|it| it.error.clone()),
            created: time(vm.created),
            image: spec.image.name.clone(),
            origin: vm.origin.clone(),
            paused_because: vm.remarks.held.clone(),
            moving_to: vm.remarks.moving_to.clone(),
            cpus: spec.vcpus,
            memory_mib: spec.memory.0 >> 20,
            disk_mib: spec.disk.0 >> 20,
            labels: labels.map(|(key, value)| (key.clone(), value.clone())).collect(),
            code_disks: spec.mounts.disks.iter().map(DiskMount::of).collect(),
            volumes: volumes
                .map(|it| SandboxVolume {
                    name: it.name.clone(),
                    path: it.target.clone(),
                    read_only: !it.writable,
                })
                .collect(),
            network,
            lifetime,
            failover_seconds: firesteel_platform::checkpoint_interval(vm).map(|it| it.as_secs()),
        }
    })
}

pub async fn create(
    app: &App,
    caller: Caller,
    replay: Option<Replay>,
    wish: NewSandbox,
) -> Answer<Arc<Sandbox>> {
    // An earlier server may have made it.
    if let Some((sandbox, first)) = replay.as_ref().and_then(|it| caller.tenant.replayed(&it.key)) {
        return if Some(first) == replay { Ok(sandbox) } else { Err(idempotency::reused()) };
    }
    let insurer = crate::extension::insurer(app, &wish)?;
    let newborn = match caller.lease(&wish)? {
        Some(leased) if leased.is_complete(&wish) => leased,
        leased => {
            let ((progress, _cancel), caller) = (progress::watch(), caller.clone());
            blocking(move || progress.explain(caller.create(&wish, leased, &progress))).await?
        }
    };
    app.metrics.start(&newborn);
    let sandbox = caller.claim(newborn, replay)?.remove(0);
    match insurer {
        Some(it) => blocking(move || it.insure(&caller.tenant, &sandbox).map(|()| sandbox)).await,
        None => Ok(sandbox),
    }
}

/// Make a sandbox. It is running when this answers.
#[utoipa::path(post, path = "/v1/sandboxes", tag = "sandboxes", request_body = NewSandbox, responses((status = 201, description = "The sandbox", body = View)))]
async fn create_sandbox(
    State(app): Shared,
    Who(caller): Who,
    replay: Option<Extension<Replay>>,
    Input(wish): Input<NewSandbox>,
) -> Answer<impl IntoResponse> {
    let sandbox = create(app, caller, replay.map(|it| it.0), wish).await?;
    Ok((StatusCode::CREATED, Extension(Made(sandbox.id.clone())), Json(view(&sandbox))))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// Only those with this `KEY` or `KEY=VALUE`.
    label: Option<String>,
    /// The `next` of the page before.
    after: Option<String>,
    /// By default 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

/// List sandboxes, oldest first.
#[utoipa::path(get, path = "/v1/sandboxes", tag = "sandboxes", params(Filter), responses((status = 200, description = "A page of them", body = Page<View>)))]
async fn list_sandboxes(
    Who(caller): Who,
    Query(Filter { label, after, limit }): Query<Filter>,
) -> Answer<Json<Page<View>>> {
    let mut all =
        blocking(move || caller.tenant.refresh().map(|()| caller.tenant.sandboxes())).await?;
    if let Some(label) = &label {
        let (key, value) =
            label.split_once('=').map_or((&**label, None), |(key, value)| (key, Some(value)));
        all.retain(|it| {
            it.record(|vm| {
                vm.spec.labels.get(key).is_some_and(|own| value.is_none_or(|value| own == value))
            })
        });
    }
    Paging { after, limit }.of(
        all,
        |it| it.record(|vm| format!("{}-{}", time(vm.created), vm.id)),
        |it| view(&it),
    )
}

/// Inspect a sandbox. This neither wakes it nor counts as a use.
#[utoipa::path(get, path = "/v1/sandboxes/{id}", tag = "sandboxes", responses((status = 200, description = "The sandbox", body = View)))]
async fn get_sandbox(Who(caller): Who, Found(sandbox): Found) -> Answer<Json<View>> {
    blocking(move || caller.tenant.look_at(&sandbox).map(|()| Json(view(&sandbox)))).await
}

/// Resize a sandbox, or change its policy, code disks, labels, variables or lifetime. With no change, it renews the lifetime.
#[utoipa::path(patch, path = "/v1/sandboxes/{id}", tag = "sandboxes", request_body = Change, responses((status = 200, description = "The sandbox", body = View)))]
pub async fn change_sandbox(
    Who(caller): Who,
    Used(sandbox): Used,
    Input(change): Input<Change>,
) -> Answer<Json<View>> {
    blocking(move || {
        let update = change.update()?;
        if !update.is_empty() {
            caller.wake(&sandbox).and_then(|()| caller.engine().update(&sandbox.handle, update))?;
        }
        change
            .lifetime
            .map_or(Ok(()), |lifetime| caller.tenant.set_lifetime(&sandbox, lifetime))?;
        caller.tenant.look_at(&sandbox).map(|()| Json(view(&sandbox)))
    })
    .await
}

/// Remove a sandbox and its disk.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", tag = "sandboxes", responses((status = 204, description = "It is gone")))]
pub async fn remove_sandbox(Who(caller): Who, Found(sandbox): Found) -> Answer<StatusCode> {
    blocking(move || caller.tenant.remove(&sandbox).map(|()| StatusCode::NO_CONTENT)).await
}

#[derive(Serialize, ToSchema)]
struct SecretNames {
    names: Vec<String>,
}

/// One that is null is removed.
#[derive(Deserialize, ToSchema)]
struct SecretChanges(BTreeMap<String, Option<String>>);

/// List the names of a sandbox's secrets.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/secrets", tag = "sandboxes", responses((status = 200, description = "Their names", body = SecretNames)))]
async fn list_secrets(who: Who, found: Found) -> Answer<Json<SecretNames>> {
    change_secrets(who, found, Input(SecretChanges(BTreeMap::new()))).await
}

/// Set or remove secrets, for the processes that start from now on.
#[utoipa::path(patch, path = "/v1/sandboxes/{id}/secrets", tag = "sandboxes", request_body = SecretChanges, responses((status = 200, description = "The names of all", body = SecretNames)))]
async fn change_secrets(
    Who(caller): Who,
    Found(sandbox): Found,
    Input(changes): Input<SecretChanges>,
) -> Answer<Json<SecretNames>> {
    blocking(move || {
        Ok(Json(SecretNames { names: caller.engine().change_secrets(&sandbox.handle, changes.0)? }))
    })
    .await
}
