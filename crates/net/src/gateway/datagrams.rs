//! UDP and ping. Each flow of the guest has a connected socket, so only its far end can answer.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use etherparse::{icmpv4, icmpv6};
use firesteel_proto::net::{GATEWAY, GATEWAY_V6, HOST};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType, ipproto};

use super::listeners::{SOCKET_FLAGS, family};
use super::{Gateway, MOST_READS, Source, dns, lock};
use crate::policy::Objection;
use crate::wire::{Datagram, Failure, Flow, Kind, Tell};

/// Beyond this, the one that has been silent longest goes.
const MOST_FLOWS: usize = 1024;
/// RFC 4787 asks for two minutes at least.
const SILENCE: Duration = Duration::from_secs(180);
const LONGEST: usize = 65535;
const FIRST_PORT: u16 = 1024;
/// A ping's type, code, checksum and identifier. The kernel fills in the last two.
const PING_HEADER: usize = 6;

#[derive(Default)]
pub struct Datagrams {
    flows: BTreeMap<u64, Entry>,
    numbers: BTreeMap<(Kind, Flow), u64>,
    last_number: u64,
    next_sweep: Option<Instant>,
    buffer: Vec<u8>,
}

struct Entry {
    kind: Kind,
    flow: Flow,
    far: Far,
    used: Instant,
}

enum Far {
    Socket(OwnedFd),
    /// A client of the published port with this index.
    Client(usize, SocketAddr),
}

impl Kind {
    fn name(self) -> &'static str {
        if self == Self::Udp { "udp" } else { "ping" }
    }
}

impl Datagrams {
    fn retain(&mut self, mut stays: impl FnMut(&Entry) -> bool) {
        self.flows.retain(|_, entry| stays(entry));
        self.numbers.retain(|_, number| self.flows.contains_key(number));
    }

    /// Forgets the flows that have fallen silent, and says how soon to call again.
    pub fn expire(&mut self) -> Option<Duration> {
        let (due, now) = (self.next_sweep?, Instant::now());
        if due <= now {
            self.retain(|entry| now - entry.used < SILENCE);
            self.next_sweep = (!self.flows.is_empty()).then_some(now + SILENCE);
        }
        self.next_sweep.map(|due| due - now)
    }

    fn add(&mut self, kind: Kind, flow: Flow, far: Far) -> u64 {
        if self.flows.len() >= MOST_FLOWS {
            let oldest = self.flows.values().map(|entry| entry.used).min();
            self.retain(|entry| Some(entry.used) != oldest);
        }
        let used = Instant::now();
        self.last_number += 1;
        self.next_sweep.get_or_insert(used + SILENCE);
        self.numbers.insert((kind, flow), self.last_number);
        self.flows.insert(self.last_number, Entry { kind, flow, far, used });
        self.last_number
    }

    fn touch(&mut self, number: u64) -> Option<&Entry> {
        let entry = self.flows.get_mut(&number)?;
        entry.used = Instant::now();
        Some(entry)
    }
}

impl Gateway {
    /// Sends what the guest has sent.
    pub(super) fn send(&mut self, datagram: Datagram) {
        let Datagram { flow, kind, .. } = datagram;
        let is_ours = [GATEWAY.into(), GATEWAY_V6.into(), HOST.into()].contains(&flow.far.ip());
        match kind {
            Kind::Udp if flow.far == (GATEWAY, dns::PORT).into() => self.clerks.query(datagram),
            Kind::Ping if is_ours => self.tell(Tell::Received(datagram)),
            _ => {
                if let Err(failure) = self.send_out(datagram) {
                    self.tell(Tell::Undelivered(flow, kind, failure));
                }
            }
        }
    }

    fn send_out(&mut self, Datagram { flow, kind, mut data }: Datagram) -> Result<(), Failure> {
        let known = self.datagrams.numbers.get(&(kind, flow)).copied();
        let number = known.map_or_else(|| self.open_flow(kind, flow), Ok)?;
        if kind == Kind::Ping {
            let is_v4 = flow.far.ip().to_canonical().is_ipv4();
            let request = if is_v4 { icmpv4::TYPE_ECHO_REQUEST } else { icmpv6::TYPE_ECHO_REQUEST };
            data.splice(..0, [request, 0, 0, 0, 0, 0]);
        }
        let sent = match self.datagrams.touch(number).map(|entry| &entry.far) {
            Some(Far::Socket(socket)) => net::send(socket, &data, SendFlags::empty()),
            Some(Far::Client(index, client)) if let Some(listener) = self.listeners.get(*index) => {
                net::sendto(&listener.socket, &data, SendFlags::empty(), client)
            }
            _ => Ok(0),
        };
        match sent {
            Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::MSGSIZE) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn open_flow(&mut self, kind: Kind, flow: Flow) -> Result<u64, Failure> {
        // Otherwise a ping could pass under the rule for a port, or a datagram as a ping.
        if (kind == Kind::Ping) != (flow.far.port() == 0) || flow.far.ip() == GATEWAY {
            return Err(Failure::Closed);
        }
        let real = lock(&self.warden).admit(kind.name(), flow.far)?;
        let icmp = if real.is_ipv4() { ipproto::ICMP } else { ipproto::ICMPV6 };
        let protocol = (kind == Kind::Ping).then_some(icmp);
        let socket = net::socket_with(family(real), SocketType::DGRAM, SOCKET_FLAGS, protocol);
        if kind == Kind::Ping && socket.as_ref().err() == Some(&Errno::ACCESS) {
            let reason = "the host's net.ipv4.ping_group_range leaves this user out".into();
            let objection = Objection { reason, remedy: None };
            lock(&self.warden).refuse("ping", real.ip().to_string(), None, objection);
        }
        let (socket, number) = (socket?, self.datagrams.last_number + 1);
        net::connect(&socket, &real)?;
        let watched = self.events.watch(&socket, Source::Datagrams, number, EventFlags::IN);
        watched.or(Err(Failure::NoHost))?;
        Ok(self.datagrams.add(kind, flow, Far::Socket(socket)))
    }

    pub(super) fn hear_far_end(&mut self, number: u64) {
        for _ in 0..MOST_READS {
            let Datagrams { flows, buffer, .. } = &mut self.datagrams;
            let Some(Entry { kind, flow, far: Far::Socket(socket), used }) = flows.get_mut(&number)
            else {
                return;
            };
            buffer.clear();
            buffer.reserve(LONGEST);
            let (flow, kind) = (*flow, *kind);
            let news = match net::recv(socket, spare_capacity(buffer), RecvFlags::empty()) {
                Ok(_) => {
                    let data = buffer.get(if kind == Kind::Ping { PING_HEADER } else { 0 }..);
                    *used = Instant::now();
                    Tell::Received(Datagram { flow, kind, data: data.unwrap_or_default().into() })
                }
                Err(Errno::AGAIN) => return,
                Err(Errno::MSGSIZE) => continue,
                Err(errno) => Tell::Undelivered(flow, kind, errno.into()),
            };
            self.tell(news);
        }
    }

    /// Takes one datagram from a published port. Each client gets a port of the gateway's address.
    pub(super) fn hear_client(
        &mut self,
        index: usize,
        guest: SocketAddr,
    ) -> rustix::io::Result<()> {
        let (all, kind) = (&mut self.datagrams, Kind::Udp);
        all.buffer.clear();
        all.buffer.reserve(LONGEST);
        let room = spare_capacity(&mut all.buffer);
        let client = net::recvfrom(&self.listeners[index].socket, room, RecvFlags::empty())?.2;
        let client: SocketAddr = client.ok_or(Errno::INVAL)?.try_into()?;
        let is_it =
            |e: &&mut Entry| matches!(e.far, Far::Client(i, c) if (i, c) == (index, client));
        let flow = match all.flows.values_mut().find(is_it) {
            Some(entry) => {
                entry.used = Instant::now();
                entry.flow
            }
            None => loop {
                // At random, so that a copy's answer to an earlier client reaches no new one.
                let port = u16::from_ne_bytes(firesteel_proto::random());
                let flow = Flow { guest, far: (GATEWAY, port).into() };
                if port >= FIRST_PORT && !all.numbers.contains_key(&(kind, flow)) {
                    all.add(kind, flow, Far::Client(index, client));
                    break flow;
                }
            },
        };
        let data = all.buffer.clone();
        self.tell(Tell::Received(Datagram { flow, kind, data }));
        Ok(())
    }

    pub(super) fn cut_forbidden_datagrams(&mut self) {
        self.datagrams.retain(|Entry { kind, flow, far, .. }| {
            matches!(far, Far::Client(..))
                || lock(&self.warden).admit(kind.name(), flow.far).is_ok()
        });
    }
}
