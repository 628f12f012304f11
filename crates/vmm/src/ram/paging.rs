//! RAM whose lowest layer is hollow.
//!
//! That layer's part of the RAM starts out empty, under userfaultfd. At a fault, the chunk is
//! fetched into the file, and the file is mapped in its place. So nothing is copied, and the pages
//! are shared and count as unchanged, like those of any other layer.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};
use firesteel_layers::{CHUNK, Layer, PAGE, RangeSet, Supplier};
use firesteel_proto::lock;
use rustix::mm::UserfaultfdFlags;

use crate::mapping::Mapping;
use crate::{policy, userfaultfd};

/// Each can cost two of the 65,530 mappings that a process gets.
const MOST_ISLANDS: usize = 4096;

/// The parts of the RAM that have yet to be mapped. Whoever maps over any holds the lock.
pub type Awaited = Arc<Mutex<RangeSet<u64>>>;

struct Pager {
    mapping: Mapping,
    layer: File,
    faults: OwnedFd,
    supplier: Supplier,
    awaited: Awaited,
    islands: usize,
}

/// `device` is `/dev/userfaultfd`. The layers above must be mapped afterwards.
pub fn start(mapping: Mapping, layer: &Layer, device: File, supplier: File) -> Result<Awaited> {
    let faults = userfaultfd::create(&device, UserfaultfdFlags::CLOEXEC)?;
    userfaultfd::enable(&faults, 0)?;
    let base = mapping.span(&(0..0)).0 as u64;
    for run in layer.owned().iter() {
        userfaultfd::register(&faults, base + run.start..base + run.end)?;
    }
    let awaited = Arc::new(Mutex::new(layer.owned().clone()));
    let (layer, supplier) = (layer.file().try_clone()?, Supplier::new(supplier));
    let mut pager =
        Pager { mapping, layer, faults, supplier, awaited: awaited.clone(), islands: 0 };
    thread::Builder::new().spawn(move || {
        firesteel_jail::narrow(policy::paging_thread());
        loop {
            // A guest cannot go on without its RAM.
            pager.serve(base).context("cannot page the guest's memory in").expect("paging works");
        }
    })?;
    Ok(awaited)
}

impl Pager {
    fn serve(&mut self, base: u64) -> Result<()> {
        let page = (userfaultfd::next_fault(&self.faults)? - base) / PAGE * PAGE;
        let window = self.window(page);
        self.supplier.fetch(&window)?;
        let mut awaited = lock(&self.awaited);
        for run in awaited.overlapping(&window) {
            let part = run.start.max(window.start)..run.end.min(window.end);
            self.mapping.overlay(&part, &self.layer, Layer::position(part.start))?;
        }
        awaited.remove(window.clone());
        Ok(userfaultfd::wake(&self.faults, base + window.start..base + window.end)?)
    }

    /// What to map for a fault at `page`.
    fn window(&mut self, page: u64) -> Range<u64> {
        let chunk = page / CHUNK * CHUNK..(page / CHUNK + 1) * CHUNK;
        let awaited = lock(&self.awaited);
        match awaited.get(&page).filter(|run| run.start < chunk.start && chunk.end < run.end) {
            Some(run) if self.islands == MOST_ISLANDS => run.start..chunk.end,
            island => {
                self.islands += usize::from(island.is_some());
                chunk
            }
        }
    }
}
