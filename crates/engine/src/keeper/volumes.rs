//! Copies and grows the volumes of a running VM.

use anyhow::Result;
use firesteel_proto::ByteSize;
use firesteel_proto::agent::Request;
use firesteel_proto::vmm::Command;
use firesteel_vmm::slot_name;

use super::Keeper;
use crate::folder::Folder;
use crate::layers::{self, Pile};
use crate::mounts::volume::check_growth;

impl Keeper {
    /// The slot of the volume at `target`, which now has a spare.
    fn prepare(&mut self, target: &str) -> Result<u8> {
        self.check_not_paused()?;
        let mounts = &self.vm.record.spec.mounts;
        let slot = mounts.volume_slots().start + mounts.volume_at(target)? as u8;
        self.add_spare(slot).map(|()| slot)
    }

    pub(super) fn seal(&mut self, slot: u8, size: ByteSize) -> Result<()> {
        let tops = self.open_tops(slot)?;
        if self.guest.seal(&Command::Seal { tops, size })?.contains(&slot) {
            self.spares.remove(&slot);
        }
        Ok(())
    }

    /// The result has all that was written to the volume, as if it had been unmounted.
    pub(super) fn capture_volume(&mut self, target: &str, to: &Folder) -> Result<Pile> {
        let slot = self.prepare(target)?;
        let (size, held) = (self.pile(slot).size, self.guest.ask(&Request::Hold(slot_name(slot)))?);
        self.seal(slot, size)?;
        drop(held);
        let pile = self.sealed_pile(slot);
        layers::seal_and_link(&pile.files, self.disk(slot).0, to).map(|()| pile)
    }

    pub(super) fn grow_volume(&mut self, target: &str, size: ByteSize) -> Result<()> {
        let slot = self.prepare(target)?;
        let old = self.pile(slot);
        check_growth(old.size, size)?;
        // First, since no layer may be larger than its record says.
        self.record_disk(slot, Pile { size, ..old.clone() })?;
        if let Err(error) = self.seal(slot, size) {
            return self.record_disk(slot, old).and(Err(error));
        }
        self.guest.ask(&Request::Grow { slot: slot_name(slot), size }).map(drop)
    }
}
