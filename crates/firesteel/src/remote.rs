//! Images on a server. All else reaches it through the engine.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context as _, Result, anyhow, ensure};
use firesteel_build::{Context, Event, Observer, Options, Recipe, is_git};
use firesteel_engine::{NetMode, NetSpec};
use firesteel_image::{Image, Reference, Source};
use firesteel_server::{BuildEvent, BuildRequest, Client, escape};
use firesteel_tar::{Packer, Walk};
use serde::Deserialize;
use serde_json::json;

use crate::build_progress::{Display, Manner};

type Writer = Box<dyn FnOnce(&mut dyn Write) -> Result<()> + Send>;

#[derive(Deserialize)]
pub struct Named {
    #[serde(flatten)]
    pub image: Image,
    pub names: Vec<Reference>,
}

pub fn find(server: &Client, name: &str) -> Result<Image> {
    server.call("GET", &format!("/v1/images/{}", escape(name)), &())
}

pub fn pull(server: &Client, name: &str, if_missing: bool) -> Result<Image> {
    server.call("POST", "/v1/pulls", &json!({ "image": name, "if_missing": if_missing }))
}

pub fn load(server: &Client, source: Source, name: Option<&str>) -> Result<Vec<Named>> {
    #[derive(Deserialize)]
    struct Loaded {
        images: Vec<Named>,
    }
    let path =
        if let Source::Path(path) = source { Some(fs_err::canonicalize(path)?) } else { None };
    let write = move |output: &mut dyn Write| match path {
        Some(path) if path.is_dir() => {
            Ok(Packer::new(Walk::new(path, ".")).pour(&mut |bytes| output.write_all(bytes))?)
        }
        Some(path) => pour(fs_err::File::open(path)?, output),
        None => pour(io::stdin(), output),
    };
    let query = name.map(|name| format!("?tag={}", escape(name))).unwrap_or_default();
    Ok(server.upload::<Loaded>(&format!("/v1/images{query}"), write)?.images)
}

pub fn pour(input: impl io::Read, output: &mut dyn Write) -> Result<()> {
    Ok(io::copy(&mut io::BufReader::with_capacity(128 << 10, input), output).map(drop)?)
}

/// `given` is a folder, a git URL, or `-`. A folder is sent without what its ignore file leaves out.
pub fn build(
    server: &Client,
    given: &str,
    file: Option<&str>,
    options: Options,
    manner: Manner,
) -> Result<Image> {
    let (usual, display) = (Options::default(), Display::new(manner, &options));
    let is_plain = NetSpec { mode: NetMode::Auto, search: Vec::new(), ..options.network.clone() }
        == NetSpec::default();
    ensure!(
        is_plain
            && options.contexts.is_empty()
            && options.agents.is_empty()
            && !manner.debug
            && (options.vcpus, options.memory) == (usual.vcpus, usual.memory),
        "a build on a server has the token's policy and sizes, and takes no --build-context, --ssh or --debug"
    );
    let text = |bytes: Vec<u8>| {
        String::from_utf8(bytes).context("a Dockerfile or a secret for a server must be UTF-8")
    };
    let mut request = BuildRequest {
        tags: options.tags.iter().map(Reference::full).collect(),
        secrets: options
            .secrets
            .into_iter()
            .map(|(id, bytes)| Ok((id, text(bytes)?)))
            .collect::<Result<_>>()?,
        file: file.map(String::from),
        target: options.request.target,
        args: options.request.arguments,
        labels: options.labels,
        no_cache: options.no_cache,
        pull: options.pull,
        offline: options.network.mode == NetMode::None,
        ..BuildRequest::default()
    };
    let send = |write: Writer| {
        anyhow::Ok(
            server.upload::<serde_json::Value>("/v1/uploads", write)?["id"]
                .as_str()
                .map(String::from),
        )
    };
    if is_git(given) {
        request.git = Some(given.into());
    } else if given == "-" {
        request.context = send(Box::new(|output| pour(io::stdin(), output)))?;
    } else {
        let context = Context::of_folder(Path::new(given))?;
        let recipe = if file == Some("-") {
            Recipe::read("standard input", io::stdin())?
        } else {
            context.recipe(file)?
        };
        (request.dockerfile, request.file) =
            (Some(text(recipe.text.clone())?), Some(recipe.name.clone()));
        request.context = send(Box::new(move |output| {
            let mut output = BufWriter::with_capacity(128 << 10, output);
            context.write_tar(&recipe, &mut output).and_then(|()| Ok(output.flush()?))
        }))?;
    }
    let id = server.follow("/v1/builds/stream", &request, |event| {
        match event {
            BuildEvent::Begun { step, title } => display.tell(step, Event::Begun(&title)),
            BuildEvent::Output { step, text } => display.tell(step, Event::Output(text.as_bytes())),
            BuildEvent::Cached { step } => display.tell(step, Event::Cached),
            BuildEvent::Done { step } => display.tell(step, Event::Done),
            BuildEvent::Failed { step } => display.tell(step, Event::Failed),
            BuildEvent::Warning { text } => display.warn(&text),
            BuildEvent::Built { image } => return Some(Ok(image.id)),
            BuildEvent::Error { error } => return Some(Err(anyhow!(error.message))),
        }
        None
    })??;
    find(server, &id)
}
