//! Changes a running VM's code disks. The layers of `Result` are as in [`super::orders`].

use anyhow::Result;
use firesteel_proto::agent::Request;
use firesteel_proto::vmm::Command;

use super::Keeper;
use crate::mounts::{MountSpec, shelf};

impl Keeper {
    /// Returns when the guest has these mounts. The caller saves the record.
    pub(super) fn mount(&mut self, mounts: &MountSpec) -> Result<Result<()>> {
        let (folder, bays) = (&self.vm.folder, &mut self.vm.record.layers.code);
        let mut all = bays.clone();
        let wanted = shelf::stock(&self.state, folder, mounts, &mut all)
            .and_then(|()| self.guest.shelve(folder, &all[bays.len()..]))
            .and_then(|()| mounts.in_guest(&all, self.vm.record.spec.command.user.as_deref()));
        match wanted {
            Ok(wanted) => {
                *bays = all;
                self.guest.request(&Request::Mount(wanted))
            }
            Err(error) => Ok(Err(error)),
        }
    }

    /// Lets go of the disks that are no longer mounted, where the guest has no file of them open.
    pub(super) fn empty_bays(&mut self) -> Result<()> {
        let record = &mut self.vm.record;
        let before = record.layers.code.clone();
        for bay in before.iter().filter(|bay| !bay.is_mounted(&record.spec.mounts)) {
            if self.guest.request(&Request::Release(bay.number))?.is_ok() {
                self.guest.vmm.call(&Command::Shelve(bay.number, None))?;
                record.layers.code.retain(|other| other != bay);
            }
        }
        if record.layers.code != before {
            // With a full disk, the files stay until the next save.
            let _ = self.vm.save_and_tidy();
        }
        Ok(())
    }
}
