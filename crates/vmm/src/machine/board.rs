//! Making devices, and joining them to the machine.

use std::fs::File;
use std::sync::{Arc, Once};

use anyhow::{Context, Result, anyhow, ensure};
use firesteel_devices::virtio::balloon::Balloon;
use firesteel_devices::virtio::block::{Block, Layered};
use firesteel_devices::virtio::drive::Drive;
use firesteel_devices::virtio::net::Net;
use firesteel_devices::virtio::pmem::Pmem;
use firesteel_devices::virtio::rng::Rng;
use firesteel_devices::virtio::shares::Shares;
use firesteel_devices::virtio::shelf::Shelf;
use firesteel_devices::virtio::vsock::Vsock;
use firesteel_devices::virtio::{self, Memory, SavedDevice, Slot, Wakeups};
use firesteel_layers::{Disk, Layer, PAGE, Supplier};
use firesteel_proto::vmm::{Device, Extent, Report};
use kvm_ioctls::VmFd;

use super::{disks, files};
use crate::arch;
use crate::bus::{Bus, SlotWiring};
use crate::keeper::Reporter;
use crate::mapping::{HUGE_PAGE, Mapping};
use crate::ram::Ram;
use crate::threads::DeviceThreads;

/// KVM's memory slots below this are RAM. A device's is this plus its own slot number.
const DEVICE_MEMORY_SLOTS: u32 = 8;
/// Linux adds device memory in sections of this size.
const SECTION: u64 = 128 << 20;

/// What devices are joined to.
pub struct Board {
    pub vm: Arc<VmFd>,
    pub bus: Arc<Bus>,
    pub memory: Arc<Memory>,
    pub reporter: Reporter,
    /// Only the first is reported.
    pub disk_error: Arc<Once>,
    pub threads: Arc<DeviceThreads>,
    /// The guest address for the next device that brings its own memory.
    free_address: u64,
}

impl Board {
    pub fn new(
        vm: &Arc<VmFd>,
        bus: Bus,
        memory: Memory,
        booted: u64,
        reporter: &Reporter,
    ) -> Result<Self> {
        Ok(Self {
            vm: vm.clone(),
            bus: Arc::new(bus),
            memory: Arc::new(memory),
            reporter: reporter.clone(),
            disk_error: Arc::new(Once::new()),
            threads: Arc::new(DeviceThreads::new()?),
            free_address: arch::device_memory_start(booted),
        })
    }

    pub fn attach(
        &mut self,
        ram: &Ram,
        number: u8,
        device: Device,
        saved: Option<&SavedDevice>,
    ) -> Result<()> {
        let wakeups = Arc::new(Wakeups::new()?);
        let device: Box<dyn virtio::Device> = match device {
            Device::Vsock { listener } => {
                let listener = listener.map(|(port, socket)| (port, socket.into_fd().into()));
                Box::new(Vsock::new(wakeups.clone(), listener))
            }
            Device::OpenVsock { guest_address } => {
                let reporter = self.reporter.clone();
                let bell = move |ports| reporter.send(&Report::Call(ports));
                Box::new(Vsock::with_bell(wakeups.clone(), guest_address, bell))
            }
            Device::Balloon(traits) => Box::new(Balloon::new(traits)),
            Device::Mem(block) => {
                let mut mem = ram.memory_device(&self.vm)?;
                mem.block = block.0;
                Box::new(mem)
            }
            Device::Card { tap, mac, mtu, sideline } => {
                Box::new(Net::on_tap(wakeups.clone(), tap, (mac, mtu), sideline)?)
            }
            Device::PmemFile { file, writable } => {
                Box::new(self.share_pmem(number, file.into_file(), writable)?)
            }
            Device::Rng => Box::new(Rng),
            Device::TapCard => Box::new(Net::for_tap(wakeups.clone())),
            Device::StackCard => Box::new(Net::with_stack(wakeups.clone())),
            Device::Shelf(disks) => {
                let mut shelf = Shelf::default();
                for (bay, disk) in disks {
                    shelf.set(bay, Some(disks::code_disk(disk)?));
                }
                Box::new(shelf)
            }
            Device::Pmem { files: handles, extents } => {
                Box::new(self.map_pmem(number, &files(handles), &extents)?)
            }
            Device::Block { size, below, top, durable, supplier } => {
                let supplier = supplier.map(|socket| Supplier::new(socket.into_file()));
                let disk = Layer::recover(top.into_file(), size.0)
                    .and_then(|top| Disk::open(files(below), top, supplier))
                    .context("cannot read a disk")?;
                Box::new(Block::new(Layered { disk, durable }, self.disk_errors()))
            }
            Device::Drive { file, writable, may_differ, traits } => {
                let drive = Drive::new(file.into_file(), writable, may_differ);
                let mut block =
                    Block::new(drive.context("cannot read a drive")?, self.disk_errors());
                block.traits = traits;
                Box::new(block)
            }
            Device::Shares(server) => Box::new(Shares::new(server.into_fd().into())),
        };
        let wiring = Box::new(SlotWiring::new(&self.vm, &self.threads, number));
        self.bus.fill(number, Slot::new(device, saved, wakeups, self.memory.clone(), wiring)?)
    }

    fn map_pmem(&mut self, slot: u8, files: &[File], extents: &[Extent]) -> Result<Pmem> {
        let size =
            extents.iter().map(|extent| extent.length).sum::<u64>().next_multiple_of(HUGE_PAGE);
        let mapping = Mapping::new(size, false)?;
        let mut at = 0;
        for &Extent { file, offset, length } in extents {
            let file = files.get(file).context("an extent of the image has no file")?;
            ensure!(length.is_multiple_of(PAGE), "an extent of the image is not whole pages");
            mapping.overlay(&(at..at + length), file, offset)?;
            at += length;
        }
        self.plug_pmem(slot, &mapping, None)
    }

    fn share_pmem(&mut self, slot: u8, file: File, writable: bool) -> Result<Pmem> {
        let length = firesteel_layers::length(&file)?.next_multiple_of(PAGE);
        let mapping = Mapping::new(length.next_multiple_of(HUGE_PAGE), writable)?;
        mapping.share(length, &file)?;
        self.plug_pmem(slot, &mapping, writable.then_some(file))
    }

    fn plug_pmem(&mut self, slot: u8, mapping: &Mapping, file: Option<File>) -> Result<Pmem> {
        let (address, size) = (self.free_address, mapping.size());
        self.free_address = (address + size).next_multiple_of(SECTION);
        let region =
            mapping.plug(&self.vm, DEVICE_MEMORY_SLOTS + u32::from(slot), &(0..size), address)?;
        let mut readable =
            self.memory.readable.write().map_err(|_| anyhow!("a device has failed"))?;
        *readable = readable.insert_region(Arc::new(region))?;
        Ok(Pmem { address, size, file })
    }
}
