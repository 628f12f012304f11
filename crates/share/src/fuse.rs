//! FUSE 7.39 as it is on the wire, by Linux's `include/uapi/linux/fuse.h`. Guest and host have one
//! byte order. A structure that arrives ends here after the last field that is used, unless a name
//! follows it.

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MINOR: u32 = 39;
pub const ROOT: u64 = 1;
pub const MOST_PAGES: u16 = 256;
/// The most bytes that one request reads or writes.
pub const LONGEST_TRANSFER: usize = MOST_PAGES as usize * 4096;
pub const LONGEST_BODY: usize = LONGEST_TRANSFER + size_of::<Transfer>();

pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const READLINK: u32 = 5;
pub const SYMLINK: u32 = 6;
pub const MKNOD: u32 = 8;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const STATFS: u32 = 17;
pub const RELEASE: u32 = 18;
pub const FSYNC: u32 = 20;
pub const FLUSH: u32 = 25;
pub const INIT: u32 = 26;
pub const READDIR: u32 = 28;
pub const OPENDIR: u32 = 27;
pub const RELEASEDIR: u32 = 29;
pub const FSYNCDIR: u32 = 30;
pub const GETLK: u32 = 31;
pub const SETLK: u32 = 32;
pub const SETLKW: u32 = 33;
pub const CREATE: u32 = 35;
pub const INTERRUPT: u32 = 36;
pub const DESTROY: u32 = 38;
pub const BATCH_FORGET: u32 = 42;
pub const FALLOCATE: u32 = 43;
pub const READDIRPLUS: u32 = 44;
pub const RENAME2: u32 = 45;
pub const COPY_FILE_RANGE: u32 = 47;
pub const SYNCFS: u32 = 50;

/// From here on they are ours, between the VMM and the server.
pub const FIRST_PRIVATE: u32 = 1 << 30;
/// Takes a [`Transfer`], and is answered with its open file.
pub const BORROW: u32 = FIRST_PRIVATE;
/// Answered with what [`RESTORE`] takes.
pub const SAVE: u32 = FIRST_PRIVATE + 1;
pub const RESTORE: u32 = FIRST_PRIVATE + 2;

/// The server does not answer these.
pub fn is_posted(opcode: u32) -> bool {
    matches!(opcode, FORGET | BATCH_FORGET | RELEASE | RELEASEDIR)
}

macro_rules! wire {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $kind),* }
    )*};
}

wire! {
    InHeader { len: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, pid: u32, unused: u32 }
    OutHeader { len: u32, error: i32, unique: u64 }
    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16,
        congestion_threshold: u16, max_write: u32, time_gran: u32, max_pages: u16,
        map_alignment: u16, flags2: u32, unused: [u32; 7],
    }
    /// The times are of access, modification and change.
    Attr {
        ino: u64, size: u64, blocks: u64, seconds: [i64; 3], nanos: [u32; 3], mode: u32,
        nlink: u32, uid: u32, gid: u32, rdev: u32, blksize: u32, flags: u32,
    }
    /// The periods are for which the name and the attributes can be cached.
    EntryOut { node: u64, generation: u64, seconds: [u64; 2], nanos: [u32; 2], attr: Attr }
    AttrOut { seconds: u64, nanos: u32, unused: u32, attr: Attr }
    SetattrIn {
        valid: u32, padding: u32, fh: u64, size: u64, lock_owner: u64, seconds: [i64; 3],
        nanos: [u32; 3], mode: u32, unused: u32, uid: u32, gid: u32, padding2: u32,
    }
    MknodIn { mode: u32, rdev: u32, umask: u32, padding: u32 }
    MkdirIn { mode: u32, umask: u32 }
    Rename2In { folder: u64, flags: u32, padding: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    OpenOut { fh: u64, flags: u32, backing_id: u32 }
    /// `fuse_read_in` and `fuse_write_in`.
    Transfer { fh: u64, offset: u64, size: u32, kind: u32, lock_owner: u64, flags: u32, padding: u32 }
    ReleaseIn { fh: u64, flags: u32, release_flags: u32, lock_owner: u64 }
    /// The last byte is `i64::MAX` for all that follows.
    Lock { first: u64, last: u64, kind: u32, pid: u32 }
    LockIn { fh: u64, owner: u64, lock: Lock, flags: u32, padding: u32 }
    WriteOut { size: u32, padding: u32 }
    FsyncIn { fh: u64, flags: u32, padding: u32 }
    FallocateIn { fh: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    CopyIn { fh: u64, offset: u64, to_node: u64, to_fh: u64, to_offset: u64, length: u64 }
    StatfsOut {
        blocks: u64, bfree: u64, bavail: u64, files: u64, ffree: u64, bsize: u32, namelen: u32,
        frsize: u32, unused: [u32; 7],
    }
    /// Its name follows, padded to 8 bytes.
    Dirent { ino: u64, next: u64, length: u32, kind: u32 }
}

impl Transfer {
    /// Whether it belongs at the file's end, wherever that is by now.
    pub fn appends(&self, opcode: u32) -> bool {
        const FROM_PAGE_CACHE: u32 = 1;
        opcode == WRITE
            && self.kind & FROM_PAGE_CACHE == 0
            && self.flags & libc::O_APPEND as u32 != 0
    }
}

/// What is left of a request.
pub struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let value;
        (value, self.0) = T::read_from_prefix(self.0).or(Err(Errno::INVAL))?;
        Ok(value)
    }

    pub fn text(&mut self) -> Result<&'a [u8]> {
        let (text, rest) =
            self.0.split_at(self.0.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?);
        self.0 = &rest[1..];
        Ok(text)
    }

    pub fn name(&mut self) -> Result<&'a [u8]> {
        self.text().and_then(|name| check_name(name).map(|()| name))
    }
}

/// Refuses all that is not one entry of a folder.
pub fn check_name(name: &[u8]) -> Result<()> {
    match name {
        b"" | b"." | b".." => Err(Errno::INVAL),
        _ if name.contains(&b'/') => Err(Errno::INVAL),
        _ if name.len() > 255 => Err(Errno::NAMETOOLONG),
        _ => Ok(()),
    }
}
