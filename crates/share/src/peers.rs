//! One guest's folder in other guests: the same server, reached over TCP from their /dev/fuse.
//!
//! Both ends are processes within guests, so a snapshot of all of them holds its whole state.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use firesteel_proto::frame;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use crate::fuse::{self, InHeader, OutHeader};
use crate::link::Link;
use crate::server::Server;

const PATIENCE: Duration = Duration::from_secs(30);
/// The server cannot wait for a lock, so the relay asks again this often.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

/// The first key lets a caller read, and the second write too.
pub fn serve(listener: &TcpListener, folder: &Path, keys: [&str; 2]) -> io::Result<()> {
    // Each guest has applied its own.
    rustix::process::umask(Mode::empty());
    std::env::set_current_dir("/proc/self/fd")?;
    thread::scope(|scope| {
        listener.incoming().flatten().for_each(|caller| {
            drop(
                thread::Builder::new().spawn_scoped(scope, move || serve_one(caller, folder, keys)),
            )
        });
    });
    Ok(())
}

fn serve_one(mut caller: TcpStream, folder: &Path, keys: [&str; 2]) -> io::Result<()> {
    caller.set_nodelay(true)?;
    caller.set_read_timeout(Some(PATIENCE))?;
    let key: String = frame::receive((&caller).take(1024))?;
    let differs = |own: &str| {
        own.bytes()
            .zip(key.bytes())
            .fold(own.len() ^ key.len(), |sum, (a, b)| sum | usize::from(a ^ b))
    };
    let rights =
        keys.into_iter().position(|own| differs(own) == 0).ok_or(ErrorKind::PermissionDenied)?;
    let mut server =
        Server::new([(File::open(folder)?.into(), rights == 1)].into_iter(), 0, false)?;
    server.has_peers = true;
    caller.write_all(&[0])?;
    caller.set_read_timeout(None)?;
    // A guest that is killed says no goodbye, and its locks must go.
    rustix::net::sockopt::set_socket_keepalive(&caller, true)?;
    rustix::net::sockopt::set_tcp_keepidle(&caller, PATIENCE)?;
    rustix::net::sockopt::set_tcp_keepintvl(&caller, PATIENCE)?;
    server.run(&OwnedFd::from(caller).into())
}

/// A server that has only just been started may not be listening yet.
pub fn connect(server: SocketAddrV4, key: &str) -> io::Result<TcpStream> {
    let began = Instant::now();
    let mut socket = loop {
        match TcpStream::connect_timeout(&server.into(), PATIENCE) {
            Err(error)
                if error.kind() == ErrorKind::ConnectionRefused && began.elapsed() < PATIENCE =>
            {
                thread::sleep(Duration::from_millis(2) + began.elapsed() / 8)
            }
            other => break other?,
        }
    };
    socket.set_nodelay(true)?;
    frame::send(&socket, &key)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.read_exact(&mut [0]).map_err(|_| io::Error::other("its server refuses this VM"))?;
    socket.set_read_timeout(None).map(|()| socket)
}

fn reply(mut device: &File, unique: u64, result: Result<&[u8], Errno>) {
    let (error, body) =
        result.map_or_else(|errno| (-errno.raw_os_error(), &[][..]), |body| (0, body));
    let header = OutHeader { len: (size_of::<OutHeader>() + body.len()) as u32, error, unique };
    // Its caller may have been killed meanwhile.
    let _ = device.write(&[header.as_bytes(), body].concat());
}

/// Passes the requests of `device`, a mounted /dev/fuse, on to the server until it is unmounted.
pub fn relay(mut device: &File, socket: OwnedFd) -> io::Result<()> {
    let (mut link, mut buffer) = (Link::new(socket.into()), vec![0; fuse::LONGEST_BODY + 4096]);
    let (mut waiting, mut has_locked) = (Vec::<(InHeader, Vec<u8>)>::new(), false);
    loop {
        waiting.retain(|(header, body)| {
            match link.call(InHeader { opcode: fuse::SETLK, ..*header }, body) {
                Err(Errno::AGAIN) => true,
                result => {
                    reply(device, header.unique, result);
                    false
                }
            }
        });
        if !waiting.is_empty()
            && poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&RETRY))? == 0
        {
            continue;
        }
        let length = device.read(&mut buffer)?;
        let (header, body) =
            InHeader::read_from_prefix(&buffer[..length]).or(Err(ErrorKind::InvalidData))?;
        has_locked |= matches!(header.opcode, fuse::SETLK | fuse::SETLKW);
        match header.opcode {
            fuse::SETLKW => waiting.push((header, body.into())),
            fuse::INTERRUPT => {
                let interrupted = waiting.extract_if(.., |(it, _)| it.unique.as_bytes() == body);
                interrupted.for_each(|(it, _)| reply(device, it.unique, Err(Errno::INTR)));
            }
            fuse::FLUSH if !has_locked => reply(device, header.unique, Ok(&[])),
            opcode if fuse::is_posted(opcode) => {
                link.post(header, body);
                link.flush();
                if !matches!(opcode, fuse::FORGET | fuse::BATCH_FORGET) {
                    reply(device, header.unique, Ok(&[]));
                }
            }
            _ => reply(device, header.unique, link.call(header, body)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_caller_with_one_of_the_keys_is_served() {
        let (listener, folder) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        let std::net::SocketAddr::V4(address) = listener.local_addr().unwrap() else { panic!() };
        for (key, is_served) in
            [("read", true), ("write", true), ("", false), ("rea", false), ("reads", false)]
        {
            thread::scope(|scope| {
                scope.spawn(|| {
                    serve_one(listener.accept().unwrap().0, folder.path(), ["read", "write"])
                });
                assert_eq!(connect(address, key).is_ok(), is_served, "{key}");
            });
        }
    }
}
