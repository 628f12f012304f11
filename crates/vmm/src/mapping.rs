//! A range of this process's address space that backs guest memory.

#![allow(unsafe_code, reason = "guest memory is made of fixed mappings")]

use std::fs::File;
use std::ops::Range;
use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

pub const HUGE_PAGE: u64 = 2 << 20;

/// Zeros, with files laid over parts. It is never unmapped, since KVM and the devices' threads use
/// it until the process ends. Nothing written here reaches a file, unless that is shared.
#[derive(Clone, Copy)]
pub struct Mapping {
    start: usize,
    size: u64,
    protection: ProtFlags,
}

impl Mapping {
    pub fn new(size: u64, writable: bool) -> Result<Self> {
        let mapping = Self::closed(size, writable)?;
        mapping.open(&(0..size)).context("cannot reserve the guest's memory")?;
        Ok(mapping)
    }

    /// A mapping of which nothing can be used until it has been opened.
    pub fn closed(size: u64, writable: bool) -> Result<Self> {
        let protection =
            if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let (length, flags) =
            ((size + HUGE_PAGE) as usize, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), flags) }
                .context("cannot reserve the guest's memory")?;
        // KVM uses a huge page only where the guest's and the host's addresses are aligned alike.
        Ok(Self { start: (base as usize).next_multiple_of(HUGE_PAGE as usize), size, protection })
    }

    pub fn prefer_huge_pages(&self, part: &Range<u64>) {
        let (address, length) = self.span(part);
        // SAFETY: this advice changes no content. Kernels without huge pages refuse it.
        let _ = unsafe { mm::madvise(address.cast(), length, Advice::LinuxHugepage) };
    }

    pub fn open(&self, part: &Range<u64>) -> io::Result<()> {
        self.protect(part, MprotectFlags::from_bits_retain(self.protection.bits()))
    }

    /// Frees `part`. A vCPU that then touches it stops the VM, and a device ends the process.
    pub fn close(&self, part: &Range<u64>) -> io::Result<()> {
        let (address, length) = self.span(part);
        self.protect(part, MprotectFlags::empty())?;
        // SAFETY: the span lies in this mapping, whose content is only ever the guest's data.
        Ok(unsafe { mm::madvise(address.cast(), length, Advice::LinuxDontNeed) }?)
    }

    fn protect(&self, part: &Range<u64>, flags: MprotectFlags) -> io::Result<()> {
        let (address, length) = self.span(part);
        // SAFETY: the span lies in this mapping. A use of a closed part faults, and harms nothing.
        Ok(unsafe { mm::mprotect(address.cast(), length, flags) }?)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The host address and length of a part.
    pub fn span(&self, part: &Range<u64>) -> (*mut u8, usize) {
        assert!(part.start <= part.end && part.end <= self.size, "{part:?} is outside the mapping");
        ((self.start + part.start as usize) as *mut u8, (part.end - part.start) as usize)
    }

    /// Replaces `part` with the bytes of `file` from `position` on.
    pub fn overlay(&self, part: &Range<u64>, file: &File, position: u64) -> Result<()> {
        self.map(part, file, position, MapFlags::PRIVATE)
    }

    /// Replaces the first `length` bytes with `file` itself.
    pub fn share(&self, length: u64, file: &File) -> Result<()> {
        self.map(&(0..length), file, 0, MapFlags::SHARED)
    }

    fn map(&self, part: &Range<u64>, file: &File, position: u64, kind: MapFlags) -> Result<()> {
        let (address, length) = self.span(part);
        let flags = kind | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the span lies in this mapping, whose content is only ever the guest's data.
        unsafe { mm::mmap(address.cast(), length, self.protection, flags, file, position) }
            .context("cannot map a file into the guest's memory")?;
        Ok(())
    }

    /// The bytes of an open part, for use while the vCPUs and devices stand still.
    pub fn bytes(&self, part: &Range<u64>) -> &[u8] {
        let (address, length) = self.span(part);
        // SAFETY: the span is mapped for good, and any bytes are valid.
        unsafe { std::slice::from_raw_parts(address, length) }
    }

    /// Makes `part` appear in the guest at `address`, through KVM's memory slot number `slot`.
    pub fn plug(
        &self,
        vm: &VmFd,
        slot: u32,
        part: &Range<u64>,
        address: u64,
    ) -> Result<GuestRegionMmap> {
        let (start, length) = self.span(part);
        ensure!(length > 0, "a region of guest memory is empty");
        let region = kvm_userspace_memory_region {
            slot,
            flags: if self.protection.contains(ProtFlags::WRITE) { 0 } else { KVM_MEM_READONLY },
            guest_phys_addr: address,
            memory_size: length as u64,
            userspace_addr: start as u64,
        };
        // SAFETY: the span stays mapped for good, and KVM refuses slots that overlap.
        unsafe { vm.set_user_memory_region(region) }.context("KVM refused the guest's memory")?;
        self.region(part, address)
    }

    /// `part` as the devices see it, at `address`.
    pub fn region(&self, part: &Range<u64>, address: u64) -> Result<GuestRegionMmap> {
        let (start, length) = self.span(part);
        let protection = self.protection.bits() as i32;
        // SAFETY: the span stays mapped for good, with this protection where it is open.
        let mapped =
            unsafe { MmapRegion::build_raw(start, length, protection, libc::MAP_PRIVATE) }?;
        GuestRegionMmap::new(mapped, GuestAddress(address))
            .context("the guest's memory is too large")
    }
}
