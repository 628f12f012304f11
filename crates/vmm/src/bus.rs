//! What the guest reaches by leaving its memory: the serial port, the keyboard and the virtio slots.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use firesteel_devices::Interrupt;
use firesteel_devices::keyboard::Keyboard;
use firesteel_devices::serial::Serial;
use firesteel_devices::virtio::{NOTIFY_REGISTER, Slot, Wiring, Work, read_empty_slot};
use firesteel_proto::lock;
use firesteel_proto::vmm::{Report, SLOTS};
use kvm_bindings::kvm_ioeventfd;
use kvm_ioctls::VmFd;

use crate::arch::{self, ioctls};
use crate::console::Console;
use crate::keeper::Reporter;
use crate::threads::DeviceThreads;

const HAS_BOOTED: u8 = 123;

pub struct Bus {
    pub console: Console,
    pub keyboard: Option<Mutex<Keyboard>>,
    /// It is told when the guest says that it has booted.
    pub boot_timer: Mutex<Option<Reporter>>,
    slots: [OnceLock<Arc<Slot>>; SLOTS as usize],
}

impl Bus {
    pub fn new(vm: &Arc<VmFd>, has_keyboard: bool) -> Self {
        let line = |number| Line { vm: vm.clone(), number };
        Self {
            console: Console::new(Serial::new(Arc::new(line(arch::SERIAL_LINE)))),
            keyboard: has_keyboard
                .then(|| Keyboard::new(Box::new(line(arch::KEYBOARD_LINE))).into()),
            boot_timer: Mutex::default(),
            slots: std::array::from_fn(|_| OnceLock::new()),
        }
    }

    pub fn fill(&self, number: u8, slot: Arc<Slot>) -> Result<()> {
        let filled = self.slots.get(usize::from(number)).and_then(|place| place.set(slot).ok());
        filled.ok_or_else(|| anyhow!("slot {number} is not free"))
    }

    pub fn slot(&self, number: u8) -> Option<&Arc<Slot>> {
        self.slots.get(usize::from(number))?.get()
    }

    pub fn slots(&self) -> impl Iterator<Item = (u8, &Arc<Slot>)> {
        (0..).zip(&self.slots).filter_map(|(number, slot)| Some((number, slot.get()?)))
    }

    fn find(&self, address: u64) -> Option<(Option<&Arc<Slot>>, u32)> {
        let offset = address.checked_sub(arch::slot_address(0))?;
        let slot = self.slots.get((offset / arch::SLOT_SIZE) as usize)?;
        Some((slot.get(), (offset % arch::SLOT_SIZE) as u32))
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((Some(slot), offset)) => slot.read(offset, data),
            Some((None, offset)) if data.len() == 4 => {
                data.copy_from_slice(&read_empty_slot(offset).to_le_bytes());
            }
            _ => data.fill(0xff),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((Some(slot), offset)) = self.find(address) {
            slot.write(offset, data);
        } else if (address, data) == (arch::BOOT_TIMER, &[HAS_BOOTED]) {
            lock(&self.boot_timer).take().inspect(|reporter| reporter.send(&Report::Booted));
        }
    }
}

/// An input of the in-kernel interrupt controller.
///
/// It is driven by ioctl. An irqfd on such a line defers to a kernel workqueue, so it is slower,
/// costs a grace period at exit, and can still hold an interrupt while the machine is saved.
pub struct Line {
    pub vm: Arc<VmFd>,
    pub number: u32,
}

impl Interrupt for Line {
    fn pulse(&self) {
        // While one device holds a shared line high, another's raising it would make no edge.
        static RAISED: [Mutex<()>; 24] = [const { Mutex::new(()) }; 24];
        let _alone = lock(&RAISED[self.number as usize]);
        for level in [true, false] {
            self.vm.set_irq_line(self.number, level).expect("the machine has every line in use");
        }
    }
}

pub struct SlotWiring {
    line: Line,
    address: u64,
    threads: Arc<DeviceThreads>,
}

impl SlotWiring {
    pub fn new(vm: &Arc<VmFd>, threads: &Arc<DeviceThreads>, slot: u8) -> Self {
        let line = Line { vm: vm.clone(), number: arch::slot_line(slot) };
        Self { line, address: arch::slot_address(slot), threads: threads.clone() }
    }
}

impl Interrupt for SlotWiring {
    fn pulse(&self) {
        self.line.pulse();
    }
}

impl Wiring for SlotWiring {
    #[allow(unsafe_code, reason = "kvm-ioctls takes only an eventfd that it owns")]
    fn route_notifications(&self, eventfd: BorrowedFd<'_>) {
        // A length of 0 matches any write, and lets KVM skip decoding the instruction.
        let addr = self.address + u64::from(NOTIFY_REGISTER);
        let request = kvm_ioeventfd { addr, fd: eventfd.as_raw_fd(), ..Default::default() };
        // SAFETY: the request has the type that this ioctl reads. If it fails, exits carry on.
        unsafe {
            vmm_sys_util::ioctl::ioctl_with_ref(&*self.line.vm, ioctls::IOEVENTFD.into(), &request)
        };
    }

    fn start_thread(&self, work: Work) {
        self.threads.ask(work);
    }
}
