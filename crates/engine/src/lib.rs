//! The life cycle of VMs, and the keeper that looks after each one.
//!
//! [`Engine`] is the client. It sends each call down a socket to the place where VMs run, which is
//! this machine or its emulated host. There a keeper process serves a launch and then stays with
//! its VM. Everything else in this crate runs on that side.

mod brake;
mod cache;
mod calls;
mod care;
mod changes;
mod client;
mod custody;
mod export;
mod folder;
mod guest;
#[cfg(any(test, fuzzing))]
pub mod hostile;
mod ignition;
mod keeper;
mod keepers;
mod layers;
mod lease;
mod log;
mod migration;
mod mounts;
mod network;
mod outside;
mod record;
mod roles;
#[cfg(test)]
mod samples;
mod seal;
mod secrets;
mod service;
mod session;
mod snapshot;
mod spec;
pub mod spelling;
mod state;
mod storage;
mod timings;
mod vm;
mod vmm;

pub use calls::{CopyOptions, Group, Kin, Original, Transfer, VolumeSource};
pub use care::{Health, HealthChanges, HealthCheck, Restart, Restarts};
pub use client::{
    Access, CopyFiles, Destination, Engine, FileAt, Guard, Need, Request, Stdout, Ticket, Watch,
    Workshop, is_missing,
};
pub use firesteel_store::{Pruned, Settings as StoreSettings};
pub use folder::{Document, if_found, parse as parse_document, print as print_document};
pub use migration::Departure;
pub use mounts::volume::DEFAULT_SIZE as DEFAULT_VOLUME_SIZE;
pub use mounts::{
    CodeDisk, DiskChange, Drive, HostPaths, InlineFile, MountChanges, MountSpec, Share, VolumeMount,
};
pub use network::{
    NetChanges, NetMode, NetSpec, Network, NetworkDetails, OwnTap, PolicyChanges, Reach, Seat,
};
pub use outside::serve as serve_outside;
pub use record::{Ending, Record, Remarks, Status, VmId};
pub use roles::role;
pub use secrets::Secrets;
pub use service::{Details, DiskUsage, Headroom, Room, SnapshotDetails, Usage, VolumeDetails};
pub use session::{Session, SessionInput, Stream};
pub use snapshot::{Manifest, Source, Standing};
pub use spec::{Command, ImageRef, Jailer, RateChanges, Rates, Update, VmSpec, check_name};
pub use state::random_hex;
pub use storage::parcel::{Stored, StoredKind, Stowed};
pub use timings::Timings;
