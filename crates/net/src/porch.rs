//! A Unix socket whose callers reach a guest's vsock ports, by Firecracker's handshake: they send
//! `CONNECT PORT\n`, and are told `OK HOST-PORT\n` or are hung up on.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{SocketFlags, accept_with};

/// Beyond this, the caller that has taken longest over its line is dropped.
const MOST_WAITING: usize = 256;
const LONGEST_LINE: usize = 32;
const LISTENER: u64 = 0;

/// It is readable while [`Self::hear`] has something to do.
pub struct Porch {
    listener: UnixListener,
    events: OwnedFd,
    callers: BTreeMap<u64, (UnixStream, Vec<u8>)>,
    last_number: u64,
}

impl Porch {
    pub fn new(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let events = epoll::create(CreateFlags::CLOEXEC)?;
        epoll::add(&events, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
        Ok(Self { listener, events, callers: BTreeMap::new(), last_number: LISTENER })
    }

    /// Gives a caller that has said which port it wants.
    pub fn hear(&mut self) -> Option<(u32, UnixStream)> {
        let mut space = [MaybeUninit::uninit()];
        let (events, _) = epoll::wait(&self.events, &mut space, Some(&Timespec::default())).ok()?;
        let number = events.first()?.data.u64();
        if number == LISTENER {
            let caller =
                accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok()?;
            self.last_number += 1;
            epoll::add(&self.events, &caller, EventData::new_u64(self.last_number), EventFlags::IN)
                .ok()?;
            self.callers.insert(self.last_number, (caller.into(), Vec::new()));
            if self.callers.len() > MOST_WAITING {
                self.callers.pop_first();
            }
            return None;
        }
        let (mut caller, mut line) = self.callers.remove(&number)?;
        // What follows the line is the guest's.
        let mut byte = [0];
        while !line.ends_with(b"\n") {
            match caller.read(&mut byte) {
                Ok(1) if line.len() < LONGEST_LINE => line.extend(byte),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.callers.insert(number, (caller, line));
                    return None;
                }
                _ => return None,
            }
        }
        epoll::delete(&self.events, &caller).ok()?;
        let (word, port) = str::from_utf8(&line).ok()?.split_once(' ')?;
        Some((port.trim().parse().ok().filter(|_| word.eq_ignore_ascii_case("connect"))?, caller))
    }
}

impl AsFd for Porch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
