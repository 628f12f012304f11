//! Deleting the chunks that nothing uses, while any host may be pushing, pulling or pruning.
//!
//! A chunk passes from an upload's claim to a manifest, and from that to the *pin* of a host that
//! is still fetching it. Each is stored before the one before it goes, and they are read in the
//! same order, so a chunk that is in use is always seen.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use firesteel_proto::{ByteSize, lock};
use serde::{Deserialize, Serialize};

use crate::chunks::CHUNKS;
use crate::{Chunks, Entry, Hash, Index, parallel, random_name};

/// Manifests: each is a JSON object whose `parts` are hashes in hexadecimal.
pub const ROOTS: &str = "manifests";
pub const PINS: &str = "pins";
pub(crate) const CLAIMS: &str = "claims";
pub(crate) const VERDICTS: &str = "verdicts";
const HINTS: &str = "hints";
/// After these, whoever stored it is taken to be dead. The living stop at half of them.
pub(crate) const CLAIM_LIFE: Duration = Duration::from_secs(48 * 3600);
pub(crate) const VERDICT_LIFE: Duration = Duration::from_secs(30 * 60);
/// As many as S3 deletes in one request.
const AT_ONCE: usize = 1000;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Pruned {
    pub chunks: usize,
    pub size: ByteSize,
    /// How many parts hosts are still fetching.
    pub pins: usize,
}

#[derive(Deserialize)]
struct Root {
    parts: Vec<String>,
}

pub fn pin_key(part: &Hash) -> String {
    format!("{PINS}/{}-{part}", random_name())
}

/// Where the numbers of the chunks that a restore has needed are kept.
pub fn hints_key(part: &Hash) -> String {
    format!("{HINTS}/{part}")
}

fn hash_in(entry: &Entry) -> Option<Hash> {
    entry.key.rsplit(['/', '-']).next()?.parse().ok()
}

pub(crate) fn list_of<'a>(hashes: impl IntoIterator<Item = &'a Hash>) -> Vec<u8> {
    hashes.into_iter().flat_map(Hash::as_bytes).copied().collect()
}

pub(crate) fn hashes_in(list: &[u8]) -> impl Iterator<Item = Hash> {
    list.as_chunks().0.iter().copied().map(Hash::from_bytes)
}

pub(crate) fn age(then: SystemTime, now: SystemTime) -> Duration {
    now.duration_since(then).unwrap_or_default()
}

impl Chunks {
    /// Pins that are older than `pin_life` are taken to be those of hosts that have gone.
    pub fn prune(&self, pin_life: Option<Duration>) -> Result<Pruned> {
        let (bucket, verdict) = (&self.bucket, &format!("{VERDICTS}/{}", random_name()));
        bucket.put(verdict, Vec::new())?;
        let prune = || {
            let now = bucket.find(verdict)?.context("the store has lost a verdict")?.modified;
            let lives =
                [(CLAIMS, Some(CLAIM_LIFE)), (VERDICTS, Some(VERDICT_LIFE)), (PINS, pin_life)];
            for (folder, life) in lives {
                let is_old = |it: &Entry| life.is_some_and(|life| age(it.modified, now) >= life);
                bucket.delete(bucket.list(folder)?.into_iter().filter(is_old).map(|it| it.key))?;
            }
            self.delete_unused(verdict)
        };
        // After a failure, a deletion may still be on its way. The verdict then runs out in time.
        prune().and_then(|pruned| bucket.delete([verdict]).map(|()| pruned))
    }

    fn delete_unused(&self, verdict: &str) -> Result<Pruned> {
        let (bucket, mut used) = (&self.bucket, Used::default());
        let mut doomed = bucket.list(CHUNKS)?;
        doomed.extend(bucket.list(HINTS)?);
        self.mark(&mut used)?;
        doomed.retain(|it| used.lacks(it));
        let began = SystemTime::now();
        bucket.put(verdict, list_of(&Vec::from_iter(doomed.iter().filter_map(hash_in))))?;
        let pins = self.mark(&mut used)?;
        doomed.retain(|it| used.lacks(it));
        for batch in doomed.chunks(AT_ONCE) {
            let is_in_time = age(began, SystemTime::now()) < VERDICT_LIFE / 2;
            ensure!(is_in_time, "there was too much to delete at once; prune again");
            bucket.delete(batch.iter().map(|it| &it.key))?;
        }
        doomed.retain(|it| it.key.starts_with(CHUNKS));
        Ok(Pruned {
            chunks: doomed.len(),
            size: ByteSize(doomed.iter().map(|it| it.size).sum()),
            pins,
        })
    }

    /// Gives the number of pins.
    fn mark(&self, used: &mut Used) -> Result<usize> {
        let read = |folder| {
            let all = self.bucket.list(folder)?;
            let found = parallel::map(&all, |it| {
                Ok(self.bucket.get(&it.key)?.map(|text| (it.key.clone(), text)))
            })?;
            anyhow::Ok(found.into_iter().flatten())
        };
        read(CLAIMS)?.for_each(|(_, list)| used.chunks.extend(hashes_in(&list)));
        let mut parts = Vec::new();
        for (key, text) in read(ROOTS)? {
            let parse = || {
                let names = serde_json::from_slice::<Root>(&text)?.parts.into_iter();
                names.map(|name| Ok(name.parse()?)).collect::<Result<Vec<Hash>>>()
            };
            parts.extend(parse().with_context(|| format!("cannot read {key}"))?);
        }
        let pins = self.bucket.list(PINS)?;
        parts.extend(pins.iter().filter_map(hash_in));
        parts.retain(|part| used.parts.insert(*part));
        let chunks = Mutex::new(&mut used.chunks);
        parallel::for_each(parts, |(): &mut (), part| {
            let index = self.find(&part)?.map(|it| Index::parse(&it)).transpose()?;
            let listed = index.into_iter().flat_map(|it| it.chunks).map(|(_, hash)| hash);
            lock(&chunks).extend(listed.chain([part]));
            Ok(())
        })?;
        Ok(pins.len())
    }
}

#[derive(Default)]
struct Used {
    parts: HashSet<Hash>,
    chunks: HashSet<Hash>,
}

impl Used {
    /// What is not named by a hash is not ours to delete.
    fn lacks(&self, entry: &Entry) -> bool {
        hash_in(entry).is_some_and(|hash| !self.chunks.contains(&hash))
    }
}
