//! A *part* is a sparse run of bytes, cut into chunks at fixed places. Its index lists those that
//! hold more than zeros, and is stored as a chunk too. That chunk's hash names the part.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use firesteel_layers::CHUNK;
use serde::{Deserialize, Serialize};

use crate::Hash;

const MAGIC: &[u8] = b"firesteel-index-1";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub size: u64,
    /// In the order of their numbers.
    pub chunks: Vec<(u64, Hash)>,
}

impl Index {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(postcard::to_extend(self, MAGIC.to_vec())?)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let body = bytes.strip_prefix(MAGIC).context("a newer firesteel has made the index")?;
        let it: Self = postcard::from_bytes(body).context("the index is damaged")?;
        let is_within = it.chunks.last().is_none_or(|last| last.0 < it.size.div_ceil(CHUNK));
        ensure!(
            is_within && it.size < 1 << 63 && it.chunks.is_sorted_by(|a, b| a.0 < b.0),
            "the index has a chunk out of place"
        );
        Ok(it)
    }

    pub fn hash_of(&self, number: u64) -> Option<Hash> {
        let at = self.chunks.binary_search_by_key(&number, |chunk| chunk.0).ok()?;
        Some(self.chunks[at].1)
    }

    /// The bytes of a chunk that is listed.
    pub fn range(&self, number: u64) -> Range<u64> {
        number * CHUNK..self.size.min((number + 1) * CHUNK)
    }
}
