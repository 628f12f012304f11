//! Whether there is room for more: on the host, and within a token's quota.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use firesteel_engine::{Engine, Headroom};
use firesteel_proto::agent::FailureKind::{Capacity, Quota};
use firesteel_proto::{ByteSize, lock};

use crate::Settings;

/// What a VM takes by the time that it has started. The rest comes only as it is touched.
const EACH_START: ByteSize = ByteSize::mib(16);
/// A VM needs this much to be free, or its own size if that is less.
const ROOM_TO_WORK: ByteSize = ByteSize::mib(512);
const FRESH: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Admission {
    engine: Engine,
    home: PathBuf,
    /// With its time, and the starts that it does not show yet.
    reading: Mutex<Option<(Headroom, Instant, usize)>>,
    pub starting: AtomicUsize,
    pub pool_starts: AtomicUsize,
}

/// It is counted for as long as it lives.
pub struct Counted(&'static AtomicUsize, usize);

impl Counted {
    pub fn new(counter: &'static AtomicUsize, count: usize) -> Self {
        counter.fetch_add(count, SeqCst);
        Self(counter, count)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

impl Admission {
    pub fn new(engine: Engine, home: &Path) -> Self {
        let (reading, starting, pool_starts) = Default::default();
        Self { engine, home: home.into(), reading, starting, pool_starts }
    }

    pub fn admit(
        &'static self,
        settings: &Settings,
        starts: usize,
        memory: ByteSize,
    ) -> Result<Counted> {
        let mut reading = lock(&self.reading);
        let (free, _, unseen) = match &mut *reading {
            Some(last) if last.1.elapsed() < FRESH => last,
            stale => {
                let (mut free, own) = (self.engine.headroom()?, rustix::fs::statvfs(&self.home)?);
                free.disk = free.disk.min(ByteSize(own.f_bavail * own.f_frsize));
                stale.insert((free, Instant::now(), self.starting.load(SeqCst)))
            }
        };
        let wanted = settings.keep_memory.0
            + (*unseen + starts) as u64 * EACH_START.0
            + memory.min(ROOM_TO_WORK).0;
        ensure!(
            starts == 0 || free.memory.0 >= wanted,
            Capacity.saying("the host has too little memory free; try again later")
        );
        ensure!(
            free.disk >= settings.keep_disk,
            Capacity.saying("the host has too little disk free; try again later")
        );
        *unseen += starts;
        Ok(Counted::new(&self.starting, starts))
    }
}

/// Keeps count of a tenant's VMs. They are listed only when the count nears a quota.
#[derive(Default)]
pub struct Tally {
    /// At most how many there are, if that is known, and how many of those are being made.
    counts: Mutex<(Option<usize>, usize)>,
    settled: Condvar,
}

pub struct Making(Arc<Tally>, usize);

impl Drop for Making {
    fn drop(&mut self) {
        lock(&self.0.counts).1 -= self.1;
        self.0.settled.notify_all();
    }
}

impl Tally {
    pub fn admit(
        self: &Arc<Self>,
        engine: &Engine,
        new: usize,
        most: Option<usize>,
    ) -> Result<Making> {
        let mut counts = lock(&self.counts);
        if let Some(most) = most.filter(|_| new > 0) {
            let is_near =
                |counts: &(Option<usize>, usize)| counts.0.is_none_or(|bound| bound + new > most);
            let waited = self
                .settled
                .wait_timeout_while(counts, PATIENCE, |counts| is_near(counts) && counts.1 > 0);
            counts = waited.unwrap_or_else(PoisonError::into_inner).0;
            if is_near(&counts) {
                counts.0 = Some(engine.list()?.len() + counts.1);
            }
            ensure!(
                !is_near(&counts),
                Quota.saying(format_args!(
                    "the token allows at most {most} sandboxes, with those in pools; remove some"
                ))
            );
        }
        *counts = (counts.0.map(|bound| bound + new), counts.1 + new);
        Ok(Making(self.clone(), new))
    }
}
