//! A VM's files on their way to another host. Layers keep their names, so a host can tell which it has.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Result, ensure};
use firesteel_layers::{Layer, PAGE};
use firesteel_proto::ByteSize;
use firesteel_proto::vmm::LARGEST_STATE;
use rustix::fs::OFlags;

use crate::export::{LARGEST_MEMORY, machine, read_block, read_number, write_block};
use crate::folder::{Document, Folder, if_found};
use crate::layers::FileName;
use crate::lease::Lease;
use crate::log;
use crate::secrets::Secrets;
use crate::storage::stowage::Stowage;

const PAPERS: [&str; 5] = [Secrets::FILE, Lease::FILE, Stowage::FILE, log::PREVIOUS, log::CURRENT];
const LARGEST_PAPER: ByteSize = ByteSize::mib(32);
/// Four million runs.
const LARGEST_INDEX: ByteSize = ByteSize::mib(64);

pub fn write_layer(folder: &Folder, name: &FileName, output: &mut impl Write) -> Result<()> {
    let mut file = folder.read_file(name)?;
    if name.is_machine() {
        let mut state = Vec::new();
        return file
            .read_to_end(&mut state)
            .map_err(Into::into)
            .and_then(|_| write_block(output, &state));
    }
    let layer = Layer::open(file)?;
    let edges = layer.owned().iter().flat_map(|run| [run.start, run.end]);
    write_block(output, &Vec::from_iter(edges.flat_map(u64::to_le_bytes)))?;
    machine::write_pages(folder, std::slice::from_ref(name), output)
}

/// It is not synced.
pub fn read_layer(
    input: &mut impl Read,
    folder: &Folder,
    name: &FileName,
    most: ByteSize,
) -> Result<()> {
    let mut file = folder.create_file(name)?;
    if name.is_machine() {
        return Ok(file.write_all(&read_block(input, "machine state", LARGEST_STATE)?)?);
    }
    let (index, size) = (read_block(input, "index", LARGEST_INDEX)?, read_number(input)?);
    ensure!(size <= most.max(LARGEST_MEMORY).0, "a layer is too large");
    let mut layer = Layer::create(file, size)?;
    for [start, end] in
        index.as_chunks::<8>().0.as_chunks().0.iter().map(|it| it.map(u64::from_le_bytes))
    {
        let is_sound = start < end && end <= size && (start | end).is_multiple_of(PAGE);
        ensure!(is_sound, "a layer owns pages outside it");
        layer.claim(start..end);
    }
    machine::read_runs(input, size, |start, pages| Ok(layer.put(start, pages)?))?;
    Ok(layer.commit().map(drop)?)
}

/// The VM's small files. Each is only appended to or replaced, so only its new end need be sent.
#[derive(Default)]
pub struct Papers(HashMap<&'static str, (std::fs::File, u64)>);

impl Papers {
    pub fn write(&mut self, folder: &Folder, output: &mut impl Write) -> Result<()> {
        for name in PAPERS {
            let (mut start, mut rest) = (0, Vec::new());
            if let Some(mut file) = if_found(folder.read_file(name))? {
                // The old one is kept open, so that no new file can have its inode.
                if let Some((old, length)) = self.0.get(name)
                    && old.metadata()?.ino() == file.metadata()?.ino()
                {
                    start = file.seek(SeekFrom::Start(*length))?;
                }
                file.read_to_end(&mut rest)?;
                self.0.insert(name, (file, start + rest.len() as u64));
            }
            output.write_all(&start.to_le_bytes())?;
            write_block(output, &rest)?;
        }
        Ok(())
    }

    pub fn read(input: &mut impl Read, folder: &Folder) -> Result<()> {
        for name in PAPERS {
            let (start, rest) = (read_number(input)?, read_block(input, name, LARGEST_PAPER)?);
            ensure!(start <= LARGEST_PAPER.0, "its {name} is too large");
            if !rest.is_empty() {
                let file = folder.open_file(name, OFlags::WRONLY | OFlags::CREATE)?;
                file.set_len(start)?;
                file.write_all_at(&rest, start)?;
                file.sync_data()?;
            }
        }
        Ok(())
    }
}
