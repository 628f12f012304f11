//! Starts a Linux kernel, an ELF file or a bzImage, by the 64-bit boot protocol (Documentation/arch/x86/boot.rst).

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, anyhow, ensure};
use kvm_bindings::*;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::{self, BzImage, Elf, KernelLoader, elf};
use vm_memory::{
    Address, ByteValued, Bytes, GuestAddress, GuestMemory, GuestMemoryMmap, GuestMemoryRegion,
};
use zerocopy::IntoBytes;

use super::layout::*;
use super::{acpi, cpuid, state};

const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;
/// Two unused entries, then the flat `__BOOT_CS` and `__BOOT_DS` that the protocol asks for.
const DESCRIPTORS: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
/// The boot page tables map this much, and the kernel and its initramfs must lie within it.
const MAPPED: u64 = 1 << 30;

const PAGE_PRESENT_WRITABLE: u64 = 0b11;
const PAGE_HUGE: u64 = 1 << 7;
const CR0_PROTECTED_PAGED: u64 = 1 << 31 | 1 << 4 | 1;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 10 | 1 << 8;

/// What firmware would have set: fast string instructions, and write-back as the memory type.
const FIRMWARE_MSRS: [(u32, u64); 2] = [(0x1a0, 1), (0x2ff, 1 << 11 | 6)];

/// Where a bzImage's 64-bit code starts, and the flag that says that it has some.
const ENTRY_64: u64 = 0x200;
const XLF_KERNEL_64: u16 = 1;

/// What a guest is booted with, and is told of its machine.
pub struct Plan {
    pub kernel: File,
    pub initramfs: Option<File>,
    pub command_line: String,
    /// It must be told to start only those that exist.
    pub max_vcpus: u8,
    pub pairs_vcpus: bool,
    pub has_keyboard: bool,
    pub slots: Vec<u8>,
}

impl Plan {
    /// The guest addresses that an ELF kernel's file will fill.
    pub fn kernel_parts(&self) -> Vec<Range<u64>> {
        let mut head = Elf64_Ehdr::default();
        if self.kernel.read_exact_at(head.as_mut_slice(), 0).is_err()
            || !head.e_ident.starts_with(b"\x7fELF")
        {
            return Vec::new();
        }
        let part = |number: u64| {
            let (mut part, size) = (Elf64_Phdr::default(), size_of::<Elf64_Phdr>() as u64);
            self.kernel
                .read_exact_at(part.as_mut_slice(), head.e_phoff.checked_add(number * size)?)
                .ok()?;
            Some(part.p_paddr..part.p_paddr.checked_add(part.p_filesz)?)
                .filter(|_| part.p_type == PT_LOAD)
        };
        (0..head.e_phnum.into()).filter_map(part).collect()
    }
}

pub fn boot(
    kvm: &Kvm,
    vm: &VmFd,
    vcpus: &[VcpuFd],
    memory: &GuestMemoryMmap,
    mut plan: Plan,
) -> Result<()> {
    let entry = load(memory, &mut plan)?;
    memory.write_slice(&acpi::tables(&plan), GuestAddress(ACPI_TABLES))?;
    super::write_generation(memory)?;
    mask_legacy_controllers(vm)?;
    let offered = cpuid::offered(kvm)?;
    for (id, vcpu) in (0..).zip(vcpus) {
        power_on(vcpu, &offered, id, plan.max_vcpus, plan.pairs_vcpus)?;
    }
    enter_long_mode(&vcpus[0], memory, entry)
}

fn power_on(vcpu: &VcpuFd, model: &CpuId, id: u8, most: u8, paired: bool) -> Result<()> {
    vcpu.set_cpuid2(&cpuid::for_vcpu(model, id.into(), most.into(), paired)?)?;
    state::write_msrs(vcpu, &FIRMWARE_MSRS)
}

/// A vCPU that waits for the running guest to start it. It is made like `first`, since the guest
/// may have booted on another host. KVM gives it the others' time-stamp counter.
pub fn add_vcpu(vm: &VmFd, first: &VcpuFd, id: u8, most: u8) -> Result<VcpuFd> {
    let vcpu = vm.create_vcpu(id.into()).context("KVM cannot create a vCPU")?;
    let rate = first.get_tsc_khz()?;
    if vcpu.get_tsc_khz()? != rate {
        vcpu.set_tsc_khz(rate)?;
    }
    power_on(&vcpu, &first.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?, id, most, false)?;
    // KVM rebuilds its map of APICs when one changes, not when one is added. Until then, the
    // guest's start-up signal would reach nobody.
    vcpu.set_lapic(&vcpu.get_lapic()?)?;
    Ok(vcpu)
}

fn too_small() -> anyhow::Error {
    anyhow!("the kernel does not fit in the VM's memory; raise --memory")
}

/// Gives the kernel's entry point, the end of the memory that it needs, and its header.
fn load_kernel(memory: &GuestMemoryMmap, kernel: &mut File) -> Result<(u64, u64, setup_header)> {
    let lowest = Some(GuestAddress(HIGH_RAM));
    let cut_short = || too_small().context("the kernel is cut short, or too large");
    match Elf::load(memory, None, kernel, lowest) {
        Ok(loaded) => {
            return Ok((loaded.kernel_load.0, loaded.kernel_end, setup_header::default()));
        }
        Err(loader::Error::Elf(elf::Error::ReadKernelImage)) => return Err(cut_short()),
        Err(_) => {}
    }
    let loaded = BzImage::load(memory, None, kernel, lowest).map_err(|error| match error {
        loader::Error::Bzimage(loader::bzimage::Error::ReadBzImageCompressedKernel) => cut_short(),
        _ => anyhow!("the kernel is neither an uncompressed ELF vmlinux nor a bzImage"),
    })?;
    let header = loaded.setup_header.filter(|header| header.xloadflags & XLF_KERNEL_64 != 0);
    let header = header.context("the bzImage has no 64-bit entry point")?;
    // It unpacks itself to the address that it prefers.
    let end = { header.pref_address }.saturating_add(header.init_size.into());
    Ok((loaded.kernel_load.0 + ENTRY_64, end.max(loaded.kernel_end), header))
}

/// Returns the kernel's entry point.
fn load(
    memory: &GuestMemoryMmap,
    Plan { kernel, initramfs, command_line, .. }: &mut Plan,
) -> Result<u64> {
    let (entry, end, hdr) = load_kernel(memory, kernel)?;
    let size = initramfs.as_ref().map_or(Ok(0), firesteel_layers::length)?;
    let top = (memory.last_addr().raw_value() + 1).min(MAPPED);
    let start = top
        .checked_sub(size.next_multiple_of(4096))
        .filter(|&at| at >= end)
        .ok_or_else(too_small)?;
    if let Some(initramfs) = initramfs.as_mut().filter(|_| size > 0) {
        memory.read_exact_volatile_from(GuestAddress(start), initramfs, size as usize)?;
    }
    let room = COMMAND_LINE.end - COMMAND_LINE.start;
    ensure!((command_line.len() as u64) < room, "the kernel's command line is over {room} bytes");
    memory.write_slice(command_line.as_bytes(), GuestAddress(COMMAND_LINE.start))?;

    let mut parameters = boot_params { hdr, acpi_rsdp_addr: ACPI_TABLES, ..Default::default() };
    parameters.hdr.boot_flag = 0xaa55;
    parameters.hdr.header = u32::from_le_bytes(*b"HdrS");
    parameters.hdr.type_of_loader = 0xff;
    parameters.hdr.cmd_line_ptr = COMMAND_LINE.start as u32;
    (parameters.hdr.ramdisk_image, parameters.hdr.ramdisk_size) = (start as u32, size as u32);
    let high =
        memory.iter().map(|r| (r.start_addr().0.max(HIGH_RAM), r.last_addr().0 + 1, E820_RAM));
    let map = [(0, LOW_RAM_END, E820_RAM), (GENERATION_ID, HIGH_RAM, E820_RESERVED)];
    for (index, (start, end, kind)) in map.into_iter().chain(high).enumerate() {
        parameters.e820_table[index] =
            boot_e820_entry { addr: start, size: end - start, type_: kind };
        parameters.e820_entries += 1;
    }
    memory.write_obj(parameters, GuestAddress(BOOT_PARAMETERS))?;
    Ok(entry)
}

/// The guest is told of no PIC, so it would never mask the one that KVM always has.
fn mask_legacy_controllers(vm: &VmFd) -> Result<()> {
    for chip_id in [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE] {
        let mut chip = kvm_irqchip { chip_id, ..Default::default() };
        chip.chip.pic = kvm_pic_state { imr: 0xff, ..Default::default() };
        vm.set_irqchip(&chip)?;
    }
    Ok(())
}

fn enter_long_mode(vcpu: &VcpuFd, memory: &GuestMemoryMmap, entry: u64) -> Result<()> {
    let [top, middle, bottom] = [0, 1, 2].map(|level| PAGE_TABLES + level * 4096);
    let pages = (0..MAPPED).step_by(2 << 20).map(|at| at | PAGE_HUGE | PAGE_PRESENT_WRITABLE);
    memory.write_obj(middle | PAGE_PRESENT_WRITABLE, GuestAddress(top))?;
    memory.write_obj(bottom | PAGE_PRESENT_WRITABLE, GuestAddress(middle))?;
    memory.write_slice(Vec::from_iter(pages).as_bytes(), GuestAddress(bottom))?;
    memory.write_slice(DESCRIPTORS.as_bytes(), GuestAddress(GDT))?;

    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0b0011, db: 1, ..flat };
    let mut special = vcpu.get_sregs()?;
    special.cs = kvm_segment { selector: 0x10, type_: 0b1011, l: 1, ..flat };
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    (special.gdt.base, special.gdt.limit) = (GDT, size_of_val(&DESCRIPTORS) as u16 - 1);
    (special.cr0, special.cr3, special.cr4) = (CR0_PROTECTED_PAGED, top, CR4_PAE);
    special.efer = EFER_LONG_MODE;
    vcpu.set_sregs(&special).context("KVM refused 64-bit mode")?;
    let registers = kvm_regs { rip: entry, rsi: BOOT_PARAMETERS, rflags: 2, ..Default::default() };
    Ok(vcpu.set_regs(&registers)?)
}
