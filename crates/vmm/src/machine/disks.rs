//! Changing the layers under a running machine's disks.

use std::io;

use anyhow::{Context, Result};
use firesteel_devices::virtio::Frozen;
use firesteel_devices::virtio::block::{Block, Layered};
use firesteel_devices::virtio::drive::Drive;
use firesteel_devices::virtio::shelf::Shelf;
use firesteel_layers::{Disk, Layer};
use firesteel_proto::ByteSize;
use firesteel_proto::channel::Handle;
use firesteel_proto::vmm::{Device, Report, SHELF_SLOT, Tops};

use super::{Board, Machine, files};

pub fn code_disk(layer: Handle) -> Result<Layer> {
    Layer::open(layer.into_file()).context("cannot read a code disk")
}

fn disk<'a>(slot: &'a mut Frozen<'_>) -> Result<&'a mut Disk> {
    Ok(&mut slot.device::<Block<Layered>>().context("the slot holds no disk")?.medium.disk)
}

/// Seals the disks that have changed or are to take `size`: all of them, or none.
pub fn seal(
    frozen: &mut [(u8, Frozen<'_>)],
    mut tops: Vec<Tops>,
    size: Option<ByteSize>,
) -> Result<Report> {
    let mut ready = Vec::new();
    for (number, slot) in frozen {
        let Some(Tops { old, new, .. }) = tops.extract_if(.., |tops| tops.slot == *number).next()
        else {
            continue;
        };
        let disk = disk(slot)?;
        let size = disk.size().max(size.unwrap_or_default().0);
        if disk.has_changes() || size != disk.size() {
            let top = disk.sync().and_then(|()| Layer::create(new.into_file(), size));
            ready.push((*number, disk, old, top.context("cannot write the machine's disk")?));
        }
    }
    let slots = ready.iter().map(|(number, ..)| *number).collect();
    ready.into_iter().for_each(|(_, disk, old, top)| disk.seal(old.into_file(), top));
    Ok(Report::Sealed(slots))
}

impl Machine {
    pub(super) fn freeze(&self, number: u8) -> Result<Frozen<'_>> {
        Ok(self.slot(number)?.freeze())
    }

    pub fn seal(&self, tops: Tops, size: ByteSize) -> Result<Report> {
        let mut frozen = [(tops.slot, self.freeze(tops.slot)?)];
        let grows = disk(&mut frozen[0].1)?.size() < size.0;
        let report = seal(&mut frozen, vec![tops], Some(size))?;
        if grows {
            frozen[0].1.announce_config();
        }
        Ok(report)
    }

    pub fn restack(&self, number: u8, below: Vec<Handle>) -> Result<Report> {
        let mut slot = self.freeze(number)?;
        disk(&mut slot)?.restack(files(below))?;
        Ok(Report::Done)
    }

    pub fn swap_drive(&self, number: u8, file: Handle, writable: bool) -> Result<Report> {
        let (mut slot, drive) =
            (self.freeze(number)?, Drive::new(file.into_file(), writable, true)?);
        slot.device::<Block<Drive>>().context("the slot holds no drive")?.medium = drive;
        slot.announce_config();
        Ok(Report::Done)
    }

    pub fn shelve(&mut self, bay: u8, disk: Option<Handle>) -> Result<Report> {
        if self.board.bus.slot(SHELF_SLOT).is_none() {
            self.board.attach(&self.ram, SHELF_SLOT, Device::Shelf(Vec::new()), None)?;
        }
        let mut frozen = self.freeze(SHELF_SLOT)?;
        let shelf = frozen.device::<Shelf>().context("the machine has no shelf")?;
        shelf.set(bay, disk.map(code_disk).transpose()?);
        Ok(Report::Done)
    }
}

impl Board {
    pub(super) fn disk_errors(&self) -> impl Fn(io::Error) + Send + use<> {
        let (reporter, first) = (self.reporter.clone(), self.disk_error.clone());
        move |error| first.call_once(|| reporter.send(&Report::DiskError(error.to_string())))
    }
}
