//! Telling and changing a file's attributes.

use std::os::fd::OwnedFd;

use rustix::fs::{self as sys, AtFlags, FileType, OFlags, Stat, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use crate::fuse::{Attr, AttrOut, ROOT, SetattrIn, StatfsOut};
use crate::nodes::stamp;
use crate::place::{force, kind, reopen, set_mode};
use crate::server::Server;

/// Bits of [`SetattrIn::valid`].
const MODE: u32 = 1;
const OWNER: [u32; 2] = [1 << 1, 1 << 2];
const SIZE: u32 = 1 << 3;
const TIMES: [u32; 2] = [1 << 4, 1 << 5];
const NOW: [u32; 2] = [1 << 7, 1 << 8];

/// The bits of `mode` that a guest may give a file. With the others it could become the user.
pub fn harmless(mode: u32, kind: FileType) -> u32 {
    mode & if kind == FileType::Directory { 0o3777 } else { 0o1777 }
}

impl Server {
    /// Files of several devices are one filesystem to the guest.
    pub fn inode_number(&self, device: u64, number: u64) -> u64 {
        if device == self.device { number } else { number ^ (device.wrapping_add(1) << 40) }
    }

    /// `stat` is of `file`, or of the entry `name` of it.
    pub fn tell(
        &mut self,
        number: u64,
        stat: &Stat,
        file: &OwnedFd,
        name: Option<&[u8]>,
    ) -> Result<Attr> {
        let node = self.nodes.get(number)?;
        if node.told != Some(stamp(stat)) {
            node.owner = self.owners.noted(stat, file, name).or(node.owner);
        }
        self.describe(number, stat)
    }

    /// Like [`Self::tell`], where the node's owner is known to be right.
    pub fn describe(&mut self, number: u64, stat: &Stat) -> Result<Attr> {
        let node = self.nodes.get(number)?;
        node.told = Some(stamp(stat));
        let [uid, gid] = self.owners.shown(stat, node.owner);
        Ok(Attr {
            ino: self.inode_number(stat.st_dev, stat.st_ino),
            size: stat.st_size as u64,
            blocks: stat.st_blocks as u64,
            seconds: [stat.st_atime, stat.st_mtime, stat.st_ctime],
            nanos: [stat.st_atime_nsec, stat.st_mtime_nsec, stat.st_ctime_nsec]
                .map(|nanos| nanos as u32),
            mode: stat.st_mode,
            nlink: stat.st_nlink as u32,
            uid,
            gid,
            rdev: stat.st_rdev as u32,
            // Programs size their buffers by it, and each write is a request.
            blksize: 64 << 10,
            flags: 0,
        })
    }

    fn put_attributes(&mut self, attr: Attr) -> Result<()> {
        self.put(AttrOut { nanos: self.trust(&attr), attr, ..AttrOut::default() })
    }

    pub fn get_attributes(&mut self, number: u64) -> Result<()> {
        if number == ROOT {
            return self.put_attributes(Attr {
                ino: ROOT,
                mode: 0o040700,
                nlink: 2,
                ..Attr::default()
            });
        }
        let (file, stat) = self.nodes.reach(number)?;
        let attr = self.tell(number, &stat, &file, None)?;
        self.put_attributes(attr)
    }

    pub fn set_attributes(&mut self, number: u64, new: SetattrIn) -> Result<()> {
        let has = |bits: u32| new.valid & bits != 0;
        if number == ROOT {
            // This is how the agent says who the workload is.
            self.owners.workload = [new.uid, new.gid];
            return self.get_attributes(ROOT);
        }
        self.nodes.writable(number)?;
        let (file, stat) = self.nodes.reach(number)?;
        let Attr { uid, gid, .. } = self.tell(number, &stat, &file, None)?;
        let owner =
            [if has(OWNER[0]) { new.uid } else { uid }, if has(OWNER[1]) { new.gid } else { gid }];
        if owner != [uid, gid] {
            self.nodes.get(number)?.owner = self.owners.give(&file, &stat, owner)?;
        }
        if has(MODE) && kind(&stat) != FileType::Symlink {
            set_mode(&file, harmless(new.mode, kind(&stat)))?;
        }
        if has(SIZE) {
            match &self.nodes.get(number)?.files[1] {
                Some(writer) => sys::ftruncate(writer, new.size)?,
                None if kind(&stat) != FileType::RegularFile => return Err(Errno::INVAL),
                None => {
                    sys::ftruncate(force(&[&file], || reopen(&file, OFlags::WRONLY))?, new.size)?
                }
            }
        }
        if has(TIMES[0] | TIMES[1]) {
            let [last_access, last_modification] = [0, 1].map(|index| match index {
                _ if !has(TIMES[index]) => Timespec { tv_sec: 0, tv_nsec: sys::UTIME_OMIT },
                _ if has(NOW[index]) => Timespec { tv_sec: 0, tv_nsec: sys::UTIME_NOW },
                _ => Timespec { tv_sec: new.seconds[index], tv_nsec: new.nanos[index].into() },
            });
            sys::utimensat(
                &file,
                "",
                &Timestamps { last_access, last_modification },
                AtFlags::EMPTY_PATH,
            )?;
        }
        let attr = self.describe(number, &sys::fstat(&file)?)?;
        self.put_attributes(attr)
    }

    pub fn measure(&mut self, number: u64) -> Result<()> {
        let file = if number == ROOT {
            self.nodes.shares[0].root.clone()
        } else {
            self.nodes.reach(number)?.0
        };
        let room = sys::fstatfs(file)?;
        self.put(StatfsOut {
            blocks: room.f_blocks,
            bfree: room.f_bfree,
            bavail: room.f_bavail,
            files: room.f_files,
            ffree: room.f_ffree,
            bsize: room.f_bsize as u32,
            namelen: room.f_namelen as u32,
            frsize: room.f_frsize as u32,
            ..StatfsOut::default()
        })
    }
}
