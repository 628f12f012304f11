//! Named volumes.

use anyhow::Result;
use axum::Json;
use axum::http::StatusCode;
use firesteel_engine::{DEFAULT_VOLUME_SIZE, Engine, VolumeDetails, VolumeSource};
use firesteel_platform::mib;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::paging::{Page, Paging};
use super::{Routes, time};
use crate::error::{Answer, Code};
use crate::extract::{Input, Name, Query, Who};
use crate::seats::blocking;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_volume, list_volumes)).routes(routes!(
        get_volume,
        grow_volume,
        remove_volume
    ))
}

#[derive(Serialize, ToSchema)]
struct Volume {
    name: String,
    #[schema(format = DateTime)]
    created: String,
    size_mib: u64,
    /// In bytes, on the host.
    used: u64,
    /// The names of those that mount it.
    sandboxes: Vec<String>,
    writer: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewVolume {
    name: String,
    /// By default 64 GiB. Only what is written takes room.
    size_mib: Option<u32>,
    /// A volume to clone, in place of a size.
    from: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Growth {
    size_mib: u32,
}

fn view(VolumeDetails { name, created, capacity, files, vms, writer }: VolumeDetails) -> Volume {
    Volume {
        name,
        created: time(created),
        size_mib: capacity.0 >> 20,
        used: files.size.0,
        sandboxes: vms,
        writer,
    }
}

fn find(engine: &Engine, name: &str) -> Result<Json<Volume>> {
    let found = engine.volumes()?.into_iter().find(|it| it.name == name);
    Ok(Json(view(
        found.ok_or_else(|| Code::NotFound.saying(format_args!("there is no volume {name}")))?,
    )))
}

/// Make a volume: an empty one, or a clone.
#[utoipa::path(post, path = "/v1/volumes", tag = "volumes", request_body = NewVolume, responses((status = 201, description = "The volume", body = Volume)))]
async fn create_volume(
    Who(caller): Who,
    Input(NewVolume { name, size_mib, from }): Input<NewVolume>,
) -> Answer<(StatusCode, Json<Volume>)> {
    let engine = caller.engine();
    blocking(move || {
        match (from, size_mib) {
            (None, size) => engine.create_volume(&name, size.map_or(DEFAULT_VOLUME_SIZE, mib))?,
            (Some(source), None) => engine.clone_volume(VolumeSource::Named(source), &name)?,
            _ => anyhow::bail!(Code::InvalidRequest.saying("a clone has the size of its source")),
        }
        Ok((StatusCode::CREATED, find(&engine, &name)?))
    })
    .await
}

/// List volumes.
#[utoipa::path(get, path = "/v1/volumes", tag = "volumes", params(Paging), responses((status = 200, description = "A page of them", body = Page<Volume>)))]
async fn list_volumes(
    Who(caller): Who,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Volume>>> {
    paging.of(blocking(move || caller.engine().volumes()).await?, |it| it.name.clone(), view)
}

/// Inspect a volume.
#[utoipa::path(get, path = "/v1/volumes/{name}", tag = "volumes", responses((status = 200, description = "The volume", body = Volume)))]
async fn get_volume(Who(caller): Who, Name(name): Name) -> Answer<Json<Volume>> {
    blocking(move || find(&caller.engine(), &name)).await
}

/// Make a volume larger, even while it is in use.
#[utoipa::path(patch, path = "/v1/volumes/{name}", tag = "volumes", request_body = Growth, responses((status = 200, description = "The volume", body = Volume)))]
async fn grow_volume(
    Who(caller): Who,
    Name(name): Name,
    Input(growth): Input<Growth>,
) -> Answer<Json<Volume>> {
    let engine = caller.engine();
    blocking(move || {
        engine.grow_volume(&name, mib(growth.size_mib)).and_then(|()| find(&engine, &name))
    })
    .await
}

/// Remove a volume that no sandbox has.
#[utoipa::path(delete, path = "/v1/volumes/{name}", tag = "volumes", responses((status = 204, description = "It is gone")))]
async fn remove_volume(Who(caller): Who, Name(name): Name) -> Answer<StatusCode> {
    blocking(move || caller.engine().remove_volume(&name).map(|()| StatusCode::NO_CONTENT)).await
}
