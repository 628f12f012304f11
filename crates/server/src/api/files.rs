//! A sandbox's files.

use std::io::BufRead;
use std::path::Path;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::response::sse::Event;
use firesteel_engine::{CopyFiles, FileAt, Stdout, spelling};
use firesteel_platform::{Caller, Use};
use firesteel_proto::files::{self, Action, Change};
use firesteel_proto::frame;
use futures_util::{Stream, StreamExt, stream};
use rustix::fs::FileType;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::paging::{Page, Paging};
use crate::Shared;
use crate::bodies::{Binary, HangUp, download, event, events, produce, upload};
use crate::error::{Answer, Code};
use crate::extract::{Awake, Input, Query, Who};
use crate::seats::blocking;

pub fn routes() -> Routes {
    let all = [
        routes!(read_file, write_file, remove_file),
        routes!(stat_file),
        routes!(list_files),
        routes!(make_folder),
        routes!(move_file),
        routes!(chmod_file),
        routes!(watch_files),
        routes!(get_archive, put_archive),
    ];
    all.into_iter().fold(Routes::new(), Routes::routes)
}

#[derive(Serialize, ToSchema)]
struct FileInfo {
    name: String,
    /// `file`, `folder`, `link` or `other`.
    #[serde(rename = "type")]
    kind: &'static str,
    /// In octal.
    mode: String,
    size: u64,
    uid: u32,
    gid: u32,
    /// In seconds since the Unix epoch.
    modified: i64,
    /// That of a link.
    target: Option<String>,
}

/// After `overflow`, some changes are missing.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FileChange {
    Created { path: String },
    Written { path: String },
    Removed { path: String },
    Attributes { path: String },
    Overflow,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct At {
    /// It starts with a slash.
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Writing {
    /// It starts with a slash.
    path: String,
    /// In octal. By default it is as it was, or 644.
    mode: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Tree {
    /// It starts with a slash.
    path: String,
    /// Whether all that is below a folder is included.
    recursive: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// It starts with a slash.
    path: String,
    /// The `next` of the page before.
    after: Option<String>,
    /// By default 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewFolder {
    path: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Move {
    from: String,
    to: String,
    /// Whether what is at `to` may be replaced.
    #[serde(default)]
    replace: bool,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Chmod {
    path: String,
    /// In octal.
    mode: String,
}

fn info(
    files::Entry { name, mode, size, uid, gid, modified, target, .. }: files::Entry,
) -> FileInfo {
    let kind = match FileType::from_raw_mode(mode) {
        FileType::RegularFile => "file",
        FileType::Directory => "folder",
        FileType::Symlink => "link",
        _ => "other",
    };
    FileInfo {
        name,
        kind,
        mode: format!("{:03o}", mode & 0o7777),
        size,
        uid,
        gid,
        modified,
        target,
    }
}

pub fn absolute(path: String) -> Answer<String> {
    Some(path)
        .filter(|it| it.starts_with('/') && !it.contains('\0'))
        .ok_or_else(|| Code::InvalidRequest.saying("a path starts with a slash, and has no NUL"))
}

fn mode(text: &str) -> Answer<u16> {
    spelling::mode(text).map_err(|error| Code::InvalidRequest.saying(error))
}

async fn begin<T: DeserializeOwned + Send + 'static>(
    caller: Caller,
    sandbox: &Use,
    path: String,
    action: Action,
) -> Answer<(T, Stdout)> {
    act(caller, file_at(sandbox, absolute(path)?), action).await
}

pub fn file_at(sandbox: &Use, path: String) -> FileAt {
    FileAt { vm: sandbox.handle.clone(), path, owner: None }
}

/// A path that does not start with a slash is taken from the sandbox's working folder, as is `~`.
pub fn from_workdir(sandbox: &Use, path: &str) -> Answer<String> {
    let workdir = sandbox.record(|it| it.spec.command.workdir.clone()).unwrap_or("/".into());
    let whole =
        Path::new(&workdir).join(Path::new(path).strip_prefix("~").unwrap_or(path.as_ref()));
    absolute(whole.components().as_path().to_string_lossy().into())
}

pub async fn act<T: DeserializeOwned + Send + 'static>(
    caller: Caller,
    at: FileAt,
    action: Action,
) -> Answer<(T, Stdout)> {
    blocking(move || caller.engine().on_file(at, action)).await
}

pub async fn read(caller: Caller, sandbox: Use, path: String) -> Answer<Response> {
    let ((), mut content) = begin(caller, &sandbox, path, Action::Read).await?;
    download((HangUp(content.input()), sandbox), move |output| {
        while let chunk @ [_, ..] = content.fill_buf()? {
            let count = output.write(chunk)?;
            content.consume(count);
        }
        Ok(())
    })
    .await
}

/// What a watch reports. It ends when the stream is dropped, and `keep` lives until then.
pub fn changes(
    mut reports: Stdout,
    keep: impl Send + 'static,
) -> impl Stream<Item = Change> + Send + Unpin {
    produce((HangUp(reports.input()), keep), move |sender| {
        std::iter::from_fn(|| frame::receive(&mut reports).ok())
            .all(|it| sender.blocking_send(it).is_ok());
    })
}

async fn describe(
    caller: Caller,
    sandbox: Use,
    path: String,
    action: Action,
) -> Answer<Json<FileInfo>> {
    Ok(Json(info(begin(caller, &sandbox, path, action).await?.0)))
}

/// Read a file.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files", tag = "files", params(At), responses((status = 200, description = "Its content", content_type = "application/octet-stream", body = Binary)))]
async fn read_file(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(at): Query<At>,
) -> Answer<Response> {
    read(caller, sandbox, at.path).await
}

/// Write a file, and make its folders. It appears only once it is whole.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/files", tag = "files", params(Writing), request_body(content = Option<Binary>, content_type = "application/octet-stream"), responses((status = 200, description = "The file", body = FileInfo)))]
async fn write_file(
    State(app): Shared,
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(at): Query<Writing>,
    body: Body,
) -> Answer<Json<FileInfo>> {
    let (path, mode, content) = (
        absolute(at.path)?,
        at.mode.as_deref().map(mode).transpose()?,
        upload(body, app.config.max_upload)?,
    );
    blocking(move || {
        Ok(Json(info(caller.engine().write_file(file_at(&sandbox, path), mode, content)?)))
    })
    .await
}

/// Remove a file, a link or a folder.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/files", tag = "files", params(Tree), responses((status = 204, description = "It is gone")))]
async fn remove_file(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(at): Query<Tree>,
) -> Answer<StatusCode> {
    begin::<()>(caller, &sandbox, at.path, Action::Remove { recursive: at.recursive == Some(true) })
        .await
        .map(|_| StatusCode::NO_CONTENT)
}

/// Describe what is at a path. A link is not followed.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/stat", tag = "files", params(At), responses((status = 200, description = "What is there", body = FileInfo)))]
async fn stat_file(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(at): Query<At>,
) -> Answer<Json<FileInfo>> {
    describe(caller, sandbox, at.path, Action::Stat).await
}

/// List a folder.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/list", tag = "files", params(Listing), responses((status = 200, description = "A page of its entries", body = Page<FileInfo>)))]
async fn list_files(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(Listing { path, after, limit }): Query<Listing>,
) -> Answer<Json<Page<FileInfo>>> {
    let paging = Paging { after, limit };
    let action = Action::List {
        after: paging.after.clone().unwrap_or_default(),
        count: paging.limit()? as u32 + 1,
    };
    paging.of(
        begin(caller, &sandbox, path, action).await?.0,
        |it: &files::Entry| it.name.clone(),
        info,
    )
}

/// Make a folder, and those above it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/mkdir", tag = "files", request_body = NewFolder, responses((status = 200, description = "The folder", body = FileInfo)))]
async fn make_folder(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(new): Input<NewFolder>,
) -> Answer<Json<FileInfo>> {
    describe(caller, sandbox, new.path, Action::MakeFolder).await
}

/// Move a file or a folder.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/move", tag = "files", request_body = Move, responses((status = 204, description = "It has moved")))]
async fn move_file(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(Move { from, to, replace }): Input<Move>,
) -> Answer<StatusCode> {
    begin::<()>(caller, &sandbox, from, Action::Move { to: absolute(to)?, replace })
        .await
        .map(|_| StatusCode::NO_CONTENT)
}

/// Change the mode of a file or a folder.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/files/chmod", tag = "files", request_body = Chmod, responses((status = 200, description = "What is there", body = FileInfo)))]
async fn chmod_file(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Input(wish): Input<Chmod>,
) -> Answer<Json<FileInfo>> {
    describe(caller, sandbox, wish.path, Action::Chmod(mode(&wish.mode)?)).await
}

/// Stream the changes to a file or a folder. The watch is in place when the response begins.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/files/watch", tag = "files", params(Tree), responses((status = 200, description = "Events, each a `FileChange`", content_type = "text/event-stream")))]
async fn watch_files(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(at): Query<Tree>,
) -> Answer<Response> {
    let ((), reports) =
        begin(caller, &sandbox, at.path, Action::Watch { recursive: at.recursive == Some(true) })
            .await?;
    let rest = changes(reports, sandbox).map(|change| {
        event(&match change {
            Change::Created(path) => FileChange::Created { path },
            Change::Written(path) => FileChange::Written { path },
            Change::Removed(path) | Change::MovedAway(path) => FileChange::Removed { path },
            Change::Attributes(path) => FileChange::Attributes { path },
            Change::Overflow => FileChange::Overflow,
        })
    });
    Ok(events(stream::iter([Event::default().comment("watching")]).chain(rest)))
}

/// Download a file or a folder as a tar. With `/.` at its end, the path is a folder's content.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/archive", tag = "files", params(At), responses((status = 200, description = "The tar", content_type = "application/octet-stream", body = Binary)))]
async fn get_archive(
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(At { path }): Query<At>,
) -> Answer<Response> {
    begin::<files::Entry>(caller.clone(), &sandbox, path.clone(), Action::Stat).await?;
    let vm = sandbox.handle.clone();
    download(sandbox, move |output| {
        caller.engine().copy_tar_out(
            CopyFiles { vm: &vm, path: Path::new(&path), follow: false, keep_owners: false },
            output,
        )
    })
    .await
}

/// Unpack a tar, which may be compressed, in a folder. That is made if it is missing.
#[utoipa::path(put, path = "/v1/sandboxes/{id}/archive", tag = "files", params(At), request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 204, description = "It is unpacked")))]
async fn put_archive(
    State(app): Shared,
    Who(caller): Who,
    Awake(sandbox): Awake,
    Query(At { path }): Query<At>,
    body: Body,
) -> Answer<StatusCode> {
    let tar = upload(body, app.config.max_upload)?;
    begin::<files::Entry>(caller.clone(), &sandbox, path.clone(), Action::MakeFolder).await?;
    blocking(move || {
        let to = CopyFiles {
            vm: &sandbox.handle,
            path: Path::new(&path),
            follow: false,
            keep_owners: false,
        };
        caller.engine().copy_tar_in(tar, to).map(|()| StatusCode::NO_CONTENT)
    })
    .await
}
