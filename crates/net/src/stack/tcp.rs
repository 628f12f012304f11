//! One TCP connection of the guest (RFC 9293), joined to a socket of the host.
//!
//! The link to the guest keeps order and has no congestion, and the host's kernel deals with the real
//! network. So this is little more than sequence numbers, and bytes go between the guest's memory and
//! the socket in one copy. What the guest has not acknowledged stays in the socket: it is only peeked.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use etherparse::{TcpHeader, TcpOptionElement};
use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, ioctl_fionread, writev};
use rustix::net::{RecvAncillaryBuffer, RecvFlags, Shutdown, recv, recvmsg, shutdown};

use super::Guest;
use crate::frame;
use crate::wire::Flow;

/// The most that the guest may send beyond what the socket has taken.
const WINDOW: u32 = 512 << 10;
const WINDOW_SHIFT: u8 = 4;
/// The data in one frame, in either direction.
const MOST_DATA: usize = 65408;
const FRAMES_PER_READ: usize = 8;
pub const SCRATCH: usize = MOST_DATA * FRAMES_PER_READ;
/// A peek starts with what is in flight, so with more than this the next waits for an ACK.
const MOST_SKIPPED: u64 = 16 << 10;
/// Linux delays no ACK for two segments, so that wait is short.
const SEGMENTS: [u16; 2] = [64, MOST_SKIPPED as u16 / 2];
/// The guest may delay an ACK by half of the first.
const PATIENCE: [Duration; 2] = [Duration::from_millis(400), Duration::from_secs(60)];
/// Once the far end is gone, a guest that takes nothing for about this long loses the rest.
const LAST_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
pub enum Status {
    Idle,
    /// It has more for the guest.
    NoRoom,
    Closed,
    /// Both ends must be reset.
    Broken,
}

pub struct Connection {
    pub flow: Flow,
    pub socket: OwnedFd,
    pub is_busy: bool,
    pub timeout: Option<Instant>,
    patience: Duration,
    /// The socket may hold bytes that have not been sent.
    readable: bool,
    /// The far end has closed its side, or has failed.
    far_closed: bool,
    broken: bool,

    /// Towards the guest. Places count from the SYN, which has the sequence number `origin`.
    origin: u32,
    acked: u64,
    sent: u64,
    /// After a timeout, `sent` goes back and this does not.
    most_sent: u64,
    fin: Option<u64>,
    /// Bytes that the guest has acknowledged, and that are still in the socket.
    spent: usize,
    guest_window: u64,
    /// Without one, neither side scales its window.
    guest_shift: Option<u8>,
    segment: u16,

    /// From the guest: the sequence number of its SYN, once that has come, and the next one.
    guest_origin: Option<u32>,
    expected: u32,
    /// The end of the window that it has been offered.
    edge: u32,
    /// What the socket had no room for.
    backlog: VecDeque<u8>,
    guest_closed: bool,
    /// The guest's FIN has been passed on.
    shut: bool,
    ack_due: bool,
    probe_due: bool,
}

impl Connection {
    /// Answers the guest's `syn`, or without one calls the guest.
    pub fn new(flow: Flow, socket: OwnedFd, syn: Option<&TcpHeader>) -> Self {
        let mut connection = Self {
            flow,
            socket,
            is_busy: false,
            timeout: None,
            patience: PATIENCE[0],
            readable: false,
            far_closed: false,
            broken: false,
            origin: u32::from_ne_bytes(firesteel_proto::random()),
            acked: 0,
            sent: 0,
            most_sent: 0,
            fin: None,
            spent: 0,
            guest_window: 0,
            guest_shift: None,
            // RFC 9293, 3.7.1
            segment: 536,
            guest_origin: None,
            expected: 0,
            edge: 0,
            backlog: VecDeque::new(),
            guest_closed: false,
            shut: false,
            ack_due: false,
            probe_due: false,
        };
        syn.into_iter().for_each(|syn| connection.take_syn(syn));
        connection
    }

    fn take_syn(&mut self, syn: &TcpHeader) {
        self.guest_origin = Some(syn.sequence_number);
        self.expected = syn.sequence_number.wrapping_add(1);
        self.guest_window = syn.window_size.into();
        for option in syn.options_iterator().map_while(Result::ok) {
            match option {
                TcpOptionElement::MaximumSegmentSize(size) => {
                    self.segment = size.clamp(SEGMENTS[0], SEGMENTS[1]);
                }
                // RFC 7323, 2.3
                TcpOptionElement::WindowScale(shift) => self.guest_shift = Some(shift.min(14)),
                _ => {}
            }
        }
    }

    pub fn was_opened_by(&self, syn: &TcpHeader) -> bool {
        self.guest_origin == Some(syn.sequence_number)
    }

    /// The memory that it takes beyond its own size.
    pub fn held(&self) -> usize {
        self.backlog.capacity()
    }

    pub fn is_drained(&self) -> bool {
        self.shut || self.broken || self.acked == 0
    }

    pub fn host_changed(&mut self, flags: EventFlags) {
        self.readable |= flags.contains(EventFlags::IN);
        self.far_closed |= flags.contains(EventFlags::RDHUP);
        // A clean end in both directions is a hang-up too.
        self.broken |=
            flags.contains(EventFlags::ERR) || flags.contains(EventFlags::HUP) && !self.shut;
        if !self.backlog.is_empty() {
            let (front, back) = self.backlog.as_slices();
            let taken = write(&self.socket, &[front, back].map(IoSlice::new), &mut self.broken);
            self.backlog.drain(..taken);
            if self.backlog.is_empty() {
                (self.backlog, self.ack_due) = (VecDeque::new(), true);
                self.pass_on_close();
            }
        }
    }

    fn pass_on_close(&mut self) {
        if self.guest_closed && self.backlog.is_empty() {
            self.shut = true;
            self.broken |= shutdown(&self.socket, Shutdown::Write).is_err();
        }
    }

    /// Takes a segment that is no reset. False means that it is from another connection.
    pub fn take(&mut self, header: &TcpHeader, data: &mut [IoSlice<'_>], may_hold: bool) -> bool {
        if !header.ack {
            // The guest has missed the answer to its SYN.
            self.sent *= u64::from(self.acked > 0 || !header.syn);
            return true;
        }
        let newly = u64::from(header.acknowledgment_number.wrapping_sub(self.number(self.acked)));
        if self.acked == 0 {
            if newly != 1 || self.most_sent == 0 || header.syn == self.guest_origin.is_some() {
                return false;
            }
            if header.syn {
                self.take_syn(header);
            }
        }
        if newly <= self.most_sent - self.acked {
            self.take_ack(newly);
            if !header.syn {
                self.guest_window = u64::from(header.window_size) << self.guest_shift.unwrap_or(0);
            }
        }
        self.ack_due |= header.syn;
        if !header.syn {
            self.take_data(header, data, may_hold);
        }
        true
    }

    fn take_ack(&mut self, newly: u64) {
        if newly > 0 {
            let data_end = (self.acked + newly).min(self.fin.unwrap_or(u64::MAX));
            self.spent += data_end.saturating_sub(self.acked.max(1)) as usize;
            self.acked += newly;
            self.sent = self.sent.max(self.acked);
            (self.timeout, self.patience) = (None, PATIENCE[0]);
        }
    }

    fn take_data(&mut self, header: &TcpHeader, mut data: &mut [IoSlice<'_>], may_hold: bool) {
        let length: usize = data.iter().map(|piece| piece.len()).sum();
        // Of a segment that comes early, this is more than its length.
        let old = self.expected.wrapping_sub(header.sequence_number) as usize;
        // A probe of the window, or a keep-alive, is one byte old.
        self.ack_due |= !self.broken && (length > 0 || header.fin || old == 1);
        if old > length || self.guest_closed || self.broken {
            return;
        }
        IoSlice::advance_slices(&mut data, old);
        let mut taken = 0;
        if self.backlog.is_empty() && old < length {
            taken = write(&self.socket, data, &mut self.broken);
            IoSlice::advance_slices(&mut data, taken);
        }
        let rest = length - old - taken;
        if rest == 0 || may_hold && self.backlog.len() + rest <= WINDOW as usize {
            data.iter().for_each(|piece| self.backlog.extend(&**piece));
            taken += rest + usize::from(header.fin);
            self.guest_closed = header.fin;
            self.pass_on_close();
        }
        self.expected = self.expected.wrapping_add(taken as u32);
    }

    pub fn time_out(&mut self) {
        (self.timeout, self.patience) = (None, (2 * self.patience).min(PATIENCE[1]));
        self.probe_due = self.sent == self.acked;
        self.readable |= self.sent > self.acked;
        self.sent = self.acked;
    }

    fn number(&self, place: u64) -> u32 {
        self.origin.wrapping_add(place as u32)
    }

    fn header(&mut self, place: u64) -> TcpHeader {
        // While there is a backlog the window does not move, or every byte would go through that.
        if self.backlog.is_empty() {
            self.edge = self.expected.wrapping_add(WINDOW);
        }
        let window = Some(self.edge.wrapping_sub(self.expected)).filter(|&left| left <= WINDOW);
        let shift = if self.guest_shift.is_some() && place > 0 { WINDOW_SHIFT } else { 0 };
        TcpHeader {
            sequence_number: self.number(place),
            ack: self.guest_origin.is_some(),
            acknowledgment_number: self.expected,
            window_size: (window.unwrap_or(0) >> shift).try_into().unwrap_or(u16::MAX),
            ..TcpHeader::default()
        }
    }

    /// If its number is not the one that the guest expects, the guest asks, and is reset again.
    pub fn reset(&self) -> Vec<u8> {
        let header = TcpHeader {
            sequence_number: self.number(self.most_sent),
            acknowledgment_number: self.expected,
            ack: true,
            rst: true,
            ..TcpHeader::default()
        };
        frame::tcp(self.flow, header, 0, 0)
    }

    /// Sends a segment without data. `None` means that the guest has no room.
    fn signal(&mut self, guest: &mut impl Guest, header: TcpHeader) -> Option<()> {
        let count = u64::from(header.syn || header.fin);
        guest.send(&frame::tcp(self.flow, header, 0, 0)).then(|| self.advance(count))
    }

    fn advance(&mut self, count: u64) {
        self.sent += count;
        self.most_sent = self.most_sent.max(self.sent);
        self.ack_due = false;
    }

    /// Sends the guest what is due.
    pub fn give(&mut self, guest: &mut impl Guest, now: Instant, scratch: &mut [u8]) -> Status {
        while self.spent > 0 {
            // From a TCP socket, this copies nothing.
            let most = self.spent.min(scratch.len());
            match recv(&self.socket, &mut scratch[..most], RecvFlags::TRUNC) {
                Ok((_, count @ 1..)) => self.spent -= count,
                _ => return Status::Broken,
            }
        }
        if self.send(guest, scratch).is_none() {
            return Status::NoRoom;
        }
        let unfinished = self.sent > self.acked || self.readable;
        if self.broken && (!unfinished || self.patience > LAST_PATIENCE) {
            return Status::Broken;
        }
        if self.shut && self.fin.is_some_and(|fin| self.acked > fin) {
            return Status::Closed;
        }
        // The guest forgets a connection that it has closed if the far end never does the same.
        let wait = unfinished.then_some(self.patience).or(self.shut.then_some(PATIENCE[1]));
        self.timeout = wait.map(|wait| self.timeout.map_or(now + wait, |due| due.min(now + wait)));
        Status::Idle
    }

    fn send(&mut self, guest: &mut impl Guest, scratch: &mut [u8]) -> Option<()> {
        if self.sent == 0 {
            let mut header = TcpHeader { syn: true, ..self.header(0) };
            let options = [
                TcpOptionElement::MaximumSegmentSize(MOST_DATA as u16),
                TcpOptionElement::WindowScale(WINDOW_SHIFT),
            ];
            let scales = self.guest_origin.is_none() || self.guest_shift.is_some();
            header.set_options(&options[..1 + usize::from(scales)]).expect("two options fit");
            self.signal(guest, header)?;
        }
        if self.acked == 0 {
            return Some(());
        }
        let fin_is_sent = self.fin.is_some_and(|fin| self.sent > fin);
        self.readable &= !fin_is_sent;
        while self.readable && self.send_data(guest, scratch)? {}
        if self.far_closed && !self.readable && !self.broken && !fin_is_sent {
            let header = TcpHeader { fin: true, ..self.header(self.sent) };
            self.signal(guest, header)?;
            self.fin = Some(self.sent - 1);
        }
        if self.ack_due {
            let header = self.header(self.most_sent);
            self.signal(guest, header)?;
        }
        if self.probe_due {
            let mut header = self.header(self.acked);
            header.sequence_number = self.number(self.acked - 1);
            self.signal(guest, header)?;
            self.probe_due = false;
        }
        Some(())
    }

    /// Peeks the socket straight into the guest's buffers. Says whether to do so again.
    fn send_data(&mut self, guest: &mut impl Guest, scratch: &mut [u8]) -> Option<bool> {
        let in_flight = self.sent - self.acked;
        if in_flight > MOST_SKIPPED {
            return Some(false);
        }
        let unsent = ioctl_fionread(&self.socket).unwrap_or(0).saturating_sub(in_flight);
        let wanted = unsent.min(self.guest_window.saturating_sub(in_flight)) as usize;
        let mut count = 0;
        if wanted > 0 {
            let (headers, skipped) = (frame::tcp_headers(self.flow), in_flight as usize);
            let starts = (0..wanted).step_by(MOST_DATA).take(FRAMES_PER_READ);
            let lengths = Vec::from_iter(starts.map(|at| headers + MOST_DATA.min(wanted - at)));
            let mut room = guest.room(&lengths, headers)?;
            room.insert(0, IoSliceMut::new(&mut scratch[..skipped]));
            let control = &mut RecvAncillaryBuffer::default();
            match recvmsg(&self.socket, &mut room, control, RecvFlags::PEEK) {
                Ok(peeked) => count = peeked.bytes.saturating_sub(skipped),
                Err(_) => self.broken = true,
            }
            for length in (0..count).step_by(MOST_DATA).map(|at| MOST_DATA.min(count - at)) {
                let header = TcpHeader { psh: true, ..self.header(self.sent) };
                guest.deliver(
                    &frame::tcp(self.flow, header, length, self.segment),
                    headers + length,
                );
                self.advance(length as u64);
            }
        }
        self.readable = (count as u64) < unsent;
        Some(count > 0)
    }
}

/// Gives how many bytes the socket has taken.
fn write(socket: &OwnedFd, pieces: &[IoSlice<'_>], broken: &mut bool) -> usize {
    writev(socket, pieces).unwrap_or_else(|errno| {
        *broken |= errno != Errno::AGAIN;
        0
    })
}
