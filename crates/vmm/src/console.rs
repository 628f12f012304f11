//! The serial port as the machine's threads share it, and the thread that types into it.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use firesteel_devices::serial::Serial;
use firesteel_proto::lock;
use rustix::event::{PollFd, PollFlags, poll};

pub struct Console {
    pub serial: Mutex<Serial>,
    /// It changes only under the lock.
    typist_waits: AtomicBool,
    emptied: Condvar,
}

impl Console {
    pub fn new(serial: Serial) -> Self {
        Self { serial: Mutex::new(serial), typist_waits: false.into(), emptied: Condvar::new() }
    }

    pub fn read(&self, register: u8) -> u8 {
        let mut serial = lock(&self.serial);
        let value = serial.read(register);
        if self.typist_waits.load(Relaxed) && !serial.has_input() {
            self.typist_waits.store(false, Relaxed);
            self.emptied.notify_one();
        }
        value
    }

    pub fn write(&self, register: u8, value: u8) {
        lock(&self.serial).write(register, value);
    }

    /// Gives the guest all of `input`, as fast as it reads.
    pub fn type_in(&self, mut input: File) {
        let mut buffer = [0; 256];
        loop {
            let mut left = match input.read(&mut buffer) {
                Ok(count @ 1..) => &buffer[..count],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(&input, PollFlags::IN)], None);
                    continue;
                }
                _ => return,
            };
            let mut serial = lock(&self.serial);
            while let rest @ [_, ..] = &left[serial.give(left)..] {
                left = rest;
                self.typist_waits.store(true, Relaxed);
                serial = self.emptied.wait(serial).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }
}
