//! What this machine offers: host checks, the guest kernel and the emulated host.

pub mod checkup;
pub mod emulated;
pub mod ext4;
mod folders;
mod initramfs;
pub mod kernel;
pub mod kvm;
mod native;
mod seam;

pub use folders::{LOCAL_TENANT, cache, home, tenant_folder};
pub use initramfs::{INITRAMFS_ID, initramfs};
pub use native::{reap, spawn_here, spawn_with};
pub use seam::{Host, Outside, Tenancy};
