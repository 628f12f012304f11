//! Handing the faults of a VMM's RAM to another program, by userfaultfd(2) and Firecracker's handshake.

#![allow(unsafe_code, reason = "rustix marks the system call so")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use firesteel_proto::channel;
use firesteel_vmm::userfaultfd as calls;
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use serde_json::json;

const PAGE: u64 = 4096;

/// For the memory of the process that calls it.
pub fn create() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    let Ok(device) = File::options().read(true).write(true).open(calls::DEVICE) else {
        // SAFETY: it changes no memory by itself.
        return Ok(unsafe { userfaultfd(flags) }?);
    };
    calls::create(&device, flags)
}

/// Gives the connection to the handler, which must stay open.
pub fn hand_over(faults: &OwnedFd, addresses: Range<u64>, handler: &Path) -> Result<UnixStream> {
    let size = addresses.end.saturating_sub(addresses.start);
    calls::enable(faults, calls::FEATURE_EVENT_REMOVE)
        .and_then(|()| calls::register(faults, addresses.clone()))
        .context("cannot register the memory with userfaultfd")?;
    let socket = UnixStream::connect(handler);
    let socket = socket.with_context(|| {
        format!("cannot connect to the page fault handler at {}", handler.display())
    })?;
    // Despite its name, the last is in bytes too.
    let regions = json!([{ "base_host_virt_addr": addresses.start, "size": size, "offset": 0, "page_size": PAGE, "page_size_kib": PAGE }]);
    channel::write_with(&socket, regions.to_string().as_bytes(), &[faults.as_fd()])?;
    Ok(socket)
}
