//! The emulated host: Linux on QEMU's emulation of AMD-V, which gives a true /dev/kvm to a machine
//! that has none. `docs/emulated-host.md` describes it.

mod client;
mod exposed;
mod folder;
mod grants;
mod jail;
mod once;
mod qemu;
mod settings;
mod supervisor;

pub(crate) use client::Client;
pub use firesteel_proto::emulated::SCRATCH;
pub use grants::check_granted;
pub use jail::landlock_version;
pub use once::{Once, run_once};
pub use qemu::find_qemu;
pub use settings::{Settings, useful_cpus};
pub use supervisor::{SUPERVISOR_ROLE, supervise};
