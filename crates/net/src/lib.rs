//! A guest's network.
//!
//! The [`stack`] runs in the jailed VMM, and turns frames into requests. The [`gateway`] runs outside
//! it, applies the [`policy`], and hands it connected sockets. A [`switch`] joins the VMs of a private
//! network, and [`tap`] is for those who have root.

pub mod desk;
mod frame;
pub mod gateway;
pub mod policy;
pub mod porch;
pub mod port;
pub mod stack;
pub mod switch;
pub mod tap;
mod wire;

pub use frame::{LONGEST_FRAME, STACK_MAC, STACK_MTU, VIRTIO_HEADER};
