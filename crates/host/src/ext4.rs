//! Formats an empty ext4 filesystem, by the kernel's `Documentation/filesystems/ext4`.
//!
//! Every group but the first and the last is marked as uninitialised, so all that is written is 32
//! bytes for each 128 MiB, and ten blocks. The backups of the superblock get their places, which
//! Linux needs to grow a mounted filesystem, and are not written.

use std::io::{Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};
use firesteel_proto::ByteSize;
use rustix::time::{ClockId, clock_gettime};

pub const MIN_SIZE: ByteSize = ByteSize::mib(16);
/// Block numbers have 32 bits.
pub const MAX_SIZE: ByteSize = ByteSize::gib(15 << 10);

const BLOCK: u32 = 4096;
const GROUP_BLOCKS: u32 = 8 * BLOCK;
const DESCRIPTOR: u32 = 32;
const INODE: u32 = 256;
const ROOT_INODE: u32 = 2;
const JOURNAL_INODE: u32 = 8;
/// The first inode that is not reserved, and so the count of those in use.
const LOST_INODE: u32 = 11;

/// has_journal, ext_attr, dir_index.
const COMPAT: u32 = 0x4 | 0x8 | 0x20;
/// filetype, extents.
const INCOMPAT: u32 = 0x2 | 0x40;
/// sparse_super, large_file, huge_file, uninit_bg, dir_nlink, extra_isize.
const RO_COMPAT: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;

/// Formats the first `size` bytes of `device`, which must read as zeros.
pub fn format(mut device: impl Write + Seek, size: u64) -> Result<()> {
    ensure!(
        (MIN_SIZE..=MAX_SIZE).contains(&ByteSize(size)),
        "a disk must be between {MIN_SIZE} and {MAX_SIZE}, not {}",
        ByteSize(size)
    );
    let layout = Layout::new((size / u64::from(BLOCK)) as u32);
    let mut write = |block: u32, record: Record| {
        device.seek(SeekFrom::Start(u64::from(block) * u64::from(BLOCK)))?;
        device.write_all(&record.0)
    };
    let written = layout.records().into_iter().try_for_each(|(block, record)| write(block, record));
    written.and_then(|()| device.flush()).context("cannot format the disk")
}

/// Whole blocks, filled in by offset.
struct Record(Vec<u8>);

impl Record {
    fn new(blocks: u32) -> Self {
        Self(vec![0; (blocks * BLOCK) as usize])
    }

    fn bytes(&mut self, at: u32, bytes: &[u8]) -> &mut Self {
        self.0[at as usize..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn u16(&mut self, at: u32, value: u32) -> &mut Self {
        self.bytes(at, &value.to_le_bytes()[..2])
    }

    fn u32(&mut self, at: u32, value: u32) -> &mut Self {
        self.bytes(at, &value.to_le_bytes())
    }

    /// A bitmap in which only `used..count` is free.
    fn bitmap(used: u32, count: u32) -> Self {
        let mut bitmap = Self::new(1);
        for bit in (0..used).chain(count..8 * BLOCK) {
            bitmap.0[bit as usize / 8] |= 1 << (bit % 8);
        }
        bitmap
    }

    fn folder(entries: &[(u32, &str)]) -> Self {
        let mut folder = Self::new(1);
        for (index, &(inode, name)) in entries.iter().enumerate() {
            let at = 12 * index as u32;
            let length = if index + 1 < entries.len() { 12 } else { BLOCK - at };
            folder.u32(at, inode).u16(at + 4, length).bytes(at + 6, &[name.len() as u8, 2]);
            folder.bytes(at + 8, name.as_bytes());
        }
        folder
    }
}

/// Each group starts with its block bitmap, inode bitmap and inode table. In some, the superblock
/// and the descriptors come before those. In group 0 the two folders and the journal come after.
struct Layout {
    blocks: u32,
    groups: u32,
    group_inodes: u32,
    journal_blocks: u32,
    uuid: [u8; 16],
    now: u32,
}

impl Layout {
    fn new(mut blocks: u32) -> Self {
        // One inode for each 8 KiB, which is about what a tree of source packages needs.
        let group_inodes = (blocks.min(GROUP_BLOCKS) / 2).next_multiple_of(BLOCK / INODE);
        // A last group with no room beside its own tables is left out.
        let descriptors = blocks / GROUP_BLOCKS * DESCRIPTOR / BLOCK;
        if blocks % GROUP_BLOCKS < group_inodes / (BLOCK / INODE) + descriptors + 64 {
            blocks -= blocks % GROUP_BLOCKS;
        }
        Self {
            blocks,
            groups: blocks.div_ceil(GROUP_BLOCKS),
            group_inodes,
            journal_blocks: (blocks / 64).clamp(1024, 16384),
            uuid: firesteel_proto::random(),
            // The clock of time(2). By the finer one, e2fsck could find this in its future.
            now: clock_gettime(ClockId::RealtimeCoarse).tv_sec as u32,
        }
    }

    fn descriptor_blocks(&self) -> u32 {
        (self.groups * DESCRIPTOR).div_ceil(BLOCK)
    }

    fn block_bitmap(&self, group: u32) -> u32 {
        let is_power = |base: u32| base.pow(group.ilog(base)) == group;
        let has_superblock = group == 0 || [3, 5, 7].into_iter().any(is_power);
        group * GROUP_BLOCKS + if has_superblock { 1 + self.descriptor_blocks() } else { 0 }
    }

    fn first_data(&self, group: u32) -> u32 {
        self.block_bitmap(group) + 2 + self.group_inodes / (BLOCK / INODE)
    }

    /// How many of the group's blocks are in use, and how many it has.
    fn usage(&self, group: u32) -> (u32, u32) {
        let start = group * GROUP_BLOCKS;
        let files = if group == 0 { 2 + self.journal_blocks } else { 0 };
        (self.first_data(group) + files - start, (self.blocks - start).min(GROUP_BLOCKS))
    }

    fn records(&self) -> Vec<(u32, Record)> {
        let (root, lost, journal) = [0, 1, 2].map(|index| self.first_data(0) + index).into();
        let mut inodes = Record::new(1);
        self.inode(&mut inodes, ROOT_INODE, 0o040755, 3, root, 1);
        self.inode(&mut inodes, LOST_INODE, 0o040700, 2, lost, 1);
        self.inode(&mut inodes, JOURNAL_INODE, 0o100600, 1, journal, self.journal_blocks);
        let top = [(ROOT_INODE, "."), (ROOT_INODE, ".."), (LOST_INODE, "lost+found")];
        let mut records = vec![
            (0, self.superblock(&inodes)),
            (1, self.descriptors()),
            (self.block_bitmap(0) + 1, Record::bitmap(LOST_INODE, self.group_inodes)),
            (self.block_bitmap(0) + 2, inodes),
            (root, Record::folder(&top)),
            (lost, Record::folder(&[(LOST_INODE, "."), (ROOT_INODE, "..")])),
            (journal, self.journal()),
        ];
        for group in (0..self.groups).filter(|&group| self.has_block_bitmap(group)) {
            let (used, count) = self.usage(group);
            records.push((self.block_bitmap(group), Record::bitmap(used, count)));
        }
        records
    }

    fn has_block_bitmap(&self, group: u32) -> bool {
        group == 0 || group == self.groups - 1
    }

    /// An inode whose data is one extent.
    fn inode(
        &self,
        table: &mut Record,
        number: u32,
        mode: u32,
        links: u32,
        start: u32,
        count: u32,
    ) {
        const USES_EXTENTS: u32 = 0x80000;
        let at = (number - 1) * INODE;
        table.u16(at, mode).u32(at + 0x4, count * BLOCK).u16(at + 0x1a, links);
        table.u32(at + 0x8, self.now).u32(at + 0xc, self.now).u32(at + 0x10, self.now);
        table.u32(at + 0x1c, count * (BLOCK / 512)).u32(at + 0x20, USES_EXTENTS);
        // The extent header (magic, entries, room), the extent, and i_extra_isize.
        table.u16(at + 0x28, 0xf30a).u16(at + 0x2a, 1).u16(at + 0x2c, 4);
        table.u16(at + 0x38, count).u32(at + 0x3c, start).u16(at + 0x80, 32);
    }

    fn superblock(&self, inodes: &Record) -> Record {
        let free = (0..self.groups).map(|group| self.usage(group)).map(|(used, all)| all - used);
        let inode_count = self.groups * self.group_inodes;
        let mut block = Record::new(1);
        for (at, value) in [
            (0x0, inode_count),
            (0x4, self.blocks),
            (0xc, free.sum()),
            (0x10, inode_count - LOST_INODE),
            (0x18, BLOCK.ilog2() - 10), // s_log_block_size
            (0x1c, BLOCK.ilog2() - 10), // s_log_cluster_size
            (0x20, GROUP_BLOCKS),       // s_blocks_per_group
            (0x24, GROUP_BLOCKS),       // s_clusters_per_group
            (0x28, self.group_inodes),  // s_inodes_per_group
            (0x30, self.now),           // s_wtime
            (0x34, 0xffff << 16),       // s_max_mnt_count: no periodic check
            (0x38, 0xef53 | 1 << 16),   // s_magic; s_state: clean
            (0x3c, 2),                  // s_errors: remount read-only
            (0x40, self.now),           // s_lastcheck
            (0x4c, 1),                  // s_rev_level
            (0x54, LOST_INODE),         // s_first_ino
            (0x58, INODE),              // s_inode_size
            (0x5c, COMPAT),
            (0x60, INCOMPAT),
            (0x64, RO_COMPAT),
            (0xe0, JOURNAL_INODE),
            (0xfc, 1 | 1 << 8), // s_def_hash_version: half MD4; s_jnl_backup_type
            (0x100, 0x4 | 0x8), // s_default_mount_opts: user_xattr, acl
            (0x108, self.now),  // s_mkfs_time
            (0x14c, self.journal_blocks * BLOCK), // the end of s_jnl_blocks: the journal's size
            (0x15c, 32 | 32 << 16), // s_min_extra_isize; s_want_extra_isize
            (0x160, 2),         // s_flags: unsigned hashes of names
        ] {
            block.u32(1024 + at, value);
        }
        let journal_extents = &inodes.0[((JOURNAL_INODE - 1) * INODE + 0x28) as usize..][..60];
        block.bytes(1024 + 0x10c, journal_extents);
        // s_uuid and s_hash_seed.
        block.bytes(1024 + 0x68, &self.uuid).bytes(1024 + 0xec, &self.uuid);
        block
    }

    fn descriptors(&self) -> Record {
        const INODE_UNINIT: u32 = 1;
        const BLOCK_UNINIT: u32 = 2;
        const INODE_ZEROED: u32 = 4;
        let mut table = Record::new(self.descriptor_blocks());
        let seed = crc16(!0, &self.uuid);
        for group in 0..self.groups {
            let (at, bitmap) = (group * DESCRIPTOR, self.block_bitmap(group));
            let (used, count) = self.usage(group);
            let (taken, folders, flags) =
                if group == 0 { (LOST_INODE, 2, 0) } else { (0, 0, INODE_UNINIT) };
            let flags = flags | if self.has_block_bitmap(group) { 0 } else { BLOCK_UNINIT };
            let free_inodes = self.group_inodes - taken;
            table.u32(at, bitmap).u32(at + 0x4, bitmap + 1).u32(at + 0x8, bitmap + 2);
            table.u16(at + 0xc, count - used).u16(at + 0xe, free_inodes).u16(at + 0x10, folders);
            table.u16(at + 0x12, flags | INODE_ZEROED).u16(at + 0x1c, free_inodes);
            let sum = crc16(crc16(seed, &group.to_le_bytes()), &table.0[at as usize..][..0x1e]);
            table.u16(at + 0x1e, sum.into());
        }
        table
    }

    /// The superblock of an empty journal, which is big-endian.
    fn journal(&self) -> Record {
        let mut block = Record::new(1);
        // Magic, type, 0; block size, length, first block, first sequence number.
        let head = [0xc03b_3998, 4, 0, BLOCK, self.journal_blocks, 1, 1].map(u32::to_be_bytes);
        block.bytes(0, head.as_flattened()).bytes(0x30, &self.uuid);
        block.bytes(0x40, &1u32.to_be_bytes()); // s_nr_users
        block
    }
}

/// Linux's `crc16`: the polynomial 0x8005, reflected.
fn crc16(start: u16, bytes: &[u8]) -> u16 {
    let shift = |crc: u16, _| (crc >> 1) ^ ((crc & 1) * 0xa001);
    bytes.iter().fold(start, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), shift))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Gives the bytes that the formatted disk takes.
    fn passes_e2fsck(size: u64) -> u64 {
        let disk = tempfile::NamedTempFile::new().unwrap();
        disk.as_file().set_len(size).unwrap();
        format(disk.as_file(), size).unwrap();
        let check = Command::new("/sbin/e2fsck").arg("-fn").arg(disk.path()).output().unwrap();
        let report = String::from_utf8_lossy(&check.stdout);
        // Five passes and a summary; anything more is a complaint.
        assert!(check.status.success() && report.lines().count() == 6, "{size}: {check:?}");
        disk.as_file().metadata().unwrap().blocks() * 512
    }

    #[test]
    fn disks_of_every_scale_are_valid_and_nearly_all_hole() {
        for mib in [16, 127, 128, 129, 132, 133, 256, 389, 645, 10 << 10, 1 << 20] {
            assert!(passes_e2fsck(mib << 20) <= (64 << 10) + mib / 4, "{mib} MiB");
        }
    }

    #[test]
    fn sizes_out_of_range_are_refused_before_any_write() {
        for size in [0, MIN_SIZE.0 - 1, MAX_SIZE.0 + 1, u64::MAX] {
            let mut device = std::io::Cursor::new(Vec::new());
            assert!(format(&mut device, size).unwrap_err().to_string().contains("16 MiB"));
            assert!(device.get_ref().is_empty());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 40, ..Default::default() })]

        #[test]
        fn odd_sizes_are_valid(size in MIN_SIZE.0..600 << 20) {
            passes_e2fsck(size);
        }
    }
}
