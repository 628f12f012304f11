//! Snapshots, volumes and VMs in object storage. docs/store.md describes it.

pub mod depot;
pub mod hollow;
pub mod parcel;
pub mod stowage;
pub mod supply;
