//! The gateway of a [`crate::stack::Sideline`]. It dials nothing: its owner serves one port itself.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use firesteel_proto::channel::{Duplex, Handle};

use crate::wire::{Ask, Failure, MOST_BACKLOG, Tell};

pub struct Desk {
    link: Duplex,
    port: u16,
}

fn pair() -> io::Result<(UnixStream, Handle)> {
    let (near, far) = UnixStream::pair()?;
    near.set_nonblocking(true)?;
    far.set_nonblocking(true)?;
    Ok((near, Handle::new(far)))
}

impl Desk {
    /// Also gives the socket for the stack.
    pub fn new(port: u16) -> io::Result<(Self, Handle)> {
        pair().map(|(near, far)| (Self { link: Duplex::new(near), port }, far))
    }

    /// Whether it needs [`Self::hear`] once its socket has room.
    pub fn has_backlog(&self) -> bool {
        self.link.backlog() > 0
    }

    /// Gives the new connections, which do not block. Those beyond `most` are refused.
    pub fn hear(&mut self, most: usize) -> io::Result<Vec<UnixStream>> {
        let mut callers = Vec::new();
        self.link.fill()?;
        while let Some(ask) = self.link.take()? {
            let answer = match ask {
                Ask::Dial(id, to) => {
                    let is_welcome = to.port() == self.port && callers.len() < most;
                    let sockets = is_welcome.then(pair).and_then(Result::ok).ok_or(Failure::Closed);
                    Tell::Dialed(id, sockets.map(|(near, far)| (callers.push(near), far).1))
                }
                Ask::Abort(id) => Tell::Aborted(id),
                Ask::Send(_) => continue,
            };
            self.link.push(&answer)?;
        }
        self.link.flush()?;
        (self.link.backlog() < MOST_BACKLOG)
            .then_some(callers)
            .ok_or(io::ErrorKind::QuotaExceeded.into())
    }
}

impl AsFd for Desk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.link.socket.as_fd()
    }
}
