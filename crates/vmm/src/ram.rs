//! Guest RAM: layers mapped privately over zeros, and saving the pages written since.

mod dump;
mod paging;
mod shedding;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use anyhow::{Context, Result};
use firesteel_devices::virtio::mem::{Backing, Mem};
use firesteel_layers::{Layer, PAGE, RangeSet, Stack, bridge_gaps, join};
use firesteel_proto::lock;
use kvm_ioctls::VmFd;
use vm_memory::{GuestMemoryMmap, GuestRegionMmap};

use crate::mapping::{HUGE_PAGE, Mapping};
use crate::{arch, pagemap, unplugged};

/// KVM's memory slot for added memory. Those below it hold the RAM that the machine booted with.
const GROWTH_SLOT: u32 = 2;
/// Copying this much costs less than one more mapping does, here and in a restore.
const CHEAP_GAP: u64 = 2 * PAGE;

/// RAM as one run of bytes, whatever holes the guest sees in it: what the machine booted with, and
/// then room for what is added. Layers use the same offsets.
pub struct Ram {
    mapping: Mapping,
    booted: u64,
    /// The pages that each layer owns, lowest layer first.
    layers: Vec<RangeSet<u64>>,
    base: Base,
    /// A hash of each written page as of the last dump, by offset.
    dumped: HashMap<u64, u128>,
    awaited: paging::Awaited,
    shedding: Option<shedding::Shedding>,
}

/// What a page holds if it is in no layer and has not been written.
enum Base {
    Zeros,
    File(File),
    /// Whatever the handler of its faults puts there.
    Unknown,
}

/// The room for added memory, of which only the plugged blocks are open.
struct Growth {
    mapping: Mapping,
    start: u64,
}

impl Backing for Growth {
    fn plug(&self, part: &Range<u64>) -> io::Result<()> {
        self.mapping.open(&(self.start + part.start..self.start + part.end))
    }

    fn unplug(&self, part: &Range<u64>) -> io::Result<()> {
        self.mapping.close(&(self.start + part.start..self.start + part.end))
    }
}

impl Ram {
    /// `paging` is `/dev/userfaultfd` and a supplier, for a lowest layer that may be hollow.
    pub fn new(
        booted: u64,
        room: u64,
        huge_pages: bool,
        layers: Vec<File>,
        paging: Option<(File, File)>,
    ) -> Result<Self> {
        let size = booted + room;
        let stack = Stack::open_supplied(layers, size, paging.is_some())
            .context("cannot read the saved memory")?;
        let layers = stack.layers().iter().map(|layer| layer.owned().clone()).collect();
        let mut ram = Self {
            mapping: Mapping::closed(size, true)?,
            booted,
            layers,
            base: Base::Zeros,
            dumped: HashMap::new(),
            awaited: Default::default(),
            shedding: None,
        };
        if huge_pages {
            ram.mapping.prefer_huge_pages(&(0..size));
        }
        ram.mapping.open(&(0..booted)).context("cannot reserve the guest's memory")?;
        let hollow = stack.layers().first().filter(|layer| layer.is_hollow());
        if let Some((layer, (device, supplier))) = hollow.zip(paging) {
            ram.awaited = paging::start(ram.mapping, layer, device, supplier)
                .context("cannot use userfaultfd")?;
        }
        let mut whole = stack.coats().filter(|(_, layer)| !layer.is_hollow());
        whole.try_for_each(|(run, layer)| ram.map(run, layer.file()))?;
        // Layers hold blocks that have been unplugged since. The device opens those that have not.
        if stack.runs(ram.growth()).next().is_some() {
            ram.mapping.close(&ram.growth())?;
        }
        Ok(ram)
    }

    /// Lays a dump under all of the RAM. Without one, gives the addresses whose faults are to be handled.
    pub fn load(&mut self, dump: Option<File>) -> Result<Option<Range<u64>>> {
        let (all, start) = (0..self.mapping.size(), self.mapping.span(&(0..0)).0 as u64);
        let Some(file) = dump else {
            self.base = Base::Unknown;
            return Ok(Some(start..start + all.end));
        };
        self.mapping.overlay(&all, &file, 0)?;
        self.mapping.close(&self.growth())?;
        self.base = Base::File(file);
        Ok(None)
    }

    /// For low memory that is about to be filled, where huge pages waste nothing and save a fault for each small one.
    pub fn expect_use(&self, part: Range<u64>) {
        let end = part.end.min(self.booted) / HUGE_PAGE * HUGE_PAGE;
        if let Some(start) =
            part.start.checked_next_multiple_of(HUGE_PAGE).filter(|&start| start < end)
        {
            self.mapping.prefer_huge_pages(&(start..end));
        }
    }

    pub fn has_room(&self) -> bool {
        !self.growth().is_empty()
    }

    fn growth(&self) -> Range<u64> {
        self.booted..self.mapping.size()
    }

    /// The room for added memory, as the devices see it.
    pub fn growth_region(&self) -> Result<GuestRegionMmap> {
        let (start, length) = self.mapping.span(&self.growth());
        unplugged::guard(start.addr()..start.addr() + length);
        self.mapping.region(&self.growth(), arch::growth_start(self.booted))
    }

    /// Gives the guest the room for added memory, and makes the device that opens it.
    pub fn memory_device(&self, vm: &VmFd) -> Result<Mem> {
        let address = arch::growth_start(self.booted);
        self.mapping.plug(vm, GROWTH_SLOT, &self.growth(), address)?;
        let growth = Growth { mapping: self.mapping, start: self.booted };
        Ok(Mem::new(address..address + self.mapping.size() - self.booted, growth))
    }

    /// The parts that can hold anything, given the blocks that the memory device has plugged.
    pub fn usable(&self, plugged: Option<&RangeSet<u64>>) -> RangeSet<u64> {
        let added = plugged.into_iter().flat_map(RangeSet::iter);
        let added = added.map(|run| self.booted + run.start..self.booted + run.end);
        std::iter::once(0..self.booted).chain(added).collect()
    }

    fn map(&self, run: &Range<u64>, layer: &File) -> Result<()> {
        let mut awaited = lock(&self.awaited);
        awaited.remove(run.clone());
        self.mapping.overlay(run, layer, Layer::position(run.start))
    }

    /// Gives the guest the RAM that it boots with, through KVM's first memory slots.
    pub fn plug(&self, vm: &VmFd) -> Result<GuestMemoryMmap> {
        let regions = (0..).zip(arch::ram_regions(self.booted));
        let regions =
            regions.map(|(slot, (address, part))| self.mapping.plug(vm, slot, &part, address));
        Ok(GuestMemoryMmap::from_regions(regions.collect::<Result<_>>()?)?)
    }

    /// Writes a layer of all that differs from the lowest `keep` layers. The vCPUs and devices must
    /// stand still.
    pub fn write_changes(
        &mut self,
        pagemap: &File,
        usable: &RangeSet<u64>,
        file: File,
        keep: usize,
        most_runs: usize,
    ) -> Result<Layer> {
        self.shedding = None;
        let mut layer = Self::new_layer(file, usable)?;
        for run in self.changes(pagemap, usable, keep, most_runs)? {
            layer.put(run.start, self.mapping.bytes(&run))?;
        }
        layer.commit()?;
        Ok(layer)
    }

    fn new_layer(file: File, usable: &RangeSet<u64>) -> io::Result<Layer> {
        Layer::create(file, usable.last().map_or(0, |part| part.end))
    }

    /// Runs that cover all that differs from the lowest `keep` layers.
    fn changes(
        &self,
        pagemap: &File,
        usable: &RangeSet<u64>,
        keep: usize,
        most_runs: usize,
    ) -> Result<Vec<Range<u64>>> {
        let written = self.written(pagemap, usable)?;
        let merged = self.layers.iter().skip(keep).flat_map(|layer| layer.iter().cloned());
        let changed = join(written.into_iter().chain(merged).collect(), CHEAP_GAP);
        Ok(RangeSet::from_iter(bridge_gaps(&changed, most_runs)).intersection(usable).collect())
    }

    /// Maps a layer from [`Self::write_changes`] in place of the pages that it copied. They then
    /// count as unchanged, and are shared with every VM that is restored from it.
    pub fn adopt(&mut self, layer: &Layer, keep: usize) -> Result<()> {
        self.layers.truncate(keep);
        self.layers.push(layer.owned().clone());
        layer.owned().iter().try_for_each(|run| self.map(run, layer.file()))
    }

    /// The pages of `parts` that have been written since they were mapped, in order.
    fn written(&self, pagemap: &File, parts: &RangeSet<u64>) -> Result<Vec<Range<u64>>> {
        let (base, mut runs) = (self.mapping.span(&(0..0)).0 as u64, Vec::new());
        for part in parts.iter() {
            let found = pagemap::written(pagemap, base + part.start..base + part.end);
            let found = found.context("cannot tell which memory has changed")?;
            runs.extend(found.into_iter().map(|run| run.start - base..run.end - base));
        }
        Ok(runs)
    }
}
