//! Waiting for a VM's folder to change.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::folder::Folder;

/// Tells when a VM's log or record has changed, its keeper has ended or its folder has gone.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn watch(folder: &Folder) -> Result<Self> {
        let flags = WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::MOVED_TO
            | WatchFlags::MOVE_SELF;
        let events = inotify::init(CreateFlags::CLOEXEC).context("cannot watch the VM")?;
        inotify::add_watch(&events, folder.short_path("."), flags)
            .context("cannot watch the VM")?;
        Ok(Self(events))
    }

    /// Returns at `limit` at the latest. Fails if `client` hangs up first.
    pub fn wait(&self, client: Option<&UnixStream>, limit: Option<Duration>) -> Result<()> {
        let mut fds = vec![PollFd::new(&self.0, PollFlags::IN)];
        fds.extend(client.map(|client| PollFd::new(client, PollFlags::RDHUP)));
        let limit = limit.and_then(|limit| limit.try_into().ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, limit.as_ref()))?;
        ensure!(fds[1..].iter().all(|client| client.revents().is_empty()), "the client has gone");
        if !fds[0].revents().is_empty() {
            rustix::io::read(&self.0, &mut [MaybeUninit::uninit(); 4096])?;
        }
        Ok(())
    }
}
