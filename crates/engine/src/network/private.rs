//! Private networks. Each is a folder with its subnet, and with its switch's socket while it is in use.

use std::net::{Ipv4Addr, Shutdown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use firesteel_net::switch::{Join, Welcome};
use firesteel_proto::channel::{self, Handle};
use firesteel_proto::frame;
use firesteel_proto::net::GUEST;
use ipnet::Ipv4Net;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::folder::{Document, Folder};
use crate::record::Record;
use crate::roles;
use crate::spec::check_name;
use crate::state::{Area, State};

/// Subnets come from here, unless the user chooses one.
const POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 192, 0, 0), 10);
const SUBNET_LENGTH: u8 = 20;
/// To Docker's users these are kinds of network, and not names.
const RESERVED: [&str; 5] = ["none", "host", "bridge", "auto", "tap"];
const SOCKET: &str = "switch";
/// One attempt can meet a switch that is just leaving. More mean that it keeps dying.
const ATTEMPTS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub created: SystemTime,
    pub subnet: Ipv4Net,
}

impl Document for Network {
    const FILE: &str = "network.json";
    const FORMAT: u32 = 1;
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NetworkDetails {
    pub name: String,
    pub network: Network,
    /// The VMs on it that are running, paused or asleep.
    pub vms: Vec<String>,
}

impl Network {
    /// With `wanted`, or with a subnet that none of `others` has.
    pub(crate) fn new(name: &str, wanted: Option<Ipv4Net>, others: &[Ipv4Net]) -> Result<Self> {
        check_name("network name", name)?;
        ensure!(!RESERVED.contains(&name), "{name} is a kind of network; choose another name");
        let is_free = |subnet: &Ipv4Net| !others.iter().any(|other| overlap(*subnet, *other));
        let subnet =
            wanted.map(|wanted| wanted.trunc()).or(POOL.subnets(SUBNET_LENGTH)?.find(is_free));
        let subnet =
            subnet.context("every subnet is taken; remove a network, or give `--subnet`")?;
        let (length, first) = (subnet.prefix_len(), subnet.addr().octets()[0]);
        ensure!((8..=30).contains(&length), "a subnet is from /8 to /30, not /{length}");
        ensure!(!matches!(first, 0 | 127 | 224..), "no VM can have an address of {subnet}");
        for own in [GUEST.trunc(), firesteel_net::tap::POOL] {
            ensure!(!overlap(subnet, own), "{subnet} overlaps {own}, which firesteel uses itself");
        }
        Ok(Self { created: SystemTime::now(), subnet })
    }

    /// It cannot be removed while its folder is open.
    pub(crate) fn borrow(state: &State, name: &str) -> Result<(Self, Folder)> {
        check_name("network name", name)?;
        let folder = state.borrow(Area::Networks, name)?.ok_or_else(|| Self::missing(name))?;
        Ok((folder.read()?, folder))
    }

    pub(crate) fn missing(name: &str) -> anyhow::Error {
        match name {
            "host" => anyhow!(
                "a VM cannot share the host's network; use `-p` or `--allow-private host:PORT`"
            ),
            _ => anyhow!("there is no network {name}; `firesteel network create {name}` makes it"),
        }
    }
}

pub fn overlap(a: Ipv4Net, b: Ipv4Net) -> bool {
    a.contains(&b) || b.contains(&a)
}

/// A running VM's place on a private network.
pub struct Membership {
    folder: Folder,
    names: Vec<String>,
    pub address: Ipv4Net,
    /// The connection to the switch.
    pub socket: UnixStream,
}

impl Membership {
    /// Also gives the socket of frames. The VM gets the address that it had, unless that is taken.
    pub fn join(state: &State, name: &str, record: &Record) -> Result<(Self, Handle)> {
        let (Network { subnet, .. }, folder) = Network::borrow(state, name)?;
        let own = [record.name(), record.id.as_str(), record.hostname()];
        let seat = record.spec.network.seats.get(name).cloned().unwrap_or_default();
        let aliases = record.spec.network.aliases.iter().chain(&seat.aliases);
        let names = own.into_iter().chain(aliases.map(|alias| &**alias));
        let names =
            Vec::from_iter(names.map(|name| name.trim_end_matches('.').to_ascii_lowercase()));
        // By its id, so that VMs seldom want the address of one that is asleep.
        let place = 1 + record.id.number() % (subnet.hostmask().to_bits() - 1);
        let earlier =
            record.reach.networks.iter().map(|(_, own)| own).find(|own| own.trunc() == subnet);
        let wanted = earlier.map_or((subnet.addr().to_bits() + place).into(), Ipv4Net::addr);
        let wanted = Ipv4Net::new(seat.address.unwrap_or(wanted), subnet.prefix_len())?;
        ensure!(
            wanted.trunc() == subnet,
            "{} is not in {subnet}, the subnet of {name}",
            wanted.addr()
        );
        let (socket, address, frames) = enter(&folder, wanted, &names)
            .with_context(|| format!("cannot join the network {name}"))?;
        ensure!(
            seat.address.is_none() || address == wanted,
            "{} is not free on the network {name}",
            wanted.addr()
        );
        Ok((Self { folder, names, address, socket }, frames))
    }

    /// What the gateway looks the members' names up with.
    pub fn directory(&self) -> Result<(Ipv4Net, Handle)> {
        Ok((self.address.trunc(), Handle::new(self.socket.try_clone()?)))
    }

    /// For when the switch has been killed.
    pub fn rejoin(&mut self) -> Result<Handle> {
        let (socket, address, frames) = enter(&self.folder, self.address, &self.names)?;
        ensure!(
            address == self.address,
            "another VM has taken the address {}",
            self.address.addr()
        );
        self.socket = socket;
        Ok(frames)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // The gateway has the socket too.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

fn enter(
    folder: &Folder,
    wanted: Ipv4Net,
    names: &[String],
) -> Result<(UnixStream, Ipv4Net, Handle)> {
    let join = Join { subnet: wanted.trunc(), wanted: wanted.addr(), names: names.into() };
    for _ in 0..ATTEMPTS {
        let socket =
            UnixStream::connect(folder.short_path(SOCKET)).or_else(|_| start_switch(folder))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        if let Ok(welcome) =
            frame::send(&socket, &join).and_then(|()| channel::receive::<Welcome>(&socket))
        {
            let (address, frames) = welcome.context("all of its addresses are in use")?;
            return Ok((socket, Ipv4Net::new(address, wanted.prefix_len())?, frames));
        }
    }
    bail!("its switch does not answer")
}

/// Connects to a new switch, or to the one that another keeper has just started.
fn start_switch(folder: &Folder) -> Result<UnixStream> {
    let turn = folder.open_file("starting", OFlags::RDWR | OFlags::CREATE)?;
    turn.lock()?;
    let path = folder.short_path(SOCKET);
    if let Ok(socket) = UnixStream::connect(&path) {
        return Ok(socket);
    }
    folder.remove_file(SOCKET)?;
    let listener = UnixListener::bind(&path)?;
    let socket = UnixStream::connect(&path)?;
    firesteel_host::spawn_with(roles::SWITCH, listener.into()).map(|()| socket)
}
