//! Calls on a mounted ext4 filesystem, by a folder of it.
#![allow(unsafe_code, reason = "rustix has none of these ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::boot::check;

fn call(folder: &File, request: libc::Ioctl, number: u64) -> io::Result<()> {
    // SAFETY: each of the calls here reads one number, or nothing.
    check(unsafe { libc::ioctl(folder.as_raw_fd(), request, &number) }).map(drop)
}

/// Writes everything out and empties the journal, as unmounting would. Writers then wait.
pub fn freeze(folder: &File) -> io::Result<()> {
    call(folder, libc::_IOWR::<libc::c_int>(b'X' as u32, 119), 0)
}

pub fn thaw(folder: &File) -> io::Result<()> {
    call(folder, libc::_IOWR::<libc::c_int>(b'X' as u32, 120), 0)
}

pub fn resize(folder: &File, blocks: u64) -> io::Result<()> {
    call(folder, libc::_IOW::<u64>(b'f' as u32, 16), blocks)
}
