//! OCI images, stored so that a VM maps them instead of unpacking them.
//!
//! Each layer's tar is streamed once into a file of block-aligned file data ([`layer`]). An image's
//! layers are merged in memory ([`tree`]) and described by EROFS metadata ([`erofs`]) that points
//! into that data. No path from a tar ever reaches the host's filesystem.

mod archive;
mod code_disk;
mod config;
mod device;
mod digest;
mod durable;
mod erofs;
mod ignore;
mod layer;
mod limits;
mod manifest;
mod progress;
mod reference;
mod registry;
mod store;
mod stream;
mod sys;
mod trailer;
mod tree;
mod view;

pub use archive::{Loaded, Source};
pub use code_disk::{DiskImage, pack_disk};
pub use config::{Healthcheck, Settings};
pub use device::{Extent, FORMAT, device};
pub use digest::{Digest, Hasher};
pub use durable::{fill_file, write_file};
pub use ignore::{Ignore, Position};
pub use layer::Layer;
pub use progress::{Event, Progress};
pub use reference::Reference;
pub use registry::{Stranger, download, login, logout};
pub use store::{Hold, Image, Listing, Removed, Staged, StepCache, Store};
pub use stream::decompressed;
pub use sys::name_matches;
pub use view::View;

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
