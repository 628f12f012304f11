//! Moving the RAM that has changed into a layer a slice at a time, so that no pause is long.
//!
//! The layer is of no one instant. But each slice is mapped back as soon as it is written, so what
//! the guest changes afterwards shows as changed again, and the next save makes the stack exact.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;

use anyhow::Result;
use firesteel_layers::{Layer, RangeSet};
use firesteel_proto::vmm::NewLayer;

use super::Ram;

const SLICE: u64 = 4 << 20;

pub struct Shedding {
    layer: Layer,
    read_only: File,
    left: VecDeque<Range<u64>>,
    keep: usize,
}

impl Ram {
    pub fn begin_shedding(&mut self, usable: &RangeSet<u64>, new: NewLayer) -> Result<()> {
        let NewLayer { pagemap, memory, saved_memory, keep, most_runs } = new;
        let left = self.changes(&pagemap.into_file(), usable, keep, most_runs)?.into();
        let layer = Self::new_layer(memory.into_file(), usable)?;
        // A mapping must not reach beyond the end of its file.
        layer.file().set_len(Layer::position(layer.size()))?;
        // Until it is final the keeper does not count it, so a save would take its pages in.
        self.layers.push(RangeSet::new());
        self.shedding = Some(Shedding { layer, read_only: saved_memory.into_file(), left, keep });
        Ok(())
    }

    /// Says whether the layer is now final. The vCPUs and devices must stand still.
    pub fn shed(&mut self, usable: &RangeSet<u64>) -> Result<bool> {
        let Some(mut it) = self.shedding.take() else { anyhow::bail!("no layer has been begun") };
        let mut room = SLICE;
        while room > 0
            && let Some(run) = it.left.pop_front()
        {
            let end = run.end.min(run.start + room);
            if end < run.end {
                it.left.push_front(end..run.end);
            }
            room -= end - run.start;
            for part in RangeSet::from_iter(std::iter::once(run.start..end)).intersection(usable) {
                it.layer.put(part.start, self.mapping.bytes(&part))?;
                self.layers.last_mut().into_iter().for_each(|own| own.insert(part.clone()));
                // A mapping that fails may leave a hole in the guest's RAM, so there is no way on.
                self.map(&part, &it.read_only).expect("saved memory can be mapped");
            }
        }
        if it.left.is_empty() {
            it.layer.commit()?;
            self.layers.drain(it.keep.min(self.layers.len() - 1)..self.layers.len() - 1);
        } else {
            self.shedding = Some(it);
        }
        Ok(self.shedding.is_none())
    }
}
