//! The switch of a private network: one process, for as long as any VM is on it.
//!
//! It gives each member an address, passes a frame on only if that is where it comes from, and knows
//! the members' names. It stores nothing: if it is killed, the keepers start another and join again.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result};
use firesteel_proto::channel::{self, Duplex, Handle};
use firesteel_proto::frame;
use ipnet::Ipv4Net;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::frame::{Head, LINK_HEADERS, LONGEST_FRAME, undelivered};
use crate::wire::Failure;

/// Frames beyond these many bytes, waiting for one member or for all, are dropped.
const MOST_WAITING: [usize; 2] = [8 << 20, 128 << 20];
const FRAME_OVERHEAD: usize = 64;
const MOST_READS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);
/// The longest IP header, and the 8 bytes after it that an ICMP error needs.
const QUOTED: usize = 68;
const LISTENER: u64 = u64::MAX;

/// A keeper's first message. It is a member until it closes the connection.
#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub subnet: Ipv4Net,
    /// It gets the first free address from this one on.
    pub wanted: Ipv4Addr,
    /// In lower case.
    pub names: Vec<String>,
}

/// The member's address and its end of a socket of frames, unless the network is full.
pub type Welcome = Option<(Ipv4Addr, Handle)>;

/// A member's connection, as a way to ask for the addresses of a name.
pub struct Directory {
    pub subnet: Ipv4Net,
    link: Duplex,
}

impl Directory {
    pub fn new(subnet: Ipv4Net, socket: Handle) -> io::Result<Self> {
        let socket = UnixStream::from(socket.into_fd());
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { subnet, link: Duplex::new(socket) })
    }

    pub fn look_up(&mut self, name: &str) -> io::Result<Vec<Ipv4Addr>> {
        self.link.push(&name)?;
        self.link.flush()?;
        loop {
            // An answer to an earlier question may have come late.
            let (answered, addresses): (String, _) = self.link.wait()?;
            if answered == name {
                return Ok(addresses);
            }
        }
    }
}

struct Member {
    keeper: UnixStream,
    frames: OwnedFd,
    names: Vec<String>,
    queue: VecDeque<Vec<u8>>,
    waiting: usize,
}

struct Switch {
    epoll: OwnedFd,
    members: BTreeMap<Ipv4Addr, Member>,
    waiting: usize,
}

fn token(address: Ipv4Addr, is_frames: bool) -> EventData {
    EventData::new_u64(u64::from(address.to_bits()) << 1 | u64::from(is_frames))
}

/// Runs until the last member has left. The first must be waiting already.
pub fn serve(listener: &UnixListener) -> Result<()> {
    let files = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&epoll, listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    let mut switch = Switch { epoll, members: BTreeMap::new(), waiting: 0 };
    let mut buffer = vec![0; LONGEST_FRAME];
    loop {
        let mut space = [MaybeUninit::uninit(); 64];
        let ready = match epoll::wait(&switch.epoll, &mut space, None) {
            Err(Errno::INTR) => continue,
            other => other?.0,
        };
        for &mut epoll::Event { data, .. } in ready {
            let address = Ipv4Addr::from_bits((data.u64() >> 1) as u32);
            match data.u64() {
                // A keeper that fails to join finds its connection closed.
                LISTENER => _ = listener.accept().map(|(keeper, _)| switch.admit(keeper)),
                token if token & 1 == 1 => switch.carry(address, &mut buffer),
                _ => switch.answer(address),
            }
        }
        if switch.members.is_empty() {
            return Ok(());
        }
    }
}

impl Switch {
    fn admit(&mut self, keeper: UnixStream) -> Result<()> {
        keeper.set_read_timeout(Some(PATIENCE))?;
        keeper.set_write_timeout(Some(PATIENCE))?;
        let Join { subnet, wanted, names } = frame::receive(&keeper)?;
        // A VM that has just stopped may be back before its leaving has been seen.
        self.answer(wanted);
        let mut addresses = subnet.hosts().skip_while(|&a| a < wanted).chain(subnet.hosts());
        let Some(address) = addresses.find(|address| !self.members.contains_key(address)) else {
            return Ok(channel::send(&keeper, &Welcome::None)?);
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (frames, far) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        for socket in [&frames, &far] {
            sockopt::set_socket_send_buffer_size(socket, 1 << 20)?;
        }
        channel::send(&keeper, &Some((address, Handle::new(far))))
            .context("the keeper has gone")?;
        epoll::add(&self.epoll, &keeper, token(address, false), EventFlags::IN)?;
        epoll::add(&self.epoll, &frames, token(address, true), EventFlags::IN)?;
        self.members
            .insert(address, Member { keeper, frames, names, queue: VecDeque::new(), waiting: 0 });
        Ok(())
    }

    /// Answers a member's question if it has one, and lets go of it if it has left.
    fn answer(&mut self, address: Ipv4Addr) {
        let Some(Member { keeper, .. }) = self.members.get(&address) else { return };
        if net::recv(keeper, &mut [0], net::RecvFlags::PEEK | net::RecvFlags::DONTWAIT)
            == Err(Errno::AGAIN)
        {
            return;
        }
        let answered = frame::receive(keeper).and_then(|name: String| {
            let named = self.members.iter().filter(|(_, member)| member.names.contains(&name));
            let mut addresses = Vec::from_iter(named.map(|(address, _)| *address));
            // Members that share a name share its callers.
            let turn = usize::from_ne_bytes(firesteel_proto::random()).checked_rem(addresses.len());
            addresses.rotate_left(turn.unwrap_or(0));
            frame::send(keeper, &(name, addresses))
        });
        if answered.is_err() {
            // What it sent last is still passed on.
            self.carry(address, &mut vec![0; LONGEST_FRAME]);
            self.waiting -= self.members.remove(&address).map_or(0, |member| member.waiting);
        }
    }

    fn carry(&mut self, from: Ipv4Addr, buffer: &mut [u8]) {
        self.send_waiting(from);
        for _ in 0..MOST_READS {
            let Some(Member { frames, .. }) = self.members.get(&from) else { return };
            let frame = match rustix::io::read(frames, &mut *buffer) {
                Ok(length @ 1..) => &buffer[..length],
                Err(Errno::AGAIN) => return,
                // Its VMM has gone, and its keeper will follow.
                _ => return epoll::delete(&self.epoll, frames).unwrap_or(()),
            };
            let packet = Head::copy(&[IoSlice::new(frame)]).packet();
            match packet.filter(|packet| packet.from == from).map(|packet| packet.to) {
                Some(IpAddr::V4(to)) if self.members.contains_key(&to) => self.send(to, frame),
                Some(to) => {
                    let quoted = &frame[LINK_HEADERS..frame.len().min(LINK_HEADERS + QUOTED)];
                    let error = undelivered(to, from.into(), Failure::NoHost, quoted);
                    error.into_iter().for_each(|error| self.send(from, &error));
                }
                None => {}
            }
        }
    }

    fn send(&mut self, to: Ipv4Addr, frame: &[u8]) {
        let Some(member) = self.members.get_mut(&to) else { return };
        if member.queue.is_empty() {
            if rustix::io::write(&member.frames, frame) != Err(Errno::AGAIN) {
                return;
            }
            let flags = EventFlags::IN | EventFlags::OUT;
            let _ = epoll::modify(&self.epoll, &member.frames, token(to, true), flags);
        }
        if member.queue.is_empty()
            || member.waiting < MOST_WAITING[0] && self.waiting < MOST_WAITING[1]
        {
            member.waiting += frame.len() + FRAME_OVERHEAD;
            self.waiting += frame.len() + FRAME_OVERHEAD;
            member.queue.push_back(frame.into());
        }
    }

    fn send_waiting(&mut self, to: Ipv4Addr) {
        let Some(member) = self.members.get_mut(&to).filter(|m| !m.queue.is_empty()) else {
            return;
        };
        let leaves =
            |frame: &mut Vec<u8>| rustix::io::write(&member.frames, frame) != Err(Errno::AGAIN);
        while let Some(frame) = member.queue.pop_front_if(leaves) {
            member.waiting -= frame.len() + FRAME_OVERHEAD;
            self.waiting -= frame.len() + FRAME_OVERHEAD;
        }
        if member.queue.is_empty() {
            let _ = epoll::modify(&self.epoll, &member.frames, token(to, true), EventFlags::IN);
        }
    }
}
