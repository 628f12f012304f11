//! One machine: putting it together, from a kernel or from saved state, and saving it.

mod disks;
mod network;
mod resize;

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Once};

use anyhow::{Context, Result, anyhow, ensure};
use firesteel_devices::virtio::block::{Block, Layered};
use firesteel_devices::virtio::drive::Drive;
use firesteel_devices::virtio::mem::Mem;
use firesteel_devices::virtio::net::Net;
use firesteel_devices::virtio::pmem::Pmem;
use firesteel_devices::virtio::rng::Rng;
use firesteel_devices::virtio::shares::Shares;
use firesteel_devices::virtio::shelf::Shelf;
use firesteel_devices::virtio::vsock::Vsock;
use firesteel_devices::virtio::{self, Memory, SavedDevice, Slot, Wakeups};
use firesteel_layers::{Disk, Layer, PAGE, Stack};
use firesteel_proto::channel::Handle;
use firesteel_proto::lock;
use firesteel_proto::vmm::{
    self as wire, BALLOON_SLOT, Device, Extent, MAX_VCPUS, MEM_SLOT, Origin, Report, SHELF_SLOT,
    Save, Shape,
};
use kvm_ioctls::{Kvm, VmFd};

use crate::arch;
use crate::bus::{Bus, SlotWiring};
use crate::keeper::Reporter;
use crate::mapping::{HUGE_PAGE, Mapping};
use crate::ram::Ram;
use crate::saved::SavedMachine;
use crate::threads::DeviceThreads;
use crate::vcpu::Vcpus;

/// KVM's memory slots below this are RAM. A device's is this plus its own slot number.
const DEVICE_MEMORY_SLOTS: u32 = 8;
/// Linux adds device memory in sections of this size.
const SECTION: u64 = 128 << 20;

pub struct Machine {
    kvm: Kvm,
    shape: Shape,
    ram: Ram,
    board: Board,
    vcpus: Vcpus,
}

/// What devices are joined to.
struct Board {
    vm: Arc<VmFd>,
    bus: Arc<Bus>,
    memory: Arc<Memory>,
    reporter: Reporter,
    /// Only the first is reported.
    disk_error: Arc<Once>,
    threads: Arc<DeviceThreads>,
    /// The guest address for the next device that brings its own memory.
    free_address: u64,
}

fn files(handles: Vec<Handle>) -> Vec<File> {
    handles.into_iter().map(Handle::into_file).collect()
}

impl Machine {
    /// Builds the machine, paused.
    pub fn start(wanted: wire::Machine, reporter: &Reporter) -> Result<Self> {
        let wire::Machine { kvm, shape, origin, devices } = wanted;
        ensure!(
            (1..=shape.max_vcpus).contains(&shape.vcpus) && shape.max_vcpus <= MAX_VCPUS,
            "a machine has 1 to {MAX_VCPUS} vCPUs"
        );
        ensure!(shape.memory.0.is_multiple_of(HUGE_PAGE), "memory comes in steps of 2 MiB");
        #[allow(unsafe_code, reason = "kvm-ioctls has no safe way to take an open /dev/kvm")]
        // SAFETY: the descriptor is owned here, and given up to `Kvm`.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_fd().into_raw_fd()) };
        let (boot, saved, layers) = match origin {
            Origin::Boot { kernel, initramfs, command_line } => {
                (Some((kernel.into_file(), initramfs.into_file(), command_line)), None, Vec::new())
            }
            Origin::Restore { state, memory, new_generation } => (
                None,
                Some((SavedMachine::read(state.into_file())?, new_generation)),
                files(memory),
            ),
        };
        let ram = Ram::new(shape.memory.0, layers)?;
        let vm = Arc::new(kvm.create_vm().context("KVM cannot create a VM")?);
        let boot_ram = ram.plug(&vm)?;
        let mut board = Board {
            memory: Arc::new(Memory::new(boot_ram.insert_region(Arc::new(ram.growth_region()?))?)),
            bus: Arc::new(Bus::new(&vm)),
            vm: vm.clone(),
            reporter: reporter.clone(),
            disk_error: Arc::new(Once::new()),
            threads: Arc::new(DeviceThreads::new()?),
            free_address: arch::device_memory_start(shape.memory.0),
        };
        let saved_devices = saved.as_ref().map_or(&[][..], |(saved, _)| &saved.devices);
        for (slot, device) in devices {
            let state = saved_devices.iter().find(|(number, _)| *number == slot);
            board.attach(slot, device, state.map(|(_, state)| state))?;
        }
        for (slot, state) in saved_devices {
            if [BALLOON_SLOT, MEM_SLOT].contains(slot) {
                board.memory_device(*slot, &ram, Some(state))?;
            } else if *slot == SHELF_SLOT && board.bus.slot(*slot).is_none() {
                board.attach(*slot, Device::Shelf(Vec::new()), Some(state))?;
            }
        }
        ensure!(
            saved_devices.iter().all(|(slot, _)| board.bus.slot(*slot).is_some()),
            "the saved machine has a device that this one lacks"
        );
        let count = saved.as_ref().map_or(shape.vcpus.into(), |(saved, _)| saved.vcpus.len());
        let fds = arch::create_vcpus(&vm, count.min(shape.max_vcpus.into()) as u8)?;
        if let Some((kernel, initramfs, command_line)) = boot {
            arch::boot(
                &kvm,
                &vm,
                (&fds, shape.max_vcpus),
                &boot_ram,
                kernel,
                initramfs,
                &command_line,
            )?;
        }
        if let Some((saved, new_generation)) = saved {
            ensure!(saved.shape == shape, "the saved machine has another size");
            arch::restore(&kvm, &vm, &fds, &saved.board, &saved.vcpus)?;
            lock(&board.bus.serial).restore(&saved.serial)?;
            if new_generation {
                arch::new_generation(&vm, &board.memory.ram)?;
            }
        }
        let vcpus = Vcpus::new(fds, &board.bus, reporter)?;
        Ok(Self { kvm, shape, ram, board, vcpus })
    }

    pub fn device_threads(&self) -> &DeviceThreads {
        &self.board.threads
    }

    pub fn pause(&self) {
        self.vcpus.pause().iter().for_each(|fd| arch::note_pause(fd));
    }

    pub fn resume(&self) {
        self.vcpus.resume();
    }

    /// A failure closes `socket`, which is how its other end learns of it.
    pub fn connect(&self, port: u32, socket: UnixStream, greet: bool) {
        for (_, slot) in self.board.bus.slots() {
            if let Some(vsock) = slot.freeze().device::<Vsock>() {
                let _ = vsock.connect(port, socket, greet);
            } else {
                continue;
            }
            return slot.wake();
        }
    }

    pub fn throttle(&self, number: u8, rate: wire::Rate) -> Result<Report> {
        self.board.bus.slot(number).context("the slot is empty")?.throttle(rate);
        Ok(Report::Done)
    }

    pub fn save(&mut self, request: Save) -> Result<Report> {
        let was_running = self.vcpus.are_running();
        if was_running {
            self.vcpus.let_finish();
        }
        let result = self.pause_and_save(request);
        if was_running {
            self.resume();
        }
        result
    }

    /// All that can fail for lack of room comes before anything that the machine would notice.
    fn pause_and_save(&mut self, request: Save) -> Result<Report> {
        let Save { pagemap, state, memory, saved_memory, keep, most_runs, tops } = request;
        let fds = self.vcpus.pause();
        let mut frozen: Vec<_> =
            self.board.bus.slots().map(|(n, slot)| (n, slot.freeze())).collect();
        let devices = frozen.iter_mut().map(|(number, slot)| (*number, slot.save())).collect();
        let (board, vcpus) = arch::save(&self.kvm, &self.board.vm, fds.iter().map(|fd| &**fd))?;
        let serial = lock(&self.board.bus.serial).save();
        let saved = SavedMachine { shape: self.shape, board, vcpus, serial, devices };
        saved.write(state.into_file()).context("cannot write the machine's state")?;
        let mem = frozen.iter_mut().find_map(|(_, slot)| slot.device::<Mem>());
        let usable = self.ram.usable(mem.map(|mem| mem.plugged()));
        let layer = self.ram.write_changes(
            &pagemap.into_file(),
            &usable,
            memory.into_file(),
            keep,
            most_runs,
        );
        let layer = layer.context("cannot write the machine's memory")?;
        let layer = layer.finish(saved_memory.into_file());
        let sealed = disks::seal(&mut frozen, tops, None)?;
        // A mapping that fails may leave a hole in the guest's RAM, so there is no way on.
        self.ram.adopt(&layer, keep).expect("saved memory can be mapped");
        fds.iter().for_each(|fd| arch::note_pause(fd));
        Ok(sealed)
    }
}

impl Board {
    fn attach(&mut self, number: u8, device: Device, saved: Option<&SavedDevice>) -> Result<()> {
        let wakeups = Arc::new(Wakeups::new()?);
        let device: Box<dyn virtio::Device> = match device {
            Device::Vsock { listener } => {
                let listener = listener.map(|(port, socket)| (port, socket.into_fd().into()));
                Box::new(Vsock::new(wakeups.clone(), listener))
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
            Device::Block { size, below, top, durable } => {
                let open = || {
                    let below = Stack::open(files(below), size.0)?;
                    Layer::recover(top.into_file(), size.0).map(|top| Disk::new(below, top))
                };
                let disk = open().context("cannot read a disk")?;
                Box::new(Block::new(Layered { disk, durable }, self.disk_errors()))
            }
            Device::Drive { file, writable, may_differ } => {
                let drive = Drive::new(file.into_file(), writable, may_differ);
                Box::new(Block::new(drive.context("cannot read a drive")?, self.disk_errors()))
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
        let address = self.free_address;
        self.free_address = (address + size).next_multiple_of(SECTION);
        let region =
            mapping.plug(&self.vm, DEVICE_MEMORY_SLOTS + u32::from(slot), &(0..size), address)?;
        let mut readable =
            self.memory.readable.write().map_err(|_| anyhow!("a device has failed"))?;
        *readable = readable.insert_region(Arc::new(region))?;
        Ok(Pmem { address, size })
    }
}
