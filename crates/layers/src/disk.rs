//! A writable disk: one private layer on top of a sealed stack.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::file::{punch, read_or_zero, write_all};
use crate::{Layer, PAGE, Stack, Supplier};

pub struct Disk {
    below: Stack,
    top: Layer,
    supplier: Option<Supplier>,
    /// A failed sync may have dropped pages that a later sync would not write, so none may pass.
    sync_failed: bool,
}

impl Disk {
    pub fn new(below: Stack, top: Layer) -> Self {
        Self { below, top, supplier: None, sync_failed: false }
    }

    /// Opens the sealed layers too, of which the lowest may be hollow if there is a `supplier`.
    pub fn open(below: Vec<File>, top: Layer, supplier: Option<Supplier>) -> io::Result<Self> {
        let mut disk = Self { supplier, ..Self::new(Stack::default(), top) };
        disk.restack(below).map(|()| disk)
    }

    pub fn size(&self) -> u64 {
        self.top.size()
    }

    fn checked(&self, offset: u64, length: u64) -> io::Result<Range<u64>> {
        let end = offset.checked_add(length).filter(|&end| end <= self.size());
        end.map(|end| offset..end).ok_or(ErrorKind::InvalidInput.into())
    }

    pub fn read_at(&self, buffers: &mut [IoSliceMut<'_>], offset: u64) -> io::Result<()> {
        let range = self.checked(offset, buffers.iter().map(|b| b.len() as u64).sum())?;
        let mut fill = |part: Range<u64>, source: Option<&Layer>| {
            let mut window = window(buffers, part.start - offset..part.end - offset);
            if let Some(layer) = source {
                let supplier = self.supplier.as_ref().filter(|_| layer.is_hollow());
                supplier.map_or(Ok(()), |supplier| supplier.fetch(&part))?;
                // A layer that has no index yet may end before its last page.
                read_or_zero(layer.file(), &mut window, Layer::position(part.start))
            } else {
                window.iter_mut().for_each(|buffer| buffer.fill(0));
                Ok(())
            }
        };
        for run in self.top.owned().overlapping(&range) {
            fill(run.start.max(range.start)..run.end.min(range.end), Some(&self.top))?;
        }
        for gap in self.top.owned().gaps(&range) {
            self.below.holes(&gap).try_for_each(|hole| fill(hole, None))?;
            self.below.runs(gap).try_for_each(|(run, layer)| fill(run, Some(layer)))?;
        }
        Ok(())
    }

    pub fn write_at(&mut self, buffers: &mut [IoSlice<'_>], offset: u64) -> io::Result<()> {
        let range = self.checked(offset, buffers.iter().map(|b| b.len() as u64).sum())?;
        self.change(range, |file| write_all(file, buffers, Layer::position(offset)))
    }

    /// Makes a range read as zeros, and gives its space back to the host.
    pub fn zero(&mut self, offset: u64, length: u64) -> io::Result<()> {
        let range = self.checked(offset, length)?;
        self.change(range, |file| punch(file, Layer::position(offset), length))
    }

    /// Runs `write`, which replaces `range` in the top layer's file, and claims its pages.
    fn change(
        &mut self,
        range: Range<u64>,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        for edge in [range.start, range.end] {
            let page = edge - edge % PAGE;
            if page != edge && !self.top.owned().contains(&page) {
                let mut content = [0; PAGE as usize];
                self.read_at(&mut [IoSliceMut::new(&mut content)], page)?;
                self.top.file().write_all_at(&content, Layer::position(page))?;
                self.top.claim(page..page + PAGE);
            }
        }
        write(self.top.file())?;
        self.top.claim(range.start - range.start % PAGE..range.end.next_multiple_of(PAGE));
        Ok(())
    }

    /// Makes every finished write survive this process, though not a power cut.
    pub fn commit(&mut self) -> io::Result<()> {
        self.top.commit().map(drop)
    }

    /// Makes every finished write survive a power cut.
    pub fn sync(&mut self) -> io::Result<()> {
        if self.sync_failed {
            return Err(io::Error::other("an earlier write to the host's disk failed"));
        }
        let result = self.top.sync();
        // A lack of room is reported before anything is dropped, so it may be tried again.
        self.sync_failed = result.as_ref().is_err_and(|e| e.kind() != ErrorKind::StorageFull);
        result
    }

    /// Whether anything has been written over the sealed layers.
    pub fn has_changes(&self) -> bool {
        !self.top.owned().is_empty()
    }

    /// Replaces the sealed layers with others that read the same.
    pub fn restack(&mut self, below: Vec<File>) -> io::Result<()> {
        self.below = Stack::open_supplied(below, self.size(), self.supplier.is_some())?;
        Ok(())
    }

    /// Carries on in `top`, which may be larger. The old top, which must have been synced, is from
    /// then on read through `read_only`.
    pub fn seal(&mut self, read_only: File, top: Layer) {
        self.below.push(std::mem::replace(&mut self.top, top).finish(read_only));
    }
}

/// The part of `buffers` that holds the bytes `part` of their concatenation.
fn window<'a>(buffers: &'a mut [IoSliceMut<'_>], part: Range<u64>) -> Vec<IoSliceMut<'a>> {
    let mut start = 0;
    let clip = |buffer: &'a mut IoSliceMut<'_>| {
        let length = buffer.len() as u64;
        let [from, to] = [part.start, part.end].map(|at| at.saturating_sub(start).min(length));
        start += length;
        (from < to).then(|| IoSliceMut::new(&mut buffer[from as usize..to as usize]))
    };
    buffers.iter_mut().filter_map(clip).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SIZE: u64 = 24 * PAGE;

    #[derive(Clone, Debug)]
    enum Step {
        Write(Range<u64>, u8),
        Zero(Range<u64>),
        Seal,
        Reopen,
        Flatten,
    }

    fn step() -> impl Strategy<Value = Step> {
        let range =
            || (0..SIZE / 512, 0..40u64).prop_map(|(at, n)| at * 512..((at + n) * 512).min(SIZE));
        prop_oneof![
            6 => (range(), any::<u8>()).prop_map(|(range, byte)| Step::Write(range, byte)),
            2 => range().prop_map(Step::Zero),
            2 => Just(Step::Seal),
            1 => Just(Step::Reopen),
            1 => Just(Step::Flatten),
        ]
    }

    fn new_layer(files: &mut Vec<File>) -> Layer {
        files.push(tempfile::tempfile_in("/dev/shm").unwrap());
        Layer::create(files.last().unwrap().try_clone().unwrap(), SIZE).unwrap()
    }

    fn stack(files: &[File]) -> Stack {
        Stack::open(files.iter().map(|file| file.try_clone().unwrap()), SIZE).unwrap()
    }

    fn content(disk: &Disk, from: usize) -> Vec<u8> {
        let mut bytes = vec![0xee; SIZE as usize - from];
        let mut buffers: Vec<_> = bytes.chunks_mut(5000).map(IoSliceMut::new).collect();
        disk.read_at(&mut buffers, from as u64).unwrap();
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 128, ..Default::default() })]

        #[test]
        fn a_disk_behaves_as_a_byte_array(steps in prop::collection::vec(step(), 1..40), from in 0..SIZE as usize) {
            let (mut files, mut model) = (Vec::new(), vec![0; SIZE as usize]);
            let mut disk = Disk::new(Stack::default(), new_layer(&mut files));
            let mut branches = Vec::new();
            for step in steps {
                match step {
                    Step::Write(range, byte) => {
                        let part = &mut model[range.start as usize..range.end as usize];
                        part.iter_mut().enumerate().for_each(|(i, b)| *b = byte ^ (i / 7) as u8);
                        let mut buffers: Vec<_> = part.chunks(3000).map(IoSlice::new).collect();
                        disk.write_at(&mut buffers, range.start)?;
                    }
                    Step::Zero(range) => {
                        model[range.start as usize..range.end as usize].fill(0);
                        disk.zero(range.start, range.end - range.start)?;
                    }
                    Step::Seal => {
                        disk.sync()?;
                        disk.seal(files.last().unwrap().try_clone()?, new_layer(&mut files));
                        let branch = Disk::new(stack(&files[..files.len() - 1]), new_layer(&mut vec![]));
                        branches.push((branch, model.clone()));
                    }
                    Step::Reopen => {
                        disk.sync()?;
                        let (top, below) = files.split_last().unwrap();
                        disk = Disk::new(stack(below), Layer::recover(top.try_clone()?, SIZE)?);
                    }
                    Step::Flatten => {
                        disk.sync()?;
                        let deep = stack(&std::mem::take(&mut files));
                        deep.flatten_into(&mut new_layer(&mut files))?;
                        disk = Disk::new(stack(&files), new_layer(&mut files));
                    }
                }
                prop_assert!(content(&disk, from) == model[from..]);
            }
            for (branch, model) in branches {
                prop_assert!(content(&branch, 0) == model);
            }
        }
    }

    #[test]
    fn access_past_the_end_is_refused() {
        let mut disk = Disk::new(Stack::default(), new_layer(&mut vec![]));
        assert!(disk.write_at(&mut [IoSlice::new(&[1; 2])], SIZE - 1).is_err());
        assert!(disk.zero(u64::MAX, 2).is_err());
        assert!(!disk.has_changes());
    }

    #[test]
    fn a_hollow_layer_is_read_only_through_its_supplier() {
        use std::io::{Read, Write};
        use std::os::fd::OwnedFd;

        let mut files = Vec::new();
        let mut hollow = new_layer(&mut files);
        hollow.claim(0..SIZE);
        hollow.commit().and_then(|_| Layer::set_tag(hollow.file(), Some([7; 32]))).unwrap();
        let file = || hollow.file().try_clone().unwrap();
        assert_eq!(Layer::tag_of(&file()).unwrap(), Some([7; 32]));
        assert!(Layer::open(file()).is_err() && Layer::recover(file(), SIZE).is_err());
        assert!(Disk::open(vec![file()], new_layer(&mut files), None).is_err());

        let (mut near, far) = std::os::unix::net::UnixStream::pair().unwrap();
        let supplier = Supplier::new(OwnedFd::from(far).into());
        let mut disk = Disk::open(vec![file()], new_layer(&mut files), Some(supplier)).unwrap();
        let mut page = [0; PAGE as usize];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                near.read_exact(&mut [0; 8]).unwrap();
                Layer::write_pages(&file(), 0, &[1; SIZE as usize]).unwrap();
                near.write_all(&[0]).unwrap();
            });
            disk.write_at(&mut [IoSlice::new(&[2; 512])], PAGE).unwrap();
        });
        disk.read_at(&mut [IoSliceMut::new(&mut page)], PAGE).unwrap();
        assert_eq!([page[511], page[512]], [2, 1]);
        Layer::set_tag(&file(), None).and_then(|()| Layer::open(file())).unwrap();
    }
}
