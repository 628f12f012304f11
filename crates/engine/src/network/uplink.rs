//! A keeper's hold on all that its VM's network leads to.
//!
//! The gateway starts when the guest first sends something, unless it has ports to listen on. So a VM
//! that never uses the network pays for one pair of sockets.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use firesteel_host::Outside;
use firesteel_net::gateway::{News, Order, Refusal, Report, Resolved, Settings};
use firesteel_net::policy::{Policy, domain};
use firesteel_net::port::Published;
use firesteel_net::tap::{self, Firewall, Tap};
use firesteel_proto::agent;
use firesteel_proto::channel::{Duplex, Handle};
use firesteel_proto::net::{GUEST, TapAddress, mac};
use firesteel_proto::vmm::{Cable, Command};
use rustix::event::{PollFd, PollFlags};

use super::private::{Membership, overlap};
use super::{NetMode, OwnTap, Reach};
use crate::calls::Place;
use crate::guest::PATIENCE;
use crate::outside::{self, Errand};
use crate::record::Record;
use crate::vmm::Vmm;

const GONE: &str = "the VM's network gateway has failed";
/// Descriptors that fit before the table must grow, which waits for RCU once threads exist.
const DESCRIPTOR_ROOM: i32 = 1023;

enum Gateway {
    /// With the far end of the stack's socket, if there is a stack.
    Unstarted(Box<Settings>, Option<UnixStream>),
    Running(Duplex),
    Closed,
}

pub struct Uplink {
    outside: Outside,
    gateway: Gateway,
    policy: Policy,
    memberships: Vec<Membership>,
    firewall: Option<Firewall>,
    /// For the VMM.
    commands: Vec<Command>,
}

impl Uplink {
    /// Takes all that the VM needs of the host, ahead of its start, and notes that in `record`.
    pub fn open(place: &Place, record: &mut Record) -> Result<Self> {
        let spec = &record.spec.network;
        let mut uplink = Self {
            outside: place.outside.clone(),
            gateway: Gateway::Closed,
            policy: spec.policy.clone(),
            memberships: Vec::new(),
            firewall: None,
            commands: Vec::new(),
        };
        let mut reach = Reach { tap: uplink.open_tap(record)?, ..Reach::default() };
        for name in &spec.networks {
            let (membership, socket) = Membership::join(&place.state(), name, record)?;
            let subnet = membership.address.trunc();
            if let Some((other, _)) =
                reach.networks.iter().find(|(_, own)| overlap(own.trunc(), subnet))
            {
                bail!("a VM cannot be on both {other} and {name}, whose addresses overlap");
            }
            reach.networks.push((name.clone(), membership.address));
            uplink.memberships.push(membership);
            uplink.commands.push(Command::Plug(Cable::Switch { socket, subnet }));
        }
        let (near, far) = spec.mode.cards().stack.then(UnixStream::pair).transpose()?.unzip();
        if let Some(far) = far {
            far.set_nonblocking(true)?;
            let (socket, listening) = (Handle::new(far), !spec.ports.is_empty());
            uplink.commands.push(Command::Plug(Cable::Gateway { socket, listening }));
        }
        let saved = record.layers.memory.iter().flat_map(|saved| saved.resolved.clone());
        let given =
            spec.hosts.iter().flat_map(|(name, address)| domain(name).map(|name| (*address, name)));
        let settings = Settings {
            stack: None,
            guest: reach.addresses().iter().next().unwrap_or(GUEST.addr()),
            policy: Policy::default(),
            resolved: saved.chain(given).collect(),
            servers: spec.dns.clone(),
            directories: Vec::new(),
            ports: spec.ports.clone(),
            earlier: record.reach.ports.clone(),
            vsock: spec.vsock.clone(),
        };
        uplink.gateway = Gateway::Unstarted(settings.into(), near);
        if !spec.ports.is_empty() || spec.vsock.is_some() {
            reach.ports = uplink.start_gateway()?;
        }
        record.reach = reach;
        Ok(uplink)
    }

    fn open_tap(&mut self, record: &Record) -> Result<Option<TapAddress>> {
        let (device, address) = match &record.spec.network.mode {
            NetMode::Auto | NetMode::None => return Ok(None),
            NetMode::Tap => {
                self.outside.require_here("`--net tap`")?;
                let earlier = record.reach.tap.and_then(|tap| tap.address);
                let wanted = earlier.map_or(record.id.number().into(), |own| own.addr());
                let (Tap { address, firewall }, device) = Tap::create(wanted, &self.policy)?;
                self.firewall = Some(firewall);
                (device, address)
            }
            &NetMode::Own(OwnTap { ref device, address, router }) => {
                self.outside.require_here("`--tap`")?;
                let by_name = crc32fast::hash(record.name().as_bytes());
                let mac = mac(address.map_or(by_name, |own| own.addr().to_bits()));
                (tap::open(device)?, TapAddress { mac, address, router })
            }
        };
        let firewall = self.firewall.as_ref().map(|firewall| firewall.socket.try_clone());
        let (device, firewall) = (Handle::new(device), firewall.transpose()?.map(Handle::new));
        self.commands.push(Command::Plug(Cable::Tap { device, firewall }));
        Ok(Some(address))
    }

    fn start_gateway(&mut self) -> Result<Vec<Published>> {
        let Gateway::Unstarted(settings, stack) =
            std::mem::replace(&mut self.gateway, Gateway::Closed)
        else {
            bail!(GONE)
        };
        drop(rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), DESCRIPTOR_ROOM));
        let mut link = Duplex::new(outside::call(&self.outside, &Errand::Gateway).context(GONE)?);
        link.socket.set_read_timeout(Some(PATIENCE))?;
        let directories =
            self.memberships.iter().map(Membership::directory).collect::<Result<_>>()?;
        let (stack, policy) = (stack.map(Handle::new), self.policy.clone());
        link.push(&Settings { stack, policy, directories, ..*settings })?;
        self.gateway = Gateway::Running(link);
        match self.answer()? {
            News::Listening(ports) => Ok(ports),
            News::Failed(reason) => bail!(reason),
            _ => bail!(GONE),
        }
    }

    /// Waits for the answer to what has been pushed.
    fn answer(&mut self) -> Result<News> {
        let Gateway::Running(link) = &mut self.gateway else { bail!(GONE) };
        // If the gateway has failed, its answer says why.
        let _ = link.flush();
        loop {
            match link.wait().context(GONE)? {
                News::Vsock(port, socket) => self.commands.extend(connect(port, socket)),
                answer => return Ok(answer),
            }
        }
    }

    /// `None` if the gateway is not running.
    fn call(&mut self, order: &Order) -> Result<Option<News>> {
        let Gateway::Running(link) = &mut self.gateway else { return Ok(None) };
        link.push(order)?;
        self.answer().map(Some)
    }

    /// Gives the VMM what has come for it. Call it before each wait.
    pub fn attend(&mut self, vmm: &mut Vmm) -> Result<()> {
        while let Gateway::Running(link) = &mut self.gateway
            && let Some(News::Vsock(port, socket)) = link.take()?
        {
            self.commands.extend(connect(port, socket));
        }
        self.commands.drain(..).try_for_each(|command| vmm.send(&command))
    }

    pub fn watched(&self) -> impl Iterator<Item = PollFd<'_>> {
        let switches =
            self.memberships.iter().map(|own| PollFd::new(&own.socket, PollFlags::RDHUP));
        switches.chain(self.gateway_socket().map(|socket| PollFd::new(socket, PollFlags::IN)))
    }

    fn gateway_socket(&self) -> Option<&UnixStream> {
        match &self.gateway {
            Gateway::Unstarted(_, stack) => stack.as_ref(),
            Gateway::Running(link) => Some(&link.socket),
            Gateway::Closed => None,
        }
    }

    /// `is_ready` tells of each of [`Self::watched`] in turn.
    pub fn hear(&mut self, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        for membership in self.memberships.iter_mut().filter(|_| is_ready()) {
            let socket = membership.rejoin().context("the VM has lost its private network")?;
            let subnet = membership.address.trunc();
            self.commands.push(Command::Plug(Cable::Switch { socket, subnet }));
            if let Gateway::Running(link) = &mut self.gateway {
                let (subnet, socket) = membership.directory()?;
                link.push(&Order::Directory(subnet, socket)).and_then(|()| link.flush())?;
            }
        }
        if self.gateway_socket().is_some() && is_ready() {
            match &mut self.gateway {
                Gateway::Running(link) => drop(link.fill().context(GONE)?),
                _ => drop(self.start_gateway()?),
            }
        }
        Ok(())
    }

    /// When this returns, the connections that `policy` forbids have been cut.
    pub fn set_policy(&mut self, policy: &Policy) -> Result<()> {
        if *policy != self.policy {
            self.policy = policy.clone();
            self.firewall.iter().try_for_each(|firewall| firewall.change(policy))?;
            self.call(&Order::Policy(policy.clone()))?;
        }
        Ok(())
    }

    pub fn report(&mut self) -> Result<Report> {
        Ok(match (self.call(&Order::Report)?, &self.gateway) {
            (Some(News::Report(report)), _) => report,
            (_, Gateway::Unstarted(settings, _)) => {
                Report { resolved: settings.resolved.clone(), ..Report::default() }
            }
            _ => bail!(GONE),
        })
    }

    /// What a snapshot must hold for the policy to go on as it was.
    pub fn resolved(&mut self) -> Result<Vec<Resolved>> {
        Ok(if self.policy == Policy::default() { Vec::new() } else { self.report()?.resolved })
    }

    /// Sends on the guest's last datagrams, and frees the VM's ports and addresses.
    pub fn close(&mut self) -> Vec<Refusal> {
        if let Gateway::Unstarted(_, Some(stack)) = &self.gateway
            && rustix::io::ioctl_fionread(stack).is_ok_and(|waiting| waiting > 0)
        {
            let _ = self.start_gateway();
        }
        let report = self.call(&Order::Close);
        (self.gateway, self.memberships) = (Gateway::Closed, Vec::new());
        if let Ok(Some(News::Report(report))) = report { report.refusals } else { Vec::new() }
    }
}

impl Drop for Uplink {
    fn drop(&mut self) {
        self.close();
    }
}

/// The agent's port is not the workload's.
fn connect(port: u32, socket: Handle) -> Option<Command> {
    (port != agent::PORT).then_some(Command::Connect { port, socket, greet: true })
}
