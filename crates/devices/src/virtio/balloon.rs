//! The memory balloon (virtio 1.2, section 5.5), with statistics and free page reporting.
//!
//! A page that the guest gives up reads afterwards as the RAM layer below it, which need not be
//! zeros. The driver may expect no more, since `VIRTIO_BALLOON_F_PAGE_POISON` is not offered
//! (5.5.6.7.2). A Linux that relies on the content of free pages then does not report them.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_layers::{PAGE, RangeSet};
use firesteel_proto::ByteSize;
use firesteel_proto::vmm::{BalloonTraits, GuestMemory};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::{Buffers, Device, Misuse, Ready, Ring};
use crate::state::{Saved, Section};

const F_STATS_VQ: u64 = 1 << 1;
const F_DEFLATE_ON_OOM: u64 = 1 << 2;
const F_PAGE_REPORTING: u64 = 1 << 5;
/// The offset of `actual` in the configuration space.
const ACTUAL: u32 = 4;
/// Far above the 256 pages, or the few statistics, that Linux puts in one request.
const MOST_ENTRIES: usize = 4096;
/// Of those who wait for a guest that does not answer, the oldest are dropped.
const MOST_ASKERS: usize = 64;

/// Statistics, in the order of their tags (5.5.6.3, and Linux's `virtio_balloon.h`).
const STATISTICS: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Statistic {
    tag: U16,
    value: U64,
}

/// In pages.
#[derive(Default, Serialize, Deserialize)]
struct Size {
    target: u32,
    actual: u32,
}

impl Saved for Size {
    const KIND: &str = "balloon";
    const VERSION: u32 = 1;
}

#[derive(Default)]
pub struct Balloon {
    size: Size,
    traits: BalloonTraits,
    latest: BTreeMap<&'static str, u64>,
    /// When to ask for statistics next, and how long after that again.
    polls: Option<(Instant, Duration)>,
    askers: VecDeque<Box<dyn FnOnce(GuestMemory) + Send>>,
    /// Whether the driver has been given its buffer back to fill with fresh statistics.
    refreshing: bool,
}

impl Balloon {
    pub fn new(traits: BalloonTraits) -> Self {
        Self { traits, ..Self::default() }
    }

    /// Keeps the statistics among its figures this fresh. The device must then be woken.
    pub fn poll(&mut self, interval: Duration) {
        self.polls = Some((Instant::now(), interval));
    }

    /// The driver must then be told that the configuration has changed.
    pub fn set_target(&mut self, size: ByteSize) {
        self.size.target = (size.0 / PAGE).try_into().unwrap_or(u32::MAX);
    }

    /// Calls `answer` once the driver has given fresh statistics. The device must then be woken.
    pub fn ask(&mut self, answer: impl FnOnce(GuestMemory) + Send + 'static) {
        self.askers.truncate(MOST_ASKERS - 1);
        self.askers.push_front(Box::new(answer));
    }

    /// The driver's one buffer stays in its ring between questions, so a save has nothing to hold.
    fn gather_statistics(&mut self, ring: &mut Ring<'_>) -> Result<(), Misuse> {
        if let Some((due, interval)) = self.polls.filter(|(due, _)| *due <= Instant::now()) {
            self.polls = Some((due.max(Instant::now()) + interval, interval));
            self.ask(drop);
        }
        while !self.askers.is_empty()
            && let Some(mut request) = ring.pop()?
        {
            self.refreshing = !self.refreshing;
            if self.refreshing {
                ring.complete(request, 0)?;
            } else {
                let named = |it: Statistic| {
                    Some((*STATISTICS.get(usize::from(it.tag.get()))?, it.value.get()))
                };
                self.latest = entries(&mut request.input).filter_map(named).collect();
                let [total, free, available, caches] =
                    ["total_memory", "free_memory", "available_memory", "disk_caches"]
                        .map(|name| ByteSize(self.latest.get(name).copied().unwrap_or(0)));
                let figures = GuestMemory { total, free, available, caches };
                ring.put_back(request);
                self.askers.drain(..).for_each(|answer| answer(figures));
            }
        }
        Ok(())
    }
}

fn entries<T: FromBytes + IntoBytes>(input: &mut Buffers<'_>) -> impl Iterator<Item = T> {
    let count = (input.len() / size_of::<T>()).min(MOST_ENTRIES);
    (0..count).map_while(|_| input.take().ok())
}

impl Device for Balloon {
    fn id(&self) -> u32 {
        VIRTIO_ID_BALLOON
    }

    fn features(&self) -> u64 {
        let BalloonTraits { statistics, reports_free_pages, yields } = self.traits;
        let offers = [
            (statistics, F_STATS_VQ),
            (reports_free_pages, F_PAGE_REPORTING),
            (yields, F_DEFLATE_ON_OOM),
        ];
        offers.into_iter().filter_map(|(is_offered, bit)| is_offered.then_some(bit)).sum()
    }

    /// Linux numbers only the queues of the features that are offered, and reports 32 blocks at once.
    fn queue_sizes(&self) -> &'static [u16] {
        match (self.traits.statistics, self.traits.reports_free_pages) {
            (true, true) => &[8, 8, 8, 32],
            (true, false) => &[8, 8, 8],
            (false, true) => &[8, 8, 32],
            (false, false) => &[8, 8],
        }
    }

    fn config(&self) -> Vec<u8> {
        [self.size.target, self.size.actual].map(u32::to_le_bytes).concat()
    }

    fn write_config(&mut self, offset: u32, value: u32) {
        if offset == ACTUAL {
            self.size.actual = value;
        }
    }

    fn process(&mut self, rings: &mut [Ring<'_>], _: &[Ready]) -> Result<(), Misuse> {
        let [inflate, deflate, rest @ ..] = rings else { return Err(Misuse) };
        let (statistics, reports) = rest.split_at_mut(self.traits.statistics.into());
        while let Some(mut request) = inflate.pop()? {
            let addresses = entries(&mut request.input).map(|n: U32| u64::from(n.get()) * PAGE);
            for run in RangeSet::from_iter(addresses.map(|address| address..address + PAGE)) {
                inflate.ram(run)?.discard();
            }
            inflate.complete(request, 0)?;
        }
        // A page comes back when the guest touches it.
        while let Some(request) = deflate.pop()? {
            deflate.complete(request, 0)?;
        }
        while let [reports] = reports
            && let Some(mut request) = reports.pop()?
        {
            request.output.discard();
            reports.complete(request, 0)?;
        }
        statistics.iter_mut().try_for_each(|ring| self.gather_statistics(ring))
    }

    fn next_turn(&self) -> Option<Duration> {
        let (due, _) = self.polls.filter(|_| self.traits.statistics)?;
        Some(due.saturating_duration_since(Instant::now()))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let sizes =
            [("target_pages", self.size.target.into()), ("actual_pages", self.size.actual.into())];
        sizes.into_iter().chain(self.latest.clone()).collect()
    }

    fn reset(&mut self) {
        (self.size.actual, self.refreshing) = (0, false);
    }

    fn save(&self) -> Section {
        Section::new(&self.size)
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        saved.read().map(|size| self.size = size)
    }
}
