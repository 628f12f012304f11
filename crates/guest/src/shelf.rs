//! The shelf's bays, as partitions of its disk.
#![allow(unsafe_code, reason = "rustix has no BLKPG")]

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use firesteel_proto::mounts::BAY;

use crate::boot::check;
use crate::devices;

/// From `linux/blkpg.h`.
const BLKPG: libc::Ioctl = libc::_IO(0x12, 105);
const ADD: libc::c_int = 1;
const DELETE: libc::c_int = 2;

#[repr(C)]
struct Partition {
    start: u64,
    length: u64,
    number: libc::c_int,
    unused_names: [u8; 128],
}

#[repr(C)]
struct Change<'a> {
    operation: libc::c_int,
    flags: libc::c_int,
    length: libc::c_int,
    partition: &'a Partition,
}

pub struct Shelf {
    path: String,
    disk: File,
    bays: BTreeSet<u8>,
}

impl Shelf {
    /// `dev` is the kernel's folder of devices.
    pub fn open(slot: &str, dev: &str) -> Result<Self> {
        let (disk, path) = devices::open_disk(slot, dev)?;
        Ok(Self { path, disk, bays: BTreeSet::new() })
    }

    /// The path of a bay's block device.
    pub fn device(&mut self, bay: u8) -> Result<String> {
        if !self.bays.contains(&bay) {
            self.change(ADD, bay).context("cannot add the disk's partition")?;
            self.bays.insert(bay);
        }
        Ok(format!("{}{bay}", self.path))
    }

    /// Fails while anything has the bay open. Its cached pages go with the partition.
    pub fn release(&mut self, bay: u8) -> Result<()> {
        if self.bays.contains(&bay) {
            self.change(DELETE, bay)?;
            self.bays.remove(&bay);
        }
        Ok(())
    }

    fn change(&self, operation: libc::c_int, bay: u8) -> io::Result<()> {
        let (start, number) = (BAY.0 * u64::from(bay), bay.into());
        let partition = &Partition { start, length: BAY.0, number, unused_names: [0; 128] };
        let change = Change { operation, flags: 0, length: size_of::<Partition>() as _, partition };
        // SAFETY: BLKPG reads the argument and the partition that it points to.
        check(unsafe { libc::ioctl(self.disk.as_raw_fd(), BLKPG, &change) }).map(drop)
    }
}
