//! The cached snapshots that make every start a restore.
//!
//! The *blank* is the kernel booted up to an agent that has mounted nothing. The *primed image* is
//! the blank with one image and an empty disk mounted, and its network cards up. No code of an
//! image has run in either.

use std::hash::{DefaultHasher, Hash, Hasher};

use std::time::{Duration, SystemTime};

use anyhow::Result;
use firesteel_image::Digest;
use firesteel_proto::ByteSize;
use firesteel_proto::agent::Request;
use firesteel_proto::vmm::Shape;
use rustix::fs::OFlags;

use crate::calls::KernelRef;
use crate::custody::Custody;
use crate::folder::{Document, Folder};
use crate::guest::{DISK, Guest, ImageDevice, RootDevices};
use crate::layers::{self, FileName, Layers};
use crate::network::Cards;
use crate::snapshot::{Manifest, Snapshot};
use crate::spec::{Jailer, VmSpec};
use crate::state::{Area, State};
use crate::timings::Timings;

/// When there are more cached snapshots than this, or code disks, the ones used longest ago go.
const MOST_ENTRIES: usize = 64;
pub const DISK_PREFIX: &str = "disk-";
/// A code disk stays at least this long, for the command that has just sent it.
const DISK_GRACE: Duration = Duration::from_secs(3600);

/// Each run of RAM costs every restore a mapping, and these snapshots are restored many times.
const MOST_RUNS: usize = 24;

/// The cached snapshots for one VM.
pub struct Cache<'a> {
    state: &'a State,
    kernel: &'a KernelRef,
    image: &'a ImageDevice,
    shape: Shape,
    disk_size: ByteSize,
    cards: Cards,
    jailer: Jailer,
    blank: String,
    primed: String,
}

fn hash(inputs: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    hasher.finish()
}

impl<'a> Cache<'a> {
    /// `build` tells this firesteel, with its VMM and agent, from every other.
    pub fn new(
        state: &'a State,
        build: &str,
        kernel: &'a KernelRef,
        image: &'a ImageDevice,
        spec: &VmSpec,
    ) -> Self {
        let (shape, disk_size, cards) =
            (image.shape_for(spec), spec.disk, spec.network.mode.cards());
        let machine = hash((build, &kernel.id, shape));
        let primed = format!(
            "{}-{:016x}",
            spec.image.id.hex(),
            hash((machine, disk_size, cards, firesteel_image::FORMAT))
        );
        Self {
            state,
            kernel,
            image,
            shape,
            disk_size,
            cards,
            jailer: spec.jailer,
            blank: format!("blank-{machine:016x}"),
            primed,
        }
    }

    pub fn blank(&self, timings: &mut Timings) -> Result<Snapshot> {
        self.find_or_make(&self.blank, |folder| {
            let guest =
                Guest::boot(Custody::new(self.jailer, folder)?, self.kernel, self.shape, None)?;
            timings.end("boot the kernel, once");
            save(guest, folder, Layers::default())?;
            timings.end("save the blank, once");
            Ok(())
        })
    }

    pub fn primed(&self, timings: &mut Timings) -> Result<Snapshot> {
        self.find_or_make(&self.primed, |folder| {
            let mut layers = self.blank(timings)?.share_with(folder)?;
            layers.disk.push(layers::create_filesystem(folder, self.disk_size)?);
            let mut guest = Guest::restore(
                Custody::new(self.jailer, folder)?,
                folder,
                layers.saved_memory()?,
                true,
                Some(self.root(folder, &layers)),
            )?;
            guest.prime()?;
            timings.end("mount the image, once");
            save(guest, folder, layers)?;
            timings.end("save the primed image, once");
            Ok(())
        })
    }

    fn root<'b>(&'b self, folder: &'b Folder, layers: &'b Layers) -> RootDevices<'b> {
        RootDevices {
            place: None,
            image: self.image,
            disk_size: self.disk_size,
            folder,
            disk: &layers.disk,
            durable: false,
            cards: self.cards,
            attached: Vec::new(),
        }
    }

    fn find(&self, name: &str) -> Option<Snapshot> {
        let snapshot = Snapshot::open(self.state.open(Area::Cache, name).ok()??).ok()?;
        let untouched =
            |name: &FileName| snapshot.folder.stat(name).is_ok_and(|file| file.st_mtime == 0);
        let whole = snapshot.manifest.layers.all().all(untouched);
        whole.then_some(snapshot)
    }

    fn find_or_make(
        &self,
        name: &str,
        make: impl FnOnce(&Folder) -> Result<()>,
    ) -> Result<Snapshot> {
        if let Some(snapshot) = self.find(name) {
            return Ok(snapshot);
        }
        // Starts that want the same snapshot wait for the first one to make it.
        let (area, turn) = (self.state.open_area(Area::Cache)?, format!(".{name}"));
        let lock = area.open_file(&turn, OFlags::RDWR | OFlags::CREATE)?;
        lock.lock()?;
        let result = self.find(name).map_or_else(|| self.make(name, make), Ok);
        area.remove_file(&turn)?;
        result
    }

    fn make(&self, name: &str, make: impl FnOnce(&Folder) -> Result<()>) -> Result<Snapshot> {
        self.state.delete(Area::Cache, name)?;
        self.state.sweep()?;
        evict(self.state, false)?;
        let draft = self.state.draft()?;
        make(&draft)?;
        drop(draft.publish(self.state, Area::Cache, name)?);
        Snapshot::open(Folder::open(self.state.area(Area::Cache).join(name))?)
    }

    /// After a failed start, deletes these snapshots unless the one that it used answers when
    /// restored by itself. Says whether they went: then no code of the image can have run.
    pub fn discard_if_unusable(&self, used_primed: bool) -> Result<bool> {
        let name = if used_primed { &self.primed } else { &self.blank };
        let try_out = |snapshot: Snapshot| {
            let folder = self.state.draft()?;
            let mut layers = snapshot.share_with(&folder)?;
            layers.add_tops(&folder)?;
            let root = used_primed.then(|| self.root(&folder, &layers));
            let custody = Custody::new(self.jailer, &folder)?;
            Guest::restore(custody, &folder, layers.saved_memory()?, false, root)?
                .ask(&Request::Settle)
        };
        if self.find(name).is_some_and(|snapshot| try_out(snapshot).is_ok()) {
            return Ok(false);
        }
        [&self.primed, &self.blank]
            .iter()
            .try_for_each(|name| self.state.delete(Area::Cache, name))?;
        Ok(true)
    }
}

/// Makes `folder`, which holds the guest's `layers`, a snapshot of it.
fn save(mut guest: Guest, folder: &Folder, mut layers: Layers) -> Result<()> {
    guest.ask(&Request::Settle)?.wait_for_close();
    layers.add_tops(folder)?;
    let tops = layers.disk.first().map(|_| layers::open_tops(DISK, folder, &layers.disk));
    let tops = Vec::from_iter(tops.transpose()?);
    let (memory, sealed) = guest.save(folder, layers.memory.as_ref(), tops, (MOST_RUNS, true))?;
    // With the VMM goes every means to write the layers.
    drop(guest);
    layers.memory = Some(memory);
    layers = if sealed.contains(&DISK) { layers.sealed() } else { layers.sealed().sealed() };
    layers.remove_others(folder)?;
    // Any write from now on shows as a later time. Damaged RAM could otherwise hang a guest.
    for name in layers.all() {
        folder.read_file(name)?.set_modified(SystemTime::UNIX_EPOCH)?;
    }
    Manifest::new(None, layers).finish(folder)
}

/// Deletes the primed snapshots of an image, or all that is cached.
pub fn clear(state: &State, image: Option<Digest>) -> Result<()> {
    let (names, prefix) =
        (state.names(Area::Cache)?, image.map_or(String::new(), |id| id.hex().to_string()));
    let mut chosen =
        names.iter().filter(|name| name.starts_with(&prefix) && !name.starts_with('.'));
    chosen.try_for_each(|name| state.delete(Area::Cache, name))
}

/// Makes room for one more code disk, or for one more snapshot.
pub fn evict(state: &State, disks: bool) -> Result<()> {
    let (mut names, area) = (state.names(Area::Cache)?, state.area(Area::Cache));
    let last_use = |name: &String| match disks {
        true => area.join(name).metadata().and_then(|folder| folder.modified()).ok(),
        false => {
            area.join(name).join(Manifest::FILE).metadata().and_then(|file| file.accessed()).ok()
        }
    };
    names.retain(|name| !name.starts_with('.') && name.starts_with(DISK_PREFIX) == disks);
    names.sort_by_cached_key(|name| std::cmp::Reverse(last_use(name)));
    let is_awaited = |name: &String| {
        disks && last_use(name).is_some_and(|time| time + DISK_GRACE > SystemTime::now())
    };
    let mut surplus = names.iter().skip(MOST_ENTRIES - 1).filter(|name| !is_awaited(name));
    surplus.try_for_each(|name| state.delete(Area::Cache, name))
}
