//! Writing parts, so that no prune deletes a chunk between its upload and its manifest's.
//!
//! An upload first stores a *claim* on each batch of chunks, and then looks for *verdicts*. A prune
//! first stores its verdict, and then looks for claims. So at least one of the two sees the other.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use firesteel_layers::CHUNK;

use crate::chunks::key;
use crate::prune::{CLAIM_LIFE, CLAIMS, VERDICT_LIFE, VERDICTS, age, hashes_in, list_of};
use crate::{Bucket, Hash, Index, parallel, random_name};

/// 64 MiB.
const BATCH: usize = 256;
/// Higher levels halve the speed for a few percent of size.
const LEVEL: i32 = 1;
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

/// Its chunks are safe until it is dropped, which is to be after their manifest is stored.
pub struct Upload {
    bucket: Bucket,
    began: SystemTime,
    claims: Vec<String>,
    stored: HashSet<Hash>,
    sent: AtomicU64,
}

impl Upload {
    pub fn new(bucket: Bucket) -> Self {
        let (claims, stored, sent) = Default::default();
        Self { bucket, began: SystemTime::now(), claims, stored, sent }
    }

    pub fn part(&mut self) -> PartWriter<'_> {
        PartWriter { upload: self, index: Index::default(), batch: Vec::new() }
    }

    /// How many bytes the store did not have, as they were sent.
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    /// To be asked just before the manifest is stored.
    pub fn check_in_time(&self) -> Result<()> {
        let taken = age(self.began, SystemTime::now());
        ensure!(taken < CLAIM_LIFE / 2, "the upload has taken too long; try again");
        Ok(())
    }

    fn store(&mut self, contents: &[&[u8]]) -> Result<Vec<Hash>> {
        let hashes = parallel::map(contents, |content| Ok(blake3::hash(content)))?;
        let new = hashes.iter().zip(contents).filter(|(hash, _)| self.stored.insert(**hash));
        let new = Vec::from_iter(new);
        if !new.is_empty() {
            self.claim(&new.iter().map(|(hash, _)| **hash).collect())?;
        }
        parallel::for_each(new, |(): &mut (), (hash, content)| {
            if self.bucket.find(&key(hash))?.is_none() {
                let packed = zstd::bulk::compress(content, LEVEL)?;
                self.sent.fetch_add(packed.len() as u64, Relaxed);
                self.bucket.put(&key(hash), packed)?;
            }
            Ok(())
        })?;
        Ok(hashes)
    }

    /// Returns when no prune can still be deleting any of them.
    fn claim(&mut self, hashes: &HashSet<Hash>) -> Result<()> {
        let claim = format!("{CLAIMS}/{}", random_name());
        self.claims.push(claim.clone());
        loop {
            self.bucket.put(&claim, list_of(hashes))?;
            let mut is_doomed = false;
            for verdict in self.bucket.list(VERDICTS)? {
                let now = self.bucket.find(&claim)?.context("the store has lost a claim")?.modified;
                if age(verdict.modified, now) < VERDICT_LIFE {
                    let list = self.bucket.get(&verdict.key)?.unwrap_or_default();
                    is_doomed |= hashes_in(&list).any(|hash| hashes.contains(&hash));
                }
            }
            if !is_doomed {
                return Ok(());
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // Those that stay run out in time.
        let _ = self.bucket.delete(&self.claims);
    }
}

pub struct PartWriter<'a> {
    upload: &'a mut Upload,
    /// Its size is where the last write ended.
    index: Index,
    batch: Vec<(u64, Vec<u8>)>,
}

impl PartWriter<'_> {
    /// Each write must lie beyond the last.
    pub fn put(&mut self, mut offset: u64, mut bytes: &[u8]) -> Result<()> {
        ensure!(offset >= self.index.size, "a write is out of order");
        while !bytes.is_empty() {
            let (number, within) = (offset / CHUNK, (offset % CHUNK) as usize);
            if self.batch.last().is_none_or(|last| last.0 != number) {
                if self.batch.len() == BATCH {
                    self.send()?;
                }
                self.batch.push((number, vec![0; CHUNK as usize]));
            }
            let (piece, rest) = bytes.split_at(bytes.len().min(CHUNK as usize - within));
            let last = self.batch.len() - 1;
            self.batch[last].1[within..][..piece.len()].copy_from_slice(piece);
            (offset, bytes) = (offset + piece.len() as u64, rest);
        }
        self.index.size = offset;
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        self.batch.retain(|(_, content)| content.iter().any(|&byte| byte != 0));
        let contents = Vec::from_iter(self.batch.iter().map(|(_, content)| &content[..]));
        let hashes = self.upload.store(&contents)?;
        self.index.chunks.extend(self.batch.drain(..).map(|(number, _)| number).zip(hashes));
        Ok(())
    }

    /// Pads it with zeros up to `size`, and gives its name.
    pub fn finish(mut self, size: u64) -> Result<Hash> {
        self.index.size = self.index.size.max(size);
        if let Some((number, content)) = self.batch.last_mut() {
            content.truncate((self.index.range(*number).end - *number * CHUNK) as usize);
        }
        self.send()?;
        Ok(self.upload.store(&[&self.index.to_bytes()?])?[0])
    }
}

impl Write for PartWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let put = self.put(self.index.size, bytes);
        put.map(|()| bytes.len()).map_err(|error| io::Error::other(format!("{error:#}")))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
