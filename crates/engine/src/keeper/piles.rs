//! The layers of a running VM's writable disks: its own, and its volumes. Each is known by its slot.

use anyhow::Result;
use firesteel_proto::ByteSize;
use firesteel_proto::vmm::{Command, Tops};

use super::Keeper;
use crate::folder::Folder;
use crate::guest::DISK;
use crate::layers::{self, FileName, Layers, Pile};

impl Keeper {
    pub(super) fn disk_slots(&self) -> impl Iterator<Item = u8> + use<> {
        [DISK].into_iter().chain(self.vm.record.spec.mounts.volume_slots())
    }

    fn volume_index(&self, slot: u8) -> Option<usize> {
        self.vm.record.spec.mounts.volume_slots().position(|own| own == slot)
    }

    /// The folder that has the disk's layers, those layers, and its size.
    pub(super) fn disk(&mut self, slot: u8) -> (&Folder, &mut Vec<FileName>, &mut ByteSize) {
        let (index, record) = (self.volume_index(slot), &mut self.vm.record);
        let Some(index) = index else {
            return (&self.vm.folder, &mut record.layers.disk, &mut record.spec.disk);
        };
        let (folder, pile) = match self.attached.0.get_mut(&index) {
            Some(volume) => (&volume.folder, &mut volume.record.pile),
            None => (&self.vm.folder, &mut record.layers.volumes[index]),
        };
        (folder, &mut pile.files, &mut pile.size)
    }

    /// Records that a disk has these layers and this size, or else leaves it as it was.
    pub(super) fn record_disk(&mut self, slot: u8, mut new: Pile) -> Result<()> {
        let mut swap = |keeper: &mut Self| {
            let (_, files, size) = keeper.disk(slot);
            std::mem::swap(files, &mut new.files);
            std::mem::swap(size, &mut new.size);
        };
        swap(self);
        let saved = match self.volume_index(slot).and_then(|index| self.attached.0.get(&index)) {
            Some(volume) => volume.save(),
            None => self.vm.save(),
        };
        saved.inspect_err(|_| swap(self))
    }

    pub(super) fn pile(&mut self, slot: u8) -> Pile {
        let (_, files, size) = self.disk(slot);
        Pile { size: *size, files: files.clone() }
    }

    /// Records a layer for a disk to carry on in, before the guest can flush anything to it.
    pub(super) fn add_spare(&mut self, slot: u8) -> Result<()> {
        if !self.spares.contains(&slot) {
            let mut pile = self.pile(slot);
            layers::add_top(self.disk(slot).0, &mut pile.files)?;
            self.record_disk(slot, pile)?;
            self.spares.insert(slot);
        }
        Ok(())
    }

    pub(super) fn open_tops(&mut self, slot: u8) -> Result<Tops> {
        let (folder, files, _) = self.disk(slot);
        layers::open_tops(slot, folder, files)
    }

    /// A disk without its top and its spare.
    pub(super) fn sealed_pile(&mut self, slot: u8) -> Pile {
        let mut pile = self.pile(slot);
        pile.files.truncate(pile.files.len() - 1 - usize::from(self.spares.contains(&slot)));
        pile
    }

    /// The VM as it was last saved. Its own folder gets the layers of its named volumes too.
    pub(super) fn sealed_layers(&mut self) -> Result<Layers> {
        let mut all =
            Layers { disk: self.sealed_pile(DISK).files, ..self.vm.record.layers.clone() };
        for (index, slot) in self.vm.record.spec.mounts.volume_slots().enumerate() {
            all.volumes[index] = self.sealed_pile(slot);
            if let Some(volume) = self.attached.0.get(&index) {
                layers::seal_and_link(&all.volumes[index].files, &volume.folder, &self.vm.folder)?;
            }
        }
        Ok(all)
    }

    pub(super) fn compact(&mut self, slot: u8) -> Result<()> {
        let (Pile { size, files: sealed }, all) = (self.sealed_pile(slot), self.pile(slot).files);
        let Some(merged) = layers::compact(self.disk(slot).0, &sealed, size)? else {
            return Ok(());
        };
        self.record_disk(slot, Pile { size, files: [&merged, &all[sealed.len()..]].concat() })?;
        let below = layers::open_sealed(self.disk(slot).0, &merged)?;
        self.guest.vmm.call(&Command::Restack(slot, below)).map(drop)
    }

    /// Housekeeping after a seal. What cannot be done now, for lack of room, is done after the next.
    pub(super) fn tidy_layers(&mut self) {
        self.disk_slots().for_each(|slot| drop(self.compact(slot)));
        self.attached.0.values().for_each(|volume| drop(volume.tidy()));
        let _ = self.vm.record.layers.remove_others(&self.vm.folder);
    }
}
