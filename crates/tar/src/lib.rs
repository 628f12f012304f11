//! The tar format (ustar, pax and GNU, with sparse files in all their forms), and the way between
//! tars and folders. The guest's agent holds this code too, so it stays small.

#[cfg(any(test, fuzzing))]
pub mod hostile;
mod pack;
mod pax;
mod read;
mod unpack;
mod walk;
mod write;

use std::ops::Range;

pub use pack::Packer;
pub use read::{Allowance, Reader};
pub use unpack::{Rules, unpack};
pub use walk::{Member, Walk};
pub use write::header;

pub const RECORD: u64 = 512;

/// In a layer, what starts the name of a deleted path, and the name that empties a folder.
pub const WHITEOUT: &[u8] = b".wh.";
pub const OPAQUE: &[u8] = b".wh..wh..opq";

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

impl Entry {
    /// Refuses a real file that a layer would take for a whiteout.
    pub fn check_for_layer(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            !components(&self.path).last().is_some_and(|name| name.starts_with(WHITEOUT)),
            "{}: an image cannot hold a name that starts with .wh.",
            shown(&self.path)
        );
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    File(Content),
    Folder,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Character(Device),
    Block(Device),
    Fifo,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

impl Kind {
    /// How overlayfs marks a deleted path.
    pub const DELETED: Self = Self::Character(Device { major: 0, minor: 0 });
}

/// A file's size, and the ascending parts of it that follow its header. The rest is zero.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    pub size: u64,
    pub parts: Vec<Range<u64>>,
}

impl Content {
    pub fn whole(size: u64) -> Self {
        Self { size, parts: std::iter::once(0..size).collect() }
    }

    /// The count of bytes that follow the header.
    pub fn packed(&self) -> u64 {
        self.parts.iter().map(|part| part.end - part.start).sum()
    }
}

/// An extended attribute's name and value.
pub type Xattr = (Vec<u8>, Vec<u8>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes {
    /// Permissions, with the setuid, setgid and sticky bits.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: i64,
    pub mtime_nanos: u32,
    pub xattrs: Box<[Xattr]>,
}

/// The count of zeros that follow this many bytes of content.
pub fn padding(length: u64) -> usize {
    (length.wrapping_neg() % RECORD) as usize
}

/// A path or link target, as an error message shows it.
pub fn shown(path: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&path[..path.len().min(300)]))
}

/// The names along a path, with `.` and `..` resolved as text. `..` stops at the root.
pub fn components(path: &[u8]) -> Vec<&[u8]> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names
}
