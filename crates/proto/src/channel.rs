//! Messages that carry open files, over a Unix stream socket.
//!
//! A [`Handle`] anywhere in a message travels as `SCM_RIGHTS`. Serde gives an encoder no context,
//! so the descriptors of the message in hand wait in a thread-local list.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::frame::{self, Inbox, Outbox};

/// Descriptors for one `sendmsg`; Linux takes 253.
const BATCH: usize = 250;
const MAX_HANDLES: usize = 4 * BATCH;

thread_local! {
    static OUTGOING: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    static INCOMING: RefCell<VecDeque<Handle>> = const { RefCell::new(VecDeque::new()) };
}

/// An open file or socket inside a message.
#[derive(Debug)]
pub struct Handle(Arc<OwnedFd>);

impl Handle {
    pub fn new(file: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(file.into()))
    }

    /// For sending a file that the sender keeps open.
    pub fn share(file: &Arc<OwnedFd>) -> Self {
        Self(file.clone())
    }

    pub fn into_fd(self) -> OwnedFd {
        Arc::into_inner(self.0).expect("a handle is shared only while it is being sent")
    }

    pub fn into_file(self) -> File {
        self.into_fd().into()
    }
}

impl Serialize for Handle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        OUTGOING.with_borrow_mut(|list| list.push(Self(self.0.clone())));
        serializer.serialize_u8(0)
    }
}

impl<'de> Deserialize<'de> for Handle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        u8::deserialize(deserializer)?;
        let handle = INCOMING.with_borrow_mut(VecDeque::pop_front);
        handle.ok_or_else(|| de::Error::custom("a descriptor is missing"))
    }
}

pub fn send<T: Serialize>(socket: &UnixStream, message: &T) -> io::Result<()> {
    let mut bytes = Vec::new();
    let encoded = frame::encode(&mut bytes, message);
    let mut handles = OUTGOING.take().into();
    encoded?;
    Carrier(socket, &mut handles).write_all(&bytes)
}

/// Reads one message and not a byte more, so the socket can be handed on.
pub fn receive<T: for<'a> Deserialize<'a>>(socket: &UnixStream) -> io::Result<T> {
    let message = frame::receive(Collecting(socket));
    INCOMING.take();
    message
}

struct Collecting<'a>(&'a UnixStream);

impl Read for Collecting<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        INCOMING.with_borrow_mut(|handles| match Carrier(self.0, handles).read(buffer)? {
            _ if handles.len() > MAX_HANDLES => Err(too_many()),
            count => Ok(count),
        })
    }
}

fn too_many() -> io::Error {
    io::Error::other("too many open files came with one message")
}

/// A socket, and the handles that have come from it or are to go with the next bytes.
pub struct Carrier<'a>(pub &'a UnixStream, pub &'a mut VecDeque<Handle>);

impl Read for Carrier<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.1.extend(fds.map(Handle::new));
            }
        }
        let cut = received.flags.contains(net::ReturnFlags::CTRUNC);
        if cut { Err(too_many()) } else { Ok(received.bytes) }
    }
}

/// One write, with up to 250 descriptors.
pub fn write_with(socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(BATCH))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    Ok(net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
}

impl Write for Carrier<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self(socket, handles) = self;
        if handles.is_empty() {
            // A jailed process may not use `sendmsg`, which takes an address.
            return Ok(net::send(socket, bytes, SendFlags::NOSIGNAL)?);
        }
        let fds = Vec::from_iter(handles.iter().take(BATCH).map(|handle| handle.0.as_fd()));
        // Each batch but the last rides on one byte. Frames have a byte for every handle.
        let count =
            write_with(socket, if handles.len() > BATCH { &bytes[..1] } else { bytes }, &fds)?;
        handles.drain(..handles.len().min(BATCH));
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Buffered messages both ways, on a socket that may or may not block. Here a handle may come ahead
/// of its message, as it does through a [`crate::mux::Mux`].
pub struct Duplex {
    pub socket: UnixStream,
    inbox: Inbox,
    outbox: Outbox,
    incoming: VecDeque<Handle>,
    outgoing: VecDeque<Handle>,
}

impl Duplex {
    pub fn new(socket: UnixStream) -> Self {
        let (inbox, outbox, incoming, outgoing) = Default::default();
        Self { socket, inbox, outbox, incoming, outgoing }
    }

    pub fn push<T: Serialize>(&mut self, message: &T) -> io::Result<()> {
        let (pushed, handles) = (self.outbox.push(message), OUTGOING.take());
        pushed.map(|()| self.outgoing.extend(handles))
    }

    /// Bytes not yet written.
    pub fn backlog(&self) -> usize {
        self.outbox.backlog()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.outbox.flush(Carrier(&self.socket, &mut self.outgoing))
    }

    /// Reads once, and says whether anything came. The end of the stream is an error.
    pub fn fill(&mut self) -> io::Result<bool> {
        match self.inbox.fill(Carrier(&self.socket, &mut self.incoming)) {
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// The next message, if all of it has arrived.
    pub fn take<T: for<'a> Deserialize<'a>>(&mut self) -> io::Result<Option<T>> {
        INCOMING.set(std::mem::take(&mut self.incoming));
        let message = self.inbox.take();
        self.incoming = INCOMING.take();
        message
    }

    /// Waits for the next message, on a socket that blocks.
    pub fn wait<T: for<'a> Deserialize<'a>>(&mut self) -> io::Result<T> {
        loop {
            if let Some(message) = self.take()? {
                return Ok(message);
            }
            self.fill()?.then_some(()).ok_or(ErrorKind::TimedOut)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handles_arrive_in_order_with_their_own_message() {
        let (near, far) = UnixStream::pair().unwrap();
        let holding = |number: u32| {
            let (reader, mut writer) = io::pipe().unwrap();
            write!(writer, "{number}").unwrap();
            Handle::new(reader)
        };
        let counts = [BATCH as u32 + 3, 0, 1];
        for count in counts {
            send(&near, &(0..count).map(holding).collect::<Vec<_>>()).unwrap();
        }
        for count in counts {
            let handles: Vec<Handle> = receive(&far).unwrap();
            let numbers = handles.into_iter().map(|h| io::read_to_string(h.into_file()).unwrap());
            assert!(numbers.eq((0..count).map(|number| number.to_string())));
        }
    }
}
