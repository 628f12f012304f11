//! Layers as files in a folder.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};
use firesteel_layers::{Disk, Layer, Stack};
use firesteel_net::gateway::Resolved;
use firesteel_proto::ByteSize;
use firesteel_proto::channel::Handle;
use firesteel_proto::vmm::{Device, Shape, Size, Tops};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::folder::{Folder, io_kind};
use crate::mounts::shelf::Bay;
use crate::seal::seal;
use crate::state::random_hex;

const LAYER: &str = ".layer";
const MACHINE: &str = ".machine";
/// A stack this deep has its upper layers merged.
const DEEPEST: usize = 12;

/// The name of a layer or of a machine's state. It is the same in every folder that has the file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct FileName(String);

impl TryFrom<String> for FileName {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        let stem = name.strip_suffix(LAYER).or(name.strip_suffix(MACHINE));
        let hex = |stem: &str| stem.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(stem.is_some_and(hex), "{name:?} is not a layer's name");
        Ok(Self(name))
    }
}

impl FileName {
    pub fn is_machine(&self) -> bool {
        self.0.ends_with(MACHINE)
    }
}

impl std::ops::Deref for FileName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// The files of one VM or snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layers {
    pub memory: Option<Memory>,
    /// Lowest first. In a VM, the last is its private top. All others are sealed.
    pub disk: Vec<FileName>,
    /// The code disks. Each is one sealed layer.
    #[serde(default)]
    pub code: Vec<Bay>,
    /// For each of the spec's volumes. One that has no files is yet to be made, or is a named
    /// volume that its own folder holds.
    #[serde(default)]
    pub volumes: Vec<Pile>,
}

/// A volume's layers, which are in order as those of [`Layers::disk`] are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pile {
    pub size: ByteSize,
    pub files: Vec<FileName>,
}

/// A saved machine, apart from its disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub shape: Shape,
    pub size: Size,
    /// The versions of the agent's protocol and of the image's layout that the guest relies on.
    pub agent: u32,
    pub image_format: u32,
    /// The state of the vCPUs and devices.
    pub machine: FileName,
    /// RAM, lowest first.
    pub layers: Vec<FileName>,
    /// Addresses that the guest remembers, of names that its policy has rules for.
    #[serde(default)]
    pub resolved: Vec<Resolved>,
}

impl Layers {
    pub fn all(&self) -> impl Iterator<Item = &FileName> {
        let memory =
            self.memory.iter().flat_map(|memory| memory.layers.iter().chain([&memory.machine]));
        let volumes = self.volumes.iter().flat_map(|pile| &pile.files);
        memory.chain(&self.disk).chain(self.code.iter().map(|bay| &bay.file)).chain(volumes)
    }

    /// RAM, the VM's own disk, each code disk and each volume, where they have any layers.
    pub fn stacks(&self) -> impl Iterator<Item = &[FileName]> {
        let memory = self.memory.iter().map(|memory| &memory.layers[..]);
        let code = self.code.iter().map(|bay| std::slice::from_ref(&bay.file));
        let volumes = self.volumes.iter().map(|pile| &pile.files[..]);
        memory.chain([&self.disk[..]]).chain(code).chain(volumes).filter(|it| !it.is_empty())
    }

    pub fn saved_memory(&self) -> Result<&Memory> {
        self.memory.as_ref().context("the snapshot holds no memory")
    }

    /// The layers and the size of each disk that has any. `own` is the size of the VM's own.
    pub fn disks(&mut self, own: ByteSize) -> impl Iterator<Item = (&mut Vec<FileName>, ByteSize)> {
        let volumes = self.volumes.iter_mut().map(|pile| (&mut pile.files, pile.size));
        [(&mut self.disk, own)].into_iter().chain(volumes).filter(|(files, _)| !files.is_empty())
    }

    /// A VM's layers without its private tops.
    pub fn sealed(&self) -> Self {
        let mut sealed = self.clone();
        sealed.disks(ByteSize(0)).for_each(|(files, _)| drop(files.pop()));
        sealed
    }

    /// The reverse of that.
    pub fn add_tops(&mut self, folder: &Folder) -> Result<()> {
        self.disks(ByteSize(0)).try_for_each(|(files, _)| add_top(folder, files))
    }

    pub fn link(&self, from: &Folder, to: &Folder) -> Result<()> {
        link(self.all(), from, to)
    }

    pub fn seal_and_link(&self, from: &Folder, to: &Folder) -> Result<()> {
        seal_and_link(self.all(), from, to)
    }

    pub fn sync(&self, folder: &Folder) -> Result<()> {
        self.all().try_for_each(|name| folder.sync_file(name))
    }

    pub fn remove_others(&self, folder: &Folder) -> Result<()> {
        remove_others(self.all(), folder)
    }
}

pub fn link<'a>(
    names: impl IntoIterator<Item = &'a FileName>,
    from: &Folder,
    to: &Folder,
) -> Result<()> {
    names.into_iter().try_for_each(|name| match from.link_into(name, to) {
        Err(error) if io_kind(&error) == Some(io::ErrorKind::AlreadyExists) => Ok(()),
        other => other,
    })
}

/// Like [`link`], from a folder where a VMM has written some of them.
pub fn seal_and_link<'a>(
    names: impl IntoIterator<Item = &'a FileName>,
    from: &Folder,
    to: &Folder,
) -> Result<()> {
    names.into_iter().try_for_each(|name| seal(from, name).and_then(|()| link([name], from, to)))
}

/// Deletes every layer in `folder` but those that are `kept`.
pub fn remove_others<'a>(
    kept: impl IntoIterator<Item = &'a FileName>,
    folder: &Folder,
) -> Result<()> {
    let kept = BTreeSet::from_iter(kept);
    let names = folder.names()?.into_iter().filter_map(|name| FileName::try_from(name).ok());
    names.filter(|name| !kept.contains(name)).try_for_each(|name| folder.remove_file(&name))
}

pub fn add_top(folder: &Folder, disk: &mut Vec<FileName>) -> Result<()> {
    create_file(folder).map(|(name, _)| disk.push(name))
}

/// A disk for a VMM. Its flushes reach the host's if `durable`.
pub fn device(folder: &Folder, disk: &[FileName], size: ByteSize, durable: bool) -> Result<Device> {
    let (top, below) = disk.split_last().context("the VM has no disk")?;
    let top = Handle::new(open_top(folder, top)?);
    Ok(Device::Block { size, below: open_sealed(folder, below)?, top, durable, supplier: None })
}

pub fn open_sealed(folder: &Folder, names: &[FileName]) -> Result<Vec<Handle>> {
    names.iter().map(|name| folder.read_file(name).map(Handle::new)).collect()
}

/// An empty file. As the top of a disk, it is a layer that owns nothing yet.
pub fn create_file(folder: &Folder) -> Result<(FileName, File)> {
    let name = FileName(random_hex(24) + LAYER);
    folder.create_file(&name).map(|file| (name, file))
}

pub fn new_machine_name() -> FileName {
    FileName(random_hex(24) + MACHINE)
}

pub fn create_machine_file(folder: &Folder) -> Result<(FileName, File)> {
    let name = new_machine_name();
    folder.create_file(&name).map(|file| (name, file))
}

/// Opens a layer for a VMM to write. The VMM inherits the lock, so one that outlives its keeper
/// never shares the disk with the next.
pub fn open_top(folder: &Folder, name: &FileName) -> Result<File> {
    let file = folder.open_file(name, OFlags::RDWR)?;
    file.lock()?;
    Ok(file)
}

/// For a running VMM to seal a disk whose layers end with its top and a spare.
pub fn open_tops(slot: u8, folder: &Folder, disk: &[FileName]) -> Result<Tops> {
    let [top, spare] = disk.last_chunk().context("the disk has no spare")?;
    let new = folder.open_file(spare, OFlags::RDWR)?;
    // It may have been offered this file before.
    new.try_lock().context("the VMM has kept a file that it was to close")?;
    Ok(Tops { slot, old: Handle::new(folder.read_file(top)?), new: Handle::new(new) })
}

/// Makes the disk of a VM that is not running whole, and says whether its top owns anything. A
/// crash in the middle of a snapshot leaves the layer under the top unfinished too.
pub fn settle(folder: &Folder, disk: &[FileName], size: ByteSize) -> Result<bool> {
    let mut changed = false;
    for name in &disk[disk.len().saturating_sub(2)..] {
        if folder.stat(name)?.st_nlink == 1 {
            let mut layer = Layer::recover(open_top(folder, name)?, size.0)?;
            layer.sync().context("cannot write the VM's disk")?;
            changed = !layer.owned().is_empty();
        }
    }
    Ok(changed)
}

/// Gives a disk that no VMM has an empty top, unless it has one. Says whether that took a change.
pub fn seal_at_rest(folder: &Folder, disk: &mut Vec<FileName>, size: ByteSize) -> Result<bool> {
    let changed = settle(folder, disk, size)?;
    if changed {
        *disk = compact(folder, disk, size)?.unwrap_or_else(|| disk.clone());
        add_top(folder, disk)?;
    }
    Ok(changed)
}

/// How many layers of a stack are to stay as they are when it next grows.
///
/// A layer is merged with those above it only once they have grown to half its size, so that no
/// page is copied more than a few times however many snapshots are taken.
pub fn layers_to_keep(folder: &Folder, stack: &[FileName]) -> Result<usize> {
    if stack.len() < DEEPEST {
        return Ok(stack.len());
    }
    let sizes = stack.iter().map(|name| Ok(folder.stat(name)?.st_blocks));
    let sizes = sizes.collect::<Result<Vec<_>>>()?;
    let mut keep = DEEPEST * 2 / 3;
    while keep > 1 && sizes[keep - 1] <= 2 * sizes[keep..].iter().sum::<i64>() {
        keep -= 1;
    }
    Ok(keep)
}

/// The sealed layers of a disk with the upper ones merged, if it has too many.
pub fn compact(
    folder: &Folder,
    sealed: &[FileName],
    size: ByteSize,
) -> Result<Option<Vec<FileName>>> {
    let (kept, merged) = sealed.split_at(layers_to_keep(folder, sealed)?);
    if merged.is_empty() {
        return Ok(None);
    }
    let files = merged.iter().map(|name| folder.read_file(name)).collect::<Result<Vec<_>>>()?;
    let (name, file) = create_file(folder)?;
    let mut layer = Layer::create(file, size.0)?;
    Stack::open(files, size.0)?.flatten_into(&mut layer)?;
    layer.sync()?;
    Ok(Some([kept, &[name]].concat()))
}

/// A layer that holds an empty ext4 filesystem.
pub fn create_filesystem(folder: &Folder, size: ByteSize) -> Result<FileName> {
    let (name, file) = create_file(folder)?;
    let format = || {
        let disk = Disk::new(Stack::default(), Layer::create(file, size.0)?);
        let mut cursor = Cursor { disk, position: 0 };
        firesteel_host::ext4::format(&mut cursor, size.0)?;
        anyhow::Ok(cursor.disk.sync()?)
    };
    format().context("cannot create the VM's disk")?;
    Ok(name)
}

struct Cursor {
    disk: Disk,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.disk.read_at(&mut [IoSliceMut::new(buffer)], self.position)?;
        self.position += buffer.len() as u64;
        Ok(buffer.len())
    }
}

impl Write for Cursor {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.write_at(&mut [IoSlice::new(bytes)], self.position)?;
        self.position += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(step) => self.position.saturating_add_signed(step),
            SeekFrom::End(step) => self.disk.size().saturating_add_signed(step),
        };
        Ok(self.position)
    }
}
