//! The x86-64 machine: hardware-reduced ACPI, with no PCI bus, PIT or RTC.

mod acpi;
mod boot;
mod cpuid;
pub mod ioctls;
mod layout;
mod state;

use std::sync::Arc;

use anyhow::{Context, Result};
use firesteel_devices::Interrupt;
use firesteel_proto::lock;
use firesteel_proto::vmm::{POWERED_OFF, RESET};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

pub use self::boot::{Plan, add_vcpu, boot};
use self::layout::*;
pub use self::layout::{
    BOOT_TIMER, KEYBOARD_LINE, SERIAL_LINE, SLOT_SIZE, device_memory_start, growth_start,
    ram_regions, slot_address, slot_line,
};
pub use self::state::{check_features, features_offered, features_used, restore, save};
use crate::bus::{Bus, Line};

/// What Linux must be told about this machine. A panic resets it, which stops the VM.
pub const KERNEL_PARAMETERS: &str = "console=ttyS0 panic=-1";

/// The name that Linux gives a slot under `/sys/bus/platform/devices`.
pub fn slot_name(slot: u8) -> String {
    format!("{}:{slot:02x}", acpi::VIRTIO_MMIO_ID)
}

/// Creates the interrupt controllers, which must come first, and the vCPUs.
pub fn create_vcpus(vm: &VmFd, count: u8) -> Result<Vec<VcpuFd>> {
    vm.set_tss_address(KVM_TSS).context("KVM refused the TSS address")?;
    vm.create_irq_chip().context("KVM cannot create the interrupt controllers")?;
    (0..count).map(|id| vm.create_vcpu(id.into()).context("KVM cannot create a vCPU")).collect()
}

/// Serves an exit that is not MMIO. Returns the reason if the guest has stopped.
pub fn handle_exit(exit: VcpuExit<'_>, bus: &Bus) -> Option<String> {
    match exit {
        VcpuExit::IoIn(port, [byte]) if SERIAL_PORTS.contains(&port) => {
            *byte = bus.console.read((port - SERIAL_PORTS.start) as u8);
        }
        VcpuExit::IoOut(port, &[byte]) if SERIAL_PORTS.contains(&port) => {
            bus.console.write((port - SERIAL_PORTS.start) as u8, byte);
        }
        VcpuExit::IoOut(POWER_PORT, &[acpi::POWER_OFF]) => return Some(POWERED_OFF.into()),
        VcpuExit::IoOut(POWER_PORT, &[acpi::RESET]) | VcpuExit::Shutdown => {
            return Some(RESET.into());
        }
        VcpuExit::IoIn(KEYBOARD_DATA, [byte]) if let Some(keys) = &bus.keyboard => {
            *byte = lock(keys).read()
        }
        VcpuExit::IoIn(KEYBOARD_CONTROL, [byte]) if let Some(keys) = &bus.keyboard => {
            *byte = lock(keys).status()
        }
        VcpuExit::IoOut(KEYBOARD_DATA, &[byte]) if let Some(keys) = &bus.keyboard => {
            lock(keys).write(byte)
        }
        VcpuExit::IoOut(KEYBOARD_CONTROL, &[byte]) if let Some(keys) = &bus.keyboard => {
            return lock(keys).command(byte).then(|| RESET.into());
        }
        VcpuExit::IoIn(_, data) => data.fill(0xff),
        VcpuExit::IoOut(..) => {}
        other => return Some(format!("KVM gave up on it: {other:?}")),
    }
    None
}

/// Tells the guest's watchdogs that time passed because the host stopped this vCPU.
pub fn note_pause(vcpu: &VcpuFd) {
    // It fails only for a guest that does not use kvmclock, and that has nothing to be told.
    let _ = vcpu.kvmclock_ctrl();
}

fn write_generation(memory: &GuestMemoryMmap) -> Result<()> {
    let mut id = [0; 16];
    getrandom(&mut id, GetRandomFlags::empty())?;
    Ok(memory.write_slice(&id, GuestAddress(GENERATION_ID))?)
}

/// Changes the VM generation ID, which tells the guest that it is a copy.
pub fn new_generation(vm: &Arc<VmFd>, memory: &GuestMemoryMmap) -> Result<()> {
    write_generation(memory)?;
    Line { vm: vm.clone(), number: GENERATION_LINE }.pulse();
    Ok(())
}
