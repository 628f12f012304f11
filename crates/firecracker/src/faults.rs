//! Handing the faults of a VMM's RAM to another program, by userfaultfd(2) and Firecracker's handshake.

#![allow(unsafe_code, reason = "rustix has none of the ioctls of userfaultfd")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use firesteel_proto::channel;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use serde_json::json;

/// From `include/uapi/linux/userfaultfd.h`.
const USERFAULTFD_IOC_NEW: libc::c_ulong = 0xaa00;
const UFFDIO_API: libc::c_ulong = 0xc018_aa3f;
const UFFDIO_REGISTER: libc::c_ulong = 0xc020_aa00;
const API: u64 = 0xaa;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const MODE_MISSING: u64 = 1;
const PAGE: u64 = 4096;

/// For the memory of the process that calls it. The system call needs a privilege that the device does not.
pub fn create() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        // SAFETY: it changes no memory by itself.
        return Ok(unsafe { userfaultfd(flags) }?);
    };
    // SAFETY: the call takes a number, and gives a new descriptor.
    unsafe {
        match libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags.bits()) {
            -1 => Err(io::Error::last_os_error()),
            new => Ok(OwnedFd::from_raw_fd(new)),
        }
    }
}

/// Gives the connection to the handler, which must stay open.
pub fn hand_over(faults: &OwnedFd, addresses: Range<u64>, handler: &Path) -> Result<UnixStream> {
    let size = addresses.end.saturating_sub(addresses.start);
    let (mut api, mut region) =
        ([API, FEATURE_EVENT_REMOVE, 0], [addresses.start, size, MODE_MISSING, 0]);
    // SAFETY: the arrays are a `uffdio_api` and a `uffdio_register`. They concern the VMM's memory, not ours.
    let failed = unsafe {
        libc::ioctl(faults.as_raw_fd(), UFFDIO_API, &mut api) < 0
            || libc::ioctl(faults.as_raw_fd(), UFFDIO_REGISTER, &mut region) < 0
    };
    if failed {
        return Err(io::Error::last_os_error())
            .context("cannot register the memory with userfaultfd");
    }
    let socket = UnixStream::connect(handler);
    let socket = socket.with_context(|| {
        format!("cannot connect to the page fault handler at {}", handler.display())
    })?;
    // Despite its name, the last is in bytes too.
    let regions = json!([{ "base_host_virt_addr": addresses.start, "size": size, "offset": 0, "page_size": PAGE, "page_size_kib": PAGE }]);
    channel::write_with(&socket, regions.to_string().as_bytes(), &[faults.as_fd()])?;
    Ok(socket)
}
