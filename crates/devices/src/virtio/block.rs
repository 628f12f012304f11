//! The block device (virtio 1.2, section 5.2), over a layered disk or another medium.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};

use anyhow::{Result, ensure};
use firesteel_layers::{Disk, PAGE};
use firesteel_proto::vmm::DiskTraits;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::{Buffers, Device, Misuse, Ready, Ring};
use crate::state::{Saved, Section};

const SECTOR: u64 = 512;
pub(super) const QUEUE_SIZE: u16 = 256;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    reserved: U32,
    sector: U64,
}

/// The range of a discard or write-zeroes request.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Sectors {
    first: U64,
    count: U32,
    flags: U32,
}

/// What holds a block device's bytes. An access past its end fails with `InvalidInput`.
pub trait Medium: Send + 'static {
    fn size(&self) -> u64;

    fn is_writable(&self) -> bool;

    fn read_at(&mut self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<()>;

    fn write_at(&mut self, buffers: &mut [IoSlice<'_>], offset: u64) -> io::Result<()>;

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()>;

    fn flush(&mut self) -> io::Result<()>;

    fn save(&self) -> Section;

    /// Refuses the state of a guest that knew other content.
    fn restore(&mut self, saved: &Section) -> Result<()>;
}

pub struct Layered {
    pub disk: Disk,
    /// Whether flushes reach the host's disk.
    pub durable: bool,
}

#[derive(Serialize, Deserialize)]
struct State {
    size: u64,
}

impl Saved for State {
    const KIND: &str = "block";
    const VERSION: u32 = 1;
}

impl Medium for Layered {
    fn size(&self) -> u64 {
        self.disk.size()
    }

    fn is_writable(&self) -> bool {
        true
    }

    fn read_at(&mut self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<()> {
        self.disk.read_at(buffers, offset)
    }

    fn write_at(&mut self, buffers: &mut [IoSlice<'_>], offset: u64) -> io::Result<()> {
        self.disk.write_at(buffers, offset)
    }

    fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        self.disk.zero(offset, length)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.durable { self.disk.sync() } else { self.disk.commit() }
    }

    fn save(&self) -> Section {
        Section::new(&State { size: self.size() })
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let State { size } = saved.read()?;
        ensure!(size == self.size(), "the disk's size is not the one that the guest knew");
        Ok(())
    }
}

pub struct Block<M> {
    pub medium: M,
    pub traits: DiskTraits,
    /// Requests and bytes.
    reads: [u64; 2],
    writes: [u64; 2],
    flushes: u64,
    on_error: Box<dyn Fn(io::Error) + Send>,
}

impl<M: Medium> Block<M> {
    /// `on_error` gets the host's I/O errors.
    pub fn new(medium: M, on_error: impl Fn(io::Error) + Send + 'static) -> Self {
        Self {
            medium,
            traits: DiskTraits::default(),
            reads: [0; 2],
            writes: [0; 2],
            flushes: 0,
            on_error: Box::new(on_error),
        }
    }

    /// Returns the request's status.
    fn serve(
        &mut self,
        kind: u32,
        offset: u64,
        input: &mut Buffers<'_>,
        output: &mut Buffers<'_>,
    ) -> Result<u32, Misuse> {
        let add = |[requests, bytes]: [u64; 2], more: usize| [requests + 1, bytes + more as u64];
        match kind {
            VIRTIO_BLK_T_IN => self.reads = add(self.reads, output.len()),
            VIRTIO_BLK_T_OUT => self.writes = add(self.writes, input.len()),
            VIRTIO_BLK_T_FLUSH => self.flushes += 1,
            _ => {}
        }
        let medium = &mut self.medium;
        let result = match kind {
            VIRTIO_BLK_T_GET_ID if let Some(serial) = &self.traits.serial => {
                let padded = serial.bytes().chain(std::iter::repeat(0));
                Ok(output.put(&Vec::from_iter(padded.take(VIRTIO_BLK_ID_BYTES as usize)))?)
            }
            VIRTIO_BLK_T_IN => medium.read_at(&mut Vec::from_iter(output.targets()), offset),
            VIRTIO_BLK_T_FLUSH => medium.flush(),
            // Virtio 1.2, 5.2.6.2
            _ if !medium.is_writable() => return Ok(VIRTIO_BLK_S_IOERR),
            VIRTIO_BLK_T_OUT => medium.write_at(&mut Vec::from_iter(input.sources()), offset),
            VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES if self.traits.discards => {
                let Sectors { first, count, .. } = input.take()?;
                medium.zero(first.get().saturating_mul(SECTOR), u64::from(count.get()) * SECTOR)
            }
            _ => return Ok(VIRTIO_BLK_S_UNSUPP),
        };
        Ok(match result {
            Ok(()) => VIRTIO_BLK_S_OK,
            // The host's filesystem has no holes.
            Err(error) if error.kind() == ErrorKind::Unsupported => VIRTIO_BLK_S_UNSUPP,
            // The guest's own mistake.
            Err(error) if error.kind() == ErrorKind::InvalidInput => VIRTIO_BLK_S_IOERR,
            Err(error) => {
                (self.on_error)(error);
                VIRTIO_BLK_S_IOERR
            }
        })
    }
}

/// The configuration space of a disk of `size` bytes.
pub(super) fn config(size: u64) -> Vec<u8> {
    let most_sectors = 1 << 21;
    let mut config = (size / SECTOR).to_le_bytes().to_vec();
    let mut set = |offset: usize, value: u32| {
        config.resize(offset, 0);
        config.extend(value.to_le_bytes());
    };
    use std::mem::offset_of;
    // The header and the status take a descriptor each.
    set(offset_of!(virtio_blk_config, seg_max), u32::from(QUEUE_SIZE) - 2);
    set(offset_of!(virtio_blk_config, max_discard_sectors), most_sectors);
    set(offset_of!(virtio_blk_config, max_discard_seg), 1);
    set(offset_of!(virtio_blk_config, discard_sector_alignment), (PAGE / SECTOR) as u32);
    set(offset_of!(virtio_blk_config, max_write_zeroes_sectors), most_sectors);
    set(offset_of!(virtio_blk_config, max_write_zeroes_seg), 1);
    set(offset_of!(virtio_blk_config, write_zeroes_may_unmap), 1);
    config
}

/// Gives `serve` each request's kind, offset and data. It returns the status.
pub(super) fn answer_each(
    ring: &mut Ring<'_>,
    mut serve: impl FnMut(u32, u64, &mut Buffers<'_>, &mut Buffers<'_>) -> Result<u32, Misuse>,
) -> Result<(), Misuse> {
    while let Some(mut request) = ring.pop()? {
        let length = request.output.len();
        let mut data = request.output.split_front(length.checked_sub(1).ok_or(Misuse)?)?;
        let header: Header = request.input.take()?;
        let offset = header.sector.get().saturating_mul(SECTOR);
        let status = serve(header.kind.get(), offset, &mut request.input, &mut data)?;
        request.output.put(&[status as u8])?;
        ring.complete(request, length)?;
    }
    Ok(())
}

impl<M: Medium> Device for Block<M> {
    fn id(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SEG_MAX
            | u64::from(!self.medium.is_writable()) << VIRTIO_BLK_F_RO
            | u64::from(self.traits.flushes) << VIRTIO_BLK_F_FLUSH
            | u64::from(self.traits.discards) << VIRTIO_BLK_F_DISCARD
            | u64::from(self.traits.discards) << VIRTIO_BLK_F_WRITE_ZEROES
            | u64::from(self.traits.block_size.is_some()) << VIRTIO_BLK_F_BLK_SIZE
            | u64::from(self.traits.topology.is_some()) << VIRTIO_BLK_F_TOPOLOGY
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        let mut config = config(self.medium.size());
        // The topology follows the block size.
        let sizes = &mut config[std::mem::offset_of!(virtio_blk_config, blk_size)..];
        sizes[..4].copy_from_slice(&self.traits.block_size.unwrap_or(0).to_le_bytes());
        sizes[4..12].copy_from_slice(&self.traits.topology.unwrap_or_default());
        config
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let names = ["read_count", "read_bytes", "write_count", "write_bytes", "flush_count"];
        names.into_iter().zip([&self.reads[..], &self.writes, &[self.flushes]].concat()).collect()
    }

    fn process(&mut self, rings: &mut [Ring<'_>], _: &[Ready]) -> Result<(), Misuse> {
        answer_each(&mut rings[0], |kind, offset, input, output| {
            self.serve(kind, offset, input, output)
        })
    }

    fn reset(&mut self) {}

    fn save(&self) -> Section {
        self.medium.save()
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        self.medium.restore(saved)
    }
}
