//! The file server: a confined process that answers a guest's FUSE requests from shared folders.
//!
//! The VMM passes each request on over a [`Link`], and is trusted no more than the guest. All of a
//! VM's shares are one filesystem, whose root has each under its number.

mod attributes;
mod content;
pub mod fuse;
#[cfg(any(test, fuzzing))]
pub mod hostile;
mod link;
mod listing;
mod locks;
mod names;
mod nodes;
mod owners;
pub mod peers;
mod place;
mod server;
#[cfg(test)]
mod tests;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Result;
use firesteel_jail::Filter;
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

pub use crate::link::Link;
use crate::server::Server;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Each folder or file, and whether it can be changed. No path has a link in it.
    pub shares: Vec<(PathBuf, bool)>,
    /// Whether open files can be sent to the VMM.
    pub lends: bool,
}

/// What the server says first on the VMM's socket.
pub type Greeting = Result<(), String>;

/// Takes a [`Setup`] and the VMM's socket from `starter`, and serves until that socket closes. The
/// process must be new from [`firesteel_jail::Prisoner::spawn_as_user`], and must then exit.
pub fn serve(starter: &UnixStream) -> Result<()> {
    let (setup, socket): (Setup, Handle) = channel::receive(starter)?;
    let socket = UnixStream::from(socket.into_fd());
    let server = confine(&setup);
    let greeting: Greeting = server.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    frame::send(&socket, &greeting)?;
    Ok(server?.run(&socket)?)
}

fn confine(setup: &Setup) -> Result<Server> {
    // The guest has applied its own.
    rustix::process::umask(Mode::empty());
    let user = rustix::process::geteuid().as_raw();
    let paths = Vec::from_iter(setup.shares.iter().map(|(path, writable)| (&**path, *writable)));
    let roots = firesteel_jail::enter_with(&paths, policy())?;
    let roots = roots.into_iter().zip(paths.iter().map(|(_, writable)| *writable));
    Ok(Server::new(roots, user, setup.lends)?)
}

/// It can open no socket, start no process and signal none.
pub fn policy() -> Filter {
    use libc::*;
    Filter::base()
        .allow(&[SYS_read, SYS_recvfrom, SYS_writev, SYS_sendmsg, SYS_getrandom])
        .allow(&[SYS_openat, SYS_openat2, SYS_fstat, SYS_newfstatat, SYS_fstatfs])
        .allow(&[SYS_getdents64, SYS_readlinkat, SYS_pread64, SYS_pwrite64, SYS_pwritev2])
        .allow(&[SYS_ftruncate, SYS_fallocate, SYS_copy_file_range])
        .allow(&[SYS_fsync, SYS_fdatasync, SYS_syncfs])
        .allow(&[SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2])
        .allow(&[SYS_fchmodat, SYS_fchownat, SYS_utimensat])
        .allow(&[SYS_lgetxattr, SYS_getxattr, SYS_setxattr, SYS_removexattr])
        .allow_if(SYS_madvise, 2, [MADV_DONTNEED as u32])
}
