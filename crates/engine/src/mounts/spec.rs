//! The mounts that a user asks for, and what they come to in the guest.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use firesteel_image::Digest;
use firesteel_proto::ByteSize;
use firesteel_proto::copy::Owner;
use firesteel_proto::mounts::{Content, Format, Mount, Mounts, Remote, Tmpfs};
use firesteel_proto::vmm::{DISK_SLOTS, SHARES_SLOT, SHELF_SLOT};
use firesteel_vmm::slot_name;
use serde::{Deserialize, Serialize};

use super::shelf::Bay;
use crate::spec::check_name;

const MOST_DISKS: usize = 64;
const MOST_TMPFS: usize = 256;
const MOST_SHARES: usize = 256;
const MOST_INLINE: ByteSize = ByteSize::mib(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountSpec {
    pub disks: Vec<CodeDisk>,
    /// Each with its mount point.
    pub tmpfs: Vec<(String, Tmpfs)>,
    pub read_only_root: bool,
    pub shm_size: Option<ByteSize>,
    /// Saved memory knows each of these three by its place in its list.
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    #[serde(default)]
    pub shares: Vec<Share>,
    #[serde(default)]
    pub drives: Vec<Drive>,
    /// Each with its mount point.
    #[serde(default)]
    pub remotes: Vec<(String, Remote)>,
    #[serde(default)]
    pub files: Vec<InlineFile>,
}

/// A read-only file that is on no disk of the guest, and so in no image of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InlineFile {
    pub target: String,
    pub content: Vec<u8>,
    pub owner: Owner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    /// Without one, it is the VM's own, and goes with it.
    pub name: Option<String>,
    pub target: String,
    pub writable: bool,
    /// Whether a new volume starts with what the image has at `target`.
    pub seed: bool,
}

/// A folder or a file of the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    /// Absolute, and without links. It is empty in an imported snapshot.
    pub source: PathBuf,
    pub target: String,
    pub writable: bool,
}

/// A file of the host, as a raw disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drive {
    /// As for a [`Share`].
    pub source: PathBuf,
    pub writable: bool,
    /// Whether the user has allowed others to write it meanwhile.
    pub shared: bool,
}

impl VolumeMount {
    /// The named volume that it changes.
    pub fn writes(&self) -> Option<&str> {
        self.name.as_deref().filter(|_| self.writable)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CodeDisk {
    /// What the user called it. It is never opened again.
    pub source: String,
    /// Of its content.
    pub id: Digest,
    pub format: Format,
    pub target: String,
    pub writable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DiskChange {
    Attach(CodeDisk),
    Swap(CodeDisk),
    /// Either of those.
    Put(CodeDisk),
    Detach(String),
}

impl MountSpec {
    /// Gives each of an image's VOLUME paths a volume, unless another mount has its content.
    pub fn add_image_volumes<'a>(&mut self, paths: impl Iterator<Item = &'a String>) {
        for path in paths {
            let names = firesteel_tar::components(path.as_bytes());
            let target = String::from_iter(
                names.iter().map(|name| format!("/{}", String::from_utf8_lossy(name))),
            );
            let is_taken = self.targets().any(|other| *other == target)
                || self.disks.iter().any(|disk| Path::new(&target).starts_with(&disk.target));
            if !is_taken && check_target(&target).is_ok() {
                self.volumes.push(VolumeMount { name: None, target, writable: true, seed: true });
            }
        }
    }

    fn targets(&self) -> impl Iterator<Item = &String> {
        (self.disks.iter().map(|disk| &disk.target))
            .chain(self.tmpfs.iter().map(|(target, _)| target))
            .chain(self.volumes.iter().map(|volume| &volume.target))
            .chain(self.shares.iter().map(|share| &share.target))
            .chain(self.remotes.iter().map(|(target, _)| target))
            .chain(self.files.iter().map(|file| &file.target))
    }

    /// Each file and folder of the host, and whether it can be changed.
    pub(crate) fn host_paths(&self) -> impl Iterator<Item = (&Path, bool)> {
        let shares = self.shares.iter().map(|share| (&*share.source, share.writable));
        shares.chain(self.drives.iter().map(|drive| (&*drive.source, drive.writable)))
    }

    pub(crate) fn writable_paths(&self) -> impl Iterator<Item = &Path> {
        self.host_paths().filter_map(|(path, writable)| writable.then_some(path))
    }

    /// Whether the guest caches writes to something that stays when the VM is removed.
    pub(crate) fn outlive(&self) -> bool {
        self.volumes.iter().any(|volume| volume.writes().is_some())
            || self.drives.iter().any(|drive| drive.writable)
    }

    pub(crate) fn drive_slots(&self) -> Range<u8> {
        DISK_SLOTS.start..DISK_SLOTS.start + self.drives.len() as u8
    }

    pub(crate) fn volume_slots(&self) -> Range<u8> {
        self.drive_slots().end..self.drive_slots().end + self.volumes.len() as u8
    }

    /// The index of the volume at a mount point.
    pub(crate) fn volume_at(&self, target: &str) -> Result<usize> {
        let index =
            self.volumes.iter().position(|volume| Path::new(&volume.target) == Path::new(target));
        index.with_context(|| format!("{target} has no volume; `firesteel inspect` lists them"))
    }

    pub(crate) fn apply(&mut self, change: &DiskChange) -> Result<()> {
        let (target, new) = match change {
            DiskChange::Attach(disk) | DiskChange::Swap(disk) | DiskChange::Put(disk) => {
                (&disk.target, Some(disk.clone()))
            }
            DiskChange::Detach(target) => (target, None),
        };
        let old = self.disks.iter().position(|disk| Path::new(&disk.target) == Path::new(target));
        match (change, old) {
            (DiskChange::Attach(_), Some(_)) => {
                bail!("{target} has a code disk already; `firesteel disk swap` replaces it")
            }
            (DiskChange::Swap(_) | DiskChange::Detach(_), None) => {
                bail!("{target} has no code disk; `firesteel inspect` lists them")
            }
            (_, Some(at)) => drop(self.disks.splice(at..=at, new)),
            (_, None) => self.disks.extend(new),
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(self.disks.len() <= MOST_DISKS, "a VM has at most {MOST_DISKS} code disks");
        ensure!(self.tmpfs.len() <= MOST_TMPFS, "a VM has at most {MOST_TMPFS} tmpfs mounts");
        let mut sizes = self.tmpfs.iter().map(|(_, tmpfs)| tmpfs.size).chain([self.shm_size]);
        ensure!(sizes.all(|size| size != Some(ByteSize(0))), "a tmpfs needs a size above 0");
        ensure!(
            self.shares.len() <= MOST_SHARES,
            "a VM has at most {MOST_SHARES} shared folders and files"
        );
        let inline: usize = self.files.iter().map(|file| file.content.len()).sum();
        ensure!(
            inline as u64 <= MOST_INLINE.0,
            "a VM's secrets and configs can have at most {MOST_INLINE} together"
        );
        let most = DISK_SLOTS.len();
        ensure!(
            self.volumes.len() + self.drives.len() <= most,
            "a VM has at most {most} volumes and drives together"
        );
        let names = Vec::from_iter(self.volumes.iter().flat_map(|volume| &volume.name));
        for (index, name) in names.iter().enumerate() {
            check_name("volume name", name)?;
            ensure!(!names[..index].contains(name), "the volume {name} is given twice");
        }
        let targets = Vec::from_iter(self.targets());
        for (index, target) in targets.iter().enumerate() {
            check_target(target)?;
            ensure!(!targets[..index].contains(target), "{target} is given two mounts");
            let holds = |disk: &&CodeDisk| {
                disk.target != **target && Path::new(target).starts_with(&disk.target)
            };
            if let Some(disk) = self.disks.iter().find(holds) {
                bail!(
                    "{target} is within the code disk at {}, and a swap would lose it",
                    disk.target
                );
            }
        }
        Ok(())
    }

    /// `user` is the workload's.
    pub(crate) fn in_guest(&self, bays: &[Bay], user: Option<&str>) -> Result<Mounts> {
        let mut list = Vec::from_iter(self.tmpfs.iter().map(|(target, tmpfs)| Mount {
            target: target.clone(),
            content: Content::Tmpfs(*tmpfs),
        }));
        for CodeDisk { id, format, target, writable, .. } in &self.disks {
            let bay = bays.iter().find(|bay| bay.disk == *id);
            let bay = bay.with_context(|| format!("the code disk for {target} is missing"))?.number;
            let place = crc32fast::hash(target.as_bytes());
            let changes = writable.then(|| format!("{}-{place:08x}", id.hex()));
            let content = Content::Disk { bay, format: *format, changes };
            list.push(Mount { target: target.clone(), content });
        }
        for (slot, &VolumeMount { ref target, writable, seed, .. }) in
            self.volume_slots().zip(&self.volumes)
        {
            let content = Content::Volume { slot: slot_name(slot), writable, seed };
            list.push(Mount { target: target.clone(), content });
        }
        for (number, &Share { ref target, writable, .. }) in self.shares.iter().enumerate() {
            list.push(Mount {
                target: target.clone(),
                content: Content::Share { number, writable },
            });
        }
        let remotes =
            self.remotes.iter().cloned().map(|(target, it)| (target, Content::Remote(it)));
        let files =
            self.files.iter().cloned().map(|it| (it.target, Content::File(it.content, it.owner)));
        list.extend(remotes.chain(files).map(|(target, content)| Mount { target, content }));
        list.sort_by_key(|mount| mount.target.len());
        Ok(Mounts {
            list,
            shelf: (!self.disks.is_empty()).then(|| slot_name(SHELF_SLOT)),
            shares: (!self.shares.is_empty()).then(|| slot_name(SHARES_SLOT)),
            drives: self.drive_slots().map(slot_name).collect(),
            user: user.unwrap_or_default().into(),
            outlive: self.outlive(),
            read_only_root: self.read_only_root,
            shm_size: self.shm_size,
        })
    }
}

fn check_target(target: &str) -> Result<()> {
    let is_name = |name: &str| !["", ".", ".."].contains(&name) && !name.contains(char::is_control);
    ensure!(
        target.strip_prefix('/').is_some_and(|names| names.split('/').all(is_name)),
        "{target:?} is no mount point; give an absolute path below the root, without `..`"
    );
    let is_kernels = ["/proc", "/sys"].iter().any(|own| Path::new(target).starts_with(own));
    ensure!(!is_kernels && target != "/dev", "nothing can be mounted on {target}");
    Ok(())
}
