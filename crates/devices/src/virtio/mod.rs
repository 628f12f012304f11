//! Virtio 1.2 devices on the MMIO transport.

pub mod balloon;
pub mod block;
mod buffers;
pub mod drive;
#[cfg(any(test, fuzzing))]
pub(crate) mod driver;
#[cfg(any(test, fuzzing))]
pub mod hostile;
pub mod mem;
mod mmio;
pub mod net;
pub mod pmem;
mod ring;
pub mod rng;
#[cfg(any(test, fuzzing))]
mod samples;
pub mod shares;
pub mod shelf;
mod slot;
#[cfg(test)]
mod tests;
pub(crate) mod throttle;
pub mod vsock;
mod wakeups;

use std::any::Any;
use std::time::Duration;

use anyhow::Result;

pub use self::buffers::Buffers;
pub use self::mmio::{SavedDevice, read_empty_slot};
pub use self::ring::{Memory, Misuse, Request, Ring};
pub use self::slot::{Frozen, NOTIFY_REGISTER, Slot, Wiring, Work};
pub use self::wakeups::{Ready, Wakeups};
use crate::state::Section;

/// A device's own logic, apart from its transport and its thread.
pub trait Device: Any + Send {
    /// The virtio device ID.
    fn id(&self) -> u32;

    /// The device's own feature bits. The transport adds those of the rings.
    fn features(&self) -> u64;

    /// Those of them that the device cannot do without. A driver that lacks one is refused (2.2.2).
    fn required_features(&self) -> u64 {
        0
    }

    /// The largest size of each queue.
    fn queue_sizes(&self) -> &'static [u16];

    /// The device-specific configuration space.
    fn config(&self) -> Vec<u8>;

    /// The driver has written a word of the configuration space, which few devices allow.
    fn write_config(&mut self, _offset: u32, _value: u32) {}

    /// Does all the work that the rings and `ready` allow, and holds no request when it returns.
    /// That is why a device can be saved between any two calls.
    fn process(&mut self, rings: &mut [Ring<'_>], ready: &[Ready]) -> Result<(), Misuse>;

    /// How soon it needs another call of [`Self::process`], even if nothing happens.
    fn next_turn(&self) -> Option<Duration> {
        None
    }

    /// What it has counted or been told, by name.
    fn figures(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// The driver has reset the device.
    fn reset(&mut self);

    fn save(&self) -> Section;

    /// Called on a new device, before anything else. It refuses state that does not fit it.
    fn restore(&mut self, saved: &Section) -> Result<()>;
}
