//! Brings up devices that the host has put into placeholder slots since boot.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::boot;

/// How long the kernel may stay silent about a device that it is probing.
const PATIENCE: Duration = Duration::from_secs(60);

/// Has the virtio-mmio driver probe `slot` again, unless it found a device there at boot.
pub fn bind(slot: &str) -> Result<()> {
    if Path::new(&format!("/sys/bus/platform/devices/{slot}/driver")).exists() {
        return Ok(());
    }
    boot::write("/sys/bus/platform/drivers/virtio-mmio/bind", slot)
}

/// Tries `find` after each of the kernel's device events, until it gives something.
///
/// Watching /dev would not do: a disk's node appears before it can be opened, and its event after.
pub fn wait_for<T>(name: &str, mut find: impl FnMut() -> Option<T>) -> Result<T> {
    let events = subscribe().context("cannot listen for device events")?;
    loop {
        if let Some(found) = find() {
            return Ok(found);
        }
        match rustix::io::read(&events, &mut [0]) {
            Ok(_) | Err(Errno::NOBUFS | Errno::INTR) => {}
            Err(error) => return Err(error).with_context(|| format!("{name} did not appear")),
        }
    }
}

/// Brings up the disk in `slot`, and opens it in `dev`, the kernel's own folder. Gives its path too.
pub fn open_disk(slot: &str, dev: &str) -> Result<(File, String)> {
    bind(slot)?;
    let names = |folder: &str| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.flat_map(|entry| entry.file_name().into_string())
    };
    let open = || {
        let place = format!("/sys/bus/platform/devices/{slot}");
        let device = names(&place).find(|name| name.starts_with("virtio"))?;
        let path = format!("{dev}/{}", names(&format!("{place}/{device}/block")).next()?);
        Some((File::open(&path).ok()?, path))
    };
    open().map_or_else(|| wait_for("the disk", open), Ok)
}

/// Waits until the disk at `node` can be opened.
pub fn wait_for_disk(node: &str) -> Result<()> {
    wait_for(node, || File::open(node).ok().map(drop))
}

fn subscribe() -> rustix::io::Result<OwnedFd> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(KOBJECT_UEVENT));
    let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, 1))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    Ok(socket)
}
