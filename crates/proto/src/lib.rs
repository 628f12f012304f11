//! Messages and framing between the engine, the keeper, the VMM and the guest.

pub mod agent;
pub mod channel;
pub mod code;
pub mod copy;
pub mod emulated;
pub mod files;
pub mod frame;
#[cfg(any(test, fuzzing))]
pub mod hostile;
pub mod mounts;
pub mod mux;
pub mod net;
pub mod signal;
mod size;
mod system;
pub mod vmm;

pub use size::ByteSize;
pub use system::{lock, random};
