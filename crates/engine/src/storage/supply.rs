//! The threads that fill a VMM's hollow layers: first what it asks for, or did last time, and then the rest.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use firesteel_proto::channel::Handle;
use firesteel_proto::lock;
use firesteel_proto::vmm::{Device, Origin};
use firesteel_store::hints_key;
use firesteel_vmm::userfaultfd;

use super::depot::{Depot, If};
use super::hollow::Hollow;
use crate::brake::Brake;
use crate::calls::Place;
use crate::vmm::Vmm;

/// A start is taken to be over when the guest has asked for nothing for the first, or after the second.
const QUIET: Duration = Duration::from_secs(2);
const LONGEST_START: Duration = Duration::from_secs(30);
/// 256 MiB.
const MOST_HINTS: usize = 1024;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

struct Supply {
    hollow: Hollow,
    brake: Arc<Brake>,
    /// The chunks that the VMM has asked for, in order, and when it last got one.
    asked: Mutex<(Vec<u64>, Instant)>,
    has_ended: AtomicBool,
}

/// Gives each hollow layer of a new machine its supplier.
pub fn arrange(
    place: &Place,
    vmm: &Vmm,
    origin: &mut Origin,
    devices: &mut [(u8, Device)],
) -> Result<()> {
    if let Origin::Restore { memory, paging, .. } = origin
        && let Some(hollow) = lowest(place, memory)?
    {
        match File::options().read(true).write(true).open(userfaultfd::DEVICE) {
            Ok(device) => *paging = Some((Handle::new(device), start(hollow, vmm)?)),
            Err(_) => hollow.complete(|| true)?,
        }
    }
    for (_, device) in devices {
        if let Device::Block { below, supplier, .. } = device {
            *supplier = lowest(place, below)?.map(|hollow| start(hollow, vmm)).transpose()?;
        }
    }
    Ok(())
}

fn lowest(place: &Place, stack: &mut Vec<Handle>) -> Result<Option<Hollow>> {
    if stack.is_empty() {
        return Ok(None);
    }
    let file = stack.remove(0).into_file();
    let hollow = Hollow::open(place, &file);
    stack.insert(0, Handle::new(file));
    hollow
}

fn start(hollow: Hollow, vmm: &Vmm) -> Result<Handle> {
    let ((near, far), asked) = (UnixStream::pair()?, Mutex::new((Vec::new(), Instant::now())));
    let supply = Arc::new(Supply { hollow, brake: vmm.brake()?, asked, has_ended: false.into() });
    let own = supply.clone();
    thread::Builder::new().spawn(move || {
        own.serve(near);
        own.has_ended.store(true, SeqCst);
    })?;
    thread::Builder::new().spawn(move || supply.run_ahead())?;
    Ok(Handle::new(far))
}

impl Supply {
    fn is_wanted(&self) -> bool {
        !self.has_ended.load(SeqCst)
    }

    fn serve(&self, mut vmm: UnixStream) {
        let (mut depot, mut number) = (None, [0; 8]);
        while vmm.read_exact(&mut number).is_ok() {
            let (number, mut hold) = (u64::from_le_bytes(number), None);
            let is_listed = loop {
                match self.hollow.fetch(&mut depot, number) {
                    Ok(is_listed) => break is_listed,
                    Err(_) if hold.is_some() => thread::sleep(BETWEEN_TRIES),
                    Err(error) => {
                        hold = self.brake.hold(format!("it is waiting for the store: {error:#}"));
                        if hold.is_none() {
                            return;
                        }
                    }
                }
            };
            let (asked, last) = &mut *lock(&self.asked);
            asked.extend(Some(number).filter(|_| is_listed && asked.len() < MOST_HINTS));
            *last = Instant::now();
            if vmm.write_all(&[0]).is_err() {
                return;
            }
        }
    }

    fn run_ahead(&self) {
        // Hints only save time.
        let _ = self.follow_and_record_hints();
        while self.is_wanted() {
            let turn = self.hollow.wait_for_turn();
            if turn.and_then(|_turn| self.hollow.complete(|| self.is_wanted())).is_ok() {
                return;
            }
            thread::sleep(BETWEEN_TRIES);
        }
    }

    fn follow_and_record_hints(&self) -> Result<()> {
        let (depot, key) = (Depot::open(&self.hollow.place)?, hints_key(&self.hollow.part));
        let (began, text) = (Instant::now(), depot.read(&key)?.unwrap_or_default().0);
        let hints = Vec::from_iter(text.split(' ').flat_map(str::parse::<u64>).take(MOST_HINTS));
        self.hollow.fetch_all(hints.clone(), || self.is_wanted())?;
        while began.elapsed() < LONGEST_START
            && let Some(left) = { QUIET.checked_sub(lock(&self.asked).1.elapsed()) }
        {
            thread::sleep(left);
        }
        let (asked, known) = (lock(&self.asked).0.clone(), BTreeSet::from_iter(hints));
        if asked.iter().any(|number| !known.contains(number)) {
            let text = Vec::from_iter(asked.iter().map(u64::to_string)).join(" ");
            depot.write(&key, text, If::Always)?;
        }
        Ok(())
    }
}
