//! The network card (virtio 1.2, section 5.1), over the user-mode stack or a TAP device.

mod capture;
mod receiver;

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use firesteel_net::stack::{self, Link, Sideline, Stack};
use firesteel_net::{STACK_MAC, STACK_MTU, VIRTIO_HEADER};
use firesteel_proto::channel::Handle;
use firesteel_proto::lock;
use firesteel_proto::net::{Mac, mac};
use firesteel_proto::vmm::{Cable, Traffic};
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

pub use self::capture::Capture;
use self::receiver::Receiver;
use super::{Device, Misuse, Ready, Ring, Wakeups};
use crate::state::{Saved, Section};

/// Frames pass between guests and TAP devices as they are, so every guest must take all of them.
const RECEIVING: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6;
const SENDING: u64 =
    1 << VIRTIO_NET_F_CSUM | 1 << VIRTIO_NET_F_HOST_TSO4 | 1 << VIRTIO_NET_F_HOST_TSO6;
/// A token that the stack does not use.
const OWN: u64 = u64::MAX - 1;

enum Behind {
    Stack(Box<Stack>),
    Tap(Option<Link>),
}

/// What watches the frames go by.
#[derive(Default)]
struct Meter {
    traffic: Traffic,
    frames_received: u64,
    frames_sent: u64,
    captures: Vec<Capture>,
}

pub struct Net {
    wakeups: Arc<Wakeups>,
    behind: Behind,
    /// It takes some of what is sent to a TAP device.
    sideline: Option<Box<Sideline>>,
    mac: Option<Mac>,
    mtu: Option<u16>,
    meter: Meter,
    /// Sockets to close when the stack has been drained.
    drains: Vec<OwnedFd>,
    was_used: bool,
}

#[derive(Serialize, Deserialize)]
struct State {
    stack: Option<stack::Saved>,
    was_used: bool,
}

impl Saved for State {
    const KIND: &str = "net";
    const VERSION: u32 = 1;
}

fn stack(wakeups: &Arc<Wakeups>) -> Stack {
    let watcher = wakeups.clone();
    Stack::new(Box::new(move |socket, token| watcher.watch(socket, token)))
}

impl Net {
    pub fn with_stack(wakeups: Arc<Wakeups>) -> Self {
        let behind = Behind::Stack(stack(&wakeups).into());
        Self { behind, mac: Some(STACK_MAC), mtu: Some(STACK_MTU), ..Self::for_tap(wakeups) }
    }

    /// The agent gives each VM its own address.
    pub fn for_tap(wakeups: Arc<Wakeups>) -> Self {
        let (sideline, mtu, meter, drains, was_used) = Default::default();
        Self {
            wakeups,
            behind: Behind::Tap(None),
            sideline,
            mac: Some(mac(0)),
            mtu,
            meter,
            drains,
            was_used,
        }
    }

    /// A card that is plugged in from the start. A sideline has an address, and a socket to a gateway.
    pub fn on_tap(
        wakeups: Arc<Wakeups>,
        device: Handle,
        (mac, mtu): (Option<Mac>, Option<u16>),
        sideline: Option<(Ipv4Addr, Handle)>,
    ) -> Result<Self> {
        let open = |(address, gateway): (_, Handle)| {
            Sideline::new(address, stack(&wakeups), gateway.into_fd()).map(Box::new)
        };
        let mut card =
            Self { sideline: sideline.map(open).transpose()?, mac, mtu, ..Self::for_tap(wakeups) };
        card.plug(Cable::Tap { device, firewall: None }).map(|_| card)
    }

    /// Says whether the slot must be woken. Otherwise its thread can wait for the guest's first frame.
    pub fn plug(&mut self, cable: Cable) -> Result<bool> {
        match (&mut self.behind, cable) {
            (Behind::Tap(link), Cable::Tap { device, firewall }) => {
                // It is closed at the exit, when no frame can pass any more.
                std::mem::forget(firewall);
                let device = device.into_fd();
                self.wakeups.watch(&device, OWN)?;
                *link = Some(Link::new(device));
            }
            (Behind::Stack(stack), Cable::Gateway { socket, listening }) => {
                stack.plug_gateway(socket.into_fd())?;
                // A card that was used may have been saved with frames left in either direction.
                return Ok(listening || self.was_used || stack.has_frames_waiting());
            }
            (Behind::Stack(stack), Cable::Switch { socket, subnet }) => {
                stack.plug_switch(subnet, socket.into_fd())?;
            }
            _ => bail!("the cable does not fit the card"),
        }
        Ok(true)
    }

    pub fn traffic(&self) -> Traffic {
        self.meter.traffic
    }

    /// The slot must be woken afterwards.
    pub fn capture(&mut self, capture: Capture) {
        if self.wakeups.watch(lock(&capture.0).socket.as_fd(), OWN).is_ok() {
            self.meter.captures.push(capture);
        }
    }

    /// Closes `socket` at the end of the first turn after which the stack holds nothing more.
    pub fn drain(&mut self, socket: OwnedFd) {
        self.drains.push(socket);
    }

    fn stack(&self) -> Option<&Stack> {
        match &self.behind {
            Behind::Stack(stack) => Some(stack),
            Behind::Tap(_) => self.sideline.as_ref().map(|sideline| &sideline.stack),
        }
    }

    fn stack_mut(&mut self) -> Option<&mut Stack> {
        match &mut self.behind {
            Behind::Stack(stack) => Some(stack),
            Behind::Tap(_) => self.sideline.as_mut().map(|sideline| &mut sideline.stack),
        }
    }

    fn transmit(&mut self, ring: &mut Ring<'_>) -> Result<(), Misuse> {
        while let Some(request) = ring.pop()? {
            self.was_used = true;
            let frame = Vec::from_iter(request.input.sources());
            let taken = match &mut self.behind {
                Behind::Stack(stack) => stack.take(&frame),
                Behind::Tap(link) => match self.sideline.as_mut().and_then(|it| it.take(&frame)) {
                    Some(taken) => taken,
                    None => link.as_ref().is_none_or(|link| link.take(&frame)),
                },
            };
            if !taken {
                ring.put_back(request);
                break;
            }
            let length = request.input.len().saturating_sub(VIRTIO_HEADER);
            self.meter.traffic.sent.0 += length as u64;
            self.meter.frames_sent += 1;
            self.meter.captures.iter().for_each(|c| c.record(request.input.sources(), length));
            ring.complete(request, 0)?;
        }
        Ok(())
    }
}

impl Device for Net {
    fn id(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> u64 {
        let (has_mac, has_mtu) = (u64::from(self.mac.is_some()), u64::from(self.mtu.is_some()));
        RECEIVING | SENDING | has_mac << VIRTIO_NET_F_MAC | has_mtu << VIRTIO_NET_F_MTU
    }

    fn required_features(&self) -> u64 {
        RECEIVING
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[256, 256]
    }

    fn config(&self) -> Vec<u8> {
        // The status and the number of queues lie between.
        [&self.mac.unwrap_or_default()[..], &[0; 4], &self.mtu.unwrap_or(0).to_le_bytes()].concat()
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let Meter { traffic, frames_received, frames_sent, .. } = self.meter;
        vec![
            ("rx_bytes_count", traffic.received.0),
            ("rx_packets_count", frames_received),
            ("tx_bytes_count", traffic.sent.0),
            ("tx_packets_count", frames_sent),
        ]
    }

    fn process(&mut self, rings: &mut [Ring<'_>], ready: &[Ready]) -> Result<(), Misuse> {
        let [to_guest, from_guest] = rings else { return Err(Misuse) };
        for &Ready { token, flags } in ready {
            match &mut self.behind {
                Behind::Stack(stack) => stack.note(token, flags),
                _ if let Some(sideline) = &mut self.sideline
                    && token != OWN =>
                {
                    sideline.stack.note(token, flags)
                }
                Behind::Tap(Some(link)) => link.readable |= flags.contains(EventFlags::IN),
                Behind::Tap(None) => {}
            }
        }
        self.transmit(from_guest)?;
        let mut guest = Receiver::new(to_guest, &mut self.meter);
        self.sideline.iter_mut().for_each(|sideline| sideline.give(&mut guest, Instant::now()));
        match &mut self.behind {
            Behind::Stack(stack) => stack.give(&mut guest, Instant::now()),
            Behind::Tap(link) => link.iter_mut().for_each(|link| link.give(&mut guest)),
        }
        guest.finish()?;
        self.meter.captures.retain(Capture::flush);
        let is_drained = |behind: &Behind| !matches!(behind, Behind::Stack(s) if !s.is_drained());
        if !self.drains.is_empty() && from_guest.next_turn().is_none() && is_drained(&self.behind) {
            self.drains.clear();
        }
        Ok(())
    }

    fn next_turn(&self) -> Option<Duration> {
        let (stack, now) = (self.stack()?, Instant::now());
        stack.deadline(now).map(|deadline| deadline.saturating_duration_since(now))
    }

    fn reset(&mut self) {
        self.stack_mut().into_iter().for_each(Stack::reset);
    }

    fn save(&self) -> Section {
        Section::new(&State { stack: self.stack().map(Stack::save), was_used: self.was_used })
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let State { stack, was_used } = saved.read()?;
        match (self.stack_mut(), stack) {
            (Some(stack), Some(saved)) => stack.restore(saved),
            (None, None) => {}
            _ => bail!("the saved network card is of another kind"),
        }
        self.was_used = was_used;
        Ok(())
    }
}
