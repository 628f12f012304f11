//! The user-mode stack: all that is behind a guest's card, and runs in its VMM.
//!
//! It opens no socket. TCP connections are joined to sockets that the gateway hands over, datagrams
//! go to the gateway whole, and frames for a private network go to its switch as they are.

mod connections;
mod link;
mod sideline;
mod tcp;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use firesteel_proto::channel::Duplex;
use ipnet::Ipv4Net;
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};

use self::connections::Connections;
pub use self::link::Link;
pub use self::sideline::Sideline;
use crate::frame::{self, Head, Transport};
use crate::wire::{Ask, Datagram, LAST_ID, MOST_BACKLOG, Tell};

/// Tokens below this are those of connections.
const GATEWAY: u64 = LAST_ID + 1;
/// Reads of the gateway's socket in one turn.
const MOST_READS: usize = 256;
/// What a waiting frame counts as, beyond its length.
const FRAME_OVERHEAD: usize = 256;

/// Has each change on a socket given to [`Stack::note`] once, under a token.
pub type Watch = Box<dyn Fn(BorrowedFd<'_>, u64) -> io::Result<()> + Send>;

/// The buffers that a guest has given its card. Frames start with virtio's header.
pub trait Guest {
    /// Room for as many frames of these `lengths` as fit, less the first `skip` bytes of each.
    /// `None` means that not even one fits, and that there will be another turn when one does.
    /// Until a frame is delivered, each call starts with the same memory.
    fn room(&mut self, lengths: &[usize], skip: usize) -> Option<Vec<IoSliceMut<'_>>>;

    /// Delivers the next frame that there was room for, and writes `head` over its start.
    fn deliver(&mut self, head: &[u8], length: usize);

    /// Says whether there was room.
    fn send(&mut self, frame: &[u8]) -> bool {
        let fits = self.room(&[frame.len()], frame.len()).is_some();
        if fits {
            self.deliver(frame, frame.len());
        }
        fits
    }
}

/// The ways out of the stack.
struct Outlets {
    watch: Watch,
    gateway: Option<Duplex>,
    /// Frames that wait for the guest to have room.
    frames: VecDeque<Vec<u8>>,
    waiting: usize,
}

impl Outlets {
    fn tell_guest(&mut self, frame: Option<Vec<u8>>) {
        if let Some(frame) = frame.filter(|_| self.waiting < MOST_BACKLOG) {
            self.force(frame);
        }
    }

    /// For a frame that must not be dropped. There is at most one for each connection.
    fn force(&mut self, frame: Vec<u8>) {
        self.waiting += frame.len() + FRAME_OVERHEAD;
        self.frames.push_back(frame);
    }

    /// Says whether there is a gateway.
    fn ask(&mut self, ask: &Ask) -> bool {
        self.gateway.as_mut().is_some_and(|gateway| gateway.push(ask).is_ok())
    }
}

pub struct Stack {
    outlets: Outlets,
    gateway_readable: bool,
    connections: Connections,
    switches: Vec<(Ipv4Net, Link)>,
    /// A restored guest runs before its cables are plugged, of which the gateway's is the last.
    awaits_cables: bool,
}

/// What a stack that takes over from another needs. No socket survives, so it is very little.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Saved {
    /// A frame that resets each connection.
    resets: Vec<Vec<u8>>,
    /// The port that the last caller seemed to come from. The guest still remembers recent ones.
    last_port: u16,
}

impl Stack {
    pub fn new(watch: Watch) -> Self {
        Self {
            outlets: Outlets { watch, gateway: None, frames: VecDeque::new(), waiting: 0 },
            gateway_readable: false,
            connections: Connections::default(),
            switches: Vec::new(),
            awaits_cables: false,
        }
    }

    pub fn plug_gateway(&mut self, socket: OwnedFd) -> io::Result<()> {
        (self.outlets.watch)(socket.as_fd(), GATEWAY)?;
        (self.outlets.gateway, self.awaits_cables) = (Some(Duplex::new(socket.into())), false);
        Ok(())
    }

    pub fn plug_switch(&mut self, subnet: Ipv4Net, socket: OwnedFd) -> io::Result<()> {
        let known = self.switches.iter().position(|(known, _)| *known == subnet);
        let index = known.unwrap_or(self.switches.len());
        (self.outlets.watch)(socket.as_fd(), GATEWAY + 1 + index as u64)?;
        self.switches.splice(index..index + known.iter().len(), [(subnet, Link::new(socket))]);
        Ok(())
    }

    /// A watched socket has changed.
    pub fn note(&mut self, token: u64, flags: EventFlags) {
        let readable = flags.contains(EventFlags::IN);
        match token.checked_sub(GATEWAY) {
            None => self.connections.note(token, flags),
            Some(0) => self.gateway_readable |= readable,
            Some(number) => {
                if let Some((_, switch)) = self.switches.get_mut(number as usize - 1) {
                    switch.readable |= readable;
                }
            }
        }
    }

    /// Takes a frame from the guest. False means that it must come again in the next turn.
    pub fn take(&mut self, frame: &[IoSlice<'_>]) -> bool {
        if self.awaits_cables {
            return false;
        }
        let head = Head::copy(frame);
        let Some(packet) = head.packet().filter(|packet| !packet.to.is_multicast()) else {
            return true;
        };
        if let IpAddr::V4(to) = packet.to
            && let Some((_, switch)) = self.switches.iter().find(|(subnet, _)| subnet.contains(&to))
        {
            return switch.take(frame);
        }
        if self.outlets.gateway.as_ref().is_some_and(|gateway| gateway.backlog() > MOST_BACKLOG) {
            return self.flush() == 0 && self.take(frame);
        }
        let Some((flow, transport, data)) = head.transport(&packet) else { return true };
        let mut data = part(frame, data);
        match transport {
            Transport::Tcp(header) => {
                self.connections.take(flow, &header, &mut data, &mut self.outlets)
            }
            Transport::Datagram(kind) => {
                let data = Vec::from_iter(data.iter().map(|piece| &**piece)).concat();
                self.outlets.ask(&Ask::Send(Datagram { flow, kind, data }));
            }
        }
        true
    }

    /// Ends a turn: does all that the sockets and the guest's buffers allow.
    pub fn give(&mut self, guest: &mut impl Guest, now: Instant) {
        if self.hear_gateway().is_err() {
            (self.outlets.gateway, self.gateway_readable) = (None, false);
        }
        // A reset that a restore has left must come before any new connection's SYN.
        if self.send_waiting(guest) {
            self.connections.give(guest, now, &mut self.outlets);
            self.send_waiting(guest);
        }
        self.switches.iter_mut().for_each(|(_, switch)| switch.give(guest));
        self.flush();
    }

    /// Gives how many bytes the gateway has yet to take.
    fn flush(&mut self) -> usize {
        self.outlets.gateway.take_if(|gateway| gateway.flush().is_err());
        self.outlets.gateway.as_ref().map_or(0, Duplex::backlog)
    }

    fn send_waiting(&mut self, guest: &mut impl Guest) -> bool {
        let Outlets { frames, waiting, .. } = &mut self.outlets;
        while let Some(frame) = frames.pop_front_if(|frame| guest.send(frame)) {
            *waiting -= frame.len() + FRAME_OVERHEAD;
        }
        frames.is_empty()
    }

    fn hear_gateway(&mut self) -> io::Result<()> {
        for _ in 0..MOST_READS {
            let Some(gateway) = self.outlets.gateway.as_mut().filter(|_| self.gateway_readable)
            else {
                self.gateway_readable = false;
                break;
            };
            self.gateway_readable = gateway.fill()?;
            while let Some(gateway) = &mut self.outlets.gateway
                && let Some(news) = gateway.take()?
            {
                let outlets = &mut self.outlets;
                match news {
                    Tell::Dialed(id, socket) => self.connections.dialed(id, socket, outlets),
                    Tell::Caller(id, to, socket) => self.connections.call(id, to, socket, outlets),
                    Tell::Aborted(id) => self.connections.aborted(id),
                    Tell::Received(Datagram { flow, kind, data }) => {
                        outlets.tell_guest(frame::datagram(flow, kind, &data))
                    }
                    Tell::Undelivered(flow, kind, why) => {
                        outlets.tell_guest(frame::failure(flow, Some(kind), 0, why))
                    }
                }
            }
        }
        Ok(())
    }

    /// When the stack needs a turn even if nothing happens. An idle one needs none.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        match self.gateway_readable {
            true => Some(now),
            false => self.connections.next_timeout.filter(|_| self.outlets.frames.is_empty()),
        }
    }

    pub fn has_frames_waiting(&self) -> bool {
        !self.outlets.frames.is_empty()
    }

    /// Whether the guest has closed its connections, and all that it sent has left this process.
    pub fn is_drained(&self) -> bool {
        self.outlets.gateway.as_ref().is_none_or(|gateway| gateway.backlog() == 0)
            && self.connections.are_drained()
    }

    /// The guest has forgotten everything.
    pub fn reset(&mut self) {
        self.connections.abort_all(&mut self.outlets);
        (self.outlets.frames, self.outlets.waiting) = (VecDeque::new(), 0);
        self.flush();
    }

    pub fn save(&self) -> Saved {
        let waiting = self.outlets.frames.iter().filter(|frame| frame::is_reset(frame)).cloned();
        let resets = waiting.chain(self.connections.resets()).collect();
        Saved { resets, last_port: self.connections.last_port }
    }

    pub fn restore(&mut self, saved: Saved) {
        (self.connections.last_port, self.awaits_cables) =
            (saved.last_port, self.outlets.gateway.is_none());
        let resets = saved.resets.into_iter().filter(|frame| frame::is_reset(frame));
        resets.for_each(|frame| self.outlets.force(frame));
    }
}

/// The pieces that hold `range` of a frame.
fn part<'a>(frame: &'a [IoSlice<'_>], range: Range<usize>) -> Vec<IoSlice<'a>> {
    let mut at = 0;
    let cut = |piece: &'a IoSlice<'_>| {
        let [start, end] = [range.start, range.end].map(|n| n.saturating_sub(at).min(piece.len()));
        at += piece.len();
        (start < end).then(|| IoSlice::new(&piece[start..end]))
    };
    frame.iter().filter_map(cut).collect()
}
