//! Sealing what a VM has changed while it runs on, for a migration to copy ahead.

use anyhow::Result;
use firesteel_proto::vmm::{Command, Report};

use super::Keeper;
use super::save::MOST_RUNS;
use crate::folder::Folder;
use crate::layers::{self, FileName};

impl Keeper {
    /// Does one slice of the work. After the last, it links all sealed layers into `to`, and gives them.
    pub(super) fn shed(&mut self, to: &Folder) -> Result<Option<Vec<FileName>>> {
        let folder = &self.vm.folder;
        // Any tidying in between has deleted the file, which no record names yet.
        let stack =
            match self.shedding.take().filter(|it| it.iter().all(|it| folder.stat(it).is_ok())) {
                Some(stack) => stack,
                None => {
                    let last = self.vm.record.layers.memory.as_ref();
                    let (stack, layer) = self.guest.new_layer(folder, last, MOST_RUNS, true)?;
                    self.guest.vmm.call(&Command::BeginShedding(layer)).map(|_| stack)?
                }
            };
        if !matches!(self.guest.vmm.call(&Command::Shed)?, Report::Sealed(_)) {
            self.shedding = Some(stack);
            return Ok(None);
        }
        // The VMM's layers and these must agree from here on, whatever fails.
        let machine = match &self.vm.record.layers.memory {
            Some(memory) => memory.machine.clone(),
            None => layers::new_machine_name(),
        };
        self.vm.record.layers.memory = Some(self.guest.memory(machine, stack));
        for slot in self.disk_slots() {
            let size = self.pile(slot).size;
            self.add_spare(slot).and_then(|()| self.seal(slot, size))?;
        }
        self.tidy_layers();
        let sealed = self.sealed_layers()?;
        let names = Vec::from_iter(sealed.stacks().flatten().cloned());
        layers::seal_and_link(&names, &self.vm.folder, to).map(|()| Some(names))
    }
}
