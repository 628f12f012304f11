//! Many Unix streams, and control messages, over one wire.
//!
//! Each stream has its own window, so one that stalls holds up no other, and the wire is always
//! read. Half-close and hang-up are passed on. Both ends run this same code.
//!
//! A stream socket that is sent over a stream, as a [`Handle`], becomes a stream too.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionbio, retry_on_intr};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::channel::{Carrier, Handle};
use crate::frame::{Bytes, Inbox, Outbox};

/// Never used twice. Those below 2^62 are for the users of a mux to choose.
pub type StreamId = u64;

/// Each end of the wire has its own range of ids.
#[derive(Clone, Copy)]
pub enum Side {
    Outer = 1,
    Inner,
}

const CHUNK: usize = 128 << 10;
/// Bytes of one stream that may be on their way or waiting at the other end.
const WINDOW: usize = 8 * CHUNK;
/// The most that a peer can make a stream hold: the window, and what a closed socket still held.
const MAX_PENDING: usize = 32 * WINDOW;

#[derive(Serialize, Deserialize)]
enum Frame<'a, C> {
    Control(C),
    Stream(StreamId, #[serde(borrow)] Event<'a>),
}

#[derive(Serialize, Deserialize)]
enum Event<'a> {
    Data(#[serde(borrow)] Bytes<'a>),
    /// This many bytes have left the window.
    Taken(usize),
    /// The sender will write no more.
    End,
    /// The sender will read no more.
    Deaf,
    /// The data that follows comes with one end of this new stream.
    Handle(StreamId),
}

pub struct Mux {
    wire: File,
    inbox: Inbox,
    outbox: Outbox,
    streams: BTreeMap<StreamId, Stream>,
    chunk: Vec<u8>,
    last_id: StreamId,
    /// After so long a silence, it sends a frame that means nothing.
    pub heartbeat: Option<Duration>,
}

struct Stream {
    socket: UnixStream,
    /// Whether bytes still go from the socket to the wire, and how many are in the window.
    reading: bool,
    in_flight: usize,
    /// Whether bytes still go from the wire to the socket, and those that are waiting to.
    writing: bool,
    pending: VecDeque<u8>,
    handles: VecDeque<Handle>,
    /// Bytes written since the last [`Event::Taken`].
    taken: usize,
    /// Nothing follows `pending`.
    ended: bool,
}

impl Mux {
    pub fn new(wire: OwnedFd, side: Side) -> io::Result<Self> {
        ioctl_fionbio(&wire, true)?;
        let (inbox, outbox, streams) = Default::default();
        let (chunk, last_id) = (vec![0; CHUNK], (side as StreamId) << 62);
        Ok(Self { wire: wire.into(), inbox, outbox, streams, chunk, last_id, heartbeat: None })
    }

    /// Attaches `socket` under a new id, for the other side to be told.
    pub fn open(&mut self, socket: UnixStream) -> io::Result<StreamId> {
        self.last_id += 1;
        self.attach(self.last_id, socket).map(|()| self.last_id)
    }

    /// Joins `socket` to the one that the other side attaches as `id`. Data for a stream that is not
    /// attached is dropped, so agree on it with control messages first.
    pub fn attach(&mut self, id: StreamId, socket: UnixStream) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let (in_flight, pending, handles, taken, ended) = Default::default();
        let (reading, writing) = (true, true);
        let stream = Stream { socket, reading, in_flight, writing, pending, handles, taken, ended };
        self.streams.insert(id, stream);
        Ok(())
    }

    pub fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn send(&mut self, control: &impl Serialize) -> io::Result<()> {
        self.outbox.push(&Frame::Control(control))
    }

    /// The next control message that has arrived. Call it until `None` after each [`Self::wait`].
    pub fn receive<C: DeserializeOwned>(&mut self) -> io::Result<Option<C>> {
        loop {
            match self.inbox.take()? {
                None => return Ok(None),
                Some(Frame::Control(control)) => return Ok(Some(control)),
                Some(Frame::Stream(id, Event::Handle(new))) => {
                    let (near, far) = UnixStream::pair()?;
                    self.attach(new, near)?;
                    let carrier = self.streams.get_mut(&id).filter(|stream| stream.writing);
                    carrier.into_iter().zip([far]).for_each(|(carrier, far)| {
                        carrier.handles.push_back(Handle::new(far));
                    });
                }
                Some(Frame::Stream(id, event)) => {
                    let Some(stream) = self.streams.get_mut(&id) else { continue };
                    stream.note(event)?;
                    if stream.is_finished() {
                        self.streams.remove(&id);
                    }
                }
            }
        }
    }

    /// Sleeps until something happens, moves what it can, and says which of `others` are readable.
    /// The end of the wire is an error.
    pub fn wait(
        &mut self,
        others: &[BorrowedFd],
        limit: Option<Duration>,
    ) -> io::Result<Vec<bool>> {
        self.outbox.flush(&self.wire)?;
        let mut wire = PollFlags::IN;
        wire.set(PollFlags::OUT, self.outbox.backlog() > 0);
        let wire_has_room = self.outbox.backlog() < CHUNK;
        let mut fds = vec![PollFd::new(&self.wire, wire)];
        fds.extend(others.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        fds.extend(self.streams.values().map(|stream| stream.interest(wire_has_room)));
        let limit =
            limit.into_iter().chain(self.heartbeat).min().and_then(|limit| limit.try_into().ok());
        if retry_on_intr(|| poll(&mut fds, limit.as_ref()))? == 0
            && self.heartbeat.is_some()
            && self.outbox.backlog() == 0
        {
            self.outbox.push(&Frame::<()>::Stream(StreamId::MAX, Event::Taken(0)))?;
        }
        let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
        let (own, streams) = events.split_at(1 + others.len());

        let mut passed = Vec::new();
        for ((&id, stream), &events) in self.streams.iter_mut().zip(streams) {
            let mut emit = |event: Event| self.outbox.push(&Frame::<()>::Stream(id, event));
            let mut number = |handle: Handle| {
                self.last_id += 1;
                passed.push((self.last_id, handle.into_fd()));
                self.last_id
            };
            stream.transfer(events, &mut self.chunk, &mut emit, &mut number)?;
        }
        passed.into_iter().try_for_each(|(id, socket)| self.attach(id, socket.into()))?;
        self.streams.retain(|_, stream| !stream.is_finished());
        // A serial port gives a page at a time.
        while !own[0].difference(PollFlags::OUT).is_empty() && !self.inbox.has_message()? {
            match self.inbox.fill(&self.wire) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(own[1..].iter().map(|events| !events.is_empty()).collect())
    }
}

impl Stream {
    fn is_finished(&self) -> bool {
        !self.reading && !self.writing
    }

    fn interest(&self, wire_has_room: bool) -> PollFd<'_> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.reading && self.in_flight < WINDOW && wire_has_room);
        flags.set(PollFlags::OUT, !self.pending.is_empty());
        PollFd::from_borrowed_fd(self.socket.as_fd(), flags)
    }

    fn note(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::Data(Bytes(bytes)) if self.pending.len() + bytes.len() > MAX_PENDING => {
                return Err(io::Error::new(ErrorKind::InvalidData, "a stream overran its window"));
            }
            Event::Data(Bytes(bytes)) if self.writing => self.pending.extend(bytes),
            Event::Data(_) | Event::Handle(_) => {}
            Event::Taken(count) => self.in_flight = self.in_flight.saturating_sub(count),
            Event::End => {
                self.ended = true;
                self.pass_on_end();
            }
            Event::Deaf => {
                self.reading = false;
                let _ = self.socket.shutdown(Shutdown::Read);
            }
        }
        Ok(())
    }

    fn pass_on_end(&mut self) {
        if self.ended && self.pending.is_empty() {
            self.writing = false;
            // A TCP connection may have been reset meanwhile.
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    fn transfer(
        &mut self,
        events: PollFlags,
        chunk: &mut [u8],
        emit: &mut impl FnMut(Event) -> io::Result<()>,
        number: &mut impl FnMut(Handle) -> StreamId,
    ) -> io::Result<()> {
        let hung_up = events.intersects(PollFlags::HUP | PollFlags::ERR);
        let mut deaf = hung_up;
        if events.contains(PollFlags::OUT) && !deaf {
            match Carrier(&self.socket, &mut self.handles).write(self.pending.as_slices().0) {
                Ok(count) => {
                    self.pending.drain(..count);
                    self.taken += count;
                    if self.taken >= WINDOW / 4 {
                        emit(Event::Taken(std::mem::take(&mut self.taken)))?;
                    }
                    self.pass_on_end();
                }
                Err(error) => deaf = error.kind() != ErrorKind::WouldBlock,
            }
        }
        if deaf && self.writing {
            (self.writing, self.pending, self.handles) = (false, VecDeque::new(), VecDeque::new());
            emit(Event::Deaf)?;
        }
        // What a closed socket still holds goes out whatever the window, so that the hang-up does.
        if self.reading && (hung_up || events.contains(PollFlags::IN)) {
            let mut handles = VecDeque::new();
            match Carrier(&self.socket, &mut handles).read(chunk) {
                Ok(count @ 1..) => {
                    self.in_flight += count;
                    handles
                        .into_iter()
                        .try_for_each(|handle| emit(Event::Handle(number(handle))))?;
                    emit(Event::Data(Bytes(&chunk[..count])))?;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => {
                    self.reading = false;
                    emit(Event::End)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
