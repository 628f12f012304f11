//! Uploads that later requests name: code disks, and the contexts of builds.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Seek};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::ensure;
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use firesteel_engine::{Guard, Need, random_hex};
use firesteel_platform::{Caller, DiskMount};
use firesteel_proto::copy::Cargo;
use firesteel_proto::lock;
use firesteel_tar::{Rules, unpack};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::bodies::{Binary, upload};
use crate::error::{Answer, Code};
use crate::extract::{Query, Who};
use crate::seats::blocking;
use crate::{App, Shared};

const KEPT_FOR: Duration = Duration::from_secs(600);
/// For each tenant.
const MOST: usize = 16;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_upload)).routes(routes!(create_disk))
}

/// By tenant and id.
#[derive(Default)]
pub struct Uploads(Mutex<BTreeMap<(String, String), NamedTempFile>>);

impl Uploads {
    pub fn take(&self, caller: &Caller, id: String) -> Answer<NamedTempFile> {
        lock(&self.0).remove(&(caller.tenant.name.clone(), id)).ok_or_else(|| {
            Code::NotFound.saying("there is no such upload; each is used once, within 10 minutes")
        })
    }
}

#[derive(Serialize, ToSchema)]
struct Upload {
    id: String,
}

/// The body as a file, which is at its start.
pub async fn spool(app: &'static App, caller: &Caller, body: Body) -> Answer<NamedTempFile> {
    let (caller, mut body) = (caller.clone(), upload(body, app.config.max_upload)?);
    blocking(move || {
        caller.admit(Need::Storage)?;
        let mut file = NamedTempFile::new_in(&app.scratch)?;
        io::copy(&mut BufReader::with_capacity(256 << 10, &mut body), &mut file)?;
        Ok(file.rewind().map(|()| file)?)
    })
    .await
}

/// Upload the context of a build, as a tar. It is used once, within 10 minutes.
#[utoipa::path(post, path = "/v1/uploads", tag = "images", request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 201, description = "Its id", body = Upload)))]
async fn create_upload(
    State(app): Shared,
    Who(caller): Who,
    body: Body,
) -> Answer<(StatusCode, Json<Upload>)> {
    let (file, id, tenant) =
        (spool(app, &caller, body).await?, random_hex(24), &caller.tenant.name);
    let (mut all, key) = (lock(&app.uploads.0), (tenant.clone(), id.clone()));
    if all.keys().filter(|it| it.0 == *tenant).count() >= MOST {
        return Err(Code::TooManyRequests
            .saying(format_args!("a tenant has at most {MOST} uploads waiting")));
    }
    all.insert(key.clone(), file);
    tokio::spawn(async move {
        tokio::time::sleep(KEPT_FOR).await;
        lock(&app.uploads.0).remove(&key);
    });
    Ok((StatusCode::CREATED, Json(Upload { id })))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct DiskQuery {
    /// Whether it is an ext4 or EROFS image, and not a tar of files.
    image: Option<bool>,
}

/// Make a code disk, from a tar that may be compressed. The same content gives the same id.
#[utoipa::path(post, path = "/v1/disks", tag = "volumes", params(DiskQuery), request_body(content = Binary, content_type = "application/octet-stream"), responses((status = 201, description = "Its id", body = Upload)))]
async fn create_disk(
    State(app): Shared,
    Who(caller): Who,
    Query(query): Query<DiskQuery>,
    body: Body,
) -> Answer<(StatusCode, Json<Upload>)> {
    let file = spool(app, &caller, body).await?;
    blocking(move || {
        let folder = tempfile::tempdir_in(&app.scratch)?;
        let source = if query.image == Some(true) {
            file.path().to_owned()
        } else {
            folder.path().join("files")
        };
        if query.image != Some(true) {
            fs_err::create_dir(&source)?;
            let mut tar = BufReader::new(
                firesteel_image::decompressed(file.as_file())?.take(app.config.max_upload.0),
            );
            unpack(
                &mut tar,
                &source,
                &Cargo::Archive,
                Rules { trusted: false, keep_owners: false, owner: None },
            )?;
            // Either would be read, wherever it leads.
            let mut found = [".firesteelignore", ".dockerignore"]
                .into_iter()
                .flat_map(|name| source.join(name).symlink_metadata());
            ensure!(found.all(|it| it.is_file()), "its ignore file is no regular file");
        }
        let disk = caller.engine().code_disk(&source, String::new(), false)?;
        Ok((StatusCode::CREATED, Json(Upload { id: DiskMount::of(&disk).disk })))
    })
    .await
}
