//! A device in its place on the bus: register access, its thread, and holding it still.
//!
//! A restore pays for nothing that the guest does not go on to use. The thread starts with the
//! device's first work, and notifications skip the exit to the VMM once they come often.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::Duration;

use anyhow::Result;
use firesteel_proto::lock;
use firesteel_proto::vmm::{Limit, Report};
use virtio_bindings::virtio_mmio::*;

use super::mmio::Transport;
use super::{Device, Memory, Ready, SavedDevice, Wakeups};
use crate::Interrupt;

pub const NOTIFY_REGISTER: u32 = VIRTIO_MMIO_QUEUE_NOTIFY;

/// Routing notifications in the kernel waits for an SRCU grace period, which is worth about this
/// many exits.
const EXITS_BEFORE_ROUTING: u32 = 32;

/// The whole life of a device's thread.
pub type Work = Box<dyn FnOnce() + Send>;

/// How a slot is joined to the machine.
pub trait Wiring: Interrupt {
    /// Has writes to [`NOTIFY_REGISTER`] signal `eventfd` without reaching [`Slot::write`].
    fn route_notifications(&self, eventfd: BorrowedFd<'_>);

    fn start_thread(&self, work: Work);
}

pub struct Slot {
    transport: Mutex<Transport>,
    /// Apart from the transport, so that the guest's interrupt handler never waits for a disk.
    interrupt_status: AtomicU32,
    notifications: AtomicU32,
    thread: Once,
    wakeups: Arc<Wakeups>,
    memory: Arc<Memory>,
    wiring: Box<dyn Wiring>,
}

impl Slot {
    pub fn new(
        device: Box<dyn Device>,
        saved: Option<&SavedDevice>,
        wakeups: Arc<Wakeups>,
        memory: Arc<Memory>,
        wiring: Box<dyn Wiring>,
    ) -> Result<Arc<Self>> {
        let mut transport = Transport::new(device);
        let interrupt_status = saved.map_or(Ok(0), |saved| transport.restore(saved))?;
        Ok(Arc::new(Self {
            transport: Mutex::new(transport),
            interrupt_status: interrupt_status.into(),
            notifications: 0.into(),
            thread: Once::new(),
            wakeups,
            memory,
            wiring,
        }))
    }

    pub fn read(&self, offset: u32, data: &mut [u8]) {
        data.fill(0);
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = lock(&self.transport).device.config();
            data.iter_mut()
                .zip(config.iter().skip(start as usize))
                .for_each(|(to, from)| *to = *from);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = match offset {
                VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(SeqCst),
                _ => lock(&self.transport).read(offset),
            }
            .to_le_bytes();
        }
    }

    pub fn write(self: &Arc<Self>, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        match offset {
            NOTIFY_REGISTER => {
                self.wake();
                if self.notifications.fetch_add(1, SeqCst) == EXITS_BEFORE_ROUTING {
                    self.wiring.route_notifications(self.wakeups.kick_fd());
                }
            }
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.interrupt_status.fetch_and(!value, SeqCst),
            _ => {
                let mut transport = lock(&self.transport);
                transport.write(offset, value);
                match (offset, value) {
                    (VIRTIO_MMIO_STATUS, 0) => self.interrupt_status.store(0, SeqCst),
                    // A driver may queue requests before it says that it is ready.
                    (VIRTIO_MMIO_STATUS, _) => self.wakeups.kick(),
                    _ => {}
                }
            }
        }
    }

    /// Has the device's thread take a turn.
    pub fn wake(self: &Arc<Self>) {
        self.wakeups.kick();
        self.thread.call_once(|| {
            let slot = self.clone();
            self.wiring.start_thread(Box::new(move || {
                let mut again = None;
                loop {
                    let ready = slot.wakeups.wait(again);
                    again = slot.freeze().process(&ready, false);
                }
            }));
        });
    }

    /// Holds one of the device's queues to `limit`, or each, and forgives any debt.
    pub fn throttle(&self, queue: Option<u8>, limit: Limit) {
        lock(&self.transport).throttle(queue, limit);
        self.wakeups.kick();
    }

    /// Waits for the device's turn to end. It takes no other while the result lives.
    pub fn freeze(&self) -> Frozen<'_> {
        Frozen { slot: self, transport: lock(&self.transport) }
    }
}

/// A device that is touching neither guest memory nor its interrupt line.
pub struct Frozen<'a> {
    slot: &'a Slot,
    transport: MutexGuard<'a, Transport>,
}

impl Frozen<'_> {
    /// Gives how soon the device needs another turn.
    pub(super) fn process(&mut self, ready: &[Ready], hurried: bool) -> Option<Duration> {
        let turn = self.transport.process(&self.slot.memory, ready, hurried);
        self.interrupt(turn.interrupt);
        turn.again
    }

    /// Gives the device a turn on this thread, and says whether its own must take over.
    pub fn take_turn(&mut self) -> bool {
        self.process(&[], false).is_some()
    }

    fn interrupt(&self, cause: u32) {
        if cause != 0 {
            self.slot.interrupt_status.fetch_or(cause, SeqCst);
            self.slot.wiring.pulse();
        }
    }

    /// Tells the driver that the configuration space has changed.
    pub fn announce_config(&mut self) {
        self.transport.generation = self.transport.generation.wrapping_add(1);
        self.interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    pub fn figures(&self) -> Report {
        let figures = self.transport.device.figures().into_iter();
        let figures = figures.map(|(name, value)| (name.into(), value)).collect();
        Report::Figures { is_live: self.transport.is_live(), figures }
    }

    pub fn device<D: Device>(&mut self) -> Option<&mut D> {
        (&mut *self.transport.device as &mut dyn Any).downcast_mut()
    }

    /// Finishes the queued requests, whose notifications a restore would lose, and saves. Call it
    /// after the vCPUs have stopped, and before the interrupt controllers and RAM are saved.
    pub fn save(&mut self) -> SavedDevice {
        if self.process(&[], true).is_some() {
            self.slot.wakeups.kick();
        }
        self.transport.save(self.slot.interrupt_status.load(SeqCst))
    }
}
