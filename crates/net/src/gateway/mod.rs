//! The gateway: the trusted end of a guest's network, and the only part that opens sockets.
//!
//! It is one thread for each VM, on the machine whose network the user has. It dials for the stack
//! what the policy allows, listens on published ports, relays datagrams and answers DNS.

mod clerks;
mod datagrams;
mod dial;
mod dns;
mod listeners;
mod orders;
mod streams;
mod vsock;
mod warden;

use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use firesteel_proto::channel::Duplex;
use firesteel_proto::lock;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::clerks::Clerks;
use self::datagrams::Datagrams;
pub use self::dial::admitted;
use self::dns::Resolver;
pub use self::dns::search_domains;
use self::listeners::Listener;
pub use self::orders::{News, Order, Report, Settings};
use self::streams::Streams;
use self::vsock::Door;
use self::warden::Warden;
pub use self::warden::{Refusal, Resolved};
use crate::switch::Directory;
use crate::wire::{Ask, Failure, LAST_ID, MOST_BACKLOG, MOST_CONNECTIONS, Tell};

/// Reads of one socket before the others get a turn.
const MOST_READS: usize = 64;

/// What an event is for. A token is this and a number.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Keeper,
    Stack,
    Clerks,
    Listener,
    Stream,
    Datagrams,
    Vsock,
}

const SOURCES: [Source; 7] = {
    use Source::*;
    [Keeper, Stack, Clerks, Listener, Stream, Datagrams, Vsock]
};

struct Events(OwnedFd);

impl Events {
    fn watch(
        &self,
        fd: impl AsFd,
        source: Source,
        number: u64,
        flags: EventFlags,
    ) -> io::Result<()> {
        let token = EventData::new_u64(number << 3 | source as u64);
        match epoll::add(&self.0, &fd, token, flags) {
            Err(Errno::EXIST) => Ok(epoll::modify(&self.0, fd, token, flags)?),
            other => Ok(other?),
        }
    }

    /// Closing a socket is not enough while another process has it.
    fn forget(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }
}

/// A socket of messages, which is watched for room only while something waits for that.
struct Peer {
    link: Duplex,
    source: Source,
    interest: EventFlags,
}

impl Peer {
    fn new(link: Duplex, source: Source) -> io::Result<Self> {
        link.socket.set_nonblocking(true)?;
        Ok(Self { link, source, interest: EventFlags::empty() })
    }

    fn flush(&mut self, events: &Events) -> io::Result<()> {
        self.link.flush()?;
        let mut interest = EventFlags::IN;
        interest.set(EventFlags::OUT, self.link.backlog() > 0);
        if std::mem::replace(&mut self.interest, interest) != interest {
            events.watch(&self.link.socket, self.source, 0, interest)?;
        }
        Ok(())
    }
}

struct Gateway {
    events: Events,
    keeper: Option<Peer>,
    stack: Option<Peer>,
    guest: Ipv4Addr,
    warden: Arc<Mutex<Warden>>,
    clerks: Arc<Clerks>,
    listeners: Vec<Listener>,
    porch: Option<Door>,
    streams: Streams,
    datagrams: Datagrams,
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::CONNREFUSED | Errno::CONNRESET => Self::Closed,
            Errno::ACCESS | Errno::PERM => Self::Forbidden,
            Errno::NETUNREACH | Errno::AFNOSUPPORT | Errno::ADDRNOTAVAIL => Self::NoNetwork,
            _ => Self::NoHost,
        }
    }
}

/// Serves one VM until its keeper and its stack have both gone.
pub fn serve(mut keeper: Duplex) -> Result<()> {
    match Gateway::open(&mut keeper) {
        Ok(mut gateway) => {
            keeper.push(&News::Listening(gateway.listeners.iter().map(|l| l.port).collect()))?;
            gateway.keeper = Some(Peer::new(keeper, Source::Keeper)?);
            gateway.run()
        }
        Err(error) => {
            keeper.push(&News::Failed(format!("{error:#}")))?;
            Ok(keeper.flush()?)
        }
    }
}

impl Gateway {
    fn open(keeper: &mut Duplex) -> Result<Self> {
        let Settings {
            stack,
            guest,
            policy,
            resolved,
            servers,
            directories,
            ports,
            earlier,
            vsock,
        } = keeper.wait()?;
        let files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: files, maximum: files })?;
        let most = files.map_or(usize::MAX, |files| files as usize / 2).min(MOST_CONNECTIONS);

        let events = Events(epoll::create(CreateFlags::CLOEXEC)?);
        let warden = Arc::new(Mutex::new(Warden::new(policy, resolved)));
        let directories =
            directories.into_iter().map(|(subnet, socket)| Directory::new(subnet, socket));
        let directories = Mutex::new(directories.collect::<io::Result<_>>()?);
        let resolver = Resolver { warden: warden.clone(), servers, directories };
        let clerks = Clerks::new(resolver)?;
        events.watch(&clerks.bell, Source::Clerks, 0, EventFlags::IN | EventFlags::ET)?;
        let stack =
            stack.map(|socket| Peer::new(Duplex::new(socket.into_fd().into()), Source::Stack));
        Ok(Self {
            listeners: listeners::listen(&ports, &earlier, &events)?,
            porch: vsock.map(|path| Door::open(path, &events)).transpose()?,
            keeper: None,
            stack: stack.transpose()?,
            streams: Streams::new(most),
            datagrams: Datagrams::default(),
            events,
            guest,
            warden,
            clerks,
        })
    }

    fn run(&mut self) -> Result<()> {
        loop {
            self.flush();
            if self.keeper.is_none() && self.stack.is_none() {
                return Ok(());
            }
            let longest = self.datagrams.expire().and_then(|left| left.try_into().ok());
            let mut space = [MaybeUninit::uninit(); 64];
            let ready = match epoll::wait(&self.events.0, &mut space, longest.as_ref()) {
                Err(Errno::INTR) => continue,
                other => other?.0,
            };
            for &mut epoll::Event { flags, data, .. } in ready {
                let number = data.u64() >> 3;
                match SOURCES[data.u64() as usize & 7] {
                    Source::Keeper => _ = self.hear_keeper().inspect_err(|_| self.lose_keeper()),
                    Source::Stack => _ = self.hear_stack(),
                    Source::Clerks => {
                        self.clerks.answers().into_iter().for_each(|a| self.tell(Tell::Received(a)))
                    }
                    Source::Listener => self.hear_listener(number as usize),
                    Source::Stream => self.stream_changed(number, flags),
                    Source::Datagrams => self.hear_far_end(number),
                    Source::Vsock => self.hear_porch(),
                }
            }
        }
    }

    fn flush(&mut self) {
        self.stack.take_if(|stack| stack.flush(&self.events).is_err());
        if self.keeper.as_mut().is_some_and(|keeper| keeper.flush(&self.events).is_err()) {
            self.lose_keeper();
        }
    }

    fn lose_keeper(&mut self) {
        (self.keeper, self.porch, self.listeners) = (None, None, Vec::new());
    }

    /// An honest stack has a bounded number of questions open, so only datagrams can pile up for it.
    fn tell(&mut self, news: Tell) {
        let is_datagram = matches!(news, Tell::Received(_) | Tell::Undelivered(..));
        let most = if is_datagram { MOST_BACKLOG } else { 2 * MOST_BACKLOG };
        if let Some(stack) = self.stack.as_mut().filter(|stack| stack.link.backlog() < most) {
            let _ = stack.link.push(&news);
        }
    }

    /// Reads once, and says whether there may be more.
    fn hear_stack(&mut self) -> bool {
        let mut hear = || {
            let Some(stack) = &mut self.stack else { return Ok(false) };
            let more = stack.link.fill()?;
            while let Some(stack) = &mut self.stack
                && let Some(ask) = stack.link.take()?
            {
                match ask {
                    Ask::Dial(id, to) if id < LAST_ID && id % 2 == 0 => self.dial(id, to),
                    Ask::Dial(..) => return Err(io::Error::from(io::ErrorKind::InvalidData)),
                    Ask::Abort(id) => {
                        self.abort(id);
                        self.tell(Tell::Aborted(id));
                    }
                    Ask::Send(datagram) => self.send(datagram),
                }
            }
            Ok(more)
        };
        hear().inspect_err(|_| self.stack = None).unwrap_or(false)
    }

    fn hear_keeper(&mut self) -> io::Result<()> {
        self.keeper.as_mut().map_or(Ok(false), |keeper| keeper.link.fill())?;
        while let Some(keeper) = &mut self.keeper
            && let Some(order) = keeper.link.take()?
        {
            let answer = match order {
                Order::Policy(policy) => {
                    lock(&self.warden).policy = policy;
                    self.cut_forbidden_streams();
                    self.cut_forbidden_datagrams();
                    News::Done
                }
                Order::Directory(subnet, socket) => {
                    let mut directories = lock(&self.clerks.resolver.directories);
                    directories.retain(|directory| directory.subnet != subnet);
                    directories.push(Directory::new(subnet, socket)?);
                    continue;
                }
                Order::Report => self.report(),
                Order::Close => {
                    // More than the socket holds.
                    (0..MOST_READS * MOST_READS).find(|_| !self.hear_stack());
                    (self.porch, self.listeners) = (None, Vec::new());
                    self.report()
                }
            };
            self.keeper.as_mut().map_or(Ok(()), |keeper| keeper.link.push(&answer))?;
        }
        Ok(())
    }

    fn report(&self) -> News {
        let warden = lock(&self.warden);
        News::Report(Report {
            refusals: warden.refusals.clone().into(),
            resolved: warden.resolved(),
        })
    }
}
