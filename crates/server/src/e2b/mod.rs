//! E2B's protocol, as its clients speak it: one API for sandboxes, and another for what is in each.

mod code;
mod connect;
mod copies;
mod files;
mod processes;
mod sandboxes;
mod watch;

use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use data_encoding::BASE64;
use firesteel_engine::Status;
use firesteel_platform::{Caller, Tokens, Use};
use serde_json::json;

use self::sandboxes::Settings;
pub use self::watch::Watchers;
use crate::App;
use crate::error::{Answer, ApiError, Code};
use crate::extract::{Who, caller};
use crate::seats::blocking;

pub const PREFIX: &str = "/e2b/";
/// `E2B_API_URL` ends with this, and `E2B_SANDBOX_URL` with the next.
pub const API: &str = "/e2b/api";
const INSIDE: &str = "/e2b/sandbox";

type Routes = Router<&'static App>;

pub fn routes() -> Routes {
    let inside = [processes::routes(), files::routes(), watch::routes(), code::routes()];
    let inside =
        inside.into_iter().fold(Routes::new().route("/health", get(check_health)), Routes::merge);
    Routes::new().nest(API, sandboxes::routes().merge(copies::routes())).nest(INSIDE, inside)
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The header of a sandbox's access token.
const ACCESS: &str = "x-access-token";
/// That of its traffic token, which is all that the clients send for contexts. It opens nothing else.
const TRAFFIC: &str = "e2b-traffic-access-token";

/// It is good for one header and one sandbox, for as long as the token with this key lasts.
fn sandbox_token(app: &App, kind: &str, key: &str, sandbox: &str) -> String {
    format!("{key}.{}", app.platform.signer.vouch(&format!("{kind} {key} {sandbox}")))
}

/// That of the token behind a request.
pub fn token_key(app: &App, route: &str, headers: &HeaderMap) -> Answer<String> {
    let vouched = || {
        let kind = if route.contains("/contexts") { TRAFFIC } else { ACCESS };
        let (key, tag) = header(headers, kind)?.split_once('.')?;
        let text = format!("{kind} {key} {}", header(headers, "e2b-sandbox-id")?);
        app.platform.signer.has_vouched(&text, tag).then(|| key.into())
    };
    match route.starts_with(API) {
        true => {
            header(headers, "x-api-key").map(Tokens::key).ok_or("this needs a token as its API key")
        }
        false => vouched().ok_or("this needs the sandbox's access token"),
    }
    .map_err(|reason| Code::Unauthorized.saying(reason))
}

/// Puts an error in the form that the client expects of the route.
pub async fn reword(request: Request, next: Next) -> Response {
    let is_call = request.uri().path().strip_prefix(INSIDE).is_some_and(connect::is_call);
    let is_stream = connect::is_stream(request.headers());
    let response = next.run(request).await;
    let Some(error) = response.extensions().get::<ApiError>() else { return response };
    let status = if error.code == Code::QuotaExceeded {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        error.code.status()
    };
    match is_call {
        true => connect::refusal(error, is_stream),
        false => (status, Json(json!({ "code": status.as_u16(), "message": error.message })))
            .into_response(),
    }
}

/// The clients look for these words.
fn not_running() -> ApiError {
    Code::BadGateway.saying("the sandbox was not found, or is not running")
}

/// The running sandbox that a request is for, and the user that it names.
struct Target {
    caller: Caller,
    sandbox: Use,
    user: Option<String>,
}

async fn enter(caller: &Caller, headers: &HeaderMap) -> Answer<Use> {
    let id = header(headers, "e2b-sandbox-id").unwrap_or_default();
    Ok(caller.tenant.known(id).filter(|it| it.id == id).ok_or_else(not_running)?.enter().await)
}

impl<S: Sync> FromRequestParts<S> for Target {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        let caller = caller(parts)?;
        let mut sandbox = enter(&caller, &parts.headers).await?;
        match (sandbox.record(|it| it.status.clone()), Settings::of(&sandbox)) {
            (Status::Running, _) => {}
            (Status::Asleep, settings) if settings.as_ref().is_none_or(|it| it.auto_resume) => {
                let caller = caller.clone();
                sandbox =
                    blocking(move || sandboxes::resume(&caller, &sandbox, None).map(|()| sandbox))
                        .await?;
            }
            _ => return Err(not_running()),
        }
        let login =
            header(&parts.headers, "authorization").and_then(|it| it.strip_prefix("Basic "));
        let login = login.and_then(|it| String::from_utf8(BASE64.decode(it.as_bytes()).ok()?).ok());
        Ok(Self { caller, sandbox, user: login.map(|it| it.trim_end_matches(':').into()) })
    }
}

async fn check_health(Who(caller): Who, headers: HeaderMap) -> Answer<StatusCode> {
    let sandbox = enter(&caller, &headers).await?;
    let is_running = blocking(move || {
        Ok(caller.tenant.look_at(&sandbox).is_ok()
            && sandbox.record(|it| it.status == Status::Running))
    });
    is_running.await?.then_some(StatusCode::NO_CONTENT).ok_or_else(not_running)
}
