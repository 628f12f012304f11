//! Who is calling, and whether they may. Every route but the two open ones passes here.

use std::task::Poll;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use firesteel_host::LOCAL_TENANT;
use firesteel_platform::{Caller, Scope, Tokens};
use futures_util::{FutureExt, StreamExt, stream};

use crate::error::{Answer, Code};
use crate::journal::Entry;
use crate::listen::Peer;
use crate::seats::{SEAT, Seat, blocking};
use crate::{App, Shared, e2b};

const BETWEEN_CHECKS: Duration = Duration::from_secs(1);

/// A request that has been let in.
#[derive(Clone)]
pub struct Pass {
    /// Without one, it is this user, on the socket.
    pub token: Option<String>,
    /// What that token is stored under.
    pub key: Option<String>,
    pub seat: Seat,
}

impl Pass {
    /// Returns when its token has expired or has been revoked.
    pub async fn lapsed(self, app: &App) {
        let Some(key) = &self.key else { return std::future::pending().await };
        loop {
            tokio::time::sleep(BETWEEN_CHECKS).await;
            if app
                .platform
                .tokens
                .find(key)
                .is_ok_and(|found| found.is_none_or(|it| it.has_expired()))
            {
                return;
            }
        }
    }
}

/// That of the engine's own route depends on each request to it.
fn scope_of(method: &Method, route: &str) -> Scope {
    let is_reading = method == Method::GET || method == Method::HEAD;
    let mut parts = route.split('/').skip(2);
    match (parts.next(), parts.nth(1)) {
        _ if route == "/metrics" => Scope::Metrics,
        _ if !route.starts_with("/v1/") => Scope::Run,
        (Some("sandboxes"), Some("migrate")) => Scope::Manage,
        (Some("sandboxes"), Some(_)) => Scope::Run,
        (_, None) if is_reading => Scope::Read,
        (Some("sandboxes" | "snapshots" | "disks"), _) => Scope::Run,
        _ => Scope::Manage,
    }
}

pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret.trim())
}

async fn identify(
    app: &'static App,
    route: &str,
    headers: &HeaderMap,
    peer: Peer,
) -> Answer<(Caller, Pass)> {
    let key = match route.starts_with(e2b::PREFIX) {
        true => Some(e2b::token_key(app, route, headers)?),
        false => bearer(headers).map(Tokens::key),
    };
    let (token, tenant, grant) =
        match key.as_ref().map(|key| app.platform.tokens.find(key)).transpose()? {
            None if peer == Peer::Owner && !headers.contains_key(header::AUTHORIZATION) => {
                (None, LOCAL_TENANT.into(), app.config.grant.clone())
            }
            None => {
                return Err(Code::Unauthorized.saying(
                    "this needs `Authorization: Bearer TOKEN`; `firesteel token create` makes one",
                ));
            }
            Some(None) => {
                return Err(Code::Unauthorized.saying("the token is unknown, or has been revoked"));
            }
            Some(Some(token)) if token.has_expired() => {
                return Err(Code::Expired.saying("the token has expired"));
            }
            Some(Some(token)) => (Some(token.name), token.tenant, token.grant),
        };
    let seat = app.seats.take(&tenant, false)?;
    let tenant = match app.platform.known_tenant(&tenant) {
        Some(known) => known,
        None => blocking(move || app.platform.tenant(&tenant)).await?,
    };
    Ok((Caller::new(app.platform, tenant, grant), Pass { token, key, seat }))
}

/// A stream ends with an error when its token lapses, so that what is cut short does not pass for whole.
fn until_lapsed(app: &'static App, pass: Pass, body: Body) -> Body {
    if body.size_hint().exact().is_some() {
        return body;
    }
    let (mut chunks, mut lapsed) = (body.into_data_stream(), Box::pin(pass.lapsed(app).fuse()));
    Body::from_stream(stream::poll_fn(move |context| match lapsed.poll_unpin(context) {
        Poll::Ready(()) => Poll::Ready(Some(Err(axum::Error::new("the token has lapsed")))),
        Poll::Pending => chunks.poll_next_unpin(context),
    }))
}

pub async fn admit(
    State(app): Shared,
    route: MatchedPath,
    mut request: Request,
    next: Next,
) -> Response {
    let (began, peer) =
        (Instant::now(), request.extensions().get().copied().unwrap_or(Peer::Other));
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let (scope, identity) = (
        scope_of(&method, route.as_str()),
        identify(app, route.as_str(), request.headers(), peer).await,
    );
    // It is written even if the caller goes away first.
    let mut entry = Entry::new(
        app,
        peer,
        identity.as_ref().ok(),
        method.as_str(),
        uri.path(),
        scope != Scope::Read && scope != Scope::Metrics,
    );
    let response = match identity.and_then(|it| Ok(it.0.grant.require(scope).map(|()| it)?)) {
        Err(error) => error.into_response(),
        Ok((caller, pass)) => {
            request.extensions_mut().insert(caller);
            request.extensions_mut().insert(pass.clone());
            let response = SEAT.scope(pass.seat.clone(), next.run(request)).await;
            response.map(|body| until_lapsed(app, pass, body))
        }
    };
    entry.ended(&response);
    app.metrics.request(method.as_str(), route.as_str(), response.status(), began.elapsed());
    response
}
