//! One machine: putting it together, from a kernel or from saved state, and saving it.

mod board;
mod disks;
mod fittings;
mod network;
mod resize;

use std::fs::File;
use std::ops::Deref;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use firesteel_devices::virtio::mem::Mem;
use firesteel_devices::virtio::vsock::Vsock;
use firesteel_devices::virtio::{self, Frozen, Memory, Slot};
use firesteel_layers::{PAGE, RangeSet};
use firesteel_proto::channel::Handle;
use firesteel_proto::lock;
use firesteel_proto::vmm::{
    self as wire, BALLOON_SLOT, Device, Dump, Limit, MAX_VCPUS, MEM_SLOT, MOST_ADDED, NewLayer,
    Origin, Report, SHELF_SLOT, SLOTS, Save, Shape,
};
use kvm_ioctls::{Kvm, VcpuFd};

use self::board::Board;
use crate::arch;
use crate::bus::Bus;
use crate::keeper::Reporter;
use crate::ram::Ram;
use crate::saved::SavedMachine;
use crate::threads::DeviceThreads;
use crate::vcpu::Vcpus;

/// By slot.
type AllFrozen<'a> = Vec<(u8, Frozen<'a>)>;

pub struct Machine {
    kvm: Kvm,
    shape: Shape,
    ram: Ram,
    board: Board,
    vcpus: Vcpus,
}

fn files(handles: Vec<Handle>) -> Vec<File> {
    handles.into_iter().map(Handle::into_file).collect()
}

fn freeze_all(bus: &Bus) -> AllFrozen<'_> {
    bus.slots().map(|(number, slot)| (number, slot.freeze())).collect()
}

/// The RAM that is in use.
fn usable(ram: &Ram, frozen: &mut AllFrozen<'_>) -> RangeSet<u64> {
    let mem = frozen.iter_mut().find_map(|(_, slot)| slot.device::<Mem>());
    ram.usable(mem.map(|mem| mem.plugged()))
}

impl Machine {
    /// Builds the machine, paused.
    pub fn start(wanted: wire::Machine, reporter: &Reporter) -> Result<Self> {
        let wire::Machine { kvm, shape, origin, devices, fittings } = wanted;
        ensure!(
            (1..=shape.max_vcpus).contains(&shape.vcpus) && shape.max_vcpus <= MAX_VCPUS,
            "a machine has 1 to {MAX_VCPUS} vCPUs"
        );
        ensure!(shape.memory.0.is_multiple_of(PAGE), "memory comes in whole pages");
        #[allow(unsafe_code, reason = "kvm-ioctls has no safe way to take an open /dev/kvm")]
        // SAFETY: the descriptor is owned here, and given up to `Kvm`.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_fd().into_raw_fd()) };
        let (room, huge_pages) =
            fittings.as_ref().map_or((MOST_ADDED, true), |it| (it.room, it.huge_pages));
        let new_ram = |layers, paging| Ram::new(shape.memory.0, room.0, huge_pages, layers, paging);
        let (ram, plan, saved) = match origin {
            Origin::Boot { kernel, initramfs, command_line } => {
                let filled = |slot: &u8| {
                    fittings.is_none() || devices.iter().any(|(number, _)| number == slot)
                };
                let plan = arch::Plan {
                    kernel: kernel.into_file(),
                    initramfs: initramfs.map(Handle::into_file),
                    command_line,
                    max_vcpus: shape.max_vcpus,
                    pairs_vcpus: fittings.as_ref().is_some_and(|it| it.pairs_vcpus),
                    has_keyboard: fittings.is_some(),
                    slots: (0..SLOTS).filter(filled).collect(),
                };
                (new_ram(Vec::new(), None)?, Some(plan), None)
            }
            Origin::Restore { state, memory, new_generation, paging } => {
                let paging =
                    paging.map(|(device, socket)| (device.into_file(), socket.into_file()));
                let saved = SavedMachine::read(state.into_file())?;
                (
                    new_ram(files(memory), paging)?,
                    None,
                    Some((saved, new_generation, Duration::ZERO)),
                )
            }
            Origin::Load { state, memory, skipped } => {
                let (saved, mut ram) =
                    (SavedMachine::read(state.into_file())?, new_ram(Vec::new(), None)?);
                if let Some(addresses) = ram.load(memory.map(Handle::into_file))? {
                    reporter.send_and_wait(&Report::Mapped(addresses))?;
                }
                (ram, None, Some((saved, true, skipped)))
            }
        };
        let vm = Arc::new(kvm.create_vm().context("KVM cannot create a VM")?);
        let boot_ram = ram.plug(&vm)?;
        let memory = match ram.has_room() {
            true => boot_ram.insert_region(Arc::new(ram.growth_region()?))?,
            false => boot_ram.clone(),
        };
        let bus = Bus::new(&vm, fittings.is_some());
        let mut board = Board::new(&vm, bus, Memory::new(memory), shape.memory.0, reporter)?;
        let saved_devices = saved.as_ref().map_or(&[][..], |(saved, ..)| &saved.devices);
        for (slot, device) in devices {
            let state = saved_devices.iter().find(|(number, _)| *number == slot);
            board.attach(&ram, slot, device, state.map(|(_, state)| state))?;
        }
        for (slot, state) in saved_devices {
            if [BALLOON_SLOT, MEM_SLOT].contains(slot) {
                board.memory_device(*slot, &ram, Some(state))?;
            } else if *slot == SHELF_SLOT && board.bus.slot(*slot).is_none() {
                board.attach(&ram, *slot, Device::Shelf(Vec::new()), Some(state))?;
            }
        }
        ensure!(
            saved_devices.iter().all(|(slot, _)| board.bus.slot(*slot).is_some()),
            "the saved machine has a device that this one lacks"
        );
        let count = saved.as_ref().map_or(shape.vcpus.into(), |(saved, ..)| saved.vcpus.len());
        let fds = arch::create_vcpus(&vm, count.min(shape.max_vcpus.into()) as u8)?;
        if let Some(plan) = plan {
            plan.kernel_parts().into_iter().for_each(|part| ram.expect_use(part));
            arch::boot(&kvm, &vm, &fds, &boot_ram, plan)?;
        }
        if let Some((saved, new_generation, skipped)) = &saved {
            ensure!(saved.shape == shape, "the saved machine has another size");
            arch::restore(&kvm, &vm, &fds, &saved.board, &saved.vcpus, *skipped)?;
            lock(&board.bus.console.serial).restore(&saved.serial)?;
            if let Some((keyboard, saved)) =
                board.bus.keyboard.as_ref().zip(saved.keyboard.as_ref())
            {
                lock(keyboard).restore(saved)?;
            }
            if *new_generation {
                arch::new_generation(&vm, &board.memory.ram)?;
            }
        }
        fittings.into_iter().for_each(|fittings| board.fit(fittings, saved.is_some()));
        let vcpus = Vcpus::new(fds, &board.bus, reporter)?;
        Ok(Self { kvm, shape, ram, board, vcpus })
    }

    fn slot(&self, number: u8) -> Result<&Arc<Slot>> {
        self.board.bus.slot(number).context("the slot is empty")
    }

    /// Has `work` done to the first device of its kind, which then takes a turn.
    pub fn with<D: virtio::Device>(&self, work: impl FnOnce(&mut D)) {
        for (_, slot) in self.board.bus.slots() {
            if let Some(device) = slot.freeze().device() {
                work(device);
            } else {
                continue;
            }
            return slot.wake();
        }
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
        self.with(|vsock: &mut Vsock| drop(vsock.connect(port, socket, greet)));
    }

    pub fn throttle(&self, number: u8, queue: Option<u8>, limit: Limit) -> Result<Report> {
        self.slot(number)?.throttle(queue, limit);
        Ok(Report::Done)
    }

    pub fn figures(&self, number: u8) -> Result<Report> {
        Ok(self.freeze(number)?.figures())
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

    /// Holds the devices still, and writes all but RAM and disks. Also gives the RAM that is in use.
    fn freeze_and_write<'a>(
        &self,
        bus: &'a Bus,
        vcpus: &[impl Deref<Target = VcpuFd>],
        state: Handle,
    ) -> Result<(AllFrozen<'a>, RangeSet<u64>)> {
        let mut frozen = freeze_all(bus);
        let devices = frozen.iter_mut().map(|(number, slot)| (*number, slot.save())).collect();
        let (board, vcpus) = arch::save(&self.kvm, &self.board.vm, vcpus.iter().map(|fd| &**fd))?;
        let serial = lock(&bus.console.serial).save();
        let keyboard = bus.keyboard.as_ref().map(|keyboard| lock(keyboard).save());
        let saved = SavedMachine { shape: self.shape, board, vcpus, serial, devices, keyboard };
        saved.write(state.into_file()).context("cannot write the machine's state")?;
        let usable = usable(&self.ram, &mut frozen);
        Ok((frozen, usable))
    }

    pub fn begin_shedding(&mut self, layer: NewLayer) -> Result<Report> {
        let usable = usable(&self.ram, &mut freeze_all(&self.board.bus));
        self.ram.begin_shedding(&usable, layer).map(|()| Report::Done)
    }

    pub fn shed(&mut self) -> Result<Report> {
        let was_running = self.vcpus.are_running();
        drop(self.vcpus.pause());
        let mut frozen = freeze_all(&self.board.bus);
        let is_final = self.ram.shed(&usable(&self.ram, &mut frozen));
        drop(frozen);
        if was_running {
            self.resume();
        }
        let is_final = is_final.context("cannot write the machine's memory")?;
        Ok(if is_final { Report::Sealed(Vec::new()) } else { Report::Done })
    }

    pub fn dump(
        &mut self,
        Dump { pagemap, state, memory, pages, remember }: Dump,
    ) -> Result<Report> {
        let fds = self.vcpus.pause();
        let (_frozen, usable) = self.freeze_and_write(&self.board.bus, &fds, state)?;
        let dumped =
            self.ram.dump(&pagemap.into_file(), &usable, &memory.into_file(), pages, remember);
        dumped.context("cannot write the machine's memory").map(|()| Report::Done)
    }

    /// All that can fail for lack of room comes before anything that the machine would notice.
    fn pause_and_save(&mut self, request: Save) -> Result<Report> {
        let Save { state, layer, tops } = request;
        let NewLayer { pagemap, memory, saved_memory, keep, most_runs } = layer;
        let fds = self.vcpus.pause();
        let (mut frozen, usable) = self.freeze_and_write(&self.board.bus, &fds, state)?;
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
