//! A client that is attached to the workload. Nothing here blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;

use firesteel_proto::agent::{CHUNK, Exit, Failure, FailureKind, Input, Output, STDIN_WINDOW};
use firesteel_proto::frame::{Bytes, Inbox, Outbox};
use rustix::event::PollFlags;

/// A client that falls this far behind, and may not hold the workload up, is let go.
const MOST_BACKLOG: usize = 16 << 20;

pub struct Client {
    pub socket: UnixStream,
    /// The client that started the VM. Like the other end of a pipe, it can slow the workload down,
    /// and its stdin's end is the workload's.
    pub is_owner: bool,
    /// It has been told all that it will be.
    leaving: bool,
    inbox: Inbox,
    outbox: Outbox,
    /// Stdin that the agent has no room for yet.
    stdin: VecDeque<u8>,
    stdin_ended: bool,
}

/// The way to the agent, and how much more stdin it can take.
pub struct Upstream {
    pub outbox: Outbox,
    pub stdin_room: usize,
}

impl Client {
    pub fn new(socket: UnixStream, is_owner: bool) -> Option<Self> {
        socket.set_nonblocking(true).ok()?;
        let (inbox, outbox, stdin) = Default::default();
        Some(Self { socket, is_owner, leaving: false, inbox, outbox, stdin, stdin_ended: false })
    }

    pub fn interest(&self) -> PollFlags {
        if self.is_behind() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
    }

    pub fn is_behind(&self) -> bool {
        self.outbox.backlog() > 0
    }

    pub fn push(&mut self, output: &Output<'_>) {
        if self.leaving {
            return;
        }
        let too_slow;
        let output = if self.outbox.backlog() > MOST_BACKLOG {
            let message =
                "the output came faster than it was read; `firesteel logs` has the latest".into();
            too_slow = Output::Failed(Failure { kind: FailureKind::Other, message });
            &too_slow
        } else {
            output
        };
        self.leaving = matches!(output, Output::Exited(_) | Output::Failed(_));
        // Whatever fitted into a frame from the agent fits into one again.
        let _ = self.outbox.push(output);
    }

    /// An error means that the client has gone.
    pub fn flush(&mut self) -> io::Result<()> {
        self.outbox.flush(&self.socket)
    }

    /// Reads, and passes on all but stdin, which must not hold up a signal.
    pub fn receive(&mut self, agent: &mut Upstream) -> io::Result<()> {
        if self.inbox.fill(&self.socket)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        while let Some(input) = self.inbox.take()? {
            match input {
                Input::Stdin(Bytes(bytes)) if self.stdin.len() + bytes.len() <= STDIN_WINDOW => {
                    self.stdin.extend(bytes)
                }
                Input::Stdin(_) => return Err(ErrorKind::InvalidData.into()),
                Input::CloseStdin => self.stdin_ended = self.is_owner,
                Input::Detach => {
                    self.is_owner = false;
                    self.push(&Output::Exited(Exit::default()));
                }
                Input::Freeze => return Err(ErrorKind::InvalidData.into()),
                Input::Kill | Input::Signal(_) | Input::Resize(_) => agent.outbox.push(&input)?,
            }
        }
        Ok(())
    }

    /// Passes on as much stdin as the agent has room for, and then its end.
    pub fn feed(&mut self, agent: &mut Upstream) -> io::Result<()> {
        while !self.stdin.is_empty() && agent.stdin_room > 0 {
            let (waiting, _) = self.stdin.as_slices();
            let count = waiting.len().min(agent.stdin_room).min(CHUNK);
            agent.outbox.push(&Input::Stdin(Bytes(&waiting[..count])))?;
            agent.stdin_room -= count;
            self.stdin.drain(..count);
            self.outbox.push(&Output::StdinTaken(count as u32))?;
        }
        if self.stdin.is_empty() && std::mem::take(&mut self.stdin_ended) {
            agent.outbox.push(&Input::CloseStdin)?;
        }
        Ok(())
    }
}
