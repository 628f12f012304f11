use std::io::{Read, Write};
use std::time::Duration;

use firesteel_layers::CHUNK;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use crate::chunks::key;
use crate::prune::{VERDICTS, list_of};
use crate::*;

fn store(cache: u64) -> (TempDir, Chunks) {
    let home = TempDir::new().unwrap();
    let url = home.path().join("bucket").display().to_string();
    let settings = Settings::new(url, firesteel_proto::ByteSize(cache));
    settings.save(home.path()).unwrap();
    let chunks = Settings::required(home.path()).unwrap().chunks_of(home.path(), "t").unwrap();
    (home, chunks)
}

fn content(seed: u8, chunks: u64) -> Vec<u8> {
    let mut bytes = vec![0; (chunks * CHUNK) as usize];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn push(upload: &mut Upload, bytes: &[u8]) -> Hash {
    let mut part = upload.part();
    part.write_all(bytes).unwrap();
    part.finish(0).unwrap()
}

fn name(chunks: &Chunks, name: &str, part: Hash) {
    let manifest = format!(r#"{{"parts":["{part}"]}}"#);
    chunks.bucket.put(&format!("{ROOTS}/{name}"), manifest.into()).unwrap();
}

fn pull(chunks: &Chunks, part: Hash) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    chunks.read(&part)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_part_reads_as_it_was_written(
        writes in prop::collection::vec((0..2 * CHUNK, 0..2 * CHUNK as usize, 0..3u8), 0..5),
        padding in 0..2 * CHUNK,
    ) {
        let ((_home, chunks), mut expected) = (store(0), Vec::new());
        let mut upload = Upload::new(chunks.bucket.clone());
        let mut part = upload.part();
        for (gap, length, byte) in writes {
            expected.resize(expected.len() + gap as usize, 0);
            part.put(expected.len() as u64, &vec![byte; length]).unwrap();
            expected.resize(expected.len() + length, byte);
        }
        expected.resize(expected.len() + padding as usize, 0);
        let part = part.finish(expected.len() as u64).unwrap();
        prop_assert!(pull(&chunks, part).unwrap() == expected);
        let filled = expected.chunks(CHUNK as usize).filter(|it| it.iter().any(|&b| b != 0));
        let index = Index::parse(&chunks.get(&part).unwrap()).unwrap();
        prop_assert_eq!(index.chunks.len(), filled.count());
    }

    #[test]
    fn an_index_that_parses_has_its_chunks_within_it(size in 0..4 * CHUNK, numbers in prop::collection::vec(0..5u64, 0..3)) {
        let index = Index { size, chunks: numbers.iter().map(|&n| (n, hash(b""))).collect() };
        let is_sound = numbers.is_sorted_by(|a, b| a < b) && numbers.iter().all(|n| n * CHUNK < size);
        prop_assert_eq!(Index::parse(&index.to_bytes().unwrap()).ok(), is_sound.then_some(index));
    }
}

#[test]
fn an_index_of_the_first_format_opens() {
    let bytes = [&b"firesteel-index-1\x81\x80\x10\x01\x01"[..], &[7; 32]].concat();
    let expected = Index { size: CHUNK + 1, chunks: vec![(1, Hash::from_bytes([7; 32]))] };
    assert_eq!(Index::parse(&bytes).unwrap(), expected);
}

#[test]
fn only_new_chunks_are_sent() {
    let ((_home, chunks), mut bytes) = (store(0), content(1, 8));
    push(&mut Upload::new(chunks.bucket.clone()), &bytes);
    bytes[3 * CHUNK as usize] ^= 1;
    let mut second = Upload::new(chunks.bucket.clone());
    push(&mut second, &bytes);
    assert_eq!(second.sent() / CHUNK, 1);
}

#[test]
fn a_prune_keeps_what_is_named_claimed_or_pinned() {
    let (_home, chunks) = store(0);
    let once = |seed| push(&mut Upload::new(chunks.bucket.clone()), &content(seed, 2));
    let (named, pinned, loose) = (once(1), once(2), once(3));
    name(&chunks, "a", named);
    chunks.bucket.put(&pin_key(&pinned), Vec::new()).unwrap();
    let mut under_way = Upload::new(chunks.bucket.clone());
    let claimed = push(&mut under_way, &content(4, 2));
    let readable = || [named, pinned, claimed, loose].map(|it| pull(&chunks, it).is_ok());

    let pruned = chunks.prune(None).unwrap();
    assert_eq!((pruned.chunks, pruned.pins, readable()), (3, 1, [true, true, true, false]));
    drop(under_way);
    assert_eq!(chunks.prune(Some(Duration::ZERO)).unwrap().chunks, 6);
    assert_eq!(readable(), [true, false, false, false]);
}

#[test]
fn an_upload_waits_for_a_prune_that_is_deleting_its_chunks() {
    let ((_home, chunks), bytes) = (store(0), content(1, 1));
    let (bucket, verdict) = (&chunks.bucket, format!("{VERDICTS}/other"));
    push(&mut Upload::new(bucket.clone()), &bytes);
    bucket.put(&verdict, list_of([&hash(&bytes)])).unwrap();
    std::thread::scope(|scope| {
        let pushed = scope.spawn(|| push(&mut Upload::new(bucket.clone()), &bytes));
        while bucket.list(prune::CLAIMS).unwrap().is_empty() {}
        bucket.delete([key(&hash(&bytes))]).and(bucket.delete([verdict])).unwrap();
        assert!(pull(&chunks, pushed.join().unwrap()).unwrap() == bytes);
    });
}

#[test]
fn a_prune_stops_at_a_manifest_that_it_cannot_read() {
    let (_home, chunks) = store(0);
    let part = push(&mut Upload::new(chunks.bucket.clone()), b"text");
    chunks.bucket.put(&format!("{ROOTS}/odd"), b"{}".into()).unwrap();
    assert_eq!(chunks.prune(None).unwrap_err().to_string(), "cannot read manifests/odd");
    assert_eq!(pull(&chunks, part).unwrap(), b"text");
}

#[test]
fn a_damaged_chunk_is_never_used() {
    let ((_home, chunks), id) = (store(1 << 30), hash(b"text"));
    push(&mut Upload::new(chunks.bucket.clone()), b"text");
    let other = zstd::bulk::compress(b"else", 1).unwrap();
    chunks.cache.put(&id, &other).unwrap();
    assert_eq!(chunks.get(&id).unwrap(), b"text");
    chunks.bucket.put(&key(&id), other).unwrap();
    assert_eq!(chunks.get(&id).unwrap(), b"text", "the cache has been mended");
    std::fs::remove_dir_all(&chunks.cache.folder).unwrap();
    assert!(chunks.get(&id).unwrap_err().to_string().ends_with("is corrupt"));
}

#[test]
fn the_cache_drops_what_was_used_longest_ago() {
    let (_home, chunks) = store(256 * 8192);
    let ids = [1, 2, 3].map(|n| Hash::from_bytes(std::array::from_fn(|at| n * at.min(1) as u8)));
    ids[..2].iter().for_each(|id| chunks.cache.put(id, b"x").unwrap());
    chunks.cache.get(&ids[0]).unwrap();
    chunks.cache.put(&ids[2], b"x").unwrap();
    assert_eq!(ids.map(|id| chunks.cache.get(&id).is_ok()), [true, false, true]);
}
