//! A client's attachment to a process in a VM.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use firesteel_proto::agent::{CHUNK, Exit, Failure, Input, Output, STDIN_WINDOW};
use firesteel_proto::frame::{self, Bytes, Inbox};

use crate::guest::AGENT_GRACE;
use crate::record::KILLED;
use crate::vmm::printable;

/// Far above all that the buffers between a process and its client hold.
const MOST_LATE: usize = 16 << 20;
/// The least that a frame takes.
const FRAME: usize = 5;

pub struct Session {
    inbox: Inbox,
    input: SessionInput,
    deadline: Option<Instant>,
    /// Bytes that have come since the deadline.
    late: usize,
    _end: End,
}

/// Once nobody reads the session, no room is made, and so no writer may wait for it.
struct End(SessionInput);

impl Drop for End {
    fn drop(&mut self) {
        *firesteel_proto::lock(&self.0.0.stdin_room) = usize::MAX;
        self.0.0.room_made.notify_all();
    }
}

/// The sending half of a session. Any thread may use it.
#[derive(Clone)]
pub struct SessionInput(Arc<Shared>);

struct Shared {
    socket: UnixStream,
    /// Held while a frame is written.
    turn: Mutex<()>,
    stdin_room: Mutex<usize>,
    room_made: Condvar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Session {
    pub(crate) fn new(socket: UnixStream) -> Self {
        let (turn, room_made) = Default::default();
        let shared = Shared { socket, turn, stdin_room: Mutex::new(STDIN_WINDOW), room_made };
        let input = SessionInput(Arc::new(shared));
        Self { inbox: Inbox::default(), _end: End(input.clone()), input, deadline: None, late: 0 }
    }

    /// Gives up on a process whose timeout the guest fails to enforce.
    pub(crate) fn with_timeout(self, timeout: Option<Duration>) -> Self {
        let deadline = timeout
            .and_then(|timeout| Instant::now().checked_add(timeout.saturating_add(AGENT_GRACE)));
        Self { deadline, ..self }
    }

    pub fn input(&self) -> SessionInput {
        self.input.clone()
    }

    /// Gives `output` all that the process writes, and returns when the process has ended.
    pub fn finish(mut self, mut output: impl FnMut(Stream, &[u8]) -> Result<()>) -> Result<Exit> {
        loop {
            if let Some(exit) = self.step(&mut output)? {
                return Ok(exit);
            }
        }
    }

    /// Returns once the program of an exec has been executed, or with the reason why it was not.
    pub fn started(mut self) -> Result<Self> {
        self.step(|_, _| Ok(())).map(|_| self)
    }

    /// Waits for the start of a process whose stdin is the connection, and gives that.
    pub(crate) fn connection(&mut self) -> Result<UnixStream> {
        self.step(|_, _| Ok(()))?;
        Ok(self.input.0.socket.try_clone()?)
    }

    /// The last `count` bytes that [`Self::step`] has just given to its `output`.
    pub(crate) fn tail(&self, count: usize) -> &[u8] {
        self.inbox.tail(count)
    }

    /// Waits for one frame, and gives the exit if it was the last.
    pub(crate) fn step(
        &mut self,
        mut output: impl FnMut(Stream, &[u8]) -> Result<()>,
    ) -> Result<Option<Exit>> {
        let shared = &self.input.0;
        let timed_out = Ok(Some(Exit { code: KILLED, timed_out: true, ..Exit::default() }));
        if let Some(deadline) = self.deadline {
            // Past the deadline, what has already arrived is still taken.
            let left = deadline.saturating_duration_since(Instant::now());
            shared.socket.set_read_timeout(Some(left.max(Duration::from_secs(1))))?;
        }
        let next = match self.inbox.wait(&shared.socket) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return timed_out,
            Err(error) if error.kind() == ErrorKind::ConnectionReset => None,
            other => other.context("lost the connection to the VM")?,
        };
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            let length = match next {
                Some(Output::Stdout(Bytes(bytes)) | Output::Stderr(Bytes(bytes))) => bytes.len(),
                _ => 0,
            };
            self.late += FRAME + length;
            if self.late > MOST_LATE {
                return timed_out;
            }
        }
        match next {
            Some(Output::Stdout(Bytes(bytes))) => output(Stream::Stdout, bytes)?,
            Some(Output::Stderr(Bytes(bytes))) => output(Stream::Stderr, bytes)?,
            Some(Output::StdinTaken(count)) => {
                let mut room = shared.stdin_room.lock().unwrap_or_else(PoisonError::into_inner);
                *room = (*room + count as usize).min(STDIN_WINDOW);
                shared.room_made.notify_all();
            }
            Some(Output::Exited(exit)) => return Ok(Some(exit)),
            Some(Output::Failed(Failure { kind, message })) => {
                bail!(Failure { kind, message: printable(&message) })
            }
            Some(_) => {}
            None => bail!("the VM went away before its process had ended"),
        }
        Ok(None)
    }
}

impl SessionInput {
    pub fn send(&self, input: Input<'_>) -> io::Result<()> {
        let _turn = self.0.turn.lock();
        frame::send(&self.0.socket, &input)
    }

    /// Ends [`Session::finish`] with an error. An exec carries on, with its stdin closed.
    pub fn hang_up(&self) {
        let _ = self.0.socket.shutdown(std::net::Shutdown::Both);
    }

    /// Leaves the process running with its stdin open, and ends [`Session::finish`] with code 0.
    pub fn detach(&self) -> io::Result<()> {
        self.send(Input::Detach)
    }

    /// Waits while the process is not reading. [`Session::finish`] must be running meanwhile.
    pub fn write_stdin(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let room = self.0.stdin_room.lock().unwrap_or_else(PoisonError::into_inner);
            let mut room = self
                .0
                .room_made
                .wait_while(room, |room| *room == 0)
                .unwrap_or_else(PoisonError::into_inner);
            let (now, later) = bytes.split_at(bytes.len().min(*room).min(CHUNK));
            *room -= now.len();
            drop(room);
            let _turn = self.0.turn.lock();
            frame::send_bytes(&self.0.socket, Input::Stdin, now)?;
            bytes = later;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_never_stops_talking_still_times_out() {
        let (near, far) = UnixStream::pair().unwrap();
        let chatter = Output::Stdout(Bytes(&[0; CHUNK]));
        let guest = std::thread::spawn(move || {
            (0..4 * MOST_LATE / CHUNK).try_for_each(|_| frame::send(&far, &chatter))
        });
        let session = Session { deadline: Some(Instant::now()), ..Session::new(near) };
        assert!(session.finish(|_, _| Ok(())).unwrap().timed_out);
        assert!(guest.join().unwrap().is_err());
    }
}
