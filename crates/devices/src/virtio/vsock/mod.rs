//! The socket device (virtio 1.2, section 5.10): guest streams joined to sockets that the keeper
//! hands over.

mod connection;
pub(super) mod packet;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use self::connection::Connection;
use self::packet::*;
use super::{Buffers, Device, Misuse, Ready, Ring, Wakeups};
use crate::state::{Saved, Section};

/// With this many resets unsent, the guest's packets wait until it supplies buffers.
const MOST_RESETS: usize = 1024;
/// With this many calls unanswered, they wait too. So many reports fit into the keeper's socket.
const MOST_RINGING: usize = 64;
/// Beyond this, the guest's calls are refused.
const MOST_CONNECTIONS: usize = 1024;
/// Host ports for calls to the guest start here, clear of those that are listened on.
const FIRST_PORT: u32 = 1 << 30;

pub struct Vsock {
    guest_address: u64,
    /// It is told of each call from the guest, which then waits in `ringing`.
    bell: Option<Box<dyn Fn(Ports) + Send>>,
    ringing: BTreeMap<Ports, Header>,
    wakeups: Arc<Wakeups>,
    connections: BTreeMap<Ports, Connection>,
    listener: Option<(u32, UnixStream)>,
    resets: VecDeque<Ports>,
    calls: u32,
}

#[derive(Serialize, Deserialize)]
struct State {
    /// Connections that the guest may believe open. Their host ends do not survive, so a restore
    /// resets each, in order with new calls. A transport reset event would race with those.
    resets: VecDeque<Ports>,
    calls: u32,
}

impl Saved for State {
    const KIND: &str = "vsock";
    const VERSION: u32 = 1;
}

impl Vsock {
    /// The guest's first connection to the listener's port is joined to its socket.
    pub fn new(wakeups: Arc<Wakeups>, listener: Option<(u32, UnixStream)>) -> Self {
        let (bell, ringing, connections, resets, calls) = Default::default();
        Self {
            guest_address: GUEST_CID,
            bell,
            ringing,
            wakeups,
            connections,
            listener,
            resets,
            calls,
        }
    }

    /// For a guest that can call any port. Each call must be given to [`Self::accept`].
    pub fn with_bell(
        wakeups: Arc<Wakeups>,
        guest_address: u32,
        bell: impl Fn(Ports) + Send + 'static,
    ) -> Self {
        Self {
            guest_address: guest_address.into(),
            bell: Some(Box::new(bell)),
            ..Self::new(wakeups, None)
        }
    }

    /// Without a socket, it refuses the call. The slot must be woken afterwards.
    pub fn accept(&mut self, ports: Ports, socket: Option<UnixStream>) {
        let Some(request) = self.ringing.remove(&ports) else { return };
        match socket.map(|socket| self.open(ports, socket, RESPONSE)) {
            Some(Ok(connection)) => connection.note_credit(&request),
            _ => self.resets.push_back(ports),
        }
    }

    /// Joins `socket` to a port of the guest. With `greet`, it gets a line when the guest accepts.
    /// The slot must be woken afterwards.
    pub fn connect(&mut self, port: u32, socket: UnixStream, greet: bool) -> io::Result<()> {
        loop {
            self.calls = (self.calls + 1) % FIRST_PORT;
            let ports = Ports { host: FIRST_PORT + self.calls, guest: port };
            if !self.connections.contains_key(&ports) {
                return self.open(ports, socket, REQUEST).map(|new| new.greet = greet);
            }
        }
    }

    fn open(&mut self, ports: Ports, socket: UnixStream, op: u16) -> io::Result<&mut Connection> {
        socket.set_nonblocking(true)?;
        self.wakeups.watch(&socket, token(ports))?;
        Ok(self.connections.entry(ports).or_insert(Connection::new(
            self.guest_address,
            ports,
            socket,
            op,
        )))
    }

    fn receive(&mut self, header: &Header, payload: Buffers<'_>) {
        if header.src_cid != self.guest_address || header.dst_cid != HOST_CID {
            return;
        }
        let ports = Ports { host: header.dst_port.get(), guest: header.src_port.get() };
        let accepted = if header.kind != STREAM {
            false
        } else if let Some(connection) = self.connections.get_mut(&ports) {
            connection.receive(header, payload).is_ok()
        } else if let Some(bell) = &self.bell {
            let calls = header.op == REQUEST && self.connections.len() < MOST_CONNECTIONS;
            if calls && self.ringing.insert(ports, *header).is_none() {
                bell(ports);
            }
            calls
        } else {
            let called = |(port, _): &mut (u32, _)| header.op == REQUEST && *port == ports.host;
            let opened = self.listener.take_if(called).map(|(_, s)| self.open(ports, s, RESPONSE));
            opened.is_some_and(|opened| opened.map(|new| new.note_credit(header)).is_ok())
        };
        if !accepted && header.op != RESET {
            self.connections.remove(&ports);
            self.resets.push_back(ports);
        }
    }

    fn send_resets(&mut self, ring: &mut Ring<'_>) -> Result<(), Misuse> {
        while let Some(&ports) = self.resets.front()
            && send_bare(ring, || Header::to_guest(self.guest_address, ports, RESET))?
        {
            self.resets.pop_front();
        }
        Ok(())
    }
}

/// Sends a packet without data, and says whether the guest had a buffer for it.
fn send_bare(ring: &mut Ring<'_>, header: impl FnOnce() -> Header) -> Result<bool, Misuse> {
    let Some(mut request) = ring.pop()? else { return Ok(false) };
    request.output.put(header().as_bytes())?;
    ring.complete(request, size_of::<Header>())?;
    Ok(true)
}

impl Device for Vsock {
    fn id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn features(&self) -> u64 {
        0
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[128, 128, 8]
    }

    fn config(&self) -> Vec<u8> {
        self.guest_address.to_le_bytes().into()
    }

    fn process(&mut self, rings: &mut [Ring<'_>], ready: &[Ready]) -> Result<(), Misuse> {
        let [to_guest, from_guest, _events] = rings else { return Err(Misuse) };
        for ready in ready {
            if let Some(connection) = self.connections.get_mut(&ports_of(ready.token)) {
                connection.host_changed(ready.flags);
            }
        }
        self.send_resets(to_guest)?;
        while self.resets.len() < MOST_RESETS
            && self.ringing.len() < MOST_RINGING
            && let Some(mut request) = from_guest.pop()?
        {
            let header = request.input.take()?;
            self.receive(&header, std::mem::take(&mut request.input));
            from_guest.complete(request, 0)?;
            self.send_resets(to_guest)?;
        }
        self.connections.values_mut().try_for_each(|connection| connection.transmit(to_guest))?;
        self.connections.retain(|_, connection| !connection.is_finished());
        Ok(())
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.resets.clear();
        self.ringing.clear();
    }

    fn save(&self) -> Section {
        let resets = self
            .resets
            .iter()
            .chain(self.connections.keys())
            .chain(self.ringing.keys())
            .copied()
            .collect();
        Section::new(&State { resets, calls: self.calls })
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let State { resets, calls } = saved.read()?;
        (self.resets, self.calls) = (resets, calls % FIRST_PORT);
        Ok(())
    }
}
