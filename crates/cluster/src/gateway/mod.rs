//! A gateway: the API of all nodes at one address. It stores nothing, and any number can run side by side.

mod create;
mod events;
mod forward;
mod listings;
mod locate;
mod members;
mod route;
mod stores;
mod templates;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use firesteel_platform::{Signer, Token};
use firesteel_proto::{ByteSize, lock};
use firesteel_server::extension::{PATIENCE, Skipped, accept_all, acceptor, http, say, tune};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::kubernetes::{Kubernetes, Objects};
use crate::peers::Peers;

/// After SIGTERM, for the requests that have no answer yet. Kubernetes allows 30 seconds.
const GRACE: Duration = Duration::from_secs(25);

pub struct Config {
    pub namespace: Option<String>,
    pub listen: SocketAddr,
    pub secrets: PathBuf,
    pub tls: Option<(PathBuf, PathBuf)>,
    pub plain_http: bool,
    pub preview_domain: Option<String>,
    pub max_upload: ByteSize,
}

struct Gateway {
    config: Config,
    peers: Peers,
    signer: Signer,
    members: Mutex<members::Members>,
    tokens: Mutex<BTreeMap<String, Arc<Token>>>,
    templates: Mutex<templates::Templates>,
    resources: Objects,
    /// Whether all Leases, all tokens and all templates have been read once.
    is_listed: watch::Sender<[bool; 3]>,
    unanswered: AtomicUsize,
}

/// Returns at SIGINT or SIGTERM.
pub fn serve(config: Config) -> Result<()> {
    ensure!(
        config.tls.is_some() || config.plain_http || config.listen.ip().is_loopback(),
        "tokens would reach {} in the clear; give --tls-cert and --tls-key, or --plain-http behind a proxy",
        config.listen
    );
    let tls = config.tls.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose()?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    firesteel_server::block_on(async {
        let [mut interrupt, mut terminate] =
            [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        let gateway = Gateway::start(config).await?;
        tokio::select! {
            failed = gateway.listen(tls) => failed?,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        let began = Instant::now();
        while gateway.unanswered.load(SeqCst) > 0 && began.elapsed() < GRACE {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    })
}

/// It is counted for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(counter: &'a AtomicUsize) -> Self {
        counter.fetch_add(1, SeqCst);
        Self(counter)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Gateway {
    async fn start(config: Config) -> Result<&'static Self> {
        let (peers, cluster) =
            (Peers::open(&config.secrets)?, Kubernetes::find(config.namespace.clone()).await?);
        let (members, tokens, templates, is_listed, unanswered) = Default::default();
        let (signer, resources) = (Signer::new(&peers.signing_key()), cluster.templates());
        let gateway: &'static Self = Box::leak(Box::new(Self {
            config,
            peers,
            signer,
            members,
            tokens,
            templates,
            resources,
            is_listed,
            unanswered,
        }));
        crate::tokens::follow(&cluster, move |all| {
            *lock(&gateway.tokens) = all.into_iter().map(|(key, it)| (key, it.into())).collect();
            gateway.is_listed.send_modify(|it| it[0] = true);
        });
        gateway.follow_members(&cluster);
        gateway.follow_templates();
        Ok(gateway)
    }

    async fn listen(&'static self, tls: Option<TlsAcceptor>) -> Result<()> {
        self.is_listed.subscribe().wait_for(|it| *it == [true; 3]).await?;
        let address = self.config.listen;
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        say("info", &format!("listening on {scheme}://{}", listener.local_addr()?));
        let serve = |(stream, _): (TcpStream, _)| {
            let tls = tls.clone();
            async move {
                match (tune(&stream), tls) {
                    (Err(_), _) => {}
                    (_, None) => self.converse(stream).await,
                    (_, Some(tls)) => {
                        if let Ok(Ok(stream)) =
                            tokio::time::timeout(PATIENCE, tls.accept(stream)).await
                        {
                            self.converse(stream).await;
                        }
                    }
                }
            }
        };
        accept_all(|context| listener.poll_accept(context), serve).await;
        Ok(())
    }

    async fn converse(&'static self, stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        let answer = service_fn(move |request: hyper::Request<hyper::body::Incoming>| async move {
            let _counted = Counted::new(&self.unanswered);
            let request = request.map(|body| Body::new(Skipped::new(Body::new(body))));
            Ok::<_, Infallible>(Box::pin(self.answer(request)).await)
        });
        // What goes wrong here, the peer has done.
        let _ = http().serve_connection(TokioIo::new(stream), answer).with_upgrades().await;
    }
}
