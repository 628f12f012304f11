//! Virtio devices, the serial port and the keyboard. Nothing here knows KVM, and nothing trusts the guest.

pub mod keyboard;
pub mod serial;
pub mod state;
pub mod virtio;

/// An edge-triggered interrupt line into the guest.
pub trait Interrupt: Send + Sync {
    fn pulse(&self);
}
