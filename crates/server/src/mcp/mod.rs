//! The Model Context Protocol: tools for an agent, on standard streams or over HTTP.

mod excerpt;
mod owner;
mod tools;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::{Extension, Router};
use firesteel_host::Host;
use firesteel_platform::{Caller, Grant, Platform, Settings};
use rmcp::ServiceExt;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::net::TcpListener;

use self::owner::Owner;
pub use self::owner::{Places, clear};
use crate::api::previews::called;
use crate::auth::Pass;
use crate::error::Answer;
use crate::extract::{Who, small_body};
use crate::listen::{Peer, serve_tcp};
use crate::{App, Config, Shared};

/// What an agent gets, and how much of it.
#[derive(Clone)]
pub struct Limits {
    /// For a call that names none. It may be a template.
    pub image: String,
    pub sandboxes: usize,
    pub command_time: Duration,
    pub sandbox_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let [command_time, sandbox_time] = [600, 3600].map(Duration::from_secs);
        Self { image: "python:3.13-slim".into(), sandboxes: 8, command_time, sandbox_time }
    }
}

/// It keeps nothing between two requests. What a token has made is found by its label.
pub(crate) async fn answer(
    State(app): Shared,
    Who(caller): Who,
    Extension(pass): Extension<Pass>,
    Extension(peer): Extension<Peer>,
    request: Request,
) -> Answer<Response> {
    let (parts, body) = request.into_parts();
    let (name, called) = (
        format!("{:.12}", pass.key.as_deref().unwrap_or("socket")),
        called(peer, &parts.headers).map(String::from),
    );
    let owner = Owner { app, caller, name, called, limits: Limits::default() };
    // A page cannot use DNS rebinding against a listener that needs a token.
    let mut config = StreamableHttpServerConfig::default().disable_allowed_hosts();
    (config.legacy_session_mode, config.json_response) = (false, true);
    let service = StreamableHttpService::new(
        move || Ok(owner.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    let request = Request::from_parts(parts, Body::from(small_body(body).await?));
    Ok(service.handle(request).await.map(Body::new))
}

/// Who an agent on standard streams is.
pub struct Agent {
    /// What [`clear`] takes.
    pub name: String,
    pub tenant: String,
    pub grant: Grant,
    pub limits: Limits,
}

/// Returns when stdin ends.
pub fn serve(home: &Path, host: Host, settings: Settings, agent: Agent) -> Result<()> {
    agent.grant.policy.check()?;
    let app = App::new(home, Platform::transient(home, host, settings)?, Config::default())?;
    let caller = Caller::new(app.platform, app.platform.tenant(&agent.tenant)?, agent.grant);
    crate::block_on(async {
        // With no routes, it serves only previews.
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let called = Some(listener.local_addr()?.to_string());
        tokio::spawn(serve_tcp(app, Router::new(), listener, None));
        let owner = Owner { app, caller, name: agent.name, called, limits: agent.limits };
        owner.serve(rmcp::transport::stdio()).await?.waiting().await?;
        Ok(())
    })
}
