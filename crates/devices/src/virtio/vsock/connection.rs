//! One vsock stream, joined to a Unix socket on the host, with credit both ways.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use rustix::event::epoll::EventFlags;
use zerocopy::IntoBytes;

use super::packet::*;
use crate::virtio::{Buffers, Misuse, Ring};

/// The most that the guest may send beyond what the host's socket has taken.
pub const WINDOW: u32 = 256 << 10;
const ANNOUNCE_EVERY: u32 = WINDOW / 4;
/// Receive buffers filled by one read.
const BUFFERS_PER_READ: usize = 64;

pub struct Connection {
    guest_address: u64,
    ports: Ports,
    socket: UnixStream,
    /// The packet that opens the connection, until it has been sent.
    opening: Option<u16>,
    established: bool,
    /// Whether the socket is told of that, as in Firecracker's handshake.
    pub greet: bool,
    /// Everything that the socket has reported. `IN` is cleared once it is drained.
    host: EventFlags,
    /// Shutdown flags that the guest has sent, and those that it has been sent.
    guest_shut: u32,
    host_shut: u32,
    /// The guest has forgotten the connection, so it is sent nothing more.
    guest_gone: bool,
    /// Bytes from the guest that the socket had no room for.
    backlog: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    announced: Wrapping<u32>,
    credit_asked: bool,
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_window: u32,
}

impl Connection {
    /// `opening` is [`REQUEST`] to call the guest, or [`RESPONSE`] to accept its call.
    pub fn new(guest_address: u64, ports: Ports, socket: UnixStream, opening: u16) -> Self {
        Self {
            guest_address,
            ports,
            socket,
            opening: Some(opening),
            established: opening == RESPONSE,
            greet: false,
            host: EventFlags::empty(),
            guest_shut: 0,
            host_shut: 0,
            guest_gone: false,
            backlog: VecDeque::new(),
            forwarded: Wrapping(0),
            announced: Wrapping(0),
            credit_asked: false,
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_window: 0,
        }
    }

    pub fn host_changed(&mut self, flags: EventFlags) {
        self.host |= flags;
        if !self.backlog.is_empty() {
            let (front, back) = self.backlog.as_slices();
            let taken = write(&self.socket, &[IoSlice::new(front), IoSlice::new(back)]);
            self.backlog.drain(..taken);
            self.forwarded += taken as u32;
            self.pass_on_shutdown();
        }
    }

    pub fn note_credit(&mut self, header: &Header) {
        self.guest_window = header.buf_alloc.get();
        self.guest_forwarded = Wrapping(header.fwd_cnt.get());
    }

    /// Takes a packet from the guest. An error means that this connection must be reset.
    pub fn receive(&mut self, header: &Header, mut payload: Buffers<'_>) -> Result<(), Misuse> {
        self.note_credit(header);
        match header.op.get() {
            RESPONSE if !self.established => {
                self.established = true;
                if self.greet {
                    let line = format!("OK {}\n", self.ports.host);
                    write(&self.socket, &[IoSlice::new(line.as_bytes())]);
                }
            }
            DATA if self.established && self.guest_shut & NO_SEND == 0 => {
                self.forward(&payload.split_front(header.len.get() as usize)?)?;
            }
            SHUTDOWN => self.guest_shut |= header.flags.get() & (NO_SEND | NO_RECEIVE),
            RESET => (self.guest_shut, self.guest_gone) = (NO_SEND | NO_RECEIVE, true),
            CREDIT_UPDATE => {}
            CREDIT_REQUEST => self.credit_asked = true,
            _ => return Err(Misuse),
        }
        self.pass_on_shutdown();
        Ok(())
    }

    fn forward(&mut self, data: &Buffers<'_>) -> Result<(), Misuse> {
        if self.backlog.len() + data.len() > WINDOW as usize {
            return Err(Misuse);
        }
        let mut pieces = &mut Vec::from_iter(data.sources())[..];
        if self.backlog.is_empty() {
            let taken = write(&self.socket, pieces);
            IoSlice::advance_slices(&mut pieces, taken);
            self.forwarded += taken as u32;
        }
        pieces.iter().for_each(|piece| self.backlog.extend(&**piece));
        Ok(())
    }

    fn pass_on_shutdown(&self) {
        if self.guest_shut == NO_SEND && self.backlog.is_empty() {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    fn header(&mut self, op: u16) -> Header {
        (self.announced, self.credit_asked) = (self.forwarded, false);
        let (buf_alloc, fwd_cnt) = (WINDOW.into(), self.forwarded.0.into());
        Header { buf_alloc, fwd_cnt, ..Header::to_guest(self.guest_address, self.ports, op) }
    }

    /// Sends a packet without data, if the guest has a buffer for it.
    fn signal(&mut self, ring: &mut Ring<'_>, op: u16, flags: u32) -> Result<bool, Misuse> {
        super::send_bare(ring, || Header { flags: flags.into(), ..self.header(op) })
    }

    /// Sends the guest what is due, as far as its credit and its buffers go.
    pub fn transmit(&mut self, ring: &mut Ring<'_>) -> Result<(), Misuse> {
        if self.guest_gone {
            return Ok(());
        }
        if let Some(op) = self.opening {
            if !self.signal(ring, op, 0)? {
                return Ok(());
            }
            self.opening = None;
        }
        if self.guest_shut == NO_SEND | NO_RECEIVE {
            self.guest_gone = self.signal(ring, RESET, 0)?;
            return Ok(());
        }
        if !self.established {
            return Ok(());
        }
        if self.guest_shut & NO_RECEIVE != 0 {
            self.host.remove(EventFlags::IN);
        }
        while self.host.contains(EventFlags::IN) && self.send_data(ring)? {}
        let shut = match self.host {
            flags if flags.contains(EventFlags::IN) => self.host_shut,
            flags if flags.intersects(EventFlags::HUP | EventFlags::ERR) => NO_SEND | NO_RECEIVE,
            flags if flags.contains(EventFlags::RDHUP) => NO_SEND,
            _ => 0,
        };
        if shut != self.host_shut && self.signal(ring, SHUTDOWN, shut)? {
            self.host_shut = shut;
        }
        if self.credit_asked || (self.forwarded - self.announced).0 >= ANNOUNCE_EVERY {
            self.signal(ring, CREDIT_UPDATE, 0)?;
        }
        Ok(())
    }

    /// Reads the socket straight into the guest's buffers. Says whether to do so again.
    fn send_data(&mut self, ring: &mut Ring<'_>) -> Result<bool, Misuse> {
        let waiting = rustix::io::ioctl_fionread(&self.socket).unwrap_or(0) as usize;
        let credit = self.guest_window.saturating_sub((self.sent - self.guest_forwarded).0);
        let wanted = waiting.min(credit as usize);
        let (mut packets, mut room) = (Vec::new(), 0);
        while room < wanted && packets.len() < BUFFERS_PER_READ {
            let Some(mut request) = ring.pop()? else { break };
            let header = request.output.split_front(size_of::<Header>())?;
            let data = request.output.split_front(request.output.len().min(wanted - room))?;
            room += data.len();
            packets.push((request, header, data));
        }
        let mut count = 0;
        if room > 0 {
            let mut targets: Vec<_> = packets.iter_mut().flat_map(|p| p.2.targets()).collect();
            count = (&self.socket).read_vectored(&mut targets).unwrap_or(0);
        }
        let more = count > 0 && count < waiting;
        if count == waiting {
            self.host.remove(EventFlags::IN);
        }
        for (request, mut header, data) in packets {
            let length = data.len().min(count);
            count -= length;
            self.sent += length as u32;
            let op = if length > 0 { DATA } else { CREDIT_UPDATE };
            header.put(Header { len: (length as u32).into(), ..self.header(op) }.as_bytes())?;
            ring.complete(request, size_of::<Header>() + length)?;
        }
        Ok(more)
    }

    pub fn is_finished(&self) -> bool {
        self.backlog.is_empty() && (self.guest_gone || self.host_shut == NO_SEND | NO_RECEIVE)
    }
}

/// Returns how many bytes are dealt with. Those for a reader that has gone are dropped.
fn write(mut socket: &UnixStream, pieces: &[IoSlice<'_>]) -> usize {
    socket.write_vectored(pieces).unwrap_or_else(|error| match error.kind() {
        ErrorKind::WouldBlock => 0,
        _ => pieces.iter().map(|piece| piece.len()).sum(),
    })
}
