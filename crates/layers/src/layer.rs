//! One layer: a sparse file of pages, and an index of the pages that it owns.
//!
//! The file is a [`Header`], then from [`DATA`] on every page at its own offset, then the index.
//! The index is a series of checksummed batches of byte ranges, and only ever grows. An owned page
//! hides the same page of every layer below; where the file has a hole, it reads as zeros.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeSet;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::{PAGE, Tag};

const MAGIC: [u8; 12] = *b"firesteel-ly";
const VERSION: u32 = 1;
/// In place of the version, until all of its pages have arrived.
const HOLLOW: u32 = 1 << 31 | VERSION;
/// A multiple of the huge page size, so that a mapping of the data can use huge pages.
const DATA: u64 = 2 << 20;
/// ext4's largest file, less room for the index.
const MAX_SIZE: u64 = 15 << 40;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 12],
    version: U32,
    size: U64,
    /// Only that of a hollow layer means anything.
    tag: Tag,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Batch {
    /// CRC-32 of the rest of the batch.
    checksum: U32,
    count: U32,
}

type Entry = [U64; 2];

pub struct Layer {
    file: File,
    size: u64,
    owned: RangeSet<u64>,
    /// Owned, but not in the file's index yet.
    unlisted: RangeSet<u64>,
    index_end: u64,
    is_hollow: bool,
}

fn damaged(reason: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.into())
}

impl Layer {
    /// Makes an empty file a layer of `size` bytes. It can be opened once it has been committed.
    pub fn create(file: File, size: u64) -> io::Result<Self> {
        if !size.is_multiple_of(PAGE) || size > MAX_SIZE {
            return Err(io::Error::other(format!("a layer cannot hold {size} bytes")));
        }
        let header =
            Header { magic: MAGIC, version: VERSION.into(), size: size.into(), tag: [0; 32] };
        file.write_all_at(header.as_bytes(), 0)?;
        Ok(Self::empty(file, size))
    }

    fn empty(file: File, size: u64) -> Self {
        let (owned, unlisted) = Default::default();
        Self { file, size, owned, unlisted, index_end: DATA + size, is_hollow: false }
    }

    /// Opens a sealed layer, refusing one whose index is cut or damaged.
    pub fn open(file: File) -> io::Result<Self> {
        Self::open_even_if_hollow(file)?.whole()
    }

    fn whole(self) -> io::Result<Self> {
        if self.is_hollow { Err(damaged("the layer's pages have not arrived")) } else { Ok(self) }
    }

    pub fn is_hollow(&self) -> bool {
        self.is_hollow
    }

    /// That of the layer in `file`, if it is hollow.
    pub fn tag_of(file: &File) -> io::Result<Option<Tag>> {
        let mut header = Header::new_zeroed();
        file.read_at(header.as_mut_bytes(), 0)?;
        Ok((header.magic == MAGIC && header.version == HOLLOW).then_some(header.tag))
    }

    /// Marks a layer as hollow, or as whole, once all that has been written to it is on the disk.
    pub fn set_tag(file: &File, tag: Option<Tag>) -> io::Result<()> {
        let mut header = Header::new_zeroed();
        file.read_exact_at(header.as_mut_bytes(), 0)?;
        header.version = tag.map_or(VERSION, |_| HOLLOW).into();
        header.tag = tag.unwrap_or(header.tag);
        file.sync_data()?;
        file.write_all_at(header.as_bytes(), 0)?;
        file.sync_data()
    }

    pub fn open_even_if_hollow(file: File) -> io::Result<Self> {
        let (layer, length) = Self::read(file)?;
        if layer.index_end != length || !layer.has_index() {
            return Err(damaged("the layer's index is cut or damaged"));
        }
        Ok(layer)
    }

    /// Opens a layer that was being written, dropping a batch that a crash left unfinished. A file
    /// without a header has never been synced, and so is a layer of `size` bytes that owns nothing.
    pub fn recover(file: File, size: u64) -> io::Result<Self> {
        let mut magic = [0; MAGIC.len()];
        file.read_at(&mut magic, 0)?;
        if magic == [0; MAGIC.len()] && crate::length(&file)? <= DATA + size {
            return Self::create(file, size);
        }
        let (layer, length) = Self::read(file)?;
        let layer = layer.whole()?;
        if layer.index_end < length {
            layer.file.set_len(layer.index_end)?;
        }
        Ok(layer)
    }

    /// The layer as far as its index is whole, and the file's length.
    fn read(file: File) -> io::Result<(Self, u64)> {
        let mut header = Header::new_zeroed();
        file.read_at(header.as_mut_bytes(), 0)?;
        let size = header.size.get();
        if header.magic != MAGIC || !size.is_multiple_of(PAGE) || size > MAX_SIZE {
            return Err(damaged("the file is not a layer"));
        }
        if ![VERSION, HOLLOW].contains(&header.version.get()) {
            let found = header.version;
            return Err(damaged(format!(
                "the layer has format {found}; a newer firesteel made it"
            )));
        }
        let length = crate::length(&file)?;
        let mut layer = Self { is_hollow: header.version == HOLLOW, ..Self::empty(file, size) };
        // A page is listed once at most, so this is the longest index that a layer can have.
        let longest = (size / PAGE + 1) * (size_of::<Batch>() + size_of::<Entry>()) as u64;
        let mut index = vec![0; length.saturating_sub(layer.index_end).min(longest) as usize];
        layer.file.read_exact_at(&mut index, layer.index_end)?;
        let mut rest = &index[..];
        while let Some((entries, after)) = split_batch(rest) {
            for [start, end] in entries.iter().map(|entry| entry.map(U64::get)) {
                if start >= end || end > size || !(start | end).is_multiple_of(PAGE) {
                    return Err(damaged("the layer's index names pages outside it"));
                }
                layer.owned.insert(start..end);
            }
            rest = after;
        }
        layer.index_end += (index.len() - rest.len()) as u64;
        Ok((layer, length))
    }

    fn has_index(&self) -> bool {
        self.index_end > DATA + self.size
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn owned(&self) -> &RangeSet<u64> {
        &self.owned
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives up the means to write, for `read_only`, which is the same file.
    pub fn finish(self, read_only: File) -> Self {
        Self { file: read_only, ..self }
    }

    /// Where in a layer's file the byte at `offset` lies.
    pub const fn position(offset: u64) -> u64 {
        DATA + offset
    }

    /// Takes ownership of whole pages. Call it after their content has been written.
    pub fn claim(&mut self, pages: Range<u64>) {
        self.unlisted.extend(self.owned.gaps(&pages));
        self.owned.insert(pages);
    }

    /// Writes and claims whole pages that the file does not hold yet. Zero pages stay holes.
    pub fn put(&mut self, offset: u64, pages: &[u8]) -> io::Result<()> {
        Self::write_pages(&self.file, offset, pages)?;
        self.claim(offset..offset + pages.len() as u64);
        Ok(())
    }

    /// The same without the claim, for a layer that owns them already.
    pub fn write_pages(file: &File, offset: u64, pages: &[u8]) -> io::Result<()> {
        crate::nonzero(pages).try_for_each(|run| {
            file.write_all_at(&pages[run.clone()], Self::position(offset + run.start as u64))
        })
    }

    /// Lists the claimed pages in the file's index, and says whether that wrote anything.
    pub fn commit(&mut self) -> io::Result<bool> {
        if self.unlisted.is_empty() && self.has_index() {
            return Ok(false);
        }
        let entries: Vec<Entry> =
            self.unlisted.iter().map(|run| [run.start.into(), run.end.into()]).collect();
        let count = U32::new(entries.len() as u32);
        let body = [count.as_bytes(), entries.as_bytes()].concat();
        let batch = [U32::new(crc32fast::hash(&body)).as_bytes(), &body].concat();
        self.file.write_all_at(&batch, self.index_end)?;
        self.index_end += batch.len() as u64;
        self.unlisted.clear();
        Ok(true)
    }

    /// Commits so that a power cut at any moment leaves no listed page without its content.
    pub fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()?;
        if self.commit()? {
            self.file.sync_data()?;
        }
        Ok(())
    }
}

fn split_batch(bytes: &[u8]) -> Option<(&[Entry], &[u8])> {
    let (batch, body) = Batch::ref_from_prefix(bytes).ok()?;
    let count = batch.count.get() as usize;
    let (entries, rest) = <[Entry]>::ref_from_prefix_with_elems(body, count).ok()?;
    let covered = &bytes[size_of::<U32>()..bytes.len() - rest.len()];
    (batch.checksum == crc32fast::hash(covered)).then_some((entries, rest))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn two_batches() -> File {
        let file = tempfile::tempfile().unwrap();
        let mut layer = Layer::create(file.try_clone().unwrap(), 8 * PAGE).unwrap();
        for page in [1, 5] {
            layer.put(page * PAGE, &[page as u8; PAGE as usize]).unwrap();
            layer.sync().unwrap();
        }
        file
    }

    fn owned_pages(layer: &Layer) -> Vec<u64> {
        layer.owned().iter().flat_map(|run| run.start / PAGE..run.end / PAGE).collect()
    }

    #[test]
    fn format_1_opens() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"firesteel-ly\x01\0\0\0\0\x80\0\0\0\0\0\0", 0).unwrap();
        let index = b"\xd6\x9a\xb3\x86\x01\0\0\0\0\x10\0\0\0\0\0\0\0\x30\0\0\0\0\0\0";
        file.write_all_at(index, 0x20_8000).unwrap();
        let layer = Layer::open(file).unwrap();
        assert_eq!((layer.size(), owned_pages(&layer)), (8 * PAGE, vec![1, 2]));
    }

    #[test]
    fn a_torn_batch_is_refused_when_sealed_and_dropped_on_recovery() {
        for cut in 1..24 {
            let file = two_batches();
            file.set_len(file.metadata().unwrap().len() - cut).unwrap();
            assert!(Layer::open(file.try_clone().unwrap()).is_err());
            assert_eq!(
                owned_pages(&Layer::recover(file.try_clone().unwrap(), 8 * PAGE).unwrap()),
                [1]
            );
            assert_eq!(owned_pages(&Layer::open(file).unwrap()), [1]);
        }
    }

    #[test]
    fn a_flipped_index_byte_is_noticed() {
        for at in 0..48 {
            let (file, mut byte) = (two_batches(), [0]);
            file.read_exact_at(&mut byte, Layer::position(8 * PAGE) + at).unwrap();
            file.write_all_at(&[byte[0] ^ 0x10], Layer::position(8 * PAGE) + at).unwrap();
            assert!(Layer::open(file).is_err(), "byte {at}");
        }
    }

    #[test]
    fn zero_pages_take_no_space() {
        let mut layer = Layer::create(tempfile::tempfile().unwrap(), 4 << 20).unwrap();
        let mut pages = vec![0; 4 << 20];
        pages[2 << 20] = 1;
        layer.put(0, &pages).unwrap();
        assert_eq!(owned_pages(&layer).len(), 1024);
        assert!(layer.file().metadata().unwrap().blocks() * 512 < 1 << 20);
    }
}
