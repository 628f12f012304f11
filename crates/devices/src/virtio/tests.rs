//! Every device, worked through its transport by a test driver.

mod memory;
mod net;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use firesteel_proto::ByteSize;
use firesteel_proto::vmm::Rate;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, IntoBytes};

use super::driver::{Driver, areas};
use super::samples::{
    DISK, balloon, block, card, drive, from_guest, mem, pmem, rng, shares, shelf, vsock,
};
use super::vsock::Vsock;
use super::vsock::packet::*;
use super::*;

fn block_request(kind: u32, sector: u64, data: &[u8]) -> Vec<u8> {
    [&u64::from(kind).to_le_bytes(), &sector.to_le_bytes(), data].concat()
}

/// Generates the tests that every device must pass, from one request that it accepts.
macro_rules! every_device {
    ($($device:ident: $queue:expr, $input:expr, $output:expr;)*) => {$(
        mod $device {
            use super::*;

            #[test]
            fn saves_the_same_after_a_restore_and_loses_no_request() {
                let mut driver = Driver::new(&$device);
                let answer = driver.request($queue, &$input, $output);
                driver.offer($queue, &$input, $output);
                let saved = driver.migrate(&$device);
                assert_eq!(driver.slot.freeze().save(), saved);
                let _gateway = plug_card(&driver);
                assert_eq!(driver.completion($queue).len(), answer.len());
                assert_eq!(driver.request($queue, &$input, $output).len(), answer.len());
            }
        }
    )*};
}

/// A restored card takes no frame until it has its gateway. Gives the far end of that.
fn plug_card(driver: &Driver) -> Option<UnixStream> {
    let (near, far) = UnixStream::pair().unwrap();
    let cable = firesteel_proto::vmm::Cable::Gateway {
        socket: firesteel_proto::channel::Handle::new(near),
        listening: false,
    };
    let must_wake = driver.slot.freeze().device::<super::net::Net>()?.plug(cable).unwrap();
    must_wake.then(|| driver.slot.wake());
    Some(far)
}

mod each {
    use super::*;

    every_device! {
        balloon: 0, 1500u32.to_le_bytes(), 0;
        block: 0, block_request(VIRTIO_BLK_T_IN, 0, &[]), 513;
        mem: 0, memory::order(crate::virtio::mem::PLUG, 0, 1), 10;
        card: 1, [0; 80], 0;
        drive: 0, block_request(VIRTIO_BLK_T_IN, 0, &[]), 513;
        pmem: 0, [0; 4], 4;
        shares: 1, [0; 40], 16;
        rng: 0, [], 32;
        shelf: 0, block_request(VIRTIO_BLK_T_IN, 0, &[]), 513;
        vsock: 1, from_guest(Ports { host: 1, guest: 2 }, REQUEST, 0, &[]), 0;
    }
}

#[test]
fn a_disk_reads_what_was_written_until_it_is_discarded() {
    let mut driver = Driver::new(&block);
    let ok = [VIRTIO_BLK_S_OK as u8];
    assert_eq!(u64::from(driver.get(VIRTIO_MMIO_CONFIG)), DISK / 512);
    assert_eq!(driver.request(0, &block_request(VIRTIO_BLK_T_OUT, 3, &[7; 1024]), 1), ok);
    assert_eq!(driver.request(0, &block_request(VIRTIO_BLK_T_FLUSH, 0, &[]), 1), ok);
    let sector_4 = [4u64, 1].as_bytes();
    assert_eq!(driver.request(0, &block_request(VIRTIO_BLK_T_DISCARD, 0, sector_4), 1), ok);
    let read = driver.request(0, &block_request(VIRTIO_BLK_T_IN, 2, &[]), 3 * 512 + 1);
    assert_eq!(read, [&[0; 512][..], &[7; 512], &[0; 512], &ok].concat());
}

#[test]
fn a_request_past_the_end_of_a_disk_fails_alone() {
    let mut driver = Driver::new(&block);
    for sector in [DISK / 512, u64::MAX] {
        let status = driver.request(0, &block_request(VIRTIO_BLK_T_OUT, sector, &[1; 512]), 1);
        assert_eq!(status, [VIRTIO_BLK_S_IOERR as u8]);
    }
    assert_eq!(driver.request(0, &block_request(99, 0, &[]), 1), [VIRTIO_BLK_S_UNSUPP as u8]);
}

#[test]
fn a_throttled_request_waits_until_its_limit_is_lifted_or_the_device_is_saved() {
    let mut driver = Driver::new(&rng);
    let completed = |driver: &Driver| {
        let _still = driver.slot.freeze();
        driver.memory.ram.read_obj::<u16>(GuestAddress(areas(0)[2] + 2)).unwrap()
    };
    for (round, save) in [(1, false), (3, true)] {
        driver.slot.throttle(None, Rate { bytes: ByteSize(1), requests: 0 }.into());
        // Both are there for the turn that completes the first, which runs up a debt of minutes.
        let slot = driver.slot.clone();
        let frozen = slot.freeze();
        (0..2).for_each(|_| driver.offer(0, &[], 256));
        drop(frozen);
        driver.set(NOTIFY_REGISTER, 0);
        driver.completion(0);
        assert_eq!(completed(&driver), round);
        if save {
            drop(slot.freeze().save())
        } else {
            slot.throttle(None, Rate::default().into())
        }
        assert_eq!(driver.completion(0).len(), 256);
    }
}

#[test]
fn a_throttled_queue_carries_on_by_itself() {
    let mut driver = Driver::new(&rng);
    driver.slot.throttle(None, Rate { bytes: ByteSize(0), requests: 20 }.into());
    (0..5).for_each(|_| driver.offer(0, &[], 8));
    driver.set(NOTIFY_REGISTER, 0);
    (0..5).for_each(|_| assert_eq!(driver.completion(0).len(), 8));
}

#[test]
fn entropy_differs_each_time() {
    let mut driver = Driver::new(&rng);
    assert_ne!(driver.request(0, &[], 32), driver.request(0, &[], 32));
}

fn receive(driver: &mut Driver) -> (Header, Vec<u8>) {
    let packet = driver.request(0, &[], 100);
    let (header, data) = Header::read_from_prefix(&packet).unwrap();
    (header, data.into())
}

/// A stream that the host has opened and the guest has accepted, with 10 bytes of credit.
fn stream() -> (Driver, UnixStream, Ports) {
    let (mut driver, (near, far)) = (Driver::new(&vsock), UnixStream::pair().unwrap());
    driver.slot.freeze().device::<Vsock>().unwrap().connect(5, far, false).unwrap();
    let (call, _) = receive(&mut driver);
    assert_eq!((call.op.get(), call.dst_port.get()), (REQUEST, 5));
    let ports = Ports { host: call.src_port.get(), guest: 5 };
    driver.request(1, &from_guest(ports, RESPONSE, 0, &[]), 0);
    (driver, near, ports)
}

#[test]
fn a_stream_keeps_within_the_guests_credit_and_then_passes_on_its_end() {
    let (mut driver, mut socket, ports) = stream();
    socket.write_all(b"0123456789abc").unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(receive(&mut driver).1, b"0123456789");
    let mut update = from_guest(ports, CREDIT_UPDATE, 0, &[]);
    update[40] = 10;
    driver.request(1, &update, 0);
    assert_eq!(receive(&mut driver).1, b"abc");
    let (end, _) = receive(&mut driver);
    assert_eq!((end.op.get(), end.flags.get()), (SHUTDOWN, NO_SEND));
}

#[test]
fn what_a_guest_sent_before_it_closed_all_arrives() {
    let (mut driver, mut socket, ports) = stream();
    let sent: Vec<u8> = (0..256 << 10).map(|at| (at % 251) as u8).collect();
    for piece in sent.chunks(64 << 10) {
        driver.request(1, &from_guest(ports, DATA, 0, piece), 0);
    }
    driver.request(1, &from_guest(ports, SHUTDOWN, NO_SEND | NO_RECEIVE, &[]), 0);
    assert_eq!(receive(&mut driver).0.op, RESET);
    let mut received = Vec::new();
    socket.read_to_end(&mut received).unwrap();
    assert!(received == sent);
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let (mut driver, _socket, ports) = stream();
    for _ in 0..64 {
        driver.request(1, &from_guest(ports, DATA, 0, &[0; 64 << 10]), 0);
    }
    assert_eq!(receive(&mut driver).0.op, RESET);
}

#[test]
fn a_restore_resets_the_streams_that_were_open() {
    let (mut driver, _socket, ports) = stream();
    driver.migrate(&vsock);
    let (packet, _) = receive(&mut driver);
    assert_eq!((packet.op.get(), packet.src_port.get()), (RESET, ports.host));
}

#[test]
fn the_shelf_has_each_disk_in_its_bay_and_takes_no_write() {
    let (mut driver, bay) = (Driver::new(&shelf), firesteel_proto::mounts::BAY.0 / 512);
    let written = driver.request(0, &block_request(VIRTIO_BLK_T_OUT, bay + 7, &[1; 512]), 1);
    assert_eq!(written, [VIRTIO_BLK_S_IOERR as u8]);
    for (sector, sevens) in [(0, 0), (bay, 1024), (bay + 7, 512), (bay + 9, 0), (2 * bay, 0)] {
        let read = driver.request(0, &block_request(VIRTIO_BLK_T_IN, sector, &[]), 1025);
        assert_eq!(read, [vec![7; sevens], vec![0; 1025 - sevens]].concat(), "{sector}");
    }
}
