//! A volume's filesystem.
//!
//! The workload sees only its folder `_data`, and so no `lost+found`. That folder appears whole, by
//! one rename. A filesystem from elsewhere, which has its files at the top, is shown as it is.

use std::fs::{self, File};
use std::io::{BufReader, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, chown};
use std::path::Path;

use anyhow::{Context, Result};
use firesteel_proto::agent::CHUNK;
use firesteel_proto::copy::Cargo;
use firesteel_tar::{Packer, Rules, Walk, unpack};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::mount::MountFlags;

use crate::accounts::User;
use crate::rootfs::{Disk, path_of};
use crate::{boot, devices, ext4};

const DATA: &str = "_data";
const NEW: &str = "_new";
/// ext4 leaves out a last group that is too small to be of use.
const SLACK: u64 = 8 << 20;

pub struct Volume {
    pub slot: String,
    device: File,
    /// Where it is mounted, outside the workload's root.
    place: String,
    pub top: File,
}

impl Volume {
    pub fn mount(slot: &str, disk: &Disk) -> Result<Self> {
        let (device, node) = devices::open_disk(slot, &disk.dev())?;
        let place = format!("{}/volumes/{slot}", disk.outside());
        let options = c"discard,noinit_itable,no_prefetch_block_bitmaps";
        boot::mount(&node, &place, "ext4", MountFlags::empty(), options)?;
        let volume = Self { slot: slot.into(), device, top: File::open(&place)?, place };
        // One that cannot grow is still of use, and the next start tries again.
        let _ = volume.grow(0);
        Ok(volume)
    }

    /// Fills the device, once that has at least `size` bytes.
    pub fn grow(&self, size: u64) -> Result<()> {
        let measure = || (&self.device).seek(SeekFrom::End(0)).ok().filter(|&now| now >= size);
        let room = measure().map_or_else(|| devices::wait_for("the room", measure), Ok)?;
        // s_blocks_count_lo and s_log_block_size
        let mut head = [0; 28];
        self.device.read_exact_at(&mut head, 1024)?;
        let word = |index: usize| u32::from_le_bytes(head.as_chunks().0[index]);
        let (blocks, bits) = (u64::from(word(1)), 10 + word(6).min(6));
        if room > (blocks << bits) + SLACK {
            ext4::resize(&self.top, room >> bits).context("Linux cannot grow the filesystem")?;
        }
        Ok(())
    }

    /// The path of the folder to show. A new one is a copy of `seed` in the image, or else `user`'s.
    pub fn data(
        &self,
        disk: &Disk,
        seed: Option<&str>,
        user: impl Fn() -> Result<User>,
    ) -> Result<String> {
        let [data, new] = [DATA, NEW].map(|name| format!("{}/{name}", self.place));
        for entry in fs::read_dir(&self.place)? {
            let name = entry?.file_name();
            if ![DATA, NEW, "lost+found"].iter().any(|own| name == *own) {
                return Ok(self.place.clone());
            }
        }
        if fs::exists(&data)? {
            return Ok(data);
        }
        if fs::exists(&new)? {
            fs::remove_dir_all(&new)?;
        }
        let open = |path| {
            openat2(disk.image(), path, OFlags::DIRECTORY, Mode::empty(), ResolveFlags::IN_ROOT)
                .ok()
        };
        if let Some(source) = seed.and_then(open) {
            let tar = Packer::new(Walk::new(format!("{}/.", path_of(&source)).into(), "."));
            let rules = Rules { trusted: true, keep_owners: true, owner: None };
            unpack(
                &mut BufReader::with_capacity(CHUNK, tar),
                Path::new(&new),
                &Cargo::Content,
                rules,
            )
            .context("cannot copy the image's files to it")?;
            // Otherwise a power cut could leave the new name with files that are empty.
            rustix::fs::syncfs(&self.top)?;
        } else {
            let user = user()?;
            fs::create_dir(&new)?;
            chown(&new, Some(user.uid), Some(user.gid))?;
        }
        fs::rename(new, &data)?;
        Ok(data)
    }
}
