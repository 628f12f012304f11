//! The socket, the TCP listeners, and each connection to them.

use std::convert::Infallible;
use std::fs::{File, Permissions};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use crate::bodies::Skipped;
use crate::journal::say;
use crate::{App, api, preview};

/// For each listener.
pub const MOST_CONNECTIONS: usize = 4096;
/// For the handshake and for each request's head, and so also between two requests.
pub const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_HEAD: usize = 256 << 10;
/// A peer that has acknowledged nothing for this long has gone.
const SILENCE: Duration = Duration::from_secs(60);

/// The URL of the first TCP listener.
pub static FIRST_URL: OnceLock<String> = OnceLock::new();

#[derive(Clone, Copy, PartialEq)]
pub enum Peer {
    /// On the socket, the server's own user or root.
    Owner,
    Other,
    Tcp(SocketAddr),
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Tcp(address) = self { address.fmt(f) } else { f.write_str("socket") }
    }
}

/// A path to the same place that is short enough for a socket, while the file is open.
pub fn short_path(path: &Path) -> io::Result<(PathBuf, File)> {
    let path = std::path::absolute(path)?;
    let folder = File::open(path.parent().unwrap_or(&path))?;
    Ok((
        Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd()))
            .join(path.file_name().unwrap_or_default()),
        folder,
    ))
}

async fn bind_socket(path: &Path) -> Result<UnixListener> {
    let (short, _folder) = short_path(path)?;
    if let Ok(found) = short.symlink_metadata() {
        ensure!(
            found.file_type().is_socket() && UnixStream::connect(&short).await.is_err(),
            "it is in use"
        );
        std::fs::remove_file(&short)?;
    }
    let listener = UnixListener::bind(&short)?;
    std::fs::set_permissions(&short, Permissions::from_mode(0o600))?;
    Ok(listener)
}

pub fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, SILENCE / 2)?;
    Ok(sockopt::set_tcp_keepintvl(stream, SILENCE / 18)?)
}

async fn converse(
    app: &'static App,
    router: Router,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: Peer,
) {
    let answer = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        let (mut request, mut router) =
            (request.map(|body| Body::new(Skipped::new(Body::new(body)))), router.clone());
        request.extensions_mut().insert(peer);
        async move {
            if let Some(extension) = app.config.extension
                && let Some(response) = extension.intercept(&mut request).await
            {
                return Ok(response);
            }
            match preview::Address::of(app, &request) {
                Some(address) => Ok::<_, Infallible>(
                    preview::forward(app, address, request).await.into_response(),
                ),
                None => router.call(request).await,
            }
        }
    });
    // What goes wrong here, the peer has done.
    let _ = http().serve_connection(TokioIo::new(stream), answer).with_upgrades().await;
}

pub fn http() -> hyper::server::conn::http1::Builder {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(LONGEST_HEAD);
    http
}

/// Gives each connection a task, and waits while there are too many.
pub async fn accept_all<S, F: Future<Output = ()> + Send + 'static>(
    accept: impl Fn(&mut task::Context<'_>) -> Poll<io::Result<S>>,
    serve: impl Fn(S) -> F,
) {
    let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        match std::future::poll_fn(&accept).await {
            Ok(stream) => drop(tokio::spawn(serve(stream).map(|()| drop(seat)))),
            Err(error) => {
                say("error", &format!("cannot take a connection: {error}"));
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

pub async fn serve_tcp(
    app: &'static App,
    router: Router,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
) {
    let serve = |(stream, address): (TcpStream, SocketAddr)| {
        let (router, tls, peer) = (router.clone(), tls.clone(), Peer::Tcp(address));
        async move {
            match (tune(&stream), tls) {
                (Err(_), _) => {}
                (_, None) => converse(app, router, stream, peer).await,
                (_, Some(tls)) => {
                    if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await
                    {
                        converse(app, router, stream, peer).await;
                    }
                }
            }
        }
    };
    accept_all(|context| listener.poll_accept(context), serve).await;
}

async fn serve_socket(app: &'static App, router: Router, listener: UnixListener) {
    let serve = |(stream, _): (UnixStream, _)| {
        let is_owner = stream
            .peer_cred()
            .is_ok_and(|it| [rustix::process::geteuid().as_raw(), 0].contains(&it.uid()));
        converse(app, router.clone(), stream, if is_owner { Peer::Owner } else { Peer::Other })
    };
    accept_all(|context| listener.poll_accept(context), serve).await;
}

pub async fn run(app: &'static App, tls: Option<TlsAcceptor>) -> Result<()> {
    let (router, path, mut urls) = (api::router(app), &app.config.socket, Vec::new());
    let [mut interrupt, mut terminate] =
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    app.config.extension.map(|it| it.start(app.platform)).transpose()?;
    for address in &app.config.listen {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        urls.push(format!(
            "{}://{}",
            if tls.is_some() { "https" } else { "http" },
            listener.local_addr()?
        ));
        FIRST_URL.get_or_init(|| urls[0].clone());
        tokio::spawn(serve_tcp(app, router.clone(), listener, tls.clone()));
    }
    tokio::spawn(serve_socket(
        app,
        router,
        bind_socket(path).await.with_context(|| format!("cannot listen on {}", path.display()))?,
    ));
    urls.push(format!("unix://{}", path.display()));
    say("info", &format!("listening on {}", urls.join(" ")));
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    Ok(fs_err::remove_file(path)?)
}
