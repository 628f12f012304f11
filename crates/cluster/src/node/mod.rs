//! A server as a node of a cluster.

mod drain;
mod failover;
mod heartbeat;
mod images;
mod mirror;
mod orders;
mod witness;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use firesteel_platform::{Platform, Sandbox, Settings, Signer, Tenant};
use firesteel_proto::{ByteSize, lock};
use firesteel_server::complain;
use firesteel_server::extension::{Code, Extension};
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::hints::Hints;
use crate::kubernetes::Kubernetes;
use crate::peers::{HEADER, Peers};
use crate::report::Report;

pub struct Config {
    /// That of its Node.
    pub name: String,
    pub address: String,
    pub secrets: PathBuf,
    pub lease: Duration,
}

struct Node {
    config: Config,
    peers: Peers,
    /// For files that have no name.
    scratch: PathBuf,
    keep_memory: ByteSize,
    keep_disk: ByteSize,
    platform: OnceLock<&'static Platform>,
    /// All but its sandboxes.
    report: Mutex<Report>,
    tenure: Mutex<heartbeat::Tenure>,
    /// Has the Lease written at once.
    news: Notify,
    wards: failover::Wards,
    witness: witness::Witness,
    /// What gateways have asked it to remember.
    notes: Mutex<Hints<String>>,
}

/// Makes the server that is started with `server` a node.
pub fn join(
    home: &Path,
    config: Config,
    settings: &Settings,
    server: &mut firesteel_server::Config,
) -> Result<()> {
    ensure!(server.tls.is_none(), "a node's certificate is the one in --cluster-secrets");
    ensure!(!server.listen.is_empty(), "a node needs --listen");
    let is_address = config.address.parse::<axum::http::uri::Authority>();
    ensure!(is_address.is_ok_and(|it| it.port().is_some()), "a node's address is HOST:PORT");
    let (peers, witness) = (Peers::open(&config.secrets)?, witness::Witness::place(home)?);
    Signer::install(home, &peers.signing_key())?;
    server.tls = Some((config.secrets.join("tls.crt"), config.secrets.join("tls.key")));
    let report = Report {
        address: config.address.clone(),
        lease_seconds: config.lease.as_secs(),
        trouble: Some("it is starting".into()),
        cpus: thread::available_parallelism()?.get() as u32,
        ..Report::default()
    };
    let (platform, tenure, news, wards, notes) = Default::default();
    let (&Settings { keep_memory, keep_disk, .. }, report) = (settings, report.into());
    let node = Node {
        config,
        peers,
        scratch: home.into(),
        witness,
        keep_memory,
        keep_disk,
        platform,
        report,
        tenure,
        news,
        wards,
        notes,
    };
    server.extension = Some(Box::leak(Box::new(node)));
    Ok(())
}

impl Node {
    fn platform(&self) -> &'static Platform {
        self.platform.get().expect("it has started")
    }

    /// The time between two renewals of a lease.
    fn beat(&self) -> Duration {
        self.config.lease / 3
    }

    fn is_draining(&self) -> bool {
        lock(&self.report).is_draining
    }

    fn every(
        &'static self,
        pause: Duration,
        mut work: impl FnMut() -> Result<()> + Send + 'static,
    ) {
        thread::spawn(move || {
            loop {
                work().unwrap_or_else(|error| complain(&error));
                thread::sleep(pause);
            }
        });
    }
}

impl Extension for Node {
    fn start(&'static self, platform: &'static Platform) -> Result<()> {
        let runtime = Handle::current();
        let cluster = tokio::task::block_in_place(|| runtime.block_on(Kubernetes::find(None)))?;
        self.platform.get_or_init(|| platform);
        self.mirror(&cluster);
        self.announce(&cluster);
        self.keep_wards();
        let leases = cluster.leases();
        self.every(Duration::from_secs(1), move || self.drain(&runtime, &leases));
        Ok(())
    }

    fn intercept<'a>(&'static self, request: &'a mut Request) -> BoxFuture<'a, Option<Response>> {
        Box::pin(async move {
            let answer = match self.peers.unseal(&request.headers_mut().remove(HEADER)?) {
                Some(order) => self.obey(order).await,
                None => Err(Code::Unauthorized.saying("this order is not from the node's cluster")),
            };
            answer.unwrap_or_else(|error| Some(error.into_response()))
        })
    }

    fn insure(&'static self, tenant: &Tenant, sandbox: &Sandbox) -> Result<()> {
        self.adopt(tenant, sandbox).inspect_err(|_| drop(tenant.remove(sandbox)))
    }
}
