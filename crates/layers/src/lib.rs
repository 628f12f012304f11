//! RAM and disks as stacks of immutable layers.
//!
//! This crate works on open files alone, so the VMM can use it without naming a path.

mod disk;
pub mod file;
mod hollow;
mod layer;
mod runs;
mod stack;

pub use disk::Disk;
pub use hollow::{CHUNK, Supplier, Tag};
pub use layer::Layer;
pub use rangemap::RangeSet;
pub use runs::{bridge_gaps, join, nonzero};
pub use stack::Stack;

/// The unit in which a layer owns bytes.
pub const PAGE: u64 = 4096;

/// The length of a file. `File::metadata` makes a call that can take a path, which a jail forbids.
pub fn length(file: &std::fs::File) -> std::io::Result<u64> {
    Ok(rustix::fs::fstat(file)?.st_size as u64)
}
