//! Making preview URLs.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::{Extension, Json};
use firesteel_platform::{Caller, Preview, Sandbox};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Routes, time};
use crate::error::{Answer, Code};
use crate::extract::{Input, Used, Who};
use crate::listen::{FIRST_URL, Peer};
use crate::preview::PREFIX;
use crate::{App, Shared};

const USUAL: u32 = 3600;
const LONGEST: u32 = 30 * 86400;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_preview))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPreview {
    #[schema(minimum = 1, maximum = 65535)]
    pub port: u16,
    /// By default an hour.
    #[schema(minimum = 1, maximum = 2592000)]
    pub seconds: Option<u32>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Preview)]
pub struct View {
    /// On any of the server's listeners.
    path: String,
    /// It is null if the server has no TCP listener.
    pub url: Option<String>,
    /// It is null if the server has no preview domain.
    pub subdomain_url: Option<String>,
    #[schema(format = DateTime)]
    expires: String,
}

/// Make a URL by which anyone who has it reaches a port of the sandbox.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/previews", tag = "sandboxes", request_body = NewPreview, responses((status = 201, description = "Its URLs", body = View)))]
async fn create_preview(
    State(app): Shared,
    Who(caller): Who,
    Used(sandbox): Used,
    Extension(peer): Extension<Peer>,
    headers: HeaderMap,
    Input(new): Input<NewPreview>,
) -> Answer<(StatusCode, Json<View>)> {
    Ok((StatusCode::CREATED, Json(issue(app, &caller, &sandbox, new, called(peer, &headers))?)))
}

/// The name by which a caller has reached the server.
pub fn called(peer: Peer, headers: &HeaderMap) -> Option<&str> {
    headers
        .get(header::HOST)
        .and_then(|it| it.to_str().ok())
        .filter(|_| matches!(peer, Peer::Tcp(_)))
}

pub fn issue(
    app: &App,
    caller: &Caller,
    sandbox: &Sandbox,
    new: NewPreview,
    called: Option<&str>,
) -> Answer<View> {
    let seconds = new.seconds.unwrap_or(USUAL);
    if new.port == 0 || !(1..=LONGEST).contains(&seconds) {
        return Err(Code::InvalidRequest
            .saying("a preview has a port above 0, and lasts from a second to 30 days"));
    }
    let preview = Preview::new(&caller.tenant.name, &sandbox.id, new.port, seconds);
    let (token, scheme) = (
        app.platform.signer.sign(&preview)?,
        if app.config.tls.is_some() { "https" } else { "http" },
    );
    let base = app
        .config
        .public_url
        .clone()
        .or(called.map(|host| format!("{scheme}://{host}")))
        .or(FIRST_URL.get().cloned());
    let subdomain_url = base
        .as_ref()
        .and_then(|it| it.parse::<Uri>().ok())
        .zip(app.config.preview_domain.as_ref())
        .map(|(base, domain)| {
            let port = base.port().map(|it| format!(":{it}")).unwrap_or_default();
            format!("{}://{token}.{domain}{port}/", base.scheme_str().unwrap_or(scheme))
        });
    let (path, expires) = (
        format!("{PREFIX}{token}/"),
        time(SystemTime::UNIX_EPOCH + Duration::from_secs(preview.expires.into())),
    );
    let url = base.map(|base| format!("{}{path}", base.trim_end_matches('/')));
    Ok(View { url, path, subdomain_url, expires })
}
