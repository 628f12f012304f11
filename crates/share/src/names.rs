//! Finding, making, moving and removing the entries of folders. No call here follows a link.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::fs::{self as sys, AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::{Errno, Result};

use crate::attributes::harmless;
use crate::fuse::{Attr, CreateIn, EntryOut, MkdirIn, MknodIn, ROOT};
use crate::nodes::number_of_share;
use crate::owners::Owner;
use crate::place::{force, kind, path_of, reopen};
use crate::server::Server;

fn look(folder: &OwnedFd, name: &[u8]) -> Result<Stat> {
    sys::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
}

fn pin(folder: &OwnedFd, name: &[u8]) -> Result<OwnedFd> {
    sys::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW, Mode::empty())
}

impl Server {
    fn entry(&self, node: u64, attr: Attr) -> EntryOut {
        EntryOut { node, nanos: [self.trust(&attr); 2], attr, ..EntryOut::default() }
    }

    pub fn lookup(&mut self, parent: u64, name: &[u8]) -> Result<EntryOut> {
        if parent == ROOT {
            let share = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
            let share =
                share.filter(|&share| share < self.nodes.shares.len()).ok_or(Errno::NOENT)?;
            let (number, (file, stat)) =
                (number_of_share(share), self.nodes.find(number_of_share(share))?);
            return self.tell(number, &stat, &file, None).map(|attr| self.entry(number, attr));
        }
        let folder = self.nodes.folder(parent)?;
        let stat = look(&folder, name)?;
        let number = self.nodes.learn(parent, name, &stat, false)?;
        self.tell(number, &stat, &folder, Some(name)).map(|attr| self.entry(number, attr))
    }

    pub fn read_link(&mut self, number: u64) -> Result<()> {
        let target = sys::readlinkat(self.nodes.find(number)?.0, "", Vec::new())?;
        self.answer.extend(target.as_bytes());
        Ok(())
    }

    fn writable_folder(&mut self, number: u64) -> Result<Rc<OwnedFd>> {
        self.nodes.writable(number).and_then(|_| self.nodes.folder(number))
    }

    /// Answers with the entry that `make` makes and opens, and gives its number and that file.
    fn make(
        &mut self,
        (parent, name): (u64, &[u8]),
        [uid, mut gid]: Owner,
        make: impl Fn(&OwnedFd) -> Result<OwnedFd>,
    ) -> Result<(u64, OwnedFd)> {
        let folder = self.writable_folder(parent)?;
        let file = force(&[&folder], || make(&folder))?;
        let (mut stat, mut note) = (sys::fstat(&file)?, None);
        if !self.owners.is_usual([uid, gid]) {
            let around = sys::fstat(&folder)?;
            if around.st_mode & Mode::SGID.bits() != 0 {
                gid = self.owners.shown(&around, self.nodes.get(parent)?.owner)[1];
            }
            note = match self.owners.give(&file, &stat, [uid, gid]) {
                // The host's filesystem chooses the owners itself.
                Err(Errno::PERM) => None,
                other => other?,
            };
            stat = sys::fstat(&file)?;
        }
        let number = self.nodes.learn(parent, name, &stat, true)?;
        self.nodes.get(number)?.owner = note;
        let attr = self.describe(number, &stat)?;
        self.put(self.entry(number, attr)).map(|()| (number, file))
    }

    pub fn symlink(
        &mut self,
        parent: u64,
        caller: Owner,
        name: &[u8],
        target: &[u8],
    ) -> Result<()> {
        let make = |folder: &OwnedFd| {
            sys::symlinkat(target, folder, name).and_then(|()| pin(folder, name))
        };
        self.make((parent, name), caller, make).map(drop)
    }

    pub fn make_node(
        &mut self,
        parent: u64,
        caller: Owner,
        new: MknodIn,
        name: &[u8],
    ) -> Result<()> {
        let kind = FileType::from_raw_mode(new.mode);
        if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
            return Err(Errno::PERM);
        }
        let mode = Mode::from_raw_mode(harmless(new.mode, kind));
        let make = |folder: &OwnedFd| {
            sys::mknodat(folder, name, kind, mode, 0).and_then(|()| pin(folder, name))
        };
        self.make((parent, name), caller, make).map(drop)
    }

    pub fn make_folder(
        &mut self,
        parent: u64,
        caller: Owner,
        new: MkdirIn,
        name: &[u8],
    ) -> Result<()> {
        let mode = Mode::from_raw_mode(harmless(new.mode, FileType::Directory));
        let make =
            |folder: &OwnedFd| sys::mkdirat(folder, name, mode).and_then(|()| pin(folder, name));
        self.make((parent, name), caller, make).map(drop)
    }

    pub fn create(&mut self, parent: u64, caller: Owner, new: CreateIn, name: &[u8]) -> Result<()> {
        let (wanted, mode) =
            (OFlags::from_bits_retain(new.flags), harmless(new.mode, FileType::RegularFile));
        let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR;
        let make =
            |folder: &OwnedFd| match sys::openat(folder, name, flags, Mode::from_raw_mode(mode)) {
                // The host has just made it. Linux starts over, and checks its permissions.
                Err(Errno::EXIST) if !wanted.contains(OFlags::EXCL) => Err(Errno::STALE),
                other => other,
            };
        let (number, file) = self.make((parent, name), caller, make)?;
        self.nodes.get(number)?.files[1] = Some(file.into());
        self.opened(number, 1, false)
    }

    fn check_one_share(&mut self, numbers: [u64; 2]) -> Result<()> {
        let is_one = self.nodes.writable(numbers[0])? == self.nodes.writable(numbers[1])?;
        is_one.then_some(()).ok_or(Errno::XDEV)
    }

    pub fn link(&mut self, number: u64, parent: u64, name: &[u8]) -> Result<()> {
        self.check_one_share([number, parent])?;
        let ((file, _), folder) = (self.nodes.reach(number)?, self.nodes.folder(parent)?);
        // What it follows is the descriptor's name.
        force(&[&folder], || {
            sys::linkat(CWD, path_of(&file), &folder, name, AtFlags::SYMLINK_FOLLOW)
        })?;
        self.lookup(parent, name).and_then(|entry| self.put(entry))
    }

    pub fn remove(&mut self, parent: u64, name: &[u8], flags: AtFlags) -> Result<()> {
        let folder = self.writable_folder(parent)?;
        force(&[&folder], || sys::unlinkat(&folder, name, flags))
    }

    pub fn rename(
        &mut self,
        parents: [u64; 2],
        names: [&[u8]; 2],
        flags: RenameFlags,
    ) -> Result<()> {
        self.check_one_share(parents)?;
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let folders = [self.nodes.folder(parents[0])?, self.nodes.folder(parents[1])?];
        let [from, to] = &folders;
        force(&[from, to], || sys::renameat_with(from, names[0], to, names[1], flags))?;
        for side in usize::from(!flags.contains(RenameFlags::EXCHANGE))..2 {
            if let Ok(stat) = look(&folders[side], names[side]) {
                self.nodes.locate(parents[side], names[side], &stat)?;
            }
        }
        Ok(())
    }

    pub fn sync_folder(&mut self, number: u64) -> Result<()> {
        sys::fsync(reopen(&self.nodes.folder(number)?, OFlags::RDONLY)?)
    }

    pub fn sync_all(&mut self) -> Result<()> {
        for share in self.nodes.shares.iter().filter(|share| share.writable) {
            if matches!(
                kind(&sys::fstat(&share.root)?),
                FileType::Directory | FileType::RegularFile
            ) {
                sys::syncfs(reopen(&share.root, OFlags::RDONLY)?)?;
            }
        }
        Ok(())
    }
}
