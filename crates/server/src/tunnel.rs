//! `/v1/engine`: one request of the command line's engine, and the stream that follows it.
//!
//! After the upgrade, the client sends the request's frame. All else from it comes in chunks, each after its
//! 32-bit length. An empty one says that no more will come, so that closing always means that the client has gone.

use std::io;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use firesteel_engine::Access;
use firesteel_platform::{Caller, Scope};
use firesteel_proto::agent::CHUNK;
use firesteel_proto::frame::{self, MAX_FRAME};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::auth::Pass;
use crate::error::{Answer, Code};
use crate::extract::Who;
use crate::journal::Entry;
use crate::listen::Peer;
use crate::seats::{SEAT, blocking};
use crate::{App, Shared};

pub const PATH: &str = "/v1/engine";
pub const PROTOCOL: &str = concat!("firesteel/", env!("CARGO_PKG_VERSION"));
const PATIENCE: Duration = Duration::from_secs(10);

pub fn unblocked(socket: std::os::unix::net::UnixStream) -> io::Result<UnixStream> {
    socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket))
}

/// With its length.
async fn read_frame(input: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let length = input.read_u32_le().await?;
    ensure!(length as usize <= MAX_FRAME, "the request is too long");
    let mut frame = length.to_le_bytes().to_vec();
    input.take(length.into()).read_to_end(&mut frame).await?;
    Ok(frame)
}

pub async fn open(
    State(app): Shared,
    Who(caller): Who,
    Extension(pass): Extension<Pass>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
) -> Answer<impl IntoResponse> {
    if request.headers().get(header::UPGRADE).is_none_or(|it| it != PROTOCOL) {
        return Err(Code::InvalidRequest.saying(format_args!(
            "this server is {PROTOCOL}, and serves a command line of the same version"
        )));
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let stream = upgrade.await?;
        tokio::select! {
            served = SEAT.scope(pass.seat.clone(), serve(app, (caller, pass.clone()), peer, stream)) => served,
            () = pass.lapsed(app) => Ok(()),
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)],
    ))
}

async fn serve(app: &'static App, who: (Caller, Pass), peer: Peer, stream: Upgraded) -> Result<()> {
    let (mut input, mut output) = tokio::io::split(TokioIo::new(stream));
    let request: firesteel_engine::Request =
        frame::receive(&timeout(PATIENCE, read_frame(&mut input)).await??[..])?;
    let scope = match request.access() {
        Access::List => Scope::Read,
        Access::Vms => Scope::Run,
        Access::Stores => Scope::Manage,
    };
    let mut entry = Entry::new(app, peer, Some(&who), &request.name(), PATH, scope != Scope::Read);
    let (caller, _pass) = who;
    let allowed = caller.grant.require(scope);
    entry.error = allowed.is_err().then_some(Code::Forbidden);
    drop(entry);
    let _used =
        match request.uses().and_then(|vm| caller.tenant.known(vm)).filter(|_| allowed.is_ok()) {
            Some(sandbox) => Some(sandbox.enter().await),
            None => None,
        };
    let (from_engine, mut to_engine) =
        unblocked(blocking(move || caller.engine().relay(allowed.map(|()| request))).await?)?
            .into_split();
    let inwards = async {
        let mut chunk = Vec::new();
        while let Ok(length) = input.read_u32_le().await
            && length as usize <= CHUNK
        {
            chunk.resize(length as usize, 0);
            input.read_exact(&mut chunk).await?;
            // If the engine has hung up, its last words say why.
            let _ = if length == 0 {
                to_engine.shutdown().await
            } else {
                to_engine.write_all(&chunk).await
            };
        }
        anyhow::Ok(())
    };
    let outwards = async {
        let _ = tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK, from_engine), &mut output)
            .await;
        output.shutdown().await?;
        // To close with unread input would reset the connection, and could lose those words.
        tokio::time::sleep(PATIENCE).await;
        Ok(())
    };
    tokio::select! {
        ended = inwards => ended,
        ended = outwards => ended,
    }
}

/// The client's end: joins the socket that an engine has to the server.
pub async fn carry(socket: UnixStream, stream: Upgraded) -> Result<()> {
    let ((input, mut output), (mut from_engine, mut to_engine)) =
        (tokio::io::split(TokioIo::new(stream)), socket.into_split());
    let outwards = async {
        output.write_all(&read_frame(&mut from_engine).await?).await?;
        let (mut chunk, mut length) = (vec![0; 4 + CHUNK], 1);
        while output.flush().await.is_ok() && length > 0 {
            length = from_engine.read(&mut chunk[4..]).await?;
            chunk[..4].copy_from_slice(&(length as u32).to_le_bytes());
            output.write_all(&chunk[..4 + length]).await?;
        }
        anyhow::Ok(())
    };
    let mut input = BufReader::with_capacity(CHUNK, input);
    tokio::select! {
        ended = tokio::io::copy_buf(&mut input, &mut to_engine) => Ok(ended.map(drop)?),
        () = async { drop(outwards.await); std::future::pending().await } => Ok(()),
    }
}
