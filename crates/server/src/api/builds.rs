//! Building images.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use axum::Json;
use axum::extract::State;
use axum::response::Response;
use firesteel_build::{Context, Event, Options, Recipe};
use firesteel_engine::{NetMode, NetSpec, Secrets};
use firesteel_image::Reference;
use firesteel_platform::Caller;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::images::{Image, describe};
use crate::bodies::{event, events, produce};
use crate::error::{Answer, ApiError, Code};
use crate::extract::{Input, Who};
use crate::progress::{self, Progress};
use crate::seats::blocking;
use crate::{App, Shared};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(build_image)).routes(routes!(build_stream))
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildRequest {
    /// Its text. By default it is the context's.
    pub dockerfile: Option<String>,
    /// Its path in the context, in place of that.
    pub file: Option<String>,
    /// The id of an upload.
    pub context: Option<String>,
    /// `URL[#REF[:FOLDER]]`, in place of that.
    pub git: Option<String>,
    pub tags: Vec<String>,
    pub target: Option<String>,
    pub args: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// For `RUN --mount=type=secret`. `GIT_AUTH_TOKEN` is for the clone too.
    pub secrets: BTreeMap<String, String>,
    pub no_cache: bool,
    pub pull: bool,
    /// No RUN has a network.
    pub offline: bool,
}

/// Each step has a number, and several may run at once.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum BuildEvent {
    Begun {
        step: usize,
        title: String,
    },
    Output {
        step: usize,
        text: String,
    },
    Cached {
        step: usize,
    },
    Done {
        step: usize,
    },
    Failed {
        step: usize,
    },
    Warning {
        text: String,
    },
    /// This or `error` comes last.
    Built {
        image: Image,
    },
    Error {
        error: ApiError,
    },
}

fn build(app: &App, caller: &Caller, wish: BuildRequest, progress: &Progress) -> Result<Image> {
    let (store, usual) = (caller.store()?, caller.build_options()?);
    let mut options = Options {
        tags: wish.tags.iter().map(|it| Reference::tagged(it)).collect::<Result<_>>()?,
        labels: wish.labels,
        secrets: wish.secrets.into_iter().map(|(id, text)| (id, text.into())).collect(),
        no_cache: wish.no_cache,
        pull: wish.pull,
        network: if wish.offline {
            NetSpec { mode: NetMode::None, ..caller.network() }
        } else {
            caller.network()
        },
        ..usual
    };
    (options.request.target, options.request.arguments) = (wish.target, wish.args);
    let context = match (wish.context, &wish.git) {
        (Some(id), None) => Context::of_stream(&store, app.uploads.take(caller, id)?)?,
        (None, Some(url)) => Context::of_strangers_repository(url, &options)?,
        (None, None) if wish.dockerfile.is_some() => Context::of_stream(&store, &[][..])?,
        _ => bail!(Code::InvalidRequest.saying("give a dockerfile, or one of context and git")),
    };
    let recipe = match (&wish.dockerfile, wish.file.as_deref()) {
        (Some(text), name) => Recipe::read(name.unwrap_or("Dockerfile"), text.as_bytes())?,
        (None, name) => context.recipe(name)?,
    };
    describe(
        &store,
        firesteel_build::build(
            (&store, &|| Ok(caller.engine())),
            context,
            &recipe,
            &options,
            progress,
        )?
        .id,
    )
}

/// Build an image, and answer when it is there. The build ends if the caller goes away.
#[utoipa::path(post, path = "/v1/builds", tag = "images", request_body = BuildRequest, responses((status = 200, description = "The image", body = Image)))]
async fn build_image(
    State(app): Shared,
    Who(caller): Who,
    Input(wish): Input<BuildRequest>,
) -> Answer<Json<Image>> {
    let ((progress, _cancel), secrets) =
        (progress::watch(), Secrets { values: wish.secrets.clone() });
    let built = blocking(move || progress.explain(build(app, &caller, wish, &progress))).await;
    built.map(Json).map_err(|error| {
        error.code.saying(String::from_utf8_lossy(&secrets.hide(error.message.as_bytes())))
    })
}

/// Build an image, and stream its progress. The build ends if the caller goes away.
#[utoipa::path(post, path = "/v1/builds/stream", tag = "images", request_body = BuildRequest, responses((status = 200, description = "Events, each a `BuildEvent`", content_type = "text/event-stream")))]
async fn build_stream(
    State(app): Shared,
    Who(caller): Who,
    Input(wish): Input<BuildRequest>,
) -> Response {
    let ((mut progress, cancel), secrets) =
        (progress::watch(), Secrets { values: wish.secrets.clone() });
    events(produce(cancel, move |sender| {
        let (own, text) = (sender.clone(), move |bytes: &[u8]| {
            String::from_utf8_lossy(&secrets.hide(bytes)).into()
        });
        progress.1 = Some(Box::new(move |step, news| {
            let _ = own.blocking_send(event(&match news {
                Event::Output(bytes) if step == 0 => BuildEvent::Warning { text: text(bytes) },
                Event::Output(bytes) => BuildEvent::Output { step, text: text(bytes) },
                Event::Begun(title) => BuildEvent::Begun { step, title: title.into() },
                Event::Cached => BuildEvent::Cached { step },
                Event::Done => BuildEvent::Done { step },
                Event::Failed => BuildEvent::Failed { step },
            }));
        }));
        let last = build(app, &caller, wish, &progress).map_or_else(
            |error| BuildEvent::Error { error: error.into() },
            |image| BuildEvent::Built { image },
        );
        let _ = sender.blocking_send(event(&last));
    }))
}
