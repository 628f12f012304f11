//! Object storage: buckets, chunks, and the host's cache of them. docs/store.md has the layout.

mod bucket;
mod cache;
mod chunks;
mod index;
mod parallel;
mod prune;
mod settings;
#[cfg(test)]
mod tests;
mod upload;

pub use blake3::{Hash, hash};
pub use bucket::{Bucket, Entry, Versioned};
pub use chunks::Chunks;
pub use index::Index;
pub use parallel::{WORKERS, for_each};
pub use prune::{PINS, Pruned, ROOTS, hints_key, pin_key};
pub use settings::Settings;
pub use upload::{PartWriter, Upload};

fn random_name() -> String {
    format!("{:032x}", u128::from_ne_bytes(firesteel_proto::random()))
}
