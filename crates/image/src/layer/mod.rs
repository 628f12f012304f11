//! A stored layer: one file of block-aligned file data, an index and a trailer.
//!
//! The data holds the content of each file in the tar's order, padded to whole blocks, without the
//! chunks that are all zero. The index is the tar itself, gzipped, with each file's content
//! replaced by the list of those holes. So the index gives the layer's entries, and the two together
//! give the tar back bit for bit.

mod convert;
mod replay;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::ops::Range;

use anyhow::{Result, ensure};
use flate2::read::GzDecoder;
use serde::{Deserialize, Serialize};

pub use self::convert::convert;
use crate::limits::Budget;
use crate::stream::Section;
use crate::{Digest, trailer};
use firesteel_tar::{Entry, Kind, Reader};

pub const BLOCK: u64 = 4096;
/// The unit in which zeros are left out. A file with holes costs 4 bytes of metadata per chunk.
pub const CHUNK: u64 = 32 * BLOCK;
const MAGIC: &trailer::Magic = b"fslayer1";

pub struct Layer {
    pub diff_id: Digest,
    pub(crate) file: File,
    record: Record,
}

#[derive(Serialize, Deserialize)]
struct Record {
    index: Range<u64>,
    tar_size: u64,
}

/// Where a file's content lies in its layer.
#[derive(Default)]
pub struct Stored {
    pub size: u64,
    pub first_block: u32,
    /// The ascending ranges of chunks that are left out.
    pub holes: Box<[Range<u32>]>,
}

impl Stored {
    pub fn chunks(&self) -> u32 {
        self.size.div_ceil(CHUNK) as u32
    }

    /// The count of blocks that the content takes up.
    pub fn blocks(&self) -> u32 {
        let bytes = |hole: &Range<u32>| {
            self.size.min(u64::from(hole.end) * CHUNK) - u64::from(hole.start) * CHUNK
        };
        (self.size - self.holes.iter().map(bytes).sum::<u64>()).div_ceil(BLOCK) as u32
    }

    /// For each chunk, how many blocks after the first it starts, or `None` if it is a hole.
    pub fn chunk_blocks(&self) -> impl Iterator<Item = Option<u32>> {
        let (mut holes, mut stored) = (self.holes.iter().peekable(), 0);
        (0..self.chunks()).map(move |chunk| {
            holes.next_if(|hole| hole.end <= chunk);
            if holes.peek().is_some_and(|hole| hole.start <= chunk) {
                return None;
            }
            stored += 1;
            Some((stored - 1) * (CHUNK / BLOCK) as u32)
        })
    }
}

impl Layer {
    pub(crate) fn open(diff_id: Digest, file: File) -> Result<Self> {
        Ok(Self { diff_id, record: trailer::read(&file, MAGIC)?, file })
    }

    pub fn tar_size(&self) -> u64 {
        self.record.tar_size
    }

    /// Visits each entry with its place in the data. The callback also gets the bytes that lead up
    /// to the entry in the tar, and a last call with no entry gives those that end the tar.
    pub(crate) fn walk(
        &self,
        budget: &Budget,
        mut visit: impl FnMut(&[u8], Option<(Entry, Stored)>) -> Result<()>,
    ) -> Result<()> {
        let index = GzDecoder::new(Section(&self.file, self.record.index.clone()));
        let mut tar = Reader::new(BufReader::with_capacity(64 << 10, index), budget);
        let mut next_block = 0;
        while let Some(entry) = tar.next()? {
            let mut stored = Stored::default();
            if let Kind::File(content) = &entry.kind {
                stored = Stored { size: content.size, first_block: next_block, ..stored };
                stored.holes = read_holes(&mut tar.input, stored.chunks())?;
                next_block += stored.blocks();
            }
            visit(&tar.raw, Some((entry, stored)))?;
        }
        ensure!(u64::from(next_block) * BLOCK == self.record.index.start, "the index is damaged");
        visit(&tar.raw, None)
    }
}

fn write_holes(index: &mut impl Write, holes: &[Range<u32>]) -> Result<()> {
    index.write_all(&(holes.len() as u32).to_le_bytes())?;
    for bound in holes.iter().flat_map(|hole| [hole.start, hole.end]) {
        index.write_all(&bound.to_le_bytes())?;
    }
    Ok(())
}

fn read_holes(index: &mut impl Read, chunks: u32) -> Result<Box<[Range<u32>]>> {
    let mut number = || -> Result<u32> {
        let mut bytes = [0; 4];
        index.read_exact(&mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    };
    let mut floor = 0;
    let holes = (0..number()?).map(|_| {
        let hole = number()?..number()?;
        ensure!(
            floor <= hole.start && !hole.is_empty() && hole.end <= chunks,
            "the index is damaged"
        );
        floor = hole.end;
        Ok(hole)
    });
    holes.collect()
}
