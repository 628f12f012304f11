//! Object storage: buckets, chunks, and the host's cache of them.

mod bucket;

pub use bucket::{Bucket, Entry};
