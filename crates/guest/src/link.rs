//! One connection from the host. Only two of its calls block, and they say so.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use firesteel_proto::agent::{CHUNK, Failure, FailureKind, Output};
use firesteel_proto::frame::{Bytes, Inbox, Outbox};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionread;
use rustix::net::{Shutdown, shutdown};

pub struct Link {
    /// Without one, nothing arrives and all that is sent is dropped.
    socket: Option<File>,
    pub inbox: Inbox,
    outbox: Outbox,
    /// The host has shut down its sending side.
    silent: bool,
    /// The last frame is in the outbox.
    answered: bool,
    /// A process reads the socket.
    lent: bool,
}

impl Drop for Link {
    fn drop(&mut self) {
        // After a restore, nothing else would tell that process that no more is coming.
        if let Some(socket) = self.socket.as_ref().filter(|_| self.lent) {
            let _ = shutdown(socket, Shutdown::Read);
        }
    }
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        let mut link = Self::lost();
        (link.socket, link.silent) = (Some(socket.into()), false);
        link
    }

    pub fn lost() -> Self {
        let (inbox, outbox) = Default::default();
        Self { socket: None, inbox, outbox, silent: true, answered: false, lent: false }
    }

    /// Leaves all that the host sends from now on to the holder of the descriptor.
    pub fn lend(&mut self) -> io::Result<OwnedFd> {
        (self.silent, self.lent) = (true, true);
        Ok(self.socket.as_ref().ok_or(ErrorKind::NotConnected)?.try_clone()?.into())
    }

    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, !self.silent && !self.answered);
        flags.set(PollFlags::OUT, !self.is_flushed());
        Some((self.socket.as_ref()?.as_fd(), flags))
    }

    /// Reads into the inbox, if `events` say that there is something to read.
    pub fn receive(&mut self, events: PollFlags) -> io::Result<()> {
        let Some(socket) = &self.socket else { return Ok(()) };
        if events.intersects(PollFlags::HUP | PollFlags::ERR) {
            return Err(ErrorKind::ConnectionReset.into());
        }
        if events.contains(PollFlags::IN) {
            match self.inbox.fill(socket) {
                Ok(count) => self.silent = count == 0,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn push(&mut self, output: &Output) -> io::Result<()> {
        if self.socket.is_some() { self.outbox.push(output) } else { Ok(()) }
    }

    /// Pushes a process's output. A little waits to share a write, and much is not copied.
    pub fn pass(
        &mut self,
        wrap: fn(Bytes<'static>) -> Output<'static>,
        bytes: &[u8],
    ) -> io::Result<()> {
        match &self.socket {
            Some(socket) if bytes.len() >= 4096 => self.outbox.pass(socket, wrap, bytes),
            // An empty slice is a stream that takes nothing.
            Some(_) => self.outbox.pass(&mut [][..], wrap, bytes),
            None => Ok(()),
        }
    }

    /// Pushes what waits in a process's pipe if that is much, and says whether it has.
    pub fn pass_from(
        &mut self,
        wrap: fn(Bytes<'static>) -> Output<'static>,
        pipe: BorrowedFd<'_>,
    ) -> io::Result<bool> {
        let length = (ioctl_fionread(pipe).unwrap_or(0) as usize).min(CHUNK);
        let Some(socket) = self.socket.as_ref().filter(|_| length >= CHUNK / 2) else {
            return Ok(false);
        };
        self.outbox.pass_from(socket, wrap, pipe, length).map(|()| true)
    }

    /// Queues the last frame.
    pub fn answer(&mut self, answer: anyhow::Result<Output>) -> io::Result<()> {
        self.answered = true;
        self.push(&answer.unwrap_or_else(|error| {
            let kind =
                error.downcast_ref().map_or(FailureKind::Other, |known: &Failure| known.kind);
            Output::Failed(Failure { kind, message: format!("{error:#}") })
        }))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.socket.as_ref().map_or(Ok(()), |socket| self.outbox.flush(socket))
    }

    /// Sends stdout, and holds the agent up until the host has taken it.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.pass(Output::Stdout, bytes)?;
        self.flush()?;
        while let Some(socket) = self.socket.as_ref().filter(|_| !self.is_flushed()) {
            poll(&mut [PollFd::new(socket, PollFlags::OUT)], None)?;
            self.flush()?;
        }
        Ok(())
    }

    /// Sends a short answer, and holds the agent up until the host has hung up.
    pub fn wait_for_hang_up(&mut self) -> io::Result<()> {
        self.flush()?;
        let Some(socket) = &self.socket else { return Ok(()) };
        Ok(rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], None))
            .map(drop)?)
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.backlog() == 0
    }

    pub fn is_silent(&self) -> bool {
        self.silent
    }

    pub fn is_answered(&self) -> bool {
        self.answered
    }
}
