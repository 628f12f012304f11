//! The file of a VM's `--vsock` socket, and passing its callers to the keeper.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use firesteel_proto::channel::Handle;
use rustix::event::epoll::EventFlags;
use rustix::fs::{Mode, fchmod};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::listeners::SOCKET_FLAGS;
use super::{Events, Gateway, News, Source};
use crate::porch::Porch;

pub struct Door {
    porch: Porch,
    path: PathBuf,
}

impl Door {
    pub(super) fn open(path: PathBuf, events: &Events) -> Result<Self> {
        let listener =
            listen(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let door = Self { porch: Porch::new(listener.into())?, path };
        events.watch(&door.porch, Source::Vsock, 0, EventFlags::IN)?;
        Ok(door)
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Replaces a socket that a crash has left, and nothing else.
fn listen(path: &Path) -> io::Result<OwnedFd> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let is_dead =
        || UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused);
    if is_socket && is_dead() {
        fs::remove_file(path)?;
    }
    let listener = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SOCKET_FLAGS, None)?;
    // The file takes its mode from the socket, so no other user ever gets a chance.
    fchmod(&listener, Mode::RUSR | Mode::WUSR)?;
    net::bind(&listener, &SocketAddrUnix::new(path)?)?;
    net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

impl Gateway {
    pub(super) fn hear_porch(&mut self) {
        if let (Some(door), Some(keeper)) = (&mut self.porch, &mut self.keeper)
            && let Some((port, caller)) = door.porch.hear()
        {
            let _ = keeper.link.push(&News::Vsock(port, Handle::new(caller)));
        }
    }
}
