//! The guest's addresses, ports and interrupt lines. Every snapshot has these frozen into it.

use std::ops::Range;

use firesteel_proto::vmm::CORE_SLOTS;

pub const GDT: u64 = 0x1000;
pub const BOOT_PARAMETERS: u64 = 0x2000;
/// Three pages: one for each level down to 2 MiB pages.
pub const PAGE_TABLES: u64 = 0x3000;
pub const COMMAND_LINE: Range<u64> = 0x6000..0x6800;
/// From here to [`HIGH_RAM`] the guest is told that there is no RAM.
pub const LOW_RAM_END: u64 = 0xa_0000;
pub const GENERATION_ID: u64 = 0xd_f000;
/// The RSDP comes first, where firmware would put it (ACPI 6.5, 5.2.5.1).
pub const ACPI_TABLES: u64 = 0xe_0000;
pub const HIGH_RAM: u64 = 0x10_0000;

/// No RAM lies here, to leave room below 4 GiB for devices.
const HOLE: Range<u64> = 3 << 30..4 << 30;
/// Firecracker's guests write a byte here when they have booted.
pub const BOOT_TIMER: u64 = HOLE.start;
const SLOTS_START: u64 = 0xd000_0000;
pub const SLOT_SIZE: u64 = 0x1000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
pub const KVM_TSS: usize = 0xfffb_d000;

pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const KEYBOARD_DATA: u16 = 0x60;
pub const KEYBOARD_CONTROL: u16 = 0x64;
/// ACPI's sleep control, sleep status and reset registers.
pub const POWER_PORT: u16 = 0x600;

pub const KEYBOARD_LINE: u32 = 1;
pub const SERIAL_LINE: u32 = 4;
pub const GENERATION_LINE: u32 = 5;
const SLOT_LINES: Range<u32> = 6..24;

pub fn slot_address(slot: u8) -> u64 {
    SLOTS_START + u64::from(slot) * SLOT_SIZE
}

pub fn slot_line(slot: u8) -> u32 {
    let (slot, core) = (u32::from(slot), u32::from(CORE_SLOTS));
    let shared = SLOT_LINES.len() as u32 - core;
    SLOT_LINES.start + if slot < core { slot } else { core + (slot - core) % shared }
}

/// The parts of `size` bytes of RAM, each with the guest address that it appears at.
pub fn ram_regions(size: u64) -> impl Iterator<Item = (u64, Range<u64>)> {
    let low = size.min(HOLE.start);
    [(0, 0..low), (HOLE.end, low..size)].into_iter().filter(|(_, part)| !part.is_empty())
}

/// The first guest address for memory that a device brings.
pub fn device_memory_start(ram_size: u64) -> u64 {
    (HOLE.end + ram_size.saturating_sub(HOLE.start)).next_multiple_of(1 << 30)
}

/// The first guest address for added memory. It lies past the devices' memory, so that a CPU with
/// few address bits lacks only this, and is aligned to Linux's largest memory block.
pub fn growth_start(ram_size: u64) -> u64 {
    device_memory_start(ram_size).next_multiple_of(2 << 30) + (256 << 30)
}
