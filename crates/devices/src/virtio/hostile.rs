//! Guests that do whatever a string of bytes says, for property tests and fuzzing.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::driver::{Driver, Make, QUEUE, RAM, Wires, areas};
use super::samples::{self, REGION};
use super::vsock::Vsock;
use super::vsock::packet::{DATA, Ports};
use super::{NOTIFY_REGISTER, SavedDevice, Slot, Wakeups};

const DEVICES: [Make; 10] = {
    use samples::*;
    [&balloon, &block, &card, &drive, &mem, &pmem, &rng, &shares, &shelf, &vsock]
};

/// Choices. It gives zeros once it has run out.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    /// Mostly small, often at an edge, and now and then anything.
    fn number(&mut self) -> u64 {
        let edges = [512, 513, 4096, RAM, REGION.start, 1 << 16, 1 << 32, 0];
        match self.below(8) {
            0..4 => self.below(16) as u64,
            4 | 5 => self.byte().into(),
            6 => edges[self.below(edges.len())].wrapping_sub(self.below(3) as u64),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    fn words(&mut self) -> Vec<u8> {
        (0..self.below(8)).flat_map(|_| self.number().to_le_bytes()).collect()
    }
}

/// No register, ring or descriptor makes a device panic, and a reset leaves it as new.
pub fn queues(script: &[u8]) {
    let mut script = Script(script);
    let mut driver = Driver::new(DEVICES[script.below(DEVICES.len())]);
    while !script.0.is_empty() {
        let queue = script.below(4);
        let ([table, available, _, buffers], ram) = (areas(queue), &driver.memory.ram);
        match script.below(10) {
            0 => {
                let register = 4 * script.below(0x44) as u32;
                // That would start a thread, which never ends.
                if register != NOTIFY_REGISTER {
                    driver.set(register, script.number() as u32);
                }
            }
            1 => driver.slot.read(script.number() as u32, &mut [0; 8][..script.below(9)]),
            2 | 3 => {
                let at = GuestAddress(table + 16 * script.below(QUEUE.into()) as u64);
                let address = script.number().wrapping_add([0, table, buffers][script.below(3)]);
                let (flags, next) = (script.below(8) as u64, script.below(10) as u64);
                let rest = script.number() & 0xffff_ffff | flags << 32 | next << 48;
                ram.write_obj([address, rest], at).unwrap();
            }
            4 => {
                let at = GuestAddress(available + 2 * script.below(11) as u64);
                ram.write_obj(script.number() as u16, at).unwrap();
            }
            5..8 => driver.offer(queue, &script.words(), script.number() as usize % 0x1_0000),
            _ => _ = driver.slot.freeze().process(&[], false),
        }
    }
    driver.slot.freeze().save();
    driver.set(VIRTIO_MMIO_STATUS, 0);
    assert_eq!([VIRTIO_MMIO_STATUS, VIRTIO_MMIO_INTERRUPT_STATUS].map(|r| driver.get(r)), [0, 0]);
}

/// Whatever packets a guest sends, the host reads from a stream only what was sent to it.
pub fn vsock(script: &[u8]) {
    let (mut script, wakeups) = (Script(script), OnceLock::new());
    let mut driver = Driver::new(&|own| samples::vsock(wakeups.get_or_init(|| own).clone()));
    let mut streams = [0, 1, 2].map(|port| {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        driver.slot.freeze().device::<Vsock>().unwrap().connect(port, far, false).unwrap();
        near
    });
    while !script.0.is_empty() {
        let port = script.below(streams.len());
        let (stream, mut buffer) = (&mut streams[port], [0; 4096]);
        let ports = Ports { host: (1 << 30) + 1 + port as u32, guest: port as u32 };
        match script.below(12) {
            0 => _ = stream.write(&buffer[..script.number() as usize % buffer.len()]),
            1 => _ = stream.shutdown([Shutdown::Read, Shutdown::Write][script.below(2)]),
            2 => {
                let count = stream.read(&mut buffer).unwrap_or(0);
                assert!(buffer[..count].iter().all(|&byte| byte == port as u8 + 1));
            }
            3..6 => driver.offer(0, &[], 44 + script.number() as usize % 4096),
            kind => {
                let op = if kind < 8 { DATA } else { script.below(9) as u16 };
                let data = vec![port as u8 + 1; script.number() as usize % 0x1_0000];
                let mut packet = samples::from_guest(ports, op, script.below(4) as u32, &data);
                // Its length, type, operation, flags and credit, and the addresses' high halves.
                let field = [24, 28, 32, 36, 40, 4, 12, 40, 40, 40][script.below(10)];
                packet[field..field + 4].copy_from_slice(&script.number().to_le_bytes()[..4]);
                driver.offer(1, &packet, 0);
            }
        }
        let ready = wakeups.get().unwrap().wait(Some(Duration::ZERO));
        driver.slot.freeze().process(&ready, false);
    }
}

/// A device refuses saved state that has had `damage` laid over it, or else runs from it.
pub fn saved_state(damage: &[u8]) {
    let mut script = Script(damage);
    let make = DEVICES[script.below(DEVICES.len())];
    let mut driver = Driver::new(make);
    let mut bytes = postcard::to_stdvec(&driver.slot.freeze().save()).unwrap();
    bytes.iter_mut().for_each(|byte| *byte ^= script.byte());
    driver.offer(0, &[0; 24], 513);
    let Ok(saved) = postcard::from_bytes::<SavedDevice>(&[&bytes, script.0].concat()) else {
        return;
    };
    let (wakeups, wires) = (Arc::new(Wakeups::new().unwrap()), Box::new(Wires::default()));
    if let Ok(slot) = Slot::new(make(wakeups.clone()), Some(&saved), wakeups, driver.memory, wires)
    {
        slot.freeze().save();
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn devices_survive_any_driver(script in vec(any::<u8>(), 0..400)) {
            super::queues(&script);
        }

        #[test]
        fn streams_stay_apart_under_any_packets(script in vec(any::<u8>(), 0..400)) {
            super::vsock(&script);
        }

        #[test]
        fn damaged_state_is_refused_or_runs(
            device: u8,
            damage in vec(prop_oneof![40 => Just(0), 1 => any::<u8>()], 0..100),
        ) {
            super::saved_state(&[&[device], &damage[..]].concat());
        }
    }
}
