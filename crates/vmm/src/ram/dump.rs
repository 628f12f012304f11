//! RAM as one plain file, for tools that handle such files themselves.
//!
//! The file is the user's, who may change it at any time. So it is never mapped back, as a layer is, and
//! what has changed since a dump is told by hashes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use firesteel_layers::file::{data_runs, punch};
use firesteel_layers::{PAGE, RangeSet, join, nonzero};
use firesteel_proto::vmm::Pages;
use xxhash_rust::xxh3::xxh3_128;

use super::{Base, CHEAP_GAP, Ram};

impl Ram {
    /// The vCPUs and devices must stand still.
    pub fn dump(
        &mut self,
        pagemap: &File,
        usable: &RangeSet<u64>,
        file: &File,
        pages: Pages,
        remember: bool,
    ) -> Result<()> {
        let mut runs = self.written(pagemap, usable)?;
        let starts =
            runs.iter().filter(|_| remember).flat_map(|run| run.clone().step_by(PAGE as usize));
        let hashes = HashMap::from_iter(
            starts.map(|at| (at, xxh3_128(self.mapping.bytes(&(at..at + PAGE))))),
        );
        if pages == Pages::All {
            runs = self.nonzero_runs(runs, usable)?;
            let stale = RangeSet::from_iter(data_runs(file, self.mapping.size())?);
            let fresh = RangeSet::from_iter(runs.iter().cloned());
            stale.iter().flat_map(|run| fresh.gaps(run)).try_for_each(|gap| erase(file, gap))?;
        } else if pages == Pages::Changed && remember {
            let changed = hashes.iter().filter(|(at, hash)| self.dumped.get(at) != Some(hash));
            runs = join(changed.map(|(&at, _)| at..at + PAGE).collect(), 0);
        }
        runs.iter().try_for_each(|run| file.write_all_at(self.mapping.bytes(run), run.start))?;
        self.dumped = hashes;
        Ok(())
    }

    /// It reads only the pages that can hold anything.
    fn nonzero_runs(
        &self,
        written: Vec<Range<u64>>,
        usable: &RangeSet<u64>,
    ) -> io::Result<Vec<Range<u64>>> {
        let below = match &self.base {
            Base::Zeros => Vec::new(),
            Base::File(file) => data_runs(file, self.mapping.size())?,
            Base::Unknown => usable.iter().cloned().collect(),
        };
        let places = RangeSet::from_iter(written.into_iter().chain(below));
        let search = |place: Range<u64>| {
            nonzero(self.mapping.bytes(&place))
                .map(move |run| place.start + run.start as u64..place.start + run.end as u64)
        };
        // The gap between two usable parts is never as small.
        Ok(join(places.intersection(usable).flat_map(search).collect(), CHEAP_GAP))
    }
}

fn erase(file: &File, part: Range<u64>) -> io::Result<()> {
    match punch(file, part.start, part.end - part.start) {
        Err(error) if error.kind() == ErrorKind::Unsupported => part
            .step_by(PAGE as usize)
            .try_for_each(|at| file.write_all_at(&[0; PAGE as usize], at)),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use vm_memory::{Bytes, MemoryRegionAddress};

    use super::*;

    const SIZE: u64 = 64 * PAGE;

    fn filled(byte: u8) -> File {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[byte; SIZE as usize], 0).unwrap();
        file
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn each_dump_onto_the_last_leaves_the_ram_in_the_file(
            rounds in prop::collection::vec((prop::collection::vec((0..SIZE / PAGE, 0..3u8), 0..20), 0..3usize), 1..6),
            onto_its_base: bool,
        ) {
            let (mut ram, base) = (Ram::new(SIZE, 0, false, Vec::new(), None).unwrap(), filled(7));
            punch(&base, 10 * PAGE, 30 * PAGE).unwrap();
            let file = if onto_its_base { base.try_clone().unwrap() } else { filled(9) };
            ram.load(Some(base)).unwrap();
            let (region, pagemap) = (ram.mapping.region(&(0..SIZE), 0).unwrap(), File::open("/proc/self/pagemap").unwrap());
            let (mut expected, mut found) = (ram.mapping.bytes(&(0..SIZE)).to_vec(), vec![0; SIZE as usize]);
            for (writes, kind) in [(Vec::new(), 0)].into_iter().chain(rounds) {
                for (page, byte) in writes {
                    region.write_slice(&[byte; PAGE as usize], MemoryRegionAddress(page * PAGE)).unwrap();
                    expected[(page * PAGE) as usize..][..PAGE as usize].fill(byte);
                }
                let pages = [Pages::All, Pages::Written, Pages::Changed][kind];
                ram.dump(&pagemap, &ram.usable(None), &file, pages, true).unwrap();
                file.read_exact_at(&mut found, 0).unwrap();
                prop_assert!(found == expected && ram.mapping.bytes(&(0..SIZE)) == expected);
            }
            let empty = tempfile::tempfile().unwrap();
            ram.dump(&pagemap, &ram.usable(None), &empty, Pages::Changed, true).unwrap();
            prop_assert_eq!(empty.metadata().unwrap().len(), 0);
        }
    }
}
