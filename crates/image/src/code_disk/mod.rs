//! Code disks: filesystem images that are mounted in a VM, beside its image.

mod pack;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use firesteel_proto::ByteSize;
use firesteel_proto::mounts::{BAY, Format};

use crate::durable;

/// Both formats have their superblock here, and within this length all that is read of it.
const SUPERBLOCK: usize = 1024;

pub struct DiskImage {
    pub file: File,
    pub format: Format,
    pub size: u64,
    /// Whether it has a journal to replay, which takes writing to it.
    needs_recovery: bool,
}

impl DiskImage {
    /// `source` is an ext4 or EROFS image, or a folder to pack.
    pub fn open(source: &Path) -> Result<Self> {
        let open = || {
            let kind = source.metadata()?.file_type();
            if kind.is_dir() {
                let file = tempfile::tempfile()?;
                return pack::pack(source, None, &file).and_then(|()| Self::identify(file));
            }
            ensure!(kind.is_file(), "it is neither a file nor a folder");
            Self::of_file(File::open(source)?)
        };
        open().with_context(|| format!("cannot use {} as a code disk", source.display()))
    }

    pub fn of_file(file: File) -> Result<Self> {
        let image = Self::identify(file)?;
        ensure!(
            !image.needs_recovery,
            "it is mounted, or was not unmounted; `e2fsck` repairs that"
        );
        Ok(image)
    }

    pub fn open_ext4(source: &Path) -> Result<Self> {
        ensure!(source.metadata()?.is_file(), "it is no file");
        let image = Self::identify(File::open(source)?)?;
        ensure!(image.format == Format::Ext4, "it holds EROFS, and a volume is ext4");
        Ok(image)
    }

    /// The fields are in Linux's `fs/erofs/erofs_fs.h` and `filesystems/ext4/super.rst`.
    fn identify(file: File) -> Result<Self> {
        let mut head = [0; SUPERBLOCK];
        file.read_at(&mut head, SUPERBLOCK as u64)?;
        let word = |at: usize| u64::from(u32::from_le_bytes(head.as_chunks().0[at / 4]));
        let (format, blocks, block_bits) = if word(0) == 0xe0f5_e1e2 {
            (Format::Erofs, word(36), word(12) & 0xff)
        } else if word(0x38) & 0xffff == 0xef53 {
            let high = if word(0x60) & 0x80 != 0 { word(0x150) << 32 } else { 0 };
            (Format::Ext4, word(4) | high, 10 + word(0x18))
        } else {
            bail!("it holds no ext4 or EROFS filesystem");
        };
        ensure!((9..=12).contains(&block_bits), "its blocks are not of 512 to 4,096 bytes");
        let (size, length) = (blocks.saturating_mul(1 << block_bits), file.metadata()?.len());
        ensure!(size <= length, "it is cut short: {} of {}", ByteSize(length), ByteSize(size));
        ensure!(size <= BAY.0, "it is larger than the limit of {BAY}");
        let needs_recovery = format == Format::Ext4 && word(0x60) & 0x4 != 0;
        Ok(Self { file, format, size, needs_recovery })
    }
}

/// Makes `output` an EROFS image of `folder`. The same content always gives the same bytes.
pub fn pack_disk(folder: &Path, output: &Path) -> Result<()> {
    let earlier = output.metadata().ok();
    ensure!(earlier.as_ref().is_none_or(|it| it.is_file()), "{} is no file", output.display());
    durable::fill_file(output, |file| pack::pack(folder, earlier.as_ref(), file))
        .with_context(|| format!("cannot pack {} into {}", folder.display(), output.display()))
}
