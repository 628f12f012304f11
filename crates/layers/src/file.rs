//! Whole transfers between a file and memory that is in pieces, and the file's holes.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

/// Reads until `buffers` are full. What lies past the file's end reads as zeros.
pub fn read_or_zero(
    file: &File,
    mut buffers: &mut [IoSliceMut<'_>],
    mut at: u64,
) -> io::Result<()> {
    while !buffers.is_empty() {
        let count = rustix::io::preadv(file, buffers, at)?;
        if count == 0 {
            buffers.iter_mut().for_each(|buffer| buffer.fill(0));
            break;
        }
        IoSliceMut::advance_slices(&mut buffers, count);
        at += count as u64;
    }
    Ok(())
}

pub fn write_all(file: &File, mut buffers: &mut [IoSlice<'_>], mut at: u64) -> io::Result<()> {
    while !buffers.is_empty() {
        let count = rustix::io::pwritev(file, buffers, at)?;
        IoSlice::advance_slices(&mut buffers, count);
        at += count as u64;
    }
    Ok(())
}

/// Makes a range read as zeros, and gives its space back.
pub fn punch(file: &File, at: u64, length: u64) -> io::Result<()> {
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, length)?)
}

/// The first page from `at` on that is not all hole. A guest's discards leave gigabytes of those.
pub fn next_data(file: &File, at: u64) -> io::Result<u64> {
    match seek(file, SeekFrom::Data(at)) {
        Err(Errno::NXIO) => Ok(u64::MAX),
        data => Ok(data? / crate::PAGE * crate::PAGE),
    }
}

/// The runs of pages before `end` that are not all hole.
pub fn data_runs(file: &File, end: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut runs, mut at) = (Vec::new(), 0);
    while let start = next_data(file, at)?
        && start < end
    {
        at = match seek(file, SeekFrom::Hole(start + crate::PAGE - 1)) {
            // The file ends within that page.
            Err(Errno::NXIO) => start + crate::PAGE,
            hole => hole?.next_multiple_of(crate::PAGE),
        };
        runs.push(start..at.min(end));
    }
    Ok(runs)
}
