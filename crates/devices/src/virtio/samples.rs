//! One of each device, with nothing real behind it, for tests.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use firesteel_layers::{Disk, Layer, RangeSet, Stack};
use firesteel_proto::lock;
use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::IntoBytes;

use super::block::{Block, Layered};
use super::drive::Drive;
use super::mem::{BLOCK, Backing, Mem};
use super::shelf::Shelf;
use super::vsock::packet::{GUEST_CID, HOST_CID, Header, Ports};
use super::{Device, Wakeups};

pub const DISK: u64 = 1 << 20;
pub const REGION: Range<u64> = 1 << 36..2 << 36;

/// The parts that can be used.
#[derive(Clone, Default)]
pub struct Usable(pub Arc<Mutex<RangeSet<u64>>>);

impl Backing for Usable {
    fn plug(&self, part: &Range<u64>) -> io::Result<()> {
        lock(&self.0).insert(part.clone());
        Ok(())
    }

    fn unplug(&self, part: &Range<u64>) -> io::Result<()> {
        lock(&self.0).remove(part.clone());
        Ok(())
    }
}

pub fn balloon(_: Arc<Wakeups>) -> Box<dyn Device> {
    Box::new(super::balloon::Balloon::default())
}

pub fn block(_: Arc<Wakeups>) -> Box<dyn Device> {
    let top = Layer::create(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap().into(), DISK);
    let disk = Disk::new(Stack::default(), top.unwrap());
    Box::new(Block::new(Layered { disk, durable: true }, |error| panic!("{error}")))
}

pub fn drive(_: Arc<Wakeups>) -> Box<dyn Device> {
    let file = std::fs::File::from(memfd_create("drive", MemfdFlags::CLOEXEC).unwrap());
    file.set_len(DISK).and_then(|()| file.set_modified(std::time::UNIX_EPOCH)).unwrap();
    Box::new(Block::new(Drive::new(file, true, true).unwrap(), |error| panic!("{error}")))
}

/// Its server has gone, and so it answers every request with an error.
pub fn shares(_: Arc<Wakeups>) -> Box<dyn Device> {
    Box::new(super::shares::Shares::new(std::os::unix::net::UnixStream::pair().unwrap().0))
}

pub fn mem_over(usable: &Usable, blocks: u64) -> Box<dyn Device> {
    let mut mem = Mem::new(REGION, usable.clone());
    mem.request(blocks * BLOCK).unwrap();
    Box::new(mem)
}

pub fn mem(_: Arc<Wakeups>) -> Box<dyn Device> {
    mem_over(&Usable::default(), 8)
}

pub fn card(wakeups: Arc<Wakeups>) -> Box<dyn Device> {
    Box::new(super::net::Net::with_stack(wakeups))
}

pub fn pmem(_: Arc<Wakeups>) -> Box<dyn Device> {
    Box::new(super::pmem::Pmem { address: 4 << 30, size: 2 << 20, file: None })
}

pub fn rng(_: Arc<Wakeups>) -> Box<dyn Device> {
    Box::new(super::rng::Rng)
}

/// Bay 1 has a page of sevens.
pub fn shelf(_: Arc<Wakeups>) -> Box<dyn Device> {
    let file = memfd_create("disk", MemfdFlags::CLOEXEC).unwrap();
    let (mut layer, mut shelf) = (Layer::create(file.into(), 4096).unwrap(), Shelf::default());
    layer.put(0, &[7; 4096]).unwrap();
    shelf.set(1, Some(layer));
    Box::new(shelf)
}

pub fn vsock(wakeups: Arc<Wakeups>) -> Box<dyn Device> {
    Box::new(super::vsock::Vsock::new(wakeups, None))
}

/// A vsock packet that gives 10 bytes of credit.
pub fn from_guest(ports: Ports, op: u16, flags: u32, data: &[u8]) -> Vec<u8> {
    let header = Header {
        src_cid: GUEST_CID.into(),
        dst_cid: HOST_CID.into(),
        src_port: ports.guest.into(),
        dst_port: ports.host.into(),
        len: (data.len() as u32).into(),
        flags: flags.into(),
        buf_alloc: 10.into(),
        ..Header::to_guest(GUEST_CID, ports, op)
    };
    [header.as_bytes(), data].concat()
}
