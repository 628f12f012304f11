//! A sandbox's files.

use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{get, post};
use firesteel_engine::FileAt;
use firesteel_proto::files::{Action, Entry};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Routes, Target, header};
use crate::Shared;
use crate::api::files::{self, act, file_at, from_workdir};
use crate::api::time;
use crate::bodies::{arriving, reader};
use crate::error::{Answer, ApiError, Code};
use crate::extract::{Input, Query};
use crate::seats::blocking;

const PAGE: u32 = 1000;
const MOST_ENTRIES: usize = 100_000;

pub fn routes() -> Routes {
    let calls = Routes::new()
        .route("/Stat", post(stat))
        .route("/MakeDir", post(make_folder))
        .route("/Move", post(rename))
        .route("/ListDir", post(list))
        .route("/Remove", post(remove));
    Routes::new().route("/files", get(read).post(write)).nest("/filesystem.Filesystem", calls)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transfer {
    path: Option<String>,
    username: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct At {
    path: String,
    /// For a listing.
    depth: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Move {
    source: String,
    destination: String,
}

impl Target {
    pub fn at(&self, path: &str) -> Answer<FileAt> {
        Ok(FileAt {
            owner: self.user.clone(),
            ..file_at(&self.sandbox, from_workdir(&self.sandbox, path)?)
        })
    }

    async fn act<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
        action: Action,
    ) -> Answer<T> {
        Ok(act(self.caller.clone(), self.at(path)?, action).await?.0)
    }

    pub async fn stat(&self, path: &str) -> Answer<Entry> {
        self.act(path, Action::Stat).await
    }

    async fn describe(&self, path: &str, action: Action) -> Answer<Json<Value>> {
        Ok(Json(json!({ "entry": view(&self.at(path)?.path, self.act(path, action).await?) })))
    }

    async fn write(&self, path: &str, content: impl Read + Send + 'static) -> Answer<Value> {
        let (engine, at) = (self.caller.engine(), self.at(path)?);
        blocking(move || Ok(json!({ "path": at.path.clone(), "type": "file", "name": engine.write_file(at, None, content)?.name }))).await
    }
}

fn view(path: &str, entry: Entry) -> Value {
    let letters = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    let (first, kind) =
        if entry.leads_to_folder { ('d', "FILE_TYPE_DIRECTORY") } else { ('-', "FILE_TYPE_FILE") };
    // The guest can say what it likes, and no date can be written beyond the year 9999.
    let modified =
        SystemTime::UNIX_EPOCH + Duration::from_secs(entry.modified.clamp(0, 1 << 37) as u64);
    json!({
        "name": entry.name,
        "type": kind,
        "path": path,
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o777,
        "permissions": String::from_iter([if entry.target.is_some() { 'L' } else { first }].into_iter().chain(letters)),
        "owner": entry.user,
        "group": entry.group,
        "modifiedTime": time(modified),
        "isSymlink": entry.target.is_some(),
        "symlinkTarget": entry.target,
    })
}

async fn read(target: Target, Query(wish): Query<Transfer>) -> Answer<Response> {
    let path = target.at(&wish.path.unwrap_or_default())?.path;
    files::read(target.caller, target.sandbox, path).await
}

fn refusal(error: multer::Error) -> ApiError {
    match error {
        multer::Error::StreamReadFailed(cause) if cause.is::<ApiError>() => {
            *cause.downcast().expect("it is one")
        }
        error => {
            Code::InvalidRequest.saying(format_args!("the form is not as it should be: {error}"))
        }
    }
}

/// The body is one file, or a form in which each file has its path for its name.
async fn write(
    State(app): Shared,
    target: Target,
    Query(wish): Query<Transfer>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Json<Value>> {
    let (most, target) = (app.config.max_upload, Target { user: wish.username, ..target });
    let (chunks, no_path) =
        (arriving(body, most)?, || Code::InvalidRequest.saying("a file has no path"));
    let Some(Ok(boundary)) = header(&headers, "content-type").map(multer::parse_boundary) else {
        let content: Box<dyn Read + Send> = match header(&headers, "content-encoding") {
            Some("gzip") => {
                // It reads the header at once.
                let packed = reader(chunks);
                Box::new(blocking(|| Ok(flate2::read::MultiGzDecoder::new(packed))).await?)
            }
            Some(_) => {
                return Err(
                    Code::InvalidRequest.saying("a file is compressed by gzip, or not at all")
                );
            }
            None => Box::new(reader(chunks)),
        };
        return Ok(Json(json!([target.write(&wish.path.ok_or_else(no_path)?, content).await?])));
    };
    let (mut form, mut written) = (multer::Multipart::new(chunks, boundary), Vec::new());
    while let Some(field) = form.next_field().await.map_err(refusal)? {
        let path = wish.path.as_deref().or(field.file_name()).ok_or_else(no_path)?.to_owned();
        written.push(target.write(&path, reader(field.map_err(refusal))).await?);
    }
    Ok(Json(written.into()))
}

async fn stat(target: Target, Input(at): Input<At>) -> Answer<Json<Value>> {
    target.describe(&at.path, Action::Stat).await
}

async fn make_folder(target: Target, Input(at): Input<At>) -> Answer<Json<Value>> {
    match target.stat(&at.path).await {
        Ok(found) if found.leads_to_folder => {
            Err(Code::NameTaken.saying(format_args!("{} exists", at.path)))
        }
        Ok(_) => {
            Err(Code::InvalidRequest.saying(format_args!("{} exists, and is no folder", at.path)))
        }
        Err(_) => target.describe(&at.path, Action::MakeFolder).await,
    }
}

async fn rename(target: Target, Input(wish): Input<Move>) -> Answer<Json<Value>> {
    let to = target.at(&wish.destination)?.path;
    target.stat(&wish.source).await?;
    target
        .act::<Entry>(&Path::new(&to).with_file_name("").to_string_lossy(), Action::MakeFolder)
        .await?;
    target.act::<()>(&wish.source, Action::Move { to, replace: true }).await?;
    target.describe(&wish.destination, Action::Stat).await
}

async fn remove(target: Target, Input(at): Input<At>) -> Answer<Json<Value>> {
    match target.act::<()>(&at.path, Action::Remove { recursive: true }).await {
        Err(error) if error.code != Code::NotFound => Err(error),
        _ => Ok(Json(json!({}))),
    }
}

async fn list(target: Target, Input(at): Input<At>) -> Answer<Json<Value>> {
    let (mut pending, mut all) =
        (vec![(target.at(&at.path)?.path, at.depth.max(1), String::new())], Vec::new());
    while let Some((folder, depth, after)) = pending.pop() {
        let page: Vec<Entry> = target.act(&folder, Action::List { after, count: PAGE }).await?;
        pending.extend(
            page.get(PAGE as usize - 1).map(|last| (folder.clone(), depth, last.name.clone())),
        );
        for entry in page {
            let path = Path::new(&folder).join(&entry.name);
            if depth > 1 && entry.leads_to_folder && entry.target.is_none() {
                pending.push((path.to_string_lossy().into(), depth - 1, String::new()));
            }
            all.push((path, entry));
        }
        if all.len() > MOST_ENTRIES {
            return Err(
                Code::TooLarge.saying(format_args!("a listing has at most {MOST_ENTRIES} entries"))
            );
        }
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(Json(
        json!({ "entries": Vec::from_iter(all.into_iter().map(|(path, it)| view(&path.to_string_lossy(), it))) }),
    ))
}
