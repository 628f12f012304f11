//! A snapshot's files as a stream: the machine's state, then the pages of RAM and of each disk.
//!
//! Each stack of layers goes as one, and only with the pages that show from above and are not zero.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use firesteel_layers::file::next_data;
use firesteel_layers::{Layer, PAGE, Stack, bridge_gaps};
use firesteel_proto::ByteSize;
use firesteel_proto::mounts::BAY;
use firesteel_proto::vmm::LARGEST_STATE;

use super::{LARGEST_MEMORY, read_block, read_number, write_block};
use crate::folder::Folder;
use crate::layers::{self, FileName, Layers};

const LONGEST_RUN: ByteSize = ByteSize::mib(1);
/// Each run of RAM costs every restore a mapping.
pub const MOST_MAPPINGS: usize = 256;

pub fn write(folder: &Folder, layers: &Layers, output: &mut impl Write) -> Result<()> {
    if let Some(memory) = &layers.memory {
        let mut state = Vec::new();
        folder.read_file(&memory.machine)?.read_to_end(&mut state)?;
        write_block(output, &state)?;
    }
    let written = layers.stacks().try_for_each(|stack| write_pages(folder, stack, output));
    written.context("cannot read the saved memory and disks")?;
    Ok(output.flush()?)
}

/// Makes the files that `layers` tells of in `folder`, and puts their names into it.
pub fn read(
    input: &mut impl Read,
    folder: &Folder,
    layers: &mut Layers,
    disk: ByteSize,
) -> Result<()> {
    if let Some(memory) = &mut layers.memory {
        let (name, mut file) = layers::create_machine_file(folder)?;
        file.write_all(&read_block(input, "machine state", LARGEST_STATE)?)?;
        let (pages, mut layer) = read_pages(input, folder, LARGEST_MEMORY).context("its memory")?;
        // No layer is below this one, so it may as well own the holes.
        let runs = Vec::from_iter(layer.owned().iter().cloned());
        bridge_gaps(&runs, MOST_MAPPINGS).into_iter().for_each(|run| layer.claim(run));
        layer.commit()?;
        (memory.machine, memory.layers) = (name, vec![pages]);
    }
    if !layers.disk.is_empty() {
        let (name, mut layer) = read_pages(input, folder, disk).context("its disk")?;
        layer.commit()?;
        layers.disk = vec![name];
    }
    for bay in &mut layers.code {
        let (name, mut layer) = read_pages(input, folder, BAY).context("a code disk")?;
        layer.commit()?;
        bay.file = name;
    }
    for pile in layers.volumes.iter_mut().filter(|pile| !pile.files.is_empty()) {
        let (name, mut layer) = read_pages(input, folder, pile.size).context("a volume")?;
        layer.commit()?;
        pile.files = vec![name];
    }
    ensure!(input.read(&mut [0])? == 0, "there is more after its disk");
    Ok(())
}

pub fn write_pages(folder: &Folder, names: &[FileName], output: &mut impl Write) -> Result<()> {
    let files = names.iter().map(|name| folder.read_file(name)).collect::<Result<Vec<_>>>()?;
    let stack = Stack::open(files, u64::MAX)?;
    let size = stack.layers().iter().map(Layer::size).max().unwrap_or(0);
    let runs = stack.runs(0..size).map(|(run, layer)| (run, layer.file()));
    write_runs(size, runs, Layer::position(0), output)
}

/// Writes the first `length` bytes of a plain file, as [`read_pages`] takes them.
pub fn write_file(file: &File, length: u64, output: &mut impl Write) -> Result<()> {
    write_runs(length.next_multiple_of(PAGE), [(0..length, file)], 0, output)
}

/// Each run lies in its file `shift` bytes further on. One that ends within a page is padded.
fn write_runs<'a>(
    size: u64,
    runs: impl IntoIterator<Item = (std::ops::Range<u64>, &'a File)>,
    shift: u64,
    output: &mut impl Write,
) -> Result<()> {
    output.write_all(&size.to_le_bytes())?;
    let mut buffer = vec![0; LONGEST_RUN.0 as usize];
    for (mut run, file) in runs {
        loop {
            run.start = next_data(file, shift + run.start)? - shift;
            if run.is_empty() {
                break;
            }
            // Pieces end at fixed places, so that where a file has its holes changes no byte.
            let count = (run.start + 1).next_multiple_of(LONGEST_RUN.0).min(run.end) - run.start;
            let pages = &mut buffer[..count.next_multiple_of(PAGE) as usize];
            file.read_exact_at(&mut pages[..count as usize], shift + run.start)?;
            pages[count as usize..].fill(0);
            for part in firesteel_layers::nonzero(pages) {
                output.write_all(&(run.start + part.start as u64).to_le_bytes())?;
                write_block(output, &pages[part])?;
            }
            run.start += pages.len() as u64;
        }
    }
    output.write_all(&size.to_le_bytes())?;
    write_block(output, &[])
}

pub fn read_pages(
    input: &mut impl Read,
    folder: &Folder,
    most: ByteSize,
) -> Result<(FileName, Layer)> {
    let size = read_number(input)?;
    ensure!(size <= most.0, "it is larger than the limit of {most}");
    let (name, file) = layers::create_file(folder)?;
    let mut layer = Layer::create(file, size)?;
    read_runs(input, size, |start, pages| Ok(layer.put(start, pages)?))?;
    Ok((name, layer))
}

/// The reverse of [`write_file`], into a file that is empty.
pub fn read_file(input: &mut impl Read, file: &File) -> Result<()> {
    let size = read_number(input)?;
    file.set_len(size)?;
    read_runs(input, size, |start, pages| Ok(file.write_all_at(pages, start)?))
}

pub fn read_runs(
    input: &mut impl Read,
    size: u64,
    mut put: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut floor = 0;
    loop {
        let (start, pages) = (read_number(input)?, read_block(input, "run of pages", LONGEST_RUN)?);
        let end = start.saturating_add(pages.len() as u64);
        ensure!(
            floor <= start && end <= size && (start | end).is_multiple_of(PAGE),
            "a page is out of place"
        );
        if pages.is_empty() {
            return Ok(());
        }
        // Zeros would cost the file next to nothing, and us memory for each run.
        ensure!(firesteel_layers::nonzero(&pages).next().is_some(), "a run holds only zeros");
        put(start, &pages)?;
        floor = end;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: u64 = 600 * PAGE;

    fn content(folder: &Folder, names: &[FileName]) -> Vec<u8> {
        let stack =
            Stack::open(names.iter().map(|name| folder.read_file(name).unwrap()), SIZE).unwrap();
        let mut bytes = vec![0; SIZE as usize];
        for (run, layer) in stack.runs(0..SIZE) {
            let part = &mut bytes[run.start as usize..run.end as usize];
            layer.file().read_exact_at(part, Layer::position(run.start)).unwrap();
        }
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_stack_arrives_as_it_reads_and_without_its_zeros(
            stack in prop::collection::vec(prop::option::of((0..300u64, 1..300usize, 0..3u8)), 1..6),
            place: prop::sample::Index,
            noise: u8,
        ) {
            let top = tempfile::tempdir_in("/dev/shm")?;
            let (folder, mut layers) = (Folder::open(top.path()).unwrap(), Layers::default());
            for run in stack {
                let (name, file) = layers::create_file(&folder).unwrap();
                let mut layer = Layer::create(file, SIZE)?;
                if let Some((page, count, byte)) = run {
                    layer.put(page * PAGE, &vec![byte; count * PAGE as usize])?;
                }
                layer.commit()?;
                layers.disk.push(name);
            }
            let (before, mut stream) = (content(&folder, &layers.disk), Vec::new());
            write(&folder, &layers, &mut stream).unwrap();
            prop_assert!(stream.len() < before.iter().filter(|&&byte| byte != 0).count() + 512);
            read(&mut &stream[..], &folder, &mut layers, ByteSize(SIZE)).unwrap();
            prop_assert!(content(&folder, &layers.disk) == before);

            let cut = &stream[..place.index(stream.len())];
            prop_assert!(read(&mut &cut[..], &folder, &mut layers, ByteSize(SIZE)).is_err());
            stream[place.index(24)] = noise;
            if read(&mut &stream[..], &folder, &mut layers, ByteSize(SIZE)).is_ok() {
                content(&folder, &layers.disk);
            }
        }
    }
}
