//! Passes requests for preview URLs on to a port in a sandbox.
//!
//! By path, all previews have the API's origin. So a page there gets an origin of its own from
//! `Content-Security-Policy: sandbox`, and no cookie passes either way.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, Version};
use axum::response::{IntoResponse, Redirect, Response};
use firesteel_platform::{Caller, Grant, TOKEN_PREFIX};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;

use crate::App;
use crate::error::{Answer, Code};
use crate::extract::awake;
use crate::seats::{SEAT, blocking};

pub const PREFIX: &str = "/previews/";
const SANDBOX: &str = "sandbox allow-downloads allow-forms allow-modals allow-pointer-lock allow-popups allow-scripts";
/// RFC 9110, section 7.6.1.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];
/// Each would act on more than the one preview.
const ORIGIN_WIDE: [&str; 8] = [
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "reporting-endpoints",
    "service-worker-allowed",
    "strict-transport-security",
    "set-cookie2",
];

pub struct Address {
    pub token: String,
    /// The path and the query, as the guest is to see them.
    rest: String,
    by_path: bool,
}

impl Address {
    pub(crate) fn of(app: &App, request: &Request) -> Option<Self> {
        Self::within(app.config.preview_domain.as_ref(), request)
    }

    pub fn within(domain: Option<&String>, request: &Request) -> Option<Self> {
        let whole = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let subdomain = domain.and_then(|domain| {
            let host = request
                .headers()
                .get(header::HOST)?
                .to_str()
                .ok()?
                .split(':')
                .next()?
                .to_ascii_lowercase();
            Some(host.trim_end_matches('.').strip_suffix(domain)?.strip_suffix('.')?.to_owned())
        });
        if let Some(token) = subdomain {
            return Some(Self { token, rest: whole.into(), by_path: false });
        }
        let after = whole.strip_prefix(PREFIX)?;
        let (token, rest) = after.split_at(after.find(['/', '?']).unwrap_or(after.len()));
        Some(Self { token: token.into(), rest: rest.into(), by_path: true })
    }
}

fn retain(headers: &mut HeaderMap, name: HeaderName, keep: impl Fn(&str) -> bool) {
    let kept = Vec::from_iter(
        headers
            .get_all(&name)
            .iter()
            .filter(|it| keep(&String::from_utf8_lossy(it.as_bytes())))
            .cloned(),
    );
    headers.remove(&name);
    kept.into_iter().for_each(|value| _ = headers.append(&name, value));
}

/// Drops what is for one hop alone. A wish for another protocol stays, if it `may_upgrade`.
pub fn end_to_end(headers: &mut HeaderMap, may_upgrade: bool) {
    let upgrade = headers.get(header::UPGRADE).filter(|_| may_upgrade).cloned();
    let named = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(HeaderValue::to_str)
        .flat_map(|list| list.split(','));
    let named = Vec::from_iter(named.map(|name| name.trim().to_owned()));
    named.iter().map(|it| &**it).chain(HOP_BY_HOP).for_each(|name| _ = headers.remove(name));
    if let Some(protocol) = upgrade {
        headers.extend([
            (header::UPGRADE, protocol),
            (header::CONNECTION, HeaderValue::from_static("upgrade")),
        ]);
    }
}

fn to_guest(app: &App, address: &Address, port: u16, request: &mut Request) -> anyhow::Result<()> {
    (*request.uri_mut(), *request.version_mut()) = (address.rest.parse()?, Version::HTTP_11);
    let headers = request.headers_mut();
    end_to_end(headers, true);
    retain(headers, header::AUTHORIZATION, |value| !value.contains(TOKEN_PREFIX));
    retain(headers, header::COOKIE, |_| !address.by_path);
    // It could name another preview.
    retain(headers, header::REFERER, |value| value.contains(&address.token));
    // Development servers answer only to their own name.
    if let Some(host) = headers.insert(header::HOST, format!("localhost:{port}").parse()?) {
        headers.insert("x-forwarded-host", host);
    }
    let is_secure = app
        .config
        .public_url
        .as_ref()
        .map_or(app.config.tls.is_some(), |url| url.starts_with("https:"));
    headers.insert(
        "x-forwarded-proto",
        HeaderValue::from_static(if is_secure { "https" } else { "http" }),
    );
    if address.by_path {
        headers.insert("x-forwarded-prefix", format!("{PREFIX}{}", address.token).parse()?);
    }
    Ok(())
}

fn from_guest(address: &Address, port: u16, headers: &mut HeaderMap, is_upgrade: bool) {
    end_to_end(headers, is_upgrade);
    ORIGIN_WIDE.into_iter().for_each(|name| _ = headers.remove(name));
    let names_domain = |cookie: &str| {
        cookie.split(';').skip(1).any(|it| it.trim().to_ascii_lowercase().starts_with("domain"))
    };
    retain(headers, header::SET_COOKIE, |cookie| !address.by_path && !names_domain(cookie));
    headers.insert(
        header::REFERRER_POLICY,
        HeaderValue::from_static(if address.by_path { "no-referrer" } else { "same-origin" }),
    );
    let (prefix, own) = (
        if address.by_path { format!("{PREFIX}{}", address.token) } else { String::new() },
        format!("http://localhost:{port}"),
    );
    let location = headers
        .get(header::LOCATION)
        .and_then(|it| it.to_str().ok())
        .map(|it| it.strip_prefix(&own).unwrap_or(it));
    let location = location.filter(|it| {
        it.starts_with('/')
            && !it.starts_with("//")
            && !(address.by_path && it.starts_with(&prefix))
    });
    if let Some(Ok(value)) = location.map(|path| format!("{prefix}{path}").parse()) {
        headers.insert(header::LOCATION, value);
    }
    if address.by_path {
        headers.append(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(SANDBOX));
    } else {
        headers.insert("origin-agent-cluster", HeaderValue::from_static("?1"));
    }
}

pub async fn forward(
    app: &'static App,
    address: Address,
    mut request: Request,
) -> Answer<Response> {
    let missing = || Code::NotFound.saying("there is no such preview");
    let preview = app.platform.signer.verify(&address.token).ok_or_else(missing)?;
    if preview.has_expired() {
        return Err(Code::Forbidden.saying("this preview URL has expired"));
    }
    if !address.rest.starts_with('/') {
        return Ok(Redirect::permanent(&format!("{PREFIX}{}/{}", address.token, address.rest))
            .into_response());
    }
    let tenant = app
        .platform
        .tenants()
        .into_iter()
        .find(|it| preview.is_of(&it.name))
        .ok_or_else(missing)?;
    let sandbox =
        tenant.known(&preview.sandbox).filter(|it| it.id == preview.sandbox).ok_or_else(missing)?;
    let (seat, caller) =
        (app.seats.take(&tenant.name, true)?, Caller::new(app.platform, tenant, Grant::default()));
    let sandbox = awake(caller.clone(), sandbox.enter().await).await?;
    let (handle, port) = (sandbox.handle.clone(), preview.port);
    to_guest(app, &address, port, &mut request)
        .map_err(|_| Code::InvalidRequest.saying("the path is not valid"))?;
    let pass_on = async {
        let socket =
            SEAT.scope(seat.clone(), blocking(move || caller.engine().dial(&handle, port))).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(crate::tunnel::unblocked(socket)?))
                .await?;
        tokio::spawn(connection.with_upgrades());
        let near = hyper::upgrade::on(&mut request);
        let (mut response, kept) = (sender.send_request(request).await?, Arc::new((seat, sandbox)));
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgrade {
            let (far, kept) = (hyper::upgrade::on(&mut response), kept.clone());
            tokio::spawn(async move {
                let (near, far) = tokio::try_join!(near, far)?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut TokioIo::new(far))
                    .await?;
                drop(kept);
                anyhow::Ok(())
            });
        }
        from_guest(&address, port, response.headers_mut(), is_upgrade);
        *response.version_mut() = Version::HTTP_11;
        anyhow::Ok(response.map(|body| Body::new(body.map_frame(move |frame| (frame, &kept).0))))
    };
    pass_on.await.map_err(|error| Code::BadGateway.saying(format_args!("{error:#}")))
}
