//! Opening, reading and writing regular files.

use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use rustix::fs::{self as sys, FallocateFlags, FileType, OFlags, Stat};
use rustix::io::{self, Errno, ReadWriteFlags, Result};

use crate::fuse::{
    CopyIn, FallocateIn, FsyncIn, LONGEST_TRANSFER, OpenOut, ReleaseIn, Transfer, WRITE, WriteOut,
};
use crate::nodes::stamp;
use crate::place::{force, kind, reopen};
use crate::server::Server;

const MOST_SENT_BACK: usize = 256;
const DIRECT_IO: u32 = 1;
const KEEP_CACHE: u32 = 1 << 1;
const NO_FLUSH: u32 = 1 << 5;
/// One request holds up all others, so a long copy takes several.
const LONGEST_COPY: u64 = 64 << 20;

/// Whether one more change could leave the file with the same times, which come from a coarse clock.
fn has_just_changed(stat: &Stat) -> bool {
    let changed = Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32);
    SystemTime::UNIX_EPOCH
        .elapsed()
        .is_ok_and(|now| now.saturating_sub(changed) < Duration::from_millis(20))
}

impl Server {
    /// A file that is opened is as the host has it now, whatever the guest had cached.
    pub fn open(&mut self, number: u64, thread: u32, flags: u32) -> Result<()> {
        let flags = OFlags::from_bits_retain(flags);
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        let may_force = match self.nodes.writable(number) {
            Err(errno) if writes => return Err(errno),
            share => share.is_ok(),
        };
        let (found, node) = (self.nodes.find(number), self.nodes.get(number)?);
        let now = found.as_ref().ok().map(|(_, stat)| stamp(stat));
        // Linux looks again only once, and a file may be changing all the time.
        let earlier = self.sent_back.iter().position(|&it| it == (thread, number));
        let has_looked = earlier.and_then(|at| self.sent_back.remove(at)).is_some();
        if node.told.take_if(|told| Some(*told) != now).is_some() && !has_looked {
            self.sent_back.push_front((thread, number));
            self.sent_back.truncate(MOST_SENT_BACK);
            return Err(Errno::STALE);
        }
        // If it is still not found, the guest has come by a descriptor and not by a name.
        let (file, stat) = found.or_else(|_| self.nodes.reach(number))?;
        if kind(&stat) != FileType::RegularFile {
            return Err(Errno::PERM);
        }
        let node = self.nodes.get(number)?;
        let open = || reopen(&file, if writes { OFlags::RDWR } else { OFlags::RDONLY });
        let opened = match &node.files[usize::from(writes)] {
            Some(opened) => opened.clone(),
            None if may_force => force(&[&file], open)?.into(),
            None => open()?.into(),
        };
        if flags.contains(OFlags::TRUNC) {
            sys::ftruncate(&opened, 0)?;
        }
        node.files[usize::from(writes)] = Some(opened);
        let settled = Some(stamp(&stat)).filter(|_| !has_just_changed(&stat));
        let is_cached = std::mem::replace(&mut node.cached, settled) == Some(stamp(&stat));
        self.opened(number, writes.into(), is_cached)
    }

    pub fn opened(&mut self, number: u64, handle: usize, is_cached: bool) -> Result<()> {
        let node = self.nodes.get(number)?;
        node.opens[handle] = node.opens[handle].saturating_add(1);
        if handle == 1 {
            // The guest asks for the attributes after its own writes.
            node.told = None;
        }
        let flags = if self.has_peers {
            DIRECT_IO
        } else {
            NO_FLUSH | if is_cached { KEEP_CACHE } else { 0 }
        };
        self.put(OpenOut { fh: handle as u64, flags, backing_id: 0 })
    }

    pub fn release(&mut self, number: u64, closed: ReleaseIn) -> Result<()> {
        let (node, handle) = (self.nodes.get(number)?, usize::from(closed.fh == 1));
        node.opens[handle] = node.opens[handle].saturating_sub(1);
        node.files[handle].take_if(|_| node.opens[handle] == 0);
        self.locks.release(number, closed, node.opens == [0, 0]);
        Ok(())
    }

    pub fn file(&mut self, number: u64, handle: u64) -> Result<Rc<OwnedFd>> {
        self.nodes.get(number)?.files[usize::from(handle == 1)].clone().ok_or(Errno::STALE)
    }

    fn writer(&mut self, number: u64) -> Result<Rc<OwnedFd>> {
        self.nodes.writable(number).and_then(|_| self.file(number, 1))
    }

    pub fn read(&mut self, number: u64, Transfer { fh, offset, size, .. }: Transfer) -> Result<()> {
        let (file, start, size) =
            (self.file(number, fh)?, self.answer.len(), LONGEST_TRANSFER.min(size as usize));
        self.answer.resize(start + size, 0);
        let count = io::pread(file, &mut self.answer[start..], offset)?;
        self.answer.truncate(start + count);
        Ok(())
    }

    pub fn write(&mut self, number: u64, transfer: Transfer, bytes: &[u8]) -> Result<()> {
        let flags =
            if transfer.appends(WRITE) { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        // The largest offset would stand for the file's own position.
        let offset = transfer.offset.min(i64::MAX as u64);
        let count = io::pwritev2(self.writer(number)?, &[IoSlice::new(bytes)], offset, flags)?;
        self.put(WriteOut { size: count as u32, padding: 0 })
    }

    pub fn sync_file(&mut self, number: u64, FsyncIn { fh, flags, .. }: FsyncIn) -> Result<()> {
        let file = self.file(number, fh)?;
        if flags & 1 != 0 { sys::fdatasync(file) } else { sys::fsync(file) }
    }

    pub fn allocate(
        &mut self,
        number: u64,
        FallocateIn { offset, length, mode, .. }: FallocateIn,
    ) -> Result<()> {
        sys::fallocate(self.writer(number)?, FallocateFlags::from_bits_retain(mode), offset, length)
    }

    pub fn copy(&mut self, number: u64, mut copy: CopyIn) -> Result<()> {
        let (from, to) = (self.file(number, copy.fh)?, self.writer(copy.to_node)?);
        let length = copy.length.min(LONGEST_COPY) as usize;
        let count = sys::copy_file_range(
            from,
            Some(&mut copy.offset),
            to,
            Some(&mut copy.to_offset),
            length,
        )?;
        self.put(WriteOut { size: count as u32, padding: 0 })
    }
}
