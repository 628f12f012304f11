//! Hollow layers: their index is whole, but their pages are still arriving from elsewhere.
//!
//! The header says so, and nothing that does not ask for one will open such a layer. Only the
//! lowest of a stack can be hollow.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rangemap::RangeSet;

/// The unit in which pages arrive.
pub const CHUNK: u64 = 256 << 10;

/// Names the pages that a hollow layer is waiting for.
pub type Tag = [u8; 32];

/// A socket to whoever fills a hollow layer. It is sent a chunk's number, and answers with one
/// byte once the file has that chunk.
pub struct Supplier(Mutex<(File, RangeSet<u64>)>);

impl Supplier {
    pub fn new(socket: File) -> Self {
        Self(Mutex::new((socket, RangeSet::new())))
    }

    /// Returns when `range` can be read from the file.
    pub fn fetch(&self, range: &Range<u64>) -> io::Result<()> {
        let (socket, present) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for number in range.start / CHUNK..range.end.div_ceil(CHUNK) {
            if !present.contains(&number) {
                socket.write_all(&number.to_le_bytes())?;
                socket.read_exact(&mut [0])?;
                present.insert(number..number + 1);
            }
        }
        Ok(())
    }
}
