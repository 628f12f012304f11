//! Reading chunks: each is one zstd frame, under the BLAKE3 hash of its content.

use std::io::{self, Cursor, Read};

use anyhow::{Context, Result, ensure};
use firesteel_layers::CHUNK;

use crate::cache::Cache;
use crate::{Bucket, Hash, Index, WORKERS, parallel};

pub const CHUNKS: &str = "chunks";
/// The index of a full disk of 1 TiB is smaller.
const LARGEST: u64 = 256 << 20;
/// The library retries a request that fails. These are for an answer that is wrong.
const TRIES: usize = 4;

#[derive(Clone)]
pub struct Chunks {
    pub bucket: Bucket,
    pub(crate) cache: Cache,
}

pub fn key(hash: &Hash) -> String {
    format!("{CHUNKS}/{}/{hash}", &hash.to_hex()[..2])
}

fn unpack(packed: &[u8], hash: &Hash) -> Option<Vec<u8>> {
    let size = zstd::zstd_safe::get_frame_content_size(packed).ok()??;
    let content = zstd::bulk::decompress(packed, size.min(LARGEST) as usize).ok()?;
    (blake3::hash(&content) == *hash).then_some(content)
}

impl Chunks {
    pub fn get(&self, hash: &Hash) -> Result<Vec<u8>> {
        let lost = || format!("{}/{} is missing", self.bucket.url(), key(hash));
        self.find(hash)?.with_context(lost)
    }

    pub(crate) fn find(&self, hash: &Hash) -> Result<Option<Vec<u8>>> {
        if let Some(content) = self.cache.get(hash).ok().and_then(|it| unpack(&it, hash)) {
            return Ok(Some(content));
        }
        for _ in 0..TRIES {
            let Some(packed) = self.bucket.get(&key(hash))? else { return Ok(None) };
            if let Some(content) = unpack(&packed, hash) {
                // With a full disk it is fetched again next time.
                let _ = self.cache.put(hash, &packed);
                return Ok(Some(content));
            }
        }
        anyhow::bail!("{}/{} is corrupt", self.bucket.url(), key(hash))
    }

    /// All of a part, zeros too.
    pub fn read(&self, part: &Hash) -> Result<impl Read + Send + use<'_>> {
        let index = Index::parse(&self.get(part)?)?;
        Ok(Reader { chunks: self, index, next: 0, ready: Cursor::default() })
    }
}

struct Reader<'a> {
    chunks: &'a Chunks,
    index: Index,
    next: u64,
    ready: Cursor<Vec<u8>>,
}

impl Reader<'_> {
    fn refill(&mut self) -> Result<()> {
        let end = self.index.size.div_ceil(CHUNK).min(self.next + 4 * WORKERS as u64);
        let pieces = parallel::map(&Vec::from_iter(self.next..end), |&number| {
            let (range, hash) = (self.index.range(number), self.index.hash_of(number));
            let length = (range.end - range.start) as usize;
            let piece = hash.map_or_else(|| Ok(vec![0; length]), |it| self.chunks.get(&it))?;
            ensure!(piece.len() == length, "a chunk has the wrong length");
            Ok(piece)
        })?;
        (self.next, self.ready) = (end, Cursor::new(pieces.concat()));
        Ok(())
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.position() == self.ready.get_ref().len() as u64 {
            self.refill().map_err(|error| io::Error::other(format!("{error:#}")))?;
        }
        self.ready.read(buffer)
    }
}
