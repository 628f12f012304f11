//! The HTTP API, and its client. It turns requests into calls of the platform and the engine, and has no
//! life cycle of its own.

mod api;
mod auth;
mod bodies;
mod client;
mod e2b;
mod error;
pub mod extension;
mod extract;
mod idempotency;
mod journal;
mod listen;
pub mod mcp;
mod metrics;
mod moves;
mod preview;
mod progress;
mod seats;
mod tls;
mod tunnel;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use firesteel_host::Host;
use firesteel_platform::{Grant, Platform, Settings};
use firesteel_proto::ByteSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use crate::api::builds::{BuildEvent, BuildRequest};
pub use crate::api::document;
pub use crate::client::{Client, escape};
pub use crate::journal::complain;
pub use crate::moves::{Moved, destination, migrate, settle};

#[derive(Default)]
pub struct Config {
    pub socket: PathBuf,
    pub listen: Vec<SocketAddr>,
    /// A chain of certificates, and its key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Whether an address beyond loopback may do without TLS.
    pub plain_http: bool,
    /// By which browsers reach it.
    pub public_url: Option<String>,
    pub preview_domain: Option<String>,
    pub max_upload: ByteSize,
    /// The servers to which callers may have their sandboxes sent.
    pub peers: Vec<String>,
    /// For a caller on the socket who has no token.
    pub grant: Grant,
    pub extension: Option<&'static dyn extension::Extension>,
}

struct App {
    platform: &'static Platform,
    config: Config,
    /// For uploads, and emptied at each start.
    scratch: PathBuf,
    journal: journal::Journal,
    metrics: metrics::Metrics,
    replays: idempotency::Replays,
    seats: seats::Seats,
    uploads: api::uploads::Uploads,
    watchers: e2b::Watchers,
    places: mcp::Places,
}

impl App {
    fn new(home: &Path, platform: &'static Platform, config: Config) -> Result<&'static Self> {
        let folder = firesteel_platform::folder(home);
        let (journal, metrics) =
            (journal::Journal::open(folder.join("audit.log"))?, metrics::Metrics::new());
        let (scratch, (replays, seats, uploads, watchers, places)) =
            (folder.join("tmp"), Default::default());
        Ok(Box::leak(Box::new(Self {
            platform,
            config,
            scratch,
            journal,
            metrics,
            replays,
            seats,
            uploads,
            watchers,
            places,
        })))
    }
}

pub fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(2 * listen::MOST_CONNECTIONS)
        .enable_all()
        .build()?;
    let done = runtime.block_on(work);
    runtime.shutdown_background();
    done
}

type Shared = axum::extract::State<&'static App>;

/// Returns at SIGINT or SIGTERM.
pub fn serve(home: &Path, host: Host, config: Config, settings: Settings) -> Result<()> {
    for address in config.listen.iter().filter(|it| !it.ip().is_loopback()) {
        ensure!(
            config.tls.is_some() || config.plain_http,
            "tokens would reach {address} in the clear; give --tls-cert and --tls-key, or --plain-http behind a proxy"
        );
    }
    config.grant.policy.check()?;
    let tls = config.tls.as_ref().map(|(chain, key)| tls::acceptor(chain, key)).transpose()?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let app = App::new(home, Platform::start(home, host, settings)?, config)?;
    let _ = std::fs::remove_dir_all(&app.scratch);
    fs_err::create_dir_all(&app.scratch)?;
    moves::look_after(app.platform);
    block_on(listen::run(app, tls)).and(app.platform.stop())
}
