//! Sealed layers seen from above: each page comes from the highest layer that owns it.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rangemap::RangeMap;

use crate::Layer;
use crate::file::next_data;

const COPY_STEP: u64 = 1 << 20;

#[derive(Default)]
pub struct Stack {
    layers: Vec<Layer>,
    owners: RangeMap<u64, usize>,
}

impl Stack {
    /// Opens sealed layers, lowest first, none of them larger than `size`.
    pub fn open(files: impl IntoIterator<Item = std::fs::File>, size: u64) -> io::Result<Self> {
        Self::open_supplied(files, size, false)
    }

    /// The lowest may be hollow if it `has_supplier`.
    pub fn open_supplied(
        files: impl IntoIterator<Item = std::fs::File>,
        size: u64,
        has_supplier: bool,
    ) -> io::Result<Self> {
        let mut stack = Self::default();
        for file in files {
            let layer = match has_supplier && stack.layers.is_empty() {
                true => Layer::open_even_if_hollow(file)?,
                false => Layer::open(file)?,
            };
            if layer.size() > size {
                return Err(io::Error::new(ErrorKind::InvalidData, "a layer has the wrong size"));
            }
            stack.push(layer);
        }
        Ok(stack)
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    pub fn push(&mut self, layer: Layer) {
        let level = self.layers.len();
        self.owners.extend(layer.owned().iter().map(|run| (run.clone(), level)));
        self.layers.push(layer);
    }

    /// The owned parts of `range`, in order, each with the layer that it comes from.
    pub fn runs(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Layer)> {
        self.owners.overlapping(range.clone()).map(move |(run, &level)| {
            (run.start.max(range.start)..run.end.min(range.end), &self.layers[level])
        })
    }

    /// Runs that give the stack's content when each is laid over those before it. A lower layer's
    /// run stays whole, so they are fewer than [`Self::runs`] gives.
    pub fn coats(&self) -> impl Iterator<Item = (&Range<u64>, &Layer)> {
        self.layers.iter().enumerate().flat_map(move |(level, layer)| {
            let shows = move |run: &&Range<u64>| {
                self.owners.overlapping(*run).any(|(_, owner)| *owner == level)
            };
            layer.owned().iter().filter(shows).map(move |run| (run, layer))
        })
    }

    /// The parts of `range` that no layer owns. They read as zeros.
    pub fn holes<'a>(&'a self, range: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.owners.gaps(range)
    }

    /// Copies all that shows from above into one new layer, which can then stand for the stack.
    pub fn flatten_into(&self, target: &mut Layer) -> io::Result<()> {
        let mut buffer = vec![0; COPY_STEP as usize];
        for (run, layer) in self.runs(0..target.size()) {
            let mut offset = run.start;
            loop {
                offset = next_data(layer.file(), Layer::position(offset))? - Layer::position(0);
                if offset >= run.end {
                    break;
                }
                let piece = &mut buffer[..COPY_STEP.min(run.end - offset) as usize];
                layer.file().read_exact_at(piece, Layer::position(offset))?;
                target.put(offset, piece)?;
                offset += piece.len() as u64;
            }
            target.claim(run);
        }
        target.commit().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PAGE;

    #[test]
    fn coats_leave_out_only_the_runs_that_are_wholly_hidden() {
        let mut stack = Stack::default();
        for runs in [[0..6, 8..9], [1..2, 3..4], [3..5, 7..10]] {
            let mut layer = Layer::create(tempfile::tempfile().unwrap(), 10 * PAGE).unwrap();
            runs.into_iter().for_each(|run| layer.claim(run.start * PAGE..run.end * PAGE));
            stack.push(layer);
        }
        let coats = stack.coats().map(|(run, _)| run.start / PAGE..run.end / PAGE);
        assert_eq!(Vec::from_iter(coats), [0..6, 1..2, 3..5, 7..10]);
    }
}
