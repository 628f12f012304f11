//! Devices' threads. A vCPU often asks for one, but only the main thread's filter lets it start one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::{io, mem, thread};

use firesteel_devices::virtio::Work;
use firesteel_proto::lock;
use rustix::event::{EventfdFlags, eventfd};

use crate::policy;

/// It is readable while a thread is waiting to be started.
pub struct DeviceThreads {
    bell: OwnedFd,
    waiting: Mutex<Vec<Work>>,
}

impl DeviceThreads {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bell: eventfd(0, EventfdFlags::CLOEXEC)?, waiting: Mutex::default() })
    }

    pub fn ask(&self, work: Work) {
        lock(&self.waiting).push(work);
        rustix::io::write(&self.bell, &1u64.to_ne_bytes()).expect("each device rings once");
    }

    pub fn start_waiting(&self) -> io::Result<()> {
        rustix::io::read(&self.bell, &mut [0; 8])?;
        let waiting = mem::take(&mut *lock(&self.waiting));
        waiting.into_iter().try_for_each(|work| {
            let confined = || {
                firesteel_jail::narrow(policy::device_thread());
                work();
                // A thread's exit takes calls that its filter lacks.
                loop {
                    thread::park();
                }
            };
            thread::Builder::new().spawn(confined).map(drop)
        })
    }
}

impl AsFd for DeviceThreads {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
