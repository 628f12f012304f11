//! Changing the size of a running machine. Its devices for that are added when first needed.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use firesteel_devices::virtio::balloon::Balloon;
use firesteel_devices::virtio::mem::{BLOCK, Mem};
use firesteel_devices::virtio::{Device, SavedDevice, Slot};
use firesteel_proto::vmm::{self as wire, BALLOON_SLOT, MEM_SLOT, Report, Size};
use firesteel_proto::{ByteSize, frame};

use super::{Board, Machine};
use crate::arch;
use crate::ram::Ram;

impl Board {
    /// The balloon or the memory device. If it is not there yet, it is added.
    pub(super) fn memory_device(
        &mut self,
        number: u8,
        ram: &Ram,
        saved: Option<&SavedDevice>,
    ) -> Result<Arc<Slot>> {
        if self.bus.slot(number).is_none() {
            let device = match number {
                MEM_SLOT => wire::Device::Mem(ByteSize(BLOCK)),
                _ => wire::Device::Balloon(Default::default()),
            };
            self.attach(ram, number, device, saved)?;
        }
        self.bus.slot(number).cloned().context("the slot is empty")
    }
}

impl Machine {
    pub fn add_balloon(&mut self) -> Result<Arc<Slot>> {
        self.board.memory_device(BALLOON_SLOT, &self.ram, None)
    }

    /// A failure closes `socket`, which is how its other end learns of it.
    pub fn tell_guest_memory(&mut self, socket: UnixStream) {
        let Ok(slot) = self.add_balloon() else { return };
        if let Some(balloon) = slot.freeze().device::<Balloon>() {
            balloon.ask(move |figures| drop(frame::send(&socket, &figures)));
        }
        slot.wake();
    }

    pub fn resize(&mut self, Size { vcpus, added, balloon }: Size) -> Result<Report> {
        self.add_vcpus(vcpus)?;
        self.configure(MEM_SLOT, added.0, |mem: &mut Mem| mem.request(added.0))?;
        self.configure(BALLOON_SLOT, balloon.0, |device: &mut Balloon| {
            device.set_target(balloon);
            Ok(())
        })?;
        Ok(Report::Done)
    }

    fn configure<D: Device>(
        &mut self,
        number: u8,
        bytes: u64,
        change: impl FnOnce(&mut D) -> Result<()>,
    ) -> Result<()> {
        if bytes > 0 || self.board.bus.slot(number).is_some() {
            let slot = self.board.memory_device(number, &self.ram, None)?;
            let mut frozen = slot.freeze();
            change(frozen.device().context("another device is in the slot")?)?;
            frozen.announce_config();
        }
        Ok(())
    }

    /// KVM cannot take a vCPU away. One that the guest has put offline stays halted.
    fn add_vcpus(&mut self, wanted: u8) -> Result<()> {
        let most = self.shape.max_vcpus;
        ensure!(wanted <= most, "the machine has room for {most} vCPUs");
        let (have, was_running) = (self.vcpus.count(), self.vcpus.are_running());
        if wanted <= have {
            return Ok(());
        }
        let added = (have..wanted).try_for_each(|id| {
            let fd = arch::add_vcpu(&self.board.vm, &self.vcpus.pause()[0], id, most)?;
            self.vcpus.add(fd, &self.board.bus, &self.board.reporter)
        });
        if was_running {
            self.resume();
        }
        added
    }
}
