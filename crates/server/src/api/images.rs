//! A tenant's images.

use anyhow::Result;
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use firesteel_image::{Digest, Listing, Source, Store};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::paging::{Page, Paging};
use super::uploads::spool;
use crate::Shared;
use crate::bodies::{Binary, download};
use crate::error::{Answer, Code};
use crate::extract::{Input, Name, Query, Who};
use crate::seats::blocking;

pub fn routes() -> Routes {
    let all = [
        routes!(list_images, load_images),
        routes!(get_image, remove_image),
        routes!(tag_image),
        routes!(save_image),
        routes!(pull_image),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Image {
    pub id: String,
    names: Vec<String>,
    /// As the image states it.
    created: Option<String>,
    /// In bytes.
    size: u64,
    /// How it asks to be run, with the keys of OCI's `config`.
    #[schema(value_type = Object)]
    settings: serde_json::Value,
}

#[derive(Serialize, ToSchema)]
struct Loaded {
    images: Vec<Image>,
}

#[derive(Serialize, ToSchema)]
struct Removed {
    untagged: Vec<String>,
    /// The image's id, unless it has other names.
    deleted: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Pull {
    image: String,
    /// For this pull alone, like `password`.
    username: Option<String>,
    password: Option<String>,
    /// Ask the registry only if the image is missing.
    #[serde(default)]
    if_missing: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Tag {
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Naming {
    /// A name in place of the image's own.
    tag: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Force {
    /// Remove all the names of an id, and names of images that are in use.
    force: Option<bool>,
}

fn view(store: &Store, Listing { id, names, created, size }: Listing) -> Image {
    let settings =
        store.find(&id.to_string()).ok().flatten().map(|it| it.settings).unwrap_or_default();
    Image {
        id: id.to_string(),
        names: names.iter().map(ToString::to_string).collect(),
        created,
        size,
        settings: serde_json::json!(settings),
    }
}

pub fn describe(store: &Store, id: Digest) -> Result<Image> {
    let listing = store.list()?.into_iter().find(|it| it.id == id);
    Ok(view(
        store,
        listing.ok_or_else(|| Code::NotFound.saying("the image has just been removed"))?,
    ))
}

fn find(store: &Store, name: &str) -> Result<Digest> {
    let found =
        store.find(name).map_err(|error| Code::InvalidRequest.saying(format_args!("{error:#}")))?;
    Ok(found.ok_or_else(|| Code::NotFound.saying(format_args!("there is no image {name}")))?.id)
}

/// List images.
#[utoipa::path(get, path = "/v1/images", tag = "images", params(Paging), responses((status = 200, description = "A page of them", body = Page<Image>)))]
async fn list_images(Who(caller): Who, Query(paging): Query<Paging>) -> Answer<Json<Page<Image>>> {
    blocking(move || {
        caller.store().and_then(|store| {
            Ok(paging.of(store.list()?, |it| it.id.hex(), |it| view(&store, it))?)
        })
    })
    .await
}

/// Load images from a Docker archive or an OCI layout, as a tar.
#[utoipa::path(post, path = "/v1/images", tag = "images", params(Naming), request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 201, description = "The images", body = Loaded)))]
async fn load_images(
    State(app): Shared,
    Who(caller): Who,
    Query(naming): Query<Naming>,
    body: Body,
) -> Answer<(StatusCode, Json<Loaded>)> {
    let file = spool(app, &caller, body).await?;
    blocking(move || {
        let store = caller.store()?;
        let loaded =
            store.load(Source::Upload(file.as_file()), naming.tag.as_deref(), &|_, _| {})?;
        Ok((
            StatusCode::CREATED,
            Json(Loaded {
                images: loaded
                    .iter()
                    .map(|it| describe(&store, it.image.id))
                    .collect::<Result<_>>()?,
            }),
        ))
    })
    .await
}

/// Pull an image, within the token's policy.
#[utoipa::path(post, path = "/v1/pulls", tag = "images", request_body = Pull, responses((status = 200, description = "The image", body = Image)))]
async fn pull_image(Who(caller): Who, Input(wish): Input<Pull>) -> Answer<Json<Image>> {
    blocking(move || {
        anyhow::ensure!(
            wish.username.is_some() == wish.password.is_some(),
            Code::InvalidRequest.saying("give both a username and a password, or neither")
        );
        let store = caller.store()?;
        let here = store.find(&wish.image)?.filter(|_| wish.if_missing);
        let image = here.map_or_else(
            || caller.pull(&store, &wish.image, wish.username.zip(wish.password), &|_, _| {}),
            Ok,
        )?;
        describe(&store, image.id).map(Json)
    })
    .await
}

/// Inspect an image. Each slash of its name is written `%2F`.
#[utoipa::path(get, path = "/v1/images/{name}", tag = "images", responses((status = 200, description = "The image", body = Image)))]
async fn get_image(Who(caller): Who, Name(name): Name) -> Answer<Json<Image>> {
    blocking(move || {
        caller.store().and_then(|store| describe(&store, find(&store, &name)?)).map(Json)
    })
    .await
}

/// Remove a name, and the image if it has no other.
#[utoipa::path(delete, path = "/v1/images/{name}", tag = "images", params(Force), responses((status = 200, description = "What is gone", body = Removed)))]
async fn remove_image(
    Who(caller): Who,
    Name(name): Name,
    Query(query): Query<Force>,
) -> Answer<Json<Removed>> {
    blocking(move || {
        let store = caller.store()?;
        let removed = find(&store, &name)
            .and_then(|_| caller.engine().remove_image(&store, &name, query.force == Some(true)))?;
        Ok(Json(Removed {
            untagged: removed.untagged.iter().map(ToString::to_string).collect(),
            deleted: removed.deleted.map(|it| it.to_string()),
        }))
    })
    .await
}

/// Give an image another name.
#[utoipa::path(post, path = "/v1/images/{name}/tags", tag = "images", request_body = Tag, responses((status = 200, description = "The image", body = Image)))]
async fn tag_image(
    Who(caller): Who,
    Name(name): Name,
    Input(tag): Input<Tag>,
) -> Answer<Json<Image>> {
    blocking(move || {
        let store = caller.store()?;
        let id = find(&store, &name)?;
        store.tag(&name, &tag.name).and_then(|()| describe(&store, id)).map(Json)
    })
    .await
}

/// Download an image, as a tar that is both a Docker archive and an OCI layout.
#[utoipa::path(get, path = "/v1/images/{name}/archive", tag = "images", responses((status = 200, description = "The tar", content_type = "application/octet-stream", body = Binary)))]
async fn save_image(Who(caller): Who, Name(name): Name) -> Answer<Response> {
    download((), move |output| {
        caller
            .store()
            .and_then(|store| find(&store, &name).and_then(|_| store.save(&[name], output)))
    })
    .await
}
