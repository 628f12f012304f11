//! The guest's receive queue for one turn. A frame takes as many of its buffers as it needs.

use std::collections::VecDeque;
use std::io::IoSliceMut;

use firesteel_net::VIRTIO_HEADER;
use firesteel_net::stack::Guest;

use super::Meter;
use crate::virtio::{Misuse, Request, Ring};

/// Where virtio's header says how many buffers a frame has.
const COUNT: usize = VIRTIO_HEADER - 2;

pub struct Receiver<'r, 'a> {
    ring: &'r mut Ring<'a>,
    meter: &'r mut Meter,
    /// Buffers that have been taken from the ring, with their lengths.
    spare: VecDeque<(Request<'a>, usize)>,
    outcome: Result<(), Misuse>,
}

impl<'r, 'a> Receiver<'r, 'a> {
    pub fn new(ring: &'r mut Ring<'a>, meter: &'r mut Meter) -> Self {
        Self { ring, meter, spare: VecDeque::new(), outcome: Ok(()) }
    }

    /// Returns the buffers that were not used.
    pub fn finish(self) -> Result<(), Misuse> {
        self.spare.into_iter().rev().for_each(|(request, _)| self.ring.put_back(request));
        self.outcome
    }

    /// The index after the buffers that hold a frame which starts in the one at `index`.
    fn reserve(&mut self, mut index: usize, mut length: usize) -> Result<Option<usize>, Misuse> {
        while length > 0 {
            if index == self.spare.len() {
                let Some(request) = self.ring.pop()? else { return Ok(None) };
                // Virtio 1.2, 5.1.6.3.1
                let size = Some(request.output.len()).filter(|&size| size >= VIRTIO_HEADER);
                self.spare.push_back((request, size.ok_or(Misuse)?));
            }
            length = length.saturating_sub(self.spare[index].1);
            index += 1;
        }
        Ok(Some(index))
    }

    fn try_deliver(&mut self, head: &[u8], length: usize) -> Result<(), Misuse> {
        let count = self.reserve(0, length)?.ok_or(Misuse)?;
        let mut buffers = Vec::from_iter(self.spare.drain(..count));
        let mut head = head;
        for space in buffers.iter_mut().flat_map(|(request, _)| request.output.spaces()) {
            let Some((now, later)) = head.split_at_checked(space.len()) else {
                space[..head.len()].copy_from_slice(head);
                break;
            };
            space.copy_from_slice(now);
            head = later;
        }
        let payload = length - VIRTIO_HEADER;
        self.meter.traffic.received.0 += payload as u64;
        self.meter.frames_received += 1;
        for capture in &self.meter.captures {
            capture
                .record(buffers.iter().flat_map(|(request, _)| request.output.sources()), payload);
        }
        let first = &mut buffers[0].0.output;
        first.split_front(COUNT)?;
        first.put(&(count as u16).to_le_bytes())?;
        let mut left = length;
        self.ring.complete_together(buffers.into_iter().map(|(request, size)| {
            let written = size.min(left);
            left -= written;
            (request, written)
        }))
    }
}

impl Guest for Receiver<'_, '_> {
    fn room(&mut self, lengths: &[usize], skip: usize) -> Option<Vec<IoSliceMut<'_>>> {
        self.outcome.as_ref().ok()?;
        let mut ends = Vec::with_capacity(lengths.len());
        for &length in lengths {
            match self.reserve(ends.last().copied().unwrap_or(0), length) {
                Ok(Some(end)) => ends.push(end),
                other => {
                    self.outcome = other.map(drop);
                    break;
                }
            }
        }
        let mut room = Vec::with_capacity(*ends.last()?);
        let (mut buffers, mut start) = (self.spare.iter_mut(), 0);
        for (end, &length) in ends.into_iter().zip(lengths) {
            let mut at = 0;
            for space in buffers.by_ref().take(end - start).flat_map(|(r, _)| r.output.spaces()) {
                let [from, to] = [skip, length].map(|n| n.saturating_sub(at).min(space.len()));
                at += space.len();
                room.extend((from < to).then(|| IoSliceMut::new(&mut space[from..to])));
            }
            start = end;
        }
        Some(room)
    }

    fn deliver(&mut self, head: &[u8], length: usize) {
        if self.outcome.is_ok() {
            self.outcome = self.try_deliver(head, length);
        }
    }
}
