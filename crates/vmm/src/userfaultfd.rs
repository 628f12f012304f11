//! The ioctls of userfaultfd(2), from `include/uapi/linux/userfaultfd.h`.
#![allow(unsafe_code, reason = "rustix has none of them")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::mm::UserfaultfdFlags;

pub const DEVICE: &str = "/dev/userfaultfd";
pub(crate) const NEW: u32 = 0xaa00;
pub(crate) const API: u32 = 0xc018_aa3f;
pub(crate) const REGISTER: u32 = 0xc020_aa00;
pub(crate) const WAKE: u32 = 0x8010_aa02;
pub const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const API_VERSION: u64 = 0xaa;
const MODE_MISSING: u64 = 1;

/// One for the memory of the process that calls this. The system call needs a privilege that the
/// device does not.
pub fn create(device: &File, flags: UserfaultfdFlags) -> io::Result<OwnedFd> {
    // SAFETY: the call takes a number, and gives a new descriptor.
    unsafe {
        match libc::ioctl(device.as_raw_fd(), NEW.into(), flags.bits()) {
            -1 => Err(io::Error::last_os_error()),
            new => Ok(OwnedFd::from_raw_fd(new)),
        }
    }
}

fn call(faults: impl AsFd, request: u32, mut argument: [u64; 4]) -> io::Result<()> {
    // SAFETY: no request here has a larger argument, and none changes the content of any memory.
    match unsafe { libc::ioctl(faults.as_fd().as_raw_fd(), request.into(), &mut argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

pub fn enable(faults: impl AsFd, features: u64) -> io::Result<()> {
    call(faults, API, [API_VERSION, features, 0, 0])
}

/// Has each use of a missing page among these addresses wait, and be reported.
pub fn register(faults: impl AsFd, addresses: Range<u64>) -> io::Result<()> {
    let length = addresses.end.saturating_sub(addresses.start);
    call(faults, REGISTER, [addresses.start, length, MODE_MISSING, 0])
}

pub(crate) fn wake(faults: impl AsFd, addresses: Range<u64>) -> io::Result<()> {
    call(faults, WAKE, [addresses.start, addresses.end - addresses.start, 0, 0])
}

/// Waits for a fault, and gives its address: the third word of a `struct uffd_msg`.
pub(crate) fn next_fault(faults: impl AsFd) -> io::Result<u64> {
    let mut message = [[0; 8]; 4];
    rustix::io::retry_on_intr(|| rustix::io::read(&faults, message.as_flattened_mut()))?;
    Ok(u64::from_ne_bytes(message[2]))
}
