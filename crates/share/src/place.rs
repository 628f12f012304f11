//! Calls on a file of which the server has only an `O_PATH` descriptor.
//!
//! Those that take no such descriptor are given its name in `/proc/self/fd`. That leads to the very
//! file, even a link, whatever has become of its path.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Stat, chmodat, fstat, openat};
use rustix::io::{Errno, Result};

/// The server is in that folder, and in its jail has no other way to it.
const DESCRIPTORS: &str = if cfg!(any(test, fuzzing)) { "/proc/self/fd/" } else { "" };

pub fn path_of(file: &impl AsFd) -> String {
    format!("{DESCRIPTORS}{}", file.as_fd().as_raw_fd())
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn reopen(file: &impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    // Without NONBLOCK, another program's lease would hold the server up.
    openat(CWD, path_of(file), flags | OFlags::NONBLOCK, Mode::empty())
}

pub fn set_mode(file: &impl AsFd, mode: u32) -> Result<()> {
    chmodat(CWD, path_of(file), Mode::from_raw_mode(mode), AtFlags::empty())
}

/// Does `work` even where the modes of `files` shut their owner out, who could change them anyway.
/// The guest has made its own checks, and its root user expects none.
pub fn force<T>(files: &[&OwnedFd], work: impl Fn() -> Result<T>) -> Result<T> {
    match work() {
        Err(Errno::ACCESS) => {}
        other => return other,
    }
    let open_up = |file: &&OwnedFd| {
        let stat = fstat(file).ok()?;
        let all = if kind(&stat) == FileType::Directory { 0o700 } else { 0o600 };
        set_mode(file, stat.st_mode | all).ok().map(|()| stat.st_mode)
    };
    let modes = Vec::from_iter(files.iter().map(open_up));
    let result = work();
    for (file, mode) in files.iter().zip(modes).rev() {
        mode.map_or(Ok(()), |mode| set_mode(file, mode))?;
    }
    result
}
