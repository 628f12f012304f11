//! Reading folders.
//!
//! Entries come in the order of their names' hashes, and a hash is the offset to go on from. So a
//! reader misses none that stays and sees none twice, whatever changes meanwhile, even across a restore.

use std::mem::MaybeUninit;

use rustix::fs::{FileType, OFlags, RawDir, fstat};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::fuse::{Dirent, EntryOut, LONGEST_TRANSFER, ROOT, Transfer, check_name};
use crate::place::{force, reopen};
use crate::server::Server;

/// How deep a walk of a tree can go before a folder has to be read again.
const MOST_LISTINGS: usize = 16;

pub struct Listing {
    folder: u64,
    entries: Vec<(Dirent, Box<[u8]>)>,
}

/// FNV-1a, as a positive offset after those of `.` and `..`.
fn offset(name: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    match name {
        b"." | b".." => name.len() as u64,
        _ => (name.iter().fold(0xcbf2_9ce4_8422_2325, step) >> 2) + 3,
    }
}

impl Server {
    fn read_folder(&mut self, number: u64) -> Result<Listing> {
        let (folder, may_force) = (self.nodes.folder(number)?, self.nodes.writable(number).is_ok());
        let open = || reopen(&folder, OFlags::RDONLY | OFlags::DIRECTORY);
        let opened = if may_force { force(&[&folder], open)? } else { open()? };
        let (device, mut buffer) = (fstat(&opened)?.st_dev, [MaybeUninit::uninit(); 32 << 10]);
        let (mut found, mut entries) = (RawDir::new(opened, &mut buffer), Vec::new());
        while let Some(entry) = found.next().transpose()? {
            let (name, ino) =
                (entry.file_name().to_bytes(), self.inode_number(device, entry.ino()));
            let kind = Some(entry.file_type()).filter(|&kind| kind != FileType::Unknown);
            let kind = kind.map_or(0, |kind| kind.as_raw_mode() >> 12);
            entries.push((
                Dirent { ino, next: offset(name), length: name.len() as u32, kind },
                name.into(),
            ));
        }
        entries.sort_unstable_by_key(|(entry, _)| entry.next);
        Ok(Listing { folder: number, entries })
    }

    /// With `plus`, each entry is looked up too.
    pub fn list(
        &mut self,
        number: u64,
        Transfer { offset, size, .. }: Transfer,
        plus: bool,
    ) -> Result<()> {
        if number == ROOT {
            return Err(Errno::ACCESS);
        }
        let known = self.listings.iter().position(|listing| listing.folder == number);
        let known = known.and_then(|index| self.listings.remove(index)).filter(|_| offset > 0);
        let listing = known.map_or_else(|| self.read_folder(number), Ok)?;
        let rest =
            &listing.entries[listing.entries.partition_point(|(entry, _)| entry.next <= offset)..];
        let end = self.answer.len() + LONGEST_TRANSFER.min(size as usize);
        for (entry, name) in rest {
            let length = size_of::<Dirent>() + name.len().next_multiple_of(8);
            let next = self.answer.len() + length + if plus { size_of::<EntryOut>() } else { 0 };
            if next > end {
                break;
            }
            if plus {
                // Node 0 stands for an entry without attributes.
                let found = check_name(name).and_then(|()| self.lookup(number, name));
                self.put(found.unwrap_or_default())?;
            }
            self.answer.extend(entry.as_bytes());
            self.answer.extend(name);
            self.answer.resize(next, 0);
        }
        if !rest.is_empty() {
            self.listings.push_back(listing);
            self.listings.drain(..self.listings.len().saturating_sub(MOST_LISTINGS));
        }
        Ok(())
    }
}
