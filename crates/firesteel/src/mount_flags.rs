//! The flags that mount something over a VM's image.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use firesteel_engine::spelling::{tidy, tmpfs};
use firesteel_engine::{CodeDisk, MountSpec};
use firesteel_image::Settings;
use firesteel_proto::ByteSize;
use firesteel_proto::mounts::Tmpfs;

use crate::storage_flags::StorageFlags;

pub const DISK_FORM: &str = "SOURCE:MOUNT[:ro|rw]";

#[derive(clap::Args)]
pub struct MountFlags {
    #[command(flatten)]
    storage: StorageFlags,
    /// Mount an ext4 or EROFS image, or a packed copy of a folder; read-only unless `rw`
    #[arg(long, value_name = DISK_FORM)]
    code_disk: Vec<DiskFlag>,
    /// Mount a folder in RAM. Options: size=, mode=, uid=, gid=, ro, exec, suid, dev
    #[arg(long, value_name = "MOUNT[:OPTIONS]", value_parser = tmpfs)]
    tmpfs: Vec<(String, Tmpfs)>,
    /// Make the root filesystem read-only
    #[arg(long)]
    read_only: bool,
    /// The size of /dev/shm [default: half of the RAM]
    #[arg(long, value_name = "SIZE")]
    shm_size: Option<ByteSize>,
}

impl MountFlags {
    pub fn spec(&self, image: &Settings) -> Result<MountSpec> {
        let mut spec = self.storage.spec()?;
        spec.disks = self.code_disk.iter().map(DiskFlag::store).collect::<Result<_>>()?;
        spec.tmpfs.extend(self.tmpfs.iter().cloned());
        (spec.read_only_root, spec.shm_size) = (self.read_only, self.shm_size);
        spec.add_image_volumes(image.volumes.keys());
        Ok(spec)
    }
}

#[derive(Clone)]
pub struct DiskFlag {
    source: PathBuf,
    target: String,
    writable: bool,
}

impl DiskFlag {
    pub fn store(&self) -> Result<CodeDisk> {
        crate::engine()?.code_disk(&self.source, self.target.clone(), self.writable)
    }
}

impl FromStr for DiskFlag {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.rsplit_once(":/").filter(|(source, _)| !source.is_empty());
        let (source, rest) = parts.context("give a source, a colon and an absolute path")?;
        let (target, mode) = rest.split_once(':').unwrap_or((rest, "ro"));
        let writable = match mode {
            "ro" | "rw" => mode == "rw",
            _ => bail!("a code disk is `ro` or `rw`, not {mode:?}"),
        };
        Ok(Self { source: source.into(), target: tidy(&format!("/{target}")), writable })
    }
}
