//! The locks of a guest that has peers. Each of its lock owners gets a descriptor of its own, so that
//! Linux itself keeps them apart from each other, and from those of every other server.
#![allow(unsafe_code, reason = "rustix has no locks on open file descriptions")]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::{Errno, Result};

use crate::fuse::{Lock, LockIn, ReleaseIn};
use crate::place::reopen;
use crate::server::Server;

const IS_FLOCK: u32 = 1;
const RELEASES_FLOCK: u32 = 1 << 1;
const TO_THE_END: u64 = i64::MAX as u64;

/// By node and owner.
#[derive(Default)]
pub struct Locks(BTreeMap<(u64, u64), OwnedFd>);

impl Locks {
    pub fn drop_owner(&mut self, node: u64, owner: u64) {
        self.0.remove(&(node, owner));
    }

    pub fn release(&mut self, node: u64, closed: ReleaseIn, is_last: bool) {
        if is_last {
            self.0.extract_if((node, 0)..=(node, u64::MAX), |_, _| true).for_each(drop);
        } else if closed.release_flags & RELEASES_FLOCK != 0 {
            self.drop_owner(node, closed.lock_owner);
        }
    }
}

fn control(
    file: &OwnedFd,
    command: libc::c_int,
    Lock { first, last, kind, .. }: Lock,
) -> Result<Lock> {
    let length = if last >= TO_THE_END { 0 } else { (last + 1).saturating_sub(first) };
    let (l_type, l_start, l_len) = (kind as i16, first as i64, length as i64);
    let mut range = libc::flock { l_type, l_whence: 0, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands read and write one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) } < 0 {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    let last = if range.l_len == 0 { TO_THE_END } else { (range.l_start + range.l_len - 1) as u64 };
    Ok(Lock { first: range.l_start as u64, last, kind: range.l_type as u32, pid: 0 })
}

impl Server {
    fn holder(&mut self, node: u64, LockIn { fh, owner, .. }: LockIn) -> Result<&OwnedFd> {
        let access = if self.nodes.writable(node).is_ok() { OFlags::RDWR } else { OFlags::RDONLY };
        let file = self.file(node, fh)?;
        Ok(match self.locks.0.entry((node, owner)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(reopen(&file, access)?),
        })
    }

    pub fn test_lock(&mut self, node: u64, wanted: LockIn) -> Result<()> {
        let found = control(self.holder(node, wanted)?, libc::F_OFD_GETLK, wanted.lock)?;
        self.put(found)
    }

    /// It never waits.
    pub fn set_lock(&mut self, node: u64, wanted: LockIn) -> Result<()> {
        let file = self.holder(node, wanted)?;
        match wanted.lock.kind as libc::c_int {
            _ if wanted.flags & IS_FLOCK == 0 => {
                control(file, libc::F_OFD_SETLK, wanted.lock).map(drop)
            }
            libc::F_RDLCK => flock(file, FlockOperation::NonBlockingLockShared),
            libc::F_WRLCK => flock(file, FlockOperation::NonBlockingLockExclusive),
            _ => flock(file, FlockOperation::Unlock),
        }
    }
}
