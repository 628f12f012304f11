//! A running process, and the relay between its streams and the host.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use anyhow::{Context, Result};
use firesteel_proto::agent::{CHUNK, Exit, Input, Output, Process, Stdin};
use firesteel_proto::frame::Bytes;
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Pid;

use crate::accounts::User;
use crate::cgroup::Cgroup;
use crate::children;
use crate::launch::launch;
use crate::link::Link;
use crate::stdio::{Ends, Stdio};

/// What Ctrl-D types: a terminal's only way to say that input has ended.
const END_OF_TEXT: u8 = 4;

/// What a job needs that can be made before its process is known.
pub struct Berth {
    pub cgroup: Cgroup,
    pipes: Stdio,
}

impl Berth {
    pub fn new(name: &str) -> Result<Self> {
        let cgroup = Cgroup::create(name)?;
        // The kernel allocates a file's buffer at its first read.
        cgroup.ran_out_of_memory();
        Ok(Self { cgroup, pipes: Stdio::pipes().context("cannot create pipes")? })
    }
}

pub struct Job {
    pid: Pid,
    pub cgroup: Cgroup,
    ends: Ends,
    /// Stdin that the process has not taken yet. The protocol's window bounds it.
    pending: VecDeque<u8>,
    /// Stdin that has left the window, and that the host has not been told of.
    taken: usize,
    mid_line: bool,
    stdin_ended: bool,
    deadline: Option<Instant>,
    timed_out: bool,
    exit: Option<Exit>,
    /// When an exec began. The workload is not timed.
    began: Option<Instant>,
    freeze_asked: bool,
}

impl Job {
    /// Without `began`, this is the workload.
    pub fn start(
        process: &Process,
        user: &User,
        berth: Berth,
        began: Option<Instant>,
        link: &mut Link,
    ) -> Result<Self> {
        let Berth { cgroup, pipes } = berth;
        let mut stdio = match process.terminal {
            Some(size) => Stdio::terminal(size).context("cannot create a terminal")?,
            None => pipes,
        };
        stdio.give_to(user.uid).context("cannot hand over the standard streams")?;
        match process.stdin {
            Stdin::Nothing => stdio.close_stdin().context("cannot open /dev/null")?,
            Stdin::Frames => {}
            Stdin::Connection => (stdio.theirs[0], stdio.ours.stdin) = (link.lend()?, None),
        }
        Ok(Self {
            pid: launch(process, user, &stdio, &cgroup)?,
            cgroup,
            ends: stdio.ours,
            pending: VecDeque::new(),
            taken: 0,
            mid_line: false,
            stdin_ended: false,
            deadline: process.timeout.and_then(|timeout| Instant::now().checked_add(timeout)),
            timed_out: false,
            exit: None,
            began,
            freeze_asked: false,
        })
    }

    pub fn is_workload(&self) -> bool {
        self.began.is_none()
    }

    /// Whether the host has asked for a freeze since the last call.
    pub fn take_freeze(&mut self) -> bool {
        std::mem::take(&mut self.freeze_asked) && self.is_workload()
    }

    /// Takes what a frozen process has left in its pipes, so that no copy of the VM repeats it.
    pub fn empty_pipes(&mut self, link: &mut Link, chunk: &mut Vec<u8>) -> io::Result<()> {
        (0..2).try_for_each(|stream| self.forward(stream, link, chunk))
    }

    /// Stdin, stdout and stderr, where there is reason to wait for them. Output is left in its pipe
    /// until the host has taken what came before, which is what slows a fast writer down.
    pub fn interests(&self, link: &Link) -> [Option<(BorrowedFd<'_>, PollFlags)>; 3] {
        let stdin = self.ends.stdin.as_ref().filter(|_| !self.pending.is_empty());
        let [stdout, stderr] = self.ends.outputs.each_ref().map(|output| {
            output.as_ref().filter(|_| link.is_flushed()).map(|end| (end.as_fd(), PollFlags::IN))
        });
        [stdin.map(|end| (end.as_fd(), PollFlags::OUT)), stdout, stderr]
    }

    pub fn has_ended(&self) -> bool {
        self.exit.is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn enforce_deadline(&mut self) {
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            self.timed_out = true;
            self.kill();
        }
    }

    fn kill(&self) {
        // Root can leave its cgroup or remove it, so the process is also killed by number.
        let _ = self.cgroup.kill();
        children::signal(self.pid, libc::SIGKILL);
    }

    /// Notes the end of the process `pid`, and says whether that was this job's.
    pub fn reaped(&mut self, pid: Pid, code: u8) -> bool {
        let ours = pid == self.pid && self.exit.is_none();
        if ours {
            let out_of_memory = self.cgroup.ran_out_of_memory();
            let usage = self.began.map(|began| self.cgroup.usage(began.elapsed()));
            self.exit = Some(Exit { code, timed_out: self.timed_out, out_of_memory, usage });
            self.deadline = None;
        }
        ours
    }

    /// Moves what can be moved, given which of stdout and stderr are `readable`. Gives the exit once
    /// the process has ended and all that it wrote is in `link`.
    pub fn relay(
        &mut self,
        link: &mut Link,
        readable: [bool; 2],
        chunk: &mut Vec<u8>,
    ) -> io::Result<Option<Exit>> {
        while let Some(input) = link.inbox.take()? {
            self.obey(input)?;
        }
        if link.is_silent() {
            self.obey(Input::CloseStdin)?;
        }
        self.feed(link)?;
        for stream in (0..2).filter(|&stream| readable[stream]) {
            self.forward(stream, link, chunk)?;
        }
        // What an ended process wrote is in the pipes by now. Others may still hold them open, so
        // an empty pipe counts as closed.
        while self.exit.is_some() {
            let Some(stream) = self.ends.outputs.iter().position(Option::is_some) else {
                return Ok(self.exit);
            };
            link.flush()?;
            if !link.is_flushed() {
                break;
            }
            self.forward(stream, link, chunk)?;
        }
        Ok(None)
    }

    fn obey(&mut self, input: Input) -> io::Result<()> {
        match (input, &self.ends.terminal) {
            (Input::Stdin(Bytes(bytes)), _) if self.ends.stdin.is_some() && !self.stdin_ended => {
                // A failure comes again in `feed`.
                let stdin = self.ends.stdin.as_ref().filter(|_| self.pending.is_empty());
                let count = stdin.and_then(|end| rustix::io::write(end, bytes).ok()).unwrap_or(0);
                self.taken += count;
                self.pending.extend(&bytes[count..]);
                self.mid_line = bytes.last().map_or(self.mid_line, |byte| !b"\r\n".contains(byte));
            }
            (Input::CloseStdin, terminal) if !self.stdin_ended => {
                self.stdin_ended = true;
                if terminal.is_some() {
                    // In the middle of a line, the first one only hands that line over.
                    self.pending.extend(&[END_OF_TEXT; 2][..1 + usize::from(self.mid_line)]);
                }
            }
            (Input::Signal(number), _) if self.exit.is_none() => children::signal(self.pid, number),
            (Input::Kill, _) if self.exit.is_none() => self.kill(),
            (Input::Resize(size), Some(terminal)) => terminal.resize(size)?,
            (Input::Freeze, _) => self.freeze_asked = true,
            _ => {}
        }
        Ok(())
    }

    fn feed(&mut self, link: &mut Link) -> io::Result<()> {
        if let Some(stdin) = self.ends.stdin.as_ref().filter(|_| !self.pending.is_empty()) {
            match rustix::io::write(stdin, self.pending.as_slices().0) {
                Ok(count) => {
                    self.pending.drain(..count);
                    self.taken += count;
                }
                Err(Errno::AGAIN) => {}
                Err(_) => (self.ends.stdin, self.pending) = (None, VecDeque::new()),
            }
        }
        // Each report costs a VM exit. The host still has most of its window until then.
        if self.taken >= CHUNK && !self.stdin_ended {
            link.push(&Output::StdinTaken(std::mem::take(&mut self.taken) as u32))?;
        }
        if self.stdin_ended && self.pending.is_empty() {
            self.ends.stdin = None;
        }
        Ok(())
    }

    fn forward(&mut self, stream: usize, link: &mut Link, chunk: &mut Vec<u8>) -> io::Result<()> {
        let Some(end) = &self.ends.outputs[stream] else { return Ok(()) };
        let wrap = [Output::Stdout, Output::Stderr][stream];
        if link.pass_from(wrap, end.as_fd())? {
            return Ok(());
        }
        chunk.clear();
        match rustix::io::read(end, spare_capacity(chunk)) {
            Ok(1..) => link.pass(wrap, chunk)?,
            Err(Errno::AGAIN) if self.exit.is_none() => {}
            _ => self.ends.outputs[stream] = None,
        }
        Ok(())
    }
}
