//! What keepers ask of the machine whose network and files are the user's.
//!
//! A change to any message here raises `VERSION` in the host crate's `emulated/supervisor.rs`.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_host::Outside;
use firesteel_host::emulated::check_granted;
use firesteel_jail::Prisoner;
use firesteel_proto::channel::{self, Duplex, Handle};
use firesteel_proto::frame;
use firesteel_share::{Greeting, Setup};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use serde::{Deserialize, Serialize};

use crate::calls::{answer, receive_answer};
use crate::mounts::{Drive, Share};
use crate::roles;

#[derive(Serialize, Deserialize)]
pub enum Errand {
    Gateway,
    Shares(Setup),
    Drive(Drive),
    Store(firesteel_host::Tenancy),
}

pub fn call(outside: &Outside, errand: &Errand) -> Result<UnixStream> {
    let socket = outside.call(serve)?;
    frame::send(&socket, errand)?;
    Ok(socket)
}

/// The role of the threads that [`Outside::call`] starts.
pub fn serve(socket: UnixStream) -> Result<()> {
    // The descriptors of the gateway's first message can come with this one's bytes.
    let mut link = Duplex::new(socket);
    match link.wait()? {
        Errand::Gateway => firesteel_net::gateway::serve(link),
        Errand::Shares(setup) => serve_shares(setup, link.socket),
        Errand::Store(tenancy) => crate::storage::depot::serve(&tenancy, &link.socket),
        Errand::Drive(drive) => serve_drive(&drive, &link.socket),
    }
}

fn serve_shares(setup: Setup, socket: UnixStream) -> Result<()> {
    match start_file_server(setup, &socket) {
        Ok(mut server) => {
            drop(socket);
            Ok(server.wait().map(drop)?)
        }
        Err(error) => Ok(frame::send(&socket, &Greeting::Err(format!("{error:#}")))?),
    }
}

fn serve_drive(drive: &Drive, socket: &UnixStream) -> Result<()> {
    match check_granted(&drive.source, drive.writable).and_then(|()| open_here(drive)) {
        Ok(file) => {
            answer(socket, Ok(()));
            Ok(firesteel_devices::virtio::drive::serve(&file, socket)?)
        }
        Err(error) => {
            answer::<()>(socket, Err(error));
            Ok(())
        }
    }
}

/// A socket to a new file server, which ends when that closes.
pub fn open_shares(outside: &Outside, shares: &[Share]) -> Result<Handle> {
    let shares = shares.iter().map(|share| (share.source.clone(), share.writable)).collect();
    let socket = call(outside, &Errand::Shares(Setup { shares, lends: outside.passes_files() }))?;
    let greeting: Greeting = frame::receive(&socket).context("the file server has failed")?;
    greeting.map(|()| Handle::new(socket)).map_err(|reason| anyhow!(reason))
}

fn start_file_server(setup: Setup, socket: &UnixStream) -> Result<Prisoner> {
    setup.shares.iter().try_for_each(|(path, writable)| check_granted(path, *writable))?;
    let (near, far) = UnixStream::pair()?;
    let server = Prisoner::spawn_as_user(roles::FILE_SERVER, far.into())?;
    channel::send(&near, &(setup, Handle::new(socket.try_clone()?)))?;
    Ok(server)
}

/// The drive's file, or a socket that stands in for it.
pub fn open_drive(outside: &Outside, drive: &Drive) -> Result<Handle> {
    if outside.passes_files() {
        return open_here(drive).map(Handle::new);
    }
    let socket = call(outside, &Errand::Drive(drive.clone()))?;
    receive_answer(&socket).map(|()| Handle::new(socket))
}

fn open_here(Drive { source, writable, shared }: &Drive) -> Result<File> {
    let open = || {
        let flags = OFlags::CLOEXEC
            | OFlags::NONBLOCK
            | if *writable { OFlags::RDWR } else { OFlags::RDONLY };
        // It had no link in it when it was named. A guest may have put one there since.
        let file =
            File::from(openat2(CWD, source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
        let found = file.metadata()?;
        ensure!(
            found.is_file() || found.file_type().is_block_device(),
            "it is neither a file nor a disk"
        );
        ensure!(!found.is_file() || found.len() >= 512, "it is smaller than one sector");
        match if *shared {
            Ok(())
        } else if *writable {
            file.try_lock()
        } else {
            file.try_lock_shared()
        } {
            Err(TryLockError::WouldBlock) => bail!("another VM or program is using it"),
            locked => Ok(locked.map(|()| file)?),
        }
    };
    open().with_context(|| format!("cannot use {} as a drive", source.display()))
}

#[cfg(test)]
mod tests {
    use firesteel_net::gateway::{News, Settings};

    use super::*;

    /// As the relay out of an emulated host may write them.
    #[test]
    fn an_errand_and_the_descriptors_after_it_can_come_in_one_write() {
        let ((near, far), (stack, _guest)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let (policy, resolved, servers, directories, ports, earlier, vsock) = Default::default();
        let (stack, guest) = (Some(Handle::new(stack)), firesteel_proto::net::GUEST.addr());
        let mut link = Duplex::new(near);
        link.push(&Errand::Gateway).unwrap();
        link.push(&Settings {
            stack,
            guest,
            policy,
            resolved,
            servers,
            directories,
            ports,
            earlier,
            vsock,
        })
        .unwrap();
        link.flush().unwrap();
        std::thread::spawn(|| serve(far));
        assert!(matches!(link.wait().unwrap(), News::Listening(_)));
    }
}
