//! A VM that holds itself still unless it is told, again and again, that it may run.
//!
//! The deadline is in a file, and a thread of the keeper watches it. So a renewal needs neither the
//! keeper's loop nor the VMM, which may be the very things that are being held.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::OFlags;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::folder::{Document, Folder, if_found};
use crate::vmm::Vmm;

/// It is there while a keeper is watching it, and holds nanoseconds of `CLOCK_BOOTTIME`.
pub const DEADLINE: &str = "deadline";
const LONGEST_NAP: Duration = Duration::from_secs(1);
const WHILE_HELD: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub period: Duration,
}

impl Document for Lease {
    const FILE: &str = "lease.json";
    const FORMAT: u32 = 1;
}

/// Unlike `Instant`, it runs on while the host is suspended.
fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Deadline(Duration);

impl Lease {
    pub fn of(folder: &Folder) -> Result<Option<Self>> {
        if_found(folder.read())
    }

    pub fn deadline(self) -> Deadline {
        Deadline(now().saturating_add(self.period))
    }
}

impl Deadline {
    fn write(self, file: &File) -> Result<()> {
        let nanoseconds = u64::try_from(self.0.as_nanos()).unwrap_or(u64::MAX);
        Ok(file.write_all_at(&nanoseconds.to_ne_bytes(), 0)?)
    }

    /// Says whether a keeper is watching.
    pub fn announce(self, folder: &Folder) -> Result<bool> {
        let file = if_found(folder.open_file(DEADLINE, OFlags::WRONLY))?;
        Ok(file.map(|file| self.write(&file)).transpose()?.is_some())
    }

    pub fn enforce(self, folder: &Folder, vmm: &Vmm) -> Result<()> {
        let file = folder.open_file(DEADLINE, OFlags::RDWR | OFlags::CREATE)?;
        self.write(&file)?;
        let (brake, mut hold) = (vmm.brake()?, None);
        let mut look = move || {
            let mut bytes = [0; 8];
            // If it cannot be read, it has passed.
            let _ = file.read_exact_at(&mut bytes, 0);
            let left = Duration::from_nanos(u64::from_ne_bytes(bytes)).checked_sub(now());
            match left {
                Some(_) => hold = None,
                None if hold.is_none() => hold = brake.hold("its lease has run out".into()),
                None => {}
            }
            left.map_or(WHILE_HELD, |left| left.min(LONGEST_NAP))
        };
        let mut nap = look();
        thread::Builder::new().spawn(move || {
            loop {
                thread::sleep(nap);
                nap = look();
            }
        })?;
        Ok(())
    }
}
