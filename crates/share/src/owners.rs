//! Whom the guest sees as the owner of a file.
//!
//! Root's server keeps real owners. Any other can give no file away, so the user's files show as the
//! workload's, or as those of the owner in an extended attribute. Other users' show as nobody's.

use std::os::fd::OwnedFd;

use rustix::fs::{self as sys, AtFlags, FileType, Gid, Stat, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use crate::place::{force, kind, path_of};

const ATTRIBUTE: &str = "user.firesteel.owner";
const NOBODY: Owner = [65534; 2];

/// A user and a group.
pub type Owner = [u32; 2];

pub struct Owners {
    /// The host's user.
    pub user: u32,
    pub workload: Owner,
}

/// Linux has `user` attributes only for these.
fn takes_attributes(stat: &Stat) -> bool {
    matches!(kind(stat), FileType::RegularFile | FileType::Directory)
}

impl Owners {
    /// The owner that was noted for `file`, or for the entry `name` of it.
    pub fn noted(&self, stat: &Stat, file: &OwnedFd, name: Option<&[u8]>) -> Option<Owner> {
        if self.user == 0 || stat.st_uid != self.user || !takes_attributes(stat) {
            return None;
        }
        let mut text = [0; 24];
        let length = match name {
            Some(name) => {
                sys::lgetxattr([path_of(file).as_bytes(), name].join(&b'/'), ATTRIBUTE, &mut text)
            }
            None => sys::getxattr(path_of(file), ATTRIBUTE, &mut text),
        };
        let (uid, gid) = str::from_utf8(&text[..length.ok()?]).ok()?.split_once(':')?;
        Some([uid.parse().ok()?, gid.parse().ok()?]).filter(|ids| !ids.contains(&u32::MAX))
    }

    pub fn shown(&self, stat: &Stat, noted: Option<Owner>) -> Owner {
        match self.user {
            0 => [stat.st_uid, stat.st_gid],
            user if user == stat.st_uid => noted.unwrap_or(self.workload),
            _ => NOBODY,
        }
    }

    /// Whether a file that the server has just made needs no more to show as `owner`'s.
    pub fn is_usual(&self, owner: Owner) -> bool {
        owner == if self.user == 0 { [0, 0] } else { self.workload }
    }

    /// Returns the new note. Where the host cannot store that, it lasts while the guest caches the file.
    pub fn give(
        &self,
        file: &OwnedFd,
        stat: &Stat,
        owner @ [uid, gid]: Owner,
    ) -> Result<Option<Owner>> {
        if owner.contains(&u32::MAX) {
            return Err(Errno::INVAL);
        }
        if self.user == 0 {
            let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
            return sys::chownat(file, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)
                .map(|()| None);
        }
        if stat.st_uid != self.user {
            return Err(Errno::PERM);
        }
        let (path, note) = (path_of(file), Some(owner).filter(|owner| *owner != self.workload));
        let write = || match note {
            _ if !takes_attributes(stat) => Ok(()),
            Some(_) => sys::setxattr(
                &path,
                ATTRIBUTE,
                format!("{uid}:{gid}").as_bytes(),
                XattrFlags::empty(),
            ),
            None => sys::removexattr(&path, ATTRIBUTE),
        };
        match force(&[file], write) {
            Ok(()) | Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(note),
            Err(errno) => Err(errno),
        }
    }
}
