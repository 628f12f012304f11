//! What tests share, one test at a time.
//!
//! An emulated host may have only one CPU, so tests that run side by side would leave the other cores
//! idle if they shared it. Each takes a *lane* instead, and inherits what the last test in it has cached.

use std::ops::Deref;
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::thread;

use firesteel_proto::lock;

const LANES: usize = 4;

static TAKEN: Mutex<[bool; LANES]> = Mutex::new([false; LANES]);
static FREED: Condvar = Condvar::new();

thread_local! {
    static LANE: Lane = Lane::take();
}

struct Lane(usize);

impl Lane {
    fn take() -> Self {
        assert!(thread::current().name().is_some(), "only a test's own thread has a lane");
        let mut taken = lock(&TAKEN);
        loop {
            if let Some(free) = taken.iter().position(|&is_taken| !is_taken) {
                taken[free] = true;
                return Self(free);
            }
            taken = FREED.wait(taken).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        lock(&TAKEN)[self.0] = false;
        FREED.notify_one();
    }
}

/// Like `LazyLock`, with a value for each lane.
pub struct PerLane<T> {
    values: [OnceLock<T>; LANES],
    make: fn() -> T,
}

impl<T> PerLane<T> {
    pub const fn new(make: fn() -> T) -> Self {
        Self { values: [const { OnceLock::new() }; LANES], make }
    }
}

impl<T> Deref for PerLane<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.values[LANE.with(|lane| lane.0)].get_or_init(self.make)
    }
}
