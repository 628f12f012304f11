//! What makes a server a node of a cluster, and the parts that it shares with gateways.

use anyhow::Result;
use axum::extract::Request;
use axum::response::Response;
use firesteel_platform::{NewSandbox, Platform, Sandbox, Tenant};
use futures_util::future::BoxFuture;

use crate::App;
pub use crate::auth::bearer;
pub use crate::bodies::{Skipped, arriving, download, reader};
pub use crate::error::{Answer, ApiError, Code};
pub use crate::extract::small_body;
pub use crate::journal::say;
pub use crate::listen::{PATIENCE, accept_all, http, tune};
pub use crate::preview::{Address as PreviewAddress, end_to_end};
pub use crate::seats::blocking;
pub use crate::tls::{NODE_NAME, acceptor, provider, trust_nodes};

pub trait Extension: Sync {
    /// Called on the runtime, before the first request.
    fn start(&'static self, platform: &'static Platform) -> Result<()>;

    /// Sees each request first, and may answer it.
    fn intercept<'a>(&'static self, request: &'a mut Request) -> BoxFuture<'a, Option<Response>>;

    /// Makes a new sandbox with failover safe from the loss of this host, or removes it.
    fn insure(&'static self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()>;
}

/// Who sees to the failover that is wished for, if any is.
pub(crate) fn insurer(app: &App, wish: &NewSandbox) -> Answer<Option<&'static dyn Extension>> {
    let lacking = || Code::InvalidRequest.saying("failover needs a cluster");
    wish.failover_seconds.map(|_| app.config.extension.ok_or_else(lacking)).transpose()
}

/// Runs a build that nobody watches. Its error has the last of its output.
pub fn unwatched<T>(build: impl FnOnce(&dyn firesteel_build::Observer) -> Result<T>) -> Result<T> {
    let (progress, _cancel) = crate::progress::watch();
    progress.explain(build(&progress))
}
