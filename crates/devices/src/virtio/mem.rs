//! The memory device (virtio 1.2, section 5.15): a region whose blocks the guest plugs and unplugs,
//! up to the amount that the host has asked for.

use std::io;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use firesteel_layers::RangeSet;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_MEM;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Device, Misuse, Ready, Ring};
use crate::state::{Saved, Section};

pub const BLOCK: u64 = 2 << 20;
/// Each run of plugged blocks, and each gap, takes one of the process's 65,530 mappings.
pub(super) const MOST_RUNS: usize = 1024;

const F_UNPLUGGED_INACCESSIBLE: u64 = 1 << 1;

pub(super) const PLUG: u16 = 0;
pub(super) const UNPLUG: u16 = 1;
pub(super) const UNPLUG_ALL: u16 = 2;
pub(super) const STATE: u16 = 3;

pub(super) const ACK: u16 = 0;
pub(super) const NACK: u16 = 1;
pub(super) const BUSY: u16 = 2;
pub(super) const ERROR: u16 = 3;

pub(super) const PLUGGED: u16 = 0;
pub(super) const UNPLUGGED: u16 = 1;
pub(super) const MIXED: u16 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Order {
    kind: U16,
    _padding: [u8; 6],
    address: U64,
    blocks: U16,
    _reserved: [u8; 6],
}

/// The host memory behind the region, by offset within it. It starts out unplugged.
pub trait Backing: Send {
    fn plug(&self, part: &Range<u64>) -> io::Result<()>;

    /// Frees `part`, and keeps the guest and the devices from using it.
    fn unplug(&self, part: &Range<u64>) -> io::Result<()>;
}

#[derive(Serialize, Deserialize)]
struct State {
    region: Range<u64>,
    requested: u64,
    plugged: Vec<Range<u64>>,
}

impl Saved for State {
    const KIND: &str = "virtio-mem";
    const VERSION: u32 = 1;
}

pub struct Mem {
    /// In guest addresses.
    region: Range<u64>,
    /// The size of a block.
    pub block: u64,
    requested: u64,
    plugged: RangeSet<u64>,
    backing: Box<dyn Backing>,
}

impl Mem {
    pub fn new(region: Range<u64>, backing: impl Backing + 'static) -> Self {
        Self {
            region,
            block: BLOCK,
            requested: 0,
            plugged: RangeSet::new(),
            backing: Box::new(backing),
        }
    }

    /// The driver must then be told that the configuration has changed.
    pub fn request(&mut self, size: u64) -> Result<()> {
        ensure!(
            size.is_multiple_of(self.block) && size <= self.size(),
            "{size} bytes cannot be plugged"
        );
        self.requested = size;
        Ok(())
    }

    /// By offset within the region.
    pub fn plugged(&self) -> &RangeSet<u64> {
        &self.plugged
    }

    fn size(&self) -> u64 {
        self.region.end - self.region.start
    }

    fn plugged_size(&self) -> u64 {
        self.plugged.iter().map(|run| run.end - run.start).sum()
    }

    fn holds(&self, part: &Range<u64>) -> bool {
        !part.is_empty()
            && part.end <= self.size()
            && (part.start | part.end).is_multiple_of(self.block)
    }

    fn state(&self, part: &Range<u64>) -> u16 {
        match (self.plugged.overlaps(part), self.plugged.gaps(part).next()) {
            (false, _) => UNPLUGGED,
            (true, None) => PLUGGED,
            (true, Some(_)) => MIXED,
        }
    }

    /// The kind of answer, and the state of the blocks before it.
    fn obey(&mut self, order: &Order) -> [u16; 2] {
        if order.kind == UNPLUG_ALL {
            return [self.change(0..self.size(), false), 0];
        }
        let length = u64::from(order.blocks.get()) * self.block;
        let start = order.address.get().wrapping_sub(self.region.start);
        let part = start..start.wrapping_add(length);
        if !self.holds(&part) {
            return [ERROR, 0];
        }
        let state = self.state(&part);
        let answer = match (order.kind.get(), state) {
            (STATE, _) => ACK,
            (PLUG, UNPLUGGED) if self.plugged_size() + length > self.requested => NACK,
            (PLUG, UNPLUGGED) => self.change(part, true),
            (UNPLUG, PLUGGED) => self.change(part, false),
            _ => ERROR,
        };
        [answer, state]
    }

    fn change(&mut self, part: Range<u64>, plug: bool) -> u16 {
        let mut after = self.plugged.clone();
        if plug {
            after.insert(part.clone())
        } else {
            after.remove(part.clone())
        }
        let switch = || if plug { self.backing.plug(&part) } else { self.backing.unplug(&part) };
        if after.len() > MOST_RUNS || switch().is_err() {
            return BUSY;
        }
        self.plugged = after;
        ACK
    }
}

impl Device for Mem {
    fn id(&self) -> u32 {
        VIRTIO_ID_MEM
    }

    fn features(&self) -> u64 {
        F_UNPLUGGED_INACCESSIBLE
    }

    fn queue_sizes(&self) -> &'static [u16] {
        &[8]
    }

    fn config(&self) -> Vec<u8> {
        let (node, size, plugged) = (0, self.size(), self.plugged_size());
        let fields = [self.block, node, self.region.start, size, size, plugged, self.requested];
        fields.map(u64::to_le_bytes).concat()
    }

    fn process(&mut self, rings: &mut [Ring<'_>], _: &[Ready]) -> Result<(), Misuse> {
        while let Some(mut request) = rings[0].pop()? {
            let [answer, state] = self.obey(&request.input.take()?);
            let response = [answer, 0, 0, 0, state].map(U16::new);
            request.output.put(response.as_bytes())?;
            rings[0].complete(request, size_of_val(&response))?;
        }
        Ok(())
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        vec![("plugged_bytes", self.plugged_size()), ("requested_bytes", self.requested)]
    }

    /// Blocks stay as they are (5.15.5.2).
    fn reset(&mut self) {}

    fn save(&self) -> Section {
        let plugged = self.plugged.iter().cloned().collect();
        Section::new(&State { region: self.region.clone(), requested: self.requested, plugged })
    }

    fn restore(&mut self, saved: &Section) -> Result<()> {
        let State { region, requested, plugged } = saved.read()?;
        ensure!(
            region == self.region && plugged.iter().all(|run| self.holds(run)),
            "the guest's added memory does not fit this machine"
        );
        for run in plugged {
            self.backing.plug(&run).context("cannot plug the guest's added memory")?;
            self.plugged.insert(run);
        }
        self.request(requested)
    }
}
